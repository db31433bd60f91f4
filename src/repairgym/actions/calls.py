"""Defines a tool call, the errors of reading one, and the limits that hold in every syntax."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from repairgym.errors import RepairGymError

JSON_FORM = '<tool_call>\n{"name": "TOOL", "arguments": {"KEY": "VALUE"}}\n</tool_call>'
MARKUP_FORM = "<function=TOOL>\n<parameter=KEY>VALUE</parameter>\n</function>"
FENCE_FORM = "```bash\nCOMMAND\n```"
NATIVE_FORM = 'a function call whose arguments are one JSON object, such as {"KEY": "VALUE"}'

MAX_CHARS = 4 * 2**20
"""The longest action that is read."""
_MAX_CALLS_READ = 1000
MAX_VALUES = 2000
NO_CALL = "No tool call was found."

NAME = r"[\w.:/-]{1,100}+"
_DECORATED_NAME = re.compile(
    r"(?:functions?[./]|default_api[.:])?([\w-]++)(?::\d++)?(?: ?<\|\w++\|>.*+|</arg_value>)?", re.DOTALL
)
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class ToolCall:
    """A tool's name and its arguments, not yet validated."""

    name: str
    arguments: dict[str, Any]
    is_closed: bool = field(default=True, compare=False)
    """False if arguments may be missing: the text ends before the last tag, or keys stand beside them."""


class ActionError(RepairGymError):
    """An action holds no usable call. The message is a reply for the model."""

    def __init__(self, problem: str, form: str = JSON_FORM) -> None:
        super().__init__(problem, form)
        self.problem = problem
        self.form = form

    def __str__(self) -> str:
        return f"{self.problem} Nothing was run. Call a tool like this:\n{self.form}"


class BrokenCall(Exception):
    """A call is malformed up to `end`. It may yet prove to be a draft in a thought that the template opened.

    Where an argument is left open, all the rest may be its text, so that raises `ActionError` instead.
    """

    def __init__(self, problem: str, end: int) -> None:
        self.problem, self.end = problem, end


def format_call(name: str, arguments: Mapping[str, Any]) -> str:
    """Write one call in the canonical text syntax."""
    call = json.dumps({"name": name, "arguments": dict(arguments)}, ensure_ascii=False)
    encodable = _SURROGATE.sub(lambda match: f"\\u{ord(match[0]):04x}", call)
    return f"<tool_call>\n{encodable}\n</tool_call>"


def tool_name(written: str) -> str:
    """Strip the namespace, the call's number and the special tokens that models and servers add to a name."""
    name = _DECORATED_NAME.fullmatch(written)
    return name[1] if name else written


def check_size(text: str) -> None:
    if len(text) > MAX_CHARS:
        raise ActionError(f"The action is over {MAX_CHARS:,} characters. Do it in smaller steps.")


def check_count(calls: int) -> None:
    if calls > _MAX_CALLS_READ:
        raise ActionError(f"The action has over {_MAX_CALLS_READ:,} calls. Make a few at a time.")
