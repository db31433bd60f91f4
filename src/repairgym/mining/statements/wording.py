"""Words one failing test as an example in a report: a title, the code, and what comes of it."""

import ast
import posixpath
import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from repairgym.agents.llm import fenced
from repairgym.languages.braces.test_code import TestCode, TestIndex, names_in
from repairgym.languages.python.parsing import parse_python
from repairgym.languages.syntax import has_grammar
from repairgym.mining.layout import is_build_file, new_lines
from repairgym.mining.statements.evidence import Evidence, find_leak, parent_tests, text_of, words
from repairgym.mining.statements.excerpts import CHECK, Excerpt, fence_of
from repairgym.mining.statements.reproducer import Reproducer
from repairgym.mining.statements.sources import used
from repairgym.mining.statements.symptoms import (
    CRASH,
    PANIC,
    UNCOMPILED,
    WRONG_RESULT,
    Symptom,
    read_compile_errors,
    read_output,
    read_symptom,
)
from repairgym.patches.changes import FileChange

_MAX_DATA_CHARACTERS = 2000
_MISSING = re.compile(r"(?:cannot import name|No module named|has no attribute) '(?:[\w.]+\.)?(\w+)'")
_ENDINGS = {
    WRONG_RESULT: ("Wrong result from {}", "It should pass, but it fails"),
    PANIC: ("{} panics", "It should pass, but it panics"),
    CRASH: ("{} crashes", "It should pass, but it crashes"),
    UNCOMPILED: ("Code that uses {} does not compile", "It should compile and pass, but the compiler says"),
}

_MOST_TESTS = 24
_EVERYWHERE = {"new", "String", "Error", "toString", "to_string", "len", "Len", "main", "fmt", "from", "next"}

_CONTEXT_LINES = 3
_MOST_EXCERPTS, _MOST_CHARACTERS = 4, 4000
_STRING_OR_COMMENT = re.compile(
    r"""(?s)((\"\"\"|''').*?\2|"(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.)*+')|#[^\n]*"""
)
_LEAD = "There is no standalone reproducer. These excerpts are from the test cases written for this:"


@dataclass(frozen=True)
class Example:
    test_id: str
    reproducer: Reproducer
    symptom: Symptom
    is_new: bool
    """Whether the fix came with this test or changed it, so that the test is about the bug."""

    @property
    def test(self) -> str:
        """Give the test's id, without parameters."""
        return self.test_id.partition("[")[0]

    @property
    def rank(self) -> tuple[bool, bool, bool, bool, int]:
        """Give a sort key that puts the best example first."""
        code, missing = self.reproducer.code, _MISSING.search(self.symptom.text)
        # A file that cannot be imported fails all its tests, whatever they are about.
        is_unrelated = bool(missing and not self.reproducer.failing and missing[1] not in words(code))
        size = len(code) + 300 * self.reproducer.needs_pytest + 200 * (not self.reproducer.subject)
        return is_unrelated, bool(self.reproducer.undefined), not self.is_new, not self.symptom.error, size


def title_of(example: Example, evidence: Evidence) -> str:
    symptom, name = example.symptom, example.reproducer.subject
    subject = f"`{name}()`" if name else evidence.project.rpartition("/")[2]
    if symptom.missing:
        title = f"`{symptom.missing}` is missing"
    elif symptom.error in _ENDINGS:
        title = _ENDINGS[symptom.error][0].format(subject)
    elif (missing := _MISSING.search(symptom.text)) and "'NoneType'" not in symptom.text:
        title = f"`{missing[1]}` is missing ({symptom.error})"
    elif not symptom.error:
        title = f"{subject} hangs or crashes"
    elif not symptom.is_wrong_result and example.reproducer.is_entered:
        title = f"{subject} raises {symptom.error}"
    elif not symptom.is_wrong_result:
        title = f"{symptom.error} when using {subject}"
    elif expected := _expected_error(example):
        title = f"{subject} does not raise {expected}"
    else:
        title = f"Wrong result from {subject}"
    return anonymous(title, evidence)


def _expected_error(example: Example) -> str:
    found = re.search(r"DID NOT RAISE (?:<class ')?(?:\w+\.)*(\w+)|: (\w+) not raised", example.symptom.text)
    return found[1] or found[2] if found else ""


