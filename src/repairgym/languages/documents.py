"""Reads XML, TOML and INI that an agent may have written, in linear time.

Each parser gives None for a text that is malformed, or that has a shape on which its library takes too long.
"""

import configparser
import re
import tomllib
from typing import Any
from xml.etree import ElementTree
from xml.parsers import expat

from repairgym.patches.changes import Tree

_DEEPEST_ELEMENT = 100
_MOST_INI_CHARACTERS, _MOST_INI_LINES = 2**20, 10_000
_WIDE_GAP = re.compile(r"(?<![^\S\n])[^\S\n]{200}")
_KEY_PART = r"""[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_DEEP_KEY = re.compile(rf"(?m)(?:^[ \t]*+\[{{0,2}}+|[{{,])(?:{_KEY_PART}\.){{50}}")


def read_text(files: Tree, path: str) -> str:
    """Decode a file as UTF-8, with or without a byte-order mark. A missing file is empty."""
    return files[path].data.decode("utf-8-sig", "replace") if path in files else ""


def read_xml(document: bytes | str) -> ElementTree.Element | None:
    """Parse XML, and drop the tags' namespaces, whose address ElementTree would copy into each tag."""
    builder, parser, depth = ElementTree.TreeBuilder(), expat.ParserCreate(), 0

    def start(tag: str, attributes: dict[str, str]) -> None:
        nonlocal depth
        if (depth := depth + 1) > _DEEPEST_ELEMENT:
            raise ValueError("nested too deeply")
        builder.start(tag.rpartition(":")[2], attributes)

    def end(tag: str) -> None:
        nonlocal depth
        depth -= 1
        builder.end(tag.rpartition(":")[2])

    def refuse(*_: object) -> None:
        raise ValueError("a document type can define entities, which name files or grow without bound")

    parser.StartElementHandler, parser.EndElementHandler = start, end
    parser.CharacterDataHandler, parser.StartDoctypeDeclHandler = builder.data, refuse
    parser.buffer_text = True
    try:
        parser.Parse(document, True)
    except (expat.ExpatError, ValueError, LookupError):
        return None
    return builder.close()


def read_toml(text: str) -> dict[str, Any] | None:
    try:
        # tomllib keeps every prefix of a dotted key.
        return None if _DEEP_KEY.search(text) else tomllib.loads(text)
    except (ValueError, RecursionError):
        return None


def read_ini(text: str, *, strict: bool) -> dict[str, dict[str, str]] | None:
    """Parse an INI file. With `strict`, a section or key that is given twice is a fault."""
    # configparser rescans a gap from each of its characters, and copies its message for each bad line.
    if len(text) > _MOST_INI_CHARACTERS or text.count("\n") > _MOST_INI_LINES or _WIDE_GAP.search(text):
        return None
    parser = configparser.ConfigParser(interpolation=None, strict=strict)
    try:
        parser.read_string(text)
    except (configparser.Error, AttributeError):  # The latter for a line that continues a bad one.
        return None
    if len(parser.defaults()) * len(parser) > _MOST_INI_LINES:  # Each section inherits them all.
        return None
    return {name: dict(parser[name]) for name in parser.sections()}
