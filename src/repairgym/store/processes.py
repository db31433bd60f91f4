"""Ties the host's programs and temporary resources to the life of this process, and counts its CPUs."""

import atexit
import math
import os
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

_SECONDS_TO_STOP = 15
_exit_steps: list[Callable[[], object]] = []

# The watcher's read returns once our end of the pipe closes. It is forked twice, so that the
# program has no child that it did not start, and would wait for.
_DIE_WITH_PARENT = """exec 3<&0 </dev/null
( { read -r _ <&3; kill -KILL 0; } >/dev/null 2>&1 & )
exec "$@" 3<&-"""


def on_exit(step: Callable[[], object]) -> None:
    _exit_steps.append(step)


@atexit.register
def tidy_up() -> None:
    """Run the `on_exit` steps. A worker about to be killed calls this early, and then starts no sandbox."""
    while _exit_steps:
        _exit_steps.pop()()


def run_subprocess(
    command: Sequence[str], folder: str | Path, env: Mapping[str, str] | None = None, *, umask: int = -1
) -> "subprocess.CompletedProcess[bytes]":
    """Run a program that may wait on the network. It ends, with all that it starts, when this process does.

    It has no input or terminal, and `env` is added to our own variables.
    """
    theirs, ours = os.pipe()
    try:
        return subprocess.run(
            ["/bin/sh", "-c", _DIE_WITH_PARENT, "sh", *command],
            cwd=folder,
            env={**os.environ, **(env or {})},
            umask=umask,
            stdin=theirs,
            capture_output=True,
            start_new_session=True,  # The watcher kills its whole process group.
            check=False,
        )
    finally:
        os.close(theirs)
        os.close(ours)


@contextmanager
def start_subprocess(
    command: Sequence[str], env: Mapping[str, str], log: Path
) -> Iterator["subprocess.Popen[bytes]"]:
    """Keep a server running meanwhile, with only these variables. It too ends when this process does.

    At the end it is asked to stop, and then killed with all that it started.
    """
    theirs, ours = os.pipe()
    with open(ours, "wb") as lifeline, open(theirs, "rb") as watched, log.open("wb") as output:
        process = subprocess.Popen(
            ["/bin/sh", "-c", _DIE_WITH_PARENT, "sh", *command],
            env=env,
            stdin=watched,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            yield process
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(_SECONDS_TO_STOP)
            lifeline.close()
            process.kill()
            process.wait()


def usable_cpus(root: Path = Path("/")) -> int:
    """Count the CPUs that this process may use, under its affinity and the quotas of its cgroups."""
    counts = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, own = line.split(":", 2)
            if controllers and "cpu" not in controllers.split(","):
                continue
            names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            # A parent's quota binds too, and a container may see its own cgroup as the root.
            for group in (Path(own), *Path(own).parents):
                folder = root / "sys/fs/cgroup" / controllers / group.relative_to("/")
                with suppress(OSError, ValueError):  # Without a quota, the file says `max` or -1.
                    quota, period = (int(x) for name in names for x in (folder / name).read_text().split())
                    counts += [math.ceil(quota / period)] if quota > 0 else []
    return min(counts)
