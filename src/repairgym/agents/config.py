"""Reads typed settings from TOML, a mapping or keywords, and keeps secrets out of what is saved."""

import difflib
import os
import re
import traceback
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, Self, TypeAlias
from urllib.parse import urlsplit

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_core import to_jsonable_python

from repairgym.agents.harness import Harness, load_harness
from repairgym.datasets.runs import is_served_by_chat_api, predates_chat_formats
from repairgym.errors import InputError, RepairGymError
from repairgym.files import read_toml
from repairgym.harness.harbor import Network
from repairgym.sandbox.protocol import Limits

_HIDDEN = "[hidden]"
_SECRET_NAME = re.compile(
    r"(^|[_-]|api|access)(key|token|secret|password|authorization|credentials?)$", re.IGNORECASE
)
_HALF_MASKED = re.compile(r"[\w-]{1,40}\*{3,}[\w-]*")
# Shorter ones are stand-ins, such as `none`, and hiding them would garble messages.
_SHORTEST_SECRET = 6

ConfigSource: TypeAlias = "EpisodeConfig | Mapping[str, Any] | str | os.PathLike[str] | None"

OPERATIONAL = (
    *("backend", "executor", "workers", "retries", "cache", "fail_fast"),
    *("base_url", "request_timeout", "retry_timeout", "batch_size", "kv_cache_mb"),
)
"""Settings that decide how episodes are run but not what they are, so a resumed run may change them."""
_ENV_SETTINGS = (
    *("backend", "max_steps", "command_timeout", "toolset"),
    *("reward", "system_prompt", "limits", "cache", "full_suite", "fail_fast", "network"),
)
_OUR_AGENTS_SETTINGS = (
    *("toolset", "system_prompt", "command_timeout", "compact", "max_observation_chars"),
    *("search", "spot_check"),
)
_TEXT_TOOLSETS = ("bash", "r2e-gym")
_REQUEST_FIELDS = {
    **dict.fromkeys(("model", "messages", "prompt", "tools", "stream"), ""),
    **dict.fromkeys(("max_tokens", "max_completion_tokens", "max_output_tokens"), "max_new_tokens"),
    "n": "samples",
    "temperature": "temperature",
    "seed": "seed",
}
"""Request fields that the policies fill in themselves, each with the setting that decides it."""
_ALSO_REQUEST_FIELDS = ("length_penalty",)
"""Settings whose names mean something else to a server."""


