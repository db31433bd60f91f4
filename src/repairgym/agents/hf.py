"""Implements the `hf:MODEL` policy, which samples from a transformers model in this process.

Batching is continuous: a reply joins the batch as a row when it is asked for, and leaves when it ends. KV
caches are kept between turns, so that the model reads each token once.
"""

import asyncio
import inspect
import math
import random
import threading
import time
import weakref
from collections import deque
from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from repairgym.agents.config import EpisodeConfig
from repairgym.agents.models import ChatEncoder, context_of, load_model, refuse_value_model
from repairgym.agents.policy import Episode, Policy, Reply
from repairgym.errors import PolicyError

_SPARE_COLUMNS = 128

_FIRST_PROMPTS_KEPT = 16


class Forward:
    """A model's forward pass over a KV cache."""

    def __init__(self, model: Any) -> None:
        self.model, self.device = model, model.device
        plain = model.get_base_model() if hasattr(model, "get_base_model") else model
        takes = inspect.signature(plain.forward).parameters
        # transformers renamed this argument during version 5, and state-space models have their own.
        self._cache_name = next((n for n in ("cache", "cache_params") if n in takes), "past_key_values")
        kinds = {type(layer) for layer in DynamicCache(config=model.config).layers}
        self.is_plain = "position_ids" in takes and kinds <= {DynamicLayer, DynamicSlidingWindowLayer}
        """The cache is only keys and values by position, so it can be cut and padded."""

    def read(self, ids: Sequence[int], cache: Any) -> Any:
        """Read `ids` into the cache and return it. No logits are computed."""
        nowhere = torch.empty(0, dtype=torch.long, device=self.device)
        # Without the config, the cache keeps tokens outside a sliding window. The model's masks hide them.
        cache = DynamicCache() if cache is None and self.is_plain else cache
        return getattr(self._run([ids], cache, logits_to_keep=nowhere), self._cache_name)

    def logits(self, tokens: Sequence[int], cache: Any, **inputs: Tensor) -> Tensor:
        """Read one more token in each row, and return the logits that follow."""
        logits: Tensor = self._run([[token] for token in tokens], cache, **inputs).logits
        return logits[:, -1]

    def _run(self, ids: Sequence[Sequence[int]], cache: Any, **inputs: Tensor) -> Any:
        tensor = torch.tensor(ids, device=self.device)
        return self.model(input_ids=tensor, use_cache=True, **{self._cache_name: cache}, **inputs)


def cache_of(tensors: Sequence[Tensor]) -> DynamicCache:
    """Build a cache from copies of the first layer's keys and values, then the second's, and so on."""
    cache = DynamicCache()
    for layer, (keys, values) in enumerate(zip(tensors[::2], tensors[1::2], strict=True)):
        cache.update(keys, values, layer)
    return cache


def tensors_of(cache: Any) -> list[Tensor]:
    return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]


class SeparateRows:
    """Runs a forward pass for each row. It suits any cache, and no row changes another's last bits."""

    def __init__(self, forward: Forward) -> None:
        self._forward = forward
        self._caches: list[Any] = []

    def add(self, cache: Any) -> None:
        self._caches.append(cache)

    def remove(self, row: int) -> Any:
        """Remove a row and return its cache. The last row takes its place."""
        self._caches[row], self._caches[-1] = self._caches[-1], self._caches[row]
        return self._caches.pop()

    def step(self, tokens: Sequence[int]) -> Tensor:
        rows = zip(tokens, self._caches, strict=True)
        return torch.cat([self._forward.logits([token], cache) for token, cache in rows])


