"""The trainer's settings."""

from typing import Literal

from pydantic import Field

from repairgym.agents.config import EpisodeConfig

Advantage = Literal["leave_one_out", "standardized"]

CPU_SIZES = {"tasks_per_step": 1, "group_size": 4, "max_new_tokens": 64, "max_idle_replies": 2}
"""Without a GPU these replace the defaults, at which one step would take hours."""


class TrainConfig(EpisodeConfig):
    """The default loss is DeepSWE's."""

    method: Literal["grpo"] = "grpo"
    steps: int = Field(default=100, ge=1)
    tasks_per_step: int = Field(default=8, ge=1)
    group_size: int = Field(default=8, ge=2)
    """Episodes for each task."""
    temperature: float = Field(default=1.0, gt=0)

    advantage: Advantage = "leave_one_out"
    clip_low: float = Field(default=0.2, gt=0, lt=1)
    clip_high: float = Field(default=0.28, gt=0)
    mask_truncated: bool = True
    """Put no loss on episodes that a limit cut short. Their rewards still count in the group's baseline."""
    length_penalty: float = Field(default=0.0, ge=0)
    """Taken from an episode's reward for each token that it sampled."""
    trust_logs: bool = False
    """Also learn from verdicts that rest on console output, which a patch can forge."""

    learning_rate: float = Field(default=1e-6, gt=0)
    max_grad_norm: float = Field(default=1.0, gt=0)
    updates_per_step: int = Field(default=1, ge=1)
    """Passes over a step's episodes. Clipping acts from the second on."""
    micro_batch_size: int = Field(default=1, ge=1)
    """Token sequences in one forward pass. It changes memory and speed, not the gradient."""

    save_every: int = Field(default=1, ge=1)
    patience: int = Field(default=10, ge=1)
    """Stop after this many steps in a row with nothing to learn from."""
