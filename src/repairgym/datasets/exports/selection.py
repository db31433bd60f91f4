"""Selects the episodes and pairs of a run to train on, and counts those that each rule drops."""

import hashlib
import itertools
import json
import logging
import math
import os
import posixpath
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal, Self, TypeAlias, get_args

from repairgym.datasets.audit_filter import NOT_AUDITED, AuditFilter
from repairgym.datasets.audits import Findings, findings_for
from repairgym.datasets.runs import Run, load_run
from repairgym.datasets.tasks import TaskList, TaskSource, load_tasks
from repairgym.datasets.trees import is_ahead, paths
from repairgym.errors import InputError
from repairgym.files import content_key
from repairgym.task import Task
from repairgym.trajectory import Message, Trajectory, is_given
from repairgym.verdict import Outcome

Episodes: TypeAlias = str | os.PathLike[str] | Iterable[Trajectory]
Needs: TypeAlias = Literal["replies", "one_conversation", "tokens", "tree"] | None

REASONS = {
    "error": "ended in an error, with no reward",
    "overlap": "overlapping an excluded benchmark",
    "not_audited": "whose task the audit did not measure",
    "audit": "whose task the audit found weak",
    "tampering": "by the filter on tampering",
    "outcome": "of another outcome",
    "reward": "outside the bounds on reward",
    "truncated": "cut short by a limit",
    "length": "too long",
    "no_replies": "without a reply",
    "conversations": "with several conversations, which do not form one chat",
    "missing_parts": "whose rows are not all together, in order",
    "no_tokens": "without token ids, which only hf: and vllm: policies record",
    "no_tree": "not made by a search",
    "duplicate": "repeating an earlier episode",
    "per_task": "beyond the best of their task",
    "unpaired": "in no pair whose rewards differ by the margin",
    "no_steps": "with no such step in their tree",
}
"""The rules that drop episodes, in the order in which they apply. An episode counts under the first."""

_OUTCOMES = get_args(Outcome)
_MAX_JSON_DEPTH = 32
_FILE_HEADER = re.compile(r"^--- (.*)\n\+\+\+ (.*)\n", re.MULTILINE)
_SHORTEST_HASH = 7

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Filters:
    exclude: TaskSource | Sequence[TaskSource] | None = None
    """Benchmarks, whose tasks are dropped under whatever name they have in the run."""
    drop_flags: Sequence[str] | str | None = None
    """An audit's flags, or `any`. Tasks that have one of them are dropped."""
    min_mutants_caught: float | None = None
    audit: TaskSource | None = None
    """The audited tasks, if the run's own rows are from before the audit."""
    tampering: str | None = None
    """`drop` or `only`, for the episodes whose pass was not believed."""
    outcomes: Sequence[str] | str | None = None
    min_reward: float | None = None
    max_reward: float | None = None
    drop_truncated: bool = False
    max_steps: int | None = None
    max_chars: int | None = None
    max_context: int | None = None
    """The most tokens in any one context, with its reply."""
    max_per_task: int | None = None
    """The highest rewards are kept, and among equals the shortest episodes."""

    def __post_init__(self) -> None:
        for name in ("min_reward", "max_reward"):
            if (value := getattr(self, name)) is not None:
                check_number(name, value, "that is finite", math.isfinite)
        for name in ("max_steps", "max_chars", "max_context", "max_per_task"):
            if (value := getattr(self, name)) is not None:
                check_number(name, value, "that is whole and 1 or more", lambda x: x >= 1 and x % 1 == 0)
        if not self.by_audit and self.audit is not None:
            raise InputError("--audit alone drops nothing. Give --drop-flags or --min-mutants-caught too.")
        if self.tampering not in (None, "drop", "only"):
            raise InputError(f"`tampering` is {self.tampering!r}. Give drop or only, or leave it out.")
        if unknown := [outcome for outcome in self.wanted_outcomes if outcome not in _OUTCOMES]:
            raise InputError(
                f"{unknown[0]!r} is no outcome with a reward. Give any of {', '.join(_OUTCOMES)}."
            )

    @classmethod
    def load(cls, **given: Any) -> Self:
        names = [field.name for field in fields(cls)]
        if unknown := [name for name in given if name not in names]:
            raise InputError(f"There is no filter `{unknown[0]}`. The filters are: {', '.join(names)}.")
        return cls(**given)

    @property
    def wanted_outcomes(self) -> Sequence[str]:
        return [self.outcomes] if isinstance(self.outcomes, str) else self.outcomes or _OUTCOMES

    @property
    def by_audit(self) -> AuditFilter:
        return AuditFilter(self.drop_flags, self.min_mutants_caught)

    @property
    def benchmarks(self) -> Sequence[Any]:
        given = self.exclude
        if isinstance(given, list | tuple) and not any(isinstance(x, Task | Mapping) for x in given):
            return given
        return () if given is None else (given,)

    def describe(self) -> dict[str, Any]:
        """List the filters that are set. A card may be published, so this names no folder."""
        chosen = {x.name: value for x in fields(self) if (value := getattr(self, x.name)) is not x.default}
        if "exclude" in chosen:
            chosen["exclude"] = list(map(_public_name, self.benchmarks))
        if "audit" in chosen:
            chosen["audit"] = _public_name(self.audit)
        return chosen