def secrets_in(value: object, name: str = "") -> Iterator[str]:
    """Yield the strings, at any depth, that stand under a name such as `api_key` or `HF_TOKEN`."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from secrets_in(item, key)
    elif isinstance(value, list):
        for item in value:
            yield from secrets_in(item, name)
    elif isinstance(value, str) and _SECRET_NAME.search(name):
        yield value


def _without_secrets(value: object, name: str = "") -> Any:
    """Copy a value with the strings that `secrets_in` would find hidden."""
    if isinstance(value, Mapping):
        return {key: _without_secrets(item, key) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_secrets(item, name) for item in value]
    return _HIDDEN if isinstance(value, str) and _SECRET_NAME.search(name) else value


def hide_secrets(text: str, secrets: Iterable[str]) -> str:
    """Hide secrets in a text, also half-masked ones, since servers quote a key that they refuse."""
    for secret in sorted(map(str.strip, secrets), key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, _HIDDEN)
    return _HALF_MASKED.sub(_HIDDEN, text)


def hide_own_secrets(text: str) -> str:
    """Hide the environment's secrets in a text, since a user's own client may quote them."""
    return hide_secrets(text, secrets_in(os.environ))


def cause_of(error: BaseException) -> str:
    """Describe an error for a saved record, without secrets. An error that is not ours gets its origin."""
    cause = f"{type(error).__name__}: {hide_own_secrets(str(error))}"
    if not isinstance(error, RepairGymError):
        origin = traceback.extract_tb(error.__traceback__)[-1]
        cause += f" (at {origin.filename}, line {origin.lineno})"
    return cause


class EpisodeConfig(BaseModel):
    """How episodes are played, in `rollout` and in `train`."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    env: str = "repairgym/Repair-v0"
    # These go to `gym.make`, which checks them. None leaves the env's default.
    backend: Any = None
    max_steps: int | None = Field(default=None, ge=1)
    command_timeout: float | None = Field(default=None, gt=0)
    toolset: Any = None
    reward: Any = None
    system_prompt: str | None = None
    limits: Limits | None = None
    cache: bool | None = None
    """Reuse the test results of a patch that was graded before."""
    full_suite: bool | None = None
    """A patch must also pass every other test that passes with the reference fix."""
    fail_fast: bool | None = None
    """Stop the hidden tests at the first failure, where the rest could not change the reward."""

    network: Network | None = None
    """The most that the agent of a Harbor task may reach: `none`, `packages` or `public`."""

    harness: Harness | None = None
    """An outside agent that plays in place of our loop: a built-in one's name, or a TOML file."""

    max_episode_tokens: int | None = Field(default=None, ge=1)
    """The most tokens sampled over all of an episode's replies."""
    episode_timeout: float | None = Field(default=None, gt=0)
    """Seconds in the policy and the tools, without queueing, reset, grading or server failures."""
    max_idle_replies: int = Field(default=5, ge=1)
    """This many replies in a row without a tool call end an episode."""

    temperature: float = Field(default=1.0, ge=0)
    max_new_tokens: int = Field(default=2048, ge=1)
    """The most tokens in one reply."""
    max_context: int = Field(default=32768, ge=2)
    """The most tokens in a whole episode. A model's own limit holds where it is lower."""
    rewrite_history: bool = False
    """Render the whole conversation anew at each turn, as the chat template would have it."""
    compact: bool | None = None
    """Near `max_context`, shorten the history and go on. By default yes, for policies that count tokens."""
    max_observation_chars: int | None = Field(default=None, ge=200)
    """Cut the middle out of a longer answer from the tools."""
    template_options: dict[str, JsonValue] | None = None
    """Variables for the chat template, such as `enable_thinking` or `reasoning_effort`."""
    dtype: Literal["float32", "bfloat16"] | None = None
    seed: int = 0
    candidates: int = Field(default=8, ge=1)
    """Repairs that `agentless:` and `s-star:` sample for one episode."""
    debug_rounds: int = Field(default=2, ge=0)
    """How often `s-star:` may revise each of them."""

    base_url: str | None = Field(default=None, repr=False)
    """The address of the server behind `openai:` or `vllm:`."""
    tool_calls: Literal["native", "text"] | None = None
    """How a model calls tools. By default natively if it can, unless the toolset has its own syntax."""
    extra_body: dict[str, JsonValue] = {}
    """Further fields for each request to a server."""
    tokenizer: str | None = None
    """The tokenizer for `vllm:`, if none can be loaded by the server's name for its model."""
    request_timeout: float = Field(default=600, gt=0)
    retry_timeout: float = Field(default=300, ge=0)
    """How long one request is repeated while the server is busy or failing."""
    batch_size: int = Field(default=32, ge=1)
    """Replies that `hf:` samples at once."""
    kv_cache_mb: int = Field(default=4096, ge=0)
    """The size of the KV caches that `hf:` keeps for episodes between their turns."""

    executor: str = "local"
    workers: int = Field(default=4, ge=1)
    retries: int = Field(default=2, ge=0)

    @field_validator("*", mode="wrap")
    @classmethod
    def _takes_no_truth_value_for_a_number(cls, value: Any, validate: Any) -> Any:
        read = validate(value)
        if isinstance(value, bool) and not isinstance(read, bool | None):
            raise ValueError("it should be a number")
        return read

    @field_validator("limits", mode="wrap")
    @classmethod
    def _name_unknown_limits(cls, value: Any, validate: Any) -> Any:
        known = list(Limits.__dataclass_fields__)
        if isinstance(value, Mapping) and (unknown := [key for key in value if key not in known]):
            raise ValueError(f"there is no limit `{unknown[0]}`; give any of {', '.join(known)}")
        if isinstance(value, Mapping) and any(isinstance(each, bool) for each in value.values()):
            raise ValueError("each limit should be a number")
        return validate(value)

    @field_validator("harness", mode="before")
    @classmethod
    def _read_harness(cls, value: Any) -> Any:
        if value is False:  # TOML has no null, and a stage may go without the harness of the others.
            return None
        return load_harness(value) if isinstance(value, str | os.PathLike) else value

    @model_validator(mode="after")
    def _leaves_the_agent_to_a_harness(self) -> Self:
        for name in _OUR_AGENTS_SETTINGS if self.harness else ():
            if getattr(self, name, None):
                raise InputError(f"`{name}` is for repairgym's own agent, and `harness` is set. Remove one.")
        return self

    @field_validator("base_url")
    @classmethod
    def _is_http(cls, url: str | None) -> str | None:
        if url is not None and public_url(url) is None:
            raise ValueError("give an address such as http://localhost:8000/v1")
        return url

    @field_validator("extra_body")
    @classmethod
    def _leaves_our_fields(cls, fields: dict[str, JsonValue]) -> dict[str, JsonValue]:
        for name, setting in _REQUEST_FIELDS.items():
            if name in fields:
                raise ValueError(f"remove `{name}`" + (f" and set `{setting}`" if setting else ""))
        # In TOML, a line added at the end of a file joins its last table, and a server would ignore it.
        for name, value in fields.items():
            if name in cls.model_fields and name not in _ALSO_REQUEST_FIELDS and not isinstance(value, dict):
                raise ValueError(f"`{name}` is a setting, so move it above [extra_body]")
        return fields

    @classmethod
    def load(cls, source: ConfigSource = None, **overrides: Any) -> Self:
        """Read settings from `source`, with `overrides` on top. An override of None is left out."""
        place = ""
        if isinstance(source, str | os.PathLike):
            place, source = f"{os.fspath(source)}: ", read_toml(source)
        elif isinstance(source, EpisodeConfig):
            source = {name: getattr(source, name) for name in source.model_fields_set}
        given = {key: value for key, value in overrides.items() if value is not None}
        try:
            return cls.model_validate({**(source or {}), **given})
        except ValidationError as error:
            problems, unknown = [], []
            for detail in error.errors():
                key = ".".join(str(part) for part in detail["loc"])
                where = "" if detail["loc"][0] in given else place
                if detail["type"] == "extra_forbidden":
                    unknown.append((where, key))
                else:
                    problems.append(where + _explain_value(key, detail))
            if unknown:
                problems.append(unknown[0][0] + cls._explain_unknown([key for _, key in unknown]))
            raise InputError(" ".join(problems)) from None

    @classmethod
    def _explain_unknown(cls, keys: Sequence[str]) -> str:
        known = f"The settings are: {', '.join(cls.model_fields)}."
        if len(keys) > 1:  # More likely another command's file than several typos.
            return f"{', '.join(f'`{key}`' for key in keys)} are not settings of this command. {known}"
        close = difflib.get_close_matches(keys[0], cls.model_fields, n=1)
        return f"`{keys[0]}` is not a setting. " + (f"Did you mean `{close[0]}`?" if close else known)

    @property
    def prefers_native_calls(self) -> bool:
        return self.tool_calls == "native" if self.tool_calls else self.toolset not in _TEXT_TOOLSETS

    def as_begun(self, manifests: Iterable[Mapping[str, Any] | None]) -> Self:
        """Keep a stored run's episodes alike, if it began before native calls and compaction existed."""
        for saved in (manifest["config"] for manifest in manifests if manifest):
            if predates_chat_formats(saved) and not is_served_by_chat_api(saved):
                return self.load(self, tool_calls=self.tool_calls or "text", compact=bool(self.compact))
        return self

    def env_arguments(self) -> dict[str, Any]:
        return {name: value for name in _ENV_SETTINGS if (value := getattr(self, name)) is not None}

    def describe(self) -> dict[str, Any]:
        """Return the settings as JSON values, without secrets, and with objects as their names."""
        described = {name: _describe(value) for name, value in self}
        return described | {
            "base_url": self.base_url and public_url(self.base_url),
            "extra_body": _without_secrets(self.extra_body),
            "harness": _without_secrets(described["harness"]),
        }


