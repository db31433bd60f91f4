"""Runs commands, and keeps watch over what they leave running."""

import _signal  # type: ignore[import-not-found]
import posix
import select
import time

from . import files, wire
from .streams import Listener
from .watchdog import Watchdog, others

_TICK, _IDLE_TICK = 0.05, 0.25
_SECONDS_TO_GET_READY = 10
_LEAST_PAUSE, _MOST_CREDIT = 1.0, 100.0


class Output:
    """The start and end of a stream of any length."""

    def __init__(self, most: int) -> None:
        self._head_size, self._tail_size = most - most // 2, most // 2
        self.head = self.tail = b""
        self.omitted = 0

    def add(self, chunk: bytes) -> None:
        room = self._head_size - len(self.head)
        self.head += chunk[:room]
        self.tail += chunk[room:]
        excess = max(0, len(self.tail) - self._tail_size)
        self.tail = self.tail[excess:]
        self.omitted += excess


def _read_ready(fd: int) -> bytes | None:
    """What can be read now: None if nothing, and empty at the end."""
    try:
        return posix.read(fd, 1 << 16)
    except BlockingIOError:
        return None


class Pauses:
    """Notices that the sandbox, or a process in it, stands still while a command runs."""

    def __init__(self) -> None:
        self._since = self._idle_clock()
        self._frozen = self._stopped = 0.0

    @staticmethod
    def _idle_clock() -> float:
        return time.monotonic() - time.process_time()

    def credit(self, has_stopped_process: bool) -> float:
        """The seconds since the last call for which the guest was held. The host waits only so long."""
        gap, self._since = self._idle_clock() - self._since, self._idle_clock()
        self._stopped += gap * has_stopped_process
        credit = min(gap, _MOST_CREDIT - self._frozen) if gap >= _LEAST_PAUSE else 0
        self._frozen += credit
        return credit

    def leave_note(self) -> None:
        if self._frozen or self._stopped >= _LEAST_PAUSE:
            try:  # noqa: SIM105 - the guest has no contextlib.
                files.write(wire.RUN_DIR.encode() + b"/paused", b"")
            except OSError:
                pass


