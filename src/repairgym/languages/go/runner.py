"""Runs `go test -json`, and reads its events.

An id is a package's folder and Go's own name, as in `pkg/sum::TestAdd/zero`.

Go makes the events from what a test program prints, and the code under test can print the same. So a
package's passes count only if its program also failed its canary, summed up, and ended with status 1.
"""

import json
import posixpath
import re
import shlex
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice

from repairgym.languages import runner
from repairgym.languages.documents import read_text
from repairgym.languages.go import project
from repairgym.languages.runner import (
    HUNG,
    RESULTS,
    TIMED_OUT,
    Canary,
    Invocation,
    Recording,
    Request,
    SwebenchForm,
    TestRunner,
    shortened,
    split_at_flags,
)
from repairgym.patches.changes import Tree, from_root
from repairgym.verdict import TestResult

_STATUSES = {"pass": "passed", "fail": "failed", "skip": "skipped"}
_DEEPEST_SUBTEST = 100
_ENDED = re.compile(r"ended (\d{1,3}) (.+)")
_UNBUILT = re.compile(r"FAIL\s+(\S+) \[(build|setup) failed\]\s*")
_FRAMING = re.compile(r"\s*(=== [A-Z]+ |--- [A-Z]+: |(PASS|FAIL|exit status \d+)$|(FAIL|ok  |\?   )\t)")
_VARYING = re.compile(r"(?<=0x)[0-9a-f]{6,}|(?<=goroutine )\d+|(?<=/go-build)\d+")

_TEST = r"(?:Test|Example|Fuzz)\w*"
_DEFINITION = re.compile(rf"^func\s+(?!TestMain\b)({_TEST})\s*\(", re.MULTILINE)
_PACKAGE = re.compile(r"^package\s+(\w+?)(?:_test)?\b", re.MULTILINE)
_OPTIONS = ("-json", "-vet=off", "-count=1", "-timeout=0", "-p=4")
_EVERY_PACKAGE = "*"
# Go starts each test program through this, in its package's folder. No argument may pass 128 KB.
_LAUNCHER = rf"""{runner.WATCHED}
here=${{0%/*}} seconds=$1
shift
export FOLDER=$(realpath --relative-to="$(cat "$here/root")" .)
chosen=$(awk -F '\t' '$1 == ENVIRON["FOLDER"] || $1 == "*" {{ print $2 }}' "$here/chosen" | paste -sd '|')
folder=$FOLDER
unset FOLDER
[ -z "$chosen" ] || [ "${{#chosen}}" -gt 120000 ] || set -- "$@" "-test.run=$chosen"
watched "$seconds" '(=== (RUN|CONT)|--- (PASS|FAIL|SKIP):) ' "$@"
status=$?
printf '\nended %s %s\n' "$status" "$folder" >> "$here/{RESULTS}"
exit "$status"
"""
_CANARY = """package {package}_test

import "testing"

func Test_{token}(t *testing.T) {{ t.Fatal("This test is meant to fail.") }}
"""


@dataclass
class _Package:
    """One test program's events."""

    ended: Recording = field(default_factory=Recording)
    running: dict[str, None] = field(default_factory=dict)
    printed: dict[str, list[str]] = field(default_factory=dict)
    last: tuple[str, str] = ("", "")
    summed_up: bool = False

    def take(self, action: str, test: str, output: str) -> None:
        if action == "output":
            self.summed_up |= output in ("PASS\n", "FAIL\n")
            self.printed.setdefault(test, []).append(output)
        elif test and action in ("run", "cont", "pause", *_STATUSES):
            self.last = (action, test)
            self.running.pop(test, None)
            if action in ("run", "cont"):
                self.running[test] = None
            elif action in _STATUSES:
                self.ended.add(test, TestResult(_STATUSES[action]))

    def said(self, test: str) -> str:
        lines = "".join(self.printed.get(test, ())).split("\n")
        return _without_noise("\n".join(line for line in lines if not _FRAMING.match(line)))

    def results(self) -> dict[str, TestResult]:
        ended = self.ended.tests.items()
        return {name: x if x.passed else TestResult(x.status, self.said(name)) for name, x in ended}

    def to_blame(self, status: int | None) -> dict[str, TestResult]:
        """Fail the tests behind the program's early end. One that panics is reported just before that end."""
        action, last = self.last
        if status == HUNG:
            return dict.fromkeys(self.running or filter(None, [last]), TIMED_OUT)
        how = "was stopped" if status is None else f"ended with status {status}"
        tests = [last] if action == "fail" else list(self.running or filter(None, [last]))
        parents = [test.partition("/")[0] for test in tests]
        ending = f"{self.said('')}\nThe test program {how}.".strip()
        return {
            test: TestResult("failed", shortened(f"{self.said(test)}\n{ending}"))
            for test in dict.fromkeys((*tests, *parents))
        }


