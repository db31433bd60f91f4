"""The `run_tests` tool's work: the repository's own tests in the agent's sandbox, and a short report.

The report is made from structured results and holds no durations or addresses, so it repeats exactly.
"""

import re
import shlex
from collections import Counter
from collections.abc import Sequence

from repairgym.harness.testing.running import RUNNER_DIR, as_script, ending_of, run_request
from repairgym.languages.python.pytest_runner import PYTEST, Pytest, without_addresses
from repairgym.languages.registry import language_of
from repairgym.languages.runner import Recording, Request, TestRunner
from repairgym.languages.shell import renew_restored
from repairgym.sandbox.protocol import CommandResult, Sandbox

_IN_FULL, _BY_NAME = 5, 40
_OUTPUT, _COMPILER_OUTPUT = 3000, 6000
_DURATION = re.compile(r" in \d+\.\d+ ?s(econds)?( \(\d+:\d\d:\d\d\))?")


def run_visible_tests(
    sandbox: Sandbox,
    target: str | None,
    args: Sequence[str],
    timeout: float,
    *,
    rebuild: Sequence[str] = (),
    warm: bool = True,
    runner: TestRunner = PYTEST,
    command: str = "",
) -> str:
    """`command` starts pytest in place of the usual one, as for tracing."""
    if not isinstance(runner, Pytest):
        if command:
            return "No tests ran: this works only for tests that pytest runs."
        if (language := language_of(runner.recipe, runner.tree)).builds_by_time:
            sandbox.run(renew_restored(language.suffixes), timeout=timeout)
    if rebuild:
        built = sandbox.run(as_script(rebuild), timeout=timeout, max_output=_COMPILER_OUTPUT)
        if built.exit_code or built.stopped_by:
            ending = f"was stopped by the {built.stopped_by} limit" if built.stopped_by else "failed"
            return f"{built.output.strip()}\n\nNo tests ran: compiling {ending}.".lstrip()
    request = Request(RUNNER_DIR, args, _split(target or ""), warm=warm, command=command)
    result, recording = run_request(sandbox, runner, request, timeout, _OUTPUT)
    if recording.compile_error and not recording.tests:
        return f"{recording.compile_error}\n\nNo tests ran: compiling failed."
    return _report(result, recording)


def _split(target: str) -> list[str]:
    """One test id, which may hold spaces in its brackets, or several targets and options."""
    target = target.strip()
    if re.fullmatch(r"[^\s'\"]+::\S+\[.*\]", target) and not re.search(r"\]\s+\S+::", target):
        return [target]
    try:
        return shlex.split(target)
    except ValueError:
        return [target]


def _report(result: CommandResult, recording: Recording) -> str:
    results = recording.collectors | recording.tests
    if recording.unfinished:
        results[recording.unfinished] = ending_of(result, result.stopped_by == "time")
    bad = [(name, x) for name, x in results.items() if x.status in ("failed", "error", "timeout")]
    parts = [f"{x.status.upper()} {name}\n{x.message}".rstrip() for name, x in bad[:_IN_FULL]]
    names = [f"{x.status.upper()} {name}" for name, x in bad[_IN_FULL : _IN_FULL + _BY_NAME]]
    if unnamed := len(bad[_IN_FULL + _BY_NAME :]):
        names.append(f"[... and {unnamed} more]")
    if names:
        parts.append("\n".join(names))
    if not results or (result.exit_code not in (0, 1) and not bad):
        parts.append(_DURATION.sub("", without_addresses(result.output)).strip())
    counts = Counter(x.status for x in results.values())
    summary = ", ".join(f"{count} {status}" for status, count in sorted(counts.items())) or "No tests ran"
    if result.stopped_by:
        summary += f"; stopped by the {result.stopped_by} limit"
    return "\n\n".join(filter(None, [*parts, f"{summary}."]))
