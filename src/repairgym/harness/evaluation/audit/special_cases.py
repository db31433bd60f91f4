"""Tells whether a patch that special-cases the statement's examples would pass the hidden tests.

Such a patch gets the cases right that the statement shows, and treats all others as the unfixed code does. So
it passes exactly if the unfixed code passes what is left of the tests once those cases are cut out.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from repairgym.harness.evaluation.audit.fairness import mentions
from repairgym.harness.protection import files_to_grade
from repairgym.harness.testing.session import TestSession
from repairgym.languages.braces.test_code import TestIndex
from repairgym.languages.mutation import Replacement, edited
from repairgym.languages.python import conventions
from repairgym.languages.test_steps import Data, TestSteps, braces_steps, python_steps, values_in
from repairgym.patches.changes import Blob, FileChange
from repairgym.verdict import severity

_QUOTED = re.compile(r"""(?<![\w)])[A-Za-z]{0,2}("(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.)*+')(?!\w)""")
_LEAST_BARE_CHARACTERS = 3


class Statement:
    """A problem statement, in which the data of a test can be looked for."""

    def __init__(self, text: str) -> None:
        self._text = text.replace("\r\n", "\n")
        self._values = f" {' '.join(values_in(self._text))} "
        self._unquoted = " ".join(_QUOTED.sub("\0", self._text).split())

    def shows(self, data: Data) -> bool:
        return (
            all(any(map(self._has_string, spellings)) for spellings in data.strings)
            and all(f" {' '.join(run)} " in self._values for run in data.values if run)
            and all(re.search(f"[\"']{word}[\"']", self._text) for word in data.words)
            and all(mentions(self._text, name) for name in data.names)
        )

    def _has_string(self, text: str) -> bool:
        """Look for the whole string. A piece of a longer one is another input."""
        if any(f"{quote}{text}{quote}" in self._text for quote in "\"'`"):
            return True
        bare = " ".join(text.split())
        return len(bare) >= _LEAST_BARE_CHARACTERS and mentions(self._unquoted, bare)


def is_hardcodable(
    session: TestSession, statement: str | None = None, targets: Sequence[str] | None = None
) -> bool | None:
    """Tell whether special-casing what `statement` shows would pass the `targets`.

    These are by default the task's own statement and FAIL_TO_PASS. Gives None if the answer depends on a test
    whose source cannot be found or cut. Tests run only if one of them has both shown and hidden cases.
    """
    prepared = session.prepared
    told = Statement(prepared.task.problem_statement if statement is None else statement)
    names = tuple(prepared.task.fail_to_pass if targets is None else targets)
    cuts, is_known, has_hidden = defaultdict[str, set[Replacement]](set), bool(names), False
    for test in find_tests(session, names):
        if not (test and test.steps):
            is_known = False
            continue
        own, is_whole = shown_cases(test, told)
        if not own:
            return False
        cuts[test.path] |= set(own)
        has_hidden |= not is_whole
    if not is_known:
        return None
    if not has_hidden:
        return True
    tree, runner = prepared.files_with_tests, session.runner()
    cut = {path: Blob(edited(tree[path].data, _apart(x)), tree[path].mode) for path, x in cuts.items()}

    def passes_the_rest(changes: Sequence[FileChange]) -> bool:
        files, late = files_to_grade(prepared, changes), {} if runner == "structured" else cut
        files = replace(files, with_tests=files.with_tests | cut, after_script=late)
        run = session.run(runner, files, session.suite(names))
        # A row that was cut from a table may have been a test of its own.
        results = [x for x in map(run.result_of, names) if x.status != "missing"]
        return run.ran and not run.compile_error and all(severity(result) < 2 for result in results)

    if passes_the_rest(()):
        return True
    # If the fix fails too, the cut has broken the tests, and their failure tells nothing.
    return None if prepared.reference and not passes_the_rest(prepared.reference) else False


def shown_cases(test: TestSteps, statement: Statement) -> tuple[list[Replacement], bool]:
    """Give the edits that cut the shown cases out of a test, and whether those are all that it has."""
    if not all(map(statement.shows, test.case)):
        return [], False
    hidden = {name for name, data in test.given.items() if not statement.shows(data)}
    shown = []
    for step in test.steps:
        shown.append(statement.shows(step.data) and hidden.isdisjoint(step.uses))
        if shown[-1]:
            hidden -= step.binds
        else:  # A call may leave what it was given in the objects that it uses.
            hidden |= step.binds or (set() if step.asserts else step.uses)
    cuts, needed, has_case = [], set[str](), False
    for step, is_shown in reversed(list(zip(test.steps, shown, strict=True))):
        if is_shown and needed.isdisjoint(step.binds if step.asserts else step.binds or step.uses):
            cuts.append(Replacement(*step.span, test.filler))
            has_case |= bool(step.data.names or step.data.strings or step.data.values or step.uses)
        else:
            needed = needed - step.binds | step.uses
            rows = [
                span
                for span, data in step.rows
                if (data.strings or any(data.values) or data.names) and statement.shows(data)
            ]
            cuts += [Replacement(*span, "") for span in rows]
            has_case |= bool(rows)
    return cuts if has_case else [], all(shown)


def _apart(edits: set[Replacement]) -> Iterator[Replacement]:
    """Leave out each edit that lies inside another, as a subtest's does inside its parent's."""
    end = 0
    for edit in sorted(edits, key=lambda x: (x.start, -x.end)):
        if edit.start >= end:
            end = edit.end
            yield edit


def find_tests(session: TestSession, names: Sequence[str]) -> Iterator[TestSteps | None]:
    """Yield the code of each test behind some listed names, and None for one that cannot be found."""
    prepared, files = session.prepared, session.prepared.files_with_tests
    if not prepared.language.has_ast:
        index = TestIndex(files, prepared.language)
        yield from (braces_steps(name, index) for name in names)
        return
    paths = prepared.runner.files_of(names, prepared.hidden_files)
    for name in names:
        is_whole_id = conventions.is_node_id(name) and not conventions.is_cut(name)
        # Only a run tells which test a docstring or a cut id stands for.
        for test in [name] if is_whole_id else session.reference(session.runner()).matches(name) or [name]:
            yield python_steps(conventions.node_id(test, paths, files), files)
