"""Implements `audit`, and asks a model for tests that catch the wrong fixes that survive."""

import logging
import os
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from repairgym.agents.config import EpisodeConfig
from repairgym.agents.llm import LLMClient, NoUsableAnswer, flaw_in_code, section, user
from repairgym.agents.policy import PromptTooLong, RequestRefused
from repairgym.agents.specs import PolicySource
from repairgym.datasets.tasks import TaskSource, load_tasks
from repairgym.errors import BuildError, InputError, PatchError
from repairgym.files import content_key
from repairgym.harness.evaluation.audit.added_tests import TestFile, TestsRefused, added_columns
from repairgym.harness.evaluation.audit.fairness import text_of
from repairgym.harness.evaluation.audit.findings import (
    AUDIT_VERSION,
    REPORT_ENDING,
    Audit,
    Survivor,
    audit_task,
)
from repairgym.harness.evaluation.task_report import TaskCheck
from repairgym.harness.grading.grader import RULES_VERSION
from repairgym.harness.prepare import on_its_own_day, prepare, require_tests, task_key
from repairgym.harness.testing.session import TestSession
from repairgym.patches.diff import write_diff
from repairgym.patches.edits import DIVIDER, REPLACE, SEARCH, apply_edits
from repairgym.runs.driver import Driver
from repairgym.sandbox.protocol import Backend, Limits, with_timeout
from repairgym.task import Task
from repairgym.versions import without_defaults

log = logging.getLogger(__name__)

_MOST_QUESTIONS = 5
"""How many of a task's survivors a model is asked about."""
_NO_TEST = "<no-test>"
_REQUEST = f"""\
Below are an issue, its right fix, and a mistake in that fix which the tests do not notice. Add a test to \
`{{path}}` that passes with the right fix and fails with the mistake.

- Test only behaviour that the issue asks for or that the code had before, through the project's interface. \
Every other right fix must pass too.
- Use inputs that the issue does not show.
- Only add lines. Use no network, no clock and no randomness, and do not read the source code.
- If the mistake changes no such behaviour, answer {_NO_TEST}.

Give each edit in this form, with a few whole lines that occur once in the file:

<solution>
```
### {{path}}
{SEARCH}
the lines
{DIVIDER}
the same lines, and yours
{REPLACE}
```
</solution>"""


def audit(
    tasks: TaskSource,
    *,
    out: str | os.PathLike[str],
    mutants: int = 30,
    repeats: int = 3,
    policy: PolicySource | None = None,
    base_url: str | None = None,
    backend: str | Backend = "auto",
    workers: int | None = None,
    executor: str = "local",
    limits: Limits | None = None,
    timeout: int | None = None,
    overwrite: bool = False,
    on_result: Callable[[Audit], object] | None = None,
) -> list[Audit]:
    """Write every task to `out` as JSON Lines, with `mutants_caught`, `hardcodable` and `audit_flags`.

    Each task's tests run `repeats` times with the reference fix, and then with up to `mutants` wrong fixes.
    A `policy` writes further hidden tests for the wrong fixes that pass. What was found on every task is
    returned, and kept beside `out` in a report from which the same call resumes. Shards of one source add up
    in one `out`. `timeout` sets both timeouts of `limits`.
    """
    for name, value, least in (("mutants", mutants, 0), ("repeats", repeats, 1)):
        if not isinstance(value, int) or value < least:
            raise InputError(f"{name} is {value!r}. Give a whole number of at least {least}.")
    if base_url and policy is None:
        raise InputError("A base URL was given, but no policy. Add one, such as --policy openai:MODEL.")
    driver = Driver(workers, executor, backend)
    selected, limits = load_tasks(tasks), with_timeout(limits, timeout)
    llm = None if policy is None else LLMClient(policy, EpisodeConfig(base_url=base_url, max_new_tokens=4096))
    with llm or nullcontext():
        # Loading shows a wrong policy before any build. Weights wait for the machine that needs them.
        is_heavy = isinstance(policy, str) and policy.startswith("hf:")
        author = "" if not llm else str(policy) if is_heavy else llm.policy.name
        auditor = _Auditor(driver.backend, limits, mutants, repeats, llm, author)
        # A model's tests cannot be had again, so other settings must not replace them unasked.
        job = ("audit", author, mutants, repeats, without_defaults(limits)) if llm else "audit"
        check = TaskCheck(job, REPORT_ENDING, Audit, auditor.key_of, auditor.check, _row)
        return check.run(selected, Path(out).expanduser(), driver, overwrite, on_result)


def _row(task: Task, found: Audit) -> Task:
    return found.applied_to(task)


