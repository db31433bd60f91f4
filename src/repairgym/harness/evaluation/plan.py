"""Plans an evaluation: which results it needs, under which keys, and where their files go.

A result's key is a hash of all that its verdict depends on. A report reads results only through a plan's
keys, so a stale result cannot enter it.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated

from pydantic import AfterValidator, StringConstraints

from repairgym.datasets.predictions import Prediction
from repairgym.datasets.runs import EVALUATION_STATE
from repairgym.datasets.sources import without_implied_image
from repairgym.files import content_key
from repairgym.harness.grading.grader import RULES_VERSION
from repairgym.harness.prepare import require_tests, task_key
from repairgym.sandbox.protocol import Limits
from repairgym.task import Task, public_address
from repairgym.verdict import Rules
from repairgym.versions import FORMAT_VERSION, FormatVersion, without_defaults

STATE = EVALUATION_STATE
_RESERVED_NAME = re.compile(rf"(?is){STATE}|.*\.(jsonl?|html)")
_LONGEST_NAME = 120
"""The most bytes in a name. A model's name and a run's id must fit in one file name together."""
_NOT_PLAIN = re.compile(r"^\.|[/\\]|~[0-9a-f]{16}$|^$")


Key = Annotated[str, StringConstraints(pattern="^[0-9a-f]{64}$")]
Predictions = Mapping[str, Sequence[Prediction]] | None
"""Each task's samples; None stands for the reference fixes."""


@dataclass(frozen=True, slots=True)
class Settings:
    rules: Rules
    full_suite: bool
    limits: Limits
    rules_version: int = RULES_VERSION


@dataclass(frozen=True, slots=True)
class Sample:
    number: int
    model: str
    key: Key
    strict_key: Key | None = None
    """Under a benchmark's rules, the key of the strict verdict that this one is compared with."""

    @property
    def keys(self) -> tuple[str, ...]:
        return (self.key, self.strict_key) if self.strict_key else (self.key,)


@dataclass(frozen=True, slots=True)
class Entry:
    repo: Annotated[str, AfterValidator(public_address)]
    task_key: Key
    samples: tuple[Sample, ...]
    """It is empty for a task with no prediction."""


@dataclass(frozen=True)
class Plan:
    settings: Settings
    tasks: dict[str, Entry]
    other_shards: dict[str, Entry] = field(default_factory=dict)
    """Tasks of the same selection that no shard in this plan has taken."""
    unmatched_ids: tuple[str, ...] = ()
    """The ids in the predictions that belong to no selected task."""
    duplicate_predictions: int = 0
    repairgym_format: FormatVersion = FORMAT_VERSION

    @property
    def models(self) -> set[str]:
        return {sample.model for entry in self.tasks.values() for sample in entry.samples}

    def left_out(self, earlier: "Plan") -> list[tuple[str, str]]:
        """List the pairs of task and model that an earlier plan has predictions for, and this one has not."""
        entries = self.other_shards | self.tasks
        ours = {(name, sample.model) for name, entry in entries.items() for sample in entry.samples}
        # A shard may have been given only its own predictions.
        unknown = {name for name, entry in self.other_shards.items() if not entry.samples}
        theirs = ((name, sample.model) for name, entry in earlier.tasks.items() for sample in entry.samples)
        return [pair for pair in theirs if pair not in ours and pair[0] not in unknown]

    def with_shards_of(self, earlier: "Plan | None") -> "Plan":
        """Add the other shards' tasks from a folder's earlier plan, except those known to be stale."""
        if earlier is None or earlier.settings != self.settings:
            return self
        # A shard may have been given only its own predictions.
        taken = {
            name: theirs
            for name, ours in self.other_shards.items()
            if (theirs := earlier.tasks.get(name))
            and (theirs == ours or (theirs.task_key == ours.task_key and not ours.samples))
        }
        return replace(
            self,
            tasks=self.tasks | taken,
            other_shards={name: entry for name, entry in self.other_shards.items() if name not in taken},
        )


@dataclass(frozen=True, slots=True)
class Job:
    """One patch for one task, however many samples hold it."""

    index: int
    """The task's position in the selection."""
    instance_id: str
    samples: tuple[Sample, ...]
    prediction: Prediction | None
    """It is None for the reference fix."""
    keys: tuple[str, ...]
    """The keys of the results to produce."""


def make_plan(
    tasks: Iterable[Task], predictions: Predictions, settings: Settings, shard: tuple[int, int]
) -> tuple[Plan, list[Job]]:
    """Give the plan and its jobs, ordered so that jobs with one image are together. No task is kept."""
    ours: dict[str, Entry] = {}
    others: dict[str, Entry] = {}
    by_image: dict[tuple[str, str], list[Job]] = {}
    for index, task in enumerate(tasks):
        if task.similarity_only:
            require_tests(task)
        row_key, name = task_key(without_implied_image(task)), task.instance_id
        given = [None] if predictions is None else predictions.get(name, ())
        samples = [(_sample(task, row_key, prediction, settings), prediction) for prediction in given]
        repo = public_address(task.repo or task.source or task.image or "")
        entry = Entry(repo, row_key, tuple(x for x, _ in samples))
        if index % shard[1] != shard[0]:
            others[name] = entry
            continue
        ours[name] = entry
        jobs: dict[str, Job] = {}
        for sample, prediction in samples:
            same = jobs[sample.key].samples if sample.key in jobs else ()
            jobs[sample.key] = Job(index, name, (*same, sample), prediction, sample.keys)
        by_image.setdefault((entry.repo, task.published_image or task.base_commit), []).extend(jobs.values())
    unmatched = tuple(sorted(name for name in predictions or () if name not in ours and name not in others))
    plan = Plan(settings, ours, others, unmatched)
    return plan, [job for image in sorted(by_image) for job in by_image[image]]


def _sample(task: Task, row_key: str, prediction: Prediction | None, settings: Settings) -> Sample:
    if prediction is None:
        number, model, patch = 0, "gold", [task.patch, "" if task.patch else "gold"]
    else:
        number, model, patch = prediction.sample, prediction.model, [prediction.patch, prediction.refused]

    def key(rules: Rules) -> str:
        limits = without_defaults(settings.limits)
        return content_key(row_key, patch, rules, settings.full_suite, limits, settings.rules_version)

    return Sample(number, model, key(settings.rules), None if settings.rules == "strict" else key("strict"))


# File names. Ids and model names are users' text, and must neither escape the folder nor collide.


def safe_name(text: str) -> str:
    """Turn text into a file name, unchanged where it is harmless. Different texts never share a name."""
    if text.isprintable() and len(text.encode()) <= _LONGEST_NAME and not _NOT_PLAIN.search(text):
        return text
    return _hashed(text)


def model_name(model: str) -> str:
    """Name a model's folder as SWE-bench does. Two models may share one, as each sample has its own."""
    name = (model or "None").replace("/", "__")
    return _hashed(name) if _RESERVED_NAME.fullmatch(name) else safe_name(name)


def task_names(instance_ids: Iterable[str]) -> dict[str, str]:
    """Name each task's folder, distinctly even where the file system ignores case or Unicode forms."""
    names = {instance_id: safe_name(instance_id) for instance_id in instance_ids}
    uses = Counter(map(_folded, names.values()))
    return {text: name if uses[_folded(name)] == 1 else _hashed(text) for text, name in names.items()}


def _folded(name: str) -> str:
    return unicodedata.normalize("NFD", name).casefold()


def _hashed(text: str) -> str:
    return f"{re.sub(r'[^A-Za-z0-9_-]', '_', text)[:60]}~{content_key(text)[:16]}"
