"""Holds what the commands share: their options, progress on stderr and tables on stdout.

A flag has the name of its keyword in Python. One that takes several names may be repeated, or have them
separated by commas; one that takes several paths or SPECs, which may hold commas, is only repeated.
"""

import functools
import inspect
import itertools
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, is_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import repairgym
from repairgym.errors import InputError, without_logins
from repairgym.files import read_ids

if TYPE_CHECKING:
    from rich.console import Console

    from repairgym.runs.driver import Progress


TASKS = "A task file, `starter`, or hf:NAME."
SPLIT = "Which split of an hf: data set."
WORKERS = "How many at once."
RESUMES = "The same again resumes."
COMMAS = "Separate with commas, or repeat."
IDS = f"Only these tasks, or those that a FILE or @FILE lists. {COMMAS}"

Tasks = Annotated[str, typer.Argument(metavar="TASKS", help=TASKS)]
Run = Annotated[Path, typer.Argument(metavar="DIR", help="The --out folder of a rollout.")]
Split = Annotated[str | None, typer.Option(help=SPLIT)]
Ids = Annotated[list[str] | None, typer.Option(help=IDS)]
FullSuite = Annotated[
    bool | None,
    typer.Option("--full-suite", help="Also run the other tests that pass with the reference patch."),
]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace what --out holds, even if this job did not write it.")
]
Workers = Annotated[int | None, typer.Option(help=WORKERS)]
BaseUrl = Annotated[str | None, typer.Option(help="The server of an openai: or vllm: policy.", metavar="URL")]
OutFolder = Annotated[Path, typer.Option(help=f"The folder for the results. {RESUMES}", metavar="DIR")]


@dataclass(frozen=True, kw_only=True)
class Machine:
    """The flags that say how jobs run on this machine."""

    backend: Annotated[str, typer.Option(help="auto, native or docker.")] = "auto"
    workers: Workers = None


@dataclass(frozen=True, kw_only=True)
class Execution(Machine):
    executor: Annotated[str, typer.Option(help="local, ray, or ray:ADDRESS for a running cluster.")] = "local"


@dataclass(frozen=True, kw_only=True)
class Configured:
    """The same flags for a command with a config file, which decides those that are left out."""

    config: Annotated[
        Path | None, typer.Option(help="A TOML file of settings; flags override it.", metavar="FILE")
    ] = None
    backend: Annotated[str | None, typer.Option(help="auto (the default), native or docker.")] = None
    workers: Workers = None
    executor: Annotated[str | None, typer.Option(help="local (the default), ray or ray:ADDRESS.")] = None


@dataclass(frozen=True, kw_only=True)
class TaskChoice:
    """The flags that choose tasks. Each field is the keyword of `load_tasks` of that name."""

    split: Split = None
    ids: Ids = None
    drop_flags: Annotated[
        list[str] | None, typer.Option(help=f"Drop tasks with these audit flags, or with `any`. {COMMAS}")
    ] = None
    min_mutants_caught: Annotated[
        float | None, typer.Option(help="Drop tasks whose tests catch fewer wrong fixes, from 0 to 1.")
    ] = None
    limit: Annotated[int | None, typer.Option(help="Only the first N tasks.", metavar="N")] = None
    shard: Annotated[str | None, typer.Option(help="Only part I of N, counting from 0.", metavar="I/N")] = (
        None
    )

    def load(self, source: str) -> "Sequence[repairgym.Task]":
        parsed: dict[str, Any] = vars(self) | {"ids": task_ids(self.ids), "shard": parse_shard(self.shard)}
        parsed["drop_flags"] = names(self.drop_flags)
        if not (tasks := repairgym.load_tasks(source, **parsed)):
            say(f"Shard {self.shard} holds no task, so there is nothing to do.")
            raise typer.Exit
        tasks.id_files = tuple(Path(x).expanduser() for x in map(_ids_file, self.ids or ()) if x)
        return tasks


@dataclass(frozen=True, kw_only=True)
class BuildChoice(TaskChoice):
    """The flags that choose tasks, and those that say what the tasks are built from."""

    rebuild: Annotated[
        bool, typer.Option("--rebuild", help="Build from source, in place of a row's image.")
    ] = False
    repos: Annotated[
        Path | None, typer.Option(help="A folder of local clones to build from.", metavar="DIR")
    ] = None


def spread(command: Callable[..., None]) -> Callable[..., None]:
    """Give typer a flag for each field of a parameter that is a dataclass, and the command that object."""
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


