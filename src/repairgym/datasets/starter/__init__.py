"""The starter tasks: real bugs and vulnerabilities that maintainers fixed between two source releases.

Each TOML file here covers one pair of releases and holds only hashes, line ranges and issue statements.
The code, the fix and the tests come from the releases when a task is built.
"""

import tomllib
from importlib import resources
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from repairgym.task import Recipe, ReleaseFix, Splice, Task


class _Table(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class _Release(_Table):
    version: str
    sha256: str = Field(pattern=r"^[0-9a-f]{64}$")

    def source(self, package: str) -> str:
        return f"pypi:{package}=={self.version}#sha256={self.sha256}"


class _Bug(_Table):
    instance_id: str
    problem_statement: str
    fix: tuple[Splice, ...]
    tests: tuple[Splice, ...]
    test_files: tuple[str, ...]
    failing: int
    security_tests: tuple[str, ...] = ()
    recipe: Recipe | None = None


class _ReleasePair(_Table):
    format: Literal[1]
    package: str
    repo: str
    old: _Release
    new: _Release
    tasks: tuple[_Bug, ...]


def starter_tasks() -> list[Task]:
    """Every starter task, in the order of the file names."""
    files = sorted(resources.files(__name__).iterdir(), key=lambda file: file.name)
    pairs = [
        _ReleasePair.model_validate(tomllib.loads(file.read_text(encoding="utf-8")))
        for file in files
        if file.name.endswith(".toml")
    ]
    return [_task(pair, bug) for pair in pairs for bug in pair.tasks]


def _task(pair: _ReleasePair, bug: _Bug) -> Task:
    return Task(
        instance_id=bug.instance_id,
        repo=pair.repo,
        problem_statement=bug.problem_statement,
        security_tests=bug.security_tests,
        recipe=bug.recipe,
        source=pair.old.source(pair.package),
        release_fix=ReleaseFix(
            source=pair.new.source(pair.package),
            fix=bug.fix,
            tests=bug.tests,
            test_files=bug.test_files,
            failing=bug.failing,
        ),
    )
