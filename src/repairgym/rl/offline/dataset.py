"""Reads a run or an export as the samples of one offline method.

Data that cannot train the method is refused.
"""

import hashlib
import itertools
import json
import logging
import os
import pickle
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple, Self, TypeAlias, TypeVar

from repairgym.conversation import transcript
from repairgym.datasets.exports.files import lacks_parts, read_export, read_siblings, read_step_pairs
from repairgym.datasets.exports.selection import (
    Filters,
    conversation,
    describe_dropped,
    is_own,
    prompt_of,
    select_episodes,
)
from repairgym.datasets.rows import read_rows
from repairgym.datasets.runs import Run, load_run
from repairgym.datasets.trees import Step, is_ahead, paths, sibling_steps, step_pairs
from repairgym.errors import InputError
from repairgym.files import content_key
from repairgym.rl.config import TrainConfig
from repairgym.task import Task
from repairgym.trajectory import Message, TokenSequence, Trajectory

EpisodeSource: TypeAlias = str | os.PathLike[str] | Iterable[Trajectory]
"""A run or its folder, an export, or trajectories."""
_T = TypeVar("_T")

_MORE_ATTEMPTS = "Play more samples of each task, or tasks that the model resolves only some of the time."
_BY_STEP = ("oreo", "direct-advantage", "ppm")
"""These methods value each state of one history. Several conversations do not form one."""
_INSTEAD = {
    "conversations": "The methods sft, dpo and judge learn from all of an episode's conversations.",
    "missing_parts": "Sort the rows by instance_id, sample and part, or give the run.",
}

logger = logging.getLogger(__name__)


class OfflineSample(NamedTuple):
    """An episode, or its beginning up to one step, before any tokenizer is known."""

    instance_id: str
    messages: list[Message]
    tokens: list[TokenSequence]
    """For a step, the loss mask covers only that step's reply."""
    target: float = 0.0
    """Its reward, verdict or advantage, for the methods that take one."""
    patch: str = ""
    finished: bool = True
    times: int = 1
    """How often an epoch repeats it, unless it is in a pair. For a step, how often it was sampled."""
    values: Mapping[int, float] = {}
    """The success rate after each number of steps."""
    tools: Sequence[dict[str, Any]] = ()
    further: Sequence["OfflineSample"] = ()
    """The episode's other conversations."""

    @classmethod
    def of_episode(cls, episode: Trajectory, **known: Any) -> Self:
        first, *further = (
            cls(x.instance_id, conversation(x), x.tokens, tools=x.tools) for x in episode.conversations()
        )
        return first._replace(further=tuple(further), **known)

    @classmethod
    def of_step(cls, step: Step) -> Self:
        prompt, reply = step.prompt_ids, step.completion_ids
        ids, mask = prompt + reply, [0] * len(prompt) + [1] * len(reply)
        tokens = (
            [TokenSequence(ids=ids, loss_mask=mask, logprobs=[0.0] * len(ids))] if prompt and reply else []
        )
        return cls(
            step.instance_id,
            step.messages,
            tokens,
            finished=step.finished,
            times=step.count,
            tools=step.tools,
        )


class CompressedList(Sequence[_T]):
    """A list that is kept compressed, since token lists are large."""

    def __init__(self, items: Iterable[_T] = ()) -> None:
        self._items: list[bytes] = []
        for item in items:
            self.append(item)

    def append(self, item: _T, times: int = 1) -> None:
        self._items += [zlib.compress(pickle.dumps(item), level=1)] * times

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: Any) -> Any:
        return pickle.loads(zlib.decompress(self._items[index]))


