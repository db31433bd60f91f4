import gzip
import json
import os
import random
import subprocess
import sys
from contextlib import suppress

import pyarrow
import pyarrow.parquet
import pytest

from repairgym.datasets import rows as reader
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
    "joined-by-copy.jsonl": LINES.encode() + b"\x1a",
    "trailing-comma.json": LIST.replace("\n]", ",\n]").encode(),
    "no-suffix": LINES.encode(),
}

BROKEN = {
    "cut.jsonl": (b'{"a": 1}\n\n{"a": "b\n{"a": 3}\n', r"line 3: broken JSON \(Unterminated string"),
    "cut-crlf.jsonl": (b'{"a": 1}\r\n{"a": "b\r\n{"a": 3}\r\n', r"line 2: broken JSON \(Unterminated string"),
    "unclosed.jsonl": (b'{"a": 1\n{"a": 2}\n', "line 1: broken JSON"),
    "comma.json": (b'\n[\n{"a": 1}\n{"a": 2}\n]', "line 4: broken JSON"),
    "cut.json": (b'[{"a": 1},\n{"a": 2}', "line 2: broken JSON .The list is cut"),
    "deep.json": (b'{"a":' + b"[" * 100_000, "line 1: .*recursion"),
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
        ("a.json", "[{}, {}]", ["line 1, row 1", "line 1, row 2"]),
        ("a.json", "[\n{},\n\n{}]", ["line 2, row 1", "line 4, row 2"]),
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


@pytest.mark.parametrize("chunk", [1, 7, 4096])
def test_a_wrong_encoding_is_reported_at_its_line_wherever_the_reads_end(tmp_path, monkeypatch, chunk):
    monkeypatch.setattr(reader, "_CHUNK", chunk)
    (tmp_path / "rows.json").write_bytes('[{"a": 1},\r\n{\r\n"a":\r\n"é"}]'.encode("cp1252"))
    with pytest.raises(InputError, match="line 4: this is not UTF-8"):
        list(read_rows(tmp_path / "rows.json"))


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


def random_value(rng, depth=0):
    kinds = [
        lambda: "".join(rng.choices('ab "\\\n\t{}[],é\u2028😀', k=rng.randrange(30))),
        lambda: rng.choice([None, True, False, -1.5e-7, 12345678901234567890, float("-inf")]),
        lambda: [random_value(rng, depth + 1) for _ in range(rng.randrange(4))],
        lambda: {f"k{n}": random_value(rng, depth + 1) for n in range(rng.randrange(4))},
    ]
    return rng.choice(kinds[: 4 if depth < 3 else 2])()


@pytest.mark.parametrize("seed", range(4))
def test_any_rows_read_back_wherever_the_reads_end_and_any_damage_is_an_input_error(
    tmp_path, monkeypatch, seed
):
    rng, path = random.Random(seed), tmp_path / "rows"
    for _ in range(100):
        monkeypatch.setattr(reader, "_CHUNK", rng.choice([1, 3, 17, 4096]))
        rows = [{"value": random_value(rng)} for _ in range(rng.randrange(1, 5))]
        style = {"indent": rng.choice([None, 1]), "ensure_ascii": rng.random() < 0.5}
        text = "\n".join(json.dumps(value, **style) for value in rng.choice([rows, [rows]]))
        data = text.replace("\n", rng.choice(["\n", "\r\n"])).encode(rng.choice(["utf-8-sig", "utf-16"]))
        data = rng.choice([data, gzip.compress(data, mtime=0)])
        path.write_bytes(data)
        assert [row.fields for row in read_rows(path)] == rows

        at = rng.randrange(len(data))
        path.write_bytes(data[:at] + rng.randbytes(1) + rng.choice([b"", data[at + 1 :]]))
        with suppress(InputError):
            assert all(isinstance(row.fields, dict) for row in read_rows(path))


@pytest.fixture
def small_limit(monkeypatch):
    monkeypatch.setattr(reader, "MAX_ROW", 100_000)
    monkeypatch.setattr(reader, "_CHUNK", 4096)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{}\n{"a": "' + b"x" * 10**6, "line 2: the row is over the limit of 100,000"),
        (b'[{},\n{"a": [' + b"1," * 10**6, "line 2: the row is over the limit"),
        (b"{}" + b"\n" * 10**6, "line 1: the row is over the limit"),
        ((b'{"a": "' + b"x" * 50_000 + b'"}\n') * 1000, "unpacks to over 200 times its size"),
    ],
    ids=["string", "list", "blanks", "many-rows"],
)
def test_a_bomb_is_refused_before_its_end_is_read(tmp_path, small_limit, content, message):
    (tmp_path / "bomb.gz").write_bytes(gzip.compress(content)[:-8])
    with pytest.raises(InputError, match=message):
        list(read_rows(tmp_path / "bomb.gz"))


