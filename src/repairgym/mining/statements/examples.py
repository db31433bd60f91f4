"""Finds short Python examples of a bug by running them: which steps fail or can go, which inputs can change.

An example is run without the fix and with it after each change, so none rests on what its code seems to do.
"""

import ast
import posixpath
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import accumulate, islice
from operator import or_
from typing import Any, TypeVar

from repairgym.harness.evaluation.audit.fairness import text_of, words
from repairgym.harness.evaluation.audit.wrong_fixes import WrongFix, wrong_fixes
from repairgym.languages.python.parsing import bound
from repairgym.mining.layout import is_product
from repairgym.mining.statements.evidence import Evidence
from repairgym.mining.statements.nearby import Swaps, atoms_in, swapped, swaps_for
from repairgym.mining.statements.reproducer import PREAMBLE, Cut, Replacing, Reproducer, reproducers, sides_of
from repairgym.mining.statements.rewriting import is_assertion
from repairgym.mining.statements.running import SCRIPT, ExampleRunner, Result
from repairgym.mining.statements.scenario import find_test
from repairgym.mining.statements.sources import Function, Sources, statements_in, used
from repairgym.mining.statements.symptoms import HANG, Symptom

_MOST_TESTS, _MOST_CASES, _MOST_CHECKS = 16, 16, 4
_MOST_WRONG_FIXES, _MOST_SPARE_DRAFTS = 40, 6
_MOST_TRIES, _MOST_SLOW_TRIES, _MOST_HANGING_TRIES = 24, 6, 2
"""How many changes to one example are tried at a time: as a script, under pytest, and if it hangs."""
_MAX_DATA_CHARACTERS, _MOST_FILES_READ = 2000, 60

_Item = TypeVar("_Item")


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
        return _MOST_TRIES if self.reproducer.path == SCRIPT else _MOST_SLOW_TRIES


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

        drafts = best(cut([_large_cuts(draft) for draft in drafts]))
        drafts = [replace(draft, reproducer=draft.reproducer.completed()) for draft in drafts]
        singles = cut([[*_small_cuts(x)[: x.tries], *_method_cuts(x)[: x.tries]] for x in drafts])
        together = cut([[*accumulate((steps for steps, _ in x), or_)][1:] for x in singles])
        drafts = best([[*one, *other] for one, other in zip(singles, together, strict=True)])
        return [replace(draft, reproducer=draft.reproducer.completed()) for draft in drafts]

    def varied(self, drafts: Sequence[Draft]) -> list[Draft | None]:
        """Give each draft with other inputs than its test's, where some show the same failure.

        A word or a number is replaced throughout, so that what is expected follows from the test's own claim.
        Only if none can be is the expected value taken from the reference fix.
        """
        vocabulary = _vocabulary(self._evidence)
        special = [vocabulary | _names_in(draft.reproducer) for draft in drafts]
        options = [_options(x, own)[: x.tries] for x, own in zip(drafts, special, strict=True)]

        def covers(possible: Sequence[Sequence[Swaps]]) -> list[list[Swaps]]:
            return list(map(_cover, (x.reproducer for x in drafts), possible, special))

        # Most inputs are only passed through, so changing them all at once is tried first.
        bold = self._holding(drafts, [x[-1:] for x in covers(options)], _with_swaps, is_exact=False)
        bold = list(map(self._still_deciding, bold))
        options = [[] if held else x for x, held in zip(options, bold, strict=True)]
        singles = self._holding(drafts, options, _with_swaps, is_exact=False)
        larger = [x[1:] for x in covers([[swaps for swaps, _ in held] for held in singles])]
        together = self._holding(drafts, larger, _with_swaps, is_exact=False)
        tried = ([*reversed(one), *more] for one, more in zip(singles, together, strict=True))
        found = [first or self._still_deciding(held) or held for first, held in zip(bold, tried, strict=True)]
        rest = [[] if held else x[:_MOST_SLOW_TRIES] for x, held in zip(options, found, strict=True)]
        forms = [[_with_swaps(x.reproducer, y) for y in left] for x, left in zip(drafts, rest, strict=True)]
        results = iter(self._run([form for group in forms for form in group], fixed=True))
        mended = [[x for form in group if (x := _with_results(form, next(results)))] for group in forms]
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


# Shortening.


def _spare(draft: Draft) -> list[int]:
    steps, needed = draft.reproducer.steps, {*draft.failures, *draft.deciding}
    return [at for at, x in enumerate(steps) if at not in needed and not isinstance(x, ast.Pass)]


def _large_cuts(draft: Draft) -> list[Cut]:
    needed, spare = {*draft.failures, *draft.deciding}, _spare(draft)
    later = {at for at in spare if at > max(needed)}
    cases = {at for case in draft.reproducer.cases if needed.isdisjoint(case) for at in case}
    checks = {at for at in spare if is_assertion(draft.reproducer.steps[at])}
    cuts = (later, later | cases, later | cases | checks)
    return list(dict.fromkeys(frozenset[int | str](steps) for steps in cuts if steps))


def _small_cuts(draft: Draft) -> list[Cut]:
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


def _method_cuts(draft: Draft) -> list[Cut]:
    """List each method of a helper that nothing else in the example names."""
    form = draft.reproducer
    mentions = Counter(re.findall(r"\w+", form.shown().code))
    owners = (x for x in form.helpers if isinstance(x, ast.ClassDef))
    methods = ((owner.name, x.name) for owner in owners for x in owner.body if isinstance(x, Function))
    return [frozenset([f"{a}.{b}"]) for a, b in methods if mentions[b] == 1 and not b.endswith("__")]


