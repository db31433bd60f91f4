"""Runs tests with pytest: what to send to `in_sandbox/pytest_driver.py`, and how to read its record."""

import hashlib
import json
import posixpath
import re
import shlex
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cache
from importlib import resources

from repairgym.languages.python import conventions
from repairgym.languages.python.project import Project, lines, parse_ini, table
from repairgym.languages.python.test_command import TestCommand
from repairgym.languages.runner import (
    RESULTS as RESULTS,
    Canary,
    Invocation,
    Observation,
    Recording as Recording,
    Request,
    SwebenchForm,
    TestRunner,
    Watch,
)
from repairgym.patches.changes import REPO_ROOT, Blob, Tree
from repairgym.task import Recipe
from repairgym.verdict import TestResult

_OPTIONS = (
    *("--continue-on-collection-errors", "--maxfail=0", "--tb=short", "--color=no"),
    *("-p", "no:randomly"),
)
_SIGNED = re.compile(rb"(\w{32}) ((\w+) (\d{1,9}) (.*))")
"""A signature, and what it signs: the writing process, the line's number, and the event."""
WATCHING_PROGRAMS = ("watch.py", "probes.py")
_METADATA = re.compile(r"(?i)(dist|egg)-info|\.egg\b")
_BUDGET_PLUGIN = "repairgym_budget"
_STATUSES = ("passed", "failed", "error", "skipped", "xfailed", "xpassed")
# pytest shortens long reprs in the middle, which leaves pieces of addresses behind.
_ADDRESS = re.compile(
    r"(?i:(?<= at )0x[0-9a-f]{6,}|0x[57][0-9a-f]{11}\b|0x[0-9a-f]*\.\.\.[0-9a-f]*)"
    r"|(?i:(?<=\.\.\.)x?[0-9a-f]{2,12}(?=>))|(?<=id=')\d{12,}"
)


@cache
def in_sandbox_file(name: str) -> bytes:
    return (resources.files("repairgym.languages.python.in_sandbox") / name).read_bytes()


def input_files(
    *,
    args: Sequence[str],
    files: Sequence[str] = (),
    only: Sequence[str] = (),
    done: Iterable[str] = (),
    last: str = "",
    test_timeout: int = 0,
    unlisted_seconds: int = 0,
    options: Sequence[str] = (),
    env: Mapping[str, str] | None = None,
    watch: Watch | None = None,
) -> dict[str, bytes]:
    """Give the driver's files for one run. Ids travel in a file, so any number of them fits.

    The driver leaves out those of `options` that no installed plugin knows.
    """
    request = {
        "args": [*_OPTIONS, *args],
        "files": list(files),
        "only": list(only),
        "done": list(done),
        "last": last,
        "test_timeout": test_timeout,
        "unlisted_seconds": unlisted_seconds,
        "options": list(options),
        "env": dict(env or {}),
        "watch": watch_settings(watch),
    }
    return _programs() | {"request.json": json.dumps(request).encode(), RESULTS: b""}


def _programs() -> dict[str, bytes]:
    return {x: in_sandbox_file(x) for x in ("pytest_driver.py", "pytest_server.py", *WATCHING_PROGRAMS)}


def watch_settings(watch: Watch | None) -> dict[str, object] | None:
    """Give the settings for `in_sandbox/watch.py`, and `decisive` for the recorder."""
    return {"root": REPO_ROOT, **asdict(watch)} if watch else None


def cold_command(folder: str, launcher: Sequence[str] = ("python",)) -> str:
    return f"exec {shlex.join(launcher)} {folder}/pytest_driver.py"


def warm_command(folder: str) -> str:
    """Give a command that asks the warm server, starting one if need be, and otherwise runs cold."""
    return f"""
for attempt in 1 2; do
  {{ read -r server < {folder}/server && kill -0 "$server" || python {folder}/pytest_server.py; }} \\
    >/dev/null 2>&1 || break
  echo $$ > {folder}/requests
  # Up to the pipe's closing, which the next command would otherwise take for the server's death.
  read -r -d '' code < {folder}/replies
  [ "$code" = restart ] || exit "${{code:-137}}"
done
{cold_command(folder)}"""


