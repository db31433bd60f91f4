"""Implements the native backend: bubblewrap, an overlay and cgroups, with no daemon and no root."""

import io
import json
import os
import secrets
import select
import shutil
import signal
import socket
import stat
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, BinaryIO

from repairgym.errors import BuildError, SandboxError, SetupError
from repairgym.sandbox.client import GUEST_COMMAND, Cores, GuestSandbox, GuestSettings, core_files, new_relay
from repairgym.sandbox.guest.wire import MEMORY_SLACK, PROCESS_SLACK, WORKDIR, WRITABLE_LAYER
from repairgym.sandbox.protocol import HOSTNAME, SHARED_MEMORY_BYTES, Limits, capabilities_of, wants_users
from repairgym.sandbox.seccomp import guest_filter, namespace_filter
from repairgym.store.disk import explaining_disk_errors
from repairgym.store.home import Store
from repairgym.store.layers import Image
from repairgym.store.processes import on_exit
from repairgym.store.programs import fetch_program, version_of
from repairgym.store.scratch import Scratch, remove_tree

# Finding a bubblewrap that can mount overlays.

_OLDEST_BUBBLEWRAP = (0, 11)
_TRIES = 5
_KILLED = (-signal.SIGKILL, 128 + signal.SIGKILL)
"""The statuses of a killed bubblewrap or child. They say nothing of what the machine can do."""
_SWITCHES = {
    "user.max_user_namespaces": ("0", "15000"),
    "kernel.unprivileged_userns_clone": ("0", "1"),
    "kernel.apparmor_restrict_unprivileged_userns": ("1", "0"),
}
"""Kernel settings, each with its value that blocks user namespaces and one that allows them."""


def find_bubblewrap() -> str:
    """Find and try out bubblewrap: the machine's own if it is new enough, or else conda-forge's."""
    if sys.platform != "linux":
        raise SetupError("The native backend needs Linux. Use the docker backend.")
    program = shutil.which("bwrap")
    version = version_of(program) if program else ()
    if not program or version < _OLDEST_BUBBLEWRAP:
        try:
            program = fetch_program("bubblewrap", "bubblewrap>=0.11", "bwrap")
        except (BuildError, SetupError) as error:
            found = (
                f"{'.'.join(map(str, version))} is too old for overlays" if version else "is not installed"
            )
            raise SetupError(
                f"bubblewrap {found}, and a newer one could not be fetched. Install bubblewrap 0.11 or "
                f"later, or use the docker backend. ({error})"
            ) from error
    _try_out(program)
    return program


def _start_failure(program: str, *options: str) -> str:
    """Start a trial sandbox with these options, and return why it failed, or an empty string."""
    namespaces = ["--unshare-user", "--unshare-pid", "--unshare-net"]
    command = [program, *namespaces, "--ro-bind", "/", "/", *options, "--proc", "/proc", "/bin/sh", "-c", ":"]
    for _ in range(_TRIES):
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode not in _KILLED:
            return (done.stderr.strip() or f"exit status {done.returncode}") if done.returncode else ""
    raise SandboxError("Each trial sandbox was killed from outside. Check the machine's free memory.")


def _try_out(program: str) -> None:
    scratch = Scratch.current()
    with explaining_disk_errors(scratch.root, "REPAIRGYM_SCRATCH"), scratch.temporary_folder() as folder:
        lower, upper, work = (str(folder / name) for name in ("lower", "upper", "work"))
        for path in (lower, upper, work):
            os.mkdir(path)
        overlay_failed = _start_failure(program, "--overlay-src", lower, "--overlay", upper, work, lower)
    if not overlay_failed:
        return
    if said := _start_failure(program):
        raise SetupError(
            f"User namespaces are blocked ({said}). {_how_to_unblock()}, or use the docker backend."
        )
    raise SetupError(
        f"An overlay cannot be mounted in {scratch.root} ({overlay_failed}). It needs Linux 5.11 or later "
        "and a local file system such as ext4 or XFS: set REPAIRGYM_SCRATCH to a folder on one."
    )


def _how_to_unblock() -> str:
    for name, (blocking, allowing) in _SWITCHES.items():
        setting = Path("/proc/sys", name.replace(".", "/"))
        if setting.exists() and setting.read_text().strip() == blocking:
            return f"Have an administrator run `sysctl -w {name}={allowing}`"
    return "Inside a container, start it with --privileged; elsewhere ask an administrator to allow them"


# Limiting memory and processes, where we may write a cgroup.

_MOUNT = Path("/sys/fs/cgroup")
_PREFIX = "repairgym-"


