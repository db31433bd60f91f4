"""KV caches of what the model has already read, so that it reads each token once."""

import weakref
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from repairgym.agents.sampling.batches import Forward, cache_of, tensors_of

_OPENINGS_KEPT = 16


@dataclass(eq=False)
class Prefix:
    """An episode holds its own, so the memory is freed when the episode ends."""

    ids: list[int] = field(default_factory=list)
    cache: Any = None
    version: int = 0
    size: int = 0

    def clear(self) -> None:
        self.ids, self.cache, self.size = [], None, 0


class Prefixes:
    """Holds episodes' caches between their turns, and those of recent first prompts, within `most_bytes`."""

    def __init__(self, forward: Forward, most_bytes: int) -> None:
        self._forward, self._most_bytes = forward, most_bytes
        self._kept = weakref.WeakKeyDictionary[Prefix, None]()
        """The oldest first."""
        self._openings = deque[Prefix](maxlen=_OPENINGS_KEPT)
        # Long prompts are read in blocks, which bounds the attention mask. A GPU needs more to stay busy.
        self._block = 256 if forward.device.type == "cpu" else 1024

    def read(self, ids: list[int], own: Prefix, version: int, *, is_opening: bool) -> Any:
        """The cache after `ids`, for the caller to change."""
        done, cache = len(own.ids), own.cache
        if cache is None or own.version != version or ids[:done] != own.ids:
            done, cache = self._longest_opening(ids, version)
        own.clear()
        for start in range(done, len(ids), self._block):
            cache = self._forward.read(ids[start : start + self._block], cache)
        if is_opening and done < len(ids) and self._forward.is_plain:
            self._openings.append(Prefix())
            self.keep(self._openings[-1], ids, cache_of(tensors_of(cache)), version)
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
        # Openings go first: losing one costs time, but never changes a bit of what is sampled.
        for each in sorted(kept, key=lambda each: (each.version == version, each not in self._openings)):
            if excess > 0:
                excess -= each.size
                each.clear()

    def clear(self) -> None:
        for each in list(self._kept):
            each.clear()

    def _longest_opening(self, ids: list[int], version: int) -> tuple[int, Any]:
        """Shares whole blocks or the whole prompt, which gives the very bits that reading it would."""
        done, best = 0, None
        for opening in self._openings:
            if opening.version != version:
                opening.clear()
            elif (shared := self._shared_length(ids, opening.ids)) > done:
                done, best = shared, opening
        return done, best and cache_of([tensor[:, :, :done] for tensor in tensors_of(best.cache)])

    def _shared_length(self, ids: list[int], other: list[int]) -> int:
        if ids == other:
            return len(ids)
        at = 0
        while ids[at : at + self._block] == other[at : at + self._block]:
            at += self._block
        return at


def _bytes_in(values: Iterable[object]) -> int:
    """Recurrent layers keep their states in lists or mappings."""
    total = 0
    for value in values:
        if isinstance(value, Tensor):
            total += value.nbytes
        elif isinstance(value, list | dict):
            total += _bytes_in(value.values() if isinstance(value, dict) else value)
    return total
