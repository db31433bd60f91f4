"""Keeps pytest imported, and forks the driver for each run. No file of the repository is ever loaded here.

A client writes its process id to the FIFO `requests` and reads the exit code from `replies`. The reply
`restart` means that something loaded here has changed, so that a fork would differ from a cold run.
"""

import importlib
import json
import os
import sys
from typing import TYPE_CHECKING, Dict, Iterable, Iterator, NoReturn, Optional, Set, Tuple

if TYPE_CHECKING:
    from . import pytest_driver as driver
else:
    import pytest_driver as driver

import pytest

PLUGIN_IMPORTS = os.path.join(driver.HERE, "plugin-imports.json")
Stamp = Optional[Tuple[int, int, int]]


def _loaded_files() -> Set[str]:
    files = (getattr(module, "__file__", None) for module in list(sys.modules.values()))
    return {file for file in files if file and not file.startswith(driver.HERE)}


def _start_up_inputs() -> Set[str]:
    """Every file and folder whose change could have made the imports so far go another way."""
    files = _loaded_files()
    paths = {sys.executable, os.path.expanduser("~/.local"), *files, *map(os.path.dirname, files)}
    for folder in filter(os.path.isdir, sys.path):
        paths |= {os.path.join(folder, name) for name in ("sitecustomize.py", "usercustomize.py")}
        if not driver.in_repository(folder):
            paths |= {folder, *(os.path.join(folder, x) for x in os.listdir(folder) if x.endswith(".pth"))}
    return paths


def _stamps(paths: Iterable[str]) -> Dict[str, Stamp]:
    def stamp(path: str) -> Stamp:
        try:
            status = os.stat(path)
        except OSError:
            return None
        return status.st_ctime_ns, status.st_mtime_ns, status.st_size

    return {path: stamp(path) for path in paths}


class ImportNotes:
    """Notes the libraries that installed plugins import, unless any of the repository came with them."""

    def __init__(self) -> None:
        self._before = set(sys.modules)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self) -> Iterator[None]:
        new = {name: module for name, module in sys.modules.items() if name not in self._before}
        specs = {name: getattr(module, "__spec__", None) for name, module in new.items()}
        # pytest has to import the plugins themselves, to rewrite their asserts.
        plugins = {name.split(".")[0] for name, x in specs.items() if x and hasattr(x.loader, "mark_rewrite")}
        names = [
            name for name, x in specs.items() if x and x.name == name and name.split(".")[0] not in plugins
        ]
        with open(PLUGIN_IMPORTS, "w") as file:
            json.dump([[] if any(map(driver.in_repository, _loaded_files())) else names, list(plugins)], file)
        yield


class Server:
    def __init__(self) -> None:
        self._stamps = _stamps(_start_up_inputs())
        # The repository is pytest, or part of it: what is loaded here is not what the next run must see.
        self._cold = any(stamp and driver.in_repository(path) for path, stamp in self._stamps.items())
        self._has_plugin_imports = False

    def answer(self, client: int, private_fds: Iterable[int]) -> str:
        if not self._cold and self._stamps != _stamps(self._stamps):
            return "restart"
        if not self._has_plugin_imports and os.path.exists(PLUGIN_IMPORTS):
            self._load_plugin_imports()
        child = os.fork()
        if not child:
            for fd in private_fds:
                os.close(fd)
            self._run(client)
        status = os.waitpid(child, 0)[1]
        return str(os.WEXITSTATUS(status) if os.WIFEXITED(status) else 128 + os.WTERMSIG(status))

    def _load_plugin_imports(self) -> None:
        self._has_plugin_imports = True
        try:
            with open(PLUGIN_IMPORTS) as file:
                names, plugins = json.load(file)
            for name in names:
                importlib.import_module(name)
        except Exception:  # noqa: BLE001 - whatever went wrong, a cold run is still right.
            self._cold = True
            return
        self._cold |= bool(set(plugins) & set(sys.modules)) or any(map(driver.in_repository, _loaded_files()))
        # In a cold run, a module of the same name in the repository would be imported instead.
        tops = {name.split(".")[0] for name in names}
        shadows = {
            os.path.join(driver.REPO_ROOT, top + end) for top in tops for end in (".py", "/__init__.py")
        }
        self._stamps = _stamps(_start_up_inputs() | shadows)
        self._cold |= any(self._stamps[path] for path in shadows)

    def _run(self, client: int) -> NoReturn:
        os.setpgid(0, 0)
        os.chdir(driver.REPO_ROOT)
        _send_output_to(f"/proc/{client}/fd/1")
        if self._cold:
            os.execv(sys.executable, [sys.executable, driver.__file__])
        driver.run(*([] if self._has_plugin_imports else [ImportNotes()]))


def _send_output_to(path: str) -> None:
    fd = os.open(path, os.O_WRONLY)
    os.dup2(fd, 1)
    os.dup2(fd, 2)
    os.close(fd)


def main() -> None:
    """Returns to the shell once requests can be sent, and serves them from the background."""
    requests, replies, pid_file = (os.path.join(driver.HERE, x) for x in ("requests", "replies", "server"))
    for path in filter(os.path.lexists, (requests, replies, PLUGIN_IMPORTS)):
        os.unlink(path)
    os.mkfifo(requests)
    os.mkfifo(replies)
    server, incoming = Server(), os.open(requests, os.O_RDWR)
    pid = os.fork()
    if pid:
        with open(pid_file, "w") as file:
            print(pid, file=file)
        os._exit(0)
    os.setsid()
    _send_output_to(os.devnull)
    answer = ""
    while answer != "restart":
        client = int(os.read(incoming, 64))
        outgoing = os.open(replies, os.O_WRONLY)
        answer = server.answer(client, (incoming, outgoing))
        if answer == "restart":
            os.unlink(pid_file)
        os.write(outgoing, f"{answer}\n".encode())
        os.close(outgoing)


if __name__ == "__main__":
    main()
