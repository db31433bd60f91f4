import asyncio
import dataclasses
import gc
import itertools
import pickle
import threading
import weakref

import pytest
import torch
from agents.tiny_model import tiny_model, tiny_tokenizer
from rl.players import SETTINGS, logged, save_player, weights

import repairgym
from repairgym import SetupError, load_run
from repairgym.rl import collection
from repairgym.rl.config import TrainConfig
from repairgym.rl.engine.core import Engine
from repairgym.rl.engine.loading import load_model
from repairgym.rl.engine.processes import Processes
from repairgym.rl.engine.scoring import TOLERANCE, logprobs
from repairgym.rl.trainer import report_memory
from repairgym.rl.weights import ModelCopy, NodePolicy, Weights

from projects import eventually


def test_workers_play_during_an_update_but_never_too_far_ahead(train, player, tmp_path, monkeypatch):
    play, update = collection.BackgroundCollector.play, Engine.update
    is_updating, played, calls = threading.Event(), threading.Semaphore(0), itertools.count()
    batches, ahead = [], []

    def play_during_the_first_update(collector, *arguments, **options):
        assert not next(calls) or is_updating.wait(300)
        batches.append(play(collector, *arguments, **options))
        played.release()
        return batches[-1]

    def update_slowly(engine, *arguments, **options):
        is_updating.set()
        for _ in range(0 if ahead else 3):
            assert played.acquire(timeout=300)
        ahead.append(len(batches))
        return update(engine, *arguments, **options)

    monkeypatch.setattr(collection.BackgroundCollector, "play", play_during_the_first_update)
    monkeypatch.setattr(Engine, "update", update_slowly)
    rewards = itertools.count()
    settings = {"group_size": 2, "learning_rate": 0.02, "reward": lambda _: next(rewards)}
    result = train(steps=5, preset="intellect-2", **settings)

    assert ahead[0] == 3
    assert [row.staleness for row in result.metrics[:3]] == [0, 1, 2]
    assert all(row.staleness <= 2 and row.errors == 0 for row in result.metrics)
    assert result.metrics[0].logprob_gap < 1e-5 < 1e-2 < result.metrics[2].logprob_gap
    first, last = (load_run(tmp_path / f"out/rollouts/step-00000{step}")[0] for step in (1, 5))
    assert last.policy_version >= 2
    assert first.policy.startswith(f"{player}@")
    assert first.policy != last.policy


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_a_slow_group_joins_a_later_step_with_the_weights_that_it_began_with(
    train, player, tmp_path, monkeypatch, lora_rank
):
    play, rewards, seeds, taken = collection._play_one, itertools.count(), [], []

    async def hold_back_the_first_group(task, sample, policy, config):
        seeds.append(config.seed)
        if config.seed == seeds[0] and sample == 0:
            await asyncio.to_thread(eventually, lambda: len(taken) == 2, seconds=300)
        return await play(task, sample, policy, config)

    monkeypatch.setattr(collection, "_play_one", hold_back_the_first_group)
    settings = {"group_size": 2, "learning_rate": 0.02, "reward": lambda _: next(rewards), "max_staleness": 2}
    train(steps=4, lora_rank=lora_rank, on_result=taken.append, **settings)

    assert [(row.episodes, row.errors, row.updated) for row in taken] == [(2, 0, True)] * 4
    assert taken[2].staleness == 2
    slow = load_run(tmp_path / "out/rollouts/step-000003")[0]
    start, _ = load_model(player, TrainConfig(), "cpu")
    assert slow.policy_version == 0
    assert sum(slow.tokens[0].logprobs) == pytest.approx(
        logprobs(start, slow.tokens)[0].sum().item(), abs=1e-4
    )


