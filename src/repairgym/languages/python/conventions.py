"""Which files of a Python project are tests, runner settings or build products."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from repairgym.languages.documents import read_ini, read_toml

BUILD_PRODUCTS = (
    *(
        "__pycache__/",
        "*.py[cod]",
        "*.so",
        "*.o",
        "*.egg-info/",
        "*.dist-info/",
        ".eggs/",
        "/build/",
        "/dist/",
    ),
    *(".pytest_cache/", ".mypy_cache/", ".ruff_cache/", ".hypothesis/", ".tox/", ".nox/", ".venv/"),
    *(".coverage", ".coverage.*", "htmlcov/", "*.orig", "*.rej"),
)
"""In the syntax of .gitignore."""

_HOOK_FILES = {"conftest.py", "pytest.ini", ".pytest.ini", "pytest.toml", ".pytest.toml"}
_START_UP_MODULES = {"sitecustomize", "usercustomize"}
_SHARED_SETTINGS = {"setup.cfg": "tool:pytest", "tox.ini": "pytest", "pyproject.toml": "tool"}


def is_hook(path: str) -> bool:
    """Whether the runner or the interpreter obeys this file without any test importing it."""
    parts = PurePosixPath(path).parts
    names = {part.partition(".")[0] for part in parts}
    return (
        parts[-1] in _HOOK_FILES
        or bool(names & _START_UP_MODULES)
        # Bytecode can stand in for any source file, and metadata can name a plugin.
        or path.endswith((".pth", ".pyc"))
        or any(part.lower().endswith((".dist-info", ".egg-info")) for part in parts)
    )


def in_test_folder(path: str) -> bool:
    return bool({"test", "tests"} & set(PurePosixPath(path).parts[:-1]))


def is_named_like_a_test(path: str) -> bool:
    return bool(re.fullmatch(r"(tests?|test_.*|.*_test)\.py", path.rpartition("/")[2]))


def is_test(path: str) -> bool:
    return in_test_folder(path) or is_named_like_a_test(path)


def test_folders(files: Iterable[str], hidden_tests: Iterable[str]) -> tuple[str, ...]:
    """Those that hold tests, each with a final slash. A package's own `test` module is source."""
    tests = (*filter(is_named_like_a_test, files), *hidden_tests)
    found = {path[: at.end()] for path in tests for at in re.finditer(r"(?<![^/])tests?/", path)}
    return tuple(found | {"test/", "tests/"})


def is_doctest_in_source(test_id: str) -> bool:
    """Such a test is named by its module's dotted path."""
    path, _, name = test_id.partition("::")
    module = PurePosixPath(path).with_suffix("").parts if path.endswith(".py") else ()
    return bool(re.fullmatch(r"[\w.]+", name)) and name.partition(".")[0] in module and not is_test(path)


def holds_runner_settings(path: str) -> bool:
    return PurePosixPath(path).name in _SHARED_SETTINGS


def runner_settings(path: str, data: bytes) -> object:
    """The part of a shared settings file that pytest reads. An unreadable file equals only itself."""
    section = _SHARED_SETTINGS[PurePosixPath(path).name]
    try:
        text = data.decode()
    except UnicodeDecodeError:
        return data
    is_toml = path.endswith(".toml")
    if (settings := read_toml(text) if is_toml else read_ini(text, strict=True)) is None:
        return data
    found = settings.get(section, {})
    if is_toml:
        return found.get("pytest") if isinstance(found, dict) else data
    # pytest's own parser differs in corners, so any other mention of it counts too.
    headers = [line for line in text.splitlines() if line.lstrip().startswith("[") and "pytest" in line]
    return (found, headers) if section in settings else headers or None


def is_generated(path: str) -> bool:
    """Whether installing or compiling rewrites this file, even where a release ships it."""
    return any(part == "__pycache__" or part.endswith(".egg-info") for part in path.split("/"))
