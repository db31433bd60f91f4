import json
import shutil

import pytest
from rl.players import ACTIONS, logged, save_player, stranger, twin, weights

from repairgym import InputError, PolicyError, RepairGymError, load_run
from repairgym.rl.checkpoints import stored_manifests
from repairgym.rl.config import TrainConfig
from repairgym.rl.plan import plan_stages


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


def test_stages_run_in_turn_and_resume(train, toy_task, player, stages, tmp_path):
    def interrupt(row):
        if (row.stage, row.step) == ("rl", 1):
            raise KeyboardInterrupt

    out, taken = tmp_path / "out", []
    settings = {
        "learning_rate": 0.02,
        "max_new_tokens": 2,
        "held_out": stranger(toy_task),
        "held_out_every": 99,
    }
    with pytest.raises(KeyboardInterrupt):
        train(stages=stages, on_result=interrupt, **settings)
    result = train(stages=stages, on_result=taken.append, **settings)

    assert [(row.stage, row.step) for row in taken[:2]] == [("rl", 2), ("samples", 0)]
    lengths = {"cold": 10, "rl": 2, "samples": 0, "small": 40}
    expected = [(name, step) for name, last in lengths.items() for step in range(last + 1)]
    assert [(row["stage"], row["step"]) for row in logged(out)] == expected
    assert [(row.stage, row.step) for row in result.metrics] == expected
    assert load_run(out / "rl/rollouts/step-000001")[0].policy == f"hf:{out}/cold/model"
    assert {episode.policy for episode in load_run(out / "samples")} == {f"hf:{out}/rl/adapter"}
    taught = [replies(episode) for episode in load_run(out / "samples") if episode.resolved]
    before, after = (load_run(out / f"small/held-out/step-{step:06}")[0] for step in (0, 40))
    assert replies(before) not in taught
    assert replies(after) in taught
    assert result.model.resolve() == out / "small/model"
    assert len(weights(result.model)) < len(weights(player))

    assert train(stages=stages, on_result=pytest.fail, **settings) == result
    with pytest.raises(InputError, match=r"`rl.steps` was 2 and is now 3"):
        train(stages=[stages[0], stages[1] | {"steps": 3}, *stages[2:]], **settings)
    with pytest.raises(InputError, match=r"`samples.after` was"):
        train(stages=[stages[0], *stages[2:]], **settings)
    with pytest.raises(InputError, match="holds a staged run"):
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
        ({"rounds": 0}, "`rounds` is 0"),
        ({"rounds": "2"}, "`rounds` is '2'"),
        ({"method": "oreo", "value_model": "./no/such/folder"}, "cannot be loaded"),
    ],
)
def test_a_mistake_in_the_last_stage_is_found_before_the_first(train, stages, tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        train(stages=[*stages[:3], stages[3] | change])
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ([{"method": "sft"}], "`sft` needs episodes"),
        ([{"method": "rollout"}], "No stage trains"),
        ([{"method": "rollout", "policy": "refrence"}, {"method": "sft"}], "no policy 'refrence'"),
        ([{"method": "rollout", "search": "mtcs"}, {"method": "ppm"}], "mtcs"),
        (
            [{"method": "rollout", "search": "mcts", "verifier": "vot"}, {"method": "ppm"}],
            "no verifier 'vot'",
        ),
    ],
)
def test_stages_that_cannot_work_are_refused(train, stages, message, tmp_path):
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
    stages = [{"name": "played", "method": "rollout", "policy": "demonstration"}, two_stages[1]]
    train(stages=stages)
    assert len(load_run(tmp_path / "out/played")) == 1


def test_each_round_searches_with_the_policy_and_the_value_model_of_the_last(train, tmp_path):
    def repeated(rounds):
        search = {"name": "search", "method": "rollout", "search": "mcts", "search_budget": 24, "samples": 2}
        stages = [search, {"name": "ppm", "method": "ppm"}, {"name": "policy", "method": "sft"}]
        return [stage | {"rounds": rounds} for stage in stages]

    out, taken = tmp_path / "out", []
    train(stages=repeated(1), steps=1)
    result = train(stages=repeated(2), steps=1, on_result=taken.append)
    assert [row.stage for row in taken] == ["search-2", "ppm-2", "policy-2"]
    first, second = (load_run(out / f"search-{number}")[0] for number in (1, 2))
    assert first.search.verifier.startswith("regression")
    assert second.search.verifier == f"value:{out}/ppm-1/value"
    assert (second.policy, second.search.abstained) == (f"hf:{out}/policy-1/model", 0)
    assert taken[0].sampled_tokens == sum(x.search.sampled_tokens for x in load_run(out / "search-2"))
    # A new head gives every step 0, and so a loss of ln 2.
    losses = [row.loss for row in result.metrics if row.stage.startswith("ppm")]
    assert losses[0] == pytest.approx(0.693147, abs=1e-6) != losses[1]
    assert (result.model.resolve(), result.value_model) == (out / "policy-2/model", out / "ppm-2/value")


