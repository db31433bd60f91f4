"""Building tasks ahead of their first use."""

from collections.abc import Callable
from contextlib import nullcontext

from repairgym.agents.asking import Asker
from repairgym.agents.config import EpisodeConfig
from repairgym.agents.recipes import with_working_recipe
from repairgym.agents.specs import PolicySource
from repairgym.datasets.tasks import TaskSource, load_tasks
from repairgym.errors import RepairGymError, joined
from repairgym.executors.jobs import run_jobs
from repairgym.harness.prepare import prepare
from repairgym.images.results import ImageResult
from repairgym.sandbox.backends import get_backend
from repairgym.sandbox.protocol import Backend
from repairgym.task import Task


def build(
    tasks: TaskSource,
    *,
    backend: str | Backend = "auto",
    workers: int | None = None,
    policy: PolicySource | None = None,
    base_url: str | None = None,
    on_result: Callable[[ImageResult], object] | None = None,
) -> list[Task]:
    """The tasks with `image` set, and with the patches and test lists of any that only pointed to them.

    A row that names a published image keeps that name; `on_result` always sees our tag. On the docker
    backend, each image is then in the engine under that tag. A task that fails stops no other;
    `BuildError`, or `InputError` for bad rows, is raised at the end. Where no inferred recipe works,
    a `policy` proposes others, and the task is returned with the one that passed the build's check.
    """
    selected, chosen = load_tasks(tasks), get_backend(backend)
    asker = None if policy is None else Asker(policy, EpisodeConfig(base_url=base_url))

    def build_one(task: Task) -> Task:
        if asker and not (task.published_image or task.similarity_only):
            task = with_working_recipe(task, asker, chosen)
        prepared = prepare(task, chosen)
        if load := getattr(chosen, "load", None):
            load(prepared.image)
        return prepared.task.model_copy(update={"image": prepared.image.tag})

    built, errors = {}, []
    with asker or nullcontext():
        for task, result in run_jobs(build_one, selected, workers):
            if isinstance(result, RepairGymError):
                errors.append(result)
            else:
                built[task.instance_id] = result.model_copy(
                    update={"image": task.published_image or result.image}
                )
            if on_result:
                on_result(
                    ImageResult.of(task.instance_id, result.image if isinstance(result, Task) else result)
                )
    if errors:
        raise joined(f"{len(errors)} of {len(selected)} tasks could not be built.", errors)
    return [built[instance_id] for instance_id in selected.ids]
