"""Finds where each call starts, follows thoughts and code blocks, and hands a call to its syntax's reader."""

import re
from collections.abc import Mapping
from typing import Any

from repairgym import thoughts
from repairgym.actions.calls import (
    MAX_CHARS,
    NAME,
    NO_CALL,
    ActionError,
    BrokenCall,
    ToolCall,
    check_count,
    check_size,
)
from repairgym.actions.json_syntax import (
    ARGUMENT_KEYS,
    calls_from_data,
    decode_json,
    decode_tagged_json,
    end_of,
    is_meant_as_call,
)
from repairgym.actions.markup_syntax import MINIMAX, NAMESPACE, read_markup, read_minimax
from repairgym.actions.python_syntax import decode_literal
from repairgym.actions.shell_syntax import read_shell

# A false start may read to the end of the text, so their number is bounded to keep time linear.
_MAX_FALSE_STARTS, _MAX_REREAD_CHARS = 100, MAX_CHARS

_TOKEN = re.compile(
    rf"""(?:(?=[<\[\]{{,"`~◁Hat])|(?<![^\n]))(?:(?-x:{thoughts.MARK})
    # A name, which a JSON object of arguments follows.
    | (?P<header>
          <\|tool_call_begin\|> \s*+ {NAME} \s*+ <\|tool_call_argument_begin\|>          # Kimi K2
        | <｜tool▁call▁begin｜> (?:function<｜tool▁sep｜> {NAME} \s*+ ```(?:json)?
                                        | {NAME} <｜tool▁sep｜>)                 # DeepSeek V3, V3.1
        | \[TOOL_CALLS\] \s*+ {NAME} (?:\[CALL_ID\]\w*+)? (?:\[ARGS\]|(?=\{{))           # Mistral
        | <function={NAME}> (?=\s*+\{{)                                                  # Llama 3
        | to=(?!user<){NAME} (?:\ ?(?:<\|(?:channel|constrain)\|>\ ?)?[a-z]++){{0,3}}
          (?:\ ?<\|message\|>(?!\s*+<)|(?=\{{\s*+["}}])))                                 # Harmony
    | (?P<gemma> <(?:\|tool_call|start_function_call)> \s*+ call:(?P<gemma_name>{NAME}) (?=\{{))
    # Markup, with an element for each argument.
    | <function=(?P<qwen>[^<>\n]{{1,100}}+)>
    | <(?P<namespace>{NAMESPACE})(?P<element>invoke|function)\ name=(?P<xml>[^<>\n]{{1,100}}+)>
    | <tool_call> \s*+ (?P<glm>{NAME}) (?=\s*+(?:<arg_key>|</tool_call>))
    | <\|open\|>call\ tool="(?P<kimi>{NAME})"[^<>\n]{{0,40}}+<\|sep\|>
    | {re.escape(MINIMAX)}<invoke\ name="(?P<minimax>{NAME})">
    # A tag that announces calls. Some families' closing tags differ only by a word or a bar.
    | (?P<wrapper>
          <(?!tool_call\|>|[^<>\n]{{0,40}}?(?i:end)) [^\s</>]{{0,24}}?
          (?i:tool[_▁]?(?:call|use)|function_?call|\ calls|invoke_tool|python_(?:tag|start)|start_action
             |tools_prefix) [^\s<>]{{0,24}}+>
        | \[TOOL_CALLS\] | ```tool_(?:code|call)\b)
    | (?P<json> (?:\[\s*+)? \{{\s*+ "(?:name|arguments|parameters|function|type|id|tool_name|tool_call_id)")
    | (?P<json_string> [{{,]\s*+ "\w{{1,64}}+" \s*+:\s*+ "(?:[^"\\]++|\\[\s\S])*+" (?=\s*+[,}}]))
    | (?P<python> (?:\[\s*+|(?<![^\n])) [a-z][\w.]{{0,99}}+ \(\s*+ (?:\w++\s*+=|\)))
    | (?P<shell> (?<!`)(?P<ticks>`{{3,}}+) [ \t]*+ (?i:bash|sh|shell) [ \t\r]*+\n)
    | (?P<fence> (?<![`~])(?P<bar>`{{3,}}+|~{{3,}}+) (?P<language>\w[\w+-]*+(?=[ \t\r]*+\n))?)
    # A piece of a call that is broken, or of a syntax that is not read.
    | (?P<stray> </{NAMESPACE}(?:parameter|invoke|\w{{0,16}}arg_value)> | <\w{{0,16}}arg_key>
        | <parameter=\w{{1,64}}+> | <\|"\|>
        | <{NAMESPACE}param(?:eter)?\ name="\w{{1,64}}+"(?:\ string="\w++")?> | <\|(?:open|close)\|>argument
        | <[a-z]\w{{0,64}}+(?:\ (?:file_?)?path= | >\s*+<(?:file_?)?path>(?=[^<]{{1,300}}+</))
        | "\}}\}}\s*+</tool_call>
        | {re.escape(MINIMAX)}<(?!/?tool_call>))
    )""",
    re.VERBOSE,
)
_CALL_TOKENS = ("header", "gemma", "qwen", "xml", "glm", "kimi", "minimax", "wrapper", "shell")
_NAME_IN_HEADER = re.compile(rf"(?:to=|<function=|.*?[>\]]\s*+(?:function<.*?>)?)({NAME})")
_AFTER_WRAPPER = re.compile(r"\s*+(?:```json\s*+)?")
_PYTHON_CALL = re.compile(r"\s*+(?:\[\s*+)?[\w.]++\(")
_STARTS_LIKE_CALL = re.compile(r"\s*+[<{\[]")
_BLOCK_QUOTE = re.compile(r"\n[ \t]*+>[ \t>]*+\Z")
_ONLY_TAGS_LEFT = re.compile(r"(?:\s*+<[^<>\s]++>){0,4}\s*+\Z")


