"""Ties the host's programs and temporary resources to the life of this process."""

import atexit
import os
import subprocess
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

# What a process removes from its machine when it ends. A worker that is about to be killed does so early.


_steps: list[Callable[[], object]] = []


def on_exit(step: Callable[[], object]) -> None:
    _steps.append(step)


@atexit.register
def tidy_up() -> None:
    """The process must start no sandbox afterwards."""
    while _steps:
        _steps.pop()()


# Running a program of the host so that it, and all that it starts, ends when this process does.


# The watcher's read returns once our end of the pipe closes. It is forked twice, so that the
# program has no child that it did not start, and would wait for.
_SCRIPT = """exec 3<&0 </dev/null
( { read -r _ <&3; kill -KILL 0; } >/dev/null 2>&1 & )
exec "$@" 3<&-"""


def run_subprocess(
    command: Sequence[str], folder: str | Path, env: Mapping[str, str] | None = None, *, umask: int = -1
) -> "subprocess.CompletedProcess[bytes]":
    """For programs that wait on the network. It has no input or terminal, and `env` is added to ours."""
    theirs, ours = os.pipe()
    try:
        return subprocess.run(
            ["/bin/sh", "-c", _SCRIPT, "sh", *command],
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
