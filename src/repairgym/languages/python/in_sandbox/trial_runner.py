"""A pytest plugin for trying one bug after another. PYTEST_DONT_REWRITE

It keeps the run of a bad bug short. With `--repairgym-serve FOLDER` it collects the tests once, and then
for each request forks, gives the functions of the changed files their new code, and runs the tests named.
"""

import contextlib
import gc
import inspect
import json
import os
import signal
import sys
import types
from typing import Any, Dict, Iterator, List, Tuple

import pytest

CANNOT_SWAP = 99
Place = Tuple[Tuple[str, int, int], ...]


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


class Server:
    def __init__(self, session: Any, folder: str) -> None:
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
        places = {code: place for place, code in _compiled(original).items()}
        new = _compiled(path)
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