def parse_action(action: str | Mapping[str, Any]) -> list[ToolCall]:
    """Return the calls in `action`, in order, or raise `ActionError` if there is none or one is broken.

    A fenced shell block is a call to `bash`, or to `submit` if it holds just that word.
    """
    calls = _Scanner(action).scan() if isinstance(action, str) else calls_from_data(action)
    if not calls:
        raise ActionError(NO_CALL)
    return calls


def read_calls(text: str) -> tuple[list[ToolCall], int]:
    """Return what `parse_action` does, and where the first call's markup starts."""
    scanner = _Scanner(text)
    if not (calls := scanner.scan()):
        raise ActionError(NO_CALL)
    return calls, scanner.start


def is_unsafe_if_cut_off(text: str, *, may_start_in_thought: bool) -> bool:
    """Tell whether a reply that was cut off has calls that may be only thought, or lack arguments."""
    scanner = _Scanner(text)
    try:
        calls = scanner.scan()
    except ActionError:
        return False
    may_be_thought = scanner.may_be_in_thought or (may_start_in_thought and not scanner.has_thought)
    return bool(calls) and (not calls[-1].is_closed or may_be_thought or scanner.has_calls_in_code)


class _Scanner:
    """Finds the calls in a text. Each `_read_…` method records calls and returns the position after them."""

    def __init__(self, text: str) -> None:
        self.has_thought = False
        self.may_be_in_thought = False
        """The last mark of a thought was of doubtful meaning, which only a later closer would settle."""
        self.start = 0
        """Where the first call starts, with any tags and fences that stand right before it."""
        self._text = text
        self._calls: list[ToolCall] = []
        # Held back, because the end of a thought may yet show that the broken call was only a draft.
        self._problem: str | None = None
        self._calls_read = self._false_starts = 0
        self._open_fences: list[str] = []
        # The number of calls and the problem before the open code block, to which its end goes back.
        self._before_code: tuple[int, str | None] | None = None

    @property
    def has_calls_in_code(self) -> bool:
        """Whether calls stand in a code block that was not closed, and so may be only quoted."""
        return self._before_code is not None and len(self._calls) > self._before_code[0]

    def scan(self) -> list[ToolCall]:
        check_size(self._text)
        position, announces = 0, False
        while token := _TOKEN.search(self._text, position):
            is_announced = announces and not self._text[position : token.start()].strip()
            if not (self._calls or is_announced):
                self.start = token.start()
            announces = token.lastgroup == "wrapper" or bool(token["language"])
            try:
                position = self._read(token)
            except BrokenCall as broken:
                self._problem, position = self._problem or broken.problem, max(broken.end, token.end())
                self._count_false_start()
        if self._problem:
            raise ActionError(self._problem)
        return self._calls

    def _read(self, token: re.Match[str]) -> int:
        kind, end = token.lastgroup, token.end()
        if kind != "shell" and thoughts.is_quoted(token):
            return end
        match kind:
            case "opener" | "closer":
                return self._read_thought(token)
            case "header":
                name = _NAME_IN_HEADER.match(token[0])
                assert name
                arguments, end = decode_tagged_json(self._text, end)
                # A model that was taught our syntax may put a whole call within its own.
                is_call = isinstance(arguments, dict) and set(arguments) == {"name", "arguments"}
                self._add_data(arguments if is_call else {"name": name[1], "arguments": arguments}, end)
            case "gemma":
                arguments, end = decode_literal(self._text, end)
                self._add_data({"name": token["gemma_name"], "arguments": arguments}, end)
            case "qwen" | "xml" | "glm" | "kimi":
                call, end = read_markup(token)
                self._add([call])
            case "minimax":
                call, end = read_minimax(token)
                self._add([call])
            case "wrapper":
                return self._read_wrapped(token)
            case "json":
                return self._read_bare_json(token)
            case "python":
                return self._read_bare_python(token)
            case "shell" if not (self._open_fences or _is_in_block_quote(token)):
                call, end = read_shell(token)
                self._add([call])
            case "shell":
                self._open_fences.append(token["ticks"])
            case "fence":
                self._track_fence(token)
            case "stray" if not (self._open_fences or thoughts.may_be_mentioned(token)):
                raise BrokenCall(f"{token[0][:80]} is not part of a call that can be read.", end)
        return end

    def _add(self, calls: list[ToolCall]) -> None:
        self._calls += calls
        self._calls_read += len(calls)
        check_count(self._calls_read)

    def _add_data(self, data: object, end: int) -> None:
        try:
            calls = calls_from_data(data)
        except ActionError as error:
            raise BrokenCall(error.problem, end) from None
        self._add(calls)

    def _count_false_start(self) -> None:
        self._false_starts += 1
        if self._false_starts > min(_MAX_FALSE_STARTS, _MAX_REREAD_CHARS // len(self._text)):
            raise ActionError(self._problem or "Too much of the reply looks like broken calls.")

    def _read_thought(self, mark: re.Match[str]) -> int:
        if thoughts.is_mentioned_opener(mark):
            self.may_be_in_thought = True
            return mark.end()
        if not (closer := thoughts.closer_of(mark)):
            if self._open_fences:
                self.may_be_in_thought = True
                self._count_false_start()
                return mark.end()
            if not self._calls:
                raise ActionError(f"{mark[0]} was not closed, and calls inside a thought do not run.")
            return len(self._text)
        if thoughts.ends_earlier_thought(mark, has_thought=self.has_thought):
            self._calls, self._problem, self._open_fences, self._before_code = [], None, [], None
        self.has_thought, self.may_be_in_thought = True, thoughts.may_be_mentioned(closer)
        return closer.end()

    def _track_fence(self, fence: re.Match[str]) -> None:
        """Follow the code blocks of other languages, in which a shell block is only quoted.

        So is any other call, unless the block starts like one, since models also put real calls in fences.
        """
        bar, language = fence["bar"], fence["language"]
        if not language and self._open_fences:
            if bar.startswith(self._open_fences[-1]):
                self._open_fences.pop()
            if self._before_code and not self._open_fences:
                (count, self._problem), self._before_code = self._before_code, None
                del self._calls[count:]
        elif language or (bar.startswith("````") and thoughts.starts_line(fence)):
            if not (self._open_fences or _STARTS_LIKE_CALL.match(self._text, fence.end())):
                self._before_code = len(self._calls), self._problem
            self._open_fences.append(bar)

    def _read_wrapped(self, wrapper: re.Match[str]) -> int:
        text = self._text
        start = end_of(_AFTER_WRAPPER, text, wrapper.end())
        if _PYTHON_CALL.match(text, start):
            while _PYTHON_CALL.match(text, start):
                data, start = decode_literal(text, start)
                self._add_data(data, start)
            return start
        following = _TOKEN.match(text, start)
        if following and following.lastgroup in _CALL_TOKENS:
            return start
        if text.startswith(("{", "["), start):
            data, end = decode_tagged_json(text, start)
            self._add_data(data, end)
            return end
        is_in_prose = (
            not thoughts.starts_line(wrapper) and text[wrapper.end() : wrapper.end() + 1] in " .,:;)>`"
        )
        if is_in_prose or self._open_fences:
            return wrapper.end()
        raise BrokenCall(f"What follows {wrapper[0]} is no call that can be read.", wrapper.end())

    def _read_bare_json(self, token: re.Match[str]) -> int:
        """Read JSON that no tag announces, and which prose may merely quote."""
        text, start = self._text, token.start()
        try:
            data, end = decode_json(text, start)
        except (BrokenCall, ActionError) as error:
            end = error.end if isinstance(error, BrokenCall) else len(text)
            read = text[start:end]
            is_named = 'name"' in read
            if '"arguments"' in read or (is_named and any(f'"{key}"' in read for key in ARGUMENT_KEYS)):
                raise
            self._count_false_start()
            return token.end()
        if is_meant_as_call(data, starts_line=thoughts.starts_line(token)):
            self._add_data(data, end)
        return end

    def _read_bare_python(self, token: re.Match[str]) -> int:
        """Read Llama's list of calls, which ends a reply. Anything else of that look is passed over whole."""
        if self._open_fences or not thoughts.starts_line(token):
            return token.end()
        try:
            data, end = decode_literal(self._text, token.start())
        except (BrokenCall, ActionError):
            if token[0].startswith("[") and token[0].endswith("="):
                raise
            self._count_false_start()
            return token.end()
        if isinstance(data, list) and _ONLY_TAGS_LEFT.match(self._text, end):
            self._add_data(data, end)
        return end


def _is_in_block_quote(token: re.Match[str]) -> bool:
    return bool(_BLOCK_QUOTE.search("\n" + token.string[max(0, token.start() - 80) : token.start()]))
