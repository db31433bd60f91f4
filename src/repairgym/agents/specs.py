"""Turns a SPEC, a class or a function into a policy."""

import functools
import importlib
import os
import sys
from collections.abc import Awaitable, Sequence
from typing import Protocol, TypeAlias, TypeVar

from repairgym.agents.config import EpisodeConfig, qualified_name
from repairgym.agents.policy import Episode, Policy, PolicyFunction, Reply
from repairgym.agents.reference import ReferencePolicy
from repairgym.errors import InputError, require_extra
from repairgym.task import Task

PolicySource: TypeAlias = str | Policy | type[Policy] | PolicyFunction


class _HasName(Protocol):
    name: str


_Named = TypeVar("_Named", bound=_HasName)


def load_policy(source: PolicySource, tasks: Sequence[Task], config: EpisodeConfig) -> Policy:
    if not isinstance(source, str):
        return _as_policy(source, qualified_name(source))
    match source.split(":", 1):
        case ["reference"]:
            return ReferencePolicy(tasks, config.backend or "auto")
        case ["demonstration"]:
            from repairgym.agents.demonstrations.policy import DemonstrationPolicy

            return DemonstrationPolicy(tasks, config)
        case ["hf", model] if model:
            require_extra("train", f"The policy {source}")
            from repairgym.agents.hf import HFPolicy
            from repairgym.agents.models import load_model

            return HFPolicy(*load_model(model, config.dtype), config, name=source)
        case ["vllm", model] if model:
            require_extra("train", f"The policy {source}")
            from repairgym.agents.vllm import VLLMPolicy

            return VLLMPolicy(model, config)
        case ["openai", model] if model:
            from repairgym.agents.openai import OpenAIPolicy

            return OpenAIPolicy(model, config)
        case ["python", target]:
            return _as_policy(import_object(target), source)
    raise InputError(
        f"There is no policy {source!r}. "
        "Give reference, demonstration, hf:MODEL, vllm:MODEL, openai:MODEL or python:module:object. "
        "For a rollout by a pipeline, put agentless: or s-star: before a model."
    )


class _FunctionPolicy(Policy):
    def __init__(self, function: PolicyFunction, name: str) -> None:
        self._function = function
        self.name = name

    def act(self, episode: Episode) -> str | Reply | Awaitable[str | Reply]:
        return self._function(episode)


def named_instance(source: object, kind: type[_Named], method: str, name: str) -> _Named | None:
    """Return `source` as an instance of `kind`, or None if it is neither one nor a subclass.

    An instance that has no name gets `name`.
    """
    if isinstance(source, type) and issubclass(source, kind):
        try:
            source = source()
        except TypeError as error:
            raise InputError(
                f"{name} cannot be made: {error}. Give an instance that defines `{method}`."
            ) from error
    if not isinstance(source, kind):
        return None
    if not source.name:
        object.__setattr__(source, "name", name)  # It may be a frozen dataclass.
    return source


def _as_policy(source: object, name: str) -> Policy:
    if (policy := named_instance(source, Policy, "act", name)) is not None:  # type: ignore[type-abstract]
        return policy
    if callable(source) and not isinstance(source, type):
        return _FunctionPolicy(source, name)
    raise InputError(f"{name} is not a policy. Give a repairgym.Policy, or a function of the episode.")


def import_object(target: str) -> object:
    module, _, attribute = target.partition(":")
    if not (module and attribute):
        raise InputError(
            f"python:{target} is incomplete. Write python:module:object, as in python:agent:act."
        )
    # An installed command, unlike `python -m`, does not look in the current folder.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return functools.reduce(getattr, attribute.split("."), importlib.import_module(module))
    except Exception as error:
        raise InputError(
            f"python:{target} cannot be loaded ({type(error).__name__}: {error}). "
            "Name an object in a module that imports from the current folder or PYTHONPATH."
        ) from error
