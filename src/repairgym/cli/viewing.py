"""`repairgym view`."""

from pathlib import Path
from typing import Annotated

import typer

import repairgym
from repairgym.cli import display


def view(
    run: Annotated[Path, typer.Argument(metavar="DIR", help="The --out folder of rollout, train or eval.")],
    out: Annotated[Path | None, typer.Option(help="The page to write; by default DIR/report.html.")] = None,
) -> None:
    """Write a run as one HTML page, which needs no server or network."""
    page = repairgym.view(run, out=out)
    display.say(f"Wrote {display.megabytes(page.stat().st_size)}. Open it in a browser:")
    print(page.as_uri())
