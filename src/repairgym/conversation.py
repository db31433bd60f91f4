"""Converts a conversation between its two forms, so that any recorded episode suits any model.

In the native form a reply holds structured calls and thoughts, and `tool` messages answer it. In the text
form the system prompt teaches a syntax, and calls and their answers are ordinary text.
"""

import itertools
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from repairgym.actions import (
    FENCE_FORM,
    JSON_FORM,
    MARKUP_FORM,
    ActionError,
    ToolCall,
    format_call,
    read_calls,
)
from repairgym.patches.changes import REPO_ROOT
from repairgym.thoughts import split_thoughts
from repairgym.trajectory import Message, Trajectory, Turn, is_given

Tools = Sequence[Mapping[str, Any]]
"""Function schemas in OpenAI's form."""

NOT_RUN = "This call was not run."
CUT_OFF = "Your reply was cut off at the token limit, so keep it shorter."
SHELL_INSTRUCTIONS = (
    f"Run a shell command by writing:\n{FENCE_FORM}\n"
    f"Each block gets a new shell at {REPO_ROOT}, with no terminal or input.\n\n"
    "When the issue is fixed, write:\n```bash\nsubmit\n```"
)
_MAX_DEPTH = 64
_INVALID_IN_NAME = re.compile(r"[^A-Za-z0-9_-]")
_SHELL_FENCE = re.compile(r"`{3,}[ \t]*(?i:bash|sh)")
_HARMONY_FRAME = re.compile(r"<\|start\|>assistant|<\|channel\|>\w*|<\|(?:message|end)\|>")


def native_instructions(tools: Tools) -> str:
    return f"Call a tool in every reply. When the issue is fixed, call {_last_tool(tools)}."


def text_instructions(tools: Tools, form: str = JSON_FORM) -> str:
    """Describe the tools and the syntax of a call, for a system prompt."""
    lines = ["Tools (? marks an optional argument):"]
    for function in (tool["function"] for tool in tools):
        lines.append(
            f"- {usage(function)}: {' '.join(function.get('description', '').split())}".removesuffix(": ")
        )
        for name, parameter in _properties(function).items():
            notes = [parameter["description"]] if "description" in parameter else []
            if "enum" in parameter:
                notes.append(f"One of {json.dumps(parameter['enum'], ensure_ascii=False)}.")
            if notes:
                lines.append(f"    {name}: {' '.join(notes)}")
    lines += ["", "Call a tool like this:", form]
    if any(tool["function"]["name"] == _last_tool(tools) for tool in tools):  # A harness may have none.
        lines += ["", f"When the issue is fixed, call {_last_tool(tools)}."]
    return "\n".join(lines)


def usage(function: Mapping[str, Any]) -> str:
    required = function.get("parameters", {}).get("required", ())
    marked = (name if name in required else f"{name}?" for name in _properties(function))
    return f"{function['name']}({', '.join(marked)})"


def _properties(function: Mapping[str, Any]) -> dict[str, Any]:
    return dict(function.get("parameters", {}).get("properties", {}))


def _last_tool(tools: Tools) -> str:
    return "submit" if any(tool["function"]["name"] == "submit" for tool in tools) else "finish"


def has_own_syntax(messages: Sequence[Message]) -> bool:
    """Whether the prompt is that of a toolset which is known for its text syntax."""
    return any(x in str(m.get("content")) for m in messages[:1] for x in (MARKUP_FORM, FENCE_FORM))


