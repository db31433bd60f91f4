"""Defines the settings of the loss and of the update. Importing this loads no torch."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

Advantage = Literal["leave-one-out", "standardized"]


class LossSettings(BaseModel):
    """The settings of the policy loss. The defaults are DeepSWE's."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    advantage: Advantage = "leave-one-out"
    objective: Literal["clip", "gspo", "cispo"] = "clip"
    """Clip each token's ratio (PPO, GRPO), clip each sequence's (GSPO), or clip only its weight (CISPO)."""
    clip_low: float = Field(default=0.2, gt=0, lt=1)
    clip_high: float = Field(default=0.28, gt=0)
    max_ratio: float | None = Field(default=None, gt=1)
    """Bounds the probability ratio whatever the advantage's sign. By default 4, as in INTELLECT-2."""
    importance_cap: float = Field(default=2.0, ge=1)
    """Bounds the weight that corrects for a sampler whose probabilities are not the old policy's."""
    kl_coef: float = Field(default=0.0, ge=0)
    """The weight of the divergence from the starting model. GRPO takes 0.04."""
    normalization: Literal["constant", "episode", "token"] = "constant"
    """Divide by episodes × the context length (DeepSWE), take the mean of each episode's mean (GRPO), or
    take the mean over all trained tokens (INTELLECT-2)."""


class EngineSettings(LossSettings):
    dtype: Literal["float32", "bfloat16"] | None = None
    """By default bfloat16 on a GPU and float32 on a CPU. The optimizer always works in float32."""
    seed: int = 0
    logprob_tolerance: float | None = Field(default=None, gt=0)
    """How far sampler and trainer may disagree a token, on equal weights. The default follows `dtype`."""
    text_only: bool = False
    """Of a multimodal model, load and save only the language model, where that can stand alone."""

    lora_rank: int = Field(default=0, ge=0)
    """0 trains every weight."""
    lora_alpha: float = Field(default=32.0, gt=0)
    lora_targets: tuple[str, ...] = ()
    """Names of the layers that get an adapter. By default the linear layers, without the output, routers,
    experts and towers."""

    learning_rate: float = Field(default=1e-6, gt=0)
    weight_decay: float = Field(default=0.0, ge=0)
    max_grad_norm: float = Field(default=1.0, gt=0)

    micro_batch_tokens: int | None = Field(default=None, ge=1)
    """Tokens in one forward pass, unless a sequence needs more. It changes memory and speed, not the
    gradient. By default 16,384 on a GPU and 2,048 on a CPU."""
    gradient_checkpointing: bool | None = None
    """Compute each layer again in the backward pass. By default on a GPU, and on a CPU for a pass that
    exceeds `micro_batch_tokens`."""
    parallelism: Literal["ddp", "fsdp"] = "ddp"
    """Under several processes, whether each holds the whole model or a shard of it."""

    @property
    def needs_reference(self) -> bool:
        """Whether the loss compares with the starting weights."""
        return self.kl_coef > 0

    def dtype_on(self, device_type: str) -> str:
        return self.dtype or ("float32" if device_type == "cpu" else "bfloat16")

    def micro_batch_tokens_on(self, device_type: str) -> int:
        return self.micro_batch_tokens or (2048 if device_type == "cpu" else 16384)

    def checkpoints_on(self, device_type: str, tokens: int) -> bool:
        """Whether a forward pass over so many tokens keeps only each layer's input."""
        if self.gradient_checkpointing is not None:
            return self.gradient_checkpointing
        return device_type != "cpu" or tokens > self.micro_batch_tokens_on(device_type)
