"""Loaded as `sitecustomize` under a project's own test command: records what unittest reports.

It writes the lines that the pytest driver does. Published images go back to Python 3.5, so this does too.
`request.json` has the driver's `only`, `done`, `test_timeout` and `unlisted_seconds`, and the name of the
`canary`. With `root`, tests get pytest's ids, by their path from there. `places` gives the path behind each
label on the command line; `filter` is for a command that ignores labels, and `walk_packages` for one that
finds no tests in a package. With `last_call`, results are those of a runner that only notes the last call of
`addSuccess`, `addFailure` or `addError` for each test, and takes unittest's stand-ins for tests of their own.
`watch` has the settings for `watch.py`, if the run is to be watched for tampering. A failure of one of
its `decisive` tests ends the run.
"""

import json
import os
import re
import runpy
import signal
import sys
import time
import traceback
import unittest
from typing import Any, Callable, Iterator, List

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
_MESSAGE_CHARACTERS = 4000

with open(os.path.join(HERE, "request.json")) as _file:
    REQUEST = json.load(_file)
_ONLY = set(REQUEST.get("only", ()))
_DECISIVE = set(REQUEST["watch"].pop("decisive") if REQUEST.get("watch") else ())
_BY_LAST_CALL = REQUEST.get("last_call", False)


