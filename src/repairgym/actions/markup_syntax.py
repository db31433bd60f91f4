"""Reads calls that are written as markup, with an element for each argument and no escapes in values."""

import re
from functools import lru_cache
from typing import Any, NamedTuple

from repairgym import thoughts
from repairgym.actions.calls import MAX_VALUES, NAME, ActionError, BrokenCall, ToolCall, tool_name

NAMESPACE = r"(?:[\w-]{1,16}+:|[|｜]{1,2}DSML[|｜]{1,2}\ ?)?"
MINIMAX = "]<]minimax[>["
"""The token before each of MiniMax M3's tags."""
_KEY = r"(?P<key>[^<>\n]{1,100}+)"
_MINIMAX_TAG = re.compile(rf"\s*+{re.escape(MINIMAX)}<(/?[\w-]{{1,100}}+)>")
_CDATA = re.compile(r"<!\[CDATA\[(.*)\]\]>", re.DOTALL)


class _Dialect(NamedTuple):
    parameter: re.Pattern[str]
    """The tags before a value."""
    call_end: re.Pattern[str]
    boundary: re.Pattern[str]
    """The tags that matter within a value."""


@lru_cache(64)
def _dialect(kind: str, namespace: str, element: str) -> _Dialect:
    if kind == "qwen":
        call, call_end = r"<function=[^<>\n]{1,100}+>", "</function>|</(?:seed:)?tool_call>"
        parameter, opener, closer = f"<parameter={_KEY}>", r"<parameter[=\s>]", "</parameter>"
    elif kind == "glm":
        call, call_end = rf"<tool_call>\s*+{NAME}", "</tool_call>"
        parameter = rf"<arg_key>{_KEY}</arg_key>\s*+<arg_value>"
        opener, closer = "<arg_(?:key|value)>", "</arg_value>"
    elif kind == "kimi":
        call, call_end = r"<\|open\|>call [^<>\n]{1,140}+<\|sep\|>", r"<\|close\|>call<\|sep\|>"
        parameter = r'<\|open\|>argument key="(?P<key>[^<>"\n]{1,100}+)"[^<>\n]{0,40}+<\|sep\|>'
        opener, closer = r"<\|open\|>argument", r"<\|close\|>argument<\|sep\|>"
    else:
        prefix = re.escape(namespace)
        call, call_end = rf"<{prefix}{element} name=[^<>\n]{{1,100}}+>", f"</{prefix}{element}>"
        # Only MiniCPM shortens the tag, and C#'s comments are full of the short one.
        tag = f"{prefix}param(?:eter)?" if element == "function" else f"{prefix}parameter"
        parameter = rf"""<{tag} name=["']?(?P<key>[^<>"'\n]{{1,100}}+)[^<>\n]{{0,40}}+(?<!/)>"""
        opener, closer = rf"<{tag}[=\s>]", f"</{tag}>"
    any_parameter = parameter.replace("?P<key>", "?:")
    boundary = (
        rf"(?P<call>{call}(?=\s*+{any_parameter}))|(?P<parameter>{any_parameter})"
        rf"|(?P<opener>{opener})(?![^<>]{{0,200}}/>)|(?P<call_end>{call_end})"
        rf"|(?P<closer>{closer})(?=\s*+(?:(?P<last>{call_end}|\Z)|(?P<next>{any_parameter})|(?P<tag><))|)"
    )
    # Servers strip a stop string, so the last closing tag may be missing.
    return _Dialect(*map(re.compile, (rf"\s*+{parameter}", rf"\s*+({call_end}|\Z)", boundary)))


