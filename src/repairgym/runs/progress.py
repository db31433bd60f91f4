"""How far a rollout or an evaluation has come."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

_WINDOW_SECONDS = 30.0
_QUIET_SECONDS = 0.25
"""Turns may come far faster than anyone can read."""


@dataclass(frozen=True)
class Progress:
    """What `on_progress` gets: once before any work, and then at each change.

    The counts are of episodes or predictions, and include what earlier runs in the folder have graded.
    """

    total: int
    done: int
    resolved: int
    errors: int
    tokens_per_second: float
    """Sampled in the last 30 seconds."""


class _Ended(Protocol):
    @property
    def outcome(self) -> str: ...


class Tally:
    def __init__(
        self, total: int, done: int, resolved: int, tell: Callable[[Progress], object] | None
    ) -> None:
        self._total, self._done, self._resolved, self._errors = total, done, resolved, 0
        self._tell = tell or (lambda _: None)
        self._recent = deque[tuple[float, int]]()
        self._recent_tokens = 0
        self._started = self._told = time.monotonic()
        self._report()

    def add_tokens(self, count: int) -> None:
        self._recent.append((now := time.monotonic(), count))
        self._recent_tokens += count
        if now - self._told > _QUIET_SECONDS:
            self._report()

    def add(self, ended: _Ended) -> None:
        self._done += 1
        self._resolved += ended.outcome == "resolved"
        self._errors += ended.outcome == "error"
        self._report()

    def _report(self) -> None:
        self._told = now = time.monotonic()
        while self._recent and self._recent[0][0] < now - _WINDOW_SECONDS:
            self._recent_tokens -= self._recent.popleft()[1]
        rate = self._recent_tokens / max(1.0, min(_WINDOW_SECONDS, now - self._started))
        self._tell(Progress(self._total, self._done, self._resolved, self._errors, rate))
