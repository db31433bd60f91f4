"""Runs one task's tests on any files, under the runner that suits the task.

A session turns the task's lists and script into a `TestJob`, and a `TestExecutor` runs that.
"""

import re
import threading
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, TypeVar

from pydantic import BaseModel
from unidiff.errors import UnidiffParseError
from unidiff.patch import PatchSet

from repairgym.datasets.formats import START
from repairgym.errors import PatchError, SandboxError, SetupError
from repairgym.harness.prepare import PreparedTask
from repairgym.harness.protection import GradedFiles, files_to_grade
from repairgym.harness.testing import logs
from repairgym.harness.testing.eval_script import (
    ScriptJob,
    UnittestScriptJob,
    narrowed,
    official_form,
    script_parts,
    with_late_files,
)
from repairgym.harness.testing.results import TestRun, failing_tests, lacks_lists, listed_tests
from repairgym.harness.testing.running import (
    Files,
    Suite,
    SuiteJob,
    TestExecutor,
    TestJob,
    as_script,
    run_key,
)
from repairgym.languages.python import conventions
from repairgym.languages.registry import LANGUAGES
from repairgym.languages.runner import TestRunner, Watch
from repairgym.patches.parse import parse_patch
from repairgym.sandbox.protocol import Backend, Limits
from repairgym.store.home import Store
from repairgym.task import Task

Runner = Literal["structured", "unittest", "log"]
"""Tests run by the language's own runner, or by the row's script with unittest recorded or the log read."""

_MOST_GUARDED = 200
_PYTHON_FILE = re.compile(r"\.py\b")

# These let the reference fix run once in a process, even where the store keeps nothing.
_remembered: weakref.WeakKeyDictionary[PreparedTask, dict[str, TestRun]] = weakref.WeakKeyDictionary()
_surveys: weakref.WeakKeyDictionary[PreparedTask, dict[str, BaseModel]] = weakref.WeakKeyDictionary()
_survey_locks: dict[tuple[str, str], threading.Lock] = {}
_Record = TypeVar("_Record", bound=BaseModel)


def runners_for(task: Task) -> tuple[Runner, ...]:
    """List the runners that may suit the task, the most trustworthy first."""
    if not task.eval_script or (task.recipe and task.recipe.test_command):
        return ("structured",)
    names = listed_tests(task)
    # That parser reads unittest's output, and may have named every test by its docstring.
    if task.log_parser == "parse_log_django" or any(map(conventions.is_unittest, names)):
        return ("unittest", "log")
    in_python_files = any(conventions.file_of(name).endswith(".py") for name in names if "::" in name)
    may_match = in_python_files or task.expected_results or _has_bare_names(task) or _has_aliases(task)
    return ("structured", "log") if may_match else ("log",)


def _has_bare_names(task: Task) -> bool:
    """Tell whether the task names Python tests without their files, as sympy's do."""
    are_bare = all(map(conventions.is_bare, task.fail_to_pass))
    return are_bare and any(map(_PYTHON_FILE.search, _edited_paths(task.test_patch)))


def _has_aliases(task: Task) -> bool:
    """Tell whether we build the task ourselves, in a language whose runners know published names."""
    if task.published_image:
        return False
    suffixes = tuple(suffix for x in LANGUAGES if x.has_aliases for suffix in x.suffixes)
    return any(x.endswith(suffixes) for patch in (task.test_patch, task.patch) for x in _edited_paths(patch))


def _edited_paths(patch: str | None) -> list[str]:
    """List the files that have lines in `patch` and exist after it. The names keep their prefix."""
    try:
        files = PatchSet(patch or "", metadata_only=True)
        return [file.target_file.strip('"') for file in files if file and not file.is_removed_file]
    except UnidiffParseError:  # Our own parser mends the patch. If it cannot, preparing the task says why.
        with suppress(PatchError):
            return [
                file.new_name for file in parse_patch(patch or "").files if file.hunks and not file.deletes
            ]
    return []


def _watch_of(files: GradedFiles, decisive: tuple[str, ...]) -> Watch:
    return Watch(files.guarded[:_MOST_GUARDED], is_control=bool(files.after_script), decisive=decisive)


