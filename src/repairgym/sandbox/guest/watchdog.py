"""Notices when the sandbox is over a limit, with or without a cgroup behind it."""

import posix
import resource
import time

from . import files
from .wire import DISK_OVERRUN_EXIT, PROCESS_SLACK, RESTRICTED_EXIT

_OOM_COUNTERS = (b"/sys/fs/cgroup/memory.events", b"/sys/fs/cgroup/memory/memory.oom_control")
_LEAST_FREE_BYTES = 1 << 20
_PAGE = resource.getpagesize()


def others() -> set[int]:
    """Every process but the guest."""
    return {int(name) for name in posix.listdir(b"/proc") if name.isdigit()} - {1}


def _number_after(label: bytes, text: bytes) -> int:
    return int(text.partition(label)[2].split()[0]) if label in text else 0


def _proc(pid: int, name: bytes) -> bytes:
    try:
        return files.read(b"/proc/%d/%s" % (pid, name))
    except OSError:
        return b""


def _free_bytes() -> int:
    """An overlay that had no room for its work folder is mounted read-only."""
    status = posix.statvfs(b"/")
    is_stuck = status.f_flag & posix.ST_RDONLY or (status.f_files and not status.f_favail)
    return 0 if is_stuck else status.f_bavail * status.f_frsize


def _own_limits() -> list[object]:
    """The soft limit on a file's size is the watchdog's to change."""
    kinds = ("AS", "DATA", "STACK", "CPU", "NOFILE", "NPROC")
    limits = [resource.getrlimit(getattr(resource, f"RLIMIT_{kind}")) for kind in kinds]
    return [*limits, resource.getrlimit(resource.RLIMIT_FSIZE)[1]]


class Watchdog:
    def __init__(self, changes: files.Changes, memory: int, processes: int, disk: int, oom_fd: int) -> None:
        self._changes, self._memory, self._processes, self._disk = changes, memory, processes, disk
        self.oom_fd = oom_fd
        for path in _OOM_COUNTERS:
            if self.oom_fd < 0 and posix.access(path, posix.R_OK):
                self.oom_fd = posix.open(path, posix.O_RDONLY)
        self._oom_kills = 0
        self.saw_stopped_process = False
        self._saw_full_machine = False
        self.out_of_memory()
        # Without the writable layer, measuring walks the whole image. Free space still shows a large write.
        self._interval = 1.0 if changes.tracked else 60.0
        self._used, self._free, self._next_measure = 0, _free_bytes(), time.monotonic() + self._interval
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        # Above our limit for the same reason as PROCESS_SLACK.
        self._largest_file = disk + (1 << 20)
        resource.setrlimit(resource.RLIMIT_FSIZE, (self._largest_file, self._largest_file))
        self._own_limits = _own_limits()

    def leave_if_restricted(self) -> None:
        """A command may lower the guest's own resource limits, and what then fails is no fault of ours."""
        try:
            if _own_limits() == self._own_limits:
                return
        except MemoryError:
            pass
        posix._exit(RESTRICTED_EXIT)

    def limit_processes_of_user(self) -> None:
        """Only right in a user namespace of our own, where the count covers just this sandbox."""
        most = self._processes + PROCESS_SLACK
        hard = resource.getrlimit(resource.RLIMIT_NPROC)[1]
        if hard < 0 or most < hard:
            resource.setrlimit(resource.RLIMIT_NPROC, (most, most))
            self._own_limits = _own_limits()

    def note_free_space(self) -> int:
        free = _free_bytes()
        self._saw_full_machine |= free < _LEAST_FREE_BYTES
        return free

    def machine_was_full(self) -> bool:
        """At any check since the last call: a command that fails to write often removes what it wrote."""
        self.note_free_space()
        saw, self._saw_full_machine = self._saw_full_machine, False
        return saw

    def out_of_memory(self) -> bool:
        """Whether the kernel has killed a process for memory since the last call."""
        if self.oom_fd < 0:
            return False
        before = self._oom_kills
        self._oom_kills = _number_after(b"oom_kill ", posix.pread(self.oom_fd, 4096, 0))
        return self._oom_kills > before

    def exceeded(self) -> bytes:
        """The limit that is exceeded, or nothing."""
        pids = others()
        threads = resident = 0
        self.saw_stopped_process = False
        for pid in pids:
            if fields := _proc(pid, b"stat").rpartition(b")")[2].split():
                self.saw_stopped_process |= fields[0] == b"T"
                threads += int(fields[17])
                resident += int(fields[21]) * _PAGE
        if threads > self._processes:
            return b"processes"
        if self.out_of_memory() or (resident > self._memory and self._proportional(pids) > self._memory):
            return b"memory"
        return b"disk" if self.disk_grew_past_limit() else b""

    def _proportional(self, pids: set[int]) -> int:
        """Resident sizes count shared pages many times; this slower measure does not."""
        return sum(_number_after(b"Pss_Anon:", _proc(pid, b"smaps_rollup")) for pid in pids) << 10

    def measure_disk_next_time(self) -> None:
        """Space that others have freed can hide what was written here."""
        self._next_measure, self._free = 0.0, -1

    def disk_grew_past_limit(self) -> bool:
        free, now = self.note_free_space(), time.monotonic()
        # Free space is shared with others, so it only tells when measuring is worth its cost.
        within = self._used + self._free - free <= self._disk and self._used <= self._disk
        if within and (now < self._next_measure or free == self._free):
            return False
        before, self._used, self._free = self._used, self._changes.size(), free
        self._next_measure = now + max(self._interval, 20 * (time.monotonic() - now))
        if self._used > 2 * self._disk + (1 << 30):
            # Only discarding the whole sandbox gives this much back to the others.
            posix._exit(DISK_OVERRUN_EXIT)
        over = self._used > self._disk
        # While over the limit, files can be removed but not written.
        resource.setrlimit(resource.RLIMIT_FSIZE, (0 if over else self._largest_file, self._largest_file))
        return over and self._used > before
