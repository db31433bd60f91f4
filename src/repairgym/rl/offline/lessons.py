"""What an offline method learns from, before any tokenizer is known."""

import hashlib
import json
import pickle
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self, TypeVar

from repairgym.datasets.exports.conversation import conversation
from repairgym.datasets.trees import Step
from repairgym.task import Task
from repairgym.trajectory import Message, TokenSequence, Trajectory

_T = TypeVar("_T")


class Lesson(NamedTuple):
    """An episode, or its beginning up to one step."""

    instance_id: str
    messages: list[Message]
    tokens: list[TokenSequence]
    """Of a step, only its own reply is marked."""
    target: float = 0.0
    """Its reward, verdict or advantage, for the methods that take one."""
    patch: str = ""
    finished: bool = True
    times: int = 1
    """How often an epoch has it, unless it is one of a pair. For a step, how often it was sampled."""
    values: Mapping[int, float] = {}
    """The success rate after so many steps."""

    @classmethod
    def of_episode(cls, episode: Trajectory, **known: Any) -> Self:
        return cls(episode.instance_id, conversation(episode), episode.tokens, **known)

    @classmethod
    def of_step(cls, step: Step) -> Self:
        prompt, reply = step.prompt_ids, step.completion_ids
        ids, mask = prompt + reply, [0] * len(prompt) + [1] * len(reply)
        tokens = (
            [TokenSequence(ids=ids, loss_mask=mask, logprobs=[0.0] * len(ids))] if prompt and reply else []
        )
        return cls(step.instance_id, step.messages, tokens, finished=step.finished, times=step.count)


class Packed(Sequence[_T]):
    """A list that is kept compressed, since token lists are large."""

    def __init__(self, items: Iterable[_T] = ()) -> None:
        self._packed: list[bytes] = []
        for item in items:
            self.append(item)

    def append(self, item: _T, times: int = 1) -> None:
        self._packed += [zlib.compress(pickle.dumps(item), level=1)] * times

    def __len__(self) -> int:
        return len(self._packed)

    def __getitem__(self, index: Any) -> Any:
        return pickle.loads(zlib.decompress(self._packed[index]))


@dataclass
class Lessons:
    """Groups of lessons that a loss compares, or of one."""

    name: str
    method: str
    tasks: Sequence[Task] = ()
    """As many as are known."""
    groups: Packed[list[Lesson]] = field(default_factory=Packed)
    ids: set[str] = field(default_factory=set)
    for_critic: "Lessons | None" = None
    _digest: Any = field(default_factory=hashlib.sha256)

    def add(self, *group: Lesson) -> None:
        self.groups.append(list(group))
        for lesson in group:
            self.ids.add(lesson.instance_id)
            # By name and without defaults, so that a field that a release adds lets stored runs resume.
            fields = lesson._asdict() | {"tokens": [x.ids for x in lesson.tokens]}
            stated = {name: x for name, x in fields.items() if x != Lesson._field_defaults.get(name)}
            self._digest.update(json.dumps(stated, sort_keys=True).encode())

    @property
    def fingerprint(self) -> str:
        return str(self._digest.hexdigest()[:16]) + (self.for_critic.fingerprint if self.for_critic else "")
