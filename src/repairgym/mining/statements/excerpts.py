"""Cuts a reproducer from a test that pytest does not run: the test's own code, without what is irrelevant."""

import posixpath
import re
import textwrap
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING

from repairgym.harness.evaluation.audit.fairness import words
from repairgym.languages import grammar
from repairgym.languages.braces import nodes
from repairgym.languages.braces.test_code import TestCode
from repairgym.languages.grammar import text_of

if TYPE_CHECKING:
    from tree_sitter import Node

CHECK = re.compile(
    r"(?i:assert|expect|require|check|verify|should|\btest_)|\bt\.[A-Za-z]|\b(ok|is|[A-Z_]{4,})\("
)
_SHORT_TEST, _SHORT_HELPER, _MOST_ROWS = 20, 8, 40
_COMPOSITE = re.compile(rb"[\w&.:]*\s*[\[({]|\"[^\"\n]*\":\s*\{")
_SETS_UP = re.compile(r"before(Each|All)?\(|@Before")
_HOLDERS = (*nodes.BLOCKS, "source_file", "program", "translation_unit", "declaration_list", "class_body")
_GAP = b"// ..."

_Span = tuple[int, int]
_Edit = tuple[int, int, bytes]


@dataclass(frozen=True)
class Excerpt:
    test: TestCode
    added: Collection[int]
    """The lines of the test's file that came with the fix."""
    failing: Collection[int]
    output: str
    """The test's id and its output, in which a table's failing row may be quoted."""

    def code(self) -> str:
        """Give the test's code, with those of its imports, tables and helpers that are new or short."""
        texts = [text for _, text in sorted(self._parts(self._renamed()).items())]
        gaps = ("\n\n" if "\n" in one + other else "\n" for one, other in pairwise(texts))
        return texts[0] + "".join(gap + text for gap, text in zip(gaps, texts[1:], strict=True))

    def in_place(self) -> list[tuple[int, int, str]]:
        """Give the same code under the test's own name, each part with the bytes that it replaces."""
        return [(*span, text) for span, text in self._parts([]).items()]

    def _parts(self, renames: list[_Edit]) -> dict[_Span, str]:
        outer = self.test.lineage()[0]
        shown = outer if outer.is_function and outer.name != "main" else self.test
        parts = self._part(shown.first, shown.last, renames)
        if not shown.labels:
            parts |= self._statements_around(shown.last)
        others = list(self._neighbours(shown))
        while needed := [x for x in others if self._is_needed(x, words("\n".join(parts.values())))]:
            others = [x for x in others if x not in needed]
            for node in needed:
                parts |= self._part(nodes.with_attributes(node)[0], node, [])
        return parts

    def _part(self, first: "Node", last: "Node", edits: list[_Edit]) -> dict[_Span, str]:
        return {(first.start_byte, last.end_byte): self._pruned(first, last, edits)}

    def calls(self) -> list[str]:
        """List the test's calls: first on the lines that fail or are new, then backwards from there."""
        found = [
            (self.test.lines.start + self.test.text.count("\n", 0, call.start()), call[1])
            for call in re.finditer(r"([\w$]+)(?:::<[^()]*>)?\(", self.test.text)
        ]
        marked = [x for x in (*self.failing, *sorted(self.added)) if x in self.test.lines]
        focus = marked[0] if marked else self.test.lines.stop
        return [name for line, name in sorted(found, key=lambda x: (x[0] > focus, abs(x[0] - focus)))]

    def _renamed(self) -> list[_Edit]:
        def anonymous(label: "Node") -> bytes:
            name = grammar.text(label, self.test.source)
            if label.type in nodes.STRINGS:
                return b'"example"'
            if name.startswith(b"Test"):
                return b"TestExample"
            return b"Example" if name[:1].isupper() else b"example"

        named = (test for test in self.test.lineage() if test.name != "main")
        return [(x.start_byte, x.end_byte, anonymous(x)) for test in named for x in test.labels]

    def _statements_around(self, statement: "Node") -> dict[_Span, str]:
        """Collect the earlier statements of the same paragraph, for a test that is a plain script."""
        found, source = dict[_Span, str](), self.test.source
        while (earlier := statement.prev_named_sibling) and len(found) < _SHORT_HELPER:
            if re.search(rb"\n\s*\n", source[earlier.end_byte : statement.start_byte]):
                break
            if not (earlier.type.endswith("comment") or self._is_check(earlier)):
                found |= self._part(earlier, earlier, [])
            statement = earlier
        return found

    def _neighbours(self, shown: TestCode) -> Iterator["Node"]:
        chain = [shown.last, *grammar.ancestors(shown.last)]
        for holder in (x for x in chain[1:] if x.type in _HOLDERS):
            found = (x for x in grammar.parts(holder) if x not in chain and x != shown.first)
            # A source file's own code is the project's, and may be where the bug is.
            is_source = holder.type == "source_file" and any(x.type == "mod_item" for x in chain)
            yield from () if is_source else found

    def _is_needed(self, node: "Node", used: set[str]) -> bool:
        source, lines = self.test.source, nodes.lines_of(node)
        if node.type.startswith(("import_", "use_")):
            given = {text_of(x, source) for x in grammar.walk(node) if x.type == "identifier"}
            last = set(re.findall(r"(\w+)\s*(?:[,;}]|from\b)", text_of(node, source)))
            return bool(given & last & used)
        if _SETS_UP.match(text_of(node, source)):
            return len(lines) <= _SHORT_TEST
        if (
            not re.search("declaration|_definition|_item|_def$", node.type)
            or not _declared_names(node, source) & used
        ):
            return False
        is_new = any(line in self.added for line in lines)
        return is_new or len(lines) <= _SHORT_HELPER or any(map(self._relevant_rows, grammar.walk(node)))

    def _pruned(self, first: "Node", last: "Node", edits: list[_Edit]) -> str:
        source, waiting, tables = self.test.source, [last], list[range]()
        is_long = len(nodes.lines_of(first, last)) > _SHORT_TEST
        while waiting:
            node = waiting.pop()
            if node.type.endswith("comment"):
                start = len(source[: node.start_byte].rstrip(b" \t"))
                edits.append((*(grammar.own_lines(node, source) or (start, node.end_byte)), b""))
            elif not any(node.start_byte in x for x in tables) and (kept := self._relevant_rows(node)):
                tables.append(range(node.start_byte, node.end_byte))
                edits += self._without([x for x in grammar.parts(node) if x not in kept])
            elif node.type in nodes.BLOCKS and not any(node.start_byte in x for x in tables):
                edits += self._without(self._irrelevant_steps(node, is_long))
            waiting += node.named_children
        position, kept_text = first.start_byte, []
        indent = re.sub(rb"\S", b" ", source[grammar.line_start(source, position) : position])
        for start, end, text in sorted(edits, key=lambda x: (x[0], -x[1])):
            if position <= start and end <= last.end_byte:
                kept_text += [source[position:start], text]
                position = end
        code = b"".join([indent, *kept_text, source[position : last.end_byte]]).decode(errors="replace")
        code = re.sub(r"(?m)^([ \t]*// \.\.\.\n)(\s*// \.\.\.\n)+", r"\1", code.replace("\r\n", "\n"))
        code = re.sub(r"\n\s*\n", "\n\n", textwrap.dedent(code))
        return re.sub(r"(?<=\{)\n\s*\n|\n\s*\n(?=\s*\})", "\n", code)

    def _without(self, gone: list["Node"]) -> Iterator[_Edit]:
        source = self.test.source
        for node in gone:
            start = grammar.line_start(source, node.start_byte)
            yield (
                start,
                grammar.line_end(source, node.end_byte - 1),
                source[start : node.start_byte] + _GAP + b"\n",
            )

    def _relevant_rows(self, node: "Node") -> list["Node"]:
        """Choose, from a table of cases, the rows that are new or that the failure quotes."""
        rows = grammar.parts(node) if node.type in nodes.LISTS else []
        source = self.test.source
        if len(rows) < 3 or not (
            _have_own_lines(rows, node) and all(_COMPOSITE.match(source, x.start_byte) for x in rows)
        ):
            return []
        literals = [
            {_normalized(text_of(x, source)) for x in grammar.walk(row) if _is_literal(x)} for row in rows
        ]
        output = _normalized(self.output)
        quoted = [
            sum(len(x) / sum(x in other for other in literals) for x in own if x.strip() and x in output)
            for own in literals
        ]
        new = [x for x in rows if any(line in self.added for line in nodes.lines_of(x))]
        ranked = [rows[at] for at in sorted(range(len(rows)), key=lambda at: -quoted[at])]
        if new:
            return [x for x in ranked if x in new][:_MOST_ROWS]
        return ranked[:2] if max(quoted) and not self.added else []

    def _irrelevant_steps(self, block: "Node", is_long: bool) -> list["Node"]:
        """List the steps after the last check that matters, and in a long test the earlier checks too."""
        steps, own = grammar.parts(block), self.test.lines if self.test.parent else ()
        marks = {*self.failing, *self.added}
        marked = [at for at, x in enumerate(steps) if not marks.isdisjoint(nodes.lines_of(x))]
        marked = [at for at, x in enumerate(steps) if own and own[0] in nodes.lines_of(x)] or marked
        if not marked or not _have_own_lines(steps, None):
            return []
        checks = [at for at, x in enumerate(steps) if self._is_check(x)]
        end = next((at for at in checks if at >= marked[-1]), len(steps))
        earlier = [
            at for at in checks if at < marked[-1] and at not in marked and at - 1 not in marked
        ] * is_long
        repeats = any(re.match("(for|while|loop|do)_", x.type) for x in grammar.ancestors(block))
        later = [at for at in (checks if repeats else range(len(steps))) if at > end]
        return [steps[at] for at in (*earlier, *later)]

    def _is_check(self, step: "Node") -> bool:
        return "declaration" not in step.type and bool(CHECK.search(text_of(step, self.test.source)))


