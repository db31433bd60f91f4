"""The commands that look at the machine, the tasks and the store."""

import json
from dataclasses import asdict
from typing import Annotated

import typer

import repairgym
from repairgym.cli import display, options


def doctor() -> None:
    """Say what works on this machine, and how to fix what does not."""
    checks = repairgym.doctor()
    display.table(("part", "", "detail"), [(x.name, "ok" if x.ok else "no", x.detail) for x in checks])
    works = {check.name for check in checks if check.ok}
    if "store" not in works or not works & {"native", "docker"}:
        display.say("Episodes cannot run yet: they need the store and one backend.", "red")
        raise typer.Exit(1)
    display.say("Episodes can run. Try `repairgym demo`.")


def list_tasks(
    tasks: options.Tasks,
    split: options.Split = None,
    ids: options.Ids = None,
    limit: options.Limit = None,
    shard: options.Shard = None,
) -> None:
    """List tasks, each with the first line of its issue."""
    selected = options.select_tasks(tasks, split, ids, limit, shard)
    titles = [(x.instance_id, x.problem_statement.strip().partition("\n")[0].strip()[:100]) for x in selected]
    display.table(("task", "issue"), titles)


def show_task(
    tasks: options.Tasks,
    instance_id: Annotated[str, typer.Argument(metavar="ID")],
    split: options.Split = None,
) -> None:
    """Print one task's row as JSON."""
    [task] = options.select_tasks(tasks, split, [instance_id], None, None)
    print(json.dumps(task.model_dump(mode="json", exclude_none=True, fallback=str), indent=2))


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


def prune_images(
    tags: Annotated[
        list[str] | None, typer.Argument(metavar="[IMAGE]...", help="Remove these first.")
    ] = None,
) -> None:
    """Remove the layers that no image uses."""
    print(f"Freed {display.megabytes(repairgym.prune_images(tags or ()))}.")
