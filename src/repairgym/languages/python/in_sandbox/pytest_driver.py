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
import time
import traceback
from types import SimpleNamespace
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


def _statements(node: Any) -> Iterator[Any]:
    yield node
    for field in ("body", "handlers", "orelse", "finalbody", "cases"):
        for child in getattr(node, field, ()):
            yield from _statements(child)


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
        # For each line of a traceback, pytest walks every node of its file only to find the statements.
        source: Any = sys.modules.get("_pytest._code.source")
        if hasattr(source, "ast"):
            source.ast = SimpleNamespace(**{**vars(source.ast), "walk": _statements})
    if hasattr(gc, "freeze"):
        gc.freeze()


_load_runner()


def _message(report: Any) -> str:
    if report.skipped and isinstance(report.longrepr, tuple):
        return str(report.longrepr[2]).replace("Skipped: ", "", 1)[:_MESSAGE_CHARACTERS]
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


def _description(item: Any) -> str:
    """The first line of a unittest test's docstring, which is its name in unittest's log."""
    method = getattr(getattr(item, "cls", None), item.name, None)
    text = method.__doc__ if method and hasattr(item.cls, "shortDescription") else None
    return text.strip().split("\n")[0].strip() if isinstance(text, str) else ""


def _selectors(item: Any) -> Set[str]:
    """Published lists cut some ids at their first space, and give others with no file."""
    cut = {item.nodeid.split(" ")[0], item.nodeid.split("[")[0], item.name.split("[")[0]}
    return {item.nodeid, _description(item), *cut}


def _can_load(option: str) -> bool:
    """Whether pytest would find the plugin, if the option names one."""
    if not option.startswith("-p") or option.startswith("-pno:"):
        return True
    name = option[2:].split(".")[0]
    return any(map(importlib.util.find_spec, (name, "_pytest." + name)))


@functools.lru_cache(maxsize=None)
def _watching_code() -> Any:
    with open(os.path.join(HERE, "watch.py")) as file:
        return compile(file.read(), file.name, "exec")


