"""Defines `repairgym build` and `repairgym images`."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import repairgym
from repairgym.cli import options
from repairgym.errors import InputError

if TYPE_CHECKING:
    from repairgym.images.built import ImageResult


def build(
    tasks: options.Tasks,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON for each task.")] = False,
    policy: Annotated[
        str | None,
        typer.Option(help="A policy that proposes recipes where none is inferred.", metavar="SPEC"),
    ] = None,
    base_url: options.BaseUrl = None,
    *,
    machine: options.Machine,
    choice: options.BuildChoice,
) -> None:
    """Build the tasks' images."""
    build_with_progress(choice.load(tasks), as_json, policy=policy, base_url=base_url, **vars(machine))


def build_with_progress(tasks: "Sequence[repairgym.Task]", as_json: bool, **settings: Any) -> None:
    with options.progress("Building", len(tasks)) as advance:

        def report(result: "ImageResult") -> None:
            advance(f"{result.instance_id}: {result.image or 'failed'}")
            if as_json and result.image:
                print(json.dumps({"instance_id": result.instance_id, "image": result.image}), flush=True)

        repairgym.build(tasks, on_result=report, **settings)


def list_images(
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with each locked recipe.")] = False,
) -> None:
    """List the store's images and the disk space that they take."""
    listing = repairgym.list_images()
    if as_json:
        print(json.dumps(asdict(listing), indent=2, default=lambda recipe: recipe.model_dump(mode="json")))
        return
    size = options.megabytes
    rows = [(x.tag, x.source, size(x.own_bytes), size(x.shared_bytes)) for x in listing.images]
    options.table(("image", "source", "own", "shared"), rows)
    print(f"{size(listing.total_bytes)} on disk, {size(listing.unused_bytes)} of it in unused layers.")


def pull(
    source: Annotated[
        str, typer.Argument(metavar="TASKS|IMAGE", help="A task file, hf:NAME, or the name of one image.")
    ],
    *,
    machine: options.Machine,
    choice: options.TaskChoice,
) -> None:
    """Bring the tasks' published images into the store, with their leaks removed. Needs no Docker."""
    from repairgym.images.published import names_an_image

    tasks = None if names_an_image(source) else choice.load(source)
    total = sum(1 for task in tasks if task.published_image) if tasks else 1
    with options.progress("Pulling", total) as advance:
        tags = repairgym.pull_images(
            tasks or source,
            on_result=lambda result: advance(f"{result.instance_id}: {result.image or 'failed'}"),
            **vars(machine),
        )
    options.table(("name", "image"), tags.items())


def save(
    tasks: options.Tasks,
    out: Annotated[Path, typer.Option(help="The file to write, such as images.tar.", metavar="FILE")],
    overwrite: options.Overwrite = False,
    *,
    choice: options.BuildChoice,
) -> None:
    """Write the built tasks' images to one file, for `images load`."""
    tags = repairgym.save_images(choice.load(tasks), out=out, overwrite=overwrite)
    print(f"Saved the images of {len(tags)} tasks in {options.megabytes(out.expanduser().stat().st_size)}.")


def push(
    tasks: options.Tasks,
    repository: Annotated[str, typer.Argument(metavar="REGISTRY/NAME", help="A repository, without a tag.")],
    *,
    choice: options.BuildChoice,
) -> None:
    """Push the built tasks' images to a registry, for `images load` or any container runtime."""
    chosen = choice.load(tasks)
    with options.progress("Pushing", len(chosen)) as advance:
        names = repairgym.push_images(
            chosen, repository, on_result=lambda result: advance(result.instance_id)
        )
    options.table(("task", "image"), names.items())


def load(
    source: Annotated[
        str, typer.Argument(metavar="FILE|REGISTRY/NAME", help="What `images save` or `images push` wrote.")
    ],
    tasks: Annotated[str | None, typer.Option(help=f"Only their images. {options.TASKS}")] = None,
    *,
    choice: options.BuildChoice,
) -> None:
    """Bring saved or pushed images into the store, so that their tasks need no build."""
    if tasks is None and choice != options.BuildChoice():
        raise InputError("These flags choose among tasks. Name the tasks with --tasks.")
    print(f"Loaded {len(repairgym.load_images(source, tasks=choice.load(tasks) if tasks else None))} images.")


def prune(
    images: Annotated[
        list[str] | None, typer.Argument(metavar="[IMAGE]...", help="Remove these first: tags, or sources.")
    ] = None,
) -> None:
    """Remove what no image uses, and the unpacked layers."""
    print(f"Freed {options.megabytes(repairgym.prune_images(images or ()))}.")
