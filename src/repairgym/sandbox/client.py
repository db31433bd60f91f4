"""Implements `Sandbox` on the host, by talking to the guest over any backend's channel.

The guest shares a machine with untrusted code, so every reply is checked, and bounded in size and time.
"""

import errno
import io
import marshal
import os
import signal
import socket
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import resources
from typing import NoReturn, Protocol, TypeVar, get_args

from repairgym.errors import SandboxError
from repairgym.sandbox.guest import wire
from repairgym.sandbox.protocol import (
    MAX_FILE_BYTES,
    CommandResult,
    Entry,
    Limit,
    Limits,
    SandboxCrashed,
)
from repairgym.store.layers import Image, Layer
from repairgym.store.scratch import MountedLayers

# Loads the guest's modules from the channel, and hands back their bytecode if it had to compile them.
_LOADER = """\
import sys,marshal
r=sys.stdin.buffer.read
m=marshal.loads(r(int.from_bytes(r(8))))
c=[(n,compile(s,n,'exec') if type(s) is str else s) for n,s in m]
g=sys.modules['g']=type(sys)('g');g.__path__=[]
for n,s in c:
 x=sys.modules['g.'+n]=type(sys)('g.'+n);setattr(g,n,x);exec(s,vars(x))
x.main(marshal.dumps(c) if type(m[0][1]) is str else b'')"""
GUEST_COMMAND = (f"{wire.PRIVATE_DIR}/bin/guest", "-ISB", "-Xutf8", "-c", _LOADER)

_Reply = TypeVar("_Reply")
_LIMITS: dict[bytes, Limit | None] = {b"": None} | {name.encode(): name for name in get_args(Limit)}
_REPLY_TIMEOUT_SECONDS = 120.0
"""Seconds that a reply may take, beyond any command's own timeout, before the sandbox counts as hung."""
_FAULT_EXITS = {128 + number for number in (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGXCPU)}
_MACHINE_FAULTS = {errno.ENOSPC, errno.EIO}

# The guest's bytecode is cached by image, so that what one image compiled never runs in another. A variant
# shares its build's entry, since the two differ only in the repository.
_bytecode: dict[tuple[Layer, ...], bytes] = {}
_open_sandboxes: "weakref.WeakSet[GuestSandbox]" = weakref.WeakSet()


@cache
def _guest_source() -> bytes:
    folder = resources.files("repairgym.sandbox.guest")
    names = ("wire", "files", "watchdog", "shell", "server")
    return marshal.dumps([(name, (folder / f"{name}.py").read_text("utf-8")) for name in names], 2)


@dataclass(frozen=True)
class GuestSettings:
    """What a backend has arranged for the guest."""

    own_user_namespace: bool = False
    cgroup_fds: tuple[int, ...] = ()
    oom_fd: int = -1


class Channel(Protocol):
    """A backend's running guest."""

    socket: socket.socket
    """The socket that leads to the guest's stdin."""
    settings: GuestSettings

    def output(self) -> io.RawIOBase:
        """Return the guest's stdout."""

    def out_of_memory(self) -> bool:
        """Tell whether the kernel has killed anything for memory since the last call."""

    def post_mortem(self) -> tuple[int | None, str]:
        """Return the guest's exit code, if it has ended, and the error output of it or the backend."""

    def close(self) -> None: ...


