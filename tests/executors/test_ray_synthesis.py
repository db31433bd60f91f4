import pytest
from shop import make_shop

import repairgym


@pytest.mark.thorough
def test_synthesis_on_a_cluster_gives_the_same_rows(ray_cluster, tmp_path):
    source = make_shop(tmp_path)
    for executor in ("ray", "local"):
        out = tmp_path / f"{executor}.jsonl"
        assert repairgym.synth(source, out=out, kinds=["guard"], executor=executor).tasks == 1
    assert (tmp_path / "ray.jsonl").read_bytes() == (tmp_path / "local.jsonl").read_bytes()
