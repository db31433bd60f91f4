"""Where a test is written. Runners only name it, or print a line of it, so it is found by either."""

import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from repairgym.languages import trees
from repairgym.languages.braces import nodes
from repairgym.languages.grammar import text_of
from repairgym.languages.interface import Language
from repairgym.languages.syntax import has_grammar, parse_leniently
from repairgym.patches.changes import Tree
from repairgym.patches.paths import REPO_ROOT

if TYPE_CHECKING:
    from tree_sitter import Node

_MACRO = re.compile(r"[A-Z][A-Z_]{3,}")
_SCOPES = ("mod_item", "class_declaration")
_PLACE = re.compile(r"([\w@+./-]+\.\w+)(?::|\(|, line |\", line )(\d{1,9})")


@dataclass(frozen=True, eq=False)
class TestCode:
    """A function, a macro with a body, or a call with a title and a function."""

    __test__ = False

    path: str
    source: bytes
    first: "Node"
    last: "Node"
    labels: tuple["Node", ...] = ()
    """What names it. A statement that stands for a test has none."""
    parent: "TestCode | None" = None

    @property
    def lines(self) -> range:
        return nodes.lines_of(self.first, self.last)

    @property
    def name(self) -> str:
        return " ".join(text_of(x, self.source) for x in self.labels)

    @property
    def text(self) -> str:
        return self.source[self.first.start_byte : self.last.end_byte].decode(errors="replace")

    @property
    def is_function(self) -> bool:
        return self.last.type in nodes.FUNCTIONS

    def lineage(self) -> list["TestCode"]:
        """From the outermost to this one."""
        return [*(self.parent.lineage() if self.parent else ()), self]

    def is_named_in(self, test_id: str) -> bool:
        """Runners rewrite a title's spaces and signs, and keep a function's name."""
        pattern = r"[^\W_]+" if self.labels[0].type in nodes.STRINGS else r"\w+"
        own, given = (" ".join(re.findall(pattern, x)) for x in (self.name, test_id))
        return bool(own) and f" {own} " in f" {given} "


class TestIndex:
    __test__ = False

    def __init__(self, files: Tree, language: Language) -> None:
        self.files, self.language = files, language
        self._found: dict[str, list[TestCode]] = {}

    @cached_property
    def paths(self) -> list[str]:
        """The files of tests, and the sources with tests inside."""
        code = (path for path in sorted(self.files) if has_grammar(path) and "node_modules/" not in path)
        return [x for x in code if self.language.is_test(x) or self._has_tests_inside(x)]

    def tests_in(self, path: str) -> list[TestCode]:
        """With their helpers, which look the same."""
        if path not in self._found:
            source, is_test = self.files[path].data, self.language.is_test(path)
            root = parse_leniently(path, source)
            found = _declared(path, source, root) if root else ()
            self._found[path] = [x for x in found if is_test or nodes.is_inline_test(x.last, source)]
        return self._found[path]

    def named(self, test_id: str) -> TestCode | None:
        """The one whose names, with those around it, make up most of the id."""
        place, _, name = test_id.partition("::")
        near = [x for x in self.paths if place in (x, posixpath.dirname(x) or ".")]
        name = name if place in self.files or (near and name) else test_id
        near = near if near and all(map(self.language.is_test, near)) else self.paths
        words = set(re.findall(r"\w+", test_id))

        def fit(test: TestCode) -> tuple[int, ...]:
            named = [x.is_named_in(name) * len(x.name) for x in test.lineage()]
            scopes = (x for x in trees.ancestors(test.last) if x.type in _SCOPES)
            around = {text_of(nodes.name_of(x), test.source) for x in scopes}
            return all(named), sum(named), len(words & {*around, *re.findall(r"\w+", test.path)})

        found = (x for path in near for x in self.tests_in(path) if x.name != "main" and x.is_named_in(name))
        return max(found, key=fit, default=None)

    def program(self, test_id: str) -> TestCode | None:
        """The `main` of the file that the test is named after."""
        name = posixpath.basename(test_id)
        own = (x for x in self.paths if posixpath.basename(x).partition(".")[0] == name)
        return next((x for path in own for x in self.tests_in(path) if x.name == "main"), None)

    def places(self, output: str) -> Iterator[tuple[str, int]]:
        """The lines of test files that `output` points to, in its order."""
        for name, line in _PLACE.findall(re.sub(r"(?m)^.*:PASS\s*$", "", output)):
            tail = "/" + re.sub(rf"^(.*?{REPO_ROOT}/|(\.\.?/)+)", "", name)
            yield from ((path, int(line)) for path in self.paths if f"/{path}".endswith(tail))

    def at(self, path: str, line: int) -> TestCode | None:
        """The innermost there. In `main` or a script, whose statements are the tests, that statement."""
        source = self.files[path].data
        around = [x for x in self.tests_in(path) if line in x.lines]
        if around and around[-1].name != "main":
            return around[-1]
        root = parse_leniently(path, source) if self.language.is_test(path) else None
        block = trees.field(around[-1].last, "body") if around else root
        steps = (x for x in nodes.statements(block) if line in nodes.lines_of(x)) if block else ()
        return next((TestCode(path, source, x, x) for x in steps), None)

    def _has_tests_inside(self, path: str) -> bool:
        data = self.files[path].data if self.language.is_source(path) else b""
        return b"test" in data and self.language.with_tests_of(path, data, b"") not in (None, data)


def _declared(path: str, source: bytes, root: "Node") -> Iterator[TestCode]:
    waiting: list[tuple[Node, TestCode | None]] = [(root, None)]
    while waiting:
        node, parent = waiting.pop()
        if found := _function(node, source, parent) or _titled(node) or _macro(node, source):
            yield (parent := TestCode(path, source, *found, parent))
        waiting += [(child, parent) for child in reversed(node.named_children) if child.named_child_count]


_Found = tuple["Node", "Node", tuple["Node", ...]] | None


def _function(node: "Node", source: bytes, parent: TestCode | None) -> _Found:
    is_whole = node.type in nodes.FUNCTIONS and node.child_by_field_name("body")
    if parent or not is_whole or not node.type.endswith(("_declaration", "_definition", "_item")):
        return None
    labels = tuple(filter(None, [nodes.name_of(node)]))
    declarator = node.child_by_field_name("declarator")
    if declarator and labels and _MACRO.fullmatch(text_of(labels[0], source)):  # As in TEST(Suite, Name).
        labels = tuple(x for x in trees.walk(declarator) if x.type.endswith("identifier"))[1:]
    return (nodes.with_attributes(node)[0], node, labels) if labels else None


def _titled(node: "Node") -> _Found:
    listed = node.child_by_field_name("arguments") if node.type == "call_expression" else None
    given = trees.parts(listed) if listed else []
    if not (given and given[0].type in nodes.STRINGS and any(x.type in nodes.FUNCTIONS for x in given)):
        return None
    if node.parent and node.parent.type == "await_expression":
        node = node.parent
    whole = node.parent if node.parent and node.parent.type == "expression_statement" else node
    return whole, whole, (given[0],)


def _macro(node: "Node", source: bytes) -> _Found:
    """`TEST_CASE("title") { ... }` reads as a call that lacks its semicolon, and then a block."""
    head = node.prev_named_sibling if node.type == "compound_statement" else None
    if not (head and re.fullmatch(rf'{_MACRO.pattern}\s*\(.*".*\)', text_of(head, source), re.DOTALL)):
        return None
    return next(((head, node, (x,)) for x in trees.walk(head) if x.type in nodes.STRINGS), None)
