"""A run or an export as lessons for one method. Data that cannot train it is refused. This loads no torch."""

import itertools
import logging
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from repairgym.datasets.exports.conversation import prompt_of
from repairgym.datasets.exports.reading import read_export, read_siblings, read_step_pairs
from repairgym.datasets.exports.selection import Filters, describe_dropped, select_episodes
from repairgym.datasets.rows import read_rows
from repairgym.datasets.runs import Run, load_run
from repairgym.datasets.trees import Step, is_ahead, paths, step_pairs
from repairgym.errors import InputError
from repairgym.files import content_key
from repairgym.rl.config import TrainConfig
from repairgym.rl.offline.lessons import Lesson, Lessons, Packed
from repairgym.rl.offline.siblings import siblings_in, valued_paths
from repairgym.trajectory import Trajectory

EpisodeSource: TypeAlias = str | os.PathLike[str] | Iterable[Trajectory]
"""A run or its folder, an export, or trajectories."""

_MORE_ATTEMPTS = "Play more samples of each task, or tasks that the model resolves only some of the time."

logger = logging.getLogger(__name__)


def read_lessons(source: Any, config: TrainConfig) -> Lessons:
    reader = _Reader(source, config)
    read = {
        "sft": reader.demonstrations,
        "judge": reader.verdicts,
        "dpo": reader.preferences,
        "oreo": reader.rewards,
        "direct-advantage": reader.siblings,
        "ppm": reader.step_preferences,
    }
    read[config.method]()
    return reader.lessons


