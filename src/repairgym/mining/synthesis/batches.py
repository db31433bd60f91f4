"""One job of `synth`: a few bugs, tried in one sandbox, and the rows for those that make tasks."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

from repairgym.files import content_key
from repairgym.harness.prepare import PreparedTask, prepare
from repairgym.languages.mutation import Mutation
from repairgym.languages.python.pytest_runner import Pytest
from repairgym.languages.runner import Edited
from repairgym.mining.funnel import Outcome
from repairgym.mining.statements import Evidence, Rejected, Writer
from repairgym.mining.synthesis.cutting import Cutter
from repairgym.mining.synthesis.forking import Forks
from repairgym.mining.synthesis.hiding import Hider
from repairgym.mining.synthesis.judging import Bug, Lists, confirm, screen
from repairgym.mining.synthesis.model_bugs import ask_for_bug
from repairgym.mining.synthesis.rebuilding import Rebuilds
from repairgym.mining.synthesis.survey import Survey
from repairgym.mining.synthesis.trials import Trials
from repairgym.patches.changes import Blob, FileChange
from repairgym.patches.diff import write_diff
from repairgym.sandbox.backends import get_backend
from repairgym.sandbox.protocol import Backend
from repairgym.task import Task

COMBINED = "combined"
MODEL, COVERING_TESTS, HIDING, VALIDATION, STATEMENT = STAGES = (
    "model",
    "covering tests",
    "hiding",
    "validation",
    "statement",
)
_MOST_COMBINED = 3


@dataclass(frozen=True)
class Batch:
    mutations: tuple[Mutation, ...]
    slip: str = ""
    """If given, the mutations are whole functions, into which a model is to put this kind of bug."""

    @cached_property
    def key(self) -> str:
        return content_key(self.slip, [(x.path, x.start, x.end, x.text.hex()) for x in self.mutations])[:16]


@dataclass(frozen=True)
class TryBatch:
    snapshot: Task
    backend: str | Backend
    survey: Survey
    hider: Hider | None
    """For the tests of pytest."""
    writer: Writer
    seed: int
    combine: bool

    def __call__(self, batch: Batch) -> list[Outcome]:
        prepared = prepare(self.snapshot, self.backend)
        files, outcomes = prepared.baseline, []
        kept: list[tuple[Bug, int]] = []
        kind = Forks if self.hider else Rebuilds
        trials = kind(prepared, get_backend(self.backend), self.survey.tests)
        with closing(trials):
            for mutation in batch.mutations:
                try:
                    bug = Bug.of(files, self._written(mutation, batch.slip))
                except Rejected as why:
                    outcomes.append(Outcome.fell(Bug.of(files, mutation).name, MODEL, why.reason, why.detail))
                    continue
                outcome, failed = self._try(trials, prepared, bug, bug.covering(self.survey)[0])
                outcomes.append(outcome)
                kept += [(bug, failed)] * bool(outcome.task)
            for (first, one), (second, other), shared in self._pairs(kept) if self.combine else ():
                bug = Bug.of(files, *first.parts, *second.parts)
                # A test that runs only one of the two does as it did with that one alone.
                outcomes.append(
                    self._try(trials, prepared, bug, one | other | shared, one & ~other, other & ~one)[0]
                )
        return outcomes

    def _written(self, mutation: Mutation, slip: str) -> Mutation:
        if not (slip and self.writer.asker):
            return mutation
        seed = int(content_key(self.seed, mutation.path, mutation.start, slip)[:7], 16)
        return ask_for_bug(self.writer.asker, mutation, slip, seed)

    def _pairs(self, kept: list[tuple[Bug, int]]) -> Iterator[tuple[tuple[Bug, int], tuple[Bug, int], int]]:
        """Bugs in different files that the same tests run, so that one behaviour goes through both.

        Each must fail a test that the other does not, or the statement could not show both.
        """
        pairs = []
        for first, second in combinations(kept, 2):
            [one], [other] = first[0].covering(self.survey), second[0].covering(self.survey)
            is_told_apart = first[1] & ~second[1] and second[1] & ~first[1]
            if one & other and is_told_apart and first[0].files.keys() != second[0].files.keys():
                pairs.append(
                    ((one & other).bit_count() / (one | other).bit_count(), first, second, one & other)
                )
        taken: set[str] = set()
        for _, first, second, shared in sorted(pairs, key=lambda pair: -pair[0]):
            if len(taken) < 2 * _MOST_COMBINED and not taken & {first[0].id, second[0].id}:
                taken |= {first[0].id, second[0].id}
                yield first, second, shared

    def _try(
        self, trials: Trials, prepared: PreparedTask, bug: Bug, tests: int, *alone: int
    ) -> tuple[Outcome, int]:
        """With the tests that fail. `alone` are those that only one part of a combination fails."""
        stage, files = COVERING_TESTS, prepared.baseline
        try:
            failed = screen(trials, self.survey, bug, tests)
            stage = HIDING
            revealing = self.survey.members(failed)
            hiding = self.hider.hide(files, revealing) if self.hider else []
            stage = VALIDATION
            lists = confirm(trials, self.survey, bug, failed, alone)
            if isinstance(trials, Rebuilds):  # This takes runs of its own, so it comes last.
                stage = HIDING
                hiding = Cutter(prepared, trials, self.survey.tests).hide(bug.files, lists.messages)
            elif self.hider and len(lists.revealing) > len(revealing):
                hiding = self.hider.hide(files, lists.revealing)
            stage = STATEMENT
            return Outcome.kept(self._task(prepared, bug, lists, hiding)), failed
        except Rejected as why:
            return Outcome.fell(bug.name, stage, why.reason, why.detail), 0

    def _task(self, prepared: PreparedTask, bug: Bug, lists: Lists, hiding: list[FileChange]) -> Task:
        files, language = prepared.baseline, prepared.language
        trimmed = [change for change in hiding if change.new]
        hidden_paths = tuple(change.path for change in hiding if not change.new)
        seen: dict[str, Blob | None] = {**bug.files, **{change.path: change.new for change in trimmed}}
        fix = []
        for path, blob in bug.files.items():
            mended = files[path]
            if (shown := seen[path] or blob) != blob:  # Its tests lie inside it.
                mended = Blob(language.with_tests_of(path, mended.data, shown.data) or b"", mended.mode)
            fix.append(FileChange(path, shown, mended))
        evidence = Evidence(
            project=self.snapshot.repo,
            files=Edited(files, seen | dict.fromkeys(hidden_paths)),
            fix=fix,
            tests=_undone(hiding),
            failures=lists.failures,
            injected=True,
            faults=lists.faults,
            language=language,
            by_pytest=isinstance(prepared.runner, Pytest),
        )
        row = self.snapshot.model_dump(exclude_unset=True, exclude_none=True) | {
            "instance_id": f"{self.snapshot.instance_id}-{bug.id}",
            "bug_patch": write_diff([FileChange(path, files[path], blob) for path, blob in seen.items()]),
            "patch": write_diff(fix),
            "test_patch": write_diff(_undone(trimmed)),
            "hidden_paths": hidden_paths,
            "FAIL_TO_PASS": lists.fail_to_pass,
            "PASS_TO_PASS": lists.pass_to_pass,
            "bug_kind": COMBINED if len(bug.parts) > 1 else bug.parts[0].kind,
        }
        if any(part.kind == MODEL for part in bug.parts):
            row["bug_author"] = self.writer.author
        return Task.model_validate(row | self.writer.write(evidence))


def _undone(changes: list[FileChange]) -> list[FileChange]:
    return [FileChange(change.path, change.new, change.old) for change in changes]
