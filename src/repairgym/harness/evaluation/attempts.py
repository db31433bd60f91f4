"""Reads a run, an evaluation or a published report as attempts at tasks, so that any two can be compared."""

import itertools
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from repairgym.datasets.exports.selection import is_own
from repairgym.datasets.rows import Row, read_rows
from repairgym.datasets.runs import EPISODES, Run, load_run, read_manifest
from repairgym.datasets.tasks import TaskList
from repairgym.errors import InputError
from repairgym.harness.evaluation.folder import Folder
from repairgym.harness.evaluation.plan import Plan
from repairgym.trajectory import Trajectory

AttemptSource: TypeAlias = str | os.PathLike[str] | Run

_SOURCES = "Give the --out folder of `repairgym rollout` or `eval`, or a report of SWE-bench's."
_KEY_LENGTH = 16
"""A run keeps only so much of each task's key."""
_OFFICIAL_LISTS = {
    "incomplete_ids": "no_prediction",
    # That harness counts a patch that does not apply, or that hangs, among its errors.
    **dict.fromkeys(("unresolved_ids", "empty_patch_ids", "error_ids"), "unresolved"),
    "infra_failure_ids": "error",
    "pending_ids": "pending",
    "resolved_ids": "resolved",
}
_LEADERBOARD_LISTS = {
    **dict.fromkeys(("generated", "no_generation"), "unresolved"),
    **dict.fromkeys(("no_logs", "install_fail", "reset_failed"), "error"),
    "resolved": "resolved",
}
"""The outcome of the tasks in each list of a report. A later list overrules an earlier one."""


class Attempt(NamedTuple):
    outcome: str
    """A verdict's outcome, or else `error`, `pending` or `no_prediction`."""
    reward: float | None = None
    tampered: bool = False
    log_only: bool = False
    script_only: bool = False
    cost: Mapping[str, float] = {}

    @property
    def is_error(self) -> bool:
        return self.outcome == "error"

    @property
    def is_graded(self) -> bool:
        return self.outcome not in ("error", "pending", "no_prediction")


@dataclass
class TaskAttempts:
    attempts: list[Attempt] = field(default_factory=list)
    repo: str = ""
    key: str = ""
    """The start of the hash of the task's row, where that is known."""
    has_tests: bool = True

    @property
    def graded(self) -> list[Attempt]:
        return [attempt for attempt in self.attempts if attempt.is_graded]


