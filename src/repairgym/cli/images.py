"""`repairgym images`."""

import json
from dataclasses import asdict
from typing import Annotated

import typer

import repairgym
from repairgym.cli import display, options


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


def pull(
    source: Annotated[
        str, typer.Argument(metavar="TASKS|IMAGE", help="A task file, hf:NAME, or the name of one image.")
    ],
    backend: options.Backend = "auto",
    workers: options.Workers = None,
    *,
    choice: options.TaskChoice,
) -> None:
    """Bring the tasks' published images into the store, with their leaks removed. Needs no Docker."""
    from repairgym.images.pulling import names_an_image

    tasks = None if names_an_image(source) else choice.load(source)
    total = sum(1 for task in tasks if task.published_image) if tasks else 1
    with display.progress("Pulling", total) as advance:
        tags = repairgym.pull_images(
            tasks or source,
            backend=backend,
            workers=workers,
            on_result=lambda result: advance(f"{result.instance_id}: {result.image or 'failed'}"),
        )
    display.table(("name", "image"), tags.items())


def prune(
    images: Annotated[
        list[str] | None, typer.Argument(metavar="[IMAGE]...", help="Remove these first: tags, or sources.")
    ] = None,
) -> None:
    """Remove the layers that no image uses."""
    print(f"Freed {display.megabytes(repairgym.prune_images(images or ()))}.")
