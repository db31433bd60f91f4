"""Defines the trainer's settings, its presets, and the table of training methods."""

import os
from collections.abc import Mapping
from enum import Enum, auto
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Field, JsonValue, field_validator, model_validator

from repairgym.agents.config import OPERATIONAL, EpisodeConfig, secrets_in
from repairgym.errors import InputError, require_extra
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
    "gspo": _GRPO | {"objective": "gspo", "clip_low": 3e-4, "clip_high": 4e-4, "kl_coef": 0.0},
    "cispo": _GRPO | {"objective": "cispo", "kl_coef": 0.0, "normalization": "token"},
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
    *("logprob_tolerance", "wandb_project", "sampler", "vllm_gpus", "vllm_options"),
)
"""Settings in which a resumed run may differ."""

# Learning rates without and with LoRA. The small ones are for the losses on a ratio of probabilities.
_SMALL_RATES, _USUAL_RATES = (1e-6, 1e-5), (1e-5, 1e-4)
_RESHAPE_SAMPLING = (
    *("top_p", "top_k", "min_p", "logit_bias", "min_tokens", "allowed_token_ids", "bad_words"),
    *("structured_outputs", "response_format", "use_beam_search", "logits_processors"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)
_OWN_VLLM_OPTIONS = ("host", "port", "uds", "dtype", "logprobs_mode", "served_model_name", "tokenizer")

_Share = Annotated[float, Field(ge=0, le=1)]


class ModelKind(Enum):
    POLICY = auto()
    JUDGE = auto()
    VALUE = auto()


class Method(NamedTuple):
    """What sets one training method apart. The losses are in `losses` and `offline.methods`."""

    result: ModelKind = ModelKind.POLICY
    unit: Literal["episode", "pair", "step"] = "episode"
    """What one example is, and so what `episodes_per_step` counts."""
    is_online: bool = False
    """It plays tasks, where the other methods read recorded episodes."""
    is_imitation: bool = False
    """It needs no verdicts, except to choose its episodes."""
    takes_bare_tokens: bool = False
    """It can learn from token ids that come without their messages."""
    needs_reference: bool = False
    has_critic: bool = False
    """A value model is trained before the policy."""
    has_joint_value_model: bool = False
    """A value model is trained together with the policy."""
    defaults: Mapping[str, Any] = {}


METHODS = {
    "grpo": Method(is_online=True, defaults={"steps": 100}),
    "sft": Method(is_imitation=True, takes_bare_tokens=True),
    "judge": Method(ModelKind.JUDGE),
    "dpo": Method(unit="pair", takes_bare_tokens=True, needs_reference=True, defaults={"beta": 0.1}),
    "direct-advantage": Method(unit="step", needs_reference=True, has_critic=True, defaults={"beta": 0.01}),
    "oreo": Method(
        needs_reference=True, has_joint_value_model=True, defaults={"beta": 0.03, "kl_coef": 0.01}
    ),
    "ppm": Method(ModelKind.VALUE, unit="pair"),
}


def _as_text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


class TrainConfig(EpisodeConfig, EngineSettings):
    """The settings of `train`. A preset and the method change defaults, never a setting that is given."""

    method: Literal["grpo", "sft", "judge", "dpo", "direct-advantage", "oreo", "ppm"] = "grpo"
    preset: Literal["deepswe", "grpo", "swe-rl", "gspo", "cispo", "intellect-2"] | None = None
    steps: int | None = Field(default=None, ge=1)
    """The total, earlier calls' steps included. By default 100 for GRPO; `epochs` decides otherwise."""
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
    """Subtracted from an episode's reward for each token that it sampled."""
    trust_logs: bool = False
    """Also learn from verdicts that rest on console output, which a patch can forge."""
    updates_per_step: int = Field(default=1, ge=1)
    """Passes over a step's episodes."""
    patience: int = Field(default=10, ge=1)
    """Stop after this many steps in a row with nothing to learn from."""

    sampler: Literal["vllm", "transformers"] | None = None
    """What samples, without a `base_url`. By default a vLLM server of the run's own, where one can run."""
    vllm_gpus: tuple[Annotated[int, Field(ge=0)], ...] = ()
    """The GPUs of that server, as torch numbers them. By default it shares the main process's."""
    vllm_options: dict[str, JsonValue] = Field(default_factory=dict)
    """Further options of `vllm serve`, such as `enforce_eager`."""
    served_model: str | None = None
    """What the server at `base_url` calls the starting model, if not by the trainer's name for it."""
    max_staleness: int = Field(default=0, ge=0)
    """How many steps behind an episode's weights may be. Above 0, sampling goes on during updates."""
    spot_check: _Share = 0.0
    """The share of episodes that are scored, replayed and graded again before they are trusted."""

    epochs: int = Field(default=1, ge=1)
    episodes_per_step: int = Field(default=8, ge=1)
    """The batch size of an offline method, in episodes, pairs or steps as its `Method.unit` says."""
    resolved_only: bool = True
    max_per_task: int | None = Field(default=None, ge=1)
    """This and `resolved_only` choose the episodes that SFT imitates."""
    min_margin: float = Field(default=0.5, ge=0)
    """The least difference between the rewards or values of a pair."""
    beta: float = Field(default=0.1, gt=0)
    """What a unit of ln(π / π_ref) is worth in reward. The default is the method's."""
    value_model: Annotated[str, BeforeValidator(_as_text)] | None = None
    """The name or path of the model that initializes the value model. By default it is `model`."""
    value_learning_rate: float = Field(default=1e-5, gt=0)
    """The learning rate of a value model that is trained beside a policy."""
    critic_steps: int | None = Field(default=None, ge=1)
    """How long the critic of direct advantage is trained. By default for one epoch."""

    held_out: Any = None
    """Tasks that are evaluated and never trained on: whatever `load_tasks` takes."""
    held_out_every: int = Field(default=10, ge=1)
    held_out_samples: int = Field(default=1, ge=1)
    held_out_temperature: float = Field(default=0.0, ge=0)

    save_every: int | None = Field(default=None, ge=1)
    """Steps between checkpoints. By default saving takes at most a tenth of the time."""
    save_episodes: bool = True
    wandb_project: str | None = Field(default=None, min_length=1)
    """Also report the metrics to this Weights & Biases project."""

    stages: tuple[dict[str, Any], ...] = ()
    """Each stage's own settings, which override the others here."""

    @field_validator("vllm_options")
    @classmethod
    def _spell_alike(cls, options: dict[str, JsonValue]) -> dict[str, JsonValue]:
        return {name.lstrip("-").replace("-", "_"): value for name, value in options.items()}

    @model_validator(mode="after")
    def _fill_in_defaults(self) -> Self:
        small, usual = (rates[bool(self.lora_rank)] for rates in (_SMALL_RATES, _USUAL_RATES))
        rate = small if self.traits.is_online or self.traits.needs_reference else usual
        defaults: dict[str, Any] = {"learning_rate": rate, "value_learning_rate": usual}
        defaults |= {**PRESETS.get(self.preset or "", {}), **self.traits.defaults}
        if self.traits.is_online and self.env.startswith("repairgym/"):  # A user's env may not take it.
            defaults["fail_fast"] = True
        # They do not count as given, so a config that is made from this one may choose another preset.
        vars(self).update({key: value for key, value in defaults.items() if key not in self.model_fields_set})
        return self

    def check(self) -> None:
        """Refuse the combinations that are not supported."""
        if self.base_url and self.plays and not self.lora_rank:
            raise InputError(
                "The server at `base_url` gets new weights only as LoRA adapters, but every weight would be "
                "trained. Set `lora_rank`, or leave out `base_url`: the run's own vLLM server takes both."
            )
        self._check_sampler()
        if self.wandb_project:
            require_extra("wandb", "`wandb_project`")
        if reshaping := [key for key in _RESHAPE_SAMPLING if key in self.extra_body]:
            raise InputError(
                f"`extra_body` sets `{reshaping[0]}`, but the loss is only right for samples from the "
                "model's whole distribution. Remove it."
            )
        if self.resolve_rates and self.resolve_rates[0] > self.resolve_rates[1]:
            raise InputError(f"`resolve_rates` is {list(self.resolve_rates)}. Give the lower bound first.")

    def _check_sampler(self) -> None:
        if self.sampler == "transformers" and self.base_url:
            raise InputError('`base_url` names a vLLM server, but `sampler` is "transformers". Remove one.')
        if self.starts_vllm and self.executor != "local":
            raise InputError(
                "Other nodes cannot reach the run's own vLLM server. Start one yourself and give its "
                "`base_url`, or leave out `executor`."
            )
        if len(set(self.vllm_gpus)) < len(self.vllm_gpus):
            raise InputError(f"`vllm_gpus` is {list(self.vllm_gpus)}. Name each GPU once.")
        if self.max_staleness and self.vllm_options.get("enable_sleep_mode"):
            raise InputError("With `max_staleness`, vLLM samples during updates. Remove `enable_sleep_mode`.")
        for name, value in self.vllm_options.items():
            if name in _OWN_VLLM_OPTIONS:
                raise InputError(f"`vllm_options` sets `{name}`, which the trainer decides. Remove it.")
            if any(secrets_in(value, name)):
                raise InputError(
                    f"`vllm_options` sets `{name}`, which would be saved with the run. Use an environment "
                    "variable, such as HF_TOKEN."
                )

    @property
    def starts_vllm(self) -> bool:
        """Whether the run samples with a vLLM server of its own."""
        is_asked_for = self.sampler == "vllm" if self.sampler else bool(self.vllm_gpus)
        return self.plays and is_asked_for and not self.base_url

    @property
    def uses_vllm(self) -> bool:
        return self.starts_vllm or bool(self.base_url)

    @property
    def traits(self) -> Method:
        return METHODS[self.method]

    @property
    def plays(self) -> bool:
        """Whether the run samples episodes, to learn from or to be evaluated."""
        return self.traits.is_online or (self.held_out is not None and self.trains_policy)

    @property
    def trains_policy(self) -> bool:
        return self.traits.result is ModelKind.POLICY

    @property
    def trains_value_model(self) -> bool:
        traits = self.traits
        return traits.result is ModelKind.VALUE or traits.has_critic or traits.has_joint_value_model

    @property
    def needs_reference(self) -> bool:
        return self.traits.needs_reference or (self.traits.is_online and self.kl_coef > 0)

    @property
    def samples_live(self) -> bool:
        """Whether the model in training plays the episodes itself, so that no weights are sent."""
        return self.executor == "local" and not (self.uses_vllm or self.max_staleness or self.spot_check)

    def learning_rate_at(self, step: int, last: int) -> float:
        if step <= self.warmup_steps:
            return self.learning_rate * step / self.warmup_steps
        left = (last + 1 - step) / (last - self.warmup_steps) if self.schedule == "linear" else 1
        return self.learning_rate * left

    def for_value_model(self) -> "TrainConfig":
        """Derive the config of a value model beside the policy: that of a `ppm`, with no reference."""
        own = {"method": "ppm", "learning_rate": self.value_learning_rate, "steps": self.critic_steps}
        return self.model_copy(update=own | {"epochs": 1, "held_out": None})

    def for_episodes(self, **changes: Any) -> EpisodeConfig:
        return EpisodeConfig(**{name: getattr(self, name) for name in EpisodeConfig.model_fields} | changes)


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str | os.PathLike) else value


