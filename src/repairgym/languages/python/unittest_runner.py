"""Runs tests through a project's own command, where that ends in unittest's runner.

Django's command does, as do the scripts of some R2E-Gym tasks. `in_sandbox/unittest_recorder.py` records the
results, under the ids that pytest would give.
"""

import json
import posixpath
import re
import shlex
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from repairgym.languages.python import conventions
from repairgym.languages.python.project import Project
from repairgym.languages.python.pytest_runner import (
    WATCHING_PROGRAMS,
    Pytest,
    in_sandbox_file,
    watch_settings,
)
from repairgym.languages.python.test_command import (
    find_test_command,
    parse_command,
    pytest_options,
    script_source,
)
from repairgym.languages.runner import RESULTS, Canary, Invocation, Request, TestRunner, split_at_flags
from repairgym.patches.changes import REPO_ROOT, Tree
from repairgym.task import Recipe

_READS_ARGUMENTS = re.compile(r"argv|argparse|optparse|unittest\.main|execute_from_command_line")
_IMPORTS_PYTEST = re.compile(rb"^(import|from) pytest\b", re.MULTILINE)
_PYTESTS_OWN = re.compile(rb"^((async )?def test|class Test\w*(\((object)?\))?:)", re.MULTILINE)
_SUBCLASS = re.compile(rb"^class \w+\((?!(object)?\))", re.MULTILINE)
_PYTEST_HABIT = re.compile(r"-[xsqvl]+|-r\w+|--(tb|color|capture|maxfail)=.*|--no-header|--disable-warnings")

SCRIPT = "run_tests.sh"


def python_runner(recipe: Recipe, files: Tree) -> Pytest:
    """Choose the runner by the snapshot alone, so that no patch has a say in how its tests are run."""
    project = Project(files)
    named = re.search(r"\bpython[ =]+(3\.\d+)", " ".join(recipe.toolchain or ()))
    command = find_test_command(project, named[1] if named else "3")
    if command.kind == "pytest":
        return Pytest(recipe, files, command, tuple(pytest_options(command, project)))
    if command.kind == "django":
        is_pytests = any(re.match(r"(?i)pytest[-_]django\b", x) for x in recipe.dependencies or ())
    else:
        is_pytests = bool(_without_pytest_settings(recipe.test_args or ()))
    return Pytest(recipe, files) if is_pytests else Unittest(recipe, files, command)


def recorder_inputs(**request: object) -> dict[str, bytes]:
    """Give the files of the folder that `recording` names. The recorder describes the request."""
    return {
        "sitecustomize.py": in_sandbox_file("unittest_recorder.py"),
        "must_fail.py": in_sandbox_file("must_fail.py"),
        **{name: in_sandbox_file(name) for name in WATCHING_PROGRAMS},
        "request.json": json.dumps(request).encode(),
        RESULTS: b"",
    }


def canary_name(token: str) -> str:
    """Give the name of the test that must fail, which the recorder adds to the run."""
    return f"test_{token} (tests.Tests)"


def recording(folder: str) -> str:
    """Give the shell line after which unittest's results are recorded in `folder`."""
    return f"export REPAIRGYM_RECORD=1 PYTHONPATH={folder}${{PYTHONPATH:+:$PYTHONPATH}}\n"


