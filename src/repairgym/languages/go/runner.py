"""Running `go test`. An id is a package's folder and Go's own name: `pkg/sum::TestAdd/zero`."""

import posixpath
import re
import shlex
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property

from repairgym.languages import shell
from repairgym.languages.go import modules
from repairgym.languages.go.events import read_events
from repairgym.languages.runner import (
    RESULTS,
    Canary,
    Invocation,
    Recording,
    Request,
    SwebenchForm,
    TestRunner,
    split_at_flags,
)
from repairgym.patches.changes import Tree
from repairgym.patches.paths import from_root

_TEST = r"(?:Test|Example|Fuzz)\w*"
_DEFINITION = re.compile(rf"^func\s+(?!TestMain\b)({_TEST})\s*\(", re.MULTILINE)
_PACKAGE = re.compile(r"^package\s+(\w+?)(?:_test)?\b", re.MULTILINE)
_OPTIONS = ("-json", "-vet=off", "-count=1", "-timeout=0", "-p=4")
_EVERY_PACKAGE = "*"
# Go starts each test program through this, in its package's folder. No argument may pass 128 KB.
_LAUNCHER = rf"""{shell.WATCHED}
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


def _split(name: str) -> tuple[str, str]:
    """The folder, which a published name lacks, and the test with any subtest."""
    folder, _, test = name.partition("::")
    return ("", name) if not test or re.match(rf"{_TEST}/", name) else (folder, test)


def _pattern(test: str) -> str:
    escaped = re.sub(r"[]\[.+*?()|{}^$\\]", r"\\\g<0>", test)
    return "/".join(f"^{part}$" for part in escaped.split("/"))


def _tests_by_file(files: Tree) -> dict[str, list[str]]:
    paths = (path for path in files if path.endswith("_test.go") and modules.is_built(path))
    return {path: tests for path in paths if (tests := _DEFINITION.findall(modules.text(files, path)))}


class GoTest(TestRunner):
    @cached_property
    def _modules(self) -> dict[str, str]:
        return modules.modules(self.tree)

    @cached_property
    def _tests(self) -> dict[str, list[str]]:
        return _tests_by_file(self.tree)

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
        """In the package's external tests, and last by name, so that it runs after all the others."""
        ids, sources = [], {}
        for folder, paths in self._packages(files).items():
            names = Counter(x[1] for path in paths if (x := _PACKAGE.search(modules.text(self.tree, path))))
            source = _CANARY.format(package=max(names, key=names.__getitem__, default="main"), token=token)
            sources[posixpath.normpath(f"{folder}/zzzz{token}_test.go")] = source.encode()
            ids.append(f"{folder}::Test_{token}")
        return Canary(tuple(ids), sources)

    def defining_tests(self, files: Tree) -> list[str]:
        """New test data belongs to the package above its folder."""
        owners = {modules.folder_of(x[: at.start()]) for x in files if (at := re.search(r"\btestdata/", x))}
        return [*_tests_by_file(files), *(x for x in self._tests if modules.folder_of(x) in owners)]

    def files_of(self, names: Iterable[str], hidden: Tree) -> list[str]:
        """A name with no folder is looked for beside the hidden tests first."""
        near = set(map(modules.folder_of, self.defining_tests(hidden)))
        defined: dict[str, list[str]] = {}
        for path, tests in (self._tests | _tests_by_file(hidden)).items():
            for test in tests:
                defined.setdefault(test, []).append(path)
        files: dict[str, None] = {}
        for folder, test in map(_split, names):
            paths = defined.get(test.partition("/")[0], [])
            best = [x for x in paths if modules.folder_of(x) in ({folder} if folder else near)]
            files |= dict.fromkeys(best if best or folder else paths)
        return list(files)

    def selector(self, name: str) -> str:
        """Subtests may lean on each other, so their test runs whole."""
        folder, test = _split(name)
        return f"{folder}::{test.partition('/')[0]}".removeprefix("::")

    def aliases(self, name: str) -> set[str]:
        return {_split(name)[1]}

    def for_swebench(self, names: Sequence[str], hidden: Tree) -> SwebenchForm:
        packages = list(dict.fromkeys(map(modules.folder_of, self.files_of(names, hidden))))
        commands = self._in_modules(["-v", "-vet=off", "-count=1"], packages, self.recipe.test_args or ())
        return SwebenchForm(" || true\n".join(commands), "parse_log_gotest", lambda name: _split(name)[1])

    def _packages(self, files: Sequence[str]) -> dict[str, list[str]]:
        """The files with tests, by folder, of the packages that `files` lie in; or of the main modules."""
        wanted, found = set(map(modules.folder_of, files)), dict[str, list[str]]()
        for path in self._tests:
            folder = modules.folder_of(path)
            if folder in wanted if files else modules.module_of(folder, self._modules) in self._main_modules:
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
        """Packages, tests, flags, and commands that add to `listing` the tests that a file has by now."""
        words, flags = split_at_flags(targets)
        packages, chosen, script = [], [], []
        for target in words:
            place, test = (
                _split(target) if "::" in target or re.fullmatch(rf"{_TEST}(/.*)?", target) else (target, "")
            )
            path = posixpath.normpath(from_root(place))
            folder = modules.folder_of(path) if path.endswith(".go") else path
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
        """One go command serves one module."""
        by_module: dict[str, list[str]] = {}
        for package in packages:
            module = modules.module_of(package, self._modules)
            by_module.setdefault(module, []).append(f"./{posixpath.relpath(f'/{package}', f'/{module}')}")
        return [
            f"(cd ./{shlex.quote(module)} && {shlex.join(['go', 'test', *options, *inside, *flags])})"
            for module, inside in by_module.items()
        ]
