"""Makes mutations of functions in the languages with braces. Types are unknown, so some do not compile."""

import re
from collections.abc import Callable, Container, Iterator
from itertools import pairwise
from typing import TYPE_CHECKING

from repairgym.languages import grammar
from repairgym.languages.braces import nodes
from repairgym.languages.grammar import field, line_of, parts, text, text_of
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
from repairgym.languages.syntax import parse_leniently

if TYPE_CHECKING:
    from tree_sitter import Node

_ARITHMETIC = either_way("+~-, *~/, &~|, <<~>>") | {b"^": b"|", b"%": b"/", b">>>": b">>"}
_BOUNDS = either_way("<~<=, >~>=, ..~..=")
_OPPOSITES = either_way("==~!=, ===~!==, <~>, <=~>=, &&~||, true~false, ++~--, break~continue")
_CALLED = either_way(
    "min~max, floor~ceil, Min~Max, Floor~Ceil, "
    "HasPrefix~HasSuffix, TrimPrefix~TrimSuffix, TrimLeft~TrimRight, ToUpper~ToLower, Index~LastIndex, "
    "starts_with~ends_with, trim_start~trim_end, strip_prefix~strip_suffix, is_some~is_none, is_ok~is_err, "
    "any~all, first~last, find~rfind, strchr~strrchr, toupper~tolower, front~back, "
    "startsWith~endsWith, indexOf~lastIndexOf, toUpperCase~toLowerCase, some~every, push~unshift, pop~shift"
)
_OMITTED = {"trim", "abs", "rev", "reverse", "toLowerCase", "toUpperCase", "TrimSpace", "ToLower", "Abs"}
_PLAIN = re.compile(
    r"identifier|method_invocation|\w+_access|(call|member|field|selector|index|subscript)_\w+"
)
_EXIT = re.compile(rb"(return|throw|break|continue|goto|panic)\b")
_REPORTS = re.compile(rb"[\w.:]*(assert|ASSERT|panic|Errorf|errors\.New)\w*\s*\(")
_LEFT_ALONE = (
    *nodes.FUNCTIONS,
    *nodes.STRINGS,
    *("throw_statement", "assert_statement", "macro_invocation", "attribute_item", "match_pattern"),
    *("array_declarator", "array_type", "type_annotation", "type_arguments", "template_argument_list"),
    *("preproc_if", "preproc_ifdef", "literal_type", "tuple_type"),
)
_CHANGES = ("assignment_expression", "compound_assignment_expr", "augmented_assignment_expression")
_SIGNS = b"+-*/&|<>=!"


def mutations(path: str, source: bytes) -> list[Mutation]:
    """List a file's mutations in order, each with a distinct result."""
    root, found = parse_leniently(path, source), []
    for function in nodes.own_functions(root, source) if root else ():
        name, after = f"{text_of(nodes.name_of(function), source)}:{line_of(function)}", 0
        for node in grammar.walk(field(function, "body"), _LEFT_ALONE):
            if _REPORTS.match(source, node.start_byte, node.end_byte) and node.type not in nodes.BLOCKS:
                after = max(after, node.end_byte)
            if node.type in _RULES and node.start_byte >= after:
                edits = (x for x in _RULES[node.type](node, source) if x.text != source[x.start : x.end])
                line = line_of(node)
                found += [Mutation(path, x.start, x.end, x.text, x.kind, name, line, line) for x in edits]
    return distinct(found, source)


def further_mutations(path: str, source: bytes, lines: Container[int]) -> Iterator[Mutation]:
    """Yield more mutations of some `lines`: a table loses an item, or a constant or a pattern changes."""
    if not (root := parse_leniently(path, source)):
        return
    outside = set(grammar.walk(root, _LEFT_ALONE))
    for node in grammar.walk(root, tuple(x for x in _LEFT_ALONE if x not in nodes.FUNCTIONS)):
        if node.has_error or not any(line in lines for line in nodes.lines_of(node)):
            continue
        edits = list(dropped_items(node, source) if node.type in nodes.LISTS else ())
        edits += changed_pattern(node, source) if node.type == "regex_pattern" else ()
        edits += _RULES[node.type](node, source) if node in outside and node.type in _RULES else ()
        if not nodes.is_inline_test(node, source):
            yield from on_lines(path, source, edits, lines)


