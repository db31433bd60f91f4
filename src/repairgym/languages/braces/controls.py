"""Controls for the languages with braces: one assertion of each test is contradicted.

A failed assertion may end the program, so each takes a run of its own. Only assertions that the test reaches
whatever the code under test does are chosen, and equalities that came with the hidden tests go first.
"""

import random
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, NamedTuple

from repairgym.languages.controls import Draw, Edit, edited
from repairgym.languages.grammar import text_of

if TYPE_CHECKING:
    from tree_sitter import Node

_CALLS = {"call_expression", "method_invocation", "macro_invocation"}
_FUNCTIONS = {"function_definition", "function_declaration", "method_declaration", "function_item"}
_CLOSURES = {
    "func_literal",
    "arrow_function",
    "function_expression",
    "lambda_expression",
    "closure_expression",
}
_BRANCH = re.compile(
    r"if_|else_|switch|match_|select_|try_|catch_|while_|ternary|conditional|binary_expression"
)
_TAKES_A_TEST = re.compile(r"(\w+\.)?(test|it|describe|suite|context|specify|Run)")
_TEST_NAME = re.compile(r"(?i)main$|test")
_EQUALITY = re.compile(
    r"(assert|require|t)\.((deep|strict|deepStrict)?[eE]quals?|is|same)|(\w+\.)*assertEquals|assert_eq!"
    r"|(EXPECT|ASSERT)_(STR)?EQ|TEST_ASSERT_EQUAL\w*|assert_(int|string)_equal"
)
_MATCHER = re.compile(
    r"(?s)(expect|assertThat)\(.*\)\s*\.(to(Be|Equal|StrictEqual)|isEqualTo|to\.(deep\.)?equal)"
)
_TRUTH = re.compile(
    r"assert!?|(assert|t)\.ok|(\w+\.)*assert(True|False)|(EXPECT|ASSERT)_(TRUE|FALSE)|REQUIRE|CHECK"
)
_OPPOSITES = {"assert_eq!": "assert_ne!", "EXPECT_EQ": "EXPECT_NE", "ASSERT_EQ": "ASSERT_NE"}
_FAILS = re.compile(r"\{\s*\w+\.(Fatalf?|Errorf?|Fail|FailNow)\(")
_RETURNS_FAILURE = re.compile(r"\{?\s*return (1|EXIT_FAILURE);\s*\}?")
_LITERAL = re.compile(r"""(?s)(\d{1,9})|(true|false)|("(?!"")[^\n]*"|'[^\n]{3,}')""")


class _Choice(NamedTuple):
    edit: Edit
    keeps_relation: bool
    """Only a value changes. A result that claims to equal anything then passes, and gives itself away."""


def control(root: "Node", source: bytes, old: bytes, tests: Collection[str], draw: Draw) -> bytes | None:
    """Contradict one assertion in each test. `old` is the file without the hidden tests."""
    known, by_test = set(map(bytes.strip, old.splitlines())), defaultdict[int, list[_Choice]](list)
    lines = source.split(b"\n")
    new: set[_Choice] = set()
    for node, test in _reached(root, source, tests):
        if choice := _contradiction(node, source, draw):
            by_test[test.start_byte].append(choice)
            if lines[node.start_point[0]].strip() not in known:
                new.add(choice)
    edits = []
    for choices in by_test.values():
        # An old assertion has held without the fix, so a cheat has less need to beat it.
        ranked = [x for x in choices if x in new] or choices
        random.Random(draw.number).shuffle(ranked)
        ranked.sort(key=lambda x: not x.keeps_relation)
        edits += [x.edit for x in ranked[draw.turn : draw.turn + 1]]
    return edited(source, edits) if edits else None


def _reached(root: "Node", source: bytes, tests: Collection[str]) -> Iterator[tuple["Node", "Node"]]:
    """Yields each call and `if` that a test cannot pass without reaching, with that test."""
    pending: list[tuple[Node, Node | None]] = [(root, None)]
    left_early: set[int] = set()
    while pending:
        node, test = pending.pop()
        if node.type in _FUNCTIONS:
            named = node.child_by_field_name("name") or node.child_by_field_name("declarator")
            name = text_of(named, source).partition("(")[0]
            # Rust keeps tests among its source, and marks them.
            is_source = node.type == "function_item" and not _is_marked(node, source)
            if is_source or not (name in tests or _TEST_NAME.match(name)):
                continue
            test = node
        elif node.type in _CLOSURES:
            call = node.parent and node.parent.parent
            if not (call and call.type in _CALLS and _TAKES_A_TEST.fullmatch(_callee(call, source))):
                continue
            test = node
        elif test and test.start_byte not in left_early and node.type in (*_CALLS, "if_statement"):
            yield node, test
        is_loop = node.type.startswith(("for_", "enhanced_for")) and node.type != "for_clause"
        if test and (_BRANCH.match(node.type) or (is_loop and _depends_on_a_call(node, source))):
            text = text_of(node, source)
            if re.search(r"\b(return|continue|break|goto)\b", text) and not _fails(
                node, node.child_by_field_name("consequence"), source
            ):
                left_early.add(test.start_byte)
        else:
            pending += [(child, test) for child in reversed(node.named_children)]