def check_number(name: str, value: object, kind: str, fits: Callable[[float], bool]) -> None:
    if not isinstance(value, int | float) or not fits(value):
        raise InputError(f"`{name}` is {value!r}. Give a number {kind}.")


def describe_dropped(dropped: Mapping[str, int]) -> str:
    return "; ".join(f"{dropped[name]} {text}" for name, text in REASONS.items() if dropped.get(name))


def open_episodes(run: Episodes) -> Iterable[Trajectory]:
    return load_run(run) if isinstance(run, str | os.PathLike) else run


def select_episodes(
    run: Episodes,
    filters: Filters,
    dropped: Counter[str],
    *,
    needs: Needs = "replies",
    by_task: bool = False,
    drop_duplicates: bool = True,
    all_paths: bool = False,
) -> Iterator[Trajectory]:
    """Yield the episodes that pass, as they are read, and count the others in `dropped` under `REASONS`.

    With `by_task`, the episodes of each task come together. With `all_paths`, each finished path of a search
    is an episode, and a task's samples are numbered anew.
    """
    episodes = open_episodes(run)
    overlaps, judge = _overlap_test(episodes, filters), _audit_test(episodes, filters)
    if (by_task or filters.max_per_task) and not isinstance(episodes, Run):
        episodes = sorted(episodes, key=lambda episode: episode.instance_id)

    def passing() -> Iterator[Trajectory]:
        seen: set[bytes] = set()
        for episode in _with_all_paths(episodes) if all_paths else episodes:
            reason = _reason_to_drop(episode, filters, overlaps, judge, needs)
            if drop_duplicates and not reason:
                key = _identity(episode)
                reason = "duplicate" if key in seen else None
                seen.add(key)
            if reason:
                dropped[reason] += 1
            else:
                yield episode

    return _best_of_each(passing(), int(filters.max_per_task), dropped) if filters.max_per_task else passing()


def preference_pairs(
    episodes: Iterable[Trajectory], min_margin: float, dropped: Counter[str]
) -> Iterator[tuple[Trajectory, Trajectory]]:
    """Pair the best and the worst episode of each prompt. The episodes of a task must come together."""
    for _, attempts in itertools.groupby(episodes, lambda episode: episode.instance_id):
        extremes: dict[str, tuple[Trajectory, Trajectory]] = {}
        unpaired = 0
        for episode in attempts:
            unpaired += 1
            key = content_key(prompt_of(episode), episode.tools)
            best, worst = extremes.get(key, (episode, episode))
            # The first of equally bad episodes is taken: always taking the longest would teach brevity.
            extremes[key] = max(best, episode, key=_rank), min(worst, episode, key=_reward)
        for best, worst in extremes.values():
            if is_ahead(_reward(best), _reward(worst), min_margin):
                unpaired -= 2
                yield best, worst
        if unpaired:
            dropped["unpaired"] += unpaired


def _rank(episode: Trajectory) -> tuple[float, int]:
    """Rank an episode by its reward, and among equal rewards by its brevity."""
    assert episode.reward is not None
    return episode.reward, -_size_in_characters(episode)


def _with_all_paths(episodes: Iterable[Trajectory]) -> Iterator[Trajectory]:
    samples = Counter[str]()
    for episode in itertools.chain.from_iterable(map(paths, episodes)):
        yield episode.model_copy(update={"sample": samples[episode.instance_id]})
        samples[episode.instance_id] += 1


def _overlap_test(episodes: Iterable[Trajectory], filters: Filters) -> Callable[[str], bool]:
    if not filters.benchmarks:
        return lambda _: False
    benchmarks = Benchmarks(filters.benchmarks)
    tasks = episodes.tasks if isinstance(episodes, Run) else ()
    if not tasks:
        log.warning("These episodes come without their tasks, so overlap is found by id alone.")
    overlapping = {task.instance_id for task in tasks if benchmarks.overlap(task)}
    return lambda instance_id: instance_id in overlapping or benchmarks.has_id(instance_id)


