import pytest
import torch
from agents.tiny_model import converse, dictate, sampled_ids, tiny_model, tiny_policy, tiny_tokenizer

from repairgym.errors import RepairGymError
from repairgym.rl.config import TrainConfig
from repairgym.rl.grpo import group_examples, tasks_for_step, update
from repairgym.rl.scoring import make_batch, trained_logprobs
from repairgym.trajectory import Trajectory

DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
]


def sample_group(model, rewards=(1.0, 0.0), **settings):
    """Episodes of unequal length, with observations between the replies."""
    policy = tiny_policy(model, **settings)
    return [
        Trajectory(
            instance_id="task",
            policy="tiny",
            outcome="unresolved",
            reward=reward,
            tokens=converse(policy, ["issue", "output " * (1 + 3 * seed)], seed).tokens,
        )
        for seed, reward in enumerate(rewards)
    ]


def train_on(model, group, rate=1e-3, **settings):
    config = TrainConfig(**settings)
    return update(
        model, torch.optim.SGD(model.parameters(), lr=rate), group_examples(group, config), 100, config
    )


def logprob(model, episode):
    with torch.no_grad():
        return trained_logprobs(model, make_batch([(episode.tokens[0], 0.0)], model.device), 1.0).sum().item()


def weights(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("rewards", [(1.0, 0.0), (0.0, 1.0)])
def test_an_update_moves_probability_toward_the_better_episode(rewards, device):
    model = tiny_model().to(device)
    worse, better = group = sorted(sample_group(model, rewards), key=lambda episode: episode.reward)
    before = [logprob(model, episode) for episode in group]
    assert train_on(model, group).grad_norm > 0
    assert logprob(model, worse) < before[0]
    assert logprob(model, better) > before[1]


def test_only_sampled_tokens_carry_loss():
    """The gradient at the last hidden states shows which predictions were trained."""
    model, hidden = tiny_model(), []
    group = sample_group(model)

    def watch(_module, _inputs, output):
        output.retain_grad()
        hidden.append(output)

    model.model.norm.register_forward_hook(watch)
    train_on(model, group, micro_batch_size=2)
    for row, episode in zip(hidden[0].grad, group, strict=True):
        trained = [at + 1 for at, gradient in enumerate(row) if gradient.any()]
        assert trained == [at for at, is_sampled in enumerate(episode.tokens[0].loss_mask) if is_sampled]
        assert 0 < len(trained) < len(episode.tokens[0].ids) / 2


def test_logits_exist_only_at_trained_positions():
    model, shapes = tiny_model(), []
    group = sample_group(model)
    model.lm_head.register_forward_hook(lambda _module, _inputs, logits: shapes.append(logits.shape))
    train_on(model, group, micro_batch_size=2)
    assert shapes == [(1, sum(episode.sampled_tokens for episode in group), 259)]


def test_an_end_token_is_trained_as_sampled_though_it_also_pads():
    model, tokenizer = tiny_model(), tiny_tokenizer()
    reply = [*tokenizer.convert_tokens_to_ids(["a", "b"]), tokenizer.pad_token_id]
    dictate(model, reply * 4)
    short, long = (episode.tokens[0] for episode in sample_group(model))
    batch = make_batch([(short, 1.0), (long, -1.0)], model.device)
    assert batch.ids_BT[0, -1] == tokenizer.pad_token_id
    assert batch.attention_mask_BT.sum(1).tolist() == [len(short.ids), len(long.ids)]
    assert batch.ids_BT[batch.loss_mask_BT].tolist() == sampled_ids(short) + sampled_ids(long) == reply * 4


def test_padding_does_not_change_the_update():
    alone, padded = tiny_model(), tiny_model()
    group = sample_group(alone, (1.0, 0.0, 0.5, 0.2))
    train_on(alone, group, rate=1.0)
    train_on(padded, group, rate=1.0, micro_batch_size=3)
    torch.testing.assert_close(weights(alone), weights(padded))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("temperature", [0.6, 1.4])
def test_sampler_and_trainer_agree_at_any_temperature(temperature, dtype, device):
    model = tiny_model().to(device, dtype)
    result = train_on(model, sample_group(model, temperature=temperature), temperature=temperature)
    assert result.logprob_gap < (1e-4 if dtype == torch.float32 else 5e-2)


@pytest.mark.parametrize("fault", ["temperature", "stale weights"])
def test_a_disagreement_stops_the_update(fault):
    model = tiny_model()
    group = sample_group(model, temperature=0.9 if fault == "temperature" else 1.0)
    if fault == "stale weights":
        train_on(model, group, rate=0.1)
    before = weights(model)
    with pytest.raises(RepairGymError, match="sampler and the trainer disagree"):
        train_on(model, group)
    assert torch.equal(weights(model), before)


def test_later_passes_are_not_mistaken_for_a_disagreement():
    model = tiny_model()
    assert train_on(model, sample_group(model), rate=0.1, updates_per_step=3).logprob_gap < 1e-4


def test_a_truncated_episode_has_no_loss_but_counts_in_the_baseline():
    solved, cut = sample_group(tiny_model())
    group = [solved, cut.model_copy(update={"truncated": True})]
    assert group_examples(group, TrainConfig()) == [(solved.tokens[0], 1.0)]
    assert [value for _, value in group_examples(group, TrainConfig(mask_truncated=False))] == [1.0, -1.0]


def test_a_length_penalty_favours_the_shorter_of_equal_episodes():
    model = tiny_model()
    group = [*sample_group(model, [0.0], max_new_tokens=2), *sample_group(model, [0.0], max_new_tokens=4)]
    assert group_examples(group, TrainConfig()) == []
    advantages = [value for _, value in group_examples(group, TrainConfig(length_penalty=0.01))]
    assert advantages == pytest.approx([0.04, -0.04])


def test_an_epoch_visits_each_task_once_in_a_new_order():
    config = TrainConfig(tasks_per_step=4)
    seen = [task for step in range(1, 7) for task in tasks_for_step(range(12), step, config)]
    assert sorted(seen[:12]) == sorted(seen[12:]) == list(range(12))
    assert seen[:12] != seen[12:]
