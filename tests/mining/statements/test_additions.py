"""A real fix whose tests give no reproducer."""

import pytest

from repairgym.mining.candidates import CandidateRejected
from repairgym.mining.statements import Evidence, Writer
from repairgym.patches.changes import Blob, FileChange

FIX = FileChange(
    "calc.py", Blob(b"def add(a, b):\n    return a - b\n"), Blob(b"def add(a, b):\n    return sum([a, b])\n")
)
OUTPUT = "E   assert -1 == 5"


def statement(path, old, new, test_id, output=OUTPUT):
    change = FileChange(path, old and Blob(old.encode()), Blob(new.encode()))
    evidence = Evidence("example/calc", {"calc.py": FIX.old}, [FIX], [change], {test_id: output})
    return Writer().write(evidence)["problem_statement"]


def test_a_case_in_a_data_file_is_shown_without_the_old_ones():
    old = "".join(f"- {{add: [{n}, 0], gives: {n}}}\n" for n in range(20))
    text = statement("tests/cases.yaml", old, old + "- {add: [2, 3], gives: 5}\n", "tests/cases.yaml::20")
    assert text.startswith("Wrong result from calc\n\nThere is no standalone reproducer.")
    assert ("[2, 3], gives: 5" in text, "-1 == 5" in text, "[3, 0]" in text) == (True, True, False)


def test_a_generated_test_is_shown_without_its_name_or_prose():
    source = (
        "import pytest\ndef make(a, b, c):\n    def test():\n        '''Mended by summing.'''\n"
        "        assert add(a, b) == c, 'by summing'  # Summing does it.\n    return test\n"
        "test_made_up = make(2, 3, 5)\n"
    )
    text = statement("tests/test_made.py", None, source, "tests/test_made.py::test_made_up")
    assert ("assert add(a, b) == c\n" in text, "example = make(2, 3, 5)" in text) == (True, True)
    assert "umming" not in text


def test_an_error_that_quotes_the_fix_is_left_out():
    output = "E   Failed: expected `return sum([a, b])`"
    assert "sum(" not in statement("tests/cases.txt", None, "2 + 3 = 5\n", "tests/cases.txt::one", output)


def test_with_nothing_to_show_there_is_no_statement():
    with pytest.raises(CandidateRejected, match="no reproducer"):
        statement("tests/case.bin", None, "\0\1", "tests/case.bin::one")
