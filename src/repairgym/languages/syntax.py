"""Reads the structure of source files with tree-sitter. A file's suffix picks its grammar."""

import importlib
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING

from repairgym.languages.grammar import Grammar
from repairgym.languages.registry import LANGUAGES

if TYPE_CHECKING:
    from tree_sitter import Language, Node

_MAX_SIGNATURE_BYTES = 1000
_MAX_HEADER_LINES = 30
_MAX_SOURCE_BYTES = 1 << 20
_CHUNK_BYTES = 1024
# Python's grammar reads a run of comments again for each of its lines.
_MAX_CHUNKS_READ = 32 << 10
# It also overruns a buffer, and crashes the process, at some 400 levels of indentation.
_MAX_DISTINCT_INDENTS = 300
_INDENT = re.compile(rb"\n(?:[ \t\f\r]++|\\\r?\n)++")


_GRAMMARS = {suffix: grammar for x in LANGUAGES for suffix, grammar in x.grammars.items()}


@dataclass(frozen=True)
class Symbol:
    """A class or function. Lines count from 1, include both ends, and cover the decorators."""

    name: str
    """The qualified name, as in `Class.method`."""
    signature: str
    """The header on one line, decorators first."""
    start: int
    end: int

    @property
    def depth(self) -> int:
        return self.name.count(".")


def has_grammar(path: str) -> bool:
    return _grammar_of(path) is not None


def parse(path: str, source: bytes) -> "Node | None":
    """Parse a file. Gives None if it has no grammar, or has a syntax error."""
    grammar = _grammar_of(path)
    root = _parse(grammar, source) if grammar else None
    return None if root is None or root.has_error else root


def parse_leniently(path: str, source: bytes) -> "Node | None":
    """Parse a file, with a node for each syntax error. Gives None if it has no grammar."""
    grammar = _grammar_of(path)
    return _parse(grammar, source) if grammar else None


def outline(path: str, source: bytes) -> list[Symbol]:
    """List a file's definitions in order, as far as syntax errors allow. Without a grammar it has none."""
    grammar = _grammar_of(path)
    if grammar is None:
        return []
    root = _parse(grammar, source)
    if grammar.header and (root is None or root.has_error):
        return _outline_by_indentation(grammar, grammar.header, root, source)
    symbols = []
    pending = [(root, root, "")] if root else []
    while pending:
        node, parent, scope = pending.pop()
        if node.type in grammar.definitions and (name := grammar.name_of(node, source)):
            whole = parent if parent.type in grammar.decorated else node
            scope += name
            signature = _signature(grammar, source, whole, node)
            end_row, end_column = whole.end_point
            symbols.append(Symbol(scope, signature, whole.start_point[0] + 1, end_row + (end_column > 0)))
            scope += "."
        pending += [(child, node, scope) for child in reversed(node.children) if child.child_count]
    return symbols


def find_symbols(path: str, source: bytes, name: str) -> list[Symbol]:
    """List the definitions whose qualified name ends in `name`, such as `method` or `Class.method`."""
    return [symbol for symbol in outline(path, source) if f".{symbol.name}".endswith(f".{name}")]


def only_comments_differ(path: str, old: bytes, new: bytes) -> bool:
    """Tell whether all but comments, blank lines and trailing whitespace outside strings is the same.

    Indentation and docstrings count as code. Without a grammar, or past the parser's bounds,
    only blank lines are ignored.
    """
    grammar = _grammar_of(path)
    if grammar and old != new and (before := _code_of(grammar, old)) and (after := _code_of(grammar, new)):
        return before == after
    return _filled_lines(old) == _filled_lines(new)


def without_comments(path: str, source: bytes) -> bytes:
    """Replace the comments and docstrings with spaces, so that all else keeps its place."""
    grammar, root, blanked = _grammar_of(path), parse_leniently(path, source), bytearray(source)
    pending = [root] if root else []
    while grammar and pending:
        node = pending.pop()
        is_docstring = (
            node.type == "expression_statement" and node.child_count == 1 and _is_text(node.children[0])
        )
        if is_docstring or node.type in grammar.comments:
            start, end = node.start_byte, node.end_byte
            blanked[start:end] = re.sub(rb"[^\r\n]", b" ", source[start:end])
        else:
            pending += node.named_children
    return bytes(blanked)


def _is_text(node: "Node") -> bool:
    return node.type == "string" and all(x.type != "interpolation" for x in node.children)


def _grammar_of(path: str) -> Grammar | None:
    return _GRAMMARS.get(posixpath.splitext(path)[1])


@cache
def _language(module: str, loader: str) -> "Language":
    from tree_sitter import Language

    return Language(getattr(importlib.import_module(module), loader)())


def _parse(grammar: Grammar, source: bytes) -> "Node | None":
    """Parse source, or give None where that would be slow or unsafe, since agents write these files."""
    from tree_sitter import Parser

    if len(source) > _MAX_SOURCE_BYTES or len(set(_INDENT.findall(source))) > _MAX_DISTINCT_INDENTS:
        return None
    chunks_read = 0

    def read(offset: int, _point: object) -> bytes:
        nonlocal chunks_read
        chunks_read += 1
        return source[offset : offset + _CHUNK_BYTES] if chunks_read <= _MAX_CHUNKS_READ else b""

    # A parser holds state, so threads cannot share one.
    tree = Parser(_language(grammar.module, grammar.loader)).parse(read)
    return tree.root_node if chunks_read <= _MAX_CHUNKS_READ else None


