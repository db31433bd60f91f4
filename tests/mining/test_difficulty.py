import pytest

import repairgym
from repairgym import InputError, Trajectory
from repairgym.datasets.runs import append_episode, save_config
from repairgym.datasets.tasks import write_tasks
from repairgym.harness.prepare import prepare
from repairgym.rollouts import fingerprint_tasks

from projects import cli

OUTCOMES = {"+": "resolved", "-": "unresolved", "t": "timeout", "!": "error"}


@pytest.fixture
def tasks(toy_task):
    return [toy_task.model_copy(update={"instance_id": x}) for x in ("easy", "fair", "hard", "lost", "new")]


@pytest.fixture
def record(tmp_path):
    def make(policy, **played):
        (folder := tmp_path / policy).mkdir()
        save_config(folder, "rollout", {}, has_results=False, may_change=())
        for name, signs in played.items():
            for sample, sign in enumerate(signs):
                verdict = {"outcome": OUTCOMES[sign], "reward": None if sign == "!" else 0.1}
                append_episode(folder, Trajectory(instance_id=name, sample=sample, policy=policy, **verdict))
        return folder

    return make


@pytest.fixture
def run(record):
    return record("small", easy="++!", fair="+--t", hard="----", lost="!!", other="+")


def rates(tasks):
    return {
        x.instance_id: (x.resolve_rate, x.rated_episodes, x.rated_policy) for x in tasks if x.rated_episodes
    }


def test_errors_are_left_out_and_runs_are_pooled_once_each(tasks, run, record):
    rated = repairgym.rate_tasks(tasks, run)
    assert len(rated) == 5
    assert rates(rated) == {"easy": (1, 2, "small"), "fair": (0.25, 4, "small"), "hard": (0, 4, "small")}
    large = record("large", hard="+")
    pooled = repairgym.rate_tasks(tasks, [run, large, repairgym.load_run(run)])
    assert rates(pooled)["hard"] == (0.2, 5, "large, small")
    assert rates(repairgym.rate_tasks(rated, large)) == rates(rated) | {"hard": (1, 1, "large")}


@pytest.mark.parametrize(
    ("bounds", "kept"),
    [
        ({"min_rate": 0.25}, ("easy", "fair")),
        ({"max_rate": 0}, ("hard",)),
        ({"min_rate": 0.1, "max_rate": 0.9}, ("fair",)),
        ({"min_episodes": 3}, ("fair", "hard")),
    ],
)
def test_bounds_include_their_ends_and_drop_unrated_tasks(tasks, run, bounds, kept):
    assert repairgym.rate_tasks(repairgym.rate_tasks(tasks, run), **bounds).ids == kept


def test_mistakes_are_named_and_overwrite_nothing(tasks, run, record, tmp_path):
    write_tasks(tasks, file := tmp_path / "tasks.jsonl")
    for runs, bounds, cause in [
        (run, {"min_rate": 25}, "from 0 to 1"),
        (run, {"max_rate": float("nan")}, "from 0 to 1"),
        (run, {"min_rate": 0.9, "max_rate": 0.1}, "Swap"),
        (run, {"min_rate": 0.5, "max_rate": 0.6}, "Widen"),
        (record("stranger", other="+"), {}, "tasks that were played"),
        (tmp_path, {}, "no run here"),
        ((), {"min_rate": 0}, "No task has a resolve rate"),
        ((), {}, "nothing to do"),
    ]:
        with pytest.raises(InputError, match=cause):
            repairgym.rate_tasks(file, runs, out=file, **bounds)
    assert repairgym.load_tasks(file) == tasks


def test_a_rate_changes_no_key(tasks, run, toy_image):
    rated = repairgym.rate_tasks(tasks, run)
    assert fingerprint_tasks(rated) == fingerprint_tasks(tasks)
    assert prepare(rated[0]).image == toy_image


def test_the_command_rates_and_filters_a_file(tasks, run, tmp_path):
    write_tasks(tasks, file := tmp_path / "tasks.jsonl")
    done = cli("tasks", "rate", file, "--runs", run, "--max-rate", "0.5", "--out", tmp_path / "out.jsonl")
    assert rates(repairgym.load_tasks(tmp_path / "out.jsonl")) == {
        "fair": (0.25, 4, "small"),
        "hard": (0, 4, "small"),
    }
    assert "2 of 5 tasks have no resolve rate" in done.stderr
    assert "1 never resolved, 1 sometimes, 0 always" in done.stderr
