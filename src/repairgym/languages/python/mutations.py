"""Small slips that a programmer could make in a function. Each changes one stretch of bytes, and no other."""

import hashlib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

from repairgym.languages.python import trees
from repairgym.languages.python.trees import code_in, field, line_of, parts, text
from repairgym.languages.syntax import parse

if TYPE_CHECKING:
    from tree_sitter import Node

KINDS = ("operator", "boundary", "condition", "guard", "statement", "arguments")


@dataclass(frozen=True, slots=True)
class Mutation:
    """Bytes `start` to `end` of a file give way to `text`."""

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


class _Edit(NamedTuple):
    kind: str
    start: int
    end: int
    text: bytes
    needs: "Node | None" = None


def _either_way(pairs: str) -> dict[bytes, bytes]:
    one_way = dict(pair.strip().encode().split(b"~") for pair in pairs.split(","))
    return one_way | {new: old for old, new in one_way.items()}


_ARITHMETIC = _either_way("+~-, *~/, &~|, <<~>>") | {b"//": b"/", b"**": b"*", b"^": b"|", b"%": b"//"}
_BOUNDS = _either_way("<~<=, >~>=")
_OPPOSITES = _either_way("==~!=, is~is not, in~not in, <~>, <=~>=, and~or, True~False")
_FUNCTIONS = _either_way("min~max, any~all")
_METHODS = _either_way(
    "startswith~endswith, lstrip~rstrip, upper~lower, find~rfind, index~rindex, split~rsplit, ljust~rjust, "
    "partition~rpartition, keys~values, append~extend, union~intersection, floor~ceil"
) | {b"strip": b"rstrip", b"deepcopy": b"copy"}
_OMITTED_METHODS = {b"strip", b"lstrip", b"rstrip", b"lower", b"upper", b"casefold", b"copy", b"replace"}
_OMITTED_FUNCTIONS = {b"abs", b"sorted", b"reversed", b"list", b"tuple", b"set", b"str", b"int", b"float"}
_FIXED_ORDER = {b"isinstance", b"issubclass", b"getattr", b"hasattr", b"super", b"cast", b"min", b"max"}
"""With their arguments swapped, these either fail at once or do the same."""
_PLAIN = ("identifier", "attribute", "call", "subscript")
_STRINGS = ("string", "concatenated_string")
_EXITS = ("return_statement", "raise_statement", "continue_statement", "break_statement")
_LEFT_ALONE = (
    *trees.DEFINITIONS,
    *_STRINGS,
    "decorated_definition",
    "assert_statement",
    "type",
    "case_pattern",
)
_WORD = re.compile(rb"[\w\x80-\xff]{2}")


def mutations(path: str, source: bytes) -> list[Mutation]:
    """All of them, in the file's order, each with a result of its own. A syntax error leaves none."""
    if not (root := parse(path, source)):
        return []
    found: dict[bytes, Mutation] = {}
    for name, definition in trees.definitions(root, source):
        if definition.type != "function_definition":
            continue
        for node in trees.walk(field(definition, "body"), _LEFT_ALONE):
            for kind, start, end, new, needs in (
                _RULES[node.type](node, source) if node.type in _RULES else ()
            ):
                statement = _statement_of(node)
                if new != source[start:end] and (node == statement or statement.type != "raise_statement"):
                    lines = line_of(statement), line_of(needs or statement)
                    mutation = Mutation(path, start, end, new, kind, name, *lines)
                    found.setdefault(hashlib.blake2b(mutation.applied_to(source)).digest(), mutation)
    return list(found.values())


def _statement_of(node: "Node") -> "Node":
    while node.parent and not (node.type.endswith("_statement") or node.type == "elif_clause"):
        node = node.parent
    return node


def _replace(kind: str, node: "Node", new: bytes, source: bytes) -> _Edit:
    """Spaces keep the new text from running into its neighbours, as it would in `if(a)and b`."""
    start, end = node.start_byte, node.end_byte
    before = b" " * bool(_WORD.match(source[start - 1 : start] + new[:1]))
    after = b" " * bool(_WORD.match(new[-1:] + source[end : end + 1]))
    return _Edit(kind, start, end, before + new + after)


