"""Words an example for a report: a title, the code, and what comes of it."""

import ast
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from repairgym.agents.llm import fenced
from repairgym.mining.statements.sources import parse
from repairgym.mining.statements.symptoms import (
    CRASH,
    HANG,
    PANIC,
    UNCOMPILED,
    WRONG_RESULT,
    Symptom,
    clipped,
)

_ENDINGS = {
    WRONG_RESULT: ("Wrong result from {}", "It should pass, but it fails"),
    PANIC: ("{} panics", "It should pass, but it panics"),
    CRASH: ("{} crashes", "It should pass, but it crashes"),
    HANG: ("{} hangs", "It should run to its end, but it hangs"),
    UNCOMPILED: ("Code that uses {} does not compile", "It should compile and pass, but the compiler says"),
}
_FAILED_CHECKS = ("AssertionError", "Failed")
_SHORT = 60


@dataclass(frozen=True)
class Example:
    test_ids: Sequence[str]
    """The failing tests that it comes from."""
    code: str
    symptom: Symptom
    subject: str = ""
    """The project's function that it is about."""
    fence: str = "python"
    """The code's language, as a Markdown code fence names it."""
    how: str = "among the project's tests"
    """How to run it, unless it is a script."""
    data: Mapping[str, str] = field(default_factory=dict)
    awaited: str = ""
    """The exception that the failing step should raise."""
    is_deciding: bool = False
    """Whether it fails a wrong fix that the other examples may let pass."""


def title_of(example: Example, project: str) -> str:
    symptom = example.symptom
    subject = f"`{example.subject}()`" if example.subject else project.rpartition("/")[2]
    if symptom.missing:
        return f"`{symptom.missing}` is missing"
    if symptom.error in _ENDINGS:
        return _ENDINGS[symptom.error][0].format(subject)
    if expected := _expected_error(symptom):
        return f"{subject} does not raise {expected}"
    if symptom.error in _FAILED_CHECKS:
        return f"Wrong result from {subject}"
    return f"{symptom.error} when using {subject}"


def _expected_error(symptom: Symptom) -> str:
    found = re.search(
        r"DID NOT RAISE (?:any of )?\(?(?:<class ')?(?:\w+\.)*(\w+)|: (\w+) not raised", symptom.text
    )
    return found[1] or found[2] if found else ""


def section_of(example: Example, earlier: Sequence[Example] = ()) -> str:
    lead = ", ".join(filter(None, ["Another case" if earlier else "To reproduce", example.how]))
    parts = [f"{lead}:", fenced(example.code, example.fence)]
    for path, text in example.data.items():
        parts += [f"`{path}` holds:", fenced(text.removesuffix("\n"))]
    symptom = example.symptom
    if not symptom.compared and any(symptom.text == x.symptom.text != "" for x in earlier[-1:]):
        return "\n\n".join([*parts, "It fails in the same way."])
    return "\n\n".join([*parts, *_outcome_of(symptom, example.awaited)])


def remark_on(symptom: Symptom) -> str:
    """Say in a comment's few words what a failing line does now."""
    if symptom.compared and len(symptom.compared[1]) <= _SHORT and symptom.compared[1].isprintable():
        return f"now {symptom.compared[1]}"
    return "fails" if symptom.error in (*_FAILED_CHECKS, *_ENDINGS) else f"raises {symptom.error}"


def _outcome_of(symptom: Symptom, awaited: str) -> list[str]:
    if symptom.error in _ENDINGS:
        lead = _ENDINGS[symptom.error][1]
        return [f"{lead}:", fenced(symptom.text)] if symptom.text else [f"{lead}."]
    if expected := _expected_error(symptom):
        return [f"Expected `{expected}`, but nothing is raised."]
    if symptom.error not in _FAILED_CHECKS:
        lead = f"Expected `{awaited}`" if awaited else "It should run without an error"
        return [f"{lead}, but it raises:", fenced(symptom.text)]
    if not symptom.compared:
        said = symptom.text.removeprefix("AssertionError").lstrip(": ")
        lead = "The assertion should hold, but it fails"
        return [f"{lead}:", fenced(said)] if said else [f"{lead}."]
    checked, actual, wanted = symptom.compared
    what = f"`{checked}`" if len(checked) <= _SHORT and "`" not in checked else "the result"
    if len(actual + wanted) <= 2 * _SHORT and not re.search("[`\n]", actual + wanted):
        return [f"Expected {what} to be `{wanted}`, but it is `{actual}`."]
    return [f"Expected {what} to be:", _block(wanted), "But it is:", _block(actual)]


def _block(value: str) -> str:
    """Fence a `repr`. That of a text with several lines gets a string for each, as in code."""
    match parse(value):
        case ast.Module(body=[ast.Expr(value=ast.Constant(value=str(text)))]) if text:
            return fenced(clipped(list(map(repr, text.splitlines(keepends=True)))))
    return fenced(clipped(value.split("\n")))
