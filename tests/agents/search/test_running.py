import json

import pytest
from searches import LOOK, WRONG, guess, searched

import repairgym
from benchmarks.search import shape
from repairgym import InputError

from projects import FIX, SUBMIT, cli


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"search": "dfs"}, "no search 'dfs'. Give best-of-n, beam, mcts"),
        ({"search": 3}, "no search 3"),
        ({"search": "python:absent:walk"}, "cannot be loaded"),
        ({"search": "beam", "verifier": "oracle"}, "no verifier 'oracle'"),
        ({"search": "beam", "search_budget": 0}, "`search_budget` is 0"),
        ({"search": "beam", "env": "CartPole-v1"}, "a search cannot play"),
        ({"verifier": "vote"}, "`verifier` is set, but `search` is not"),
    ],
)
def test_bad_settings_are_refused_before_any_work(toy_task, tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        repairgym.rollout([toy_task], guess, out=tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


def test_the_command_searches_reports_and_resumes(toy_task, tmp_path):
    tasks, config, out = tmp_path / "tasks.jsonl", tmp_path / "search.toml", tmp_path / "run"
    tasks.write_text(json.dumps(toy_task.model_dump(mode="json", by_alias=True)))
    config.write_text('search = "beam"\nmax_steps = 3\nsearch_budget = 9\nverifier = "python:json:loads"\n')
    said = cli(
        "rollout",
        tasks,
        "--policy",
        "reference",
        "--search",
        "mcts",
        "--config",
        config,
        "--out",
        out,
        status=1,
    )
    said = " ".join((said.stdout + said.stderr).split())
    assert "any path resolved" in said
    assert "It failed in 1 of 1 searches: TypeError" in said
    [episode] = repairgym.load_run(out)
    assert (episode.search.strategy, episode.search.budget, episode.resolved) == ("mcts", 9, True)

    played = []
    repairgym.rollout(tasks, "reference", config=config, search="mcts", out=out, on_result=played.append)
    assert played == []
    with pytest.raises(InputError, match="`search` was 'mcts' and is now 'beam'"):
        repairgym.rollout(tasks, "reference", config=config, out=out)


@pytest.mark.thorough
def test_docker_grows_the_same_tree(toy_task):
    native, docker = (searched(toy_task, "mcts", backend=name) for name in ("native", "docker"))
    assert shape(native.search) == shape(docker.search)


@pytest.mark.thorough
def test_a_cluster_grows_the_same_tree(toy_task, ray_cluster):
    def policy(episode):
        return [LOOK, (FIX, WRONG)[episode.turn_seed % 2], SUBMIT][episode.turn]

    here, there = (searched(toy_task, "mcts", policy, verifier="vote", executor=x) for x in ("local", "ray"))
    assert shape(here.search) == shape(there.search)
