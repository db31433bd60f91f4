"""The `hf:MODEL` policy: a transformers model in this process, token ids in and token ids out."""

import asyncio
import random
from typing import Any

from repairgym.agents.chat import ChatEncoder
from repairgym.agents.config import EpisodeConfig
from repairgym.agents.models import context_of, refuse_value_model
from repairgym.agents.policy import Episode, Policy, Reply
from repairgym.agents.sampling.prefixes import Prefix
from repairgym.agents.sampling.sampler import Request, Sampler


class HFPolicy(Policy):
    """Samples from the model's whole distribution. Its `generation_config` gives only the stop tokens.

    Change `version` with the weights: no cache outlives that. `model` may be replaced between rollouts.
    """

    def __init__(self, model: Any, tokenizer: Any, config: EpisodeConfig, *, name: str) -> None:
        refuse_value_model(name.removeprefix("hf:"))
        self.name = name
        self.model, self.tokenizer, self._config = model, tokenizer, config
        self._chat = ChatEncoder(tokenizer)
        self.max_context = context_of(model.config, config.max_context)
        stops = model.generation_config.eos_token_id
        self._stop_ids = {tokenizer.eos_token_id, *(stops if isinstance(stops, list) else [stops])}
        self._sampler = Sampler(model, config, self._stop_ids)

    async def act(self, episode: Episode) -> Reply:
        config = self._config
        if self._sampler.model is not self.model:
            self._sampler = Sampler(self.model, config, self._stop_ids)
        prompt = self._chat.prompt(episode, rewrite_history=config.rewrite_history)
        request = Request(
            prompt,
            room=episode.room(config.max_new_tokens, self.max_context, len(prompt)),
            generator=random.Random(episode.turn_seed),
            prefix=episode.state.setdefault("kv_cache", Prefix()),
            version=self.version,
            is_opening=not episode.tokens,
        )
        self._sampler.submit(request)
        await asyncio.wrap_future(request.done)
        ids = request.token_ids
        cut_off = ids[-1] not in self._stop_ids
        text = self._chat.decode(ids if cut_off else ids[:-1])
        return Reply(
            text, prompt, ids, request.logprobs, cut_off=cut_off, waited_seconds=request.queued_seconds
        )

    async def aclose(self) -> None:
        await asyncio.wrap_future(self._sampler.drop_caches())
