"""Runs an R2E-Gym task's tests as its own `run_tests.sh` does, since its expected results came from that."""

import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from repairgym.languages.python import conventions
from repairgym.languages.python.project import Project
from repairgym.languages.python.pytest_runner import Pytest, watch_settings
from repairgym.languages.python.test_command import parse_command, pytest_options
from repairgym.languages.python.unittest_runner import canary_name, recorder_inputs, recording
from repairgym.languages.runner import Canary, Invocation, Request
from repairgym.patches.changes import Tree
from repairgym.patches.paths import REPO_ROOT
from repairgym.task import Recipe

SCRIPT = "run_tests.sh"


def runner_of_script(recipe: Recipe, files: Tree) -> Pytest | None:
    """`files` hold the script and the hidden tests. Returns None if it starts neither pytest nor unittest."""
    project = Project(files)
    lines = project.text(SCRIPT).replace("\\\n", " ").splitlines()
    if not (command := next(filter(None, (parse_command(line, project) for line in lines)), None)):
        return None
    # The interpreter and xvfb-run read some of the variables as they start.
    variables = (f"{name}={value}" for name, value in command.env.items())
    command = replace(command, launcher=("env", *variables, *command.launcher), env={})
    if command.kind == "pytest":
        return R2EGymPytest(recipe, files, command, tuple(pytest_options(command, project)))
    return R2EGymUnittest(recipe, files, command)


@dataclass(frozen=True, eq=False)
class R2EGymPytest(Pytest):
    def files_of(self, names: Iterable[str], hidden: Tree) -> list[str]:
        """Also the files whose tests are all imported or inherited, since the script runs their folder."""
        folders = tuple(f"{word.rstrip('/')}/" for word in self.command.arguments)
        named = [x for x in hidden if x.startswith(folders) and conventions.is_named_like_a_test(x)]
        return self.in_order(dict.fromkeys([*super().files_of(names, hidden), *named]))


@dataclass(frozen=True, eq=False)
class R2EGymUnittest(Pytest):
    """The script finds its own tests, and reports each by the last call that unittest makes for it."""

    def invocation(self, request: Request) -> Invocation:
        inputs = recorder_inputs(
            root=REPO_ROOT,
            places={},
            last_call=True,
            done=list(request.done),
            canary="".join(request.canary.ids),
            test_timeout=request.test_timeout,
            watch=watch_settings(request.watch),
        )
        words = [*self.command.launcher, *self.command.program, *self.command.arguments]
        return Invocation(f"{recording(request.folder)}exec {shlex.join(words)}", inputs)

    def canary(self, files: Sequence[str], token: str) -> Canary:
        return Canary((canary_name(token),))
