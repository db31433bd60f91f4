"""The options that several commands share.

A flag has the name of its keyword in Python. One that takes several names may be repeated, or have them
separated by commas; one that takes several paths or SPECs, which may hold commas, is only repeated.
"""

import functools
import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, is_dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

import repairgym
from repairgym.cli import display
from repairgym.errors import InputError

TASKS = "A task file, `starter`, or hf:NAME."
SPLIT = "Which split of an hf: data set."
WORKERS = "How many at once."
RESUMES = "The same again resumes."
COMMAS = "Separate with commas, or repeat."

Tasks = Annotated[str, typer.Argument(metavar="TASKS", help=TASKS)]
Run = Annotated[Path, typer.Argument(metavar="DIR", help="The --out folder of a rollout.")]
Split = Annotated[str | None, typer.Option(help=SPLIT)]
Ids = Annotated[list[str] | None, typer.Option(help=f"Only these tasks. {COMMAS}")]
Backend = Annotated[str, typer.Option(help="auto, native or docker.")]
ConfiguredBackend = Annotated[str | None, typer.Option(help="auto (the default), native or docker.")]
FullSuite = Annotated[
    bool | None,
    typer.Option("--full-suite", help="Also run the other tests that pass with the reference patch."),
]
Workers = Annotated[int | None, typer.Option(help=WORKERS)]
Executor = Annotated[str, typer.Option(help="local, ray, or ray:ADDRESS for a running cluster.")]
ConfiguredExecutor = Annotated[str | None, typer.Option(help="local (the default), ray or ray:ADDRESS.")]
BaseUrl = Annotated[str | None, typer.Option(help="The server of an openai: or vllm: policy.", metavar="URL")]
Config = Annotated[
    Path | None, typer.Option(help="A TOML file of settings; flags override it.", metavar="FILE")
]
OutFolder = Annotated[Path, typer.Option(help=f"The folder for the results. {RESUMES}", metavar="DIR")]


@dataclass(frozen=True, kw_only=True)
class TaskChoice:
    """The flags that choose tasks. Each field is the keyword of `load_tasks` of that name."""

    split: Split = None
    ids: Ids = None
    limit: Annotated[int | None, typer.Option(help="Only the first N tasks.", metavar="N")] = None
    shard: Annotated[str | None, typer.Option(help="Only part I of N, counting from 0.", metavar="I/N")] = (
        None
    )

    def load(self, source: str) -> "Sequence[repairgym.Task]":
        parsed: dict[str, Any] = vars(self) | {"ids": names(self.ids), "shard": parse_shard(self.shard)}
        if not (tasks := repairgym.load_tasks(source, **parsed)):
            display.say(f"Shard {self.shard} holds no task, so there is nothing to do.")
            raise typer.Exit
        return tasks


@dataclass(frozen=True, kw_only=True)
class BuildChoice(TaskChoice):
    """With those that say what the tasks are built from."""

    rebuild: Annotated[
        bool, typer.Option("--rebuild", help="Build from source, in place of a row's image.")
    ] = False
    repos: Annotated[
        Path | None, typer.Option(help="A folder of local clones to build from.", metavar="DIR")
    ] = None


def spread(command: Callable[..., None]) -> Callable[..., None]:
    """Gives typer a flag for each field of a parameter that is a dataclass, and the command that object."""
    parameters: list[inspect.Parameter] = []
    groups = {}
    for name, parameter in inspect.signature(command).parameters.items():
        if isinstance(kind := parameter.annotation, type) and is_dataclass(kind):
            fields = inspect.signature(kind).parameters
            groups[name] = kind, fields
            parameters += fields.values()
        else:
            parameters.append(parameter.replace(kind=parameter.KEYWORD_ONLY))

    @functools.wraps(command)
    def gathering(**given: Any) -> None:
        for name, (kind, fields) in groups.items():
            given[name] = kind(**{field: given.pop(field) for field in fields})
        command(**given)

    gathering.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    gathering.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return gathering


def names(given: list[str] | None) -> list[str] | None:
    return [name.strip() for group in given for name in group.split(",") if name.strip()] if given else None


def parse_shard(shard: str | None) -> tuple[int, int] | None:
    part = re.fullmatch(r"(\d+)/(\d+)", shard or "")
    if shard is not None and not part:
        raise InputError(f"--shard is {shard!r}. Write it as I/N, such as 0/4.")
    return (int(part[1]), int(part[2])) if part else None
