"""The examples for a report, where the tests are not pytest's."""

import posixpath
import re
import textwrap
from collections.abc import Iterator
from functools import cached_property

from repairgym.languages.braces.names import names_in
from repairgym.languages.braces.test_code import TestCode, TestIndex
from repairgym.languages.syntax import has_grammar
from repairgym.mining.hunks import new_lines
from repairgym.mining.layout import is_build_file
from repairgym.mining.statements.evidence import Evidence, parent_tests, text_of, words
from repairgym.mining.statements.excerpts import CHECK, Excerpt, fence_of
from repairgym.mining.statements.outputs import read_complaints, read_output
from repairgym.mining.statements.reproducer import Reproducer
from repairgym.mining.statements.symptoms import Symptom
from repairgym.mining.statements.wording import Example

_MOST_TESTS = 24
_EVERYWHERE = {"new", "String", "Error", "toString", "to_string", "len", "Len", "main", "fmt", "from", "next"}


class Cases:
    def __init__(self, evidence: Evidence) -> None:
        self._evidence, self._index = evidence, TestIndex(evidence.files_with_tests, evidence.language)
        came_with_fix = () if evidence.injected else evidence.tests
        self._fresh = {change.path: new_lines(change) for change in came_with_fix}

    def examples(self) -> Iterator[Example]:
        """Where a package did not compile, all its tests failed. Those that the fix touched come first."""
        failures = self._evidence.failures
        innermost = sorted(failures.keys() - parent_tests(failures))
        found = [(name, test) for name in innermost for test in self._tests_of(name)]
        found.sort(key=lambda each: not self._is_new(each[1]))
        for name, test in found[:_MOST_TESTS]:
            yield self._example(name, test)
        if not found:
            yield from self._added_lines(min(failures))

    def _tests_of(self, test_id: str) -> list[TestCode]:
        """Of a program that is one test, the parts that fail or that the fix touched."""
        if test := self._index.named(test_id):
            return [test]
        places, changed = self._places(test_id), [x for x in self._fresh if x in self._index.paths]
        own = [
            x
            for x in changed
            if x in dict(places) or posixpath.basename(x).partition(".")[0] in words(test_id)
        ]
        places += [
            (path, line) for path in own or ([] if places else changed) for line in sorted(self._fresh[path])
        ]
        found = {
            (x.path, x.lines): x for place in places if (x := self._index.at(*place)) and self._checks(x)
        }
        return list(found.values()) or list(filter(None, [self._index.program(test_id)]))

    def _checks(self, test: TestCode) -> bool:
        """It is no helper, import or line that only calls a test."""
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
        return self._evidence.injected or not self._fresh.get(test.path, set()).isdisjoint(test.lines)

    def _example(self, test_id: str, test: TestCode) -> Example:
        output, places = self._evidence.failures[test_id], self._places(test_id)
        failing = [line for path, line in places if path == test.path]
        excerpt = Excerpt(test, self._fresh.get(test.path, ()), failing[:3], f"{test_id}\n{output}")
        is_in_test = bool(places and self._index.at(*places[0]))
        code = excerpt.code()
        symptom = self._symptom(output, code, [x.name.strip("\"'`") for x in test.lineage()], is_in_test)
        is_bystander = bool(symptom.missing) and symptom.missing not in words(code)
        reproducer = Reproducer(code, self._subject(excerpt, code), fence=fence_of(test.path))
        return Example(test_id, reproducer, symptom, self._is_new(test) and not is_bystander)

    def _symptom(self, output: str, code: str, names: list[str], is_in_test: bool) -> Symptom:
        if output and output == self._evidence.compile_error:
            return read_complaints(output, words(code))
        return read_output(output, [x for x in names if x not in self._functions], is_in_test)

    def _subject(self, excerpt: Excerpt, code: str) -> str:
        """The project's function that the test is about."""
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

    def _added_lines(self, test_id: str) -> Iterator[Example]:
        """For tests that are data or documentation, or in a language that has no grammar here."""
        for change in self._evidence.tests if self._fresh else ():
            lines = text_of(change.new).split("\n")
            added = [x for at, x in enumerate(lines, 1) if at in self._fresh[change.path]]
            code = textwrap.dedent(re.sub(r"(?m)^\s*//[/!] ?", "", "\n".join(added))).strip("\n")
            if code and not is_build_file(change.path):
                symptom = self._symptom(self._evidence.failures[test_id], code, [], True)
                yield Example(test_id, Reproducer(code, fence=fence_of(change.path)), symptom, True)
