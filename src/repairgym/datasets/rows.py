"""The one place that reads rows from JSON Lines, JSON and Parquet files.

Compression and encoding are told from the content, so a file saved on Windows reads like any other.
Whatever is wrong with a file becomes an `InputError` that names the place.
"""

import gzip
import io
import json
import os
import zlib
from collections.abc import Callable, Iterator

from repairgym.datasets import limits
from repairgym.datasets.json_stream import FORMATS, JsonStream, too_large
from repairgym.datasets.row import Row, shorten
from repairgym.errors import InputError

_GZIP_MAGIC = b"\x1f\x8b"
_PARQUET_MAGIC = b"PAR1"
_BATCH_BYTES = 4_000_000


def read_rows(path: str | os.PathLike[str]) -> Iterator[Row]:
    """Yield a file's rows in order, holding few at a time. An empty file yields none."""
    name = os.fspath(path)
    try:
        with open(os.path.expanduser(name), "rb") as file:
            head = file.peek(len(_PARQUET_MAGIC))
            if head.startswith(_PARQUET_MAGIC):
                yield from _parquet_rows(name, file)
            elif head.startswith(_GZIP_MAGIC):
                yield from _json_rows(
                    name, gzip.GzipFile(fileobj=file), file.tell if file.seekable() else None
                )
            else:
                yield from _json_rows(name, file, None)
    except FileNotFoundError:
        raise InputError(f"{name}: no such file. Check the path.") from None
    except IsADirectoryError:
        raise InputError(f"{name}: this is a folder. {FORMATS}") from None
    except (EOFError, zlib.error, gzip.BadGzipFile, UnicodeDecodeError) as error:
        raise _damaged(name, error) from None
    except OSError as error:
        raise InputError(f"{name}: {error.strerror or error}. Check the path and its permissions.") from None


def _parquet_rows(name: str, file: io.BufferedReader) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    number = 0
    try:
        # By default a whole row group is read at once, and one group often holds the whole set.
        table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        for index in range(table.num_row_groups):
            group = table.metadata.row_group(index)
            mean_size = group.total_byte_size // max(group.num_rows, 1)
            if mean_size > limits.MAX_ROW:
                raise too_large(f"{name}, row {number + 1}{' or a later one' * (group.num_rows > 1)}")
            batch_size = max(1, min(64, _BATCH_BYTES // (mean_size + 1)))
            for batch in table.iter_batches(batch_size, row_groups=[index], use_threads=False):
                for offset in range(len(batch) if batch.nbytes > limits.MAX_ROW else 0):
                    if batch.slice(offset, 1).nbytes > limits.MAX_ROW:
                        raise too_large(f"{name}, row {number + offset + 1}")
                for fields in batch.to_pylist():
                    number += 1
                    yield Row(f"{name}, row {number}", fields)
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise _damaged(name, error) from None


def _json_rows(
    name: str, file: io.BufferedReader | gzip.GzipFile, packed: Callable[[], int] | None
) -> Iterator[Row]:
    encoding = json.detect_encoding(file.peek(4)[:4])
    with io.TextIOWrapper(file, encoding, errors="surrogateescape") as text:
        for place, value in JsonStream(name, text, packed).values():
            if not isinstance(value, dict):
                raise InputError(
                    f"{place}: expected a JSON object, got {shorten(value)}. Correct or remove this row."
                )
            yield Row(place, value)


def _damaged(name: str, cause: Exception) -> InputError:
    return InputError(f"{name}: the file is damaged or cut short ({cause}). Download or write it again.")
