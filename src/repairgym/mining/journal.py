"""Every finished job's outcomes, as a journal has them."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from repairgym.mining.funnel import ERROR, TIMEOUT, Outcome
from repairgym.store.journal import Journal, Place


class Outcomes:
    """By the job's key. Memory holds where each line is, not what it says."""

    def __init__(self, journal: Journal, timeout: float = 0) -> None:
        self._journal, self._timeout = journal, timeout
        self._places: dict[str, Place] = {}
        self._settled: set[str] = set()
        self.settings: set[str] = set()
        """The keys of the settings under which earlier runs wrote."""
        for place, entry in journal.entries():
            with suppress(ValueError, TypeError, KeyError):  # It is damaged, so its job runs again.
                self._note(entry["key"], _outcomes(entry), place, entry.get("timeout", 0))
                self.settings.add(entry["settings"])

    def is_settled(self, key: str) -> bool:
        """Whether the job has finished with no failure of ours, or has had all the time that it may."""
        return key in self._settled

    def of(self, key: str) -> list[Outcome]:
        return _outcomes(self._journal.read(self._places[key]))

    def add(self, key: str, settings: str, outcomes: Sequence[Outcome]) -> None:
        rows = [outcome.model_dump(exclude_unset=True) for outcome in outcomes]
        entry: dict[str, object] = {"outcomes": rows, "key": key, "settings": settings}
        if any(outcome.stage == TIMEOUT for outcome in outcomes):
            entry["timeout"] = self._timeout
        self._note(key, outcomes, self._journal.add(entry), self._timeout)

    def _note(self, key: str, outcomes: Sequence[Outcome], place: Place, timeout: float) -> None:
        self._places[key] = place
        stages = {outcome.stage for outcome in outcomes}
        if ERROR in stages or (TIMEOUT in stages and timeout < self._timeout):
            self._settled.discard(key)
        else:
            self._settled.add(key)


def _outcomes(entry: dict[str, Any]) -> list[Outcome]:
    return [Outcome.model_validate(row) for row in entry["outcomes"]]