def task_ids(given: list[str] | None) -> list[str] | None:
    if not given:
        return None
    lists = (read_ids(file) if (file := _ids_file(value)) else names([value]) for value in given)
    return [name for each in lists for name in each or ()]


def _ids_file(value: str) -> str | None:
    """Give the file that a value of `--ids` names. Without a folder or a suffix it needs `@`, or is an id."""
    if value.startswith("@"):
        return value[1:]
    path = os.path.expanduser(value)
    return path if re.search(r"/|\.[A-Za-z]+$", value) and os.path.exists(path) else None


def parse_shard(shard: str | None) -> tuple[int, int] | None:
    part = re.fullmatch(r"(\d+)/(\d+)", shard or "")
    if shard is not None and not part:
        raise InputError(f"--shard is {shard!r}. Write it as I/N, such as 0/4.")
    return (int(part[1]), int(part[2])) if part else None


# Progress on stderr and tables on stdout. Text from tasks and models is never read as markup.


@functools.cache
def _console(*, stderr: bool, width: int | None = None) -> "Console":
    from rich.console import Console  # Here and below, so that `--help` need not wait for rich.

    return Console(markup=False, highlight=False, emoji=False, stderr=stderr, width=width)


def _escaped(text: str) -> str:
    """Escape what could steer the terminal or fail to encode, as in a test's output or a task's id."""
    return re.sub(r"[\0-\10\13-\37\177-\237\ud800-\udfff]", lambda found: ascii(found[0])[1:-1], text)


def say(text: str, style: str | None = None) -> None:
    _console(stderr=True).print(_escaped(without_logins(text)), style=style, soft_wrap=True)


class _LogLines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage(), "yellow" if record.levelno >= logging.WARNING else "dim")


def show_log() -> None:
    logger = logging.getLogger("repairgym")
    logger.handlers, logger.propagate = [_LogLines()], False
    logger.setLevel(logging.INFO)


@contextmanager
def progress_bar(doing: str) -> Iterator[Callable[[int, int | None, str], None]]:
    """Give a function that sets how many are done, of how many, and a note. Only a terminal shows it."""
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    err, note = _console(stderr=True), TextColumn("{task.fields[note]}")
    columns = (TextColumn(doing), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), note)
    with Progress(
        *columns, console=err, transient=True, disable=not err.is_terminal, redirect_stdout=False
    ) as bar:
        task = bar.add_task(doing, total=None, note="")
        yield lambda done, total, note: bar.update(task, completed=done, total=total, note=note)


@contextmanager
def progress(doing: str, total: int | None) -> Iterator[Callable[[str], None]]:
    """Give a function that reports one item as done: a line in a log, and a bar too on a terminal."""
    with progress_bar(doing) as update:
        counter = itertools.count(1)
        update(0, total, "")

        def advance(line: str) -> None:
            update(done := next(counter), total, "")
            say(f"[{done}{f'/{total}' if total else ''}] {line}")

        yield advance


@contextmanager
def outcomes(
    doing: str, things: str, has_tests: bool = True
) -> Iterator[tuple[Callable[["Progress"], None], Callable[[str], None]]]:
    """Give an `on_progress`, and a function that prints a line after the counts that it last got."""
    with progress_bar(doing) as update:
        counts = ""

        def show(now: "Progress") -> None:
            nonlocal counts
            if now.done and not counts:
                say(f"{now.done} of {now.total} {things} already have a verdict in the folder.")
            speed = f", {now.tokens_per_second:,.0f} tokens/s" if now.tokens_per_second else ""
            resolved = f"{now.resolved} resolved, " if has_tests else ""
            note = f"{resolved}{now.errors} errors{speed}"
            counts = f"{now.done}/{now.total}: {note}"
            update(now.done, now.total, note)

        yield show, lambda line: say(f"[{counts}] {line}")


@contextmanager
def resumable() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        say("Stopped. Finished work is kept: run the same command again to resume.")
        raise


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich import box
    from rich.table import Table

    shown = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for header in headers:
        shown.add_column(header, overflow="fold")
    for row in rows:
        shown.add_row(*(_escaped(str(cell)) for cell in row))
    # In a pipe nothing is folded, so that grep and cut see whole values.
    _console(stderr=False, width=None if _console(stderr=False).is_terminal else 10_000).print(shown)


def sample_name(instance_id: str, sample: int) -> str:
    return f"{instance_id}, sample {sample}" if sample else instance_id


def rate(found: Mapping[str, float] | None) -> str:
    return f"{found['value']:.1%} ({found['low']:.1%} to {found['high']:.1%})" if found else "none"


def megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"
