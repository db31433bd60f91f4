"""Serves repair episodes to TRL's `GRPOTrainer(environment_factory=...)`.

TRL makes a tool of each public method of an environment, shows a tool's exception to the model and goes on,
and never closes anything. So each episode lives in an object of its own, which closes itself.
"""

import asyncio
import inspect
import itertools
import logging
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Literal, Self, TypeVar

import gymnasium as gym

from repairgym.agents.config import ConfigSource, EpisodeConfig
from repairgym.agents.loop import make_env, unwrap
from repairgym.datasets.tasks import TaskSource, load_tasks, with_statements
from repairgym.envs.repair import RepairEnv
from repairgym.errors import BuildError, InputError, RepairGymError, SandboxError, require_extra
from repairgym.runs.driver import retrying
from repairgym.task import Task

_TYPES = {"string": str, "integer": int, "number": float, "boolean": bool, "array": list, "object": dict}


log = logging.getLogger(__name__)

_T = TypeVar("_T")
_ENDED = "The episode has ended. Call no more tools."


class EnvironmentFactory:
    """Give it to `GRPOTrainer` as `environment_factory`, and its `dataset()` as `train_dataset`.

    `config` and the keywords are those of `rollout` that concern the env. An episode whose sandbox fails is
    replayed in a new one, `retries` times. After that `on_error="raise"` stops the training, and `"skip"`
    gives no reward. TRL leaves such an episode out of its group only if no other function rewards it.
    """

    def __init__(
        self,
        tasks: TaskSource,
        *,
        on_error: Literal["raise", "skip"] = "raise",
        config: ConfigSource = None,
        **settings: Any,
    ) -> None:
        require_extra("trl", "The adapter for TRL")
        if on_error not in ("raise", "skip"):
            raise InputError(f"`on_error` is {on_error!r}. Give 'raise' or 'skip'.")
        self._tasks, self._config = with_statements(load_tasks(tasks)), EpisodeConfig.load(config, **settings)
        self._skips = on_error == "skip"
        if not self._tasks:
            raise InputError("There are no tasks. Give at least one.")
        with _native_env(self._tasks[0], self._config) as wrapped:
            env = unwrap(wrapped)
            self._system_prompt = env.system_prompt
            tools = {x["function"]["name"]: _tool_method(x["function"]) for x in env.tool_schemas}
        # TRL reads the tools from the class, and logs the reward under its name.
        self._class = type("RepairGym", (_Environment,), tools)
        self._made: list[_Environment] = []
        self._ends_together = True

    def __call__(self) -> "_Environment":
        self._made.append(self._class(self._begin, self._grade_others))
        return self._made[-1]

    def dataset(self) -> Any:
        """Build a `datasets.Dataset` with a row a task. TRL appends the issue to the prompt at reset."""
        import datasets

        prompt = [{"role": "system", "content": self._system_prompt}, {"role": "user", "content": ""}]
        return datasets.Dataset.from_list([{"prompt": prompt, "instance_id": x} for x in self._tasks.ids])

    def close(self) -> None:
        """End the episodes that an interrupted trainer has left open."""
        for environment in self._made:
            environment._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _begin(self, instance_id: str | None) -> "_Episode":
        if instance_id is None:
            raise InputError(
                "The row has no `instance_id`. Give the factory's `dataset()` as `train_dataset`."
            )
        [task] = load_tasks(self._tasks, ids=[instance_id])
        return _Episode(task, self._config, self._skips)

    def _grade_others(self, asked: "_Episode") -> None:
        """Start grading the other open episodes, whose rewards `GRPOTrainer` will ask for one by one.

        An asynchronous trainer is still playing them. That shows at the next reward, and ends the guessing.
        """
        episodes = [x._episode for x in self._made if x._episode]
        self._ends_together &= not any(x.has_gone_on for x in episodes)
        if self._ends_together:
            threads = ThreadPoolExecutor(self._config.workers, "repairgym-grading")
            for episode in episodes:
                if episode is not asked and not episode.seems_over:
                    episode.seems_over = True
                    threads.submit(episode.grade_early)
            threads.shutdown(wait=False)


class _Environment:
    def __init__(
        self, begin: Callable[[str | None], "_Episode"], grade_others: Callable[["_Episode"], None]
    ) -> None:
        self._begin, self._grade_others = begin, grade_others
        self._episode: _Episode | None = None
        self._one_at_a_time = asyncio.Lock()

    def reset(self, /, instance_id: str | None = None, **_: object) -> str:
        self._close()
        self._episode, self._one_at_a_time = self._begin(instance_id), asyncio.Lock()
        return self._episode.start()

    def get_reward(self) -> float | None:
        self._grade_others(episode := self._running())
        return episode.reward()

    async def _call(self, name: str, arguments: dict[str, Any]) -> str:
        # TRL starts the calls of all episodes together. Those of one episode must keep their order.
        async with self._one_at_a_time:
            return await asyncio.to_thread(self._running().call, {"name": name, "arguments": arguments})

    def _running(self) -> "_Episode":
        if self._episode is None:
            raise gym.error.ResetNeeded("There is no episode yet. Call reset() first.")
        return self._episode

    def _close(self) -> None:
        if self._episode:
            self._episode.close()