class _Reader:
    def __init__(self, source: Any, config: TrainConfig) -> None:
        self._config = config
        self._advice = (
            f"`{config.method}` trains on episodes. "
            "Give the --out folder of `repairgym rollout`, or an export of it."
        )
        name = os.fspath(source) if isinstance(source, str | os.PathLike) else "the given episodes"
        self._source = self._open(source)
        self.lessons = Lessons(
            name, config.method, self._source.tasks if isinstance(self._source, Run) else ()
        )

    def demonstrations(self) -> None:
        outcomes = "resolved" if self._config.resolved_only else None
        for episode in self._episodes(Filters(outcomes=outcomes, max_per_task=self._config.max_per_task)):
            self._add(Lesson.of_episode(episode))

    def verdicts(self) -> None:
        tested, counts, has_patches = Packed[Lesson](), Counter[bool](), False
        for episode in self._episodes():
            if episode.outcome != "untested":
                lesson = Lesson.of_episode(episode, target=episode.resolved, patch=episode.patch)
                tested.append(lesson._replace(tokens=[]))
                counts[episode.resolved] += 1
                has_patches |= bool(episode.patch)
        if len(counts) < 2:
            raise self._error(
                f"a judge needs both verdicts, but {counts[True]} of {counts.total()} tested episodes are "
                f"resolved. {_MORE_ATTEMPTS}"
            )
        if not has_patches:
            raise self._error("a judge reads the patch, and no episode has one. Give the run's folder.")
        # Where one verdict is rare, a judge first learns to always give the other, and is slow to go on.
        for lesson in tested:
            self._add(lesson._replace(times=round(max(counts.values()) / counts[bool(lesson.target)])))

    def rewards(self) -> None:
        rewards = set()
        for episode in self._episodes():
            self._add(Lesson.of_episode(episode, target=episode.reward))
            rewards.add(episode.reward)
        if len(rewards) < 2:
            raise self._error(
                f"every episode has the reward {rewards.pop()}, so none is better. {_MORE_ATTEMPTS}"
            )

    def preferences(self) -> None:
        for _, attempts in itertools.groupby(self._episodes(by_task=True), lambda x: x.instance_id):
            by_prompt = defaultdict(list)
            for episode in attempts:
                by_prompt[_prompt_key(episode)].append(Lesson.of_episode(episode, target=episode.reward))
            for alike in by_prompt.values():
                for pair in _pairs(alike, self._config.min_margin):
                    self._add(*pair)
        self._require_pairs("episodes of a task differ in reward")

    def step_preferences(self) -> None:
        margin = self._config.min_margin
        pairs: Iterable[Sequence[Step]]
        if self._holds_steps():
            pairs = self._trusted(read_step_pairs(self._source, margin))
        else:
            pairs = (pair for siblings in self._siblings() for pair in step_pairs(siblings, margin))
        for pair in pairs:
            self._add(*(Lesson.of_step(step)._replace(tokens=[]) for step in pair))
        self._require_pairs("steps at the same point differ in value")

    def siblings(self) -> None:
        def kept(families: Iterable[list[Step]]) -> Iterator[list[Step]]:
            for steps in families:
                if any(step.completion != steps[0].completion for step in steps):
                    self._add(*map(Lesson.of_step, steps))
                yield steps

        critic = self.lessons.for_critic = Lessons(self.lessons.name, "critic", self.lessons.tasks)
        rates: set[float] = set()
        for lesson in valued_paths(kept(self._siblings())):
            critic.add(lesson)
            rates.update(lesson.values.values())
        self.lessons.ids |= critic.ids
        if not self.lessons.groups:
            raise self._error(
                "there is no tree: at no point were two different steps graded. "
                "Play with `--search mcts`, or with `--samples` above 1 and a temperature above 0."
            )
        if len(rates) < 2:
            raise self._error(
                f"every step has the success rate {rates.pop():g}, so none is better. {_MORE_ATTEMPTS}"
            )

    def _open(self, source: Any) -> Any:
        """A run, a list of episodes, or a file's path."""
        if isinstance(source, str | os.PathLike):
            if not Path(source).expanduser().exists():
                raise InputError(f"{os.fspath(source)}: no such file or folder. {self._advice}")
            return load_run(source) if Path(source).expanduser().is_dir() else os.fspath(source)
        if isinstance(source, Run):
            return source
        episodes = list(source) if isinstance(source, Iterable) else [source]
        if not all(isinstance(episode, Trajectory) for episode in episodes):
            raise InputError(self._advice)
        return episodes

    def _holds_steps(self) -> bool:
        rows = read_rows(self._source) if isinstance(self._source, str) else ()
        return any(row.get("parent") is not None for row in itertools.islice(rows, 1))

    def _recorded(self) -> Iterable[Trajectory]:
        return read_export(self._source) if isinstance(self._source, str) else self._source

    def _episodes(self, filters: Filters | None = None, *, by_task: bool = False) -> Iterator[Trajectory]:
        """The distinct graded episodes, each path of a search among them."""
        dropped, kept = Counter[str](), 0
        for episode in select_episodes(
            self._recorded(), filters or Filters(), dropped, needs=None, by_task=by_task, all_paths=True
        ):
            if episode.tokens or any(episode.exchanges()):
                self._check(episode)
                kept += 1
                yield episode
            else:
                dropped["no_replies"] += 1
        if not kept:
            advice = (
                "Set `resolved_only = false` to take the others too." if dropped["outcome"] else self._advice
            )
            raise self._error(
                f"no episode is left to train on ({describe_dropped(dropped) or 'it is empty'}). {advice}"
            )
        if dropped:
            logger.info("Kept %d episodes, and left out %s.", kept, describe_dropped(dropped))

    def _siblings(self) -> Iterator[list[Step]]:
        if self._holds_steps():
            return self._trusted(read_siblings(self._source))
        episodes = self._source if isinstance(self._source, Run) else list(self._recorded())
        for episode in episodes:
            for path in paths(episode):
                if path.reward is not None:
                    self._check(path)
        return siblings_in(episodes)

    def _check(self, episode: Trajectory) -> None:
        config, name = self._config, episode.instance_id
        if episode.tokens and not episode.messages and config.method not in ("sft", "dpo"):
            raise self._error(
                f"`{config.method}` reads the conversation, and a tokens export has none. "
                "Give the run, or export it as messages."
            )
        if not all(isinstance(x.get("content"), str) or x.get("tool_calls") for x in episode.messages):
            raise self._error("a message's `content` is not text. Correct or remove this episode.", name)
        if episode.log_only and episode.resolved and (config.resolved_only or config.method != "sft"):
            self._require_trust(name)

    def _trusted(self, groups: Iterable[Sequence[Step]]) -> Iterator[list[Step]]:
        for steps in groups:
            if any(step.log_only and step.value for step in steps):
                self._require_trust(steps[0].instance_id)
            yield list(steps)

    def _require_trust(self, instance_id: str) -> None:
        if not self._config.trust_logs:
            raise self._error(
                "only a test log says that this episode is resolved, and a patch can forge that. "
                "Leave it out, or set `trust_logs = true`.",
                instance_id,
            )

    def _add(self, *group: Lesson) -> None:
        for lesson in group:
            if self._config.trains_policy and any(message.get("tool_calls") for message in lesson.messages):
                raise self._error(
                    "this episode has native tool calls, but the trained model writes its calls as text. "
                    "Play the episodes with `--tool-calls text`.",
                    lesson.instance_id,
                )
            if any(message["role"] == "assistant" for message in lesson.messages[:1]):
                raise self._error(
                    "the first message is a reply. Correct or remove this episode.", lesson.instance_id
                )
        self.lessons.add(*group)

    def _require_pairs(self, difference: str) -> None:
        if not self.lessons.groups:
            raise self._error(
                f"there are no pairs: no two {difference} by {self._config.min_margin:g} or more. "
                f"{_MORE_ATTEMPTS} Or lower `min_margin`."
            )

    def _error(self, text: str, instance_id: str = "") -> InputError:
        return InputError(f"{self.lessons.name}{f' ({instance_id})' if instance_id else ''}: {text}")


def _prompt_key(episode: Trajectory) -> str:
    if episode.messages:
        return content_key(prompt_of(episode))
    first = episode.tokens[0]
    return content_key(first.ids[: next(first.sampled_spans(), (0, 0))[0]])


def _pairs(episodes: Sequence[Lesson], min_margin: float) -> Iterator[tuple[Lesson, Lesson]]:
    """Each episode that another beats is rejected once. Those that beat it take turns at being chosen."""
    turns = itertools.count()
    for worse in episodes:
        if better := [x for x in episodes if is_ahead(x.target, worse.target, min_margin)]:
            yield better[next(turns) % len(better)], worse
