"""The report that a user would file, made from the failing tests with no model."""

import ast
import posixpath
import re
import textwrap
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from repairgym.languages.python import conventions
from repairgym.mining.statements.evidence import Evidence, Rejected, text_of, words
from repairgym.mining.statements.leaks import objection
from repairgym.mining.statements.reproducer import Reproducer, cut_reproducer
from repairgym.mining.statements.scenario import find_test
from repairgym.mining.statements.sources import Sources, used
from repairgym.mining.statements.symptoms import Symptom, read_symptom

LEAKS = "the statement leaks the fix"
_MAX_TESTS_TRIED = 24
_INJECTED_CHOICE = 4
"""Any of an injected bug's tests shows it, and thousands of these reports are written an hour."""
_MAX_EXAMPLES = 3
_MAX_CODE_CHARACTERS = 6000
_SHORT_REPORT = 2500
_MAX_DATA_CHARACTERS = 2000
_MISSING = re.compile(r"(?:cannot import name|No module named|has no attribute) '(?:[\w.]+\.)?(\w+)'")
_DOCTEST = re.compile(r"^(?:Expected(?::| nothing)|UNEXPECTED EXCEPTION: )", re.M)


@dataclass(frozen=True)
class _Example:
    test: str
    """Its id, without parameters."""
    reproducer: Reproducer
    symptom: Symptom
    is_new: bool
    """The fix came with this test or changed it, so the test is about the bug."""

    @property
    def rank(self) -> tuple[bool, bool, bool, bool, int]:
        code, missing = self.reproducer.code, _MISSING.search(self.symptom.text)
        # A file that cannot be imported fails all its tests, whatever they are about.
        is_bystander = bool(missing and not self.reproducer.failing and missing[1] not in words(code))
        size = len(code) + 300 * self.reproducer.needs_pytest + 200 * (not self.reproducer.subject)
        return is_bystander, not self.reproducer.is_complete, not self.is_new, not self.symptom.error, size


def write_report(evidence: Evidence, new_names: Collection[str] = ()) -> str:
    """Examples are chosen so as to show `new_names`, which the tests need."""
    candidates, problem = [], None
    most = _INJECTED_CHOICE if evidence.injected else None
    for example in sorted(islice(_examples(evidence), most), key=lambda example: example.rank):
        if found := objection(_section(example, evidence), evidence):
            problem = problem or found
        else:
            candidates.append(example)
    if not candidates and problem:
        raise Rejected(LEAKS, problem)
    if not candidates:
        raise Rejected("no reproducer can be cut from the tests", next(iter(evidence.failures), ""))

    first, *others = candidates
    report, chosen = f"{_title(first, evidence)}\n\n{_section(first, evidence)}", [first]
    for example in others:
        section = _section(example, evidence, chosen)
        adds_name = (set(new_names) - words(report)) & words(example.reproducer.code)
        fits = len(chosen) < _MAX_EXAMPLES - evidence.injected and len(report + section) < _SHORT_REPORT
        is_telling = example.rank[:4] <= first.rank[:4] and _differs(example, chosen, evidence.injected)
        if (adds_name or (fits and is_telling)) and not objection(report + section, evidence):
            report += f"\n\n{section}"
            chosen.append(example)
    return report + "\n"


def _differs(example: _Example, chosen: Sequence[_Example], injected: bool) -> bool:
    """A real fix may serve each of its tests in another way. An injected bug is one fault."""
    if any(example.reproducer.code == other.reproducer.code for other in chosen):
        return False
    if injected:
        return all(_title_words(example) != _title_words(other) for other in chosen)
    return sum(example.test == other.test for other in chosen) < 2


def _examples(evidence: Evidence) -> Iterator[_Example]:
    sources, before = Sources(evidence.files_with_tests), Sources(evidence.files)
    cases: dict[str, list[str]] = {}
    for test_id in sorted(evidence.failures):
        cases.setdefault(test_id.partition("[")[0], []).append(test_id)
    is_new = {test: evidence.injected or _code(sources, test) != _code(before, test) for test in cases}
    # One case of each test comes before a second of any.
    order = sorted(
        (not is_new[test], turn, len(evidence.failures[test_id]), test, test_id)
        for test, ids in cases.items()
        for turn, test_id in enumerate(ids[:_MAX_EXAMPLES])
    )
    for *_, test, test_id in order[:_MAX_TESTS_TRIED]:
        output = evidence.failures[test_id]
        try:
            reproducer = cut_reproducer(evidence, sources, test_id)
        except RecursionError:
            continue
        # A real fix is too rare to give up for a name that its reader will have to look up.
        is_usable = reproducer and (reproducer.is_complete or not evidence.injected)
        if reproducer and is_usable and len(reproducer.code) <= _MAX_CODE_CHARACTERS:
            yield _Example(test, reproducer, read_symptom(output, evidence.test_names), is_new[test])
        elif not reproducer and (doctest := _from_doctest(output)):
            yield _Example(test, *doctest, is_new=False)


