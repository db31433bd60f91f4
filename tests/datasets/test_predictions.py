import json

import pytest

from repairgym.datasets.predictions import Prediction, load_predictions
from repairgym.errors import InputError

ROWS = [
    {"instance_id": "a", "model_name_or_path": "m", "model_patch": "-old\r\n+new\r\n", "cost": {"usd": 1}},
    {"instance_id": "b", "model_name_or_path": "m", "model_patch": None},
]
EXPECTED = {"a": Prediction("a", "m", "-old\r\n+new\r\n"), "b": Prediction("b", "m", "")}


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
    assert load({"a": {"model_patch": "x"}}) == {"a": Prediction("a", "", "x")}


def test_the_last_duplicate_wins(load):
    assert load(*ROWS, {**ROWS[0], "model_patch": "later"})["a"].patch == "later"


def test_in_memory():
    patches = {"a": "x", "b": None}
    assert load_predictions(patches) == {"a": Prediction("a", "", "x"), "b": Prediction("b", "", "")}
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
        ([{"instance_id": "a", "patch": "x"}], r"row 1 \(a\): `model_patch` is missing"),
        ([{"instance_id": "a", "model_patch": ["x"]}], "`model_patch` is of type list"),
        ({"b": ROWS[0]}, r"key 'b' \(a\): the key and `instance_id` differ"),
        ({"a": ROWS[0], "total": 1}, "'total' does not hold a prediction"),
    ],
)
def test_bad_predictions(load, content, message):
    with pytest.raises(InputError, match=rf"predictions\.json.*{message}"):
        load(content)