class Recorder:
    def __init__(self, request: Dict[str, Any]) -> None:
        self._request = request
        self._pid = os.getpid()
        self._log = os.open(os.path.join(HERE, "results.jsonl"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        self._results: Dict[str, Tuple[str, str]] = {}
        self._skipped_parts = 0
        self._descriptions: Dict[str, str] = {}
        self._unlisted: Set[str] = set()
        self._now = time.monotonic  # Tests may mock it.
        self._unlisted_until = self._now() + request["unlisted_seconds"]
        self._write, self._encode = os.write, json.JSONEncoder().encode  # Code under test may replace them.
        self._watch: Any = None
        self._decisive = set(request["watch"].pop("decisive") if request["watch"] else ())
        if request["watch"]:
            os.remove(os.path.join(HERE, "request.json"))  # It holds the key.
            self._watch = self._start_watching(request.pop("watch"))
        self._plugins: Any = None
        self._start_clock()

    def _start_watching(self, settings: Dict[str, Any]) -> Any:
        program: Dict[str, Any] = {}
        exec(_watching_code(), program)
        return program["Watch"](HERE, self._record, **settings)

    def _check_the_runner(self) -> None:
        self._watch.check()
        for plugin in self._plugins.get_plugins():
            for name in dir(plugin):
                hook = getattr(plugin, name, None) if name.startswith("pytest_") else None
                if type(getattr(hook, "__func__", hook)) is type(in_repository):
                    self._watch.blame("hooks", name, getattr(hook, "__func__", hook))

    def _record(self, event: str, test_id: str = "", status: str = "", message: str = "") -> None:
        if os.getpid() == self._pid:  # A test may fork.
            line = self._encode([event, test_id, status, message]).encode()
            self._write(self._log, (self._watch.signed(line) if self._watch else line) + b"\n")

    def _start_clock(self, test_id: str = "") -> None:
        """The signal's default action ends the process, which no loop or handler in Python can delay."""
        seconds = self._request["test_timeout"]
        if test_id in self._unlisted:
            seconds = min(seconds, max(1, int(self._unlisted_until - self._now())))
        if seconds:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(seconds)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_load_initial_conftests(self, parser: Any, args: List[str]) -> Iterator[None]:
        """The project's command may have options for plugins that are not installed here."""
        yield
        for option in self._request["options"]:
            if option.startswith("--") and option in args:
                try:
                    is_known = not parser.parse_known_and_unknown_args([option])[1]
                except (pytest.UsageError, SystemExit):
                    is_known = False
                if not is_known:
                    args.remove(option)

    @pytest.hookimpl(tryfirst=True)
    def pytest_cmdline_main(self, config: Any) -> None:
        if hasattr(config.option, "numprocesses"):  # Workers of xdist would run without this plugin.
            config.option.numprocesses, config.option.dist = 0, "no"

    def pytest_collectstart(self) -> None:
        self._start_clock()

    def pytest_itemcollected(self, item: Any) -> None:
        if "::()::" in item.nodeid:  # As pytest 3 names a method.
            item._nodeid = item.nodeid.replace("::()::", "::")

    def pytest_collection_finish(self, session: Any) -> None:
        signal.alarm(0)
        if self._watch:
            self._plugins = session.config.pluginmanager
            self._check_the_runner()
            self._watch.guard_modules({getattr(item, "module", None) for item in session.items})

    @pytest.hookimpl(tryfirst=True)
    def pytest_pyfunc_call(self) -> None:
        if self._watch:
            self._watch.hide_parameters()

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
        self._descriptions = {item.nodeid: _description(item) for item in items}
        if only:
            self._unlisted = {x.nodeid for x in items if x not in last and not _selectors(x) & only}
            listed = [at for at, x in enumerate(items) if x not in last and x.nodeid not in self._unlisted]
            # Unlisted tests run for what they leave behind, so none is needed after the last listed one.
            end = listed[-1] if listed and self._request["unlisted_seconds"] else 0
            items[:] = [x for at, x in enumerate(items) if at < end or x.nodeid not in self._unlisted]

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        # The test that must fail comes last, so no run is believed without this.
        if self._plugins and nodeid == self._request["last"]:
            self._check_the_runner()
        if self._descriptions.get(nodeid):
            self._record("alias", nodeid, "", self._descriptions[nodeid])
        self._record("started", nodeid)
        self._results.pop(nodeid, None)
        self._skipped_parts = 0
        self._start_clock(nodeid)

    def pytest_runtest_logreport(self, report: Any) -> None:
        """A test has a report for each phase and subtest; the worst counts."""
        status = _status(report)
        if status == "rerun":  # The project has marked the test as flaky, so only its last attempt counts.
            self._results[report.nodeid] = (status, "")
            return
        if status not in _SEVERITY or self._results.get(report.nodeid, ("",))[0] == "rerun":
            return
        if status in ("skipped", "xfailed") and type(report).__name__.lower() == "subtestreport":
            self._skipped_parts += 1
            name = f"{report.nodeid} (skipped subtest {self._skipped_parts})"
            self._record("subtest", name, "skipped", _message(report))
            return
        earlier = self._results.get(report.nodeid)
        if not earlier or _SEVERITY.index(status) > _SEVERITY.index(earlier[0]):
            self._results[report.nodeid] = (status, _message(report))
        if report.when == "teardown" and _PYTEST_VERSION < (3, 4):
            self.pytest_runtest_logfinish(report.nodeid)

    @pytest.hookimpl(optionalhook=True)
    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        signal.alarm(0)
        status, message = self._results.pop(nodeid, ("error", "No result was reported."))
        if status != "rerun":
            self._record("finished", nodeid, status, message)
        if status in ("failed", "error") and nodeid in self._decisive:
            os._exit(1)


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
        os.environ.update(request["env"])
        # pytest reads these options early, and only as two words.
        options = [
            word
            for option in filter(_can_load, request["options"])
            for word in ([option] if option.startswith("--") else [option[:2], option[2:]])
        ]
        if request["watch"] and request["watch"]["is_control"]:
            request["args"].append("--assert=plain")  # Nobody reads why a control failed.
        os.makedirs(f"{HERE}/cache", exist_ok=True)  # Some plugins expect the folder to be there.
        sys.argv = [program, "-o", f"cache_dir={HERE}/cache", *root, *options, *request["args"], *files]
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


def _importable_in_repository() -> Set[str]:
    """List what an import could find at the top of those of the repository's folders that are on the path."""
    folders = [x for x in sys.path if in_repository(x) and os.path.isdir(x)]
    paths = (os.path.join(folder, name) for folder in folders for name in os.listdir(folder))
    return {x for x in paths if x.endswith((".py", ".pyc", ".so")) or os.path.isdir(x)}


def _wait_for_the_patch() -> None:
    """Stand by with pytest loaded. Start afresh if the patch could have made any import go another way."""
    # A lazy module would import its parts if it were looked at.
    loaded = [vars(module) for module in list(sys.modules.values()) if type(module) is type(sys)]
    places = {x for each in loaded for x in (each.get("__file__"), *(each.get("__path__") or ())) if x}
    if any(map(in_repository, set(map(os.path.dirname, places)))):
        os._exit(0)  # The command is then run as any other.
    before = _importable_in_repository()
    _watching_code()
    os.write(3, b"\n")
    os.close(3)
    os.read(0, 1)
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    if before != _importable_in_repository():
        os.execvp("python", ["python", __file__])


if __name__ == "__main__":
    if os.environ.pop("SANDBOX_HEAD_START", None):
        _wait_for_the_patch()
    run()
