"""Runs a C or C++ project's tests, and reads what the scripts in the sandbox recorded.

An id is a whole test as CTest or Automake names it, or `PROGRAM::Suite.case` for a case of GoogleTest.
"""

import posixpath
import re
import shlex
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property

from repairgym.languages import runner
from repairgym.languages.cfamily import project
from repairgym.languages.documents import read_text
from repairgym.languages.python.pytest_runner import without_addresses
from repairgym.languages.reports import read_junit
from repairgym.languages.runner import (
    RESULTS,
    TIMED_OUT,
    Canary,
    Invocation,
    Recording,
    Request,
    TestRunner,
    room_for_names,
    shortened,
    split_at_flags,
)
from repairgym.patches.changes import REPO_ROOT, Tree, from_root
from repairgym.verdict import TestResult, severity

_AUTOMAKE = {"PASS": "passed", "SKIP": "skipped", "XFAIL": "xfailed", "ERROR": "error"}
_PROGRESS = re.compile(
    r"(?m)^(\[\d+/\d+\] .*|FAILED: .*\n.*|ninja: (Entering|build stopped).*|make(\[\d+\])?: .*Error \d+"
    r"|Making \w+ in .*|  [A-Z]{2,6} {2,}\S+|libtool: (compile|link): .*)(\n|\Z)"
)
_VARYING = re.compile(r"(?m)^(\[[ =A-Z-]{10}\] .*|Note: Google Test filter.*)\n|(?<=/tmp/cc)\w{6}")
_EXITS_WELL = re.compile(r"\b(_?exit|_Exit|quick_exit|pthread_exit)\s*\((?!\s*(EXIT_FAILURE|-?[1-9]))")
_LEFT = TestResult("failed", "The program ended with status 0, which its main function did not return.")

_DEFINITION = re.compile(r"(?m)^[ \t]*(?:TYPED_|GTEST_)?TEST(?:_F|_P)?\s*\(\s*(\w+)\s*,\s*(\w+)")
_CASE = re.compile(r"(?:([^\s:]+)::)?(([\w/]+)\.(\w+)[\w/]*)")
_CANARY = "\n\n#ifdef GTEST_TEST\nGTEST_TEST({suite}, {name}) {{ EXPECT_EQ(1, 2); }}\n#endif\n"
_LONGEST_FILTER = 100_000
"""No variable of a process may pass 128 KB."""


def read_records(recorded: bytes, tree: Tree, canaries: Collection[str]) -> Recording:
    """Read the scripts' records. Each is a kind, a name and a text, each after a zero byte."""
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
    """Read an Automake `.trs` file. It may hold several results, and a skip among passes does no harm."""
    words = re.findall(r"(?m)^:test-result: *(\w+)", data.decode(errors="replace"))
    results = [TestResult(_AUTOMAKE.get(word, "failed"), printed) for word in words or ["ERROR"]]
    worst = max(results, key=severity)
    return TestResult("passed") if "PASS" in words and severity(worst) < 2 else worst


def _file_of(place: str) -> str:
    """Give the repository's file of a `FILE:LINE`."""
    return posixpath.normpath(place.rpartition(":")[0]).removeprefix(f"{REPO_ROOT}/")


def _must_return(path: str, tree: Tree) -> bool:
    """Tell whether the program whose main is in this file is a test that never exits with 0 by itself."""
    if path not in tree:  # It is a framework's.
        return True
    included = set(
        map(posixpath.basename, re.findall(r'#\s*include\s*["<]([^">\n]+)', read_text(tree, path)))
    )
    helpers = [x for x in tree if posixpath.basename(x) in included and project.test_folder(x)]
    return project.is_test(path) and not any(_EXITS_WELL.search(read_text(tree, x)) for x in (path, *helpers))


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


def _words(request: Request) -> tuple[list[str], list[str]]:
    """Give the tests that a request asks for, and its flags."""
    if request.targets is None:
        return list(request.only), list(request.args)
    words, flags = split_at_flags(request.targets)
    asked = (re.sub(r"^(\./|\.$)", "", from_root(word)).rstrip("/") for word in words)
    return list(filter(None, asked)), [*request.args, *flags]


class _ScriptRunner(TestRunner):
    def read(self, request: Request, recorded: bytes, exit_code: int, output: str) -> Recording:
        return read_records(recorded, self.tree, request.canary.ids)

    def files_of(self, names: Iterable[str], hidden: Tree) -> list[str]:
        """Find each test's script, or the source that is named after it."""
        wanted = {posixpath.basename(name) for name in names}
        return [
            path
            for path in dict.fromkeys((*hidden, *self.tree))
            if (project.stem(path) if path.endswith(project.SOURCES) else posixpath.basename(path)) in wanted
            and project.is_test(path)
        ]

    def _started(
        self,
        request: Request,
        scripts: Sequence[str],
        lists: Mapping[str, Iterable[str]],
        **variables: str,
    ) -> Invocation:
        folder = request.folder
        known = {
            "here": folder,
            "results": f"{folder}/{RESULTS}",
            "build": project.BUILD,
            "jobs": project.JOBS,
        }
        known |= {"preload": project.PRELOAD, "seconds": request.test_timeout, "hung": runner.HUNG}
        head = "".join(f"{name}={shlex.quote(str(value))}\n" for name, value in (known | variables).items())
        inputs = {name: project.in_sandbox_file(name) for name in scripts}
        inputs["common.sh"] = head + runner.WATCHED + project.in_sandbox_file("common.sh")
        inputs |= {name: "".join(f"{x}\n" for x in dict.fromkeys(lines)) for name, lines in lists.items()}
        command = shlex.join(["bash", f"{folder}/{scripts[0]}", *_words(request)[1]])
        return Invocation(command, {name: text.encode(errors="replace") for name, text in inputs.items()})


