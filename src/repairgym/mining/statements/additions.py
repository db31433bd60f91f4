"""The last resort for a real fix: what it added to the tests, where no reproducer can be cut from them.

That is so for tests that are generated or are data files, and for very long ones.
"""

import ast
import re
import textwrap
from collections.abc import Iterator

from repairgym.agents.prompting import fenced
from repairgym.languages.python.parsing import parse_python
from repairgym.mining.hunks import new_lines
from repairgym.mining.layout import is_build_file
from repairgym.mining.statements.evidence import Evidence, text_of
from repairgym.mining.statements.excerpts import fence_of
from repairgym.mining.statements.leaks import objection
from repairgym.mining.statements.reproducer import Reproducer
from repairgym.mining.statements.symptoms import read_symptom
from repairgym.mining.statements.wording import Example, anonymous, outcome_of, title_of
from repairgym.patches.changes import FileChange

_CONTEXT_LINES = 3
_MOST_EXCERPTS, _MOST_CHARACTERS = 4, 4000
_STRING_OR_COMMENT = re.compile(
    r"""(?s)((\"\"\"|''').*?\2|"(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.)*+')|#[^\n]*"""
)
_LEAD = "There is no standalone reproducer. These excerpts are from the test cases written for this:"


def report_of_additions(evidence: Evidence) -> str | None:
    """Returns None if nothing that was added can be shown without giving the fix away."""
    symptoms = {name: read_symptom(output, evidence.test_names) for name, output in evidence.failures.items()}
    name = min(symptoms, key=lambda x: (not symptoms[x].error, len(symptoms[x].text), x))
    example = Example(name, Reproducer(""), symptoms[name], is_new=True)
    title, shown = title_of(example, evidence), list[str]()

    def report(*parts: str) -> str:
        return anonymous("\n\n".join([title, _LEAD, *parts]), evidence) + "\n"

    said = " ".join([*evidence.failures, *evidence.failures.values()])
    for change in sorted(
        evidence.tests, key=lambda x: x.path.rpartition("/")[2].partition(".")[0] not in said
    ):
        for code in _excerpts(change, evidence):
            more = [*shown, fenced(code, fence_of(change.path))]
            fits = not shown or (len(shown) < _MOST_EXCERPTS and len("".join(more)) <= _MOST_CHARACTERS)
            if fits and not objection(report(*more), evidence):
                shown = more
    texts = (report(*shown, *outcome_of(example)), report(*shown)) if shown else ()
    return next((text for text in texts if not objection(text, evidence)), None)


def _excerpts(change: FileChange, evidence: Evidence) -> Iterator[str]:
    """Each run of added lines, with a few lines around it."""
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
    """Any other Python file is data, as for a formatter, and its comments may be the point."""
    return bool(re.search(r"\bdef test|\b(pytest|unittest)\b", text))


def _without_prose(text: str) -> list[str]:
    """Comments, docstrings and the messages of assertions often explain the fix. Lines keep their numbers."""
    lines = text.encode().split(b"\n")
    for node in ast.walk(parse_python(text.encode()) or ast.Module([], [])):
        match node:
            case ast.Expr(value=ast.Constant(str()) as prose) | ast.Assert(msg=ast.expr() as prose):
                first, last = prose.lineno - 1, (prose.end_lineno or prose.lineno) - 1
                kept = lines[first][: prose.col_offset].rstrip(b", ") + lines[last][prose.end_col_offset :]
                lines[first : last + 1] = [kept, *[b""] * (last - first)]
    code = _STRING_OR_COMMENT.sub(lambda found: found[1] or "", b"\n".join(lines).decode(errors="replace"))
    return [line.rstrip() for line in code.split("\n")]
