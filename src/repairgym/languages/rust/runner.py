"""Runs `cargo test`, and reads its results.

An id is a target's root file and Rust's own name, as in `src/lib.rs::tests::adds`. Results come from
libtest's log file alone. What a test program prints gives only messages, and the test to blame for an early
end. A program's passes count only if it also failed its canary, with a status to match.
"""

import posixpath
import re
import shlex
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from repairgym.languages import runner as shell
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
from repairgym.languages.rust.inline_tests import has_doc_tests
from repairgym.languages.rust.project import Target, Workspace, holds, joined
from repairgym.patches.changes import SYMLINK, Tree, from_root
from repairgym.verdict import TestResult

_STATUSES = {"ok": "passed", "failed": "failed", "ignored": "skipped"}
_FAILED = 101
_LONGEST_PLACE = 1000
"""Each id repeats its place, so a longer one could fill the memory."""
_ENTRY = re.compile(r"^(?=(?:ok|failed|ignored)[ :])", re.MULTILINE)
_DOC_NAME = re.compile(r"(?<!\S)\S++ - (?:(\S.*?) )?\(line \d+\)")
_STARTED = re.compile(r"^test (\S+(?: - .*?\(line \d+\))?)(?: - [a-z _]+)? \.\.\. ", re.MULTILINE)
_PRINTED = re.compile(r"^---- (.+) stdout ----$", re.MULTILINE)
_NOISE = re.compile(
    r"(?m)^(?:note: run with `RUST_BACKTRACE.*|warning: `--logfile`.*|error: \w*test failed, to re.*)\n?"
    r"|(?<=') \(\d+\)(?= (?:panicked|has overflowed))|; finished in [\d.]+s"
    r"|(?<!\n)\n++Caused by:\n +process didn't.*"
)
_VARYING = re.compile(r"(?<=0x)[0-9a-f]{6,}|(?<=/rustdoctest)\w+")

# The log goes through a pipe, since rustdoc may open it twice, and would empty a file.
_FUNCTIONS = rf"""{shell.WATCHED}
number=0 failed=0
say() {{ printf '\n%s %s %s %s\n' "$mark" "$1" "$number" "$2"; }}
run() {{
  local kind=$1 place=$2 folder=$3 build=$4 copier status
  shift 4
  number=$((number + 1))
  if ! (cd "./$folder" && eval "cargo test -q --no-run $build") > "$here/built" 2>&1; then
    say unbuilt "$place"; cat "$here/built"; failed=1; return
  fi
  say "$kind" "$place"
  exec 197> >(sed -u "s/^/\\n$mark log $number /")
  copier=$!
  (cd "./$folder" && watched "$seconds" '^test ' cargo test -q "$@" --logfile=/dev/fd/197)
  status=$?
  exec 197>&-
  for _ in {{1..2000}}; do kill -0 "$copier" 2>/dev/null && sleep 0.005 || break; done
  say ended "$status"
  [ "$status" = 0 ] || failed=1
}}
"""
_HARNESS = ("--test-threads=1", "--format=pretty", "--color=never")
_CANARY = """
#[cfg(test)]
mod {name} {{ #[test] fn must_fail() {{ assert_eq!(1, 2, "This test is meant to fail."); }} }}
"""
_DOC_CANARY = """/// ```
/// panic!("This test is meant to fail.");
/// ```
#[cfg(doctest)]
mod {name}_doc {{}}
"""
_MOST_ARGUMENT_BYTES = 1_000_000


def doc_name(item: str) -> str:
    """Name a doc test without its line, which any edit moves. So all examples of one item are one test."""
    return f"doc({item})"


def doc_item(name: str) -> str | None:
    return name[4:-1] if name.startswith("doc(") and name.endswith(")") else None


def _name(reported: str) -> str:
    doc = _DOC_NAME.fullmatch(reported)
    return doc_name(doc[1] or "") if doc else reported


def _without_noise(text: str) -> str:
    return shortened(_VARYING.sub("_", _NOISE.sub("", text)))


