"""Computes a model's log-probabilities of trained tokens, without ever holding all the logits.

In a tensor's name, N is the trained tokens, H the hidden width, V the vocabulary, and C a chunk of N or V.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from repairgym.agents.attention import attention_by_sequence, depends_on_length
from repairgym.errors import InputError, RepairGymError
from repairgym.inference.verifiers.value import ValueHead
from repairgym.rl.engine import batching
from repairgym.rl.engine.batching import TokenRow, micro_batches, rows_of
from repairgym.rl.engine.settings import EngineSettings
from repairgym.rl.losses import Example
from repairgym.trajectory import TokenSequence

TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.1}
"""The mean gap in log-probability that rounding can explain."""


def chunk_size(device_type: str) -> int:
    """Return how many logits are held at once."""
    return 2**22 if device_type == "cpu" else 2**26


class LogitTransform(NamedTuple):
    """What a model does to its output layer's result x: cap · tanh(scale · x / cap)."""

    scale: float = 1.0
    cap: float | None = None

    def logits(self, raw: Tensor, temperature: float) -> Tensor:
        """Apply the transform and the temperature, in float32. This may overwrite `raw`."""
        logits = raw.float()
        if self.cap is not None:
            return logits.mul_(self.scale / self.cap).tanh_().mul_(self.cap / temperature)
        return logits if self.scale == temperature else logits.mul_(self.scale / temperature)


@torch.no_grad()
def measure_transform(model: Any) -> LogitTransform | None:
    """Probe a model's logit scale and cap, whose names vary. Returns None if it does anything else."""
    head = model.get_output_embeddings()
    if type(head) is not torch.nn.Linear:
        return None
    device = head.weight.device
    raw_V = torch.linspace(-100, 100, head.out_features, device=device)
    raw_V[0], raw_V[1] = 2.0**-20, 2.0**60
    with head.register_forward_hook(lambda *_: raw_V.clone()[None, None]):
        ids = torch.zeros(1, 1, dtype=torch.long, device=device)
        logits_V = model(input_ids=ids, use_cache=False).logits[0, 0].float()
    scale, largest = float(logits_V[0]) * 2**20, float(logits_V[1])
    if logits_V.shape != raw_V.shape or not 0 < scale < math.inf or not largest > 0:
        return None
    transform = LogitTransform(scale, largest if largest < 2**30 else None)
    return transform if torch.allclose(transform.logits(raw_V, 1.0), logits_V, rtol=1e-5, atol=1e-6) else None


def logprobs_and_entropy(logits_NV: Tensor, targets_N: Tensor) -> tuple[Tensor, Tensor]:
    """Compute log-probabilities and entropy from whole logits. The entropy has no gradient."""
    logprobs_NV = logits_NV.log_softmax(-1)
    with torch.no_grad():
        entropy_N = torch.special.entr(logprobs_NV.exp()).sum(-1)
    return logprobs_NV.gather(1, targets_N[:, None])[:, 0], entropy_N


def chunked_logprobs(
    hidden_NH: Tensor, head: torch.nn.Linear, targets_N: Tensor, transform: LogitTransform, temperature: float
) -> tuple[Tensor, Tensor]:
    """Compute what `logprobs_and_entropy` would from the head's logits, a chunk at a time."""
    apply: Any = _Chunked.apply
    logprobs_N, entropy_N = apply(hidden_NH, head.weight, head.bias, targets_N, transform, temperature)
    return logprobs_N, entropy_N


