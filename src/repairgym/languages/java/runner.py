"""Runs tests through Maven or Gradle, and reads their JUnit reports.

An id is a class and a method, as in `org.calc.SumTest::sum`. Results come from the reports alone. The console
gives the compiler's message, and the class to blame for an early end. A module's passes count only if its
canary failed.
"""

import posixpath
import re
import shlex
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from repairgym.languages import runner
from repairgym.languages.java import project
from repairgym.languages.java.project import GRADLE, MAVEN, JavaTest
from repairgym.languages.reports import read_junit
from repairgym.languages.runner import (
    HUNG,
    REPORT_END,
    RESULTS,
    TIMED_OUT,
    Canary,
    Invocation,
    Recording,
    Request,
    TestRunner,
    shortened,
    split_at_flags,
    without_colours,
)
from repairgym.patches.changes import Tree, from_root
from repairgym.verdict import TestResult, severity

STARTED, ENDED = r"^(\[INFO\] )?Running \S+$", r"^(\[[A-Z]+\] )?Tests run: "
"""These patterns are also given to grep."""
_PROGRESS = re.compile(f"{STARTED}|{ENDED}", re.MULTILINE)
_CRASHED = re.compile(
    r"forked VM terminated without|There was an error in the forked process"
    r"|Test Executor \d+' finished with non-zero|Could not complete execution for Gradle Test"
)
_FRAMEWORK_FRAME = re.compile(
    r"(?m)^[ \t]++at (?:app//)?(java\.base[@/]|(sun|jdk|java|junit|worker|com\.sun"
    r"|org\.(junit|gradle|testng|apache\.maven))\.).*\n?"
)
_ADDRESS = re.compile(r"(?<=\w@)[0-9a-f]{5,8}\b")
_MAVENS_ADVICE = re.compile(
    r"-> \[Help 1\].*|^\[ERROR\] Failed to execute goal[^\n]*Compilation failure.*", re.DOTALL | re.MULTILINE
)

# Unlike `runner.WATCHED`, this counts only while a test runs, since the command also compiles. It ends forks.
_WATCHED = f"""
setsid "$@" > "$here/console" 2>&1 &
tool=$!
(
  seen= idle=0
  while [ "$idle" -lt "$seconds" ] && sleep 1; do
    now=$(grep -anE -e '{STARTED}' -e '{ENDED}' "$here/console" | tail -n 1)
    if [[ $now = "$seen" && $now = *Running* ]]; then idle=$((idle + 1)); else idle=0 seen=$now; fi
  done
  : > "$here/hung"
  kill -9 -- "-$tool"
) >/dev/null 2>&1 &
watcher=$!
wait "$tool" 2>/dev/null
status=$?
kill -9 -- "$watcher" "-$tool" 2>/dev/null
! rm "$here/hung" 2>/dev/null || status={runner.HUNG}
exit "$status"
"""
_GRADLE_TASK = """
def lines = { name -> new File(initscript.sourceFile.parentFile, name).readLines('UTF-8') }
def modules = lines('modules'), chosen = lines('chosen'), skipped = lines('skipped')
def running = { println "Running ${it.className}" }
projectsEvaluated {
  def root = gradle.rootProject
  def wanted = root.allprojects.findAll { !modules || (root.relativePath(it.projectDir) ?: '.') in modules }
  def tests = wanted.collect { it.tasks.findByName('test') }.findAll { it instanceof Test }
  root.task('chosenTests').dependsOn(tests)
  tests.each { test ->
    test.ignoreFailures = true
    test.failFast = false
    test.outputs.upToDateWhen { false }
    test.outputs.cacheIf { false }
    test.filter.failOnNoMatchingTests = false
    chosen.each { test.filter.includeTestsMatching(it) }
    skipped.each { test.filter.excludeTestsMatching(it) }
    test.beforeTest(running)
    test.afterTest { _, result -> println 'Tests run: 1' }
  }
}
"""
_CANARY_METHOD = "testMustFail"
_LONGEST_ARGUMENT = 120_000


def _id(case: Mapping[str, str], suites: tuple[str, ...]) -> str:
    """Give a test's id, which is the same under both tools although Gradle writes `()`."""
    place, name = case.get("classname") or "".join(suites[-1:]), case.get("name", "").removesuffix("()")
    return f"{place}::{name}" if name not in ("", place) else place


def outer_class(name: str) -> str:
    return re.split(r"::|[$#( ]", name)[0]


def _without_noise(result: TestResult) -> TestResult:
    return TestResult(result.status, _ADDRESS.sub("_", _FRAMEWORK_FRAME.sub("", result.message)).strip())


