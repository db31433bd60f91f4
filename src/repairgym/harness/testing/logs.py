"""Reads test logs with a published set's parser or our own, and applies SWE-bench's rule to them.

`FORMATS` holds our parsers, for logs that the swebench package cannot read. Most runners print a line for
each test, so most formats are a few patterns. A runner has several formats where sets name its tests in
several ways, and the reference fix's log decides among them.
"""

import html
import importlib.util
import json
import logging
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import redirect_stdout, suppress
from dataclasses import KW_ONLY, dataclass, replace
from functools import cache, lru_cache
from typing import Any

from repairgym.datasets import formats
from repairgym.datasets.formats import END, START
from repairgym.datasets.rows import Row
from repairgym.errors import SandboxError, SetupError, install_command, require_extra
from repairgym.harness.testing.results import TestRun
from repairgym.languages.runner import without_colours
from repairgym.patches.changes import REPO_ROOT
from repairgym.task import Task
from repairgym.verdict import TestResult, severity

_SUREFIRE_LINE = re.compile(
    r"^(?:\[[A-Z]++\] )?Running (?P<started>\S++)[ \r]*+$"
    r"|Tests run: (?P<run>\d++), Failures: (?P<failures>\d++), Errors: (?P<errors>\d++), "
    r"Skipped: (?P<skipped>\d++), Time elapsed: (?P<rest>.*)",
    re.MULTILINE,
)

Results = Iterable[tuple[str, str]]
"""Pairs of a test's name and its status. A name may come more than once."""

_LONGEST_LINE = 1000
"""Longer lines are output and not results, and patterns would be slow on them."""
_NAME = r"(?P<name>\S.*?)"
_TESTCASE = re.compile(r"""<testcase\b((?:[^<>"]|"[^"]*+")*+)>""")
_ATTRIBUTE = re.compile(r'\b(\w++)="([^"]*+)"')
_WHOLE_BUILD = "---NO TEST NAME FOUND YET---"
"""SWE-rebench V2 lists a Maven build's own result under this name."""
_TAP = re.compile(r"(not )?ok \d+ - (.*?)(?: # (.*?))?( \{)?")

_IN_BRACKETS = r"(?: \(\d+(?:\.\d+)? ?m?s\))?"
_ANY_DURATION = r"(?: ?\(?\d+(?:\.\d+)? ?m?s\)?)?"
_TAG = r"\s*(?:\[[^\]]*\]: *)?"
_CTEST = r"\d+/\d+ +Test +#\d+: NAME \.+ *"
_EXUNIT = r"\* test NAME"
_SCALATEST = r"\[info\] +- NAME"
_SCALA_TIME = r"(?: \(\d+ \w+(?:, \d+ \w+)*\))?"
_SCALA_ENDINGS = (_SCALA_TIME, r" \*\*\* [A-Z]+ \*\*\*.*", r" (?:!!! [A-Z]+ !!!|\(pending\)).*")
_DART = r"(?:\[\w+\]: )?\d+:\d+ \+\d+(?: ~\d+)?(?: -\d+)?: "
_TESTTHAT = r" \|[^|]*\| NAME(?: \[[\d.]+ ?\w+\])?"
_OK, _NOT_OK = "(?:OK|PASS|PASSED)", "(?:FAIL|FAILED|ERROR)"

_PARSER_SECONDS = 600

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


def class_results(log: str) -> dict[str, TestResult]:
    """Read Maven's console output, with a result for each test class, as Multi-SWE-bench names Java's tests.

    A class passes if none of its tests fails and not all are skipped.
    """
    results: dict[str, TestResult] = {}
    running = ""
    for line in _SUREFIRE_LINE.finditer(without_colours(log)):
        if line["started"]:
            running = line["started"]
            continue
        # Later versions name the class here too, which holds when classes run side by side.
        name, running = line["rest"].partition("- in ")[2].strip() or running, ""
        if line["failures"].strip("0") or line["errors"].strip("0"):
            result = TestResult("failed", line[0].strip())
        else:
            result = TestResult("skipped" if line["skipped"] == line["run"] else "passed")
        if name:
            results[name] = max(results.get(name, result), result, key=severity)
    return results


