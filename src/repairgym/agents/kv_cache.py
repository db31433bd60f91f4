"""Runs a model over KV caches, and keeps those between turns, so that the model reads each token once.

Each sequence has a cache of its own. It joins and leaves a batch without being copied, and a step costs the
sum of the rows' lengths, however long the longest is.
"""

import copy
import inspect
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer

from repairgym.agents.attention import attention_by_sequence, is_supported, recurrent_layers

_GROWTH = 256
"""A cache's room is a multiple of this many tokens."""
_FIRST_PROMPTS_KEPT = 16


@dataclass(eq=False)
class KVCache:
    """What a model remembers of one sequence."""

    length: int = 0
    room: int = 0
    """How many tokens `buffers` are to hold. Each grows to that when it is next written."""
    buffers: list[Tensor] = field(default_factory=list)
    """Each attention layer's keys and then its values, as [1, heads, room, width]."""
    states: Any = None
    """transformers' own cache. It holds recurrent states, or everything if the model is not batched."""

    @property
    def size(self) -> int:
        layers = [] if self.states is None else [vars(layer) for layer in self.states.layers]
        return _bytes_in([self.buffers, layers])

    def reserve(self, length: int) -> None:
        self.room = max(self.room, -(-length // _GROWTH) * _GROWTH)

    def copy(self, length: int) -> "KVCache":
        """Copy the cache of the first tokens. One with `states` can only be copied whole."""
        buffers = [buffer[:, :, :length].clone() for buffer in self.buffers]
        return KVCache(length, length, buffers, copy.deepcopy(self.states))

    def append(self, at: int, new: Tensor) -> Tensor:
        """Write new tokens' keys or values into a buffer, and return those of all tokens."""
        if at == len(self.buffers):
            self.buffers.append(new[:, :, :0])
        buffer, tokens = self.buffers[at], new.shape[2]
        if buffer.shape[2] < self.room:
            old, buffer = buffer, new.new_empty(1, new.shape[1], self.room, new.shape[3])
            buffer[:, :, : self.length] = old[:, :, : self.length]
            self.buffers[at] = buffer
        buffer.narrow(2, self.length, tokens).copy_(new)
        return buffer.narrow(2, 0, self.length + tokens)


def _bytes_in(value: object) -> int:
    if isinstance(value, list | dict):
        return sum(map(_bytes_in, value.values() if isinstance(value, dict) else value))
    return value.nbytes if isinstance(value, Tensor) else 0


class _CachedRows:
    """The layout of one forward pass, in which each row goes on from its own cache."""

    def __init__(self, caches: Sequence[KVCache]) -> None:
        self._caches, self._buffers_used = caches, 0

    def split(self, query: Tensor, key: Tensor, value: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        at, self._buffers_used = self._buffers_used, self._buffers_used + 2
        rows = zip(self._caches, *(torch.split(states, 1) for states in (query, key, value)), strict=True)
        for cache, own_query, own_key, own_value in rows:
            yield own_query, cache.append(at, own_key), cache.append(at + 1, own_value)


class _KeepsNothing(DynamicLayer):  # type: ignore[no-untyped-call]
    """Stands in for an attention layer in transformers' cache of a hybrid model."""

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return key_states, value_states


class Forward:
    """A model's forward pass over the caches of one or more sequences."""

    def __init__(self, model: Any) -> None:
        self.model, self.device = model, model.device
        plain = model.get_base_model() if hasattr(model, "get_base_model") else model
        takes = inspect.signature(plain.forward).parameters
        # transformers renamed this argument during version 5, and state-space models have their own.
        self._cache_name = next((n for n in ("cache", "cache_params") if n in takes), "past_key_values")
        self._recurrent = recurrent_layers(model.config)
        self.batches = is_supported(model.config)
        """Several rows fit in one pass. Any other model runs on its own attention and cache."""
        self.reads_in_parts = self.batches or not self._recurrent
        """Some recurrent layers, as Mamba's, forget their state when given several tokens at once."""

    def read(self, ids: Sequence[int], cache: KVCache) -> None:
        """Read `ids` into the cache. No logits are computed."""
        self._run([ids], [cache], logits_to_keep=torch.empty(0, dtype=torch.long, device=self.device))

    def logits(self, tokens: Sequence[int], caches: Sequence[KVCache]) -> Tensor:
        """Read one more token into each cache, and return the logits that follow."""
        return self._run([[token] for token in tokens], caches)[:, -1]

    def _run(self, ids: Sequence[Sequence[int]], caches: Sequence[KVCache], **inputs: Any) -> Tensor:
        inputs["input_ids"], tokens = torch.tensor(ids, device=self.device), len(ids[0])
        if self.batches:
            logits: Tensor = self._run_rows(caches, tokens, inputs).logits
        else:
            [cache] = caches
            output = self.model(use_cache=True, **{self._cache_name: cache.states}, **inputs)
            logits, cache.states = output.logits, getattr(output, self._cache_name)
        for cache in caches:
            cache.length += tokens
        return logits

    def _run_rows(self, caches: Sequence[KVCache], tokens: int, inputs: dict[str, Any]) -> Any:
        for cache in caches:
            cache.reserve(cache.length + tokens)
        positions = torch.tensor([cache.length for cache in caches])[:, None] + torch.arange(tokens)
        inputs |= {"position_ids": positions.to(self.device), "layout": _CachedRows(caches)}
        with attention_by_sequence(self.model):
            if not self._recurrent:
                return self.model(use_cache=False, **inputs)
            states = self._joined_states(caches)
            output = self.model(use_cache=True, **{self._cache_name: states}, **inputs)
        if len(caches) > 1:
            for joined, *own in self._state_tensors([states, *(cache.states for cache in caches)]):
                torch._foreach_copy_(own, torch.split(joined, 1))
        return output

    def _joined_states(self, caches: Sequence[KVCache]) -> Any:
        """Return a cache of transformers' kind with the recurrent states of all rows."""
        first = caches[0]
        if first.states is None:
            first.states = DynamicCache(config=self.model.config)
            for at in set(range(len(first.states.layers))).difference(self._recurrent):
                first.states.layers[at] = _KeepsNothing()  # type: ignore[no-untyped-call]
        if len(caches) == 1:
            return first.states
        tensors = self._state_tensors([cache.states for cache in caches])
        return copy.deepcopy(first.states, {id(own[0]): torch.cat(own) for own in tensors})

    def _state_tensors(self, caches: Sequence[Any]) -> Iterator[list[Tensor]]:
        """Yield each recurrent state's tensor in each of transformers' caches."""
        for at in self._recurrent:
            for kind in ("conv_states", "recurrent_states"):
                states = [getattr(cache.layers[at], kind) for cache in caches]
                yield from ([own[key] for own in states] for key, x in states[0].items() if x is not None)


@dataclass(eq=False)
class Prefix:
    """The KV cache of some ids. An episode holds its own, so the memory is freed when the episode ends."""

    ids: list[int] = field(default_factory=list)
    cache: KVCache | None = None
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
        # Long prompts are read in blocks, which bounds the activations. A GPU needs more to stay busy.
        self._block = 256 if forward.device.type == "cpu" else 2048

    def read(self, ids: list[int], own: Prefix, version: int, *, is_first_prompt: bool) -> KVCache:
        """Return a cache of `ids` that the caller may change, reading only what no kept cache holds."""
        cache = own.cache
        if cache is None or own.version != version or ids[: len(own.ids)] != own.ids:
            cache = self._longest_shared(ids, version)
        own.clear()
        block = self._block
        if not self._forward.reads_in_parts and cache.length < len(ids):
            cache, block = KVCache(), len(ids)
        done = cache.length
        cache.reserve(len(ids) + 1)
        for start in range(done, len(ids), block):
            self._forward.read(ids[start : start + block], cache)
        if is_first_prompt and done < len(ids):
            self._first_prompts.append(Prefix())
            self.keep(self._first_prompts[-1], ids, cache.copy(len(ids)), version)
        return cache

    def keep(self, prefix: Prefix, ids: list[int], cache: KVCache, version: int) -> None:
        prefix.ids, prefix.cache, prefix.version, prefix.size = ids, cache, version, cache.size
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

    def _longest_shared(self, ids: list[int], version: int) -> KVCache:
        """Find the longest prefix of `ids` among the first prompts, and copy its cache."""
        done, best = 0, KVCache()
        for first_prompt in self._first_prompts:
            if first_prompt.version != version:
                first_prompt.clear()
            elif first_prompt.cache and (shared := self._shared_length(ids, first_prompt)) > done:
                done, best = shared, first_prompt.cache
        return best.copy(done)

    def _shared_length(self, ids: list[int], other: Prefix) -> int:
        """Count the whole prompt or whole blocks, which give the same bits as reading them again."""
        if ids == other.ids:
            return len(ids)
        at, can_cut = 0, other.cache and other.cache.states is None
        while can_cut and ids[at : at + self._block] == other.ids[at : at + self._block]:
            at += self._block
        return at
