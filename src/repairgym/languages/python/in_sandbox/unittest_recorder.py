"""Loaded as `sitecustomize` under a task's own script: records what unittest's runner reports.

It writes the lines that the pytest driver does. Published images go back to Python 3.5, so this does too.
"""

import json
import os
import runpy
import signal
import traceback
import unittest
from typing import Any, Callable

HERE = os.path.dirname(os.path.abspath(__file__))
_SEVERITY = ["passed", "xpassed", "xfailed", "skipped", "error", "failed"]
_STATUSES = {
    "addSuccess": "passed",
    "addUnexpectedSuccess": "xpassed",
    "addExpectedFailure": "xfailed",
    "addSkip": "skipped",
    "addError": "error",
    "addFailure": "failed",
}


class Recorder:
    def __init__(self, result: Any, test_timeout: int) -> None:
        self._test_seconds = test_timeout
        self._log = os.open(os.path.join(HERE, "results.jsonl"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        self._worst = ("", "")
        for name, status in _STATUSES.items():
            self._watch(result, name, lambda test, detail=None, status=status: self._note(status, detail))
        self._watch(result, "addSubTest", self._subtest)
        self._watch(result, "startTest", self._start)
        self._watch(result, "stopTest", self._finish)

    def _watch(self, result: Any, name: str, watcher: Callable[..., object]) -> None:
        method = getattr(result, name)

        def watched(*arguments: Any) -> Any:
            watcher(*arguments)
            return method(*arguments)

        setattr(result, name, watched)

    def _record(self, *fields: str) -> None:
        os.write(self._log, (json.dumps(fields) + "\n").encode())

    def _start(self, test: Any) -> None:
        self._worst = ("", "")
        self._record("started", str(test), "", "")
        signal.alarm(self._test_seconds)  # Its default action ends the process.

    def _note(self, status: str, detail: Any) -> None:
        if not self._worst[0] or _SEVERITY.index(status) > _SEVERITY.index(self._worst[0]):
            failed = status in ("error", "failed")
            self._worst = (status, "".join(traceback.format_exception(*detail))[-4000:] if failed else "")

    def _subtest(self, test: Any, part: Any, error: Any) -> None:
        if error:
            self._note("failed", error)

    def _finish(self, test: Any) -> None:
        signal.alarm(0)
        # Lists that were read from a log name a test by its docstring, where it has one.
        for name in filter(None, (test.shortDescription(), str(test))):
            self._record("finished", name, self._worst[0] or "error", self._worst[1])
        self._worst = ("", "")


def _canary() -> Any:
    with open(os.path.join(HERE, "canary")) as file:
        name = file.read()
    must_fail = runpy.run_path(os.path.join(HERE, "must_fail.py"))["CaseTOKEN"]
    return type("Tests", (must_fail,), {"__str__": lambda test: name})("test_TOKEN")


def _run(runner: Any, tests: Any) -> Any:
    """Only the outermost run is recorded: tests of test runners start runs of their own."""
    test_timeout = os.environ.pop("REPAIRGYM_RECORD", "")
    if not test_timeout:
        return _plain_run(runner, tests)
    make_result = runner._makeResult

    def recorded_result() -> Any:
        result = make_result()
        Recorder(result, int(test_timeout))
        return result

    runner._makeResult = recorded_result
    try:
        return _plain_run(runner, unittest.TestSuite([tests, _canary()]))
    finally:
        os.environ["REPAIRGYM_RECORD"] = test_timeout


_plain_run = unittest.TextTestRunner.run
unittest.TextTestRunner.run = _run  # type: ignore[method-assign, assignment]