@dataclass
class OfflineDataset:
    """Groups of samples that a loss compares. A group may hold a single sample."""

    name: str
    method: str
    tasks: Sequence[Task] = ()
    """The samples' tasks, where they are known. An export has none."""
    groups: CompressedList[list[OfflineSample]] = field(default_factory=CompressedList)
    ids: set[str] = field(default_factory=set)
    for_critic: "OfflineDataset | None" = None
    _digest: Any = field(default_factory=hashlib.sha256)

    def add(self, *group: OfflineSample) -> None:
        self.groups.append(list(group))
        for sample in (part for each in group for part in (each, *each.further)):
            self.ids.add(sample.instance_id)
            # Defaults are left out of the hash, so stored runs still resume when a release adds a field.
            fields = sample._asdict() | {"tokens": [x.ids for x in sample.tokens], "tools": (), "further": ()}
            stated = {name: x for name, x in fields.items() if x != OfflineSample._field_defaults.get(name)}
            self._digest.update(json.dumps(stated, sort_keys=True).encode())

    @property
    def fingerprint(self) -> str:
        return str(self._digest.hexdigest()[:16]) + (self.for_critic.fingerprint if self.for_critic else "")


def read_samples(source: Any, config: TrainConfig) -> OfflineDataset:
    """Read a run, an export or trajectories as the samples of `config.method`. This loads no torch."""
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
    return reader.dataset