def _parents() -> tuple[Path, Path] | None:
    """Find the cgroups under which we may make ours: one for memory, and one for processes."""
    lines = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    own = {controllers: path.lstrip("/") for _, controllers, path in lines}
    if "memory" in own and "pids" in own:
        memory, pids = _MOUNT / "memory" / own["memory"], _MOUNT / "pids" / own["pids"]
        return (memory, pids) if os.access(memory, os.W_OK) and os.access(pids, os.W_OK) else None
    # Version 2 gives no controllers to the children of a cgroup that holds processes, so ours are siblings.
    parent = (_MOUNT / own.get("", "")).parent if own.get("") else _MOUNT
    controllers = set((parent / "cgroup.subtree_control").read_text().split())
    return (parent, parent) if {"memory", "pids"} <= controllers and os.access(parent, os.W_OK) else None


class Cgroup:
    def __init__(self, memory: Path, pids: Path) -> None:
        self._memory, self._pids = memory, pids
        self._unified = memory == pids
        self.folders = list(dict.fromkeys((memory, pids)))
        for folder in self.folders:
            folder.mkdir()

    def limit(self, limits: Limits) -> None:
        size = str((limits.memory_mb << 20) + MEMORY_SLACK)
        (self._pids / "pids.max").write_text(str(limits.processes + PROCESS_SLACK))
        (self._memory / ("memory.max" if self._unified else "memory.limit_in_bytes")).write_text(size)
        with suppress(OSError):  # The kernel may not account for swap.
            swap = ("memory.swap.max", "0") if self._unified else ("memory.memsw.limit_in_bytes", size)
            (self._memory / swap[0]).write_text(swap[1])

    def open_for_joining(self) -> tuple[int, ...]:
        """Open the files through which the guest joins. In version 1, `tasks` avoids a system-wide lock."""
        name = "cgroup.procs" if self._unified else "tasks"
        return tuple(os.open(folder / name, os.O_WRONLY) for folder in self.folders)

    @property
    def oom_counter(self) -> Path:
        return self._memory / ("memory.events" if self._unified else "memory.oom_control")

    def oom_kills(self) -> int:
        counters = dict(line.split() for line in self.oom_counter.read_text().splitlines())
        return int(counters.get("oom_kill", 0))


class Cgroups:
    """This process's cgroups. They are reused, because the kernel frees a removed one only slowly."""

    def __init__(self) -> None:
        try:
            self._parents = _parents()
        except OSError:
            self._parents = None
        self._pid = os.getpid()
        self._idle: dict[Limits, list[Cgroup]] = {}
        self._sweep()
        on_exit(lambda: self._sweep(leaving=True))

    def take(self, limits: Limits) -> Cgroup | None:
        if not self._parents:
            return None
        with suppress(KeyError, IndexError):
            # A sweep from another PID namespace cannot tell that we are alive.
            idle = self._idle[limits].pop()
            if all(folder.exists() for folder in idle.folders):
                return idle
        name = f"{_PREFIX}{self._pid}-{secrets.token_hex(4)}"
        try:
            cgroup = Cgroup(self._parents[0] / name, self._parents[1] / name)
            cgroup.limit(limits)
        except OSError:
            return None
        return cgroup

    def give_back(self, cgroup: Cgroup, limits: Limits) -> None:
        self._idle.setdefault(limits, []).append(cgroup)

    def _sweep(self, leaving: bool = False) -> None:
        """Remove the cgroups of processes that are gone. The kernel refuses any that is in use."""
        for parent in set(self._parents or ()):
            for folder in parent.glob(f"{_PREFIX}*-*"):
                owner = folder.name.split("-")[1]
                if (leaving and owner == str(os.getpid())) or not Path("/proc", owner).exists():
                    with suppress(OSError):
                        folder.rmdir()


# Running sandboxes.

_NOBODY = 65534
_OTHER_USERS = 1_900_000_000
"""A sandbox's users other than root start at this id on the host, above those that systems hand out."""


def _may_map_users() -> bool:
    """Tell whether we are the machine's own root, which alone can give a namespace any ids."""
    return os.geteuid() == 0 and Path("/proc/self/uid_map").read_text().split() == ["0", "0", str(2**32 - 1)]


