"""`repairgym mine` and `repairgym synth`."""

from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import repairgym
from repairgym.cli import display, options

if TYPE_CHECKING:
    from repairgym.mining.funnel import Funnel, Outcome

_KINDS = "operator, boundary, condition, guard, statement, arguments, model, combined"

_Out = Annotated[Path, typer.Option(help=f"The JSON Lines file for the tasks. {options.RESUMES}")]
_Limit = Annotated[int | None, typer.Option(help="Stop at N valid tasks.", metavar="N")]
_RecipeFile = Annotated[Path | None, typer.Option(help="A TOML file that says how to build.", metavar="FILE")]
_Day = Annotated[
    str | None, typer.Option(help="Bounds the day of the fix, inclusively.", metavar="YYYY-MM-DD")
]


def mine(
    source: Annotated[
        str, typer.Argument(metavar="SOURCE", help="A git path or URL, OWNER/NAME, or pypi:NAME==OLD..NEW.")
    ],
    out: _Out,
    limit: _Limit = None,
    timeout: Annotated[
        float, typer.Option(help="The most that one candidate may take, with its build.", metavar="SECONDS")
    ] = 1800,
    since: _Day = None,
    until: _Day = None,
    recipe: _RecipeFile = None,
    issues: Annotated[
        Path | None, typer.Option(help="Problem statements from `gh issue list --json`.", metavar="FILE")
    ] = None,
    policy: Annotated[
        str | None,
        typer.Option(help="A policy that writes statements, missing tests and recipes.", metavar="SPEC"),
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
    with _factory_progress("Mining", limit, ("build", "tests", "reduction", "statement", "timeout")) as show:
        funnel = repairgym.mine(
            source,
            out=out,
            limit=limit,
            timeout=timeout,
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
    _show_funnel(funnel, out)


def synth(
    source: Annotated[
        str, typer.Argument(metavar="SOURCE", help="A git path or URL, OWNER/NAME, or pypi:NAME==VERSION.")
    ],
    out: _Out,
    limit: _Limit = None,
    seed: Annotated[int, typer.Option(help="Decides the order in which bugs are tried.")] = 0,
    kinds: Annotated[list[str] | None, typer.Option(help=f"Only these: {_KINDS}. {options.COMMAS}")] = None,
    recipe: _RecipeFile = None,
    policy: Annotated[
        str | None, typer.Option(help="A policy that writes bugs and problem statements.", metavar="SPEC")
    ] = None,
    base_url: options.BaseUrl = None,
    backend: options.Backend = "auto",
    workers: options.Workers = None,
    executor: options.Executor = "local",
) -> None:
    """Make validated tasks by putting bugs into a project's working code."""
    with _factory_progress("Injecting", limit) as show:
        funnel = repairgym.synth(
            source,
            out=out,
            limit=limit,
            seed=seed,
            kinds=options.names(kinds),
            recipe=recipe,
            policy=policy,
            base_url=base_url,
            backend=backend,
            workers=workers,
            executor=executor,
            on_result=show,
        )
    _show_funnel(funnel, out)


@contextmanager
def _factory_progress(
    doing: str, limit: int | None, told: Container[str] = ()
) -> Iterator[Callable[["Outcome"], None]]:
    """Gives an `on_result`, which prints a line for each task, each error and each fall at a stage in `told`.

    A run that is stopped prints its funnel.
    """
    from repairgym.mining.funnel import Interrupted

    candidates = tasks = 0
    with display.resumable(), display.progress_bar(doing) as update:

        def show(outcome: "Outcome") -> None:
            nonlocal candidates, tasks
            candidates, tasks = candidates + 1, tasks + bool(outcome.task)
            update(tasks, limit, f"from {candidates:,} candidates")
            if outcome.task:
                display.say(f"[{tasks}{f' of at most {limit}' if limit else ''}] {outcome.task.instance_id}")
            elif outcome.stage == "error":
                display.say(f"{outcome.candidate}: {outcome.detail}", "yellow")
            elif outcome.stage in told:
                name = outcome.candidate[:12] if outcome.candidate.isalnum() else outcome.candidate
                display.say(f"{name}: {outcome.reason}")

        try:
            yield show
        except Interrupted as stop:
            _print_funnel(stop.funnel)
            raise


def _print_funnel(funnel: "Funnel") -> None:
    left = funnel.candidates
    rows: list[tuple[object, ...]] = [("candidates", "tried", "", left)]
    for stage, reasons in funnel.fell.items():
        for reason, count in reasons.items():
            left -= count
            rows.append((stage, reason, count, left))
    display.table(("stage", "reason", "fell", "left"), [*rows, ("tasks", "", "", funnel.tasks)])


def _show_funnel(funnel: "Funnel", out: Path) -> None:
    """Ends the command, with status 1 if any candidate met an error."""
    from repairgym.store.journal import journal_file

    _print_funnel(funnel)
    made = f"The tasks are in {out}" if funnel.tasks else "No candidate became a task"
    display.say(f"{made}. What became of each candidate is in {journal_file(out)}.")
    if "timeout" in funnel.fell:
        display.say("Run it with a higher --timeout to retry those that were out of time.", "yellow")
    if funnel.errors:
        display.say("Run the same command again to retry the errors.", "yellow")
    raise typer.Exit(1 if funnel.errors else 0)
