import json
import subprocess
import sys

import pytest
from pydantic import ValidationError

from repairgym.datasets.runs import append_episode, fill_in_tasks, load_run, lock_folder, resume_rollout
from repairgym.errors import InputError, SetupError
from repairgym.task import Task
from repairgym.trajectory import TokenSequence, Trajectory

CONFIG = {"policy": "p", "seed": 0, "workers": 1, "tasks": {"b": "1", "a": "2"}}


def episode(instance_id, sample=0, reward=1.0, **fields):
    outcome = "error" if reward is None else "resolved"
    return Trajectory(
        instance_id=instance_id, sample=sample, policy="p", outcome=outcome, reward=reward, **fields
    )


def resume(folder, **changes):
    return resume_rollout(folder, CONFIG | changes, (), may_change=["workers"])


@pytest.fixture
def folder(tmp_path):
    resume(tmp_path)
    return tmp_path


def test_episodes_come_back_whole_in_task_order(folder):
    tokens = [TokenSequence(ids=[5, 6], loss_mask=[0, 1], logprobs=[0, -0.1234567890123])]
    messages = [{"role": "user", "content": "café \u2028 \udc80"}]
    written = [
        episode("a", tokens=tokens, messages=messages),
        episode("b", 1),
        episode("b", 0, later_field=3),
    ]
    for each in written:
        append_episode(folder, each)
    run = load_run(folder)
    assert list(run) == written[::-1]
    assert (len(run), run[-1], run.config) == (3, written[0], CONFIG)


def test_a_later_try_replaces_an_error(folder):
    append_episode(folder, episode("a", reward=None))
    append_episode(folder, episode("b"))
    assert resume(folder) == {("b", 0): "resolved"}
    append_episode(folder, episode("a"))
    assert [each.outcome for each in load_run(folder)] == ["resolved", "resolved"]


@pytest.mark.parametrize("whole_lines", [0, 1])
@pytest.mark.parametrize("torn", ['{"instance_id": "a', '{"patch": "' + "x" * 10_000])
def test_a_torn_last_line_is_ignored_and_then_dropped(folder, torn, whole_lines):
    for _ in range(whole_lines):
        append_episode(folder, episode("b"))
    with open(folder / "episodes.jsonl", "a") as file:
        file.write(torn)
    assert len(load_run(folder)) == whole_lines
    append_episode(folder, episode("a"))
    assert len(load_run(folder)) == whole_lines + 1


@pytest.mark.parametrize("size", [1, 10_000])
@pytest.mark.parametrize("earlier", [0, 1])
def test_a_last_episode_that_an_editor_left_without_its_newline_is_kept(folder, size, earlier):
    written = [episode("b", number, patch="x" * size) for number in range(earlier + 1)]
    for each in written:
        append_episode(folder, each)
    file = folder / "episodes.jsonl"
    file.write_bytes(file.read_bytes().rstrip())
    assert list(load_run(folder)) == written
    assert len(resume(folder)) == len(written)
    append_episode(folder, episode("a"))
    assert list(load_run(folder)) == [*written, episode("a")]


def test_episodes_that_end_in_carriage_returns_are_refused_and_kept(folder):
    for number in range(2):
        append_episode(folder, episode("b", number))
    file = folder / "episodes.jsonl"
    file.write_bytes(edited := file.read_bytes().replace(b"\n", b"\r"))
    for use in (load_run, resume):
        with pytest.raises(InputError, match="line 1: its lines end in carriage returns"):
            use(folder)
    assert file.read_bytes() == edited


def test_a_message_without_a_role_is_named(folder):
    append_episode(folder, episode("a", messages=[{"role": "user", "content": "Hi"}]))
    file = folder / "episodes.jsonl"
    file.write_text(file.read_text().replace('"role"', '"from"'))
    with pytest.raises(InputError, match=r"episodes.jsonl \(a\): message 0 has no `role`"):
        list(load_run(folder))


