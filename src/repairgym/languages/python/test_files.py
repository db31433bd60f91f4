"""Finds the test files that are related to a change, and takes test functions out of a file."""

import difflib
import math
import posixpath
import re
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING

from repairgym.languages import grammar
from repairgym.languages.grammar import field, parts, text
from repairgym.languages.python import conventions
from repairgym.languages.python.conventions import defining_tests
from repairgym.languages.syntax import outline, parse
from repairgym.patches.changes import FileChange, Tree

if TYPE_CHECKING:
    from tree_sitter import Node


DEFINITIONS = ("function_definition", "class_definition")

_NAMESAKE, _NEIGHBOUR = 12.0, 4.0
"""Scores in the units of a mention's weight, which is about 6 for a name that one test file in 400 has."""
_NOT_TESTS = re.compile(r"(^|/)(bench\w*|docs?|examples?(_\w+)?)/(?!tests?/)")


def definitions(root: "Node", source: bytes) -> Iterator[tuple[str, "Node"]]:
    """Yield every function and class with its qualified name, outer ones first."""
    waiting = [("", root)]
    while waiting:
        scope, node = waiting.pop()
        if node.type in DEFINITIONS:
            scope += text(field(node, "name"), source).decode(errors="replace")
            yield scope, node
            scope += "."
        if node.type != "expression_statement":
            waiting += [(scope, child) for child in reversed(node.named_children)]


def is_docstring(statement: "Node") -> bool:
    inner = parts(statement) if statement.type == "expression_statement" else []
    return [node.type for node in inner] in (["string"], ["concatenated_string"])


def code_in(block: "Node") -> list["Node"]:
    return [statement for statement in parts(block) if not is_docstring(statement)]


def names_used(path: str, source: bytes) -> set[str]:
    """Collect every identifier, except the names that `def` and `class` give."""
    if not (root := parse(path, source)):
        return set()
    given = {grammar.field(node, "name").start_byte for _, node in definitions(root, source)}
    found = (
        node for node in grammar.walk(root) if node.type == "identifier" and node.start_byte not in given
    )
    return {grammar.text(node, source).decode(errors="replace") for node in found}


def without_functions(
    path: str, source: bytes, names: Collection[str], used: Collection[str]
) -> bytes | None:
    """Take out the functions of these qualified names, as if they had never been written.

    Gives None if one is missing, or other code may need it. A class that has nothing left goes too, unless
    its name is among those `used`.
    """
    if any(name.rpartition(".")[2] in used for name in names) or not (root := parse(path, source)):
        return None
    found = [(name, node) for name, node in definitions(root, source) if name in names]
    if len(dict(found)) < len(set(names)):
        return None
    gone = {_with_decorators(node) for _, node in found}
    emptied = set()
    for block in reversed([x for x in grammar.walk(root, ("expression_statement",)) if x.type == "block"]):
        if (code := code_in(block)) and gone.issuperset(code) and (owner := block.parent):
            name = owner.child_by_field_name("name") if owner.type == "class_definition" else None
            if name and grammar.text(name, source).decode(errors="replace") not in used:
                gone.add(_with_decorators(owner))
            else:
                emptied.add(code[0])
    return _cut_out(source, gone, emptied)


def _with_decorators(node: "Node") -> "Node":
    return node.parent if node.parent and node.parent.type == "decorated_definition" else node


def _cut_out(source: bytes, gone: set["Node"], emptied: set["Node"]) -> bytes | None:
    """Cut out the nodes, neighbours together. `pass` replaces a run that starts with an `emptied` node."""
    runs: list[list[Node]] = []
    for node in sorted(gone, key=lambda node: node.start_byte):
        if runs and node.start_byte < runs[-1][-1].end_byte:
            continue
        if runs and _before(node) == runs[-1][-1]:
            runs[-1].append(node)
        else:
            runs.append([node])
    kept, position = [], 0
    for run in runs:
        if not (span := grammar.without_a_trace(run[0], source, run[-1])):
            return None
        kept.append(source[position : span[0]])
        if run[0] in emptied:
            indent = source[grammar.line_start(source, run[0].start_byte) : run[0].start_byte]
            kept.append(indent + (b"pass\r\n" if b"\r\n" in source else b"pass\n"))
        position = span[1]
    return b"".join([*kept, source[position:]])


def _before(node: "Node") -> "Node | None":
    earlier = node.prev_named_sibling
    while earlier and earlier.type == "comment":
        earlier = earlier.prev_named_sibling
    return earlier


def test_files(files: Tree) -> dict[str, bytes]:
    likely = {path: files[path] for path in files if _may_hold_tests(path)}
    return {path: likely[path].data for path in defining_tests(likely)}


def _may_hold_tests(path: str) -> bool:
    """Tell whether a path may hold tests. Some projects keep unprefixed ones in a folder `testing`."""
    is_placed = conventions.is_test(path) or path.startswith("testing/")
    return path.endswith(".py") and is_placed and not _NOT_TESTS.search(path)


def by_relevance(tests: dict[str, bytes], changes: Sequence[FileChange]) -> list[str]:
    """Sort `tests`. First come those named after a changed file, near it, or naming what it changes."""
    scores = dict.fromkeys(tests, 0.0)
    for name in {name for change in changes for name in _names(change)}:
        word = name.encode(errors="replace")
        pattern = re.compile(rb"%s(?<![^\W_]%s)(?![^\W_])" % (re.escape(word), re.escape(word)))
        mentions = {path: n for path, text in tests.items() if (n := len(pattern.findall(text)))}
        for path, count in mentions.items():
            scores[path] += math.log(len(tests) / len(mentions)) * (1 + math.log10(count))
    closeness = {path: max((_closeness(path, x.path) for x in changes), default=0.0) for path in tests}
    # Rounded, because the order of a sum must not decide.
    return sorted(tests, key=lambda path: (-round(scores[path] + closeness[path], 6), path))


def _closeness(test: str, source: str) -> float:
    folders = source.split("/")[:-1]
    shared = len(posixpath.commonprefix([test.split("/")[:-1], folders]))
    nearness = shared / len(folders) if folders else 0.0
    subject = re.sub(r"^test_|_tests?$", "", _stem(test))
    is_namesake = subject == _stem(source).lstrip("_")
    return _NEIGHBOUR * nearness + (_NAMESAKE * (1 + nearness) / 2 if is_namesake else 0.0)


def _stem(path: str) -> str:
    return posixpath.basename(posixpath.splitext(path)[0].removesuffix("/__init__"))


def _names(change: FileChange) -> Iterator[str]:
    """Yield the names of a change's module, and of each class or function around a changed line."""
    if change.old is None:
        return
    module = posixpath.splitext(change.path)[0].removesuffix("/__init__").removeprefix("src/")
    yield module.replace("/", ".")
    old, new = change.old.data.split(b"\n"), change.new.data.split(b"\n") if change.new else []
    edits = [x[1:3] for x in difflib.SequenceMatcher(None, old, new).get_opcodes() if x[0] != "equal"]
    for symbol in outline(change.path, change.old.data):
        name = symbol.name.rpartition(".")[2]
        if not name.startswith("__") and any(
            start <= symbol.end and symbol.start <= end for start, end in edits
        ):
            yield name
