"""Makes examples from tests that pytest does not run. Each is an excerpt to run among the project's tests."""

import posixpath
import re
import textwrap
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, islice, zip_longest

from repairgym.harness.evaluation.audit.fairness import text_of, words
from repairgym.languages.braces.test_code import TestCode, TestIndex, names_in
from repairgym.languages.syntax import has_grammar
from repairgym.mining.layout import is_build_file, new_lines
from repairgym.mining.statements.evidence import Evidence, parent_tests
from repairgym.mining.statements.excerpts import CHECK, Excerpt, fence_of
from repairgym.mining.statements.nearby import Swaps, atoms_in, swapped, swaps_for
from repairgym.mining.statements.running import ExampleRunner
from repairgym.mining.statements.symptoms import Symptom, read_compile_errors, read_output
from repairgym.mining.statements.wording import Example
from repairgym.patches.changes import Blob, FileChange
from repairgym.verdict import severity

_MOST_TESTS, _MOST_GUESSES = 24, 5
_EVERYWHERE = {"new", "String", "Error", "toString", "to_string", "len", "Len", "main", "fmt", "from", "next"}
_LITERAL = re.compile(r""""(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'|`[^`]*`|(?<![\w$])\d+\b""")
_IMPORT = re.compile(r"^\s*(import|#include|use)\b|\brequire\(")


@dataclass(frozen=True)
class Case:
    """An example that has yet to be run."""

    example: Example
    is_new: bool
    """Whether the fix came with this test or changed it, so that the test is about the bug."""
    path: str
    edits: Sequence[tuple[int, int, str]]
    """The byte ranges of the test's file that the example stands for, each with its text there."""
    names: Sequence[str] = ()
    """The names and titles of the test and of its groups."""


