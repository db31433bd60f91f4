"""Defines the commands for tasks: `tasks`, `validate`, `audit`, `mine` and `synth`."""

import json
from collections import Counter
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import repairgym
from repairgym.cli import options

if TYPE_CHECKING:
    from repairgym.harness.evaluation.audit.findings import Audit
    from repairgym.harness.evaluation.validation import Validation
    from repairgym.mining.pipeline import Funnel, Outcome


_KINDS = "operator, boundary, condition, guard, statement, arguments, model, combined"

_Day = Annotated[
    str | None, typer.Option(help="Bounds the day of the fix, inclusively.", metavar="YYYY-MM-DD")
]


def list_tasks(tasks: options.Tasks, *, choice: options.TaskChoice) -> None:
    """List tasks, each with the first line of its problem statement."""
    selected = choice.load(tasks)
    titles = [(x.instance_id, x.problem_statement.strip().partition("\n")[0].strip()[:100]) for x in selected]
    options.table(("task", "problem statement"), titles)


def show_task(
    tasks: options.Tasks,
    instance_id: Annotated[str, typer.Argument(metavar="ID", help="The task's instance_id.")],
    split: options.Split = None,
) -> None:
    """Print one task's row as JSON."""
    from repairgym.datasets.tasks import plain_value

    [task] = repairgym.load_tasks(tasks, split=split, ids=[instance_id])
    print(json.dumps(task.without_login().model_dump(exclude_none=True), indent=2, default=plain_value))


def rate(
    tasks: options.Tasks,
    out: Annotated[Path, typer.Option(help="The JSON Lines file to write.")],
    runs: Annotated[
        list[Path] | None,
        typer.Option(help="The --out folder of a rollout. Repeat it to pool several.", metavar="DIR"),
    ] = None,
    min_rate: Annotated[
        float | None, typer.Option(help="Drop tasks resolved less often, from 0 to 1.")
    ] = None,
    max_rate: Annotated[
        float | None, typer.Option(help="Drop tasks resolved more often, from 0 to 1.")
    ] = None,
    min_episodes: Annotated[int | None, typer.Option(help="Drop tasks with fewer episodes.", min=1)] = None,
    overwrite: options.Overwrite = False,
    *,
    choice: options.TaskChoice,
) -> None:
    """Attach each task's resolve rate from rollouts, and filter by it."""
    selected = choice.load(tasks)
    kept = repairgym.rate_tasks(
        selected,
        runs or (),
        min_rate=min_rate,
        max_rate=max_rate,
        min_episodes=min_episodes,
        out=out,
        overwrite=overwrite,
    )
    rates = [task.resolve_rate for task in kept if task.resolve_rate is not None]
    never, always = rates.count(0), rates.count(1)
    options.say(
        f"Wrote {len(kept)} of {len(selected)} tasks to {out}: "
        f"{never} never resolved, {len(rates) - never - always} sometimes, {always} always."
    )


def convert(
    tasks: options.Tasks,
    format: Annotated[
        str,
        typer.Option(help="swebench (5.x rows), harbor (a folder a task), verl (Parquet rows) or repairgym."),
    ],
    out: Annotated[Path, typer.Option(help="The file to write, or for harbor a folder.")],
    overwrite: options.Overwrite = False,
    *,
    machine: options.Machine,
    choice: options.BuildChoice,
) -> None:
    """Write tasks for another harness, with the images that they need loaded into Docker."""
    selected = choice.load(tasks)
    with options.progress("Converting", len(selected)) as advance:
        count = repairgym.convert_tasks(
            selected,
            format=format,
            out=out,
            overwrite=overwrite,
            on_result=lambda result: advance(
                f"{result.instance_id}: {'failed' if result.error else 'converted'}"
            ),
            **vars(machine),
        )
    options.say(f"Wrote {count} tasks to {out}.")


