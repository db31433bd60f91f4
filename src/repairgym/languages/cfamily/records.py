"""Reading what the scripts in the sandbox recorded: a kind, a name and a text, each after a zero byte."""

import posixpath
import re
from collections.abc import Collection, Mapping

from repairgym.languages.cfamily import project
from repairgym.languages.python.pytest_runner import without_addresses
from repairgym.languages.reports.junit import read_junit
from repairgym.languages.runner import TIMED_OUT, Recording, room_for_names, shortened
from repairgym.patches.changes import Tree
from repairgym.patches.paths import REPO_ROOT
from repairgym.verdict import TestResult, severity

_AUTOMAKE = {"PASS": "passed", "SKIP": "skipped", "XFAIL": "xfailed", "ERROR": "error"}
_PROGRESS = re.compile(
    r"(?m)^(\[\d+/\d+\] .*|FAILED: .*\n.*|ninja: (Entering|build stopped).*|make(\[\d+\])?: .*Error \d+"
    r"|Making \w+ in .*|  [A-Z]{2,6} {2,}\S+|libtool: (compile|link): .*)(\n|\Z)"
)
_VARYING = re.compile(r"(?m)^(\[[ =A-Z-]{10}\] .*|Note: Google Test filter.*)\n|(?<=/tmp/cc)\w{6}")
_EXITS_WELL = re.compile(r"\b(_?exit|_Exit|quick_exit|pthread_exit)\s*\((?!\s*(EXIT_FAILURE|-?[1-9]))")
_LEFT = TestResult("failed", "The program ended with status 0, which its main function did not return.")


def read_records(recorded: bytes, tree: Tree, canaries: Collection[str]) -> Recording:
    records = _by_kind(recorded)

    def texts(kind: str) -> dict[str, str]:
        return {name: _plain(data.decode(errors="replace")) for name, data in records.get(kind, ())}

    said = (_PROGRESS.sub("", data.decode(errors="replace")) for _, data in records.get("compiler", ()))
    found = Recording(compile_error=_plain("\n".join(dict.fromkeys(said))))
    found.collectors = dict.fromkeys(texts("unbuilt"), TestResult("error", found.compile_error))

    printed, by_case, hung = texts("printed"), texts("by-case"), texts("hung")
    wholes = Recording()
    for name, data in records.get("trs", ()):
        wholes.add(name, _by_trs(data, printed.get(name, "")))
    for _, data in records.get("ctest", ()):
        wholes.add_all((read_junit(data, lambda case, _: case.get("name", "")) or Recording()).tests)
    mains = {name: _file_of(place) for name, place in texts("left").items()}
    must_return = {path for path in set(mains.values()) if _must_return(path, tree)}
    left = {name for name, path in mains.items() if path in must_return}
    for name, result in wholes.tests.items():
        if name not in by_case and name not in hung:
            found.add(name, _LEFT if result.passed and name in left else _tidied(result))

    for kind in ("cases", "guarded-cases"):
        for program, data in records.get(kind, ()):
            _add_cases(found, program, data, canaries, guarded=kind != "cases")
    for name, message in texts("crashed").items():
        found.add(name, TestResult("failed", message))
    found.tests |= dict.fromkeys(hung, TIMED_OUT)
    reported = {name.partition("::")[0] for name in found.tests}
    for program, message in texts("broke-off").items():
        if program not in reported:
            found.collectors[program] = TestResult(
                "failed", f"{message}\nThe program wrote no report.".strip()
            )
    return found


def _by_kind(recorded: bytes) -> dict[str, list[tuple[str, bytes]]]:
    fields, records = recorded.split(b"\0")[1:], dict[str, list[tuple[str, bytes]]]()
    for kind, name, data in zip(fields[::3], fields[1::3], fields[2::3], strict=False):
        records.setdefault(kind.decode(errors="replace"), []).append((name.decode(errors="replace"), data))
    return records


def _plain(message: str) -> str:
    return shortened(without_addresses(_VARYING.sub("", message)))


def _tidied(result: TestResult) -> TestResult:
    return TestResult(result.status, _plain(result.message))


def _by_trs(data: bytes, printed: str) -> TestResult:
    """One script may report several results. A skipped one among passes does no harm."""
    words = re.findall(r"(?m)^:test-result: *(\w+)", data.decode(errors="replace"))
    results = [TestResult(_AUTOMAKE.get(word, "failed"), printed) for word in words or ["ERROR"]]
    worst = max(results, key=severity)
    return TestResult("passed") if "PASS" in words and severity(worst) < 2 else worst


def _file_of(place: str) -> str:
    """Of `FILE:LINE`."""
    return posixpath.normpath(place.rpartition(":")[0]).removeprefix(f"{REPO_ROOT}/")


def _must_return(path: str, tree: Tree) -> bool:
    """Whether the program whose main is in this file is a test that never exits with 0 by itself."""
    if path not in tree:  # It is a framework's.
        return True
    included = set(
        map(posixpath.basename, re.findall(r'#\s*include\s*["<]([^">\n]+)', project.text(tree, path)))
    )
    helpers = [x for x in tree if posixpath.basename(x) in included and project.test_folder(x)]
    return project.is_test(path) and not any(
        _EXITS_WELL.search(project.text(tree, x)) for x in (path, *helpers)
    )


def _case_name(case: Mapping[str, str], _suites: tuple[str, ...]) -> str:
    return "" if case.get("status") == "notrun" else f"{case.get('classname', '')}.{case.get('name', '')}"


def _add_cases(found: Recording, program: str, data: bytes, canaries: Collection[str], guarded: bool) -> None:
    # GoogleTest 1.10 marks a skipped case in no other way.
    report = read_junit(data.replace(b'status="run" result="skipped"', b'status="skipped"'), _case_name)
    cases = {name: result for name, result in (report or Recording()).tests.items() if name}
    if len(program) * len(cases) > room_for_names(data):
        return
    own = [cases[name].status for name in canaries if name in cases]
    is_trusted = set(own) == {"failed"} or not guarded
    for name, result in cases.items():
        if name in canaries:
            found.add(name, result)
        elif is_trusted or not result.passed:
            found.add(f"{program}::{name}", _tidied(result))