@dataclass(frozen=True, eq=False)
class Unittest(Pytest):
    """Runs the project's command, but leaves tracing and tests in pytest's style to pytest."""

    runs_pytest_directly = False

    def typed_command(self, file: str) -> str:
        if self._needs_pytest([file]):
            return super().typed_command(file)
        labels = [label] if file and (label := self.label(file)) else []
        variables = dict(self.command.env)
        if self.command.kind == "unittest" and self._import_root:
            variables["PYTHONPATH"] = posixpath.join(REPO_ROOT, self._import_root)
        line = [
            *(f"{name}={shlex.quote(x)}" for name, x in variables.items()),
            shlex.join(self._words(labels)),
        ]
        folder = self.command.folder
        return " ".join(line if folder == "." else [f"cd {shlex.quote(folder)} &&", *line])

    def invocation(self, request: Request) -> Invocation:
        targets, flags = split_at_flags(request.targets or ())
        flags = [x for x in flags if not _PYTEST_HABIT.fullmatch(x)]
        # What follows flags that take no value is a target too.
        more, flags = split_at_flags(flags)
        targets = [_from_root(x) for x in (*targets, *more) if not x.isdigit()] or list(request.files)
        if request.command or self._needs_pytest(targets):
            return super().invocation(request)
        labels = [self.label(target) for target in targets]
        labels = labels if all(labels) else []
        inputs = recorder_inputs(
            root=REPO_ROOT,
            places=dict(zip(labels, targets, strict=False)),
            filter=not self._takes_labels,
            walk_packages=self.command.kind != "django",
            only=list(request.only),
            done=list(request.done),
            canary="".join(request.canary.ids),
            test_timeout=request.test_timeout,
            unlisted_seconds=request.unlisted_seconds,
            watch=watch_settings(request.watch),
        )
        words = [*self._words(labels), *_without_pytest_settings(request.args), *flags]
        return Invocation(f"{self._set_up(request.folder)}exec {shlex.join(words)}", inputs)

    def canary(self, files: Sequence[str], token: str) -> Canary:
        if self._needs_pytest(files):
            return super().canary(files, token)
        return Canary((canary_name(token),))

    def protected_files(self, names: Iterable[str], hidden: Tree) -> list[str]:
        """Protect the test script too, and Django's settings if they are made for the tests."""
        module = self.command.option("--settings") or self.command.env.get("DJANGO_SETTINGS_MODULE", "")
        settings = (
            posixpath.join(self._import_root, module.replace(".", "/") + ".py") if "test" in module else ""
        )
        own = [path for path in (self.command.script, settings) if path in self.tree]
        return [*super().protected_files(names, hidden), *own]

    def fallback(self) -> TestRunner:
        return self.plain()

    def label(self, target: str) -> str:
        """Give the dotted name for a file, a folder or an id. It is empty for a folder with every test."""
        path, *inner = target.split("::")
        root = self._import_root
        if f"{root}/".startswith(f"{path}/") or path == ".":
            return ""
        if root and path.startswith(f"{root}/"):
            path = path.removeprefix(f"{root}/")
        elif "src/__init__.py" not in self.tree:
            path = path.removeprefix("src/")
        return ".".join([*path.removesuffix(".py").removesuffix("/__init__").split("/"), *inner])

    def narrowed(self, line: str, files: Callable[[], Sequence[str]]) -> str:
        """Restrict a shell line that runs the whole suite through the project's script to `files`."""
        name, words = posixpath.basename(self.command.script), line.split()
        at = next((at for at, word in enumerate(words) if name and posixpath.basename(word) == name), None)
        if at is None or not self._takes_labels:
            return line
        is_whole = all(re.fullmatch(r"-[\w=.-]+|\d+|test", word) for word in words[at + 1 :])
        return f"{line} {shlex.join(map(self.label, files()))}" if is_whole else line

    @cached_property
    def _import_root(self) -> str:
        """The folder that the project's command imports test modules from. The repository's root is empty."""
        command, folder = self.command, self.command.folder
        if command.kind == "unittest" and "discover" in command.arguments:
            after = command.arguments[command.arguments.index("discover") + 1 :]
            start = command.option("-s", "--start-directory") or next(iter(split_at_flags(after)[0]), ".")
            folder = posixpath.join(folder, command.option("-t", "--top-level-directory") or start)
        elif command.script and command.program[0] != "-m":
            folder = posixpath.dirname(command.script)
        folder = posixpath.normpath(folder or ".")
        while f"{folder}/__init__.py" in self.tree:
            folder = posixpath.dirname(folder)
        return "" if folder == "." else folder

    @cached_property
    def _takes_labels(self) -> bool:
        script = self.command.script
        return not script or bool(_READS_ARGUMENTS.search(script_source(Project(self.tree), script)))

    def _words(self, labels: Sequence[str]) -> list[str]:
        command = self.command
        start = [
            *command.launcher,
            *command.program,
            *(["--noinput"] if command.program[-1] == "test" else []),
        ]
        if not (labels and self._takes_labels):
            return [*start, *(x for x in command.arguments if not x.startswith("--parallel"))]
        settings = [f"{x}={value}" for x in ("--settings", "--pythonpath") if (value := command.option(x))]
        return [*start, *settings, *labels]

    def _set_up(self, folder: str) -> str:
        """Give the shell lines before the command.

        Django gets no workers, which would escape the time limit.
        """
        env = {**self.command.env, "DJANGO_TEST_PROCESSES": "1"}
        paths = [self._import_root, *env.pop("PYTHONPATH", "").split(":")]
        if self.command.kind == "unittest" and "discover" in self.command.arguments:
            paths.append(self.command.option("-s", "--start-directory"))
        path = ":".join(dict.fromkeys(posixpath.normpath(posixpath.join(REPO_ROOT, x)) for x in paths))
        variables = shlex.join(f"{name}={value}" for name, value in env.items())
        return (
            f"export {variables} PYTHONPATH={shlex.quote(path)}${{PYTHONPATH:+:$PYTHONPATH}}\n"
            f"{recording(folder)}cd {shlex.quote(self.command.folder)}\n"
        )

    def _needs_pytest(self, targets: Iterable[str]) -> bool:
        paths = {target.partition("::")[0] for target in targets}
        sources = [self.tree[path].data for path in paths if path in self.tree]
        if self.command.kind != "django":
            return any(_PYTESTS_OWN.search(x) or _IMPORTS_PYTEST.search(x) for x in sources)
        # pytest cannot set Django up, and a function beside test classes is a helper, whatever its name.
        return bool(sources) and all(_PYTESTS_OWN.search(x) and not _SUBCLASS.search(x) for x in sources)


def _from_root(target: str) -> str:
    path, separator, rest = target.partition("::")
    return posixpath.normpath(path.removeprefix(f"{REPO_ROOT}/").removeprefix(REPO_ROOT)) + separator + rest


def _without_pytest_settings(args: Sequence[str]) -> list[str]:
    """Drop `-o` and `-p`, by which recipes name odd test files and callers add plugins."""
    pairs = zip(("", *args), args, strict=False)
    return [word for before, word in pairs if not {before, word} & {"-o", "-p"}]


def runner_of_script(recipe: Recipe, files: Tree) -> Pytest | None:
    """Make a runner that follows an R2E-Gym task's `run_tests.sh`, the source of its expected results.

    `files` hold the script and the hidden tests. Gives None if it starts neither pytest nor unittest.
    """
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
    runs_pytest_directly = False

    def files_of(self, names: Iterable[str], hidden: Tree) -> list[str]:
        """Add the files whose tests are all imported or inherited, since the script runs their folder."""
        folders = tuple(f"{word.rstrip('/')}/" for word in self.command.arguments)
        named = [x for x in hidden if x.startswith(folders) and conventions.is_named_like_a_test(x)]
        return self.in_order(dict.fromkeys([*super().files_of(names, hidden), *named]))


@dataclass(frozen=True, eq=False)
class R2EGymUnittest(Pytest):
    """Runs a script that finds its own tests, and reports each by unittest's last call for it."""

    runs_pytest_directly = False
    last_result_counts = True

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