def read_results(
    recorded: bytes, exit_code: int, canaries: Collection[str], canary_for: Callable[[str], str | None]
) -> Recording:
    """Read the reports and then the console in `recorded`. `canary_for` finds a class's module's canary."""
    *reports, printed = recorded.split(REPORT_END)
    console = without_colours(printed.decode(errors="replace"))
    found, recording = Recording(), Recording(log=console.strip()[-100_000:])
    for report in filter(None, (read_junit(data, _id) for data in reports)):
        for name, result in report.tests.items():
            found.add(name, _without_noise(result))
            if "::" not in name and severity(result) == 2:  # Its set-up failed.
                recording.collectors[name] = _without_noise(result)
    if exit_code == HUNG or exit_code > 128 or _CRASHED.search(console):
        _blame(recording, console, exit_code)
        if not canaries:
            recording.tests |= found.tests
        return recording
    failed = {name for name in canaries if severity(found.tests.get(name, TestResult("passed"))) == 2}
    for name, result in found.tests.items():
        own = canary_for(outer_class(name))
        if not canaries or not result.passed or name in canaries or (own in failed if own else failed):
            recording.add(name, result)
    if exit_code:
        recording.compile_error = _complaint(console)
        recording.collectors[""] = TestResult("error", recording.compile_error)
    return recording


def _blame(recording: Recording, console: str, exit_code: int) -> None:
    """Fail the class that was running at an early end. It fails whole, since a report covers a class."""
    started = [line[0].rpartition(" ")[2] for line in _PROGRESS.finditer(console) if "Running" in line[0]]
    ended = TestResult("failed", "The JVM ended before this class's tests did.")
    result = TIMED_OUT if exit_code == HUNG else ended
    place = outer_class(started[-1]) if started else ""
    recording.collectors[place] = result
    recording.add_broken_off({place: result} if place else {})


def _complaint(console: str) -> str:
    if "[ERROR]" in console:
        errors = console[console.index("[ERROR]") :]
        said = _MAVENS_ADVICE.sub("", errors).split("\n")
        return shortened("\n".join(x for x in said if not x.startswith(("[INFO]", "[WARNING]"))))
    said = console.partition("\n* Try:")[0].split("\n")
    return shortened(
        "\n".join(x for x in said if x and not x.startswith(("> Task ", "To honour", "Daemon ")))
    )


@dataclass(frozen=True)
class _Choice:
    """The modules and tests to run. An empty list means all."""

    modules: Sequence[str]
    tests: Sequence[tuple[str, str]]
    """Each is a class with a method, which may be empty."""
    skipped: Sequence[str] = ()


def _split(name: str) -> tuple[str, str]:
    """Split one of our ids, or a published name, into its class and method."""
    if found := re.fullmatch(r"([^:# ]+)\(([\w.$]+)\)", name):
        return found[2], found[1]
    place, *method = re.split(r"::|#| > ", name, maxsplit=1)
    return place, "".join(method)


class _JavaRunner(TestRunner):
    _REPORTS: str

    @abstractmethod
    def _command(self, choice: _Choice, folder: str) -> tuple[list[str], dict[str, str]]:
        """Give the tool's command, and the files for the request's folder."""

    @cached_property
    def _tests(self) -> dict[str, JavaTest]:
        return project.java_tests(self.tree)

    @cached_property
    def _modules(self) -> dict[str, list[JavaTest]]:
        return project.by_module(self._tests)

    @cached_property
    def _by_name(self) -> dict[str, list[JavaTest]]:
        found: dict[str, list[JavaTest]] = {}
        for test in self._tests.values():
            for name in {test.name, test.name.rpartition(".")[2]}:
                found.setdefault(name, []).append(test)
        return found

    def invocation(self, request: Request) -> Invocation:
        folder, (words, flags) = request.folder, split_at_flags(request.targets or ())
        choice = self._to_grade(request) if request.targets is None else self._asked_for(words)
        command, inputs = self._command(choice, folder)
        tool = shlex.join([*command, *request.args, *flags])
        run = f"{tool} > {folder}/console 2>&1"
        if request.test_timeout:
            run = f"here={folder} seconds={request.test_timeout}\nset -- {tool}\n{_WATCHED}"
        results = f"{folder}/{RESULTS}"
        inputs["java.sh"] = f"""({runner.with_reports(run, self._REPORTS, results)})
status=$?
tail -c 4000000 {folder}/console | {runner.WITHOUT_REPORT_ENDS} >> {results}
exit $status"""
        return Invocation(
            f"bash {folder}/java.sh", {x: text.encode(errors="replace") for x, text in inputs.items()}
        )

    def read(self, request: Request, recorded: bytes, exit_code: int, output: str) -> Recording:
        canaries = self._canaries(request)

        def canary_for(name: str) -> str | None:
            return next(
                (canaries[x.module] for x in self._by_name.get(name, ()) if x.module in canaries), None
            )

        return read_results(recorded, exit_code, set(request.canary.ids), canary_for)

    def canary(self, files: Sequence[str], token: str) -> Canary:
        """Add a class to each module that is last by name, and matches both of Surefire's usual patterns."""
        ids, sources = [], {}
        for number, module in enumerate(self._modules_of(files) or self._modules):
            name = f"Test{token}x{number}Test"
            path, source = project.failing_class(self.tree, self._modules[module], name)
            sources[path] = source.encode()
            ids.append(f"zzzz.{name}::{_CANARY_METHOD}")
        return Canary(tuple(ids), sources)

    def defining_tests(self, files: Tree) -> list[str]:
        return list(filter(project.is_named_like_a_test, project.java_tests(files)))

    def files_of(self, names: Iterable[str], hidden: Tree) -> list[str]:
        by_name = self.with_files(hidden)._by_name
        found = (test.path for name in names for test in by_name.get(outer_class(_split(name)[0]), ()))
        return list(dict.fromkeys(found))

    def selector(self, name: str) -> str:
        """Select a method's whole class, since methods may depend on each other."""
        return outer_class(_split(name)[0])

    def aliases(self, name: str) -> set[str]:
        place, method = _split(name)
        classes = {x for whole in (place, outer_class(place)) for x in (whole, whole.rpartition(".")[2])}
        methods = {method, re.split(r"[(\[{]", method)[0]} - {""}
        forms = ("{}#{}", "{} > {}", "{} > {}()", "{1}({0})")
        return classes | {form.format(x, y) for form in forms for x in classes for y in methods}

    def _modules_of(self, files: Iterable[str]) -> list[str]:
        return list(dict.fromkeys(self._tests[path].module for path in files if path in self._tests))

    def _canaries(self, request: Request) -> dict[str, str]:
        return dict(zip(self._modules_of(request.files) or self._modules, request.canary.ids, strict=False))

    def _to_grade(self, request: Request) -> _Choice:
        skipped = [name for name in request.done if "::" not in name]
        classes = dict.fromkeys(self._tests[path].name for path in request.files if path in self._tests)
        chosen = [*(x for x in classes if x not in skipped), *map(outer_class, request.canary.ids)]
        if not classes or sum(2 * len(name) + 4 for name in chosen) > _LONGEST_ARGUMENT:
            chosen = []
        return _Choice(self._modules_of(request.files), [(name, "") for name in chosen], skipped)

    def _asked_for(self, targets: Sequence[str]) -> _Choice:
        """Find the agent's targets. A class that the snapshot lacks is looked for in every module."""
        tests: list[tuple[str, str]] = []
        for target in targets:
            path = posixpath.normpath(from_root(target))
            inside = [x for x in self._tests.values() if f"{x.path}/".startswith(f"{path}/")]
            if path == ".":
                return _Choice((), ())
            if inside:
                tests += [
                    (x.name, "") for x in inside if x.path == path or project.is_named_like_a_test(x.path)
                ]
            else:
                place, method = _split(posixpath.basename(path).removesuffix(".java"))
                tests.append((place, re.split(r"[(\[]", method)[0]))
        known = [self._by_name.get(outer_class(place), []) for place, _ in tests]
        return _Choice(
            self._modules_of(x.path for found in known for x in found) if all(known) else (), tests
        )


