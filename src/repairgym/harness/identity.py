"""What makes two rows the same task, for everything that resumes."""

import json
import os
from contextlib import suppress

from repairgym.datasets.tasks import plain_value
from repairgym.errors import RepairGymError
from repairgym.files import content_key
from repairgym.images.git import FULL_COMMIT_ID, commit_id
from repairgym.task import DIFFICULTY_COLUMNS, Task


def task_key(task: Task) -> str:
    """Stored folders hold it, so it leaves out defaults: a column that a release adds changes no key."""
    row = task.model_dump(exclude={*DIFFICULTY_COLUMNS, "repairgym_format"}, exclude_defaults=True)
    if task.base_commit and os.path.isdir(task.location):
        with suppress(RepairGymError):  # The build says what is wrong.
            row["base_commit"] = commit_id(task.location, task.base_commit)  # A branch moves.
    # A commit's id names the same files in every clone, wherever a machine keeps it.
    if FULL_COMMIT_ID.fullmatch(row.get("base_commit", "")) and not task.location.startswith("pypi:"):
        row.pop("source", None)
    return content_key(json.loads(json.dumps(row, default=plain_value)))
