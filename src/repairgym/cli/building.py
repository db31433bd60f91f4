"""`build`."""

import json
from collections.abc import Sequence
from typing import Annotated

import typer

import repairgym
from repairgym.cli import display, options


def build(
    tasks: options.Tasks,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON for each task.")] = False,
    backend: options.Backend = "auto",
    workers: options.Workers = None,
    split: options.Split = None,
    ids: options.Ids = None,
    limit: options.Limit = None,
    shard: options.Shard = None,
    rebuild: options.Rebuild = False,
    repos: options.Repos = None,
) -> None:
    """Build the tasks' images."""
    selected = options.select_tasks(tasks, split, ids, limit, shard, rebuild, repos)
    build_with_progress(selected, backend, workers, as_json)


def build_with_progress(
    tasks: "Sequence[repairgym.Task]", backend: str, workers: int | None, as_json: bool
) -> None:
    with display.progress("Building", len(tasks)) as advance:

        def report(task: "repairgym.Task", error: Exception | None) -> None:
            advance(f"{task.instance_id}: {'failed' if error else task.image}")
            if as_json and not error:
                print(json.dumps({"instance_id": task.instance_id, "image": task.image}), flush=True)

        repairgym.build(tasks, backend=backend, workers=workers, on_result=report)
