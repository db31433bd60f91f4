"""Defines the `repairgym` command.

Its exit status is 0 when done, 1 if some work ended in an error, 2 for bad input and 130 when stopped.
"""

import errno
import math
import os
import signal
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Annotated, NoReturn

import typer

import repairgym
from repairgym.cli import episodes, evaluation, machine, options, tasks
from repairgym.cli.evaluation import OfficialCommand
from repairgym.errors import InputError, RepairGymError

_ECHO_SECONDS = 2


def _group(summary: str, commands: Mapping[str, Callable[..., None]]) -> typer.Typer:
    group = typer.Typer(
        help=summary,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
    )
    for name, command in commands.items():
        group.command(name, cls=OfficialCommand if name == "eval" else None)(options.spread(command))
    return group


app = _group(
    "The gym where language-model agents learn to repair real software.",
    {
        "doctor": machine.doctor,
        "demo": machine.demo,
        "build": machine.build,
        "validate": tasks.validate,
        "audit": tasks.audit,
        "eval": evaluation.evaluate,
        "merge": evaluation.merge,
        "compare": evaluation.compare,
        "mine": tasks.mine,
        "synth": tasks.synth,
        "rollout": episodes.rollout,
        "replay": episodes.replay,
        "export": episodes.export,
        "select": evaluation.select,
        "train": episodes.train,
        "view": episodes.view,
    },
)
app.add_typer(
    _group(
        "Look at tasks, rate their difficulty, and convert them.",
        {"list": tasks.list_tasks, "show": tasks.show_task, "rate": tasks.rate, "convert": tasks.convert},
    ),
    name="tasks",
)
app.add_typer(
    _group(
        "Look after the image store.",
        {
            "list": machine.list_images,
            "pull": machine.pull,
            "save": machine.save,
            "push": machine.push,
            "load": machine.load,
            "prune": machine.prune,
        },
    ),
    name="images",
)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"repairgym {repairgym.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version and exit.", callback=_show_version, is_eager=True),
    ] = False,
) -> None:
    """Declare the options that come before a command's name."""


def main() -> None:
    options.show_log()
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # They would print over ours.
    _stop_on_signals()
    try:
        try:
            app()
        finally:
            if sys.stdout:
                sys.stdout.flush()  # At exit, a failure could no longer be explained.
    except RepairGymError as error:
        _fail(f"Error: {error}", 2 if isinstance(error, InputError) else 1)
    except BrokenPipeError:  # The reader has seen enough, as `head` does.
        _fail("", 1)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        place = error.filename or "The output"
        _fail(f"Error: {place} could not be written ({error.strerror}). Make room, and run this again.", 1)


def _stop_on_signals() -> None:
    """Make a scheduler's SIGTERM stop a run as cleanly as Ctrl-C does.

    Wrappers such as `timeout` deliver one signal twice, and the echo must not cut the clean-up short.
    """
    last = -math.inf

    def interrupt(*_: object) -> None:
        nonlocal last
        if time.monotonic() - last > _ECHO_SECONDS:
            last = time.monotonic()
            raise KeyboardInterrupt

    signal.signal(signal.SIGTERM, interrupt)
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:  # A shell ignores it for a background job.
        signal.signal(signal.SIGINT, interrupt)


def _fail(message: str, status: int) -> NoReturn:
    if message:
        with suppress(OSError):
            options.say(message, "red")
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:  # Python would try once more at exit, and print that it could not.
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    sys.exit(status)
