"""Defines what the rest of repairgym asks of a sandbox, and of the backend that starts one."""

import hashlib
import os
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple, Protocol, runtime_checkable

from repairgym.errors import InputError, RepairGymError
from repairgym.patches.changes import REPO_ROOT as REPO_ROOT
from repairgym.sandbox.guest.wire import MANY_USERS, PIECE, WORKDIR
from repairgym.store.disk import explaining_disk_errors
from repairgym.store.layers import Extent, Image
from repairgym.store.scratch import Scratch, mounted_layers

HOSTNAME = "sandbox"
HOSTS = f"127.0.0.1 localhost {HOSTNAME}\n::1 localhost\n".encode()
"""The contents of /etc/hosts."""
SHARED_MEMORY_BYTES = 64 << 20
MAX_FILE_BYTES = 64 << 20
_MOST = 4_000_000  # The kernel's own ceiling for processes, and more than enough of the other limits.

Limit = Literal["time", "memory", "processes", "disk"]


@dataclass(frozen=True, kw_only=True)
class Limits:
    """What one sandbox may use in all."""

    memory_mb: int = 4096
    processes: int = 512
    disk_mb: int = 2048
    test_timeout: int = 60
    """The seconds that one hidden test may take."""
    grading_timeout: int = 900
    """The seconds that all the hidden tests of one patch may take."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            least = {"memory_mb": 128, "processes": 8}.get(name, 1)
            if not isinstance(value, int) or not least <= value <= _MOST:
                raise InputError(
                    f"Limits.{name} is {value!r}. Give a whole number from {least} to {_MOST:,}."
                )


def with_timeout(limits: Limits | None, timeout: int | None) -> Limits:
    """Apply `timeout` as SWE-bench does: to all of a task's tests, with no lower limit for each one."""
    limits = limits or Limits()
    if timeout is None:
        return limits
    if not isinstance(timeout, int) or not 1 <= timeout <= _MOST:
        raise InputError(f"timeout is {timeout!r}. Give whole seconds, from 1 to {_MOST:,}.")
    return replace(limits, test_timeout=timeout, grading_timeout=timeout)


def workdir_of(image: Image) -> str:
    """Give the folder in which an image's commands start."""
    return dict(image.env).get(WORKDIR, REPO_ROOT)


def wants_users(image: Image) -> bool:
    """Tell whether an image's commands may become users other than root, where a backend has any."""
    return MANY_USERS in dict(image.env)


def capabilities_of(image: Image, backend: "Backend") -> tuple[str, ...]:
    """List root's capabilities. A Dockerfile's author expects root to use any file and any port."""
    over_users = ("CHOWN", "FOWNER", "FSETID", "KILL", "SETGID", "SETPCAP", "SETUID")
    names = ("DAC_OVERRIDE", "NET_BIND_SERVICE", *over_users * (has_users(backend) and wants_users(image)))
    return tuple(f"CAP_{name}" for name in names) if WORKDIR in dict(image.env) else ()


@dataclass(frozen=True)
class CommandResult:
    """A finished command, with stdout and stderr interleaved."""

    exit_code: int
    head: bytes
    """All of the output, or its start."""
    omitted: int = 0
    """How many bytes were dropped between `head` and `tail`."""
    tail: bytes = b""
    stopped_by: Limit | None = None

    @property
    def output(self) -> str:
        """Return the output as text, with a note where its middle was dropped."""
        gap = f"\n[... {self.omitted} bytes omitted ...]\n".encode() if self.omitted else b""
        return (self.head + gap + self.tail).decode(errors="replace")


class Entry(NamedTuple):
    """A file, symlink or folder that differs from the image."""

    path: str
    """The absolute path."""
    mode: int
    """The mode as in `os.stat`, with the type bits."""
    mtime_ns: int
    data: bytes
    """A file's bytes, a symlink's target, or all names in a folder joined by NUL; others were deleted."""


def _remove_own(file: Path, owner: int) -> None:
    if os.getpid() == owner:  # A forked child shares its parent's files.
        with suppress(OSError):
            file.unlink()


class Spooled:
    """A file's bytes, which lie in the scratch space for as long as this value lives. Zeros take no room."""

    def __init__(self, pieces: Iterable[tuple[int, bytes]]) -> None:
        """Write the pieces, each at its offset. The last is empty, and marks the size."""
        scratch, digest, size = Scratch.current(), hashlib.sha256(), 0
        with explaining_disk_errors(scratch.root, "REPAIRGYM_SCRATCH"):
            fd, name = tempfile.mkstemp(dir=scratch.owned)
        weakref.finalize(self, _remove_own, Path(name), os.getpid())
        with open(fd, "wb", buffering=0):
            for size, piece in pieces:
                digest.update(b"%d %d %b" % (size, len(piece), piece))
                with explaining_disk_errors(scratch.root, "REPAIRGYM_SCRATCH"):
                    os.ftruncate(fd, size)
                    while piece:
                        piece = piece[os.pwrite(fd, piece, os.fstat(fd).st_size) :]
        self.extent, self._digest = Extent(Path(name), 0, size), digest.digest()

    def pieces(self) -> Iterator[tuple[int, bytes]]:
        zeros = bytes(PIECE)
        with self.extent.file.open("rb") as file:
            for offset in range(0, self.extent.size, PIECE):
                if not zeros.startswith(piece := file.read(PIECE)):
                    yield offset, piece
        yield self.extent.size, b""

    def __bytes__(self) -> bytes:
        return self.extent.read()

    def __len__(self) -> int:
        return self.extent.size

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Spooled) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    def __reduce__(self) -> tuple[object, ...]:
        return Spooled, (list(self.pieces()),)

    def __deepcopy__(self, memo: object) -> "Spooled":
        return self


