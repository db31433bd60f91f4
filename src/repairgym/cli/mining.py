"""`mine`."""

import typer

app = typer.Typer()
