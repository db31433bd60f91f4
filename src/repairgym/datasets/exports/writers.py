"""Rows to JSON Lines, JSON and Parquet, a few at a time."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from repairgym.datasets.exports.formats import Fields, Format
from repairgym.errors import InputError

_GROUP_BYTES = 16_000_000
_GROUP_ROWS = 1000

_as_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


class Writer(Protocol):
    def write(self, row: Fields) -> None: ...

    def close(self) -> None: ...


class _JsonLines:
    def __init__(self, path: Path, form: Format) -> None:
        # A lone surrogate becomes "?", because Arrow refuses a file that holds one.
        self._file = open(path, "w", encoding="utf-8", errors="replace", newline="\n")  # noqa: SIM115
        self._encode: Callable[[Any], str] = json.dumps if form.is_byte_exact else _as_json

    def write(self, row: Fields) -> None:
        self._file.write(self._line(row) + "\n")

    def close(self) -> None:
        self._file.close()

    def _line(self, row: Fields) -> str:
        line = self._encode(row)
        # JSON allows these in a string, but `str.splitlines` would end the row there.
        for character in "\x85\u2028\u2029":
            line = line.replace(character, f"\\u{ord(character):04x}")
        return line


class _JsonArray(_JsonLines):
    _before_row = "[\n"

    def write(self, row: Fields) -> None:
        self._file.write(self._before_row + self._line(row))
        self._before_row = ",\n"

    def close(self) -> None:
        with self._file:
            self._file.write("\n]\n")


class _Parquet:
    """Free-form values are of Parquet's JSON type. A struct would give each call every tool's arguments."""

    def __init__(self, path: Path, form: Format) -> None:
        import pyarrow
        import pyarrow.parquet

        def schema(json_type: Any) -> Any:
            def arrow_type(kind: str) -> Any:
                if kind.endswith("[]"):
                    return pyarrow.list_(arrow_type(kind.removesuffix("[]")))
                return json_type if kind == "json" else pyarrow.type_for_alias(kind)

            return pyarrow.schema({name: arrow_type(kind) for name, kind in form.columns.items()})

        self._arrow, self._form = pyarrow, form
        self._schema, self._storage = schema(pyarrow.json_()), schema(pyarrow.string())
        self._file = pyarrow.parquet.ParquetWriter(path, self._schema, compression="zstd")
        self._columns: dict[str, list[Any]] = {name: [] for name in form.columns}
        self._rows = self._bytes = 0

    def write(self, row: Fields) -> None:
        for name, kind in self._form.columns.items():
            value = row[name]
            if kind == "json[]":
                value = [_as_json(item).encode(errors="replace") for item in value]
                self._bytes += sum(map(len, value))
            elif kind.endswith("[]"):
                # Python's numbers take many times the room of Arrow's.
                value = self._arrow.array([value], self._storage.field(name).type)
                self._bytes += value.nbytes
            elif kind in ("json", "string"):
                value = self._encoded(_as_json(value) if kind == "json" else value, row)
                self._bytes += len(value)
            self._columns[name].append(value)
        self._rows += 1
        if self._bytes >= _GROUP_BYTES or self._rows >= _GROUP_ROWS:
            self._flush()

    def _encoded(self, text: str, row: Fields) -> bytes:
        try:
            return text.encode(errors="strict" if self._form.is_byte_exact else "replace")
        except UnicodeEncodeError:
            raise InputError(
                f"{row['instance_id']}: its patch holds bytes that are not UTF-8, which Parquet cannot "
                "store as text. Export to a .jsonl file."
            ) from None

    def _flush(self) -> None:
        arrays = []
        for field in self._storage:
            values = self._columns[field.name][: self._rows]
            is_converted = isinstance(values[0], self._arrow.Array)
            arrays.append(
                (self._arrow.chunked_array if is_converted else self._arrow.array)(values, field.type)
            )
        self._columns = {name: [] for name in self._columns}
        self._rows = self._bytes = 0
        self._file.write_table(self._arrow.table(arrays, schema=self._storage).cast(self._schema))

    def close(self) -> None:
        try:
            if self._rows:
                self._flush()
        finally:
            self._file.close()


WRITERS: dict[str, Callable[[Path, Format], Writer]] = {
    ".jsonl": _JsonLines,
    ".json": _JsonArray,
    ".parquet": _Parquet,
}