class _Episode:
    """One episode, which holds a sandbox from its start until it is graded or has failed."""

    def __init__(self, task: Task, config: EpisodeConfig, skips: bool) -> None:
        self._task, self._retries, self._skips = task, config.retries, skips
        self._env = _native_env(task, config)
        self._actions: list[Any] = []
        self._is_open = False
        self._reward: float | None = None
        self._failure: Exception | None = None
        self._lock = threading.RLock()
        self._early_reward: float | None = None
        self.seems_over = self.has_gone_on = False

    def start(self) -> str:
        with self._lock:
            observation = self._attempt(self._reset)
        self._raise_failure()
        return observation or _ENDED

    def call(self, action: dict[str, Any]) -> str:
        with self._lock:
            self._early_reward, self.has_gone_on = None, self.seems_over
            observation = self._attempt(lambda: self._take(self._env.step(action))) if self._is_open else None
            self._actions.append(action)
        return _ENDED if observation is None else observation

    def grade_early(self) -> None:
        """Grade a fork, so that the episode can still go on. After a failure, `reward` grades it again."""
        with self._lock, suppress(RepairGymError):
            if self._is_open and not self.has_gone_on and isinstance(env := unwrap(self._env), RepairEnv):
                with env.fork() as fork:
                    self._early_reward = float(fork.finish()[1])

    def reward(self) -> float | None:
        with self._lock:
            if self._is_open and self._early_reward is not None:
                self._reward = self._early_reward
                self.close()
            elif self._is_open:
                self._attempt(lambda: self._take(unwrap(self._env).finish()))
        self._raise_failure()
        return self._reward

    def close(self) -> None:
        with self._lock:
            self._is_open = False
            self._env.close()

    def _reset(self) -> str:
        self._is_open = True
        return self._env.reset(options={"instance_id": self._task.instance_id})[0]

    def _replay(self) -> None:
        self._reset()
        for action in self._actions:
            if self._env.step(action)[2]:
                raise SandboxError("The episode ended early when it was played again.")

    def _take(self, result: tuple[str, Any, bool, bool, Any]) -> str:
        observation, reward, terminated, truncated, _ = result
        if terminated or truncated:
            self._reward = float(reward)
            self.close()
        return observation

    def _attempt(self, work: Callable[[], _T]) -> _T | None:
        """Run `work`, and after a transient failure replay the episode and run it again.

        A lasting failure closes the episode and is kept for `_raise_failure`.
        """
        tries = itertools.count()

        @retrying(_is_retryable, self._retries + 1)
        def run() -> _T:
            if next(tries) and work != self._reset:
                self._replay()
            return work()

        try:
            return run()
        except Exception as error:  # noqa: BLE001 - TRL would swallow it, and train on what is left.
            log.warning("%s: the episode failed. %s", self._task.instance_id, error)
            self._failure = error
            self.close()
            return None

    def _raise_failure(self) -> None:
        """Raise a kept failure unless it may be skipped. One in the settings or a reward would recur."""
        failure = self._failure
        if failure and not (self._skips and (isinstance(failure, BuildError) or _is_retryable(failure))):
            raise failure


def _is_retryable(error: BaseException) -> bool:
    return isinstance(error, RepairGymError) and error.retryable


def _native_env(task: Task, config: EpisodeConfig) -> gym.Env[str, Any]:
    env = make_env(task, config)
    if not unwrap(env).tool_schemas:
        raise InputError(
            f"{config.env} has no tools, and TRL acts only through them. Use repairgym/Repair-v0."
        )
    unwrap(env).use_native_calls()
    return env


def _tool_method(function: dict[str, Any]) -> Callable[..., Any]:
    """Build a method from whose signature and docstring transformers derives the tool's schema again."""
    name, schema = function["name"], function["parameters"]
    if name.startswith("_") or hasattr(_Environment, name):
        raise InputError(f"TRL cannot offer a tool named {name!r}. Rename it.")

    async def method(self: _Environment, /, **arguments: Any) -> str:
        return await self._call(name, arguments)

    parameters = [
        inspect.Parameter(
            argument,
            inspect.Parameter.KEYWORD_ONLY,
            default=inspect.Parameter.empty if argument in schema.get("required", ()) else None,
            annotation=_annotation(details),
        )
        for argument, details in schema["properties"].items()
    ]
    # transformers refuses an argument that is not described.
    described = "".join(
        f"\n    {argument}: {details.get('description') or argument.replace('_', ' ')}"
        for argument, details in schema["properties"].items()
    )
    method.__name__ = method.__qualname__ = name
    method.__doc__ = (function["description"] or name) + (f"\n\nArgs:{described}" if described else "")
    method.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    own = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    method.__signature__ = inspect.Signature([own, *parameters])  # type: ignore[attr-defined]
    return method


def _annotation(schema: dict[str, Any]) -> Any:
    if "enum" in schema:
        return Literal[tuple(schema["enum"])]
    if schema.get("type") == "array" and schema.get("items"):
        return list[_annotation(schema["items"])]  # type: ignore[misc]
    return _TYPES.get(str(schema.get("type")), Any)
