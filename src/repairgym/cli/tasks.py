"""`repairgym tasks`."""

import json
from typing import Annotated

import typer

from repairgym.cli import display, options

app = options.group("Look at tasks.")


@app.command("list")
def list_tasks(
    tasks: options.Tasks,
    split: options.Split = None,
    ids: options.Ids = None,
    limit: options.Limit = None,
    shard: options.Shard = None,
) -> None:
    """List tasks, each with the first line of its issue."""
    selected = options.select_tasks(tasks, split, ids, limit, shard)
    titles = [(x.instance_id, x.problem_statement.strip().partition("\n")[0].strip()[:100]) for x in selected]
    display.table(("task", "issue"), titles)


@app.command("show")
def show_task(
    tasks: options.Tasks,
    instance_id: Annotated[str, typer.Argument(metavar="ID")],
    split: options.Split = None,
) -> None:
    """Print one task's row as JSON."""
    [task] = options.select_tasks(tasks, split, [instance_id], None, None)
    print(json.dumps(task.model_dump(mode="json", exclude_none=True, fallback=str), indent=2))
