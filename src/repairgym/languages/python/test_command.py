"""Finds the command that runs a Python project's tests, in its tox settings, scripts and CI files."""

import posixpath
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Literal

from repairgym.languages.python import conventions
from repairgym.languages.python.project import Project, Tox

Kind = Literal["pytest", "unittest", "django", "script"]
"""`django` and `script` are programs that end in unittest's runner, the first with Django set up."""

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*) ?= ?(.*)")
_PYTHON = re.compile(r"(.*/)?(python|coverage)[\d.]*|\$[({]?PYTHON\w*[)}]?")
_STARTS_OTHERS = {"run", "uv", "poetry", "pdm", "pipenv", "hatch", "env", "exec", "time"}
_OTHERS_FOLDER = re.compile(r"(^|/)(_?vendor(ed)?|third_?party|node_modules|examples?|demos?)/")
_CI_FILE = re.compile(r"Makefile|\.travis\.yml|\.gitlab-ci\.yml|\.github/workflows/[^/]+\.ya?ml")
_SCRIPT = re.compile(r"(tests?/|scripts/)?run_?tests?\.py")
_TEST_SETTINGS = re.compile(r"([\w/]+/)?(tests?/(\w+/)?(test_)?settings|test_?settings|settings/test)\.py")
_NOT_THE_TESTS_OWN = re.compile(r"(PYTHON|PYTEST_|PIP_|UV_|COVERAGE_|LC_).*|LANG|PATH|HOME")
_SHORT_SETTINGS = ("-p", "-c", "-o", "-W")
_REPORTS_OR_SELECTS = re.compile(
    r"--(cov|no-cov|junit|durations|verbos|quiet|color|tb\b|show|full-trace|capture|report|result|html|json|log-"
    r"|exitfirst|maxfail|numprocesses|maxprocesses|dist\b|forked|boxed|reruns|random|timeout|pdb|cache-|basetemp"
    r"|lf\b|ff\b|last-failed|failed-first|pyargs|rootdir|deselect|collect-only|co\b|version|help|fixtures|markers"
    r"|flake|pep8|pylint|mypy|black|isort|ruff|benchmark-only)"
)


@dataclass(frozen=True)
class TestCommand:
    __test__ = False

    kind: Kind = "pytest"
    program: tuple[str, ...] = ()
    """What follows the interpreter, such as `manage.py test` or `-m unittest`."""
    arguments: tuple[str, ...] = ()
    script: str = ""
    """The program's file, from the repository's root, if it lies there."""
    folder: str = "."
    env: Mapping[str, str] = field(default_factory=dict)
    launcher: tuple[str, ...] = ("python",)
    """The interpreter with its options, after any program that wraps it."""

    def option(self, *names: str) -> str:
        """Give the value of the option with one of these names, or an empty string."""
        words = [part for word in self.arguments for part in word.split("=", 1)]
        return next((value for name, value in pairwise(words) if name in names), "")


def find_test_command(project: Project, python: str) -> TestCommand:
    """Choose pytest, unless the project names another runner and has no settings for pytest."""
    tox = Tox(project)
    folder = next(iter(tox.setting("changedir", python) + tox.setting("change_dir", python)), ".")
    folder = posixpath.normpath(folder) if _holds(project, folder) else "."
    variables = map(_ASSIGNMENT.fullmatch, tox.setting("setenv", python) + tox.setting("set_env", python))
    env = {found[1]: found[2] for found in variables if found}
    by_tox = _preferred(parse_command(line, project, folder) for line in tox.commands(python))
    if by_tox:
        by_tox = replace(by_tox, env=env | dict(by_tox.env))
    if by_tox and by_tox.kind in ("pytest", "django"):
        found = by_tox
    elif _is_set_up_for_pytest(project):
        found = TestCommand()
    else:
        found = by_tox or _preferred(_in_ci_files(project)) or _by_layout(project) or TestCommand()
    if found.kind == "pytest" and found is not by_tox:
        return TestCommand()
    own = {name: x for name, x in found.env.items() if not _NOT_THE_TESTS_OWN.fullmatch(name)}
    path = {"PYTHONPATH": found.env["PYTHONPATH"]} if "PYTHONPATH" in found.env else {}
    return replace(found, env=own if found.kind == "pytest" else own | path, launcher=("python",))


