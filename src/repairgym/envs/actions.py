"""Parses what a model wrote into tool calls.

The text is read once from left to right, and a call is consumed whole, so syntax inside its arguments is only
text. One broken call fails the whole action, since the calls after it may depend on it.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from repairgym.errors import RepairGymError

JSON_FORM = '<tool_call>\n{"name": "TOOL", "arguments": {"KEY": "VALUE"}}\n</tool_call>'
MARKUP_FORM = "<function=TOOL>\n<parameter=KEY>VALUE</parameter>\n</function>"
FENCE_FORM = "```bash\nCOMMAND\n```"
NATIVE_FORM = 'a function call whose arguments are one JSON object, such as {"KEY": "VALUE"}'

# A false start may read to the end of the text, so their number is bounded to keep time linear.
_MAX_FALSE_STARTS = 32
_NO_CALL = "No tool call was found."

_OPENER = re.compile(
    r"""
      (?P<mention>`<(?:/?think|function=\w{1,64})>`(?!`))
    | (?P<think><think>)
    | (?P<think_end></think>)
    | (?P<tagged><tool_call>\s*+)(?=[{\[])
    | (?P<bare>(?:\[\s*+)?\{\s*+"(?:name|arguments|parameters|function|type|id)")
    | <function=(?P<function>[^<>\n]{1,100}+)>
    | (?<!`)(?P<fence>`{3,}+)[ \t]*+(?i:bash|sh|shell)[ \t\r]*+\n
    """,
    re.VERBOSE,
)
_PARAMETER = re.compile(r"\s*+<parameter=([^<>\n]{1,100}+)>")
# Servers strip a stop string, so the last closing tag may be missing.
_FUNCTION_END = re.compile(r"\s*+(?:</function>|</tool_call>|\Z)")
_VALUE_BOUNDARY = re.compile(
    r"(?P<nested><function=[^<>\n]{1,100}+>\s*+<parameter=)"
    r"|</parameter>(?=\s*+(?:(?P<last></function>)|<parameter=|</tool_call>|\Z))"
)
_LINE = re.compile(r"[^\n]*+\n|[^\n]++")
_HEREDOC = re.compile(r"(?<!<)<<-?[ \t]*+['\"\\]?(\w++)")
_SURROGATE = re.compile("[\ud800-\udfff]")
_JSON = json.JSONDecoder(strict=False)


@dataclass(frozen=True)
class ToolCall:
    """A tool's name and its arguments, not yet validated."""

    name: str
    arguments: dict[str, Any]


class ActionError(RepairGymError):
    """An action holds no usable call. The message is a reply for the model."""

    def __init__(self, problem: str, form: str = JSON_FORM) -> None:
        super().__init__(problem, form)
        self.problem = problem
        self.form = form

    def __str__(self) -> str:
        return f"{self.problem} Nothing was run. Call a tool like this:\n{self.form}"


def parse_action(action: str | Mapping[str, Any]) -> list[ToolCall]:
    """Return the calls in `action`, in order, or raise `ActionError` if there is none or one is broken.

    A fenced shell block is a call to `bash`, or to `submit` if it holds just that word.
    """
    calls = _Scanner(action).scan() if isinstance(action, str) else _calls_from_data(action)
    if not calls:
        raise ActionError(_NO_CALL)
    return calls


def format_call(name: str, arguments: Mapping[str, Any]) -> str:
    """Write one call in the canonical text syntax."""
    call = json.dumps({"name": name, "arguments": dict(arguments)}, ensure_ascii=False)
    encodable = _SURROGATE.sub(lambda match: f"\\u{ord(match[0]):04x}", call)
    return f"<tool_call>\n{encodable}\n</tool_call>"


def _calls_from_data(data: object) -> list[ToolCall]:
    return [_call_from_data(item) for item in (data if isinstance(data, list) else [data])]


def _call_from_data(data: object) -> ToolCall:
    if not isinstance(data, Mapping):
        raise ActionError(_NO_CALL)
    call = data["function"] if isinstance(data.get("function"), Mapping) else data
    name = call.get("name")
    if not isinstance(name, str):
        raise ActionError('The call has no "name".')
    if "arguments" not in call and "parameters" not in call and set(call) - {"name", "id", "type"}:
        raise ActionError('The call has no "arguments".')
    arguments = call.get("arguments", call.get("parameters"))
    if isinstance(arguments, str):
        try:
            arguments = _JSON.decode(arguments.strip() or "{}")
        except (ValueError, RecursionError):
            raise ActionError('The call\'s "arguments" are not valid JSON.') from None
    if arguments is None:
        arguments = {}
    if not isinstance(arguments, Mapping) or not all(isinstance(key, str) for key in arguments):
        raise ActionError('The call\'s "arguments" are not a JSON object.')
    return ToolCall(name, dict(arguments))


def _is_meant_as_call(data: object, *, starts_line: bool) -> bool:
    """Tell an untagged call from JSON that prose merely quotes."""
    first = data[0] if isinstance(data, list) else data
    if not isinstance(first, dict):
        return False
    if isinstance(first.get("function"), dict):
        return "name" in first["function"]
    has_arguments = "arguments" in first or "parameters" in first
    return "name" in first and (has_arguments or (starts_line and len(first) == 1))


def _without_layout(value: str) -> str:
    """Drop the line breaks that only set a value apart from its tags."""
    for newline in ("\n", "\r\n"):
        if value.startswith(newline):
            return value.removeprefix(newline).removesuffix(newline)
    return value


class _Scanner:
    """Finds the calls in a text.

    Each `_read_…` method records an opener's calls and returns the position after them.
    """

    def __init__(self, text: str) -> None:
        self._text = text
        self._calls: list[ToolCall] = []
        # Held back, because a later </think> may show that the broken call was only a thought.
        self._problem: str | None = None
        self._false_starts = 0

    def scan(self) -> list[ToolCall]:
        position, has_thought = 0, False
        while opener := _OPENER.search(self._text, position):
            position = opener.end()
            match opener.lastgroup:
                case "think":
                    has_thought = True
                    position = self._text.find("</think>", position)
                    if position < 0:
                        if not self._calls:
                            raise ActionError("<think> was not closed, and calls inside it do not run.")
                        break
                case "think_end" if not has_thought:
                    # The chat template opened the thought, so it began where the text does.
                    self._calls, self._problem, has_thought = [], None, True
                case "tagged" | "bare":
                    position = self._read_json(opener)
                case "function":
                    position = self._read_markup(opener)
                case "fence":
                    position = self._read_fence(opener)
        if self._problem:
            raise ActionError(self._problem)
        return self._calls

    def _false_start(self, problem: str | None) -> None:
        self._problem = self._problem or problem
        self._false_starts += 1
        if self._false_starts > _MAX_FALSE_STARTS:
            raise ActionError(self._problem or _NO_CALL)

    def _read_json(self, opener: re.Match[str]) -> int:
        text, tagged = self._text, opener.lastgroup == "tagged"
        start = opener.end() if tagged else opener.start()
        try:
            data, end = _JSON.raw_decode(text, start)
        except json.JSONDecodeError as error:
            is_call = tagged or text.find('"arguments"', start, error.pos) >= 0
            cause = error.msg.removesuffix(" at").removesuffix(" starting")
            near = text[max(start, error.pos - 20) : error.pos + 20]
            self._false_start(f"The call is not valid JSON: {cause} near {near!r}." if is_call else None)
            return max(error.pos, opener.end())
        except (ValueError, RecursionError):
            raise ActionError("The call's JSON is nested too deeply or holds too long a number.") from None
        before = text[max(0, start - 80) : start].rstrip(" \t")
        if tagged or _is_meant_as_call(data, starts_line=before[-1:] in ("", "\n", ">", "}")):
            try:
                self._calls += _calls_from_data(data)
            except ActionError as error:
                self._problem = self._problem or error.problem
        return end

    def _read_markup(self, opener: re.Match[str]) -> int:
        arguments, position = {}, opener.end()
        while parameter := _PARAMETER.match(self._text, position):
            closer = self._find_value_end(parameter.end())
            if closer is None:
                self._false_start(f"<parameter={parameter[1]}> is not closed by </parameter></function>.")
                return opener.end()
            value = self._text[parameter.end() : closer.start()]
            arguments[parameter[1].strip(" \"'")] = _without_layout(value)
            position = closer.end()
        end = _FUNCTION_END.match(self._text, position)
        if end is None:
            self._false_start(f"{opener[0]} may hold only <parameter=KEY>VALUE</parameter> elements.")
            return opener.end()
        self._calls.append(ToolCall(opener["function"].strip(" \"'"), arguments))
        return end.end()

    def _find_value_end(self, start: int) -> re.Match[str] | None:
        quoted_calls = 0
        for boundary in _VALUE_BOUNDARY.finditer(self._text, start):
            if boundary["nested"]:
                quoted_calls += 1
            elif not quoted_calls:
                return boundary
            elif boundary["last"]:
                quoted_calls -= 1
        return None

    def _read_fence(self, opener: re.Match[str]) -> int:
        text, fence = self._text, opener["fence"]
        end = self._find_fence_end(opener.end(), fence)
        if end is None:
            self._false_start("The bash block has no closing fence.")
            return opener.end()
        command = text[opener.end() : end]
        if opener[0].endswith("\r\n"):
            command = command.replace("\r\n", "\n")
        margin = text[text.rfind("\n", 0, opener.start()) + 1 : opener.start()]
        if margin.isspace():
            command = "\n".join(line.removeprefix(margin) for line in command.split("\n"))
        command = command.removesuffix("\n")
        is_submit = command.strip() == "submit"
        self._calls.append(ToolCall("submit", {}) if is_submit else ToolCall("bash", {"command": command}))
        return end + len(fence)

    def _find_fence_end(self, start: int, fence: str) -> int | None:
        """Find where the closing fence starts, skipping here-documents and quoted blocks."""
        quoted_blocks, terminator = 0, None
        for line in _LINE.finditer(self._text, start):
            content = line[0].strip()
            if terminator:
                terminator = None if content == terminator else terminator
            elif content.startswith(fence) and content.lstrip("`")[:1].isalpha():
                quoted_blocks += 1
            elif content.startswith(fence) or content.endswith(fence):
                if not quoted_blocks:
                    at_start = content.startswith(fence)
                    return line.start() + (line[0].index(fence) if at_start else line[0].rindex(fence))
                quoted_blocks -= 1
            # `1 << n` looks like a here-document too, but has no terminator.
            elif (heredoc := _HEREDOC.search(content)) and self._last_seen.get(heredoc[1], 0) > line.start():
                terminator = heredoc[1]
        return None

    @cached_property
    def _last_seen(self) -> dict[str, int]:
        return {line[0].strip(): line.start() for line in _LINE.finditer(self._text)}