def test_a_damaged_line_is_named(folder):
    (folder / "episodes.jsonl").write_text("{oops\n")
    with pytest.raises(InputError, match="line 1: this line is damaged"):
        load_run(folder)


def test_results_bind_a_folder_to_its_settings(folder):
    append_episode(folder, episode("a"))
    resume(folder, workers=8)
    with pytest.raises(InputError, match="`seed` was 0 and is now 1"):
        resume(folder, seed=1)
    with pytest.raises(InputError, match="the tasks differ"):
        resume(folder, tasks={"b": "1", "a": "changed"})


def test_a_setting_that_is_newer_than_the_folder_is_refused_only_as_a_switch_that_is_on(folder):
    append_episode(folder, episode("a"))
    with pytest.raises(InputError, match="`full_suite` was None and is now True"):
        resume(folder, full_suite=True)
    assert resume(folder, full_suite=None, later_limit=5) == {("a", 0): "resolved"}


def test_a_full_disk_is_the_machines_fault(folder):
    (folder / "episodes.jsonl").symlink_to("/dev/full")
    with pytest.raises(SetupError, match=r"No space left on device.*Free some space"):
        append_episode(folder, episode("a"))


def test_errors_alone_do_not_bind_a_folder(folder):
    append_episode(folder, episode("a", reward=None))
    resume(folder, seed=1)
    assert len(load_run(folder)) == 0


@pytest.mark.parametrize(
    ("source", "stored"),
    [
        ("https://me:hunter@22@example.org/a@b.git", "https://example.org/a@b.git"),
        ("https://token@example.org/a.git", "https://example.org/a.git"),
        ("ssh://me:hunter22@example.org/a.git", "ssh://example.org/a.git"),
        ("ssh://git@example.org/a.git", "ssh://git@example.org/a.git"),
        ("git@example.org:a.git", "git@example.org:a.git"),
    ],
)
def test_the_stored_tasks_hold_no_login(tmp_path, source, stored):
    task = Task(instance_id="a", source=source, base_commit="0" * 40, problem_statement="It fails.")
    resume_rollout(tmp_path, CONFIG, [task], may_change=())
    assert load_run(tmp_path).tasks[0].source == stored
    fill_in_tasks(tmp_path, task)
    assert load_run(tmp_path).tasks[0].source == stored


def test_files_of_others_are_left_alone(tmp_path):
    (tmp_path / "episodes.jsonl").write_text("mine\n")
    with pytest.raises(InputError, match="Give another --out"):
        resume(tmp_path)
    assert (tmp_path / "episodes.jsonl").read_text() == "mine\n"


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        (None, "there is no run here"),
        ({"repairgym_format": 2}, "Upgrade repairgym"),
        ({"repairgym_format": 1, "kind": "train", "config": {}}, "this is a train run"),
        ([], "did not write this file"),
    ],
)
def test_what_is_not_a_rollout_is_refused(tmp_path, manifest, message):
    if manifest is not None:
        (tmp_path / "run.json").write_text(json.dumps(manifest))
    with pytest.raises(InputError, match=message):
        load_run(tmp_path)


def test_the_lock_keeps_another_process_out_until_it_dies(tmp_path):
    holder = (
        "import sys; from repairgym.datasets.runs import lock_folder\n"
        "with lock_folder(sys.argv[1]): print(flush=True); input()"
    )
    command = [sys.executable, "-c", holder, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        with pytest.raises(InputError, match="another run is writing here"), lock_folder(tmp_path):
            pass
        process.kill()
    with lock_folder(tmp_path):
        pass


@pytest.mark.parametrize(
    ("outcome", "reward"), [("error", 0.0), ("unresolved", None), ("resolved", float("nan"))]
)
def test_only_a_verdict_has_a_reward(outcome, reward):
    with pytest.raises(ValidationError):
        Trajectory(instance_id="a", policy="p", outcome=outcome, reward=reward)
