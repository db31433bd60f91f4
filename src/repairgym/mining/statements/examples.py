"""Finds short Python examples of a bug by running them: which steps fail or can go, which inputs can change.

An example is run without the fix and with it after each change, so none rests on what its code seems to do.
"""

import ast
import posixpath
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate, islice
from operator import or_
from typing import TypeVar

from repairgym.harness.evaluation.audit.fairness import text_of, words
from repairgym.harness.evaluation.audit.wrong_fixes import WrongFix, wrong_fixes
from repairgym.mining.statements.drafts import MOST_SLOW_TRIES, Draft, large_cuts, method_cuts, small_cuts
from repairgym.mining.statements.evidence import Evidence
from repairgym.mining.statements.nearby import Swaps
from repairgym.mining.statements.reproducer import PREAMBLE, Cut, Reproducer, reproducers, sides_of
from repairgym.mining.statements.rewriting import is_assertion
from repairgym.mining.statements.running import SCRIPT, ExampleRunner, Result
from repairgym.mining.statements.scenario import find_test
from repairgym.mining.statements.sources import Sources
from repairgym.mining.statements.symptoms import Symptom
from repairgym.mining.statements.variation import (
    joint_swaps,
    single_swaps,
    spelled_names,
    vocabulary_of,
    with_results,
    with_swaps,
)

_MOST_TESTS, _MOST_CASES, _MOST_CHECKS = 16, 16, 4
_MOST_WRONG_FIXES, _MOST_SPARE_DRAFTS = 40, 6
_MAX_DATA_CHARACTERS = 2000

_Item = TypeVar("_Item")


