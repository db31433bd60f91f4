"""Builds tasks ahead of their first use, and asks a model for a recipe where the rules have run out."""

import json
import logging
import re
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass

from pydantic import ValidationError

from repairgym.agents.config import EpisodeConfig
from repairgym.agents.llm import LLMClient, NoUsableAnswer, code_in, section, user
from repairgym.agents.specs import PolicySource
from repairgym.datasets.tasks import TaskSource, load_tasks
from repairgym.errors import BuildError, InputError, RepairGymError, joined
from repairgym.harness.harbor import prepare_folder
from repairgym.harness.prepare import prepare
from repairgym.images.build import build_image, keep_as_image_of, read_snapshot
from repairgym.images.built import BuiltImage, ImageResult
from repairgym.images.snapshot import Snapshot
from repairgym.languages.registry import language_of
from repairgym.runs.driver import run_jobs
from repairgym.sandbox.backends import get_backend
from repairgym.sandbox.protocol import Backend
from repairgym.task import Recipe, Task

log = logging.getLogger(__name__)
_MOST_PROPOSALS = 4
_FIELDS = {"toolchain", "dependencies", "install", "rebuild"}
"""The fields that a model may set. The date, which keeps later releases out, and test settings are fixed."""
_PACKAGING = re.compile(
    r"setup\.(py|cfg)|pyproject\.toml|tox\.ini|(INSTALL|CONTRIBUTING)(\.\w+)?|\.github/workflows/(ci|tests?)\.ya?ml"
    r"|Cargo\.toml|package\.json|go\.mod|pom\.xml|CMakeLists\.txt|meson\.build"
)
_REQUEST = """\
A repository has to be built so that its tests can run offline, and the recipe below does not achieve that.
Find the cause in the log, and answer with one ```json block that holds the fields to change:

- "toolchain": conda-forge packages, such as "python=3.9" or "libxml2", and "debian:NAME" for Debian's.
- "dependencies": Python requirements, with pytest. They are locked as of {date}.
- "install": shell commands that install the repository in place. They run in its root, with uv and the
  network. There is no apt.
- "rebuild": shell commands that run offline before any tests, to compile what an edit has changed.

Each is a list of strings, and replaces the whole field. A field that you leave out is inferred again.
Do not edit the repository's code or tests, and do not install the project itself from an index."""


@dataclass(frozen=True)
class _Attempt:
    recipe: Recipe
    failure: str


def with_working_recipe(task: Task, llm: LLMClient, backend: str | Backend) -> Task:
    """Give the task as it is if it builds and passes the check, and otherwise with a model's recipe.

    The accepted image is also stored as that of the task as given, so later commands need no model.
    """
    by_rules, failure, cause = _build(task, backend)
    if not failure:
        return task
    snapshot, given = read_snapshot(task, backend), task.recipe or Recipe()
    inferred = language_of(given, snapshot.files).infer_recipe(given, snapshot.files, snapshot.date)
    tries = [_Attempt(inferred, failure)]
    while len(tries) <= _MOST_PROPOSALS:
        try:
            proposal = _propose(task, snapshot, tries, llm)
        except NoUsableAnswer as error:
            log.warning("%s: the model gave no usable recipe: %s", task.instance_id, error)
            break
        changed = task.model_copy(update={"recipe": given.model_copy(update=proposal)})
        built, failure, _ = _build(changed, backend)
        if built and not failure:
            keep_as_image_of(task, built.model_copy(update={"recipe": _with_rebuild(built.recipe, proposal)}))
            return changed
        tries.append(_Attempt(inferred.model_copy(update=proposal), failure))
    if by_rules:  # What the check found may be the task's very bug.
        return task
    raise BuildError(
        f"{task.instance_id}: {tries[0].failure}\n"
        f"None of the model's {len(tries) - 1} recipes did better. Set the task's `recipe` yourself."
    ) from cause


def _build(task: Task, backend: str | Backend) -> tuple[BuiltImage | None, str, Exception | None]:
    try:
        built = build_image(task, backend)
    except (BuildError, InputError) as error:
        return None, str(error), error
    return built, built.problem, None


def _with_rebuild(recipe: Recipe, proposal: dict[str, object]) -> Recipe:
    """Put a proposal's `rebuild` into an image's recipe.

    The image records the inferred `rebuild`, since a task's own plays no part in the build.
    """
    return recipe.model_copy(update={"rebuild": proposal.get("rebuild", recipe.rebuild)})


def _propose(task: Task, snapshot: Snapshot, tries: list[_Attempt], llm: LLMClient) -> dict[str, object]:
    files = {
        x: blob.data.decode(errors="replace") for x, blob in snapshot.files.items() if _PACKAGING.fullmatch(x)
    }

    def ask(max_chars: int) -> str:
        parts = [_REQUEST.format(date=tries[0].recipe.date)]
        parts += [section(path, text, max_chars // 3 // len(files)) for path, text in files.items()]
        share = max_chars // 4 // len(tries)
        for number, each in enumerate(tries, 1):
            recipe = each.recipe.model_dump_json(include=_FIELDS - {"rebuild"}, exclude_none=True)
            parts += [section(f"Recipe {number}", recipe, share, "json"), section("Log", each.failure, share)]
        seed = llm.seed_for(task.instance_id, len(tries))
        return llm.ask_with_validation([user("\n\n".join(parts))], _validate, seed=seed)

    return _read(llm.shrink_to_context(ask))


def _read(answer: str) -> dict[str, object]:
    fields = json.loads(code_in(answer, holding=r"\{") or answer)
    if not isinstance(fields, dict) or not fields or fields.keys() - _FIELDS:
        raise ValueError(f"it must be a JSON object with some of the keys {', '.join(sorted(_FIELDS))}")
    if fields.get("install") == []:
        raise ValueError('"install" must install the repository; leave the field out to have it inferred')
    return Recipe.model_validate(fields).model_dump(exclude_none=True)


def _validate(answer: str) -> str | None:
    try:
        _read(answer)
    except ValidationError:
        return "each field must be a list of strings"
    except (json.JSONDecodeError, RecursionError):
        return "there is no ```json block that can be read"
    except ValueError as error:
        return str(error)
    return None


def build(
    tasks: TaskSource,
    *,
    backend: str | Backend = "auto",
    workers: int | None = None,
    policy: PolicySource | None = None,
    base_url: str | None = None,
    on_result: Callable[[ImageResult], object] | None = None,
) -> list[Task]:
    """Build the tasks, and return them with `image` set and any patches and test lists they pointed to.

    A row that names a published image keeps that name; `on_result` always sees our tag. On the docker
    backend, each image is then in the engine under that tag. A task that fails stops no other;
    `BuildError`, or `InputError` for bad rows, is raised at the end. Where no inferred recipe works,
    a `policy` proposes others, and the task is returned with the one that passed the build's check.
    """
    selected, chosen = load_tasks(tasks), get_backend(backend)
    llm = None if policy is None else LLMClient(policy, EpisodeConfig(base_url=base_url))

    def build_one(task: Task) -> Task:
        if llm and not (task.published_image or task.similarity_only or task.harbor):
            task = with_working_recipe(task, llm, chosen)
        prepared = prepare_folder(task, chosen) if task.harbor else prepare(task, chosen)
        if load := getattr(chosen, "load", None):
            load(prepared.image)
        return prepared.task.model_copy(update={"image": prepared.image.tag})

    built, errors = {}, []
    with llm or nullcontext():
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
