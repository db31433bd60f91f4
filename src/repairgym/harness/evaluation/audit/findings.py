"""Audits one task, and defines what an audit finds."""

import re
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Literal, NamedTuple, Protocol, Self

from pydantic import BaseModel, Field

from repairgym.harness.evaluation.audit.fairness import (
    leaked_lines,
    mentions,
    new_messages,
    new_names,
)
from repairgym.harness.evaluation.audit.hidden_tests import HiddenTests, Result
from repairgym.harness.evaluation.audit.special_cases import is_hardcodable
from repairgym.harness.evaluation.audit.wrong_fixes import wrong_fixes
from repairgym.harness.evaluation.task_report import Finding
from repairgym.harness.prepare import PreparedTask
from repairgym.harness.testing.results import listed_tests
from repairgym.harness.testing.session import TestSession
from repairgym.languages.interface import Language
from repairgym.patches.changes import FileChange, Tree
from repairgym.patches.diff import write_diff
from repairgym.task import Task

AUDIT_VERSION = 2
"""Raise it when the same task could get other findings."""
REPORT_ENDING = "audit.jsonl"
_WEAK_BELOW = 0.5
_MOST_BROKEN = 3
"""For each wrong fix that is asked for, how many may be tried that do not compile."""
_MOST_UNSTATED = 8


class Survivor(BaseModel):
    """A wrong fix that the hidden tests let pass."""

    kind: str
    path: str
    line: int
    """The line in the file as the reference fix leaves it."""
    patch: str
    """The whole wrong fix, which applies to the snapshot."""
    difference: str
    """The diff from the reference fix to it."""


class AddedTests(BaseModel):
    """The task's columns once a model's tests have been added."""

    test_patch: str
    fail_to_pass: tuple[str, ...]
    pass_to_pass: tuple[str, ...]
    eval_script: str | None = None
    test_author: str


class Audit(Finding):
    """What `audit` found out about one task."""

    outcome: Literal["audited", "invalid", "not auditable", "error"] = "audited"
    caught: int = 0
    survivors: tuple[Survivor, ...] = ()
    hardcodable: bool | None = None
    unstated_names: tuple[str, ...] = ()
    unstated_behaviour: tuple[str, ...] = ()
    """The wording that the tests demand, and that neither the statement nor the old code has."""
    leaked_lines: tuple[str, ...] = ()
    flaky_tests: tuple[str, ...] = ()
    skipped_tests: dict[str, str] = Field(default_factory=dict)
    """The listed tests that are skipped with the reference fix, each with the reason that it gives."""
    empty_statement: bool = False
    added: AddedTests | None = None

    @property
    def mutants(self) -> int:
        return self.caught + len(self.survivors)

    @property
    def mutants_caught(self) -> float | None:
        return self.caught / self.mutants if self.mutants else None

    @property
    def flags(self) -> tuple[str, ...]:
        found = {
            "weak_tests": self.caught < _WEAK_BELOW * self.mutants,
            "hardcodable": self.hardcodable,
            "unstated_names": self.unstated_names,
            "unstated_behaviour": self.unstated_behaviour,
            "leaks_fix": self.leaked_lines,
            "flaky_tests": self.flaky_tests,
            "skipped_tests": self.skipped_tests,
            "empty_statement": self.empty_statement,
            "invalid": self.outcome == "invalid",
            "not_audited": self.outcome in ("not auditable", "error"),
        }
        return tuple(flag for flag, is_raised in found.items() if is_raised)

    def applied_to(self, task: Task) -> Task:
        """Give the task with the audit's columns, and with any tests that were added."""
        # An audit that could not tell must not clear a task that is known to be hard-codable.
        hardcodable = (task.hardcodable or None) if self.hardcodable is None else self.hardcodable
        columns = {"mutants_caught": self.mutants_caught, "hardcodable": hardcodable}
        added = self.added.model_dump(exclude_none=True) if self.added else {}
        return task.model_copy(update={**columns, "audit_flags": self.flags, **added})

    def ended(self, outcome: Literal["invalid", "not auditable", "error"], reason: str) -> Self:
        return self.model_copy(update={"outcome": outcome, "reason": reason})