def in_native_form(messages: Sequence[Message], tools: Tools) -> list[Message]:
    """Give each call its structure and its own answer. A reply whose calls did not run stays text."""
    taught = [SHELL_INSTRUCTIONS, *(text_instructions(tools, form) for form in (JSON_FORM, MARKUP_FORM))]
    converted: list[Message] = []
    unanswered: list[dict[str, Any]] = []
    is_new = False
    for message, following in itertools.pairwise([*messages, {}]):
        text = message.get("content") or ""
        if is_new and message["role"] == "user":
            converted += tool_messages(converted[-1], text, _answers_in(text, unanswered))
            is_new = False
            continue
        is_whole = not str(following.get("content")).startswith(CUT_OFF)
        is_text_reply = message["role"] == "assistant" and not message.get("tool_calls")
        read = native_reply(text, tools) if is_text_reply and is_whole else None
        message, is_new = message | {"content": text} | (read or {}), bool(read)
        if message.get("tool_calls"):
            message["tool_calls"] = for_history(message["tool_calls"], converted)
            unanswered = list(message["tool_calls"])
        elif message["role"] == "tool" and unanswered:
            # Data from elsewhere may have no ids, and then answers its calls in order.
            call = next((x for x in unanswered if x["id"] == message.get("tool_call_id")), unanswered[0])
            message["tool_call_id"] = unanswered.pop(unanswered.index(call))["id"]
        elif message["role"] == "system":
            for instructions in taught:
                message["content"] = message["content"].replace(instructions, native_instructions(tools))
        converted.append(message)
    return converted


def in_text_form(messages: Sequence[Message], tools: Tools) -> list[Message]:
    """Write native calls and their answers as the env takes and gives them, and teach that syntax."""
    converted: list[Message] = []
    is_native = any(message.get("tool_calls") for message in messages)
    calls: Sequence[Mapping[str, Any]] = ()
    answers: list[str] = []
    for message in messages:
        text = message.get("content") or ""
        if message["role"] == "tool":
            if answers:
                converted.pop()
            answers.append(text)
            ran = [(_name(call), x) for call, x in zip(calls, answers, strict=False) if x != NOT_RUN]
            labelled = (labelled_answer(at, *pair) for at, pair in enumerate(ran, 1))
            converted.append({"role": "user", "content": "\n\n".join(labelled) if calls[1:] else text})
            continue
        calls, answers = message.get("tool_calls") or (), []
        if calls:
            text = "\n".join(filter(None, [text, calls_as_action(calls)]))
        elif message["role"] == "system" and tools:
            native, taught = native_instructions(tools), text_instructions(tools)
            text = text.replace(native, taught)
            text += f"\n\n{taught}" if is_native and taught not in text else ""
        converted.append({k: v for k, v in message.items() if k != "tool_calls"} | {"content": text})
    return converted


def in_sequence(episode: Trajectory) -> Trajectory:
    """Put a harness's conversations one after another. The replies that a prompt came with are left out."""
    messages: list[Message] = []
    turns: list[Turn] = []
    for number, each in enumerate(episode.conversations(), 1):
        given = [at for at, message in enumerate(each.messages) if is_given(message)]
        notes = [f"Conversation {number} starts here."] * (number > 1)
        notes += [f"Its prompt has {len(given)} earlier replies, which are not shown."] * bool(given)
        messages += [{"role": "system", "content": f"[{' '.join(notes)}]"}] * bool(notes)
        messages += [*each.messages[: given[0]], *each.messages[given[-1] + 1 :]] if given else each.messages
        turns += each.turns[len(given) :]
    return episode.model_copy(update={"messages": messages, "turns": turns, "further_conversations": []})


def transcript(episode: Trajectory) -> list[Message]:
    """Give all of an episode's steps as one chat, for a verifier. Only its opening has a system prompt."""
    if not episode.further_conversations:
        return episode.messages
    opening = [x for x in episode.messages[:1] if x["role"] == "system"]
    return opening + [x for x in in_sequence(episode).messages if x["role"] != "system"]


def labelled_answer(number: int, name: str, answer: str) -> str:
    """Mark the answer to one of several calls."""
    return f"[call {number}: {name[:64]}]\n{answer}"


def _answers_in(observation: str, calls: Sequence[Mapping[str, Any]]) -> list[str]:
    answers: list[str] = []
    rest = f"\n\n{observation}"
    for number, call in enumerate(calls, 1):
        before, label, after = rest.partition(f"\n\n{labelled_answer(number, _name(call), '')}")
        if label:
            answers, rest = [*answers, before], after
    return [*answers[1:], rest] if answers else []


