"""What a training step reports."""

from pydantic import BaseModel, ConfigDict


class StepMetrics(BaseModel):
    """One row of `metrics.jsonl`."""

    model_config = ConfigDict(frozen=True, extra="allow")

    step: int
    """From 1."""
    updated: bool
    """False where no episode had anything to teach. The weights then stay as they were."""
    loss: float
    grad_norm: float
    """Before clipping."""
    logprob_gap: float | None
    """The mean difference between sampler and trainer, over the trained tokens."""

    reward: float | None
    """The mean over graded episodes, before any length penalty."""
    reward_terms: dict[str, float]
    solve_rate: float | None

    episodes: int
    errors: int
    truncated: int
    groups: int
    flat_groups: int
    """Groups whose rewards were all equal, or with fewer than two graded episodes."""
    sampled_tokens: int
    trained_tokens: int

    rollout_seconds: float
    update_seconds: float
