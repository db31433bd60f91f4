"""Defines an example that is still being worked on, and lists the parts that it might do without."""

import ast
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from repairgym.harness.evaluation.audit.wrong_fixes import WrongFix
from repairgym.languages.python.parsing import bound
from repairgym.mining.statements.reproducer import PREAMBLE, Cut, Reproducer
from repairgym.mining.statements.rewriting import is_assertion
from repairgym.mining.statements.running import SCRIPT
from repairgym.mining.statements.sources import Function, used
from repairgym.mining.statements.symptoms import HANG, Symptom

_MOST_TRIES, MOST_SLOW_TRIES, _MOST_HANGING_TRIES = 24, 6, 2
"""How many changes to one example are tried at a time: as a script, under pytest, and if it hangs."""


@dataclass(frozen=True)
class Draft:
    """An example that passes with the fix, and what fails in it without."""

    test_ids: tuple[str, ...]
    reproducer: Reproducer
    failures: Mapping[int, Symptom]
    """The steps that show the bug, by number. No change may make one of them pass."""
    deciding: Mapping[int, WrongFix] = field(default_factory=dict)
    """The steps without which a wrong fix would pass the report's examples, each with such a fix."""

    @property
    def first(self) -> Symptom:
        return next(iter(self.failures.values()))

    def with_one_check_less(self) -> "Draft | None":
        """Leave out the last step that fails, unless no assertion would be left."""
        *kept, last = self.failures
        if not any(at != PREAMBLE and is_assertion(self.reproducer.steps[at]) for at in kept):
            return None
        shorter = self.reproducer.without(frozenset(range(kept[-1] + 1, last + 1)))
        return replace(self, reproducer=shorter, failures={at: self.failures[at] for at in kept})

    @property
    def tries(self) -> int:
        if self.first.error == HANG:
            return _MOST_HANGING_TRIES
        return _MOST_TRIES if self.reproducer.path == SCRIPT else MOST_SLOW_TRIES


def _spare(draft: Draft) -> list[int]:
    steps, needed = draft.reproducer.steps, {*draft.failures, *draft.deciding}
    return [at for at, x in enumerate(steps) if at not in needed and not isinstance(x, ast.Pass)]


def large_cuts(draft: Draft) -> list[Cut]:
    """List ever larger cuts: the steps after the last needed one, then idle cases, then other assertions."""
    needed, spare = {*draft.failures, *draft.deciding}, _spare(draft)
    later = {at for at in spare if at > max(needed)}
    cases = {at for case in draft.reproducer.cases if needed.isdisjoint(case) for at in case}
    checks = {at for at in spare if is_assertion(draft.reproducer.steps[at])}
    cuts = (later, later | cases, later | cases | checks)
    return list(dict.fromkeys(frozenset[int | str](steps) for steps in cuts if steps))


def small_cuts(draft: Draft) -> list[Cut]:
    """List each step, the last first, with the later ones that could not run without it.

    A step that gives a name another value goes only with its readers, or they would repeat an earlier case.
    """
    steps, spare, cuts = draft.reproducer.steps, _spare(draft), list[Cut]()
    varying, first = set[str](), dict[str, str]()
    for step in steps:
        code = ast.dump(step)
        varying |= {x for x in bound(step) if first.setdefault(x, code) != code or used(step) & varying}
    for start in reversed(spare):
        earlier = set[str]().union(*map(bound, steps[:start]))
        gone, lost = {start}, bound(steps[start]) - (earlier - varying)
        for at in range(start + 1, len(steps)):
            if used(steps[at]) & lost:
                gone.add(at)
                lost |= bound(steps[at])
            else:
                lost -= bound(steps[at])
        if gone.issubset(spare):
            cuts.append(frozenset(gone))
    return cuts


def method_cuts(draft: Draft) -> list[Cut]:
    """List each method of a helper that nothing else in the example names."""
    form = draft.reproducer
    mentions = Counter(re.findall(r"\w+", form.shown().code))
    owners = (x for x in form.helpers if isinstance(x, ast.ClassDef))
    methods = ((owner.name, x.name) for owner in owners for x in owner.body if isinstance(x, Function))
    return [frozenset([f"{a}.{b}"]) for a, b in methods if mentions[b] == 1 and not b.endswith("__")]
