import pickle

import pytest
import torch
from agents.scripted_server import error
from rl.players import stranger, weights
from rl.vllm_stand_in import StandIn

from repairgym import SetupError, load_run
from repairgym.rl import collection

LORA = {"lora_rank": 2, "learning_rate": 0.02, "group_size": 6, "retry_timeout": 0}


@pytest.mark.parametrize("max_staleness", [0, 1])
def test_each_version_is_loaded_checked_sampled_from_and_unloaded(
    train, player, toy_task, tmp_path, monkeypatch, max_staleness
):
    play = collection.play_with_retries
    # As it would reach the nodes of a cluster.
    monkeypatch.setattr(
        collection,
        "play_with_retries",
        lambda task, sample, policy, config: play(task, sample, pickle.loads(pickle.dumps(policy)), config),
    )
    with StandIn(player, "base") as server:
        settings = {"base_url": server.url, "served_model": "base", "max_staleness": max_staleness}
        result = train(steps=3, held_out=stranger(toy_task), **settings, **LORA)

    start, *rows = result.metrics
    assert sum(row.updated for row in rows) >= 2
    assert all(row.logprob_gap < 1e-5 for row in rows if row.updated and not row.staleness)
    assert max(row.staleness for row in rows) <= max_staleness
    assert start.held_out["errors"] == rows[-1].held_out["errors"] == 0
    versions = [int(name[-6:]) for name in server.loaded]
    assert versions == (sorted({0, *versions, 3}) if max_staleness else [0, 1, 2, 3])
    assert {x.body["model"] for x in server.requests if x.path == "/v1/completions"} == set(server.loaded)
    assert list(server.served_models) == ["base"]
    assert not (tmp_path / "out/.adapters").exists()
    assert load_run(tmp_path / "out/held-out/step-000003")[0].policy_version == 3
    assert not torch.equal(weights(result.model), weights(player))


@pytest.mark.parametrize(
    ("learning_rate", "symptom"), [(0.02, "differ from the trainer's"), (5e-6, "still those of version 0")]
)
def test_a_server_that_ignores_new_weights_stops_the_run(train, player, learning_rate, symptom):
    """The second rate moves the model by less than rounding may, but by more than a tenth of that."""
    settings = LORA | {"learning_rate": learning_rate, "reward": {"similarity": 1}}
    with StandIn(player, deaf_after=1) as server, pytest.raises(SetupError, match=symptom):
        train(steps=3, base_url=server.url, **settings)
    sampled = {x.body["model"] for x in server.requests if "seed" in (x.body or {})}
    assert sampled == {server.loaded[0]}


def test_a_server_with_another_model_is_noticed_before_any_episode(train, player, tmp_path):
    from transformers import AutoModelForCausalLM

    other = AutoModelForCausalLM.from_pretrained(player)
    other.lm_head.weight.data *= 2
    other.save_pretrained(tmp_path / "other")
    with StandIn(str(tmp_path / "other"), "base") as server:
        with pytest.raises(SetupError, match=r"serves: base\. Set `served_model`"):
            train(base_url=server.url, **LORA)
        with pytest.raises(SetupError, match="does not answer with version 0"):
            train(base_url=server.url, served_model="base", **LORA)
    assert not any("seed" in (request.body or {}) for request in server.requests)


def test_a_run_that_plays_nothing_leaves_the_server_alone(train, player, demonstration):
    """As a distillation stage, whose model the shared server does not hold."""
    with StandIn(player, "teacher") as server:
        assert train(demonstration, method="sft", base_url=server.url).metrics[0].updated
    assert not server.requests


def test_a_stopped_run_does_not_wait_for_a_server_that_is_gone(train, player):
    with StandIn(player) as server:

        def stop(_):
            server.requests.clear()
            server._models = lambda _: error(503, "Going down.")
            raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            train(steps=3, base_url=server.url, on_result=stop, **LORA | {"retry_timeout": 30})
    assert [x.path for x in server.requests] == ["/v1/models"] * 2  # A try to connect, and one for the list.
