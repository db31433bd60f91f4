"""Reads a Dockerfile's instructions, and expands their words as Docker does.

dockerfile-parse finds the instructions. It knows no here-documents and no modifiers of variables.
"""

import io
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

from repairgym.errors import BuildError

MAX_BYTES = 1 << 20
_QUOTED = r""""(?:[^"\\]|\\.)*+"|'[^']*+'"""
_WORD = re.compile(rf"""(?:{_QUOTED}|\$\{{[^}}]*+\}}|\\.|\S)++""")
_FLAG = re.compile(rf"""--([a-z-]+)(?:=((?:{_QUOTED}|\S)*+))?(?:\s+|$)""")
_HEREDOC = re.compile(r"\d*<<(-?)([^<]+)")
_BRACED = r"\$\{(?:[^{}]|\{[^{}]*+\})*+\}"
_VARIABLE = rf"{_BRACED}|\$\w+"
_IN_WORD = re.compile(rf"{_QUOTED}|\\.|{_VARIABLE}", re.DOTALL | re.ASCII)
_IN_QUOTES = re.compile(rf'\\["$\\]|{_VARIABLE}', re.ASCII)
_IN_DOCUMENT = re.compile(rf"\\[$\\]|{_VARIABLE}", re.ASCII)
_MODIFIED = re.compile(r"\$\{?(\w+)(?:(:?)([-+])(.*))?", re.DOTALL | re.ASCII)
_BACKTICK_ESCAPES = re.compile(r"(?i)(#\s*\w+\s*=.*\n)*#\s*escape\s*=\s*`")


@dataclass(frozen=True)
class HereDocument:
    name: str
    text: str
    is_literal: bool
    """Its name was quoted, so its variables are not expanded."""


@dataclass(frozen=True)
class Instruction:
    line: int
    name: str
    """Such as `RUN`, in capitals."""
    flags: tuple[tuple[str, str], ...]
    value: str
    """What follows the flags, with its lines joined."""
    documents: tuple[HereDocument, ...] = ()

    @property
    def as_json(self) -> list[str] | None:
        """Give the arguments, if they are written as a JSON list of strings."""
        with suppress(ValueError, RecursionError):
            found = json.loads(self.value)
            if isinstance(found, list) and all(isinstance(item, str) for item in found):
                return found
        return None

    @property
    def words(self) -> list[str]:
        """Split the value at spaces outside quotes. The words keep their quotes, for `expand`."""
        return _WORD.findall(self.value)

    def __str__(self) -> str:
        text = " ".join(f"{self.name} {self.value}".split())
        return f"line {self.line} ({text if len(text) <= 60 else text[:57] + '...'})"


def parse(data: bytes) -> list[Instruction]:
    if len(data) > MAX_BYTES:
        raise BuildError(
            f"It is over the limit of {MAX_BYTES >> 20} MB. Move data into files, and COPY them."
        )
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise BuildError(f"It is not UTF-8 ({error}). Save it as that.") from None
    if _BACKTICK_ESCAPES.match(text):
        raise BuildError("The `escape` directive is not supported. Use backslashes.")
    return list(_instructions(re.split(r"\r\n?|\n", text)))


def _instructions(lines: list[str]) -> Iterator[Instruction]:
    from dockerfile_parse import DockerfileParser

    start = 0
    while start < len(lines):
        # Docker skips an empty line inside an instruction, as it does a comment.
        rest = "".join(f"{line if line.strip() else '#'}\n" for line in lines[start:])
        found = DockerfileParser(fileobj=io.BytesIO(f"{rest}\n".encode())).structure
        offset, start = start, len(lines)
        for each in (x for x in found if x["instruction"] != "COMMENT"):
            name, value, flags = each["instruction"], each["value"].strip(), []
            while flag := _FLAG.match(value):
                flags.append((flag[1], flag[2] or ""))
                value = value[flag.end() :]
            end = offset + each["endline"] + 1
            documents, after = _documents(value, lines, end) if name in ("RUN", "COPY", "ADD") else ((), end)
            yield Instruction(offset + each["startline"] + 1, name, tuple(flags), value, documents)
            if documents:
                start = after
                break


def _documents(value: str, lines: list[str], at: int) -> tuple[tuple[HereDocument, ...], int]:
    """Read the here-documents that an instruction opens, and give the line that follows them."""
    documents = []
    for opening in filter(
        None, map(_HEREDOC.fullmatch, _WORD.findall(re.sub(r"(<<-?)[ \t]+", r"\1", value)))
    ):
        name, body = re.sub(r"""['"\\]""", "", opening[2]), []
        for line in lines[at:]:
            if (line := line.lstrip("\t") if opening[1] else line) == name:
                break
            body.append(f"{line}\n")
        else:
            raise BuildError(f"The here-document {name} of line {at} has no end. Add a line with that word.")
        documents.append(HereDocument(name, "".join(body), is_literal=name != opening[2]))
        at += len(body) + 1
    return tuple(documents), at


def is_here_document(word: str) -> bool:
    return bool(_HEREDOC.fullmatch(word))


def expand(word: str, variables: Mapping[str, str]) -> str:
    """Remove a word's quotes and escapes, and fill in its variables."""
    return _substituted(_IN_WORD, word, variables)


def expand_document(document: HereDocument, variables: Mapping[str, str]) -> str:
    return document.text if document.is_literal else _substituted(_IN_DOCUMENT, document.text, variables)


def _substituted(pattern: re.Pattern[str], text: str, variables: Mapping[str, str]) -> str:
    def replacement(found: re.Match[str]) -> str:
        part = found[0]
        if part[0] == "\\":
            return part[1:]
        if part[0] == "$":
            return _value(part, variables)
        return part[1:-1] if part[0] == "'" else _substituted(_IN_QUOTES, part[1:-1], variables)

    return pattern.sub(replacement, text)


def _value(reference: str, variables: Mapping[str, str]) -> str:
    if not (found := _MODIFIED.fullmatch(reference.removesuffix("}"))):
        raise BuildError(f"{reference} is not supported. Use ${{NAME}}, ${{NAME:-x}} or ${{NAME:+x}}.")
    name, colon, sign, other = found.groups()
    is_set = bool(variables.get(name)) if colon else name in variables
    if sign and is_set == (sign == "+"):
        return expand(other, variables)
    return "" if sign == "+" else variables.get(name, "")
