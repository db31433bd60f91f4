"""The one place that reads rows from JSON Lines, JSON and Parquet files.

Compression and encoding are told from the content, so a file saved on Windows reads like any other.
Whatever is wrong with a file becomes an `InputError` that names the place.
"""

import gzip
import io
import itertools
import json
import os
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from repairgym.errors import InputError

_GZIP_MAGIC = b"\x1f\x8b"
_PARQUET_MAGIC = b"PAR1"
_FORMATS = "Give a JSON Lines, JSON or Parquet file."
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")
_SPACE = re.compile(r"\s*")


@dataclass(frozen=True)
class Row:
    place: str
    """Where the row stands, such as `tasks.jsonl, line 12`."""
    fields: dict[str, Any]

    def error(self, problem: str) -> InputError:
        """An error that names this row's place and, where it has one, its instance."""
        instance_id = self.fields.get("instance_id")
        label = f" ({instance_id})" if instance_id and isinstance(instance_id, str) else ""
        return InputError(f"{self.place}{label}: {problem}")

    def invalid(self, error: ValidationError) -> InputError:
        """Pydantic's complaints about this row, as one sentence."""
        problems = []
        for detail in error.errors()[:3]:
            field = ".".join(str(part) for part in detail["loc"])
            if detail["type"] == "missing":
                problems.append(f"`{field}` is missing")
            elif detail["type"] == "extra_forbidden":
                problems.append(f"`{field}` is not a known field")
            elif detail["type"].startswith("date_"):
                problems.append(f"`{field}` is {_shorten(detail['input'])}: write the date as YYYY-MM-DD")
            else:
                cause = detail["msg"].removeprefix("Value error, ").replace("a valid tuple", "a list")
                cause = cause.removeprefix("Input ")
                problems.append(f"`{field}` is {_shorten(detail['input'])}: {cause}" if field else cause)
        return self.error(f"{'; '.join(problems)}. Correct or remove this row.")


def read_rows(path: str | os.PathLike[str]) -> Iterator[Row]:
    """Yield a file's rows in order; JSON Lines and Parquet are streamed. An empty file yields none."""
    name = os.fspath(path)
    try:
        with open(os.path.expanduser(name), "rb") as file:
            head = file.peek(len(_PARQUET_MAGIC))
            if head.startswith(_PARQUET_MAGIC):
                yield from _parquet_rows(name, file)
            elif head.startswith(_GZIP_MAGIC):
                yield from _json_rows(name, gzip.GzipFile(fileobj=file))
            else:
                yield from _json_rows(name, file)
    except FileNotFoundError:
        raise InputError(f"{name}: no such file. Check the path.") from None
    except IsADirectoryError:
        raise InputError(f"{name}: this is a folder. {_FORMATS}") from None
    except (EOFError, zlib.error, gzip.BadGzipFile, UnicodeDecodeError) as error:
        raise _damaged(name, error) from None
    except OSError as error:
        raise InputError(f"{name}: {error.strerror or error}. Check the path and its permissions.") from None


def _parquet_rows(name: str, file: io.BufferedReader) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(file).iter_batches(batch_size=256)
        records = itertools.chain.from_iterable(batch.to_pylist() for batch in batches)
        for number, fields in enumerate(records, 1):
            yield Row(f"{name}, row {number}", fields)
    except (pyarrow.ArrowException, OSError) as error:
        raise _damaged(name, error) from None


def _json_rows(name: str, file: io.BufferedReader | gzip.GzipFile) -> Iterator[Row]:
    lines = itertools.dropwhile(lambda numbered: not numbered[1].strip(), _lines(name, file))
    first = next(lines, None)
    if first is None:
        return
    first_number, first_line = first
    opening = first_line.strip()
    if not opening.startswith(("{", "[")):
        raise InputError(f"{name}, line {first_number}: {_shorten(opening)} is not a JSON row. {_FORMATS}")
    # Files are often misnamed: a list or indented objects under .jsonl, or one row a line under .json.
    is_indented = opening == "{" or opening.startswith("[")
    if ".jsonl" in Path(name.lower()).suffixes and not is_indented:
        for number, line in itertools.chain([first], lines):
            yield from _rows_in(name, number, line.rstrip())
    else:
        yield from _rows_in(name, first_number, first_line + "".join(line for _, line in lines))


def _lines(name: str, file: io.BufferedReader | gzip.GzipFile) -> Iterator[tuple[int, str]]:
    """Numbered lines. Unlike `str.splitlines`, a text stream does not break at U+2028."""
    encoding = json.detect_encoding(file.peek(4)[:4])
    with io.TextIOWrapper(file, encoding, errors="surrogateescape") as text:
        for number, line in enumerate(text, 1):
            if not line.isascii() and _UNDECODED_BYTE.search(line):
                raise InputError(f"{name}, line {number}: this is not UTF-8 text. Save the file as UTF-8.")
            # Joining files leaves their byte-order marks at the start of later lines.
            yield number, line.removeprefix("\ufeff")


def _rows_in(name: str, first_line: int, text: str) -> Iterator[Row]:
    """The rows of one or more JSON values in a row: an object is one, a list holds many."""
    decoder = json.JSONDecoder()
    line, end = first_line, 0
    counted = 0
    while (start := _skip_space(text, end)) < len(text):
        line += text.count("\n", counted, start)
        counted = start
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise InputError(
                f"{name}, line {first_line + error.lineno - 1}: broken JSON "
                f"({error.msg.removesuffix(' at')} at column {error.colno}). Correct or remove this row."
            ) from None
        except (RecursionError, ValueError) as error:
            raise InputError(f"{name}, line {line}: {error}. Correct or remove this row.") from None
        if isinstance(value, list):
            yield from (_row(f"{name}, row {number}", item) for number, item in enumerate(value, 1))
        else:
            yield _row(f"{name}, line {line}", value)


def _skip_space(text: str, position: int) -> int:
    match = _SPACE.match(text, position)
    return match.end() if match else position


def _row(place: str, value: object) -> Row:
    if not isinstance(value, dict):
        raise InputError(
            f"{place}: expected a JSON object, got {_shorten(value)}. Correct or remove this row."
        )
    return Row(place, value)


def _damaged(name: str, cause: Exception) -> InputError:
    return InputError(f"{name}: the file is damaged or cut short ({cause}). Download or write it again.")


def _shorten(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."
