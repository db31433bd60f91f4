"""The interpreters and requirements that a project's tox settings name."""

import re
import shlex
from itertools import islice, product

from repairgym.languages.python.project import Project, lines, parse_ini, table

_MOST_EXPANSIONS = 1000
_DEEPEST_DEFAULT = 3
_CONDITION = re.compile(r"([\w{}.!, -]+):\s+(.*)")
_REFERENCE = re.compile(r"\{\[([^\]]+)\](\w+)\}")


class Tox:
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
        """The lines of `name` that hold in the plain environment of this interpreter."""
        if found := lines(table(self._toml, "env_run_base").get(name)):
            return found
        return [line for line in self._ini_lines(name, python) if "{" not in line]

    def commands(self, python: str) -> list[str]:
        """The shell lines of that environment, without the words that only tox could fill in."""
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
    """Substitutions take their defaults. What stays unknown gets a `$`, as a shell's variable has."""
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
    """`py3{8,9}-x, docs` gives py38-x, py39-x and docs."""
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
