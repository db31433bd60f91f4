"""Reads a Python project's files, tox's settings included. None is run, and a malformed one is ignored."""

import ast
import re
import shlex
import warnings
from collections.abc import Mapping
from functools import cached_property
from itertools import islice, product

from packaging.utils import canonicalize_name

from repairgym.languages.documents import read_ini, read_toml
from repairgym.patches.changes import Tree

_LONGEST_LIST = 10_000
_BUILD_SCRIPT = re.compile(r"(.*/)?setup(_package)?\.py|\w*(setup|build)\w*\.py|(.*/)?_\w*build\w*/\w+\.py")
_AUXILIARY = re.compile(
    r"(?i)(^|/)(\..*|docs?(_\w+)?|(\w+[-_])?(examples?|samples?|bench(marks?)?|tests?)|test(ing|data|[-_].*)"
    r"|demos?|tutorials?|templates?|fixtures|scripts|tools|ci|node_modules|third_?party|_?vendor(ed)?)/"
)

_MOST_EXPANSIONS = 1000
_DEEPEST_DEFAULT = 3
_CONDITION = re.compile(r"([\w{}.!, -]+):\s+(.*)")
_REFERENCE = re.compile(r"\{\[([^\]]+)\](\w+)\}")


def is_auxiliary(path: str) -> bool:
    """Tell whether a file lies among documents, examples, tests or tools, and so is in no package."""
    return bool(_AUXILIARY.search(path))


def table(value: object, *keys: str) -> dict[str, object]:
    """Give the mapping at `keys` in `value`, or an empty one."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return {k: v for k, v in value.items() if isinstance(k, str)} if isinstance(value, dict) else {}


def lines(value: object) -> list[str]:
    """Give the strings of a list, or the lines of a string, without blanks and comments."""
    items = value.splitlines() if isinstance(value, str) else value if isinstance(value, list) else []
    stripped = (re.sub(r"(^|\s)#.*", "", item).strip() for item in items if isinstance(item, str))
    return list(filter(None, stripped))


class Project:
    """One folder of a repository, which may hold a package. Its paths start at that folder."""

    def __init__(self, files: Tree, folder: str = "") -> None:
        start = f"{folder}/"
        self.files = {x[len(start) :]: files[x] for x in files if x.startswith(start)} if folder else files
        self.folder = folder
        self.siblings: Mapping[str, Project] = {}
        """The repository's other packages, by name. None of them may come from an index."""

    @property
    def path(self) -> str:
        """The project as a requirement, from the repository's root."""
        return f"./{self.folder}" if self.folder else "."

    def text(self, *paths: str) -> str:
        found = (self.files[path].data for path in paths if path in self.files)
        return "\n".join(data.decode("utf-8-sig", "replace") for data in found).replace("\r\n", "\n")

    def toml(self, path: str) -> dict[str, object]:
        return read_toml(self.text(path)) or {}

    @cached_property
    def pyproject(self) -> dict[str, object]:
        return self.toml("pyproject.toml")

    @cached_property
    def setup_cfg(self) -> dict[str, dict[str, str]]:
        return parse_ini(self.text("setup.cfg"))

    @cached_property
    def setup_py(self) -> dict[str, object]:
        """The arguments of `setup()`. Whatever only running it could tell is None."""
        try:
            with warnings.catch_warnings(action="ignore"):
                return _setup_arguments(ast.parse(self.text("setup.py")))
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return {}

    def option(self, name: str) -> list[str]:
        """Read a list that setuptools takes from setup.py or setup.cfg."""
        return lines(self.setup_py.get(name)) or lines(table(self.setup_cfg, "options").get(name))

    @cached_property
    def name(self) -> str:
        places = (
            table(self.pyproject, "project"),
            table(self.pyproject, "tool", "poetry"),
            table(self.setup_cfg, "metadata"),
            self.setup_py,
            {"name": table(self.pyproject, "tool", "flit", "metadata").get("module")},
        )
        return next((canonicalize_name(x) for place in places for x in lines(place.get("name"))), "")

    @cached_property
    def build_scripts(self) -> str:
        """The text of setup.py and of the scripts that it may load, wherever they lie."""
        return self.text(*(x for x in self.files if _BUILD_SCRIPT.fullmatch(x) and not is_auxiliary(x)))

    @property
    def installable(self) -> bool:
        if table(self.pyproject, "tool", "poetry").get("package-mode") is False:
            return False
        if table(self.pyproject, "tool", "uv").get("package") is False:
            return False
        return "setup.py" in self.files or bool({"project", "build-system"} & self.pyproject.keys())

    @property
    def backend(self) -> str:
        return next(iter(lines(table(self.pyproject, "build-system").get("build-backend"))), "setuptools")

    @property
    def build_requirements(self) -> list[str]:
        added = re.findall(r"setup_requires(?:\.extend\(|\.append\(| \+= )(.*)", self.text("setup.py"))
        return [
            *lines(table(self.pyproject, "build-system").get("requires")),
            *self.option("setup_requires"),
            *re.findall(r"""["']([A-Za-z][\w.<>=!~, -]*)["']""", " ".join(added)),
        ]

    @cached_property
    def extras(self) -> dict[str, object]:
        return (
            table(self.setup_py, "extras_require")
            | table(self.setup_cfg, "options.extras_require")
            | table(self.setup_cfg, "extras")  # pbr's.
            | table(self.pyproject, "tool", "flit", "metadata", "requires-extra")
            | dict.fromkeys(table(self.pyproject, "tool", "poetry", "extras"))
            | table(self.pyproject, "project", "optional-dependencies")
        )


