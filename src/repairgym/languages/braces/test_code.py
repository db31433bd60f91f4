"""Finds where a test is written and which names a file uses, and takes tests out of a file."""

import posixpath
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, NamedTuple

from repairgym.languages import grammar
from repairgym.languages.braces import nodes
from repairgym.languages.grammar import text_of
from repairgym.languages.interface import Language
from repairgym.languages.syntax import has_grammar, parse_leniently
from repairgym.patches.changes import REPO_ROOT, Tree

if TYPE_CHECKING:
    from tree_sitter import Node


OPTION = re.compile(r"-{0,2}[A-Za-z_][\w-]{2,}")
"""A string that code may take as a name."""
_DECLARES = re.compile(
    r".*(_declaration|_definition|_item|_spec|_declarator|_signature|_def|_specifier)"
    r"|enumerator|enum_variant|enum_constant|method_elem|type_alias|function_expression"
)

_MACRO = re.compile(r"[A-Z][A-Z_]{3,}")
_SCOPES = ("mod_item", "class_declaration")
_PLACE = re.compile(r"([\w@+./-]+\.\w+)(?::|\(|, line |\", line )(\d{1,9})")

_Found = tuple["Node", "Node", tuple["Node", ...]] | None

_BLANK_LINES = re.compile(rb"([ \t\r]*\n)+")


class Names(NamedTuple):
    """The names that a file gives to other code, and those that it takes from there."""

    declared: frozenset[str]
    """The names declared outside function bodies, or as an object's property anywhere."""
    used: frozenset[str]
    """Every identifier."""
    keys: frozenset[str]
    """The keys of object literals, by which JavaScript passes options."""
    options: frozenset[str]
    signatures: dict[str, str]
    """Each function's signature, on one line."""


@lru_cache(maxsize=256)
def names_in(path: str, source: bytes) -> Names:
    declared, used, keys, options = (set[str]() for _ in range(4))
    signatures, root = {}, parse_leniently(path, source)
    for node in grammar.walk(root) if root else ():
        if "identifier" in node.type and not node.named_child_count:
            used.add(name := text_of(node, source))
            if node.parent and node.parent.type in ("pair", "object") and "property" in node.type:
                keys.add(name)
        elif node.type in nodes.STRINGS:
            options.update(filter(OPTION.fullmatch, [text_of(node, source)[1:-1]]))
        elif _gives_a_name(node, source) and (name := text_of(nodes.name_of(node), source)):
            declared.add(name)
            body = node.child_by_field_name("body") if node.type in nodes.FUNCTIONS else None
            if body and not nodes.is_inline_test(node, source):
                header = source[node.start_byte : body.start_byte].decode(errors="replace")
                header = " ".join(re.sub(r"//.*|/\*(?s:.*?)\*/", "", header).split())
                signatures[name] = re.sub(r"(?<=\() |,? (?=\))", "", header)
    return Names(frozenset(declared), frozenset(used), frozenset(keys), frozenset(options), signatures)


def _gives_a_name(node: "Node", source: bytes) -> bool:
    if node.type == "assignment_expression":
        return grammar.field(node, "left").type == "member_expression"
    if node.type in ("pair", "method_definition"):
        return True
    if not _DECLARES.fullmatch(node.type) or "parameter" in node.type or "import_" in node.type:
        return False
    return not any(x.type in nodes.BLOCKS for x in grammar.ancestors(node))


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
        """List the tests around this one, from the outermost down to itself."""
        return [*(self.parent.lineage() if self.parent else ()), self]

    def is_named_in(self, test_id: str) -> bool:
        """Tell whether an id names this test. Runners rewrite a title's signs, and keep a function's name."""
        pattern = r"[^\W_]+" if self.labels[0].type in nodes.STRINGS else r"\w+"
        own, given = (" ".join(re.findall(pattern, x)) for x in (self.name, test_id))
        return bool(own) and f" {own} " in f" {given} "


