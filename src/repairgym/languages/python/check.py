"""The check of a finished build: import the project, collect some of its tests, and read its metadata."""

import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import Distribution
from os import PathLike
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from repairgym.languages.python.pytest_runner import Pytest
from repairgym.languages.python.requirements import TEST_NAMES
from repairgym.languages.runner import Invocation, Request, TestRunner

_IMPORT = """
import importlib, os, sys, traceback
for name in sys.argv[1:]:
    print("\\0" + name, flush=True)
    try:
        module = importlib.import_module(name)
        print("\\1" + os.path.realpath(getattr(module, "__file__", None) or list(module.__path__)[0]))
    except BaseException:
        traceback.print_exc(file=sys.stdout)
"""
METADATA_COMMAND = r"""
site=$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
{ grep -ls 'file://' "$site"/*.dist-info/direct_url.json | sed 's/direct_url.json$/METADATA/'
  cat "$site"/*.egg-link 2>/dev/null | grep ^/ |
    while read -r folder; do ls "$folder"/*.egg-info/requires.txt; done
} 2>/dev/null | while read -r file; do printf '\0%s\n' "${file##*/}"; head -c 100000 "$file"; done"""
"""Prints the metadata of each package that was installed from the repository."""
FROM_INDEX_COMMAND = r"""
cd "$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')" &&
for folder in *.dist-info; do grep -qs 'file://' "$folder/direct_url.json" || echo "${folder%%-*}"; done"""
"""Prints the name of each package that was installed from anywhere else."""


@dataclass(frozen=True)
class Findings:
    """What the check saw."""

    import_errors: Mapping[str, str]
    """The traceback for each of the project's modules that does not come from the repository."""
    broken_optionals: Mapping[str, str]
    """The traceback for each optional module that is installed but cannot be imported."""
    collection: str
    """What pytest printed while it collected the sample."""
    collects: bool
    """Whether any test was collected or skipped. It is true where there was nothing to collect."""
    unmet: Sequence[str]
    """The requirements in the project's metadata that the lock does not satisfy."""
    unmet_for_tests: Sequence[str]
    uninstallable: Mapping[str, str]
    """The installer's output for each optional requirement that the build went on without."""
    copies: Sequence[str] = ()
    """The repository's own packages that were installed from an index."""

    @property
    def problem(self) -> str:
        """Say why no test could run in this image, or give an empty string."""
        if self.copies:
            return f"{self.copies[0]} is installed from an index, and not from the repository."
        for module, error in self.import_errors.items():
            return f"`import {module}` fails:\n{error[-2000:]}"
        return "" if self.collects else f"No test can be collected:\n{self.collection[-3000:].strip()}"


def import_command(modules: Iterable[str]) -> str:
    """Import from outside the repository, as a test's subprocess would."""
    return f"cd / && python -W ignore -c {shlex.quote(_IMPORT)} {shlex.join(modules)}"


def import_errors(output: str, root: str) -> dict[str, str]:
    """Read what `import_command` printed. A module must come from under `root`."""
    errors = {}
    for section in output.split("\0")[1:]:
        module, _, said = section.partition("\n")
        _, imported, place = said.rpartition("\1")
        if not imported:
            errors[module] = said.strip() or "The interpreter crashed."
        elif not place.startswith(root):
            errors[module] = f"It comes from {place.strip()}, and not from the repository."
    return errors


def collecting(runner: TestRunner, folder: str, files: Sequence[str]) -> Invocation | None:
    """Give the way to collect `files` under the project's own options, or None if pytest cannot load them."""
    if not (files and isinstance(runner, Pytest)) or runner.command.kind == "django":
        return None
    request = Request(folder, runner.recipe.test_args or (), ["--collect-only", "-rs", *files])
    return Pytest.invocation(runner, request)


def collects(exit_code: int, output: str) -> bool:
    """Whether pytest found a test. How it lists them depends on the project's own verbosity."""
    listed = re.search(
        r"(?m)^[^\s:]+(::\S|\.py: \d+$)|^\s*<(Function|TestCaseFunction)|\b[1-9]\d* skipped", output
    )
    return exit_code in (0, 5) or bool(listed)


def unmet_requirements(metadata: str, locked: Iterable[str], python: str) -> tuple[list[str], list[str]]:
    """List what `METADATA_COMMAND`'s output requires beyond `locked`: for the project, and for its tests."""
    versions = {canonicalize_name(name): at for name, _, at in (x.partition("==") for x in locked)}
    machine = {"python_version": python, "python_full_version": f"{python}.99", "sys_platform": "linux"}
    machine |= {"platform_system": "Linux", "platform_python_implementation": "CPython"}
    own: list[str] = []
    for_tests: list[str] = []
    for section in metadata.split("\0")[1:]:
        for line in _Metadata(*section.split("\n", 1)).requires or ():
            try:
                requirement = Requirement(line)
                marker, requirement.marker = requirement.marker, None
                extras = [
                    x for x in ("", *TEST_NAMES) if not marker or marker.evaluate(machine | {"extra": x})
                ]
            except (InvalidRequirement, ValueError):
                continue
            version = versions.get(canonicalize_name(requirement.name))
            if extras and not (version and requirement.specifier.contains(version, prereleases=True)):
                (for_tests if extras[0] else own).append(str(requirement))
    return own, for_tests


class _Metadata(Distribution):
    """One file of a package's metadata, in either of the formats that the standard library reads."""

    def __init__(self, filename: str, text: str) -> None:
        self._files = {"METADATA": "Name: project\n", filename: text}

    def read_text(self, filename: str) -> str | None:
        return self._files.get(filename)

    def locate_file(self, path: str | PathLike[str]) -> Any:
        raise FileNotFoundError(path)
