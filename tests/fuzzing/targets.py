"""Each target takes any bytes, and raises only where the product breaks a promise."""

import functools
import json
import posixpath
import re
import tempfile
from collections.abc import Callable
from contextlib import contextmanager, suppress
from difflib import SequenceMatcher
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

from fuzzing import seeds
from repairgym.actions import JSON_FORM, ActionError, format_call, parse_action
from repairgym.datasets.predictions import load_predictions
from repairgym.datasets.tasks import load_tasks, write_tasks
from repairgym.envs.tools import default, r2e_gym
from repairgym.envs.tools.tool import Tool
from repairgym.envs.toolset import MAX_OBSERVATION_CHARS, Toolset
from repairgym.errors import InputError, PatchError
from repairgym.harness.testing import logs
from repairgym.harness.testing.results import TestRun
from repairgym.languages import registry
from repairgym.languages.cfamily import runner as cfamily
from repairgym.languages.go import runner as go
from repairgym.languages.java import runner as java
from repairgym.languages.javascript import runner as javascript
from repairgym.languages.python import pytest_runner
from repairgym.languages.registry import LANGUAGES
from repairgym.languages.runner import Recording
from repairgym.languages.rust import runner as rust
from repairgym.mining.source import read_recipe
from repairgym.patches.apply import apply_patch
from repairgym.patches.changes import Blob, FileChange, checked_path
from repairgym.patches.diff import reverse_patch, write_diff
from repairgym.patches.edits import apply_edits, occurs_once, unique_replacements, write_edits
from repairgym.patches.similarity import ratio, similarity
from repairgym.task import Task


class Target(NamedTuple):
    check: Callable[[bytes], None]
    seeds: list[bytes]


def _text(data):
    """Any string can come of this, lone surrogates of both halves included."""
    try:
        return data.decode(errors="surrogatepass")
    except UnicodeDecodeError:
        return data.decode(errors="surrogateescape")


@contextmanager
def _file(data):
    with tempfile.NamedTemporaryFile() as file:
        file.write(data)
        file.flush()
        yield Path(file.name)


@functools.cache
def _toolsets():
    """The real tools' signatures. Their bodies need a sandbox."""

    def hollow(functions):
        return [Tool(functools.wraps(function)(lambda **_: None)) for function in functions]

    return [
        Toolset(hollow(default.TOOLS), form=JSON_FORM, instructions=""),
        Toolset(hollow(r2e_gym.TOOLS), form=JSON_FORM, instructions="", translate=r2e_gym.translate),
    ]


def action(data):
    for toolset in _toolsets():
        reply = toolset.act(_text(data), SimpleNamespace(submitted=False)).observation
        assert 0 < len(reply.encode().decode()) <= MAX_OBSERVATION_CHARS
    try:
        call, *_ = parse_action(_text(data))
    except ActionError:
        return
    [again] = parse_action(format_call(call.name, call.arguments))
    assert json.dumps([again.name, again.arguments]) == json.dumps([call.name, call.arguments])


def _check_changes(changes, tree):
    files = {path for path, blob in (tree | {x.path: x.new for x in changes}).items() if blob}
    for change in changes:
        parts = change.path.split("/")
        assert change.path == posixpath.normpath(change.path)
        assert {"", "..", ".git"}.isdisjoint(parts)
        assert change.old == tree.get(change.path) != change.new
        assert not change.new or files.isdisjoint("/".join(parts[:n]) for n in range(len(parts)))
    again = apply_patch(write_diff(changes).encode().decode(), tree)
    assert (again.changes, again.mended) == (changes, ())


def patch(data):
    try:
        changes = apply_patch(_text(data), seeds.TREE).changes
    except PatchError:
        return
    _check_changes(changes, seeds.TREE)


def edits(data):
    try:
        changes = apply_edits(_text(data), seeds.TREE)
    except PatchError:
        return
    _check_changes(changes, seeds.TREE)


def versions(data):
    """Two versions of a file, either side of a `|`."""
    old, _, new = data.partition(b"|")
    if old == new:
        return
    changes, tree = (FileChange("a", Blob(old), Blob(new)),), {"a": Blob(old)}
    _check_changes(changes, tree)
    undoing = (FileChange("a", Blob(new), Blob(old)),)
    if reverse := reverse_patch(write_diff(changes)):
        assert apply_patch(reverse, {"a": Blob(new)}).changes == undoing
    response = None
    with suppress(PatchError):
        response = write_edits(changes)
    assert not response or apply_edits(response, tree) == changes

    text, wanted = old.decode("latin-1"), new.decode("latin-1")
    if len(data) < 500:  # Above that, difflib is too slow to ask.
        assert 0 <= similarity(changes, undoing) <= 1
        assert ratio(text, wanted) == SequenceMatcher(None, text, wanted, autojunk=False).ratio()
    for before, after in unique_replacements(text, wanted):
        assert occurs_once(before, text)
        text = text.replace(before, after)
    assert text == wanted


