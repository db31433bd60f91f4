"""Loads models for training, from the hub, a folder or a LoRA adapter's folder."""

import re
from pathlib import Path
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from repairgym.agents import models
from repairgym.errors import InputError
from repairgym.inference.verifiers.value import Output, ValueHead
from repairgym.rl.engine.settings import EngineSettings

ALL_LINEAR = ("all-linear",)
"""The `lora_targets` that leave nothing out, by peft's name for them."""
_NOT_BY_DEFAULT = re.compile(
    r"\.(experts|gate|router|shared_expert_gate|visual|\w*(vision|audio|projector)\w*)\."
)
"""Training a router changes which experts a token meets, and peft rebuilds every adapted expert in each pass.
No text reaches the layers for images and sound."""


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def load_model(
    name: str, settings: EngineSettings, device: str | torch.device | None = None
) -> tuple[Any, Any]:
    """Load a model that the weights of an engine with these settings fit, and its tokenizer."""
    device = torch.device(device or default_device())
    model, tokenizer = read_model(name, settings, device.type)
    return with_adapter(model, settings).to(device), tokenizer


def read_model(name: str, settings: EngineSettings, device_type: str) -> tuple[Any, Any]:
    """Read a model into host memory. Unless `lora_rank` is set, an adapter is merged into its base."""
    model, tokenizer = models.read_model(
        name, settings.dtype_on(device_type), merge=not settings.lora_rank, text_only=settings.text_only
    )
    if not has_adapter(model):
        is_merged = models.base_model_name(name) != name
        return model.requires_grad_(True) if is_merged else model, tokenizer
    if (rank := getattr(model.active_peft_config, "r", 0)) != settings.lora_rank:
        raise InputError(
            f"{name} is an adapter of rank {rank}, but `lora_rank` is {settings.lora_rank}. "
            f"Set it to {rank} to go on training the adapter, or to 0 to merge it and train every weight."
        )
    return model, tokenizer


def value_head_for(name: str, model: Any, output: Output) -> ValueHead:
    """Read a value model's head if it has that kind of output, or else make a head that gives 0."""
    if Path(name, models.VALUE_HEAD).exists() and (head := ValueHead.read(Path(name))).output == output:
        return head
    return ValueHead(torch.zeros(1, model.get_output_embeddings().weight.shape[1]), torch.zeros(1), output)


def has_adapter(model: Any) -> bool:
    return hasattr(model, "peft_config")


def with_adapter(model: Any, settings: EngineSettings) -> Any:
    """Add the adapter that the settings ask for, initialized alike in every process."""
    if settings.lora_rank and not has_adapter(model):
        import peft

        config = peft.LoraConfig(
            task_type="CAUSAL_LM",
            r=settings.lora_rank,
            lora_alpha=settings.lora_alpha,  # type: ignore[arg-type]
            target_modules=(targets := _targets(model, settings.lora_targets)),
        )
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(settings.seed % 2**63)
            try:
                model = peft.get_peft_model(model, config)
            except ValueError as error:
                cause = " ".join(str(error).split())[:200].rstrip(". ")
                raise InputError(f"No adapter fits this model: {cause}. Change `lora_targets`.") from error
        if isinstance(targets, list) and not settings.lora_targets:
            # peft shortens these to `down_proj` and the like, which on loading it takes to mean experts too.
            model.active_peft_config.target_modules = set(targets)
    if has_adapter(model):
        # As other weights do, an adapter computes in the model's dtype and has float32 masters.
        for weight in model.parameters():
            if weight.requires_grad:
                weight.data = weight.data.to(model.dtype)
    # Dropout stays off in training too, or the trainer would not score what the sampler drew from.
    return model.eval()


def is_default_target(name: str) -> bool:
    """Whether the linear layer, or the adapter's weight, of that name is adapted by default."""
    return not _NOT_BY_DEFAULT.search(f".{name}.")


def _targets(model: Any, targets: tuple[str, ...]) -> list[str] | str:
    if targets == ALL_LINEAR:
        return targets[0]
    if not targets:
        head = model.get_output_embeddings()
        return [
            name
            for name, module in model.named_modules()
            if isinstance(module, torch.nn.Linear | Conv1D) and module is not head and is_default_target(name)
        ]
    # peft ignores a misspelt name as long as another one matches.
    layers = [name for name, module in model.named_modules() if not any(module.children())]
    for target in targets:
        if not any(f".{name}".endswith(f".{target}") for name in layers):
            known = ", ".join(sorted({name.rpartition(".")[2] for name in layers}))
            raise InputError(f"`lora_targets` names `{target}`, which this model lacks. Its layers: {known}.")
    return list(targets)
