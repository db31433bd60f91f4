import pytest
from rl.players import SETTINGS, save_player

import repairgym


@pytest.mark.thorough
@pytest.mark.usefixtures("ray_cluster")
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