class _Reader:
    def __init__(self, source: Any, config: TrainConfig) -> None:
        self._config = config
        self._advice = (
            f"`{config.method}` trains on episodes. "
            "Give the --out folder of `repairgym rollout`, or an export of it."
        )
        name = os.fspath(source) if isinstance(source, str | os.PathLike) else "the given episodes"
        self._source, self._unusable = self._open(source), Counter[str]()
        self.dataset = OfflineDataset(
            name, config.method, self._source.tasks if isinstance(self._source, Run) else ()
        )

    def demonstrations(self) -> None:
        outcomes = "resolved" if self._config.resolved_only else None
        for episode in self._episodes(Filters(outcomes=outcomes, max_per_task=self._config.max_per_task)):
            self._add(OfflineSample.of_episode(episode))

    def verdicts(self) -> None:
        tested, counts, has_patches = CompressedList[OfflineSample](), Counter[bool](), False
        for episode in self._episodes():
            if episode.outcome != "untested":
                whole = {"messages": transcript(episode), "tokens": [], "further_conversations": []}
                known = {"target": episode.resolved, "patch": episode.patch}
                tested.append(OfflineSample.of_episode(episode.model_copy(update=whole), **known))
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
        for sample in tested:
            self._add(sample._replace(times=round(max(counts.values()) / counts[bool(sample.target)])))

    def rewards(self) -> None:
        rewards = set()
        for episode in self._episodes():
            self._add(OfflineSample.of_episode(episode, target=episode.reward))
            rewards.add(episode.reward)
        if len(rewards) < 2:
            raise self._error(
                f"every episode has the reward {rewards.pop()}, so none is better. {_MORE_ATTEMPTS}"
            )

    def preferences(self) -> None:
        for _, attempts in itertools.groupby(self._episodes(by_task=True), lambda x: x.instance_id):
            by_prompt = defaultdict(list)
            for episode in attempts:
                by_prompt[_prompt_key(episode)].append(
                    OfflineSample.of_episode(episode, target=episode.reward)
                )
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
            self._add(*(OfflineSample.of_step(step)._replace(tokens=[]) for step in pair))
        self._require_pairs("steps at the same point differ in value")

    def siblings(self) -> None:
        def kept(sibling_groups: Iterable[list[Step]]) -> Iterator[list[Step]]:
            for steps in sibling_groups:
                if any(step.completion != steps[0].completion for step in steps):
                    self._add(*map(OfflineSample.of_step, steps))
                yield steps

        critic = self.dataset.for_critic = OfflineDataset(self.dataset.name, "critic", self.dataset.tasks)
        rates: set[float] = set()
        for sample in _valued_paths(kept(self._siblings())):
            critic.add(sample)
            rates.update(sample.values.values())
        self.dataset.ids |= critic.ids
        if not self.dataset.groups:
            raise self._error(
                "there is no tree: at no point were two different steps graded. "
                "Play with `--search mcts`, or with `--samples` above 1 and a temperature above 0."
            )
        if len(rates) < 2:
            raise self._error(
                f"every step has the success rate {rates.pop():g}, so none is better. {_MORE_ATTEMPTS}"
            )

    def _open(self, source: Any) -> Any:
        """Return the source as a run, a list of episodes, or a file's path."""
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

    def _why_unusable(self, episode: Trajectory) -> str | None:
        """Name the rule that keeps the method from learning from part of an episode, if one applies."""
        if lacks_parts(episode) and self._config.method != "sft":
            return "missing_parts"
        return "conversations" if episode.further_conversations and self._config.method in _BY_STEP else None

    def _note_unusable(self, kept: int) -> None:
        if not self._unusable:
            return
        advice = " ".join(_INSTEAD[reason] for reason in self._unusable)
        text = f"`{self._config.method}` leaves out episodes: {describe_dropped(self._unusable)}. {advice}"
        if not kept:
            raise self._error(f"no episode is left to train on. {text}")
        logger.warning(text)

    def _episodes(self, filters: Filters | None = None, *, by_task: bool = False) -> Iterator[Trajectory]:
        """Yield the distinct graded episodes. Each finished path of a search counts as one."""
        dropped, kept = Counter[str](), 0
        for episode in select_episodes(
            self._recorded(), filters or Filters(), dropped, needs=None, by_task=by_task, all_paths=True
        ):
            if reason := self._why_unusable(episode):
                self._unusable[reason] += 1
            elif episode.tokens or any(episode.exchanges()):
                self._check(episode)
                kept += 1
                yield episode
            else:
                dropped["no_replies"] += 1
        self._note_unusable(kept)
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
        kept = 0
        for episode in episodes:
            if reason := self._why_unusable(episode):
                self._unusable[reason] += 1
                continue
            for path in paths(episode):
                if path.reward is not None:
                    self._check(path)
                    kept += 1
        self._note_unusable(kept)
        return siblings_in(episodes)

    def _check(self, episode: Trajectory) -> None:
        config, name = self._config, episode.instance_id
        if episode.tokens and not episode.messages and not config.traits.takes_bare_tokens:
            raise self._error(
                f"`{config.method}` reads the conversation, and a tokens export has none. "
                "Give the run, or export it as messages."
            )
        messages = (message for each in episode.conversations() for message in each.messages)
        if not all(isinstance(x.get("content"), str) or x.get("tool_calls") for x in messages):
            raise self._error("a message's `content` is not text. Correct or remove this episode.", name)
        if episode.log_only and episode.resolved and (config.resolved_only or not config.traits.is_imitation):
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

    def _add(self, *group: OfflineSample) -> None:
        for sample in (part for each in group for part in (each, *each.further)):
            if any(map(is_own, sample.messages[:1])):
                raise self._error(
                    "the first message is a reply. Correct or remove this episode.", sample.instance_id
                )
        self.dataset.add(*group)

    def _require_pairs(self, difference: str) -> None:
        if not self.dataset.groups:
            raise self._error(
                f"there are no pairs: no two {difference} by {self._config.min_margin:g} or more. "
                f"{_MORE_ATTEMPTS} Or lower `min_margin`."
            )

    def _error(self, text: str, instance_id: str = "") -> InputError:
        return InputError(f"{self.dataset.name}{f' ({instance_id})' if instance_id else ''}: {text}")


def _prompt_key(episode: Trajectory) -> str:
    if episode.messages:
        return content_key(prompt_of(episode))
    first = episode.tokens[0]
    return content_key(first.ids[: next(first.sampled_spans(), (0, 0))[0]])


def _pairs(
    episodes: Sequence[OfflineSample], min_margin: float
) -> Iterator[tuple[OfflineSample, OfflineSample]]:
    """Pair each episode once with one that beats it by the margin. The better ones take turns."""
    turns = itertools.count()
    for worse in episodes:
        if better := [x for x in episodes if is_ahead(x.target, worse.target, min_margin)]:
            yield better[next(turns) % len(better)], worse


