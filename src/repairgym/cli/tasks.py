"""`repairgym tasks`."""

import json
from pathlib import Path
from typing import Annotated

import typer

import repairgym
from repairgym.cli import display, options

app = options.group("Look at tasks, rate their difficulty, and convert them.")


@app.command("list")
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


@app.command("show")
def show_task(
    tasks: options.Tasks,
    instance_id: Annotated[str, typer.Argument(metavar="ID")],
    split: options.Split = None,
) -> None:
    """Print one task's row as JSON."""
    from repairgym.datasets.tasks import plain_value  # Other commands start faster without it.

    [task] = options.select_tasks(tasks, split, [instance_id], None, None)
    print(json.dumps(task.model_dump(exclude_none=True), indent=2, default=plain_value))


@app.command("rate")
def rate_tasks(
    tasks: options.Tasks,
    out: Annotated[Path, typer.Option(help="The JSON Lines file to write.")],
    run: Annotated[
        list[Path] | None, typer.Option(help="A rollout's folder; repeat it to pool several.", metavar="DIR")
    ] = None,
    min_rate: Annotated[
        float | None, typer.Option(help="Drop tasks resolved less often, from 0 to 1.")
    ] = None,
    max_rate: Annotated[
        float | None, typer.Option(help="Drop tasks resolved more often, from 0 to 1.")
    ] = None,
    min_episodes: Annotated[int | None, typer.Option(help="Drop tasks with fewer episodes.", min=1)] = None,
    split: options.Split = None,
    ids: options.Ids = None,
    limit: options.Limit = None,
    shard: options.Shard = None,
) -> None:
    """Attach each task's resolve rate from rollouts, and filter by it."""
    selected = options.select_tasks(tasks, split, ids, limit, shard)
    kept = repairgym.rate_tasks(
        selected, run or (), min_rate=min_rate, max_rate=max_rate, min_episodes=min_episodes, out=out
    )
    rates = [task.resolve_rate for task in kept if task.resolve_rate is not None]
    never, always = rates.count(0), rates.count(1)
    display.say(
        f"Wrote {len(kept)} of {len(selected)} tasks to {out}: "
        f"{never} never resolved, {len(rates) - never - always} sometimes, {always} always."
    )


@app.command("convert")
def convert_tasks(
    tasks: options.Tasks,
    format: Annotated[
        str,
        typer.Option(help="swebench (5.x rows), harbor (a folder a task), verl (Parquet rows) or repairgym."),
    ],
    out: Annotated[Path, typer.Option(help="The file to write, or for harbor a folder.")],
    backend: options.Backend = "auto",
    workers: options.Workers = None,
    split: options.Split = None,
    ids: options.Ids = None,
    limit: options.Limit = None,
    shard: options.Shard = None,
    rebuild: options.Rebuild = False,
    repos: options.Repos = None,
) -> None:
    """Write tasks for another harness, with the images that they need loaded into Docker."""
    selected = options.select_tasks(tasks, split, ids, limit, shard, rebuild, repos)
    with display.progress("Converting", len(selected)) as advance:

        def report(task: "repairgym.Task", error: Exception | None) -> None:
            advance(f"{task.instance_id}: {'failed' if error else 'converted'}")

        count = repairgym.convert_tasks(
            selected, format=format, out=out, backend=backend, workers=workers, on_result=report
        )
    display.say(f"Wrote {count} tasks to {out}.")
