"""Plans a run and its stages, and checks their models, data and settings before any work.

Importing this loads no torch.
"""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any

from repairgym.agents.config import RolloutConfig
from repairgym.agents.loop import make_env
from repairgym.datasets.exports.selection import Benchmarks
from repairgym.datasets.runs import is_served_by_chat_api, predates_chat_formats, read_manifest
from repairgym.datasets.tasks import TaskList, blank_statements, load_tasks, with_statements
from repairgym.errors import InputError
from repairgym.files import content_key
from repairgym.harness.grading.rewards import reward_of
from repairgym.harness.testing.session import runners_for
from repairgym.inference.pipelines import load_agent
from repairgym.inference.search import check_search
from repairgym.inference.verifiers.specs import load_verifier
from repairgym.mining.source import read_recipe, read_source
from repairgym.mining.synthesis.supply import project_snapshots
from repairgym.mining.synthesis.synth import checked_kinds
from repairgym.rl.checkpoints import FITTED_TASKS
from repairgym.rl.config import ModelKind, SynthConfig, TrainConfig
from repairgym.rl.offline.dataset import OfflineDataset, read_samples
from repairgym.rollouts import fingerprint_tasks
from repairgym.runs.driver import check_executor
from repairgym.task import Task

_NAME = re.compile(r"(?!model$)[A-Za-z0-9][A-Za-z0-9_-]{0,63}")
_MOST_ROUNDS = 1000
# A model, or the server that will hold it, may not exist before the earlier stages have run.
_NEEDS_A_MODEL = re.compile(r"(?:(?!python:)[\w-]+:)?(?:hf|vllm|openai):|value:")


@dataclass(frozen=True)
class TrainPlan:
    model: str
    config: TrainConfig
    data: TaskList | OfflineDataset
    held_out: TaskList
    given: Mapping[str, TaskList] = field(default_factory=dict)
    """The `tasks` and `held_out` that identify the run, including tasks without a statement."""

    @property
    def value_model(self) -> str:
        """The name or path of the model that initializes the value model."""
        return model_name(self.config.value_model or self.model)

    @property
    def main_model(self) -> str:
        """The name or path of the model that initializes the run's main result."""
        return self.value_model if self.config.traits.result is ModelKind.VALUE else self.model

    def describe(self, config: TrainConfig) -> dict[str, Any]:
        """Describe the run for `run.json`. `config` is the plan's own, as fitted to the device."""
        described = {"model": self.model, **config.model_copy(update={"held_out": None}).describe()}
        held_out = self.given.get("held_out", self.held_out)
        described["held_out"] = _fingerprint(held_out) if self.held_out else None
        if isinstance(self.data, OfflineDataset):
            return described | {"method": self.data.method, "episodes": self.data.fingerprint}
        return described | {"tasks": fingerprint_tasks(self.given.get("tasks", self.data))}


def make_plan(data: Any, model: str | os.PathLike[str], config: TrainConfig) -> TrainPlan:
    held_out = _check_settings(config)
    given = {"held_out": held_out}
    loaded: TaskList | OfflineDataset
    if not config.traits.is_online:
        loaded = read_samples(data, config)
        _refuse_overlap(held_out, loaded.tasks, loaded.ids)
    else:
        given["tasks"] = load_tasks(data)
        loaded = with_statements(given["tasks"])
        _refuse_overlap(held_out, loaded, loaded.ids)
        _check_env(loaded, config)
        if not config.trust_logs:
            _refuse_log_only(loaded)
    return TrainPlan(
        model_name(model), config, loaded, with_statements(held_out) if config.plays else TaskList(), given
    )


def _check_settings(config: TrainConfig) -> TaskList:
    """Check all that can be checked without the training data, and return the held-out tasks."""
    config.check()
    check_executor(config.executor)
    if config.held_out is None:
        return TaskList()
    if not isinstance(config.held_out, os.PathLike | Iterable):
        raise InputError(f"`held_out` is {config.held_out!r}. Give a task file, `starter` or hf:NAME.")
    held_out = load_tasks(config.held_out)
    _check_env(held_out, config)
    return held_out


def _refuse_overlap(held_out: TaskList, tasks: Iterable[Task], ids: Iterable[str]) -> None:
    """Refuse to train on held-out tasks. `ids` names the training tasks; `tasks` has those that are known."""
    if not held_out:
        return
    benchmarks = Benchmarks([held_out])
    trained = set(ids)
    shared = {name for name in trained if benchmarks.has_id(name)}
    shared |= {task.instance_id for task in tasks if task.instance_id in trained and benchmarks.overlap(task)}
    if shared:
        raise InputError(
            f"{len(shared)} of the training tasks, such as {min(shared)}, are also in `held_out`, by their "
            "id, fix, commit or statement. Remove them from one of the two."
        )


def model_name(model: str | os.PathLike[str]) -> str:
    return os.path.expanduser(os.fspath(model).removeprefix("hf:").removeprefix("value:"))


def _first_playable(tasks: TaskList) -> Task:
    """Pick a task to try an env with. If no task has a statement, the env will say so."""
    return tasks.by_id(next((x for x in tasks.ids if x not in blank_statements(tasks)), tasks.ids[0]))


