"""Each offline loss against values worked out by hand, and through the engine against plain torch."""

import itertools
import math

import pytest
import torch
from agents.tiny_model import tiny_model, tiny_tokenizer
from rl.engine.batches import (
    assert_same_gradients,
    plain_logprobs,
    random_groups,
    shake,
    update_with_gradients,
)
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

import repairgym
from repairgym import Trajectory
from repairgym.inference.verifiers.interface import Candidate
from repairgym.inference.verifiers.specs import load_verifier
from repairgym.inference.verifiers.value import ValueHead
from repairgym.rl.config import TrainConfig
from repairgym.rl.engine.core import Engine
from repairgym.rl.losses import Example
from repairgym.rl.offline import methods
from repairgym.trajectory import TokenSequence


def tensor(*values):
    return torch.tensor(values, dtype=torch.float64, requires_grad=True)


def gradients(loss, *inputs):
    return [x.tolist() for x in torch.autograd.grad(loss, inputs, materialize_grads=True)]


def test_preferences():
    # σ(ln 3) is 3/4. A margin of −1000 must not overflow.
    found = methods.preference_loss(tensor(0.0, 1 + math.log(3), 0.0), tensor(0.0, 1.0, 1000.0))
    assert found.tolist() == pytest.approx([math.log(2), math.log(4 / 3), 1000])


def test_direct_advantage():
    advantages = methods.step_advantages(tensor(0.9, 0.1), torch.tensor([1, 3]))
    assert advantages.tolist() == pytest.approx([0.6, -0.2])
    ratios = tensor(2.0, -2.0)
    found = methods.direct_advantage_loss(ratios, advantages.detach(), beta=0.1)
    assert found.tolist() == pytest.approx([8, 0])
    assert gradients(found.sum(), ratios)[0] == pytest.approx([-4, 0])


@pytest.mark.parametrize(
    ("loss", "of_values", "of_ratios"),
    [
        (methods.oreo_value_loss, [-0.7, -0.5], [0, 0]),
        # If the first term also moved the second step, that step's gradient would be −0.6.
        (methods.oreo_policy_loss, [0, 0], [-0.35, -0.25]),
    ],
)
def test_oreo_and_where_its_gradients_stop(loss, of_values, of_ratios):
    # The residuals are 0.2 − 1 + 0.5 (0.4 − 0.2) = −0.7, and 0.6 − 1 + 0.5 (−0.2) = −0.5.
    values, ratios = tensor(0.2, 0.6), tensor(0.4, -0.2)
    found = loss(values, ratios, 1.0, 0.5)
    assert found.item() == pytest.approx((0.49 + 0.25) / 2)
    assert gradients(found, values, ratios) == [pytest.approx(of_values), pytest.approx(of_ratios)]


def test_the_kl_estimate_is_unbiased_on_the_reference_s_samples():
    policy, reference = tensor(0.5, 0.5), tensor(0.9, 0.1)
    mean = (reference * methods.kl_on_reference_samples((policy / reference).log())).sum()
    assert mean.item() == pytest.approx(0.5 * math.log(0.5 / 0.9) + 0.5 * math.log(5))


def steps_of(example, values):
    """One tensor for each run of marked tokens. `values` gives them for a sequence."""
    for sequence in example.sequences:
        marked = iter(values(sequence))
        for is_marked, run in itertools.groupby(sequence.loss_mask):
            if is_marked:
                yield torch.stack([next(marked) for _ in run])


def plain_dpo(pairs, steps):
    margins = [sum(x.sum() for x in steps(a)) - sum(x.sum() for x in steps(b)) for a, b in pairs]
    return sum(torch.log(1 + torch.exp(-0.3 * margin)) for margin in margins) / len(pairs)


def plain_direct_advantage(groups, steps):
    return sum(0.5 * (x.weight / 0.3 - sum(y.sum() for y in steps(x))) ** 2 for [x] in groups) / len(groups)


def plain_oreo(groups, steps):
    total = 0
    for [x] in groups:
        ratios, u = [step.sum() for step in steps(x)], torch.cat(steps(x)).exp()
        for t, ratio in enumerate(ratios):
            later = sum(each.item() for each in ratios[t + 1 :])
            total += (x.given[t] - x.weight + 0.3 * ratio + 0.3 * later) ** 2 / len(ratios)
        total += 0.2 * (u * u.log() - u + 1).mean()
    return total / len(groups)


@pytest.mark.parametrize("method", ["dpo", "direct-advantage", "oreo"])
def test_a_policy_s_loss_and_gradient_through_the_engine(method):
    model, start = tiny_model(), tiny_model()
    config = TrainConfig(method=method, max_grad_norm=1e9, micro_batch_tokens=20)
    engine = Engine(model, tiny_tokenizer(), config, "cpu")
    shake(model)
    single = [example for group in random_groups(start, count=2) for example in group]
    # Two sequences each, as when the history is rewritten.
    double = [
        Example([*a.sequences, *b.sequences], a.weight, [0.1, 0.7, 0.4, 0.9])
        for a, b in zip(single[:4], reversed(single[4:]), strict=True)
    ]
    loss, plain, groups = {
        "dpo": (methods.PreferenceLoss(0.3), plain_dpo, [double[:2], double[2:]]),
        "direct-advantage": (methods.DirectAdvantageLoss(0.3), plain_direct_advantage, [[x] for x in single]),
        "oreo": (methods.OreoPolicyLoss(0.3, 0.2), plain_oreo, [[x] for x in double]),
    }[method]

    def ratios(sequence):
        return plain_logprobs(model, sequence, 1) - plain_logprobs(start, sequence, 1).detach()

    expected = plain(groups, lambda example: list(steps_of(example, ratios)))
    expected_gradients = torch.autograd.grad(expected, list(model.parameters()))
    stats, found = update_with_gradients(engine, groups, loss)
    assert stats.loss == pytest.approx(expected.item(), rel=1e-4)
    assert_same_gradients(found, expected_gradients, 1e-3)


