"""The commands that play episodes."""

from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Any

import typer

import repairgym
from repairgym.cli import display, options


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