def read_markup(opener: re.Match[str]) -> tuple[ToolCall, int]:
    text, kind, position = opener.string, str(opener.lastgroup), opener.end()
    name = tool_name(opener[kind].strip(" \"'"))
    dialect = _dialect(kind, opener["namespace"] or "", opener["element"] or "")
    arguments: dict[str, Any] = {}
    while parameter := dialect.parameter.match(text, position):
        key = parameter["key"].strip(" \"'")
        value, position = _read_value(text, parameter.end(), key, dialect)
        if kind == "qwen":
            value = _without_layout(value)
        elif opener["element"] == "function" and (section := _CDATA.fullmatch(value)):  # MiniCPM
            value = section[1]
        if arguments.setdefault(key, value) != value:
            raise BrokenCall(f"The call gives {key} twice.", position)
        if len(arguments) > MAX_VALUES:
            raise ActionError("The call has too many values. Do it in smaller steps.")
    if not (end := dialect.call_end.match(text, position)):
        raise BrokenCall(f"The call to {name} may hold only its arguments, each in its own tags.", position)
    return ToolCall(name, arguments, is_closed=bool(end[1])), end.end()


def read_minimax(opener: re.Match[str]) -> tuple[ToolCall, int]:
    """Read a call whose elements are named after its arguments. A list is a series of `item` elements."""
    text, position = opener.string, opener.end()
    arguments: dict[str, Any] = {}
    while len(arguments) < MAX_VALUES and (tag := _MINIMAX_TAG.match(text, position)):
        if (key := tag[1]) == "/invoke":
            return ToolCall(tool_name(opener["minimax"]), arguments), tag.end()
        if (end := text.find(closer := f"{MINIMAX}</{key}>", tag.end())) < 0:
            raise ActionError(f"The value of {key} is not closed by the right tag.")
        value, position = text[tag.end() : end], end + len(closer)
        items = [x.removesuffix(f"{MINIMAX}</item>") for x in value.split(f"{MINIMAX}<item>")[1:]]
        if key in arguments or any(MINIMAX in item for item in items or [value]):
            break
        arguments[key] = items or value
    raise BrokenCall(
        f"The call to {opener['minimax']} may hold only plain values and lists of them.", position
    )


def _read_value(text: str, start: int, key: str, dialect: _Dialect) -> tuple[str, int]:
    """Read a value up to its closing tag. Tags within it are text only where they cannot be slips."""
    quoted_calls, first_call_end = 0, None
    # For each element that is open within the value, whether it looks like one of the call's arguments.
    elements: list[bool] = []
    problem = (
        f"The value of {key} is not closed by the right tag. If it holds such tags, write the call as JSON."
    )
    for tag in dialect.boundary.finditer(text, start):
        if tag["call"]:
            quoted_calls += 1
        elif quoted_calls:
            quoted_calls -= tag["last"] is not None
        elif tag["call_end"]:
            first_call_end = first_call_end or tag.end()
        elif not tag["closer"]:
            if not thoughts.is_quoted(tag):
                elements.append(bool(tag["parameter"]))
        elif elements:
            if elements.pop() and (tag["last"] is not None or tag["next"] or tag["tag"]):
                raise BrokenCall(problem, tag.end())
        elif tag["last"] is not None or tag["next"]:
            value = text[start : tag.start()]
            if _ends_in_stray_tag(value, key):
                raise BrokenCall(problem, tag.end())
            return value, tag.end()
        elif tag["tag"] or not (thoughts.is_quoted(tag) or text[tag.start() - 1] == text[tag.end()] == " "):
            raise BrokenCall(problem, tag.end())
    raise BrokenCall(problem, first_call_end) if first_call_end else ActionError(problem)


def _ends_in_stray_tag(value: str, key: str) -> bool:
    """Tell whether a value ends with a first, wrong try at closing it, such as `</new>`."""
    tag = re.search(rf"</{NAMESPACE}(\w++)/?>?\s*+\Z", value[-200:])
    names = (key, "parameter", "function", "invoke", "arg_value", "tool_call")
    return bool(tag and tag[1] in names and f"<{tag[1]}" not in value)


def _without_layout(value: str) -> str:
    """Drop the line breaks that only set a value apart from its tags."""
    for newline in ("\n", "\r\n"):
        if value.startswith(newline):
            return value.removeprefix(newline).removesuffix(newline)
    return value
