"""Reading `go test -json`.

Go makes these events from what a test program prints, and the code under test can print the same.
So a package's passes count only if its program also failed its canary, summed up, and ended with status 1.
"""

import json
import posixpath
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice

from repairgym.languages.runner import TIMED_OUT, Recording, shortened
from repairgym.languages.shell import HUNG
from repairgym.verdict import TestResult

_STATUSES = {"pass": "passed", "fail": "failed", "skip": "skipped"}
_DEEPEST_SUBTEST = 100
_ENDED = re.compile(r"ended (\d{1,3}) (.+)")
_UNBUILT = re.compile(r"FAIL\s+(\S+) \[(build|setup) failed\]\s*")
_FRAMING = re.compile(r"\s*(=== [A-Z]+ |--- [A-Z]+: |(PASS|FAIL|exit status \d+)$|(FAIL|ok  |\?   )\t)")
_VARYING = re.compile(r"(?<=0x)[0-9a-f]{6,}|(?<=goroutine )\d+|(?<=/go-build)\d+")


@dataclass
class _Package:
    """One test program's events."""

    ended: Recording = field(default_factory=Recording)
    running: dict[str, None] = field(default_factory=dict)
    printed: dict[str, list[str]] = field(default_factory=dict)
    last: tuple[str, str] = ("", "")
    summed_up: bool = False

    def take(self, action: str, test: str, output: str) -> None:
        if action == "output":
            self.summed_up |= output in ("PASS\n", "FAIL\n")
            self.printed.setdefault(test, []).append(output)
        elif test and action in ("run", "cont", "pause", *_STATUSES):
            self.last = (action, test)
            self.running.pop(test, None)
            if action in ("run", "cont"):
                self.running[test] = None
            elif action in _STATUSES:
                self.ended.add(test, TestResult(_STATUSES[action]))

    def said(self, test: str) -> str:
        lines = "".join(self.printed.get(test, ())).split("\n")
        return _steady("\n".join(line for line in lines if not _FRAMING.match(line)))

    def results(self) -> dict[str, TestResult]:
        ended = self.ended.tests.items()
        return {name: x if x.passed else TestResult(x.status, self.said(name)) for name, x in ended}

    def to_blame(self, status: int | None) -> dict[str, TestResult]:
        """For the program's early end. A test that panics is reported as failed just before it."""
        action, last = self.last
        if status == HUNG:
            return dict.fromkeys(self.running or filter(None, [last]), TIMED_OUT)
        how = "was stopped" if status is None else f"ended with status {status}"
        tests = [last] if action == "fail" else list(self.running or filter(None, [last]))
        parents = [test.partition("/")[0] for test in tests]
        ending = f"{self.said('')}\nThe test program {how}.".strip()
        return {
            test: TestResult("failed", shortened(f"{self.said(test)}\n{ending}"))
            for test in dict.fromkeys((*tests, *parents))
        }


def _steady(text: str) -> str:
    return shortened(_VARYING.sub("_", text))


def read_events(
    data: bytes, exit_code: int, modules: Mapping[str, str], canaries: Collection[str]
) -> Recording:
    """`data` also holds the go command's complaints, and a line `ended STATUS FOLDER` for each program."""
    packages: dict[str, _Package] = {}
    statuses: dict[str, int] = {}
    complaints, unbuilt, log = [], [], []
    for line in data.decode(errors="replace").split("\n"):
        action, package, test, output = _event(line)
        log.append(output)
        if not action and (ended := _ENDED.fullmatch(line)):
            statuses[ended[2]] = int(ended[1])
            log.pop()
        elif not test and (failed := _UNBUILT.fullmatch(output)):
            unbuilt.append(_folder(failed[1], modules))
        elif action in ("", "build-output"):
            complaints.append(output)
        elif package:
            packages.setdefault(_folder(package, modules), _Package()).take(action, test, output)
    recording = Recording(log="".join(log).strip()[-100_000:])
    for folder, events in sorted(packages.items()):
        if folder in statuses or events.last[1]:
            _settle(recording, folder, events, statuses.get(folder), canaries)
    unbuilt = sorted(set(unbuilt) - statuses.keys())
    complaint = _steady("".join(complaints))
    if unbuilt or (exit_code and complaint and not statuses and not recording.tests):
        recording.compile_error = complaint
        recording.collectors |= dict.fromkeys(unbuilt or [""], TestResult("error", complaint))
    return recording


def _settle(
    recording: Recording, folder: str, package: _Package, status: int | None, canaries: Collection[str]
) -> None:
    results = {f"{folder}::{name}": result for name, result in package.results().items()}
    failed = {name for name, result in results.items() if result.status == "failed"}
    whole = package.summed_up and not package.running and status == (1 if failed else 0)
    if whole and (not canaries or not failed.isdisjoint(canaries)):
        recording.add_all(results)
        return
    blamed = {f"{folder}::{name}": result for name, result in package.to_blame(status).items()}
    blamed = {name: result for name, result in blamed.items() if name not in canaries}
    if canaries:  # Every other test runs again.
        inside = {x: result for x, result in results.items() if not blamed.keys().isdisjoint(_parents(x))}
        recording.add_broken_off(inside | blamed)
    else:
        recording.add_all(results | blamed)
    if not blamed:
        said = f"{package.said('')}\nThe test program ended with status {status} outside any test."
        recording.collectors[folder] = TIMED_OUT if status == HUNG else TestResult("error", said.strip())


def _parents(test: str) -> Iterator[str]:
    return islice((test[: slash.start()] for slash in re.finditer("/", test)), _DEEPEST_SUBTEST)


def _event(line: str) -> tuple[str, str, str, str]:
    """Action, package, test and output. Any other line is output with no action."""
    try:
        event = json.loads(line)
        action, package, test, output = (
            event.get(key, "").encode(errors="replace").decode()
            for key in ("Action", "Package", "Test", "Output")
        )
    except (ValueError, AttributeError, RecursionError):
        return "", "", "", f"{line}\n"
    return action, package, test, output


def _folder(package: str, modules: Mapping[str, str]) -> str:
    inside = [(name, folder) for folder, name in modules.items() if f"{package}/".startswith(f"{name}/")]
    if not inside:
        return package
    name, folder = max(inside)
    return posixpath.normpath(folder + package.removeprefix(name))
