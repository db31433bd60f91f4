"""Chooses the tasks of GRPO's next step."""

import random
from collections.abc import Collection, Mapping, Sequence
from typing import Any

RETRY_EPOCHS = 4
"""A task that was set aside is played again this many epochs later, since the model has changed by then."""


class Curriculum:
    """Epochs of shuffled tasks, less those whose resolve rate lies outside `wanted`."""

    def __init__(
        self, rates: Mapping[str, float | None], seed: int, wanted: Sequence[float] | None = None
    ) -> None:
        """`rates` has every task, with None where its resolve rate is not known yet."""
        self._rates = dict(rates)
        self._seed = seed
        self._low, self._high = wanted or (0.0, 1.0)
        self._last_epoch: dict[str, int] = {}
        self._epoch, self._position = 0, 0
        self._order = self._shuffled()

    def draw(self, count: int) -> list[str]:
        """Draw the next `count` distinct tasks, or all if there are fewer."""
        drawn: dict[str, None] = {}
        while len(drawn) < min(count, len(self._order)):
            if self._position == len(self._order):
                self._epoch, self._position = self._epoch + 1, 0
                self._order = self._shuffled()
            name = self._order[self._position]
            self._position += 1
            is_due = self._epoch - self._last_epoch.get(name, 0) >= RETRY_EPOCHS
            if name not in drawn and (is_due or self._is_wanted(name)):
                drawn[name] = None
                self._last_epoch[name] = self._epoch
        return list(drawn)

    def record(self, name: str, resolved: Collection[bool]) -> None:
        """Update a task's resolve rate. The newest group counts as much as all before it."""
        if resolved:
            rate, earlier = sum(resolved) / len(resolved), self._rates[name]
            self._rates[name] = rate if earlier is None else (earlier + rate) / 2

    @property
    def set_aside(self) -> int:
        return sum(not self._is_wanted(name) for name in self._rates)

    def state(self) -> dict[str, Any]:
        """Copy the state, as JSON values."""
        return {
            "epoch": self._epoch,
            "position": self._position,
            "rates": dict(self._rates),
            "last_epoch": dict(self._last_epoch),
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        self._epoch, self._position = state["epoch"], state["position"]
        # Tasks that this run leaves out are not brought back.
        self._rates = {name: rate for name, rate in state["rates"].items() if name in self._rates}
        self._last_epoch, self._order = dict(state["last_epoch"]), self._shuffled()
        self._position = min(self._position, len(self._order))

    def _is_wanted(self, name: str) -> bool:
        rate = self._rates[name]
        return rate is None or self._low <= rate <= self._high

    def _shuffled(self) -> list[str]:
        return random.Random(f"{self._seed}/{self._epoch}").sample(sorted(self._rates), len(self._rates))
