"""The trainer's settings."""

import os
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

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
        "resolve_rates": (0.1, 0.9),
    },
}
"""Where each preset departs from the defaults."""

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
    *("save_every", "save_episodes", "held_out_every", "patience", "trust_logs", "served_model"),
)
"""Settings in which a resumed run may differ."""

_GRPO_STEPS = 100
# For every weight, and for LoRA. The small ones are for the losses on a ratio of probabilities.
_SMALL_RATES, _USUAL_RATES = (1e-6, 1e-5), (1e-5, 1e-4)
_METHOD_DEFAULTS: dict[str, dict[str, Any]] = {
    "grpo": {"steps": _GRPO_STEPS},
    "dpo": {"beta": 0.1},
    "direct-advantage": {"beta": 0.01},
    "oreo": {"beta": 0.03, "kl_coef": 0.01},
}
_RESHAPE_SAMPLING = (
    *("top_p", "top_k", "min_p", "logit_bias", "min_tokens", "allowed_token_ids", "bad_words"),
    *("structured_outputs", "response_format", "use_beam_search", "logits_processors"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)

_Share = Annotated[float, Field(ge=0, le=1)]


def _as_text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


class TrainConfig(EpisodeConfig, EngineSettings):
    """A preset and the method change the defaults, never a setting that is given."""

    method: Literal["grpo", "sft", "judge", "dpo", "direct-advantage", "oreo", "ppm"] = "grpo"
    preset: Literal["deepswe", "grpo", "swe-rl", "intellect-2"] | None = None
    steps: int | None = Field(default=None, ge=1)
    """How many the folder holds in the end. By default 100 for GRPO, and otherwise `epochs`."""
    warmup_steps: int = Field(default=0, ge=0)
    schedule: Literal["constant", "linear"] = "constant"
    """`linear` lowers the learning rate toward 0 at the last step."""

    tasks_per_step: int = Field(default=8, ge=1)
    group_size: int = Field(default=8, ge=2)
    """Episodes for each task."""
    temperature: float = Field(default=1.0, gt=0)
    resample_rounds: int = Field(default=2, ge=0)
    """How often a step plays further tasks in place of its flat groups."""
    resolve_rates: tuple[_Share, _Share] | None = None
    """Tasks that are resolved less or more often than this are set aside for a while."""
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
    """Or pairs, or steps: what the method learns from."""
    resolved_only: bool = True
    max_per_task: int | None = Field(default=None, ge=1)
    """These two are SFT's."""
    min_margin: float = Field(default=0.5, ge=0)
    """By which the rewards or values of a pair must differ."""
    beta: float = Field(default=0.1, gt=0)
    """What a unit of ln(π / π_ref) is worth in reward. The default is the method's."""
    value_model: Annotated[str, BeforeValidator(_as_text)] | None = None
    """What the value model starts from. By default the model that is given."""
    value_learning_rate: float = Field(default=1e-5, gt=0)
    """Of a value model that is trained beside a policy."""
    critic_steps: int | None = Field(default=None, ge=1)
    """For the critic of direct advantage. By default one epoch."""

    held_out: Any = None
    """Tasks that are evaluated and never trained on: whatever `load_tasks` takes."""
    held_out_every: int = Field(default=10, ge=1)
    held_out_samples: int = Field(default=1, ge=1)
    held_out_temperature: float = Field(default=0.0, ge=0)

    save_every: int | None = Field(default=None, ge=1)
    """By default as often as keeps saving under a tenth of the time."""
    save_episodes: bool = True

    stages: tuple[dict[str, Any], ...] = ()
    """Each stage's own settings, over the others here."""

    @model_validator(mode="after")
    def _fill_in_defaults(self) -> Self:
        small, usual = (rates[bool(self.lora_rank)] for rates in (_SMALL_RATES, _USUAL_RATES))
        defaults: dict[str, Any] = {"learning_rate": small if self.method in _METHOD_DEFAULTS else usual}
        defaults |= {"value_learning_rate": usual, **PRESETS.get(self.preset or "", {})}
        defaults |= _METHOD_DEFAULTS.get(self.method, {})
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
        if self.resolve_rates and self.resolve_rates[0] > self.resolve_rates[1]:
            raise InputError(f"`resolve_rates` is {list(self.resolve_rates)}. Give the lower bound first.")

    @property
    def plays(self) -> bool:
        """The run samples episodes, to learn from or to be evaluated."""
        return self.method == "grpo" or (self.held_out is not None and self.trains_policy)

    @property
    def trains_policy(self) -> bool:
        return self.method not in ("judge", "ppm")

    @property
    def trains_value_model(self) -> bool:
        return self.method in ("direct-advantage", "oreo", "ppm")

    @property
    def needs_reference(self) -> bool:
        return self.method in ("dpo", "direct-advantage", "oreo") or (
            self.method == "grpo" and self.kl_coef > 0
        )

    @property
    def samples_live(self) -> bool:
        """The model in training plays the episodes itself, so no weights are sent anywhere."""
        return self.executor == "local" and not (self.base_url or self.max_staleness or self.spot_check)

    def learning_rate_at(self, step: int, last: int) -> float:
        if step <= self.warmup_steps:
            return self.learning_rate * step / self.warmup_steps
        left = (last + 1 - step) / (last - self.warmup_steps) if self.schedule == "linear" else 1
        return self.learning_rate * left

    def for_value_model(self) -> "TrainConfig":
        """For one that is trained beside the policy. It is set up as a `ppm` is, with no reference."""
        own = {
            "method": "ppm",
            "learning_rate": self.value_learning_rate,
            "steps": self.critic_steps,
            "epochs": 1,
        }
        return self.model_copy(update=own | {"held_out": None})

    def for_episodes(self, **changes: Any) -> EpisodeConfig:
        return EpisodeConfig(**{name: getattr(self, name) for name in EpisodeConfig.model_fields} | changes)
