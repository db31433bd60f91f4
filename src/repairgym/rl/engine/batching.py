"""Turns episodes into micro-batches of bounded size, and packs sequences that share a prefix.

Packing puts many sequences in one row without padding, with each shared prefix in it once. Only attention has
to know the layout: it lets a sequence's own tokens attend to its whole past, wherever that lies in the row.
Autograd then sums the gradients of a shared token, and checkpointing and LoRA work unchanged.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from repairgym.agents import attention
from repairgym.rl.losses import Example

Indices = NDArray[np.int64]

# A shared token is computed once, but every sequence holds a copy of its keys and values.
_MOST_SHARING = 8


def capacity(budget: int, longest: int) -> int:
    """Return how many tokens a packed micro-batch holds. Room beyond one sequence lets a prompt be shared."""
    return max(budget, longest + longest // 4)


@dataclass(frozen=True)
class TokenRow:
    """A sequence as the model reads it: up to the token before its last trained one."""

    inputs: Indices
    positions: Indices
    """The inputs that predict a trained token."""
    targets: Indices
    sampled_logprobs: NDArray[np.float32]
    weight: float = 0.0
    episode_tokens: int = 1
    place: tuple[int, int, int] = (0, 0, 0)


_ZERO = np.zeros(1, np.int64)
FILLER = TokenRow(_ZERO, _ZERO, _ZERO, np.zeros(1, np.float32))
"""What a process computes while it only has to keep in step with the others."""


def trained_tokens(example: Example) -> int:
    return sum(len(sequence.ids) - sequence.loss_mask.count(0) for sequence in example.sequences)


def rows_of(example: Example, place: tuple[int, int]) -> Iterator[TokenRow]:
    count = trained_tokens(example)
    for at, sequence in enumerate(example.sequences):
        ids, trained = np.array(sequence.ids, np.int64), np.flatnonzero(sequence.loss_mask)
        if len(trained):
            sampled = np.array(sequence.logprobs, np.float32)[trained]
            inputs = ids[: trained[-1]]
            yield TokenRow(inputs, trained - 1, ids[trained], sampled, example.weight, count, (*place, at))


def shared_lengths(rows: Sequence[TokenRow]) -> list[int]:
    """Count the leading tokens that each row shares with the row before it."""
    lengths = [0]
    for before, row in pairwise(rows):
        size = min(len(before.inputs), len(row.inputs))
        differing = np.flatnonzero(before.inputs[:size] != row.inputs[:size])
        lengths.append(int(differing[0]) if len(differing) else size)
    return lengths


def micro_batches(
    groups: Sequence[Sequence[TokenRow]], budget: int, *, packed: bool, whole_groups: bool = False
) -> list[list[TokenRow]]:
    """Divide the rows into batches that fit the token budget. Only a group that is too large alone is split.

    Packed rows are sorted by their tokens, so that each follows the row with which it shares the most.
    """

    def order(row: TokenRow) -> bytes | int:
        return row.inputs.tobytes() if packed else len(row.inputs)

    ordered = sorted((sorted(group, key=order) for group in groups if group), key=lambda x: order(x[0]))
    rows = [row for group in ordered for row in group]
    lengths, shared = [len(row.inputs) for row in rows], shared_lengths(rows)

    def fits(start: int, end: int) -> bool:
        if not packed:
            return (end - start) * max(lengths[start:end]) <= budget
        total, most = sum(lengths[start:end]), capacity(budget, max(lengths[start:end]))
        return total - sum(shared[start + 1 : end]) <= most and total <= _MOST_SHARING * most

    starts, at = [0], 0
    for group in ordered:
        if at and not fits(starts[-1], at + len(group)):
            starts.append(at)
        if not whole_groups:
            for index in range(at + 1, at + len(group)):
                if not fits(starts[-1], index + 1):
                    starts.append(index)
        at += len(group)
    return [rows[start:end] for start, end in pairwise([*starts, len(rows)]) if start < end]


@dataclass(frozen=True)
class PackedLayout:
    own_lengths: list[int]
    """For each sequence, how many tokens it adds to the row."""
    lengths: list[int]
    pasts: Tensor
    """For each sequence in turn, where all of its tokens lie."""

    def split(self, query: Tensor, key: Tensor, value: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        queries = torch.split(query, self.own_lengths, dim=2)
        return zip(queries, self._by_sequence(key), self._by_sequence(value), strict=True)

    def _by_sequence(self, states: Tensor) -> Sequence[Tensor]:
        # One gather and one split, since each slice would fill a whole tensor in the backward pass.
        gathered = states.transpose(1, 2).index_select(1, self.pasts)
        return torch.split(gathered.transpose(1, 2), self.lengths, dim=2)


def can_pack(config: Any) -> bool:
    return attention.is_supported(config) and not attention.recurrent_layers(config)


def pack(rows: Sequence[TokenRow], device: torch.device) -> tuple[dict[str, Any], Tensor]:
    """Return the model's arguments for one packed row, and the outputs that predict trained tokens."""
    ids, positions, pasts, predicting = [], [], [], []
    past, size = np.zeros(0, np.int64), 0
    for row, shared in zip(rows, shared_lengths(rows), strict=True):
        if own := len(row.inputs) - shared:
            past = np.concatenate([past[:shared], np.arange(size, size + own)])
            ids.append(row.inputs[shared:])
            positions.append(np.arange(shared, shared + own))
            pasts.append(past)
            size += own
        predicting.append(past[row.positions])

    def joined(parts: Sequence[Any]) -> Tensor:
        return torch.from_numpy(np.concatenate(parts)).to(device)

    layout = PackedLayout([len(own) for own in ids], [len(past) for past in pasts], joined(pasts))
    arguments = {"input_ids": joined(ids)[None], "position_ids": joined(positions)[None], "layout": layout}
    return arguments, joined(predicting)


def pad(rows: Sequence[TokenRow], device: torch.device) -> tuple[dict[str, Any], Tensor]:
    """Like `pack`, but for any model. Padding comes last, where no token sees it, so no mask is needed."""
    width = max(len(row.inputs) for row in rows)
    ids = np.zeros((len(rows), width), np.int64)
    for at, row in enumerate(rows):
        ids[at, : len(row.inputs)] = row.inputs
    predicting = np.concatenate([at * width + row.positions for at, row in enumerate(rows)])
    ids_BT, predicting_N = (torch.from_numpy(x).to(device) for x in (ids, predicting))
    # transformers drops a mask of ones, but may warn without one.
    return {"input_ids": ids_BT, "attention_mask": torch.ones_like(ids_BT)}, predicting_N
