"""Defines mutations in any language: of source, to inject a bug, and of a test, to make its control."""

import hashlib
import random
import re
import string
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple, Self

from repairgym.languages import grammar
from repairgym.languages.grammar import text

if TYPE_CHECKING:
    from tree_sitter import Node

_WORD = re.compile(rb"[\w\x80-\xff]{2}")
_STRINGS = ("string", "template_string", "string_literal", "raw_string_literal")
_DOTTED = ("attribute", "member_expression", "field_access", "scoped_identifier")
_PATTERN_PART = re.compile(rb"\\.|\[\^?]?(?:\\.|[^]\\])*+]|\(\?|[*+?}]\?|.")
_PATTERN_CHANGES = {b"+": b"*", b"*": b"+"} | dict.fromkeys((b"?", b"^", b"$", rb"\A", rb"\Z", rb"\b"), b"")
KINDS = ("operator", "boundary", "condition", "guard", "statement", "arguments")


@dataclass(frozen=True, slots=True)
class Mutation:
    """A small bug, in which `text` replaces the bytes from `start` to `end` of a file."""

    path: str
    start: int
    end: int
    text: bytes
    kind: str
    function: str
    line: int
    """Where the statement that holds it starts. Only a test that runs this line can notice it."""
    needs_line: int
    """A line that some test must run too, such as the first inside a guard that is dropped."""

    def applied_to(self, source: bytes) -> bytes:
        return source[: self.start] + self.text + source[self.end :]


class Edit(NamedTuple):
    kind: str
    start: int
    end: int
    text: bytes
    needs: "Node | None" = None


def either_way(pairs: str) -> dict[bytes, bytes]:
    """Read pairs such as `+~-, *~/` into a mapping that swaps the two sides."""
    one_way = dict(pair.strip().encode().split(b"~") for pair in pairs.split(","))
    return one_way | {new: old for old, new in one_way.items()}


def distinct(found: Iterable[Mutation], source: bytes) -> list[Mutation]:
    """Keep the first of the mutations that give the same file."""
    kept: dict[bytes, Mutation] = {}
    for mutation in found:
        kept.setdefault(hashlib.blake2b(mutation.applied_to(source)).digest(), mutation)
    return list(kept.values())


def replaced(kind: str, node: "Node", new: bytes, source: bytes) -> Edit:
    """Replace a node, with spaces where the new text would run into its neighbours, as in `if(a)and b`."""
    start, end = node.start_byte, node.end_byte
    before = b" " * bool(_WORD.match(source[start - 1 : start] + new[:1]))
    after = b" " * bool(_WORD.match(new[-1:] + source[end : end + 1]))
    return Edit(kind, start, end, before + new + after)


def swapped(first: "Node", second: "Node", kind: str, source: bytes) -> Edit:
    start = replaced(kind, first, text(second, source), source)
    end = replaced(kind, second, text(first, source), source)
    return Edit(kind, start.start, end.end, start.text + source[start.end : end.start] + end.text)


def dropped_items(table: "Node", source: bytes) -> Iterator[Edit]:
    """Drop each item of a table that has several. A comma stays after the last, as a tuple of one needs.

    Items of different kinds are the fields of a record, and any use of it would notice the loss of one.
    """
    items = grammar.parts(table)
    if len({"identifier" if item.type in _DOTTED else item.type for item in items}) > 1:
        return
    for item, following in pairwise(items):
        is_bare_pair = len(items) == 2 and not source[following.end_byte : table.end_byte].strip().startswith(
            b","
        )
        if is_bare_pair:
            yield Edit("item", item.start_byte, following.end_byte, text(following, source) + b",")
        else:
            yield Edit("item", item.start_byte, following.start_byte, b"")
    if items[1:]:
        last = items[-1]
        comma = last.next_sibling if last.next_sibling and last.next_sibling.type == "," else last
        yield Edit("item", last.start_byte, comma.end_byte, b"")


def changed_pattern(node: "Node", source: bytes) -> Iterator[Edit]:
    """Change a quantifier of the regular expression in `node`, or drop an anchor."""
    for found in _PATTERN_PART.finditer(source, node.start_byte, node.end_byte):
        if (new := _PATTERN_CHANGES.get(found[0])) is not None:
            yield Edit("pattern", *found.span(), new)


def on_lines(path: str, source: bytes, edits: Iterable[Edit], lines: Container[int]) -> Iterator[Mutation]:
    """Make mutations of the edits that start on one of the `lines`, and that change something."""
    for x in edits:
        if (line := source.count(b"\n", 0, x.start) + 1) in lines and x.text != source[x.start : x.end]:
            yield Mutation(path, x.start, x.end, x.text, x.kind, "", line, line)


def unguarded(node: "Node", first: "Node", last: "Node", source: bytes) -> Iterator[Edit]:
    """Replace an `if` with its body from `first` to the end of `last`, one level further out."""
    whole, start, end = (grammar.own_lines(x, source) for x in (node, first, last))
    inside = (x for x in grammar.walk(node) if x.start_byte >= first.start_byte)
    if not (whole and start and end) or any(x.type in _STRINGS and b"\n" in text(x, source) for x in inside):
        return
    outer, inner = source[whole[0] : node.start_byte], source[start[0] : first.start_byte]
    lines = source[start[0] : end[1]].split(b"\n")
    if all(line.startswith(inner) or not line.strip() for line in lines):
        moved = (outer + line.removeprefix(inner) if line.strip() else line for line in lines)
        yield Edit("guard", *whole, b"\n".join(moved))


@dataclass(frozen=True)
class Draw:
    """The random choices behind one task's controls, each a test with its expectation contradicted."""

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


class Replacement(NamedTuple):
    """The text to put in place of a range of bytes."""

    start: int
    end: int
    text: str


def edited(source: bytes, edits: Iterable[Replacement]) -> bytes:
    """Apply edits that do not overlap. Insertions at one place keep their order."""
    parts, position = [], 0
    for edit in sorted(edits, key=lambda x: (x.start, x.end)):
        parts += [source[position : edit.start], edit.text.encode(errors="surrogateescape")]
        position = edit.end
    return b"".join([*parts, source[position:]])