@dataclass(frozen=True)
class TestSession:
    """One prepared task, with the backend and limits under which its tests run."""

    __test__ = False

    prepared: PreparedTask
    backend: str | Backend
    limits: Limits
    cache: bool

    @cached_property
    def reference_files(self) -> GradedFiles:
        return files_to_grade(self.prepared, self.prepared.reference)

    def suite(self, names: tuple[str, ...] | None = None) -> Suite:
        """Give the suite for `names`, by default the task's lists. With none, hidden files run whole."""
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
        """Sort test files in the project's order, unless the row's script names them in its own."""
        words = (self.prepared.task.eval_script or "").rpartition(START)[2].split()
        return tuple(self.prepared.runner.in_script_order(files, words))

    def run(
        self,
        runner: Runner,
        files: GradedFiles,
        suite: Suite | None = None,
        attempt: int = 0,
        *,
        remember: bool = False,
        decisive: tuple[str, ...] = (),
    ) -> TestRun:
        """Run the tests on `files`. A script chooses its own tests, and does not heed `suite`.

        Each `attempt` is cached apart. With `remember`, the run is made once in a process even where the
        cache is off. Python's runners end the run once one of the `decisive` tests has failed.
        """
        run = self._executor(remember=remember).run(self._job(runner, files, suite, attempt, decisive))
        return self._read_log(run) if runner == "log" else run

    def reference(self, runner: Runner, suite: Suite | None = None, attempt: int = 0) -> TestRun:
        """Run the tests with the reference fix. Raises SandboxError if they do not finish in time."""
        run = self._executor(remember=True).run(self._job(runner, self.reference_files, suite, attempt))
        if run.cut_short:
            raise self.too_slow()
        return self._read_log(run) if runner == "log" else self._with_stray_text(run)

    def official_run(self, patch: str) -> TestRun:
        """Run a patch as SWE-bench does: git applies it in the sandbox, and nothing is protected."""
        parts = script_parts(self.prepared)
        job = ScriptJob(self.prepared.withheld, parts, key=(parts, patch), patch=patch)
        return self._read_log(self._executor().run(job))

    def script_run(self, parts: tuple[str, str], files: Files) -> TestRun:
        """Run another script than the task's own, and read its log in the same way."""
        return self._read_log(self._executor().run(ScriptJob(files, parts, key=parts)))

    def once(self, inputs: object, model: type[_Record], make: Callable[[], tuple[_Record, bool]]) -> _Record:
        """Cache what `make` finds out about the reference fix. `make` also says whether to store it."""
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
        """Choose the first runner under which the reference fix resolves the task. No patch has a say."""
        runners, task = runners_for(self.prepared.task), self.prepared.task
        if len(runners) == 1 or not self.prepared.reference:
            return runners[0]
        for runner in runners:
            run = self.reference(runner)
            if run.ran and not failing_tests(task, run, run):
                return runner
        return next((runner for runner in runners if self.reference(runner).ran), runners[0])

    def own_runner(self) -> TestRunner:
        """Give the project's runner, or its fallback if the reference fix passes only under that."""
        own, task = self._scripted_runner() or self.prepared.runner, self.prepared.task
        if not (self.prepared.reference and (fallback := own.fallback())):
            return own
        if not (task.expected_results or any(map(conventions.is_node_id, listed_tests(task)))):
            return own
        for runner in (own, fallback):
            job = self._suite_job(runner, self.reference_files, self.suite(), 0)
            run = self._executor(remember=True).run(job)
            if run.ran and not failing_tests(task, run, self._with_stray_text(run)):
                return runner
        return own

    def _scripted_runner(self) -> TestRunner | None:
        """Give the runner of an R2E-Gym task's own script, unless the recipe names a command."""
        prepared = self.prepared
        if not prepared.task.expected_results:
            return None
        return prepared.language.runner_of_script(
            prepared.locked_recipe, prepared.baseline, prepared.hidden_files
        )

    def _executor(self, *, remember: bool = False) -> TestExecutor:
        memory = _remembered.setdefault(self.prepared, {}) if remember else {}
        return TestExecutor(self.prepared.image, self.backend, self.limits, self.cache, memory)

    def _job(
        self,
        runner: Runner,
        files: GradedFiles,
        suite: Suite | None,
        attempt: int,
        decisive: tuple[str, ...] = (),
    ) -> TestJob:
        if runner == "structured":
            return self._suite_job(self.own_runner(), files, suite or self.suite(), attempt, decisive)
        parts, placed = with_late_files(script_parts(self.prepared), files.for_script, files.after_script)
        if runner == "log":
            return ScriptJob(placed, parts, key=(parts, runner, attempt))
        listed = () if lacks_lists(self.prepared.task) else listed_tests(self.prepared.task)
        parts = narrowed(self.prepared, parts, listed)
        return UnittestScriptJob(placed, parts, listed, _watch_of(files, decisive), attempt)

    def _suite_job(
        self,
        runner: TestRunner,
        files: GradedFiles,
        suite: Suite,
        attempt: int,
        decisive: tuple[str, ...] = (),
    ) -> SuiteJob:
        if reinstall := self.prepared.language.reinstall(self.prepared.baseline, files.with_tests):
            suite = replace(suite, set_up=f"{suite.set_up}\n{reinstall}")
        suite = replace(suite, watch=suite.watch and _watch_of(files, decisive))
        return SuiteJob(files.with_tests, suite, runner, files.given, attempt)

    def _read_log(self, run: TestRun) -> TestRun:
        """Read a script's log with the parser that finds the most passes in the reference fix's log."""
        task = official_form(self.prepared)
        parsers = logs.parser_names(task)
        if len(parsers) > 1:
            reference = self._executor(remember=True).run(self._job("log", self.reference_files, None, 0))

            def tests_found(parser: str) -> int:
                read = logs.read_log(reference, task, parser)
                return sum(read.result_of(name).passed for name in listed_tests(task) or read.tests)

            parsers = [max(parsers, key=tests_found)]
        return logs.read_log(run, task, parsers[0])

    def _with_stray_text(self, run: TestRun) -> TestRun:
        """Note in the reference fix's `run` which names of PASS_TO_PASS can be no test."""
        prepared, task = self.prepared, self.prepared.task
        missing = [name for name in task.pass_to_pass if not run.matches(name)]
        if not (missing and run.has_pytest_names):
            return run
        stray = conventions.stray_text(missing, prepared.hidden_files, prepared.baseline)
        if task.eval_script:  # Its log also shows the tests that other tests wrote and ran.
            files = prepared.files_with_tests
            stray += [x for x in missing if conventions.is_node_id(x) and conventions.file_of(x) not in files]
        return replace(run, stray_text=tuple(stray))