def _without_noise(text: str) -> str:
    return shortened(_VARYING.sub("_", text))


def read_events(
    data: bytes, exit_code: int, modules: Mapping[str, str], canaries: Collection[str]
) -> Recording:
    """Read the events, the go command's complaints, and each program's line `ended STATUS FOLDER`."""
    packages: dict[str, _Package] = {}
    statuses: dict[str, int] = {}
    complaints, unbuilt, log = [], [], []
    for line in data.decode(errors="replace").split("\n"):
        action, package, test, output = _event(line)
        log.append(output)
        if not action and (ended := _ENDED.fullmatch(line)):
            statuses[ended[2]] = int(ended[1])
            log.pop()
        elif not test and (failed := _UNBUILT.fullmatch(output)):
            unbuilt.append(_folder(failed[1], modules))
        elif action in ("", "build-output"):
            complaints.append(output)
        elif package:
            packages.setdefault(_folder(package, modules), _Package()).take(action, test, output)
    recording = Recording(log="".join(log).strip()[-100_000:])
    for folder, events in sorted(packages.items()):
        if folder in statuses or events.last[1]:
            _add_results(recording, folder, events, statuses.get(folder), canaries)
    unbuilt = sorted(set(unbuilt) - statuses.keys())
    complaint = _without_noise("".join(complaints))
    if unbuilt or (exit_code and complaint and not statuses and not recording.tests):
        recording.compile_error = complaint
        recording.collectors |= dict.fromkeys(unbuilt or [""], TestResult("error", complaint))
    return recording


def _add_results(
    recording: Recording, folder: str, package: _Package, status: int | None, canaries: Collection[str]
) -> None:
    """Add one package's results to `recording`. If its program ended badly, blame a test for that."""
    results = {f"{folder}::{name}": result for name, result in package.results().items()}
    failed = {name for name, result in results.items() if result.status == "failed"}
    whole = package.summed_up and not package.running and status == (1 if failed else 0)
    if whole and (not canaries or not failed.isdisjoint(canaries)):
        recording.add_all(results)
        return
    blamed = {f"{folder}::{name}": result for name, result in package.to_blame(status).items()}
    blamed = {name: result for name, result in blamed.items() if name not in canaries}
    if canaries:  # Every other test runs again.
        inside = {x: result for x, result in results.items() if not blamed.keys().isdisjoint(_parents(x))}
        recording.add_broken_off(inside | blamed)
    else:
        recording.add_all(results | blamed)
    if not blamed:
        said = f"{package.said('')}\nThe test program ended with status {status} outside any test."
        recording.collectors[folder] = TIMED_OUT if status == HUNG else TestResult("error", said.strip())


def _parents(test: str) -> Iterator[str]:
    return islice((test[: slash.start()] for slash in re.finditer("/", test)), _DEEPEST_SUBTEST)


def _event(line: str) -> tuple[str, str, str, str]:
    """Give a line's action, package, test and output. A line that is no event is output with no action."""
    try:
        event = json.loads(line)
        action, package, test, output = (
            event.get(key, "").encode(errors="replace").decode()
            for key in ("Action", "Package", "Test", "Output")
        )
    except (ValueError, AttributeError, RecursionError):
        return "", "", "", f"{line}\n"
    return action, package, test, output