class CTest(_ScriptRunner):
    @cached_property
    def _uses_googletest(self) -> bool:
        """Whether the project names GoogleTest. Other frameworks have a macro `TEST` too."""
        return any(re.search(r"(?i)gtest|gmock|googletest", text) for text in project.cmake_texts(self.tree))

    @cached_property
    def _cases(self) -> dict[tuple[str, str], list[str]]:
        return self._cases_in(self.tree)

    def _cases_in(self, files: Tree) -> dict[tuple[str, str], list[str]]:
        """Give the files that define each suite and case."""
        found: dict[tuple[str, str], list[str]] = {}
        for path in files if self._uses_googletest else ():
            if path.endswith(project.CPP_SOURCES) and project.is_test(path):
                for case in _DEFINITION.findall(read_text(files, path)):
                    found.setdefault(case, []).append(path)
        return found

    def typed_command(self, file: str) -> str:
        return f"(cd {project.BUILD} && cmake --build . && ctest --output-on-failure)"

    def invocation(self, request: Request) -> Invocation:
        words, names, files, cases = _words(request)[0], list[str](), list(request.files), list[str]()
        for word in words:
            if request.targets and self._is_path(word):
                files.append(word)
                # A test may have a folder's name.
                names += [] if "/" in word or "." in word else [word]
                continue
            case = _CASE.fullmatch(word) if self._uses_googletest else None
            defining = _defining(word, self._cases)
            if case and (case[1] or defining):
                cases.append(case[2])
                names += [case[1]] if case[1] else []
                files += [] if case[1] or request.files else defining
            else:
                names.append(word)
        chosen = ":".join(dict.fromkeys(cases))
        is_narrow = len(cases) == len(words) and len(chosen) < _LONGEST_FILTER
        return self._started(
            request,
            ("ctest.sh", "launch.sh", "CTestTestfile.cmake"),
            {"wanted": names, "files": files},
            cases=chosen if is_narrow else "",
            canary=next(iter(request.canary.ids), "").partition(".")[0],
            or_all="" if words else "yes",
        )

    def _is_path(self, word: str) -> bool:
        return word.endswith(project.SOURCES) or any(path.startswith(f"{word}/") for path in self.tree)

    def canary(self, files: Sequence[str], token: str) -> Canary | None:
        """Put a canary at the end of each file with cases, under the same macros. Other programs get none."""
        ids, sources = [], {}
        with_cases = {path for paths in self._cases.values() for path in paths}
        for number, path in enumerate(x for x in files if x in with_cases):
            suite, name = f"zzzz{token}", f"must_fail_{number}"
            ids.append(f"{suite}.{name}")
            sources[path] = self.tree[path].data + _CANARY.format(suite=suite, name=name).encode()
        return Canary(tuple(ids), sources) if ids else None

    def defining_tests(self, files: Tree) -> list[str]:
        """List the files with cases. Where a program is one test, all run, to guard against regressions."""
        return list(dict.fromkeys(path for paths in self._cases_in(files).values() for path in paths))

    def files_of(self, names: Iterable[str], hidden: Tree) -> list[str]:
        """Find the files of `names`. A case with no program is looked for in the hidden files first."""
        listed, near, files = list(names), self._cases_in(hidden), list[str]()
        for name in listed:
            paths, others = _defining(name, near), _defining(name, self._cases)
            own = [x for x in others if project.stem(x) == name.partition("::")[0]]
            files += paths + own or others
        return list(dict.fromkeys((*files, *super().files_of(listed, hidden))))

    def aliases(self, name: str) -> set[str]:
        return {case[2]} if (case := _CASE.fullmatch(name)) and case[1] else set()


def _defining(name: str, cases: Mapping[tuple[str, str], list[str]]) -> list[str]:
    """List the files that define a case. Its suite's name may stand between an instance's and a type's."""
    case = _CASE.fullmatch(name)
    return [path for suite in case[3].split("/") for path in cases.get((suite, case[4]), ())] if case else []


class Automake(_ScriptRunner):
    def typed_command(self, file: str) -> str:
        return f"([ ! -e {project.BUILD}/Makefile ] || cd {project.BUILD}; make -s check)"

    def invocation(self, request: Request) -> Invocation:
        words = _words(request)[0]
        programs = (posixpath.splitext(word)[0] for word in words if word.endswith(project.SOURCES))
        return self._started(request, ("automake.sh",), {"wanted": (*words, *programs)})

    def aliases(self, name: str) -> set[str]:
        """Give each tail of a test's path, since Automake prints the path from the test's own Makefile."""
        return {name[at + 1 :] for at, letter in enumerate(name) if letter == "/"}


class PlainMake(TestRunner):
    """Only shows what a makefile's tests print, since a makefile promises no report."""

    def typed_command(self, file: str) -> str:
        return self.invocation(Request("", targets=())).command

    def invocation(self, request: Request) -> Invocation:
        has_check = any(re.search(r"(?m)^check *:", read_text(self.tree, x)) for x in project.MAKEFILES)
        goals = request.targets or ["check" if has_check else "test"]
        return Invocation(shlex.join(["make", "-s", *goals]) if request.targets is not None else "true")

    def read(self, request: Request, recorded: bytes, exit_code: int, output: str) -> Recording:
        if request.targets is not None:
            return Recording()
        advice = "Only CMake and Automake report tests. Give the recipe `test_command` and `test_report`."
        return Recording(collectors={"": TestResult("error", shortened(f"{output}\n{advice}"))})