class _Chunked(torch.autograd.Function):
    """Chunks the tokens going forward and the vocabulary going back, so each weight's gradient is one sum."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden_NH: Tensor,
        weight_VH: Tensor,
        bias_V: Tensor | None,
        targets_N: Tensor,
        transform: LogitTransform,
        temperature: float,
    ) -> tuple[Tensor, Tensor]:
        size = max(1, chunk_size(hidden_NH.device.type) // len(weight_VH))
        parts = []
        for hidden_CH, targets_C in zip(
            torch.split(hidden_NH, size), torch.split(targets_N, size), strict=True
        ):
            logits_CV = transform.logits(linear(hidden_CH, weight_VH, bias_V), temperature)
            largest_C = logits_CV.amax(1)
            chosen_C = logits_CV.sub_(largest_C[:, None]).gather(1, targets_C[:, None])[:, 0]
            odds_CV = logits_CV.exp()
            sum_C = odds_CV.sum(1)
            entropy_C = sum_C.log() - odds_CV.mul_(logits_CV).sum(1) / sum_C
            parts.append((chosen_C - sum_C.log(), entropy_C, largest_C + sum_C.log()))
            del logits_CV, odds_CV
        logprobs_N, entropy_N, log_sum_N = (torch.cat(column) for column in zip(*parts, strict=True))
        ctx.save_for_backward(hidden_NH, weight_VH, bias_V, targets_N, log_sum_N)
        ctx.transform, ctx.temperature = transform, temperature
        ctx.mark_non_differentiable(entropy_N)
        return logprobs_N, entropy_N

    @staticmethod
    def backward(ctx: Any, grad_N: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        hidden_NH, weight_VH, bias_V, targets_N, log_sum_N = ctx.saved_tensors
        transform, temperature = ctx.transform, ctx.temperature
        grad_hidden_NH = torch.zeros_like(hidden_NH, dtype=torch.float32)
        grad_weight_VH = torch.empty_like(weight_VH) if ctx.needs_input_grad[1] else None
        grad_bias_V = torch.empty_like(bias_V) if ctx.needs_input_grad[2] else None
        factor_N1 = grad_N[:, None] * (-transform.scale / temperature)
        # A multiple of 8, as tensor cores want.
        size = max(8, chunk_size(hidden_NH.device.type) // len(hidden_NH) // 8 * 8)
        for start in range(0, len(weight_VH), size):
            words = slice(start, start + size)
            raw_NC = linear(hidden_NH, weight_VH[words], None if bias_V is None else bias_V[words])
            logits_NC = transform.logits(raw_NC, temperature)
            slope_NC = (
                None if transform.cap is None else 1 - (logits_NC * (temperature / transform.cap)).square_()
            )
            # The softmax, less 1 at the target.
            grad_NC = logits_NC.sub_(log_sum_N[:, None]).exp_()
            column_N1 = targets_N[:, None] - start
            inside_N1 = column_N1.clamp(0, grad_NC.shape[1] - 1)
            grad_NC.scatter_add_(1, inside_N1, -(inside_N1 == column_N1).float()).mul_(factor_N1)
            grad_NC = (grad_NC if slope_NC is None else grad_NC.mul_(slope_NC)).to(hidden_NH.dtype)
            grad_hidden_NH += grad_NC @ weight_VH[words]
            if grad_weight_VH is not None:
                torch.mm(grad_NC.T, hidden_NH, out=grad_weight_VH[words])
            if grad_bias_V is not None:
                grad_bias_V[words] = grad_NC.sum(0)
            del raw_NC, logits_NC, slope_NC, grad_NC
        return grad_hidden_NH.to(hidden_NH.dtype), grad_weight_VH, grad_bias_V, None, None, None


class Scorer(torch.nn.Module):
    """Scores trained tokens. It is a module, so that FSDP sees the model and the chunked head as one pass."""

    def __init__(
        self, model: Any, settings: EngineSettings, device: torch.device, value_head: ValueHead | None = None
    ) -> None:
        super().__init__()
        self.model = model
        self.value_head = torch.nn.ParameterDict()
        if value_head:
            self.value_head.update(
                {"weight": value_head.weight_1H.clone(), "bias": value_head.bias_1.clone()}
            )
        self.layers = [layer for layer in model.modules() if isinstance(layer, GradientCheckpointingLayer)]
        self.packs = batching.can_pack(model.config)
        self.computed_tokens = 0
        self._settings, self._device = settings, device
        self._transform = measure_transform(model)
        self._vocabulary = len(model.get_input_embeddings().weight)

    def plan(self, groups: Sequence[Sequence[TokenRow]], whole_groups: bool = False) -> list[list[TokenRow]]:
        for ids in (ids for group in groups for row in group for ids in (row.inputs, row.targets)):
            if len(unknown := ids[(ids < 0) | (ids >= self._vocabulary)]):
                raise InputError(
                    f"The token id {unknown[0]} is not among the model's {self._vocabulary}. "
                    "Use sequences that were made with this model's tokenizer."
                )
        alone = depends_on_length(self.model.config)
        budget = 1 if alone else self._settings.micro_batch_tokens_on(self._device.type)
        return micro_batches(groups, budget, packed=self.packs, whole_groups=whole_groups)

    def scoring(self) -> AbstractContextManager[None]:
        """Prepare the model for forward and backward passes. It cannot sample meanwhile."""
        return attention_by_sequence(self.model) if self.packs else nullcontext()

    def forward(self, rows: Sequence[TokenRow], temperature: float) -> tuple[Tensor, Tensor | None]:
        """Return each trained token's log-probability and entropy, or the value head's output before it."""
        arguments, predicting_N = (batching.pack if self.packs else batching.pad)(rows, self._device)
        targets_N = torch.from_numpy(np.concatenate([row.targets for row in rows])).to(self._device)
        tokens = arguments["input_ids"].numel()
        self.computed_tokens += tokens
        head, hidden = self.model.get_output_embeddings(), []

        # A hook rather than a call to the backbone, so that whatever precedes the head still runs.
        def keep_trained_positions(_: object, inputs: tuple[Tensor, ...]) -> Tensor:
            hidden.append(inputs[0].flatten(0, 1).index_select(0, predicting_N))
            return hidden[0][None, : None if self._transform is None and not self.value_head else 0]

        recompute = torch.is_grad_enabled() and self._settings.checkpoints_on(self._device.type, tokens)
        with (
            head.register_forward_pre_hook(keep_trained_positions),
            _checkpointed(self.layers if recompute else []),
        ):
            logits_NV = self.model(**arguments, use_cache=False).logits[0]
        if self.value_head:
            # Not in bfloat16, whose steps are too coarse beside OREO's β.
            weight_1H, bias_1 = self.value_head["weight"].float(), self.value_head["bias"].float()
            return hidden[0].float() @ weight_1H[0] + bias_1, None
        if self._transform is None:
            return logprobs_and_entropy(logits_NV.float() / temperature, targets_N)
        return chunked_logprobs(hidden[0], head, targets_N, self._transform, temperature)


@contextmanager
def _checkpointed(layers: Sequence[Any]) -> Iterator[None]:
    """Checkpoint these layers. transformers does so only in training mode, which also turns dropout on."""

    def run(forward: Any, *args: Any, **kwargs: Any) -> Any:
        return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False, preserve_rng_state=False)

    for layer in layers:
        layer.forward = partial(run, layer.forward)
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward


def sequence_rows(sequences: Sequence[TokenSequence]) -> list[TokenRow]:
    return [row for at, sequence in enumerate(sequences) for row in rows_of(Example([sequence]), (0, at))]


def by_sequence(batches: Sequence[Sequence[TokenRow]], values: Sequence[Tensor], count: int) -> list[Tensor]:
    """Put the batches' values back in the order of the sequences that `sequence_rows` was given."""
    results = [torch.zeros(0)] * count
    for rows, values_N in zip(batches, values, strict=True):
        parts = torch.split(values_N.cpu(), [len(row.targets) for row in rows])
        for row, part in zip(rows, parts, strict=True):
            results[row.place[1]] = part
    return results


@torch.no_grad()
def logprobs(model: Any, sequences: Sequence[TokenSequence], temperature: float = 1.0) -> list[Tensor]:
    """Score the tokens under each sequence's loss mask. Nothing else may use the model meanwhile."""
    scorer = Scorer(model, EngineSettings(), model.device)
    batches = scorer.plan([sequence_rows(sequences)])
    with scorer.scoring():
        return by_sequence(batches, [scorer(rows, temperature)[0] for rows in batches], len(sequences))


def check_agreement(gap: float, tolerance: float) -> None:
    """Raises if rounding cannot explain the mean gap between sampler and trainer on equal weights."""
    if not gap <= tolerance:
        raise RepairGymError(
            f"The sampler and the trainer disagree: their log-probabilities differ by {gap:.2g} a token, and "
            f"`logprob_tolerance` is {tolerance:g}. No update was made. Check that both have the same model "
            "and temperature. If they do, raise that setting: mixtures of experts differ more."
        )