class PaddedRows:
    """Runs one forward pass for all rows.

    Rows lie in shared buffers, padded on the left so that all end at one column. A step writes the next
    column in place, where transformers' own cache would copy everything.
    """

    def __init__(self, forward: Forward) -> None:
        self._forward = forward
        self._buffers: list[Tensor] = []
        """Keys and values for each layer in turn, each [row, head, column, feature]."""
        self._lengths: list[int] = []
        self._end = 0

    def add(self, cache: Any) -> None:
        tensors, row = tensors_of(cache), len(self._lengths)
        length = tensors[0].shape[2]
        if not self._buffers:
            self._buffers, self._end = [tensor[:0, :, :0] for tensor in tensors], 0
        rows = len(self._buffers[0])
        if row == rows or length > self._end:
            self._reallocate(rows if row < rows else max(1, 2 * rows), max([length, *self._lengths]))
        for buffer, tensor in zip(self._buffers, tensors, strict=True):
            buffer[row, :, self._end - length : self._end] = tensor[0]
        self._lengths.append(length)

    def remove(self, row: int) -> Any:
        """Remove a row and return its cache. The last row takes its place."""
        last = len(self._lengths) - 1
        leaving, moving = (slice(self._end - self._lengths[at], self._end) for at in (row, last))
        cache = cache_of([buffer[row : row + 1, :, leaving] for buffer in self._buffers])
        if row != last:
            for buffer in self._buffers:
                buffer[row, :, moving] = buffer[last, :, moving]
        self._lengths[row] = self._lengths[last]
        self._lengths.pop()
        if not self._lengths:
            self._buffers = []
        return cache

    def step(self, tokens: Sequence[int]) -> Tensor:
        longest, device = max(self._lengths), self._forward.device
        if self._end == self._buffers[0].shape[2]:
            self._reallocate(len(self._buffers[0]), longest)
        views = [buffer[: len(tokens), :, self._end - longest : self._end + 1] for buffer in self._buffers]
        layers: list[Any] = [_Window(*pair) for pair in zip(views[::2], views[1::2], strict=True)]
        inputs = {"position_ids": torch.tensor(self._lengths, device=device)[:, None]}
        if min(self._lengths) < longest:
            inputs["attention_mask"] = torch.arange(longest, -1, -1, device=device) <= inputs["position_ids"]
        logits = self._forward.logits(tokens, Cache(layers=layers), **inputs)
        self._end += 1
        self._lengths = [length + 1 for length in self._lengths]
        return logits

    def _reallocate(self, rows: int, end: int) -> None:
        used, kept = len(self._lengths), max(self._lengths, default=0)
        # One at a time, so that memory never holds two whole caches.
        for at, old in enumerate(self._buffers):
            new = old.new_zeros(rows, old.shape[1], end + _SPARE_COLUMNS, old.shape[3])
            new[:used, :, end - kept : end] = old[:used, :, self._end - kept : self._end]
            self._buffers[at] = new
        self._end = end


