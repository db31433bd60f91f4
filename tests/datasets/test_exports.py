import json

import pyarrow.json
import pytest

from repairgym.datasets.exports import export
from repairgym.datasets.runs import append_episode, resume_rollout
from repairgym.errors import InputError
from repairgym.trajectory import Trajectory

MESSAGES = [
    {"role": "system", "content": "Fix it."},
    {"role": "user", "content": "café \udc80"},
    {"role": "assistant", "content": "submit"},
    {"role": "user", "content": "Submitted."},
]
SOLVED = Trajectory(
    instance_id="a", policy="reference", is_reference=True, outcome="resolved", reward=1.0, messages=MESSAGES
)
UNSOLVED = Trajectory(instance_id="b", policy="p", outcome="empty_patch", reward=0.0, messages=MESSAGES)
FAILED = Trajectory(instance_id="c", policy="p", outcome="error")


@pytest.fixture
def run(tmp_path):
    folder = tmp_path / "run"
    resume_rollout(folder, {}, may_change=())
    for episode in (SOLVED, UNSOLVED, FAILED):
        append_episode(folder, episode)
    return folder


def test_each_graded_episode_is_a_row_with_its_reward(run, tmp_path):
    out = tmp_path / "new" / "messages.jsonl"
    assert export(run, out=out) == 2
    rows = [json.loads(line) for line in out.read_bytes().splitlines()]
    assert [(row["instance_id"], row["reward"], row["is_reference"]) for row in rows] == [
        ("a", 1.0, True),
        ("b", 0.0, False),
    ]
    assert [message["content"] for message in rows[0]["messages"]] == ["Fix it.", "café ?", "submit"]
    assert pyarrow.json.read_json(out).num_rows == 2


def test_a_failed_export_leaves_the_old_file(tmp_path):
    def episodes():
        yield SOLVED
        raise KeyboardInterrupt

    out = tmp_path / "messages.jsonl"
    out.write_text("old")
    with pytest.raises(KeyboardInterrupt):
        export(episodes(), out=out)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("messages.jsonl", "old")]


@pytest.mark.parametrize(
    ("format", "name", "message"),
    [
        ("csv", "out.jsonl", "Give one of: messages"),
        ("messages", "out.parquet", "written as JSON Lines"),
        ("messages", "episodes.jsonl", "part of the run"),
        ("messages", ".", "not a plain file"),
        ("messages", "run.json/out.jsonl", "the export failed"),
    ],
)
def test_bad_arguments_are_refused(run, format, name, message):
    with pytest.raises(InputError, match=message):
        export(run, format=format, out=run / name)
