"""Reading the events that the scripts of `in_sandbox` write, which are the same for every runner.

The code under test can write them too. So a file's passes count only if the same process failed its canary.
"""

import json
import re
from collections.abc import Callable

from repairgym.languages.runner import TIMED_OUT, Observation, Recording, shortened, without_colours
from repairgym.verdict import TestResult

_STATUSES = ("passed", "failed", "error", "skipped", "xfailed", "timeout")
_FOREIGN_FRAME = re.compile(
    r"\s+at (.*(node:|/node_modules/|/nodejs/|/tests/\w+\.cjs:|<anonymous>\)|\(index \d+\))|\(?internal/).*"
)
_NOT_COMPILED = re.compile(
    r"^[ \t]*+SyntaxError\b(?!.*JSON)|error:? TS\d+|Transform failed|Parse failure", re.M
)
_OUT_OF_TIME = re.compile(r"(?i)^.{0,20}(timeout of \d+ ?ms|exceeded timeout of|test timed out (after|in))")


def canary_id(token: str) -> str:
    """It stands for the canaries of all files, which are only known once the runner has found them."""
    return f"::{token}"


def read_events(data: bytes, token: str, is_listed: Callable[[str], bool] | None = None) -> Recording:
    """`token` is empty without canaries. `is_listed` is given where only some of the tests are graded."""
    recording, files, running = Recording(), dict[str, Recording](), dict[str, None]()
    for line in data.decode(errors="replace").split("\n"):
        kind, file, name, status, message = _event(line)
        test = f"{file}::{name}"
        if kind == "process":
            _settle(recording, files, token)
            files, running = {}, {}
        elif kind == "start" and not (token and token in name):
            running[test] = None
        elif kind == "replaced":
            recording.observations.append(Observation("replaces", name))
        elif kind == "stop":
            running.pop(test, None)
        elif kind == "result" and status in _STATUSES:
            running.pop(test, None)
            files.setdefault(file, Recording()).add(test, _result(test, status, message, is_listed))
        elif kind == "located" or (kind == "error" and file not in recording.collectors):
            error = TestResult("error", _steady(message))
            recording.collectors[file] = TIMED_OUT if status == "timeout" else error
    _settle(recording, files, token)
    recording.unfinished = next((x for x in reversed(running) if x not in recording.tests), None)
    messages = (error.message for error in recording.collectors.values())
    recording.compile_error = next(filter(_NOT_COMPILED.search, messages), "")
    return recording


def _result(test: str, status: str, message: str, is_listed: Callable[[str], bool] | None) -> TestResult:
    """A busy machine can cause a timeout, so it must be known as one; but only a graded test's may count."""
    if status == "timeout":
        return TestResult("failed", TIMED_OUT.message) if is_listed and not is_listed(test) else TIMED_OUT
    if status == "failed" and is_listed and _OUT_OF_TIME.match(message) and is_listed(test):
        return TIMED_OUT
    return TestResult(status, _steady(message))


def _settle(recording: Recording, files: dict[str, Recording], token: str) -> None:
    for file, found in files.items():
        canaries = {name: result for name, result in found.tests.items() if token and token in name}
        disarmed = any(result.passed for result in canaries.values())
        last = canaries.get(f"{file}::{token}")
        trusted = not token or (last is not None and last.status == "failed" and not disarmed)
        for name, result in found.tests.items():
            if trusted or not result.passed or name in canaries:
                recording.add(name, result)
        if last:
            recording.add(canary_id(token), last)
        if disarmed:
            said = "A test that must fail did not, so the results cannot be trusted."
            recording.collectors[file] = TestResult("error", said)


def _steady(message: str) -> str:
    lines = without_colours(message[:100_000]).split("\n")
    return shortened("\n".join(line for line in lines if not _FOREIGN_FRAME.fullmatch(line[:1000])))


def _event(line: str) -> tuple[str, ...]:
    try:
        event = json.loads(line)
        keys = ("event", "file", "name", "status", "message")
        return tuple(event.get(key, "").encode(errors="replace").decode() for key in keys)
    except (ValueError, AttributeError, RecursionError):
        return ("",) * 5
