"""Estimates how much memory training takes on each device, from a model's config alone."""

import os
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from repairgym.agents.models import base_model_name, loading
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
    second_copy: bool = False,
    sequences_together: int = 1,
    value_model: bool = False,
) -> MemoryEstimate:
    """Estimate the memory for sequences of up to `max_length` tokens.

    `sampled_sequences` are sampled at once on this device. A `second_copy` of the model samples or checks
    episodes there, also during an update. A `value_model` of the same size is trained in turn with this one.
    """
    device_type = device_type or default_device().type
    dtype = getattr(torch, settings.dtype_on(device_type))
    with loading(name), torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(base_model_name(name))
        build: Any = transformers.AutoModelForCausalLM.from_config
        model = build(config, dtype=dtype)
    with torch.device("meta"):
        model = with_adapter(model, settings)
    shape, width = _Shape.of(model.config.get_text_config()), dtype.itemsize
    shards = processes if settings.parallelism == "fsdp" else 1
    every = sum(weight.numel() for weight in model.parameters())
    trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    vocabulary = model.get_input_embeddings().weight.numel()

    has_masters = width < 4 and not settings.lora_rank and shards == 1
    held = {
        "weights": ((every - trained) * width + trained * (width if has_masters else 4)) // shards,
        "optimizer": trained * (12 if has_masters else 8) // shards,
    }
    held["value model"] = sum(held.values()) if value_model else 0
    if device_type == "cpu" and (settings.needs_reference or settings.lora_rank):
        held["reference"] = trained * (width if has_masters else 4) // shards

    max_length = min(max_length, shape.longest or max_length)
    tokens = capacity(settings.micro_batch_tokens_on(device_type), max_length * sequences_together)
    layer = tokens * shape.saved_by_layer(width, bool(settings.lora_rank))
    if settings.checkpoints_on(device_type, tokens):
        activations = shape.layers * tokens * shape.hidden * width + layer
    else:
        activations = shape.layers * layer
    updating = {
        "gradients": trained * 4 // shards,
        # The last norm, the trained positions' states and their gradients.
        "activations": activations + tokens * shape.hidden * (8 + 3 * width),
        "output layer": min(chunk_size(device_type), tokens * shape.vocabulary) * 8
        + (0 if settings.lora_rank else vocabulary * width),
    }
    if shards > 1:
        # The embeddings and two layers are whole at a time, each with a gradient on its way to the others.
        gathered = 2 * vocabulary + 2 * (every - vocabulary) // shape.layers
        updating["gathered weights"] = gathered * (width + (0 if settings.lora_rank else 4))

    sampling = sampled_sequences * max_length * shape.layers * 2 * shape.keys * width
    if second_copy or (sampled_sequences and shards > 1):
        held["sampler's weights"] = every * width
    transient = (sum(updating.values()), sampling)
    total = sum(held.values()) + (sum(transient) if second_copy else max(transient))
    return MemoryEstimate({**held, **updating, "sampler's cache": sampling}, total, _available(device_type))


@dataclass(frozen=True)
class _Shape:
    layers: int
    vocabulary: int
    longest: int | None
    # Widths, for one token.
    hidden: int
    queries: int
    keys: int
    inner: int

    @classmethod
    def of(cls, config: Any) -> "_Shape":
        def first(*names: str) -> int:
            values = (getattr(config, name, None) for name in names)
            return next((value for value in values if isinstance(value, int) and value > 0), 0)

        hidden, heads = first("hidden_size"), first("num_attention_heads")
        head = first("head_dim") or hidden // max(heads, 1)
        inner = first("moe_intermediate_size", "intermediate_size") or 4 * hidden
        return cls(
            layers=first("num_hidden_layers") or 1,
            vocabulary=first("vocab_size"),
            longest=first("max_position_embeddings") or None,
            hidden=hidden,
            queries=heads * head,
            keys=(first("num_key_value_heads") or heads) * head,
            inner=inner * (first("num_experts_per_tok") or 1),
        )

    def saved_by_layer(self, width: int, is_lora: bool) -> int:
        """Count the bytes that a Llama-like layer keeps for the backward pass, for one token."""
        # The norms' inputs in float32, attention's inputs and result, and the parts of the gated product.
        saved = 8 * self.hidden + width * (2 * self.queries + 3 * self.keys + 3 * self.inner)
        inputs = 2 * self.hidden + self.queries + self.inner
        if not is_lora:
            return saved + width * (inputs + 2 * self.hidden)
        # In a bfloat16 model each adapter keeps a float32 copy of its own.
        return saved + 4 * (inputs if width == 4 else inputs + 3 * self.hidden)


def _available(device_type: str) -> int | None:
    if device_type == "cpu":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if not torch.cuda.is_available():
        return None
    return int(torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory)


def _size(size: int) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e8 else f"{size / 1e6:.1f} MB"
