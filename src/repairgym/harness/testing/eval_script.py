"""Writes an `eval_script` in SWE-bench's form, fits a published one to our images, and runs it."""

import re
import secrets
import shlex
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from repairgym.datasets.formats import END, START, applying, eval_script
from repairgym.errors import InputError
from repairgym.harness.prepare import PreparedTask
from repairgym.harness.testing.results import TestRun
from repairgym.harness.testing.running import (
    MOST_RESTARTS,
    RUNNER_DIR,
    Files,
    TestJob,
    UnlistedTests,
    add_recording,
    ending_of,
    fresh_sandbox,
    note_ending,
    run_driver,
)
from repairgym.images.snapshot import as_entries
from repairgym.languages.python import conventions, pytest_runner, unittest_runner
from repairgym.languages.runner import Watch
from repairgym.patches.diff import write_diff
from repairgym.sandbox.protocol import REPO_ROOT, Backend, CommandResult, Limits, Sandbox
from repairgym.store.layers import Image
from repairgym.task import Task

_EXIT_CODE = ">>>>> Test Exit Code"
_INSTALLS = re.compile(r"(python3? -m )?pip3? install [^;&|\\]*$|python3? setup\.py (develop|install)$")
_LOG_BYTES = 32 << 20
_LATE = f"{RUNNER_DIR}/late"
_RUN_SCRIPT = f"bash {RUNNER_DIR}/eval.sh"
# With no network, an install in a script should fail at once rather than retry.
_OFFLINE = "export PIP_NO_INDEX=1 PIP_RETRIES=0 PIP_DISABLE_PIP_VERSION_CHECK=1 UV_OFFLINE=1"
_APPLY_AS_SWEBENCH = f"""
file={RUNNER_DIR}/patch.diff
for apply in 'git apply' 'git apply --3way' 'git apply --reject' 'patch --batch --forward --fuzz=5 -p1 -i'; do
  [ "$apply" = 'git apply' ] || {{ git checkout -q -- .; git clean -fdq; }}
  $apply $file 2>&1 && exit
done
git apply --check --reverse $file >/dev/null 2>&1"""


def official_form(prepared: PreparedTask) -> Task:
    """Give the task with a script that runs on its image, a parser, and ids as that parser gives them."""
    task = prepared.task
    if task.eval_script:
        return task if task.published_image else task.model_copy(update={"eval_script": _fitted(prepared)})
    form = prepared.runner.for_swebench(task.fail_to_pass + task.pass_to_pass, prepared.hidden_files)
    if not form:
        raise InputError(
            f"{task.instance_id}: SWE-bench has no parser for its test runner. "
            "Give the row an `eval_script` and a `log_parser`, or use the strict rules."
        )
    set_up = [*prepared.rebuild]
    for change in prepared.hidden_tests:
        undo = "git --literal-pathspecs checkout HEAD --" if change.old else "rm -f --"
        set_up.append(f"{undo} {shlex.quote(change.path)}")
    set_up += [applying(write_diff(prepared.hidden_tests))] if prepared.hidden_tests else []
    script = eval_script([form.command], folder=REPO_ROOT, setup=set_up)

    def as_parsed(names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(map(form.rename, names)))

    lists = {"fail_to_pass": as_parsed(task.fail_to_pass), "pass_to_pass": as_parsed(task.pass_to_pass)}
    lists["security_tests"] = as_parsed(task.security_tests)
    return task.model_copy(update={"eval_script": script, "log_parser": form.parser, **lists})


def _fitted(prepared: PreparedTask) -> str:
    """Adapt a published script to our image.

    Our history is one commit: it stands for `base_commit`, and showing it would print every file. Our images
    have the project installed in place, and installing it again offline could only undo that.
    """
    task, lines = prepared.task, []
    for line in (task.eval_script or "").split("\n"):
        if line == "git show":
            line = "git show --no-patch"
        elif _INSTALLS.match(line) and not task.published_image:
            continue
        elif line.startswith("git ") and task.base_commit:
            line = re.sub(rf"(?<= ){re.escape(task.base_commit)}(?= |$)", "HEAD", line)
        elif START in line and line.startswith(": "):
            lines += [command for command in prepared.rebuild if command not in (task.eval_script or "")]
        lines.append(line)
    return "\n".join(lines)


def script_parts(prepared: PreparedTask) -> tuple[str, str]:
    """Split the script before its test command. The second part also prints that command's exit status."""
    script = _fitted(prepared) if prepared.task.eval_script else official_form(prepared).eval_script or ""
    found = re.fullmatch(rf"(?s)(.*)^([^\n]*{START}.*)^([^\n]*{END}[^\n]*)(.*)", script, re.MULTILINE)
    if not found:
        raise InputError(
            f"{prepared.task.instance_id}: `eval_script` does not mark its test command. "
            f"Put it between the lines : '{START}' and : '{END}'."
        )
    before, tests, end, after = found.groups()
    return (
        f"{_OFFLINE}\nset -uxo pipefail\n{before}",
        f'{tests}test_status=$?\n{end}\necho "{_EXIT_CODE}: $test_status"{after}',
    )


