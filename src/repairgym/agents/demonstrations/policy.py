"""Implements the `demonstration` policy, which reproduces, searches, reads, edits, tests and submits."""

import posixpath
import shlex
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice

from repairgym.actions import ToolCall
from repairgym.agents.config import EpisodeConfig
from repairgym.agents.demonstrations.navigation import Navigator, Place, Steps, names_around
from repairgym.agents.demonstrations.reproduction import (
    END_OF_SCRIPT,
    Reproduction,
    find_reproduction,
    with_only_its_end,
)
from repairgym.agents.policy import Episode
from repairgym.agents.reference import (
    ReferencePolicy,
    creating_call,
    editing_actions,
    in_order,
    replay_actions,
    shell_call,
    spell,
)
from repairgym.errors import PatchError
from repairgym.harness.prepare import PreparedTask, prepare
from repairgym.harness.problem import VisibleTests, problem_from, visible_tests_of
from repairgym.languages.python.test_files import by_relevance
from repairgym.patches.apply import apply_patch
from repairgym.patches.changes import SYMLINK, FileChange
from repairgym.patches.diff import write_diff
from repairgym.patches.edits import unique_replacements
from repairgym.sandbox.protocol import Limits
from repairgym.task import Task

_DEFAULT_STEPS = 50
_CHECKING_STEPS = 4
"""These are kept back from looking around, for the checks after the edits."""
_MOST_TEST_FILES_TRIED = 3
_TEST_SECONDS = 60


class DemonstrationPolicy(ReferencePolicy):
    """Makes a task's known fix in steps that each follow from what the episode has shown."""

    name = "demonstration"

    def __init__(self, tasks: Sequence[Task], config: EpisodeConfig) -> None:
        super().__init__(tasks, config.backend or "auto")
        self._limits, self._max_steps = config.limits or Limits(), config.max_steps or _DEFAULT_STEPS

    def act(self, episode: Episode) -> str:
        if not episode.tools or self._tasks[episode.instance_id].harbor:
            return super().act(episode)
        if episode.turn == 0:
            prepared = prepare(self._tasks[episode.instance_id], self._backend)
            tools = {schema["function"]["name"] for schema in episode.tools}
            fix, example, test_file = list(fix_without_tests(prepared)), None, ""
            trials = visible_tests_of(problem_from(prepared, self._backend, self._limits))
            if shell := shell_call("", tools):
                example = find_reproduction(prepared.task.problem_statement, fix, trials)
            if shell or "run_tests" in tools:
                test_file = _test_file(prepared, fix, trials)
            steps = partial(_steps, prepared, fix, example, test_file, tools, self._max_steps)
            episode.state["play"] = _Play(steps)
        play: _Play = episode.state["play"]
        return play.action_after([message["content"] for message in episode.messages[3::2]])


class _Play:
    """Steps under way. A search copies them for each branch, and a copy catches up from the start."""

    def __init__(self, start: Callable[[], Steps[None]]) -> None:
        self._start, self._steps = start, start()
        self._actions: list[str] = []

    def __deepcopy__(self, _: object) -> "_Play":
        return _Play(self._start)

    def action_after(self, observations: Sequence[str]) -> str:
        self._actions = self._actions or [next(self._steps)]
        self._actions += map(self._steps.send, observations[len(self._actions) - 1 :])
        return self._actions[-1]


def fix_without_tests(prepared: PreparedTask) -> Iterator[FileChange]:
    """Yield the reference's changes, without tests inside its sources and lines that name a hidden test.

    Grading adds both, and no agent could know them.
    """
    language, new_tests = prepared.language, [x.path for x in prepared.hidden_tests if not x.old]
    for change in prepared.reference:
        path, old, new = change.path, change.old, change.new
        if new and new.mode != SYMLINK and not language.is_test(path):
            code = language.with_tests_of(path, new.data, old.data if old else b"")
            new = new if code is None else replace(new, data=code)
        if old and new and new_tests:
            registered = replace(old, data=language.with_registered(path, old.data, new.data, new_tests))
            with suppress(PatchError):
                if registered != old:
                    [undone] = apply_patch(
                        write_diff([FileChange(path, registered, old)]), {path: new}
                    ).changes
                    new = undone.new
        if new != old:
            yield FileChange(path, old, new)