def read(log: str, name: str) -> dict[str, TestResult]:
    """Read `log` in the format called `name`."""
    return _worst_results(FORMATS[name](without_colours(log)))


def _worst_results(results: Results) -> dict[str, TestResult]:
    """Give each name the most severe of its results."""
    worst: dict[str, TestResult] = {}
    for name, status in results:
        result = TestResult(status)
        worst[name] = max(worst.get(name, result), result, key=severity)
    return worst


def _lines(log: str) -> Iterator[str]:
    return (line for line in map(str.strip, log.splitlines()) if 0 < len(line) <= _LONGEST_LINE)


@dataclass(frozen=True)
class _Lines:
    """A format with a line for each test. Patterns match whole lines, and `NAME` stands for the name."""

    passed: str
    failed: str
    skipped: str = ""
    _: KW_ONLY
    suite: str = ""
    """Matches a line that opens a suite, with the suite as its `NAME`."""
    joined_by: str = ""
    """What stands between the suite and the test in a published name."""

    def __call__(self, log: str) -> Results:
        kinds = {"failed": self.failed, "skipped": self.skipped, "passed": self.passed, "suite": self.suite}
        patterns = {kind: re.compile(x.replace("NAME", _NAME)) for kind, x in kinds.items() if x}
        prefix = ""
        for line in _lines(log):
            for kind, pattern in patterns.items():
                if found := pattern.fullmatch(line):
                    name = " ".join(part for part in found.groups() if part)
                    if kind == "suite":
                        prefix = name + self.joined_by
                    else:
                        yield prefix + name, kind
                    break


def _junit(naming: str) -> Callable[[str], Results]:
    """Make a reader of printed JUnit reports. Other output cuts into them, so no XML parser takes them."""

    def results(log: str) -> Results:
        parts = _TESTCASE.split(log)
        for tag, rest in zip(parts[1::2], parts[2::2], strict=True):
            fields = {key: html.unescape(value) for key, value in _ATTRIBUTE.findall(tag)}
            body, closed, _ = ("", "/", "") if tag.endswith("/") else rest.partition("</testcase>")
            name, owner = fields.get("name", ""), fields.get("classname")
            failed = not closed or "<failure" in body or "<error" in body
            status = "failed" if failed else "skipped" if "<skipped" in body else "passed"
            yield naming.format(owner=owner, name=name) if owner else name, status

    return results


def _maven_classes(log: str) -> Results:
    return ((name, result.status) for name, result in class_results(log).items())


def _maven_all(log: str) -> Results:
    """Read Surefire's classes, the tests of any reports that follow, and the build as one more test."""
    yield from _maven_classes(log)
    yield from _junit("{owner} {name}")(log)
    selected = [_WHOLE_BUILD]
    for line in _lines(log):
        selected[1:] = re.findall(r"-Dtest=(\S+)", line)[-1:] or selected[1:]
        if line.endswith(("BUILD SUCCESS", "BUILD FAILURE")):
            yield from ((name, "passed" if line.endswith("SUCCESS") else "failed") for name in selected)


def _maven_modules(log: str) -> Results:
    """Read the reactor's summary, with `__suite__` for all the tests together."""
    module = r"\[INFO\] NAME \.{2,} "
    yield from _Lines(f"{module}SUCCESS.*", f"{module}FAILURE.*", f"{module}SKIPPED.*")(log)
    for failures, errors in re.findall(r"Tests run: \d+, Failures: (\d+), Errors: (\d+)", log):
        yield "__suite__", "failed" if (failures + errors).strip("0") else "passed"


def _nested_tap(log: str) -> Results:
    """Read node-tap's buffered subtests, which stand in braces after their parent's line."""
    parents: list[str] = []
    for line in _lines(log):
        if line == "}":
            del parents[-1:]
        elif found := _TAP.fullmatch(line):
            failed, name, note, opens = found.groups()
            skipped = (note or "").lower().startswith(("skip", "todo"))
            yield " :: ".join([*parents, name]), "skipped" if skipped else "failed" if failed else "passed"
            parents += [name] if opens else []


