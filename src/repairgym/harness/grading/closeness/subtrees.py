"""The `syntax` term: CodeBLEU's match of subtrees (arXiv 2009.10297), on the changed lines."""

from collections import Counter
from typing import TYPE_CHECKING

from repairgym.harness.grading.closeness.files import Excerpt, is_comment

if TYPE_CHECKING:
    from tree_sitter import Node

_Shapes = dict[tuple[str, tuple[int, ...]], int]
"""A number for each distinct shape: a node's type, and its children's numbers."""


def subtree_match(given: Excerpt, wanted: Excerpt) -> float | None:
    """F1, where CodeBLEU has recall: that would pay for adding every construct there is."""
    shapes: _Shapes = {}
    if not (theirs := _subtrees(wanted, shapes)):
        return None
    ours = _subtrees(given, shapes)
    return 2 * (ours & theirs).total() / (ours.total() + theirs.total())


def _subtrees(excerpt: Excerpt, shapes: _Shapes) -> Counter[int]:
    """Those that start on the lines, or have a token of their own there. The file as a whole is none."""
    roots = [
        node
        for node in list(excerpt.nodes())[1:]
        if _parts(node)
        and (
            excerpt.touches(node.start_byte, node.start_byte + 1)
            or any(excerpt.touches(x.start_byte, x.end_byte) for x in _parts(node) if not x.child_count)
        )
    ]
    # Without recursion, since a patch decides how deep its tree is.
    shape_of: dict[int, int] = {}
    pending = [(node, False) for node in roots]
    while pending:
        node, is_ready = pending.pop()
        if is_ready:
            # Types tell operators and keywords apart, but not names or the values of literals.
            shape = (node.type, tuple(shape_of[part.id] for part in _parts(node)))
            shape_of[node.id] = shapes.setdefault(shape, len(shapes))
        elif node.id not in shape_of:
            pending += [(node, True), *((part, False) for part in _parts(node))]
    return Counter(shape_of[node.id] for node in roots)


def _parts(node: "Node") -> list["Node"]:
    return [] if is_comment(node) else [child for child in node.children if not is_comment(child)]
