"""`repairgym images`."""

import json
from dataclasses import asdict
from typing import Annotated

import typer

import repairgym
from repairgym.cli import display, options

app = options.group("Look after the image store.")


@app.command("list")
def list_images(
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with each locked recipe.")] = False,
) -> None:
    """List the store's images and the disk space that they take."""
    listing = repairgym.list_images()
    if as_json:
        print(json.dumps(asdict(listing), indent=2, default=lambda recipe: recipe.model_dump(mode="json")))
        return
    size = display.megabytes
    rows = [(x.tag, x.source, size(x.own_bytes), size(x.shared_bytes)) for x in listing.images]
    display.table(("image", "source", "own", "shared"), rows)
    print(f"{size(listing.total_bytes)} on disk, {size(listing.unused_bytes)} of it in unused layers.")


@app.command("prune")
def prune_images(
    tags: Annotated[
        list[str] | None, typer.Argument(metavar="[IMAGE]...", help="Remove these first.")
    ] = None,
) -> None:
    """Remove the layers that no image uses."""
    print(f"Freed {display.megabytes(repairgym.prune_images(tags or ()))}.")
