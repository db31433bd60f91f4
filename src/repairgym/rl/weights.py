"""Versions of the weights, as samplers receive and check them."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import safetensors.torch
import torch

from repairgym.agents.chat import ChatEncoder
from repairgym.errors import SetupError
from repairgym.rl.engine.core import Engine
from repairgym.rl.engine.loading import load_model, set_weights
from repairgym.rl.engine.scoring import logprobs
from repairgym.rl.engine.settings import EngineSettings
from repairgym.trajectory import TokenSequence

_PROBE = (
    "The function add(a, b) returns a - b, so add(2, 3) gives -1. Find the bug, fix it, and run the tests."
)
_PROBE_TOKENS = 128
# bfloat16 rounds a logit above 16 to an eighth. That cancels for the likely tokens that a model samples, but
# not for the unlikely ones of a given text.
_PROBE_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.25}


@dataclass(frozen=True)
class Weights:
    version: int
    data: bytes = field(repr=False)
    """The trained tensors, as safetensors."""
    checksum: str
    probe: TokenSequence = field(repr=False)
    """A fixed text with the trainer's log-probabilities, which also vouch for the frozen weights."""
    tolerance: float
    """The `gap` that rounding can explain."""

    @classmethod
    def of(cls, engine: Engine, version: int, max_length: int) -> Self:
        """Every process must call this. Only the main one gets the tensors."""
        ids = ChatEncoder(engine.tokenizer).encode([{"role": "user", "content": _PROBE}])
        ids = ids[: min(_PROBE_TOKENS, max_length - 1)]
        blank = TokenSequence(ids=ids, loss_mask=[0] + [1] * (len(ids) - 1), logprobs=[0.0] * len(ids))
        [scores] = engine.logprobs([blank])
        tensors = engine.weights()
        data = safetensors.torch.save(tensors) if engine.processes.is_main else b""
        probe = blank.model_copy(update={"logprobs": [0.0, *scores.tolist()]})
        return cls(version, data, hashlib.sha256(data).hexdigest(), probe, _PROBE_TOLERANCE[engine.dtype])

    def label(self, model: str) -> str:
        """The `policy` of the episodes that these weights play."""
        return f"{model}@{self.checksum[:16]}"

    def gap(self, scores: Sequence[float]) -> float:
        """The mean distance of a sampler's scores for the probe from the trainer's."""
        return float((torch.tensor(scores) - torch.tensor(self.probe.logprobs[1:])).abs().mean())


class ModelCopy:
    """A model of its own, which can sample or score while the trainer's changes."""

    def __init__(self, name: str, settings: EngineSettings, device: torch.device | None = None) -> None:
        self._name = name
        self.model, self.tokenizer = load_model(name, settings, device)
        self._checksum = ""

    def holding(self, weights: Weights) -> Any:
        if weights.checksum == self._checksum:
            return self.model
        self._checksum = ""
        if hashlib.sha256(weights.data).hexdigest() != weights.checksum:
            raise SetupError(
                f"Version {weights.version} of the weights does not match its checksum, so it was damaged "
                "on its way to a worker. Run again to resume."
            )
        set_weights(self.model, safetensors.torch.load(weights.data))
        [scores] = logprobs(self.model, [weights.probe], 1.0)
        if not (gap := weights.gap(scores.tolist())) <= weights.tolerance:
            raise SetupError(
                f"With version {weights.version} of the weights, a worker's log-probabilities differ from "
                f"the trainer's by {gap:.2g} a token. Check that {self._name} is the same model on each node."
            )
        self._checksum = weights.checksum
        return self.model
