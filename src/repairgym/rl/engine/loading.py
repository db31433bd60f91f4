"""Loads models for training, from the hub, a folder or a LoRA adapter's folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from repairgym.agents import models
from repairgym.errors import InputError
from repairgym.inference.verifiers.value import Output, ValueHead
from repairgym.rl.engine.settings import EngineSettings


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
    model, tokenizer = models.read_model(name, settings.dtype_on(device_type))
    if not has_adapter(model):
        return model, tokenizer
    if not settings.lora_rank:
        return models.merged(model).requires_grad_(True), tokenizer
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
            target_modules=list(settings.lora_targets) or "all-linear",
        )
        _check_targets(model, settings.lora_targets)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(settings.seed % 2**63)
            try:
                model = peft.get_peft_model(model, config)
            except ValueError as error:
                cause = " ".join(str(error).split())[:200].rstrip(". ")
                raise InputError(f"No adapter fits this model: {cause}. Change `lora_targets`.") from error
    # Dropout stays off in training too, or the trainer would not score what the sampler drew from.
    return model.eval()


def _check_targets(model: Any, targets: tuple[str, ...]) -> None:
    """Refuse a misspelt layer name, which peft ignores as long as another name matches."""
    layers = [name for name, module in model.named_modules() if not any(module.children())]
    for target in targets:
        if not any(f".{name}".endswith(f".{target}") for name in layers):
            known = ", ".join(sorted({name.rpartition(".")[2] for name in layers}))
            raise InputError(f"`lora_targets` names `{target}`, which this model lacks. Its layers: {known}.")


@torch.no_grad()
def set_weights(model: Any, weights: Mapping[str, Tensor]) -> None:
    """Copy what `Engine.weights` gave into a model from `load_model`: all of it, or nothing."""
    parameters = dict(model.named_parameters())
    for name, weight in weights.items():
        if name not in parameters or parameters[name].shape != weight.shape:
            raise InputError(
                f"The weight `{name}` does not fit this model. Use the model and the LoRA settings "
                "that it was trained with."
            )
    for name, weight in weights.items():
        parameters[name].copy_(weight)
