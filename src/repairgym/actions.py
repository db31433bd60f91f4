"""Parses what a model wrote into tool calls, in the syntaxes of the open model families.

The text is read once from left to right, and a call is consumed whole, so syntax inside its arguments is only
text. One broken call fails the whole action, since the calls after it may depend on it. Where markup can be
read in two ways that do different things, it is refused.
"""

import codecs
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from repairgym import thoughts
from repairgym.errors import RepairGymError

JSON_FORM = '<tool_call>\n{"name": "TOOL", "arguments": {"KEY": "VALUE"}}\n</tool_call>'
MARKUP_FORM = "<function=TOOL>\n<parameter=KEY>VALUE</parameter>\n</function>"
FENCE_FORM = "```bash\nCOMMAND\n```"
NATIVE_FORM = 'a function call whose arguments are one JSON object, such as {"KEY": "VALUE"}'

MAX_CHARS = 4 * 2**20
"""The longest action that is read."""
_MAX_CALLS_READ = 1000
_MAX_VALUES = 2000
# A false start may read to the end of the text, so their number is bounded to keep time linear.
_MAX_FALSE_STARTS, _MAX_REREAD_CHARS = 100, MAX_CHARS
_NO_CALL = "No tool call was found."
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_CALL_KEYS = {*_ARGUMENT_KEYS, "name", "id", "type", "tool_name", "tool_call_id"}

_NAME = r"[\w.:/-]{1,100}+"
_NAMESPACE = r"(?:[\w-]{1,16}+:|[|｜]{1,2}DSML[|｜]{1,2}\ ?)?"
_MINIMAX = "]<]minimax[>["
"""The token before each of MiniMax M3's tags."""
_TOKEN = re.compile(
    rf"""(?:(?=[<\[\]{{,"`~◁Hat])|(?<![^\n]))(?:(?-x:{thoughts.MARK})
    # A name, which a JSON object of arguments follows.
    | (?P<header>
          <\|tool_call_begin\|> \s*+ {_NAME} \s*+ <\|tool_call_argument_begin\|>          # Kimi K2
        | <｜tool▁call▁begin｜> (?:function<｜tool▁sep｜> {_NAME} \s*+ ```(?:json)?
                                        | {_NAME} <｜tool▁sep｜>)                 # DeepSeek V3, V3.1
        | \[TOOL_CALLS\] \s*+ {_NAME} (?:\[CALL_ID\]\w*+)? (?:\[ARGS\]|(?=\{{))           # Mistral
        | <function={_NAME}> (?=\s*+\{{)                                                  # Llama 3
        | to=(?!user<){_NAME} (?:\ ?(?:<\|(?:channel|constrain)\|>\ ?)?[a-z]++){{0,3}}
          (?:\ ?<\|message\|>(?!\s*+<)|(?=\{{\s*+["}}])))                                 # Harmony
    | (?P<gemma> <(?:\|tool_call|start_function_call)> \s*+ call:(?P<gemma_name>{_NAME}) (?=\{{))
    # Markup, with an element for each argument.
    | <function=(?P<qwen>[^<>\n]{{1,100}}+)>
    | <(?P<namespace>{_NAMESPACE})(?P<element>invoke|function)\ name=(?P<xml>[^<>\n]{{1,100}}+)>
    | <tool_call> \s*+ (?P<glm>{_NAME}) (?=\s*+(?:<arg_key>|</tool_call>))
    | <\|open\|>call\ tool="(?P<kimi>{_NAME})"[^<>\n]{{0,40}}+<\|sep\|>
    | {re.escape(_MINIMAX)}<invoke\ name="(?P<minimax>{_NAME})">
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
    | (?P<stray> </{_NAMESPACE}(?:parameter|invoke|\w{{0,16}}arg_value)> | <\w{{0,16}}arg_key>
        | <parameter=\w{{1,64}}+> | <\|"\|>
        | <{_NAMESPACE}param(?:eter)?\ name="\w{{1,64}}+"(?:\ string="\w++")?> | <\|(?:open|close)\|>argument
        | <[a-z]\w{{0,64}}+(?:\ (?:file_?)?path= | >\s*+<(?:file_?)?path>(?=[^<]{{1,300}}+</))
        | "\}}\}}\s*+</tool_call>
        | {re.escape(_MINIMAX)}<(?!/?tool_call>))
    )""",
    re.VERBOSE,
)
_CALL_TOKENS = ("header", "gemma", "qwen", "xml", "glm", "kimi", "minimax", "wrapper", "shell")
_NAME_IN_HEADER = re.compile(rf"(?:to=|<function=|.*?[>\]]\s*+(?:function<.*?>)?)({_NAME})")
_DECORATED_NAME = re.compile(
    r"(?:functions?[./]|default_api[.:])?([\w-]++)(?::\d++)?(?: ?<\|\w++\|>.*+|</arg_value>)?", re.DOTALL
)
_AFTER_WRAPPER = re.compile(r"\s*+(?:```json\s*+)?")
_PYTHON_CALL = re.compile(r"\s*+(?:\[\s*+)?[\w.]++\(")
_MORE_ARGUMENTS = re.compile(r'[\s}]*+,\s*+"\w++"\s*+:')
_STARTS_LIKE_CALL = re.compile(r"\s*+[<{\[]")
_BLOCK_QUOTE = re.compile(r"\n[ \t]*+>[ \t>]*+\Z")
_ONLY_TAGS_LEFT = re.compile(r"(?:\s*+<[^<>\s]++>){0,4}\s*+\Z")
_SPACE = re.compile(r"\s*+")
_SURROGATE = re.compile("[\ud800-\udfff]")
_JSON = json.JSONDecoder(strict=False)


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


