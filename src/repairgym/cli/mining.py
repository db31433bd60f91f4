"""`mine`, and what it shares with `synth`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import repairgym
from repairgym.cli import display, options

if TYPE_CHECKING:
    from repairgym.mining.funnel import Funnel, Outcome

app = typer.Typer()

Out = Annotated[Path, typer.Option(help="The JSON Lines file for the tasks. The same again resumes.")]
Limit = Annotated[int | None, typer.Option(help="Stop at N valid tasks.", metavar="N")]
RecipeFile = Annotated[Path | None, typer.Option(help="A TOML file that says how to build.", metavar="FILE")]

_Day = Annotated[
    str | None, typer.Option(help="Bounds the day of the fix, inclusively.", metavar="YYYY-MM-DD")
]


@app.command()
def mine(
    source: Annotated[
        str, typer.Argument(metavar="SOURCE", help="A git path or URL, OWNER/NAME, or pypi:NAME==OLD..NEW.")
    ],
    out: Out,
    limit: Limit = None,
    since: _Day = None,
    until: _Day = None,
    recipe: RecipeFile = None,
    issues: Annotated[
        Path | None, typer.Option(help="Statements from `gh issue list --json`.", metavar="FILE")
    ] = None,
    policy: Annotated[
        str | None, typer.Option(help="A model that writes statements and missing tests.", metavar="SPEC")
    ] = None,
    base_url: options.BaseUrl = None,
    no_tests: Annotated[
        bool, typer.Option("--no-tests", help="Build nothing: make similarity-only tasks for Patch-v0.")
    ] = False,
    backend: options.Backend = "auto",
    workers: options.Workers = None,
    executor: options.Executor = "local",
) -> None:
    """Make validated tasks from a project's real fixes."""
    with factory_progress("Mining", limit) as show:
        funnel = repairgym.mine(
            source,
            out=out,
            limit=limit,
            since=since,
            until=until,
            recipe=recipe,
            issues=issues,
            policy=policy,
            base_url=base_url,
            tests=not no_tests,
            backend=backend,
            workers=workers,
            executor=executor,
            on_result=show,
        )
    show_funnel(funnel, out)


@contextmanager
def factory_progress(doing: str, limit: int | None) -> Iterator[Callable[["Outcome"], None]]:
    """Gives an `on_result`, which prints a line for each task and each error."""
    candidates = tasks = 0
    try:
        with display.progress_bar(doing) as update:

            def show(outcome: "Outcome") -> None:
                nonlocal candidates, tasks
                candidates, tasks = candidates + 1, tasks + bool(outcome.task)
                update(tasks, limit, f"from {candidates:,} candidates")
                if outcome.task:
                    display.say(f"[{tasks}{f'/{limit}' if limit else ''}] {outcome.task.instance_id}")
                elif outcome.stage == "error":
                    display.say(f"{outcome.candidate}: {outcome.detail}", "yellow")

            yield show
    except KeyboardInterrupt:
        display.say("Stopped. Finished work is kept: run the same command again to resume.")
        raise


def show_funnel(funnel: "Funnel", out: Path) -> None:
    """Ends the command, with status 1 if any candidate met an error."""
    from repairgym.mining.journal import journal_file

    left = funnel.candidates
    rows: list[tuple[object, ...]] = [("candidates", "", "", left)]
    for stage, reasons in funnel.fell.items():
        for reason, count in reasons.items():
            left -= count
            rows.append((stage, reason, count, left))
    display.table(("stage", "reason", "fell", "left"), [*rows, ("tasks", "", "", funnel.tasks)])
    made = f"The tasks are in {out}" if funnel.tasks else "No candidate became a task"
    display.say(f"{made}. What became of each candidate is in {journal_file(out)}.")
    if funnel.errors:
        display.say("Run the same command again to retry the errors.", "yellow")
    raise typer.Exit(1 if funnel.errors else 0)