def _swap(first: "Node", second: "Node", kind: str, source: bytes) -> _Edit:
    start = _replace(kind, first, text(second, source), source)
    end = _replace(kind, second, text(first, source), source)
    return _Edit(kind, start.start, end.end, start.text + source[start.end : end.start] + end.text)


def _cut(kind: str, node: "Node", source: bytes, needs: "Node | None" = None) -> Iterator[_Edit]:
    is_all_there_is = node.parent and node.parent.type == "block" and len(code_in(node.parent)) == 1
    if not is_all_there_is and (span := trees.without_a_trace(node, source)):
        yield _Edit(kind, *span, b"", needs)


def _arithmetic(node: "Node", source: bytes) -> Iterator[_Edit]:
    left, operator, right = (field(node, name) for name in ("left", "operator", "right"))
    sign, assigns = text(operator, source).removesuffix(b"="), node.type == "augmented_assignment"
    on_text = left.type in (*_STRINGS, "list", "tuple") or right.type in (*_STRINGS, "list", "tuple")
    if sign in _ARITHMETIC and not on_text:
        yield _replace("operator", operator, _ARITHMETIC[sign] + b"=" * assigns, source)
    if assigns:
        yield _replace("operator", operator, b"=", source)
    elif sign in (b"+", b"-") and text(right, source) == b"1":
        yield _replace("boundary", node, text(left, source), source)
    elif (sign in (b"-", b"/", b"//") or (sign == b"+" and on_text)) and left.type != "binary_operator":
        yield _swap(left, right, "arguments", source)


def _comparison(node: "Node", source: bytes) -> Iterator[_Edit]:
    for operator in node.children_by_field_name("operators"):
        for kind, table in (("boundary", _BOUNDS), ("condition", _OPPOSITES)):
            if new := table.get(text(operator, source)):
                yield _replace(kind, operator, new, source)


def _and_or(node: "Node", source: bytes) -> Iterator[_Edit]:
    operator = field(node, "operator")
    yield _replace("condition", operator, _OPPOSITES[text(operator, source)], source)
    for side in ("left", "right"):
        yield _replace("condition", node, text(field(node, side), source), source)


def _not(node: "Node", source: bytes) -> Iterator[_Edit]:
    yield _replace("condition", node, text(field(node, "argument"), source), source)


def _truth(node: "Node", source: bytes) -> Iterator[_Edit]:
    if node.parent and node.parent.type != "while_statement":
        yield _replace("condition", node, _OPPOSITES[text(node, source)], source)


def _integer(node: "Node", source: bytes) -> Iterator[_Edit]:
    if not re.fullmatch(rb"\d{1,3}", digits := text(node, source)):
        return
    yield _replace("boundary", node, b"%d" % (int(digits) + 1), source)
    if node.parent and text(node.parent, source) == b"-1":
        yield _replace("boundary", node.parent, b"0", source)
    elif int(digits) > (
        node.parent is not None and node.parent.type in ("binary_operator", "augmented_assignment")
    ):
        yield _replace("boundary", node, b"%d" % (int(digits) - 1), source)


def _choice(node: "Node", source: bytes) -> Iterator[_Edit]:
    chosen, _, otherwise = parts(node)
    if otherwise.type not in ("conditional_expression", "lambda", "named_expression"):
        yield _swap(chosen, otherwise, "condition", source)
    yield _replace("guard", node, text(chosen, source), source)


def _call(node: "Node", source: bytes) -> Iterator[_Edit]:
    function, listed = field(node, "function"), field(node, "arguments")
    arguments = parts(listed) if listed.type == "argument_list" else []
    is_method = function.type == "attribute"
    name = field(function, "attribute") if is_method else function
    called = text(name, source)
    if new := (_METHODS if is_method else _FUNCTIONS).get(called):
        yield _replace("operator", name, new, source)
    if (
        is_method
        and called in _OMITTED_METHODS
        and node.parent
        and node.parent.type != "expression_statement"
    ):
        yield _replace("statement", node, text(field(function, "object"), source), source)
    is_wrapper = called in _OMITTED_FUNCTIONS and not is_method and len(arguments) == 1
    if is_wrapper and arguments[0].type in _PLAIN and b"\n" not in text(arguments[0], source):
        yield _replace("statement", node, text(arguments[0], source), source)
    for first, second in pairwise(arguments):
        if second.type == "keyword_argument" and b"#" not in source[first.end_byte : second.start_byte]:
            yield _Edit("arguments", first.end_byte, second.end_byte, b"")
        positional = not {first.type, second.type} & {"keyword_argument", "list_splat", "dictionary_splat"}
        if positional and called not in _FIXED_ORDER and text(first, source) not in (b"self", b"cls"):
            yield _swap(first, second, "arguments", source)


