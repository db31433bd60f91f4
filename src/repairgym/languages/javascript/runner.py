"""Runs a Node project's tests, and reads the events that the scripts of `in_sandbox` write.

An id is a file and the titles, as in `test/sum.js::add > gives a sum`. The events are the same for every
runner. The code under test can write them too, so a file's passes count only if the same process failed its
canary.
"""

import json
import posixpath
import re
import shlex
from collections.abc import Callable, Iterable, Sequence
from functools import cache, cached_property
from importlib import resources

from repairgym.languages.documents import read_text
from repairgym.languages.javascript import project
from repairgym.languages.javascript.project import TestScript, script_of
from repairgym.languages.runner import (
    TIMED_OUT,
    Canary,
    Invocation,
    Observation,
    Recording,
    Request,
    TestRunner,
    shortened,
    split_at_flags,
    without_colours,
)
from repairgym.patches.changes import Tree, from_root
from repairgym.verdict import TestResult

_STATUSES = ("passed", "failed", "error", "skipped", "xfailed", "timeout")
_FOREIGN_FRAME = re.compile(
    r"\s+at (.*(node:|/node_modules/|/nodejs/|/tests/\w+\.cjs:|<anonymous>\)|\(index \d+\))|\(?internal/).*"
)
_NOT_COMPILED = re.compile(
    r"^[ \t]*+SyntaxError\b(?!.*JSON)|error:? TS\d+|Transform failed|Parse failure", re.M
)
_OUT_OF_TIME = re.compile(r"(?i)^.{0,20}(timeout of \d+ ?ms|exceeded timeout of|test timed out (after|in))")

_NO_RUNNER = (
    "package.json's scripts lead to none of Jest, Vitest, Mocha, tape and `node --test`. "
    "Give `test_command` and `test_report` in the task's `recipe`."
)
_FILE_IN_NAME = re.compile(r"(.+?\.[cm]?[jt]sx?)(?::| > |$)")


def canary_id(token: str) -> str:
    """Give one id for the canaries of all files, which are only known once the runner has found them."""
    return f"::{token}"


def read_events(data: bytes, token: str, is_listed: Callable[[str], bool] | None = None) -> Recording:
    """Read the events. `token` is empty without canaries, and `is_listed` picks out the graded tests."""
    recording, files, running = Recording(), dict[str, Recording](), dict[str, None]()
    for line in data.decode(errors="replace").split("\n"):
        kind, file, name, status, message = _event(line)
        test = f"{file}::{name}"
        if kind == "process":
            _add_results(recording, files, token)
            files, running = {}, {}
        elif kind == "start" and not (token and token in name):
            running[test] = None
        elif kind == "replaced":
            recording.observations.append(Observation("replaces", name))
        elif kind == "stop":
            running.pop(test, None)
        elif kind == "result" and status in _STATUSES:
            running.pop(test, None)
            files.setdefault(file, Recording()).add(test, _result(test, status, message, is_listed))
        elif kind == "located" or (kind == "error" and file not in recording.collectors):
            error = TestResult("error", _without_noise(message))
            recording.collectors[file] = TIMED_OUT if status == "timeout" else error
    _add_results(recording, files, token)
    recording.unfinished = next((x for x in reversed(running) if x not in recording.tests), None)
    messages = (error.message for error in recording.collectors.values())
    recording.compile_error = next(filter(_NOT_COMPILED.search, messages), "")
    return recording


def _result(test: str, status: str, message: str, is_listed: Callable[[str], bool] | None) -> TestResult:
    """Give a test's result. A busy machine can cause a timeout, so a graded test's is marked as one."""
    if status == "timeout":
        return TestResult("failed", TIMED_OUT.message) if is_listed and not is_listed(test) else TIMED_OUT
    if status == "failed" and is_listed and _OUT_OF_TIME.match(message) and is_listed(test):
        return TIMED_OUT
    return TestResult(status, _without_noise(message))


def _add_results(recording: Recording, files: dict[str, Recording], token: str) -> None:
    """Add one process's results to `recording`, without the passes of a file whose canary did not fail."""
    for file, found in files.items():
        canaries = {name: result for name, result in found.tests.items() if token and token in name}
        disarmed = any(result.passed for result in canaries.values())
        last = canaries.get(f"{file}::{token}")
        trusted = not token or (last is not None and last.status == "failed" and not disarmed)
        for name, result in found.tests.items():
            if trusted or not result.passed or name in canaries:
                recording.add(name, result)
        if last:
            recording.add(canary_id(token), last)
        if disarmed:
            said = "A test that must fail did not, so the results cannot be trusted."
            recording.collectors[file] = TestResult("error", said)


def _without_noise(message: str) -> str:
    lines = without_colours(message[:100_000]).split("\n")
    return shortened("\n".join(line for line in lines if not _FOREIGN_FRAME.fullmatch(line[:1000])))


def _event(line: str) -> tuple[str, ...]:
    try:
        event = json.loads(line)
        keys = ("event", "file", "name", "status", "message")
        return tuple(event.get(key, "").encode(errors="replace").decode() for key in keys)
    except (ValueError, AttributeError, RecursionError):
        return ("",) * 5


@cache
def _scripts() -> dict[str, bytes]:
    folder = resources.files(__package__) / "in_sandbox"
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.name.endswith(".cjs")}


def find_script(files: Tree) -> TestScript:
    """Find the project's test script. Tests that import Node's runner need none."""
    script = script_of(project.read_package(files))
    tests = filter(project.may_define_tests, files)
    if not script.runner and any(b"node:test" in files[path].data for path in tests):
        return TestScript("node")
    return script


