"""Reads rows from JSON Lines, JSON and Parquet files, and a row's fields by type.

The format, compression and encoding are told from the content, never from the file's name. Whatever is wrong
with a file or a field raises an `InputError` that names the place.
"""

import codecs
import functools
import gzip
import io
import json
import math
import os
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from pydantic import ValidationError

from repairgym.errors import InputError
from repairgym.patches.parse import MAX_PATCH_CHARACTERS
from repairgym.task import MAX_VALUES, TooManyValues, as_list
from repairgym.versions import refuse_newer

MAX_ROW = 128 * 2**20
"""The size of the largest row: in characters, or in bytes for a Parquet file."""
_MAX_EXPANSION = 200
"""How many times its own size a file may unpack to, once it is larger than two rows may be."""

_FORMATS = "Give a JSON Lines, JSON or Parquet file."
_CHUNK = 1 << 20
# Joining files leaves their byte-order marks between rows, and on Windows a Ctrl-Z at the end.
_SPACE = re.compile(r"[\s\ufeff\x1a]*")
_LONGEST_TOKEN = len(r"\ud83d\ude00")
_STRUCTURE = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[][{},]', re.DOTALL)
_SEPARATORS = re.compile(r"[\s\ufeff_-]+")

_GZIP_MAGIC = b"\x1f\x8b"
_PARQUET_MAGIC = b"PAR1"
_BATCH_BYTES = 4_000_000
_SMALL_CHUNK = 4_000_000
"""A Parquet column that takes less than this on disk is measured before it is unpacked."""


def oversized(patch: str | None) -> str:
    """Describe how a patch exceeds the size limit, or return an empty string."""
    if patch is None or len(patch) <= MAX_PATCH_CHARACTERS:
        return ""
    return f"has {len(patch):,} characters, over the limit of {MAX_PATCH_CHARACTERS:,}"


@dataclass(frozen=True)
class Row:
    place: str
    """Where the row stands, such as `tasks.jsonl, line 12`."""
    fields: dict[str, Any]
    path: str = ""
    """For an object within a row, the field that holds it."""
    label: str = ""
    """For an object within a row, the row's instance."""

    def __post_init__(self) -> None:
        if not self.path:
            refuse_newer(self.fields, self.place)

    def get(self, field: str) -> Any:
        """Return a field's value, or None if it has none. Data frames write that as NaN."""
        value = self.fields.get(field)
        return None if isinstance(value, float) and math.isnan(value) else value

    def with_columns(self, known: Iterable[str]) -> "Row":
        """Rename the fields that are known columns but for their case, spaces or hyphens."""
        names, fields, spellings = {_folded(name): name for name in known}, {}, dict[str, str]()
        is_ours = self.get("repairgym_format") is not None
        for given, value in self.fields.items():
            name = names.get(_folded(given), given)
            # A row that we stored may carry another spelling along, as a column of the user's own.
            if is_ours and name in self.fields:
                name = given
            earlier = spellings.get(name)
            if earlier is None or self.get(earlier) is None:
                fields[name], spellings[name] = value, given
            elif self.get(given) is not None and not _same(value, fields[name]):
                raise self.error(f"{earlier!r} and {given!r} are one column, but differ. Remove one of them.")
        return replace(self, fields=fields)

    def text(self, field: str, default: str | None = None) -> str:
        value = self._required(field, default)
        if not isinstance(value, str):
            raise self.error(f"`{field}` is of type {type(value).__name__}. Give a string.")
        return value

    def whole_number(self, field: str, default: int | None = None) -> int:
        """Read a whole number. Tables turn 3 into "3", or into 3.0 where the column has gaps."""
        value = self._required(field, default)
        digits = str(value).strip().removesuffix(".0")
        if not (digits.isdecimal() and len(digits) < 19):
            raise self.error(f"`{field}` is {shorten(value)}. Give a whole number, from 0.")
        return int(digits)

    def texts(self, field: str) -> list[str]:
        items = self._items(field)
        if not all(isinstance(item, str) for item in items):
            raise self.error(f"`{field}` is {shorten(items)}. Give a list of strings.")
        return items

    def nested(self, field: str, default: Mapping[str, Any] | None = None) -> "Row":
        """Read an object, which may be stored as JSON text or as a Parquet map."""
        return self._within(field, self._required(field, default))

    def nested_list(self, field: str) -> list["Row"]:
        return [self._within(f"{field}[{index}]", item) for index, item in enumerate(self._items(field))]

    def _items(self, field: str) -> list[Any]:
        value = self._required(field, ())
        try:
            items = as_list(value)
        except TooManyValues:
            raise _too_many_values(self.place) from None
        except ValueError:
            items = None
        if not isinstance(items, list | tuple):
            raise self.error(f"`{field}` is {shorten(value)}. Give a list.")
        return list(items)

    def _within(self, field: str, value: object) -> "Row":
        try:
            if isinstance(value, str) and _has_too_many_values(value, 0):
                raise _too_many_values(self.place)
            value = json.loads(value or "{}") if isinstance(value, str) else value
        except (ValueError, RecursionError) as error:
            raise self.error(f"`{field}` holds broken JSON ({error}). Correct or remove this row.") from None
        if isinstance(value, list) and all(isinstance(item, tuple) and len(item) == 2 for item in value):
            value = dict(value)
        if not isinstance(value, Mapping):
            raise self.error(f"`{field}` is {shorten(value)}. Give an object.")
        return Row(self.place, dict(value), f"{self.path}.{field}".removeprefix("."), self._instance)

    def _required(self, field: str, default: object) -> object:
        value = self.get(field)
        if value is None and default is None:
            raise self.error(f"`{field}` is missing. Correct or remove this row.")
        return default if value is None else value

    def error(self, problem: str) -> InputError:
        """Make an error that names this row's place and, where it has one, its instance."""
        label = f" ({self._instance})" if self._instance else ""
        within = f"in `{self.path}`, " if self.path else ""
        return InputError(f"{self.place}{label}: {within}{problem}")

    @property
    def _instance(self) -> str:
        instance_id = self.fields.get("instance_id")
        return self.label or (instance_id[:200] if isinstance(instance_id, str) else "")

    def invalid(self, error: ValidationError) -> InputError:
        """Turn pydantic's validation errors for this row into one sentence."""
        problems = []
        for detail in error.errors()[:3]:
            field = ".".join(str(part) for part in detail["loc"])
            if detail["type"] == "missing":
                problems.append(f"`{field}` is missing")
            elif detail["type"] == "extra_forbidden":
                problems.append(f"`{field}` is not a known field")
            elif detail["type"].startswith("date_"):
                problems.append(f"`{field}` is {shorten(detail['input'])}: write the date as YYYY-MM-DD")
            else:
                cause = detail["msg"].removeprefix("Value error, ").replace("a valid tuple", "a list")
                cause = cause.removeprefix("Input ")
                problems.append(f"`{field}` is {shorten(detail['input'])}: {cause}" if field else cause)
        return self.error(f"{'; '.join(problems)}. Correct or remove this row.")