def _outermost(root: "Node", types: frozenset[str], end_byte: int) -> Iterator["Node"]:
    """Yield the nodes of `types` that start before `end_byte`, in order, without those inside them."""
    pending = [root]
    while pending and (node := pending.pop()).start_byte < end_byte:
        if node.type in types:
            yield node
        else:
            pending += reversed(node.children)


def _signature(grammar: Grammar, source: bytes, whole: "Node", definition: "Node") -> str:
    body = definition.child_by_field_name("body")
    position, end = whole.start_byte, body.start_byte if body else definition.end_byte
    if not body and (line_end := source.find(b"\n", definition.start_byte, end)) >= 0:
        end = line_end
    header = b""
    for comment in _outermost(whole, grammar.comments, min(end, position + _MAX_SIGNATURE_BYTES)):
        header += source[position : comment.start_byte]
        position = comment.end_byte
    return _one_line(header + source[position:end])


def _one_line(header: bytes) -> str:
    lines = _filled_lines(header[:_MAX_SIGNATURE_BYTES])
    text = b"\n".join(line.strip() for line in lines).decode(errors="replace")
    text = (
        re.sub(r"(?<=[(\[])\n|,?\n(?=[)\]])", "", text)
        .replace("\n", " ")
        .removesuffix(":")
        .removesuffix(" {")
    )
    return f"{text} ..." if len(header) > _MAX_SIGNATURE_BYTES else text


def _outline_by_indentation(
    grammar: Grammar, start: re.Pattern[bytes], root: "Node | None", source: bytes
) -> list[Symbol]:
    """Outline a file that has a syntax error by its indentation.

    After one unclosed bracket the tree loses every later definition, but its tokens stay useful.
    """
    lines = source.split(b"\n")
    quoted_rows: set[int] = set()
    for node in _outermost(root, grammar.comments | grammar.verbatim, len(source)) if root else ():
        row, column = node.start_point
        if node.type in grammar.comments:
            lines[row] = lines[row][:column]
        else:
            quoted_rows.update(range(row + 1, node.end_point[0] + 1))
    symbols: list[Symbol] = []
    enclosing: list[tuple[int, int]] = []  # Indentation, and index in `symbols`.
    last_line, first_decorator = 0, None

    def close(indentation: int) -> None:
        while enclosing and enclosing[-1][0] >= indentation:
            _, index = enclosing.pop()
            symbols[index] = replace(symbols[index], end=last_line)

    for row, line in enumerate(lines):
        code = line.lstrip()
        indentation = len(line) - len(code)
        if code and row not in quoted_rows and code[:1] not in b")]}#":
            close(indentation)
            if header := start.match(code):
                first = row if first_decorator is None else first_decorator[0]
                scope = f"{symbols[enclosing[-1][1]].name}." if enclosing else ""
                signature = _one_line(b"\n".join(lines[first : _header_end(start, lines, row) + 1]))
                enclosing.append((indentation, len(symbols)))
                symbols.append(Symbol(scope + header[1].decode(errors="replace"), signature, first + 1, 0))
                first_decorator = None
            elif code.startswith(b"@"):
                first_decorator = first_decorator or (row, indentation)
            elif first_decorator and indentation <= first_decorator[1]:
                first_decorator = None
        if code[:1] not in (b"", b"#"):
            last_line = row + 1
    close(0)
    return symbols


def _header_end(header: re.Pattern[bytes], lines: list[bytes], start: int) -> int:
    """Find the row where a header's parentheses close, or its first row if they never do."""
    unclosed = 0
    for row, line in enumerate(lines[start : start + _MAX_HEADER_LINES], start):
        if row > start and header.match(line.lstrip()):
            break
        unclosed += line.count(b"(") - line.count(b")")
        if unclosed <= 0:
            return row
    return start


def _filled_lines(source: bytes) -> list[bytes]:
    return [line for line in source.split(b"\n") if line.strip()]


def _code_of(grammar: Grammar, source: bytes) -> tuple[list[bytes], list[bytes]] | None:
    """Give the lines of code with a mark for each verbatim node, and those nodes' bytes."""
    # A lone CR ends a comment for the compiler, but not for the grammar.
    root = _parse(grammar, re.sub(rb"\r(?!\n)", b"\n", source))
    if root is None:
        return None
    code, verbatim, position = [], [], 0
    for node in _outermost(root, grammar.comments | grammar.verbatim, len(source)):
        code.append(source[position : node.start_byte])
        position = node.end_byte
        if node.type in grammar.verbatim:
            code.append(b"\0")
            verbatim.append(source[node.start_byte : node.end_byte])
    code.append(source[position:])
    return [line.rstrip() for line in b"".join(code).splitlines() if line.strip()], verbatim
