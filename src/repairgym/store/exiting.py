"""What a process removes from its machine when it ends. A worker that is about to be killed does so early."""

import atexit
from collections.abc import Callable

_steps: list[Callable[[], object]] = []


def on_exit(step: Callable[[], object]) -> None:
    _steps.append(step)


@atexit.register
def tidy_up() -> None:
    """The process must start no sandbox afterwards."""
    while _steps:
        _steps.pop()()
