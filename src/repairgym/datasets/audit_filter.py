"""Names the flags of an audit, and chooses tasks by them."""

from collections.abc import Collection, Iterable

from repairgym.errors import InputError
from repairgym.task import Task

NOT_AUDITED = "not_audited"
AUDIT_FLAGS = (
    *("weak_tests", "hardcodable", "unstated_names", "unstated_behaviour", "leaks_fix"),
    *("flaky_tests", "skipped_tests", "empty_statement", "invalid", NOT_AUDITED),
)


def flags_of(task: Task) -> tuple[str, ...]:
    """List a task's flags. One that has none of the audit's columns is `not_audited`."""
    if task.mutants_caught is None and task.hardcodable is None and not task.audit_flags:
        return (NOT_AUDITED,)
    return tuple(dict.fromkeys((*task.audit_flags, *["hardcodable"] * bool(task.hardcodable))))


class AuditFilter:
    """Keeps the tasks that an audit has shown to meet the conditions. It is false if there are none."""

    def __init__(self, drop_flags: Iterable[str] | str | None, min_mutants_caught: float | None) -> None:
        names = [drop_flags] if isinstance(drop_flags, str) else list(drop_flags or ())
        if unknown := [name for name in names if name not in (*AUDIT_FLAGS, "any")]:
            raise InputError(
                f"{unknown[0]!r} is no audit flag. Give `any`, or some of {', '.join(AUDIT_FLAGS)}."
            )
        least = min_mutants_caught
        if least is not None and not (isinstance(least, int | float) and 0 <= least <= 1):
            raise InputError(f"min_mutants_caught is {least!r}. Give a share from 0 to 1.")
        self._unwanted, self._least = set(AUDIT_FLAGS if "any" in names else names), least

    def __bool__(self) -> bool:
        return bool(self._unwanted) or self._least is not None

    def keeps(self, flags: Collection[str], mutants_caught: float | None) -> bool:
        """Judge a task's findings. What an audit has not measured meets no condition."""
        if self and not {NOT_AUDITED, *self._unwanted}.isdisjoint(flags):
            return False
        return self._least is None or (mutants_caught is not None and mutants_caught >= self._least)