def _is_marked(function: "Node", source: bytes) -> bool:
    before = function.prev_named_sibling
    while before and (before.type == "attribute_item" or "comment" in before.type):
        if re.match(r"#\[[\w:]*test\b", text_of(before, source)):
            return True
        before = before.prev_named_sibling
    return False


def _depends_on_a_call(loop: "Node", source: bytes) -> bool:
    """Whether the code under test may decide how often it runs: by a call, or a variable that holds one."""
    body = loop.child_by_field_name("body")
    header = source[loop.start_byte + 4 : body.start_byte] if body else b"f("
    before = source[loop.parent.start_byte if loop.parent else 0 : loop.start_byte]
    results = re.findall(rb"(?m)^([^\n=]*)=[^\n{\[]*\w\(", before)
    names = {name for targets in results for name in re.findall(rb"\w+", targets)} - {
        b"_",
        b"const",
        b"let",
        b"var",
        b"int",
    }
    return bool(re.search(rb"\w\(", header)) or not names.isdisjoint(re.findall(rb"\w+", header))


def _callee(call: "Node", source: bytes) -> str:
    return source[call.start_byte : call.children[-1].start_byte].decode(errors="replace").strip()


def _arguments(call: "Node") -> list[list["Node"]]:
    """Gives the nodes of each argument. In a Rust macro those are its tokens."""
    arguments: list[list[Node]] = [[]]
    for node in call.children[-1].children[1:-1]:
        if node.type == ",":
            arguments.append([])
        elif "comment" not in node.type:
            arguments[-1].append(node)
    return list(filter(None, arguments))


def _fails(statement: "Node", body: "Node | None", source: bytes) -> bool:
    """Whether the `body` of an `if` fails the test: as Go's do, or by the status that C's `main` returns."""
    function = statement.parent and statement.parent.parent
    is_in_main = bool(
        function and text_of(function.child_by_field_name("declarator"), source).startswith("main(")
    )
    return bool(
        _FAILS.match(text_of(body, source))
        or (is_in_main and _RETURNS_FAILURE.fullmatch(text_of(body, source)))
    )


def _contradiction(node: "Node", source: bytes, draw: Draw) -> _Choice | None:
    if node.type == "if_statement":
        condition, body = node.child_by_field_name("condition"), node.child_by_field_name("consequence")
        if not (condition and _fails(node, body, source)) or node.child_by_field_name("alternative"):
            return None
        condition = (
            condition.named_children[-1] if condition.type == "parenthesized_expression" else condition
        )
        return _opposite([condition], ("!=",), source, draw)
    callee, arguments = _callee(node, source), _arguments(node)
    if _EQUALITY.fullmatch(callee) or _MATCHER.fullmatch(callee):
        values = [x[0] for x in arguments if not (len(x) == 1 and text_of(x[0], source) == "t")]
        if callee.endswith("assertEquals") and len(values) == 3 and values[0].type == "string_literal":
            values = values[1:2]  # JUnit 4 has the message first, and JUnit 5 last.
        if any(x.type != "string" and re.match(r"[\d.]", text_of(x, source)) for x in values[2:]):
            return None  # That is a tolerance.
        for value in (x for x in values[:2] if [x] in arguments):
            if edit := _other_literal(value, source, draw):
                return _Choice(edit, True)
        if callee in _OPPOSITES:
            return _Choice(Edit(node.start_byte, node.start_byte + len(callee), _OPPOSITES[callee]), False)
    elif _TRUTH.fullmatch(callee) and len(arguments) == 1:
        return _opposite(arguments[0], ("==", "==="), source, draw)
    return None


def _opposite(condition: list["Node"], equalities: tuple[str, ...], source: bytes, draw: Draw) -> _Choice:
    parts = condition[0].children if len(condition) == 1 else condition
    if len(parts) == 3 and parts[1].type in equalities:
        for side in (parts[2], parts[0]):
            if edit := _other_literal(side, source, draw):
                return _Choice(edit, True)
    start, end = condition[0].start_byte, condition[-1].end_byte
    return _Choice(Edit(start, end, f"!({source[start:end].decode(errors='surrogateescape')})"), False)


def _other_literal(node: "Node", source: bytes, draw: Draw) -> Edit | None:
    """A number changes only in its lowest bits, so that it still fits its type."""
    found = _LITERAL.fullmatch(text_of(node, source))
    if not found or (found[3] and "string" not in node.type) or re.match(r"0\d", found[0]):
        return None
    if found[3]:
        return Edit(node.start_byte + 1, node.start_byte + 1, draw.word)
    other = str(int(found[1]) ^ (1 + draw.number % 7)) if found[1] else str(found[2] == "false").lower()
    return Edit(node.start_byte, node.end_byte, other)
