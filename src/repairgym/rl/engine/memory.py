"""Estimates how much memory training takes on each device, from a model's config alone."""

import os
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from repairgym.agents.attention import recurrent_layers
from repairgym.agents.models import auto_class, base_model_name, context_of, loading
from repairgym.rl.engine.batching import capacity
from repairgym.rl.engine.loading import default_device, with_adapter
from repairgym.rl.engine.scoring import chunk_size
from repairgym.rl.engine.settings import EngineSettings


@dataclass(frozen=True)
class MemoryEstimate:
    """Bytes of tensors. The interpreter, CUDA's context and the allocator's slack come on top."""

    parts: dict[str, int]
    total: int
    """The peak. It is less than the sum of the parts, which are not all held at once."""
    between_updates: int
    """What is held all the time."""
    available: int | None
    """All the memory of the device, if this machine has one."""

    def __str__(self) -> str:
        parts = ", ".join(f"{name} {_size(size)}" for name, size in self.parts.items() if size)
        of = "" if self.available is None else f" of {_size(self.available)}"
        return f"about {_size(self.total)}{of} ({parts})"


def estimate_memory(
    name: str,
    settings: EngineSettings,
    *,
    max_length: int,
    processes: int = 1,
    device_type: str | None = None,
    sampled_sequences: int = 0,
    kept_cache: int = 0,
    second_copy: bool = False,
    versions: int = 1,
    sequences_together: int = 1,
    value_model: bool = False,
) -> MemoryEstimate:
    """Estimate the memory for sequences of up to `max_length` tokens.

    `sampled_sequences` are sampled at once on this device, which keeps `kept_cache` bytes between turns. A
    `second_copy` of the model samples or checks episodes there, also during an update, and holds so many
    `versions` of the trained weights. A `value_model` of the same size is trained in turn with this one.
    """
    device_type = device_type or default_device().type
    dtype = getattr(torch, settings.dtype_on(device_type))
    with loading(name), torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(base_model_name(name))
        model = auto_class(name, text_only=settings.text_only).from_config(config, dtype=dtype)
    with torch.device("meta"):
        model = with_adapter(model, settings)
    text, width = model.config.get_text_config(), dtype.itemsize
    recurrent = recurrent_layers(text)
    layers = [_Layer.of(config, at in recurrent) for at, config in enumerate(text.per_layer_config)]
    hidden, words = layers[0].hidden, text.vocab_size
    shards = processes if settings.parallelism == "fsdp" else 1
    every = sum(weight.numel() for weight in model.parameters())
    trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    vocabulary = model.get_input_embeddings().weight.numel()

    has_masters = width < 4 and shards == 1
    held = {
        "weights": ((every - trained) * width + trained * (width if has_masters else 4)) // shards,
        "optimizer": trained * (12 if has_masters else 8) // shards,
    }
    held["value model"] = sum(held.values()) if value_model else 0
    if device_type == "cpu" and (settings.needs_reference or settings.lora_rank):
        held["reference"] = trained * (width if has_masters else 4) // shards

    max_length = context_of(text, max_length)
    tokens = capacity(settings.micro_batch_tokens_on(device_type), max_length * sequences_together)
    norms = _count_norms(model, hidden, len(layers))
    saved = [tokens * layer.saved(width, *norms) for layer in layers]
    if settings.checkpoints_on(device_type, tokens):
        activations = len(layers) * tokens * hidden * width + max(saved)
    else:
        activations = sum(saved)
    updating = {
        "gradients": trained * 4 // shards,
        # The last norm, the trained positions' states and their gradients.
        "activations": activations + tokens * hidden * (8 + 3 * width),
        "output layer": min(chunk_size(device_type), tokens * words) * 8
        + (0 if settings.lora_rank else vocabulary * width),
    }
    if shards > 1:
        # The embeddings and two layers are whole at a time, each with a gradient on its way to the others.
        gathered = 2 * vocabulary + 2 * (every - vocabulary) // len(layers)
        updating["gathered weights"] = gathered * (width + (0 if settings.lora_rank else 4))

    cache = sum(max_length * layer.cached * width + layer.state * 4 for layer in layers)
    sampling = sampled_sequences * cache + kept_cache
    if second_copy or (sampled_sequences and shards > 1):
        held["sampler's weights"] = (every + (versions - 1) * trained) * width
    transient = (sum(updating.values()), sampling)
    total = sum(held.values()) + (sum(transient) if second_copy else max(transient))
    parts = {**held, **updating, "sampler's cache": sampling}
    return MemoryEstimate(parts, total, sum(held.values()), _available(device_type))


@dataclass(frozen=True)
class _Layer:
    """A layer's widths, for one token."""

    hidden: int
    queries: int
    cached: int
    """Keys and values together."""
    inner: int
    routed: int
    """The copies of a token's state that go to experts."""
    state: int = 0
    """The size of a recurrent layer's state, which does not grow with a sequence."""
    recurrent: int = 0
    """The float32 values that a recurrent layer keeps for the backward pass."""

    @classmethod
    def of(cls, config: Any, is_recurrent: bool) -> "_Layer":
        def first(*names: str) -> int:
            values = (getattr(config, name, None) for name in names)
            return next((value for value in values if isinstance(value, int) and value > 0), 0)

        hidden, heads, experts = map(first, ("hidden_size", "num_attention_heads", "num_experts_per_tok"))
        inner = (first("moe_intermediate_size", "intermediate_size") or 4 * hidden) * (experts or 1)
        inner += first("shared_expert_intermediate_size")
        if is_recurrent:
            heads = first("linear_num_value_heads", "mamba_n_heads", "mamba_num_heads")
            key = first("linear_key_head_dim", "mamba_d_state", "ssm_state_size")
            value = first("linear_value_head_dim", "mamba_d_head", "mamba_head_dim")
            chunk = first("mamba_chunk_size", "chunk_size") or 64
            recurrent = heads * (8 * key + 8 * value + 6 * chunk + 2 * key * value // chunk)
            return cls(hidden, heads * value, 0, inner, experts * hidden, heads * key * value, recurrent)
        key = first("qk_head_dim", "head_dim") or hidden // max(heads, 1)
        cached = (first("num_key_value_heads") or heads) * (key + (first("v_head_dim") or key))
        return cls(hidden, heads * key, cached, inner, experts * hidden)

    def saved(self, width: int, norms: int, head_norms: int) -> int:
        """Count the bytes that the layer keeps for the backward pass."""
        normed = norms * self.hidden + (self.queries + self.cached * (head_norms - 1) // 2) * bool(head_norms)
        attention = 3 * self.queries + 3 * self.cached // 2
        rest = 4 * self.inner + 4 * self.hidden + 3 * self.routed
        return 4 * (normed + self.recurrent) + width * (attention + rest)


def _count_norms(model: Any, hidden: int, layers: int) -> tuple[int, int]:
    """Count a layer's norms over the hidden state, and those over a head. Each keeps its input in float32."""
    norms = [x for x in model.modules() if type(x).__name__.endswith("Norm")]
    wide = sum(any(weight.numel() == hidden for weight in x.parameters()) for x in norms)
    return (wide - 1) // layers, -((wide - len(norms)) // layers)


def _available(device_type: str) -> int | None:
    if device_type == "cpu":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if not torch.cuda.is_available():
        return None
    return int(torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory)


def _size(size: int) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e8 else f"{size / 1e6:.1f} MB"
