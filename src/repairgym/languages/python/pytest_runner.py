"""The host's side of `in_sandbox/pytest_driver.py`: what to send it, and how to read what it records."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib import resources

from repairgym.verdict import TestResult, severity

RESULTS = "results.jsonl"
_OPTIONS = (
    *("--continue-on-collection-errors", "--maxfail=0", "--tb=short", "--color=no"),
    *("-p", "no:randomly"),
)
_STATUSES = ("passed", "failed", "error", "skipped", "xfailed", "xpassed")
# pytest shortens long reprs in the middle, which leaves pieces of addresses behind.
_ADDRESS = re.compile(
    r"(?i:(?<= at )0x[0-9a-f]{6,}|0x[57][0-9a-f]{11}\b|0x[0-9a-f]*\.\.\.[0-9a-f]*)"
    r"|(?i:(?<=\.\.\.)x?[0-9a-f]{2,12}(?=>))|(?<=id=')\d{12,}"
)


@cache
def in_sandbox_file(name: str) -> bytes:
    return (resources.files("repairgym.languages.python.in_sandbox") / name).read_bytes()


def input_files(
    *,
    args: Sequence[str],
    files: Sequence[str] = (),
    only: Sequence[str] = (),
    done: Iterable[str] = (),
    last: str = "",
    test_seconds: int = 0,
) -> dict[str, bytes]:
    """The driver's folder for one run. Ids travel in a file, so any number of them fits."""
    request = {
        "args": [*_OPTIONS, *args],
        "files": list(files),
        "only": list(only),
        "done": list(done),
        "last": last,
        "test_seconds": test_seconds,
    }
    programs = {name: in_sandbox_file(name) for name in ("pytest_driver.py", "pytest_server.py")}
    return programs | {"request.json": json.dumps(request).encode(), RESULTS: b""}


def cold_command(folder: str) -> str:
    return f"exec python {folder}/pytest_driver.py"


def warm_command(folder: str) -> str:
    """Asks the server, starting one if there is none or it is out of date. Failing that, runs cold."""
    return f"""
for attempt in 1 2; do
  {{ read -r server < {folder}/server && kill -0 "$server" || python {folder}/pytest_server.py; }} \\
    >/dev/null 2>&1 || break
  echo $$ > {folder}/requests
  read -r code < {folder}/replies || exit 137
  [ "$code" = restart ] || exit "$code"
done
{cold_command(folder)}"""


def stop_warm_command(folder: str) -> str:
    return f'read -r server < {folder}/server && kill -9 "$server"; rm -f {folder}/server'


@dataclass
class Recording:
    tests: dict[str, TestResult] = field(default_factory=dict)
    collectors: dict[str, TestResult] = field(default_factory=dict)
    """Files and classes that could not be collected, or were skipped whole."""
    unfinished: str | None = None
    """The test that was running when the process ended."""


def read_recording(data: bytes) -> Recording:
    """A line that is cut off or malformed is no result."""
    recording = Recording()
    for line in data.split(b"\n"):
        try:
            event, test_id, status, message = (_clean(part) for part in json.loads(line))
        except (ValueError, TypeError, AttributeError, RecursionError):
            continue
        if event == "started":
            recording.unfinished = test_id
        elif status in _STATUSES:
            result = TestResult(status, without_addresses(message))
            if event == "collected":
                recording.collectors[test_id] = result
            elif event == "finished":
                recording.unfinished = None
                recording.tests[test_id] = max(recording.tests.get(test_id, result), result, key=severity)
    return recording


def _clean(text: str) -> str:
    return text if text.isascii() else text.encode(errors="replace").decode()


def without_addresses(text: str) -> str:
    return _ADDRESS.sub("0x_", text)


def canary(folder: str, token: str) -> tuple[str, bytes]:
    """The id of a test that must fail, and the source of its file, which holds a unittest one too."""
    path = f"{folder}/test_{token}.py".removeprefix("/")
    return f"{path}::test_{token}", in_sandbox_file("must_fail.py").replace(b"TOKEN", token.encode())
