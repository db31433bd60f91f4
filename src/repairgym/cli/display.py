"""Progress on stderr and tables on stdout. Text from tasks and models is never read as markup."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

out = Console(markup=False, highlight=False, emoji=False)
err = Console(markup=False, highlight=False, emoji=False, stderr=True)


def say(text: str, style: str | None = None) -> None:
    err.print(text, style=style, soft_wrap=True)


class _LogLines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage(), "yellow" if record.levelno >= logging.WARNING else "dim")


def show_log() -> None:
    logger = logging.getLogger("repairgym")
    logger.handlers, logger.propagate = [_LogLines()], False
    logger.setLevel(logging.INFO)


@contextmanager
def progress(doing: str, total: int | None) -> Iterator[Callable[[str], None]]:
    """Gives a function that reports one item as done: a line in a log, and a bar too on a terminal."""
    columns = (TextColumn(doing), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    with Progress(
        *columns, console=err, transient=True, disable=not err.is_terminal, redirect_stdout=False
    ) as bar:
        task = bar.add_task(doing, total=total)

        def advance(line: str) -> None:
            bar.advance(task)
            say(f"[{bar.tasks[0].completed:.0f}{f'/{total}' if total else ''}] {line}")

        yield advance


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    shown = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for header in headers:
        shown.add_column(header, overflow="fold")
    for row in rows:
        shown.add_row(*map(str, row))
    # In a pipe nothing is folded, so that grep and cut see whole values.
    (out if out.is_terminal else Console(markup=False, highlight=False, emoji=False, width=10_000)).print(
        shown
    )


def megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"