class _Broken(Exception):
    """A call is malformed up to `end`. It may yet prove to be a draft in a thought that the template opened.

    Where an argument is left open, all the rest may be its text, so that raises `ActionError` instead.
    """

    def __init__(self, problem: str, end: int) -> None:
        self.problem, self.end = problem, end


def parse_action(action: str | Mapping[str, Any]) -> list[ToolCall]:
    """Return the calls in `action`, in order, or raise `ActionError` if there is none or one is broken.

    A fenced shell block is a call to `bash`, or to `submit` if it holds just that word.
    """
    calls = _Scanner(action).scan() if isinstance(action, str) else _calls_from_data(action)
    if not calls:
        raise ActionError(_NO_CALL)
    return calls


def read_calls(text: str) -> tuple[list[ToolCall], int]:
    """Return what `parse_action` does, and where the first call's markup starts."""
    scanner = _Scanner(text)
    if not (calls := scanner.scan()):
        raise ActionError(_NO_CALL)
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


def format_call(name: str, arguments: Mapping[str, Any]) -> str:
    """Write one call in the canonical text syntax."""
    call = json.dumps({"name": name, "arguments": dict(arguments)}, ensure_ascii=False)
    encodable = _SURROGATE.sub(lambda match: f"\\u{ord(match[0]):04x}", call)
    return f"<tool_call>\n{encodable}\n</tool_call>"


