"""Running one task's tests on any files: which runner serves it, and which runs are kept."""

import re
import threading
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Literal, TypeVar

from pydantic import BaseModel

from repairgym.datasets.formats import START
from repairgym.errors import SandboxError, SetupError
from repairgym.harness.prepare import PreparedTask
from repairgym.harness.protection import GradedFiles, files_to_grade
from repairgym.harness.testing import logs
from repairgym.harness.testing.eval_script import (
    narrowed,
    official_form,
    record_script,
    run_script,
    script_parts,
    with_late_files,
)
from repairgym.harness.testing.results import TestRun, failing_tests, lacks_lists, listed_tests
from repairgym.harness.testing.running import (
    Files,
    MakeRun,
    Suite,
    as_script,
    cached_run,
    fresh_run,
    run_hidden_tests,
    run_key,
    runner_key,
)
from repairgym.languages.python import conventions
from repairgym.languages.python.pytest_runner import Pytest
from repairgym.languages.python.unittest_runner import SCRIPT, Unittest, runner_of_script
from repairgym.languages.registry import LANGUAGES, PYTHON
from repairgym.languages.runner import TestRunner, Watch
from repairgym.sandbox.protocol import Backend, Limits
from repairgym.store.home import Store
from repairgym.task import Task

Runner = Literal["structured", "unittest", "log"]
"""The language's own; the row's script with unittest's results recorded; the row's script and its log."""

_MOST_GUARDED = 200
_PATH_IN_PATCH = re.compile(r"^\+\+\+ (\S+)", re.MULTILINE)
_PYTHON_FILE_IN_PATCH = re.compile(r"^\+\+\+ .*\.py\b", re.MULTILINE)

# So that the reference fix runs once a process even where the store keeps nothing.
_remembered: weakref.WeakKeyDictionary[PreparedTask, dict[str, TestRun]] = weakref.WeakKeyDictionary()
_surveys: weakref.WeakKeyDictionary[PreparedTask, dict[str, BaseModel]] = weakref.WeakKeyDictionary()
_survey_locks: dict[tuple[str, str], threading.Lock] = {}
_Record = TypeVar("_Record", bound=BaseModel)


def runners_for(task: Task) -> tuple[Runner, ...]:
    """The runners that may suit the task, the most trustworthy first."""
    if not task.eval_script or (task.recipe and task.recipe.test_command):
        return ("structured",)
    names = listed_tests(task)
    # That parser reads unittest's output, and may have named every test by its docstring.
    if task.log_parser == "parse_log_django" or any(map(conventions.is_unittest, names)):
        return ("unittest", "log")
    in_python_files = any(conventions.file_of(name).endswith(".py") for name in names if "::" in name)
    bare = all(map(conventions.is_bare, task.fail_to_pass)) and _PYTHON_FILE_IN_PATCH.search(task.test_patch)
    may_match = in_python_files or bare or task.expected_results or _is_rebuilt_beyond_python(task)
    return ("structured", "log") if may_match else ("log",)


def _is_rebuilt_beyond_python(task: Task) -> bool:
    suffixes = tuple(suffix for x in LANGUAGES if x is not PYTHON for suffix in x.suffixes)
    paths = _PATH_IN_PATCH.findall(f"{task.patch or ''}\n{task.test_patch}")
    return not task.published_image and any(path.endswith(suffixes) for path in paths)


def _watch_of(files: GradedFiles) -> Watch:
    return Watch(files.guarded[:_MOST_GUARDED], is_control=bool(files.after_script))