class TestIndex:
    """Finds where a test is written, by its name or by a line of it that a runner has printed."""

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
        """List a file's tests, with their helpers, which look the same."""
        if path not in self._found:
            source, is_test = self.files[path].data, self.language.is_test(path)
            root = parse_leniently(path, source)
            found = _declared(path, source, root) if root else ()
            self._found[path] = [x for x in found if is_test or nodes.is_inline_test(x.last, source)]
        return self._found[path]

    def named(self, test_id: str) -> TestCode | None:
        """Find the test whose names, with those around it, make up most of the id."""
        place, _, name = test_id.partition("::")
        near = [x for x in self.paths if place in (x, posixpath.dirname(x) or ".")]
        name = name if place in self.files or (near and name) else test_id
        near = near if near and all(map(self.language.is_test, near)) else self.paths
        words = set(re.findall(r"\w+", test_id))

        def fit(test: TestCode) -> tuple[int, ...]:
            named = [x.is_named_in(name) * len(x.name) for x in test.lineage()]
            scopes = (x for x in grammar.ancestors(test.last) if x.type in _SCOPES)
            around = {text_of(nodes.name_of(x), test.source) for x in scopes}
            return all(named), sum(named), len(words & {*around, *re.findall(r"\w+", test.path)})

        found = (x for path in near for x in self.tests_in(path) if x.name != "main" and x.is_named_in(name))
        return max(found, key=fit, default=None)

    def program(self, test_id: str) -> TestCode | None:
        """Find the `main` of the file that the test is named after."""
        name = posixpath.basename(test_id)
        own = (x for x in self.paths if posixpath.basename(x).partition(".")[0] == name)
        return next((x for path in own for x in self.tests_in(path) if x.name == "main"), None)

    def places(self, output: str) -> Iterator[tuple[str, int]]:
        """Yield the lines of test files that `output` points to, in its order."""
        for name, line in _PLACE.findall(re.sub(r"(?m)^.*:PASS\s*$", "", output)):
            tail = "/" + re.sub(rf"^(.*?{REPO_ROOT}/|(\.\.?/)+)", "", name)
            yield from ((path, int(line)) for path in self.paths if f"/{path}".endswith(tail))

    def at(self, path: str, line: int) -> TestCode | None:
        """Find the innermost test at a line. In `main` or a script, each statement counts as a test."""
        source = self.files[path].data
        around = [x for x in self.tests_in(path) if line in x.lines]
        if around and around[-1].name != "main":
            return around[-1]
        root = parse_leniently(path, source) if self.language.is_test(path) else None
        block = grammar.field(around[-1].last, "body") if around else root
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


def _function(node: "Node", source: bytes, parent: TestCode | None) -> _Found:
    is_whole = node.type in nodes.FUNCTIONS and node.child_by_field_name("body")
    if parent or not is_whole or not node.type.endswith(("_declaration", "_definition", "_item")):
        return None
    labels = tuple(filter(None, [nodes.name_of(node)]))
    declarator = node.child_by_field_name("declarator")
    if declarator and labels and _MACRO.fullmatch(text_of(labels[0], source)):  # As in TEST(Suite, Name).
        labels = tuple(x for x in grammar.walk(declarator) if x.type.endswith("identifier"))[1:]
    return (nodes.with_attributes(node)[0], node, labels) if labels else None


def _titled(node: "Node") -> _Found:
    listed = node.child_by_field_name("arguments") if node.type == "call_expression" else None
    given = grammar.parts(listed) if listed else []
    if not (given and given[0].type in nodes.STRINGS and any(x.type in nodes.FUNCTIONS for x in given)):
        return None
    if node.parent and node.parent.type == "await_expression":
        node = node.parent
    whole = node.parent if node.parent and node.parent.type == "expression_statement" else node
    return whole, whole, (given[0],)


def _macro(node: "Node", source: bytes) -> _Found:
    """Match `TEST_CASE("title") { ... }`, which parses as a call without its semicolon and then a block."""
    head = node.prev_named_sibling if node.type == "compound_statement" else None
    if not (head and re.fullmatch(rf'{_MACRO.pattern}\s*\(.*".*\)', text_of(head, source), re.DOTALL)):
        return None
    return next(((head, node, (x,)) for x in grammar.walk(head) if x.type in nodes.STRINGS), None)


