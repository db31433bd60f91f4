"""Multi-SWE-bench's own way to run a patch, and its rule for a verdict."""

import re
from dataclasses import replace

from repairgym.datasets.formats.multi_swe_bench import FIX_PATCH, FIX_SCRIPT, must_not_fail
from repairgym.datasets.formats.scripts import eval_script
from repairgym.datasets.row import Row
from repairgym.errors import InputError
from repairgym.harness.testing.comparison import listed_tests
from repairgym.harness.testing.eval_script import script_parts
from repairgym.harness.testing.results import TestRun
from repairgym.harness.testing.session import TestSession
from repairgym.patches.changes import Blob
from repairgym.sandbox.protocol import REPO_ROOT
from repairgym.task import Task

_GIT_REFUSES = re.compile(
    r"^error: (?:No valid patches|corrupt patch|patch fragment|.*: patch does not apply$).*", re.MULTILINE
)


def run_patch(session: TestSession, patch: str) -> TestRun:
    """The image's script applies the patch and the hidden tests in its own way. Nothing is protected."""
    prepared, task = session.prepared, session.prepared.task
    if FIX_SCRIPT not in prepared.withheld:
        raise InputError(
            f"{task.instance_id}: the multi-swe-bench rules run {FIX_SCRIPT} of that set's images, and this "
            "task has none. Give the set's own rows without --rebuild, or use other rules."
        )
    script = eval_script([f"bash {FIX_SCRIPT}"], folder=task.workdir or REPO_ROOT)
    parts = script_parts(replace(prepared, task=task.model_copy(update={"eval_script": script})))
    run = session.script_run(parts, {**prepared.withheld, FIX_PATCH: Blob(patch.encode(errors="replace"))})
    if not run.tests.keys() & listed_tests(task) and (refusal := _GIT_REFUSES.search(run.console)):
        return replace(run, apply_error=f"git does not apply it: {refusal[0][:1000]}")
    return run


def failing_tests(task: Task, run: TestRun) -> list[str]:
    """Each listed test must pass. Any other that passed before the fix may vanish, but not fail."""
    statuses = {name: result.status for name, result in run.tests.items()}
    failing = [name for name in listed_tests(task) if statuses.get(name) not in ("passed", "xfailed")]
    others = must_not_fail(Row(task.instance_id, task.model_extra or {}))
    return list(dict.fromkeys(failing + [x for x in others if statuses.get(x) in ("failed", "error")]))
