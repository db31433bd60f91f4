"""Puts the tests of one version of a Rust file into another, whose code stays as it is.

Items are found from tokens and brackets alone. tree-sitter refuses large files and fails on some valid ones,
and tests must be restored in those too.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

_TOKEN = re.compile(
    rb"""(?P<doc>//(?:/(?!/)|!)[^\n]*\n?[ \t]*)
    |(?P<comment>//[^\n]*)
    |(?P<block>/\*)
    |[bc]?r(?P<hashes>\#*)"(?:.*?"(?P=hashes)|.*)
    |"(?:[^"\\]++|\\.)*+"?
    |'(?:\\.[^'\n]{0,9}|[^\\'\x80-\xff]|[\x80-\xff]{2,4})'
    |[\w\x80-\xff]+
    |\S""",
    re.VERBOSE | re.DOTALL,
)
_NESTING = re.compile(rb"/\*|\*/")
_BLOCK_DOC = re.compile(rb"/\*(!|\*(?![*/]))")
_HEAD = re.compile(
    rb"(?:pub (?:\( [^)]*\) )?|(?:default|async|unsafe|const(?= (?:fn|async|unsafe|extern) )) "
    rb'|extern (?:"\S*" )?)*(\S*) (?:! )?(\S*)'
)
_NAMED = (b"fn", b"mod", b"struct", b"enum", b"union", b"trait", b"type", b"const", b"static", b"macro_rules")
_TO_THE_SEMICOLON = (b"use", b"const", b"static", b"type")
_HEAD_TOKENS, _DEEPEST = 40, 50

Span = tuple[int, int]

_FOR_TESTS = re.compile(
    rb"cfg\((?:all\((?:(?:[^()]|\([^()]*\))*,)?)?(?:doc)?test[,)].*"
    rb"|(?:\w*::)*(?:test|bench|test_case|rstest|quickcheck|proptest)(?:\(.*)?",
    re.DOTALL,
)
_ASSERTIONS = rb"(?:r # )?(?:(?:debug_)?assert(?:_eq|_ne)?|panic|unreachable|matches)"
_SHADOWS_AN_ASSERTION = re.compile(rb"macro_rules ! %s |.*\bas %s " % (_ASSERTIONS, _ASSERTIONS), re.DOTALL)
_MARKED = b"# [ test ]"
_FENCE = re.compile(rb"```|~~~")

_Edit = tuple[int, int, bytes]


class _Token(NamedTuple):
    text: bytes
    start: int
    end: int

    @property
    def is_doc(self) -> bool:
        return self.text.startswith((b"//", b"/*"))


@dataclass
class Item:
    start: int
    """Where the item before it ends, so that blank lines and comments go with it."""
    first: int
    """Where its first doc comment, attribute or word starts."""
    end: int = 0
    docs: list[Span] = field(default_factory=list)
    attributes: list[bytes] = field(default_factory=list)
    """What stands between each attribute's brackets, without spaces."""
    kind: bytes = b""
    name: bytes = b""
    words: bytes = b""
    """All its tokens after the attributes, with a space between them."""
    key: tuple[bytes, int] = (b"", 0)
    """What finds it again in another version of the file."""
    body: "Scope | None" = None


@dataclass
class Scope:
    """A file, or the inside of a module, `impl` or trait."""

    start: int
    items_start: int
    docs: list[Span] = field(default_factory=list)
    attributes: list[bytes] = field(default_factory=list)
    items: list[Item] = field(default_factory=list)


def read_items(source: bytes) -> Scope:
    """Read any bytes as items. A bracket that never closes takes in the rest of the file."""
    start = 3 if source.startswith(b"\xef\xbb\xbf") else 0
    tokens = list(_tokens(source, start))
    return _Reader(tokens).scope(0, len(tokens), start, 0)


def _tokens(source: bytes, position: int) -> Iterator[_Token]:
    while found := _TOKEN.search(source, position):
        start, position = found.span()
        if found["block"]:
            depth = 1
            while depth and (mark := _NESTING.search(source, position)):
                depth, position = depth + (1 if mark[0] == b"/*" else -1), mark.end()
            position = len(source) if depth else position
        if not (found["comment"] or (found["block"] and not _BLOCK_DOC.match(source, start))):
            yield _Token(source[start:position], start, position)


class _Reader:
    def __init__(self, tokens: list[_Token]) -> None:
        self._tokens, self._closers = tokens, dict[int, int]()
        opened = []
        for at, token in enumerate(tokens):
            if token.text in (b"(", b"[", b"{"):
                opened.append(at)
            elif token.text in (b")", b"]", b"}") and opened:
                self._closers[opened.pop()] = at
        self._closers |= dict.fromkeys(opened, len(tokens) - 1)

    def scope(self, at: int, stop: int, start: int, depth: int) -> Scope:
        scope, seen = Scope(start, start), Counter[bytes]()
        at = self._preface(scope, at, stop, inner=True)
        start = scope.items_start
        while at < stop:
            item = Item(start, self._tokens[at].start)
            at = self._rest(item, self._preface(item, at, stop, inner=False), stop, depth)
            start = item.end = self._tokens[at - 1].end
            item.key = (item.key[0], seen[item.key[0]])
            seen[item.key[0]] += 1
            scope.items.append(item)
        return scope

    def _preface(self, owner: Item | Scope, at: int, stop: int, inner: bool) -> int:
        """Read the doc comments and attributes before an item, and give the next token's index."""
        opening = b"#![" if inner else b"#["
        while at < stop:
            token = self._tokens[at]
            if token.is_doc and (not inner or token.text[2:3] == b"!"):
                owner.docs.append((token.start, token.end))
                at += 1
            elif self._joined(at, min(at + len(opening), stop), b"") == opening:
                closer = self._closers[at + len(opening) - 1]
                owner.attributes.append(self._joined(at + len(opening), closer, b""))
                if owner.attributes[-1].startswith(b"doc="):
                    owner.docs.append((token.start, self._tokens[closer].end))
                at = closer + 1
            else:
                break
            if isinstance(owner, Scope):
                owner.items_start = self._tokens[at - 1].end
        return at

    def _rest(self, item: Item, first: int, stop: int, depth: int) -> int:
        if head := _HEAD.match(self._joined(first, min(first + _HEAD_TOKENS, stop)) + b" "):
            item.kind, item.name = head.groups()
        at, brace = first, None
        while at < stop and brace is None:
            text, opener, at = self._tokens[at].text, at, self._closers.get(at, at) + 1
            if text == b";":
                break
            if text == b"{" and item.kind not in _TO_THE_SEMICOLON:
                brace = opener
        item.words = self._joined(first, at)
        heading = item.words if brace is None else self._joined(first, brace)
        item.key = (b"%s %s" % (item.kind, item.name) if item.kind in _NAMED else heading, 0)
        if brace is not None and item.kind in (b"mod", b"impl", b"trait") and depth < _DEEPEST:
            item.body = self.scope(brace + 1, at - 1, self._tokens[brace].end, depth + 1)
        return at

    def _joined(self, start: int, stop: int, between: bytes = b" ") -> bytes:
        return between.join(token.text for token in self._tokens[start:stop] if not token.is_doc)


def with_tests_of(edited: bytes, tested: bytes) -> bytes:
    ours, theirs = read_items(edited), read_items(tested)
    if any(map(_FOR_TESTS.fullmatch, theirs.attributes)):
        return tested
    parts, position = [], 0
    for start, end, text in sorted(_Merge(edited, tested).edits(ours, theirs), key=lambda x: x[:2]):
        parts += [edited[position:start], text]
        position = max(position, end)
    return b"".join([*parts, edited[position:]])


def has_doc_tests(source: bytes) -> bool:
    return bool(re.search(rb"(?m)^[ \t]*+(//[/!]|\*)?[ \t]*+(```|~~~)|doc\s*=\s*include_str", source))


def _tests_and_code(scope: Scope) -> tuple[list[Item], list[Item]]:
    makers = {
        item.name
        for item in scope.items
        if item.kind == b"macro_rules" and _MARKED in item.words and b"macro_export" not in item.attributes
    }
    parts: tuple[list[Item], list[Item]] = ([], [])
    for item in scope.items:
        parts[not _is_for_tests(item, makers)].append(item)
    return parts


def _is_for_tests(item: Item, makers: set[bytes]) -> bool:
    """Tell whether an item is test code. `makers` are the macros that define tests."""
    if any(map(_FOR_TESTS.fullmatch, item.attributes + (item.body.attributes if item.body else []))):
        return True
    if item.kind in (b"macro_rules", b"use") and _SHADOWS_AN_ASSERTION.match(item.words):
        return True
    if item.kind == b"macro_rules":
        return item.name in makers
    if item.kind == b"mod":
        return item.name in (b"test", b"tests") and _MARKED in item.words
    return item.kind in makers or (item.kind in (b"proptest", b"quickcheck") and b" fn " in item.words)


def _examples(source: bytes, docs: Sequence[Span]) -> list[Span]:
    """List the doc comments that lie in a fenced block, or hold one."""
    found, inside = [], False
    for start, end in docs:
        fences = len(_FENCE.findall(source, start, end))
        if inside or fences:
            found.append((start, end))
        inside ^= fences % 2 == 1
    return found


def _texts(source: bytes, spans: Sequence[Span]) -> list[bytes]:
    return [source[start:end].strip() for start, end in spans]


@dataclass(frozen=True)
class _Merge:
    edited: bytes
    tested: bytes

    def edits(self, ours: Scope, theirs: Scope) -> Iterator[_Edit]:
        our_tests, our_code = _tests_and_code(ours)
        their_tests, their_code = _tests_and_code(theirs)
        yield from self._docs(ours.docs, theirs.docs, ours.start)
        our_spans, their_spans = ([(x.first, x.end) for x in tests] for tests in (our_tests, their_tests))
        if _texts(self.edited, our_spans) != _texts(self.tested, their_spans):
            yield from ((item.start, item.end, b"") for item in our_tests)
            yield from self._placed(ours, our_code, their_tests, their_code)
        counterparts = {item.key: item for item in their_code}
        for item in our_code:
            other = counterparts.get(item.key)
            yield from self._docs(item.docs, other.docs if other else None, item.first)
            if item.body and other and other.body:
                yield from self.edits(item.body, other.body)
            elif item.body and item.kind == b"mod":
                yield from self.edits(item.body, Scope(0, 0))
            elif item.body:  # No test can lie in an `impl`, but tests may need its helpers.
                yield from (x for inner in item.body.items for x in self._docs(inner.docs, None, inner.first))

    def _placed(
        self, ours: Scope, our_code: list[Item], their_tests: list[Item], their_code: list[Item]
    ) -> Iterator[_Edit]:
        """Insert each test after the code that it followed, since a macro is known only below itself."""
        ends, position = {item.key: item.end for item in our_code}, ours.items_start
        code = {item.first for item in their_code}
        for item in sorted(their_tests + their_code, key=lambda x: x.first):
            if item.first in code:
                position = max(position, ends.get(item.key, 0))
                continue
            if our_code and (not their_code or item.first > their_code[-1].first):
                position = our_code[-1].end
            text = self.tested[item.start : item.end]
            ends_in_a_comment = position == len(self.edited) and not self.edited.endswith(b"\n")
            gap = b"\n" if position and ends_in_a_comment and not text.startswith((b"\n", b"\r\n")) else b""
            yield position, position, gap + text

    def _docs(self, ours: list[Span], theirs: list[Span] | None, first: int) -> Iterator[_Edit]:
        """Restore an item's doc examples.

        An item that `tested` lacks loses its examples, since no task can ask for a test that only a fix has.
        """
        examples = _examples(self.edited, ours)
        if not theirs:
            yield from ((start, end, b"") for start, end in examples)
        elif _texts(self.edited, examples) != _texts(self.tested, _examples(self.tested, theirs)):
            text = b"".join(self.tested[start:end] for start, end in theirs)
            position = ours[0][0] if ours else first
            yield position, position, text if text.rstrip(b" \t").endswith(b"\n") else text + b"\n"
            yield from ((start, end, b"") for start, end in ours)