class RolloutConfig(EpisodeConfig):
    samples: int = Field(default=1, ge=1)
    """Episodes for each task."""
    search: Any = None
    """`best-of-n`, `beam`, `mcts`, or a strategy of your own. Each episode is then one search's choice."""
    verifier: Any = None
    """What guides the search and makes its choice."""
    search_budget: int | None = Field(default=None, ge=1)
    """The most replies that one search asks of the policy. By default `search_width` times `max_steps`."""
    search_width: int = Field(default=4, ge=1)
    """Replies that a search samples at once."""

    def describe(self) -> dict[str, Any]:
        verifier = self.verifier
        if verifier is not None and not isinstance(verifier, str):
            name = "" if isinstance(verifier, type) else getattr(verifier, "name", "")
            verifier = name or qualified_name(verifier)
        return EpisodeConfig.describe(self.model_copy(update={"verifier": verifier}))


def qualified_name(value: object) -> str:
    """Name a function, a class or an object's class as `python:module:name`."""
    named: Any = value if hasattr(value, "__qualname__") else type(value)
    return f"python:{named.__module__}:{named.__qualname__}"


def public_url(url: str) -> str | None:
    """Strip a URL of the parts that may hold a secret, or return None if it is no HTTP address."""
    try:
        parts = urlsplit(url.strip())
        is_http = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        return None
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}" if is_http else None


def _explain_value(key: str, detail: Mapping[str, Any]) -> str:
    cause = detail["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    # These may hold a secret.
    value = (
        "not usable"
        if key.partition(".")[0] in ("base_url", "extra_body", "harness")
        else repr(detail["input"])
    )
    return f"`{key}` is {value}: {cause}."


def _describe(value: object) -> Any:
    if isinstance(value, list | tuple):
        return [_describe(item) for item in value]
    # A reward or a tool may be a dataclass, whose fields may hold a key.
    return qualified_name(value) if callable(value) else to_jsonable_python(value, fallback=qualified_name)
