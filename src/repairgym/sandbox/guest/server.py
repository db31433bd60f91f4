"""Answers the host's requests, one at a time, until the channel closes.

A reply starts with `ok` or `error`; `changes` sends one `entry` message a path before it, and a large
file's `piece` messages before its entry. During `run`, the host answers each `relay` message.
"""

import errno
import posix
import sys

from . import files, wire
from .shell import Shell
from .streams import Listener
from .users import TABLE, Owners
from .watchdog import Watchdog

TYPE_CHECKING = False
if TYPE_CHECKING:
    from os import stat_result


def _read_exactly(size: int) -> bytes:
    data = sys.stdin.buffer.read(size)
    if len(data) < size:
        posix._exit(0)
    return data


def _send(*fields: bytes) -> None:
    try:
        files.write_all(1, wire.encode(list(fields)))
    except OSError:
        posix._exit(0)


def _trade(report: list[bytes]) -> list[bytes]:
    _send(b"relay", *report)
    return wire.decode(_read_exactly)


def _environment(pairs: list[bytes]) -> dict[bytes, bytes]:
    return {name: value for name, _, value in (pair.partition(b"=") for pair in pairs)}


def _join_cgroups(fds: bytes) -> None:
    for fd in map(int, fds.split()):
        try:  # noqa: SIM105
            posix.write(fd, b"0")
        except OSError:  # The watchdog still holds the limits.
            pass
        posix.close(fd)


def _keep_to_cores(cores: bytes) -> None:
    try:
        if cores:
            posix.sched_setaffinity(0, map(int, cores.split()))
    except OSError:  # A remote engine has confined its containers to other cores.
        posix.sched_setaffinity(0, sorted(posix.sched_getaffinity(0))[: len(cores.split())])


def _identity(status: "stat_result") -> tuple[int, int]:
    return status.st_dev, status.st_ino


class Server:
    def __init__(self, settings: list[bytes]) -> None:
        memory, processes, disk, oom_fd, own_user_namespace = map(int, settings[:5])
        _join_cgroups(settings[5])
        _keep_to_cores(settings[7])  # Joining a cgroup may reset them.
        if oom_fd >= 0:
            posix.set_inheritable(oom_fd, False)
        self._changes = files.Changes()
        self._placed: list[tuple[bytes, int, int]] = []
        self.watchdog = Watchdog(self._changes, memory, processes, disk, oom_fd)
        if own_user_namespace:
            self.watchdog.limit_processes_of_user()
        self._proc = posix.stat(b"/proc/self").st_dev
        self._own_files = {_identity(posix.fstat(fd)) for fd in (2, self.watchdog.oom_fd) if fd >= 0}
        relay = Listener(settings[6], _trade) if settings[6] else None
        env = _environment(settings[8:])
        self._owners = Owners(env) if wire.WORKDIR.encode() in env else None
        self.shell = Shell(env, self.watchdog, relay)

    def run(self, command: bytes, timeout: bytes, most: bytes, *env: bytes) -> list[bytes]:
        self.watchdog.note_free_space()
        code, stopped_by, output = self.shell.run(command, float(timeout), int(most), _environment(list(env)))
        self._blame_full_machine()
        return [b"%d" % code, stopped_by, output.head, b"%d" % output.omitted, output.tail]

    def start_ahead(self, command: bytes) -> list[bytes]:
        self.shell.start_ahead(command)
        return []

    def read(self, path: bytes, most: bytes) -> list[bytes]:
        self.shell.enter_repository()
        return [files.read(path, int(most), self._refuse_own)]

    def write(self, path: bytes, data: bytes) -> list[bytes]:
        self.shell.enter_repository()
        try:
            files.write(path, data, self._refuse_own)
        except OSError as error:
            self._blame_full_folder(error)
        if self.watchdog.disk_grew_past_limit():
            raise OSError(errno.EDQUOT, "The sandbox is over its disk limit")
        return []

    def _blame_full_folder(self, error: OSError) -> None:
        """Raises `error`, or else what it means: a folder such as /dev/shm can fill up on its own."""
        self._blame_full_machine()
        raise OSError(errno.EDQUOT, "That folder is full") if error.errno == errno.ENOSPC else error

    def _blame_full_machine(self) -> None:
        """Whatever failed may have failed for that alone."""
        if self.watchdog.machine_was_full():
            raise OSError(errno.ENOSPC, "No space left on the machine")

    def _refuse_own(self, status: "stat_result") -> None:
        """Here /proc/self is the guest, and its descriptors lead out of the sandbox."""
        if status.st_dev == self._proc or _identity(status) in self._own_files:
            raise OSError(errno.EACCES, "Only a shell command can use /proc")

    def changes(self, root: bytes, contents: bytes) -> list[bytes]:
        def report(path: bytes, status: "stat_result", names: list[bytes]) -> None:
            kind, data = status.st_mode & files.KIND, b"\0".join(names)
            try:
                if kind == files.SYMLINK:
                    data = posix.readlink(path)
                elif kind == files.REGULAR and contents:
                    data = files.content(path, status.st_mode, lambda at, x: _send(b"piece", b"%d" % at, x))
            except FileNotFoundError:  # A background job removed it.
                return
            _send(b"entry", path, b"%d" % status.st_mode, b"%d" % status.st_mtime_ns, data)
            if self._owners:
                rows.append(self._owners.row(path, status))

        rows: list[bytes] = []
        self.shell.enter_repository()
        self._changes.walk(root, report)
        if self._owners and root == b"/":
            _send(b"entry", TABLE, b"%d" % (files.REGULAR | 0o600), b"0", b"".join(rows))
        return []

    def apply(self, is_last: bytes, *fields: bytes) -> list[bytes]:
        """Take one batch of entries. A row with the mode -1 is a piece, with its offset for a time."""
        rows = zip(fields[::4], map(int, fields[1::4]), map(int, fields[2::4]), fields[3::4], strict=True)
        placed, self._placed = self._placed, []
        try:
            for path, mode, number, data in rows:
                if mode < 0:
                    files.write_piece(path, number, data)
                else:
                    files.place(path, mode, data)
                    placed.append((path, mode, number))
            if is_last:
                files.finish(placed)
                if self._owners and any(path == TABLE for path, _, _ in placed):
                    self._owners.restore()
            else:
                self._placed = placed
        except OSError as error:
            self._blame_full_folder(error)
        return []


def main(bytecode: bytes) -> None:
    # Walks recurse, and a path may be 2,048 folders deep.
    sys.setrecursionlimit(10_000)
    posix.umask(0o022)
    server = Server(wire.decode(_read_exactly))
    _send(b"ok", bytecode)
    try:
        _serve(server)
    finally:
        server.watchdog.leave_if_restricted()


def _serve(server: Server) -> None:
    while True:
        server.shell.wait_for_host()
        name, *arguments = wire.decode(_read_exactly)
        try:
            reply = getattr(server, name.decode())(*arguments)
            server.watchdog.leave_if_restricted()
            _send(b"ok", *reply)
        except OSError as error:
            server.watchdog.leave_if_restricted()
            _send(b"error", b"%d" % (error.errno or errno.EINVAL), str(error.strerror).encode())
        except ValueError as error:  # Such as a NUL in a path.
            _send(b"error", b"%d" % errno.EINVAL, str(error).encode())