class Shell:
    def __init__(self, env: dict[bytes, bytes], watchdog: Watchdog, relay: Listener | None) -> None:
        self._env, self._watchdog, self._relay = env, watchdog, relay
        self._root = env.get(wire.WORKDIR.encode(), wire.REPO_ROOT.encode())
        self._exit_codes: dict[int, int] = {}
        self._background_pipes: list[int] = []
        self._has_children = False
        self._ahead: tuple[bytes, int, int, int] | None = None
        """The command that was started ahead, its process, its output, and the pipe that it waits on."""
        self._child_ended, wake = posix.pipe2(posix.O_NONBLOCK | posix.O_CLOEXEC)
        _signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        _signal.signal(_signal.SIGCHLD, lambda *_: None)
        # From inside its namespace, PID 1 only gets the signals that it handles.
        _signal.signal(_signal.SIGINT, _signal.SIG_DFL)

    def enter_repository(self) -> None:
        """Looked up each time, because a command may have replaced or removed the folder."""
        try:
            posix.chdir(self._root)
        except OSError:
            posix.chdir(b"/")
            try:
                files.make_folder(self._root)
                posix.chdir(self._root)
            except OSError:
                pass

    def run(
        self, command: bytes, timeout: float, most: int, env: dict[bytes, bytes]
    ) -> tuple[int, bytes, Output]:
        """The exit code, the limit that stopped the command if any, and its output."""
        resumed = self._resume(None if env else command) if self._ahead else None
        earlier = others() if self._has_children and not resumed else set()
        self._watchdog.out_of_memory()
        pauses = Pauses()
        pid, pipe = resumed or self._spawn(command, env)
        output, stopped_by = Output(most), b""
        poller = select.poll()
        poller.register(0, select.POLLRDHUP)
        poller.register(pipe, select.POLLIN)
        poller.register(self._child_ended, select.POLLIN)
        if relay := self._relay:
            poller.register(relay.port, select.POLLIN)
        deadline, next_check = time.monotonic() + timeout, time.monotonic() + _TICK
        while pid not in self._exit_codes and not stopped_by:
            # While connections are open, the host does the waiting.
            wait = 0 if relay and relay.streams.open else min(deadline, next_check) - time.monotonic()
            ready = poller.poll(max(0, wait) * 1000)
            # This comes first, since at a limit on processor time the kernel's next tick kills the guest.
            self._watchdog.leave_if_restricted()
            for fd, _ in ready:
                if fd == 0:
                    posix._exit(0)  # The host is gone.
                elif fd == self._child_ended:
                    self._reap()
                elif fd != pipe:
                    continue
                elif chunk := _read_ready(pipe):
                    output.add(chunk)
                elif chunk is not None:
                    poller.unregister(pipe)
            if relay and not relay.take_turn():
                deadline = -_MOST_CREDIT
            deadline += pauses.credit(self._watchdog.saw_stopped_process)
            if pid not in self._exit_codes and (now := time.monotonic()) >= min(deadline, next_check):
                stopped_by = b"time" if now >= deadline else self._watchdog.exceeded()
                next_check = time.monotonic() + _TICK
        if self._exit_codes.get(pid) in (-_signal.SIGXFSZ, 128 + _signal.SIGXFSZ):
            self._watchdog.measure_disk_next_time()
        stopped_by = stopped_by or self._watchdog.exceeded()
        if stopped_by:
            self._kill(spare=earlier if stopped_by == b"time" else set())
        self._finish_reading(pipe, output)
        pauses.leave_note()
        exit_code = self._exit_codes.get(pid, -_signal.SIGKILL)
        self._exit_codes.clear()
        return (128 - exit_code if exit_code < 0 else exit_code), stopped_by, output

    def start_ahead(self, command: bytes) -> None:
        """Start the sandbox's first command, as the host's `HeadStart` describes."""
        (waiting, go), (ready, working) = posix.pipe(), posix.pipe()
        self._ahead = (
            command,
            *self._spawn(command, {b"SANDBOX_HEAD_START": b"1"}, {0: waiting, 3: working}),
            go,
        )
        posix.close(waiting)
        posix.close(working)
        if not (select.select([ready], [], [], _SECONDS_TO_GET_READY)[0] and posix.read(ready, 1)):
            self._resume(None)
        posix.close(ready)

    def _resume(self, wanted: bytes | None) -> tuple[int, int] | None:
        """Let the waiting command go on if it is the one `wanted` and still lives, and otherwise end it."""
        assert self._ahead
        (command, pid, pipe, go), self._ahead = self._ahead, None
        self._reap()
        if not (is_wanted := command == wanted and pid in others()):
            self._kill(spare=set())
            posix.close(pipe)
        posix.close(go)
        return (pid, pipe) if is_wanted else None

    def wait_for_host(self) -> None:
        """Return once there is a request, policing background jobs meanwhile."""
        while self._has_children and not select.select([0], [], [], _IDLE_TICK)[0]:
            self._watchdog.leave_if_restricted()
            self._reap()
            self._exit_codes.clear()
            if self._watchdog.exceeded():
                self._kill(spare=set())
            self._drain_background()

    def _spawn(
        self, command: bytes, env: dict[bytes, bytes], descriptors: dict[int, int] | None = None
    ) -> tuple[int, int]:
        self.enter_repository()
        pipe, sink = posix.pipe()
        try:
            pid = posix.posix_spawn(
                b"/bin/bash",
                [b"bash", b"-c", b"--", command],
                self._env | env,
                file_actions=[
                    (posix.POSIX_SPAWN_OPEN, 0, b"/dev/null", posix.O_RDONLY, 0),
                    (posix.POSIX_SPAWN_DUP2, sink, 1),
                    (posix.POSIX_SPAWN_DUP2, sink, 2),
                    *((posix.POSIX_SPAWN_DUP2, ours, theirs) for theirs, ours in (descriptors or {}).items()),
                ],
                setpgroup=0,
                setsigdef=(_signal.SIGPIPE, _signal.SIGXFSZ),
            )
        except BaseException:
            posix.close(pipe)
            raise
        finally:
            posix.close(sink)
        posix.set_blocking(pipe, False)
        self._exit_codes.pop(pid, None)
        self._has_children = True
        return pid, pipe

    def _finish_reading(self, pipe: int, output: Output) -> None:
        # Bounded, since a background job may write for ever; a pipe holds no more than this.
        for _ in range(16):
            if not (chunk := _read_ready(pipe)):
                break
            output.add(chunk)
        # Kept open while a background job holds the other end, or its next print would kill it.
        self._background_pipes.append(pipe)
        self._drain_background()

    def _drain_background(self) -> None:
        for pipe in list(self._background_pipes):
            if _read_ready(pipe) == b"":
                self._background_pipes.remove(pipe)
                posix.close(pipe)

    def _reap(self) -> None:
        _read_ready(self._child_ended)
        try:
            while (ended := posix.waitpid(-1, posix.WNOHANG))[0]:
                self._exit_codes[ended[0]] = posix.waitstatus_to_exitcode(ended[1])
        except ChildProcessError:
            self._has_children = False

    def _kill(self, spare: set[int]) -> None:
        give_up = time.monotonic() + 5
        for attempt in range(1 << 20):
            self._reap()
            victims = others() - spare
            if not victims or time.monotonic() > give_up:
                return
            # Something that forks faster than we can list it only yields to killing all at once.
            for pid in victims if spare and attempt < 100 else [-1]:
                try:  # noqa: SIM105
                    posix.kill(pid, _signal.SIGKILL)
                except ProcessLookupError:
                    pass
            time.sleep(0.002)
