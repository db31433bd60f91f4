"""The part of a file that steers the tests.

A build file is a program that can do anything, so all of it counts but what is known to be harmless:
comments, the project's own sources in a list, system libraries, and checks for headers and functions.
"""

import difflib
import posixpath
import re
from collections.abc import Iterable, Iterator

from repairgym.languages.cfamily import project

_GENERATORS = {"configure", "config.status", "test-driver", "tap-driver.sh", "ltmain.sh", "CMakePresets.json"}
_GENERATORS |= {"compile", "depcomp", "missing", "config.guess", "config.sub"}
_ASSERTING_HEADERS = {"assert.h", "cassert", "gtest.h", "gmock.h", "cmocka.h", "unity.h"}
_SOURCE = re.compile(r"(?!-)(\$[({]\w+[)}]|[\w./+-])+\.(c|cc|cpp|cxx|h|hh|hpp|hxx|inl|ipp|l?o)")
_NAMES_A_TEST = re.compile(r"(?<![a-z])(unit|self|run|g)?test|Test|TEST")
_SYSTEM_LIBRARY = re.compile(r"(-l)?(m|dl|rt|pthread)|Threads::Threads")
_CMAKE_TOKEN = re.compile(
    r'#\[(=*)\[.*?(?:\]\1\]|\Z)|#[^\n]*|\[(=*)\[.*?(?:\]\2\]|\Z)|"(?:[^"\\]|\\.)*+"?|[()]'
    r'|(?:[^\s()#"\\]|\\.|"(?:[^"\\]|\\.)*+"?)++|\S',
    re.DOTALL,
)
_SCOPES = {"PRIVATE", "PUBLIC", "INTERFACE"}
_HARMLESS_COMMAND = re.compile(
    r"install|source_group|check_(include_files?(_cxx)?|(cxx_)?(symbol|function)_exists)"
)
_HARMLESS_CALL = re.compile(
    r"include Check(Include|Symbol|CXXSymbol|Function)\w+|find_package Threads( REQUIRED)?"
)
_ASSIGNMENT = re.compile(r" *([\w.]+) *([:+?]?=)(.*)", re.DOTALL)
_AUTOCONF_CHECK = re.compile(r"AC_CHECK_(FUNCS|HEADERS|DECLS)(_ONCE)?\(\[?[\w./, ]*\]?\)")
_COMMENT = re.compile(rb"/\*.*?(?:\*/|\Z)", re.DOTALL)
_AGAINST_ASSERTS = re.compile(
    rb"\b__assert_fail\b|(?:#|%:)[ \t]*(?:define|undef)[ \t]+"
    rb"(?:NDEBUG|assert|main|(?:TEST_ASSERT|GTEST|EXPECT)_\w+"
    rb"|ASSERT_(?:EQ|NE|[LG][TE]|TRUE|FALSE|STREQ|NEAR|THAT|THROW))\b"
)


def _is_makefile(path: str) -> bool:
    return posixpath.basename(path) in (*project.MAKEFILES, "Makefile.in") or path.endswith((".am", ".mk"))


def is_build_file(path: str) -> bool:
    is_autoconf = path.endswith((".m4", "configure.ac", "configure.in"))
    return (
        project.is_cmake(path) or _is_makefile(path) or is_autoconf or posixpath.basename(path) in _GENERATORS
    )


def settings_of(path: str, data: bytes) -> object:
    if not is_build_file(path):
        # A new header of such a name could be found before the real one.
        shadows = bool(data) and posixpath.basename(path) in _ASSERTING_HEADERS
        joined = re.sub(rb"\\\r?\n", b"", data)
        found = _AGAINST_ASSERTS.findall(b"\n".join([joined, _COMMENT.sub(b" ", joined)]))
        # A macro reaches no test from a file that is compiled on its own.
        is_header = not path.endswith((".c", ".cc", ".cpp", ".cxx"))
        return shadows, {b" ".join(each.split()) for each in found if is_header or each == b"__assert_fail"}
    text = data.decode(errors="surrogateescape").replace("\r\n", "\n")
    if project.is_cmake(path):
        return [kept for command in _commands(text) if (kept := _steering(command))]
    if _is_makefile(path):
        return list(_make_lines(text))
    lines = (line.strip() for line in text.split("\n"))
    return [line for line in lines if line and not _AUTOCONF_CHECK.fullmatch(line)]


def _is_own_source(word: str) -> bool:
    return bool(_SOURCE.fullmatch(word.strip('"'))) and not _NAMES_A_TEST.search(word)


def _commands(text: str) -> Iterator[list[str]]:
    """Each command's name and arguments."""
    command, depth = list[str](), 0
    for token in (found[0] for found in _CMAKE_TOKEN.finditer(text) if found[0][0] != "#"):
        depth += (token == "(") - (token == ")")
        if token == ")" and not depth:
            yield command
            command = []
        elif token != "(" or depth != 1:
            command.append(token if command else token.lower())
    yield command


def _steering(command: list[str]) -> list[str]:
    if not command or _HARMLESS_COMMAND.fullmatch(command[0]) or _HARMLESS_CALL.fullmatch(" ".join(command)):
        return []
    name, named = command[0], 3 if command[:2] == ["list", "APPEND"] else 2
    head, rest = command[:named], command[named:]
    if name in ("target_sources", "target_link_libraries"):
        is_harmless = _is_own_source if name == "target_sources" else _SYSTEM_LIBRARY.fullmatch
        kept = [word for word in rest if not is_harmless(word)]
        return [] if _SCOPES.issuperset(kept) else head + kept
    is_list = (name == "set" or named == 3) and not re.search(r"^(CMAKE|CTEST)_|FLAGS", head[-1])
    if is_list or name in ("add_library", "add_executable"):
        kept = [word for word in rest if not _is_own_source(word)]
        return [] if named == 3 and not kept else head + kept
    return command


def _make_lines(text: str) -> Iterator[str]:
    for line in text.replace("\\\n", " ").split("\n"):
        if (found := _ASSIGNMENT.fullmatch(line)) and not re.search(
            "TEST|LOG_|FLAGS|SHELL|^(CC|CXX)$", found[1]
        ):
            kept = [x for x in found[3].split() if not (_is_own_source(x) or _SYSTEM_LIBRARY.fullmatch(x))]
            if kept or found[2] != "+=":
                yield " ".join([found[1], found[2], *kept])
        elif line.strip() and not line.lstrip(" ").startswith("#"):
            yield line.rstrip()


def with_registered(before: bytes, fixed: bytes, tests: Iterable[str]) -> bytes:
    """`before`, with those edits of `fixed` that name one of the files `tests`."""
    stems = "|".join(re.escape(project.stem(path)) for path in tests)
    named = re.compile(rf"(?<![^\W_])({stems})(?![^\W_])")
    old, new = before.splitlines(keepends=True), fixed.splitlines(keepends=True)
    lines: list[bytes] = []
    for _, start, end, new_start, new_end in difflib.SequenceMatcher(None, old, new, False).get_opcodes():
        edit = new[new_start:new_end]
        words = re.findall(r"[^\s()]+", b"".join(edit).decode(errors="surrogateescape"))
        names_a_test = stems and any(named.search(word) and not _is_own_source(word) for word in words)
        lines += edit if names_a_test else old[start:end]
    return b"".join(lines)
