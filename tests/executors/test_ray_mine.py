import pytest
from histories import one_fix

import repairgym


@pytest.mark.thorough
def test_mining_on_a_cluster_gives_the_same_rows(ray_cluster, tmp_path):
    one_fix(folder := tmp_path / "calc")
    for executor in ("ray", "local"):
        assert repairgym.mine(folder, out=tmp_path / f"{executor}.jsonl", executor=executor).tasks == 1
    assert (tmp_path / "ray.jsonl").read_bytes() == (tmp_path / "local.jsonl").read_bytes()
