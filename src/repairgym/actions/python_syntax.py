"""Reads calls as Python writes them, and Gemma's objects.

Both are rewritten as JSON, since Python's own parser takes hundreds of bytes for each character, and refuses
the line breaks that models leave in strings.
"""

import codecs
import json
import re
from typing import Any

from repairgym.actions.calls import MAX_VALUES, ActionError, BrokenCall
from repairgym.actions.json_syntax import DECODER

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


def decode_literal(text: str, start: int) -> tuple[Any, int]:
    """Decode one bracketed value, in which `f(k=v)` gives the name and arguments of a call."""
    pieces: list[str] = []
    closers: list[str] = []
    position = start
    while len(pieces) < MAX_VALUES and (token := _LITERAL.match(text, position)):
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
                return DECODER.decode(" ".join(pieces)), position
            except (ValueError, RecursionError):
                break
    near = text[max(start, position - 20) : position + 20]
    problem = f"The call is malformed near {near!r}. Name each argument, and give it a plain value."
    if len(pieces) == MAX_VALUES:
        raise ActionError("The call has too many values. Do it in smaller steps.")
    raise BrokenCall(problem, position)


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
