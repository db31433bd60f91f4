import random

import pytest

from fuzzing.mutation import mutated
from fuzzing.seeds import RECORDINGS
from fuzzing.targets import TARGETS, passes


@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=[pytest.mark.thorough] * (x == "log")) for x in TARGETS],  # It imports swebench.
)
def test_mutated_inputs_break_no_promise(name):
    rng, (check, seeds) = random.Random(name), TARGETS[name]
    for data in (*seeds, *(mutated(rng, rng.choice(seeds), seeds) for _ in range(150))):
        check(data)


@pytest.mark.parametrize("kind", RECORDINGS)
def test_the_recordings_to_start_from_are_read(kind):
    assert {name[-4:] for name in passes(kind, RECORDINGS[kind].encode())} - {" > 1"} == {"good"}
