"""Makes mutations of Python functions: small mistakes that a programmer could make."""

import re
from collections.abc import Callable, Container, Iterator
from itertools import pairwise
from typing import TYPE_CHECKING

from repairgym.languages import grammar
from repairgym.languages.grammar import field, line_of, parts, text
from repairgym.languages.mutation import (
    Edit,
    Mutation,
    changed_pattern,
    distinct,
    dropped_items,
    either_way,
    on_lines,
    replaced,
    swapped,
    unguarded,
)
from repairgym.languages.python.test_files import DEFINITIONS, code_in, definitions, is_docstring
from repairgym.languages.syntax import parse

if TYPE_CHECKING:
    from tree_sitter import Node

_ARITHMETIC = either_way("+~-, *~/, &~|, <<~>>") | {b"//": b"/", b"**": b"*", b"^": b"|", b"%": b"//"}
_BOUNDS = either_way("<~<=, >~>=")
_OPPOSITES = either_way("==~!=, is~is not, in~not in, <~>, <=~>=, and~or, True~False")
_FUNCTIONS = either_way("min~max, any~all")
_METHODS = either_way(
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
_FUNCTION, _TABLES = "function_definition", ("list", "tuple", "set", "dictionary")
_NO_LOGIC = (*_STRINGS, "assert_statement", "type", "case_pattern")
_LEFT_ALONE = (*DEFINITIONS, "decorated_definition", *_NO_LOGIC)


def mutations(path: str, source: bytes) -> list[Mutation]:
    """List a file's mutations in order, each with a distinct result. A file with a syntax error has none."""
    if not (root := parse(path, source)):
        return []
    found = []
    for name, definition in definitions(root, source):
        if definition.type != _FUNCTION:
            continue
        for node in grammar.walk(field(definition, "body"), _LEFT_ALONE):
            for kind, start, end, new, needs in (
                _RULES[node.type](node, source) if node.type in _RULES else ()
            ):
                statement = _statement_of(node)
                if new != source[start:end] and (node == statement or statement.type != "raise_statement"):
                    lines = line_of(statement), line_of(needs or statement)
                    found.append(Mutation(path, start, end, new, kind, name, *lines))
    return distinct(found, source)


def further_mutations(path: str, source: bytes, lines: Container[int]) -> Iterator[Mutation]:
    """Yield more mutations of some `lines`, which make fair wrong fixes but would be odd as injected bugs.

    A returned value or an item of a table is dropped, a raw string is changed as a regular expression, or a
    rule is applied outside any function's body.
    """
    if not (root := parse(path, source)):
        return
    headers = [field(x, "parameters") for _, x in definitions(root, source) if x.type == _FUNCTION]
    outside = {node for top in (root, *headers) for node in grammar.walk(top, (_FUNCTION, *_NO_LOGIC))}
    for node in grammar.walk(
        root, ("assert_statement", "type", "case_pattern", "raise_statement", "interpolation")
    ):
        if not any(line in lines for line in range(line_of(node), node.end_point[0] + 2)):
            continue
        edits = list(dropped_items(node, source) if node.type in _TABLES else ())
        if node.type == "string" and text(node, source).startswith((b"r'", b'r"', b"rb", b"br")):
            edits += () if node.parent and is_docstring(node.parent) else changed_pattern(node, source)
        elif node in outside and node.type in _RULES:
            edits += _RULES[node.type](node, source)
        elif node.type == "return_statement" and parts(node) and parts(node)[0].type not in ("none", "false"):
            edits.append(replaced("result", node, text(parts(node)[0], source) + b"; return None", source))
        yield from on_lines(path, source, edits, lines)


def _statement_of(node: "Node") -> "Node":
    while node.parent and not (node.type.endswith("_statement") or node.type == "elif_clause"):
        node = node.parent
    return node


def _cut(kind: str, node: "Node", source: bytes, needs: "Node | None" = None) -> Iterator[Edit]:
    is_all_there_is = node.parent and node.parent.type == "block" and len(code_in(node.parent)) == 1
    if not is_all_there_is and (span := grammar.without_a_trace(node, source)):
        yield Edit(kind, *span, b"", needs)


def _arithmetic(node: "Node", source: bytes) -> Iterator[Edit]:
    left, operator, right = (field(node, name) for name in ("left", "operator", "right"))
    sign, assigns = text(operator, source).removesuffix(b"="), node.type == "augmented_assignment"
    on_text = left.type in (*_STRINGS, "list", "tuple") or right.type in (*_STRINGS, "list", "tuple")
    if sign in _ARITHMETIC and not on_text:
        yield replaced("operator", operator, _ARITHMETIC[sign] + b"=" * assigns, source)
    if assigns:
        yield replaced("operator", operator, b"=", source)
    elif sign in (b"+", b"-") and text(right, source) == b"1":
        yield replaced("boundary", node, text(left, source), source)
    elif (sign in (b"-", b"/", b"//") or (sign == b"+" and on_text)) and left.type != "binary_operator":
        yield swapped(left, right, "arguments", source)


def _comparison(node: "Node", source: bytes) -> Iterator[Edit]:
    for operator in node.children_by_field_name("operators"):
        for kind, table in (("boundary", _BOUNDS), ("condition", _OPPOSITES)):
            if new := table.get(text(operator, source)):
                yield replaced(kind, operator, new, source)


def _and_or(node: "Node", source: bytes) -> Iterator[Edit]:
    operator = field(node, "operator")
    yield replaced("condition", operator, _OPPOSITES[text(operator, source)], source)
    for side in ("left", "right"):
        yield replaced("condition", node, text(field(node, side), source), source)


def _not(node: "Node", source: bytes) -> Iterator[Edit]:
    yield replaced("condition", node, text(field(node, "argument"), source), source)


def _truth(node: "Node", source: bytes) -> Iterator[Edit]:
    if node.parent and node.parent.type != "while_statement":
        yield replaced("condition", node, _OPPOSITES[text(node, source)], source)


def _integer(node: "Node", source: bytes) -> Iterator[Edit]:
    if not re.fullmatch(rb"\d{1,3}", digits := text(node, source)):
        return
    yield replaced("boundary", node, b"%d" % (int(digits) + 1), source)
    if node.parent and text(node.parent, source) == b"-1":
        yield replaced("boundary", node.parent, b"0", source)
    elif int(digits) > (
        node.parent is not None and node.parent.type in ("binary_operator", "augmented_assignment")
    ):
        yield replaced("boundary", node, b"%d" % (int(digits) - 1), source)


def _choice(node: "Node", source: bytes) -> Iterator[Edit]:
    chosen, _, otherwise = parts(node)
    if otherwise.type not in ("conditional_expression", "lambda", "named_expression"):
        yield swapped(chosen, otherwise, "condition", source)
    yield replaced("guard", node, text(chosen, source), source)


def _call(node: "Node", source: bytes) -> Iterator[Edit]:
    function, listed = field(node, "function"), field(node, "arguments")
    arguments = parts(listed) if listed.type == "argument_list" else []
    is_method = function.type == "attribute"
    name = field(function, "attribute") if is_method else function
    called = text(name, source)
    if new := (_METHODS if is_method else _FUNCTIONS).get(called):
        yield replaced("operator", name, new, source)
    if (
        is_method
        and called in _OMITTED_METHODS
        and node.parent
        and node.parent.type != "expression_statement"
    ):
        yield replaced("statement", node, text(field(function, "object"), source), source)
    is_wrapper = called in _OMITTED_FUNCTIONS and not is_method and len(arguments) == 1
    if is_wrapper and arguments[0].type in _PLAIN and b"\n" not in text(arguments[0], source):
        yield replaced("statement", node, text(arguments[0], source), source)
    for first, second in pairwise(arguments):
        if second.type == "keyword_argument" and b"#" not in source[first.end_byte : second.start_byte]:
            yield Edit("arguments", first.end_byte, second.end_byte, b"")
        positional = not {first.type, second.type} & {"keyword_argument", "list_splat", "dictionary_splat"}
        if positional and called not in _FIXED_ORDER and text(first, source) not in (b"self", b"cls"):
            yield swapped(first, second, "arguments", source)


def _negated(node: "Node", source: bytes) -> Iterator[Edit]:
    if (condition := field(node, "condition")).type in _PLAIN:
        yield replaced("condition", condition, b"not " + text(condition, source), source)


def _if(node: "Node", source: bytes) -> Iterator[Edit]:
    yield from _negated(node, source)
    body = field(node, "consequence")
    if node.type == "elif_clause" or not node.child_by_field_name("alternative"):
        yield from _cut("guard", node, source, parts(body)[0])
        if node.type == "if_statement" and parts(body)[-1].type not in _EXITS:
            yield from unguarded(node, parts(body)[0], node, source)


def _else(node: "Node", source: bytes) -> Iterator[Edit]:
    if node.parent and node.parent.type == "if_statement":
        yield from _cut("guard", node, source, parts(field(node, "body"))[0])


def _expression_statement(node: "Node", source: bytes) -> Iterator[Edit]:
    inner = parts(node)[0]
    if inner.type in ("call", "await", "yield", "augmented_assignment") or (
        inner.type == "assignment" and _leaves_no_name_unbound(inner, source)
    ):
        yield from _cut("statement", node, source)


def _leaves_no_name_unbound(assignment: "Node", source: bytes) -> bool:
    """Tell whether an assignment can go without a NameError, which would point straight at the gap."""
    target, function = field(assignment, "left"), assignment
    if target.type != "identifier":
        return target.type in ("attribute", "subscript")
    while function.parent and function.type != _FUNCTION:
        function = function.parent
    name = re.compile(rb"(?<![\w.])%s\b" % re.escape(text(target, source)))
    return bool(name.search(source, function.start_byte, target.start_byte))


def _loop_exit(node: "Node", source: bytes) -> Iterator[Edit]:
    yield replaced("operator", node, b"break" if node.type == "continue_statement" else b"continue", source)
    yield from _cut("statement", node, source)


def _return(node: "Node", source: bytes) -> Iterator[Edit]:
    if not (values := parts(node)):
        yield from _cut("statement", node, source)
    elif values[0].type == "expression_list" and len(pair := parts(values[0])) == 2:
        yield swapped(pair[0], pair[1], "arguments", source)


_RULES: dict[str, Callable[["Node", bytes], Iterator[Edit]]] = {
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