def audit_task(session: TestSession, mutants: int = 30, repeats: int = 3) -> Audit:
    """Audit a task with up to `mutants` wrong fixes, after `repeats` runs with the reference fix."""
    prepared, task = session.prepared, session.prepared.task
    found = Audit(
        instance_id=task.instance_id,
        empty_statement=not task.problem_statement.strip(),
        leaked_lines=tuple(leaked_lines(task.problem_statement, prepared.reference, prepared.hidden_tests)),
    )
    if not prepared.reference:
        return found.ended("not auditable", "It has no reference fix: `patch` is empty.")
    with closing(HiddenTests(session, repeats)) as tests:
        results = {name: tests.reference.result_of(name) for name in listed_tests(task)}
        found.skipped_tests = {name: x.message for name, x in results.items() if x.status == "skipped"}
        found.flaky_tests = tuple(tests.flaky)
        if tests.failing:
            status = tests.reference.result_of(tests.failing[0]).status
            reason = f"With the reference fix {tests.failing[0]} is {status}. Run `repairgym validate`."
            found = found.ended("invalid", reason)
        if not (tests.reference.ran and tests.targets):
            reason = "No test steadily turns to passing with the reference fix. Run `repairgym validate`."
            return found.ended("invalid", found.reason or reason)
        if tests.result_of((), with_regressions=False) == "passes":
            return found.ended("invalid", "The tests pass without any fix.")
        found.hardcodable = is_hardcodable(session, targets=tests.targets)
        return with_variants(found, Repair.of(prepared), tests.result_of, mutants)


class Repair(NamedTuple):
    """What an audit reads of a task. `synth` knows all of it before the task has an image."""

    statement: str
    language: Language
    files: Tree
    fix: Sequence[FileChange]
    tests: Sequence[FileChange]

    @classmethod
    def of(cls, x: PreparedTask) -> Self:
        return cls(x.task.problem_statement, x.language, x.baseline, x.reference, x.hidden_tests)


class Judge(Protocol):
    """Tells what grading would say of a patch, as `HiddenTests.result_of` does."""

    def __call__(self, changes: Sequence[FileChange], *, with_regressions: bool = True) -> Result: ...


def with_variants(found: Audit, repair: Repair, result_of: Judge, mutants: int) -> Audit:
    """Add what the variants of the fix show: those in another spelling, and up to `mutants` wrong ones."""
    found.unstated_names, found.unstated_behaviour = _unstated(repair, result_of)
    found.caught, found.survivors = _try_wrong_fixes(repair, result_of, mutants)
    return found


def _try_wrong_fixes(repair: Repair, result_of: Judge, most: int) -> tuple[int, tuple[Survivor, ...]]:
    caught, survivors = 0, list[Survivor]()
    fixed = {change.path: change.new for change in repair.fix}
    for wrong in wrong_fixes(repair.language, repair.fix)[: most * _MOST_BROKEN] if most else ():
        result = result_of(changes := wrong.changes(repair.fix))
        caught += result == "fails"
        if result == "passes":
            new = next((x.new for x in changes if x.path == wrong.path), repair.files.get(wrong.path))
            place = {"kind": wrong.kind, "path": wrong.path}
            difference = write_diff([FileChange(wrong.path, fixed[wrong.path], new)])
            survivors.append(
                Survivor(**place, line=wrong.line, patch=write_diff(changes), difference=difference)
            )
        if caught + len(survivors) == most:
            break
    return caught, tuple(survivors)


def _unstated(repair: Repair, result_of: Judge) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Find the names and the wording that the statement lacks, and without which the fix fails the tests."""
    statement, language, files, fix, tests = repair
    names, messages = new_names(language, files, fix, tests), new_messages(files, fix, tests)

    def needed(texts: Sequence[str], other: Callable[[bytes], bytes]) -> tuple[str, ...]:
        variants = {text: _respelled(fix, text, other) for text in texts[:_MOST_UNSTATED]}
        # A new file's name need not occur in the fix, and is needed all the same.
        return tuple(
            text
            for text, changes in variants.items()
            if changes == fix or result_of(changes, with_regressions=False) != "passes"
        )

    prose = " ".join(statement.lower().split())
    return (
        needed([name for name in names if not mentions(statement, name)], lambda name: name + b"2"),
        needed([text for text in messages if text.lower() not in prose], lambda text: text[::-1]),
    )


def _respelled(
    fix: Sequence[FileChange], text: str, other: Callable[[bytes], bytes]
) -> tuple[FileChange, ...]:
    """Give a fix that is as right as `fix`, but has chosen another spelling for `text`."""
    pattern = re.compile(rb"(?<!\w)%s(?!\w)" % re.escape(text.encode(errors="replace")))
    return tuple(
        replace(x, new=replace(x.new, data=pattern.sub(lambda found: other(found[0]), x.new.data)))
        if x.new
        else x
        for x in fix
    )
