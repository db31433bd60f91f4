"""The commits of a git history, each from the filters to a task."""

import logging
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from typing import TYPE_CHECKING

from repairgym.errors import InputError
from repairgym.images import git as repositories
from repairgym.languages.registry import LANGUAGES, OTHER, PYTHON, language_named, language_of
from repairgym.mining.commits import Commit, Difference, FilesAt, dependency_day, list_commits, paths_in
from repairgym.mining.context import choose_context
from repairgym.mining.fixes import FILTER, Unfit, check_file_count, check_size, is_cosmetic
from repairgym.mining.funnel import Outcome
from repairgym.mining.layout import Layout, has_tests_inside, is_code, parted, registrations
from repairgym.mining.proving import Prover, stating
from repairgym.mining.source import Repository
from repairgym.mining.statements import Evidence
from repairgym.patches.changes import FileChange
from repairgym.patches.diff import write_diff
from repairgym.task import Recipe, Task

if TYPE_CHECKING:
    import git

log = logging.getLogger(__name__)

_MOST_COSMETIC_FILES = 20
_MOST_TEST_FILES = 200


def language_at_head(found: Repository, recipe: Recipe | None) -> str:
    """It holds for every commit, since an early one may lack the files by which it is known."""
    with repositories.opened(found.location) as run:
        return language_of(recipe or Recipe(), FilesAt(run, found.head)).name


def commits_to_mine(found: Repository, name: str, first: date, last: date, needs_tests: bool) -> list[Commit]:
    language = language_named(name)
    with repositories.opened(found.location) as run:
        is_shallow = run.rev_parse("--is-shallow-repository") == "true"
        commits, files = list_commits(run, found.head), FilesAt(run, found.head)
        layout = Layout(files, language)
        has_tests = layout.has_tests or any(has_tests_inside(x, files[x], language) for x in layout.sources)
    if is_shallow:
        said = f"{found.location} is a shallow clone, which lacks older commits. Run `git fetch --unshallow`."
        if not commits:
            raise InputError(said)
        log.warning("%s", said)
    if not layout.has_source:
        known = ", ".join(x.name for x in LANGUAGES if x is not OTHER)
        raise InputError(
            f"{found.location} holds no project in a known language ({known}). "
            "Give --recipe a file that sets `language`, or `test_command` and `test_report`."
        )
    if not commits:
        raise InputError(f"{found.location} has only one commit, and so no fixes. Try `repairgym synth`.")
    if needs_tests and not has_tests:
        raise InputError(
            f"{found.location} has no tests. Give --policy to have a model write them, "
            "or --no-tests for tasks that are graded by similarity."
        )
    if not (within := [commit for commit in commits if first <= commit.created_at.date() <= last]):
        days = [commit.created_at.date() for commit in commits]
        raise InputError(
            f"{found.location} has no commit in that period. They run from {min(days)} to {max(days)}."
        )
    return within


@dataclass(frozen=True)
class MineCommit:
    repository: Repository
    recipe: Recipe | None
    language: str
    prover: Prover
    needs_tests: bool
    """A fix that came without tests is of no use."""
    similarity_only: bool

    def __call__(self, commit: Commit) -> list[Outcome]:
        base = self.base_task(commit)
        try:
            fix, tests = self.filtered(commit)
            if self.similarity_only:
                task = self._unbuilt(base, fix, commit.message)
            else:
                with self.prover.working_on(commit.id[:12]):
                    dated = self._dated(base)
                    if tests:
                        task = self.prover.prove(dated, fix, tests, commit.message)
                    else:
                        task = self.prover.prove_with_new_test(dated, fix, commit.message)
        except Unfit as unfit:
            return [unfit.outcome(commit.id)]
        columns = {"created_at": f"{commit.created_at:%Y-%m-%dT%H:%M:%SZ}", "fix_commit": commit.id}
        return [Outcome(candidate=commit.id, task=task.model_copy(update=columns))]

    def base_task(self, commit: Commit) -> Task:
        """Named after the fix, since two commits may have one parent."""
        name = self.repository.snapshot_task(commit=commit.id).instance_id
        return self.repository.snapshot_task(self.recipe, commit.parent).model_copy(
            update={"instance_id": name}
        )

    def _dated(self, base: Task) -> Task:
        recipe, in_python = self.recipe or Recipe(), self.language == PYTHON.name
        with repositories.opened(base.location) as run:
            day = recipe.date or dependency_day(run, base.base_commit, in_python)
        known = {"date": day} if in_python else {"date": day, "language": self.language}
        return base.model_copy(update={"recipe": recipe.model_copy(update=known)})

    def filtered(self, commit: Commit) -> tuple[list[FileChange], list[FileChange]]:
        if commit.by_bot:
            raise Unfit(FILTER, "by a bot")
        if commit.brings_nothing:
            raise Unfit(FILTER, "a merge of commits that are counted elsewhere")
        with repositories.opened(self.repository.location) as run:
            split = self._split(run, commit.parent, commit.id)
            for merge, parent in commit.merges:
                with suppress(Unfit):
                    self._split(run, parent, merge)
                    break
            else:
                return split
        raise Unfit(FILTER, "part of a merge that is tried as a whole", merge)

    def _split(self, run: "git.Git", old: str, new: str) -> tuple[list[FileChange], list[FileChange]]:
        """The fix and the tests. Documentation, changelogs and packaging are in neither."""
        difference, language = Difference(run, old, new), language_named(self.language)
        has_code = any(is_code(path, language) for path in difference.paths)
        layout = Layout(difference.paths + paths_in(run, new) if has_code else (), language)
        sources, data, tests, builds = (
            [path for path in difference.paths if layout.role(path) == role]
            for role in ("source", "data", "test", "build")
        )
        if not sources:
            raise Unfit(FILTER, "no source file")
        if self.needs_tests and not tests and language.with_tests_of(sources[0], b"", b"") is None:
            raise Unfit(FILTER, "no tests")
        check_file_count(len(sources) - _MOST_COSMETIC_FILES, FILTER)
        if len(tests) + len(data) > _MOST_TEST_FILES:
            raise Unfit(FILTER, f"more than {_MOST_TEST_FILES} test and data files")
        fix, changed = [], []
        for change, inside in (parted(difference.change(path), language) for path in sources):
            changed += [inside] if inside else []
            if not is_cosmetic(change):
                fix.append(change)
                check_file_count(len(fix), FILTER)
        if not fix:
            only_tests = not all(map(is_cosmetic, changed))
            raise Unfit(FILTER, "only tests" if only_tests else "only comments, docstrings or layout")
        fix += (change for change in map(difference.change, data) if change.old != change.new)
        check_size(fix, FILTER, language)
        changed += (change for change in map(difference.change, tests) if change.old != change.new)
        if all(not change.new or is_cosmetic(change) for change in changed):
            if self.needs_tests:
                raise Unfit(FILTER, "no tests")
            changed = []
        for_fix, for_tests = registrations(list(map(difference.change, builds)), fix, changed)
        return fix + for_fix, changed and changed + for_tests

    def _unbuilt(self, base: Task, fix: list[FileChange], message: str) -> Task:
        files = repositories.read_files(base.location, base.base_commit)
        language = language_named(self.language)
        evidence = Evidence(base.repo, files, fix, message=message, language=language)
        with stating():
            columns = {
                "context_files": choose_context(files, fix, language),
                **self.prover.writer.write(evidence),
            }
        return Task.model_validate(base.model_dump(exclude_unset=True) | columns | {"patch": write_diff(fix)})
