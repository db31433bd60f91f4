"""Groups the grammars' names for the same kinds of node, and finds a file's functions."""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from repairgym.languages import grammar
from repairgym.languages.grammar import text_of

if TYPE_CHECKING:
    from tree_sitter import Node

FUNCTIONS = (
    *("function_declaration", "method_declaration", "func_literal"),  # Go
    *("function_item", "closure_expression"),  # Rust
    *("function_definition", "lambda_expression"),  # C and C++
    "constructor_declaration",  # Java
    *("function_expression", "arrow_function", "method_definition"),  # JavaScript
    *("generator_function", "generator_function_declaration"),
)
BLOCKS = ("block", "statement_list", "compound_statement", "constructor_body", "statement_block")
CALLS = ("call_expression", "method_invocation")
STRINGS = (
    *("string", "template_string", "string_literal", "concatenated_string"),
    *("raw_string_literal", "interpreted_string_literal"),
)
LISTS = ("literal_value", "array_expression", "initializer_list", "array_initializer", "array")
_TEST_ATTRIBUTE = re.compile(r"#\[(cfg\((all\()?test\b|(\w+::)*(\w*test|test_case|bench)\b)")


def statements(block: "Node") -> list["Node"]:
    found = grammar.parts(block)
    return grammar.parts(found[0]) if found and found[0].type == "statement_list" else found


def name_of(node: "Node") -> "Node | None":
    """Find the identifier that a declaration gives. C buries it, and JavaScript may assign it."""
    inner: Node | None = node
    while inner and (inner.type.endswith("qualified_identifier") or not inner.type.endswith("identifier")):
        named = map(inner.child_by_field_name, ("name", "declarator", "property", "left", "key"))
        is_reference = inner.type == "reference_declarator"
        inner = inner.named_children[-1] if is_reference else next(filter(None, named), None)
    holders = ("variable_declarator", "assignment_expression", "pair")
    if not inner and node.type in FUNCTIONS and node.parent and node.parent.type in holders:
        return name_of(node.parent)
    return inner


def callee(call: "Node", source: bytes) -> str:
    """Give the last name before a call's arguments."""
    called = call.child_by_field_name("function") or call.child_by_field_name("name")
    found = re.search(r"([\w$]+)((::)?<[^()]*>)?$", text_of(called, source)[-200:])
    return found[1] if found else ""


def with_attributes(node: "Node") -> list["Node"]:
    """List an item after its attributes, which in Rust are the nodes before it."""
    found, earlier = [node], node.prev_named_sibling
    while earlier and earlier.type.endswith(("attribute_item", "comment")):
        found += [earlier] * (earlier.type == "attribute_item")
        earlier = earlier.prev_named_sibling
    return found[::-1]


def is_inline_test(node: "Node", source: bytes) -> bool:
    """Tell whether a node lies in an item that Rust compiles only for tests."""
    items = (x for x in (node, *grammar.ancestors(node)) if x.type.endswith("_item"))
    return any(
        _TEST_ATTRIBUTE.match(text_of(x, source)) for item in items for x in with_attributes(item)[:-1]
    )


def functions(root: "Node") -> Iterator["Node"]:
    """Yield the functions that have a body, outer ones first."""
    return (x for x in grammar.walk(root) if x.type in FUNCTIONS and x.child_by_field_name("body"))


def own_functions(root: "Node", source: bytes) -> Iterator["Node"]:
    """Yield the functions that are no tests, without those that macros keep from parsing."""
    return (x for x in functions(root) if not (x.has_error or is_inline_test(x, source)))


def lines_of(first: "Node", last: "Node | None" = None) -> range:
    return range(grammar.line_of(first), (last or first).end_point[0] + 2)