def _faults(found: Audit) -> set[str]:
    """Give the flags, with each name and phrase that the tests need and the statement lacks."""
    return {*found.flags, *found.unstated_names, *found.unstated_behaviour}


@dataclass(frozen=True)
class _Auditor:
    backend: str | Backend
    limits: Limits
    mutants: int
    repeats: int
    llm: LLMClient | None
    author: str

    def key_of(self, task: Task) -> str:
        settings = self.mutants, self.repeats, self.author, without_defaults(self.limits)
        return content_key(AUDIT_VERSION, RULES_VERSION, task_key(task), task.location, settings)

    def check(self, task: Task) -> Audit:
        nothing = Audit(instance_id=task.instance_id, empty_statement=not task.problem_statement.strip())
        if task.harbor:
            return nothing.ended("not auditable", "A Harbor task has no patch, and its own script grades it.")
        if task.similarity_only:
            return nothing.ended("not auditable", "It has no tests.")
        if not ((task.patch or "").strip() or task.release_fix):
            return nothing.ended("not auditable", "It has no reference fix: `patch` is empty.")
        try:
            require_tests(task)
            prepared = prepare(task, self.backend)
        except InputError as error:  # The row is at fault, as when a patch does not apply.
            return nothing.ended("invalid", str(error).removeprefix(f"{task.instance_id}: "))
        # The copy remembers no earlier run, so that each repeat is a new one.
        session = TestSession(replace(prepared), self.backend, self.limits, cache=False)
        found = audit_task(session, self.mutants, self.repeats)
        with suppress(BuildError, InputError):  # Grading turns to the task's own day in the same way.
            if found.outcome == "invalid" and (dated := on_its_own_day(prepared, self.backend)):
                session = replace(session, prepared=dated)
                found = audit_task(session, self.mutants, self.repeats)
        return (
            self._strengthened(self.llm, session, found) if self.llm and found.outcome == "audited" else found
        )

    def _strengthened(self, llm: LLMClient, session: TestSession, found: Audit) -> Audit:
        """Ask for a test for each survivor in turn, and give the audit of the task with the tests kept."""
        if found.flaky_tests:  # Such a test would seem to catch survivors by chance.
            log.info("%s: no test is added, since %s is flaky.", found.instance_id, found.flaky_tests[0])
            return found
        asked: set[str] = set()
        while len(asked) < _MOST_QUESTIONS and (left := [x for x in found.survivors if x.patch not in asked]):
            asked.add(left[0].patch)
            if not (stronger := self._with_test_for(llm, TestFile(session, self.repeats), left[0])):
                continue
            again = audit_task(stronger, self.mutants, repeats=1)
            # An added line can switch an older test off, or demand wording that no statement gives.
            is_better = {x.patch for x in again.survivors} < {x.patch for x in found.survivors}
            if is_better and _faults(again) <= _faults(found):
                added = added_columns(stronger.prepared.task)
                session, found = stronger, again.model_copy(update={"added": added})
        return found

    def _with_test_for(self, llm: LLMClient, file: TestFile, survivor: Survivor) -> TestSession | None:
        prepared, accepted = file.session.prepared, list[TestSession]()
        if not (path := file.path):
            return None
        old = prepared.files_with_tests[path]

        def flaw(answer: str) -> str | None:
            if _NO_TEST in answer:
                return None
            try:
                # The client has taken the model's own thoughts out, and this form of edit needs some.
                changes = apply_edits(f"<think>None.</think>{answer}", {path: old})
                if [x.path for x in changes] != [path] or not (new := changes[0].new):
                    return f"it must edit {path} and no other file"
                if path.endswith(".py") and (fault := flaw_in_code(text_of(new))) != flaw_in_code(
                    text_of(old)
                ):
                    return fault
                accepted.append(file.extended(path, new, survivor, self.author))
            except (PatchError, TestsRefused) as error:
                return str(error).rstrip(".")
            return None

        def ask(most: int) -> str:
            parts = [
                _REQUEST.format(path=path),
                section("The issue", prepared.task.problem_statement, most // 6),
                section("The right fix", write_diff(prepared.reference), most // 6, "diff"),
                section("The mistake", survivor.difference, most // 6, "diff"),
                section(path, text_of(old), most // 3),
            ]
            seed = llm.seed_for(prepared.task.instance_id, survivor.patch)
            return llm.ask_with_validation([user("\n\n".join(parts))], flaw, seed=seed)

        try:
            llm.shrink_to_context(ask)
        except (NoUsableAnswer, PromptTooLong, RequestRefused) as error:
            place = f"{survivor.path}:{survivor.line}"
            log.info("%s: no test was kept for %s, since %s", prepared.task.instance_id, place, error)
        return next(iter(accepted), None)
