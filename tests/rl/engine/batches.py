"""Batches of random tokens, and the plain computation that the engine must match."""

import random
from contextlib import contextmanager

import torch
from agents.tiny_model import tiny_model, tiny_tokenizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from repairgym.rl.engine.core import Engine
from repairgym.rl.engine.settings import EngineSettings
from repairgym.rl.losses import Example, PolicyLoss
from repairgym.trajectory import TokenSequence

TEMPERATURE = 0.7


def make_engine(model=None, device="cpu", **settings):
    """Gradients are not clipped, so that those at the step are the loss's own."""
    settings = EngineSettings(**{"max_grad_norm": 1e9, "learning_rate": 1e-3, **settings})
    return Engine(model or tiny_model(), tiny_tokenizer(), settings, device)


def policy_loss(**settings):
    return PolicyLoss(EngineSettings(**settings), temperature=TEMPERATURE, max_length=40)


def plain_logprobs(model, sequence, temperature=TEMPERATURE):
    ids = torch.tensor(sequence.ids, device=model.device)
    logits = model(ids[None], use_cache=False).logits[0, :-1].float() / temperature
    trained = torch.tensor(sequence.loss_mask[1:], dtype=torch.bool, device=model.device)
    return logits.log_softmax(-1).gather(1, ids[1:, None])[:, 0][trained]


def random_groups(model, seed=0, count=2, size=4, noise=0.3):
    """Episodes of two turns that branch off each other anywhere. Id 0, which pads, ends each turn."""
    rng = random.Random(seed)

    def tokens(least, most):
        return [rng.randrange(1, 200) for _ in range(rng.randint(least, most))]

    def sequence(ids, mask):
        blank = TokenSequence(ids=ids, loss_mask=mask, logprobs=[0.0] * len(ids))
        with torch.no_grad():
            values = iter(plain_logprobs(model, blank).tolist())
        logprobs = [next(values) + rng.gauss(0, noise) if trained else 0.0 for trained in mask]
        return blank.model_copy(update={"logprobs": logprobs})

    system, groups = tokens(3, 3), []
    for _ in range(count):
        prompt, group = system + tokens(4, 9), []
        first_replies = [[*tokens(1, 4), 0] for _ in range(2)]
        for _ in range(size):
            parts = [prompt, rng.choice(first_replies), tokens(1, 5), [*tokens(0, 4), 0], tokens(0, 2)]
            mask = [at % 2 for at, part in enumerate(parts) for _ in part]
            group.append(Example([sequence([x for part in parts for x in part], mask)], rng.uniform(-1, 1)))
        groups.append(group)
    return groups


def sequences_of(groups):
    return [sequence for group in groups for example in group for sequence in example.sequences]


def plain_gradients(model, groups):
    """The loss and gradients of `policy_loss()`, one whole sequence at a time."""
    examples, total = [example for group in groups for example in group], 0
    for example in examples:
        for sequence in example.sequences:
            sampled = torch.tensor(sequence.logprobs)[torch.tensor(sequence.loss_mask).bool()]
            now = plain_logprobs(model, sequence)
            importance = (now.detach() - sampled.to(model.device)).exp().clamp(max=2)
            total -= (importance * (now - now.detach()).exp() * example.weight).sum()
    total = total / (len(examples) * 40)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    return total.item(), torch.autograd.grad(total, weights, materialize_grads=True)


@contextmanager
def gradients_at_step():
    gradients = []

    def record(optimizer, *_):
        for weight in (weight for group in optimizer.param_groups for weight in group["params"]):
            gradient = weight.grad
            gradients.append(gradient.full_tensor() if hasattr(gradient, "full_tensor") else gradient.clone())

    with register_optimizer_step_pre_hook(record):
        yield gradients


def update_with_gradients(engine, groups, loss, **options):
    with gradients_at_step() as gradients:
        return engine.update(groups, loss, **options), gradients


def assert_same_gradients(ours, theirs, tolerance=1e-4):
    """Each within a share of its own norm, or of rounding in the whole gradient."""
    total = torch.stack([gradient.norm() for gradient in theirs]).norm()
    assert total > 0
    for mine, other in zip(ours, theirs, strict=True):
        assert (mine - other).norm() <= tolerance * (other.norm() + total / 100)


def shake(model, seed=1, size=0.02):
    """Move the trainable weights, as some training would. A new adapter's are half zeros."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for weight in model.parameters():
            if weight.requires_grad:
                weight += size * torch.randn(weight.shape, generator=generator).to(weight)
