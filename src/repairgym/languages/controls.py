"""Holds what all languages' controls share. A control is a test with its expectation contradicted."""

import random
import string
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self


@dataclass(frozen=True)
class Draw:
    """The random choices behind one task's controls."""

    number: int
    word: str
    end: str
    """A control that fails with this in its message has met every original expectation."""
    turn: int = 0
    """Where a run can contradict only one assertion of a test, each turn takes another."""
    has_probes: bool = True
    """Whether the runner gives a Python control its probes."""

    @classmethod
    def of(cls, seed: str) -> Self:
        draw = random.Random(seed)
        word, end = ("".join(draw.choices(string.ascii_lowercase, k=size)) for size in (7, 12))
        return cls(draw.randrange(7, 1000), word, end)


class Edit(NamedTuple):
    """The text to put in place of a range of bytes."""

    start: int
    end: int
    text: str


def edited(source: bytes, edits: Iterable[Edit]) -> bytes:
    """Apply edits that do not overlap. Insertions at one place keep their order."""
    parts, position = [], 0
    for edit in sorted(edits, key=lambda x: (x.start, x.end)):
        parts += [source[position : edit.start], edit.text.encode(errors="surrogateescape")]
        position = edit.end
    return b"".join([*parts, source[position:]])
