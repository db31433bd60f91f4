"""Whether this machine can start on a task without building or downloading anything."""

from repairgym.errors import RepairGymError
from repairgym.images import git
from repairgym.images.build import image_key, without_edits
from repairgym.images.built import BuiltImage
from repairgym.images.published import import_key
from repairgym.images.pulled import pull_key
from repairgym.store.home import Store
from repairgym.task import Task


def holds_image(task: Task) -> bool:
    """Whether the store has the task's image, or the one that its bug is put into. Reads only the store."""
    try:
        return any(
            Store.current().whole("images", key, BuiltImage, lambda built: built.stored_layers)
            for key in _keys(task)
        )
    except RepairGymError:  # Whoever gets the task will report it.
        return False


def _keys(task: Task) -> list[str]:
    if name := task.published_image:
        return [pull_key(name), import_key(task)]
    if task.location.startswith("pypi:"):
        revision = task.location
    elif git.FULL_COMMIT_ID.fullmatch(task.base_commit):
        revision = task.base_commit
    else:  # A branch or tag would have to be looked up.
        return []
    return [image_key(without_edits(task), revision), image_key(task, revision)]
