"""Runs the examples of a problem statement, each in a fork, and records what becomes of them.

An example that the host has instrumented calls the `_example_` functions, and goes on after a step fails.
"""

import builtins
import contextlib
import json
import os
import runpy
import signal
import sys
import traceback
from types import FrameType, TracebackType
from typing import Any, Callable, Dict, List, Optional, Set, Tuple

LONGEST_TEXT = 2000


class Recorder:
    """Writes one example's events to a file. As a context manager it stands around one step."""

    def __init__(self, results: str, path: str) -> None:
        self.results, self.path = results, os.path.abspath(path)
        self.root = os.getcwd() + os.sep
        self.sides: Dict[Tuple[int, int], object] = {}
        """The values being compared, by frame and side. A helper may assert while a side is worked out."""
        self.compared: List[str] = []
        self.doubtful: List[object] = []
        self.calls: List[str] = []
        self.outcomes: Set[str] = set()

    def write(self, **event: object) -> None:
        os.write(self.descriptor, (json.dumps(event) + "\n").encode())

    def install(self) -> None:
        self.descriptor = os.open(self.results, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        for name in ("step", "side", "either", "differs", "value"):
            setattr(builtins, "_example_" + name, getattr(self, name))

    def step(self, number: int) -> "Recorder":
        self.write(step=number)
        self.compared, self.doubtful = [], []
        return self

    def side(self, which: int, value: object) -> object:
        self.sides[id(sys._getframe(1)), which] = value
        return value

    def either(self, which: int, value: object) -> object:
        """Note a side of a comparison whose code does not tell which side is the expected one."""
        self.sides[id(sys._getframe(1)), which] = value
        self.doubtful = [value]
        return value

    def differs(self, checked: str) -> str:
        """Note the actual and the expected value of a comparison that has just failed."""
        frame = id(sys._getframe(1))
        with contextlib.suppress(Exception):
            self.compared = [checked, *(repr(self.sides[frame, which])[:LONGEST_TEXT] for which in (0, 1))]
        return ""

    def value(self, checked: str) -> str:
        """Give the message for a comparison that has failed, and that expects no one value."""
        with contextlib.suppress(Exception):
            return f"{checked} is {self.sides[id(sys._getframe(1)), 0]!r}"
        return ""

    def __enter__(self) -> None:
        sys.settrace(self.note_call)

    def note_call(self, frame: FrameType, *_: object) -> None:
        """Note each function of the project that the example itself calls."""
        code, caller = frame.f_code, frame.f_back
        is_own = code.co_filename.startswith(self.root) and code.co_filename != self.path
        if is_own and caller and caller.f_code.co_filename == self.path:
            made = frame.f_locals.get("self") if code.co_name == "__init__" else None
            self.calls.append(code.co_name if made is None else type(made).__name__)

    def __exit__(
        self, kind: Optional[type], error: Optional[BaseException], trace: Optional[TracebackType]
    ) -> bool:
        sys.settrace(None)
        if kind and error:
            text = traceback.format_exception_only(kind, error)[-1][:LONGEST_TEXT]
            compared = self.compared if kind is AssertionError else []
            self.write(error=kind.__name__, text=text, compared=compared, calls=self.calls[-50:])
        elif self.doubtful:
            with contextlib.suppress(Exception):
                self.write(equal=repr(self.doubtful[0])[:LONGEST_TEXT])
        return True

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.when == "call" or not report.passed:
            self.outcomes.add(report.outcome)


def run(example: Dict[str, Any], recorder: Recorder, args: List[str]) -> bool:
    sys.argv[:] = [example["path"]]
    if not example["is_test"]:
        runpy.run_path(recorder.path, run_name="__main__")
        return True
    import pytest

    # pytest's own explanation of an assertion would show the calls that record its values.
    options = ["-p", "no:cacheprovider", "--tb=no", "--assert=plain"]
    status = pytest.main([*args, *options, example["path"]], plugins=[recorder])
    return not status and recorder.outcomes == {"passed"}


def put(path: str, data: Optional[bytes]) -> Optional[bytes]:
    """Write a file, or delete it, and give what it held."""
    old = None
    with contextlib.suppress(OSError):
        with open(path, "rb") as file:
            old = file.read()
        os.remove(path)
    if data is not None:
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        with open(path, "wb") as file:
            file.write(data)
    return old


def in_fork(work: Callable[[], bool], cpu_seconds: int, seconds: int) -> int:
    """Run `work` in a child, and give its wait status. It is 0 only if `work` gave True."""
    child = os.fork()
    if not child:
        status = 1
        try:
            os.setpgid(0, 0)
            signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
            signal.alarm(seconds)
            status = 0 if work() else 1
        finally:
            os._exit(status)
    status = os.waitpid(child, 0)[1]
    with contextlib.suppress(OSError):
        os.killpg(child, signal.SIGKILL)
    return status


def main(folder: str) -> None:
    with open(folder + "/examples.json") as file:
        request = json.load(file)
    sys.path[0] = os.getcwd()
    signal.alarm(request["seconds"])  # A wrong fix may hang on import.
    for line in request["imports"] or ():  # The forks share what these load.
        with contextlib.suppress(BaseException):
            exec(line, {})
    signal.alarm(0)
    results = []
    for example in request["examples"]:
        recorder = Recorder(folder + "/events", example["path"])

        def work(example: Dict[str, Any] = example, recorder: Recorder = recorder) -> bool:
            if request["imports"] is None and not example["is_test"]:
                os.execv(sys.executable, [sys.executable, example["path"]])  # The timers go on.
            recorder.install()
            has_passed = run(example, recorder, request["args"])
            recorder.write(ended=True)
            return has_passed

        old = {path: put(path, text.encode("utf-8", "replace")) for path, text in example["files"].items()}
        status = in_fork(work, request["cpu_seconds"], request["seconds"])
        for path, data in old.items():
            put(path, data)
        events = [json.loads(line) for line in (put(recorder.results, None) or b"").splitlines()]
        is_late = os.WIFSIGNALED(status) and os.WTERMSIG(status) in (signal.SIGPROF, signal.SIGALRM)
        results.append({"passed": not status, "is_late": is_late, "events": events})
    put(folder + "/results", json.dumps(results).encode())
    os._exit(0)  # An import may have started a thread.


if __name__ == "__main__":
    main(os.path.dirname(__file__))