def _negated(node: "Node", source: bytes) -> Iterator[_Edit]:
    if (condition := field(node, "condition")).type in _PLAIN:
        yield _replace("condition", condition, b"not " + text(condition, source), source)


def _if(node: "Node", source: bytes) -> Iterator[_Edit]:
    yield from _negated(node, source)
    body = field(node, "consequence")
    if node.type == "elif_clause" or not node.child_by_field_name("alternative"):
        yield from _cut("guard", node, source, parts(body)[0])
        if node.type == "if_statement" and parts(body)[-1].type not in _EXITS:
            yield from _unguarded(node, body, source)


def _unguarded(node: "Node", body: "Node", source: bytes) -> Iterator[_Edit]:
    """The body alone, one level further out."""
    whole, first = trees.own_lines(node, source), trees.own_lines(parts(body)[0], source)
    if not (whole and first) or any(
        x.type == "string" and b"\n" in text(x, source) for x in trees.walk(body)
    ):
        return
    outer, inner = source[whole[0] : node.start_byte], source[first[0] : parts(body)[0].start_byte]
    lines = source[first[0] : whole[1]].split(b"\n")
    if all(line.startswith(inner) or not line.strip() for line in lines):
        moved = (outer + line.removeprefix(inner) if line.strip() else line for line in lines)
        yield _Edit("guard", *whole, b"\n".join(moved))


def _else(node: "Node", source: bytes) -> Iterator[_Edit]:
    if node.parent and node.parent.type == "if_statement":
        yield from _cut("guard", node, source, parts(field(node, "body"))[0])


def _expression_statement(node: "Node", source: bytes) -> Iterator[_Edit]:
    inner = parts(node)[0]
    if inner.type in ("call", "await", "yield", "augmented_assignment") or (
        inner.type == "assignment" and _leaves_no_name_unbound(inner, source)
    ):
        yield from _cut("statement", node, source)


def _leaves_no_name_unbound(assignment: "Node", source: bytes) -> bool:
    """A NameError would point straight at the gap."""
    target, function = field(assignment, "left"), assignment
    if target.type != "identifier":
        return target.type in ("attribute", "subscript")
    while function.parent and function.type != "function_definition":
        function = function.parent
    name = re.compile(rb"(?<![\w.])%s\b" % re.escape(text(target, source)))
    return bool(name.search(source, function.start_byte, target.start_byte))


def _loop_exit(node: "Node", source: bytes) -> Iterator[_Edit]:
    yield _replace("operator", node, b"break" if node.type == "continue_statement" else b"continue", source)
    yield from _cut("statement", node, source)


def _return(node: "Node", source: bytes) -> Iterator[_Edit]:
    if not (values := parts(node)):
        yield from _cut("statement", node, source)
    elif values[0].type == "expression_list" and len(pair := parts(values[0])) == 2:
        yield _swap(pair[0], pair[1], "arguments", source)


_RULES: dict[str, Callable[["Node", bytes], Iterator[_Edit]]] = {
    "binary_operator": _arithmetic,
    "augmented_assignment": _arithmetic,
    "comparison_operator": _comparison,
    "boolean_operator": _and_or,
    "not_operator": _not,
    "true": _truth,
    "false": _truth,
    "integer": _integer,
    "conditional_expression": _choice,
    "call": _call,
    "if_statement": _if,
    "elif_clause": _if,
    "else_clause": _else,
    "while_statement": _negated,
    "expression_statement": _expression_statement,
    "break_statement": _loop_exit,
    "continue_statement": _loop_exit,
    "return_statement": _return,
}
