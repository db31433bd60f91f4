"""Which tasks are cheap to run on the same machine."""

from repairgym.task import Task


def kin_of(task: Task) -> tuple[str, str]:
    """Equal for tasks whose images are the same, or differ only by a thin layer."""
    return (task.published_image, "") if task.published_image else (task.location, task.base_commit)
