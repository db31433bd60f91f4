"""Copies versions of the weights for samplers, in this process or on a cluster's nodes."""

import asyncio
import hashlib
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import safetensors.torch
import torch

from repairgym.agents.chat import ChatEncoder
from repairgym.agents.config import EpisodeConfig
from repairgym.agents.hf import HFPolicy
from repairgym.agents.policy import Episode, Policy, Reply
from repairgym.errors import InputError, SetupError
from repairgym.rl.engine.core import Engine
from repairgym.rl.engine.loading import load_model
from repairgym.rl.engine.processes import with_weights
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

_loading = threading.Lock()


@dataclass(frozen=True)
class Weights:
    version: int
    data: bytes = field(repr=False)
    """The trained tensors, as safetensors."""
    checksum: str
    probe: TokenSequence = field(repr=False)
    """A fixed text with the trainer's log-probabilities, which also checks the frozen weights."""
    tolerance: float
    """The `gap` that rounding can explain."""

    @classmethod
    def of(cls, engine: Engine, version: int, max_length: int) -> Self:
        """Copy the engine's trained weights. Every process must call this; the main one gets the tensors."""
        ids = ChatEncoder(engine.tokenizer).encode([{"role": "user", "content": _PROBE}])
        ids = ids[: min(_PROBE_TOKENS, max_length - 1)]
        blank = TokenSequence(ids=ids, loss_mask=[0] + [1] * (len(ids) - 1), logprobs=[0.0] * len(ids))
        [scores] = engine.logprobs([blank])
        tensors = engine.weights()
        data = safetensors.torch.save(tensors) if engine.processes.is_main else b""
        probe = blank.model_copy(update={"logprobs": [0.0, *scores.tolist()]})
        return cls(version, data, hashlib.sha256(data).hexdigest(), probe, _PROBE_TOLERANCE[engine.dtype])

    def label(self, model: str) -> str:
        """Name these weights, for the `policy` of the episodes that they play."""
        return f"{model}@{self.checksum[:16]}"

    def gap(self, scores: Sequence[float]) -> float:
        """Compute the mean distance between a sampler's scores for the probe and the trainer's."""
        return float((torch.tensor(scores) - torch.tensor(self.probe.logprobs[1:])).abs().mean())


class ModelCopy:
    """A second copy of the model, which can sample or score while the trainer updates its own."""

    def __init__(self, name: str, settings: EngineSettings, device: torch.device | None = None) -> None:
        self._name = name
        self.model, self.tokenizer = load_model(name, settings, device)
        self._checksum, self._lock = "", threading.Lock()

    def load_weights(self, weights: Weights) -> Any:
        """Return a model with these weights, for one thread to use. Earlier ones keep their own.

        All share the frozen tensors, and those of one version share the trained ones too.
        """
        with self._lock:
            if weights.checksum != self._checksum:
                self.model, self._checksum = self._checked(weights), weights.checksum
            return with_weights(self.model, lambda _, weight: weight)

    def _checked(self, weights: Weights) -> Any:
        if hashlib.sha256(weights.data).hexdigest() != weights.checksum:
            raise SetupError(
                f"Version {weights.version} of the weights does not match its checksum, so it was damaged "
                "on its way to a worker. Run again to resume."
            )
        model = with_trained(self.model, safetensors.torch.load(weights.data))
        [scores] = logprobs(model, [weights.probe], 1.0)
        if not (gap := weights.gap(scores.tolist())) <= weights.tolerance:
            raise SetupError(
                f"With version {weights.version} of the weights, a worker's log-probabilities differ from "
                f"the trainer's by {gap:.2g} a token. Check that {self._name} is the same model on each node."
            )
        return model


def with_trained(model: Any, trained: Mapping[str, torch.Tensor]) -> Any:
    """Copy a model from `load_model`, with the tensors that `Engine.weights` gave in place of its own."""
    own = dict(model.named_parameters())
    for name, weight in trained.items():
        if name not in own or own[name].shape != weight.shape:
            raise InputError(
                f"The weight `{name}` does not fit this model. Use the model and the LoRA settings "
                "that it was trained with."
            )
    return with_weights(model, lambda name, like: trained.get(name, like).to(like))


class NodePolicy(Policy):
    """Carries the weights to a cluster's nodes, which share no folder. Each loads them at its first turn."""

    def __init__(
        self, model: str, settings: EngineSettings, weights: Weights, config: EpisodeConfig, tokenizer: Any
    ) -> None:
        self.name, self.version = weights.label(model), weights.version
        self._model, self._settings, self._weights, self._config = model, settings, weights, config
        self._policy: HFPolicy | None = None
        self.tokenizer, self.native_calls = tokenizer, ChatEncoder(tokenizer, config).native_calls

    async def act(self, episode: Episode) -> Reply:
        return await (self._policy or await asyncio.to_thread(self._load)).act(episode)

    def _load(self) -> HFPolicy:
        with _loading:
            if not self._policy:
                try:
                    copy = ModelCopy(self._model, self._settings)
                except InputError as error:
                    raise SetupError(f"The model does not load on a node. {error}") from error
                model = copy.load_weights(self._weights)
                self._policy = HFPolicy(model, copy.tokenizer, self._config, name=self.name)
            return self._policy
