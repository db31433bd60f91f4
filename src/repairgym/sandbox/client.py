"""Implements `Sandbox` on the host, by talking to the guest over any backend's channel.

The guest shares a machine with untrusted code, so every reply is checked, and bounded in size and time.
"""

import errno
import io
import marshal
import os
import re
import secrets
import signal
import socket
import stat
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn, Protocol, TypeVar, get_args

from repairgym.errors import SandboxError
from repairgym.sandbox.guest import streams, wire
from repairgym.sandbox.protocol import (
    MAX_FILE_BYTES,
    CommandResult,
    Entry,
    HeadStart,
    Limit,
    Limits,
    SandboxCrashed,
    SavedEntry,
    Spooled,
)
from repairgym.store.layers import Image, Layer
from repairgym.store.scratch import MountedLayers

if TYPE_CHECKING:
    from repairgym.sandbox.relay import Relay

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
_Handlers = Mapping[bytes, Callable[..., None]]
_IN_MEMORY_BYTES = 32 << 20
"""The most that one snapshot's files take of the host's memory."""
_BATCH_BYTES = 8 << 20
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
    names = ("wire", "files", "watchdog", "streams", "shell", "users", "server")
    return marshal.dumps([(name, (folder / f"{name}.py").read_text("utf-8")) for name in names], 2)


@dataclass(frozen=True)
class GuestSettings:
    """What a backend has arranged for the guest."""

    own_user_namespace: bool = False
    cgroup_fds: tuple[int, ...] = ()
    oom_fd: int = -1
    cores: tuple[int, ...] = ()
    """The cores that commands run on. Without any, they run on all."""