class _Window(DynamicLayer):
    """One layer's part of the buffers, with a last column for the token that is being read."""

    keys: Tensor
    values: Tensor

    def __init__(self, keys: Tensor, values: Tensor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.keys, self.values, self.is_initialized = keys, values, True

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        self.keys[:, :, -1:] = key_states
        self.values[:, :, -1:] = value_states
        return self.keys, self.values

    def get_seq_length(self) -> int:
        return self.keys.shape[2] - 1


@dataclass(eq=False)
class Prefix:
    """The KV cache of some ids. An episode holds its own, so the memory is freed when the episode ends."""

    ids: list[int] = field(default_factory=list)
    cache: Any = None
    version: int = 0
    size: int = 0

    def clear(self) -> None:
        self.ids, self.cache, self.size = [], None, 0


class PrefixCache:
    """Holds episodes' caches between turns, and those of recent first prompts, within `most_bytes`."""

    def __init__(self, forward: Forward, most_bytes: int) -> None:
        self._forward, self._most_bytes = forward, most_bytes
        self._kept = weakref.WeakKeyDictionary[Prefix, None]()
        """The kept prefixes, the oldest first."""
        self._first_prompts = deque[Prefix](maxlen=_FIRST_PROMPTS_KEPT)
        # Long prompts are read in blocks, which bounds the attention mask. A GPU needs more to stay busy.
        self._block = 256 if forward.device.type == "cpu" else 1024

    def read(self, ids: list[int], own: Prefix, version: int, *, is_first_prompt: bool) -> Any:
        """Return a cache of `ids` that the caller may change, reading only what no kept cache holds."""
        done, cache = len(own.ids), own.cache
        if cache is None or own.version != version or ids[:done] != own.ids:
            done, cache = self._longest_shared(ids, version)
        own.clear()
        for start in range(done, len(ids), self._block):
            cache = self._forward.read(ids[start : start + self._block], cache)
        if is_first_prompt and done < len(ids) and self._forward.is_plain:
            self._first_prompts.append(Prefix())
            self.keep(self._first_prompts[-1], ids, cache_of(tensors_of(cache)), version)
        return cache

    def keep(self, prefix: Prefix, ids: list[int], cache: Any, version: int) -> None:
        prefix.ids, prefix.cache, prefix.version = ids, cache, version
        prefix.size = sum(_bytes_in(vars(layer).values()) for layer in cache.layers)
        self._kept.pop(prefix, None)
        self._kept[prefix] = None
        kept = list(self._kept)
        excess = sum(each.size for each in kept) - self._most_bytes
        if excess <= 0:
            return
        # First prompts go first: losing one costs time, but never changes a bit of what is sampled.
        for each in sorted(kept, key=lambda each: (each.version == version, each not in self._first_prompts)):
            if excess > 0:
                excess -= each.size
                each.clear()

    def clear(self) -> None:
        for each in list(self._kept):
            each.clear()

    def _longest_shared(self, ids: list[int], version: int) -> tuple[int, Any]:
        """Find the longest prefix of `ids` among the first prompts, and copy its cache.

        Only whole blocks or the whole prompt are shared, which gives the same bits as reading them again.
        """
        done, best = 0, None
        for first_prompt in self._first_prompts:
            if first_prompt.version != version:
                first_prompt.clear()
            elif (shared := self._shared_length(ids, first_prompt.ids)) > done:
                done, best = shared, first_prompt
        return done, best and cache_of([tensor[:, :, :done] for tensor in tensors_of(best.cache)])

    def _shared_length(self, ids: list[int], other: list[int]) -> int:
        if ids == other:
            return len(ids)
        at = 0
        while ids[at : at + self._block] == other[at : at + self._block]:
            at += self._block
        return at


def _bytes_in(values: Iterable[object]) -> int:
    """Add up the sizes of tensors, also in the lists and mappings where recurrent layers keep them."""
    total = 0
    for value in values:
        if isinstance(value, Tensor):
            total += value.nbytes
        elif isinstance(value, list | dict):
            total += _bytes_in(value.values() if isinstance(value, dict) else value)
    return total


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
        self._most_rows = config.batch_size if self._forward.is_plain else 1
        self._rows = self._no_rows()
        self._waiting = deque[Request]()
        self._running: list[Request] = []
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
            self._running.append(request)
            # The prompt's last token is read with the batch, which gives the first logits.
            ids, prefix = request.prompt[:-1], request.prefix
            try:
                cache = self._prefixes.read(
                    ids, prefix, request.version, is_first_prompt=request.is_first_prompt
                )
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # noqa: BLE001 - a prompt is read alone, so the batch is unharmed.
                self._running.pop().end(error)
            else:
                self._rows.add(cache)

    def _step(self) -> None:
        running = self._running
        logits = self._rows.step([(each.token_ids or each.prompt)[-1] for each in running])
        tokens, logprobs = sample(logits, self._temperature, [each.generator.random() for each in running])
        if math.isnan(sum(logprobs)):
            raise PolicyError('The model gives NaN. Check its weights, or set `dtype = "float32"`.')
        # From the end, because the last row takes the place of one that leaves.
        for row in reversed(range(len(running))):
            request, ids = running[row], running[row].token_ids
            ids.append(tokens[row])
            request.logprobs.append(logprobs[row])
            if ids[-1] in self._stop_ids or len(ids) == request.max_tokens or request.done.cancelled():
                cache = self._rows.remove(row)
                self._prefixes.keep(request.prefix, request.prompt + ids[:-1], cache, request.version)
                running[row] = running[-1]
                running.pop()
                request.end()

    def _fail(self, error: Exception) -> None:
        failed, self._running = self._running, []
        if isinstance(error, torch.OutOfMemoryError):
            # The episodes are tried again, and then there is more room.
            self._prefixes.clear()
            if len(failed) > 1:  # One prompt that is too long says nothing of how many fit.
                self._most_rows = len(failed) // 2
            error = PolicyError("The model ran out of memory. Lower `batch_size` or `kv_cache_mb`.")
        self._rows = self._no_rows()
        for request in failed:
            request.end(error)

    def _no_rows(self) -> PaddedRows | SeparateRows:
        return PaddedRows(self._forward) if self._most_rows > 1 else SeparateRows(self._forward)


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
            max_tokens=episode.token_budget(config.max_new_tokens, self.max_context, len(prompt)),
            generator=random.Random(episode.turn_seed),
            prefix=episode.state.setdefault("kv_cache", Prefix()),
            version=self.version,
            is_first_prompt=not episode.tokens,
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
