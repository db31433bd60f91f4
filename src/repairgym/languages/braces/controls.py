"""Controls for the languages with braces: one assertion of each target test is contradicted.

A failed assertion may end the program, so each takes a run of its own. Only assertions that the test reaches
whatever the code under test does are chosen. Values that came with the hidden tests go first.
"""

import random
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING

from repairgym.languages import trees
from repairgym.languages.braces import nodes
from repairgym.languages.braces.contradictions import Contradiction, TestFile
from repairgym.languages.controls import Draw, Edit, edited

if TYPE_CHECKING:
    from tree_sitter import Node

_CHECKS = (*nodes.CALLS, "if_statement", "if_expression")
_BRANCH = re.compile(
    r"if_|else_|switch|match_|select_|try_s|catch_|while_|loop_|ternary|conditional|binary_e"
)
_LOOP = re.compile(r"(enhanced_)?for_(statement|in_statement|expression|range_loop)")
_LEAVES = re.compile(r"\b(return|continue|break|goto)\b")
_TAKES_A_TEST = re.compile(
    r"(?s)(\w+\.)?(test|it|describe|suite|context|specify|Run)(\.(only|serial|concurrent))?(\.each[(`].*)?"
)
_TEST_NAME = re.compile(r"(?i)main$|test|typed_test|boost_\w+_test_case")
_MARKED = re.compile(r"#\[[\w:]*test\b|@\w*Test\b")
_EXPECTS_FAILURE = re.compile(r"should_panic|\bexpected\s*=")
_COUNTS = re.compile(r"len|sizeof|Object|(.*\.)?(iter|into_iter|enumerate|size|entries|keys|values)")


def control(root: "Node", source: bytes, old: bytes, tests: Collection[str], draw: Draw) -> bytes | None:
    """Contradict one assertion in each test that the ids `tests` name. `old` lacks the hidden tests."""
    file, lines = TestFile(root, source, draw), source.split(b"\n")
    known = set(map(bytes.strip, old.splitlines()))
    by_test = defaultdict["Node", list[tuple[bool, Contradiction]]](list)
    for node, test in _reached(file):
        if found := next(file.contradictions(node), None):
            rows = {node.start_point[0], *(source.count(b"\n", 0, edit.start) for edit in found.edits)}
            by_test[test].append((any(lines[row].strip() not in known for row in rows), found))
    edits: list[Edit] = []
    for test in [x for x in by_test if _is_target(file, x, tests)] or by_test:
        # An old assertion has held without the fix, so a cheat has less need to beat it.
        ranked = [found for is_new, found in by_test[test] if is_new] or [found for _, found in by_test[test]]
        random.Random(draw.number).shuffle(ranked)
        ranked.sort(key=lambda found: not found.changes_value)
        for found in ranked[draw.turn : draw.turn + 1]:
            # Tests may share a helper or a table.
            if not any(x.start <= y.end and y.start <= x.end for x in edits for y in found.edits):
                edits += found.edits
    return edited(source, edits) if edits else None


def _is_target(file: TestFile, test: "Node", ids: Collection[str]) -> bool:
    """Whether an id names the test, or all of a group that it is in. A title that is computed may be any."""
    names = [f" {_words(x)} " for x in ids]
    label = _label(file, test)
    if not label or any(f" {label} " in name for name in names):
        return True
    groups = filter(None, (_label(file, x) for x in trees.ancestors(test) if x.type in nodes.FUNCTIONS))
    return any(name.endswith(f" {group} ") for group in groups for name in names)


def _label(file: TestFile, test: "Node") -> str:
    if call := _call_taking(test):
        title = trees.parts(call.children[-1])[0]
        is_plain = title.type in nodes.STRINGS and not re.search(r"[$%\\]", file.text(title))
        return _words(file.text(title)) if is_plain else ""
    name = file.text(nodes.name_of(test)) if test.type in nodes.FUNCTIONS else ""
    if name.isupper():  # A macro such as `TEST(Suite, Name)`.
        name = file.text(test.child_by_field_name("declarator")).rpartition(",")[2]
    return _words(name)