def _steps(
    prepared: PreparedTask,
    fix: Sequence[FileChange],
    example: Reproduction | None,
    test_file: str,
    tools: Collection[str],
    max_steps: int,
) -> Steps[None]:
    edits = [(change, _editing(change, fix, tools)) for change in in_order(fix)]
    spare = max_steps - sum(len(actions) for _, actions in edits) - 1
    kept = max(0, min(_CHECKING_STEPS, spare // 3))
    navigator = Navigator(prepared.task.problem_statement, prepared.baseline, tools, spare - kept)
    reproducing = None
    if example and navigator.spare_steps >= 2:
        writing = shell_call(
            f"cat > {example.path} <<'{END_OF_SCRIPT}'\n{example.script}{END_OF_SCRIPT}", tools
        )
        yield from navigator.do(creating_call(example.path, example.script, tools) or writing)
        yield from navigator.do(reproducing := shell_call(example.command, tools))
    places = {x.path: Place(x.path, x.old.data, _edited_lines(x)) for x in fix if x.old}
    # What is read in a source may lead on to the next, while notes and documents come last.
    for place in sorted(places.values(), key=lambda x: not prepared.language.is_source(x.path)):
        yield from navigator.locate(place)
        yield from navigator.read(place)
    for _, actions in edits:
        for action in actions:  # noqa: UP028 - `yield from` cannot send to a list.
            yield action
    navigator.spare_steps += kept
    yield from navigator.do(reproducing)
    names = [name for place in places.values() for name in names_around(place, place.ranges)]
    yield from _run_tests(navigator, prepared, test_file, names, tools)
    yield replay_actions([], tools)[-1]


def _editing(change: FileChange, fix: Sequence[FileChange], tools: Collection[str]) -> list[str]:
    """Write the actions for one file. A patch that deletes a file would recite it, so `rm` does that."""
    # Only git removes a folder that is left empty, where a file is to take its place.
    if not change.new and not any(change.path.startswith(f"{x.path}/") for x in fix):
        call = shell_call(f"rm ./{shlex.quote(change.path)}", tools) if change.path.isprintable() else None
        if call:
            return [spell(call, tools)]
    return editing_actions(change, tools)


def _edited_lines(change: FileChange) -> list[range]:
    """List the lines of the unfixed file that the edits replace, or add to."""
    if not (change.old and change.new) or change.old.mode == SYMLINK or b"\0" in change.old.data:
        return []
    ranges, added, text = [], 0, change.old.data.decode(errors="replace")
    for before, after in unique_replacements(text, change.new.data.decode(errors="replace")) if text else ():
        first = max(text.count("\n", 0, text.index(before)) + 1 - added, 1)
        ranges.append(range(first, first + before.removesuffix("\n").count("\n") + 1))
        text, added = text.replace(before, after), added + after.count("\n") - before.count("\n")
    return ranges


def _test_file(prepared: PreparedTask, fix: Sequence[FileChange], trials: VisibleTests) -> str:
    """Choose a test file of the snapshot that is related to the fix, and if possible passes with it.

    A fix may outdate a test, and a model should not learn to submit after a failure.
    """
    language, files = prepared.language, prepared.baseline
    suffixes = language.suffixes or tuple(posixpath.splitext(x.path)[1] for x in fix)
    deleted = {x.path for x in fix if not x.new}
    likely = {
        x: files[x].data for x in files if x.endswith(suffixes) and language.is_test(x) and x not in deleted
    }
    ranked = by_relevance(likely, fix)
    ranked.sort(key=lambda x: x not in prepared.listed_files)
    tests = filter(lambda x: language.holds_tests(x, likely[x]), ranked)
    tried = list(islice(tests, _MOST_TEST_FILES_TRIED)) or ranked[:1]
    for path in tried if tried[1:] else ():
        run = trials.run_tests(write_diff(fix), [path], timeout=_TEST_SECONDS)
        statuses = {x.status for x in (run.collectors | run.tests).values()}
        if "passed" in statuses and not (run.timed_out or statuses & {"failed", "error"}):
            return path
    return next(iter(tried), "")


def _run_tests(
    navigator: Navigator, prepared: PreparedTask, path: str, names: Sequence[str], tools: Collection[str]
) -> Steps[None]:
    """Find a test file by the `names` that were edited, and run it. With no file, run all tests."""
    if path:
        yield from navigator.locate(Place(path, prepared.baseline[path].data), names)
        if not navigator.has_seen(path):
            return
    if "run_tests" in tools:
        yield from navigator.do(ToolCall("run_tests", {"target": path} if path else {}))
    elif command := prepared.runner.typed_command(path):
        yield from navigator.do(shell_call(with_only_its_end(command), tools))
