"""`train`."""

from typing import Annotated, Any

import typer

import repairgym
from repairgym.cli import display, options


def train(
    data: options.Tasks,
    model: Annotated[str, typer.Option(help="A model's name on the hub, or its folder.")],
    out: options.OutFolder,
    method: Annotated[str | None, typer.Option(help="grpo.")] = None,
    steps: Annotated[
        int | None, typer.Option(help="How many steps the folder should hold in the end.")
    ] = None,
    config: options.Config = None,
    backend: options.ConfiguredBackend = None,
    workers: options.Workers = None,
    split: options.Split = None,
    ids: options.Ids = None,
    limit: options.Limit = None,
    shard: options.Shard = None,
    rebuild: options.Rebuild = False,
    repos: options.Repos = None,
) -> None:
    """Train a model on tasks with reinforcement learning."""
    selected = options.select_tasks(data, split, ids, limit, shard, rebuild, repos)
    with display.progress("Training", None) as advance:

        def report(row: Any) -> None:
            reward = "none" if row.reward is None else f"{row.reward:.3f}"
            flat = f"{row.flat_groups} of {row.groups} groups flat"
            loss = f"loss {row.loss:.3g}" if row.updated else "no update"
            advance(f"step {row.step}: {loss}, reward {reward}, {flat}, {row.errors} errors")

        result = repairgym.train(
            selected,
            model=model,
            out=out,
            method=method,
            steps=steps,
            config=config,
            on_step=report,
            backend=backend,
            workers=workers,
        )
    display.say(f"The model is in {result.model}.")
    raise typer.Exit(1 if any(row.errors for row in result.metrics) else 0)
