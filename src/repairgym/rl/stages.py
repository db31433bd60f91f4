"""Planning stages: each starts from what those before it gave. Importing this loads no torch."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

from repairgym.agents.config import RolloutConfig
from repairgym.agents.loop import make_env
from repairgym.agents.search.searching import check_search
from repairgym.agents.specs import load_policy
from repairgym.agents.verifiers.specs import load_verifier
from repairgym.datasets.tasks import load_tasks
from repairgym.errors import InputError
from repairgym.rl.config import TrainConfig
from repairgym.rl.held_out import refuse_overlap
from repairgym.rl.plan import check_settings, first_playable, make_plan, model_name

_NAME = re.compile(r"(?!model$)[A-Za-z0-9][A-Za-z0-9_-]{0,63}")
_MOST_ROUNDS = 1000
# A model, or the server that will hold it, may not exist before the earlier stages have run.
_NEEDS_A_MODEL = re.compile(r"(?:(?!python:)[\w-]+:)?(?:hf|vllm|openai):|value:")


@dataclass(frozen=True)
class Stage:
    name: str
    config: TrainConfig | RolloutConfig
    data: Any
    model: str
    """For a `rollout` stage, its policy."""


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
    if not any(isinstance(stage.config, TrainConfig) for stage in planner.stages):
        raise InputError(
            "No stage trains. Add one whose `method` is not rollout, or use `repairgym rollout`."
        )
    return planner.stages


def _in_order(stages: Sequence[Mapping[str, Any]]) -> Iterator[tuple[int, int, Mapping[str, Any]]]:
    """Each stage with its number and its round, or 0. Neighbours with the same `rounds` repeat together."""
    for number, stage in enumerate(stages, 1):
        if type(rounds := stage.get("rounds", 1)) is not int or not 1 <= rounds <= _MOST_ROUNDS:
            raise InputError(
                f"Stage {number}: `rounds` is {rounds!r}. Give a whole number from 1 to {_MOST_ROUNDS}."
            )
    for rounds, neighbours in groupby(enumerate(stages, 1), lambda pair: pair[1].get("rounds")):
        block = list(neighbours)
        for round_number in range(1, rounds + 1) if rounds else [0]:
            yield from ((number, round_number, stage) for number, stage in block)


class _Planner:
    """The stages so far, and the latest of each thing that they hand on."""

    def __init__(self, data: Any, model: str, config: TrainConfig, out: Path) -> None:
        self.stages: list[Stage] = []
        self._shared = {key: getattr(config, key) for key in config.model_fields_set - {"stages"}}
        # Tasks may be given as an iterator, and several stages read them.
        self._tasks = data if isinstance(data, str | os.PathLike) else load_tasks(data)
        self._out, self._policy = out, model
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
        is_rollout = own.get("method") == "rollout"
        self.stages.append(
            self._rollout(name, own, round_number) if is_rollout else self._training(name, own)
        )

    def _rollout(self, name: str, own: dict[str, Any], round_number: int) -> Stage:
        del own["method"]
        policy, tasks = str(own.pop("policy", f"hf:{self._policy}")), load_tasks(own.pop("data", self._tasks))
        shared = TrainConfig.load(self._shared)
        defaults: dict[str, Any] = {"samples": 1 if policy == "reference" else shared.group_size}
        if own.get("search"):
            defaults = {"verifier": self._verifier}
        # The shared server is for training: it holds no merged model, and is no other policy's address.
        config = RolloutConfig.load(shared.for_episodes(base_url=None), **defaults | own)
        if round_number:  # A policy that has not changed would play the same episodes again.
            config = RolloutConfig.load(config, seed=config.seed + round_number - 1)
        check_search(config, tasks)
        make_env(first_playable(tasks), config).close()
        if not _NEEDS_A_MODEL.match(policy):
            load_policy(policy, tasks, config)
        if isinstance(config.verifier, str) and not _NEEDS_A_MODEL.match(config.verifier):
            load_verifier(config.verifier, config).close()
        refuse_overlap(check_settings(shared.model_copy(update={"base_url": None})), tasks, tasks.ids)
        self._played = Stage(name, config, tasks, policy)
        return self._played

    def _training(self, name: str, own: dict[str, Any]) -> Stage:
        data, start = own.pop("data", None), own.pop("model", None)
        config = TrainConfig.load({**self._shared, **own})
        if config.stages:
            raise InputError("stages cannot be nested. List them one after the other.")
        earlier = self._trained_by.get(config.method)
        if earlier and config.trains_value_model and "value_model" not in own:
            config = TrainConfig.load(config, value_model=earlier)
        model = model_name(start or (earlier if earlier and config.method == "judge" else self._policy))

        if config.method == "grpo" or data is not None:
            data = self._tasks if data is None else data
            make_plan(data, model, config)
        elif self._played:
            refuse_overlap(check_settings(config), self._played.data, self._played.data.ids)
            data = self._out / self._played.name
        else:
            raise InputError(
                f"`{config.method}` needs episodes. "
                'Give it `data`, or put a `method = "rollout"` stage first.'
            )

        folder = self._out / name
        if config.trains_policy:
            self._policy = str(folder / "model")
        if config.trains_value_model:
            self._trained_by[config.method], self._verifier = (
                str(folder / "value"),
                f"value:{folder / 'value'}",
            )
        elif config.method == "judge":
            self._trained_by["judge"], self._verifier = str(folder / "model"), f"judge:hf:{folder / 'model'}"
        return Stage(name, config, data, model)
