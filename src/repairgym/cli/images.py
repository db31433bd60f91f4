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


@app.command("pull")
def pull_images(
    source: Annotated[
        str, typer.Argument(metavar="TASKS|IMAGE", help="A task file, hf:NAME, or the name of one image.")
    ],
    split: options.Split = None,
    ids: options.Ids = None,
    limit: options.Limit = None,
    shard: options.Shard = None,
    backend: options.Backend = "auto",
    workers: options.Workers = None,
) -> None:
    """Bring the tasks' published images into the store, with their leaks removed. Needs no Docker."""
    from repairgym.images import pulling

    tasks = None if pulling.names_an_image(source) else options.select_tasks(source, split, ids, limit, shard)
    total = sum(1 for task in tasks if task.published_image) if tasks else 1
    with display.progress("Pulling", total) as advance:

        def report(name: str, result: str | repairgym.RepairGymError) -> None:
            advance(f"{name}: {result if isinstance(result, str) else 'failed'}")

        tags = pulling.pull_images(tasks or source, backend=backend, workers=workers, on_result=report)
    display.table(("name", "image"), tags.items())


@app.command("prune")
def prune_images(
    tags: Annotated[
        list[str] | None, typer.Argument(metavar="[IMAGE]...", help="Remove these first: tags, or sources.")
    ] = None,
) -> None:
    """Remove the layers that no image uses."""
    print(f"Freed {display.megabytes(repairgym.prune_images(tags or ()))}.")
