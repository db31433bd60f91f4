"""Implements `train`. Importing this loads no torch."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from repairgym.agents.config import ConfigSource
from repairgym.datasets.tasks import TaskSource
from repairgym.errors import require_extra
from repairgym.rl.config import TrainConfig
from repairgym.rl.metrics import StepMetrics, TrainResult
from repairgym.rl.offline.dataset import EpisodeSource
from repairgym.rl.plan import make_plan, plan_stages


def train(
    data: TaskSource | EpisodeSource,
    *,
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    method: str | None = None,
    steps: int | None = None,
    config: ConfigSource = None,
    on_result: Callable[[StepMetrics], object] | None = None,
    **settings: Any,
) -> TrainResult:
    """Train `model` until `out` holds `steps` steps; the same call resumes.

    `data` is tasks for `grpo`, and a run or an export for the other methods. `config` is a mapping or a TOML
    file; keywords override it. `on_result` gets each step's metrics, in the main process alone.
    """
    loaded = TrainConfig.load(config, method=method, steps=steps, **settings)
    folder = Path(out).expanduser().absolute()
    if loaded.stages:
        stages = plan_stages(data, model, loaded, folder)
        require_extra("train", "Training")
        from repairgym.rl.trainer import run_stages

        return run_stages(stages, folder, on_result)
    plan = make_plan(data, model, loaded)
    require_extra("train", "Training")
    from repairgym.rl.trainer import run_plan

    return run_plan(plan, folder, on_result)
