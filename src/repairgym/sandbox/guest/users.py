"""Gives a container's files their owners, or else has root stand in for every user."""

import errno
import posix

from . import files, wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from os import stat_result

TABLE = wire.OWNERS.encode()
_SET_DUMPABLE, _SET_SECCOMP, _FILTER_MODE = 4, 22, 2
_USUAL_FOLDER_MODES = (0o755, 0o700, 0o1777)


def _prctl(*arguments: int | bytes) -> None:
    import _ctypes

    if _ctypes.call_function(_ctypes.dlsym(_ctypes.dlopen("libc.so.6"), "prctl"), arguments):
        raise OSError(errno.EPERM, "The kernel refused a setting of the guest")


def _install(path: str) -> None:
    """Install a filter for system calls, which every command inherits."""
    rules = files.read(path.encode())
    address = id(rules) + b"".__sizeof__() - 1  # The data follows the object's header.
    _prctl(
        _SET_SECCOMP, _FILTER_MODE, (len(rules) // 8).to_bytes(8, "little") + address.to_bytes(8, "little")
    )


class Owners:
    """Carries owners, and the right of others to write, between sandboxes. They travel as one file."""

    def __init__(self, env: dict[bytes, bytes]) -> None:
        # Here root can read the guest's program, so that no longer keeps tracers away.
        _prctl(_SET_DUMPABLE, 0)
        try:
            posix.chown(wire.RUN_DIR, 0, 1)
        except OSError:
            _install(wire.OWNER_FILTER)
            if wire.GUARDS_ANSWERS.encode() not in env:
                _install(wire.USER_FILTER)
        self._listed: set[bytes] = set()
        self.restore()

    def restore(self) -> None:
        """Make each path that the table lists as it says."""
        try:
            rows = files.read(TABLE).split(b"\0")[:-1]
        except OSError:
            return
        for row in rows:
            try:
                user, group, mode, path = row.split(b" ", 3)
                if int(mode, 8) & files.KIND == posix.lstat(path).st_mode & files.KIND:
                    self._listed.add(path)
                    posix.lchown(path, int(user), int(group))
                    if int(mode, 8) & files.KIND != files.SYMLINK:
                        posix.chmod(path, int(mode, 8) & 0o3777)
            except (OSError, ValueError, OverflowError):  # It was removed, or a command wrote the table.
                pass

    def row(self, path: bytes, status: "stat_result") -> bytes:
        """Give a changed path's row, or nothing if a layer says all that there is to say of it."""
        kind, mode = status.st_mode & files.KIND, status.st_mode & 0o3777
        is_usual = mode in _USUAL_FOLDER_MODES if kind == files.FOLDER else not mode & 0o022
        if (is_usual or kind == files.SYMLINK) and not (
            status.st_uid or status.st_gid or path in self._listed
        ):
            return b""
        return b"%d %d %o %b\0" % (status.st_uid, status.st_gid, status.st_mode, path)
