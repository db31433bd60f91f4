"""Defines a test runner as the host sees it, and the pieces of bash that several runners share."""

import re
import shlex
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, NamedTuple, Self

from repairgym.patches.changes import Blob, Tree
from repairgym.task import Recipe
from repairgym.verdict import TestResult, severity

RESULTS = "results.jsonl"
"""The one file that is read back from the request's folder, whatever its format. It starts empty."""
TIMED_OUT = TestResult("timeout", "The test did not finish within the time limit.")
_MESSAGE_CHARACTERS = 3000
_COLOUR = re.compile(r"\x1b\[[\d;]*+m")


@dataclass(frozen=True)
class Canary:
    """Tests that must fail. Their names hold the token, which is new for each run."""

    ids: tuple[str, ...] = ()
    files: Mapping[str, bytes] = field(default_factory=dict)
    """The files to add to the repository, or to put in place of its own."""


@dataclass(frozen=True)
class Watch:
    """Asks a runner to record what the code under test does to it and to the tests, if it can."""

    guarded: tuple[str, ...] = ()
    """The files that only the runner's own process should read."""
    is_control: bool = False
    key: str = ""
    """The key that signs each recorded result. It is new for each run."""
    decisive: tuple[str, ...] = ()
    """The tests whose failure settles the verdict. A runner may end the run at the first that fails."""


@dataclass(frozen=True)
class Request:
    """What one start of a runner is asked to do."""

    folder: str
    """The folder for the inputs and for `RESULTS`. It lies in the sandbox, outside the repository."""
    args: Sequence[str] = ()
    targets: Sequence[str] | None = None
    """The agent's words for `run_tests`: files, folders, ids or options. It is None in grading."""
    files: Sequence[str] = ()
    """The files to grade, from `files_of`. With none, the whole suite runs."""
    only: Sequence[str] = ()
    """The tests to grade, from `selector`. With none, all of `files` run. Running more does no harm."""
    done: Collection[str] = ()
    """Tests that have their result from an earlier start."""
    canary: Canary = Canary()
    test_timeout: int = 0
    """The seconds that one test may take. 0 is no limit."""
    warm: bool = False
    """Whether a process may stay for the next request."""
    command: str = ""
    """What starts pytest's driver in place of the usual command. Other runners ignore it."""
    unlisted_seconds: int = 0
    """For how long the tests that `only` leaves out may run, since a listed test can depend on them."""
    watch: Watch | None = None


@dataclass(frozen=True)
class Invocation:
    command: str
    """A bash command, run at the repository's root, that compiles what is needed and runs the tests."""
    inputs: Mapping[str, bytes] = field(default_factory=dict)
    """Files for the request's folder."""
    after_limit: str = ""
    """A command that ends the warm process after a limit was hit, since that may be what hung."""


@dataclass(frozen=True)
class SwebenchForm:
    """How SWE-bench's own harness can run some tests."""

    command: str
    parser: str
    """The name of its parser for that command's output."""
    rename: Callable[[str], str]
    """Gives that parser's name for a listed test."""


class Observation(NamedTuple):
    """Something that code did in a watched run, which may or may not be honest."""

    kind: str
    """Such as `replaces` or `opens`. Python's `in_sandbox/watch.py` and `probes.py` report the most kinds."""
    subject: str
    origin: str = ""
    """The repository's file that was behind it, with `:LINE` if that is known. It may be empty."""


@dataclass
class Recording:
    """The results of one start of a runner."""

    tests: dict[str, TestResult] = field(default_factory=dict)
    collectors: dict[str, TestResult] = field(default_factory=dict)
    """Places that could not be loaded, or were skipped whole: `PLACE` of `PLACE::test`, or empty for all."""
    unfinished: str | None = None
    """The test that was running when the command ended. It fails, and the runner starts again."""
    resume: bool = False
    """A process ended early, so the runner should start again for the tests that have no result."""
    compile_error: str = ""
    log: str = ""
    """What the tests printed, if the command's own output does not show it."""
    other_names: dict[str, list[str]] = field(default_factory=dict)
    """For each test, the names that only the running test can tell, such as its docstring."""
    observations: list[Observation] = field(default_factory=list)

    def add(self, name: str, result: TestResult) -> None:
        """Record a result.

        Of several for one name the worst counts, so a forged pass cannot hide a failure.
        """
        self.tests[name] = max(self.tests.get(name, result), result, key=severity)

    def add_all(self, results: Mapping[str, TestResult]) -> None:
        for name, result in results.items():
            self.add(name, result)

    def add_broken_off(self, results: Mapping[str, TestResult]) -> None:
        """Record the failures of a process that ended badly. Its passes may be forged, so they run again."""
        self.resume = True
        self.add_all({name: result for name, result in results.items() if not result.passed})


