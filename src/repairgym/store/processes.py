"""Ties the host's programs and temporary resources to the life of this process."""

import atexit
import os
import subprocess
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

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