def section_of(example: Example, evidence: Evidence, earlier: Sequence[Example] = ()) -> str:
    reproducer, code = example.reproducer, example.reproducer.code
    lead = "Another case" if earlier else "To reproduce"
    for helper in reproducer.helpers:
        if "\n" in helper and any(helper in other.reproducer.helpers for other in earlier):
            code, lead = code.replace(f"{helper}\n\n", "", 1), "Another case, with the definitions above"
    case = f"; the case `{reproducer.case}` fails" if reproducer.case else ""
    how = f" (run with pytest{case})" if reproducer.needs_pytest else ""
    how = how if evidence.has_pytest_ids or earlier else ", among the project's tests"
    parts = [f"{lead}{how}:", fenced(code, reproducer.fence)]
    if reproducer.undefined:
        names = ", ".join(f"`{name}`" for name in reproducer.undefined)
        parts.append(f"This leaves out the definition of {names}.")
    language = evidence.language
    quotes = "'" if evidence.has_pytest_ids else "'\"`"
    for change in evidence.tests:
        stem = posixpath.splitext(posixpath.basename(change.path))[0]
        is_data = not (change.path.endswith(language.suffixes) or language.is_hook(change.path))
        text = text_of(change.new) if is_data and change.new != evidence.files.get(change.path) else ""
        if 0 < len(text) <= _MAX_DATA_CHARACTERS and re.search(
            rf"[{quotes}/]{re.escape(stem)}[{quotes}.]", parts[1]
        ):
            parts += [f"`{change.path}` holds:", fenced(text.rstrip("\n"))]
    is_repeated = not evidence.has_pytest_ids and any(example.symptom == other.symptom for other in earlier)
    outcome = ["It fails in the same way."] if is_repeated else outcome_of(example)
    return anonymous("\n\n".join([*parts, *outcome]), evidence)


def outcome_of(example: Example) -> list[str]:
    symptom, failing = example.symptom, example.reproducer.failing
    if not symptom.error:
        crash = " or takes the interpreter down" * (example.reproducer.fence == "python")
        return [f"It should run to its end, but it hangs{crash}."]
    if symptom.error in _ENDINGS:
        lead = _ENDINGS[symptom.error][1]
        return [f"{lead}:", fenced(symptom.text)] if symptom.text else [f"{lead}."]
    if expected := _expected_error(example):
        return [f"Expected `{expected}`, but nothing is raised."]
    if not symptom.is_wrong_result:
        return ["It should run without an error, but it raises:", fenced(symptom.text)]
    match failing, symptom.compared():
        case ast.Assert(test=ast.Compare(left=left, comparators=[right])), (str(actual), str(wanted)):
            if _looks_expected(left) and not _looks_expected(right):
                left, actual, wanted = right, wanted, actual
            checked = ast.unparse(left)
            if "`" not in checked + actual + wanted:
                what = f"`{checked}`" if len(checked) <= 60 else "the result"
                if len(actual + wanted) <= 60:
                    return [f"Expected {what} to be `{wanted}`, but it is `{actual}`."]
                return [f"Expected {what} to be:", fenced(wanted), "But it is:", fenced(actual)]
    if (text := symptom.text.removeprefix("AssertionError\n")).startswith("Expected"):
        return [fenced(text)]
    return ["The assertion should hold, but it fails:", fenced(symptom.text)]


def _looks_expected(node: ast.expr) -> bool:
    names = used(node)
    return not names or any(re.search(r"expect|want|^exp$", name, re.I) for name in names)


def anonymous(text: str, evidence: Evidence) -> str:
    """Replace the hidden tests' names, which class names and messages may hold."""
    for name in sorted(evidence.test_names & words(text)):
        text = re.sub(rf"(?<=['<])(?:\w+\.)*{re.escape(name)}\.(?=[A-Z_])", "", text)
        text = re.sub(rf"\b{re.escape(name)}\b", "Example" if name[0].isupper() else "example", text)
    return text


# Examples from tests that pytest does not run.


