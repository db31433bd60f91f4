"""The replies that are being sampled, as rows that join and leave between any two tokens."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

_SPARE_COLUMNS = 128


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
        """The cache after `ids`. No logits are computed."""
        nowhere = torch.empty(0, dtype=torch.long, device=self.device)
        # Made without the config, it keeps what a sliding window has passed. The model's masks hide that.
        cache = DynamicCache() if cache is None and self.is_plain else cache
        return getattr(self._run([ids], cache, logits_to_keep=nowhere), self._cache_name)

    def logits(self, tokens: Sequence[int], cache: Any, **inputs: Tensor) -> Tensor:
        """After one more token in each row."""
        logits: Tensor = self._run([[token] for token in tokens], cache, **inputs).logits
        return logits[:, -1]

    def _run(self, ids: Sequence[Sequence[int]], cache: Any, **inputs: Tensor) -> Any:
        tensor = torch.tensor(ids, device=self.device)
        return self.model(input_ids=tensor, use_cache=True, **{self._cache_name: cache}, **inputs)


def cache_of(tensors: Sequence[Tensor]) -> DynamicCache:
    """A copy of each layer's keys and values, given in turn."""
    cache = DynamicCache()
    for layer, (keys, values) in enumerate(zip(tensors[::2], tensors[1::2], strict=True)):
        cache.update(keys, values, layer)
    return cache


def tensors_of(cache: Any) -> list[Tensor]:
    return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]


class SeparateRows:
    """A forward pass for each row. It suits any kind of cache, and no row changes another's last bits."""

    def __init__(self, forward: Forward) -> None:
        self._forward = forward
        self._caches: list[Any] = []

    def add(self, cache: Any) -> None:
        self._caches.append(cache)

    def remove(self, row: int) -> Any:
        """The row's cache. The last row takes its place."""
        self._caches[row], self._caches[-1] = self._caches[-1], self._caches[row]
        return self._caches.pop()

    def step(self, tokens: Sequence[int]) -> Tensor:
        rows = zip(tokens, self._caches, strict=True)
        return torch.cat([self._forward.logits([token], cache) for token, cache in rows])


class PaddedRows:
    """One forward pass for all rows.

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
        """The row's cache. The last row takes its place."""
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