def _dart_events(log: str) -> Results:
    """Read the output of `dart test --reporter json`."""
    names = {}
    for line in log.splitlines():
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            event = json.loads(line)
            if event["type"] == "testStart":
                names[event["test"]["id"]] = str(event["test"]["name"])
            elif event["type"] == "testDone" and not event.get("hidden"):
                status = "passed" if event["result"] == "success" else "failed"
                yield names[event["testID"]], "skipped" if event.get("skipped") else status


def _leiningen(log: str) -> Results:
    """Read Leiningen's log, which announces each namespace, and again with `:only` for each failing test."""
    if re.search(r"^Ran \d+ tests containing", log, re.MULTILINE):
        yield from _Lines(r"lein test (\S+)", r"lein test :only ([^\s/]+)/.*")(log)


def _julia(log: str) -> Results:
    """Read Julia's table of test sets. One passes if its only two figures, passes and total, agree."""
    passes_end = 0
    for line in log.splitlines():
        name, _, figures = line[:_LONGEST_LINE].rpartition("|")
        if name.strip() == "Test Summary:":
            passes_end = figures.find("Pass") + len("Pass") if "Pass" in figures else -1
        elif passes_end and len(counts := re.findall(r"(?<!\S)\d+(?!\S)", figures)) > 1:
            all_passed = len(counts) == 2 and figures[: max(passes_end, 0)].split() == counts[-1:]
            yield name.strip(), "passed" if all_passed else "failed"


def _swe_bench_pro(log: str) -> Results:
    """Read the JSON that ends the log. As for the set's authors, a name passes if any of its entries does."""
    starts = [found.start() for found in re.finditer(r'\{\s*+"tests"\s*+:', log)]
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        tests = json.JSONDecoder().raw_decode(log, starts[-1])[0]["tests"]
        words = {"PASSED": "passed", "FAILED": "failed", "SKIPPED": "skipped"}
        found = [(str(test["name"]), words.get(test["status"], "error")) for test in tests]
        return (dict(found) | {name: status for name, status in found if status == "passed"}).items()
    return ()


def _bracketed(test: str) -> _Lines:
    """Make the format of Alcotest and its like, which put the status first."""
    return _Lines(rf"\[{_OK}\] +{test}", rf"(?:> )?\[{_NOT_OK}\] +{test}", rf"\[SKIP\] +{test}")


