"""Reading the JUnit reports of a Maven or Gradle run, and its console.

Results come from the reports alone. The console gives the compiler's message and the class to blame for an
early end. A module's passes count only if its canary failed.
"""

import re
from collections.abc import Callable, Collection, Mapping

from repairgym.languages.reports.junit import read_junit
from repairgym.languages.runner import TIMED_OUT, Recording, shortened, without_colours
from repairgym.languages.shell import HUNG, REPORT_END
from repairgym.verdict import TestResult, severity

STARTED, ENDED = r"^(\[INFO\] )?Running \S+$", r"^(\[[A-Z]+\] )?Tests run: "
"""For grep too."""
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


def _id(case: Mapping[str, str], suites: tuple[str, ...]) -> str:
    """The same under both tools: only Gradle writes `()`."""
    place, name = case.get("classname") or "".join(suites[-1:]), case.get("name", "").removesuffix("()")
    return f"{place}::{name}" if name not in ("", place) else place


def outer_class(name: str) -> str:
    return re.split(r"::|[$#( ]", name)[0]


def _steady(result: TestResult) -> TestResult:
    return TestResult(result.status, _ADDRESS.sub("_", _FRAMEWORK_FRAME.sub("", result.message)).strip())


def read_results(
    recorded: bytes, exit_code: int, canaries: Collection[str], canary_for: Callable[[str], str | None]
) -> Recording:
    """`recorded` is the reports and then the console. `canary_for` gives the one in a class's module."""
    *reports, printed = recorded.split(REPORT_END)
    console = without_colours(printed.decode(errors="replace"))
    found, recording = Recording(), Recording(log=console.strip()[-100_000:])
    for report in filter(None, (read_junit(data, _id) for data in reports)):
        for name, result in report.tests.items():
            found.add(name, _steady(result))
            if "::" not in name and severity(result) == 2:  # Its set-up failed.
                recording.collectors[name] = _steady(result)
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
    """A report is written for a whole class, so the whole class fails."""
    started = [line[0].rpartition(" ")[2] for line in _PROGRESS.finditer(console) if "Running" in line[0]]
    result = (
        TIMED_OUT
        if exit_code == HUNG
        else TestResult("failed", "The JVM ended before this class's tests did.")
    )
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
