"""Bringing published images into the store ahead of their first use."""

import os
from collections.abc import Callable

from repairgym.datasets.tasks import TaskSource, load_tasks
from repairgym.errors import InputError, RepairGymError, joined
from repairgym.executors.jobs import run_jobs
from repairgym.images.published import import_published
from repairgym.images.pulled import pull
from repairgym.images.results import ImageResult
from repairgym.images.sources import is_image_name
from repairgym.sandbox.backends import get_backend
from repairgym.sandbox.protocol import Backend

_TASK_FILES = (".json", ".jsonl", ".gz", ".parquet")


def names_an_image(source: str) -> bool:
    """Whether a word that could name either tasks or an image names an image."""
    names_tasks = source == "starter" or source.startswith("hf:") or source.endswith(_TASK_FILES)
    on_disk = source.startswith(("oci", "docker-archive:")) and ":" in source
    return is_image_name(source) and (on_disk or not (names_tasks or os.path.exists(source)))


def pull_images(
    source: TaskSource,
    *,
    backend: str | Backend = "auto",
    workers: int | None = None,
    on_result: Callable[[ImageResult], object] | None = None,
) -> dict[str, str]:
    """Import each task's published image, and return the tags by instance id. Other tasks are passed over.

    Given an image's name, only pulls it. A task that fails stops no other; `BuildError`, or `InputError`
    for bad rows, is raised at the end.
    """
    report = on_result or (lambda _: None)
    if isinstance(source, str) and names_an_image(source):
        report(ImageResult(source, tag := pull(source).image.tag))
        return {source: tag}
    tasks = load_tasks(source)
    wanted = {number: task.instance_id for number, task in enumerate(tasks) if task.published_image}
    if not wanted:
        raise InputError("None of these tasks names a published image. Use `repairgym build` for them.")
    chosen = get_backend(backend)

    def import_one(number: int) -> str:
        image = import_published(tasks[number], chosen).image
        if load := getattr(chosen, "load", None):
            load(image)
        return image.tag

    tags, errors = {}, {}
    for number, result in run_jobs(import_one, list(wanted), workers):
        if isinstance(result, RepairGymError):
            errors[wanted[number]] = result
        else:
            tags[wanted[number]] = result
        report(ImageResult.of(wanted[number], result))
    if errors:
        causes = [type(error)(f"{name}: {error}") for name, error in errors.items()]
        raise joined(f"{len(errors)} of {len(wanted)} images could not be imported.", causes)
    return {name: tags[name] for name in wanted.values()}