def _have_own_lines(rows: list["Node"], around: "Node | None") -> bool:
    """Tell whether no row shares a line with another, or with the brackets around them."""
    starts = [*(x.start_point[0] for x in rows[1:]), around.end_point[0] if around else 1 << 30]
    first = rows[0]
    begins_a_line = not (before := first.prev_sibling) or before.end_point[0] < first.start_point[0]
    last = rows[-1]
    ends_a_line = (
        not (after := last.next_sibling) or after.type != "}" or after.start_point[0] > last.end_point[0]
    )
    is_inline = first.parent and first.parent.type == "statement_list" and len(rows) == 1
    return (
        begins_a_line
        and ends_a_line
        and not is_inline
        and all(row.end_point[0] < start for row, start in zip(rows, starts, strict=True))
    )


def _declared_names(declaration: "Node", source: bytes) -> set[str]:
    inner = [
        x
        for x in grammar.walk(declaration, (*nodes.BLOCKS, *nodes.LISTS))
        if x.type.endswith(("_spec", "variable_declarator"))
    ]
    patterns = [name for x in inner if (name := x.child_by_field_name("name"))]
    named = words(" ".join(text_of(x, source) for x in patterns))
    named |= words(text_of(declaration.child_by_field_name("receiver"), source).rpartition(" ")[2])
    return named | {text_of(nodes.name_of(declaration), source)}


def _is_literal(node: "Node") -> bool:
    return node.type in nodes.STRINGS or bool(re.fullmatch(r"number\w*|(\w*int\w*|float)_literal", node.type))


def _normalized(text: str) -> str:
    """Keep only the words of a text, since runners rewrite spaces and signs when they quote it."""
    return " {} ".format(" ".join(re.findall(r"[^\W_]+", text)))


def fence_of(path: str) -> str:
    """Name the file's language as a Markdown code fence does."""
    suffix = posixpath.splitext(path)[1][1:]
    return {"py": "python", "rs": "rust", "h": "c", "cc": "cpp", "mjs": "js", "cjs": "js"}.get(suffix, suffix)