def validate(
    tasks: options.Tasks,
    out: Annotated[Path, typer.Option(help=f"The JSON Lines file for the valid tasks. {options.RESUMES}")],
    repeats: Annotated[int, typer.Option(help="Runs with the reference patch, and as many without.")] = 3,
    timeout: Annotated[int | None, typer.Option(help="Seconds for one run, and for any one test.")] = None,
    overwrite: options.Overwrite = False,
    *,
    execution: options.Execution,
    choice: options.BuildChoice,
) -> None:
    """Keep the tasks whose reference patch passes and whose empty patch fails."""
    from repairgym.harness.evaluation.validation import report_file

    selected = choice.load(tasks)
    with options.resumable(), options.progress("Validating", len(selected)) as advance:
        results = repairgym.validate(
            selected,
            out=out,
            overwrite=overwrite,
            repeats=repeats,
            timeout=timeout,
            on_result=lambda found: advance(_summary(found)),
            **vars(execution),
        )
    counts = Counter(map(_kind, results))
    kinds = ("valid as given", "lists filled in", "tests dropped", "invalid", "error")
    options.table(("tasks", *kinds), [[len(results), *(counts[kind] for kind in kinds)]])
    options.say(f"The valid tasks are in {out}, and every reason is in {report_file(out)}.")
    raise typer.Exit(1 if counts["error"] else 0)


def _kind(found: "Validation") -> str:
    if found.outcome != "valid":
        return found.outcome
    return "lists filled in" if found.filled else "tests dropped" if found.dropped_tests else "valid as given"


def _summary(found: "Validation") -> str:
    lines = [f"{found.instance_id}: {_kind(found)}. {found.reason}".strip()]
    if needs := [*map(str, filter(None, [found.date])), *found.toolchain]:
        lines.append(f"  its recipe now has: {', '.join(needs)}")
    counted = {
        "skipped": found.skipped_tests,
        "lost to the environment": found.lost_tests,
        "in need of the internet": found.internet_tests,
        "listed, but no test": found.stray_names,
    }
    if counts := [f"{len(names)} {what}" for what, names in counted.items() if names]:
        lines.append(f"  tests: {'; '.join(counts)}")
    dropped = [(name, why) for name, why in found.dropped_tests.items() if name not in found.lost_tests]
    lines += [f"  dropped {name}: {reason}" for name, reason in dropped[:5]]
    return "\n".join(lines + ([f"  and {len(dropped) - 5} more"] if dropped[5:] else []))


def audit(
    tasks: options.Tasks,
    out: Annotated[Path, typer.Option(help=f"The JSON Lines file for the audited tasks. {options.RESUMES}")],
    mutants: Annotated[int, typer.Option(help="The most wrong fixes to try on a task.")] = 30,
    repeats: Annotated[int, typer.Option(help="Runs with the reference patch, to find flaky tests.")] = 3,
    timeout: Annotated[int | None, typer.Option(help="Seconds for one run, and for any one test.")] = None,
    policy: Annotated[
        str | None, typer.Option(help="A policy that writes tests for wrong fixes that pass.", metavar="SPEC")
    ] = None,
    base_url: options.BaseUrl = None,
    overwrite: options.Overwrite = False,
    *,
    execution: options.Execution,
    choice: options.BuildChoice,
) -> None:
    """Measure how strong each task's tests are, and how fair its statement."""
    from repairgym.harness.evaluation.audit.findings import REPORT_ENDING
    from repairgym.runs.journal import beside

    selected = choice.load(tasks)
    with options.resumable(), options.progress("Auditing", len(selected)) as advance:
        results = repairgym.audit(
            selected,
            out=out,
            mutants=mutants,
            repeats=repeats,
            timeout=timeout,
            policy=policy,
            base_url=base_url,
            overwrite=overwrite,
            on_result=lambda found: advance(_audit_summary(found)),
            **vars(execution),
        )
    flags = Counter(flag for found in results for flag in found.flags or ["none"])
    options.table(("flag", "tasks"), flags.most_common())
    if tried := sum(found.mutants for found in results):
        options.say(f"The tests catch {sum(found.caught for found in results):,} of {tried:,} wrong fixes.")
    options.say(f"The tasks are in {out}, and the findings and survivors in {beside(out, REPORT_ENDING)}.")
    raise typer.Exit(1 if any(found.outcome == "error" for found in results) else 0)


def _audit_summary(found: "Audit") -> str:
    parts = [] if found.outcome == "audited" else [f"{found.outcome}. {found.reason}"]
    if found.mutants or not parts:
        caught = f"catches {found.caught} of {found.mutants} wrong fixes"
        parts.append(
            (caught if found.mutants else "no wrong fix tried") + " with added tests" * bool(found.added)
        )
    if flags := [flag for flag in found.flags if flag not in ("invalid", "not_audited")]:
        parts.append(", ".join(flags))
    return f"{found.instance_id}: {'; '.join(parts)}"


