"""Makes a sandbox act as the container that Harbor expects, from an event loop. It needs no Harbor.

A sandbox runs one command at a time, cannot cancel it, joins its two streams, and carries the relay's traffic
only meanwhile. So each of Harbor's commands is a background job, and the sandbox runs short waits for it.
Other calls take their turn between two waits.
"""

import asyncio
import itertools
import logging
import re
import shlex
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import IO, NamedTuple, TypeVar

from repairgym.errors import RepairGymError, SandboxError
from repairgym.sandbox.backends import StoppableBackend
from repairgym.sandbox.guest.wire import RUN_DIR
from repairgym.sandbox.protocol import MAX_FILE_BYTES, Backend, CommandResult, Sandbox, SandboxCrashed
from repairgym.sandbox.relay import Relay, relay_of

_Result = TypeVar("_Result")

_SHORTEST_WAIT, _LONGEST_WAIT = 0.05, 1.0
_SCRIPT_SECONDS = 600
_PART_BYTES = 16 << 20
_KILLED = 137
_SAID = re.compile(r"(group|status) ([0-9]{1,9})\n")

# The job and the two copiers of its output hold the pipe `alive`, so it ends when they have, even if they are
# killed. The copiers are there because a write to /dev/stderr would empty a plain file. Past the disk limit
# the soft limit on a file's size is 0, and the command's result must still be kept.
_START = f"""
__keep() {{
  ulimit -Sf hard; ulimit -Sf {MAX_FILE_BYTES >> 10}
  command -p cat > "$__job.$1" || command -p cat > /dev/null
}}
__run() {{
  [ "$__user" ] || exec -a bash "$@"
  command -p chmod a+w /dev/fd/1 /dev/fd/2
  __usual=$(command -p id -g -- "$__user" 2> /dev/null) && __rest=--init-groups || __rest=--clear-groups
  exec /usr/bin/setpriv --reuid="$__user" --regid="${{__group:-${{__usual:-0}}}}" $__rest "$@"
}}
command -p mkfifo "$__job.alive" && exec 9<> "$__job.alive" || exit
set -m
(
  set +m
  export -n __x __command __folder __user __group
  exec 7> >(__keep out) 8> >(__keep err)
  (cd -- "$__folder" && unset OLDPWD && __run /bin/bash -c -- "$__command") >&7 2>&8 7>&- 8>&- 9>&-
  __status=$?
  ulimit -Sf hard
  echo $__status > "$__job.status"
) < /dev/null > /dev/null 2>&1 &
echo "group $!"
"""
# What the job left in the background may keep the copiers alive. They then get one short wait to catch up.
_WAIT = f"""
exec 9<> "$__job.alive" 8< "$__job.alive" 9>&-
[ -s "$__job.status" ] && __over=1 __seconds={_SHORTEST_WAIT}
read -rt $__seconds -u 8
[ $? -gt 128 ] && [ -z "$__over" ] && exit
read -r __status < "$__job.status"
echo "status ${{__status:-{_KILLED}}}"
"""


class Finished(NamedTuple):
    """A command that has ended. Each stream is cut at `MAX_FILE_BYTES`."""

    exit_code: int
    stdout: str
    stderr: str


