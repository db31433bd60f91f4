import json

import pytest

from repairgym.datasets.predictions import Prediction, load_predictions
from repairgym.errors import InputError
from repairgym.patches.parse import MAX_PATCH_CHARACTERS

ROWS = [
    {"instance_id": "a", "model_name_or_path": "m", "model_patch": "-old\r\n+new\r\n", "cost": {"usd": 1}},
    {"instance_id": "b", "model_name_or_path": "m", "model_patch": None},
]
EXPECTED = {"a": [Prediction("a", "m", "-old\r\n+new\r\n")], "b": [Prediction("b", "m", None)]}


@pytest.fixture
def load(tmp_path):
    def load(*values):
        path = tmp_path / "predictions.json"
        path.write_text("\n".join(json.dumps(value) for value in values))
        return load_predictions(path)

    return load


def test_the_three_forms_agree(load):
    assert load(*ROWS) == load(ROWS) == load({row["instance_id"]: row for row in ROWS}) == EXPECTED


def test_one_row_is_not_taken_for_a_mapping(load):
    assert load(ROWS[0]) == {"a": EXPECTED["a"]}


def test_a_mapping_need_not_repeat_the_id_or_name_a_model(load):
    assert load({"a": {"model_patch": "x"}}) == {"a": [Prediction("a", "", "x")]}


def test_the_last_duplicate_wins(load):
    assert load(*ROWS, {**ROWS[0], "model_patch": "later"})["a"] == [Prediction("a", "m", "later")]


def test_rows_with_distinct_sample_numbers_are_all_kept(load):
    rows = [
        {"instance_id": "a", "model_patch": x, "sample": n} for x, n in [("x", 2), ("y", "0"), ("z", 2.0)]
    ]
    assert load(*rows) == {"a": [Prediction("a", "", "y", 0), Prediction("a", "", "z", 2)]}


def test_each_further_file_holds_further_samples(tmp_path):
    files = {"0": [{**ROWS[0], "sample": 1}, ROWS[0]], "1": [ROWS[1]], "2": ROWS}
    for name, rows in files.items():
        (tmp_path / name).write_text(json.dumps(rows))
    loaded = load_predictions([tmp_path / name for name in files])
    assert {name: [x.sample for x in found] for name, found in loaded.items()} == {
        "a": [0, 1, 3],
        "b": [2, 3],
    }
    with pytest.raises(InputError, match="given twice"):
        load_predictions([tmp_path / "0", f"{tmp_path}/./0"])


def test_multi_swe_bench_names_a_pull_request(load):
    row = {"org": "acme", "repo": "calc", "number": "7", "fix_patch": "x"}
    assert load(row) == {"acme__calc-7": [Prediction("acme__calc-7", "", "x")]}


def test_an_oversized_patch_stops_no_other(load):
    loaded = load({"instance_id": "huge", "model_patch": "x" * (MAX_PATCH_CHARACTERS + 1)}, *ROWS)
    [huge] = loaded.pop("huge")
    assert loaded == EXPECTED
    assert huge.patch == ""
    assert "over the limit" in huge.refused
    assert load_predictions({"huge": huge}) == {"huge": [huge]}


def test_in_memory():
    patches = {"a": "x", "b": [None, ""]}
    assert load_predictions(patches) == {
        "a": [Prediction("a", "", "x")],
        "b": [Prediction("b", "", None), Prediction("b", "", "", 1)],
    }
    assert load_predictions(EXPECTED) == EXPECTED
    with pytest.raises(InputError, match=r"\(a\): `model_patch` is of type bytes"):
        load_predictions({"a": b"x"})
    with pytest.raises(InputError, match="Cannot read predictions from a list"):
        load_predictions(ROWS)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ([], "there are no predictions"),
        ([{"model_patch": "x"}], "row 1: `instance_id` is missing"),
        ([{"instance_id": "a", "diff": "x"}], r"row 1 \(a\): `model_patch` is missing"),
        ([{"instance_id": "a", "model_patch": ["x"]}], "`model_patch` is of type list"),
        ([{**ROWS[0], "sample": -1}], "`sample` is -1. Give a whole number"),
        ([{"org": "o", "repo": "r", "fix_patch": "x"}], "`number` is missing"),
        ([{"base": {"sha": "abc"}, "fix_patch": "x"}], "this is a task"),
        ({"b": ROWS[0]}, r"key 'b' \(a\): the key and `instance_id` differ"),
        ({"a": ROWS[0], "total": 1}, "'total' does not hold a prediction"),
    ],
)
def test_bad_predictions(load, content, message):
    with pytest.raises(InputError, match=rf"predictions\.json.*{message}"):
        load(content)


def test_an_id_with_half_a_surrogate_pair_is_refused(load):
    with pytest.raises(InputError, match=r"line 1: the id 'a\\ud800' holds half a surrogate pair"):
        load({"instance_id": "a\ud800", "model_patch": ""})
