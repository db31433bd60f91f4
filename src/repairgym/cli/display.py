"""Progress on stderr and tables on stdout. Text from tasks and models is never read as markup."""

import functools
import itertools
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console

    from repairgym.harness.progress import Progress


@functools.cache
def _console(*, stderr: bool, width: int | None = None) -> "Console":
    from rich.console import Console  # Here and below, so that `--help` need not wait for rich.

    return Console(markup=False, highlight=False, emoji=False, stderr=stderr, width=width)


def _tamed(text: str) -> str:
    """A test's output or a task's id must not steer the terminal, nor fail to encode."""
    return re.sub(r"[\0-\10\13-\37\177-\237\ud800-\udfff]", lambda found: ascii(found[0])[1:-1], text)


def say(text: str, style: str | None = None) -> None:
    _console(stderr=True).print(_tamed(text), style=style, soft_wrap=True)


class _LogLines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage(), "yellow" if record.levelno >= logging.WARNING else "dim")


def show_log() -> None:
    logger = logging.getLogger("repairgym")
    logger.handlers, logger.propagate = [_LogLines()], False
    logger.setLevel(logging.INFO)


@contextmanager
def progress_bar(doing: str) -> Iterator[Callable[[int, int | None, str], None]]:
    """Gives a function that sets how many are done, of how many, and a note. Only a terminal shows it."""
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
    """Gives a function that reports one item as done: a line in a log, and a bar too on a terminal."""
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
    """Gives an `on_progress`, and a function that prints a line after the counts that it last got."""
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
        shown.add_row(*(_tamed(str(cell)) for cell in row))
    # In a pipe nothing is folded, so that grep and cut see whole values.
    _console(stderr=False, width=None if _console(stderr=False).is_terminal else 10_000).print(shown)


def sample_name(instance_id: str, sample: int) -> str:
    return f"{instance_id}, sample {sample}" if sample else instance_id


def rate(found: Mapping[str, float] | None) -> str:
    return f"{found['value']:.1%} ({found['low']:.1%} to {found['high']:.1%})" if found else "none"


def megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"
