"""OpenAI-style tool calls: as an action for the env, and as messages that a server accepts back."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from repairgym.envs.actions import format_call
from repairgym.trajectory import Message

NOT_RUN = "This call was not run."
_DEEPEST = 64
_UNFIT_IN_NAME = re.compile(r"[^A-Za-z0-9_-]")


def as_action(calls: Sequence[Mapping[str, Any]]) -> str:
    """Malformed arguments stay as they came, so that the env says what is wrong with them."""
    texts = []
    for call in calls:
        name, arguments = _name(call), _arguments(call)
        if isinstance(arguments, dict):
            texts.append(format_call(name, arguments))
        else:
            texts.append(f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>")
    return "\n".join(texts)


def for_history(calls: Sequence[Mapping[str, Any]], earlier: Sequence[Message]) -> list[dict[str, Any]]:
    """Servers refuse a history with a missing or repeated id, an odd name, or malformed arguments."""
    taken = {call["id"] for message in earlier for call in message.get("tool_calls", ())}
    kept = []
    for call in calls:
        call_id, arguments = call.get("id"), _arguments(call)
        if not (call_id and isinstance(call_id, str)) or call_id in taken:
            call_id = f"call{len(taken):05}"  # Mistral's templates want nine letters and digits.
        taken.add(call_id)
        function = {"name": _UNFIT_IN_NAME.sub("_", _name(call))[:64], "arguments": _strict_json(arguments)}
        kept.append({**call, "id": call_id, "type": "function", "function": function})
    return kept


def answers(reply: Message, observation: str, call_replies: Sequence[str]) -> list[Message]:
    """One `tool` message for each call of `reply`. Where no call ran, the observation says why."""
    calls = reply["tool_calls"]
    texts = call_replies if len(calls) > 1 and call_replies else [observation]
    return [
        {"role": "tool", "tool_call_id": call["id"], "content": texts[at] if at < len(texts) else NOT_RUN}
        for at, call in enumerate(calls)
    ]


def is_too_deep(value: object, levels: int = _DEEPEST) -> bool:
    """Arguments that can be parsed here may still overflow the stack of whoever saves or reads them."""
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return not levels or any(is_too_deep(item, levels - 1) for item in items)


def _strict_json(arguments: object) -> str:
    with suppress(ValueError):
        if isinstance(arguments, dict):
            text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
            return text.encode(errors="backslashreplace").decode()
    return "{}"


def _name(call: Mapping[str, Any]) -> str:
    return str((call.get("function") or {}).get("name") or "unnamed")


def _arguments(call: Mapping[str, Any]) -> object:
    """Decoded where they are a JSON object. Some servers send the object itself, and some encode it twice."""
    given = decoded = (call.get("function") or {}).get("arguments") or {}
    with suppress(ValueError, RecursionError):
        for _ in range(2):
            if isinstance(decoded, str):
                decoded = json.loads(decoded.strip() or "{}", strict=False)
        if is_too_deep(decoded):
            return "(nested too deeply)"
        return {} if decoded is None else decoded if isinstance(decoded, dict) else given
    return given
