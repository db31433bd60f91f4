"""Choosing a parser for a test log and reading the log with it, and SWE-bench's own rule for a verdict."""

import importlib.util
import logging
import re
import tempfile
from dataclasses import replace
from functools import cache

from repairgym.datasets.formats import multi_swe_bench, swe_rebench
from repairgym.datasets.formats.scripts import END, START
from repairgym.datasets.row import Row
from repairgym.extras import install_command, require_extra
from repairgym.harness.testing import log_formats, multi_swe_bench_parser, surefire
from repairgym.harness.testing.results import TestRun
from repairgym.patches.paths import REPO_ROOT
from repairgym.task import Task
from repairgym.verdict import TestResult

log = logging.getLogger(__name__)

_STATUSES = {
    "PASSED": "passed",
    "FAILED": "failed",
    "ERROR": "error",
    "SKIPPED": "skipped",
    "XFAIL": "xfailed",
}
_AS_PUBLISHED = {ours: theirs for theirs, ours in _STATUSES.items()}
_MULTI_SWE_BENCH = "multi-swe-bench"
_OUR_ROOT = re.compile(rf"(?:(?<![\w.-])|(?<=\dm)){REPO_ROOT}(?=/)")
_OUR_TRACE = re.compile(
    r"^\++ (?:set -e \+uo pipefail|bash /home/\S+|test_status=\d+|: '?)$\n?", re.MULTILINE
)


def parser_names(task: Task) -> list[str]:
    """Lists the parsers that may suit the task, the likeliest first. Only a row's own choice stands alone."""
    if task.log_parser and task.log_parser in log_formats.FORMATS:
        return [task.log_parser]
    theirs, row = swebench_parser_names(task), _published_columns(task)
    if len(theirs) == 1:
        return theirs
    is_run_by_their_image = multi_swe_bench.matches(row) and multi_swe_bench.FIX_SCRIPT in task.hidden_paths
    authors = [_MULTI_SWE_BENCH] if is_run_by_their_image and _has_multi_swe_bench() else []
    return [*authors, *theirs, *log_formats.FORMATS]


def swebench_parser_names(task: Task) -> list[str]:
    """Lists those of the parsers that SWE-bench's own harness has."""
    require_extra("swebench", f"Reading the test log of {task.instance_id}")
    from swebench.harness.log_parsers import PARSER_REGISTRY

    named = [task.log_parser] if task.log_parser and task.log_parser in PARSER_REGISTRY else []
    # SWE-rebench V2 has changed some parsers and kept their names.
    if named and not swe_rebench.is_v2(_published_columns(task)):
        return named
    return list(dict.fromkeys([*named, *sorted(PARSER_REGISTRY)]))


def read_log(run: TestRun, task: Task, parser: str) -> TestRun:
    """Gives `run` with the results that `parser` finds in its console output."""
    row, console = _published_columns(task), run.console
    if task.workdir:  # Test names may hold the path at which the published image has the repository.
        console = _OUR_ROOT.sub(lambda _: (task.workdir or "").rstrip("/"), console)
    if parser == "surefire_classes":  # These results carry messages.
        tests = surefire.class_results(console)
    elif parser in log_formats.FORMATS:
        tests = log_formats.read(_test_output(console), parser)
    elif parser == _MULTI_SWE_BENCH:
        tests = _by_multi_swe_bench(task, console)
    elif multi_swe_bench.matches(row) or row.get("install_config") is not None:
        tests = _by_names_alone(task, parser, console)
    else:
        return _as_swebench_reads(run, task, parser, console)
    if swe_rebench.is_v2(row):
        listed = {*task.fail_to_pass, *task.pass_to_pass}
        tests = log_formats.worst_results(
            (name if name in listed else swe_rebench.without_duration(name), result.status)
            for name, result in tests.items()
        )
    return replace(run, tests=tests, read_from_log=bool(tests))


def _published_columns(task: Task) -> Row:
    return Row(task.instance_id, task.model_extra or {})


def _test_output(console: str) -> str:
    return console.partition(START)[2].partition("\n")[2].partition(END)[0]


@cache
def _has_multi_swe_bench() -> bool:
    if not (found := bool(importlib.util.find_spec("multi_swe_bench"))):
        log.warning("Multi-SWE-bench's own log parsers are missing. Run `%s`.", install_command("swebench"))
    return found


def _by_multi_swe_bench(task: Task, console: str) -> dict[str, TestResult]:
    row = _published_columns(task)
    org, _, repo = task.repo.partition("/")
    pull_request = {
        "org": org,
        "repo": repo,
        "number": row.whole_number("number"),
        "test_patch": task.test_patch,
        **{column: row.text(column, default="") for column in ("tag", "number_interval")},
    }
    statuses = multi_swe_bench_parser.statuses(pull_request, _OUR_TRACE.sub("", _test_output(console)))
    return {name: TestResult(status) for name, status in statuses.items()}


def _by_names_alone(task: Task, parser: str, console: str) -> dict[str, TestResult]:
    """Runs a parser of swebench's for a set to which the test command's exit status means nothing."""
    from swebench.harness.log_parsers import PARSER_REGISTRY

    try:
        return _results(PARSER_REGISTRY[parser](_test_output(console), _spec(task, parser)))
    except Exception:  # noqa: BLE001 - parsers fail in any way on text that they do not expect.
        return {}


def _as_swebench_reads(run: TestRun, task: Task, parser: str, console: str) -> TestRun:
    """SWE-bench believes no log in which every test passes although the command failed."""
    from swebench.harness.grading import get_logs_eval

    # swebench opens the file in the locale's encoding.
    with tempfile.NamedTemporaryFile("w", errors="replace", newline="") as file:
        file.write(console)
        file.flush()
        try:
            statuses, found = get_logs_eval(_spec(task, parser), file.name)
        except Exception:  # noqa: BLE001 - parsers fail in any way on text that they do not expect.
            statuses, found = {}, False
    return replace(run, tests=_results(statuses), read_from_log=found)


def _spec(task: Task, parser: str) -> object:
    from swebench.types import TestSpec

    version = str(getattr(task, "version", ""))
    lists = (list(task.fail_to_pass), list(task.pass_to_pass))
    return TestSpec(task.instance_id, "", [], task.repo, version, *lists, parser, task.eval_type)


def _results(statuses: dict[str, str]) -> dict[str, TestResult]:
    return {name: TestResult(_STATUSES.get(status, "error")) for name, status in statuses.items()}


def failing_by_swebench(run: TestRun, task: Task) -> list[str]:
    from swebench.harness.constants import EvalType
    from swebench.harness.grading import get_eval_tests_report

    if not run.read_from_log:
        return [*task.fail_to_pass, *task.pass_to_pass]
    statuses = {name: _AS_PUBLISHED[result.status] for name, result in run.tests.items()}
    lists = {"FAIL_TO_PASS": task.fail_to_pass, "PASS_TO_PASS": task.pass_to_pass}
    report = get_eval_tests_report(statuses, lists, eval_type=EvalType(task.eval_type))
    return [name for kind in lists for name in report[kind]["failure"]]
