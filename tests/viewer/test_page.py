import pytest
from typer.testing import CliRunner

import repairgym
from repairgym.cli.main import app
from repairgym.errors import InputError
from repairgym.viewer.page import read_curves


def test_the_command_prints_where_the_page_is(write_run, tmp_path):
    out = tmp_path / "new folder" / "a#b.html"
    result = CliRunner().invoke(app, ["view", str(write_run([{}])), "--out", str(out)])
    assert (result.exit_code, result.stdout) == (0, out.as_uri() + "\n")
    assert "default-src 'none'" in out.read_text("utf-8")


def test_bad_input_is_named_and_loses_nothing(write_run, tmp_path):
    with pytest.raises(InputError, match="there is no run here"):
        repairgym.view(tmp_path / "absent")
    assert not (tmp_path / "absent").exists()

    folder = write_run([{}])
    episodes, page = folder / "episodes.jsonl", repairgym.view(folder)
    recorded, written = episodes.read_bytes(), page.read_bytes()
    with pytest.raises(InputError, match=r"with \.html"):
        repairgym.view(folder, out=episodes)
    with pytest.raises(InputError, match="cannot write here"):
        repairgym.view(folder, out=episodes / "page.html")
    episodes.write_bytes(recorded + b"{oops\n")
    with pytest.raises(InputError, match="line 2"):
        repairgym.view(folder)
    assert page.read_bytes() == written


def test_an_episode_that_is_being_written_is_left_out(write_run):
    folder = write_run([{}])
    before = repairgym.view(folder).read_bytes()
    with open(folder / "episodes.jsonl", "a") as file:
        file.write('{"instance_id": "b')
    assert repairgym.view(folder).read_bytes() == before


def test_series_are_grouped_by_name(write_training):
    rows = [
        {"step": 1, "updated": True, "seconds": {"rollout": 3, "update": 1}, "loss": 0.5, "reward": None},
        {"step": 2, "seconds": {"update": 2}, "held_out": {"loss": 0.7, "seconds": {"rollout": 9}}},
    ]
    charts = read_curves(write_training(rows))["charts"]
    assert [(x["title"], [tuple(series.values()) for series in x["series"]]) for x in charts] == [
        ("loss", [("", False, [(0, 0.5)]), ("", True, [(1, 0.7)])]),
        (
            "seconds",
            [("rollout", False, [(0, 3)]), ("update", False, [(0, 1), (1, 2)]), ("rollout", True, [(1, 9)])],
        ),
    ]


@pytest.mark.parametrize(
    ("steps", "expected"), [([5, 10, 15], [5, 10, 15]), ([1, 2, 1], [1, 2, 3]), ([0, 1, 1], [1, 2, 3])]
)
def test_stages_that_count_anew_are_laid_end_to_end(write_training, steps, expected):
    rows = [{"step": step, "stage": stage} for step, stage in zip(steps, ["sft", "sft", "grpo"], strict=True)]
    curves = read_curves(write_training(rows))
    assert (curves["steps"], curves["stages"]) == (expected, [(0, "sft"), (2, "grpo")])


@pytest.mark.parametrize("line", ["{oops\n", "[1]\n", '{"loss": 1}\n'])
def test_a_damaged_row_of_metrics_is_named(write_training, line):
    with pytest.raises(InputError, match=r"metrics\.jsonl, line 2"):
        repairgym.view(write_training([{"step": 1}], tail=line))