def siblings_in(episodes: Iterable[Trajectory]) -> Iterator[list[Step]]:
    """Group the steps that were sampled at one point, in a search or in episodes that began alike."""
    ordered = episodes if isinstance(episodes, Run) else sorted(episodes, key=lambda x: x.instance_id)
    for _, attempts in itertools.groupby(ordered, lambda episode: episode.instance_id):
        plain = []
        for episode in attempts:
            if episode.search:
                yield from sibling_steps(episode)
            elif episode.further_conversations or lacks_parts(episode):
                continue
            elif episode.outcome not in ("error", "untested") and any(map(is_own, episode.messages)):
                plain.append(_EpisodePath(episode))
        yield from _merge_into_tree(plain)


class _EpisodePath:
    def __init__(self, episode: Trajectory) -> None:
        self.episode = episode
        self._starts = [at for at, message in enumerate(episode.messages) if is_own(message)]
        spans = [(x, start, end) for x in episode.tokens for start, end in x.sampled_spans()]
        self._spans = spans if len(spans) == len(self._starts) else []

    def step(self, turn: int, **place: Any) -> Step:
        messages, (start, *later) = self.episode.messages, self._starts[turn:]
        sequence, first, last = self._spans[turn] if self._spans else (None, 0, 0)
        parts: dict[str, Any] = {
            "prompt": messages[:start],
            "completion": [messages[start]],
            # No value model reads what follows the last reply.
            "observations": messages[start + 1 : later[0]] if later else [],
            "prompt_ids": sequence.ids[:first] if sequence else [],
            "completion_ids": sequence.ids[first:last] if sequence else [],
            "logprobs": sequence.logprobs[first:last] if sequence else [],
        }
        parts |= {
            "instance_id": self.episode.instance_id,
            "patch": "",
            "finished": not later,
            "tools": self.episode.tools,
        }
        return Step.model_construct(**parts, **place)

    def key(self, turn: int) -> str:
        step = self.step(turn)
        return content_key(step.completion, step.completion_ids, step.observations, step.finished)


def _merge_into_tree(paths: Sequence[_EpisodePath]) -> Iterator[list[Step]]:
    """Merge one task's episodes into a tree, in which those that agree so far share their steps."""
    by_prompt = defaultdict(list)
    for path in paths:
        by_prompt[content_key(prompt_of(path.episode))].append(path)
    numbers = itertools.count()
    pending = [(next(numbers), 0, together) for together in by_prompt.values()]
    while pending:
        parent, turn, together = pending.pop()
        branches = defaultdict(list)
        for path in together:
            branches[path.key(turn)].append(path)
        siblings = []
        for alike in branches.values():
            place = {"sample": paths[0].episode.sample, "parent": parent, "node": next(numbers)}
            value = fmean(path.episode.resolved for path in alike)
            siblings.append(
                step := alike[0].step(turn, **place, count=len(alike), rollouts=len(alike), value=value)
            )
            if not step.finished:
                pending.append((step.node, turn + 1, alike))
        yield siblings


def _valued_paths(sibling_groups: Iterable[Sequence[Step]]) -> Iterator[OfflineSample]:
    """Yield every step's value once. A step extends its parent's sample if it can, which saves tokens."""
    for _, tree in itertools.groupby(sibling_groups, lambda steps: (steps[0].instance_id, steps[0].sample)):
        ending_at: dict[int, OfflineSample] = {}
        for step in itertools.chain.from_iterable(tree):
            before = ending_at.get(step.parent)
            values = {}
            if before and before.messages == step.prompt and not before.finished:
                values = dict(ending_at.pop(step.parent).values)
            values[sum(message["role"] == "assistant" for message in step.messages)] = step.value
            if step.node in ending_at:  # Two exports were joined.
                yield ending_at[step.node]
            ending_at[step.node] = OfflineSample(
                step.instance_id, step.messages, [], finished=step.finished, values=values
            )
        yield from ending_at.values()