class Cases:
    """Makes examples from the failing tests, and runs each in its test's place."""

    def __init__(self, evidence: Evidence, runner: ExampleRunner) -> None:
        self._runner = runner
        self._evidence, self._index = evidence, TestIndex(evidence.files_with_tests, evidence.language)
        came_with_fix = () if evidence.injected else evidence.tests
        self._added = {change.path: new_lines(change) for change in came_with_fix}

    def excerpts(self) -> Iterator[Case]:
        """Yield examples, first from tests that the fix touched: a compile error fails all of a package's."""
        failures = self._evidence.failures
        innermost = sorted(failures.keys() - parent_tests(failures))
        found = [(name, test) for name in innermost for test in self._tests_of(name)]
        found.sort(key=lambda each: not self._is_new(each[1]))
        for name, test in found[:_MOST_TESTS]:
            yield self._case(name, test)
        if not found:
            yield from self._added_lines(min(failures))

    def _tests_of(self, test_id: str) -> list[TestCode]:
        """Find a test's code.

        For a program that is one test, find the parts that fail or that the fix touched.
        """
        if test := self._index.named(test_id):
            return [test]
        places, changed = self._places(test_id), [x for x in self._added if x in self._index.paths]
        own = [
            x
            for x in changed
            if x in dict(places) or posixpath.basename(x).partition(".")[0] in words(test_id)
        ]
        places += [
            (path, line) for path in own or ([] if places else changed) for line in sorted(self._added[path])
        ]
        found = {
            (x.path, x.lines): x for place in places if (x := self._index.at(*place)) and self._is_a_check(x)
        }
        return list(found.values()) or list(filter(None, [self._index.program(test_id)]))

    def _is_a_check(self, test: TestCode) -> bool:
        """Tell whether the code is more than a helper, an import or a line that only calls a test."""
        if test.labels:
            return not test.is_function or not re.match(r"(?i)_*(assert|expect|check|require)", test.name)
        called = words(test.text) & {
            x.name for x in self._index.tests_in(test.path) if "test" in x.name.lower()
        }
        return bool(CHECK.search(test.text)) and not called and test.last.type.endswith("statement")

    def _places(self, test_id: str) -> list[tuple[str, int]]:
        output = self._evidence.failures[test_id]
        return [] if output == self._evidence.compile_error else list(self._index.places(output))

    def _is_new(self, test: TestCode) -> bool:
        return self._evidence.injected or not self._added.get(test.path, set()).isdisjoint(test.lines)

    def _case(self, test_id: str, test: TestCode) -> Case:
        output, places = self._evidence.failures[test_id], self._places(test_id)
        failing = [line for path, line in places if path == test.path]
        excerpt = Excerpt(test, self._added.get(test.path, ()), failing[:3], f"{test_id}\n{output}")
        code, names = excerpt.code(), tuple(x.name.strip("\"'`") for x in test.lineage())
        symptom = self._symptom(output, code, names)
        is_unrelated = bool(symptom.missing) and symptom.missing not in words(code)
        example = Example((test_id,), code, symptom, self._subject(excerpt, code), fence_of(test.path))
        return Case(example, self._is_new(test) and not is_unrelated, test.path, excerpt.in_place(), names)

    def confirmed(self, case: Case, swaps: Swaps | None = None) -> Example | None:
        """Give the example, with `swaps` in its literals, if it fails without the fix and passes with it."""
        evidence, [name] = self._evidence, case.example.test_ids
        whole, code = evidence.files_with_tests[case.path], case.example.code
        data = whole.data
        for start, end, text in sorted(case.edits, reverse=True):
            data = data[:start] + _with_swaps(text, swaps or {}, case.names).encode() + data[end:]
        if data.split() == whole.data.split():  # Validation has run this very code.
            return None if swaps else case.example
        edited = FileChange(case.path, evidence.files.get(case.path), Blob(data, whole.mode))
        tests = [*(x for x in evidence.tests if x.path != case.path), edited]
        if not self._runner.run_test(name, tests, fixed=True).result_of(name).passed:
            return None
        before = self._runner.run_test(name, tests, fixed=False)
        compile_error = "" if name in before.tests else before.compile_error
        if not compile_error and severity(before.result_of(name)) < 2:
            return None
        code = _with_swaps(code, swaps or {}, ("example",))
        if compile_error:
            return replace(case.example, code=code, symptom=read_compile_errors(compile_error, words(code)))
        symptom = self._symptom(before.result_of(name).message, code, case.names)
        return replace(case.example, code=code, symptom=symptom)

    def varied(self, case: Case) -> Example | None:
        """Give the example with other inputs, if one of a few guesses fails in the same way."""
        for swaps in _guesses(case.example.code):
            if (found := self.confirmed(case, swaps)) and found.symptom.error == case.example.symptom.error:
                return found
        return None

    def _symptom(self, output: str, code: str, names: Sequence[str]) -> Symptom:
        if output and output == self._evidence.compile_error:
            return read_compile_errors(output, words(code))
        is_in_test = any(self._index.at(*place) for place in islice(self._index.places(output), 1))
        return read_output(output, [x for x in names if x not in self._functions], is_in_test)

    def _subject(self, excerpt: Excerpt, code: str) -> str:
        """Name the project's function that the test is about."""
        shown = re.findall(r"([\w$]+)(?:::<[^()]*>)?\(", code)
        own = [x for x in (*excerpt.calls(), *shown) if x in self._functions and x in shown]
        if not self._evidence.injected:
            names = (names_in(x.path, x.new.data).signatures for x in self._evidence.fix if x.new)
            near = set[str]().union(*names)
            own.sort(key=lambda name: name not in near)
        title = re.sub(r"[\W_]", "", excerpt.test.lineage()[0].name).lower()
        return min(own, key=lambda x: (x in _EVERYWHERE, x.replace("_", "").lower() not in title), default="")

    @cached_property
    def _functions(self) -> set[str]:
        evidence = self._evidence
        sources = {
            x: evidence.files[x] for x in evidence.files if evidence.language.is_source(x) and has_grammar(x)
        }
        sources |= {change.path: change.new for change in evidence.fix if change.new}
        return set[str]().union(*(names_in(path, blob.data).signatures for path, blob in sources.items()))

    def _added_lines(self, test_id: str) -> Iterator[Case]:
        """Yield the added lines of tests that are data or documentation, or that have no grammar here."""
        for change in self._evidence.tests if self._added else ():
            lines = change.new.data.split(b"\n") if change.new and text_of(change.new) else []
            starts = accumulate((len(line) + 1 for line in lines), initial=0)
            edits = [
                (start, start + len(line), line.decode(errors="replace"))
                for at, (start, line) in enumerate(zip(starts, lines, strict=False), 1)
                if at in self._added[change.path]
            ]
            text = "\n".join(line.rstrip("\r") for *_, line in edits)
            code = textwrap.dedent(re.sub(r"(?m)^\s*//[/!] ?", "", text)).strip("\n")
            if code and not is_build_file(change.path):
                symptom = self._symptom(self._evidence.failures[test_id], code, ())
                yield Case(
                    Example((test_id,), code, symptom, fence=fence_of(change.path)), True, change.path, edits
                )


def _with_swaps(code: str, swaps: Swaps, titles: Collection[str]) -> str:
    """Apply `swaps` to numbers and strings, but not to the `titles` by which a runner knows the test."""
    return _LITERAL.sub(lambda x: x[0] if x[0][1:-1] in titles else swapped(x[0], swaps), code)


def _guesses(code: str) -> Sequence[Swaps]:
    """List a few replacements under which the test's claim may still hold. Each costs a build."""
    lines = (line for line in code.split("\n") if not _IMPORT.search(line))
    literals = [x for line in lines for x in _LITERAL.findall(line)]
    swaps = swaps_for(literals, words(code))
    atoms = [x for text in literals for x in atoms_in(text) if x in swaps]
    numbers = [x for x in dict.fromkeys(atoms) if x.isdigit() and int(x) > 1]
    # A word that is both given and expected is the likeliest to be only passed through.
    terms = sorted({x for x in atoms if not x.isdigit()}, key=lambda x: (-atoms.count(x), -len(x), x))
    singles = [{x: swaps[x]} for pair in zip_longest(terms, numbers) for x in pair if x]
    return [*filter(None, [{x: str(2 * int(x)) for x in numbers}]), *singles][:_MOST_GUESSES]