def parse_command(line: str, project: Project, folder: str = ".") -> TestCommand | None:
    """Read one shell command. Gives None unless it starts pytest, unittest or a script that uses them."""
    try:
        words = shlex.split(line, comments=True)
    except ValueError:
        return None
    words = words[: next((at for at, x in enumerate(words) if re.match(r"\d?[|&;<>]", x)), len(words))]
    env: dict[str, str] = {}
    while words and ((assigned := _ASSIGNMENT.fullmatch(words[0])) or words[0] in _STARTS_OTHERS):
        env |= {assigned[1]: assigned[2]} if assigned and "$" not in assigned[2] else {}
        del words[0]
    launcher, words = _split_launcher(words)
    if not words:
        return None
    program, arguments = (words[:2], words[2:]) if words[0] == "-m" else (words[:1], words[1:])
    name = posixpath.basename(program[-1])
    arguments = [word for word in arguments if "$" not in word]
    found = TestCommand("pytest", tuple(program), tuple(arguments), "", folder, env, launcher)
    if name in ("pytest", "py.test"):
        return found
    if name in ("unittest", "unittest.main"):
        return replace(found, kind="unittest", program=("-m", "unittest"))
    if name in ("django", "django-admin", "django-admin.py", "manage.py"):
        if "test" not in arguments:
            return None
        arguments.remove("test")
        script = _file_of(program, folder, project) if name == "manage.py" else ""
        start = (*program, "test") if script else ("-m", "django", "test")
        return replace(found, kind="django", program=start, arguments=tuple(arguments), script=script)
    script = _file_of(program, folder, project)
    kind = (
        _kind_of_script(script_source(project, script)) if "test" in script and script != "setup.py" else None
    )
    return kind and replace(
        found, kind=kind, script=script, arguments=() if kind == "pytest" else found.arguments
    )


def pytest_options(command: TestCommand, project: Project) -> list[str]:
    """List the options for plugins and settings, one word each, without those that report or select."""
    options, words = [], list(command.arguments)
    while words:
        word = words.pop(0)
        takes_value = word in _SHORT_SETTINGS or (
            word.startswith("--")
            and "=" not in word
            and words[:1] != []
            and not words[0].startswith("-")
            and (word.startswith("--ignore") or not _is_target(words[0], command, project))
        )
        if takes_value and words:
            word += ("=" if word.startswith("--") else "") + words.pop(0)
        if word.startswith("-c"):
            path = posixpath.normpath(posixpath.join(command.folder, word[2:]))
            options += [f"-c{path}"] if path in project.files else []
        elif (
            word.startswith((*_SHORT_SETTINGS, "--")) and word != "--" and not _REPORTS_OR_SELECTS.match(word)
        ):
            options.append(word)
    return options


def script_source(project: Project, script: str) -> str:
    """Give a script's text. For a `__main__.py`, add the test script beside it, to which it may hand over."""
    folder, name = posixpath.split(script)
    beside = [f"{folder}/{x}" for x in ("runtests.py", "run_tests.py")] if name == "__main__.py" else []
    return project.text(script, *beside)


def _is_target(word: str, command: TestCommand, project: Project) -> bool:
    path = posixpath.join(command.folder, word)
    return (
        _holds(project, path) or _holds(project, f"src/{word}") or posixpath.normpath(path) in project.files
    )


def _holds(project: Project, folder: str) -> bool:
    folder = posixpath.normpath(folder)
    return folder == "." or any(path.startswith(f"{folder}/") for path in project.files)


