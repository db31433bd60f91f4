import pytest
from rl.engine import two_processes

QUICK = ["ddp", "fsdp", "fsdp-lora-bfloat16"]
OTHERS = [case for case in two_processes.CASES if case not in QUICK]


@pytest.mark.parametrize("cases", [QUICK, pytest.param(OTHERS, marks=pytest.mark.thorough)], ids=" ".join)
def test_two_processes_match_one(cases, tmp_path):
    two_processes.start("cpu", tmp_path, cases)
    for case in cases:
        two_processes.compare_with_one(case, "cpu", tmp_path)
