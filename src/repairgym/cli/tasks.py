"""`repairgym tasks`."""

import json
from pathlib import Path
from typing import Annotated

import typer

import repairgym
from repairgym.cli import display, options


def list_tasks(
    tasks: options.Tasks,
    *,
    choice: options.TaskChoice,
) -> None:
    """List tasks, each with the first line of its problem statement."""
    selected = choice.load(tasks)
    titles = [(x.instance_id, x.problem_statement.strip().partition("\n")[0].strip()[:100]) for x in selected]
    display.table(("task", "problem statement"), titles)


def show_task(
    tasks: options.Tasks,
    instance_id: Annotated[str, typer.Argument(metavar="ID", help="The task's instance_id.")],
    split: options.Split = None,
) -> None:
    """Print one task's row as JSON."""
    from repairgym.datasets.tasks import plain_value  # Other commands start faster without it.

    [task] = repairgym.load_tasks(tasks, split=split, ids=[instance_id])
    print(json.dumps(task.model_dump(exclude_none=True), indent=2, default=plain_value))


def rate(
    tasks: options.Tasks,
    out: Annotated[Path, typer.Option(help="The JSON Lines file to write.")],
    runs: Annotated[
        list[Path] | None,
        typer.Option(help="The --out folder of a rollout. Repeat it to pool several.", metavar="DIR"),
    ] = None,
    min_rate: Annotated[
        float | None, typer.Option(help="Drop tasks resolved less often, from 0 to 1.")
    ] = None,
    max_rate: Annotated[
        float | None, typer.Option(help="Drop tasks resolved more often, from 0 to 1.")
    ] = None,
    min_episodes: Annotated[int | None, typer.Option(help="Drop tasks with fewer episodes.", min=1)] = None,
    *,
    choice: options.TaskChoice,
) -> None:
    """Attach each task's resolve rate from rollouts, and filter by it."""
    selected = choice.load(tasks)
    kept = repairgym.rate_tasks(
        selected, runs or (), min_rate=min_rate, max_rate=max_rate, min_episodes=min_episodes, out=out
    )
    rates = [task.resolve_rate for task in kept if task.resolve_rate is not None]
    never, always = rates.count(0), rates.count(1)
    display.say(
        f"Wrote {len(kept)} of {len(selected)} tasks to {out}: "
        f"{never} never resolved, {len(rates) - never - always} sometimes, {always} always."
    )


def convert(
    tasks: options.Tasks,
    format: Annotated[
        str,
        typer.Option(help="swebench (5.x rows), harbor (a folder a task), verl (Parquet rows) or repairgym."),
    ],
    out: Annotated[Path, typer.Option(help="The file to write, or for harbor a folder.")],
    backend: options.Backend = "auto",
    workers: options.Workers = None,
    *,
    choice: options.BuildChoice,
) -> None:
    """Write tasks for another harness, with the images that they need loaded into Docker."""
    selected = choice.load(tasks)
    with display.progress("Converting", len(selected)) as advance:
        count = repairgym.convert_tasks(
            selected,
            format=format,
            out=out,
            backend=backend,
            workers=workers,
            on_result=lambda result: advance(
                f"{result.instance_id}: {'failed' if result.error else 'converted'}"
            ),
        )
    display.say(f"Wrote {count} tasks to {out}.")
