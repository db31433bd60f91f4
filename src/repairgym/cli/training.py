"""Defines `repairgym train`."""

import os
from typing import TYPE_CHECKING, Annotated, Any

import typer

import repairgym
from repairgym.cli import options

if TYPE_CHECKING:
    from repairgym.rl.metrics import StepMetrics


def train(
    data: Annotated[
        str,
        typer.Argument(
            metavar="DATA", help="Tasks for grpo; otherwise the folder of a run, or an export of it."
        ),
    ],
    model: Annotated[str, typer.Option(help="A model's name on the hub, or its folder.")],
    out: options.OutFolder,
    method: Annotated[
        str | None, typer.Option(help="grpo (the default), sft, judge, dpo, direct-advantage, oreo or ppm.")
    ] = None,
    preset: Annotated[str | None, typer.Option(help="deepswe, grpo, swe-rl or intellect-2.")] = None,
    steps: Annotated[
        int | None, typer.Option(help="How many steps the folder should hold in the end.")
    ] = None,
    held_out: Annotated[
        str | None, typer.Option(help="Tasks to evaluate on during training.", metavar="TASKS")
    ] = None,
    base_url: Annotated[str | None, typer.Option(help="A vLLM server to sample from.", metavar="URL")] = None,
    full_suite: options.FullSuite = None,
    overwrite: options.Overwrite = False,
    *,
    settings: options.Configured,
    choice: options.BuildChoice,
) -> None:
    """Train a model with reinforcement learning on tasks, or on recorded episodes."""
    from repairgym.rl.config import TrainConfig

    selected: Any = data
    if choice != options.BuildChoice():
        if (chosen := TrainConfig.load(settings.config, method=method).method) != "grpo":
            raise repairgym.InputError(
                f"--split, --ids, --limit, --shard, --rebuild and --repos choose tasks, but `{chosen}` "
                "trains on episodes. Choose those with `repairgym export`."
            )
        selected = choice.load(data)
    with options.resumable():
        result = repairgym.train(
            selected,
            model=model,
            out=out,
            method=method,
            steps=steps,
            on_result=lambda row: options.say(_describe(row)),
            preset=preset,
            held_out=held_out,
            base_url=base_url,
            full_suite=full_suite,
            overwrite=overwrite,
            **vars(settings),
        )
    if os.environ.get("RANK", "0") == "0":
        if result.model != result.value_model:
            options.say(f"The model is in {result.model}.")
            if (adapter := result.model.resolve().with_name("adapter")).is_dir():
                options.say(f"That has the adapter merged in. The adapter alone is in {adapter}.")
        if result.value_model:
            options.say(f"The value model is in {result.value_model}.")
    raise typer.Exit(1 if any(row.errors or row.held_out.get("errors") for row in result.metrics) else 0)


def _describe(row: "StepMetrics") -> str:
    parts = []
    if row.step:
        parts.append(f"loss {row.loss:.3g}" if row.updated else "no update")
    if row.value_loss is not None:
        parts.append(f"value loss {row.value_loss:.3g}")
    if row.accuracy is not None:
        parts.append(f"{row.accuracy:.0%} of pairs in order")
    if row.reward is not None:
        parts.append(f"reward {row.reward:.3f}, {row.resolve_rate:.0%} resolved")
    if row.groups:
        parts.append(f"{row.flat_groups} of {row.groups} groups flat")
    if row.groups or row.errors:
        parts.append(f"{row.errors} errors")
    if row.tampering:
        parts.append(f"{row.tampering} tampered")
    if "resolve_rate" in row.held_out:
        parts.append(f"held out {row.held_out['resolve_rate']:.0%} resolved")
    if row.seconds:
        parts.append(f"{sum(row.seconds.values()):.1f} s")
    return f"{row.stage or ''} step {row.step}: {', '.join(parts)}".lstrip()
