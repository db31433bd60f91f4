"""The interpreters and requirements that a project's tox settings name."""

import re
from itertools import islice, product

from repairgym.languages.python.project import Project, lines, parse_ini, table

_MOST_EXPANSIONS = 1000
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
            elif "{" not in (line := re.sub(r"\{tox(inidir|_root)\}", ".", line.replace("{/}", "/"))):
                found.append(line)
        return found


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