FORMATS: dict[str, Callable[[str], Results]] = {
    "surefire_classes": _maven_classes,
    "surefire_and_junit": _maven_all,
    "maven_modules": _maven_modules,
    "gradle": _Lines(*(f"NAME {word}{_IN_BRACKETS}" for word in ("PASSED", "FAILED", "SKIPPED"))),
    "junit_space": _junit("{owner} {name}"),
    "junit_colons": _junit("{owner}::{name}"),
    "junit_brackets": _junit("{name} ({owner})"),
    "mocha": _Lines(f"[✔✓] NAME{_IN_BRACKETS}", r"\d+\) NAME", "- NAME"),
    "check_marks": _Lines(*(f"[{marks}]{_TAG}NAME{_ANY_DURATION}" for marks in ("✔✓", "✘✖✕✗×", "○◌◦"))),
    "nested_tap": _nested_tap,
    "ctest": _Lines(f"{_CTEST}Passed.*", rf"{_CTEST}\*\*\*(?!Skipped).*", rf"{_CTEST}\*\*\*Skipped.*"),
    "test_name_passed": _Lines("Test NAME passed", "Test NAME failed", "Test NAME skipped"),
    "name_dots_status": _Lines(
        *(rf"(?:\[\d+/\d+\] *)?NAME ?\.\.\. *(?i:{word})" for word in (_OK, _NOT_OK, "SKIPPED"))
    ),
    "pytest_last_part": _Lines(*(rf".*::NAME {word}\b.*" for word in ("PASSED", _NOT_OK, "SKIPPED"))),
    "pytest_workers": _Lines(
        *(
            rf"(?:\[gw\d+\] \[[^\]]*\] )?{word} NAME(?: in [\d.]+s)?"
            for word in ("PASSED", _NOT_OK, "SKIPPED")
        )
    ),
    "exunit": _Lines(
        rf"{_EXUNIT} \([\d.]+ms\) \[L#\d+\]",
        r"\d+\) test NAME \([^()]+\)",
        rf"{_EXUNIT} \((?:skipped|excluded)\) \[L#\d+\]",
    ),
    "minitest_verbose": _Lines(*(rf"NAME = [\d.]+ s = {mark}" for mark in (r"\.", "[FE]", "S"))),
    "minitest_spec": _Lines(
        *(rf"(test.*?) +{word}(?: \([\d.]+s\))?" for word in ("PASS", _NOT_OK, "SKIP")),
        suite=r"([A-Z]\w*)",
        joined_by="::",
    ),
    "pest": _Lines(*(rf"{mark} NAME(?: +[\d.]+s)?" for mark in ("[✓✔]", "[⨯x]", "-"))),
    "dotnet": _Lines(r"Passed NAME \[[^\[]+\]", r"Failed NAME \[[^\[]+\]", r"Skipped NAME(?: \[[^\[]+\])?"),
    "xctest": _Lines(*(rf"Test Case 'NAME' {word} \(.*" for word in ("passed", "failed", "skipped"))),
    "dart_events": _dart_events,
    "dart_expanded": _Lines(rf"{_DART}(/.+?\.dart: .+)", rf"{_DART}NAME \[E\]"),
    "scalatest": _Lines(*(_SCALATEST + ending for ending in _SCALA_ENDINGS)),
    # In this form any other remark of ScalaTest's is part of the name, and that name counts as passed.
    "scalatest_suites": _Lines(
        _SCALATEST + _SCALA_TIME,
        rf"{_SCALATEST} \*\*\* [A-Z]+ \*\*\*",
        suite=r"\[info\] +NAME",
        joined_by=": ",
    ),
    "munit": _Lines(r"\+ NAME [\d.]+[mμn]?s", r"(?:x|==> X) NAME [\d.]+[mμn]?s.*"),
    "tasty": _Lines(*(rf"NAME: +{word}\b.*" for word in (_OK, _NOT_OK, "(?:SKIP|PENDING)"))),
    "hspec": _Lines(r"NAME \[[✔✓]\]", r"NAME \[[✘✗]\]", r"NAME \[‐\]"),
    "alcotest": _bracketed(r"(\S.*?) +(\d+) +NAME"),
    "alcotest_suites": _bracketed(r"NAME(?:  .*)?"),
    "status_then_name": _Lines(*(f"{word} +NAME(?:  .*)?" for word in ("PASSED", _NOT_OK, "SKIPPED"))),
    "testthat": _Lines(f"✔{_TESTTHAT}", f"✖{_TESTTHAT}"),
    "r_cmd_check": _Lines(
        *(rf"\* checking NAME \.\.\. {word}" for word in ("(?:OK|NOTE)", "(?:WARNING|ERROR)", "SKIPPED"))
    ),
    "plenary": _Lines(*(rf"{word}\s*\|\|\s*NAME" for word in ("Success", "Fail(?:ed)?", "Pending"))),
    "leiningen": _leiningen,
    "julia": _julia,
    formats.PARSER: _swe_bench_pro,
}


def _multi_swe_bench_statuses(pull_request: Mapping[str, Any], log: str) -> dict[str, str]:
    """Read a log with the multi-swe-bench package's parser for a pull request.

    The result is empty if there is no such parser, or if it refuses the log. The package takes seconds to
    import, and prints as it works, so it runs in a process of its own with this module as the program.
    """
    return dict(_ask(json.dumps({"pull_request": pull_request, "log": log}).encode()))


@lru_cache(maxsize=8)
def _ask(request: bytes) -> dict[str, str]:
    """Ask that process. Recent answers are kept, since the reference fix's log is read for every patch."""
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-m", __name__],
            input=request,
            capture_output=True,
            timeout=_PARSER_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise SandboxError("Multi-SWE-bench's parser did not finish in time. Run fewer workers.") from None
    if done.returncode < 0:
        raise SandboxError(f"Multi-SWE-bench's parser was ended by signal {-done.returncode}. Try again.")
    if done.returncode:
        raise SetupError(
            f"The multi-swe-bench package does not load. Run `{install_command('swebench')}`. "
            f"It said: {done.stderr.decode(errors='replace')[-500:]}"
        )
    found: dict[str, str] = json.loads(done.stdout)
    return found


