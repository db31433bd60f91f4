import pytest

from repairgym.errors import InputError
from repairgym.rl.metrics import METRICS, StepMetrics, read_metrics

ROWS = [StepMetrics(step=1, loss=0.5), StepMetrics(step=2)]


def test_blank_lines_are_passed_over(tmp_path):
    (tmp_path / METRICS).write_text("".join(f"{row.as_line()} \n" for row in ROWS), newline="\r\n")
    assert list(read_metrics(tmp_path)) == ROWS


@pytest.mark.parametrize("line", ["{oops", "[]", '{"step": 2, "loss": "n/a"}'])
def test_a_damaged_row_is_named(tmp_path, line):
    (tmp_path / METRICS).write_text(ROWS[0].as_line() + line)
    with pytest.raises(InputError, match=r"metrics\.jsonl: row 2 is damaged"):
        list(read_metrics(tmp_path))


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"metrics\.jsonl: No such file"):
        list(read_metrics(tmp_path))