class GuestSandbox:
    mounted: MountedLayers | None = None
    """The unpacked layers that it runs on, if they are the scratch space's."""

    def __init__(self, channel: Channel, image: Image, limits: Limits) -> None:
        self._channel = channel
        self._reader = io.BufferedReader(channel.output(), 1 << 16)
        self._largest_state = (2 * limits.disk_mb + 1024) << 20
        self._allowance = 0
        self._started = False
        self._finalizer = weakref.finalize(self, channel.close)
        _open_sandboxes.add(self)
        build = tuple(layer for layer in image.layers if layer.role != "variant")
        program = _bytecode.get(build) or _guest_source()
        extra = channel.settings
        numbers = (limits.memory_mb << 20, limits.processes, limits.disk_mb << 20, extra.oom_fd)
        settings = [b"%d" % number for number in (*numbers, extra.own_user_namespace)]
        settings += [" ".join(map(str, extra.cgroup_fds)).encode(), *_pairs(dict(image.env))]
        hello = len(program).to_bytes(8) + program + wire.encode(settings)
        _bytecode.setdefault(build, self._exchange(hello, _data))
        self._started = True

    def run(
        self, command: str, *, timeout: float, max_output: int = 16_000, env: Mapping[str, str] | None = None
    ) -> CommandResult:
        request = [b"run", _encode(command), b"%f" % timeout, b"%d" % max_output, *_pairs(env or {})]
        result = self._exchange(wire.encode(request), _result, max_output, timeout)
        if result.stopped_by == "memory":
            self._channel.out_of_memory()  # Clear it, so that a later crash is not blamed on it.
        return result

    def read(self, path: str) -> bytes:
        request = [b"read", _encode(path), b"%d" % MAX_FILE_BYTES]
        return self._exchange(wire.encode(request), _data, MAX_FILE_BYTES)

    def write(self, path: str, data: bytes) -> None:
        self._exchange(wire.encode([b"write", _encode(path), data]), _nothing)

    def changes(self, root: str = "/", *, contents: bool = True) -> list[Entry]:
        entries = []

        def collect(path: bytes, mode: bytes, mtime_ns: bytes, data: bytes) -> None:
            entries.append(Entry(path.decode(errors="surrogateescape"), int(mode), int(mtime_ns), data))

        request = [b"changes", _encode(root), b"1" if contents else b""]
        self._exchange(wire.encode(request), _nothing, self._largest_state, on_entry=collect)
        return entries

    def apply(self, entries: Sequence[Entry]) -> None:
        request = [b"apply"]
        for entry in entries:
            request += [_encode(entry.path), b"%d" % entry.mode, b"%d" % entry.mtime_ns, entry.data]
        self._exchange(wire.encode(request), _nothing)

    def close(self) -> None:
        self._finalizer()

    def _exchange(
        self,
        request: bytes,
        parse: Callable[..., _Reply],
        size: int = 0,
        seconds: float = 0,
        on_entry: Callable[..., None] | None = None,
    ) -> _Reply:
        if not self._finalizer.alive:
            raise SandboxError("The sandbox is closed. Call reset() for a new one.")
        self._allowance = size + (1 << 20)
        try:
            self._channel.socket.settimeout(seconds + _REPLY_TIMEOUT_SECONDS)
            self._channel.socket.sendall(request)
            status, *fields = wire.decode(self._read_exactly)
            while status == b"entry" and on_entry:
                on_entry(*fields)
                status, *fields = wire.decode(self._read_exactly)
            if status == b"ok":
                return parse(*fields)
            number, cause = int(fields[0]), fields[1].decode(errors="replace")
        except (OSError, EOFError, ValueError, TypeError, LookupError) as error:
            self._fail(error)
        except BaseException:
            self.close()  # Interrupted half way: the next reply would answer the wrong request.
            raise
        if number in _MACHINE_FAULTS:
            raise SandboxError(f"The sandbox's file system failed: {cause}. Free some space and try again.")
        raise OSError(number, cause)

    def _read_exactly(self, size: int) -> bytes:
        self._allowance -= size
        if self._allowance < 0:
            self.close()
            raise SandboxCrashed("The sandbox sent more data than its limits allow.")
        data = self._reader.read(size)
        if len(data) < size:
            raise EOFError("the channel closed")
        return data

    def _fail(self, error: Exception) -> NoReturn:
        try:
            exit_code, said = self._channel.post_mortem()
            if self._started and self._channel.out_of_memory():
                raise SandboxCrashed("The sandbox ran out of memory.")
        finally:
            self.close()
        if self._started and exit_code == wire.DISK_OVERRUN_EXIT:
            raise SandboxCrashed("The sandbox went far past its disk limit.")
        if self._started and exit_code == wire.RESTRICTED_EXIT:
            raise SandboxCrashed("A command changed the sandbox's own resource limits.")
        if self._started and exit_code in _FAULT_EXITS:
            raise SandboxCrashed(f"A command crashed the sandbox (exit status {exit_code}).")
        stage = "was lost" if self._started else "did not start"
        cause = said.strip()[-2000:] or f"{error}; exit status {exit_code}"
        raise SandboxError(f"The sandbox {stage}: {cause}. Try again, or run `repairgym doctor`.") from error


def _nothing() -> None:
    pass


def _data(data: bytes) -> bytes:
    return data


def _result(code: bytes, limit: bytes, head: bytes, omitted: bytes, tail: bytes) -> CommandResult:
    return CommandResult(int(code), head, omitted=int(omitted), tail=tail, stopped_by=_LIMITS[limit])


def _encode(text: str) -> bytes:
    try:
        return text.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        return text.encode(errors="replace")


def _pairs(env: Mapping[str, str]) -> list[bytes]:
    return [_encode(f"{name}={value}") for name, value in env.items()]


def close_all() -> None:
    for sandbox in list(_open_sandboxes):
        sandbox.close()


def _disown_after_fork() -> None:
    """Detach a forked child from its parent's sandboxes, which it must neither end nor keep alive."""
    for sandbox in list(_open_sandboxes):
        if sandbox._finalizer.detach():
            os.close(sandbox._channel.socket.detach())


os.register_at_fork(after_in_child=_disown_after_fork)
