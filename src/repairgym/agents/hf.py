"""Implements the `hf:MODEL` policy, which samples from a transformers model in this process.

Batching is continuous: a reply joins the batch as a row when it is asked for, and leaves when it ends.
"""

import asyncio
import logging
import math
import random
import threading
import time
from collections import deque
from collections.abc import Collection, Sequence
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from repairgym.agents.chat import ChatEncoder
from repairgym.agents.config import EpisodeConfig
from repairgym.agents.kv_cache import Forward, KVCache, Prefix, PrefixCache
from repairgym.agents.models import context_of, load_model, refuse_value_model
from repairgym.agents.policy import Episode, Policy, Reply
from repairgym.errors import PolicyError

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class Request:
    prompt: list[int]
    max_tokens: int
    generator: random.Random
    prefix: Prefix
    version: int
    is_first_prompt: bool
    """The prompt is an episode's first, which other episodes may share."""

    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    asked_at: float = field(default_factory=time.monotonic)
    queued_seconds: float = 0.0
    done: Future[None] = field(default_factory=Future)
    """Cancel it to take the request out of the batch."""

    def end(self, error: BaseException | None = None) -> None:
        with suppress(InvalidStateError):
            self.done.set_exception(error) if error else self.done.set_result(None)


class Sampler:
    """Samples the replies of many requests in one batch, on a thread of its own."""

    def __init__(self, model: Any, config: EpisodeConfig, stop_ids: Collection[int]) -> None:
        self.model = model
        self._forward = Forward(model)
        self._temperature, self._stop_ids = config.temperature, stop_ids
        self._prefixes = PrefixCache(self._forward, config.kv_cache_mb << 20)
        self._most_rows = config.batch_size if self._forward.batches else 1
        if self._most_rows < min(config.batch_size, config.workers):
            _warn_unbatched(model.config.model_type)
        self._waiting = deque[Request]()
        self._running: dict[Request, KVCache] = {}
        self._thread = ThreadPoolExecutor(1, "repairgym-model")

    def submit(self, request: Request) -> None:
        self._waiting.append(request)
        self._thread.submit(self._work)

    def drop_caches(self) -> Future[None]:
        """Free the KV caches, once the replies under way have ended."""
        return self._thread.submit(self._prefixes.clear)

    @torch.no_grad()
    def _work(self) -> None:
        while self._waiting or self._running:
            try:
                self._admit()
                if self._running:
                    self._step()
            except Exception as error:  # noqa: BLE001 - handed to the episodes that were waiting.
                self._fail(error)

    def _admit(self) -> None:
        while self._waiting and len(self._running) < self._most_rows:
            request = self._waiting.popleft()
            if request.done.cancelled():
                continue
            request.queued_seconds = time.monotonic() - request.asked_at
            self._running[request] = KVCache()
            # The prompt's last token is read with the batch, which gives the first logits.
            ids, prefix = request.prompt[:-1], request.prefix
            try:
                self._running[request] = self._prefixes.read(
                    ids, prefix, request.version, is_first_prompt=request.is_first_prompt
                )
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # noqa: BLE001 - a prompt is read alone, so the batch is unharmed.
                del self._running[request]
                request.end(error)

    def _step(self) -> None:
        running, caches = list(self._running), list(self._running.values())
        logits = self._forward.logits([(each.token_ids or each.prompt)[-1] for each in running], caches)
        tokens, logprobs = sample(logits, self._temperature, [each.generator.random() for each in running])
        if math.isnan(sum(logprobs)):
            raise PolicyError('The model gives NaN. Check its weights, or set `dtype = "float32"`.')
        for request, token, logprob in zip(running, tokens, logprobs, strict=True):
            ids = request.token_ids
            ids.append(token)
            request.logprobs.append(logprob)
            if token in self._stop_ids or len(ids) == request.max_tokens or request.done.cancelled():
                read = request.prompt + ids[:-1]
                self._prefixes.keep(request.prefix, read, self._running.pop(request), request.version)
                request.end()

    def _fail(self, error: Exception) -> None:
        failed, self._running = list(self._running), {}
        if isinstance(error, torch.OutOfMemoryError):
            # The episodes are tried again, and then there is more room.
            self._prefixes.clear()
            if len(failed) > 1:  # One prompt that is too long says nothing of how many fit.
                self._most_rows = len(failed) // 2
            error = PolicyError("The model ran out of memory. Lower `batch_size` or `kv_cache_mb`.")
        for request in failed:
            request.end(error)