@dataclass(frozen=True)
class TestSession:
    __test__ = False

    prepared: PreparedTask
    backend: str | Backend
    limits: Limits
    cache: bool

    @cached_property
    def reference_files(self) -> GradedFiles:
        return files_to_grade(self.prepared, self.prepared.reference)

    def suite(self, names: tuple[str, ...] | None = None) -> Suite:
        """For the tests named; by default the task's own. With no names, the hidden test files whole."""
        prepared, task = self.prepared, self.prepared.task
        whole_files = names is None and bool(task.expected_results)
        names = listed_tests(task) if names is None else names
        files = (self._scripted_runner() or prepared.runner).files_of(names, prepared.hidden_files)
        if task.eval_script and task.published_image:
            set_up = script_parts(prepared)[0]
        else:
            set_up = as_script(prepared.rebuild)
        return Suite(
            self.in_order(files if names else prepared.runner.defining_tests(prepared.hidden_files)),
            () if whole_files else tuple(dict.fromkeys(map(prepared.runner.selector, names))),
            prepared.test_args,
            set_up,
            names,
            watch=Watch(),
        )

    def in_order(self, files: Iterable[str]) -> tuple[str, ...]:
        """The project's order, unless the row's script names the files: the lists came from its run."""
        prepared, script = self.prepared, self.prepared.task.eval_script or ""
        ordered, words = prepared.runner.in_order(files), script.rpartition(START)[2].split()
        is_named = isinstance(prepared.runner, Pytest) and set(ordered) <= set(words)
        return tuple(sorted(ordered, key=words.index) if is_named else ordered)

    def run(
        self,
        runner: Runner,
        files: GradedFiles,
        suite: Suite | None = None,
        attempt: int = 0,
        *,
        remember: bool = False,
    ) -> TestRun:
        """A script chooses its own tests, and does not heed `suite`. Each `attempt` is cached apart.

        With `remember`, the run is made once a process even where the cache is off.
        """
        run = self._raw_run(runner, files, suite, attempt, remember)
        return self._read(run) if runner == "log" else run

    def reference(self, runner: Runner, suite: Suite | None = None, attempt: int = 0) -> TestRun:
        run = self._raw_run(runner, self.reference_files, suite, attempt, remember=True)
        if run.cut_short:
            raise self.too_slow()
        return self._read(run) if runner == "log" else self._with_stray_text(run)

    def official_run(self, patch: str) -> TestRun:
        """As SWE-bench runs a patch: applied by git in the sandbox, with nothing protected."""
        prepared, parts = self.prepared, script_parts(self.prepared)
        run = self._cached(
            lambda backend: run_script(
                backend, prepared.image, self.limits, prepared.withheld, parts, patch=patch
            ),
            prepared.withheld,
            (parts, patch),
        )
        return self._read(run)

    def script_run(self, parts: tuple[str, str], files: Files) -> TestRun:
        """Another script than the task's own, whose log is read in the same way."""
        image, limits = self.prepared.image, self.limits
        return self._read(self._cached(lambda x: run_script(x, image, limits, files, parts), files, parts))

    def once(self, inputs: object, model: type[_Record], make: Callable[[], tuple[_Record, bool]]) -> _Record:
        """Give what `make` finds out about the reference fix. It also says whether that may be stored."""
        key = run_key(self.reference_files.with_tests, inputs, self.limits)
        store, kind = Store.current(), f"results/{self.prepared.image.id}/surveys"
        with _survey_locks.setdefault((kind, key), threading.Lock()):
            memory = _surveys.setdefault(self.prepared, {})
            found = memory.get(key) or (self.cache and store.get(kind, key, model))
            if not isinstance(found, model):
                found, is_lasting = make()
                if self.cache and is_lasting:
                    with suppress(SetupError):  # The store may be read-only.
                        store.put(kind, key, found)
            memory[key] = found
        return found

    def too_slow(self) -> SandboxError:
        return SandboxError(
            f"{self.prepared.task.instance_id}: even the reference fix does not finish its tests in time. "
            "Run fewer workers, or raise `test_timeout` and `grading_timeout` in Limits."
        )

    def runner(self) -> Runner:
        """The first under which the reference fix resolves the task. No patch has a say in this."""
        runners, task = runners_for(self.prepared.task), self.prepared.task
        if len(runners) == 1 or not self.prepared.reference:
            return runners[0]
        for runner in runners:
            run = self.reference(runner)
            if run.ran and not failing_tests(task, run, run):
                return runner
        return next((runner for runner in runners if self.reference(runner).ran), runners[0])

    def _with_stray_text(self, run: TestRun) -> TestRun:
        prepared, task = self.prepared, self.prepared.task
        missing = [name for name in task.pass_to_pass if not run.matches(name)]
        if run.aliases is not None or not missing:
            return run
        stray = conventions.stray_text(missing, prepared.hidden_files, prepared.baseline)
        if task.eval_script:  # Its log also shows the tests that other tests wrote and ran.
            files = prepared.files_with_tests
            stray += [x for x in missing if conventions.is_node_id(x) and conventions.file_of(x) not in files]
        return replace(run, stray_text=tuple(stray))

    def _scripted_runner(self) -> TestRunner | None:
        """The runner of an R2E-Gym task's own script, unless the recipe names a command."""
        prepared = self.prepared
        if not (prepared.task.expected_results and SCRIPT in prepared.hidden_files):
            return None
        if not isinstance(prepared.runner, Pytest):
            return None
        found = runner_of_script(prepared.locked_recipe, prepared.files_with_tests)
        return found and replace(found, tree=prepared.baseline)

    def own_runner(self) -> TestRunner:
        """The project's, unless the reference fix passes a list of pytest's ids only under pytest."""
        own, task = self._scripted_runner() or self.prepared.runner, self.prepared.task
        if not (isinstance(own, Unittest) and self.prepared.reference):
            return own
        if not (task.expected_results or any(map(conventions.is_node_id, listed_tests(task)))):
            return own
        for runner in (own, Pytest(own.recipe, own.tree)):
            run = self._structured_run(runner, self.reference_files, self.suite(), 0, remember=True)
            if run.ran and not failing_tests(task, run, self._with_stray_text(run)):
                return runner
        return own

    def _structured_run(
        self, runner: TestRunner, files: GradedFiles, suite: Suite, attempt: int, remember: bool
    ) -> TestRun:
        prepared, image, limits = self.prepared, self.prepared.image, self.limits
        if reinstall := prepared.language.reinstall(prepared.baseline, files.with_tests):
            suite = replace(suite, set_up=f"{suite.set_up}\n{reinstall}")
        suite = replace(suite, watch=suite.watch and _watch_of(files))
        return self._cached(
            lambda x: run_hidden_tests(x, image, limits, files.with_tests, suite, runner, files.given),
            files.with_tests,
            (asdict(suite), attempt, *runner_key(runner)),
            remember,
        )

    def _read(self, run: TestRun) -> TestRun:
        task = official_form(self.prepared)
        parsers = logs.parser_names(task)
        if len(parsers) > 1:
            reference = self._raw_run("log", self.reference_files, None, 0, remember=True)

            def tests_found(parser: str) -> int:
                read = logs.read_log(reference, task, parser)
                return sum(read.result_of(name).passed for name in listed_tests(task) or read.tests)

            parsers = [max(parsers, key=tests_found)]
        return logs.read_log(run, task, parsers[0])

    def _raw_run(
        self, runner: Runner, files: GradedFiles, suite: Suite | None, attempt: int, remember: bool
    ) -> TestRun:
        image, limits = self.prepared.image, self.limits
        if runner == "structured":
            return self._structured_run(self.own_runner(), files, suite or self.suite(), attempt, remember)
        parts, placed = with_late_files(script_parts(self.prepared), files.for_script, files.after_script)
        if runner == "unittest":
            listed = () if lacks_lists(self.prepared.task) else listed_tests(self.prepared.task)
            parts = narrowed(self.prepared, parts, listed)
            return self._cached(
                lambda backend: record_script(
                    backend, image, limits, placed, parts, listed, _watch_of(files)
                ),
                placed,
                (parts, runner, attempt, listed),
                remember,
            )
        return self._cached(
            lambda backend: run_script(backend, image, limits, placed, parts),
            placed,
            (parts, runner, attempt),
            remember,
        )

    def _cached(self, make: MakeRun, files: Files, inputs: object, remember: bool = False) -> TestRun:
        key, image = run_key(files, inputs, self.limits), self.prepared.image
        memory = _remembered.setdefault(self.prepared, {}) if remember else {}
        if key in memory:
            return memory[key]
        run = cached_run(image, key, make, self.backend) if self.cache else fresh_run(make, self.backend)
        if run.is_repeatable:
            memory[key] = run
        return run