class Cores:
    """Gives each sandbox a few cores, the least used first.

    Tools such as `go test` and Jest start a worker for each core that they see, which on a large machine
    would take them past the limits on processes and memory.
    """

    FEWEST = 4
    _PROCESSES_PER_CORE = 128

    def __init__(self) -> None:
        self._users: Counter[int] = Counter()
        self._lock = threading.Lock()

    @contextmanager
    def take(self, allowed: Collection[int], limits: Limits) -> Iterator[tuple[int, ...]]:
        """Lend some of `allowed`, or none if a sandbox may have them all."""
        count, order = max(self.FEWEST, limits.processes // self._PROCESSES_PER_CORE), sorted(allowed)
        start = secrets.randbelow(len(order))  # Other processes choose too, and must not all choose alike.
        with self._lock:
            order = sorted(order[start:] + order[:start], key=self._users.__getitem__)
            self._users.update(cores := tuple(sorted(order[:count])) if count < len(order) else ())
        try:
            yield cores
        finally:
            self._users.subtract(cores)  # No lock, since the garbage collector may close a sandbox anywhere.


def core_files(cores: Collection[int], folder: Path) -> dict[str, Path]:
    """Write the kernel's lists of cores as if only `cores` were online. Return each by the path it covers.

    Python's `os.cpu_count` and Node's `os.cpus` count these, whatever cores the process may run on.
    """
    found = {}
    entries = {"cpuinfo": r"(?m)^processor\s*: (\d+)\n(?:.+\n)*\n?", "stat": r"(?m)^cpu(\d+) .*\n"}
    for name, entry in entries.items() if cores else ():
        text = re.sub(entry, lambda x: x[0] if int(x[1]) in cores else "", Path("/proc", name).read_text())
        (folder / name).write_text(text)
        found[f"/proc/{name}"] = folder / name
    return found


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


def _close(channel: Channel, relay: "Relay | None") -> None:
    try:
        channel.close()
    finally:
        if relay:
            relay.close()


def new_relay(network: bool) -> "Relay | None":
    if not network:
        return None
    from repairgym.sandbox.relay import Relay  # Episodes need none of its libraries.

    return Relay()


class GuestSandbox:
    mounted: MountedLayers | None = None
    """The unpacked layers that it runs on, if they are the scratch space's."""

    def __init__(self, channel: Channel, image: Image, limits: Limits, relay: "Relay | None" = None) -> None:
        self._channel, self._relay = channel, relay
        self._reader = io.BufferedReader(channel.output(), 1 << 16)
        self._largest_state = (2 * limits.disk_mb + 1024) << 20
        self._allowance = 0
        self._started = False
        self._finalizer = weakref.finalize(self, _close, channel, relay)
        _open_sandboxes.add(self)
        build = tuple(layer for layer in image.layers if layer.role != "variant")
        program = _bytecode.get(build) or _guest_source()
        extra = channel.settings
        numbers = (limits.memory_mb << 20, limits.processes, limits.disk_mb << 20, extra.oom_fd)
        settings = [b"%d" % number for number in (*numbers, extra.own_user_namespace)]
        settings += [" ".join(map(str, extra.cgroup_fds)).encode(), relay.guest_module if relay else b""]
        settings += [" ".join(map(str, extra.cores)).encode(), *_pairs(dict(image.env))]
        hello = len(program).to_bytes(8) + program + wire.encode(settings)
        _bytecode.setdefault(build, self._exchange(hello, _data))
        self._started = True

    def run(
        self, command: str, *, timeout: float, max_output: int = 16_000, env: Mapping[str, str] | None = None
    ) -> CommandResult:
        env = {**(env or {}), **(self._relay.env if self._relay else {})}
        request = [b"run", _encode(command), b"%f" % timeout, b"%d" % max_output, *_pairs(env)]
        result = self._exchange(wire.encode(request), _result, max_output, timeout)
        if result.stopped_by == "memory":
            self._channel.out_of_memory()  # Clear it, so that a later crash is not blamed on it.
        return result

    def start_ahead(self, head_start: HeadStart) -> None:
        self.apply(head_start.files)
        self._exchange(wire.encode([b"start_ahead", _encode(head_start.command)]), _nothing)

    def read(self, path: str) -> bytes:
        if self._relay and path == wire.RELAY_NAME:
            return self._relay.name
        request = [b"read", _encode(path), b"%d" % MAX_FILE_BYTES]
        return self._exchange(wire.encode(request), _data, MAX_FILE_BYTES)

    def write(self, path: str, data: bytes) -> None:
        self._exchange(wire.encode([b"write", _encode(path), data]), _nothing)

    def changes(self, root: str = "/", *, contents: bool = True) -> list[Entry]:
        return [entry.loaded() for entry in self._changes(root, contents, self._largest_state)]

    def save_changes(self) -> list[SavedEntry]:
        return self._changes("/", True, _IN_MEMORY_BYTES)

    def _changes(self, root: str, contents: bool, room: int) -> list[SavedEntry]:
        """Read the changes. Large files go to disk, and small ones too once they have filled `room`."""
        entries: list[SavedEntry] = []
        large: list[Spooled] = []

        def pieces(offset: bytes, piece: bytes) -> Iterator[tuple[int, bytes]]:
            end = 0
            while True:
                if int(offset) < end:
                    raise ValueError("a file's pieces overlap")
                self._spend(int(offset) - end)  # A hole counts in full, as it does in a layer.
                yield int(offset), piece
                if not piece:
                    return
                end = int(offset) + len(piece)
                status, offset, piece = wire.decode(self._read_exactly)
                if status != b"piece":
                    raise ValueError("a file was cut short")

        def add_entry(path: bytes, mode: bytes, mtime_ns: bytes, data: bytes) -> None:
            nonlocal room
            kept: bytes | Spooled = data
            if stat.S_ISREG(int(mode)) and large:
                kept = large.pop()
            elif (room := room - len(data)) < 0 and stat.S_ISREG(int(mode)) and data:
                kept = Spooled([(0, data), (len(data), b"")])
            entries.append(SavedEntry(path.decode(errors="surrogateescape"), int(mode), int(mtime_ns), kept))

        handlers: _Handlers = {b"entry": add_entry, b"piece": lambda *x: large.append(Spooled(pieces(*x)))}
        request = [b"changes", _encode(root), b"1" if contents else b""]
        self._exchange(wire.encode(request), _nothing, self._largest_state, handlers=handlers)
        return entries

    def apply(self, entries: Sequence[Entry | SavedEntry]) -> None:
        batch: list[bytes] = []
        size = 0
        for path, mode, number, data in _rows(entries):
            if size > _BATCH_BYTES:
                self._exchange(wire.encode([b"apply", b"", *batch]), _nothing)
                batch, size = [], 0
            batch += [_encode(path), b"%d" % mode, b"%d" % number, data]
            size += len(data)
        self._exchange(wire.encode([b"apply", b"last", *batch]), _nothing)

    def restore_changes(self, entries: Sequence[SavedEntry]) -> None:
        self.apply(entries)

    def close(self) -> None:
        self._finalizer()

    def _exchange(
        self,
        request: bytes,
        parse: Callable[..., _Reply],
        size: int = 0,
        seconds: float = 0,
        handlers: _Handlers | None = None,
    ) -> _Reply:
        if not self._finalizer.alive:
            raise SandboxError("The sandbox is closed. Call reset() for a new one.")
        allowance = size + (1 << 20) + (streams.MOST_STREAMS * streams.CHUNK if self._relay else 0)
        self._allowance, deadline = allowance, time.monotonic() + seconds + _REPLY_TIMEOUT_SECONDS
        try:
            self._channel.socket.settimeout(seconds + _REPLY_TIMEOUT_SECONDS)
            self._channel.socket.sendall(request)
            status, *fields = wire.decode(self._read_exactly)
            while status == b"relay" and self._relay and time.monotonic() < deadline:
                self._channel.socket.sendall(wire.encode(self._relay.take_turn(fields)))
                self._allowance = allowance
                status, *fields = wire.decode(self._read_exactly)
            while handlers and status in handlers:
                handlers[status](*fields)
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

    def _spend(self, size: int) -> None:
        self._allowance -= size
        if self._allowance < 0:
            self.close()
            raise SandboxCrashed("The sandbox sent more data than its limits allow.")

    def _read_exactly(self, size: int) -> bytes:
        self._spend(size)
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


def _rows(entries: Iterable[Entry | SavedEntry]) -> Iterator[tuple[str, int, int, bytes]]:
    for path, mode, mtime_ns, data in entries:
        if isinstance(data, Spooled):
            yield path, mode, mtime_ns, b""
            yield from ((path, -1, offset, piece) for offset, piece in data.pieces())
        else:
            yield path, mode, mtime_ns, data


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
