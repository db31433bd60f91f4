"""The options that several commands share."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

import repairgym

Tasks = Annotated[str, typer.Argument(metavar="TASKS", help="A task file, `starter`, or hf:NAME.")]
Split = Annotated[str | None, typer.Option(help="Which split of an hf: data set.")]
Ids = Annotated[list[str] | None, typer.Option(help="Only these tasks: separate with commas, or repeat.")]
Limit = Annotated[int | None, typer.Option(help="Only the first N tasks.", metavar="N")]
Shard = Annotated[str | None, typer.Option(help="Only part I of N, counting from 0.", metavar="I/N")]
Backend = Annotated[str, typer.Option(help="auto, native or docker.")]
ConfiguredBackend = Annotated[str | None, typer.Option(help="auto (the default), native or docker.")]
Workers = Annotated[int | None, typer.Option(help="How many at once.")]
Executor = Annotated[str, typer.Option(help="local, ray, or ray:ADDRESS for a running cluster.")]
ConfiguredExecutor = Annotated[str | None, typer.Option(help="local (the default), ray or ray:ADDRESS.")]
BaseUrl = Annotated[str | None, typer.Option(help="The server of an openai: or vllm: policy.", metavar="URL")]
Config = Annotated[Path | None, typer.Option(help="A TOML file of settings; flags override it.")]
OutFolder = Annotated[Path, typer.Option(help="Where results go. The same folder again resumes.")]
Rebuild = Annotated[bool, typer.Option("--rebuild", help="Build from source, in place of a row's image.")]
Repos = Annotated[Path | None, typer.Option(help="A folder of local clones to build from.", metavar="DIR")]


def group(summary: str) -> typer.Typer:
    return typer.Typer(
        help=summary,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
    )


def parse_ids(ids: list[str] | None) -> list[str] | None:
    return [name.strip() for group in ids for name in group.split(",") if name.strip()] if ids else None


def parse_shard(shard: str | None) -> tuple[int, int] | None:
    part = re.fullmatch(r"(\d+)/(\d+)", shard or "")
    if shard is not None and not part:
        raise repairgym.InputError(f"--shard is {shard!r}. Write it as I/N, such as 0/4.")
    return (int(part[1]), int(part[2])) if part else None


def select_tasks(
    source: str,
    split: str | None,
    ids: list[str] | None,
    limit: int | None,
    shard: str | None,
    rebuild: bool = False,
    repos: Path | None = None,
) -> "Sequence[repairgym.Task]":
    tasks = repairgym.load_tasks(
        source,
        split=split,
        ids=parse_ids(ids),
        limit=limit,
        shard=parse_shard(shard),
        rebuild=rebuild,
        repos=repos,
    )
    if not tasks:
        typer.echo(f"Shard {shard} holds no task, so there is nothing to do.", err=True)
        raise typer.Exit
    return tasks
