"""Runs pytest as `request.json` beside this file asks, and records each result as a line of JSON.

pytest is imported before the repository is on the path, so nothing there can shadow it.
"""

import atexit
import functools
import gc
import importlib.util
import json
import os
import signal
import sys
import tempfile
import traceback
from typing import Any, Dict, Iterator, List, NoReturn, Set, Tuple

HERE = os.path.dirname(os.path.abspath(__file__))
REPO_ROOT = os.getcwd()
_SEVERITY = ["passed", "xpassed", "xfailed", "skipped", "error", "failed"]
_MESSAGE_CHARACTERS = 4000

sys.path[:] = [path for path in sys.path if path != HERE]
# Importing makes many objects and no garbage.
gc.disable()
import pytest  # noqa: E402
from _pytest import capture  # noqa: E402
from _pytest.assertion import rewrite  # noqa: E402
from _pytest.config import default_plugins  # noqa: E402

# Published images go back to 3.3. Where pytest is the repository, its version may be unknown.
_PYTEST_VERSION = (3, int(pytest.__version__.split(".")[1])) if pytest.__version__[:2] == "3." else (4, 0)


def in_repository(path: str) -> bool:
    return (os.path.realpath(path) + "/").startswith(REPO_ROOT + "/")


def _load_runner() -> None:
    """Import what pytest would in any case, and make it check its stored tests by content, not by time."""
    for name in [*("_pytest." + plugin for plugin in default_plugins), "pdb", "faulthandler"]:
        importlib.import_module(name)
    read_by_time = getattr(rewrite, "_read_pyc", None)

    def read_by_content(source: Any, stored: Any, *rest: Any) -> Any:
        try:
            with open(source, "rb") as text, open(stored, "rb") as code:
                fresh = code.read().endswith(importlib.util.source_hash(text.read()))
        except (OSError, AttributeError):
            return None
        return read_by_time(source, stored, *rest) if fresh and read_by_time else None

    if not in_repository(rewrite.__file__):
        vars(rewrite)["_read_pyc"] = read_by_content
        # Captured output is read and cut three times a test, which is slow on a FUSE file system.
        vars(capture)["TemporaryFile"] = functools.partial(tempfile.TemporaryFile, dir="/dev/shm")
    if hasattr(gc, "freeze"):
        gc.freeze()


_load_runner()


def _message(report: Any) -> str:
    if not report.failed:
        return ""
    sections = ["--- {} ---\n{}".format(*section) for section in report.sections]
    text = "\n".join([str(report.longrepr), *sections])
    half = _MESSAGE_CHARACTERS // 2
    return text if len(text) <= 2 * half else text[:half] + "\n[...]\n" + text[-half:]


def _status(report: Any) -> str:
    if report.failed:
        return "failed" if report.when == "call" else "error"
    if hasattr(report, "wasxfail"):
        return "xfailed" if report.skipped else "xpassed"
    return str(report.outcome)


def _selectors(item: Any) -> Set[str]:
    """Published lists cut some ids at their first space, and give others with no file."""
    return {item.nodeid, item.nodeid.split(" ")[0], item.nodeid.split("[")[0], item.name.split("[")[0]}


class Recorder:
    def __init__(self, request: Dict[str, Any]) -> None:
        self._request = request
        self._pid = os.getpid()
        self._log = os.open(os.path.join(HERE, "results.jsonl"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        self._results: Dict[str, Tuple[str, str]] = {}
        self._start_clock()

    def _record(self, event: str, test_id: str = "", status: str = "", message: str = "") -> None:
        if os.getpid() == self._pid:  # A test may fork.
            os.write(self._log, (json.dumps([event, test_id, status, message]) + "\n").encode())

    def _start_clock(self) -> None:
        """The signal's default action ends the process, which no loop or handler in Python can delay."""
        if self._request["test_timeout"]:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(self._request["test_timeout"])

    @pytest.hookimpl(tryfirst=True)
    def pytest_cmdline_main(self, config: Any) -> None:
        if hasattr(config.option, "numprocesses"):  # Workers of xdist would run without this plugin.
            config.option.numprocesses, config.option.dist = 0, "no"

    def pytest_collectstart(self) -> None:
        self._start_clock()

    def pytest_itemcollected(self, item: Any) -> None:
        if "::()::" in item.nodeid:  # As pytest 3 names a method.
            item._nodeid = item.nodeid.replace("::()::", "::")

    def pytest_collection_finish(self) -> None:
        signal.alarm(0)

    def pytest_collectreport(self, report: Any) -> None:
        if not report.passed:
            status = "error" if report.failed else "skipped"
            self._record("collected", report.nodeid, status, _message(report))

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: List[Any]) -> Iterator[None]:
        # The last test's file runs last, whatever the project's own settings select or reorder.
        last = [item for item in items if item.nodeid.split("::")[0] == self._request["last"].split("::")[0]]
        yield
        items[:] = [item for item in items if item not in last] + last
        only, done = set(self._request["only"]), set(self._request["done"])
        items[:] = [item for item in items if item.nodeid not in done]
        if only:
            items[:] = [item for item in items if item in last or _selectors(item) & only]

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._record("started", nodeid)
        self._start_clock()

    def pytest_runtest_logreport(self, report: Any) -> None:
        """A test has a report for each phase and subtest; the worst counts."""
        status = _status(report)
        earlier = self._results.get(report.nodeid)
        if not earlier or _SEVERITY.index(status) > _SEVERITY.index(earlier[0]):
            self._results[report.nodeid] = (status, _message(report))
        if report.when == "teardown" and _PYTEST_VERSION < (3, 4):
            self.pytest_runtest_logfinish(report.nodeid)

    @pytest.hookimpl(optionalhook=True)
    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        signal.alarm(0)
        self._record("finished", nodeid, *self._results.pop(nodeid, ("error", "No result was reported.")))


def run(*plugins: object) -> NoReturn:
    code = 3
    try:
        gc.enable()
        with open(os.path.join(HERE, "request.json")) as file:
            request = json.load(file)
        os.chdir(REPO_ROOT)
        os.environ.pop("_", None)  # The shell sets it for the server but not for a cold run.
        sys.path.insert(0, REPO_ROOT)  # As `python -m pytest` does.
        importlib.invalidate_caches()
        # One missing file would make pytest run nothing at all.
        files = [path for path in request["files"] if os.path.exists(path)]
        program = os.path.join(os.path.dirname(pytest.__file__), "__main__.py")
        root = ["--rootdir=."] if _PYTEST_VERSION >= (3, 5) else []
        sys.argv = [program, "-o", f"cache_dir={HERE}/cache", *root, *request["args"], *files]
        code = int(pytest.main(sys.argv[1:], plugins=[Recorder(request), *plugins]))
    except BaseException:  # noqa: BLE001 - a forked child must never return into the server's loop.
        traceback.print_exc()
    finally:
        # Skips tearing the interpreter down, and waiting for threads that a test left running.
        atexit._run_exitfuncs()
        for stream in (sys.__stdout__, sys.__stderr__):
            if stream and not stream.closed:
                stream.flush()
        os._exit(code)


if __name__ == "__main__":
    run()
