import gzip
import json

import pyarrow
import pyarrow.parquet
import pytest

from repairgym.datasets.rows import read_rows
from repairgym.errors import InputError

ROWS = [{"id": "a", "text": "café \u2028 \x85 one\r\ntwo"}, {"id": "b", "text": None}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
LIST = json.dumps(ROWS, indent=2, ensure_ascii=False)

SPELLINGS = {
    "plain.jsonl": LINES.encode(),
    "no-final-newline.jsonl": LINES.rstrip("\n").encode(),
    "bom.jsonl": LINES.encode("utf-8-sig"),
    "joined-boms.jsonl": b"".join(f"{json.dumps(row)}\n".encode("utf-8-sig") for row in ROWS),
    "powershell.jsonl": LINES.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-without-bom.jsonl": LINES.encode("utf-16-be"),
    "crlf.jsonl": LINES.replace("\n", "\r\n").encode(),
    "blank-lines.jsonl": ("\n" + LINES.replace("\n", "\n \t\n")).encode(),
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS).encode(),
    "list.jsonl": LIST.encode(),
    "packed.jsonl.gz": gzip.compress(LINES.encode()),
    "packed-powershell.jsonl.gz": gzip.compress(LINES.encode("utf-16")),
    "already-unpacked.jsonl.gz": LINES.encode(),
    "list.json": LIST.encode(),
    "powershell.json": LIST.replace("\n", "\r\n").encode("utf-16"),
    "lines.json": LINES.encode(),
    "no-suffix": LINES.encode(),
}

BROKEN = {
    "cut.jsonl": (b'{"a": 1}\n\n{"a": "b\n{"a": 3}\n', r"line 3: broken JSON \(Unterminated string"),
    "unclosed.jsonl": (b'{"a": 1\n{"a": 2}\n', "line 1: broken JSON"),
    "comma.json": (b'\n[\n{"a": 1}\n{"a": 2}\n]', "line 4: broken JSON"),
    "number.jsonl": (b'{"a": 1}\n7\n', "line 2: expected a JSON object, got 7"),
    "strings.json": (b'[{"a": 1}, "b"]', "row 2: expected a JSON object, got 'b'"),
    "latin.jsonl": ('{"a": 1}\n{"a": "é"}\n'.encode("cp1252"), "line 2: this is not UTF-8"),
    "table.csv": (b"id,repo\n1,a/b\n", "line 1: 'id,repo' is not a JSON row. Give a JSON Lines"),
    "cut.jsonl.gz": (gzip.compress(LINES.encode())[:-12], "damaged or cut short"),
    "cut-utf-16.jsonl": (LINES.encode("utf-16")[:-1], "damaged or cut short"),
    "cut.parquet": (b"PAR1 and then nothing", "damaged or cut short"),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_gives_the_same_rows(tmp_path, name):
    (tmp_path / name).write_bytes(SPELLINGS[name])
    assert [row.fields for row in read_rows(tmp_path / name)] == ROWS


def test_parquet(tmp_path):
    path = tmp_path / "rows.parquet"
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), path, row_group_size=1)
    rows = list(read_rows(path))
    assert [row.fields for row in rows] == ROWS
    assert rows[1].place == f"{path}, row 2"


@pytest.mark.parametrize(
    ("name", "text", "places"),
    [
        ("a.jsonl", "\n{}\n\n{}\n", ["line 2", "line 4"]),
        ("a.json", "[{}, {}]", ["row 1", "row 2"]),
        ("a.json", '\n{\n"a": 1\n}\n{}', ["line 2", "line 5"]),
        ("a.jsonl", " \n", []),
    ],
)
def test_places(tmp_path, name, text, places):
    path = tmp_path / name
    path.write_text(text)
    assert [row.place for row in read_rows(path)] == [f"{path}, {place}" for place in places]


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_named_with_the_cause(tmp_path, name):
    content, message = BROKEN[name]
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        list(read_rows(tmp_path / name))


def test_rows_before_a_broken_line_are_still_yielded(tmp_path):
    path = tmp_path / "interrupted.jsonl"
    path.write_text('{"a": 1}\n{"a":')
    rows = read_rows(path)
    assert next(rows).fields == {"a": 1}
    with pytest.raises(InputError, match="line 2"):
        next(rows)


def test_missing_file_and_folder(tmp_path):
    with pytest.raises(InputError, match=r"absent\.jsonl: no such file"):
        list(read_rows(tmp_path / "absent.jsonl"))
    with pytest.raises(InputError, match="this is a folder"):
        list(read_rows(tmp_path))
