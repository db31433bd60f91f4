"""The policy that a cluster's nodes get: a version of the weights, and how to build their model."""

import asyncio
import threading

from repairgym.agents.config import EpisodeConfig
from repairgym.agents.hf import HFPolicy
from repairgym.agents.policy import Episode, Policy, Reply
from repairgym.errors import InputError, SetupError
from repairgym.rl.engine.settings import EngineSettings
from repairgym.rl.weights import ModelCopy, Weights

_loading = threading.Lock()


class NodePolicy(Policy):
    """The weights travel inside it, so nodes share no folder. Each loads the model at its first turn."""

    def __init__(self, model: str, settings: EngineSettings, weights: Weights, config: EpisodeConfig) -> None:
        self.name, self.version = weights.label(model), weights.version
        self._model, self._settings, self._weights, self._config = model, settings, weights, config
        self._policy: HFPolicy | None = None

    async def act(self, episode: Episode) -> Reply:
        return await (self._policy or await asyncio.to_thread(self._load)).act(episode)

    def _load(self) -> HFPolicy:
        with _loading:
            if not self._policy:
                try:
                    copy = ModelCopy(self._model, self._settings)
                except InputError as error:
                    raise SetupError(f"The model does not load on a node. {error}") from error
                model = copy.holding(self._weights)
                self._policy = HFPolicy(model, copy.tokenizer, self._config, name=self.name)
            return self._policy