# Other inputs.


def _text_of(value: object) -> str:
    """Give a literal's text, or nothing if it is not one to change."""
    if isinstance(value, bytes):
        return value.decode("latin-1")
    if isinstance(value, str):
        return value
    return repr(value) if type(value) in (int, float) and re.fullmatch(r"[\d.]+", repr(value)) else ""


def _literals(form: Reproducer) -> list[str]:
    """List the texts of the inputs, and then those of the values that are expected."""
    sides = [both for step in form.steps for node in ast.walk(step) if (both := sides_of(node))]
    expected = {node for _, value in sides for node in ast.walk(value)}
    constants = sorted(form.constants(), key=lambda node: node in expected)
    return list(dict.fromkeys(filter(None, [*form.data.values(), *(_text_of(x.value) for x in constants)])))


def _names_in(form: Reproducer) -> set[str]:
    """Give an example's attributes and keywords, which a string of the same spelling may stand for."""
    nodes = (node for part in (*form.steps, *form.helpers) for node in ast.walk(part))
    return {
        name.lower() for node in nodes if (name := getattr(node, "attr", None) or getattr(node, "arg", None))
    }


def _vocabulary(evidence: Evidence) -> set[str]:
    """Give the words that probably mean something to the project: those of its sources' short strings."""
    fixed = {change.path: change.new for change in evidence.fix}
    paths = (x for x in evidence.files if x.endswith(".py") and is_product(x, evidence.language))
    near = sorted(paths, key=lambda x: -len(posixpath.commonprefix([x, *fixed])))[:_MOST_FILES_READ]
    blobs = filter(None, [*fixed.values(), *(evidence.files[path] for path in near)])
    return set[str]().union(*(_words_in_strings(blob.data) for blob in blobs))


@lru_cache(maxsize=2 * _MOST_FILES_READ)
def _words_in_strings(source: bytes) -> list[str]:
    code = re.sub(r'(?sm)""".*?"""|(^|\s)#\s.*?$', "", source.decode(errors="replace"))
    return atoms_in(" ".join(found[2] for found in re.finditer(r"""(['"])([^\s'"]+)\1""", code)))


def _is_special(atom: str, vocabulary: Collection[str]) -> bool:
    return int(atom) < 2 if atom.isdigit() else atom in vocabulary or not atom.isalpha()


def _options(draft: Draft, vocabulary: Collection[str]) -> list[Swaps]:
    """List single replacements: the best of each literal before the second best of any."""
    texts = _literals(draft.reproducer)
    swaps = swaps_for(texts, words(draft.reproducer.shown().code))
    ranked = [
        (_is_special(atom, vocabulary), rank, at, atom)
        for at, text in enumerate(texts)
        for rank, atom in enumerate(x for x in atoms_in(text) if x in swaps)
    ]
    return [{atom: swaps[atom]} for atom in dict.fromkeys(x[-1] for x in sorted(ranked))]


def _cover(form: Reproducer, possible: Iterable[Swaps], vocabulary: Collection[str]) -> list[Swaps]:
    """List ever larger sets of replacements, up to one that changes each literal that can be changed."""
    unchanged, chosen = [set(atoms_in(text)) for text in _literals(form)], list[Swaps]()
    for swaps in possible:
        [atom] = swaps
        if any(atom in x for x in unchanged) and not (chosen and _is_special(atom, vocabulary)):
            unchanged = [x for x in unchanged if atom not in x]
            chosen.append({**chosen[-1], **swaps} if chosen else swaps)
    return chosen


def _with_swaps(form: Reproducer, swaps: Swaps) -> Reproducer:
    form = form.copy()
    for node in set(form.constants()):
        if text := _text_of(node.value):
            new = swapped(text, swaps)
            kind: Any = type(node.value)
            node.value = new.encode("latin-1") if kind is bytes else kind(new)
    return replace(form, data={path: swapped(text, swaps) for path, text in form.data.items()})


def _with_results(form: Reproducer, result: Result) -> Reproducer | None:
    """Expect what the reference fix gives, where that is a plain value of the kind that was expected."""
    steps = list(form.steps)
    for at, failure in result.failures.items():
        if at == PREAMBLE or not (failure.compared and (sides := sides_of(steps[at]))):
            return None
        earlier = (
            x.value for x in reversed(steps[:at]) if isinstance(x, ast.Assign) and bound(x) & used(sides[1])
        )
        expected = next(earlier, sides[1]) if isinstance(sides[1], ast.Name) else sides[1]
        try:
            [value] = (x.value for x in statements_in(failure.compared[1]) if isinstance(x, ast.Expr))
            old, new = ast.literal_eval(expected), ast.literal_eval(value)
        except (ValueError, TypeError, SyntaxError, RecursionError):
            return None
        is_alike = type(old) is type(new) or {type(old), type(new)} == {int, float}
        # A right fix may round otherwise, and a result that is empty or false may be another behaviour.
        if not (is_alike and old and new) or old is True or re.search(r"\.\d{7}", failure.compared[1]):
            return None
        steps = [Replacing(expected, value).visit(step) for step in steps]
    return replace(form, steps=tuple(steps)) if result.failures else None