class Cases:
    def __init__(self, evidence: Evidence) -> None:
        self._evidence, self._index = evidence, TestIndex(evidence.files_with_tests, evidence.language)
        came_with_fix = () if evidence.injected else evidence.tests
        self._added = {change.path: new_lines(change) for change in came_with_fix}

    def examples(self) -> Iterator[Example]:
        """Yield examples, first from tests that the fix touched: a compile error fails all of a package's."""
        failures = self._evidence.failures
        innermost = sorted(failures.keys() - parent_tests(failures))
        found = [(name, test) for name in innermost for test in self._tests_of(name)]
        found.sort(key=lambda each: not self._is_new(each[1]))
        for name, test in found[:_MOST_TESTS]:
            yield self._example(name, test)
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

    def _example(self, test_id: str, test: TestCode) -> Example:
        output, places = self._evidence.failures[test_id], self._places(test_id)
        failing = [line for path, line in places if path == test.path]
        excerpt = Excerpt(test, self._added.get(test.path, ()), failing[:3], f"{test_id}\n{output}")
        is_in_test = bool(places and self._index.at(*places[0]))
        code = excerpt.code()
        symptom = self._symptom(output, code, [x.name.strip("\"'`") for x in test.lineage()], is_in_test)
        is_unrelated = bool(symptom.missing) and symptom.missing not in words(code)
        reproducer = Reproducer(code, self._subject(excerpt, code), fence=fence_of(test.path))
        return Example(test_id, reproducer, symptom, self._is_new(test) and not is_unrelated)

    def _symptom(self, output: str, code: str, names: list[str], is_in_test: bool) -> Symptom:
        if output and output == self._evidence.compile_error:
            return read_compile_errors(output, words(code))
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

    def _added_lines(self, test_id: str) -> Iterator[Example]:
        """Yield the added lines of tests that are data or documentation, or that have no grammar here."""
        for change in self._evidence.tests if self._added else ():
            lines = text_of(change.new).split("\n")
            added = [x for at, x in enumerate(lines, 1) if at in self._added[change.path]]
            code = textwrap.dedent(re.sub(r"(?m)^\s*//[/!] ?", "", "\n".join(added))).strip("\n")
            if code and not is_build_file(change.path):
                symptom = self._symptom(self._evidence.failures[test_id], code, [], True)
                yield Example(test_id, Reproducer(code, fence=fence_of(change.path)), symptom, True)


# The last resort: the lines that a real fix added to the tests.


def report_of_additions(evidence: Evidence) -> str | None:
    """Write a report from what the fix added to tests that are generated, are data or are very long.

    Returns None if nothing that was added can be shown without giving the fix away.
    """
    symptoms = {name: read_symptom(output, evidence.test_names) for name, output in evidence.failures.items()}
    name = min(symptoms, key=lambda x: (not symptoms[x].error, len(symptoms[x].text), x))
    example = Example(name, Reproducer(""), symptoms[name], is_new=True)
    title, shown = title_of(example, evidence), list[str]()

    def report(*parts: str) -> str:
        return anonymous("\n\n".join([title, _LEAD, *parts]), evidence) + "\n"

    outputs = " ".join([*evidence.failures, *evidence.failures.values()])
    for change in sorted(
        evidence.tests, key=lambda x: x.path.rpartition("/")[2].partition(".")[0] not in outputs
    ):
        for code in _excerpts(change, evidence):
            more = [*shown, fenced(code, fence_of(change.path))]
            fits = not shown or (len(shown) < _MOST_EXCERPTS and len("".join(more)) <= _MOST_CHARACTERS)
            if fits and not find_leak(report(*more), evidence):
                shown = more
    texts = (report(*shown, *outcome_of(example)), report(*shown)) if shown else ()
    return next((text for text in texts if not find_leak(text, evidence)), None)


def _excerpts(change: FileChange, evidence: Evidence) -> Iterator[str]:
    """Yield each run of added lines, with a few lines around it."""
    if is_build_file(change.path) or evidence.language.is_hook(change.path):
        return
    text = text_of(change.new)
    lines = _without_prose(text) if change.path.endswith(".py") and _holds_tests(text) else text.split("\n")
    runs: list[range] = []
    for number in sorted(x for x in new_lines(change) if "".join(lines[x - 1 : x]).strip()):
        start = max(0, number - 1 - _CONTEXT_LINES)
        if runs and start <= runs[-1].stop:
            start = runs.pop().start
        runs.append(range(start, number + _CONTEXT_LINES))
    for run in runs:
        code = textwrap.dedent("\n".join(lines[run.start : run.stop])).strip("\n")
        yield code if len(code) <= _MOST_CHARACTERS else f"{code[:_MOST_CHARACTERS]}\n..."


def _holds_tests(text: str) -> bool:
    """Tell a test file from Python that is data, as for a formatter, whose comments may be the point."""
    return bool(re.search(r"\bdef test|\b(pytest|unittest)\b", text))


def _without_prose(text: str) -> list[str]:
    """Blank out comments, docstrings and assertion messages, which often explain the fix, line for line."""
    lines = text.encode().split(b"\n")
    for node in ast.walk(parse_python(text.encode()) or ast.Module([], [])):
        match node:
            case ast.Expr(value=ast.Constant(str()) as prose) | ast.Assert(msg=ast.expr() as prose):
                first, last = prose.lineno - 1, (prose.end_lineno or prose.lineno) - 1
                kept = lines[first][: prose.col_offset].rstrip(b", ") + lines[last][prose.end_col_offset :]
                lines[first : last + 1] = [kept, *[b""] * (last - first)]
    code = _STRING_OR_COMMENT.sub(lambda found: found[1] or "", b"\n".join(lines).decode(errors="replace"))
    return [line.rstrip() for line in code.split("\n")]
