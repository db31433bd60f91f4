"""Implements `synth`, which makes tasks by putting bugs into a project's working code."""

import logging
import os
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import closing
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

from repairgym.agents.specs import PolicySource
from repairgym.errors import BuildError, InputError
from repairgym.harness.grading.grader import RULES_VERSION
from repairgym.harness.prepare import PreparedTask, prepare
from repairgym.images.build import read_snapshot
from repairgym.languages import mutation
from repairgym.languages.mutation import Mutation
from repairgym.languages.registry import language_of
from repairgym.mining.candidates import COVERING_TESTS, HIDING, MODEL, STATEMENT, VALIDATION
from repairgym.mining.layout import has_tests_inside, is_code
from repairgym.mining.pipeline import Funnel, Outcome, TaskPipeline
from repairgym.mining.source import RecipeSource, read_recipe, read_source, unbuildable
from repairgym.mining.statements import Writer
from repairgym.mining.synthesis import model_bugs
from repairgym.mining.synthesis.batches import COMBINED, Batch, TryBatch
from repairgym.mining.synthesis.hiding import PytestTestRemover
from repairgym.mining.synthesis.survey import (
    SuiteCoverage,
    covered_files,
    place_mutations,
    source_files,
    spread,
    survey_tests,
)
from repairgym.patches.changes import Tree
from repairgym.runs.journal import beside
from repairgym.sandbox.backends import check_backend, get_backend
from repairgym.sandbox.protocol import Backend
from repairgym.task import Recipe, Task

log = logging.getLogger(__name__)

KINDS = (*mutation.KINDS, model_bugs.KIND, COMBINED)
_SYNTHESIS_VERSION = 2
"""Part of the journal's keys. Raise it when the same bug could have another outcome."""
_SURVEY, _SURVEY_MARK = "survey.json", rb'"repairgym_format":\s*\d+,\s*"key":\s*"\w+",\s*"tests":'
_BATCH, _REBUILT_BATCH, _MODEL_BATCH = 20, 8, 4


def synth(
    source: str | os.PathLike[str],
    *,
    out: str | os.PathLike[str],
    limit: int | None = None,
    seed: int = 0,
    kinds: Iterable[str] | None = None,
    recipe: RecipeSource = None,
    policy: PolicySource | None = None,
    base_url: str | None = None,
    backend: str | Backend = "auto",
    workers: int | None = None,
    executor: str = "local",
    overwrite: bool = False,
    on_result: Callable[[Outcome], object] | None = None,
) -> Funnel:
    """Write validated tasks to `out` as JSON Lines, each with a bug put into `source`. The same call resumes.

    `source` is a git repository at its latest commit (a path, a URL or GitHub's `owner/name`) or
    `pypi:NAME==VERSION`. `seed` decides the order of the bugs, and `kinds` which are made. A `policy` writes
    bugs too, and the statements.
    """
    check_backend(backend)
    chosen = checked_kinds(kinds, policy)
    if not isinstance(seed, int):
        raise InputError(f"seed is {seed!r}. Give a whole number.")
    given, writer = read_recipe(recipe), Writer(policy=policy, base_url=base_url)
    snapshot = read_source(source).snapshot_task(given)
    with closing(writer):
        return inject_bugs(
            snapshot,
            out,
            chosen,
            seed,
            writer,
            limit=limit,
            backend=backend,
            workers=workers,
            executor=executor,
            on_result=on_result,
            inputs=[recipe, os.path.join(snapshot.location, ".git")],
            overwrite=overwrite,
        )


