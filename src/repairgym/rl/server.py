"""Keeping a vLLM server's LoRA adapter in step with the trainer."""

import shutil
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from repairgym.agents.config import EpisodeConfig, public_url
from repairgym.agents.servers.vllm import VLLMPolicy
from repairgym.errors import RepairGymError, SetupError
from repairgym.files import content_key
from repairgym.rl.config import TrainConfig
from repairgym.rl.weights import Weights


class AdapterServer:
    """Each version is loaded under a new name, so that no cache of the server mixes two of them."""

    def __init__(self, folder: Path, model: str, tokenizer: Any, config: TrainConfig) -> None:
        self._folder, self._model, self._url = folder, model, public_url(config.base_url or "")
        self._connect = partial(VLLMPolicy, config.served_model or model, tokenizer=tokenizer)
        try:
            self._client = self._connect(config.for_episodes())
        except SetupError as error:
            if "no such model" not in str(error):
                raise
            raise SetupError(f"{error} Set `served_model` to its name for {model}.") from None
        self._loaded: Weights | None = None
        self._last_change: tuple[Weights, list[float]] | None = None
        self.close()  # A run that was killed has left its adapters loaded.

    def policy(self, weights: Weights, config: EpisodeConfig) -> VLLMPolicy:
        if weights is not self._loaded:
            self._sync(weights)
        policy = self._connect(config)
        policy.model, policy.version = self._name(weights.version), weights.version
        policy.name = weights.label(self._model)
        return policy

    def close(self) -> None:
        for path in self._folder.glob("*"):
            self._remove(path)
        shutil.rmtree(self._folder, ignore_errors=True)

    def _sync(self, weights: Weights) -> None:
        path = adapter_path(self._folder, weights.version)
        self._client.load_adapter(path.name, str(path))
        self._client.model = path.name
        self._check(weights, self._client.score(weights.probe.ids))
        self._loaded = weights
        for older in self._folder.glob("*"):
            if older < path:
                self._remove(older)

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

    def _name(self, version: int) -> str:
        return adapter_path(self._folder, version).name

    def _remove(self, path: Path) -> None:
        with suppress(RepairGymError):  # It may never have been loaded.
            self._client.unload_adapter(path.name)
        shutil.rmtree(path, ignore_errors=True)


def adapter_path(folder: Path, version: int) -> Path:
    """Its name is also the adapter's on the server, which other runs may share."""
    return folder / f"repairgym-{content_key(str(folder))[:8]}-v{version:06d}"