def test_the_limit_is_on_a_row_and_not_on_the_file(tmp_path, small_limit):
    row = {"a": "x" * (100_000 - len('{"a": ""}'))}
    (tmp_path / "rows.json").write_text(json.dumps([row] * 3 + [{"a": row["a"] + "x"}]))
    rows = read_rows(tmp_path / "rows.json")
    assert [next(rows).fields for _ in range(3)] == [row] * 3
    with pytest.raises(InputError, match="over the limit"):
        next(rows)


@pytest.mark.parametrize("small_rows", [0, 9])
def test_an_oversized_parquet_row(tmp_path, small_limit, small_rows):
    table = pyarrow.table({"a": ["x"] * small_rows + ["x" * 200_000]})
    pyarrow.parquet.write_table(table, tmp_path / "rows.parquet")
    with pytest.raises(InputError, match=f"row {small_rows + 1}: the row is over the limit"):
        list(read_rows(tmp_path / "rows.parquet"))


def test_a_repeated_key_never_drops_a_value(tmp_path):
    path = tmp_path / "rows.json"
    path.write_text('{"a": [1], "a": [1]}\n{"task": {"model_patch": "x"}, "task": {"model_patch": "y"}}')
    rows = read_rows(path)
    assert next(rows).fields == {"a": [1]}
    with pytest.raises(InputError, match="line 2: 'task' is given twice"):
        next(rows)
    pyarrow.parquet.write_table(pyarrow.table([[1], [2]], names=["a", "a"]), path)
    with pytest.raises(InputError, match="2 columns named 'a'"):
        next(read_rows(path))


def test_only_the_rows_own_values_count_towards_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "MAX_VALUES", 100)
    rows = [{"text": '\\"[{,' * 500, "ids": [0] * 80}] * 9
    (tmp_path / "rows.json").write_text(json.dumps([*rows, {"ids": [0] * 101}]))
    read = read_rows(tmp_path / "rows.json")
    assert [next(read).fields for _ in rows] == rows
    with pytest.raises(InputError, match="over the limit of 100 values"):
        next(read)


def repeated(text, times):
    return pyarrow.DictionaryArray.from_arrays(pyarrow.repeat(pyarrow.scalar(0, "int32"), times), [text])


def write_bomb(kind, path):
    if kind == "wrong items":
        path.write_bytes(
            b'{"instance_id": "a", "problem_statement": "", "PASS_TO_PASS": [%s0]}' % (b"0," * (3 << 20))
        )
        return
    if kind in ("objects", "objects as text", "strings as text"):
        many = {"objects": b'{"a": [%s{}]}', "objects as text": b'{"PASS_TO_PASS": "[%s{}]"}'}.get(
            kind, b'{"PASS_TO_PASS": "[%s\'\']"}'
        )
        item = b"''," if kind == "strings as text" else b"{},"
        path.write_bytes(gzip.compress(many % (item * (5 << 20)), 1))
        return
    column = {
        "a shared text": lambda: repeated("x" * (8 << 20), 400),
        "a shared text in a list": lambda: pyarrow.ListArray.from_arrays(
            [0, 4000], repeated("x" * 2**20, 4000)
        ),
        "a long list": lambda: pyarrow.ListArray.from_arrays([0, 5 << 20], pyarrow.repeat(True, 5 << 20)),
    }[kind]()
    pyarrow.parquet.write_table(pyarrow.table({"a": column}), path, compression="zstd", store_schema=False)


LOAD_UNDER_A_CAP = """
import resource, sys, pyarrow.compute, pyarrow.parquet, repairgym
held = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (held + (800 << 20),) * 2)
for path in sys.argv[1:]:
    try:
        repairgym.load_tasks(path)
    except repairgym.InputError as error:
        print(error)
"""


def test_small_files_that_unpack_to_gigabytes_are_refused_under_a_memory_cap(tmp_path):
    causes = {
        "objects": "4,194,304 values",
        "objects as text": "4,194,304 values",
        "strings as text": "4,194,304 values",
        "a shared text": "over 200 times its size",
        "a shared text in a list": "134,217,728 characters",
        "a long list": "4,194,304 values",
        "wrong items": "`PASS_TO_PASS.0` is 0",
    }
    for kind in causes:
        write_bomb(kind, tmp_path / kind)
    command = [sys.executable, "-c", LOAD_UNDER_A_CAP, *causes]
    environment = os.environ | {"ARROW_DEFAULT_MEMORY_POOL": "system"}
    said = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True).splitlines()
    assert [cause in line for cause, line in zip(causes.values(), said, strict=True)] == [True] * 7, said
