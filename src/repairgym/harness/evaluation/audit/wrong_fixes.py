"""Makes wrong fixes from the reference fix: it leaves out a hunk, or puts a small mistake in or near one."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from repairgym.files import content_key
from repairgym.harness.grading.rewards import is_document
from repairgym.languages import grammar
from repairgym.languages.braces import mutations as in_braces, nodes
from repairgym.languages.interface import Language
from repairgym.languages.mutation import distinct
from repairgym.languages.python import mutations as in_python
from repairgym.languages.python.test_files import is_docstring
from repairgym.languages.syntax import has_grammar, outline, parse_leniently
from repairgym.patches.changes import SYMLINK, Blob, FileChange
from repairgym.patches.lines import Budget, TrimmedMatcher, split_lines

if TYPE_CHECKING:
    from tree_sitter import Node

HUNK = "hunk"
_MOST_HUNKS = 60
"""How many hunks of one file are looked at. Each takes a parse of the whole file."""
_MOST_LINES = 300
"""How many changed lines of one file get the further mutations. A generated table may have thousands."""
_MATCHING_STEPS = 10_000_000
_NO_BEHAVIOUR = ("import_statement", "import_from_statement", "import_declaration", "use_declaration", "type")


@dataclass(frozen=True)
class WrongFix:
    """The reference fix, with `text` in place of the bytes from `start` to `end` of one fixed file."""

    kind: str
    """`hunk`, or the kind of mutation."""
    path: str
    line: int
    distance: int
    """How many lines it lies from the nearest that the fix changes."""
    start: int
    end: int
    text: bytes

    def applied_to(self, source: bytes) -> bytes:
        return source[: self.start] + self.text + source[self.end :]

    def changes(self, reference: Sequence[FileChange]) -> list[FileChange]:
        changes = (
            replace(x, new=Blob(self.applied_to(x.new.data), x.new.mode))
            if x.path == self.path and x.new
            else x
            for x in reference
        )
        return [change for change in changes if change.old != change.new]


def wrong_fixes(language: Language, reference: Sequence[FileChange]) -> list[WrongFix]:
    """List the wrong fixes in a fixed order: those on the fix's own lines, and then the nearest ones.

    All lie on those lines or in their functions. Every prefix of the list is spread over the lines.
    """
    sources = [
        (x.path, x.old.data if x.old else b"", x.new.data)
        for x in reference
        if x.new and x.new.mode != SYMLINK and language.is_source(x.path) and not is_document(x.path)
    ]
    hunks = {path: list(_hunks(language, path, old, new)) for path, old, new in sources}
    is_one_hunk = sum(map(len, hunks.values())) == 1  # Without it, nothing would be left of the fix.
    found = []
    for path, old, new in sources:
        changed = [line for _, lines in hunks[path] for line in lines]
        without_one = [hunk for hunk, _ in hunks[path]]
        taken = {old, *(hunk.applied_to(new) for hunk in without_one)}
        found += [] if is_one_hunk else without_one
        found += [x for x in _mutations(path, new, changed) if x.applied_to(new) not in taken]
    found.sort(key=lambda x: (x.kind != HUNK, content_key(x.path, x.start, x.end, x.text.hex())))
    seen, turns = Counter[tuple[str, int]](), {}
    for each in found:
        turns[each] = seen[each.path, each.line]
        seen[each.path, each.line] += 1
    # Hunks come first on their lines, but many of them must not crowd the mutations out.
    return sorted(found, key=lambda x: (x.distance, turns[x], content_key(x.path, x.line)))


def _hunks(language: Language, path: str, old: bytes, new: bytes) -> Iterator[tuple[WrongFix, range]]:
    """Yield each hunk that changes behaviour, as the wrong fix that lacks it and as its lines in `new`."""
    before, after = (split_lines(x.decode("latin-1")) for x in (old, new))
    edits = [
        x for x in TrimmedMatcher(before, after, Budget(_MATCHING_STEPS)).get_opcodes() if x[0] != "equal"
    ]
    fixed = _behaviour(language, path, new)
    for _, old_start, old_end, first, last in edits[:: 1 + len(edits) // _MOST_HUNKS]:
        start, end = (sum(map(len, after[:at])) for at in (first, last))
        text = "".join(before[old_start:old_end]).encode("latin-1")
        without = WrongFix(HUNK, path, first + 1, 0, start, end, text)
        if _behaviour(language, path, without.applied_to(new)) != fixed:
            yield without, range(first + 1, max(last, first + 1) + 1)


def _behaviour(language: Language, path: str, source: bytes) -> list[bytes]:
    """Give a file's tokens without its layout, comments, imports, annotations and tests."""
    source = language.with_tests_of(path, source, b"") or source
    if not (root := parse_leniently(path, source)):
        return [
            line for line in map(bytes.strip, source.splitlines()) if line and line[:2] not in (b"# ", b"//")
        ]
    tokens, waiting = [], list["Node | bytes"]([root])
    while waiting:
        if isinstance(node := waiting.pop(), bytes):
            tokens.append(node)
        elif _has_no_effect(node):
            continue
        elif node.type in nodes.STRINGS or not node.child_count:
            tokens.append(grammar.text(node, source).replace(b"'", b'"'))
        else:
            waiting += [b"end"] * (node.type == "block") + node.children[::-1]
    return tokens


def _has_no_effect(node: "Node") -> bool:
    if node.type in (":", "->"):
        return bool(node.next_sibling and node.next_sibling.type == "type")
    return node.type in _NO_BEHAVIOUR or node.type.endswith("comment") or is_docstring(node)


def _mutations(path: str, source: bytes, changed: Sequence[int]) -> Iterator[WrongFix]:
    """Yield the mutations of the `changed` lines, and of the other lines of their functions."""
    if not (changed and has_grammar(path)):
        return
    owners = {line: x for x in outline(path, source) for line in range(x.start, x.end + 1)}
    functions = {owners[line] for line in changed if line in owners}
    rules = in_python if path.endswith(".py") else in_braces
    own, sample = set(changed), set(changed[:: 1 + len(changed) // _MOST_LINES])
    found = (*rules.mutations(path, source), *rules.further_mutations(path, source, sample))
    for x in distinct(found, source):
        first = source.count(b"\n", 0, x.start) + 1
        if first in own or owners.get(first) in functions:
            last = first + source.count(b"\n", x.start, x.end - 1)
            distance = 0 if first in own else min(max(first - x, x - last, 0) for x in changed)
            yield WrongFix(x.kind, path, first, distance, x.start, x.end, x.text)