def _split_launcher(words: Sequence[str]) -> tuple[tuple[str, ...], list[str]]:
    """Separate the interpreter, its options and what wraps it from the program that it runs."""
    at, wrapper = 0, []
    if words and words[0] == "xvfb-run":
        at = next((at for at, x in enumerate(words) if _PYTHON.fullmatch(x) or x.endswith("pytest")), 0)
        wrapper = list(words[:at])
    rest, options = list(words[at:]), []
    if rest and _PYTHON.fullmatch(rest[0]):
        is_coverage = "coverage" in rest.pop(0)
        while rest:
            if rest[:2] == ["-m", "coverage"]:
                is_coverage, rest = True, rest[2:]
            elif rest[0] == "-m" or not (rest[0].startswith("-") or (is_coverage and rest[0] == "run")):
                break
            elif re.fullmatch(r"-[A-Za-z]+m", rest[0]) and not rest[0].startswith(("-W", "-X")):
                rest[0] = "-m"
            else:
                count = 2 if rest[0] in ("-W", "-X", "--source", "--rcfile", "--omit", "--include") else 1
                options += [] if is_coverage else rest[:count]
                del rest[:count]
    return (*wrapper, "python", *options), rest


def _file_of(program: Sequence[str], folder: str, project: Project) -> str:
    stem = program[-1].replace(".", "/")
    paths = [f"{stem}.py", f"{stem}/__main__.py"] if program[0] == "-m" else program
    found = (posixpath.normpath(posixpath.join(folder, path)) for path in paths)
    return next((path for path in found if path in project.files), "")


def _kind_of_script(source: str) -> Kind | None:
    """Tell which runner a script ends in. One of its own making has no kind, since nothing can record it."""
    if re.search(r"^\s*(import|from) (pytest|py\.test)\b", source, re.MULTILINE):
        return "pytest"
    if re.search(r"^\s*(import|from) django\b", source, re.MULTILINE):
        return "django"
    return "script" if re.search(r"^\s*(import|from) .*\bunittest\b", source, re.MULTILINE) else None


def _preferred(commands: Iterable[TestCommand | None]) -> TestCommand | None:
    found = [command for command in commands if command]
    return min(found, key=lambda command: command.kind != "pytest", default=None)


def _is_set_up_for_pytest(project: Project) -> bool:
    names = {"conftest.py", "pytest.ini", ".pytest.ini", "pytest.toml", ".pytest.toml"}
    modules = tuple(f"{x}/" for x in re.findall(r"(?m)^\s*path\s*=\s*(.*\S)", project.text(".gitmodules")))
    own = (x for x in project.files if not (x.startswith(modules) or _OTHERS_FOLDER.search(x)))
    return any(posixpath.basename(path) in names for path in own) or any(
        conventions.runner_settings(path, project.files[path].data)
        for path in ("pyproject.toml", "setup.cfg", "tox.ini")
        if path in project.files
    )


def _in_ci_files(project: Project) -> Iterator[TestCommand | None]:
    for path in sorted(filter(_CI_FILE.fullmatch, project.files)):
        for line in project.text(path).replace("\\\n", " ").splitlines():
            if "test" in line:
                yield parse_command(re.sub(r"^[\s@-]*((run|script):\s*)?", "", line), project)


def _by_layout(project: Project) -> TestCommand | None:
    """Find a test script, a Django project or the settings of a Django application by their usual places."""
    paths = sorted((x for x in project.files if x.count("/") < 4), key=lambda x: (x.count("/"), x))
    managers = [x for x in paths if re.fullmatch(r"([\w-]+/)?manage\.py", x) and "django" in project.text(x)]
    is_sample = re.compile(r"example|demo|sample|doc").match
    settings = [
        path.removeprefix("src/").removesuffix(".py").replace("/", ".")
        for path in filter(_TEST_SETTINGS.fullmatch, paths)
        if re.search(r"^(INSTALLED_APPS|DATABASES)\b", project.text(path), re.MULTILINE)
        and not is_sample(path)
    ]
    lines = [
        *(f"python {path}" for path in paths if _SCRIPT.fullmatch(path)),
        *(f"python {path} test" for path in managers if not is_sample(path)),
        *(f"python -m django test --settings={module}" for module in settings),
    ]
    return next(filter(None, (parse_command(line, project) for line in lines)), None)