def parse_ini(text: str) -> dict[str, dict[str, str]]:
    return read_ini(text, strict=False) or {}


def _setup_arguments(module: ast.Module) -> dict[str, object]:
    names: dict[str, object] = {}
    arguments: dict[str, object] = {}
    nodes = (node for node in ast.walk(module) if isinstance(node, ast.Assign | ast.Call))
    for node in sorted(nodes, key=lambda node: node.lineno):
        match node:
            case ast.Assign([ast.Name(name)], value):
                # Later assignments are mostly for other platforms and interpreters.
                names.setdefault(name, _value(value, names))
            case ast.Call(ast.Name("setup") | ast.Attribute(attr="setup")):
                arguments |= _keywords(node, names)
    return arguments


def _keywords(call: ast.Call, names: dict[str, object]) -> dict[str, object]:
    found: dict[str, object] = {}
    for keyword in call.keywords:
        value = _value(keyword.value, names)
        found |= {keyword.arg: value} if keyword.arg else table(value)
    return found


def _value(node: ast.expr | None, names: dict[str, object]) -> object:
    match node:
        case ast.Constant(value):
            return value
        case ast.Name(name):
            return names.get(name)
        case ast.List(items) | ast.Tuple(items):
            return [_value(item, names) for item in items]
        case ast.Dict(keys, values):
            pairs = zip(keys, values, strict=True)
            return {key.value: _value(x, names) for key, x in pairs if isinstance(key, ast.Constant)}
        case ast.Call(ast.Name("dict")):
            return _keywords(node, names)
        case ast.BinOp(left, ast.Add(), right):
            first, second = _value(left, names), _value(right, names)
            if isinstance(first, list) and isinstance(second, list):
                return (first + second)[:_LONGEST_LIST]
            # What is added to a list is mostly for other platforms.
            return first if isinstance(first, list) else _name_before_version(first)
        case (
            ast.Call(ast.Attribute(ast.Constant(start), "format"))
            | ast.BinOp(ast.Constant(start), ast.Mod())
            | ast.JoinedStr([ast.Constant(start), *_])
        ):
            return _name_before_version(start)
    return None


def _name_before_version(text: object) -> str | None:
    """Give `numpy` for a requirement such as `numpy>={}`, whose least version is computed."""
    found = re.fullmatch(r"([\w.-]+) ?>= ?(\{\w*\}|%s)?", text) if isinstance(text, str) else None
    return found[1] if found else None


