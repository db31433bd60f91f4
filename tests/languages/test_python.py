import json
import random

import pytest

from repairgym.languages.python.pytest_runner import read_recording, without_addresses


def test_addresses_go_but_numbers_stay():
    text = "<a.B object at 0x7f01ab23cd40> <a.Long...b23cd40> <C at 0x7F0...D40> <Mock id='140223344556677'> 0xDEADBEEF"
    assert (
        without_addresses(text) == "<a.B object at 0x_> <a.Long...0x_> <C at 0x_> <Mock id='0x_'> 0xDEADBEEF"
    )


@pytest.mark.parametrize("seed", range(5))
def test_a_damaged_recording_never_gains_a_pass(seed):
    rng = random.Random(seed)
    rows = [["finished", f"t.py::t{n}", rng.choice(["passed", "failed"]), "é\udc80"] for n in range(20)]
    whole = "".join(json.dumps(row) + "\n" for row in rows).encode()
    passed = {row[1] for row in rows if row[2] == "passed"}
    assert {name for name, result in read_recording(whole).tests.items() if result.passed} == passed
    for _ in range(200):
        at = rng.randrange(len(whole))
        junk = rng.choice([b"\xff", b"\n", b"\n[1,2,3,4]\n", b"\nnull\n", b"\n" + b"[" * 5000])
        tests = read_recording(whole[:at] + junk + rng.choice([b"", b"\n" + whole[at:]])).tests
        assert {name for name, result in tests.items() if result.passed} <= passed