def _check_env(tasks: TaskList, config: TrainConfig) -> None:
    make_env(_first_playable(tasks), config).close()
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


@dataclass(frozen=True)
class Stage:
    name: str
    config: TrainConfig | RolloutConfig
    data: Any
    """For a `synth` stage, either a `TaskList` to choose from, or a list of snapshots to put bugs into."""
    model: str
    """For a `rollout` stage, its policy."""

    @property
    def trains(self) -> bool:
        return isinstance(self.config, TrainConfig) and not isinstance(self.config, SynthConfig)


def plan_stages(data: Any, model: str | os.PathLike[str], config: TrainConfig, out: Path) -> list[Stage]:
    """Check every stage now, so that a mistake in the last is not found after days."""
    planner = _Planner(data, model_name(model), config, out)
    for number, round_number, given in _in_order(config.stages):
        own = {key: value for key, value in given.items() if key != "rounds"}
        name = own.pop("name", f"stage-{number}")
        try:
            if not (isinstance(name, str) and _NAME.fullmatch(name)):
                raise InputError("its name is its folder's. Give a new one, of letters, digits, - and _.")
            planner.add(f"{name}-{round_number}" if round_number else name, own, round_number)
        except InputError as error:
            raise InputError(f"Stage {number} ({name}): {error}") from None
    if not any(stage.trains for stage in planner.stages):
        raise InputError(
            "No stage trains. Add one whose `method` is not rollout or synth, or use `repairgym rollout`."
        )
    return planner.stages


def _in_order(stages: Sequence[Mapping[str, Any]]) -> Iterator[tuple[int, int, Mapping[str, Any]]]:
    """Yield each stage with its number and round (or 0). Neighbours with equal `rounds` repeat together."""
    for number, stage in enumerate(stages, 1):
        if type(rounds := stage.get("rounds", 1)) is not int or not 1 <= rounds <= _MOST_ROUNDS:
            raise InputError(
                f"Stage {number}: `rounds` is {rounds!r}. Give a whole number from 1 to {_MOST_ROUNDS}."
            )
    for rounds, neighbours in groupby(enumerate(stages, 1), lambda pair: pair[1].get("rounds")):
        block = list(neighbours)
        for round_number in range(1, rounds + 1) if rounds else [0]:
            yield from ((number, round_number, stage) for number, stage in block)


def _adapter_settings(config: TrainConfig) -> tuple[object, ...] | None:
    return (config.lora_rank, config.lora_alpha, config.lora_targets) if config.lora_rank else None


