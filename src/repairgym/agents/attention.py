"""Computes causal attention one sequence at a time, for the sampler and the trainer.

Most other layers of a model treat each token alone, so they can take the tokens of many sequences at once,
without padding. Only attention has to know which belong together, and a `Layout` tells it. No mask or score
is held for a whole sequence, also with sliding windows and attention sinks.

Queries, keys and values are [rows, heads, tokens, width].
"""

import math
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface
from transformers.cache_utils import DynamicCache, LinearAttentionLayer

MODEL_TYPES = frozenset(
    {
        *("apertus", "cohere", "cohere2", "cwm", "deepseek_v3", "ernie4_5", "ernie4_5_moe", "exaone4"),
        *("gemma", "gemma2", "gemma3_text", "gemma4_text", "glm", "glm4", "glm4_moe", "glm4_moe_lite"),
        *("gpt2", "gpt_neox", "gpt_oss", "granite", "granitemoe", "granitemoehybrid", "hunyuan_v1_dense"),
        *("lfm2", "llama", "minimax_m2", "ministral", "ministral3", "mistral", "mixtral", "nemotron_h"),
        *("olmo2", "olmo3", "olmo_hybrid", "olmoe", "phi", "phi3", "qwen2", "qwen2_moe", "qwen3"),
        *("qwen3_5_moe_text", "qwen3_5_text", "qwen3_moe", "qwen3_next", "seed_oss", "smollm3", "starcoder2"),
        "qwen3_vl_text",
    }
)
"""Model types whose attention this computes. Tests compare each with the model's own.

transformers has a flag for replaceable attention, but some models that set it rely on their own masks.
"""
_NAME = "repairgym"
_WINDOW_BLOCK = 1024
"""How many queries of a sliding-window layer share one mask."""
_locks = weakref.WeakKeyDictionary[Any, threading.RLock]()


class Layout(Protocol):
    """The `layout` argument of a model's forward pass under `attention_by_sequence`."""

    def split(self, query: Tensor, key: Tensor, value: Tensor) -> Iterable[tuple[Tensor, Tensor, Tensor]]:
        """Yield each sequence's new queries, with the keys and values of all its tokens so far."""


class Variant(NamedTuple):
    """What sets a layer's attention apart from the plain kind."""

    scale: float
    window: int | None = None
    sinks: Tensor | None = None
    """For each head, the score of a further key whose value is zero."""
    cap: float | None = None


def is_supported(config: Any) -> bool:
    """Whether `attention_by_sequence` gives what a model's own attention does."""
    text = config.get_text_config()
    # This type leaves its window to the mask. None of its released models has one.
    hides_window = text.model_type == "qwen2_moe" and text.use_sliding_window
    is_causal = getattr(text, "use_bidirectional_attention", None) not in (True, "all")
    return text.model_type in MODEL_TYPES and is_causal and not hides_window and not depends_on_length(text)


def recurrent_layers(config: Any) -> list[int]:
    """List the layers in which tokens meet through a state of fixed size, as in Qwen3.5 or Mamba."""
    layers = DynamicCache(config=config).layers
    return [at for at, layer in enumerate(layers) if isinstance(layer, LinearAttentionLayer)]


def depends_on_length(config: Any) -> bool:
    """Whether the rotary frequencies follow a batch's longest sequence, which would affect the others."""
    rope = str(getattr(config.get_text_config(), "rope_parameters", None))
    return "'dynamic'" in rope or "'longrope'" in rope


@contextmanager
def attention_by_sequence(model: Any) -> Iterator[None]:
    """Switch a model's attention. Keep it on in the backward pass, where checkpointed layers run again."""
    config = model.config.get_text_config()
    # Two policies may share a model, and one must not switch it back in the middle of the other's pass.
    with _locks.setdefault(model, threading.RLock()):
        usual, config._attn_implementation = config._attn_implementation, _NAME
        try:
            yield
        finally:
            config._attn_implementation = usual


def _attend_in_layout(
    _module: object,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None = None,
    *,
    layout: Layout,
    scaling: float | None = None,
    sliding_window: int | None = None,
    s_aux: Tensor | None = None,
    softcap: float | None = None,
    **_: object,
) -> tuple[Tensor, None]:
    """Implement transformers' attention interface, whose result is [rows, tokens, heads, width]."""
    rows, heads, tokens, width = query.shape
    variant = Variant(scaling or width**-0.5, sliding_window, s_aux, softcap)
    parts = [attend(*sequence, variant).transpose(1, 2) for sequence in layout.split(query, key, value)]
    return torch.cat(parts, dim=1).view(rows, tokens, heads, -1), None


AttentionInterface.register(_NAME, _attend_in_layout)


