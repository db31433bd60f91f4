"""`mine`, `synth` and `train` on a Ray cluster."""

import pytest
from histories import one_fix
from rl.players import SETTINGS, save_player
from shop import make_shop

import repairgym

pytestmark = [pytest.mark.thorough, pytest.mark.usefixtures("ray_cluster")]


def test_mining_on_a_cluster_gives_the_same_rows(tmp_path):
    one_fix(folder := tmp_path / "calc")
    for executor in ("ray", "local"):
        assert repairgym.mine(folder, out=tmp_path / f"{executor}.jsonl", executor=executor).tasks == 1
    assert (tmp_path / "ray.jsonl").read_bytes() == (tmp_path / "local.jsonl").read_bytes()


def test_synthesis_on_a_cluster_gives_the_same_rows(tmp_path):
    source = make_shop(tmp_path)
    for executor in ("ray", "local"):
        out = tmp_path / f"{executor}.jsonl"
        assert repairgym.synth(source, out=out, kinds=["guard"], executor=executor).tasks == 1
    assert (tmp_path / "ray.jsonl").read_bytes() == (tmp_path / "local.jsonl").read_bytes()


def test_nodes_play_with_the_trainer_s_weights_and_pass_its_checks(toy_task, tmp_path):
    settings = SETTINGS | {"group_size": 6, "resample_rounds": 0, "learning_rate": 0.02, "lora_rank": 2}
    model, out = save_player(tmp_path / "player"), tmp_path / "out"
    rows = repairgym.train(
        toy_task, model=model, out=out, steps=3, executor="ray", max_staleness=1, spot_check=1, **settings
    ).metrics
    assert [(row.errors, row.spot_checked) for row in rows] == [(0, 6)] * 3
    assert rows[0].updated
    assert rows[0].logprob_gap < 1e-5
    assert repairgym.load_run(out / "rollouts/step-000003")[0].policy_version >= 1