@dataclass
class _Program:
    place: str
    is_for_docs: bool
    pieces: list[str] = field(default_factory=list)
    log: list[str] = field(default_factory=list)
    status: int | None = None

    @cached_property
    def output(self) -> str:
        return "".join(self.pieces)

    def results(self) -> dict[str, TestResult]:
        parts, found = _PRINTED.split(self.output), Recording()
        printed = {
            x: _without_noise(text.partition("\nfailures:\n")[0])
            for x, text in zip(parts[1::2], parts[2::2], strict=True)
        }
        for entry in _ENTRY.split("\n".join(self.log))[1:]:
            word, last = re.split("[ :]", entry, maxsplit=1)[0], entry.strip().rpartition("\n")[2]
            doc = _DOC_NAME.search(last[-1000:]) if self.is_for_docs else None
            name = doc[0] if doc else last.rpartition(" ")[2]
            message = printed.get(name, "") if word == "failed" else ""
            found.add(f"{self.place}::{_name(name)}", TestResult(_STATUSES[word], message))
        return found.tests

    def to_blame(self) -> dict[str, TestResult]:
        """Fail the test that started last. Tests run one at a time, and each is named as it starts."""
        if not (started := list(_STARTED.finditer(self.output))):
            return {}
        how = "was stopped" if self.status is None else "ended before the test did"
        said = f"{_without_noise(self.output[started[-1].end() :])}\nThe test program {how}.".strip()
        result = TIMED_OUT if self.status == HUNG else TestResult("failed", said)
        return {f"{self.place}::{_name(started[-1][1])}": result}

    @property
    def has_summed_up(self) -> bool:
        return "\ntest result: " in self.output or (self.is_for_docs and not self.output.strip())


def read_results(data: bytes, mark: str, canaries: Collection[str]) -> Recording:
    """Read console output that has the script's lines `MARK EVENT NUMBER TEXT` among it."""
    parts = re.split(rf"\n{re.escape(mark)} (\w+) (\d+) (.*)\n", data.decode(errors="replace"))
    programs: dict[str, _Program] = {}
    started: list[_Program] = []  # Test code can print a number again, which must erase no failure.
    recording, current, log = Recording(), None, []
    for event, number, text, output in zip(*(parts[at::4] for at in range(1, 5)), strict=True):
        if event in ("tests", "docs"):
            current = programs[number] = _Program(text[:_LONGEST_PLACE], event == "docs")
            started.append(current)
        elif event == "log" and number in programs:
            programs[number].log.append(text)
        elif event == "ended" and number in programs and re.fullmatch("[0-9]{1,3}", text):
            programs[number].status = int(text)
        elif event == "unbuilt":
            current, complaint = None, _errors(output)
            recording.compile_error = recording.compile_error or complaint
            recording.collectors[text] = TestResult("error", complaint)
        if current:
            current.pieces.append(output)
        log.append(output)
    for program in started:
        _add_results(recording, program, canaries)
    recording.log = "".join(log).strip()[-100_000:]
    return recording


def _errors(output: str) -> str:
    blocks = re.split(r"(?m)^(?=error\b|warning\b)", output)
    return _without_noise("".join(block for block in blocks if not block.startswith("warning")))


def _add_results(recording: Recording, program: _Program, canaries: Collection[str]) -> None:
    """Add one program's results to `recording`. If it ended badly, blame a test for that."""
    results = program.results()
    failed = {name for name, result in results.items() if result.status == "failed"}
    whole = program.has_summed_up and program.status == (_FAILED if failed else 0)
    if whole and not (canaries and results and failed.isdisjoint(canaries)):
        recording.add_all(results)
        return
    blamed = {name: result for name, result in program.to_blame().items() if name not in canaries}
    if canaries:  # Every other test runs again.
        recording.add_broken_off(blamed)
    else:
        recording.add_all(results | blamed)
    if not blamed:
        said = f"{_without_noise(program.output)}\nThe test program did not end as it should.".strip()
        recording.collectors[program.place] = (
            TIMED_OUT if program.status == HUNG else TestResult("error", said)
        )


def _split(name: str) -> tuple[str, str]:
    """Split a name into its root file, which a published name lacks, and the test."""
    place, _, test = name.partition("::")
    return (place, test) if test and place.endswith(".rs") else ("", name)


def _canary_name(request: Request) -> str:
    return _split(request.canary.ids[0])[1].partition("::")[0] if request.canary.ids else ""


@dataclass(frozen=True)
class _Run:
    """One test program, or one library's doc tests."""

    target: Target
    filters: Sequence[str] = ()
    is_for_docs: bool = False