def attend(query: Tensor, key: Tensor, value: Tensor, variant: Variant) -> Tensor:
    """Compute causal attention for one sequence, in which the queries belong to the last keys."""
    if not variant.window or key.shape[2] <= variant.window:
        return _attend_block(query, key, value, variant)
    parts, end = [], key.shape[2] - query.shape[2]
    for block in torch.split(query, _WINDOW_BLOCK, dim=2):
        start, end = max(0, end + 1 - variant.window), end + block.shape[2]
        parts.append(_attend_block(block, key[:, :, start:end], value[:, :, start:end], variant))
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=2)


def _attend_block(query: Tensor, key: Tensor, value: Tensor, variant: Variant) -> Tensor:
    if variant.cap or (variant.sinks is not None and query.shape[2] == 1):
        return _attend_by_scores(query, key, value, variant)
    mask = _visible(query, key, variant.window) if variant.window and key.shape[2] > variant.window else None
    if variant.sinks is None:
        return _attend_by_kernel(query, key, value, mask, variant.scale)
    # Kernels know no sinks. So each query carries its sink in a further feature, which only a new first key
    # reads. They take widths that are multiples of 8.
    tokens, width = query.shape[2], value.shape[3]
    # With one more query as well, a whole sequence stays square, which needs no mask.
    more = int(mask is None and tokens == key.shape[2])
    sinks = (variant.sinks / variant.scale).to(query.dtype)[:, None, None].expand(*query.shape[:3], 1)
    query = pad(torch.cat([query, sinks], dim=3), (0, 7, more, 0))
    key, value = pad(key, (0, 8, 1, 0)), pad(value, (0, 8, 1, 0))
    key[:, :, 0, -8] = 1
    mask = None if mask is None else pad(mask, (1, 0), value=True)
    return _attend_by_kernel(query, key, value, mask, variant.scale)[:, :, more:, :width]


def _visible(query: Tensor, key: Tensor, window: int | None) -> Tensor:
    past = key.shape[2] - query.shape[2]
    mask = query.new_ones(query.shape[2], key.shape[2], dtype=torch.bool).tril(past)
    return mask.triu(past + 1 - window) if window else mask


def _attend_by_kernel(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    (_, heads, tokens, width), key_heads = query.shape, key.shape[1]
    if tokens == 1:
        # The heads that share a key head pass as its queries, so that each key is read once.
        query = query.reshape(1, key_heads, -1, width)
        if width % 8 == 0 and _has_flash_kernel(query, key, value, None):
            # torch would choose cuDNN, which plans anew for each length, and so for each sampled token.
            # Its switch for that holds for all threads, the trainer's too.
            result: Tensor = torch.ops.aten._scaled_dot_product_flash_attention(
                query, key, value, scale=scale
            )[0]
        else:
            result = scaled_dot_product_attention(query, key, value, scale=scale)
        return result.reshape(1, heads, 1, -1)
    if heads > key_heads and not _takes_grouped_keys(query, key, value, mask):
        key, value = (x.repeat_interleave(heads // key_heads, dim=1) for x in (key, value))
    if mask is None and tokens < key.shape[2]:
        # Given the real sizes, the constructor would reserve a tensor of their product.
        mask = causal_lower_right(0, 0)
        mask.seq_len_q, mask.seq_len_kv = tokens, key.shape[2]
    return scaled_dot_product_attention(
        query, key, value, mask, is_causal=mask is None, scale=scale, enable_gqa=heads > key.shape[1]
    )


def _takes_grouped_keys(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    """Whether grouped keys are cheap. Without flash attention, as in float32, torch holds all scores."""
    return query.is_cpu or _has_flash_kernel(query, key, value, mask)


def _has_flash_kernel(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    cuda = torch.backends.cuda
    return query.is_cuda and cuda.can_use_flash_attention(
        cuda.SDPAParams(query, key, value, mask, 0.0, False, True)
    )


def _attend_by_scores(query: Tensor, key: Tensor, value: Tensor, variant: Variant) -> Tensor:
    """Compute attention from all its scores, which suits few queries."""
    (_, heads, tokens, width), (_, key_heads, keys, _) = query.shape, key.shape
    products = query.reshape(1, key_heads, -1, width) @ key.mT
    scores = products.view(1, heads, tokens, keys).float() * variant.scale
    if variant.cap:
        scores = torch.tanh(scores / variant.cap) * variant.cap
    if tokens > 1:
        scores = scores.masked_fill(~_visible(query, key, variant.window), -math.inf)
    if variant.sinks is not None:
        scores = torch.cat([scores, variant.sinks[:, None, None].expand(1, heads, tokens, 1)], dim=3)
    weights = scores.softmax(dim=3)[..., :keys].to(value.dtype)
    return (weights.reshape(1, key_heads, -1, keys) @ value).view(1, heads, tokens, -1)
