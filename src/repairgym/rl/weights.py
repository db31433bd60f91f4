"""Sends versions of the weights to samplers: in this process, on a cluster's nodes, or in a vLLM server."""

import asyncio
import hashlib
import shutil
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self

import safetensors.torch
import torch

from repairgym.agents.chat import ChatEncoder
from repairgym.agents.config import EpisodeConfig, public_url
from repairgym.agents.hf import HFPolicy
from repairgym.agents.models import base_model_name
from repairgym.agents.policy import Episode, Policy, Reply
from repairgym.agents.vllm import ModelNotServed, VLLMPolicy
from repairgym.errors import InputError, RepairGymError, SetupError
from repairgym.files import content_key
from repairgym.rl.config import TrainConfig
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
        self._checksum = ""

    def load_weights(self, weights: Weights) -> Any:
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


class AdapterServer:
    """Keeps a vLLM server's LoRA adapter current. Other weights get another name, so no cache mixes two."""

    def __init__(self, folder: Path, model: str, tokenizer: Any, config: TrainConfig) -> None:
        self._folder, self._model, self._url = folder, model, public_url(config.base_url or "")
        self._connect = partial(
            VLLMPolicy, config.served_model or base_model_name(model), tokenizer=tokenizer
        )
        try:
            self._client = self._connect(config.for_episodes())
        except ModelNotServed as error:
            raise SetupError(f"{error} Set `served_model` to its name for {model}.") from None
        self._loaded: Weights | None = None
        self._last_change: tuple[Weights, list[float]] | None = None
        self.close()  # A run that was killed has left its adapters loaded.

    def policy(self, weights: Weights, config: EpisodeConfig) -> VLLMPolicy:
        if weights is not self._loaded:
            self._sync(weights)
        policy = self._connect(config)
        policy.model, policy.version = self._name(weights), weights.version
        policy.name = weights.label(self._model)
        return policy

    def close(self) -> None:
        self._unload_adapters()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _sync(self, weights: Weights) -> None:
        path = adapter_path(self._folder, weights.version)
        self._client.load_adapter(name := self._name(weights), str(path))
        self._client.model = name
        self._check(weights, self._client.score(weights.probe.ids))
        self._loaded = weights
        self._unload_adapters(but=name)
        for older in self._folder.glob("*"):
            if older < path:
                shutil.rmtree(older, ignore_errors=True)

    def _check(self, weights: Weights, scores: list[float]) -> None:
        advice = (
            f"Check that it serves {self._model} in the trainer's `dtype`, that it can read {self._folder}, "
            "and that the address leads to one server only."
        )
        if not (gap := weights.gap(scores)) <= weights.tolerance:
            raise SetupError(
                f"{self._url} does not answer with version {weights.version} of the weights: its "
                f"log-probabilities differ from the trainer's by {gap:.2g} a token, and rounding explains "
                f"{weights.tolerance:g}. {advice}"
            )
        # Early updates are far smaller than the tolerance, but they never leave every digit as it was.
        if not self._last_change or scores != self._last_change[1]:
            self._last_change = weights, scores
        elif self._last_change[0].gap(weights.probe.logprobs[1:]) > weights.tolerance / 10:
            raise SetupError(
                f"{self._url} does not answer with version {weights.version} of the weights: its "
                f"log-probabilities are still those of version {self._last_change[0].version}. {advice}"
            )

    def _name(self, weights: Weights) -> str:
        """Name an adapter. vLLM's prefix cache outlives it, and a resumed run repeats its version."""
        return f"{_run_name(self._folder)}-{weights.checksum[:8]}-v{weights.version:06d}"

    def _unload_adapters(self, but: str = "") -> None:
        with suppress(RepairGymError):  # The server may be gone.
            for name in self._client.served_models():
                if name.startswith(_run_name(self._folder)) and name != but:
                    self._client.unload_adapter(name)


def adapter_path(folder: Path, version: int) -> Path:
    return folder / f"v{version:06d}"


def _run_name(folder: Path) -> str:
    """Tell a run's adapters from those of other runs, which may share the server."""
    return f"repairgym-{content_key(str(folder))[:8]}"