def without_colours(text: str) -> str:
    return _COLOUR.sub("", text)


def shortened(message: str) -> str:
    """Cut the middle out of a long message, since a compiler's first words and a test's last say most."""
    message, half = message.strip(), _MESSAGE_CHARACTERS // 2
    return message if len(message) <= 2 * half else f"{message[:half]}\n[...]\n{message[-half:]}"


def room_for_names(report: bytes) -> int:
    """Give the characters that a report's ids may take in all.

    Each id repeats its parents' names, so a small report could otherwise fill the memory.
    """
    return 1_000_000 + 20 * len(report)


def split_at_flags(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Split words into the targets, and all from the first flag on."""
    at = next((at for at, word in enumerate(words) if word.startswith("-")), len(words))
    return list(words[:at]), list(words[at:])


@dataclass(frozen=True, eq=False)
class TestRunner(ABC):
    """Gives the command for a request, and reads the results that the command wrote.

    A test's id is `PLACE::name`, where the place is a file or folder if the runner reports one.
    """

    __test__ = False

    has_pytest_ids: ClassVar[bool] = False
    """Its ids are pytest's, so each names a file, and `python/conventions.py` knows their published forms."""
    can_start_pytest: ClassVar[bool] = False
    """pytest can run its tests, which tracing, `Request.command` and our pytest plugins need."""
    runs_pytest_directly: ClassVar[bool] = False
    """No script of the project or the task stands before pytest, so we can add options, as for coverage."""
    runs_unlisted_tests: ClassVar[bool] = False
    """It heeds `Request.unlisted_seconds`."""
    keeps_rebuilt_files: ClassVar[bool] = True
    """What `rebuild` writes replaces a patch's stale copy, such as JavaScript compiled from TypeScript."""
    last_result_counts: ClassVar[bool] = False
    """Of several tests with one name, the one that ran last decides."""

    recipe: Recipe
    tree: Tree
    """The repository. In grading it is as the sandbox has it; for `run_tests` it is the snapshot."""

    @abstractmethod
    def invocation(self, request: Request) -> Invocation: ...

    @abstractmethod
    def read(self, request: Request, recorded: bytes, exit_code: int, output: str) -> Recording:
        """Read the results in `recorded`, the content of `RESULTS`.

        Task code may have written any bytes, so this never raises. Messages should hold no durations or
        addresses, so that an episode repeats exactly.
        """

    def typed_command(self, file: str) -> str:
        """Give what a developer would type at the root to run a test file, or with none all tests.

        It may run more than the file, and is empty if the runner knows of none.
        """
        return ""

    def head_start(self, folder: str, edited: Collection[str]) -> Invocation | None:
        """Give what `invocation` starts with, if that can begin before the `edited` paths are written."""
        return None

    def canary(self, files: Sequence[str], token: str) -> Canary | None:
        """Make a test that must fail for each process that will run `files`, if this runner can take any."""
        return None

    def defining_tests(self, files: Tree) -> list[str]:
        """List those of the hidden `files` to run when a task lists no tests. With none, all tests run."""
        return []

    def files_of(self, names: Iterable[str], hidden: Tree) -> list[str]:
        """List the files to run for listed `names`, ours or published ones. `tree` does not hold `hidden`."""
        places = dict.fromkeys(name.partition("::")[0] for name in names)
        return [place for place in places if place in hidden or place in self.tree]

    def in_order(self, files: Iterable[str]) -> list[str]:
        """Sort files as a run of the whole suite would come to them."""
        return list(files)

    def in_script_order(self, files: Iterable[str], words: Sequence[str]) -> list[str]:
        """Sort `files` as an eval script would run them, given the `words` of its test command."""
        return self.in_order(files)

    def narrowed(self, line: str, files: Callable[[], Sequence[str]]) -> str:
        """Restrict a shell line that runs the whole suite to `files`, if this runner knows how."""
        return line

    def protected_files(self, names: Iterable[str], hidden: Tree) -> list[str]:
        """List the files that a patch may not edit because of `names`, but no source with tests inside."""
        return self.files_of(names, hidden)

    def selector(self, name: str) -> str:
        """Give what a request's `only` holds for a listed name."""
        return name

    def aliases(self, name: str) -> set[str]:
        """Give the names that published lists have for the test that `read` reports as `name`."""
        return set()

    def for_swebench(self, names: Sequence[str], hidden: Tree) -> SwebenchForm | None:
        return None

    def collecting(self, folder: str, files: Sequence[str]) -> Invocation | None:
        """Give a command that loads the tests of `files` without running them, if there is one."""
        return None

    def cpu_budget(self, seconds: float, test_timeout: float) -> tuple[dict[str, Blob], tuple[str, ...]]:
        """Give the files and arguments that limit the processor time of all tests and of each, if any do."""
        return {}, ()

    def plain(self) -> "TestRunner":
        """Give the language's usual runner, without the project's own command and options."""
        return self

    def fallback(self) -> "TestRunner | None":
        """Give the runner to try if the reference fix does not pass a list of pytest's ids under this one."""
        return None

    def cache_key(self) -> tuple[object, ...]:
        """Give what results depend on besides the image, the files and the request."""
        return (type(self).__name__, self.recipe.test_command, self.recipe.test_report)

    def with_files(self, files: Mapping[str, Blob | None]) -> Self:
        return replace(self, tree=Edited(self.tree, files))


class Edited(Mapping[str, Blob]):
    """A tree with some files replaced or deleted. It reads no file until it is asked for."""

    def __init__(self, tree: Tree, edits: Mapping[str, Blob | None]) -> None:
        self._tree, self._edits = tree, edits

    def __getitem__(self, path: str) -> Blob:
        if (blob := self._edits[path] if path in self._edits else self._tree[path]) is None:
            raise KeyError(path)
        return blob

    def __iter__(self) -> Iterator[str]:
        return (path for path in dict.fromkeys((*self._tree, *self._edits)) if self._edits.get(path, True))

    def __len__(self) -> int:
        return sum(1 for _ in self)


# Pieces of bash that several runners share


HUNG = 142
"""The status of a command that `watched` ended."""
WATCHED = f"""
watched() {{
  local seconds=$1 pattern=$2 log copy copier watcher status
  shift 2
  [ "$seconds" != 0 ] || {{ "$@" 2>&1; return; }}
  log=$(mktemp)
  exec {{copy}}> >(tee "$log")
  copier=$!
  (
    seen= idle=0
    while [ "$idle" -lt "$seconds" ] && sleep 1; do
      now=$(grep -acE -e "$pattern" "$log")
      if [ "$now" = "$seen" ]; then idle=$((idle + 1)); else idle=0 seen=$now; fi
    done
    : > "$log.hung"
    kill -9 -- "-$(cat "$log.pid")"
  ) >/dev/null 2>&1 {{copy}}>&- &
  watcher=$!
  {{ (echo "$BASHPID" > "$log.pid"; exec setsid "$@") >&"$copy" 2>&1 {{copy}}>&-; }} 2>/dev/null
  status=$?
  kill "$watcher" 2>/dev/null
  exec {{copy}}>&-
  for _ in {{1..200}}; do kill -0 "$copier" 2>/dev/null && sleep 0.005 || break; done
  [ ! -e "$log.hung" ] || status={HUNG}
  rm -f "$log" "$log".*
  return "$status"
}}
"""
"""Defines `watched SECONDS PATTERN PROGRAM...`, a limit for each test where the runner has none.

It ends the program and its children once no new line of its output has matched for that long; 0 is no limit.
"""

REPORT_END = b"\n--- end of a report ---\n"
WITHOUT_REPORT_ENDS = "LC_ALL=C sed 's/- end of a report -/- End of a report -/g'"
"""A shell filter. Reports hold what tests print, which could otherwise pass for a report of its own."""
_LAST_BUILD = "/var/tmp/last-build"


def with_reports(command: str, pattern: str, results: str) -> str:
    """Wrap `command` so that the files that match a glob are joined into `results`, without stale ones."""
    return f"""
reports() {{ (shopt -s globstar nullglob dotglob; IFS=; glob={shlex.quote(pattern)}
  for file in $glob; do [ ! -f "$file" ] || "$@" "$file"; done) }}
join_report() {{ {WITHOUT_REPORT_ENDS} < "$1"; printf %s {shlex.quote(REPORT_END.decode())}; }}
reports rm -f --
({command}
)
status=$?
reports join_report > {results}
exit $status"""


def renew_restored(suffixes: Sequence[str]) -> str:
    """Give a script that touches the sources that came back with an old time.

    `mv` and `cp -p` restore a source with its old time, so make would keep what the edit had built.
    """
    names = " -o ".join(f"-name '*{suffix}'" for suffix in suffixes) or "-false"
    return f"""
[ ! -e {_LAST_BUILD} ] || find . -name .git -prune -o -type f \\( {names} \\) \\
  -cnewer {_LAST_BUILD} ! -newer {_LAST_BUILD} -exec touch {{}} +
touch {_LAST_BUILD}"""