class Maven(_JavaRunner):
    _REPORTS = "**/target/surefire-reports/**/TEST-*.xml"

    def typed_command(self, file: str) -> str:
        name = posixpath.basename(file).rpartition(".")[0]
        chosen = [f"-Dtest={name}", "-Dsurefire.failIfNoSpecifiedTests=false"] if file else []
        return shlex.join(["mvn", "-B", "-o", "test", *chosen])

    def _command(self, choice: _Choice, folder: str) -> tuple[list[str], dict[str, str]]:
        command = [*MAVEN, "-o", "test", "-Dmaven.test.failure.ignore", "-Dsurefire.runOrder=alphabetical"]
        command += ["-DfailIfNoTests=false", "-Dsurefire.failIfNoSpecifiedTests=false"]
        patterns = [
            f"{place}#{method}" if method else self._with_nested(place) for place, method in choice.tests
        ]
        if patterns := patterns or [f"!{name}" for name in choice.skipped]:
            command.append(f"-Dtest={','.join(patterns)}")
        if choice.modules and all(
            posixpath.normpath(f"{x}/{project.POM}") in self.tree for x in choice.modules
        ):
            command += ["-am", "-pl", ",".join(choice.modules)]
        return command, {}

    def _with_nested(self, name: str) -> str:
        is_nested = any(b"@Nested" in self.tree[test.path].data for test in self._by_name.get(name, ()))
        return f"{name},{name}$*" if is_nested else name


class Gradle(_JavaRunner):
    _REPORTS = "**/build/test-results/**/TEST-*.xml"

    def typed_command(self, file: str) -> str:
        module, found, _ = f"/{file}".partition("/src/")
        name = posixpath.basename(file).rpartition(".")[0]
        chosen = [f"{module.replace('/', ':')}:test", "--tests", name] if found else ["test"]
        return shlex.join(["gradle", "--no-daemon", "--offline", *chosen])

    def _command(self, choice: _Choice, folder: str) -> tuple[list[str], dict[str, str]]:
        chosen = [
            x
            for place, method in choice.tests
            for x in ([f"{place}.{method}"] if method else [place, f"{place}$*"])
        ]
        lists = {"modules": choice.modules, "chosen": chosen, "skipped": choice.skipped}
        inputs = {name: "\n".join(lines) for name, lines in lists.items()} | {"tests.gradle": _GRADLE_TASK}
        return [*GRADLE, "--offline", "-I", f"{folder}/tests.gradle", "chosenTests"], inputs
