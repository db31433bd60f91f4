"""The native backend: bubblewrap and an overlay, with no daemon and no root."""

import io
import os
import select
import signal
import socket
import stat
import subprocess
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from repairgym.errors import SandboxError
from repairgym.sandbox.bubblewrap import find_bubblewrap
from repairgym.sandbox.cgroups import Cgroup, Cgroups
from repairgym.sandbox.client import GUEST_COMMAND, GuestSandbox, GuestSettings
from repairgym.sandbox.guest.wire import WRITABLE_LAYER
from repairgym.sandbox.protocol import HOSTNAME, SHARED_MEMORY_BYTES, Limits
from repairgym.sandbox.seccomp import guest_filter
from repairgym.store.home import Store
from repairgym.store.image import Image
from repairgym.store.scratch import Scratch, remove_tree

_NOBODY = 65534
_HOST_NETWORK = [x for path in ("/etc/resolv.conf", "/etc/hosts") for x in ("--ro-bind-try", path, path)]


class NativeBackend:
    def __init__(self) -> None:
        self._bwrap = find_bubblewrap()
        self._store, self._scratch = Store.current(), Scratch.current()
        self._cgroups = Cgroups()
        self._device_mounts = _stand_in_devices(self._scratch)

    def start(self, image: Image, limits: Limits, *, network: bool = False) -> GuestSandbox:
        # An overlay refuses the same folder twice; the higher copy is the one that counts.
        layers = list(dict.fromkeys(self._scratch.unpacked(self._store, x) for x in image.layers[::-1]))[::-1]
        try:
            with ExitStack() as cleanup:
                folder = self._scratch.new_folder()
                cleanup.callback(remove_tree, folder)
                if cgroup := self._cgroups.take(limits):
                    cleanup.callback(self._cgroups.give_back, cgroup, limits)
                channel = _Process(self._command(layers, folder, network), folder, cgroup)
                channel.cleanup = cleanup.pop_all()
        except OSError as error:
            raise SandboxError(
                f"The sandbox did not start: {error}. Try fewer at once, or run `repairgym doctor`."
            ) from error
        return GuestSandbox(channel, image, limits)

    def _command(self, layers: list[Path], folder: Path, network: bool) -> list[str]:
        upper, work = f"{folder}/upper", f"{folder}/work"
        os.mkdir(upper, 0o755)
        os.mkdir(work)
        return [
            *(self._bwrap, "--unshare-user", "--unshare-pid", "--unshare-ipc", "--unshare-uts"),
            *("--disable-userns", "--cap-drop", "ALL", "--uid", "0", "--gid", "0"),
            *("--as-pid-1", "--hostname", HOSTNAME, "--chdir", "/"),
            *(argument for layer in layers for argument in ("--overlay-src", str(layer))),
            *("--overlay", upper, work, "/", "--ro-bind", upper, WRITABLE_LAYER),
            *(_HOST_NETWORK if network else ("--unshare-net",)),
            # Read-only, because host root could otherwise change the modes of the host's /proc.
            *("--proc", "/proc", "--remount-ro", "/proc"),
            *("--dev", "/dev", *self._device_mounts),
            *("--size", str(SHARED_MEMORY_BYTES), "--tmpfs", "/dev/shm", "--remount-ro", "/dev"),
            *GUEST_COMMAND,
        ]


def _stand_in_devices(scratch: Scratch) -> list[str]:
    """Host root owns /dev/null, and could chmod it from a sandbox; it gets copies that it does not own."""
    if os.geteuid() != 0 or os.statvfs(scratch.owned).f_flag & os.ST_NODEV:
        return []
    folder, mounts = scratch.new_folder(), []
    with suppress(OSError):  # Root of a container may not make devices, and then does not own them either.
        for name in ("null", "zero", "full", "random", "urandom", "tty"):
            os.mknod(folder / name, stat.S_IFCHR, os.stat(f"/dev/{name}").st_rdev)
            os.chmod(folder / name, 0o666)
            os.chown(folder / name, _NOBODY, _NOBODY)
            mounts += ["--dev-bind", str(folder / name), f"/dev/{name}"]
    return mounts


class _Output(socket.SocketIO):
    def __init__(self, channel: socket.socket, before_first_read: Callable[[], None]) -> None:
        super().__init__(channel, "rb")
        self._before_first_read: Callable[[], None] | None = before_first_read

    def readinto(self, buffer: Any) -> int | None:
        if call := self._before_first_read:
            self._before_first_read = None
            call()
        return super().readinto(buffer)


class _Process:
    """A running bubblewrap. The guest leaves when its stdin closes, so it cannot outlive us."""

    def __init__(self, command: list[str], folder: Path, cgroup: Cgroup | None) -> None:
        self.cleanup = ExitStack()
        self._cgroup, self._log = cgroup, folder / "log"
        self._oom_kills = cgroup.oom_kills() if cgroup else 0
        self.socket, theirs = socket.socketpair()
        self.settings = GuestSettings(own_user_namespace=True)
        with ExitStack() as handed_over:
            handed_over.enter_context(theirs)
            fds: tuple[int, ...] = ()
            if cgroup:
                joining, counter = cgroup.open_for_joining(), os.open(cgroup.oom_counter, os.O_RDONLY)
                self.settings = GuestSettings(True, joining, counter)
                fds = (*joining, counter)
            rules = os.memfd_create("seccomp")
            fds = (*fds, rules)
            for fd in fds:
                handed_over.callback(os.close, fd)
            os.pwrite(rules, guest_filter(), 0)
            log = handed_over.enter_context(self._log.open("wb", buffering=0))
            self._process = subprocess.Popen(
                [command[0], "--seccomp", str(rules), *command[1:]],
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=log,
                env={},
                pass_fds=fds,
                start_new_session=True,
            )

    def output(self) -> io.RawIOBase:
        return _Output(self.socket, self._await_guest)

    def _await_guest(self) -> None:
        """Until the guest runs, bubblewrap's death need not close the socket."""
        readable, deadline = select.poll(), time.monotonic() + (self.socket.gettimeout() or 0)
        readable.register(self.socket, select.POLLIN)
        while not readable.poll(20):
            self._has_ended(within=0)
            if time.monotonic() > deadline:
                raise TimeoutError("timed out")

    def _has_ended(self, within: float) -> bool:
        if self._process.returncode is None:
            try:
                was_killed = self._process.wait(within) < 0
            except subprocess.TimeoutExpired:
                return False
            if was_killed:
                # A child that it had only just forked would wait for its word for ever.
                with suppress(ProcessLookupError):
                    os.killpg(self._process.pid, signal.SIGKILL)
        return True

    def out_of_memory(self) -> bool:
        before, self._oom_kills = self._oom_kills, self._cgroup.oom_kills() if self._cgroup else 0
        return self._oom_kills > before

    def post_mortem(self) -> tuple[int | None, str]:
        self._has_ended(within=2)
        with suppress(FileNotFoundError):  # Another thread may have closed the sandbox, and removed its log.
            return self._process.returncode, self._log.read_text(errors="replace")
        return self._process.returncode, ""

    def close(self) -> None:
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self.socket.close()
        # The death of PID 1 takes every other process with it, and only then does bubblewrap return.
        if not self._has_ended(within=5):
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        with suppress(FileNotFoundError):
            self.cleanup.close()
