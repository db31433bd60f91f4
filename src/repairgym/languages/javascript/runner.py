"""Running a Node project's tests. An id is a file and the titles: `test/sum.js::add > gives a sum`."""

import json
import posixpath
import re
from collections.abc import Iterable, Sequence
from functools import cache, cached_property
from importlib import resources

from repairgym.languages.javascript import conventions, manifest
from repairgym.languages.javascript.events import canary_id, read_events
from repairgym.languages.javascript.scripts import TestScript, script_of
from repairgym.languages.runner import (
    Canary,
    Invocation,
    Recording,
    Request,
    TestRunner,
    shortened,
    split_at_flags,
)
from repairgym.patches.changes import Tree
from repairgym.patches.paths import from_root
from repairgym.verdict import TestResult

_NO_RUNNER = (
    "package.json's scripts lead to none of Jest, Vitest, Mocha, tape and `node --test`. "
    "Give `test_command` and `test_report` in the task's `recipe`."
)
_FILE_IN_NAME = re.compile(r"(.+?\.[cm]?[jt]sx?)(?::| > |$)")


@cache
def _scripts() -> dict[str, bytes]:
    folder = resources.files("repairgym.languages.javascript.in_sandbox")
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.name.endswith(".cjs")}


def find_script(files: Tree) -> TestScript:
    """Tests that import Node's runner need no script."""
    script = script_of(manifest.package(files))
    tests = filter(conventions.may_define_tests, files)
    if not script.runner and any(b"node:test" in files[path].data for path in tests):
        return TestScript("node")
    return script


def _token(request: Request) -> str:
    return request.canary.ids[0].removeprefix(canary_id("")) if request.canary.ids else ""


class NodeTests(TestRunner):
    """Files run whole, because their tests often lean on each other."""

    @cached_property
    def _script(self) -> TestScript:
        return find_script(self.tree)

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
            "pattern": conventions.files_pattern(script),
            "definesTests": conventions.DEFINES_TESTS,
            "outDirs": manifest.out_dirs(self.tree),
            "written": [path for path in self.tree if path.endswith(conventions.JAVASCRIPT)],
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
        """The driver adds one to each file as it runs: only then are compiled tests there."""
        return Canary((canary_id(token),))

    def defining_tests(self, files: Tree) -> list[str]:
        """A snapshot stands for its test. A file that the script leaves out may need a browser."""
        owners = [re.sub(r"__snapshots__/|\.snap(shot)?$", "", path) for path in files]
        tree = self.with_files(files).tree
        found = [x for x in dict.fromkeys(owners) if x in tree and conventions.defines_tests(tree, x)]
        usual = conventions.files_pattern(self._script) if self._script.runner else ""
        return [path for path in found if re.match(usual, path)] or found

    def files_of(self, names: Iterable[str], hidden: Tree) -> list[str]:
        """A published name without a file is looked for by its last words, in the hidden tests first."""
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
            near = "\n".join(manifest.text(tree, path) for path in files)
            bare = {words for words in bare if words not in near}
            for path in filter(conventions.may_define_tests, tree if bare else ()):
                if any(map(manifest.text(tree, path).__contains__, bare)):
                    files[path] = None
        return list(files)

    def protected_files(self, names: Iterable[str], hidden: Tree) -> list[str]:
        return [*self.files_of(names, hidden), *conventions.set_up_files(self.tree, self._script)]

    def aliases(self, name: str) -> set[str]:
        """Each published list has the form of one reporter's log, and some list whole files."""
        file, _, test = name.partition("::")
        titles = test.split(" > ")
        by_file = {file, f"{file} > {test}", f"{file}:{titles[-1]}", ":".join([file, *titles])}
        return {test, " ".join(titles), titles[-1], *by_file}


def _asked_for(targets: Sequence[str]) -> tuple[list[str], list[str], list[str]]:
    """Places, tests and flags. An id needs no quotes, though it holds spaces."""
    words, flags = split_at_flags(targets)
    places, names = list[str](), list[str]()
    for word in words:
        place, marked, name = word.partition("::")
        if names and not marked and not word.endswith(conventions.CODE):
            names[-1] += f" {word}"
            continue
        places.append(posixpath.normpath(from_root(place)))
        names += [name] if name else []
    return places, names, flags
