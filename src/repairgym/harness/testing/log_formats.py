"""Test logs that the swebench package has no parser for, read under the names that published sets use.

Most runners print a line for each test, so most formats are a few patterns. A runner has several formats
where sets name its tests in several ways; the reference fix's log decides among them.
"""

import html
import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass

from repairgym.datasets.formats import swe_bench_pro
from repairgym.harness.testing import surefire
from repairgym.languages.runner import without_colours
from repairgym.verdict import TestResult, severity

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


def read(log: str, name: str) -> dict[str, TestResult]:
    """Reads `log` in the format called `name`."""
    return worst_results(FORMATS[name](without_colours(log)))


def worst_results(results: Results) -> dict[str, TestResult]:
    """Gives each name the most severe of its results."""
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
    """JUnit reports that a command has printed. They are cut by other output, so no XML parser takes them."""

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
    return ((name, result.status) for name, result in surefire.class_results(log).items())


def _maven_all(log: str) -> Results:
    """Reads Surefire's classes, the tests of any reports that follow, and the build as one more test."""
    yield from _maven_classes(log)
    yield from _junit("{owner} {name}")(log)
    selected = [_WHOLE_BUILD]
    for line in _lines(log):
        selected[1:] = re.findall(r"-Dtest=(\S+)", line)[-1:] or selected[1:]
        if line.endswith(("BUILD SUCCESS", "BUILD FAILURE")):
            yield from ((name, "passed" if line.endswith("SUCCESS") else "failed") for name in selected)


def _maven_modules(log: str) -> Results:
    """The reactor's summary, with `__suite__` for all the tests together."""
    module = r"\[INFO\] NAME \.{2,} "
    yield from _Lines(f"{module}SUCCESS.*", f"{module}FAILURE.*", f"{module}SKIPPED.*")(log)
    for failures, errors in re.findall(r"Tests run: \d+, Failures: (\d+), Errors: (\d+)", log):
        yield "__suite__", "failed" if (failures + errors).strip("0") else "passed"


def _nested_tap(log: str) -> Results:
    """node-tap's buffered subtests, which stand in braces after their parent's line."""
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
    """`dart test --reporter json`."""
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
    """Each namespace is announced, and then again with `:only` for each of its tests that fails."""
    if re.search(r"^Ran \d+ tests containing", log, re.MULTILINE):
        yield from _Lines(r"lein test (\S+)", r"lein test :only ([^\s/]+)/.*")(log)


def _julia(log: str) -> Results:
    """The table of test sets. One passes if its only two figures, the passes and the total, agree."""
    passes_end = 0
    for line in log.splitlines():
        name, _, figures = line[:_LONGEST_LINE].rpartition("|")
        if name.strip() == "Test Summary:":
            passes_end = figures.find("Pass") + len("Pass") if "Pass" in figures else -1
        elif passes_end and len(counts := re.findall(r"(?<!\S)\d+(?!\S)", figures)) > 1:
            all_passed = len(counts) == 2 and figures[: max(passes_end, 0)].split() == counts[-1:]
            yield name.strip(), "passed" if all_passed else "failed"


def _swe_bench_pro(log: str) -> Results:
    """The JSON that ends the log. As for the set's authors, a name passes if any of its entries does."""
    starts = [found.start() for found in re.finditer(r'\{\s*+"tests"\s*+:', log)]
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        tests = json.JSONDecoder().raw_decode(log, starts[-1])[0]["tests"]
        words = {"PASSED": "passed", "FAILED": "failed", "SKIPPED": "skipped"}
        found = [(str(test["name"]), words.get(test["status"], "error")) for test in tests]
        return (dict(found) | {name: status for name, status in found if status == "passed"}).items()
    return ()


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


def _bracketed(test: str) -> _Lines:
    """Alcotest and its like, which put the status first."""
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
    swe_bench_pro.PARSER: _swe_bench_pro,
}