def inject_bugs(
    snapshot: Task,
    out: str | os.PathLike[str],
    kinds: Sequence[str],
    seed: int,
    writer: Writer,
    **options: Any,
) -> Funnel:
    """Do the work of `synth` on a task that has no bug yet. `options` go to the `TaskPipeline`."""
    inputs = (snapshot.model_dump_json(exclude_unset=True), seed, kinds, writer.describe())
    pipeline = TaskPipeline(
        out,
        settings=("synth", _SYNTHESIS_VERSION, RULES_VERSION, inputs),
        stages=(MODEL, COVERING_TESTS, HIDING, VALIDATION, STATEMENT),
        earlier=[("synth", 1, rules, inputs) for rules in range(1, RULES_VERSION + 1)],
        **options,
    )
    survey_file = beside(pipeline.out, _SURVEY)
    pipeline.output.claim(survey_file, lambda: bool(re.search(_SURVEY_MARK, survey_file.read_bytes())))
    with pipeline:
        files, job = surveyed_job(snapshot, pipeline.backend, pipeline.out, kinds, seed, writer)
        batches = plan(files, job.survey, kinds, seed, _BATCH if job.remover else _REBUILT_BATCH)
        if not batches:
            raise InputError(
                f"{snapshot.repo}: its tests run no code in which such a bug could go. They must call "
                "functions that lie outside the test folders, in a language that has a grammar here."
            )
        pipeline.run(job, batches)
    return pipeline.funnel


def surveyed_job(
    snapshot: Task, backend: str | Backend, out: Path, kinds: Collection[str], seed: int, writer: Writer
) -> tuple[Tree, TryBatch]:
    """Give a snapshot's files, and the job that tries bugs in them. The survey is kept beside `out`."""
    prepared, survey = _surveyed(snapshot, backend, out)
    remover = PytestTestRemover.of(prepared.baseline, survey) if prepared.runner.can_start_pytest else None
    return prepared.baseline, TryBatch(snapshot, backend, survey, remover, writer, seed, COMBINED in kinds)


def checked_kinds(kinds: Iterable[str] | None, policy: object) -> list[str]:
    if kinds is None:
        return [kind for kind in KINDS if kind != model_bugs.KIND or policy is not None]
    named = {kinds} if isinstance(kinds, str) else set(kinds)
    if unknown := named - set(KINDS):
        raise InputError(f"There is no kind of bug {min(map(str, unknown))!r}. Use {', '.join(KINDS)}.")
    if not named - {COMBINED}:
        raise InputError(
            f"There is no kind of bug to make or to combine. Add some of {', '.join(KINDS[:-1])}."
        )
    if model_bugs.KIND in named and policy is None:
        raise InputError("Only a model writes bugs of the kind `model`. Add --policy, such as openai:MODEL.")
    return [kind for kind in KINDS if kind in named]


def _surveyed(snapshot: Task, backend: str | Backend, out: Path) -> tuple[PreparedTask, SuiteCoverage]:
    try:
        prepared = prepare(snapshot, backend)
        sources = source_files(prepared)
        return prepared, survey_tests(prepared, sources, get_backend(backend), beside(out, _SURVEY))
    except BuildError as error:
        files = read_snapshot(snapshot, backend).files
        language = language_of(snapshot.recipe or Recipe(), files)
        code = [path for path in files if is_code(path, language)]
        if not any(
            "test" in x.lower() or language.is_test(x) or has_tests_inside(x, files[x], language)
            for x in code
        ):
            raise InputError(
                f"{snapshot.repo} has no tests, so nothing could reveal a bug. Give a project "
                "that has some. If a release leaves them out, give its git repository."
            ) from None
        raise unbuildable(snapshot, str(error), out, backend) from None


def plan(
    files: Tree, survey: SuiteCoverage, kinds: Collection[str], seed: int, size: int = _BATCH
) -> list[Batch]:
    """List every batch in order. The batches for a model alternate with the others."""
    placed, unreached = place_mutations(files, survey, kinds, seed)
    log.info("The tests reach %d mutations, and miss %d more in the same files", len(placed), unreached)
    written = []
    if model_bugs.KIND in kinds:
        found = (x for path in covered_files(survey) for x in model_bugs.functions_in(path, files[path].data))
        functions = spread([x for x in found if survey.covering(x.path, x.line)], survey, seed)
        categories, groups = model_bugs.BUG_CATEGORIES, _groups(functions, _MODEL_BATCH)
        written = [
            Batch(group, categories[(turn + at) % len(categories)])
            for turn in range(len(categories))
            for at, group in enumerate(groups)
        ]
    both = zip_longest(written, map(Batch, _groups(placed, size)))
    return [batch for batch in chain.from_iterable(both) if batch]


def _groups(items: Sequence[Mutation], size: int) -> list[tuple[Mutation, ...]]:
    return [tuple(items[start : start + size]) for start in range(0, len(items), size)]