def tool_name(written: str) -> str:
    """Strip the namespace, the call's number and the special tokens that models and servers add to a name."""
    name = _DECORATED_NAME.fullmatch(written)
    return name[1] if name else written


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
        _check_size(self._text)
        position, announces = 0, False
        while token := _TOKEN.search(self._text, position):
            is_announced = announces and not self._text[position : token.start()].strip()
            if not (self._calls or is_announced):
                self.start = token.start()
            announces = token.lastgroup == "wrapper" or bool(token["language"])
            try:
                position = self._read(token)
            except _Broken as broken:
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
                arguments, end = _decode_tagged_json(self._text, end)
                # A model that was taught our syntax may put a whole call within its own.
                is_call = isinstance(arguments, dict) and set(arguments) == {"name", "arguments"}
                self._add_data(arguments if is_call else {"name": name[1], "arguments": arguments}, end)
            case "gemma":
                arguments, end = _decode_literal(self._text, end)
                self._add_data({"name": token["gemma_name"], "arguments": arguments}, end)
            case "qwen" | "xml" | "glm" | "kimi":
                call, end = _read_markup(token)
                self._add([call])
            case "minimax":
                call, end = _read_minimax(token)
                self._add([call])
            case "wrapper":
                return self._read_wrapped(token)
            case "json":
                return self._read_bare_json(token)
            case "python":
                return self._read_bare_python(token)
            case "shell" if not (self._open_fences or _is_in_block_quote(token)):
                call, end = _read_shell(token)
                self._add([call])
            case "shell":
                self._open_fences.append(token["ticks"])
            case "fence":
                self._track_fence(token)
            case "stray" if not (self._open_fences or thoughts.may_be_mentioned(token)):
                raise _Broken(f"{token[0][:80]} is not part of a call that can be read.", end)
        return end

    def _add(self, calls: list[ToolCall]) -> None:
        self._calls += calls
        self._calls_read += len(calls)
        _check_count(self._calls_read)

    def _add_data(self, data: object, end: int) -> None:
        try:
            calls = _calls_from_data(data)
        except ActionError as error:
            raise _Broken(error.problem, end) from None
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
        start = _end_of(_AFTER_WRAPPER, text, wrapper.end())
        if _PYTHON_CALL.match(text, start):
            while _PYTHON_CALL.match(text, start):
                data, start = _decode_literal(text, start)
                self._add_data(data, start)
            return start
        following = _TOKEN.match(text, start)
        if following and following.lastgroup in _CALL_TOKENS:
            return start
        if text.startswith(("{", "["), start):
            data, end = _decode_tagged_json(text, start)
            self._add_data(data, end)
            return end
        is_in_prose = (
            not thoughts.starts_line(wrapper) and text[wrapper.end() : wrapper.end() + 1] in " .,:;)>`"
        )
        if is_in_prose or self._open_fences:
            return wrapper.end()
        raise _Broken(f"What follows {wrapper[0]} is no call that can be read.", wrapper.end())

    def _read_bare_json(self, token: re.Match[str]) -> int:
        """Read JSON that no tag announces, and which prose may merely quote."""
        text, start = self._text, token.start()
        try:
            data, end = _decode_json(text, start)
        except (_Broken, ActionError) as error:
            end = error.end if isinstance(error, _Broken) else len(text)
            read = text[start:end]
            is_named = 'name"' in read
            if '"arguments"' in read or (is_named and any(f'"{key}"' in read for key in _ARGUMENT_KEYS)):
                raise
            self._count_false_start()
            return token.end()
        if _is_meant_as_call(data, starts_line=thoughts.starts_line(token)):
            self._add_data(data, end)
        return end

    def _read_bare_python(self, token: re.Match[str]) -> int:
        """Read Llama's list of calls, which ends a reply. Anything else of that look is passed over whole."""
        if self._open_fences or not thoughts.starts_line(token):
            return token.end()
        try:
            data, end = _decode_literal(self._text, token.start())
        except (_Broken, ActionError):
            if token[0].startswith("[") and token[0].endswith("="):
                raise
            self._count_false_start()
            return token.end()
        if isinstance(data, list) and _ONLY_TAGS_LEFT.match(self._text, end):
            self._add_data(data, end)
        return end


def _is_in_block_quote(token: re.Match[str]) -> bool:
    return bool(_BLOCK_QUOTE.search("\n" + token.string[max(0, token.start() - 80) : token.start()]))


def _check_size(text: str) -> None:
    if len(text) > MAX_CHARS:
        raise ActionError(f"The action is over {MAX_CHARS:,} characters. Do it in smaller steps.")


def _check_count(calls: int) -> None:
    if calls > _MAX_CALLS_READ:
        raise ActionError(f"The action has over {_MAX_CALLS_READ:,} calls. Make a few at a time.")


def _end_of(optional: re.Pattern[str], text: str, start: int) -> int:
    found = optional.match(text, start)
    return found.end() if found else start


# Calls as JSON.


def _decode_json(text: str, start: int) -> tuple[Any, int]:
    try:
        return _JSON.raw_decode(text, start := _end_of(_SPACE, text, start))
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        near = text[max(start, error.pos - 20) : error.pos + 20]
        problem = f"The call is not valid JSON: {cause} near {near!r}."
        if cause == "Unterminated string":
            raise ActionError(problem) from None
        raise _Broken(problem, error.pos) from None
    except (ValueError, RecursionError):
        raise ActionError("The call's JSON is nested too deeply or holds too long a number.") from None


