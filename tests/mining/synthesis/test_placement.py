from collections import Counter

from repairgym.languages.mutation import KINDS
from repairgym.mining.synthesis.survey import SuiteCoverage, place_mutations
from repairgym.patches.changes import Blob

FUNCTION = "def f{}(a, b):\n    if a < b:\n        return g(a, b)\n    a += 2\n    return a - b\n"
FILES = {
    f"{name}.py": Blob("".join(map(FUNCTION.format, range(count))).encode())
    for name, count in {"large": 40, "medium": 5, "small": 1}.items()
}
SURVEY = SuiteCoverage(
    key="", tests=(), lines={x: dict.fromkeys(range(200), 1) for x in FILES}, on_import={}, can_swap=True
)


def test_the_first_bugs_are_spread_and_the_seed_decides_only_their_order():
    first, again, other = (place_mutations(FILES, SURVEY, KINDS, seed)[0] for seed in (0, 0, 1))
    assert first == again != other
    assert Counter(first) == Counter(other)
    assert {x.path for x in first[:20]} == set(FILES)
    assert len({(x.path, x.function) for x in first[:20]}) >= 12
    assert len({x.kind for x in first[:20]}) >= 5