def without_tests(path: str, source: bytes, tests: Sequence[TestCode], helpers_too: bool) -> bytes:
    """Take `tests` out of a file, with the lines that call or list them, and Go's unused imports.

    The tests may be defined in another file. `helpers_too` takes out the functions that only they called, of
    which C's compilers may complain.
    """
    before = source
    spans = [(x.first.start_byte, x.last.end_byte) for x in tests if x.path == path]
    called = {x.name for x in tests if x.last.type in ("function_definition", "function_declaration")}
    while root := parse_leniently(path, source):
        gone = [(x, x) for x in _mentions(root, source, called)]
        gone += [run for start, end in spans if (run := _spanning(root, start, end))]
        gone = gone or [(x, x) for x in _unused(root, source, before, helpers_too)]
        if not gone or (rest := _cut_out(source, gone)) == source:
            break
        source, spans = rest, []
    return source


def _spanning(root: "Node", start: int, end: int) -> tuple["Node", "Node"] | None:
    inside = [x for x in grammar.walk(root) if start <= x.start_byte and x.end_byte <= end and x != root]
    inside = [x for x in inside if x.type != "statement_list"]
    return (inside[0], next(x for x in inside if x.end_byte == end)) if inside else None


def _mentions(root: "Node", source: bytes, names: Collection[str]) -> Iterator["Node"]:
    """Yield the statements, prototypes and rows of a list that name one of the functions `names`."""
    for node in grammar.walk(root) if names else ():
        if node.type == "identifier" and text_of(node, source) in names:
            holders = (*nodes.BLOCKS, *nodes.LISTS, root.type)
            chain = [node, *grammar.ancestors(node)]
            whole = (x for x in chain if x.parent and x.parent.type in holders and _lines(x, source))
            if (
                (line := next(whole, None))
                and line.type.endswith(
                    ("expression_statement", "identifier", "expression", "initializer_list")
                )
            ) or (line and line.type == "declaration" and b"=" not in grammar.text(line, source)):
                yield line


def _unused(root: "Node", source: bytes, before: bytes, helpers_too: bool) -> Iterator["Node"]:
    code = [x for x in grammar.walk(root, ("import_declaration",)) if x.type.endswith("identifier")]
    used = [text_of(x, source) for x in code]
    qualifiers = {text_of(x, source) for x in code if source[x.end_byte : x.end_byte + 1] == b"."}
    for node in grammar.walk(root):
        if node.type == "import_spec" and node.parent:
            named = text_of(node.child_by_field_name("name"), source)
            folder = re.sub(r'([./]v\d+)?"$', "", text_of(node, source)).rpartition("/")[2]
            names = {named} if named else {x for x in re.findall(r"\w+", folder) if x != "go"}
            was_used = any(re.search(rb"(?<![\w/.])%s\.\w" % x.encode(), before) for x in names - {".", "_"})
            if was_used and not names & qualifiers:
                yield (
                    node.parent
                    if len(grammar.parts(node.parent)) == 1 and node.parent.type.endswith("declaration")
                    else node
                )
        elif (
            helpers_too
            and node.type == "function_definition"
            and b"static" in grammar.text(node, source)[:20]
        ):
            name = text_of(nodes.name_of(node), source)
            if used.count(name) == 1 and len(re.findall(rb"\b%s\b" % re.escape(name.encode()), before)) > 1:
                yield node


def _lines(node: "Node", source: bytes) -> tuple[int, int] | None:
    """Give the bytes of a node's own lines, with the comma after it."""
    if source[node.end_byte : node.end_byte + 1] == b",":
        source = source[: node.end_byte] + b" " + source[node.end_byte + 1 :]
    return grammar.own_lines(node, source)


def _cut_out(source: bytes, gone: Iterable[tuple["Node", "Node"]]) -> bytes:
    spans = sorted(
        grammar.without_a_trace(first, source, last)
        or _lines(first, source)
        or (first.start_byte, last.end_byte)
        for first, last in gone
    )
    kept, position = [], 0
    for start, end in spans:
        if start < position < end and (blank := _BLANK_LINES.match(source, end)):
            end = blank.end()  # Two neighbours have claimed the gap between them, so the next is left over.
        kept.append(source[position : max(start, position)])
        position = max(end, position)
    return b"".join([*kept, source[position:]])