def _decode_tagged_json(text: str, start: int) -> tuple[Any, int]:
    data, end = _decode_json(text, start)
    if _MORE_ARGUMENTS.match(text, end):
        raise _Broken("The call's JSON is closed before its last arguments.", end)
    return data, end


def _calls_from_data(data: object) -> list[ToolCall]:
    items = data if isinstance(data, list) else [data]
    _check_count(len(items))
    return [_call_from_data(item) for item in items]


def _call_from_data(data: object) -> ToolCall:
    if not isinstance(data, Mapping):
        raise ActionError(_NO_CALL)
    call = data["function"] if isinstance(data.get("function"), Mapping) else data
    match list(call.items()):
        case [(str(key), dict(value))] if key not in (*_ARGUMENT_KEYS, "name"):  # Apertus
            call = {"name": key, "arguments": value}
    name = call.get("name", call.get("tool_name"))
    if not isinstance(name, str):
        raise ActionError('The call has no "name".')
    given = [call[key] for key in _ARGUMENT_KEYS if key in call]
    if not given and set(call) - {"name", "id", "type"}:
        raise ActionError('The call has no "arguments".')
    arguments = given[0] if given else None
    if isinstance(arguments, str):
        _check_size(arguments)
        try:
            arguments = _JSON.decode(arguments.strip() or "{}")
        except (ValueError, RecursionError):
            raise ActionError('The call\'s "arguments" are not valid JSON.') from None
    if arguments is None:
        arguments = {}
    if not isinstance(arguments, Mapping) or not all(isinstance(key, str) for key in arguments):
        raise ActionError('The call\'s "arguments" are not a JSON object.')
    return ToolCall(tool_name(name), dict(arguments), is_closed=set(call) <= _CALL_KEYS)


def _is_meant_as_call(data: object, *, starts_line: bool) -> bool:
    """Tell an untagged call from JSON that prose merely quotes."""
    first = data[0] if isinstance(data, list) else data
    if not isinstance(first, dict):
        return False
    if isinstance(first.get("function"), dict):
        return "name" in first["function"]
    if "arguments" in first or "parameters" in first:
        return "name" in first or "tool_name" in first
    has_only_arguments = all(key == "name" or isinstance(first[key], dict) for key in first)
    return starts_line and "name" in first and set(first) <= {"name", *_ARGUMENT_KEYS} and has_only_arguments


# Calls as Python writes them, and Gemma's objects. Both are rewritten as JSON, since Python's own parser
# takes hundreds of bytes for each character, and refuses the line breaks that models leave in strings.

_LITERAL = re.compile(
    r"""\s*+(?:
      (?P<raw>[rR])?(?P<quote>\"{3}|'{3}|["']|<\|"\|>|<escape>)
    | (?P<function>[\w.]++)\(
    | (?P<key>[\w-]++)\s*+[=:]
    | (?P<word>[\w.+-]++)
    | (?P<open>[\[{(]) | (?P<close>[\]})]) | (?P<separator>[,:])
    )""",
    re.VERBOSE,
)
_PYTHON_ESCAPE = re.compile(r"""\\(?:[\n\\'"abfnrtv]|[0-3]?[0-7]{1,2}|x[\da-fA-F]{2}|u[\da-fA-F]{4})""")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


def _decode_literal(text: str, start: int) -> tuple[Any, int]:
    """Decode one bracketed value, in which `f(k=v)` gives the name and arguments of a call."""
    pieces: list[str] = []
    closers: list[str] = []
    position = start
    while len(pieces) < _MAX_VALUES and (token := _LITERAL.match(text, position)):
        position, piece = token.end(), token[0].strip()
        if token["quote"]:
            string, position = _read_string(token)
            piece = json.dumps(string, ensure_ascii=False)
        elif token["function"] and closers in ([], ["]"]):
            piece = f'{{"name":"{token["function"]}","arguments":{{'
            closers.append("}}")
        elif token["key"]:
            piece = f'"{token["key"]}":'
        elif token["open"]:
            closers.append("}" if piece == "{" else "]")
            piece = piece.replace("(", "[")
        elif token["close"] and closers:
            if pieces[-1] == ",":
                pieces.pop()
            piece = closers.pop()
        pieces.append(_PYTHON_WORDS.get(piece, piece))
        if not closers:
            try:
                return _JSON.decode(" ".join(pieces)), position
            except (ValueError, RecursionError):
                break
    near = text[max(start, position - 20) : position + 20]
    problem = f"The call is malformed near {near!r}. Name each argument, and give it a plain value."
    if len(pieces) == _MAX_VALUES:
        raise ActionError("The call has too many values. Do it in smaller steps.")
    raise _Broken(problem, position)