def tasks(data):
    with _file(data) as path:
        try:
            loaded = load_tasks(path)
        except InputError:
            return
        write_tasks(loaded, path)
        # As text, since NaN does not equal itself.
        assert list(map(repr, load_tasks(path))) == list(map(repr, loaded))


def predictions(data):
    with _file(data) as path:
        try:
            loaded = load_predictions(path)
        except InputError:
            return
    for instance_id, samples in loaded.items():
        assert instance_id.encode()
        assert all(x.instance_id == instance_id and isinstance(x.patch, str | None) for x in samples)
        assert [x.sample for x in samples] == sorted({x.sample for x in samples})


def recipe(data):
    with _file(data) as path, suppress(InputError):
        if found := read_recipe(path):
            assert found == found.model_validate_json(found.model_dump_json())


def source(data):
    """A path and, from the next line on, what an agent wrote there. Grading reads both on the host."""
    name, _, content = data.partition(b"\n")
    try:
        path = checked_path(name.decode(errors="surrogateescape"))
    except PatchError:
        return
    for language in LANGUAGES:
        language.is_hook(path), language.is_test(path)
        language.with_tests_of(path, content, b"")
        assert language.with_tests_of(path, content, content) in (None, content)
        if language.holds_runner_settings(path):
            language.runner_settings(path, content)


_READERS = {
    "pytest": lambda data, _: pytest_runner.read_recording(data),
    "go": lambda data, status: go.read_events(data, status, {".": "m"}, {"p::canary"}),
    "rust": lambda data, _: rust.read_results(data, "@m", {"a.rs::canary"}),
    "javascript": lambda data, _: javascript.read_events(data, "canary", bool),
    "java": lambda data, status: java.read_results(data, status, {"A::canary"}, lambda _: None),
    "surefire": lambda data, _: Recording(logs.class_results(data.decode(errors="replace"))),
    "junit": registry.read_reports,
    "tap": registry.read_reports,
    "cfamily": lambda data, _: cfamily.read_records(data, seeds.TREE, {"A.canary"}),
}


def passes(kind, data, status=1):
    recording = _READERS[kind](data, status)
    for name, result in (recording.tests | recording.collectors).items():
        f"{name}{result.message}".encode()
    TestRun(recording.tests, recording.collectors).result_of("listed")
    return {name for name, result in recording.tests.items() if result.passed}


@functools.cache
def _failing_names(kind):
    tests = _READERS[kind](seeds.RECORDINGS[kind].encode(), 1).tests
    return {name for name in tests if re.search("bad$", name)}


def recording(kind, data):
    """Test code can write anything. Neither that nor a cut may turn a recorded failure into a pass."""
    whole = seeds.RECORDINGS[kind].encode()
    passes(kind, data, status=(0, 1, 137, 142)[len(data) % 4])
    for damaged in (whole + data, whole[: sum(data) % len(whole)]):
        assert passes(kind, damaged).isdisjoint(_failing_names(kind))


def log(data):
    """A parser of the swebench package and, from the next line on, a console. Printed passes count there."""
    parser, _, console = _text(data).partition("\n")
    task = Task(instance_id="a", image="a", problem_statement="", fail_to_pass=["unseen"])
    run = logs.read_log(TestRun(console=console), task, parser)
    assert logs.failing_by_swebench(run, task) == ["unseen"] or "unseen" in console


def _target(check, texts):
    return Target(check, [text.encode() for text in texts])


TARGETS = {
    "action": _target(action, seeds.ACTIONS),
    "patch": _target(patch, seeds.PATCHES),
    "edits": _target(edits, seeds.EDITS),
    "versions": _target(versions, seeds.VERSIONS),
    "tasks": _target(tasks, seeds.TASKS),
    "predictions": _target(predictions, seeds.PREDICTIONS),
    "recipe": _target(recipe, seeds.RECIPES),
    "source": _target(source, seeds.SOURCES),
    "log": _target(log, seeds.LOGS),
    **{kind: _target(functools.partial(recording, kind), [x]) for kind, x in seeds.RECORDINGS.items()},
}
