"""The trainer's settings."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from repairgym.agents.config import OPERATIONAL, EpisodeConfig
from repairgym.errors import InputError
from repairgym.rl.engine.settings import EngineSettings

_GRPO = {
    "advantage": "standardized",
    "clip_high": 0.2,
    "kl_coef": 0.04,
    "normalization": "episode",
    "mask_truncated": False,
    "reward": {"resolved": 1.0},
}
PRESETS: dict[str, dict[str, Any]] = {
    "deepswe": {"reward": {"resolved": 1.0}},
    "grpo": _GRPO,
    "swe-rl": _GRPO | {"env": "repairgym/Patch-v0", "reward": {"similarity": 1.0}},
    "intellect-2": _GRPO
    | {
        "max_ratio": 4.0,
        "kl_coef": 0.0,
        "normalization": "token",
        "max_staleness": 2,
        "solve_rates": (0.1, 0.9),
    },
}
"""Where each recipe departs from the defaults."""

CPU_SIZES = {
    "tasks_per_step": 1,
    "group_size": 4,
    "resample_rounds": 0,
    "max_new_tokens": 64,
    "max_idle_replies": 2,
    "batch_size": 1,
}
"""Without a GPU these replace the defaults, at which one step would take hours. Sampling one reply at a time
costs little at these sizes, and gives the same bits in every run."""

MAY_CHANGE = (
    *OPERATIONAL,
    *("steps", "epochs", "micro_batch_tokens", "gradient_checkpointing", "parallelism", "spot_check"),
    *("save_every", "save_episodes", "eval_every", "patience", "trust_logs", "served_model"),
)
"""Settings in which a resumed run may differ."""

_GRPO_STEPS = 100
_LEARNING_RATES = {"grpo": 1e-6, "sft": 1e-5}
_LORA_LEARNING_RATES = {"grpo": 1e-5, "sft": 1e-4}
_RESHAPE_SAMPLING = (
    *("top_p", "top_k", "min_p", "logit_bias", "min_tokens", "allowed_token_ids", "bad_words"),
    *("structured_outputs", "response_format", "use_beam_search", "logits_processors"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)

_Share = Annotated[float, Field(ge=0, le=1)]


class TrainConfig(EpisodeConfig, EngineSettings):
    """A preset and the method change the defaults, never a setting that is given."""

    method: Literal["grpo", "sft"] = "grpo"
    preset: Literal["deepswe", "grpo", "swe-rl", "intellect-2"] | None = None
    steps: int | None = Field(default=None, ge=1)
    """How many the folder holds in the end. By default 100 for GRPO, and `epochs` for SFT."""
    warmup_steps: int = Field(default=0, ge=0)
    schedule: Literal["constant", "linear"] = "constant"
    """`linear` lowers the learning rate toward 0 at the last step."""

    tasks_per_step: int = Field(default=8, ge=1)
    group_size: int = Field(default=8, ge=2)
    """Episodes for each task."""
    temperature: float = Field(default=1.0, gt=0)
    resample_rounds: int = Field(default=2, ge=0)
    """How often a step plays further tasks in place of its flat groups."""
    solve_rates: tuple[_Share, _Share] | None = None
    """Tasks that are solved less or more often than this are set aside for a while."""
    mask_truncated: bool = True
    """Put no loss on episodes that a limit cut short. Their rewards still count in the group's baseline."""
    length_penalty: float = Field(default=0.0, ge=0)
    """Taken from an episode's reward for each token that it sampled."""
    trust_logs: bool = False
    """Also learn from verdicts that rest on console output, which a patch can forge."""
    updates_per_step: int = Field(default=1, ge=1)
    """Passes over a step's episodes."""
    patience: int = Field(default=10, ge=1)
    """Stop after this many steps in a row with nothing to learn from."""

    served_model: str | None = None
    """What the server at `base_url` calls the starting model, if not by the trainer's name for it."""
    max_staleness: int = Field(default=0, ge=0)
    """How many steps behind an episode's weights may be. Above 0, sampling goes on during updates."""
    spot_check: _Share = 0.0
    """The share of episodes that are scored, replayed and graded again before they are trusted."""

    epochs: int = Field(default=1, ge=1)
    episodes_per_step: int = Field(default=8, ge=1)
    resolved_only: bool = True
    max_per_task: int | None = Field(default=None, ge=1)
    """These four are SFT's."""

    held_out: Any = None
    """Tasks that are evaluated and never trained on: whatever `load_tasks` takes."""
    eval_every: int = Field(default=10, ge=1)
    eval_samples: int = Field(default=1, ge=1)
    eval_temperature: float = Field(default=0.0, ge=0)

    save_every: int | None = Field(default=None, ge=1)
    """By default as often as keeps saving under a tenth of the time."""
    save_episodes: bool = True

    stages: tuple[dict[str, Any], ...] = ()
    """A recipe: each stage's own settings, over the others here."""

    @model_validator(mode="after")
    def _fill_in_defaults(self) -> Self:
        rate = (_LORA_LEARNING_RATES if self.lora_rank else _LEARNING_RATES)[self.method]
        defaults = {"learning_rate": rate, **PRESETS.get(self.preset or "", {})}
        if self.method == "grpo":
            defaults["steps"] = _GRPO_STEPS
        # They do not count as given, so a config that is made from this one may choose another preset.
        vars(self).update({key: value for key, value in defaults.items() if key not in self.model_fields_set})
        return self

    def check(self) -> None:
        """Refuse the combinations that are not supported."""
        if self.base_url and self.plays and not self.lora_rank:
            raise InputError(
                "A vLLM server gets new weights only as LoRA adapters, but every weight would be trained. "
                "Set `lora_rank`, or leave out `base_url` to sample with transformers."
            )
        if self.tool_calls == "native":
            raise InputError(
                "Training works on token ids, and native tool calls have none. Leave out `tool_calls`."
            )
        if reshaping := [key for key in _RESHAPE_SAMPLING if key in self.extra_body]:
            raise InputError(
                f"`extra_body` sets `{reshaping[0]}`, but the loss is only right for samples from the "
                "model's whole distribution. Remove it."
            )
        if self.solve_rates and self.solve_rates[0] > self.solve_rates[1]:
            raise InputError(f"`solve_rates` is {list(self.solve_rates)}. Give the lower bound first.")

    @property
    def plays(self) -> bool:
        """The run samples episodes, to learn from or to be evaluated."""
        return self.method == "grpo" or self.held_out is not None

    @property
    def samples_live(self) -> bool:
        """The model in training plays the episodes itself, so no weights are sent anywhere."""
        return self.executor == "local" and not (self.base_url or self.max_staleness or self.spot_check)

    def learning_rate_at(self, step: int, last: int) -> float:
        if step <= self.warmup_steps:
            return self.learning_rate * step / self.warmup_steps
        left = (last + 1 - step) / (last - self.warmup_steps) if self.schedule == "linear" else 1
        return self.learning_rate * left

    def for_episodes(self, **changes: Any) -> EpisodeConfig:
        return EpisodeConfig(**{name: getattr(self, name) for name in EpisodeConfig.model_fields} | changes)