def _read_string(opener: re.Match[str]) -> tuple[str, int]:
    text, quote, start = opener.string, opener["quote"], opener.end()
    has_escapes = not quote.startswith("<")
    for end in re.compile(rf"\\.|{quote}" if has_escapes else re.escape(quote), re.S).finditer(text, start):
        if end[0] == quote:
            string = text[start : end.start()]
            if has_escapes and not opener["raw"]:
                string = _PYTHON_ESCAPE.sub(lambda escape: codecs.decode(escape[0], "unicode_escape"), string)
            return string, end.end()
    raise ActionError(f"A string in the call is not closed by {quote}.")


# Calls as markup, whose values are not escaped.

_KEY = r"(?P<key>[^<>\n]{1,100}+)"
_MINIMAX_TAG = re.compile(rf"\s*+{re.escape(_MINIMAX)}<(/?[\w-]{{1,100}}+)>")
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
        call, call_end = rf"<tool_call>\s*+{_NAME}", "</tool_call>"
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


def _read_markup(opener: re.Match[str]) -> tuple[ToolCall, int]:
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
            raise _Broken(f"The call gives {key} twice.", position)
        if len(arguments) > _MAX_VALUES:
            raise ActionError("The call has too many values. Do it in smaller steps.")
    if not (end := dialect.call_end.match(text, position)):
        raise _Broken(f"The call to {name} may hold only its arguments, each in its own tags.", position)
    return ToolCall(name, arguments, is_closed=bool(end[1])), end.end()


def _read_minimax(opener: re.Match[str]) -> tuple[ToolCall, int]:
    """Read a call whose elements are named after its arguments. A list is a series of `item` elements."""
    text, position = opener.string, opener.end()
    arguments: dict[str, Any] = {}
    while len(arguments) < _MAX_VALUES and (tag := _MINIMAX_TAG.match(text, position)):
        if (key := tag[1]) == "/invoke":
            return ToolCall(tool_name(opener["minimax"]), arguments), tag.end()
        if (end := text.find(closer := f"{_MINIMAX}</{key}>", tag.end())) < 0:
            raise ActionError(f"The value of {key} is not closed by the right tag.")
        value, position = text[tag.end() : end], end + len(closer)
        items = [x.removesuffix(f"{_MINIMAX}</item>") for x in value.split(f"{_MINIMAX}<item>")[1:]]
        if key in arguments or any(_MINIMAX in item for item in items or [value]):
            break
        arguments[key] = items or value
    raise _Broken(f"The call to {opener['minimax']} may hold only plain values and lists of them.", position)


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
                raise _Broken(problem, tag.end())
        elif tag["last"] is not None or tag["next"]:
            value = text[start : tag.start()]
            if _ends_in_stray_tag(value, key):
                raise _Broken(problem, tag.end())
            return value, tag.end()
        elif tag["tag"] or not (thoughts.is_quoted(tag) or text[tag.start() - 1] == text[tag.end()] == " "):
            raise _Broken(problem, tag.end())
    raise _Broken(problem, first_call_end) if first_call_end else ActionError(problem)


def _ends_in_stray_tag(value: str, key: str) -> bool:
    """Tell whether a value ends with a first, wrong try at closing it, such as `</new>`."""
    tag = re.search(rf"</{_NAMESPACE}(\w++)/?>?\s*+\Z", value[-200:])
    names = (key, "parameter", "function", "invoke", "arg_value", "tool_call")
    return bool(tag and tag[1] in names and f"<{tag[1]}" not in value)


def _without_layout(value: str) -> str:
    """Drop the line breaks that only set a value apart from its tags."""
    for newline in ("\n", "\r\n"):
        if value.startswith(newline):
            return value.removeprefix(newline).removesuffix(newline)
    return value


