"""`repairgym validate`."""

from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

import repairgym
from repairgym.cli import display, options


def validate(
    tasks: options.Tasks,
    out: Annotated[
        Path, typer.Option(help="The JSON Lines file for the valid tasks. The same again resumes.")
    ],
    repeats: Annotated[int, typer.Option(help="Runs with the reference fix, and as many without.")] = 3,
    timeout: Annotated[int | None, typer.Option(help="Seconds for one run, and for any one test.")] = None,
    backend: options.Backend = "auto",
    workers: options.Workers = None,
    executor: options.Executor = "local",
    split: options.Split = None,
    ids: options.Ids = None,
    limit: options.Limit = None,
    shard: options.Shard = None,
    rebuild: options.Rebuild = False,
    repos: options.Repos = None,
) -> None:
    """Keep the tasks whose reference fix passes and whose empty patch fails."""
    from repairgym.harness.evaluation import one_clock
    from repairgym.harness.validation import refuse_to_overwrite, report_file

    refuse_to_overwrite(tasks, out)
    selected = options.select_tasks(tasks, split, ids, limit, shard, rebuild, repos)
    limits = None if timeout is None else one_clock(timeout)
    with display.resumable(), display.progress("Validating", len(selected)) as advance:
        results = repairgym.validate(
            selected,
            out=out,
            repeats=repeats,
            backend=backend,
            workers=workers,
            executor=executor,
            limits=limits,
            on_result=lambda found: advance(_summary(found)),
        )
    counts = Counter(map(_kind, results))
    kinds = ("valid as given", "lists filled in", "tests dropped", "invalid", "error")
    display.table(("tasks", *kinds), [[len(results), *(counts[kind] for kind in kinds)]])
    display.say(f"The valid tasks are in {out}, and every reason is in {report_file(out)}.")
    raise typer.Exit(1 if counts["error"] else 0)


def _kind(found: "repairgym.Validation") -> str:
    if found.outcome != "valid":
        return found.outcome
    return "lists filled in" if found.filled else "tests dropped" if found.dropped_tests else "valid as given"


def _summary(found: "repairgym.Validation") -> str:
    lines = [f"{found.instance_id}: {_kind(found)}. {found.reason}".strip()]
    dropped = list(found.dropped_tests.items())
    lines += [f"  dropped {name}: {reason}" for name, reason in dropped[:5]]
    return "\n".join(lines + ([f"  and {len(dropped) - 5} more"] if dropped[5:] else []))
