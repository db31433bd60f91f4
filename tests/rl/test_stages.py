import shutil

import pytest
from rl.players import ACTIONS, logged, save_player, stranger, weights

from repairgym import InputError, load_run


def replies(episode):
    return [exchange.action for exchange in episode.exchanges()]


@pytest.fixture
def stages(demonstration, tmp_path):
    # The student numbers its tokens differently, so the teacher's ids would teach it the wrong edit.
    student = save_player(tmp_path / "student", (*ACTIONS[1:], ACTIONS[0]), width=8)
    return [
        {"name": "cold", "method": "sft", "data": demonstration, "resolved_only": False, "steps": 10},
        {"name": "rl", "steps": 2, "lora_rank": 2},
        {"name": "samples", "method": "rollout", "samples": 6},
        {"name": "small", "method": "sft", "model": student, "steps": 40, "max_per_task": 1},
    ]


def test_a_recipe_runs_its_stages_in_turn_and_resumes(train, toy_task, player, stages, tmp_path):
    def interrupt(row):
        if (row.stage, row.step) == ("rl", 1):
            raise KeyboardInterrupt

    out, taken = tmp_path / "out", []
    settings = {"learning_rate": 0.02, "max_new_tokens": 2, "held_out": stranger(toy_task), "eval_every": 99}
    with pytest.raises(KeyboardInterrupt):
        train(stages=stages, on_step=interrupt, **settings)
    result = train(stages=stages, on_step=taken.append, **settings)

    assert [(row.stage, row.step) for row in taken[:2]] == [("rl", 2), ("small", 0)]
    lengths = {"cold": 10, "rl": 2, "small": 40}
    expected = [(name, step) for name, last in lengths.items() for step in range(last + 1)]
    assert [(row["stage"], row["step"]) for row in logged(out)] == expected
    assert [(row.stage, row.step) for row in result.metrics] == expected
    assert load_run(out / "rl/rollouts/step-000001")[0].policy == f"hf:{out}/cold/model"
    assert {episode.policy for episode in load_run(out / "samples")} == {f"hf:{out}/rl/model"}
    taught = [replies(episode) for episode in load_run(out / "samples") if episode.resolved]
    before, after = (load_run(out / f"small/held-out/step-{step:06}")[0] for step in (0, 40))
    assert replies(before) not in taught
    assert replies(after) in taught
    assert result.model.resolve() == out / "small/model"
    assert len(weights(result.model)) < len(weights(player))

    assert train(stages=stages, on_step=pytest.fail, **settings) == result
    with pytest.raises(InputError, match=r"`rl.steps` was 2 and is now 3"):
        train(stages=[stages[0], stages[1] | {"steps": 3}, *stages[2:]], **settings)
    with pytest.raises(InputError, match=r"`samples.after` was"):
        train(stages=[stages[0], *stages[2:]], **settings)
    with pytest.raises(InputError, match="holds a recipe"):
        train(steps=1)
    longer = train(stages=[*stages[:3], stages[3] | {"steps": 41}], **settings)
    assert len(longer.metrics) == len(result.metrics) + 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"learning_rat": 1}, r"Stage 4 \(small\).*Did you mean `learning_rate`"),
        ({"name": "rl"}, "Give a new one"),
        ({"name": "../up"}, "Give a new one"),
        ({"name": "model"}, "Give a new one"),
        ({"model": "./no/such/folder"}, "cannot be loaded"),
        ({"model": 7}, "Give text"),
        ({"data": "no-such-run"}, "no such file or folder"),
        ({"data": 7}, "`data` is 7"),
        ({"method": "grpo", "base_url": "http://127.0.0.1:9"}, "only as LoRA adapters"),
        ({"stages": [{}]}, "cannot be nested"),
    ],
)
def test_a_mistake_in_the_last_stage_is_found_before_the_first(train, stages, tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        train(stages=[*stages[:3], stages[3] | change])
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ([{"method": "sft"}], "SFT needs episodes"),
        ([{"method": "rollout"}], "No stage trains"),
        ([{"method": "rollout", "policy": "refrence"}, {"method": "sft"}], "no policy 'refrence'"),
    ],
)
def test_a_recipe_that_cannot_work_is_refused(train, stages, message, tmp_path):
    with pytest.raises(InputError, match=message):
        train(stages=stages)
    assert not (tmp_path / "out").exists()


@pytest.fixture
def two_stages(demonstration):
    return [{"name": name, "method": "sft", "data": demonstration} for name in ("first", "second")]


def test_a_stage_that_was_built_on_needs_no_checkpoint_but_must_not_be_lost(train, two_stages, tmp_path):
    first, second = two_stages
    train(stages=two_stages)
    shutil.rmtree(tmp_path / "out/first/checkpoint")
    longer = train(stages=[first, second | {"epochs": 2}])
    assert [(row.stage, row.step) for row in longer.metrics] == [("first", 1), ("second", 1), ("second", 2)]
    with pytest.raises(InputError, match="`weight_decay` was"):
        train(stages=[first | {"weight_decay": 0.1}, second])
    # Trained again, it might give other weights than those that the second stage began with.
    shutil.rmtree(tmp_path / "out/first")
    with pytest.raises(InputError, match="first is missing, but second has begun"):
        train(stages=two_stages)


def test_a_folder_with_a_stage_s_name_does_not_make_earlier_stages_count_as_done(train, two_stages, tmp_path):
    (tmp_path / "out/second").mkdir(parents=True)
    stages = [{"name": "played", "method": "rollout", "policy": "reference"}, two_stages[1]]
    train(stages=stages)
    assert len(load_run(tmp_path / "out/played")) == 1
