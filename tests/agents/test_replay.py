import json

import pytest
from agents.scripted_server import ScriptedServer, chat

from repairgym import InputError, Task, export, replay, rollout
from repairgym.datasets.runs import Run

from projects import BUGGY, FIX, FIXED, SUBMIT, call, cli, diff

STAMP = call("bash", command="date +%N > stamp.py; cat stamp.py")


def act(episode):
    script = [[FIX, SUBMIT], [call("bash", command="ls"), STAMP, SUBMIT], [FIX, "Hm.", "Hm."], [FIX] * 3]
    return script[episode.sample][episode.turn]


@pytest.fixture(scope="module")
def folder(toy_task, tmp_path_factory):
    settings = {"max_steps": 3, "max_idle_replies": 2, "reward": {"resolved": 2.0}}
    return rollout(toy_task, act, samples=4, out=tmp_path_factory.mktemp("run"), **settings).path


def test_episodes_match_however_they_ended_unless_they_read_the_clock(folder):
    found = replay(folder)
    assert [(each.patch_matches, each.reward_matches, each.first_difference) for each in found] == [
        (True, True, None),
        (False, True, 2),
        (True, True, None),
        (True, True, None),
    ]
    assert [each.reward for each in found] == [2, 0, 2, 2]


def test_the_command_finds_an_altered_reward(folder, tmp_path):
    assert "patch and reward match" in cli("replay", folder, "--sample", "0").stderr
    for name in ("run.json", "run-tasks.jsonl"):
        (tmp_path / name).write_text((folder / name).read_text())
    rows = [json.loads(line) for line in (folder / "episodes.jsonl").read_text().splitlines()]
    forged = next(row for row in rows if row["sample"] == 0) | {"reward": 5.0}
    (tmp_path / "episodes.jsonl").write_text(json.dumps(forged) + "\n")
    assert "the patch matches; it is now resolved, 2.000" in cli("replay", tmp_path, status=1).stderr


def test_native_calls_replay(toy_task):
    calls = [("bash", {"command": "echo a"}), ("read", '{"path": '), ("bash", {"command": "echo b"})]
    replies = [chat(calls=calls[::2]), chat(calls=calls), chat(calls=[("submit", {})])]
    with ScriptedServer(lambda request: replies[request.turn]) as server:
        run = rollout(toy_task, "openai:scripted", base_url=server.url)
    [found] = replay(run)
    assert (found.matches, found.first_difference) == (True, None)


@pytest.mark.parametrize(
    "settings",
    [{"env": "repairgym/Patch-v0"}, {"toolset": "r2e-gym", "limits": {"memory_mb": 777}}],
    ids=["patch", "r2e-gym"],
)
def test_other_settings_come_from_the_folder(toy_task, tmp_path, settings):
    [found] = replay(rollout(toy_task, "reference", out=tmp_path, **settings).path)
    assert (found.matches, found.outcome, found.first_difference) == (True, "resolved", None)


def test_a_similarity_only_run_replays_and_speaks_of_no_resolving(tmp_path):
    files = [{"path": "calc/__init__.py", "text": BUGGY}]
    patch = diff({"calc/__init__.py": FIXED})
    task = Task(instance_id="a", problem_statement="Sums are wrong.", patch=patch, context_files=files)
    (tmp_path / "tasks.jsonl").write_text(task.model_dump_json())
    (tmp_path / "config.toml").write_text('env = "repairgym/Patch-v0"')
    flags = ("--policy", "reference", "--config", tmp_path / "config.toml", "--out", tmp_path / "run")
    assert "resolved" not in cli("rollout", tmp_path / "tasks.jsonl", *flags).stderr
    [found] = replay(tmp_path / "run")
    assert (found.matches, found.outcome, found.reward) == (True, "untested", 1)


def test_no_module_is_imported_on_a_files_word():
    with pytest.raises(InputError, match=r"replay\(run, env=...\)"):
        replay(Run({"env": "their_module:Repair-v0"}, None, []))


def test_native_episodes_without_a_native_call_are_still_known_as_such(toy_task, tmp_path):
    with ScriptedServer(lambda request: ["Hm.", SUBMIT][request.turn]) as server:
        run = rollout(toy_task, "openai:scripted", base_url=server.url)
    assert replay(run)[0].first_difference is None
    export(run, out=tmp_path / "out.jsonl")
    assert json.loads((tmp_path / "out.jsonl").read_text())["chat_template_kwargs"] == {}


def test_a_reward_function_must_be_given_again(toy_task):
    def reward(verdict):
        return 3.0

    run = rollout(toy_task, lambda episode: SUBMIT, reward=reward)
    with pytest.raises(InputError, match=r"replay\(run, reward=...\)"):
        replay(run)
    assert replay(run, reward=reward)[0].matches


@pytest.mark.parametrize(
    ("choice", "message"), [({"sample": 9}, "no graded episode"), ({"ids": ["calc"]}, "calc-1")]
)
def test_a_choice_of_nothing_is_refused(folder, choice, message):
    with pytest.raises(InputError, match=message):
        replay(folder, **choice)
