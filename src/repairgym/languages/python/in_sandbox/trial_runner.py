"""A pytest plugin for trying one bug after another. PYTEST_DONT_REWRITE

It keeps the run of a bad bug short. With `--repairgym-serve FOLDER` it collects the tests once, and then
for each request forks, gives the functions of the changed files their new code, and runs the tests named.
With REPAIRGYM_NOTE_CALLS set, it refuses a change to code that has run by then, which a swap would miss.
"""

import contextlib
import gc
import inspect
import json
import os
import signal
import sys
import types
from typing import Any, Dict, Iterator, List, Set, Tuple

import pytest

CANNOT_SWAP = 99
Place = Tuple[Tuple[str, int, int], ...]
_WHOLE_FILE = 0
_called: Set[Tuple[str, int]] = set()
"""The file and the first line of each piece of code that has run."""


def _note_call(frame: types.FrameType, event: str, value: object) -> None:
    _called.add((frame.f_code.co_filename, frame.f_code.co_firstlineno))


def _note_loaded_files() -> None:
    modules = (x for x in list(sys.modules.values()) if type(x) is types.ModuleType)
    _called.update((vars(x).get("__file__") or "", _WHOLE_FILE) for x in modules)


if os.environ.pop("REPAIRGYM_NOTE_CALLS", ""):
    _note_loaded_files()
    sys.settrace(_note_call)


def pytest_addoption(parser: Any) -> None:
    parser.addoption("--repairgym-cpu-seconds", type=float, default=0)
    parser.addoption("--repairgym-tracebacks", default="[]")
    parser.addoption("--repairgym-serve")


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_protocol(item: Any) -> Iterator[None]:
    """Processor time does not depend on the machine's load, so its limit can be tight."""
    option = item.config.option
    style = option.tbstyle
    if item.nodeid not in json.loads(option.repairgym_tracebacks):
        option.tbstyle = "no"  # A traceback takes longer than most tests.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_PROF, option.repairgym_cpu_seconds)
    yield
    signal.setitimer(signal.ITIMER_PROF, 0)
    option.tbstyle = style


def _do_not_parse(*arguments: object, **options: object) -> None:
    raise SyntaxError


@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_runtest_makereport() -> Iterator[None]:
    """pytest parses each file of a traceback to see where a statement ends. If it cannot, a line does."""
    names = vars(sys.modules["_pytest._code.code"])
    parse, names["getstatementrange_ast"] = names.get("getstatementrange_ast"), _do_not_parse
    yield
    names["getstatementrange_ast"] = parse


def _code_by_place(code: types.CodeType, place: Place = ()) -> Iterator[Tuple[Place, types.CodeType]]:
    """A place names each enclosing scope, with its rank among its namesakes and their number."""
    yield place, code
    namesakes: Dict[str, List[types.CodeType]] = {}
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            namesakes.setdefault(constant.co_name, []).append(constant)
    for name, inner in namesakes.items():
        for rank, each in enumerate(inner):
            yield from _code_by_place(each, (*place, (name, rank, len(inner))))


def _compiled(path: str) -> Dict[Place, types.CodeType]:
    with open(path, "rb") as file:
        return dict(_code_by_place(compile(file.read(), path, "exec", dont_inherit=True)))


def _meaning(code: types.CodeType) -> object:
    """Leaves out the line numbers, and the bodies of inner scopes."""
    constants = [x.co_name if isinstance(x, types.CodeType) else repr(x) for x in code.co_consts]
    return code.co_code, constants, code.co_names, code.co_varnames


def _check_none_has_run(
    path: str, old: Dict[Place, types.CodeType], new: Dict[Place, types.CodeType]
) -> None:
    name = os.path.basename(path)
    lines = {line for file, line in _called if file.endswith(name) and os.path.realpath(file) == path}
    for place, code in old.items():
        has_run = _WHOLE_FILE in lines or code.co_firstlineno in lines
        if has_run and _meaning(code) != _meaning(new[place]):
            raise ValueError("The old code has left its results behind.")


class Server:
    def __init__(self, session: Any, folder: str) -> None:
        if sys.gettrace() is _note_call:
            sys.settrace(None)
        elif _called:  # Another tracer has taken over, so anything may have run.
            _note_loaded_files()
        self._session, self._folder, self._root = session, folder, os.getcwd()
        self._items = {item.nodeid: item for item in session.items}
        self._functions: Dict[str, List[types.FunctionType]] = {}
        with contextlib.suppress(Exception):  # Else each fork's first traceback would index all modules.
            inspect.getmodule(_compiled.__code__)
        getattr(gc, "unfreeze", int)()
        for each in gc.get_objects():
            if type(each) is types.FunctionType:
                self._functions.setdefault(each.__code__.co_filename, []).append(each)
        getattr(gc, "freeze", int)()

    def serve(self) -> None:
        """Returns to the shell once requests can be sent, and serves them from the background."""
        for name in ("requests", "replies"):
            os.mkfifo(f"{self._folder}/{name}")
        incoming, pid = os.open(f"{self._folder}/requests", os.O_RDWR), os.fork()
        if pid:
            with open(f"{self._folder}/server", "w") as file:
                print(pid, file=file)
            os._exit(0)
        os.setsid()
        while os.read(incoming, 64):
            outgoing = os.open(f"{self._folder}/replies", os.O_WRONLY)
            child = os.fork()
            if not child:
                code = CANNOT_SWAP
                try:
                    os.close(outgoing)
                    code = self._run()
                finally:
                    os._exit(code)
            status = os.waitpid(child, 0)[1]
            code = os.WEXITSTATUS(status) if os.WIFEXITED(status) else 128 + os.WTERMSIG(status)
            os.write(outgoing, b"%d\n" % code)
            os.close(outgoing)

    def _swap(self, path: str, original: str) -> None:
        """Raises where a function has no counterpart: a decorator may have rewritten it."""
        old, new = _compiled(original), _compiled(path)
        places = {code: place for place, code in old.items()}
        _check_none_has_run(path, old, new)
        for name in [name for name in self._functions if name.endswith(os.path.basename(path))]:
            for function in self._functions[name] if os.path.realpath(name) == path else ():
                code = new[places[function.__code__]]
                if code.co_freevars != function.__code__.co_freevars:
                    raise ValueError("Its closure no longer fits.")
                function.__code__ = code

    def _run(self) -> int:
        with open(f"{self._folder}/trial.json") as file:
            request = json.load(file)
        for path, original in request["originals"].items():
            self._swap(os.path.join(self._root, path), original)
        config = self._session.config
        vars(config.option).update(request["options"])
        for plugin in config.pluginmanager.get_plugins():
            if type(plugin).__module__ == "__main__":  # The driver's recorder, which ignores a test's forks.
                plugin._pid, plugin._request["test_timeout"] = os.getpid(), request["test_timeout"]
        items = [self._items[name] for name in request["tests"]]
        for item, following in zip(items, [*items[1:], None]):
            config.hook.pytest_runtest_protocol(item=item, nextitem=following)
            if self._session.shouldfail:
                break
        return 0


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session: Any) -> None:
    folder = session.config.option.repairgym_serve
    if folder:
        Server(session, folder).serve()