# Calls as fenced shell blocks. The shell's own quoting decides which fence is the last.

_COMMAND_TOKEN = re.compile(
    rf"""(?P<fence>`{{3,}}+)(?P<language>\w)?
    | (?P<thought>(?<=\n)(?-x:{thoughts.CLOSER})|(?-x:{thoughts.CLOSER})(?=[ \t\r]*+\n))
    | \\[\s\S] | <<<
    | \(\((?:[^()\n]|\([^()\n]*+\))*+\)\)                      # Arithmetic, in which << shifts.
    | \$'(?:[^'\\]++|\\[\s\S])*+'
    | (?<=[a-zA-Z])'(?=(?:s|t|d|m|re|ve|ll)\ [^'\n]*+\n)         # An apostrophe, which bash will report.
    | '[^']*+' | (?P<unclosed>')
    | (?<![^\s;&|(])\#(?:[^\n`]++|`(?!``[ \t\r]*+(?:\n|\Z)))*+  # A comment, up to a fence that ends its line.
    | <<(?P<tabs>-?)[ \t]*+(?P<word>(?:'[^'\n]*+'|"[^"\n]*+"|[^\s;&|<>()'"`])++)
    | (?P<open>["(]) | (?P<close>\)) | (?P<newline>\n)
    """,
    re.VERBOSE,
)
_QUOTED_TOKEN = re.compile(r"""\\[\s\S]|(?P<open>\$\((?!\())|(?P<close>")""")
_LINE = re.compile(r"[^\n]*+\n|[^\n]++")


def _read_shell(opener: re.Match[str]) -> tuple[ToolCall, int]:
    text = opener.string
    margin = text[text.rfind("\n", 0, opener.start()) + 1 : opener.start()]
    margin = margin if margin.isspace() else ""
    fence = _find_closing_fence(opener, margin)
    command = text[opener.end() : fence.start()]
    if opener[0].endswith("\r\n"):
        command = command.replace("\r\n", "\n")
    command = command.removeprefix(margin).replace(f"\n{margin}", "\n").removesuffix("\n")
    call = ToolCall("submit", {}) if command.strip() == "submit" else ToolCall("bash", {"command": command})
    return call, fence.end("fence")


def _find_closing_fence(opener: re.Match[str], margin: str) -> re.Match[str]:
    text, position = opener.string, opener.end()
    problem = "The bash block has no closing fence."
    nesting: list[str] = []
    here_documents: list[re.Match[str]] = []
    while token := (_QUOTED_TOKEN if nesting[-1:] == ['"'] else _COMMAND_TOKEN).search(text, position):
        position = token.end()
        match token.lastgroup:
            case "fence" | "language" if len(token["fence"]) >= len(opener["ticks"]):
                # A fence that opens another block, or one in mid-line, would leave a part of the command.
                line = text[max(0, token.start() - 80) : token.start()].rstrip(" \t")
                is_inline = not line.endswith("\n") and text[position : position + 1].strip()
                if token["language"] or is_inline or here_documents or '"' in nesting:
                    raise _Broken(problem, token.start())
                return token
            case "thought":
                raise _Broken(problem, token.start())
            case "unclosed":
                nesting.append("'")
                break
            case "word":
                here_documents.append(token)
            case "open":
                nesting.append(token[0])
            case "close" if nesting:
                nesting.pop()
            case "newline":
                for document in here_documents:
                    position = _skip_here_document(document, position, margin)
                here_documents.clear()
    if {"'", '"'} & set(nesting):
        raise ActionError("A quote in the bash block is not closed.")
    raise _Broken(problem, len(text))


def _skip_here_document(opener: re.Match[str], start: int, margin: str) -> int:
    word = re.sub(r"""['"\\]""", "", opener["word"])
    for line in _LINE.finditer(opener.string, start):
        content = line[0].rstrip("\r\n").removeprefix(margin).lstrip("\t" if opener["tabs"] else "")
        if content.partition("```")[0] == word or content == f"{word})":
            return line.start() + line[0].index(word) + len(word)
    raise ActionError(f"The here-document is not closed by a line that holds only {word[:64]}.")