def native_reply(text: str, tools: Tools) -> Message | None:
    """Split a reply into its thoughts, prose and calls. Returns None if it has no call, or a broken one."""
    try:
        calls, start = read_calls(text)
    except ActionError:
        return None
    if (
        tools
        and _SHELL_FENCE.match(text, start)
        and all(x["function"]["name"] != calls[0].name for x in tools)
    ):
        return None  # With no such tool, a block of shell code is only prose.
    thought, prose = thought_and_prose(text[:start])
    functions = [{"name": call.name, "arguments": _typed_arguments(call, tools)} for call in calls]
    reply = {"content": prose, "tool_calls": [{"function": function} for function in functions]}
    return reply | ({"reasoning_content": thought} if thought else {})


def thought_and_prose(text: str) -> tuple[str, str]:
    """Split a text into what was thought and the rest, both without their markup."""
    thoughts, prose, _ = split_thoughts(text)
    *thought, prose = (_HARMONY_FRAME.sub("", x).strip() for x in (*(x.text for x in thoughts), prose))
    return "\n\n".join(filter(None, thought)), prose


def _typed_arguments(call: ToolCall, tools: Tools) -> dict[str, Any]:
    """Give arguments their schema's types, since markup spells every value as text."""
    functions = (tool["function"] for tool in tools)
    known = next((_properties(x) for x in functions if x["name"] == call.name), {})
    arguments = dict(call.arguments)
    for key, value in call.arguments.items():
        if isinstance(value, str) and not _may_be_text(known.get(key, {})):
            with suppress(ValueError, RecursionError):
                arguments[key] = json.loads(value)
    return arguments


def _may_be_text(schema: object) -> bool:
    if not isinstance(schema, Mapping):
        return True
    if isinstance(choices := schema.get("anyOf"), list):
        return any(map(_may_be_text, choices))
    return "string" in kind if isinstance(kind := schema.get("type"), list) else kind in (None, "string")


def calls_as_action(calls: Sequence[Mapping[str, Any]]) -> str:
    """Write native calls as a text action. Malformed arguments stay, for the env to explain."""
    texts = []
    for call in calls:
        name, arguments = _name(call), _arguments(call)
        if isinstance(arguments, dict):
            texts.append(format_call(name, arguments))
        else:
            texts.append(f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>")
    return "\n".join(texts)


def for_history(calls: Sequence[Mapping[str, Any]], earlier: Sequence[Message]) -> list[dict[str, Any]]:
    """Repair native calls for the chat history.

    Servers refuse a history with a missing or repeated id, an odd name, or malformed arguments.
    """
    taken = {call["id"] for message in earlier for call in message.get("tool_calls", ())}
    kept = []
    for call in calls:
        call_id, arguments = call.get("id"), _arguments(call)
        if not (call_id and isinstance(call_id, str)) or call_id in taken:
            call_id = f"call{len(taken):05}"  # Mistral's templates want nine letters and digits.
        taken.add(call_id)
        function = {"name": _INVALID_IN_NAME.sub("_", _name(call))[:64], "arguments": _strict_json(arguments)}
        kept.append({**call, "id": call_id, "type": "function", "function": function})
    return kept


def tool_messages(reply: Message, observation: str, call_replies: Sequence[str]) -> list[Message]:
    """Build a `tool` message for each call of `reply`. If no call ran, the observation says why."""
    calls = reply["tool_calls"]
    texts = call_replies if len(calls) > 1 and call_replies else [observation]
    return [
        {"role": "tool", "tool_call_id": call["id"], "content": texts[at] if at < len(texts) else NOT_RUN}
        for at, call in enumerate(calls)
    ]


def is_too_deep(value: object, levels: int = _MAX_DEPTH) -> bool:
    """Tell whether arguments are nested so deeply that saving or reading them may overflow the stack."""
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
    """Decode a call's arguments if they are a JSON object, and otherwise return them as they came.

    Some servers send the object itself, and some encode it twice.
    """
    given = decoded = (call.get("function") or {}).get("arguments") or {}
    with suppress(ValueError, RecursionError):
        for _ in range(2):
            if isinstance(decoded, str):
                decoded = json.loads(decoded.strip() or "{}", strict=False)
        if is_too_deep(decoded):
            return "(nested too deeply)"
        return {} if decoded is None else decoded if isinstance(decoded, dict) else given
    return given
