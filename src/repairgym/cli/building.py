"""`repairgym build`."""

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

import repairgym
from repairgym.cli import display, options

if TYPE_CHECKING:
    from repairgym.images.results import ImageResult


def build(
    tasks: options.Tasks,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON for each task.")] = False,
    backend: options.Backend = "auto",
    workers: options.Workers = None,
    policy: Annotated[
        str | None,
        typer.Option(help="A policy that proposes recipes where none is inferred.", metavar="SPEC"),
    ] = None,
    base_url: options.BaseUrl = None,
    *,
    choice: options.BuildChoice,
) -> None:
    """Build the tasks' images."""
    build_with_progress(choice.load(tasks), backend, workers, as_json, policy, base_url)


def build_with_progress(
    tasks: "Sequence[repairgym.Task]",
    backend: str,
    workers: int | None,
    as_json: bool,
    policy: str | None = None,
    base_url: str | None = None,
) -> None:
    with display.progress("Building", len(tasks)) as advance:

        def report(result: "ImageResult") -> None:
            advance(f"{result.instance_id}: {result.image or 'failed'}")
            if as_json and result.image:
                print(json.dumps({"instance_id": result.instance_id, "image": result.image}), flush=True)

        repairgym.build(
            tasks, backend=backend, workers=workers, policy=policy, base_url=base_url, on_result=report
        )