def shorten(value: object) -> str:
    text = repr(value[:60] if isinstance(value, str) else value)
    return text if len(text) <= 60 else f"{text[:57]}..."


@functools.lru_cache(1024)
def _folded(name: object) -> str:
    return _SEPARATORS.sub("_", str(name)).strip("_").casefold()


def _same(first: object, second: object) -> bool:
    """Compare two values, of which either may be a list that is stored as text."""
    with suppress(ValueError):
        first, second = as_list(first), as_list(second)
    return bool(first == second)


def _without_lost_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Make a JSON object, and refuse one whose repeated key would drop a value."""
    fields = dict(pairs)
    for key, value in pairs if len(fields) < len(pairs) else ():
        if fields[key] is not value and fields[key] != value:
            raise ValueError(f"{shorten(key)} is given twice, with different values")
    return fields


_DECODER = json.JSONDecoder(object_pairs_hook=_without_lost_keys)


def _has_too_many_values(text: str, start: int) -> bool:
    """Count the parts of the JSON value at `start` without parsing it, which takes far more memory."""
    if len(text) - start <= MAX_VALUES:
        return False
    depth = values = 0
    for token in _STRUCTURE.finditer(text, start):
        mark = text[token.start()]
        depth += (mark in "[{") - (mark in "]}")
        values += mark not in "]}"
        if values > MAX_VALUES or depth <= 0:
            break
    return values > MAX_VALUES


class _JsonReader:
    """Reads JSON rows one at a time, whether they stand one a line, indented, or in a list.

    It holds a window on the text, which grows until the next value fits.
    """

    def __init__(
        self, name: str, file: io.BufferedReader | gzip.GzipFile, packed: Callable[[], int] | None = None
    ) -> None:
        """For a compressed file, `packed` tells how many of its bytes have been read."""
        self._name, self._file, self._packed, self._unpacked = name, file, packed, 0
        self._decoder = codecs.getincrementaldecoder(json.detect_encoding(file.peek(4)[:4]))()
        self._text, self._at = "", 0
        self._line, self._column = 1, 1

    def rows(self) -> Iterator[Row]:
        if self._peek() not in ("{", "[", ""):
            opening = self._text[self._at : self._at + 100].partition("\n")[0].strip()
            raise InputError(f"{self._place()}: {shorten(opening)} is not a JSON row. {_FORMATS}")
        while opening := self._peek():
            yield from self._items() if opening == "[" else [self._row(self._place())]

    def _items(self) -> Iterator[Row]:
        self._advance(self._at + 1)
        number = 0
        while self._peek() != "]":
            number += 1
            yield self._row(f"{self._place()}, row {number}")
            if (following := self._peek()) == ",":
                self._advance(self._at + 1)
            elif following != "]":
                cause = f"Expecting ',' or ']' at column {self._column}" if following else "The list is cut"
                raise self._broken(self._line, cause)
        self._advance(self._at + 1)

    def _row(self, place: str) -> Row:
        while True:
            if _has_too_many_values(self._text, self._at):
                raise _too_many_values(self._place())
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                may_be_cut = error.msg.startswith("Unterm") or len(self._text) - error.pos <= _LONGEST_TOKEN
                if may_be_cut and self._read_more():
                    continue
                raise self._explain(error) from None
            except (RecursionError, ValueError) as error:
                raise InputError(f"{self._place()}: {error}. Correct or remove this row.") from None
            if end - self._at > MAX_ROW:
                raise _too_large(self._place())
            if not isinstance(value, dict):
                raise InputError(
                    f"{place}: expected a JSON object, got {shorten(value)}. Correct or remove this row."
                )
            self._advance(end)
            return Row(place, value)

    def _explain(self, error: json.JSONDecodeError) -> InputError:
        first_line = self._line
        self._advance(error.pos)
        if self._text[self._at : self._at + 1] in ("{", "") and self._column == 1:
            # The parser has run on into the next row.
            return self._broken(first_line, "The row is not closed")
        is_cut = error.msg.startswith("Invalid control") and self._text[self._at] in "\r\n"
        cause = "Unterminated string" if is_cut else error.msg.removesuffix(" at")
        return self._broken(self._line, f"{cause} at column {self._column}")

    def _peek(self) -> str:
        """Skip blanks and return the next character, or an empty string at the end."""
        line, skipped = self._line, 0
        while space := _SPACE.match(self._text, self._at):
            skipped += space.end() - self._at
            if skipped > MAX_ROW:
                raise _too_large(f"{self._name}, line {line}")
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
        """Extend the window, and tell whether the file had more. Doubling it keeps parsing linear."""
        held = len(self._text) - self._at
        if held > MAX_ROW:
            raise _too_large(self._place())
        data = self._file.read(max(min(held, MAX_ROW - held), _CHUNK))
        try:
            more = self._decoder.decode(data, final=not data)
        except UnicodeDecodeError as error:
            if not data or error.encoding != "utf-8":
                raise _damaged(self._name, error) from None
            line = self._line + self._text.count("\n", self._at) + error.object.count(b"\n", 0, error.start)
            raise InputError(
                f"{self._name}, line {line}: this is not UTF-8 text. Save it as JSON or JSON Lines in UTF-8."
            ) from None
        self._unpacked += len(more)
        if self._packed:
            _check_expansion(self._name, self._packed(), self._unpacked)
        if more:
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(data)

    def _place(self) -> str:
        return f"{self._name}, line {self._line}"

    def _broken(self, line: int, cause: str) -> InputError:
        return InputError(f"{self._name}, line {line}: broken JSON ({cause}). Correct or remove this row.")


def _too_large(place: str) -> InputError:
    return InputError(
        f"{place}: the row is over the limit of {MAX_ROW:,} characters. "
        "Remove it, or if it holds many entries, write them one a line."
    )


def _too_many_values(place: str) -> InputError:
    return InputError(
        f"{place}: the row is over the limit of {MAX_VALUES:,} values. "
        "Remove it, or if it holds many entries, write them one a line."
    )


def _check_expansion(name: str, packed: int, unpacked: int) -> None:
    if unpacked > max(2 * MAX_ROW, _MAX_EXPANSION * packed):
        raise InputError(
            f"{name}: it unpacks to over {_MAX_EXPANSION} times its size, as a "
            "decompression bomb does. If you trust it, give its rows as plain JSON Lines."
        )


def read_rows(path: str | os.PathLike[str]) -> Iterator[Row]:
    """Yield a file's rows in order, holding few at a time. An empty file yields none."""
    name = os.fspath(path)
    try:
        with open(os.path.expanduser(name), "rb") as file:
            head = file.peek(len(_PARQUET_MAGIC))
            if head.startswith(_PARQUET_MAGIC):
                yield from _parquet_rows(name, file)
            elif head.startswith(_GZIP_MAGIC):
                packed = file.tell if file.seekable() else None
                yield from _JsonReader(name, gzip.GzipFile(fileobj=file), packed).rows()
            else:
                yield from _JsonReader(name, file).rows()
    except FileNotFoundError:
        raise InputError(f"{name}: no such file. Check the path.") from None
    except IsADirectoryError:
        raise InputError(f"{name}: this is a folder. {_FORMATS}") from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise _damaged(name, error) from None
    except OSError as error:
        raise InputError(f"{name}: {error.strerror or error}. Check the path and its permissions.") from None