def test_a_copy_of_the_weights_trains_as_the_live_model_does(train):
    live = train(out="live", steps=2)
    copied = train(out="copied", steps=2, spot_check=0.5)
    assert [row.spot_checked for row in copied.metrics] == [row.episodes // 2 for row in live.metrics]
    assert [row.rejected for row in copied.metrics] == [{}, {}]
    assert torch.equal(weights(live.model), weights(copied.model))


def test_an_interrupt_ends_the_workers_and_the_run_resumes(train, tmp_path, monkeypatch):
    play, calls, cancelled = collection._play_one, [], threading.Event()
    is_hanging = threading.Event()

    async def hang_after_a_group(*arguments):
        calls.append(None)
        if len(calls) <= SETTINGS["group_size"]:
            return await play(*arguments)
        try:
            is_hanging.set()
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    def interrupt(_):
        assert is_hanging.wait(300)
        raise KeyboardInterrupt

    settings = {"steps": 2, "max_staleness": 1, "resample_rounds": 0}
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patched.setattr(collection, "_play_one", hang_after_a_group)
        train(on_result=interrupt, **settings)
    assert cancelled.is_set()
    taken = []
    train(on_result=taken.append, **settings)
    assert [row.step for row in taken] == [2]
    assert [row["step"] for row in logged(tmp_path / "out")] == [1, 2]


def test_a_node_plays_with_the_weights_that_it_was_sent_or_not_at_all(player, toy_task, tmp_path):
    config = TrainConfig(**SETTINGS, lora_rank=2)
    engine = Engine.load(player, config)
    with torch.no_grad():
        for weight in engine.sampling_model().parameters():
            weight += weight.requires_grad * 0.1
    sent = Weights.of(engine, 7, 512)

    def play(model, given):
        policy = pickle.loads(
            pickle.dumps(NodePolicy(model, config, given, config.for_episodes(), engine.tokenizer))
        )
        return repairgym.rollout(toy_task, policy, config=config.for_episodes())[0]

    episode = play(player, sent)
    assert (episode.policy, episode.policy_version) == (f"{player}@{sent.checksum[:16]}", 7)
    [sequence] = episode.tokens
    assert sum(sequence.logprobs) == pytest.approx(engine.logprobs([sequence])[0].sum().item(), abs=1e-5)

    # Every reply of this model is cut off, and its call runs only if the prompt is seen to open no thought.
    policy = NodePolicy(player, config, sent, config.for_episodes(), engine.tokenizer)
    assert any(x.patch for x in repairgym.rollout(toy_task, policy, samples=8, config=config.for_episodes()))

    damaged = dataclasses.replace(sent, data=sent.data[:-1] + bytes([sent.data[-1] ^ 1]))
    with pytest.raises(SetupError, match="does not match its checksum"):
        play(player, damaged)
    other = ModelCopy(save_player(tmp_path / "other"), config)
    other.model.lm_head.weight.data *= 2
    with pytest.raises(SetupError, match="same model on each node"):
        other.load_weights(sent)


def test_bfloat16_rounding_of_large_logits_is_not_taken_for_other_weights(tmp_path):
    """A real model's logits reach 20 or 30. Two kernels round the same ones differently."""
    model = tiny_model()
    model.lm_head.weight.data *= 7
    for part in (model.bfloat16(), tiny_tokenizer()):
        part.save_pretrained(tmp_path)
    sent = Weights.of(Engine.load(str(tmp_path), TrainConfig(dtype="bfloat16")), 0, 512)
    exact = ModelCopy(str(tmp_path), TrainConfig(dtype="float32"))
    [scores] = logprobs(exact.load_weights(sent), [sent.probe])
    assert TOLERANCE[torch.bfloat16] < sent.gap(scores.tolist()) < sent.tolerance

    exact.model.lm_head.weight.data *= 1.05
    assert sent.gap(logprobs(exact.model, [sent.probe])[0].tolist()) > sent.tolerance


@pytest.mark.parametrize(
    ("settings", "has_copy"),
    [
        ({}, False),
        ({"max_staleness": 1}, True),
        ({"max_staleness": 1, "executor": "ray"}, False),
        ({"spot_check": 0.1, "executor": "ray"}, True),
    ],
)
def test_the_memory_estimate_counts_a_second_copy(player, caplog, settings, has_copy):
    caplog.set_level("INFO", "repairgym")
    report_memory(player, TrainConfig(**settings), 64, Processes("cpu"))
    assert ("sampler's weights" in caplog.text) == has_copy


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_a_gathered_model_is_freed_before_the_update(train, monkeypatch, lora_rank):
    """Under FSDP each round samples from a whole copy, and a GPU cannot wait for the garbage collector."""
    update, copies, updates = Engine.update, [], []

    def gather(engine):
        model = engine._copy(torch.device("cpu"))
        copies.extend(map(weakref.ref, model.parameters()))
        return model

    def watch(engine, *arguments, **options):
        # The sampler's thread may take a moment to let go.
        eventually(lambda: all(copy() is None for copy in copies), seconds=30)
        updates.append(len(copies))
        return update(engine, *arguments, **options)

    monkeypatch.setattr(Engine, "sampling_model", gather)
    monkeypatch.setattr(Engine, "update", watch)
    gc.disable()
    try:
        train(steps=1, group_size=2, resample_rounds=0, lora_rank=lora_rank)
    finally:
        gc.enable()
    assert updates == [len(copies)] != [0]
