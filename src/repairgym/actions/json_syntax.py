"""Reads calls that are written as JSON, and turns decoded data of any syntax into calls."""

import json
import re
from collections.abc import Mapping
from typing import Any

from repairgym.actions.calls import (
    NO_CALL,
    ActionError,
    BrokenCall,
    ToolCall,
    check_count,
    check_size,
    tool_name,
)

ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_CALL_KEYS = {*ARGUMENT_KEYS, "name", "id", "type", "tool_name", "tool_call_id"}
_MORE_ARGUMENTS = re.compile(r'[\s}]*+,\s*+"\w++"\s*+:')
_SPACE = re.compile(r"\s*+")
DECODER = json.JSONDecoder(strict=False)


def decode_json(text: str, start: int) -> tuple[Any, int]:
    try:
        return DECODER.raw_decode(text, start := end_of(_SPACE, text, start))
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        near = text[max(start, error.pos - 20) : error.pos + 20]
        problem = f"The call is not valid JSON: {cause} near {near!r}."
        if cause == "Unterminated string":
            raise ActionError(problem) from None
        raise BrokenCall(problem, error.pos) from None
    except (ValueError, RecursionError):
        raise ActionError("The call's JSON is nested too deeply or holds too long a number.") from None


def decode_tagged_json(text: str, start: int) -> tuple[Any, int]:
    data, end = decode_json(text, start)
    if _MORE_ARGUMENTS.match(text, end):
        raise BrokenCall("The call's JSON is closed before its last arguments.", end)
    return data, end


def calls_from_data(data: object) -> list[ToolCall]:
    items = data if isinstance(data, list) else [data]
    check_count(len(items))
    return [_call_from_data(item) for item in items]


def _call_from_data(data: object) -> ToolCall:
    if not isinstance(data, Mapping):
        raise ActionError(NO_CALL)
    call = data["function"] if isinstance(data.get("function"), Mapping) else data
    match list(call.items()):
        case [(str(key), dict(value))] if key not in (*ARGUMENT_KEYS, "name"):  # Apertus
            call = {"name": key, "arguments": value}
    name = call.get("name", call.get("tool_name"))
    if not isinstance(name, str):
        raise ActionError('The call has no "name".')
    given = [call[key] for key in ARGUMENT_KEYS if key in call]
    if not given and set(call) - {"name", "id", "type"}:
        raise ActionError('The call has no "arguments".')
    arguments = given[0] if given else None
    if isinstance(arguments, str):
        check_size(arguments)
        try:
            arguments = DECODER.decode(arguments.strip() or "{}")
        except (ValueError, RecursionError):
            raise ActionError('The call\'s "arguments" are not valid JSON.') from None
    if arguments is None:
        arguments = {}
    if not isinstance(arguments, Mapping) or not all(isinstance(key, str) for key in arguments):
        raise ActionError('The call\'s "arguments" are not a JSON object.')
    return ToolCall(tool_name(name), dict(arguments), is_closed=set(call) <= _CALL_KEYS)


def is_meant_as_call(data: object, *, starts_line: bool) -> bool:
    """Tell an untagged call from JSON that prose merely quotes."""
    first = data[0] if isinstance(data, list) else data
    if not isinstance(first, dict):
        return False
    if isinstance(first.get("function"), dict):
        return "name" in first["function"]
    if "arguments" in first or "parameters" in first:
        return "name" in first or "tool_name" in first
    has_only_arguments = all(key == "name" or isinstance(first[key], dict) for key in first)
    return starts_line and "name" in first and set(first) <= {"name", *ARGUMENT_KEYS} and has_only_arguments


def end_of(optional: re.Pattern[str], text: str, start: int) -> int:
    found = optional.match(text, start)
    return found.end() if found else start
