"""Reading JSON values one at a time, whether they stand one a line, indented, or in a list."""

import json
import re
from collections.abc import Callable, Iterator
from typing import TextIO

from repairgym.datasets import limits
from repairgym.datasets.row import shorten
from repairgym.errors import InputError

FORMATS = "Give a JSON Lines, JSON or Parquet file."
_CHUNK = 1 << 20
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")
# Joining files leaves their byte-order marks between rows, and on Windows a Ctrl-Z at the end.
_SPACE = re.compile(r"[\s\ufeff\x1a]*")
_LONGEST_TOKEN = len(r"\ud83d\ude00")
_DECODER = json.JSONDecoder()


class JsonStream:
    """A window on a text that grows until it holds the next value. The file's name decides nothing."""

    def __init__(self, name: str, file: TextIO, packed: Callable[[], int] | None = None) -> None:
        """For a compressed file, `packed` tells how many of its bytes have been read."""
        self._name, self._file, self._packed, self._unpacked = name, file, packed, 0
        self._text, self._at = "", 0
        self._line, self._column = 1, 1

    def values(self) -> Iterator[tuple[str, object]]:
        """Each value with its place. A list gives its items."""
        if self._peek() not in ("{", "[", ""):
            opening = self._text[self._at : self._at + 100].partition("\n")[0].strip()
            raise InputError(f"{self._place()}: {shorten(opening)} is not a JSON row. {FORMATS}")
        while opening := self._peek():
            if opening == "[":
                yield from self._items()
            else:
                yield self._place(), self._value()

    def _items(self) -> Iterator[tuple[str, object]]:
        self._advance(self._at + 1)
        number = 0
        while self._peek() != "]":
            number += 1
            yield f"{self._place()}, row {number}", self._value()
            if (following := self._peek()) == ",":
                self._advance(self._at + 1)
            elif following != "]":
                cause = f"Expecting ',' or ']' at column {self._column}" if following else "The list is cut"
                raise self._broken(self._line, cause)
        self._advance(self._at + 1)

    def _value(self) -> object:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                may_be_cut = error.msg.startswith("Unterm") or len(self._text) - error.pos <= _LONGEST_TOKEN
                if may_be_cut and self._read_more():
                    continue
                raise self._explain(error) from None
            except (RecursionError, ValueError) as error:
                raise InputError(f"{self._place()}: {error}. Correct or remove this row.") from None
            if end - self._at > limits.MAX_ROW:
                raise too_large(self._place())
            if not self._text.isascii() and (byte := _UNDECODED_BYTE.search(self._text, self._at, end)):
                self._advance(byte.start())
                raise InputError(f"{self._place()}: this is not UTF-8 text. Save the file as UTF-8.")
            self._advance(end)
            return value

    def _explain(self, error: json.JSONDecodeError) -> InputError:
        first_line = self._line
        self._advance(error.pos)
        if self._text[self._at : self._at + 1] in ("{", "") and self._column == 1:
            # The parser has run on into the next row.
            return self._broken(first_line, "The row is not closed")
        is_cut = error.msg.startswith("Invalid control") and self._text[self._at] == "\n"
        cause = "Unterminated string" if is_cut else error.msg.removesuffix(" at")
        return self._broken(self._line, f"{cause} at column {self._column}")

    def _peek(self) -> str:
        """The next character that is not blank, or nothing at the end."""
        line, skipped = self._line, 0
        while space := _SPACE.match(self._text, self._at):
            skipped += space.end() - self._at
            if skipped > limits.MAX_ROW:
                raise too_large(f"{self._name}, line {line}")
            self._advance(space.end())
            if self._at < len(self._text) or not self._read_more():
                break
        return self._text[self._at : self._at + 1]

    def _advance(self, position: int) -> None:
        if (newline := self._text.rfind("\n", self._at, position)) < 0:
            self._column += position - self._at
        else:
            self._line += self._text.count("\n", self._at, position)
            self._column = position - newline
        self._at = position

    def _read_more(self) -> bool:
        """Doubling what is held keeps the parsing of a long value linear."""
        held = len(self._text) - self._at
        if held > limits.MAX_ROW:
            raise too_large(self._place())
        more = self._file.read(min(max(held, _CHUNK), limits.MAX_ROW + 1 - held))
        self._unpacked += len(more)
        if self._packed and self._unpacked > max(2 * limits.MAX_ROW, limits.MAX_EXPANSION * self._packed()):
            raise InputError(
                f"{self._name}: it unpacks to over {limits.MAX_EXPANSION} times its size, as a "
                "decompression bomb does. If you trust it, unpack it and give the result."
            )
        if more:
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _place(self) -> str:
        return f"{self._name}, line {self._line}"

    def _broken(self, line: int, cause: str) -> InputError:
        return InputError(f"{self._name}, line {line}: broken JSON ({cause}). Correct or remove this row.")


def too_large(place: str) -> InputError:
    return InputError(
        f"{place}: the row is over the limit of {limits.MAX_ROW:,} characters. "
        "Remove it, or if it holds many entries, write them one a line."
    )
