"""Reads how a C or C++ repository is built, and which of its files are tests."""

import posixpath
import re
from collections.abc import Iterator
from importlib import resources
from typing import Literal

from repairgym.languages.documents import read_text
from repairgym.patches.changes import Tree

C_SOURCES = (".c",)
CPP_SOURCES = (".cc", ".cpp", ".cxx", ".c++")
SOURCES = C_SOURCES + CPP_SOURCES
HEADERS = (".h", ".hh", ".hpp", ".hxx", ".inl", ".ipp", ".tcc")
MAKEFILES = ("GNUmakefile", "makefile", "Makefile")
BUILD = "/build"
"""The build folder lies outside the repository, so that patches and build products never mix."""
PRELOAD = "/usr/local/lib/note_return.so"
JOBS = 4
_FRAMEWORK = re.compile(r"(?i)(?<![^/])(googletest|googlemock|gtest|gmock|catch2?|doctest|unity|cmocka)/")
_TEST_FOLDER = re.compile(r"(?i)(?<![^/])(unit[_-]?)?test(s|ing|suite)?/")
_TEST_NAME = re.compile(r"(unit)?tests?|test[_-].*|.*[._-](unit)?tests?|.*[a-z]Tests?")

System = Literal["cmake", "autotools", "make"]


def in_sandbox_file(name: str) -> str:
    return (resources.files(__package__) / "in_sandbox" / name).read_text("utf-8")


def stem(path: str) -> str:
    return posixpath.splitext(posixpath.basename(path))[0]


def is_cmake(path: str) -> bool:
    return posixpath.basename(path) == "CMakeLists.txt" or path.endswith((".cmake", ".cmake.in"))


def cmake_texts(files: Tree) -> Iterator[str]:
    return (read_text(files, path) for path in files if is_cmake(path))


def system_of(files: Tree) -> System | None:
    """Detect the build system. Beside Autotools, CMake serves only if it registers tests."""
    has_automake = "Makefile.am" in files and ("configure.ac" in files or "configure.in" in files)
    if "CMakeLists.txt" in files:
        has_tests = any(re.search(r"(?i)\b(add_test|\w+_discover_tests)\s*\(", x) for x in cmake_texts(files))
        if has_tests or not has_automake:
            return "cmake"
    if has_automake:
        return "autotools"
    return "make" if any(name in files for name in (*MAKEFILES, "configure")) else None


def test_folder(path: str) -> str:
    """Give the outermost folder of tests, or of a test framework, that `path` lies in."""
    ends = [found.end() for pattern in (_TEST_FOLDER, _FRAMEWORK) if (found := pattern.search(path))]
    return path[: min(ends, default=0)]


def is_named_like_a_test(path: str) -> bool:
    is_framework = stem(path) in ("catch", "doctest") and path.endswith(HEADERS)
    return is_framework or bool(_TEST_NAME.fullmatch(stem(path)))


def is_test(path: str) -> bool:
    return bool(test_folder(path)) or is_named_like_a_test(path)


def own_files(files: Tree, suffixes: tuple[str, ...]) -> list[str]:
    return [path for path in files if path.endswith(suffixes) and not is_test(path)]


def lives_in_headers(files: Tree) -> bool:
    """Tell whether most code is in headers, so that nearly any fix has every test compiled again."""
    headers, sources = (
        sum(len(files[x].data) for x in own_files(files, kind)) for kind in (HEADERS, SOURCES)
    )
    return headers > 2 * sources
