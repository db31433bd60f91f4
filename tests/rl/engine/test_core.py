import copy
import json
import subprocess
import sys

import pytest
import torch
from agents.tiny_model import save_tiny_model, tiny_model
from rl.engine.batches import (
    assert_same_gradients,
    make_engine,
    plain_logprobs,
    policy_loss,
    random_groups,
    sequences_of,
    update_with_gradients,
)
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from repairgym.errors import InputError, RepairGymError
from repairgym.rl.engine.core import Engine, UpdateStats
from repairgym.rl.engine.loading import load_model
from repairgym.rl.engine.processes import Processes
from repairgym.rl.engine.scoring import logprobs
from repairgym.rl.engine.settings import EngineSettings
from repairgym.rl.losses import Example, SupervisedLoss
from repairgym.rl.weights import with_trained

LORA = {"lora_rank": 2}


@pytest.fixture(scope="module")
def groups():
    return random_groups(tiny_model())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny"))


def load(folder, **settings):
    return Engine.load(str(folder), EngineSettings(**{"learning_rate": 1e-2} | settings), "cpu")


def assert_equal(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_the_settings_load_no_torch():
    code = "import sys, repairgym.rl.engine.settings; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_supervised_training_has_the_loss_of_transformers_and_lowers_it(groups):
    sequence, model = sequences_of(groups)[0], tiny_model()
    ids = torch.tensor([sequence.ids])
    expected = model(ids, labels=ids.masked_fill(torch.tensor([sequence.loss_mask]) == 0, -100)).loss.item()
    engine = make_engine(model, learning_rate=1e-2)
    first, *_, last = (engine.update([[Example([sequence])]], SupervisedLoss()) for _ in range(10))
    assert first.loss == pytest.approx(expected)
    assert last.loss < first.loss / 4
    assert (first.kl, first.clip_share, first.logprob_gap) == (None, None, None)


def test_nothing_to_learn_from_leaves_the_weights_alone(groups):
    engine = make_engine(weight_decay=0.1)
    before = engine.weights()
    for nothing in ([], [[]], [[Example([])]], [[x._replace(weight=0.0) for x in groups[0]]]):
        assert engine.update(nothing, policy_loss()) == UpdateStats()
    assert_equal(engine.weights(), before)


def test_the_learning_rate_and_the_clipping_of_the_gradient_act(groups):
    engine = make_engine(max_grad_norm=1e-3)
    before = engine.weights()
    stats, gradients = update_with_gradients(engine, groups, policy_loss(), learning_rate=0.05)
    assert torch.nn.utils.get_total_norm(gradients) == pytest.approx(1e-3, rel=1e-3)
    assert stats.grad_norm > 1e-2
    moved = max((weight - before[name]).abs().max() for name, weight in engine.weights().items())
    assert moved == pytest.approx(0.05, rel=1e-2)


@pytest.mark.parametrize("fault", ["disagree", "not finite"])
def test_a_refused_update_leaves_no_trace(fault, groups):
    engine, untouched = make_engine(), make_engine()
    broken = [[x._replace(weight=float("nan")) for x in groups[0]]]
    with pytest.raises(RepairGymError, match=fault):
        engine.update(groups if fault == "disagree" else broken, policy_loss(), fresh=fault == "disagree")
    plain_logprobs(engine.sampling_model(), sequences_of(groups)[0])
    assert engine.update(groups, policy_loss()) == untouched.update(groups, policy_loss())
    assert_equal(engine.weights(), untouched.weights())


def test_running_out_of_memory_names_the_settings(groups):
    def fail(*_):
        raise torch.OutOfMemoryError

    engine = make_engine()
    engine.sampling_model().model.norm.register_forward_hook(fail)
    with pytest.raises(RepairGymError, match="Lower `micro_batch_tokens`"):
        engine.update(groups, policy_loss())


def test_dropout_stays_off_under_checkpointing():
    model = tiny_model()
    exact = random_groups(model, noise=0)
    for layer in model.model.layers:
        layer.mlp = torch.nn.Sequential(layer.mlp, torch.nn.Dropout(0.5))
    stats = make_engine(model.train(), gradient_checkpointing=True).update(exact, policy_loss(), fresh=True)
    assert stats.logprob_gap < 1e-5
    assert stats.clip_share == 0


def test_checkpointing_runs_each_layer_twice(groups):
    def calls(**settings):
        model, seen = tiny_model(), []
        model.model.layers[0].self_attn.register_forward_pre_hook(lambda *_: seen.append(1))
        engine = make_engine(model, **settings)
        seen.clear()
        engine.update([groups[0][:1]], policy_loss())
        return len(seen)

    assert [calls(), calls(gradient_checkpointing=True), calls(micro_batch_tokens=4)] == [1, 2, 2]


def test_steps_too_small_for_bfloat16_add_up(groups):
    engine = make_engine(tiny_model().bfloat16(), learning_rate=4e-4)
    norm = engine.sampling_model().model.norm.weight
    # Next to 1, bfloat16 has no value nearer than 1/256.
    engine.update(groups[:1], SupervisedLoss())
    assert (norm == 1).all()
    for _ in range(9):
        engine.update(groups[:1], SupervisedLoss())
    assert (norm != 1).any()
    assert norm.dtype == torch.bfloat16


def test_bfloat16_gradients_are_near_those_of_float32(groups):
    model = tiny_model().bfloat16()
    _, exact = update_with_gradients(make_engine(copy.deepcopy(model).float()), groups, SupervisedLoss())
    _, rounded = update_with_gradients(make_engine(model, micro_batch_tokens=30), groups, SupervisedLoss())
    assert_same_gradients(rounded, exact, tolerance=0.1)


@pytest.mark.parametrize("settings", [{}, LORA], ids=str)
def test_the_reference_is_the_starting_model(settings, groups):
    engine, sequences = make_engine(kl_coef=0.1, **settings), sequences_of(groups)
    first, second = (engine.update(groups, policy_loss(kl_coef=0.1)) for _ in range(2))
    assert first.kl == pytest.approx(0, abs=1e-9)
    assert second.kl > 1e-4
    before = engine.weights()
    torch.testing.assert_close(engine.logprobs(sequences, reference=True), logprobs(tiny_model(), sequences))
    assert_equal(engine.weights(), before)


def test_without_kl_no_copy_is_kept(groups):
    with pytest.raises(RepairGymError, match="starting weights were not kept"):
        make_engine().logprobs(sequences_of(groups), reference=True)


@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("settings", [{}, LORA, {"dtype": "bfloat16"}], ids=str)
def test_a_restored_engine_goes_on_exactly(settings, steps, folder, groups, tmp_path):
    first, second = (load(folder, kl_coef=0.1, **settings) for _ in range(2))
    loss = policy_loss(kl_coef=0.1)
    for _ in range(steps):
        first.update(groups, loss)
    first.save(tmp_path / "state")
    second.update(groups[:1], loss)
    second.restore(tmp_path / "state")
    for _ in range(2):
        assert second.update(groups, loss) == first.update(groups, loss)
    assert_equal(second.weights(), first.weights())


def test_an_adapter_resumes_only_on_the_weights_that_it_was_trained_on(tmp_path):
    make_engine(**LORA).save(tmp_path)
    make_engine(tiny_model().to(torch.bfloat16), **LORA).restore(tmp_path)
    changed = tiny_model()
    changed.get_input_embeddings().weight.data *= 1.01
    with pytest.raises(InputError, match="whose weights have changed since"):
        make_engine(changed, **LORA).restore(tmp_path)


@pytest.mark.parametrize("fault", ["cannot be read", "other weights", "later release"])
def test_a_wrong_state_is_refused_and_changes_nothing(fault, groups, tmp_path):
    saved, engine = make_engine(**LORA if fault == "other weights" else {}), make_engine()
    saved.update(groups, policy_loss())
    saved.save(tmp_path)
    last = tmp_path / "state-exp_avg_sq.safetensors"
    if fault == "cannot be read":
        last.write_bytes(last.read_bytes()[:-9])
    elif fault == "later release":
        save_file({name: x.clone() for name, x in load_file(last).items()}, last, {"repairgym_format": "2"})
    before = engine.weights()
    with pytest.raises(InputError, match=fault):
        engine.restore(tmp_path)
    assert_equal(engine.weights(), before)


@pytest.mark.parametrize("method", ["save", "export", "export_adapter"])
def test_a_failed_write_is_a_clear_error(method, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(RepairGymError, match="saving failed"):
        getattr(make_engine(**LORA), method)(tmp_path / "file")


@pytest.mark.parametrize("settings", [{}, LORA], ids=str)
@pytest.mark.parametrize("tied", [False, True])
def test_transformers_and_samplers_get_the_trained_model(settings, tied, groups, tmp_path):
    start = save_tiny_model(tmp_path / "start")
    config = tiny_model().config
    config.tie_word_embeddings = tied
    AutoModelForCausalLM.from_config(config).save_pretrained(start)
    engine, sequences = load(start, **settings), sequences_of(groups)
    engine.update(groups, policy_loss())
    before, expected = engine.weights(), engine.logprobs(sequences)
    engine.export(tmp_path / "out")
    assert_equal(engine.weights(), before)
    assert not (tmp_path / "out/adapter_config.json").exists()
    assert "repairgym" not in (tmp_path / "out/config.json").read_text()
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == engine.tokenizer.chat_template
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(logprobs(exported, sequences), expected, atol=1e-4, rtol=0)

    sampler, _ = load_model(start, EngineSettings(**settings), "cpu")
    assert not torch.allclose(logprobs(sampler, sequences)[0], expected[0], atol=1e-2)
    assert_equal(logprobs(with_trained(sampler, before), sequences), expected)


def test_an_adapter_is_loaded_continued_or_merged(groups, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    engine, sequences = load(save_tiny_model("base"), **LORA), sequences_of(groups)
    engine.update(groups, policy_loss())
    adapter, expected = tmp_path / "adapter", engine.logprobs(sequences)
    engine.export_adapter(adapter)
    assert all("lora_" in name for name in load_file(adapter / "adapter_model.safetensors"))
    assert json.loads((adapter / "adapter_config.json").read_text())["r"] == 2
    monkeypatch.chdir(adapter)

    continued, merged = load(adapter, **LORA), load(adapter)
    assert_equal(continued.weights(), engine.weights())
    assert (continued.is_lora, merged.is_lora) == (True, False)
    assert merged.weights().keys() == dict(tiny_model().named_parameters()).keys()
    torch.testing.assert_close(merged.logprobs(sequences), expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(logprobs(AutoModelForCausalLM.from_pretrained(adapter), sequences), expected)
    assert continued.update(groups, policy_loss()).grad_norm > 0
    assert_equal(continued.logprobs(sequences, reference=True), expected)
    with pytest.raises(InputError, match="rank 2, but `lora_rank` is 4"):
        load(adapter, lora_rank=4)


def test_the_seed_decides_a_new_adapter():
    first, same, other = (make_engine(seed=seed, **LORA).weights() for seed in (1, 1, -2))
    assert_equal(first, same)
    assert any(not torch.equal(first[name], other[name]) for name in first)


def test_bad_input_names_the_cause(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="cannot be loaded"):
        load(tmp_path)
    with pytest.raises(InputError, match=r"`k_porj`, which this model lacks.*k_proj"):
        make_engine(lora_targets=["q_proj", "k_porj"], **LORA)
    with pytest.raises(InputError, match="No adapter fits"):
        make_engine(lora_targets=["norm"], **LORA)
    with pytest.raises(InputError, match="there is no adapter"):
        make_engine().export_adapter(tmp_path)
    with pytest.raises(InputError, match="does not fit this model"):
        with_trained(tiny_model(), make_engine(**LORA).weights())
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    with pytest.raises(InputError, match='parallelism = "fsdp"'):
        Processes()


def test_only_learning_is_clipped_and_never_the_samplers_rounding(groups):
    engine, old = make_engine(learning_rate=0.05), {}
    first, second = (engine.update(groups, policy_loss(), old=old) for _ in range(2))
    assert first.logprob_gap > 0.1
    assert first.clip_share == 0 < second.clip_share
    assert first.capped_share == second.capped_share


def test_the_tolerance_can_be_set(groups):
    with pytest.raises(RepairGymError, match=r"`logprob_tolerance` is 0\.001"):
        make_engine().update(groups, policy_loss(), fresh=True)
    assert make_engine(logprob_tolerance=5).update(groups, policy_loss(), fresh=True).updated


def test_a_small_update_in_bfloat16_outlasts_the_export_and_further_training(groups, tmp_path):
    tiny_model().bfloat16().save_pretrained(base := save_tiny_model(tmp_path / "base"))
    engine = load(base, dtype="bfloat16", learning_rate=1e-5, **LORA)
    for _ in range(3):
        engine.update(groups, policy_loss())
    engine.export(tmp_path / "model")
    engine.export_adapter(tmp_path / "adapter")

    def gain(model):
        return torch.cat(logprobs(model.float(), sequences_of(groups)))

    before = gain(AutoModelForCausalLM.from_pretrained(base))
    trained = gain(engine.sampling_model()) - before
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    assert saved.dtype == torch.float32
    assert (gain(saved) - before - trained).norm() < 0.01 * trained.norm()

    def change(model):
        pairs = zip(model.parameters(), AutoModelForCausalLM.from_pretrained(base).parameters(), strict=True)
        return torch.cat([(after.float() - before.float()).flatten() for after, before in pairs])

    def share_kept(model):
        return (change(model) @ change(saved) / change(saved).norm() ** 2).item()

    assert share_kept(AutoModelForCausalLM.from_pretrained(tmp_path / "model", dtype="bfloat16")) < 0.5
    for name in ("model", "adapter"):
        model = load(tmp_path / name, dtype="bfloat16").sampling_model()
        assert {(x.dtype, x.requires_grad) for x in model.parameters()} == {(torch.bfloat16, True)}
        assert share_kept(model) == pytest.approx(1, abs=0.25)
