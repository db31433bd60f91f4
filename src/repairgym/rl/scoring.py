"""The trainer's log-probabilities of sampled tokens.

B is the sequences of a batch, T their padded length, N the tokens that carry loss, V the vocabulary.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from repairgym.errors import RepairGymError
from repairgym.trajectory import TokenSequence

# The mean gap in log-probability that rounding can explain.
_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 5e-2}


@dataclass(frozen=True)
class Batch:
    ids_BT: Tensor
    attention_mask_BT: Tensor
    loss_mask_BT: Tensor
    sampled_logprobs_N: Tensor
    advantages_N: Tensor


def make_batch(examples: Sequence[tuple[TokenSequence, float]], device: torch.device) -> Batch:
    """Sequences with their advantages, padded on the right.

    The masks come from lengths and from the sampler's record, never from ids: a padding id is often
    also the end-of-turn token, which must be trained.
    """

    def padded(rows: Sequence[Sequence[float]]) -> Tensor:
        return pad_sequence([torch.tensor(row) for row in rows], batch_first=True).to(device)

    sequences = [sequence for sequence, _ in examples]
    loss_mask_BT = padded([sequence.loss_mask for sequence in sequences]).bool()
    return Batch(
        ids_BT=padded([sequence.ids for sequence in sequences]),
        attention_mask_BT=padded([[1] * len(sequence.ids) for sequence in sequences]),
        loss_mask_BT=loss_mask_BT,
        sampled_logprobs_N=padded([sequence.logprobs for sequence in sequences])[loss_mask_BT],
        advantages_N=padded([[value] * len(sequence.ids) for sequence, value in examples])[loss_mask_BT],
    )


def trained_logprobs(model: Any, batch: Batch, temperature: float) -> Tensor:
    """The log-probability of each token under the loss mask. No other position gets logits."""
    predicts_trained_BT = batch.loss_mask_BT.roll(-1, dims=1)

    # A hook rather than a call to the head, so that what a model does after it (scaling, capping) still runs.
    def keep_trained_positions(_: object, inputs: tuple[Tensor, ...]) -> Tensor:
        return inputs[0][predicts_trained_BT][None]

    with model.get_output_embeddings().register_forward_pre_hook(keep_trained_positions):
        logits_NV = model(batch.ids_BT, attention_mask=batch.attention_mask_BT, use_cache=False).logits[0]
    targets_N = batch.ids_BT[batch.loss_mask_BT]
    return -torch.nn.functional.cross_entropy(logits_NV.float() / temperature, targets_N, reduction="none")


def check_agreement(gaps_N: Tensor, dtype: torch.dtype) -> float:
    """The mean gap between sampler and trainer on equal weights. Raises if rounding cannot explain it."""
    gap = float(gaps_N.abs().mean())
    if not gap <= _TOLERANCE[dtype]:
        raise RepairGymError(
            f"The sampler and the trainer disagree: their log-probabilities differ by {gap:.2g} a token, and "
            f"{dtype} allows {_TOLERANCE[dtype]:g}. The update would be wrong, so none was made. "
            'Try `dtype = "float32"`; if it persists, caching changes the scores of this model.'
        )
    return gap
