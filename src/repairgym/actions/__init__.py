"""Parses what a model wrote into tool calls, in the syntaxes of the open model families.

The text is read once from left to right, and a call is consumed whole, so syntax inside its arguments is only
text. One broken call fails the whole action, since the calls after it may depend on it. Where markup can be
read in two ways that do different things, it is refused.
"""

from repairgym.actions.calls import (
    FENCE_FORM,
    JSON_FORM,
    MARKUP_FORM,
    MAX_CHARS,
    NATIVE_FORM,
    ActionError,
    ToolCall,
    format_call,
    tool_name,
)
from repairgym.actions.scanner import is_unsafe_if_cut_off, parse_action, read_calls

__all__ = [
    "FENCE_FORM",
    "JSON_FORM",
    "MARKUP_FORM",
    "MAX_CHARS",
    "NATIVE_FORM",
    "ActionError",
    "ToolCall",
    "format_call",
    "is_unsafe_if_cut_off",
    "parse_action",
    "read_calls",
    "tool_name",
]