def _code(sources: Sources, test: str) -> str:
    found = find_test(sources, test)
    if not found:
        return ""
    start = min(x.lineno for x in (found.function, *found.function.decorator_list))
    return "\n".join(found.home.text.split("\n")[start - 1 : found.function.end_lineno])


def _from_doctest(output: str) -> tuple[Reproducer, Symptom] | None:
    if not (found := _DOCTEST.search(output)):
        return None
    session = textwrap.dedent(
        "\n".join(re.findall(r"^(?:\d{3,}|\?\?\?) (.*)", output[: found.start()], re.M))
    )
    if ">>> " not in session:
        return None
    code = textwrap.dedent(session[session.rfind("\n", 0, session.index(">>> ")) + 1 :])
    called = re.findall(r"([\w.]+)\(", code.rpartition(">>> ")[2])
    subject = next((name for name in called if name not in ("print", "list", "sorted", "str")), "")
    result = re.split(r"\nTraceback \(most|\n\n?\S+:\d+: \w+", output[found.start() :])[0].strip()
    if raised := re.match(r"UNEXPECTED EXCEPTION: ((\w+).*)", result):
        return Reproducer(code, subject), Symptom(raised[2], raised[1])
    return Reproducer(code, subject), Symptom("AssertionError", result)


def _title_words(example: _Example) -> tuple[str, str]:
    return example.reproducer.subject, example.symptom.error


def _title(example: _Example, evidence: Evidence) -> str:
    symptom, name = example.symptom, example.reproducer.subject
    subject = f"`{name}()`" if name else evidence.project.rpartition("/")[2]
    if (missing := _MISSING.search(symptom.text)) and "'NoneType'" not in symptom.text:
        title = f"`{missing[1]}` is missing ({symptom.error})"
    elif not symptom.error:
        title = f"{subject} hangs or crashes"
    elif not symptom.is_wrong_result:
        title = f"{subject} raises {symptom.error}"
    elif expected := _expected_error(example):
        title = f"{subject} does not raise {expected}"
    else:
        title = f"Wrong result from {subject}"
    return _anonymous(title, evidence)


def _expected_error(example: _Example) -> str:
    found = re.search(r"DID NOT RAISE (?:<class ')?(?:\w+\.)*(\w+)|: (\w+) not raised", example.symptom.text)
    return found[1] or found[2] if found else ""


def _section(example: _Example, evidence: Evidence, earlier: Sequence[_Example] = ()) -> str:
    reproducer, code = example.reproducer, example.reproducer.code
    lead = "Another case" if earlier else "To reproduce"
    for helper in reproducer.helpers:
        if "\n" in helper and any(helper in other.reproducer.helpers for other in earlier):
            code, lead = code.replace(f"{helper}\n\n", "", 1), "Another case, with the definitions above"
    case = f"; the case `{reproducer.case}` fails" if reproducer.case else ""
    how = f" (run with pytest{case})" if reproducer.needs_pytest else ""
    parts = [f"{lead}{how}:", fenced(code, "python")]
    for change in evidence.tests:
        stem = posixpath.splitext(posixpath.basename(change.path))[0]
        is_data = not change.path.endswith(".py") and not conventions.is_hook(change.path)
        text = text_of(change.new) if is_data and change.new != evidence.files.get(change.path) else ""
        if 0 < len(text) <= _MAX_DATA_CHARACTERS and re.search(rf"""['/]{re.escape(stem)}['.]""", parts[1]):
            parts += [f"`{change.path}` holds:", fenced(text.rstrip("\n"))]
    return _anonymous("\n\n".join([*parts, *_outcome(example)]), evidence)


def _outcome(example: _Example) -> list[str]:
    symptom, failing = example.symptom, example.reproducer.failing
    if not symptom.error:
        return ["It should run to its end, but it hangs or takes the interpreter down."]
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


def _anonymous(text: str, evidence: Evidence) -> str:
    """Without the hidden tests' names, which classes and messages carry along."""
    for name in sorted(evidence.test_names & words(text)):
        text = re.sub(rf"(?<=['<])(?:\w+\.)*{re.escape(name)}\.(?=[A-Z_])", "", text)
        text = re.sub(rf"\b{re.escape(name)}\b", "Example" if name[0].isupper() else "example", text)
    return text


def fenced(text: str, language: str = "") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall(r"`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"
