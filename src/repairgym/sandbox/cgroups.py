"""Kernel-enforced memory and process limits for native sandboxes, where a cgroup is ours to write."""

import os
import secrets
from contextlib import suppress
from pathlib import Path

from repairgym.sandbox.guest.wire import MEMORY_SLACK, PROCESS_SLACK
from repairgym.sandbox.protocol import Limits
from repairgym.store.exiting import on_exit

_MOUNT = Path("/sys/fs/cgroup")
_PREFIX = "repairgym-"


def _parents() -> tuple[Path, Path] | None:
    """The cgroups under which we may make ours: for memory, and for processes."""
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
        """The guest moves itself in. In version 1, `tasks` spares it a system-wide lock."""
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