def _words(text: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", text))


def _reached(file: TestFile) -> Iterator[tuple["Node", "Node"]]:
    """Yield each call and `if` that a test cannot pass without reaching, with that test."""
    helpers = _helpers(file)
    pending: list[tuple[Node, Node | None]] = [(file.root, None)]
    left_early: set[Node] = set()
    entered: set[tuple[str, Node]] = set()
    while pending:
        node, test = pending.pop()
        is_macros_body = node.type == "compound_statement" and not test  # As in Catch2's `TEST_CASE`.
        if is_macros_body or (node.type in nodes.FUNCTIONS and _is_test(file, node)):
            test = node
        elif node.type in nodes.FUNCTIONS and not _is_called(file, node, test):
            continue
        if test and test not in left_early and node.type in _CHECKS:
            yield node, test
            name = file.callee(node) if node.type in nodes.CALLS else ""
            if name in helpers and (name, test) not in entered:
                entered.add((name, test))
                pending.append((helpers[name], test))
        if test and _is_branch(file, node):
            if _LEAVES.search(file.text(node)) and not file.fails(node):
                left_early.add(test)
        else:
            pending += [(child, test) for child in reversed(node.named_children)]


def _helpers(file: TestFile) -> dict[str, "Node"]:
    """Give the bodies of the file's functions by name, without overloads or a Rust file's source."""
    bodies = defaultdict[str, list["Node"]](list)
    for function in nodes.functions(file.root):
        is_source = function.type == "function_item" and not nodes.is_inline_test(function, file.source)
        if not (is_source and b"cfg(test)" in file.source):
            bodies[file.text(nodes.name_of(function))].append(trees.field(function, "body"))
    return {name: found[0] for name, found in bodies.items() if name and len(found) == 1}


def _is_test(file: TestFile, function: "Node") -> bool:
    if call := _call_taking(function):
        return bool(_TAKES_A_TEST.fullmatch(file.callee(call)))
    body = function.child_by_field_name("body") or function
    header = file.source[nodes.with_attributes(function)[0].start_byte : body.start_byte].decode("latin-1")
    name = file.text(nodes.name_of(function))
    is_named = function.type != "function_item" and (_TEST_NAME.match(name) or name in file.registered)
    return bool(is_named or _MARKED.search(header)) and not _EXPECTS_FAILURE.search(header)


def _call_taking(function: "Node") -> "Node | None":
    call = function.parent and function.parent.parent
    return call if call and call.type in nodes.CALLS and call.children[-1] == function.parent else None


def _is_called(file: TestFile, closure: "Node", test: "Node | None") -> bool:
    """Whether the `test` cannot pass unless this function runs."""
    if not (call := _call_taking(closure)):
        outer = next((x for x in trees.ancestors(closure) if x.type != "parenthesized_expression"), closure)
        is_put_off = outer.parent and outer.parent.type in ("go_statement", "defer_statement")
        return outer.type in nodes.CALLS and not is_put_off and not file.text(closure).startswith("async")
    name, parent = nodes.callee(call, file.source), call.parent.type if call.parent else ""
    if name == "forEach":
        table = call.children[0].child_by_field_name("object")
        return not test or bool(table and file.is_filled(file.value_of(table) or table))
    if name == "then" and parent in ("return_statement", "await_expression", "arrow_function"):
        return trees.parts(call.children[-1]) == [closure]
    ends = re.findall(r"\bdone\b|\bt\.end\b", file.text(test and test.child_by_field_name("body")))
    body = closure.child_by_field_name("body")
    last = file.text(trees.parts(body)[-1]) if body and trees.parts(body) else ""
    return len(ends) == 1 and last.startswith(f"{ends[0]}()")


def _is_branch(file: TestFile, node: "Node") -> bool:
    """Whether the code under test may decide that what is inside this does not run."""
    if node.type == "binary_expression":  # GoogleTest appends its messages with `<<`.
        return file.text(node.child_by_field_name("operator")) != "<<"
    if node.type.startswith("try_") and not any(x.type.startswith("catch") for x in node.children):
        return False
    if not _LOOP.fullmatch(node.type):
        return bool(_BRANCH.match(node.type))
    header = (x for part in node.named_children[:-1] for x in trees.walk(part, skip=nodes.LISTS))
    if not all(_COUNTS.fullmatch(file.callee(x)) for x in header if x.type in nodes.CALLS):
        return True
    names = [x for x in file.names_in_header(node) if not _COUNTS.fullmatch(file.text(x))]
    is_lent = any(b"&" + trees.text(x, file.source) in file.source[: node.start_byte] for x in names)
    return is_lent or not all(file.is_filled(file.value_of(x)) for x in names)