class SavedEntry(NamedTuple):
    """An `Entry` for keeping. Only a regular file's bytes may be spooled."""

    path: str
    mode: int
    mtime_ns: int
    data: bytes | Spooled

    def loaded(self) -> Entry:
        return Entry(self.path, self.mode, self.mtime_ns, bytes(self.data))


class SandboxCrashed(RepairGymError):
    """What ran in the sandbox brought it down. That is a verdict, not a failure of ours."""


class Sandbox(Protocol):
    """An isolated, writable copy of an image. One thread uses it at a time.

    Relative paths start at the repository root. A file operation that the sandbox's file system
    refuses raises `OSError`; a sandbox that is gone raises `SandboxError` or `SandboxCrashed`.
    """

    def run(
        self, command: str, *, timeout: float, max_output: int = 16_000, env: Mapping[str, str] | None = None
    ) -> CommandResult:
        """Run `command` in a new bash at the repository root, with empty stdin and no terminal.

        Returns when that shell exits; background jobs live on. At a limit, all it started is ended.
        """

    def read(self, path: str) -> bytes:
        """Read a regular file, following symlinks. Files over `MAX_FILE_BYTES` are refused."""

    def write(self, path: str, data: bytes) -> None:
        """Create or overwrite a regular file, following symlinks, making parents, and keeping its mode."""

    def changes(self, root: str = "/", *, contents: bool = True) -> list[Entry]:
        """List what may differ from the image at or under `root`, parents first.

        Without `contents`, the `data` of regular files is left empty.
        """

    def apply(self, entries: Sequence[Entry]) -> None:
        """Make each path as its entry says, replacing what is there. A mode of 0 deletes it."""

    def close(self) -> None:
        """End every process and discard all changes. Closing twice is harmless."""


@runtime_checkable
class Spooling(Protocol):
    """A sandbox that can also move its changes without holding them in memory, as the built-in ones do."""

    def save_changes(self) -> list[SavedEntry]: ...

    def restore_changes(self, entries: Sequence[SavedEntry]) -> None: ...


def save_changes(sandbox: Sandbox) -> list[SavedEntry]:
    """List all of a sandbox's changes, with what is large left on disk if the sandbox can do that."""
    if isinstance(sandbox, Spooling):
        return sandbox.save_changes()
    return [SavedEntry(*entry) for entry in sandbox.changes()]


def restore_changes(sandbox: Sandbox, entries: Sequence[SavedEntry]) -> None:
    if isinstance(sandbox, Spooling):
        return sandbox.restore_changes(entries)
    return sandbox.apply([entry.loaded() for entry in entries])


class SandboxWrapper:
    """Passes everything but `run` on to another sandbox."""

    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox, self.mounted = sandbox, mounted_layers(sandbox)

    def read(self, path: str) -> bytes:
        return self._sandbox.read(path)

    def write(self, path: str, data: bytes) -> None:
        self._sandbox.write(path, data)

    def changes(self, root: str = "/", *, contents: bool = True) -> list[Entry]:
        return self._sandbox.changes(root, contents=contents)

    def apply(self, entries: Sequence[Entry]) -> None:
        self._sandbox.apply(entries)

    def save_changes(self) -> list[SavedEntry]:
        return save_changes(self._sandbox)

    def restore_changes(self, entries: Sequence[SavedEntry]) -> None:
        restore_changes(self._sandbox, entries)

    def close(self) -> None:
        self._sandbox.close()


class HeadStart(NamedTuple):
    """A command that can do its first work before it is run, and the files that it needs for that.

    Started ahead, it finds SANDBOX_HEAD_START set, and a pipe for its stdin. It writes a byte to descriptor
    3 once it is ready, and goes on when stdin ends. It must then act as if it had started at that moment.
    """

    command: str
    files: tuple[Entry, ...]


@runtime_checkable
class StartsAhead(Protocol):
    """A sandbox that can give its first command a head start, as the built-in ones do."""

    def start_ahead(self, head_start: HeadStart) -> None:
        """Start the command, and wait until it is ready. Running any other command first ends it."""


class Backend(Protocol):
    """Starts sandboxes, for several threads at once. Pass your own as `backend=`."""

    def start(self, image: Image, limits: Limits, *, network: bool = False) -> Sandbox:
        """Start a sandbox of the image's `layer_files`, with its `env`.

        Only builds and harnesses ask for `network`. The built-in backends give a relay, never the host's.
        """


StartSandbox = Callable[[Backend, Image, Limits], Sandbox]


def has_users(backend: Backend) -> bool:
    """Tell whether a backend's sandboxes can have users other than root."""
    return bool(getattr(backend, "has_users", False))