class CargoTest(TestRunner):
    @cached_property
    def _workspace(self) -> Workspace:
        return Workspace(self.tree)

    def typed_command(self, file: str) -> str:
        if not (file and (targets := self._targets([file]))):
            return "cargo test -q"
        command, package = shlex.join(["cargo", "test", "-q", *targets[0].options]), targets[0].package
        return command if package in ("", ".") else f"cd {shlex.quote(package)} && {command}"

    def invocation(self, request: Request) -> Invocation:
        words, asked_flags = split_at_flags(request.targets or ())
        runs = self._to_grade(request) if request.targets is None else self._asked_for(words)
        cargo, harness = list[str](), list[str]()
        for flags in (list(request.args), asked_flags):
            at = flags.index("--") if "--" in flags else len(flags)
            cargo, harness = cargo + flags[:at], harness + flags[at + 1 :]
        lines = [
            f"here={request.folder} mark=@{_canary_name(request)} seconds={request.test_timeout}",
            _FUNCTIONS,
        ]
        for run in runs:
            target = run.target
            common = [*self._workspace.packages[target.package].options, *cargo]
            start = ["run", "docs" if run.is_for_docs else "tests", target.root, target.package]
            chosen = ["--doc"] if run.is_for_docs else target.options
            tests = [*chosen, *common, "--", *_HARNESS, *run.filters, *harness]
            lines.append(shlex.join([*start, shlex.join([*target.options, *common]), *tests]))
        script = "\n".join([*lines, "exit $failed"]).encode(errors="replace")
        command = f"bash {request.folder}/cargo.sh >> {request.folder}/{RESULTS} 2>&1"
        return Invocation(command, {"cargo.sh": script})

    def read(self, request: Request, recorded: bytes, exit_code: int, output: str) -> Recording:
        return read_results(recorded, f"@{_canary_name(request)}", set(request.canary.ids))

    def canary(self, files: Sequence[str], token: str) -> Canary:
        """Put a canary at the end of each root file. It is last by name, so it runs last."""
        name, ids, sources = f"zzzz{token}", [], {}
        for target in self._targets(files):
            if (blob := self.tree.get(target.root)) and blob.mode != SYMLINK:
                added = _CANARY + (_DOC_CANARY if target.has_doc_tests else "")
                sources[target.root] = blob.data + added.format(name=name).encode()
                ids += [f"{target.root}::{x}" for x in (f"{name}::must_fail", doc_name(f"{name}_doc"))]
        return Canary(tuple(ids), sources)

    def defining_tests(self, files: Tree) -> list[str]:
        runner = self.with_files(files)
        return [path for path in files if runner._targets_with(path)]

    def files_of(self, names: Iterable[str], hidden: Tree) -> list[str]:
        """Find the files of `names`.

        One with no place is sought in hidden tests, their packages, then all.
        """
        runner, files = self.with_files(hidden), dict[str, None]()
        for place, test in map(_split, names):
            files |= dict.fromkeys([place] if place else runner._files_naming(test, tuple(hidden)))
        return list(files)

    def protected_files(self, names: Iterable[str], hidden: Tree) -> list[str]:
        """Protect build scripts too, present or not, since they run first and could rewrite the tests."""
        packages = self.with_files(hidden)._workspace.packages.values()
        tests = (x.root for package in packages for x in package.targets if x.kind == "test")
        return [*tests, *(package.build_script for package in packages)]

    def aliases(self, name: str) -> set[str]:
        return {_split(name)[1]}

    def for_swebench(self, names: Sequence[str], hidden: Tree) -> SwebenchForm | None:
        """Give SWE-bench's form, except for tests inside sources, which would replace the patch's files."""
        inline = any(path.endswith(".rs") and "tests" not in path.split("/") for path in hidden)
        if inline or any(doc_item(_split(name)[1]) is not None for name in names):
            return None
        runner, commands = self.with_files(hidden), []
        for target in runner._targets(self.files_of(names, hidden)):
            options = [*target.options, *runner._workspace.packages[target.package].options]
            command = shlex.join(["cargo", "test", *options, *(self.recipe.test_args or ())])
            commands.append(f"(cd ./{shlex.quote(target.package)} && {command})")
        return SwebenchForm(" || true\n".join(commands), "parse_log_cargo", lambda name: _split(name)[1])

    @cached_property
    def _files_by_word(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for path in sorted(self._workspace.sources):
            for word in set(re.findall(rb"(?:fn\s+|!\s*[({]\s*)(\w+)", self.tree[path].data)):
                found.setdefault(word.decode(), []).append(path)
        return found

    def _files_naming(self, test: str, hidden: Sequence[str]) -> list[str]:
        """Find the files that may define a test. Macros make up the last parts of some names."""
        package_of = self._workspace.package_of
        near = {package.folder for package in map(package_of, hidden) if package}
        paths = next(filter(None, map(self._files_by_word.get, reversed(test.split("::")))), [])
        beside = [path for path in paths if (package := package_of(path)) and package.folder in near]
        unit_tests = [x.root for at in near for x in self._workspace.packages[at].targets if x.kind == "lib"]
        return [path for path in paths if path in hidden] or beside or paths or [*hidden, *sorted(unit_tests)]

    def _targets(self, files: Sequence[str]) -> list[Target]:
        """List the targets that `files` are part of, or with no files the workspace's."""
        found = [x for path in files for x in self._targets_with(path)]
        everything = (x for package in self._workspace.members for x in package.targets if not x.features)
        return [x for x in dict.fromkeys(found if files else everything) if x.is_tested or x.has_doc_tests]

    def _targets_with(self, path: str) -> list[Target]:
        package = self._workspace.package_of(path)
        targets = [x for x in package.targets if x.is_tested or x.has_doc_tests] if package else []
        if package and any(x.root == path for x in package.targets):
            return [x for x in targets if x.root == path]
        around = [x for x in targets if holds(posixpath.dirname(x.root), path)]
        naming = []
        for target in around:
            module = path.removeprefix(f"{posixpath.dirname(target.root)}/").partition("/")[0]
            word = re.escape(module.removesuffix(".rs").encode(errors="replace"))
            if (root := self.tree.get(target.root)) and re.search(rb'(mod\s+|["/])%s\b' % word, root.data):
                naming.append(target)
        return naming or around

    def _to_grade(self, request: Request) -> list[_Run]:
        runs, canary = [], _canary_name(request)
        for target in self._targets(request.files):
            done = {test for place, test in map(_split, request.done) if place == target.root}
            only = [test for place, test in map(_split, request.only) if place in ("", target.root)]
            only = [test for test in only if test not in done]
            tests = [test for test in only if doc_item(test) is None]
            if target.is_tested and (tests or not request.only):
                is_short = tests and sum(len(x) + 9 for x in tests) < _MOST_ARGUMENT_BYTES
                skipped = [f"--skip={test}" for test in sorted(done) if canary not in test]
                runs.append(
                    _Run(target, ["--exact", *([*tests, f"{canary}::must_fail"] if is_short else skipped)])
                )
            if request.only:
                items = [item or "lib.rs" for item in map(doc_item, only) if item is not None]
            else:
                items = self._doc_filters(target, request.files)
            if target.has_doc_tests and items and not any(doc_item(test) is not None for test in done):
                runs.append(_Run(target, [*items, canary], is_for_docs=True))
        return runs

    def _doc_filters(self, target: Target, files: Sequence[str]) -> list[str]:
        """Give filters for the doc tests of `files` alone, since each is compiled by itself.

        A doc test's name holds its path.
        """
        own = [x for x in files if x.endswith(".rs") and x in self.tree and target in self._targets_with(x)]
        paths = [posixpath.relpath(x, target.package) for x in own if has_doc_tests(self.tree[x].data)]
        return paths if files else ["line"]

    def _asked_for(self, words: Sequence[str]) -> list[_Run]:
        runs: list[_Run] = []
        for word in words or ["."]:
            place, test = _split(word := from_root(word))
            path = posixpath.normpath(place or word)
            targets, files = self._targets_at(path)
            if not (place or targets or "/" in word or word.endswith(".rs")):
                runs += [_Run(x, [word]) for x in self._targets(()) if x.is_tested]
            elif place and (item := doc_item(test)) is not None:
                runs += [_Run(x, [item or "lib.rs"], is_for_docs=True) for x in targets if x.has_doc_tests]
            elif place:
                runs += [_Run(x, ["--exact", test]) for x in targets if x.is_tested]
            else:
                runs += [_Run(x) for x in targets if x.is_tested]
                docs = ((x, self._doc_filters(x, files)) for x in targets if x.has_doc_tests)
                runs += [_Run(x, filters, is_for_docs=True) for x, filters in docs if filters]
        return runs

    def _targets_at(self, path: str) -> tuple[list[Target], list[str]]:
        """Give the targets and the sources at a path. A test file may be newer than the snapshot."""
        files = sorted(x for x in self._workspace.sources if holds(path, x))
        if path == "." or files:
            return self._targets(()) if path == "." else self._targets(files), [] if path == "." else files
        package, name = self._workspace.package_of(path), posixpath.basename(path).removesuffix(".rs")
        if package and path == joined(package.folder, f"tests/{name}.rs"):
            return [Target(package.folder, "test", name, path)], []
        return self._targets_with(path) if path.endswith(".rs") else [], [path]