def _folder(package: str, modules: Mapping[str, str]) -> str:
    inside = [(name, folder) for folder, name in modules.items() if f"{package}/".startswith(f"{name}/")]
    if not inside:
        return package
    name, folder = max(inside)
    return posixpath.normpath(folder + package.removeprefix(name))


def _split(name: str) -> tuple[str, str]:
    """Split a name into its folder, which a published name lacks, and the test with any subtest."""
    folder, _, test = name.partition("::")
    return ("", name) if not test or re.match(rf"{_TEST}/", name) else (folder, test)


def _pattern(test: str) -> str:
    escaped = re.sub(r"[]\[.+*?()|{}^$\\]", r"\\\g<0>", test)
    return "/".join(f"^{part}$" for part in escaped.split("/"))


def _tests_by_file(files: Tree) -> dict[str, list[str]]:
    paths = (path for path in files if path.endswith("_test.go") and project.is_built(path))
    return {path: tests for path in paths if (tests := _DEFINITION.findall(read_text(files, path)))}


class GoTest(TestRunner):
    @cached_property
    def _modules(self) -> dict[str, str]:
        return project.modules(self.tree)

    @cached_property
    def _tests(self) -> dict[str, list[str]]:
        return _tests_by_file(self.tree)

    def typed_command(self, file: str) -> str:
        module = project.module_of(package := project.folder_of(file), self._modules)
        command = shlex.join(
            ["go", "test", f"./{posixpath.relpath(f'/{package}', f'/{module}')}" if file else "./..."]
        )
        return command if module == "." else f"cd {shlex.quote(module)} && {command}"

    def invocation(self, request: Request) -> Invocation:
        folder, results = request.folder, f"{request.folder}/{RESULTS}"
        if request.targets is None:
            (packages, chosen), flags, script = self._to_grade(request), list[str](), list[str]()
        else:
            packages, chosen, flags, script = self._asked_for(request.targets, f"{folder}/chosen")
        launch = ("-exec", f"bash {folder}/launch.sh {request.test_timeout}")
        script += [f"pwd -P > {folder}/root", "status=0"]
        for command in self._in_modules([*_OPTIONS, *launch], packages, [*request.args, *flags]):
            script.append(f"{command} >> {results} 2>&1 || status=$?")
        listing = "".join(f"{place}\t{_pattern(test)}\n" for place, test in chosen)
        inputs = {"launch.sh": _LAUNCHER, "chosen": listing, "go.sh": "\n".join([*script, "exit $status"])}
        return Invocation(f"bash {folder}/go.sh", {x: y.encode(errors="replace") for x, y in inputs.items()})

    def read(self, request: Request, recorded: bytes, exit_code: int, output: str) -> Recording:
        return read_events(recorded, exit_code, self._modules, set(request.canary.ids))

    def canary(self, files: Sequence[str], token: str) -> Canary:
        """Put a canary among each package's external tests. It is last by name, so it runs last."""
        ids, sources = [], {}
        for folder, paths in self._packages(files).items():
            names = Counter(x[1] for path in paths if (x := _PACKAGE.search(read_text(self.tree, path))))
            source = _CANARY.format(package=max(names, key=names.__getitem__, default="main"), token=token)
            sources[posixpath.normpath(f"{folder}/zzzz{token}_test.go")] = source.encode()
            ids.append(f"{folder}::Test_{token}")
        return Canary(tuple(ids), sources)

    def defining_tests(self, files: Tree) -> list[str]:
        """List the test files, and for new test data those of the package above its folder."""
        owners = {project.folder_of(x[: at.start()]) for x in files if (at := re.search(r"\btestdata/", x))}
        return [*_tests_by_file(files), *(x for x in self._tests if project.folder_of(x) in owners)]

    def files_of(self, names: Iterable[str], hidden: Tree) -> list[str]:
        """Find the files of `names`. A name with no folder is looked for beside the hidden tests first."""
        near = set(map(project.folder_of, self.defining_tests(hidden)))
        defined: dict[str, list[str]] = {}
        for path, tests in (self._tests | _tests_by_file(hidden)).items():
            for test in tests:
                defined.setdefault(test, []).append(path)
        files: dict[str, None] = {}
        for folder, test in map(_split, names):
            paths = defined.get(test.partition("/")[0], [])
            best = [x for x in paths if project.folder_of(x) in ({folder} if folder else near)]
            files |= dict.fromkeys(best if best or folder else paths)
        return list(files)

    def selector(self, name: str) -> str:
        """Select a subtest's whole test, since subtests may depend on each other."""
        folder, test = _split(name)
        return f"{folder}::{test.partition('/')[0]}".removeprefix("::")

    def aliases(self, name: str) -> set[str]:
        return {_split(name)[1]}

    def for_swebench(self, names: Sequence[str], hidden: Tree) -> SwebenchForm:
        packages = list(dict.fromkeys(map(project.folder_of, self.files_of(names, hidden))))
        commands = self._in_modules(["-v", "-vet=off", "-count=1"], packages, self.recipe.test_args or ())
        return SwebenchForm(" || true\n".join(commands), "parse_log_gotest", lambda name: _split(name)[1])

    def _packages(self, files: Sequence[str]) -> dict[str, list[str]]:
        """Give the test files by folder, for the packages of `files`, or else for the main modules."""
        wanted, found = set(map(project.folder_of, files)), dict[str, list[str]]()
        for path in self._tests:
            folder = project.folder_of(path)
            if folder in wanted if files else project.module_of(folder, self._modules) in self._main_modules:
                found.setdefault(folder, []).append(path)
        return found

    @property
    def _main_modules(self) -> list[str]:
        return ["."] if "." in self._modules or not self._modules else list(self._modules)

    def _to_grade(self, request: Request) -> tuple[list[str], list[tuple[str, str]]]:
        packages, chosen, only = [], [], set(request.only)
        canaries = dict(map(_split, request.canary.ids))
        for folder, paths in self._packages(request.files).items():
            tests = [
                test
                for path in paths
                for test in self._tests[path]
                if (not only or test in only or f"{folder}::{test}" in only)
                and f"{folder}::{test}" not in request.done
            ]
            if tests:
                packages.append(folder)
                chosen += [(folder, test) for test in (*tests, canaries.get(folder)) if test]
        return packages, chosen

    def _asked_for(
        self, targets: Sequence[str], listing: str
    ) -> tuple[list[str], list[tuple[str, str]], list[str], list[str]]:
        """Give the agent's packages, tests and flags, and commands that list a file's tests in `listing`."""
        words, flags = split_at_flags(targets)
        packages, chosen, script = [], [], []
        for target in words:
            place, test = (
                _split(target) if "::" in target or re.fullmatch(rf"{_TEST}(/.*)?", target) else (target, "")
            )
            path = posixpath.normpath(from_root(place))
            folder = project.folder_of(path) if path.endswith(".go") else path
            if test:
                chosen.append((folder if place else _EVERY_PACKAGE, test))
            elif path.endswith("_test.go"):
                names = rf"sed -nE 's/^func +((Test|Example|Fuzz)\w*) *\(.*/\1/p' ./{shlex.quote(path)}"
                each = f"""printf '%s\\t^%s$\\n' {shlex.quote(folder)} "$test" """
                script.append(f"{names} | while read -r test; do {each}; done >> {listing}")
            if place:
                packages.append(folder if test or path.endswith((".go", "...")) else f"{folder}/...")
        return packages or [f"{x}/..." for x in self._main_modules], chosen, flags, script

    def _in_modules(self, options: Sequence[str], packages: Sequence[str], flags: Sequence[str]) -> list[str]:
        """Give one go command for each module, since none can serve two."""
        by_module: dict[str, list[str]] = {}
        for package in packages:
            module = project.module_of(package, self._modules)
            by_module.setdefault(module, []).append(f"./{posixpath.relpath(f'/{package}', f'/{module}')}")
        return [
            f"(cd ./{shlex.quote(module)} && {shlex.join(['go', 'test', *options, *inside, *flags])})"
            for module, inside in by_module.items()
        ]
