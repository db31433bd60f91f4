"""Many sequences in one row without padding, each shared beginning in it once.

Every layer but attention treats tokens one by one, so only attention has to know the layout. It lets a
sequence's own tokens attend to its whole past, wherever that lies in the row. Autograd then sums the
gradients of a shared token, and neither checkpointing nor LoRA notices anything.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from transformers import AttentionInterface

from repairgym.rl.engine.batching import Row, shared_lengths

PACKABLE = frozenset(
    {
        *("cohere", "gemma", "glm4", "gpt_neox", "granite", "llama", "mistral", "mixtral", "olmo2"),
        *("phi3", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "seed_oss", "smollm3", "starcoder2"),
    }
)
"""Model types in which tokens meet only through plain attention. A test compares each with the plain way."""

_ATTENTION = "repairgym_packed"


@dataclass(frozen=True)
class Layout:
    own_lengths: list[int]
    """For each sequence, how many tokens it adds to the row."""
    lengths: list[int]
    pasts: Tensor
    """For each sequence in turn, where all of its tokens lie."""


def can_pack(config: Any) -> bool:
    if config.model_type not in PACKABLE or depends_on_length(config):
        return False
    if kinds := getattr(config, "layer_types", None):
        return set(kinds) == {"full_attention"}
    window = getattr(config, "sliding_window", None)
    return not window or window >= config.max_position_embeddings


def depends_on_length(config: Any) -> bool:
    """The rotary frequencies follow the longest sequence of a batch, which would affect the others."""
    rope = str(getattr(config.get_text_config(), "rope_parameters", None))
    return "'dynamic'" in rope or "'longrope'" in rope


def pack(rows: Sequence[Row], device: torch.device) -> tuple[dict[str, Any], Tensor]:
    """The model's arguments, and which of its outputs predict the trained tokens."""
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

    layout = Layout([len(own) for own in ids], [len(past) for past in pasts], joined(pasts))
    arguments = {"input_ids": joined(ids)[None], "position_ids": joined(positions)[None], "layout": layout}
    return arguments, joined(predicting)


def pad(rows: Sequence[Row], device: torch.device) -> tuple[dict[str, Any], Tensor]:
    """Like `pack`, for any model. The mask comes from lengths, since a padding id may be a trained token."""
    width = max(len(row.inputs) for row in rows)
    ids, mask = np.zeros((2, len(rows), width), np.int64)
    for at, row in enumerate(rows):
        ids[at, : len(row.inputs)] = row.inputs
        mask[at, : len(row.inputs)] = 1
    predicting = np.concatenate([at * width + row.positions for at, row in enumerate(rows)])
    ids_BT, mask_BT, predicting_N = (torch.from_numpy(x).to(device) for x in (ids, mask, predicting))
    return {"input_ids": ids_BT, "attention_mask": mask_BT}, predicting_N


@contextmanager
def packed_attention(config: Any) -> Iterator[None]:
    """Must last through the backward pass, where checkpointed layers run again."""
    usual, config._attn_implementation = config._attn_implementation, _ATTENTION
    try:
        yield
    finally:
        config._attn_implementation = usual


def _attend(
    _module: object,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    _mask: object = None,
    *,
    layout: Layout,
    scaling: float | None = None,
    **_: object,
) -> tuple[Tensor, None]:
    """Takes [1, heads, tokens, width] and gives [1, tokens, heads, width], as transformers expects."""

    def by_sequence(states: Tensor) -> Sequence[Tensor]:
        # One gather and one split, since each slice would fill a whole tensor in the backward pass.
        gathered = states.transpose(1, 2).index_select(1, layout.pasts)
        return torch.split(gathered.transpose(1, 2), layout.lengths, dim=2)

    queries = torch.split(query, layout.own_lengths, dim=2)
    parts = zip(queries, by_sequence(key), by_sequence(value), strict=True)
    return torch.cat([_attend_to_past(*part, scaling).transpose(1, 2) for part in parts], dim=1), None


def _attend_to_past(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    """Causal attention in which the queries are those of the last keys."""
    if query.shape[1] > key.shape[1] and not _takes_grouped_keys(query, key, value):
        key, value = (x.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for x in (key, value))
    mask = None
    if query.shape[2] < key.shape[2]:
        # Given the real sizes, the constructor would reserve a tensor of their product.
        mask = causal_lower_right(0, 0)
        mask.seq_len_q, mask.seq_len_kv = query.shape[2], key.shape[2]
    return torch.nn.functional.scaled_dot_product_attention(
        query, key, value, mask, is_causal=mask is None, scale=scale, enable_gqa=query.shape[1] > key.shape[1]
    )


def _takes_grouped_keys(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Where flash attention refuses, as in float32, older torch holds a score for each pair of tokens."""
    cuda = torch.backends.cuda
    return query.is_cpu or cuda.can_use_flash_attention(
        cuda.SDPAParams(query, key, value, None, 0.0, False, True)
    )


AttentionInterface.register(_ATTENTION, _attend)