_Texts = Annotated[tuple[Annotated[str, BeforeValidator(_as_text)], ...], BeforeValidator(_as_list)]


class SynthConfig(TrainConfig):
    """The settings of a `synth` stage. It plays as GRPO would with the same settings, and trains nothing."""

    source: _Texts = ()
    """The projects to put bugs into. By default they are those of the command's tasks."""
    recipe: Annotated[str, BeforeValidator(_as_text)] | None = None
    kinds: _Texts | None = None
    keep: int = Field(default=64, ge=1)
    """The stage ends once this many tasks fit."""
    max_rated: int | None = Field(default=None, ge=1)
    """It also ends once it has rated this many. By default that is ten times `keep`."""
    samples: int | None = Field(default=None, ge=2)
    """The episodes that rate one task. By default they are as many as `group_size`."""

    @property
    def wanted_rates(self) -> tuple[float, float]:
        return self.resolve_rates or (0.1, 0.9)

    @property
    def rating_episodes(self) -> int:
        return self.samples or self.group_size

    def check(self) -> None:
        super().check()
        (low, high), count = self.wanted_rates, self.rating_episodes
        if not any(low <= resolved / count <= high for resolved in range(count + 1)):
            raise InputError(
                f"No share of {count} episodes lies within `resolve_rates`, {low} to {high}. "
                "Widen those, or raise `samples`."
            )
        if "model" in (self.kinds or ()):
            raise InputError(
                "This stage has no model to write bugs. Make those with `repairgym synth --policy`, and give "
                "them as `data`."
            )
        if self.recipe and len(self.source) != 1:
            raise InputError("A `recipe` is for one project. Give exactly one `source`, or remove it.")