@pytest.mark.parametrize("method", ["critic", "ppm", "oreo"])
def test_a_value_model_s_loss_and_gradient_through_the_engine(method):
    model = tiny_model()
    weight, bias = (
        torch.linspace(-0.3, 0.2, 32)[None].requires_grad_(),
        torch.tensor([0.1], requires_grad=True),
    )
    config = TrainConfig(method="ppm", max_grad_norm=1e9, micro_batch_tokens=4)
    engine = Engine(
        model, tiny_tokenizer(), config, "cpu", ValueHead(weight.detach(), bias.detach(), "logit")
    )

    def states(ids, *ends):
        mask = [int(at in ends) for at in range(len(ids) + 1)]
        hidden = model.model(torch.tensor([ids])).last_hidden_state[0]
        values = [hidden[end - 1] @ weight[0] + bias[0] for end in ends]
        return [TokenSequence(ids=[*ids, 0], loss_mask=mask, logprobs=[0.0] * len(mask))], values

    (long, (a, b)), (short, [c]) = states([9, 8, 7, 6, 5], 2, 5), states([9, 8, 3], 3)
    if method == "critic":
        loss, groups = methods.CriticLoss(), [[Example(long, given=[0.25, 1]), Example(short, given=[0])]]
        chances = torch.stack([a, -a, b, -c]).sigmoid()
        expected = -(torch.tensor([0.25, 0.75, 1, 1]) @ chances.log()) / 3
    elif method == "ppm":
        other, [d] = states([9, 8, 7, 2], 4)
        loss, groups = methods.PreferenceLoss(None), [[Example(other), Example(short)]]
        expected = -(d - c).sigmoid().log()
    else:
        loss, groups = methods.OreoValueLoss(0.5), [[Example([*long, *short], 1.0, [0.4, -0.2])]]
        expected = ((a - 1 + 0.1) ** 2 + (b - 1 - 0.1) ** 2 + (c - 1) ** 2) / 3
    expected_gradients = torch.autograd.grad(expected, [*model.model.parameters(), bias, weight])
    stats, found = update_with_gradients(engine, groups, loss)
    assert stats.loss == pytest.approx(expected.item(), rel=1e-4)
    assert_same_gradients(found[:-2] + sorted(found[-2:], key=torch.numel), expected_gradients, 1e-3)


@pytest.mark.thorough
def test_oreo_without_kl_reaches_the_soft_optimal_policy_and_values(tmp_path):
    """Two steps of one token each, and the data has all nine episodes that the model can play."""
    beta, words = 0.4, "abc"
    rewards = torch.tensor([[1.0, 0.0, 0.2], [0.6, 0.5, 0.7], [0.0, 0.1, 0.9]])
    core = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}, unk_token="a"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "{% for m in messages %}{{ m.content }} {% endfor %}"
    PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template).save_pretrained(tmp_path / "start")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
    LlamaForCausalLM(LlamaConfig(vocab_size=3, initializer_range=0.1, **sizes)).save_pretrained(
        tmp_path / "start"
    )

    def conversation(*steps):
        turns = [[("user", words[at]), ("assistant", words[step])] for at, step in enumerate(steps)]
        return [{"role": role, "content": text} for turn in turns for role, text in turn]

    episodes = [
        Trajectory(
            instance_id="tree",
            policy="all",
            outcome="unresolved",
            reward=rewards[x, y].item(),
            messages=conversation(x, y),
            tokens=[TokenSequence(ids=[0, x, 1, y], loss_mask=[0, 1, 0, 1], logprobs=[0.0] * 4)],
        )
        for x, y in itertools.product(range(3), repeat=2)
    ]
    settings = {"beta": beta, "kl_coef": 0, "episodes_per_step": 9, "steps": 150, "schedule": "linear"}
    settings |= {"learning_rate": 5e-3, "value_learning_rate": 5e-3, "save_every": 150}
    result = repairgym.train(
        episodes, model=tmp_path / "start", out=tmp_path / "out", method="oreo", **settings
    )

    @torch.no_grad()
    def chances(folder):
        logits = AutoModelForCausalLM.from_pretrained(folder)(
            torch.tensor([[0, x, 1] for x in range(3)])
        ).logits
        return logits[0, 0].softmax(-1), logits[:, 2].softmax(-1)

    # Soft value iteration, from the leaves up.
    first, second = chances(tmp_path / "start")
    middle = beta * (second * (rewards / beta).exp()).sum(1).log()
    root = beta * (first * (middle / beta).exp()).sum().log()
    best = first * ((middle - root) / beta).exp(), second * ((rewards - middle[:, None]) / beta).exp()
    assert (best[1] - second).abs().max() > 0.3
    found = chances(result.model)
    torch.testing.assert_close(found, best, atol=0.01, rtol=0)

    waiting = {"role": "user", "content": "b"}
    halfway = [Candidate("", messages=[*conversation(x), waiting], finished=False) for x in range(3)]
    values = load_verifier(f"value:{result.value_model}").score(
        None, halfway + [Candidate("", messages=x.messages) for x in episodes]
    )
    assert values == pytest.approx([*middle.tolist(), *rewards.flatten().tolist()], abs=0.01)
    head, hidden = (
        ValueHead.read(result.value_model),
        AutoModelForCausalLM.from_pretrained(result.value_model).model,
    )
    at_root = head.score(hidden(torch.tensor([[0]])).last_hidden_state[0, 0].detach())
    assert at_root == pytest.approx(root.item(), abs=0.01)
