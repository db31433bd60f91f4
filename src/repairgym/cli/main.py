"""The `repairgym` command. Exit status: 0 done, 1 some work ended in an error, 2 bad input."""

import os
import signal
import sys

import typer

from repairgym.cli import demo, display, episodes, housekeeping
from repairgym.errors import InputError, RepairGymError


def _group(summary: str) -> typer.Typer:
    return typer.Typer(
        help=summary,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
    )


app = _group("The gym where language-model agents learn to repair real software.")
app.command()(housekeeping.doctor)
app.command()(demo.demo)
app.command()(episodes.build)
app.command("eval")(episodes.evaluate)
app.command()(episodes.rollout)
app.command()(episodes.export)
app.command()(episodes.train)

tasks = _group("Look at tasks.")
tasks.command("list")(housekeeping.list_tasks)
tasks.command("show")(housekeeping.show_task)
app.add_typer(tasks, name="tasks")

images = _group("Look after the image store.")
images.command("list")(housekeeping.list_images)
images.command("prune")(housekeeping.prune_images)
app.add_typer(images, name="images")


def main() -> None:
    display.show_log()
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # They would print over ours.
    # A scheduler's SIGTERM stops a run as cleanly as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app()
    except RepairGymError as error:
        display.say(f"Error: {error}", "red")
        sys.exit(2 if isinstance(error, InputError) else 1)
