"""One run's model, data and settings, checked before any work. Importing this loads no torch."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from repairgym.agents.loop import make_env
from repairgym.agents.rollouts import fingerprint_tasks
from repairgym.datasets.task_list import TaskList, blank_statements
from repairgym.datasets.tasks import load_tasks, with_statements
from repairgym.errors import InputError
from repairgym.executors.jobs import check_executor
from repairgym.files import content_key
from repairgym.harness.grading.rewards import reward_of
from repairgym.harness.testing.session import runners_for
from repairgym.rl.config import TrainConfig
from repairgym.rl.held_out import refuse_overlap
from repairgym.rl.offline.lessons import Lessons
from repairgym.rl.offline.reading import read_lessons
from repairgym.task import Task


@dataclass(frozen=True)
class Plan:
    model: str
    config: TrainConfig
    data: TaskList | Lessons
    held_out: TaskList
    given: Mapping[str, TaskList] = field(default_factory=dict)
    """The `tasks` and `held_out` that identify the run, with those that have no statement."""

    @property
    def value_model(self) -> str:
        """What one starts from."""
        return model_name(self.config.value_model or self.model)

    @property
    def first_model(self) -> str:
        """What the run's main result starts from."""
        return self.value_model if self.config.method == "ppm" else self.model

    def describe(self, config: TrainConfig) -> dict[str, Any]:
        """For `run.json`. `config` is the plan's, as fitted to the device."""
        described = {"model": self.model, **config.model_copy(update={"held_out": None}).describe()}
        held_out = self.given.get("held_out", self.held_out)
        described["held_out"] = _fingerprint(held_out) if self.held_out else None
        if isinstance(self.data, Lessons):
            return described | {"method": self.data.method, "episodes": self.data.fingerprint}
        return described | {"tasks": fingerprint_tasks(self.given.get("tasks", self.data))}


def make_plan(data: Any, model: str | os.PathLike[str], config: TrainConfig) -> Plan:
    held_out = check_settings(config)
    given = {"held_out": held_out}
    loaded: TaskList | Lessons
    if config.method != "grpo":
        loaded = read_lessons(data, config)
        refuse_overlap(held_out, loaded.tasks, loaded.ids)
    else:
        given["tasks"] = load_tasks(data)
        loaded = with_statements(given["tasks"])
        refuse_overlap(held_out, loaded, loaded.ids)
        _check_env(loaded, config)
        if not config.trust_logs:
            _refuse_log_only(loaded)
    return Plan(
        model_name(model), config, loaded, with_statements(held_out) if config.plays else TaskList(), given
    )


def check_settings(config: TrainConfig) -> TaskList:
    """All that can be checked without the training data. Gives the held-out tasks."""
    config.check()
    check_executor(config.executor)
    if config.held_out is None:
        return TaskList()
    if not isinstance(config.held_out, os.PathLike | Iterable):
        raise InputError(f"`held_out` is {config.held_out!r}. Give a task file, `starter` or hf:NAME.")
    held_out = load_tasks(config.held_out)
    _check_env(held_out, config)
    return held_out


def model_name(model: str | os.PathLike[str]) -> str:
    return os.path.expanduser(os.fspath(model).removeprefix("hf:").removeprefix("value:"))


def first_playable(tasks: TaskList) -> Task:
    """Gives a task to try an env with. Where none has a statement, the env will say so."""
    return tasks.by_id(next((x for x in tasks.ids if x not in blank_statements(tasks)), tasks.ids[0]))


def _check_env(tasks: TaskList, config: TrainConfig) -> None:
    make_env(first_playable(tasks), config).close()
    untested = [task for task in tasks if task.similarity_only]
    if untested and config.env == "repairgym/Repair-v0":
        raise InputError(
            f"{len(untested)} of the tasks, such as {untested[0].instance_id}, are similarity-only and have "
            'no sandbox. Set `preset = "swe-rl"` or `env = "repairgym/Patch-v0"`.'
        )
    if untested:
        reward_of(untested[0], config.reward)


def _refuse_log_only(tasks: TaskList) -> None:
    if names := [x.instance_id for x in tasks if not x.similarity_only and runners_for(x) == ("log",)]:
        raise InputError(
            f"{len(names)} of the tasks, such as {names[0]}, can only be graded from a test log, which a "
            "policy can learn to forge. Leave them out, or set `trust_logs = true` in the config."
        )


def _fingerprint(tasks: TaskList) -> str:
    return f"{len(tasks)} tasks, {content_key(fingerprint_tasks(tasks))[:16]}"