class ExampleFinder:
    """Makes drafts from the failing tests. Each round of trials serves all the drafts at once."""

    def __init__(
        self, evidence: Evidence, runner: ExampleRunner, needed: Collection[str], allows_scripts: bool
    ) -> None:
        self._allows_scripts = allows_scripts
        self._evidence, self._runner, self._needed = evidence, runner, set(needed)
        self._sources = Sources(evidence.files_with_tests)

    def drafts(self) -> list[Draft]:
        """Give an example for each of a few tests. Tests that came with the fix say most about it."""
        new, old = self._failing_tests()
        found = self._probed(new)
        shown = set[str]().union(*(words(x.reproducer.shown().code) for x in found))
        if not found or self._needed - shown:
            found += self._probed(old)
        found.sort(key=lambda x: (x.reproducer.path != SCRIPT, len(_longest_case(x.reproducer))))
        if not self._evidence.injected:  # Undoing one small change leaves little room for doubt.
            found = self._with_deciding_steps(found)
        spare = [x for x in found if not (x.deciding or self._needed & words(_longest_case(x.reproducer)))]
        unwanted = [] if self._evidence.faults else spare[_MOST_SPARE_DRAFTS:]
        return self._shortened([self._telling(x) for x in found if x not in unwanted])

    def _failing_tests(self) -> tuple[list[list[str]], list[list[str]]]:
        """Group the failing cases by test, apart for the tests that the fix added or changed."""
        evidence, before = self._evidence, Sources(self._evidence.files)
        cases: dict[str, list[str]] = {}
        for test_id in sorted(evidence.failures):
            cases.setdefault(test_id.partition("[")[0], []).append(test_id)
        code = {test: _code(self._sources, test) for test in cases}
        tests = sorted(cases, key=lambda x: (-len(self._needed & words(code[x])), len(code[x])))
        new = [x for x in tests if evidence.injected or code[x] != _code(before, x)]
        if evidence.faults:  # One test's cases may be due to different faults.
            return [[name] for name in sorted(evidence.failures)], []
        most = 1 if evidence.injected else _MOST_CASES
        chosen = {test: _spread(cases[test], most) for test in tests}
        return [chosen[x] for x in new[:_MOST_TESTS]], [chosen[x] for x in tests if x not in new][:3]

    def _probed(self, tests: Sequence[list[str]]) -> list[Draft]:
        """Give each test's first form that passes with the fix and fails without it."""
        waiting = {tuple(ids): self._forms(ids) for ids in tests}
        found: dict[tuple[str, ...], Draft] = {}
        while tried := {
            ids: x for ids, forms in waiting.items() if ids not in found for x in islice(forms, 1)
        }:
            for (ids, form), before in zip(tried.items(), self._tried(list(tried.values())), strict=True):
                if before:
                    found[ids] = Draft(ids, form, before)
        return [found[ids] for ids in waiting if ids in found]

    def _forms(self, test_ids: Sequence[str]) -> Iterator[Reproducer]:
        # Code that is nested too deeply, or that is no longer Python once it is flattened, gives no form.
        with suppress(RecursionError):
            for form in reproducers(self._evidence, self._sources, test_ids):
                if form.path == SCRIPT and not self._allows_scripts:
                    continue
                with suppress(SyntaxError, ValueError):
                    whole = form.completed()
                    yield replace(whole, data=self._data_for(whole.instrumented().code))

    def _data_for(self, code: str) -> dict[str, str]:
        """Give the short data files that came with the fix, and that the code seems to name."""
        data = {}
        for change in self._evidence.tests:
            stem = re.escape(posixpath.splitext(posixpath.basename(change.path))[0])
            text = "" if change.path.endswith(".py") else text_of(change.new)
            if 0 < len(text) <= _MAX_DATA_CHARACTERS and re.search(rf"['/]{stem}['.]", code):
                data[change.path] = text.removesuffix("\n") + "\n"
        return data

    def _with_deciding_steps(self, drafts: list[Draft]) -> list[Draft]:
        """Mark enough steps to fail each wrong fix that any of the drafts fails.

        A solver who made that mistake could pass the examples and fail the hidden tests. The first drafts are
        preferred, and then those that have a marked step already.
        """
        found = wrong_fixes(self._evidence.language, self._evidence.fix)
        wrongs = [x for x in found if not x.distance and x.path.endswith(".py")][:_MOST_WRONG_FIXES]
        marked: dict[int, dict[int, WrongFix]] = {}
        programs = [draft.reproducer.instrumented() for draft in drafts]
        slow = [at for at, x in enumerate(programs) if x.path != SCRIPT][_MOST_SPARE_DRAFTS:]
        for wrong in wrongs if any(len(x.reproducer.steps) > 1 for x in drafts) or drafts[1:] else ():
            for group in (list(marked), [x for x in range(len(drafts)) if x not in (*marked, *slow)]):
                imports = _imports([drafts[at].reproducer for at in group])
                results = self._runner.run_with(wrong, [programs[at] for at in group], imports)
                failed = {at: x.failures for at, x in zip(group, results, strict=True) if x.failures}
                if failed and not any(
                    PREAMBLE in steps or marked.get(at, {}).keys() & steps.keys()
                    for at, steps in failed.items()
                ):
                    at = next(iter(failed))
                    marked.setdefault(at, {})[min(failed[at])] = wrong
                if failed:
                    break
        return [replace(x, deciding=marked.get(at, {})) for at, x in enumerate(drafts)]

    def _telling(self, draft: Draft) -> Draft:
        """Choose the failures to show: the first, any that decides or has a needed word, and a few more."""
        form, failures = draft.reproducer, draft.failures
        checks = [at for at in failures if at != PREAMBLE and is_assertion(form.steps[at])]
        chosen = {*islice(failures, 1), *(checks or [x for x in failures if x >= 0])[:1], *draft.deciding}
        unshown = set(self._needed)
        for at in failures if not self._evidence.injected else ():
            if at != PREAMBLE and (has := unshown & words(ast.unparse(form.steps[at]))):
                unshown -= has
                chosen.add(at)
        chosen |= {x for at in chosen for x in [x for x in checks if x >= at][:1]}
        room = 0 if self._evidence.injected else _MOST_CHECKS - len(chosen.intersection(checks))
        chosen.update(_spread([x for x in reversed(checks) if x not in chosen], room))
        return replace(draft, failures={at: failure for at, failure in failures.items() if at in chosen})

    def _run(self, forms: Sequence[Reproducer], fixed: bool) -> list[Result]:
        return self._runner.run([form.instrumented() for form in forms], fixed=fixed, imports=_imports(forms))

    def _tried(self, forms: Sequence[Reproducer]) -> list[Mapping[int, Symptom]]:
        """Give each form's failures without the fix, or none if it does not pass with the fix."""
        after = self._run(forms, fixed=True)
        before = iter(
            self._run([x for x, late in zip(forms, after, strict=True) if late.passed], fixed=False)
        )
        return [
            {
                at: _oriented(x, form.steps[at : at + 1], late.values.get(at))
                for at, x in next(before).failures.items()
            }
            if late.passed
            else {}
            for form, late in zip(forms, after, strict=True)
        ]

    def _holding(
        self,
        drafts: Sequence[Draft],
        changes: Sequence[Sequence[_Item]],
        apply: Callable[[Reproducer, _Item], Reproducer],
        is_exact: bool,
    ) -> list[list[tuple[_Item, Draft]]]:
        """Try each draft with each of its changes, and give those that keep its failures.

        The same steps must raise the same errors, and with `is_exact` have the same messages and values.
        """

        def said(symptom: Symptom) -> object:
            return replace(symptom, calls=()) if is_exact else symptom.error

        trials = [(at, x, apply(drafts[at].reproducer, x)) for at, own in enumerate(changes) for x in own]
        held: list[list[tuple[_Item, Draft]]] = [[] for _ in drafts]
        for (at, change, form), found in zip(trials, self._tried([x[2] for x in trials]), strict=True):
            old = drafts[at].failures
            is_alike = all(x in found and said(found[x]) == said(old[x]) for x in old)
            if is_alike and min(found) == min(old):
                held[at].append(
                    (change, replace(drafts[at], reproducer=form, failures={x: found[x] for x in old}))
                )
        return held

    def _still_deciding(self, held: list[tuple[Swaps, Draft]]) -> list[tuple[Swaps, Draft]]:
        """Keep the variations of one draft that fail the wrong fixes that it fails, as at a boundary."""
        for wrong in held[0][1].deciding.values() if held else ():
            forms = [draft.reproducer for _, draft in held]
            results = self._runner.run_with(wrong, [x.instrumented() for x in forms], _imports(forms))
            held = [each for each, result in zip(held, results, strict=True) if not result.passed]
        return held

    def _shortened(self, drafts: list[Draft]) -> list[Draft]:
        """Take out what makes no difference: first other cases and assertions, then any step or method."""

        def cut(changes: Sequence[Sequence[Cut]]) -> list[list[tuple[Cut, Draft]]]:
            return self._holding(drafts, changes, Reproducer.without, is_exact=True)

        def best(held: Sequence[Sequence[tuple[Cut, Draft]]]) -> list[Draft]:
            return [
                max(x, key=lambda y: len(y[0]))[1] if x else old for x, old in zip(held, drafts, strict=True)
            ]

        drafts = best(cut([large_cuts(draft) for draft in drafts]))
        drafts = [replace(draft, reproducer=draft.reproducer.completed()) for draft in drafts]
        singles = cut([[*small_cuts(x)[: x.tries], *method_cuts(x)[: x.tries]] for x in drafts])
        together = cut([[*accumulate((steps for steps, _ in x), or_)][1:] for x in singles])
        drafts = best([[*one, *other] for one, other in zip(singles, together, strict=True)])
        return [replace(draft, reproducer=draft.reproducer.completed()) for draft in drafts]

    def varied(self, drafts: Sequence[Draft]) -> list[Draft | None]:
        """Give each draft with other inputs than its test's, where some show the same failure.

        A word or a number is replaced throughout, so that what is expected follows from the test's own claim.
        Only if none can be is the expected value taken from the reference fix.
        """
        vocabulary = vocabulary_of(self._evidence)
        special = [vocabulary | spelled_names(draft.reproducer) for draft in drafts]
        options = [single_swaps(x, own)[: x.tries] for x, own in zip(drafts, special, strict=True)]

        def covers(possible: Sequence[Sequence[Swaps]]) -> list[list[Swaps]]:
            return list(map(joint_swaps, (x.reproducer for x in drafts), possible, special))

        # Most inputs are only passed through, so changing them all at once is tried first.
        bold = self._holding(drafts, [x[-1:] for x in covers(options)], with_swaps, is_exact=False)
        bold = list(map(self._still_deciding, bold))
        options = [[] if held else x for x, held in zip(options, bold, strict=True)]
        singles = self._holding(drafts, options, with_swaps, is_exact=False)
        larger = [x[1:] for x in covers([[swaps for swaps, _ in held] for held in singles])]
        together = self._holding(drafts, larger, with_swaps, is_exact=False)
        tried = ([*reversed(one), *more] for one, more in zip(singles, together, strict=True))
        found = [first or self._still_deciding(held) or held for first, held in zip(bold, tried, strict=True)]
        rest = [[] if held else x[:MOST_SLOW_TRIES] for x, held in zip(options, found, strict=True)]
        forms = [[with_swaps(x.reproducer, y) for y in left] for x, left in zip(drafts, rest, strict=True)]
        results = iter(self._run([form for group in forms for form in group], fixed=True))
        mended = [[x for form in group if (x := with_results(form, next(results)))] for group in forms]
        recomputed = self._holding(drafts, mended, lambda _, form: form, is_exact=False)
        return [
            one[-1][1] if one else other[0][1] if other else None
            for one, other in zip(found, recomputed, strict=True)
        ]