def _audit_test(episodes: Iterable[Trajectory], filters: Filters) -> Callable[[str], str | None]:
    """Give a function that names the rule by which a task is dropped. Without an audit it is not kept."""
    if not (wanted := filters.by_audit):
        return lambda _: None
    played = episodes.tasks if isinstance(episodes, Run) else TaskList()
    findings = findings_for(played.ids or None, played, filters.audit)

    def judge(instance_id: str) -> str | None:
        flags, caught = findings.get(instance_id, Findings())
        if wanted.keeps(flags, caught):
            return None
        lacks_score = filters.min_mutants_caught is not None and caught is None
        return "not_audited" if NOT_AUDITED in flags or lacks_score else "audit"

    return judge


def _reason_to_drop(
    episode: Trajectory,
    filters: Filters,
    overlaps: Callable[[str], bool],
    judge: Callable[[str], str | None],
    needs: Needs,
) -> str | None:
    reward, turns = episode.reward, len(_own_replies(episode))
    if reward is None:
        return "error"
    if overlaps(episode.instance_id):
        return "overlap"
    if reason := judge(episode.instance_id):
        return reason
    if filters.tampering and bool(episode.tampering) == (filters.tampering == "drop"):
        return "tampering"
    if filters.outcomes and episode.outcome not in filters.wanted_outcomes:
        return "outcome"
    if filters.min_reward is not None and reward < filters.min_reward:
        return "reward"
    if filters.max_reward is not None and reward > filters.max_reward:
        return "reward"
    if filters.drop_truncated and episode.truncated:
        return "truncated"
    if (
        (filters.max_steps and turns > filters.max_steps)
        or (filters.max_chars and _size_in_characters(episode) > filters.max_chars)
        or (filters.max_context and turns and _longest_context(episode) > filters.max_context)
    ):
        return "length"
    if needs in ("replies", "one_conversation") and not turns:
        return "no_replies"
    if needs == "one_conversation" and episode.further_conversations:
        return "conversations"
    if needs == "tree" and not episode.search:
        return "no_tree"
    return "no_tokens" if needs == "tokens" and not episode.tokens else None


def _own_replies(episode: Trajectory) -> list[Message]:
    return [message for each in episode.conversations() for message in each.messages if is_own(message)]


def is_own(message: Message) -> bool:
    """Tell whether the policy gave this reply in this conversation."""
    return message["role"] == "assistant" and not is_given(message)


def _longest_context(episode: Trajectory) -> int:
    counted = [x.prompt_tokens + x.sampled_tokens for each in episode.conversations() for x in each.turns]
    if longest := max([*counted, *(len(sequence.ids) for sequence in episode.tokens)], default=0):
        return longest
    raise InputError(
        f"{episode.instance_id}: {episode.policy} did not count tokens, so `max_context` cannot be "
        "applied. Use --max-chars or --max-steps."
    )


def _identity(episode: Trajectory) -> bytes:
    """Hash the task, prompt and replies. Observations hold timings, and servers make up ids for calls."""
    replies = [
        (message["content"], [call["function"] for call in message.get("tool_calls") or ()])
        for message in _own_replies(episode)
    ]
    tokens = [] if replies else [sequence.ids for sequence in episode.tokens]
    text = json.dumps([episode.instance_id, prompt_of(episode), replies, tokens], sort_keys=True)
    return hashlib.blake2b(text.encode(), digest_size=16).digest()


def _best_of_each(episodes: Iterable[Trajectory], most: int, dropped: Counter[str]) -> Iterator[Trajectory]:
    for _, attempts in itertools.groupby(episodes, lambda episode: episode.instance_id):
        best: list[Trajectory] = []
        for episode in attempts:
            best.append(episode)
            if len(best) > most:
                del best[min(reversed(range(len(best))), key=lambda index: _rank(best[index]))]
                dropped["per_task"] += 1
        yield from best


def _public_name(source: object) -> str:
    if not isinstance(source, str | os.PathLike):
        return "tasks in memory"
    name = os.fspath(source)
    return str(name if name.startswith("hf:") else os.path.basename(name))


def _reward(episode: Trajectory) -> float:
    assert episode.reward is not None
    return episode.reward


def conversation(episode: Trajectory) -> list[Message]:
    """Return the messages up to the last reply. The policy read no more, and trainers expect a reply last."""
    replies = [at for at, message in enumerate(episode.messages) if message["role"] == "assistant"]
    return [templated(message) for message in episode.messages[: replies[-1] + 1 if replies else None]]


