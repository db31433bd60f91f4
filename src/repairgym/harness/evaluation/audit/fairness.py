"""Finds where a statement is unfair: it quotes the fix, or the tests need what it never gives."""

import ast
import builtins
import posixpath
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache

from repairgym.languages.braces.test_code import OPTION, Names, names_in
from repairgym.languages.interface import Language
from repairgym.languages.python.parsing import bound, parse_python
from repairgym.patches.changes import Blob, FileChange, Tree

_TOKEN = re.compile(r"\w+|[^\w\s]")
_PROSE_FILE = re.compile(r"(^|/)(docs?/|change|news|history|readme)[^.]*$|\.(md|rst|txt|adoc)$", re.I)
_STRING = r"""(?:"(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.)*+')"""
_PYTHON_PROSE = re.compile(
    rf"""^[ \t]*+[ru]?(\"\"\"|''').*?\1|(?P<kept>(\"\"\"|''').*?\3|{_STRING})|#[^\n]*""", re.M | re.S
)
# A fair statement may ask for a signature or a message, and its reproducer has imports of its own.
_NOT_LOGIC = re.compile(rf"(import|from|class|def|async def|use|package) |@|//|/?\*|\w{{0,2}}{_STRING}\W*$")
_PHRASE = re.compile(r"(?<![\w%\\{])[A-Za-z]++(?:,? [A-Za-z]++){2,}")
_MIN_TOKENS = 4
_MIN_CHARACTERS = 8
_MANY_LINES = 4

_parse = lru_cache(maxsize=16)(parse_python)


def text_of(blob: Blob | None) -> str:
    """Decode a file, or give an empty string if it is absent or binary."""
    if blob is None or b"\0" in blob.data:
        return ""
    return blob.data.decode("utf-8-sig", errors="replace").replace("\r\n", "\n")


def words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text))


def mentions(text: str, name: str) -> bool:
    return bool(re.search(rf"(?<!\w){re.escape(name)}(?!\w)", text))


def leaked_lines(statement: str, fix: Sequence[FileChange], tests: Sequence[FileChange] = ()) -> list[str]:
    """List the lines of the fix that `statement` quotes, if they are half of its new code, or four or more.

    Spacing and the kind of quote mark do not count. Nor does a line that the tests hold too, since it shows
    how the code is used and not how it is repaired.
    """
    known = normalized("\n".join(text_of(change.new) for change in tests))
    new = {key: line for key, line in distinctive_lines(fix, "new").items() if key not in known}
    text_tokens, old = normalized(statement), distinctive_lines(fix, "old")
    quoted = [
        key
        for key in new
        if key in text_tokens and key in _without(text_tokens, [x for x in old if key in x])
    ]
    gives_away = len(quoted) >= _MANY_LINES or 2 * sum(map(len, quoted)) >= sum(map(len, new))
    return [new[key] for key in quoted] if gives_away else []


def _without(text_tokens: str, lines: Sequence[str]) -> str:
    """Remove `lines` from a text.

    A user may quote the faulty line, and a line of the fix may be a piece of it.
    """
    for line in lines:
        text_tokens = text_tokens.replace(line, " ")
    return text_tokens


def distinctive_lines(fix: Sequence[FileChange], side: str) -> dict[str, str]:
    """Give the distinctive lines that one side of the fix has and the other lacks, keyed by their tokens."""
    found = {}
    for change in fix:
        if not _PROSE_FILE.search(change.path):
            old, new = _code_lines(change.path, change.old), _code_lines(change.path, change.new)
            for line in sorted(new - old if side == "new" else old - new):
                tokens = _TOKEN.findall(line)
                is_distinctive = len(tokens) >= _MIN_TOKENS and len("".join(tokens)) >= _MIN_CHARACTERS
                if is_distinctive and not _NOT_LOGIC.match(line):
                    found[normalized(line.rstrip(":;,{ "))] = line
    return found


def _code_lines(path: str, blob: Blob | None) -> set[str]:
    text = text_of(blob)
    if path.endswith((".py", ".pyi", ".pyx")):
        text = _PYTHON_PROSE.sub(lambda found: found["kept"] or "", text)
    return {line.strip() for line in text.split("\n")}


def normalized(text: str) -> str:
    """Give a text as its tokens, with one space around each and one kind of quote mark."""
    return f" {' '.join(_TOKEN.findall(text))} ".replace("'", '"')