def _code(sources: Sources, test: str) -> str:
    found = find_test(sources, test)
    if not found:
        return ""
    start = min(x.lineno for x in (found.function, *found.function.decorator_list))
    return "\n".join(found.home.text.split("\n")[start - 1 : found.function.end_lineno])


def _oriented(symptom: Symptom, steps: Sequence[ast.stmt], right_value: str | None) -> Symptom:
    """Swap a comparison's sides if the one taken for the result has the same value with the fix."""
    checked, actual, wanted = symptom.compared or ("", "", "")
    checks = (sides_of(node) for step in steps for node in ast.walk(step))
    others = (x[1] for x in checks if x and ast.unparse(x[0]) == checked)
    if right_value == actual != wanted and (other := next(others, None)):
        return replace(symptom, compared=(ast.unparse(other), wanted, actual))
    return symptom


def _longest_case(form: Reproducer) -> str:
    cases = form.cases or [range(len(form.steps))]
    return max(("\n".join(map(ast.unparse, form.steps[x.start : x.stop])) for x in cases), key=len)


def _imports(forms: Iterable[Reproducer]) -> list[str]:
    return list(dict.fromkeys(line for form in forms for line in form.imports.split("\n")))


def _spread(items: Sequence[_Item], count: int) -> list[_Item]:
    """Choose up to `count` items at even distances, since neighbours tend to be alike."""
    places = {at * (len(items) - 1) // max(count - 1, 1) for at in range(count)}
    return [item for at, item in enumerate(items) if at in places]
