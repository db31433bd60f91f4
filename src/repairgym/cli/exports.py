"""`repairgym export`."""

from pathlib import Path
from typing import Annotated

import typer

import repairgym
from repairgym.cli import display, options


def export(
    run: options.Run,
    out: Annotated[Path, typer.Option(help="The .jsonl, .json or .parquet file to write.")],
    format: Annotated[
        str,
        typer.Option(
            help="messages, tokens, preference, step-values, step-preferences, predictions or atif."
        ),
    ] = "messages",
    all_paths: Annotated[
        bool, typer.Option("--all-paths", help="Take each finished path of a search, not only its choice.")
    ] = False,
    exclude: Annotated[
        list[str] | None,
        typer.Option(help="Drop what overlaps this benchmark. May be repeated.", metavar="TASKS"),
    ] = None,
    outcomes: Annotated[
        list[str] | None, typer.Option(help=f"Only these, such as resolved. {options.COMMAS}")
    ] = None,
    min_reward: Annotated[float | None, typer.Option(help="Drop lower rewards.")] = None,
    max_reward: Annotated[float | None, typer.Option(help="Drop higher rewards.")] = None,
    drop_truncated: Annotated[
        bool, typer.Option("--drop-truncated", help="Drop episodes that a limit ended.")
    ] = False,
    max_steps: Annotated[int | None, typer.Option(help="Drop episodes with more steps.")] = None,
    max_chars: Annotated[int | None, typer.Option(help="Drop episodes with more characters.")] = None,
    max_context: Annotated[int | None, typer.Option(help="Drop episodes with a longer context.")] = None,
    drop_duplicates: Annotated[
        bool, typer.Option("--drop-duplicates", help="Drop episodes that repeat an earlier one.")
    ] = False,
    max_per_task: Annotated[int | None, typer.Option(help="Keep only this many of a task's best.")] = None,
    min_margin: Annotated[float, typer.Option(help="The least gap in reward or value of a pair.")] = 0.5,
    test_fraction: Annotated[
        float, typer.Option(help="Split into NAME-train and NAME-test, with this share of repositories.")
    ] = 0.0,
    seed: Annotated[int, typer.Option(help="Decides the split.")] = 0,
) -> None:
    """Write a run as a data set, with a card that describes it."""
    report = repairgym.export(
        run,
        format=format,
        out=out,
        all_paths=all_paths,
        exclude=exclude,
        outcomes=options.names(outcomes),
        min_reward=min_reward,
        max_reward=max_reward,
        drop_truncated=drop_truncated,
        max_steps=max_steps,
        max_chars=max_chars,
        max_context=max_context,
        drop_duplicates=drop_duplicates,
        max_per_task=max_per_task,
        min_margin=min_margin,
        test_fraction=test_fraction,
        seed=seed,
    )
    display.say(str(report))