def _sign(kind: str, operator: "Node", new: bytes | None, source: bytes) -> Iterator[Edit]:
    """Replace an operator. A space keeps it from joining the next sign, as in `a-+b` or `a**p`."""
    if new:
        gap = b" " * (source[operator.end_byte] in _SIGNS)
        yield Edit(kind, operator.start_byte, operator.end_byte, new + gap)


def _cut(kind: str, node: "Node", source: bytes) -> Iterator[Edit]:
    if node.parent and node.parent.type == "expression_statement":
        node = node.parent
    is_one_of_several = node.parent and node.parent.type in nodes.BLOCKS and len(parts(node.parent)) > 1
    if is_one_of_several and (span := grammar.without_a_trace(node, source)):
        yield Edit(kind, *span, b"")


def _binary(node: "Node", source: bytes) -> Iterator[Edit]:
    left, operator, right = (field(node, name) for name in ("left", "operator", "right"))
    sign = text(operator, source)
    on_text = any(x.type in nodes.STRINGS for x in (left, right, *parts(left)[-1:]))
    yield from _sign("operator", operator, None if on_text else _ARITHMETIC.get(sign), source)
    yield from _sign("boundary", operator, _BOUNDS.get(sign), source)
    yield from _sign("condition", operator, _OPPOSITES.get(sign), source)
    if sign in (b"&&", b"||"):
        yield from (replaced("condition", node, text(side, source), source) for side in (left, right))
    elif sign in (b"+", b"-") and text(right, source) == b"1":
        yield replaced("boundary", node, text(left, source), source)
    elif (sign in (b"-", b"/") or (sign == b"+" and on_text)) and left.type != "binary_expression":
        yield swapped(left, right, "arguments", source)


def _assignment(node: "Node", source: bytes) -> Iterator[Edit]:
    operator = node.child_by_field_name("operator")
    if operator and (sign := text(operator, source)[:-1]) in _ARITHMETIC:
        for new in (_ARITHMETIC[sign], b""):
            yield from _sign("operator", operator, new + b"=", source)
    if node.type == "assignment_statement":
        yield from _cut("statement", node, source)


def _step(node: "Node", source: bytes) -> Iterator[Edit]:
    """Mutate `++` and `--`, except in a loop's header, where the wrong step only hangs."""
    if node.parent and not node.parent.type.startswith("for_"):
        operator = next(x for x in node.children if not x.is_named)
        yield Edit("operator", operator.start_byte, operator.end_byte, _OPPOSITES[text(operator, source)])
    if node.type != "update_expression":
        yield from _cut("statement", node, source)


def _range(node: "Node", source: bytes) -> Iterator[Edit]:
    if len(parts(node)) == 2:
        operator = next(x for x in node.children if not x.is_named)
        yield from _sign("boundary", operator, _BOUNDS.get(text(operator, source)), source)


def _unary(node: "Node", source: bytes) -> Iterator[Edit]:
    if kind := {"!": "condition", "-": "operator"}.get(node.children[0].type):
        yield replaced(kind, node, text(parts(node)[-1], source), source)


def _truth(node: "Node", source: bytes) -> Iterator[Edit]:
    new = _OPPOSITES.get(text(node, source))
    if new and not re.search(rb"while\s*\(?\s*$", source[max(node.start_byte - 10, 0) : node.start_byte]):
        yield replaced("condition", node, new, source)


def _integer(node: "Node", source: bytes) -> Iterator[Edit]:
    owner = node.parent.type if node.parent else ""
    if re.fullmatch(rb"0|[1-9]\d{0,2}", digits := text(node, source)) and owner != "field_expression":
        yield replaced("boundary", node, b"%d" % (int(digits) + 1), source)
        if int(digits) > (owner in ("binary_expression", *_CHANGES)):
            yield replaced("boundary", node, b"%d" % (int(digits) - 1), source)


def _choice(node: "Node", source: bytes) -> Iterator[Edit]:
    if chosen := node.child_by_field_name("consequence"):
        yield swapped(chosen, field(node, "alternative"), "condition", source)
        yield replaced("guard", node, text(chosen, source), source)