class AsyncContainer:
    """One sandbox, which any number of tasks on one event loop may use at once."""

    def __init__(self, backend: str | Backend, log: logging.Logger) -> None:
        self._backend, self._log = StoppableBackend(backend), log
        self._thread = ThreadPoolExecutor(1, "repairgym-harbor")
        self._sandbox: Sandbox | None = None
        self._relay: Relay | None = None
        self._carrier: asyncio.Task[None] | None = None
        self._numbers = itertools.count()
        self._last_call, self._calls_under_way = time.monotonic(), 0
        self._limits_met: list[str] = []
        self._litter: list[str] = []
        self._is_closed = False
        self.failure: SandboxError | SandboxCrashed | None = None
        """What brought the sandbox down, if anything has."""

    async def start(self, make: Callable[[Backend], Sandbox], hosts: Sequence[tuple[str, int]] = ()) -> None:
        """Have `make` build and start the sandbox, and add `hosts` to the grant of its relay, if it has one.

        `close` ends every sandbox of the backend that `make` is given, so no build outlasts its trial.
        """

        def start() -> None:
            self._sandbox = make(self._backend)
            self._relay = relay_of(self._sandbox)
            if relay := self._relay:
                relay.grant = replace(relay.grant, hosts=(*relay.grant.hosts, *hosts))

        await self._call(start)
        if self._relay:
            self._carrier = asyncio.create_task(self._carry_traffic(self._relay))

    async def close(self) -> None:
        """End every process, without waiting for a call that is under way."""
        self._is_closed = True
        if self._carrier:
            self._carrier.cancel()
        self._thread.shutdown(wait=False)
        await asyncio.to_thread(self._backend.stop)

    async def narrow(self, only: tuple[str, ...] | None) -> None:
        """Close every host but those that `only` names. None opens the whole grant again."""
        if relay := self._relay:
            await self._call(lambda: relay.narrow(only))

    async def exec(self, command: str, cwd: str, env: Mapping[str, str], user: str = "") -> Finished:
        """Run `command` in a new bash, as `USER[:GROUP]` or else as root.

        Cancelling the call kills the command's process group.
        """
        job, group = self._new_name(), ""
        limits_before = len(self._limits_met)

        def wait(start: str = "", variables: Mapping[str, str] | None = None) -> Finished | None:
            nonlocal group
            # The image's BASH_ENV may have set options, or printed something.
            settings = f"set +eu; exec 2> /dev/null; __job={job} __seconds={self._wait_seconds():.3f}"
            # On a command line, the script's words could match an agent's `pkill -f`.
            script = {**(variables or {}), "__x": settings + start + _WAIT}
            said = dict(_SAID.findall(self._run('eval "$__x"', script).output))
            group = said.get("group", group)
            if group and "status" not in said:
                return None
            self._litter.append(job)
            stdout, stderr = self._text(f"{job}.out"), self._text(f"{job}.err")
            for limit in self._limits_met[limits_before:]:
                stderr += f"\nEvery process was killed, since the sandbox went past its {limit} limit.\n"
            return Finished(int(said.get("status", _KILLED)), stdout, stderr)

        def kill() -> None:
            if group:
                self._run(f"kill -KILL -- -{group}")
            self._litter.append(job)

        variables = {**env, "__command": command, "__folder": cwd}
        variables["__user"], _, variables["__group"] = user.partition(":")
        try:
            finished = await self._call(lambda: wait(_START, variables))
            while not finished:
                finished = await self._call(wait, is_new=False)
        except asyncio.CancelledError:
            if not self._is_closed:
                self._thread.submit(kill)  # It comes before any later call.
            raise
        return finished

    async def send(self, source: IO[bytes], command: str) -> None:
        """Give the rest of `source` to a shell command as its input. Raises OSError if that fails."""
        name = self._new_name()

        def send() -> None:
            try:
                for number in itertools.count():
                    self._started.write(f"{name}.{number:08}", part := source.read(_PART_BYTES))
                    if len(part) < _PART_BYTES:
                        break
                self._check(f"cat {name}.* | {{ {command}; }}")
            finally:
                self._litter.append(name)

        await self._call(send)

    async def receive(self, command: str, target: IO[bytes]) -> None:
        """Write a shell command's output to `target`. Raises OSError if the command fails."""
        name = self._new_name()

        def receive() -> None:
            try:
                self._check(f"set -o pipefail; {{ {command}; }} | split -b {_PART_BYTES} -a 3 - {name}.")
                with suppress(FileNotFoundError):
                    for letters in itertools.product("abcdefghijklmnopqrstuvwxyz", repeat=3):
                        target.write(self._started.read(f"{name}.{''.join(letters)}"))
            finally:
                self._litter.append(name)

        await self._call(receive)

    async def _carry_traffic(self, relay: Relay) -> None:
        """Keep the relay going between calls, for what runs in the background, such as a terminal's jobs."""
        with suppress(RepairGymError, OSError):  # The next call says what is wrong.
            while True:
                is_idle = not self._calls_under_way and time.monotonic() - self._last_call > _SHORTEST_WAIT
                if is_idle and relay.grant.only != ():
                    await self._call(lambda: self._run(f"sleep {self._wait_seconds():.3f}"), is_new=False)
                else:
                    await asyncio.sleep(_SHORTEST_WAIT)

    def _wait_seconds(self) -> float:
        """Waits grow during a silence, which makes it cheap and delays the next call by a small share."""
        return min(max((time.monotonic() - self._last_call) / 8, _SHORTEST_WAIT), _LONGEST_WAIT)

    async def _call(self, work: Callable[[], _Result], *, is_new: bool = True) -> _Result:
        if self._is_closed:
            raise SandboxError("The environment is stopped. Start it again.")
        if self.failure:
            raise self.failure
        self._calls_under_way += 1
        if is_new:
            self._last_call = time.monotonic()
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, work)
        except (SandboxError, SandboxCrashed) as error:
            if self._sandbox and not self._is_closed:
                self.failure = self.failure or error
            raise
        finally:
            self._calls_under_way -= 1
            if is_new:
                self._last_call = time.monotonic()

    # The rest runs on the container's thread.

    @property
    def _started(self) -> Sandbox:
        if not self._sandbox:
            raise SandboxError("The environment has not started. Start it first.")
        return self._sandbox

    def _new_name(self) -> str:
        return f"{RUN_DIR}/harbor-{next(self._numbers)}"

    def _run(self, script: str, env: Mapping[str, str] | None = None) -> CommandResult:
        litter = "".join(f"{shlex.quote(name)}.* " for name in self._litter)
        self._litter.clear()
        script = f"command -p rm -f {litter}2> /dev/null\n{script}" if litter else script
        result = self._started.run(script, timeout=_SCRIPT_SECONDS, env=env)
        if result.stopped_by:
            self._limits_met.append(result.stopped_by)
            self._log.warning(
                "The sandbox went past its %s limit, so its processes ended.", result.stopped_by
            )
        for note in itertools.chain(*self._relay.take_notes()) if self._relay else ():
            self._log.debug("%s", note)
        return result

    def _check(self, script: str) -> None:
        if (result := self._run(script)).exit_code or result.stopped_by:
            raise OSError(result.output.strip() or f"The sandbox went past its {result.stopped_by} limit.")

    def _text(self, path: str) -> str:
        try:
            return self._started.read(path).decode(errors="replace")
        except OSError:  # The job was killed before it had begun, or it removed the file.
            return ""
