"""Defines what the rest of repairgym asks of a sandbox, and of the backend that starts one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Protocol

from repairgym.errors import InputError, RepairGymError
from repairgym.patches.changes import REPO_ROOT as REPO_ROOT
from repairgym.store.layers import Image

HOSTNAME = "sandbox"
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


class Backend(Protocol):
    """Starts sandboxes, for several threads at once. Pass your own as `backend=`."""

    def start(self, image: Image, limits: Limits, *, network: bool = False) -> Sandbox:
        """Start a sandbox of the image's `layer_files`, with its `env`. Only builds ask for `network`."""