class NativeBackend:
    def __init__(self) -> None:
        self._bwrap = find_bubblewrap()
        self._store, self._scratch = Store.current(), Scratch.current()
        self._cgroups, self._cores = Cgroups(), Cores()
        self.has_users = _may_map_users()
        self._device_mounts = _stand_in_devices(self._scratch)

    def start(self, image: Image, limits: Limits, *, network: bool = False) -> GuestSandbox:
        with self._scratch.mounting(self._store, image) as mounted:
            sandbox = self._start(mounted.folders, image, limits, network)
        sandbox.mounted = mounted
        return sandbox

    def _start(self, layers: list[Path], image: Image, limits: Limits, network: bool) -> GuestSandbox:
        relay = new_relay(network)
        try:
            with ExitStack() as cleanup:
                folder = self._scratch.new_folder()
                cleanup.callback(remove_tree, folder)
                if cgroup := self._cgroups.take(limits):
                    cleanup.callback(self._cgroups.give_back, cgroup, limits)
                cores = cleanup.enter_context(self._cores.take(os.sched_getaffinity(0), limits))
                command = self._command(image, layers, folder, cores)
                channel = _Process(command, folder, cgroup, cores, image, self.has_users)
                channel.cleanup = cleanup.pop_all()
        except OSError as error:
            raise SandboxError(
                f"The sandbox did not start: {error}. Try fewer at once, or run `repairgym doctor`."
            ) from error
        return GuestSandbox(channel, image, limits, relay)

    def _command(self, image: Image, layers: list[Path], folder: Path, cores: tuple[int, ...]) -> list[str]:
        upper, work = f"{folder}/upper", f"{folder}/work"
        os.mkdir(upper, 0o755)
        os.mkdir(work)
        return [
            *(self._bwrap, "--unshare-user", "--unshare-pid", "--unshare-ipc", "--unshare-uts"),
            "--unshare-net",
            *("--cap-drop", "ALL", "--uid", "0", "--gid", "0"),
            *(x for name in capabilities_of(image, self) for x in ("--cap-add", name)),
            *("--as-pid-1", "--hostname", HOSTNAME, "--chdir", "/"),
            *(argument for layer in layers for argument in ("--overlay-src", str(layer))),
            *("--overlay", upper, work, "/", "--ro-bind", upper, WRITABLE_LAYER),
            # Read-only, because host root could otherwise change the modes of the host's /proc.
            *("--proc", "/proc", "--remount-ro", "/proc"),
            *(x for path, file in core_files(cores, folder).items() for x in ("--ro-bind", str(file), path)),
            *("--dev", "/dev", *self._device_mounts),
            *(
                "--perms",
                "1777",
                "--size",
                str(SHARED_MEMORY_BYTES),
                "--tmpfs",
                "/dev/shm",
                "--remount-ro",
                "/dev",
            ),
            *GUEST_COMMAND,
        ]


def _stand_in_devices(scratch: Scratch) -> list[str]:
    """Give host root copies of the devices that it does not own. It could chmod the real /dev/null."""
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

    def __init__(
        self,
        command: list[str],
        folder: Path,
        cgroup: Cgroup | None,
        cores: tuple[int, ...],
        image: Image,
        may_map_users: bool,
    ) -> None:
        self.cleanup = ExitStack()
        self._cgroup, self._log = cgroup, folder / "log"
        self._oom_kills = cgroup.oom_kills() if cgroup else 0
        self.socket, theirs = socket.socketpair()
        self.settings = GuestSettings(own_user_namespace=True, cores=cores)
        with ExitStack() as ours, ExitStack() as handed_over:
            handed_over.enter_context(theirs)
            fds: tuple[int, ...] = ()
            if cgroup:
                joining, counter = cgroup.open_for_joining(), os.open(cgroup.oom_counter, os.O_RDONLY)
                self.settings = GuestSettings(True, joining, counter, cores)
                fds = (*joining, counter)
            for fd in fds:
                handed_over.callback(os.close, fd)

            def pipe(option: str, theirs: int) -> BinaryIO:
                """Give bubblewrap one end of a new pipe, and return the other."""
                ends = os.pipe()
                handed_over.callback(os.close, ends[theirs])
                options.append((option, ends[theirs]))
                return ours.enter_context(open(ends[1 - theirs], "rb" if theirs else "wb", buffering=0))

            options: list[tuple[str, int]] = []
            # bubblewrap forbids further namespaces by nesting ours, where it then could not be given ids, and
            # its capabilities would not cover its network. So for a container a filter does that.
            is_container, has_users = WORKDIR in dict(image.env), may_map_users and wants_users(image)
            for rules in (guest_filter(), namespace_filter()) if is_container else (guest_filter(),):
                with pipe("--add-seccomp-fd", 0) as file:  # A filter is far smaller than a pipe's buffer.
                    file.write(rules)
            mapping = (pipe("--info-fd", 1), pipe("--userns-block-fd", 0)) if has_users else None
            given = [x for option, fd in options for x in (option, str(fd))]
            log = handed_over.enter_context(self._log.open("wb", buffering=0))
            self._process = subprocess.Popen(
                [command[0], *given, *["--disable-userns"] * (not is_container), *command[1:]],
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=log,
                env={},
                pass_fds=(*fds, *(fd for _, fd in options)),
                start_new_session=True,
            )
            handed_over.close()
            if mapping:
                self._map_users(*mapping)

    def _map_users(self, info: BinaryIO, waiting: BinaryIO) -> None:
        """Give the new namespace its ids. If that fails, bubblewrap does too, and its message says why."""
        with suppress(OSError, ValueError):
            child = json.load(info)["child-pid"]
            for name in ("uid_map", "gid_map"):
                Path(f"/proc/{child}/{name}").write_text(f"0 0 1\n1 {_OTHER_USERS + 1} {_NOBODY + 1}\n")
            waiting.write(b"\n")

    def output(self) -> io.RawIOBase:
        return _Output(self.socket, self._await_guest)

    def _await_guest(self) -> None:
        """Wait for the guest's first output. Until then, bubblewrap's death need not close the socket."""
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
                # A child that bubblewrap had only just forked would wait for it for ever.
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