def _parquet_rows(name: str, file: io.BufferedReader) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    number, unpacked, packed = 0, 0, os.fstat(file.fileno()).st_size
    try:
        # By default a whole row group is read at once, and one group often holds the whole set.
        table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        for column, count in Counter(table.schema_arrow.names).items():
            if count > 1:
                raise InputError(f"{name}: there are {count} columns named {shorten(column)}. Keep one.")
        for index in range(table.num_row_groups):
            group = table.metadata.row_group(index)
            chunks = [group.column(column) for column in range(group.num_columns)]
            rows, values = max(group.num_rows, 1), sum(chunk.num_values for chunk in chunks)
            place = f"{name}, row {number + 1}{' or a later one' * (rows > 1)}"
            if values > MAX_VALUES * rows:
                raise _too_many_values(place)
            size = 0
            for added in _chunk_sizes(file, table, index):
                size += added
                if size > MAX_ROW * rows:
                    raise _too_large(place)
                _check_expansion(name, packed, unpacked + size)
            batch_size = max(1, min(64, _BATCH_BYTES * rows // (size + 1)))
            # This encoding stores only how each text differs from the last, so no size can be foreseen.
            if any("DELTA_BYTE_ARRAY" in chunk.encodings for chunk in chunks):
                batch_size = 1
            for batch in table.iter_batches(batch_size, row_groups=[index], use_threads=False):
                for offset in range(len(batch) if batch.nbytes > MAX_ROW else 0):
                    if batch.slice(offset, 1).nbytes > MAX_ROW:
                        raise _too_large(f"{name}, row {number + offset + 1}")
                if values > MAX_VALUES and sum(map(len, _leaves(batch.columns))) > MAX_VALUES:
                    raise _too_many_values(f"{name}, row {number + 1}{' or a later one' * (len(batch) > 1)}")
                unpacked += batch.nbytes
                _check_expansion(name, packed, unpacked)
                for fields in batch.to_pylist():
                    number += 1
                    yield Row(f"{name}, row {number}", fields)
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise _damaged(name, error) from None


def _chunk_sizes(file: io.BufferedReader, table: Any, index: int) -> Iterator[int]:
    """Yield sizes that add up to a row group's in memory, those that need no reading first.

    The file states a repeated text's size only once, so such texts are counted while they are still shared.
    """
    import pyarrow.compute
    import pyarrow.parquet

    group, shared = table.metadata.row_group(index), []
    for column in range(group.num_columns):
        chunk = group.column(column)
        yield chunk.total_uncompressed_size + chunk.num_values * max(table.schema.column(column).length, 4)
        is_small = chunk.total_compressed_size < _SMALL_CHUNK
        if chunk.physical_type == "BYTE_ARRAY" and chunk.has_dictionary_page and is_small:
            shared.append(column)
    reader = pyarrow.parquet.ParquetReader()
    reader.open(file, metadata=table.metadata, read_dictionary=shared, pre_buffer=False)
    for column in shared:
        for batch in reader.iter_batches(1 << 16, [index], [column], use_threads=False):
            for leaf in filter(lambda x: pyarrow.types.is_dictionary(x.type), _leaves(batch.columns)):
                lengths = pyarrow.compute.binary_length(leaf.dictionary)
                repeated = pyarrow.compute.sum(lengths.take(leaf.indices), min_count=0).as_py()
                yield max(repeated - leaf.dictionary.nbytes, 0)


def _leaves(arrays: Iterable[Any]) -> Iterator[Any]:
    """Yield the Arrow arrays of plain values that lie within lists, maps and structs."""
    import pyarrow

    for array in arrays:
        if isinstance(array, pyarrow.StructArray):
            yield from _leaves(array.flatten())
        else:
            yield from _leaves([array.values]) if hasattr(array, "values") else [array]


def _damaged(name: str, cause: Exception) -> InputError:
    return InputError(f"{name}: the file is damaged or cut short ({cause}). Download or write it again.")
