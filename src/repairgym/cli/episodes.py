"""The commands that build, play and train."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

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


def rollout(
    tasks: options.Tasks,
    policy: Annotated[str, typer.Option(help="reference, hf:MODEL or python:module:object.")],
    out: options.OutFolder,
    samples: Annotated[int | None, typer.Option(help="Episodes for each task.")] = None,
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
    """Play episodes with a policy, and store their trajectories."""
    selected = options.select_tasks(tasks, split, ids, limit, shard, rebuild, repos)
    settings = {"samples": samples, "config": config, "backend": backend, "workers": workers}
    # How many are left to play depends on the config and on what the folder holds.
    run = play_with_progress(selected, policy, None, out=out, **settings)
    outcomes, rewards = Counter[str](), []
    for episode in run:
        outcomes[episode.outcome] += 1
        rewards += [] if episode.reward is None else [episode.reward]
    mean = f"{sum(rewards) / len(rewards):.3f}" if rewards else "none"
    display.table(["episodes", *outcomes, "mean reward"], [[len(run), *outcomes.values(), mean]])
    raise typer.Exit(1 if outcomes["error"] else 0)


def play_with_progress(
    tasks: "Sequence[repairgym.Task]", policy: Any, total: int | None, **settings: Any
) -> "repairgym.Run":
    with display.progress("Playing", total) as advance:

        def report(episode: "repairgym.Trajectory") -> None:
            detail = episode.error if episode.reward is None else f"reward {episode.reward:.3f}"
            advance(f"{episode.instance_id}: {episode.outcome}, {detail}")

        return repairgym.rollout(tasks, policy, on_result=report, **settings)


def export(
    run: Annotated[Path, typer.Argument(metavar="DIR", help="The --out folder of a rollout.")],
    out: Annotated[Path, typer.Option(help="The JSON Lines file to write.")],
    format: Annotated[str, typer.Option(help="messages: a row an episode, with its reward.")] = "messages",
) -> None:
    """Write a run as a data set."""
    display.say(f"Wrote {repairgym.export(run, format=format, out=out)} rows to {out}.")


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