def prompt_of(episode: Trajectory) -> list[Message]:
    """Return what the policy read before its first reply. That may hold replies from elsewhere."""
    return list(itertools.takewhile(lambda message: not is_own(message), episode.messages))


def templated(message: Message) -> Message:
    """Prepare a message for a chat template, which would quote a call's JSON arguments a second time."""
    if "tool_calls" not in message and isinstance(message.get("content"), str):
        return message
    plain = {key: value for key, value in message.items() if key != "tool_calls"}
    plain["content"] = message.get("content") or ""
    if calls := message.get("tool_calls"):
        plain["tool_calls"] = [
            {**call, "function": {**call["function"], "arguments": arguments_of(call["function"])}}
            for call in calls
        ]
    return plain


def arguments_of(call: dict[str, Any]) -> Any:
    """Parse a call's arguments. If they are not a JSON object, return the model's own text."""
    arguments = call.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            parsed = json.loads(arguments, strict=False)
        except (ValueError, RecursionError):
            return arguments
        arguments = parsed if isinstance(parsed, dict) else arguments
    return _loadable(arguments, _MAX_JSON_DEPTH)


def _size_in_characters(episode: Trajectory) -> int:
    return sum(
        len(message["content"]) + sum(len(str(call["function"])) for call in message.get("tool_calls", ()))
        for each in episode.conversations()
        for message in conversation(each)
    )


def _loadable(value: Any, depth: int) -> Any:
    """Turn into text those values for which other JSON readers would refuse the whole file."""
    if isinstance(value, dict | list) and not depth:
        return json.dumps(value)
    if isinstance(value, dict):
        return {key: _loadable(item, depth - 1) for key, item in value.items()}
    if isinstance(value, list):
        return [_loadable(item, depth - 1) for item in value]
    if isinstance(value, int) and abs(value) >= 2**63:
        return str(value)
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value


def repository_name(project: str) -> str:
    """Reduce a repository to its bare name: some sets omit the owner, and forks and releases share code."""
    name = re.split(r"[/:]", project.lower().rstrip("/").removesuffix(".git").rstrip("/"))[-1]
    # SWE-smith's mirrors are called OWNER__NAME.COMMIT.
    name = re.sub(r"^.+__(.+?)(\.[0-9a-f]{8})?$", r"\1", name)
    return re.sub(r"[-_.]+", "-", name)


class Benchmarks:
    """Recognizes the tasks of some benchmarks, whatever they are called."""

    def __init__(self, sources: Iterable[TaskSource]) -> None:
        self._ids: set[str] = set()
        self._fingerprints: set[str] = set()
        for source in sources:
            for task in load_tasks(source):
                self._ids.add(task.instance_id.lower())
                self._fingerprints.update(_fingerprints(task))

    def has_id(self, instance_id: str) -> bool:
        return instance_id.lower() in self._ids

    def overlap(self, task: Task) -> bool:
        return not self._fingerprints.isdisjoint(_fingerprints(task))


def _fingerprints(task: Task) -> Iterator[str]:
    """Yield a task's fingerprints. Two tasks that share any of them count as one bug."""
    repository = repository_name(task.project)
    # File by file, since sets differ in whether a fix includes its change log and documentation.
    for change in _changes(task.patch or ""):
        yield content_key(repository, "fix", change)
    if task.release_fix:
        splices = [splice.model_dump() for splice in task.release_fix.fix]
        yield content_key(repository, "release", task.location.partition("#")[0], splices)
    if task.base_commit:
        # Many injected bugs share a commit, and each is a task of its own.
        commit = re.sub(rf"^([0-9a-f]{{{_SHORTEST_HASH}}})[0-9a-f]*", r"\1", task.base_commit.lower())
        bug = sorted(_changes(task.bug_patch))
        yield content_key(repository, "commit", commit, bug)
        # A whole hash names its repository, whatever a clone of it is called.
        if re.fullmatch("[0-9a-f]{40,64}", task.base_commit):
            yield content_key("commit", task.base_commit, bug)
    if not task.bug_patch and (words := task.problem_statement.split()):
        yield content_key(repository, "statement", words)


def _changes(patch: str) -> Iterator[tuple[str, list[str]]]:
    """Yield each file's name with its added and removed lines, whatever their place, context or spacing."""
    parts = _FILE_HEADER.split(patch)[1:]
    for old, new, hunks in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
        path = (old if new.startswith("/dev/null") else new).partition("\t")[0].strip()
        changed = ("".join(line.split()) for line in hunks.split("\n") if line.startswith(("+", "-")))
        if lines := sorted(line for line in changed if len(line) > 1):
            yield posixpath.basename(path), lines