def _record(event: str, test_id: str, status: str = "", message: str = "") -> None:
    line = json.dumps([event, test_id, status, message[-_MESSAGE_CHARACTERS:]]).encode()
    log = os.open(os.path.join(HERE, "results.jsonl"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.write(log, (_watch.signed(line) if _watch else line) + b"\n")
    os.close(log)


def _start_watching() -> Any:
    path, program = os.path.join(HERE, "watch.py"), {}  # type: str, Any
    with open(path) as file:
        exec(compile(file.read(), path, "exec"), program)
    return program["Watch"](HERE, _record, **REQUEST.pop("watch"))


def _tests_in(suite: Any) -> Iterator[Any]:
    for test in getattr(suite, "subsuites", None) or suite:
        if isinstance(test, unittest.BaseTestSuite):
            yield from _tests_in(test)
        elif test is not None:
            yield test


def _keep(suite: Any, wanted: Callable[[Any], bool]) -> None:
    """Prunes in place, because a project's own kind of suite may do more than hold tests."""
    suite._tests[:] = [x for x in suite._tests if isinstance(x, unittest.BaseTestSuite) or wanted(x)]
    for part in suite._tests:
        if isinstance(part, unittest.BaseTestSuite):
            _keep(part, wanted)


def _stands_for_a_module(test: Any) -> bool:
    """The loader makes such a test of a module that fails to import or skips itself."""
    return type(test).__module__ == "unittest.loader" and not _BY_LAST_CALL


def _id(test: Any) -> str:
    kind = type(test)
    file = getattr(test, "_loaded_from", None) or getattr(sys.modules.get(kind.__module__), "__file__", None)
    path = os.path.relpath(file, REQUEST["root"]) if file and REQUEST.get("root") else ".."
    method = getattr(test, "_testMethodName", "")
    if _BY_LAST_CALL and kind.__module__.startswith("unittest."):
        return "::".join(filter(None, ["unittest.py", kind.__name__, method]))
    # Doctests and generated tests share one method, and only their own names tell them apart.
    if path.startswith("..") or not method or not test.id().endswith("." + method):
        return str(test)
    return "::".join([path, kind.__name__, method])


def _other_names(test: Any) -> List[str]:
    """Lists that were read from a log name a test by its docstring, which interpreters cut differently."""
    first_line = (getattr(test, "_testMethodDoc", None) or "").strip().split("\n")[0]
    names = {str(test), (test.shortDescription() or "").strip(), first_line.strip()}
    return sorted(names - {"", _id(test)})


def _is_listed(test: Any) -> bool:
    names = [_id(test), getattr(test, "_testMethodName", ""), *_other_names(test)]
    return not _ONLY or not _ONLY.isdisjoint(names) or str(test) == REQUEST["canary"]


def _is_asked_for(test: Any) -> bool:
    places = REQUEST["places"]
    return not places or any(
        (test.id() + ".").startswith(label + ".") or re.match(re.escape(path) + "(::|/|$)", _id(test))
        for label, path in places.items()
    )


def _place_of(module: str) -> str:
    for label, path in REQUEST.get("places", {}).items():
        if ("." + label).endswith("." + module):
            return str(path)
    return module


class Recorder:
    def __init__(self, result: Any) -> None:
        self.tests = []  # type: List[Any]
        self._result, self._pid = result, os.getpid()
        self._running = None  # type: Any
        self._worst, self._skipped_parts = ("", ""), 0
        self._unlisted_until = time.monotonic() + REQUEST.get("unlisted_seconds", 0)
        self._clock, self._alarm = time.monotonic, signal.alarm  # Tests may mock them.
        for name, status in _STATUSES.items():
            self._watch(name, lambda test, detail=None, status=status: self._note(test, status, detail))
        self._watch("addSubTest", self._subtest)
        self._watch("startTest", self._start)
        self._watch("stopTest", self._finish)

    def _watch(self, name: str, watcher: Callable[..., object]) -> None:
        method = getattr(self._result, name, None)

        def watched(*arguments: Any) -> Any:
            if os.getpid() == self._pid:  # A test may fork.
                watcher(*arguments)
            return method and method(*arguments)

        setattr(self._result, name, watched)

    def _announce(self, test: Any) -> None:
        for name in _other_names(test):
            _record("alias", _id(test), "", name)
        _record("started", _id(test))

    def _start(self, test: Any) -> None:
        self._running, self._worst, self._skipped_parts = test, ("", ""), 0
        if _stands_for_a_module(test):
            return
        if _watch and str(test) == REQUEST["canary"]:
            _watch.check()
        self._announce(test)
        seconds = REQUEST["test_timeout"]
        if not _is_listed(test):
            seconds = min(seconds, max(1, int(self._unlisted_until - self._clock())))
        self._alarm(seconds)  # Its default action ends the process.

    def _message(self, test: Any, status: str, detail: Any) -> str:
        if status not in ("error", "failed"):
            return str(detail) if status == "skipped" else ""
        try:
            return str(self._result._exc_info_to_string(detail, test))
        except Exception:  # noqa: BLE001 - a project's own result class may lack this method.
            return "".join(traceback.format_exception(*detail))

    def _note(self, test: Any, status: str, detail: Any) -> None:
        message = self._message(test, status, detail)
        if self._running is None and _BY_LAST_CALL:
            _record("finished", _id(test), status, message)
        elif self._running is None:
            self._note_set_up(str(test), status, message)
        elif status == "skipped" and type(test).__name__ == "_SubTest":
            self._skipped_parts += 1
            name = _id(self._running) + " (skipped subtest " + str(self._skipped_parts) + ")"
            _record("subtest", name, status, message)
        elif _BY_LAST_CALL or not self._worst[0] or _SEVERITY.index(status) > _SEVERITY.index(self._worst[0]):
            self._worst = (status, message)

    def _note_set_up(self, name: str, status: str, message: str) -> None:
        """What stops a class or a module from being set up is the result of each of its tests."""
        found = re.fullmatch(r"setUp(?:Class|Module) \((.*)\)", name)
        for test in self.tests:
            owner = type(test).__module__, type(test).__module__ + "." + type(test).__qualname__
            # Python 3.12.1 does not start a test that it skips.
            if found.group(1) in owner if found else str(test) == name:
                self._announce(test)
                _record("finished", _id(test), status, message)

    def _subtest(self, test: Any, part: Any, error: Any) -> None:
        if error:
            message = self._message(test, "failed", error)
            if _BY_LAST_CALL:  # Such a runner leaves the test out, as it does a skipped one.
                self._worst = ("skipped", "A subtest failed.\n" + message)
            elif self._worst[0] != "failed":
                self._worst = ("failed", message)

    def _finish(self, test: Any) -> None:
        self._alarm(0)
        if self._running is None:
            return
        self._running = None
        # unittest reports no success for a test that skipped a subtest.
        in_part = "skipped" if _BY_LAST_CALL else "passed"
        status = self._worst[0] or (in_part if self._skipped_parts else "error")
        if _stands_for_a_module(test):
            _record("collected", _place_of(test._testMethodName), status, self._worst[1])
        else:
            _record("finished", _id(test), status, self._worst[1])
            if status in ("failed", "error") and _id(test) in _DECISIVE:
                os._exit(1)


def _canary() -> Any:
    must_fail = runpy.run_path(os.path.join(HERE, "must_fail.py"))["CaseTOKEN"]
    names = {"__str__": lambda test: REQUEST["canary"], "id": lambda test: REQUEST["canary"]}
    return type("Tests", (must_fail,), names)("test_TOKEN")


def _select(suite: Any) -> None:
    """Unlisted tests run for what they leave behind, so none is needed after the last listed one.

    A row's script keeps them all, since its one run also serves as the full suite.
    """
    done = set(REQUEST.get("done", ()))
    tests = [x for x in _tests_in(suite) if _id(x) not in done]
    if REQUEST.get("filter"):
        tests = [x for x in tests if _stands_for_a_module(x) or _is_asked_for(x)]
    listed = [at for at, test in enumerate(tests) if _is_listed(test) or _stands_for_a_module(test)]
    end = listed[-1] + 1 if listed and REQUEST.get("root") else len(tests)
    kept = range(end) if REQUEST.get("unlisted_seconds") else listed
    wanted = {id(tests[at]) for at in kept}
    _keep(suite, lambda test: id(test) in wanted)


def _recorded(plain: Callable[..., Any]) -> Callable[..., Any]:
    def run(suite: Any, result: Any, *rest: Any, **options: Any) -> Any:
        """Only the outermost run is recorded: tests of test runners start runs of their own."""
        if not os.environ.pop("REPAIRGYM_RECORD", ""):
            return plain(suite, result, *rest, **options)
        try:
            if "_recorder" not in vars(result):
                result._recorder = Recorder(result)
            _select(suite)
            if _watch:
                _watch.check()
                _watch.guard_modules({sys.modules.get(type(x).__module__) for x in _tests_in(suite)})
            result._recorder.tests = list(_tests_in(suite))
            if REQUEST["canary"]:
                result.failfast = False
                suite = unittest.TestSuite([suite, _canary()])
            return plain(suite, result, *rest, **options)
        finally:
            os.environ["REPAIRGYM_RECORD"] = "1"

    return run


def _load_module(loader: Any, module: Any, *rest: Any, **options: Any) -> Any:
    """pytest names a test by the file that it was found in, even if its class was imported there."""
    suite = _plain_load_module(loader, module, *rest, **options)
    if "REPAIRGYM_RECORD" in os.environ and suite and not hasattr(module, "load_tests"):
        for test in _tests_in(suite):
            test._loaded_from = getattr(module, "__file__", None)
    return suite


def _load_name(loader: Any, name: str, module: Any = None) -> Any:
    """A label that cannot be loaded does not stop the others."""
    if "REPAIRGYM_RECORD" not in os.environ or name not in REQUEST["places"]:
        return _plain_load_name(loader, name, module)
    return _load_label(loader, name, REQUEST["places"][name], module)


def _load_label(loader: Any, name: str, place: str, module: Any = None) -> Any:
    if module is not None and not hasattr(module, name.split(".")[0]):
        module = None  # `unittest.main()` would look for the name in the script itself.
    try:
        suite = _plain_load_name(loader, name, module)
    except unittest.SkipTest as reason:
        _record("collected", place, "skipped", str(reason))
        return unittest.TestSuite()
    except Exception:  # noqa: BLE001 - importing a test module may raise anything.
        _record("collected", place, "error", traceback.format_exc())
        return unittest.TestSuite()
    if REQUEST["walk_packages"] and not suite.countTestCases():
        for folder in getattr(sys.modules.get(name), "__path__", ()):
            for entry in sorted(os.listdir(folder)):
                is_package = os.path.exists(os.path.join(folder, entry, "__init__.py"))
                if is_package or re.fullmatch(r"(test\w*|\w+_test)\.py", entry):
                    suite.addTest(_load_label(loader, name + "." + entry.split(".")[0], place + "/" + entry))
    return suite


_plain_load_module = unittest.TestLoader.loadTestsFromModule
_plain_load_name = unittest.TestLoader.loadTestsFromName
_watch = None
if "REPAIRGYM_RECORD" in os.environ:
    # A runner may override `run`, but each one calls the suite.
    setattr(unittest.BaseTestSuite, "__call__", _recorded(unittest.BaseTestSuite.__call__))  # noqa: B010
    setattr(unittest.TestSuite, "run", _recorded(unittest.TestSuite.run))  # noqa: B010
    if REQUEST.get("root"):
        setattr(unittest.TestLoader, "loadTestsFromModule", _load_module)  # noqa: B010
        setattr(unittest.TestLoader, "loadTestsFromName", _load_name)  # noqa: B010
    if REQUEST.get("watch"):
        _watch = _start_watching()