def _signed_lines(lines: Iterable[bytes], key: str) -> tuple[list[bytes], bool]:
    """Give the lines that the recorder has signed, and whether none was added, altered or taken out."""
    signed, numbers, is_whole = [], defaultdict[bytes, set[int]](set), True
    for line in filter(None, lines):
        found = _SIGNED.fullmatch(line)
        if found and found[1] == hashlib.sha256(key.encode() + found[2]).hexdigest()[:32].encode():
            numbers[found[3]].add(int(found[4]))
            signed.append(found[5])
        else:
            is_whole = False
    return signed, is_whole and all(len(seen) == 1 + max(seen) for seen in numbers.values())


def read_recording(data: bytes, watch: Watch | None = None) -> Recording:
    """Read the driver's record, without malformed lines or, in a watched run, unsigned ones."""
    recording, lines = Recording(), data.split(b"\n")
    if watch:
        lines, is_whole = _signed_lines(lines, watch.key)
        recording.observations += [Observation("forges", "the record of results")] * (not is_whole)
    for line in lines:
        try:
            event, test_id, status, message = (_clean(part) for part in json.loads(line))
        except (ValueError, TypeError, AttributeError, RecursionError):
            continue
        if event == "started":
            recording.unfinished = test_id
        elif event == "alias":
            recording.other_names.setdefault(test_id, []).append(message)
        elif event == "observed":
            recording.observations.append(Observation(status, test_id, message))
        elif status in _STATUSES:
            result = TestResult(status, without_addresses(message))
            if event == "collected":
                recording.collectors[test_id] = result
            elif event == "subtest":
                recording.add(test_id, result)
            elif event == "finished":
                recording.unfinished = None
                recording.add(test_id, result)
    return recording


def _clean(text: str) -> str:
    return text if text.isascii() else text.encode(errors="replace").decode()


def without_addresses(text: str) -> str:
    return _ADDRESS.sub("0x_", text)


def canary(folder: str, token: str) -> tuple[str, bytes]:
    """Give the id of a test that must fail, and the source of its file, which has a unittest one too."""
    path = f"{folder}/test_{token}.py".removeprefix("/")
    return f"{path}::test_{token}", in_sandbox_file("must_fail.py").replace(b"TOKEN", token.encode())


