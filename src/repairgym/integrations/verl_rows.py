"""Tasks as the Parquet rows that verl trains on. Each holds its whole task, for a worker to play."""

import itertools
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from repairgym.datasets.sources import anchored
from repairgym.datasets.tasks import load_tasks, plain_value
from repairgym.envs.toolset import make_toolset
from repairgym.errors import InputError
from repairgym.files import replacing
from repairgym.task import Task

AGENT_NAME = "repairgym"
_GROUP_ROWS = 256


def write_tasks(tasks: Iterable[Task], path: Path) -> int:
    import pyarrow
    import pyarrow.parquet

    rows = itertools.starmap(_row, enumerate(tasks))
    tables = map(pyarrow.Table.from_pylist, iter(lambda: list(itertools.islice(rows, _GROUP_ROWS)), []))
    if (first := next(tables, None)) is None:
        raise InputError("There are no tasks. Give at least one.")
    count = 0
    try:
        with replacing(path) as partial, pyarrow.parquet.ParquetWriter(partial, first.schema) as writer:
            for table in itertools.chain([first], tables):
                writer.write_table(table)
                count += len(table)
    except OSError as error:
        raise InputError(
            f"{path}: could not be written ({error}). Check the path and the free space."
        ) from None
    return count


def task_of(row: Mapping[str, Any]) -> Task:
    try:
        columns = json.loads(row["extra_info"]["task"])
    except (KeyError, TypeError, ValueError):
        raise InputError(
            "This row has no task in `extra_info`. Write it with `repairgym tasks convert --format verl`."
        ) from None
    return load_tasks([columns])[0]


def _row(index: int, task: Task) -> dict[str, Any]:
    columns = anchored(task, Path.cwd()).model_dump(exclude_unset=True)
    instance_id, statement = (
        x.encode(errors="replace").decode() for x in (task.instance_id, task.problem_statement)
    )
    return {
        "data_source": "repairgym",
        "agent_name": AGENT_NAME,
        # verl filters rows by this prompt's length. What the model reads comes from the env.
        "prompt": [
            {"role": "system", "content": make_toolset("default").system_prompt},
            {"role": "user", "content": statement},
        ],
        "ability": "code",
        "reward_model": {"style": "rule", "ground_truth": instance_id},
        "extra_info": {
            "index": index,
            "instance_id": instance_id,
            "task": json.dumps(columns | {"repairgym_format": task.repairgym_format}, default=plain_value),
        },
    }