class Tox:
    """Reads the interpreters, requirements and commands that a project's tox settings name."""

    def __init__(self, project: Project) -> None:
        embedded = table(project.pyproject, "tool", "tox")
        self._sections = (
            parse_ini(project.text("tox.ini"))
            or parse_ini(str(embedded.get("legacy_tox_ini", "")))
            or project.setup_cfg
        )
        self._toml = project.toml("tox.toml") or embedded

    def interpreters(self) -> set[str]:
        core = table(self._sections, "tox") | table(self._sections, "tox:tox") | self._toml
        listed = ",".join(lines(core.get("envlist") or core.get("env_list")))
        factors = (factor for name in _expand(listed) for factor in name.split("-"))
        return {f"3.{found[1]}" for x in factors if (found := re.fullmatch(r"(?:py3\.?|3\.)(\d+)", x))}

    def setting(self, name: str, python: str) -> list[str]:
        """Give the lines of `name` that hold in the plain environment of this interpreter."""
        if found := lines(table(self._toml, "env_run_base").get(name)):
            return found
        return [line for line in self._ini_lines(name, python) if "{" not in line]

    def commands(self, python: str) -> list[str]:
        """Give the shell lines of that environment, without the words that only tox could fill in."""
        listed = table(self._toml, "env_run_base").get("commands")
        if isinstance(listed, list):
            found = [shlex.join(lines(command)) for command in listed]
        else:
            found = "\n".join(self._ini_lines("commands", python)).replace("\\\n", " ").split("\n")
        return [_filled_in(line).removeprefix("- ").strip() for line in found]

    def _ini_lines(self, name: str, python: str) -> list[str]:
        factors = {
            "py",
            "py3",
            python,
            f"py{python}",
            f"py{python.replace('.', '')}",
            "test",
            "tests",
            "linux",
        }
        own = [x for x in self._sections if x.startswith("testenv:") and _holds(x[8:], factors)]
        section = next((x for x in own if name in self._sections[x]), "testenv")
        return self._lines(section, name, factors, set())

    def _lines(self, section: str, name: str, factors: set[str], seen: set[tuple[str, str]]) -> list[str]:
        if (section, name) in seen:
            return []
        seen.add((section, name))
        found = []
        for line in lines(table(self._sections, section).get(name)):
            if conditional := _CONDITION.fullmatch(line):
                if not _holds(conditional[1], factors):
                    continue
                line = conditional[2]
            if reference := _REFERENCE.fullmatch(line):
                found += self._lines(reference[1], reference[2], factors, seen)
            else:
                found.append(re.sub(r"\{tox(inidir|_root)\}", ".", line.replace("{/}", "/")))
        return found


def _filled_in(line: str) -> str:
    """Replace substitutions with their defaults. What stays unknown gets a `$`, as a shell's variable."""
    line = re.sub(r"\{env_?python\}", "python", line)
    line = re.sub(r"\{env_?bin_?dir\}/|(?<!\S)\[\](?!\S)", "", line)
    for _ in range(_DEEPEST_DEFAULT):
        line = re.sub(r"\{(?:posargs|env:\w+(?=:))(?::([^{}]*))?\}", r"\1", line)
    return re.sub(r"\{[^{}]*\}", "$UNKNOWN", line)


def _holds(condition: str, factors: set[str]) -> bool:
    return any(
        all((factor.lstrip("!") in factors) != factor.startswith("!") for factor in choice.split("-"))
        for choice in _expand(condition)
    )


def _expand(names: str) -> list[str]:
    """Expand generative names, so that `py3{8,9}-x, docs` gives py38-x, py39-x and docs."""
    expanded: list[str] = []
    for name in re.findall(r"(?:\{[^{}]*\}|[^,{}])+", re.sub(r"\s", "", names)):
        parts = re.split(r"\{([^{}]*)\}", name)
        choices = [_choices(part) if index % 2 else [part] for index, part in enumerate(parts)]
        expanded += map("".join, islice(product(*choices), _MOST_EXPANSIONS))
    return expanded


def _choices(group: str) -> list[str]:
    if span := re.fullmatch(r"(\d{1,2})-(\d{1,2})", group):
        return [str(number) for number in range(int(span[1]), int(span[2]) + 1)]
    return group.split(",")