@dataclass(frozen=True, eq=False)
class Pytest(TestRunner):
    has_pytest_ids = can_start_pytest = runs_pytest_directly = runs_unlisted_tests = True
    keeps_rebuilt_files = False

    command: TestCommand = field(default_factory=TestCommand)
    """The project's own test command, as the snapshot has it."""
    options: tuple[str, ...] = ()
    """Those of its options that are for plugins and settings."""

    def typed_command(self, file: str) -> str:
        return shlex.join(
            ["python", "-m", "pytest", "-q", *(self.recipe.test_args or ()), *filter(None, [file])]
        )

    def invocation(self, request: Request) -> Invocation:
        # With no target this option would import every script of the repository.
        is_whole = not (request.files or request.targets)
        options = [x for x in self.options if not (is_whole and x == "--doctest-modules")]
        env = self.command.env if self.command.kind == "pytest" else {}
        if request.targets is not None:
            inputs = input_files(args=["-q", *request.args, *request.targets], options=options, env=env)
        else:
            inputs = input_files(
                args=request.args,
                files=[*request.files, *request.canary.files],
                only=request.only,
                done=request.done,
                last="".join(request.canary.ids),
                test_timeout=request.test_timeout,
                unlisted_seconds=request.unlisted_seconds,
                options=options,
                env=env,
                watch=request.watch,
            )
        if not request.warm:
            return Invocation(request.command or cold_command(request.folder, self.command.launcher), inputs)
        stop = f'read -r server < {request.folder}/server && kill -9 "$server"; rm -f {request.folder}/server'
        return Invocation(request.command or warm_command(request.folder), inputs, stop)

    def read(self, request: Request, recorded: bytes, exit_code: int, output: str) -> Recording:
        return read_recording(recorded, request.watch)

    def head_start(self, folder: str, edited: Collection[str]) -> Invocation | None:
        """The driver itself notices a new module. It does not look at metadata or beyond the repository."""
        paths = (posixpath.join(REPO_ROOT, x) for x in edited)
        if any(not x.startswith(f"{REPO_ROOT}/") or _METADATA.search(x) for x in paths):
            return None
        command = self.invocation(Request(folder, (), None)).command
        return Invocation(command, _programs()) if command == cold_command(folder) else None

    def canary(self, files: Sequence[str], token: str) -> Canary:
        """Add a canary beside the first file. With no files the project's settings might not collect it."""
        if not files:
            return Canary()
        test_id, source = canary(posixpath.dirname(files[0]), token)
        return Canary((test_id,), {conventions.file_of(test_id): source})

    def defining_tests(self, files: Tree) -> list[str]:
        return conventions.defining_tests(files)

    def files_of(self, names: Iterable[str], hidden: Tree) -> list[str]:
        return self.in_order(conventions.files_of(names, hidden, self.tree))

    def in_order(self, files: Iterable[str]) -> list[str]:
        """Sort by `testpaths`, then by name. Before version 8, pytest takes files before folders."""
        files = list(files)
        if len(files) < 2:
            return files
        places = _test_paths(Project(self.tree))
        files_first = any(re.match(r"pytest==[3-7]\.", x) for x in self.recipe.dependencies or ())

        def position(path: str) -> tuple[int, list[tuple[bool, str]]]:
            *folders, name = path.split("/")
            rank = next((at for at, x in enumerate(places) if f"{path}/".startswith(f"{x}/")), len(places))
            return rank, [*((files_first, folder) for folder in folders), (False, name)]

        return sorted(files, key=position)

    def in_script_order(self, files: Iterable[str], words: Sequence[str]) -> list[str]:
        """Keep the script's order if it names every file, since the task's lists came from its run."""
        ordered = self.in_order(files)
        return sorted(ordered, key=words.index) if set(ordered) <= set(words) else ordered

    def protected_files(self, names: Iterable[str], hidden: Tree) -> list[str]:
        tests = (name for name in names if not conventions.is_doctest_in_source(name))
        settings = [option[2:] for option in self.options if option.startswith("-c")]
        own = [path for path in settings if not conventions.holds_runner_settings(path)]
        return [*conventions.files_of(tests, hidden, self.tree), *own]

    def selector(self, name: str) -> str:
        return conventions.selector(name)

    def for_swebench(self, names: Sequence[str], hidden: Tree) -> SwebenchForm:
        files, tree = self.files_of(names, hidden), self.with_files(hidden).tree
        options = ("-rA", "--color=no", "--rootdir=.", "--maxfail=0", "--continue-on-collection-errors")
        return SwebenchForm(
            shlex.join(["python", "-m", "pytest", *options, *(self.recipe.test_args or ()), *files]),
            "parse_log_pytest",
            lambda name: conventions.node_id(name, files, tree).partition(" ")[0],
        )

    def collecting(self, folder: str, files: Sequence[str]) -> Invocation | None:
        """Collect with pytest itself, under the project's options. It cannot load Django's tests."""
        if not files or self.command.kind == "django":
            return None
        request = Request(folder, self.recipe.test_args or (), ["--collect-only", "-rs", *files])
        return Pytest.invocation(self, request)

    def cpu_budget(self, seconds: float, test_timeout: float) -> tuple[dict[str, Blob], tuple[str, ...]]:
        plugin = in_sandbox_file("cpu_budget.py").replace(b"LIMITS", f"[{seconds}, {test_timeout}]".encode())
        return {f"{_BUDGET_PLUGIN}.py": Blob(plugin)}, ("-p", _BUDGET_PLUGIN)

    def plain(self) -> TestRunner:
        return Pytest(self.recipe, self.tree)

    def cache_key(self) -> tuple[object, ...]:
        return (type(self).__name__, asdict(self.command), self.recipe.test_report)


def _test_paths(project: Project) -> list[str]:
    pytest = table(project.pyproject, "tool", "pytest")
    sections = (
        table(parse_ini(project.text("pytest.ini")), "pytest"),
        table(pytest, "ini_options") or pytest,
        table(parse_ini(project.text("tox.ini")), "pytest"),
        table(project.setup_cfg, "tool:pytest"),
    )
    listed = next(filter(None, (lines(section.get("testpaths")) for section in sections)), [])
    return [posixpath.normpath(path) for line in listed for path in line.split()]


PYTEST = Pytest(Recipe(), {})
"""Plain pytest, which needs to know nothing of the repository."""
