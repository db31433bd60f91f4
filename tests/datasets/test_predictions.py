import json
import random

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


@pytest.mark.parametrize("spell", [str.upper, " {} ".format, lambda name: name.replace("_", " ").title()])
def test_columns_are_read_in_any_spelling(load, spell):
    rows = [{spell(name): value for name, value in row.items()} for row in ROWS]
    assert load(*rows) == load(dict(zip("ab", rows, strict=True))) == EXPECTED


def test_a_second_try_is_the_sample_that_rates_count(load):
    rows = [
        {"instance_id": "a", "model_name_or_path": x[0], "model_patch": x} for x in ("m1", "n1", "m2", "m3")
    ]
    assert [(x.sample, x.patch) for x in load(*rows)["a"]] == list(enumerate(["m3", "m1", "m2", "n1"]))


def test_one_row_is_not_taken_for_a_mapping(load):
    assert load(ROWS[0]) == {"a": EXPECTED["a"]}


def test_a_mapping_need_not_repeat_the_id_or_name_a_model(load):
    assert load({"a": {"model_patch": "x"}}) == {"a": [Prediction("a", "", "x")]}


def test_only_a_row_that_repeats_in_every_column_is_dropped_and_it_is_counted(load, caplog):
    later, again = {**ROWS[0], "model_patch": "later"}, {**ROWS[0], "cost": {"usd": 2}}
    loaded = load(*ROWS, later, dict(reversed(ROWS[0].items())), again, later)
    first = ROWS[0]["model_patch"]
    assert [(x.sample, x.patch) for x in loaded["a"]] == [(0, first), (1, first), (2, "later")]
    assert loaded.duplicates == 2
    assert "duplicate rows, which are dropped: 2" in caplog.text


def test_distinct_sample_numbers_are_kept(load):
    rows = [{"instance_id": "a", "model_patch": x, "sample": n} for x, n in [("x", 2.0), ("y", "0")]]
    assert load(*rows) == {"a": [Prediction("a", "", "y", 0), Prediction("a", "", "x", 2)]}


def test_each_task_s_samples_follow_one_order_of_models(load):
    pairs = [("a", "m"), ("a", "n"), ("b", "n"), ("b", "m")]
    loaded = load(*({"instance_id": x, "model_name_or_path": y, "model_patch": ""} for x, y in pairs))
    assert [[(x.sample, x.model) for x in each] for each in loaded.values()] == [[(0, "m"), (1, "n")]] * 2


@pytest.mark.parametrize("seed", range(20))
def test_every_row_is_a_sample_or_a_counted_duplicate(load, seed):
    draw = random.Random(seed)
    rows = [(*map(draw.choice, ("ab", "mn", "xy")), draw.choice([None, 0, 3])) for _ in range(seed + 1)]
    columns = ("instance_id", "model_name_or_path", "model_patch", "sample")
    loaded = load(*(dict(zip(columns, row, strict=True)) for row in rows))
    kept = [x for samples in loaded.values() for x in samples]
    assert sorted((x.instance_id, x.model, x.patch) for x in kept) == sorted(row[:3] for row in set(rows))
    assert len({(x.instance_id, x.sample) for x in kept}) == len(rows) - loaded.duplicates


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
