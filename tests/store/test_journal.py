from contextlib import closing

import pytest

from repairgym import InputError
from repairgym.runs.journal import Journal


@pytest.mark.parametrize(
    "damage", [b'{"repairgym_format": 1, "ke', b"[]\n", b"\xff\n", b"[" * 100_000, b"\n"]
)
def test_a_damaged_line_costs_no_other(tmp_path, damage):
    with closing(Journal(tmp_path / "journal.jsonl")) as journal:
        first = journal.add({"key": "naïve \udcff"})
        with journal.path.open("ab") as file:
            file.write(damage)
        second = journal.add({"key": "b"})
        found = {place: entry["key"] for place, entry in journal.entries()}
        assert found == {first: "naïve \udcff", second: "b"}
        assert journal.read(second)["key"] == "b"


def test_only_one_run_has_a_journal_at_a_time(tmp_path):
    with closing(Journal(tmp_path / "journal.jsonl")), pytest.raises(InputError, match="another run"):
        Journal(tmp_path / "journal.jsonl")
    Journal(tmp_path / "journal.jsonl").close()
