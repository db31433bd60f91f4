"""Runs pytest as `request.json` beside this file asks, and records each result as a line of JSON.

`once` does so in this process. `serve` imports pytest, goes to the background and forks for each
request. Either way pytest is imported before the repository is on the path, so nothing shadows it.
"""

import atexit
import gc
import importlib
import json
import os
import signal
import sys
import traceback
from typing import Any, Dict, List, NoReturn, Optional, Tuple

HERE = os.path.dirname(os.path.abspath(__file__))
REPO_ROOT = os.getcwd()
RESTART = "restart"
_SEVERITY = ["passed", "xpassed", "xfailed", "skipped", "error", "failed"]
_MESSAGE_CHARACTERS = 4000

del sys.path[0]
# Importing makes many objects and no garbage.
gc.disable()
import pytest  # noqa: E402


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
        if self._request["test_seconds"]:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(self._request["test_seconds"])

    @pytest.hookimpl(tryfirst=True)
    def pytest_cmdline_main(self, config: Any) -> None:
        if hasattr(config.option, "numprocesses"):  # Workers of xdist would run without this plugin.
            config.option.numprocesses, config.option.dist = 0, "no"

    def pytest_collectstart(self) -> None:
        self._start_clock()

    def pytest_collection_finish(self) -> None:
        signal.alarm(0)

    def pytest_collectreport(self, report: Any) -> None:
        if not report.passed:
            status = "error" if report.failed else "skipped"
            self._record("collected", report.nodeid, status, _message(report))

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: List[Any]) -> None:
        only, done = set(self._request["only"]), set(self._request["done"])
        items[:] = [item for item in items if item.nodeid not in done]
        if only:
            # Published lists cut some ids at their first space.
            items[:] = [item for item in items if {item.nodeid, item.nodeid.split(" ")[0]} & only]
        items.sort(key=lambda item: item.nodeid == self._request["last"])

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._record("started", nodeid)
        self._start_clock()

    def pytest_runtest_logreport(self, report: Any) -> None:
        """A test has a report for each phase and subtest; the worst counts."""
        status = _status(report)
        earlier = self._results.get(report.nodeid)
        if not earlier or _SEVERITY.index(status) > _SEVERITY.index(earlier[0]):
            self._results[report.nodeid] = (status, _message(report))

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        signal.alarm(0)
        self._record("finished", nodeid, *self._results.pop(nodeid, ("error", "No result was reported.")))


def run() -> NoReturn:
    code = 3
    try:
        gc.enable()
        with open(os.path.join(HERE, "request.json")) as file:
            request = json.load(file)
        os.chdir(REPO_ROOT)
        sys.path.insert(0, REPO_ROOT)  # As `python -m pytest` does.
        importlib.invalidate_caches()
        # One missing file would make pytest run nothing at all.
        files = [path for path in request["files"] if os.path.exists(path)]
        sys.argv = [os.path.join(os.path.dirname(pytest.__file__), "__main__.py"), *request["args"], *files]
        code = int(pytest.main(sys.argv[1:], plugins=[Recorder(request)]))
    except BaseException:  # noqa: BLE001 - a forked child must never return into the server's loop.
        traceback.print_exc()
    finally:
        # Skips tearing the interpreter down, and waiting for threads that a test left running.
        atexit._run_exitfuncs()
        for stream in (sys.__stdout__, sys.__stderr__):
            if stream and not stream.closed:
                stream.flush()
        os._exit(code)


def _in_repository(path: str) -> bool:
    return (os.path.realpath(path) + "/").startswith(REPO_ROOT + "/")


def _inputs() -> List[str]:
    """Every file and folder whose change could have made start-up go another way."""
    files = {getattr(module, "__file__", None) for module in list(sys.modules.values())} - {None, __file__}
    folders = [path for path in sys.path if os.path.isdir(path)]
    paths = {sys.executable, os.path.expanduser("~/.local"), *map(str, files)}
    paths |= {os.path.dirname(str(file)) for file in files}
    for folder in folders:
        paths |= {os.path.join(folder, name) for name in ("sitecustomize.py", "usercustomize.py")}
        if not _in_repository(folder):
            paths |= {folder, *(os.path.join(folder, x) for x in os.listdir(folder) if x.endswith(".pth"))}
    return sorted(paths)


def _stamp(path: str) -> Optional[Tuple[int, int, int]]:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ctime_ns, status.st_mtime_ns, status.st_size


def _attach(output: str) -> None:
    fd = os.open(output, os.O_WRONLY)
    os.dup2(fd, 1)
    os.dup2(fd, 2)
    os.close(fd)


def serve() -> None:
    """A client writes its process id to the FIFO `requests`, and reads the exit code from `replies`."""
    inputs = _inputs()
    stamps = [_stamp(path) for path in inputs]
    # The repository is pytest, or part of it: what is loaded here is not what the next run must see.
    must_start_cold = any(stamp and _in_repository(path) for path, stamp in zip(inputs, stamps))
    for name in ("requests", "replies"):
        if os.path.lexists(os.path.join(HERE, name)):
            os.unlink(os.path.join(HERE, name))
        os.mkfifo(os.path.join(HERE, name))
    requests = os.open(os.path.join(HERE, "requests"), os.O_RDWR)
    server = os.fork()
    if server:
        with open(os.path.join(HERE, "server"), "w") as file:
            print(server, file=file)
        os._exit(0)
    os.setsid()
    _attach(os.devnull)
    if hasattr(gc, "freeze"):
        gc.freeze()
    while True:
        client = int(os.read(requests, 64))
        with open(os.path.join(HERE, "replies"), "w") as reply:
            if not must_start_cold and stamps != [_stamp(path) for path in inputs]:
                os.unlink(os.path.join(HERE, "server"))
                print(RESTART, file=reply)
                return
            child = os.fork()
            if not child:
                os.close(requests)
                reply.close()
                os.setpgid(0, 0)
                os.chdir(REPO_ROOT)
                _attach(f"/proc/{client}/fd/1")
                if must_start_cold:
                    os.execv(sys.executable, [sys.executable, __file__, "once"])
                run()
            status = os.waitpid(child, 0)[1]
            print(os.WEXITSTATUS(status) if os.WIFEXITED(status) else 128 + os.WTERMSIG(status), file=reply)


if __name__ == "__main__":
    serve() if sys.argv[1] == "serve" else run()
