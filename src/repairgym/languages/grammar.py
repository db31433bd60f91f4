"""Describes a tree-sitter grammar, and finds nodes and lines in its trees."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tree_sitter import Node


def text_of(node: "Node | None", source: bytes) -> str:
    return source[node.start_byte : node.end_byte].decode(errors="replace") if node else ""


def name_field(node: "Node", source: bytes) -> str:
    return text_of(node.child_by_field_name("name"), source)


@dataclass(frozen=True)
class Grammar:
    """A grammar's wheel, and the names of the nodes that matter here."""

    module: str
    definitions: frozenset[str]
    """Nodes that an outline lists. A signature ends at the `body` field, or else with its line."""
    comments: frozenset[str]
    verbatim: frozenset[str]
    """Nodes in which every byte counts, whitespace included."""
    decorated: frozenset[str] = frozenset()
    """Nodes that wrap a definition together with its decorators."""
    header: re.Pattern[bytes] | None = None
    """How a definition's first line starts, with the name as its group. A file that does not parse is
    then outlined by indentation; without it, from what the parser recovers."""
    name_of: Callable[["Node", bytes], str] = name_field
    """A definition's name, with dots between its parts. Empty leaves it out."""
    loader: str = "language"
    """The module's function that gives the grammar."""


def walk(node: "Node", skip: tuple[str, ...] = ()) -> Iterator["Node"]:
    """Yield `node` and the named nodes in it, in order. A node of a type in `skip` is left out whole."""
    waiting = [node]
    while waiting:
        if (node := waiting.pop()).type not in skip:
            yield node
            waiting += reversed(node.named_children)


def parts(node: "Node") -> list["Node"]:
    return [x for x in node.named_children if not x.type.endswith(("comment", "line_continuation"))]


def ancestors(node: "Node") -> Iterator["Node"]:
    while node.parent:
        yield (node := node.parent)


def field(node: "Node", name: str) -> "Node":
    child = node.child_by_field_name(name)
    assert child, f"A {node.type} has no {name}."
    return child


def text(node: "Node", source: bytes) -> bytes:
    return source[node.start_byte : node.end_byte]


def line_of(node: "Node") -> int:
    return node.start_point[0] + 1


def line_start(source: bytes, at: int) -> int:
    return source.rfind(b"\n", 0, at) + 1


def line_end(source: bytes, at: int) -> int:
    """Give the offset just past the next line break."""
    return source.find(b"\n", at) + 1 or len(source)


def own_lines(node: "Node", source: bytes, last: "Node | None" = None) -> tuple[int, int] | None:
    """Give the bytes of a node's whole lines, unless other code shares the first or the last."""
    last = last or node
    start, end = line_start(source, node.start_byte), line_end(source, last.end_byte - 1)
    before, after = source[start : node.start_byte], source[last.end_byte : end].strip()
    continued = source[:start].endswith((b"\\\n", b"\\\r\n"))
    is_followed = after and not re.match(rb"#|//|/\*((?!\*/).)*\*/$", after)
    return None if before.strip() or is_followed or continued else (start, end)


def without_a_trace(node: "Node", source: bytes, last: "Node | None" = None) -> tuple[int, int] | None:
    """Give the bytes to cut from `node` to `last`, so that no comment or blank line shows the place."""
    last = last or node
    if not (lines := own_lines(node, source, last)):
        return None
    start, end = lines
    earlier = node
    while earlier.parent and not earlier.prev_sibling:
        earlier = earlier.parent
    while (comment := earlier.prev_sibling) and comment.type.endswith("comment"):
        above = own_lines(comment, source)
        if not above or above[1] != start or comment.start_point[1] != node.start_point[1] or not above[0]:
            break
        start, earlier = above[0], comment
    blank_start, blank_end = start, end
    while blank_start and not source[(at := line_start(source, blank_start - 1)) : blank_start].strip():
        blank_start = at
    while blank_end < len(source) and not source[blank_end : (at := line_end(source, blank_end))].strip():
        blank_end = at
    siblings = parts(node.parent) if node.parent else []
    shorter_gap_is_above = start - blank_start <= blank_end - end
    if last in siblings[-1:] or (shorter_gap_is_above and node not in siblings[:1]):
        return blank_start, end
    return start, blank_end