def _parse(pull_request: dict[str, Any], log: str) -> dict[str, str]:
    from multi_swe_bench.harness.image import Config
    from multi_swe_bench.harness.instance import Instance
    from multi_swe_bench.harness.pull_request import Base, PullRequest

    unused = {"state": "", "title": "", "body": "", "resolved_issues": [], "fix_patch": ""}
    pull = PullRequest(**pull_request, **unused, base=Base("", "", ""))
    try:
        result = Instance.create(pull, Config(need_clone=False, global_env=None, clear_env=False)).parse_log(
            log
        )
    except Exception:  # noqa: BLE001 - parsers fail in any way on text that they do not expect.
        return {}
    return {name: x for x in ("passed", "skipped", "failed") for name in getattr(result, f"{x}_tests")}


def parser_names(task: Task) -> list[str]:
    """List the parsers that may suit the task, the likeliest first. Only a row's own choice stands alone."""
    if task.log_parser and task.log_parser in FORMATS:
        return [task.log_parser]
    theirs, row = swebench_parser_names(task), _published_columns(task)
    if len(theirs) == 1:
        return theirs
    is_run_by_their_image = formats.is_multi_swe_bench(row) and formats.FIX_SCRIPT in task.hidden_paths
    authors = [_MULTI_SWE_BENCH] if is_run_by_their_image and _has_multi_swe_bench() else []
    return [*authors, *theirs, *FORMATS]


def swebench_parser_names(task: Task) -> list[str]:
    """List the parsers of SWE-bench's own harness that may suit the task."""
    require_extra("swebench", f"Reading the test log of {task.instance_id}")
    from swebench.harness.log_parsers import PARSER_REGISTRY

    named = [task.log_parser] if task.log_parser and task.log_parser in PARSER_REGISTRY else []
    # SWE-rebench V2 has changed some parsers and kept their names.
    if named and not formats.is_v2(_published_columns(task)):
        return named
    return list(dict.fromkeys([*named, *sorted(PARSER_REGISTRY)]))


def read_log(run: TestRun, task: Task, parser: str) -> TestRun:
    """Give `run` with the results that `parser` finds in its console output."""
    row, console = _published_columns(task), run.console
    if task.workdir:  # Test names may hold the path at which the published image has the repository.
        console = _OUR_ROOT.sub(lambda _: (task.workdir or "").rstrip("/"), console)
    if parser == "surefire_classes":  # These results carry messages.
        tests = class_results(console)
    elif parser in FORMATS:
        tests = read(_test_output(console), parser)
    elif parser == _MULTI_SWE_BENCH:
        tests = _by_multi_swe_bench(task, console)
    elif formats.is_multi_swe_bench(row) or row.get("install_config") is not None:
        tests = _by_names_alone(task, parser, console)
    else:
        return _as_swebench_reads(run, task, parser, console)
    if formats.is_v2(row):
        listed = {*task.fail_to_pass, *task.pass_to_pass}
        tests = _worst_results(
            (name if name in listed else formats.without_duration(name), result.status)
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
    statuses = _multi_swe_bench_statuses(pull_request, _OUR_TRACE.sub("", _test_output(console)))
    return {name: TestResult(status) for name, status in statuses.items()}


def _by_names_alone(task: Task, parser: str, console: str) -> dict[str, TestResult]:
    """Run a parser of swebench's for a set to which the test command's exit status means nothing."""
    from swebench.harness.log_parsers import PARSER_REGISTRY

    try:
        return _results(PARSER_REGISTRY[parser](_test_output(console), _spec(task, parser)))
    except Exception:  # noqa: BLE001 - parsers fail in any way on text that they do not expect.
        return {}


def _as_swebench_reads(run: TestRun, task: Task, parser: str, console: str) -> TestRun:
    """Read a log as SWE-bench does. It believes none in which every test passes but the command failed."""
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


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):
        parsed = _parse(**json.load(sys.stdin))
    json.dump(parsed, sys.stdout)
