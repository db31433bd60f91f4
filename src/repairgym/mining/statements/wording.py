"""One failing test in a user's words: a title, the code, and what comes of it."""

import ast
import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass

from repairgym.agents.prompting import fenced
from repairgym.mining.statements.evidence import Evidence, text_of, words
from repairgym.mining.statements.reproducer import Reproducer
from repairgym.mining.statements.sources import used
from repairgym.mining.statements.symptoms import CRASH, PANIC, UNCOMPILED, WRONG_RESULT, Symptom

_MAX_DATA_CHARACTERS = 2000
_MISSING = re.compile(r"(?:cannot import name|No module named|has no attribute) '(?:[\w.]+\.)?(\w+)'")
_ENDINGS = {
    WRONG_RESULT: ("Wrong result from {}", "It should pass, but it fails"),
    PANIC: ("{} panics", "It should pass, but it panics"),
    CRASH: ("{} crashes", "It should pass, but it crashes"),
    UNCOMPILED: ("Code that uses {} does not compile", "It should compile and pass, but the compiler says"),
}


@dataclass(frozen=True)
class Example:
    test_id: str
    reproducer: Reproducer
    symptom: Symptom
    is_new: bool
    """The fix came with this test or changed it, so the test is about the bug."""

    @property
    def test(self) -> str:
        """Its id, without parameters."""
        return self.test_id.partition("[")[0]

    @property
    def rank(self) -> tuple[bool, bool, bool, bool, int]:
        code, missing = self.reproducer.code, _MISSING.search(self.symptom.text)
        # A file that cannot be imported fails all its tests, whatever they are about.
        is_bystander = bool(missing and not self.reproducer.failing and missing[1] not in words(code))
        size = len(code) + 300 * self.reproducer.needs_pytest + 200 * (not self.reproducer.subject)
        return is_bystander, bool(self.reproducer.undefined), not self.is_new, not self.symptom.error, size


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
    how = how if evidence.by_pytest or earlier else ", among the project's tests"
    parts = [f"{lead}{how}:", fenced(code, reproducer.fence)]
    if reproducer.undefined:
        names = ", ".join(f"`{name}`" for name in reproducer.undefined)
        parts.append(f"This leaves out the definition of {names}.")
    quotes = "'" if evidence.by_pytest else "'\"`"
    for change in evidence.tests:
        stem = posixpath.splitext(posixpath.basename(change.path))[0]
        is_data = not change.path.endswith(evidence.language.suffixes) and not evidence.language.is_hook(
            change.path
        )
        text = text_of(change.new) if is_data and change.new != evidence.files.get(change.path) else ""
        if 0 < len(text) <= _MAX_DATA_CHARACTERS and re.search(
            rf"[{quotes}/]{re.escape(stem)}[{quotes}.]", parts[1]
        ):
            parts += [f"`{change.path}` holds:", fenced(text.rstrip("\n"))]
    is_repeated = not evidence.by_pytest and any(example.symptom == other.symptom for other in earlier)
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
    """Without the hidden tests' names, which classes and messages carry along."""
    for name in sorted(evidence.test_names & words(text)):
        text = re.sub(rf"(?<=['<])(?:\w+\.)*{re.escape(name)}\.(?=[A-Z_])", "", text)
        text = re.sub(rf"\b{re.escape(name)}\b", "Example" if name[0].isupper() else "example", text)
    return text