def test_a_judge_guides_later_searches_but_is_no_policy(toy_task, tmp_path):
    block = [{"name": "play", "method": "rollout", "search": "beam"}, {"name": "judge", "method": "judge"}]
    config = TrainConfig(stages=[*(stage | {"rounds": 2} for stage in block), {"method": "dpo"}])
    stages, judge = plan_stages(toy_task, "first", config, tmp_path), tmp_path / "judge-1/model"
    assert [stage.model for stage in stages] == ["hf:first", "first", "hf:first", str(judge), "first"]
    assert [(x.config.verifier, x.config.seed) for x in stages[:3:2]] == [(None, 0), (f"judge:hf:{judge}", 1)]
    assert stages[-1].data == tmp_path / "play-2"


def fails_but_once(episode):
    if episode.sample or episode.instance_id == "down":
        raise PolicyError("The server is down.")
    return ACTIONS[-1 if episode.turn else 0]


def test_errors_in_a_rollout_stage_count_and_nothing_but_errors_stops_the_run(train, toy_task, tmp_path):
    played = {"name": "played", "method": "rollout", "policy": f"python:{__name__}:fails_but_once"}
    stages = [played | {"samples": 2, "retries": 0}, {"name": "sft", "method": "sft"}]
    for _ in range(2):
        rows = train(stages=stages).metrics
        assert [(row.stage, row.episodes, row.errors) for row in rows] == [("played", 2, 1), ("sft", 1, 0)]
    with pytest.raises(RepairGymError, match=r"Every episode of the stage played failed.*server is down"):
        train(twin(toy_task, "down"), "down", stages=stages)
    assert not (tmp_path / "down/sft").exists()


def test_a_stage_gets_the_adapter_if_it_can_train_it_and_keeps_what_it_began_with(
    train, toy_task, player, demonstration, tmp_path, monkeypatch
):
    ranks = {"full": 0, "first": 2, "same": 2, "wider": 4, "whole": 0}
    stages = [{"name": x, "method": "sft", "data": demonstration, "lora_rank": ranks[x]} for x in ranks]

    def starts(out):
        planned = plan_stages(toy_task, player, TrainConfig(stages=stages), tmp_path / out)
        return [stage.model.removeprefix(f"{tmp_path / out}/") for stage in planned[1:]]

    assert starts("out") == ["full/model", "first/adapter", "same/model", "wider/adapter"]
    train(stages=stages[:2], steps=1)
    shutil.move(tmp_path / "out", tmp_path / "moved")
    assert train(out="moved", stages=stages[:3], steps=1).metrics[-1].stage == "same"
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("repairgym.rl.plan._adapter_settings", lambda _: None)
        train(out="old", stages=stages[:3], steps=1)
    assert starts("old")[1] == "first/model"
    assert train(out="old", stages=[*stages[:2], stages[2] | {"steps": 2}], steps=1).metrics[-1].step == 2


def test_an_older_stage_that_a_chat_server_played_keeps_its_native_calls(toy_task, player, tmp_path):
    stages = [
        {"name": "play", "method": "rollout", "policy": "openai:big"},
        {"name": "learn", "method": "sft"},
    ]
    manifests = {"play": {"policy": "openai:big", "tool_calls": None}, "learn": {"tool_calls": None}}
    for name, config in {"": {"stages": list(manifests)}, **manifests}.items():
        (tmp_path / name).mkdir(exist_ok=True)
        (tmp_path / name / "run.json").write_text(
            json.dumps({"repairgym_format": 1, "kind": "train", "config": config})
        )
    config = TrainConfig(stages=stages).as_begun(stored_manifests(tmp_path))
    assert [x.config.tool_calls for x in plan_stages(toy_task, player, config, tmp_path)] == [None, "text"]