class _Planner:
    """Plans stages one by one. Each starts from the latest policy, tasks, episodes and verifier before it."""

    def __init__(self, data: Any, model: str, config: TrainConfig, out: Path) -> None:
        self.stages: list[Stage] = []
        self._shared = {key: getattr(config, key) for key in config.model_fields_set - {"stages"}}
        # Tasks may be given as an iterator, and several stages read them.
        self._tasks = data if isinstance(data, str | os.PathLike) else load_tasks(data)
        self._out, self._policy = out, model
        self._adapted: tuple[object, ...] | None = None
        """The adapter settings of the stage that made `_policy`, if it has an adapter."""
        self._fitted: Path | None = None
        """The file in which the latest `synth` stage will leave its tasks."""
        self._snapshots: dict[object, list[Task]] = {}
        self._played: Stage | None = None
        self._verifier: str | None = None
        self._trained_by: dict[str, str] = {}
        """The latest judge, and each method's latest value model."""

    def add(self, name: str, own: dict[str, Any], round_number: int) -> None:
        if any(stage.name.lower() == name.lower() for stage in self.stages):
            raise InputError(f"the folder {name} is an earlier stage's. Give a new one as `name`.")
        for key in ("data", "model", "policy"):
            if not isinstance(own.get(key, ""), str | os.PathLike | (Iterable if key == "data" else str)):
                raise InputError(f"`{key}` is {own[key]!r}. Give text.")
        match own.get("method"):
            case "rollout":
                self.stages.append(self._rollout(name, own, round_number))
            case "synth":
                self.stages.append(self._synth(name, own))
            case _:
                self.stages.append(self._training(name, own, round_number))

    def _began_with(self, name: str) -> dict[str, Any]:
        """Read the settings of a stage that has begun."""
        return dict((read_manifest(self._out / name) or {}).get("config", {}))

    def _latest_policy(self, name: str, config: TrainConfig | None = None) -> str:
        """Name the latest policy for the stage `name`: its adapter, wherever that stage can take it."""
        if not self._adapted or (config and _adapter_settings(config) not in (None, self._adapted)):
            return self._policy
        began, merged = self._began_with(name), Path(self._policy)
        # Earlier releases handed on the merged model, and a stage must resume with what it began with.
        start = Path(str(began.get("model") or began.get("policy")).removeprefix("hf:"))
        if start.parts[-2:] == merged.parts[-2:]:
            return self._policy
        return str(merged.with_name("adapter"))

    def _rollout(self, name: str, own: dict[str, Any], round_number: int) -> Stage:
        del own["method"]
        policy = str(own.pop("policy", f"hf:{self._latest_policy(name)}"))
        fitted = None if "data" in own else self._fitted
        # Fitted tasks do not exist yet, so the settings are tried on the command's.
        tasks = load_tasks(own.pop("data", self._tasks))
        shared = TrainConfig.load(self._shared)
        replays_fixes = policy in ("reference", "demonstration")
        defaults: dict[str, Any] = {"samples": 1 if replays_fixes else shared.group_size}
        if own.get("search"):
            defaults = {"verifier": self._verifier}
        # The shared server is for training: it holds no merged model, and is no other policy's address.
        # What is exported from these episodes may read any test's result.
        settings = shared.for_episodes(base_url=None, fail_fast=self._shared.get("fail_fast"))
        if predates_chat_formats(began := self._began_with(name)) and is_served_by_chat_api(began):
            settings = settings.model_copy(update={"tool_calls": began["tool_calls"]})
        config = RolloutConfig.load(settings, **defaults | own)
        if round_number:  # A policy that has not changed would play the same episodes again.
            config = RolloutConfig.load(config, seed=config.seed + round_number - 1)
        check_search(config, tasks)
        make_env(_first_playable(tasks), config).close()
        if not _NEEDS_A_MODEL.match(policy):
            load_agent(policy, tasks, config)
        if isinstance(config.verifier, str) and not _NEEDS_A_MODEL.match(config.verifier):
            load_verifier(config.verifier, config).close()
        held_out = _check_settings(shared.model_copy(update={"base_url": None}))
        if not fitted:
            _refuse_overlap(held_out, tasks, tasks.ids)
        self._played = Stage(name, config, fitted or tasks, policy)
        return self._played

    def _synth(self, name: str, own: dict[str, Any]) -> Stage:
        data, start = own.pop("data", None), own.pop("model", None)
        # Nothing is trained, so the engine needs no reference model.
        config = SynthConfig.load({**self._shared, **own}, method="grpo", kl_coef=0.0)
        if config.stages:
            raise InputError("stages cannot be nested. List them one after the other.")
        model = model_name(start or self._latest_policy(name, config))
        if data is not None and (config.source or config.kinds is not None):
            raise InputError(
                "`data` gives tasks to choose from, and `source` and `kinds` are for making new ones. "
                "Remove one or the other."
            )
        if data is None:
            _check_settings(config)
            _check_env(load_tasks(self._tasks)[:1], config)
            checked_kinds(config.kinds, None)
            data = self._snapshots_for(config)
        else:
            data = make_plan(data, model, config).data
        self._fitted = self._out / name / FITTED_TASKS
        return Stage(name, config, data, model)

    def _snapshots_for(self, config: SynthConfig) -> list[Task]:
        """Read the projects of a `synth` stage, once for all its rounds."""
        if (key := (config.source, config.recipe)) not in self._snapshots:
            recipe = read_recipe(config.recipe)
            named = [read_source(source).snapshot_task(recipe) for source in dict.fromkeys(config.source)]
            self._snapshots[key] = named or project_snapshots(load_tasks(self._tasks))
        if not self._snapshots[key]:
            raise InputError("no task names a repository or a release to put bugs into. Give `source`.")
        return self._snapshots[key]

    def _training(self, name: str, own: dict[str, Any], round_number: int) -> Stage:
        data, start = own.pop("data", None), own.pop("model", None)
        config = TrainConfig.load({**self._shared, **own})
        if config.stages:
            raise InputError("stages cannot be nested. List them one after the other.")
        # With one seed, each round would draw the same tasks. A stage keeps the seed that it began with.
        if round_number and config.traits.is_online and self._began_with(name).get("seed") != config.seed:
            config = TrainConfig.load(config, seed=config.seed + round_number - 1)
        earlier, is_judge = self._trained_by.get(config.method), config.traits.result is ModelKind.JUDGE
        if earlier and config.trains_value_model and "value_model" not in own:
            config = TrainConfig.load(config, value_model=earlier)
        model = model_name(start or (earlier if earlier and is_judge else self._latest_policy(name, config)))

        if config.traits.is_online and data is None and self._fitted:
            _check_settings(config)
            data = self._fitted
        elif config.traits.is_online or data is not None:
            data = self._tasks if data is None else data
            make_plan(data, model, config)
        elif self._played:
            held_out = _check_settings(config)
            if isinstance(played := self._played.data, TaskList):
                _refuse_overlap(held_out, played, played.ids)
            data = self._out / self._played.name
        else:
            raise InputError(
                f"`{config.method}` needs episodes. "
                'Give it `data`, or put a `method = "rollout"` stage first.'
            )

        folder = self._out / name
        if config.trains_policy:
            self._policy, self._adapted = str(folder / "model"), _adapter_settings(config)
        if config.trains_value_model:
            self._trained_by[config.method] = str(folder / "value")
            self._verifier = f"value:{folder / 'value'}"
        elif is_judge:
            self._trained_by[config.method] = str(folder / "model")
            self._verifier = f"judge:hf:{folder / 'model'}"
        return Stage(name, config, data, model)