def narrowed(prepared: PreparedTask, parts: tuple[str, str], names: Sequence[str]) -> tuple[str, str]:
    """Restrict a script that would run the project's whole suite to the modules that hold `names`."""
    if not names:
        return parts
    runner = prepared.runner
    lines = parts[1].split("\n")
    lines[1] = runner.narrowed(lines[1], lambda: runner.files_of(names, prepared.hidden_files))
    return parts[0], "\n".join(lines)


def with_late_files(parts: tuple[str, str], files: Files, late: Files) -> tuple[tuple[str, str], Files]:
    """Make the script put `late` in place once it has applied the hidden tests. Also gives its files."""
    if not late:
        return parts, files
    placing = f"cp -r {_LATE}/. {REPO_ROOT} && rm -r {_LATE}\n"
    return (parts[0] + placing, parts[1]), {**files, **{f"{_LATE}/{x}": blob for x, blob in late.items()}}


def script_inputs(
    parts: tuple[str, str], folder: str, canary: str | None, seconds: int, **selection: object
) -> dict[str, bytes]:
    """Give the files for `folder`, whose `eval.sh` is to be run. With a `canary`, it records unittest."""
    inputs, hook = {pytest_runner.RESULTS: b""}, ""
    if canary:
        inputs = unittest_runner.recorder_inputs(canary=canary, test_timeout=seconds, **selection)
        hook = unittest_runner.recording(folder)
    return inputs | {"eval.sh": hook.join(parts).encode(errors="replace")}


@dataclass
class ScriptJob(TestJob):
    """A run of an eval script. Its log is left unread."""

    parts: tuple[str, str]
    key: object
    """Tells this run from all others on the same files, so it must hold `parts` and any `patch`."""
    patch: str = ""
    """To apply first, as SWE-bench does."""

    def cache_key(self) -> object:
        return self.key

    def run(self, backend: Backend, image: Image, limits: Limits) -> TestRun:
        run, inputs = TestRun(), script_inputs(self.parts, RUNNER_DIR, None, limits.test_timeout)
        with fresh_sandbox(backend, image, limits, run) as sandbox:
            if self.patch and (error := _apply_as_swebench(sandbox, self.patch, limits)):
                run.apply_error = error
                return run
            sandbox.apply(as_entries(self.files.items()))
            result, _ = run_driver(sandbox, inputs, _RUN_SCRIPT, limits.grading_timeout, _LOG_BYTES)
            run.console = result.output
            note_ending(run, result, _exit_code(result))
        return run


@dataclass
class UnittestScriptJob(TestJob):
    """A run of an eval script that records unittest's results, and restarts if an unlisted test ends it."""

    parts: tuple[str, str]
    listed: Sequence[str]
    watch: Watch
    attempt: int

    def cache_key(self) -> object:
        return (self.parts, "unittest", self.attempt, self.listed, self.watch.decisive)

    def run(self, backend: Backend, image: Image, limits: Limits) -> TestRun:
        run, token = TestRun(), secrets.token_hex(6)
        canary, unlisted = unittest_runner.canary_name(token), UnlistedTests(self.listed, limits)
        deadline = time.monotonic() + limits.grading_timeout
        for _ in range(MOST_RESTARTS):
            watch = replace(self.watch, key=secrets.token_hex(16))
            inputs = script_inputs(
                self.parts,
                RUNNER_DIR,
                canary,
                limits.test_timeout,
                only=list(map(conventions.selector, self.listed)),
                done=unlisted.passed_over(run),
                unlisted_seconds=unlisted.seconds,
                watch=pytest_runner.watch_settings(watch),
            )
            # The script applies the hidden tests, which it can only do once in a sandbox.
            with fresh_sandbox(backend, image, limits, run) as sandbox:
                sandbox.apply(as_entries(self.files.items()))
                seconds = max(deadline - time.monotonic(), 0.001)
                result, recording = run_driver(sandbox, inputs, _RUN_SCRIPT, seconds, _LOG_BYTES, watch)
                run.console += result.output
                add_recording(run, recording)
                if unlisted.ended_it(run, recording, result, token):
                    continue
                timed_out = note_ending(run, result, _exit_code(result))
                if recording.unfinished:
                    run.tests[recording.unfinished] = ending_of(result, timed_out)
            break
        run.canary = run.tests.pop(canary, None)
        return run


def _exit_code(result: CommandResult) -> int:
    """Give the higher status of the script and its test command, whose status only the log shows."""
    return max([result.exit_code, *map(int, re.findall(rf"(?m)^{_EXIT_CODE}: (\d{{1,3}})$", result.output))])


def _apply_as_swebench(sandbox: Sandbox, patch: str, limits: Limits) -> str:
    """Apply a patch with SWE-bench's commands, and say what went wrong, if anything."""
    inputs = {"patch.diff": patch.encode(errors="replace")}
    result, _ = run_driver(sandbox, inputs, _APPLY_AS_SWEBENCH, limits.grading_timeout)
    failed = result.exit_code or result.stopped_by
    return f"Neither git nor patch applies it:\n{result.output.strip()[-1000:]}" if failed else ""