def _token(request: Request) -> str:
    return request.canary.ids[0].removeprefix(canary_id("")) if request.canary.ids else ""


class NodeTests(TestRunner):
    """Runs test files whole, because their tests often depend on each other."""

    @cached_property
    def _script(self) -> TestScript:
        return find_script(self.tree)

    def typed_command(self, file: str) -> str:
        """Start the runner itself, since `npm test` may also lint. Compiled tests lie at other paths."""
        if not (script := self._script).runner:
            return ""
        program = {"node": ["node", "--test"], "vitest": ["vitest", "run"]}.get(
            script.runner, [script.runner]
        )
        env = dict(script.env) | (
            {"NODE_OPTIONS": " ".join(script.node_options)} if script.node_options else {}
        )
        builds = self.recipe.rebuild or ()
        places = [file] if file and not (builds or script.patterns) else script.patterns
        line = shlex.join([*program, *script.options, *(self.recipe.test_args or ()), *places])
        return " && ".join([*builds, " ".join([*(f"{x}={shlex.quote(y)}" for x, y in env.items()), line])])

    def invocation(self, request: Request) -> Invocation:
        script, token = self._script, _token(request)
        if not script.runner:
            return Invocation("false")
        places, names, flags = _asked_for(request.targets or ())
        settled = [name.partition("::")[0] for name in request.done if name.endswith(f"::{token}")]
        # Mocha needs its own patterns to find the files that set up the others.
        own = (*script.options, *(script.patterns if script.runner == "mocha" else ()))
        job = {
            "runner": script.runner,
            "args": [*own, *request.args, *flags],
            "nodeArgs": script.node_options,
            "env": {"NO_COLOR": "1", "CI": "true", **dict(script.env)},
            "patterns": script.patterns,
            "pattern": project.files_pattern(script),
            "definesTests": project.DEFINES_TESTS,
            "outDirs": project.out_dirs(self.tree),
            "written": [path for path in self.tree if path.endswith(project.JAVASCRIPT)],
            "places": [*request.files, *places],
            "names": names,
            "token": token,
            "settled": [file for file in settled if file],
            "done": [name for name in request.done if name.partition("::")[0] not in settled],
            "seconds": request.test_timeout,
        }
        inputs = {**_scripts(), "job.json": json.dumps(job).encode()}
        return Invocation(f"node {request.folder}/driver.cjs", inputs)

    def read(self, request: Request, recorded: bytes, exit_code: int, output: str) -> Recording:
        only = set(request.only)

        def is_listed(name: str) -> bool:
            return name in only or not only.isdisjoint(self.aliases(name))

        recording = read_events(recorded, _token(request), is_listed if only else None)
        if exit_code and not (recording.tests or recording.collectors or recording.unfinished):
            said = shortened(output) if self._script.runner else _NO_RUNNER
            recording.collectors[""] = TestResult("error", said)
        return recording

    def canary(self, files: Sequence[str], token: str) -> Canary:
        """Name the canary that the driver adds to each file as it runs, once the tests are compiled."""
        return Canary((canary_id(token),))

    def defining_tests(self, files: Tree) -> list[str]:
        """List the test files, where a snapshot stands for its test.

        Those that the script runs are preferred, since the others may need a browser.
        """
        owners = [re.sub(r"__snapshots__/|\.snap(shot)?$", "", path) for path in files]
        tree = self.with_files(files).tree
        found = [x for x in dict.fromkeys(owners) if x in tree and project.defines_tests(tree, x)]
        usual = project.files_pattern(self._script) if self._script.runner else ""
        return [path for path in found if re.match(usual, path)] or found

    def files_of(self, names: Iterable[str], hidden: Tree) -> list[str]:
        """Find the files of `names`. One with no file is sought by its last words, in hidden tests first."""
        tree, files, bare = self.with_files(hidden).tree, dict[str, None](), set[str]()
        for name in names:
            if (found := _FILE_IN_NAME.match(name)) and found[1] in tree:
                files[found[1]] = None
            elif (place := name.partition("::")[0]) != name and place in tree:
                files[place] = None
            else:
                bare.add(" ".join(name.rpartition(" > ")[2].split(" ")[-2:]))
        if bare:
            files |= dict.fromkeys(self.defining_tests(hidden))
            near = "\n".join(read_text(tree, path) for path in files)
            bare = {words for words in bare if words not in near}
            for path in filter(project.may_define_tests, tree if bare else ()):
                if any(map(read_text(tree, path).__contains__, bare)):
                    files[path] = None
        return list(files)

    def protected_files(self, names: Iterable[str], hidden: Tree) -> list[str]:
        return [*self.files_of(names, hidden), *project.set_up_files(self.tree, self._script)]

    def aliases(self, name: str) -> set[str]:
        """Give a test's file, and its name as each reporter logs it, since published lists use those."""
        file, _, test = name.partition("::")
        titles = test.split(" > ")
        by_file = {file, f"{file} > {test}", f"{file}:{titles[-1]}", ":".join([file, *titles])}
        return {test, " ".join(titles), titles[-1], *by_file}


def _asked_for(targets: Sequence[str]) -> tuple[list[str], list[str], list[str]]:
    """Split the agent's words into places, tests and flags. An id needs no quotes for its spaces."""
    words, flags = split_at_flags(targets)
    places, names = list[str](), list[str]()
    for word in words:
        place, marked, name = word.partition("::")
        if names and not marked and not word.endswith(project.CODE):
            names[-1] += f" {word}"
            continue
        places.append(posixpath.normpath(from_root(place)))
        names += [name] if name else []
    return places, names, flags