def _call(node: "Node", source: bytes) -> Iterator[Edit]:
    listed, name = field(node, "arguments"), nodes.callee(node, source)
    arguments = [] if listed.type in nodes.STRINGS else parts(listed)
    start = listed.start_byte - len(name)
    if source[start : listed.start_byte] == name.encode() and (new := _CALLED.get(name.encode())):
        yield Edit("operator", start, listed.start_byte, new)
    if name in _OMITTED and node.parent and node.parent.type != "expression_statement":
        if len(arguments) == 1 and _PLAIN.fullmatch(arguments[0].type):
            yield replaced("statement", node, text(arguments[0], source), source)
        elif not arguments and source[start - 1 : start] == b"." and source[start - 2 : start] != b"?.":
            yield Edit("statement", len(source[: start - 1].rstrip()), node.end_byte, b"")
    for first, second in pairwise(arguments) if name.lower() not in ("min", "max", "make") else ():
        # Arguments of two shapes are mostly of two types.
        if first.type == second.type and first.type not in nodes.FUNCTIONS:
            yield swapped(first, second, "arguments", source)


def _negated(node: "Node", source: bytes) -> Iterator[Edit]:
    condition = field(node, "condition")
    if condition.type in ("parenthesized_expression", "condition_clause"):
        condition = parts(condition)[-1]
    if _PLAIN.fullmatch(condition.type):
        yield Edit("condition", condition.start_byte, condition.start_byte, b"!")


def _if(node: "Node", source: bytes) -> Iterator[Edit]:
    yield from _negated(node, source)
    body = field(node, "consequence")
    if node.child_by_field_name("alternative"):
        if not node.parent or node.parent.type not in ("let_declaration", "if_statement"):
            yield Edit("guard", body.end_byte, node.end_byte, b"")
        return
    yield from _cut("guard", node, source)
    inside = nodes.statements(body) if body.type in nodes.BLOCKS else [body]
    binds = node.child_by_field_name("initializer") or field(node, "condition").type.startswith("let_")
    stands_alone = node.parent and node.parent.type in (*nodes.BLOCKS, "expression_statement")
    if inside and stands_alone and not (binds or _EXIT.match(text(inside[-1], source))):
        yield from unguarded(node, inside[0], inside[-1], source)


def _statement(node: "Node", source: bytes) -> Iterator[Edit]:
    effects = (*nodes.CALLS, *_CHANGES, "update_expression", "await_expression", "try_expression")
    if any(inner.type in effects for inner in parts(node)):
        yield from _cut("statement", node, source)


def _loop_exit(node: "Node", source: bytes) -> Iterator[Edit]:
    """Mutate `break` and `continue`, except in a `switch`, where `break` ends no loop."""
    around = (x.type for x in grammar.ancestors(node))
    nearest = next((x for x in around if re.match(r"(\w+_)?(for|while|do|loop|switch|select)_", x)), "switch")
    if "switch" not in nearest and "select" not in nearest:
        word = node.children[0]
        yield replaced("operator", word, _OPPOSITES[text(word, source)], source)
    yield from _cut("statement", node, source)


def _return(node: "Node", source: bytes) -> Iterator[Edit]:
    if not parts(node):
        yield from _cut("statement", node, source)


_NODES: dict[Callable[["Node", bytes], Iterator[Edit]], tuple[str, ...]] = {
    _binary: ("binary_expression",),
    _assignment: ("assignment_statement", *_CHANGES),
    _step: ("update_expression", "inc_statement", "dec_statement"),
    _range: ("range_expression",),
    _unary: ("unary_expression",),
    _truth: ("true", "false", "boolean_literal"),
    _integer: ("int_literal", "integer_literal", "number_literal", "decimal_integer_literal", "number"),
    _choice: ("conditional_expression", "ternary_expression"),
    _call: nodes.CALLS,
    _if: ("if_statement", "if_expression"),
    _negated: ("while_statement", "while_expression"),
    _statement: ("expression_statement", "defer_statement"),
    _loop_exit: ("break_statement", "continue_statement", "break_expression", "continue_expression"),
    _return: ("return_statement", "return_expression"),
}
_RULES = {name: rule for rule, names in _NODES.items() for name in names}