def new_names(
    language: Language, files: Tree, fix: Sequence[FileChange], tests: Sequence[FileChange]
) -> list[str]:
    """List the names that the fix brings in and its tests use, which an agent cannot guess.

    They are the modules, functions, classes, attributes, keywords and option strings that no source file has
    yet.
    """
    if not language.has_ast:
        return _new_beyond_python(language, files, fix, tests)
    offered, needed = set[str](), set[str]()
    for change in fix:
        if change.path.endswith(".py"):
            offered |= set(_defined_names(text_of(change.new))) - set(_defined_names(text_of(change.old)))
            if change.old is None:
                offered.add(change.path.removesuffix(".py").removesuffix("/__init__").rpartition("/")[2])
    for change in tests if offered else ():
        if change.path.endswith(".py"):
            needed |= set(_used_names(text_of(change.new)))
    # Python itself gives special methods their names.
    names = {x for x in offered & needed if not re.fullmatch(r"__\w+__", x) and not hasattr(builtins, x)}
    for path in files:
        if names and path.endswith((".py", ".pyi", ".pyx")):
            text = text_of(files[path])
            names -= {name for name in names if name in text and _is_in_code(name, text)}
    return sorted(names)


def _new_beyond_python(
    language: Language, tree: Tree, fix: Sequence[FileChange], tests: Sequence[FileChange]
) -> list[str]:
    """Find `new_names` in other languages, with any new file that the tests or their build file refer to."""
    names, files = set[str](), set[str]()
    for change in fix:
        old, new = _names(change.path, change.old), _names(change.path, change.new)
        for test in tests:
            needs = _names(test.path, test.new)
            names |= (new.declared - old.used) & needs.used
            names |= (new.used - old.used) & needs.keys | (new.options - old.options) & needs.options
            file = posixpath.basename(change.path)
            path = rf"(?<![\w.-]){re.escape(file)}|/{re.escape(file.partition('.')[0])}['\"]"
            files |= {file} if not change.old and re.search(path, text_of(test.new)) else set()
    for path in tree:
        if names and path.endswith(language.suffixes):
            blob = tree[path]
            if any(name.encode() in blob.data for name in names):
                names -= _names(path, blob).used | _names(path, blob).options
    return sorted(names | files)


def _names(path: str, blob: Blob | None) -> Names:
    return names_in(path, blob.data if blob else b"")


def _is_in_code(name: str, text: str) -> bool:
    """Tell whether a file uses `name` outside its comments and docstrings."""
    if not mentions(text, name):
        return False
    return not _parse(text) or name in _defined_names(text) or name in _used_names(text)


def _defined_names(text: str) -> Iterator[str]:
    tree = _parse(text)
    for node in ast.walk(tree) if tree else ():
        if isinstance(node, ast.Module | ast.ClassDef):
            yield from bound(ast.Module(node.body, []))
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            yield from (x.arg for x in ast.walk(node.args) if isinstance(x, ast.arg))
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node.attr
        else:
            yield from _option(node)


def _used_names(text: str) -> Iterator[str]:
    tree = _parse(text)
    for node in ast.walk(tree) if tree else ():
        match node:
            case ast.Attribute(attr=name) | ast.keyword(arg=str(name)):
                yield name
            case ast.alias(name=name) | ast.ImportFrom(module=str(name)):
                yield from name.split(".")
            case _:
                yield from _option(node)


def _option(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Constant) and isinstance(node.value, str) and OPTION.fullmatch(node.value):
        yield node.value


def new_messages(files: Tree, fix: Sequence[FileChange], tests: Sequence[FileChange]) -> list[str]:
    """List the wording that the fix brings in and its tests spell out, as for an error's message."""
    expected = [x for test in tests for x in _phrases(test.path, test.new) - _phrases(test.path, test.old)]
    found = set[str]()
    for change in fix if expected else ():
        for phrase in _phrases(change.path, change.new) - _phrases(change.path, change.old):
            shared = (min(phrase, x, key=len) for x in expected if phrase in x or x in phrase)
            found.update(shared)
    touched = [text_of(files.get(change.path)) for change in (*fix, *tests)]
    return sorted(x for x in found if not any(x in text for text in touched))


def _phrases(path: str, blob: Blob | None) -> set[str]:
    """Find the runs of several plain words in a file's strings, which end at any placeholder."""
    if not blob or _PROSE_FILE.search(path):
        return set()
    strings = re.findall(_STRING, "\n".join(sorted(_code_lines(path, blob))))
    return {x for string in strings for x in _PHRASE.findall(string)}
