"""`repairgym eval`."""

from typing import Annotated

import typer

import repairgym
from repairgym.cli import display, options

app = options.group("")


@app.command("eval")
def evaluate(
    tasks: options.Tasks,
    predictions: Annotated[str, typer.Option(help="A predictions file, or `gold` for the reference fixes.")],
    out: options.OutFolder,
    backend: options.Backend = "auto",
    workers: options.Workers = None,
    split: options.Split = None,
    ids: options.Ids = None,
    limit: options.Limit = None,
    shard: options.Shard = None,
) -> None:
    """Grade one patch a task, and write report.json with SWE-bench's keys."""
    selected = options.select_tasks(tasks, split, ids, limit, shard)
    with display.progress("Grading", len(selected)) as advance:

        def report(task: "repairgym.Task", result: "repairgym.Verdict | Exception | None") -> None:
            if isinstance(result, repairgym.Verdict):
                advance(f"{task.instance_id}: {result.outcome}. {result.reason}".strip())
            else:
                advance(f"{task.instance_id}: {f'error. {result}' if result else 'no prediction'}")

        totals = repairgym.evaluate(
            selected, predictions, out=out, backend=backend, workers=workers, on_result=report
        )
    kinds = ("total", "submitted", "resolved", "unresolved", "empty_patch", "error")
    display.table(kinds, [[totals[f"{kind}_instances"] for kind in kinds]])
    display.say(f"The report is in {out / 'report.json'}.")
    raise typer.Exit(1 if totals["error_instances"] else 0)
