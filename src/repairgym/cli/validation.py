"""`repairgym validate`."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import repairgym
from repairgym.cli import display, options

if TYPE_CHECKING:
    from repairgym.harness.vetting import Validation


def validate(
    tasks: options.Tasks,
    out: Annotated[Path, typer.Option(help=f"The JSON Lines file for the valid tasks. {options.RESUMES}")],
    repeats: Annotated[int, typer.Option(help="Runs with the reference patch, and as many without.")] = 3,
    timeout: Annotated[int | None, typer.Option(help="Seconds for one run, and for any one test.")] = None,
    backend: options.Backend = "auto",
    workers: options.Workers = None,
    executor: options.Executor = "local",
    *,
    choice: options.BuildChoice,
) -> None:
    """Keep the tasks whose reference patch passes and whose empty patch fails."""
    from repairgym.harness.validation import report_file

    selected = choice.load(tasks)
    with display.resumable(), display.progress("Validating", len(selected)) as advance:
        results = repairgym.validate(
            selected,
            out=out,
            repeats=repeats,
            backend=backend,
            workers=workers,
            executor=executor,
            timeout=timeout,
            on_result=lambda found: advance(_summary(found)),
        )
    counts = Counter(map(_kind, results))
    kinds = ("valid as given", "lists filled in", "tests dropped", "invalid", "error")
    display.table(("tasks", *kinds), [[len(results), *(counts[kind] for kind in kinds)]])
    display.say(f"The valid tasks are in {out}, and every reason is in {report_file(out)}.")
    raise typer.Exit(1 if counts["error"] else 0)


def _kind(found: "Validation") -> str:
    if found.outcome != "valid":
        return found.outcome
    return "lists filled in" if found.filled else "tests dropped" if found.dropped_tests else "valid as given"


def _summary(found: "Validation") -> str:
    lines = [f"{found.instance_id}: {_kind(found)}. {found.reason}".strip()]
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
