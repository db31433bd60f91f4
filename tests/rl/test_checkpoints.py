import errno
import shutil

import pytest
from rl.engine.batches import make_engine
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from repairgym import RepairGymError
from repairgym.rl.checkpoints import TrainerState, TrainingFolder
from repairgym.rl.engine import parameters
from repairgym.rl.metrics import MetricsLog, StepMetrics


def test_rolling_back_removes_later_steps_and_nothing_of_the_user_s(tmp_path):
    for name in ("step-000003", "step-000003-best"):
        (tmp_path / "rollouts" / name).mkdir(parents=True)
    (tmp_path / "rollouts/step-000003.tar").touch()
    TrainingFolder(tmp_path).roll_back()
    assert {path.name for path in tmp_path.glob("rollouts/*")} == {"step-000003-best", "step-000003.tar"}


def test_a_full_disk_leaves_the_last_checkpoint_and_no_part_of_the_next(tmp_path, monkeypatch):
    def fill_the_disk(_tensors, path, _metadata):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    folder, engine = TrainingFolder(tmp_path), make_engine()
    folder.save(engine, TrainerState(state="first"))
    monkeypatch.setattr(parameters, "save_file", fill_the_disk)
    with pytest.raises(RepairGymError, match="No space left"):
        folder.save(engine, TrainerState(state="second"))
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint"]
    assert folder.roll_back().state == "first"


def test_an_interrupted_roll_back_doubles_no_step_in_tensorboard(tmp_path, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    rows = [StepMetrics(step=step, loss=1.0) for step in (1, 2)]
    killed, resumed = MetricsLog(tmp_path), MetricsLog(tmp_path)
    killed.rewrite(rows)
    killed.close()
    with monkeypatch.context() as patched:
        patched.setattr(shutil, "rmtree", interrupt)
        with pytest.raises(KeyboardInterrupt):
            MetricsLog(tmp_path).rewrite(rows[:1])
    resumed.rewrite(rows[:1])
    resumed.append(rows[1])
    resumed.close()
    assert [x.step for x in EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")] == [
        1,
        2,
    ]
