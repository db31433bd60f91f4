"""Progress on stderr and tables on stdout. Text from tasks and models is never read as markup."""

import itertools
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

out = Console(markup=False, highlight=False, emoji=False)
err = Console(markup=False, highlight=False, emoji=False, stderr=True)


def _tamed(text: str) -> str:
    """A test's output or a task's id must not steer the terminal, nor fail to encode."""
    return re.sub(r"[\0-\10\13-\37\177-\237\ud800-\udfff]", lambda found: ascii(found[0])[1:-1], text)


def say(text: str, style: str | None = None) -> None:
    err.print(_tamed(text), style=style, soft_wrap=True)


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
    note = TextColumn("{task.fields[note]}")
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
def resumable() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        say("Stopped. Finished work is kept: run the same command again to resume.")
        raise


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    shown = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for header in headers:
        shown.add_column(header, overflow="fold")
    for row in rows:
        shown.add_row(*(_tamed(str(cell)) for cell in row))
    # In a pipe nothing is folded, so that grep and cut see whole values.
    (out if out.is_terminal else Console(markup=False, highlight=False, emoji=False, width=10_000)).print(
        shown
    )


def megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"