@cache
def _warn_unbatched(model_type: str) -> None:
    logger.warning(
        "This %s model cannot be batched, so its replies are sampled one at a time. Serve it with vLLM.",
        model_type,
    )


def sample(logits: Tensor, temperature: float, draws: Sequence[float]) -> tuple[list[int], list[float]]:
    """Sample a token for each row by its own draw from [0, 1), and return them with log-probabilities."""
    if temperature == 0:
        best, tokens = logits.max(dim=-1)
        # The likeliest token is certain. A NaN stays one.
        return tokens.tolist(), (best - best).tolist()
    logprobs = torch.log_softmax(logits.float() / temperature, dim=-1)
    # In single precision the sum would skip the rarest tokens, and so truncate the distribution.
    cumulative = logprobs.exp().cumsum(dim=-1, dtype=torch.float64)
    points = cumulative.new_tensor(draws)[:, None] * cumulative[:, -1:]
    tokens = torch.searchsorted(cumulative, points, right=True).clamp_(max=logits.shape[-1] - 1)
    return tokens[:, 0].tolist(), logprobs.gather(1, tokens)[:, 0].tolist()


class Reader:
    """Reads prompts with a model and samples nothing, as judges and value models do.

    Threads that share it hold `lock` while they use its tokenizer or its model.
    """

    def __init__(self, name: str, config: EpisodeConfig) -> None:
        self._name, self._dtype = name, config.dtype
        self._model: Any
        self._model, self.tokenizer = load_model(name, config.dtype)
        self.chat = ChatEncoder(self.tokenizer)
        self.max_context = context_of(self._model.config, config.max_context)
        self.lock = threading.Lock()

    @torch.no_grad()
    def read(self, ids: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Return the logits after `ids` and the hidden state behind them, in float32 on the CPU."""
        if self._model is None:
            self._model, _ = load_model(self._name, self._dtype)
        model, hidden = self._model, []

        def keep_last(_: object, inputs: tuple[Tensor, ...]) -> Tensor:
            hidden.append(inputs[0][:, -1:])
            return hidden[0]

        with model.get_output_embeddings().register_forward_pre_hook(keep_last):
            logits = model(input_ids=torch.tensor([ids], device=model.device), use_cache=False).logits
        return logits[0, 0].float().cpu(), hidden[0][0, 0].float().cpu()

    def release(self) -> None:
        """Free the model. The next prompt loads it again."""
        with self.lock:
            self._model = None


class HFPolicy(Policy):
    """Samples from the model's whole distribution. Its `generation_config` gives only the stop tokens.

    Change `version` with the weights, which invalidates every cache. `model` may be replaced between
    rollouts.
    """

    def __init__(self, model: Any, tokenizer: Any, config: EpisodeConfig, *, name: str) -> None:
        refuse_value_model(name.removeprefix("hf:"))
        self.name = name
        self.model, self.tokenizer, self._config = model, tokenizer, config
        self.max_context = context_of(model.config, config.max_context)
        self._chat = ChatEncoder(tokenizer, config, self.max_context)
        self.native_calls = self._chat.native_calls
        stops = model.generation_config.eos_token_id
        self._stop_ids = {tokenizer.eos_token_id, *(stops if isinstance(stops, list) else [stops])}
        self._sampler = Sampler(model, config, self._stop_ids)

    async def act(self, episode: Episode) -> Reply:
        config = self._config
        if self._sampler.model is not self.model:
            self._sampler = Sampler(self.model, config, self._stop_ids)
        prompt = self._chat.prompt(episode)
        request = Request(
            prompt,
            max_tokens=episode.token_budget(config.max_new_tokens, self.max_context, len(prompt)),
            generator=random.Random(episode.turn_seed),
            prefix=episode.state.setdefault("kv_cache", Prefix()),
            version=self.version,
            is_first_prompt=not episode.tokens,
        )
        self._sampler.submit(request)
        await asyncio.wrap_future(request.done)
        ids = request.token_ids
        has_stop = ids[-1] in self._stop_ids
        reply = self._chat.reply(
            episode.tools, prompt, ids, request.logprobs, has_stop=has_stop, cut_off=not has_stop
        )
        return replace(reply, waited_seconds=request.queued_seconds)

    async def aclose(self) -> None:
        await asyncio.wrap_future(self._sampler.drop_caches())
