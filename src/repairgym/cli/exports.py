"""`export`."""

from pathlib import Path
from typing import Annotated

import typer

import repairgym
from repairgym.cli import display


def export(
    run: Annotated[Path, typer.Argument(metavar="DIR", help="The --out folder of a rollout.")],
    out: Annotated[Path, typer.Option(help="The JSON Lines file to write.")],
    format: Annotated[str, typer.Option(help="messages: a row an episode, with its reward.")] = "messages",
) -> None:
    """Write a run as a data set."""
    display.say(f"Wrote {repairgym.export(run, format=format, out=out)} rows to {out}.")
