"""Describes a set of tools to the model, and runs the model's actions with them."""

import copy
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, Literal, NamedTuple

from repairgym.actions import (
    FENCE_FORM,
    JSON_FORM,
    MARKUP_FORM,
    NATIVE_FORM,
    ActionError,
    ToolCall,
    parse_action,
)
from repairgym.conversation import SHELL_INSTRUCTIONS, labelled_answer, native_instructions, text_instructions
from repairgym.envs.tools import default, r2e_gym
from repairgym.envs.tools.files import cut_middle
from repairgym.envs.tools.tool import Tool, ToolError, ToolFunction, Workspace
from repairgym.errors import InputError
from repairgym.sandbox.protocol import REPO_ROOT

MAX_OBSERVATION_CHARS = 100_000
MAX_CALLS = 16
"""The most calls of one action that are run."""

ToolsetSpec = str | Sequence[str | ToolFunction]

# Where names clash, the default set's tool wins.
_BUILT_IN = {function.__name__: function for function in (*r2e_gym.TOOLS, *default.TOOLS, default.trace)}
_BUILT_IN["persistent_bash"] = default.persistent_bash
_SURROGATE = re.compile("[\ud800-\udfff]")
_JOB = (
    f"You are fixing an issue in the repository at {REPO_ROOT}. Find the cause, change the source code, "
    "and check your change. There is no network. Hidden tests will judge the result."
)

_built_in_tool = cache(Tool)


class ActionResult(NamedTuple):
    """The result of one action, which may hold several tool calls."""

    observation: str
    stop_reason: Literal["submit", "max_steps", "crash"] | None = None
    """Why the action ended the episode, if it did."""
    failed: bool = False
    """The action held no call, or a tool refused one. A command's exit code plays no part."""
    call_replies: tuple[str, ...] = ()
    """The observation split by call, for the calls that ran."""


class Toolset:
    """A set of tools with its system prompt. It holds no episode's state, so environments share it."""

    def __init__(
        self,
        tools: Sequence[Tool],
        *,
        form: str,
        instructions: str,
        translate: Callable[[ToolCall], ToolCall] = lambda call: call,
    ) -> None:
        self._tools = {tool.name: tool for tool in tools}
        self._form = form
        self._translate = translate
        self.instructions = instructions
        self.system_prompt = f"{_JOB}\n\n{instructions}"

    @property
    def schemas(self) -> list[dict[str, Any]]:
        """A fresh copy of the tools' OpenAI function schemas."""
        return [copy.deepcopy(tool.schema) for tool in self._tools.values()]

    def for_native_calls(self) -> "Toolset":
        """Return the same tools with a prompt that teaches no text syntax."""
        instructions = native_instructions(self.schemas)
        tools = list(self._tools.values())
        return Toolset(tools, form=NATIVE_FORM, instructions=instructions, translate=self._translate)

    def act(self, action: str | Mapping[str, Any], workspace: Workspace) -> ActionResult:
        """Run an action's calls in order, up to a submit.

        The agent's mistakes become replies. A sandbox's failure, or a bug in a tool, is raised.
        """
        try:
            calls = [self._translate(call) for call in parse_action(action)]
        except ActionError as error:
            return ActionResult(_encodable(str(ActionError(error.problem, self._form))), failed=True)
        replies, labelled, failed = [], [], False
        for number, call in enumerate(calls[:MAX_CALLS], 1):
            try:
                reply = self._run(call, workspace)
            except ToolError as error:
                reply, failed = f"Error: {error}", True
            replies.append(reply := _encodable(reply))
            labelled.append(reply if len(calls) == 1 else labelled_answer(number, call.name, reply))
            if workspace.submitted:
                break
        if len(calls) > MAX_CALLS and not workspace.submitted:
            labelled.append(f"[Only the first {MAX_CALLS} of {len(calls)} calls were run.]")
        observation = _encodable("\n\n".join(fit_together(labelled)))
        return ActionResult(
            observation, "submit" if workspace.submitted else None, failed, tuple(fit_together(replies))
        )

    def _run(self, call: ToolCall, workspace: Workspace) -> str:
        if (tool := self._tools.get(call.name)) is None:
            raise ToolError(
                f"There is no tool {call.name[:64]!r}. The tools are {', '.join(self._tools)}. "
                f"Call one like this:\n{self._form}"
            )
        try:
            return tool.run(call.arguments, workspace)
        except OSError as error:
            subject = error.filename or call.arguments.get("path") or call.name
            raise ToolError(f"{str(subject)[:200]}: {error.strerror or error}") from error


def make_toolset(spec: ToolsetSpec) -> Toolset:
    """Return the toolset with this name, or build one from typed functions and built-in tools' names.

    `submit` is added to a list that lacks it.
    """
    if isinstance(spec, str):
        return _named_toolset(spec)
    if not isinstance(spec, Sequence):
        raise InputError(f"toolset is {spec!r}. Give a toolset's name, or a list of functions and names.")
    tools = [_tool_for(entry) for entry in spec]
    if _tool_for("submit") not in tools:
        tools.append(_tool_for("submit"))
    names = [tool.name for tool in tools]
    for name in names:
        if names.count(name) > 1:
            raise InputError(f"The toolset has two tools named {name!r}. Rename or remove one.")
    return Toolset(tools, form=JSON_FORM, instructions=text_instructions([tool.schema for tool in tools]))


@cache
def _named_toolset(name: str) -> Toolset:
    if name == "default":
        return make_toolset(default.TOOLS)
    if name == "default+trace":
        return make_toolset([*default.TOOLS, default.trace])
    if name == "persistent":
        return make_toolset([default.persistent_bash if x is default.bash else x for x in default.TOOLS])
    if name == "bash":
        tools = [_tool_for("bash"), _tool_for("submit")]
        return Toolset(tools, form=FENCE_FORM, instructions=SHELL_INSTRUCTIONS)
    if name == "r2e-gym":
        tools = [_tool_for(function) for function in r2e_gym.TOOLS]
        instructions = text_instructions([tool.schema for tool in tools], MARKUP_FORM)
        return Toolset(tools, form=MARKUP_FORM, instructions=instructions, translate=r2e_gym.translate)
    raise InputError(
        f"There is no toolset {name!r}. "
        "Use 'default', 'default+trace', 'persistent', 'bash', 'r2e-gym', or a list of functions and names."
    )


def _tool_for(entry: str | ToolFunction) -> Tool:
    if isinstance(entry, str):
        if entry not in _BUILT_IN:
            raise InputError(f"There is no built-in tool {entry!r}. Use {', '.join(sorted(_BUILT_IN))}.")
        return _built_in_tool(_BUILT_IN[entry])
    return _built_in_tool(entry) if entry in _BUILT_IN.values() else Tool(entry)


def fit_together(replies: list[str], most_chars: int = MAX_OBSERVATION_CHARS) -> list[str]:
    """Cut replies to fit one observation. Short ones stay whole, and long ones share what is left."""
    chars_left = most_chars - 2 * (len(replies) - 1)
    fitted = list(replies)
    for done, index in enumerate(sorted(range(len(replies)), key=lambda index: len(replies[index]))):
        fitted[index] = cut_middle(replies[index], max(100, chars_left // (len(replies) - done)))
        chars_left -= len(fitted[index])
    return fitted


def _encodable(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        return _SURROGATE.sub("\ufffd", text)
    return text
