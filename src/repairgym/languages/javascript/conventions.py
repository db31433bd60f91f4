"""Which files of a Node project are tests, and which steer them."""

import posixpath
import re
from collections.abc import Iterable, Iterator

from repairgym.languages.javascript import manifest
from repairgym.languages.javascript.scripts import TestScript, script_of
from repairgym.patches.changes import Tree

JAVASCRIPT, TYPESCRIPT = (".js", ".mjs", ".cjs", ".jsx"), (".ts", ".mts", ".cts", ".tsx")
CODE = (*JAVASCRIPT, *TYPESCRIPT)
TEST_FOLDER = re.compile(r"(?<![^/])(tests?|__(tests?|fixtures|mocks|snapshots)__)/|^spec/")
DEFINES_TESTS = r"""(^|[^.\w])(x?describe|it|test|suite|context|specify|tape)(\.\w+)*\s*[(`]|node:test"""
"""This and the patterns below are also read by Node."""
_SUFFIX = r"\.[cm]?[jt]sx?"
_NAMED = rf"(.*/)?(tests?|test[_-][^/]*|[^/]*[._-](tests?|spec)){_SUFFIX}"
_USUAL_FILES = {
    "node": rf"(?!.*\.d\.ts$)({_NAMED}|(.*/)?test/.*{_SUFFIX})",
    "jest": rf"(.*/)?__tests__/.*{_SUFFIX}|(.*[./])?(test|spec){_SUFFIX}",
    "vitest": rf".*\.(test|spec){_SUFFIX}",
    "mocha": rf"{_NAMED}|test/.*{_SUFFIX}",
    "tape": rf"{_NAMED}|tests?/[^/]*{_SUFFIX}",
}
_RUNNER_CONFIG = re.compile(
    r"(jest|vitest)([.-][\w.-]+)?[.-](config|setup|workspace|projects)\b.*|\.mocharc\b.*|mocha\.opts"
    r"|vite\.config\..*"
)
_OTHER_HOOK = re.compile(
    r"\.babelrc.*|babel\.config\..*|\.swcrc|node\.config\.json|.*\.(snap|snapshot|tsbuildinfo)"
    r"|\.(npm|yarn)rc(\.yml)?"
)
_LOADED = re.compile(
    r"\b(?:setup\w+|global(?:Setup|Teardown)|test(?:Environment|Runner|Sequencer)|snapshot\w+|resolver"
    r"""|require|import|file)["']?\s*:\s*(\[[^\]]{0,2000}|(?:\s*- .*)+|["'][^"']*|\S*)"""
    r"|(?:--require|--file|-r)[ =](\S+)"
)
"""A setting's value in JavaScript, JSON or YAML, or an option's in mocha.opts."""
_PACKAGE_SETTINGS = ("name", "jest", "mocha", "vitest", "babel")
"""`name` is among them because a package can import itself by it, in place of the assertions' library."""


def is_named_like_a_test(path: str) -> bool:
    return bool(re.fullmatch(_NAMED, path))


def is_test(path: str) -> bool:
    return bool(TEST_FOLDER.search(path)) or is_named_like_a_test(path) or ".test-d." in path


def may_define_tests(path: str) -> bool:
    is_data = re.search(r"(?<![^/])_*(fixtures?|mocks|node_modules)_*/|[.-]d\.[cm]?ts$", path)
    return path.endswith(CODE) and is_test(path) and not is_data


def defines_tests(files: Tree, path: str) -> bool:
    return may_define_tests(path) and bool(re.search(DEFINES_TESTS, manifest.text(files, path), re.MULTILINE))


def is_hook(path: str) -> bool:
    *folders, name = path.split("/")
    in_a_hook_folder = not {"node_modules", "__mocks__", "__snapshots__"}.isdisjoint((*folders, name))
    return in_a_hook_folder or bool(_RUNNER_CONFIG.fullmatch(name) or _OTHER_HOOK.fullmatch(name))


def runner_settings(path: str, data: bytes) -> object:
    settings = manifest.parse(data.decode("utf-8-sig", "replace")) if data else {}
    if settings is None:
        return data
    if not manifest.is_tsconfig(path):
        return script_of(settings), [settings.get(key) for key in _PACKAGE_SETTINGS]
    options = settings.get("compilerOptions")
    if isinstance(options, dict):  # A fix may need a newer built-in.
        settings["compilerOptions"] = {x: y for x, y in options.items() if x not in ("lib", "target")}
    return bool(data), settings


def set_up_files(files: Tree, script: TestScript) -> Iterator[str]:
    """What the script and the runner's settings load before the tests."""
    package = manifest.package(files)
    named = list(_existing(files, (x.rpartition("=")[2] for x in (*script.options, *script.node_options))))
    configs = [x for x in files if _RUNNER_CONFIG.fullmatch(posixpath.basename(x)) or x in named]
    texts = {path: manifest.text(files, path) for path in configs}
    texts["package.json"] = repr([package.get("jest"), package.get("mocha")])
    yield from (path for path in named if path != "package.json")
    for path, text in texts.items():
        values = " ".join(map("".join, _LOADED.findall(text))).replace("<rootDir>", ".")
        words = re.findall(r"[\w@./-]+", values)
        yield from _existing(files, [*words, *(posixpath.join(posixpath.dirname(path), x) for x in words)])


def _existing(files: Tree, words: Iterable[str]) -> Iterator[str]:
    """As `require` would find them."""
    endings = ("", *CODE, "/index.js", "/index.ts")
    return (x for word in words for ending in endings if (x := posixpath.normpath(word) + ending) in files)


def files_pattern(script: TestScript) -> str:
    """For the files that the script runs. Jest and Vitest take filters, and find the files themselves."""
    if not script.patterns or script.runner in ("jest", "vitest"):
        return f"^({_USUAL_FILES[script.runner]})$"
    globs = (_glob(posixpath.normpath(pattern)) for pattern in script.patterns)
    return rf"^(?=.*{_SUFFIX}$)(?!.*\.d\.ts$)({'|'.join(globs)})(/.*|{_SUFFIX})?$"


def _glob(pattern: str) -> str:
    def translated(match: re.Match[str]) -> str:
        if choices := match[1] or match[2]:
            return f"({'|'.join(map(_glob, re.split('[,|]', choices)))})"
        wild = {"**/": "(.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
        return wild.get(match[0]) or re.sub(r"[]\[\\^$.+(){}|]", r"\\\g<0>", match[0])

    return ".*" if pattern == "." else re.sub(r"\{([^{}]+)\}|[@+]\(([^()]+)\)|\*\*/?|.", translated, pattern)