@dataclass(frozen=True, kw_only=True)
class _Making(options.Execution):
    """The flags that `mine` and `synth` share."""

    out: Annotated[Path, typer.Option(help=f"The JSON Lines file for the tasks. {options.RESUMES}")]
    limit: Annotated[int | None, typer.Option(help="Stop at N valid tasks.", metavar="N")] = None
    recipe: Annotated[
        Path | None, typer.Option(help="A TOML file that says how to build.", metavar="FILE")
    ] = None
    base_url: options.BaseUrl = None
    overwrite: options.Overwrite = False


def mine(
    source: Annotated[
        str, typer.Argument(metavar="SOURCE", help="A git path or URL, OWNER/NAME, or pypi:NAME==OLD..NEW.")
    ],
    making: _Making,
    timeout: Annotated[
        float, typer.Option(help="The most that one candidate may take, with its build.", metavar="SECONDS")
    ] = 1800,
    since: _Day = None,
    until: _Day = None,
    issues: Annotated[
        Path | None, typer.Option(help="Problem statements from `gh issue list --json`.", metavar="FILE")
    ] = None,
    policy: Annotated[
        str | None,
        typer.Option(help="A policy that writes statements, missing tests and recipes.", metavar="SPEC"),
    ] = None,
    no_tests: Annotated[
        bool, typer.Option("--no-tests", help="Build nothing: make similarity-only tasks for Patch-v0.")
    ] = False,
) -> None:
    """Make validated tasks from a project's real fixes."""
    stages = ("build", "tests", "reduction", "statement", "timeout")
    with _pipeline_progress("Mining", making.limit, stages) as show:
        funnel = repairgym.mine(
            source,
            timeout=timeout,
            since=since,
            until=until,
            issues=issues,
            policy=policy,
            tests=not no_tests,
            on_result=show,
            **vars(making),
        )
    _show_funnel(funnel, making.out)


def synth(
    source: Annotated[
        str, typer.Argument(metavar="SOURCE", help="A git path or URL, OWNER/NAME, or pypi:NAME==VERSION.")
    ],
    making: _Making,
    seed: Annotated[int, typer.Option(help="Decides the order in which bugs are tried.")] = 0,
    kinds: Annotated[list[str] | None, typer.Option(help=f"Only these: {_KINDS}. {options.COMMAS}")] = None,
    policy: Annotated[
        str | None, typer.Option(help="A policy that writes bugs and problem statements.", metavar="SPEC")
    ] = None,
) -> None:
    """Make validated tasks by putting bugs into a project's working code."""
    with _pipeline_progress("Injecting", making.limit) as show:
        funnel = repairgym.synth(
            source, seed=seed, kinds=options.names(kinds), policy=policy, on_result=show, **vars(making)
        )
    _show_funnel(funnel, making.out)


@contextmanager
def _pipeline_progress(
    doing: str, limit: int | None, shown_stages: Container[str] = ()
) -> Iterator[Callable[["Outcome"], None]]:
    """Give an `on_result` that prints each task, each error, and each rejection at one of `shown_stages`.

    A run that is stopped prints its funnel.
    """
    from repairgym.mining.pipeline import Interrupted

    candidates = tasks = 0
    with options.resumable(), options.progress_bar(doing) as update:

        def show(outcome: "Outcome") -> None:
            nonlocal candidates, tasks
            candidates, tasks = candidates + 1, tasks + bool(outcome.task)
            update(tasks, limit, f"from {candidates:,} candidates")
            if outcome.task:
                options.say(f"[{tasks}{f' of at most {limit}' if limit else ''}] {outcome.task.instance_id}")
            elif outcome.stage == "error":
                options.say(f"{outcome.candidate}: {outcome.detail}", "yellow")
            elif outcome.stage in shown_stages:
                name = outcome.candidate[:12] if outcome.candidate.isalnum() else outcome.candidate
                options.say(f"{name}: {outcome.reason}")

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
    options.table(("stage", "reason", "fell", "left"), [*rows, ("tasks", "", "", funnel.tasks)])


def _show_funnel(funnel: "Funnel", out: Path) -> None:
    """Print the funnel and end the command, with status 1 if any candidate met an error."""
    from repairgym.runs.journal import journal_file

    _print_funnel(funnel)
    made = f"The tasks are in {out}" if funnel.tasks else "No candidate became a task"
    options.say(f"{made}. What became of each candidate is in {journal_file(out)}.")
    if "timeout" in funnel.fell:
        options.say("Run it with a higher --timeout to retry those that were out of time.", "yellow")
    if funnel.errors:
        options.say("Run the same command again to retry the errors.", "yellow")
    raise typer.Exit(1 if funnel.errors else 0)