@dataclass(frozen=True)
class Side:
    """One of the two things that are compared."""

    kind: str
    path: Path | None
    tasks: dict[str, TaskAttempts]
    policy: str = ""
    is_reference: bool = False
    grading: Mapping[str, Any] = field(default_factory=dict)
    """What is known of how the verdicts were reached."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    rows: TaskList = field(default_factory=TaskList)
    """The tasks themselves, which only a run keeps."""

    @cached_property
    def row_ids(self) -> frozenset[str]:
        return frozenset(self.rows.ids)


def cost_of(episode: Trajectory) -> dict[str, float]:
    """Count what an episode took, over all its conversations or its whole search."""
    turns, tree = [x for each in episode.conversations() for x in each.turns], episode.search
    replies = (x for each in episode.conversations() for x in each.messages if is_own(x))
    return {
        "replies": tree.replies if tree else sum(1 for _ in replies),
        "prompt_tokens": tree.prompt_tokens if tree else sum(turn.prompt_tokens for turn in turns),
        "sampled_tokens": (tree or episode).sampled_tokens,
        "verifier_tokens": tree.verifier_tokens if tree else 0,
        "seconds": sum(episode.timings.values()),
    }


def read_side(source: AttemptSource, tasks: TaskList | None) -> Side:
    """Read a source. `tasks` is the set that a published report is for, in case it does not list them all."""
    if isinstance(source, Run):
        return _from_run(source)
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"An object of type {type(source).__name__} cannot be compared. {_SOURCES}")
    path = Path(source).expanduser().absolute()
    # An evaluation's own files stand for its folder, which has every sample.
    evaluation = Folder(path.parent if path.name in ("report.json", "verdicts.jsonl") else path)
    if path.exists() and (plan := evaluation.plan()):
        return _from_evaluation(evaluation, plan)
    folder = path.parent if path.name == EPISODES and path.is_file() else path
    if manifest := read_manifest(folder):
        if manifest["kind"] == "train":
            raise InputError(
                f"{source}: this is a training run. Give one of its steps' folders, under `held-out` or "
                "`rollouts`, or a rollout of its model."
            )
        return _from_run(load_run(folder))
    if not path.is_file():
        raise InputError(f"{source}: there is no run, evaluation or report here. {_SOURCES}")
    return _from_report(path, tasks)


def _from_run(run: Run) -> Side:
    keys, versions, is_reference = run.config.get("tasks", {}), set(), False
    tasks = {
        task.instance_id: TaskAttempts(
            [], task.project, keys.get(task.instance_id, ""), not task.similarity_only
        )
        for task in run.tasks
        if task.problem_statement.strip()  # No other is played.
    }
    for episode in run:
        marks = (bool(episode.tampering), episode.log_only, episode.script_only)
        task = tasks.setdefault(episode.instance_id, TaskAttempts([], episode.repo))
        task.attempts.append(Attempt(episode.outcome, episode.reward, *marks, cost_of(episode)))
        task.has_tests &= episode.outcome != "untested"
        is_reference |= episode.is_reference
        if (
            episode.resolved
        ):  # A run that resumes grades only its passes again. The first rules had no number.
            versions.add(episode.rules_version or 1)
    for task in tasks.values():
        task.attempts += [Attempt("pending")] * (run.config.get("samples", 1) - len(task.attempts))
    grading = {"rules": "strict", "full_suite": bool(run.config.get("full_suite"))}
    grading |= {"rules_version": min(versions)} if versions else {}
    settings = {"harness": None} | {key: value for key, value in run.config.items() if key != "tasks"}
    policy = str(run.config.get("policy", ""))
    return Side("rollout", run.path, tasks, policy, is_reference, grading, settings, run.tasks)


def _from_evaluation(folder: Folder, plan: Plan) -> Side:
    def attempt(key: str) -> Attempt:
        if (result := folder.results.get(key)) is None:
            return Attempt("pending")
        return Attempt(result.outcome, tampered=bool(result.tampering), log_only=result.log_only)

    tasks = {}
    for name, entry in (plan.other_shards | plan.tasks).items():
        # A shard may have been given only its own predictions.
        unknown = Attempt("no_prediction" if name in plan.tasks else "pending")
        attempts = [attempt(sample.key) for sample in entry.samples] or [unknown]
        tasks[name] = TaskAttempts(attempts, entry.repo, entry.task_key[:_KEY_LENGTH])
    grading = asdict(plan.settings)
    settings = {"policy": ", ".join(sorted(plan.models)), "limits": grading.pop("limits")}
    return Side("eval", folder.root, tasks, settings["policy"], plan.models == {"gold"}, grading, settings)


def _from_report(path: Path, tasks: TaskList | None) -> Side:
    """Read the report of SWE-bench's harness, or the `results.json` of an entry on its leaderboard."""
    rows: Sequence[Row] = list(itertools.islice(read_rows(path), 2))
    is_official = bool(rows) and rows[0].get("resolved_ids") is not None
    if len(rows) != 1 or not (is_official or isinstance(rows[0].get("resolved"), list)):
        raise InputError(
            f"{path}: this is no report, which has `resolved_ids` or `resolved`. "
            "Grade predictions with `repairgym eval`, and give its --out folder."
        )
    [row], lists = rows, _OFFICIAL_LISTS if is_official else _LEADERBOARD_LISTS
    lists_failures = row.get("unresolved_ids" if is_official else "generated") is not None
    if not (lists_failures or tasks):
        raise InputError(f"{path}: it does not list the tasks that failed. Give its task set as --tasks.")
    outcomes = dict.fromkeys(tasks.ids if tasks else (), "no_prediction" if lists_failures else "unresolved")
    outcomes |= {name: outcome for column, outcome in lists.items() for name in row.texts(column)}
    grading = {
        key: value for key in ("rules", "rules_version", "full_suite") if (value := row.get(key)) is not None
    }
    found = {name: TaskAttempts([Attempt(outcome)]) for name, outcome in outcomes.items()}
    return Side("report", path, found, grading={"rules": "swebench"} | grading)
