"""Implements `train`. Importing this loads no torch."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from repairgym.agents.config import ConfigSource
from repairgym.datasets.outputs import refuse_inputs
from repairgym.datasets.runs import Run, run_files
from repairgym.datasets.tasks import TaskSource
from repairgym.errors import require_extra
from repairgym.rl.checkpoints import stored_manifests, training_files
from repairgym.rl.config import TrainConfig
from repairgym.rl.metrics import StepMetrics, TrainResult
from repairgym.rl.offline.dataset import EpisodeSource
from repairgym.rl.plan import make_plan, model_name, plan_stages


def train(
    data: TaskSource | EpisodeSource,
    *,
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    method: str | None = None,
    steps: int | None = None,
    config: ConfigSource = None,
    overwrite: bool = False,
    on_result: Callable[[StepMetrics], object] | None = None,
    **settings: Any,
) -> TrainResult:
    """Train `model` until `out` holds `steps` steps; the same call resumes.

    `data` is tasks for `grpo`, and a run or an export for the other methods. `config` is a mapping or a TOML
    file; keywords override it. `on_result` gets each step's metrics, in the main process alone.
    `overwrite` removes the run that `out` holds, and starts anew.
    """
    loaded = TrainConfig.load(config, method=method, steps=steps, **settings)
    folder = Path(out).expanduser().absolute()
    if not overwrite:
        loaded = loaded.as_begun(stored_manifests(folder))
    stages = plan_stages(data, model, loaded, folder) if loaded.stages else []
    plan = None if stages else make_plan(data, model, loaded)
    files = training_files(folder, [stage.name for stage in stages])
    given = {"data": data, "model": model, "held_out": loaded.held_out, "value_model": loaded.value_model}
    refuse_inputs(files, [config, *_inputs([given])])
    require_extra("train", "Training")
    from repairgym.rl.trainer import run_plan, run_stages

    # A stage may name an earlier stage's results, which only `overwrite` would remove.
    replaced = files if overwrite else []
    refuse_inputs(replaced, _inputs(loaded.stages))
    return (
        run_plan(plan, folder, on_result, replaced)
        if plan
        else run_stages(stages, folder, on_result, replaced)
    )


def _inputs(settings: Sequence[Mapping[str, Any]]) -> Iterator[object]:
    """Yield the data and the models that a run or its stages name."""
    for each in settings:
        data = each.get("data")
        yield from (data, each.get("held_out"), *run_files([data.path if isinstance(data, Run) else data]))
        for name in (each[key] for key in ("model", "value_model", "policy") if each.get(key)):
            # A training run's folder stands for its result.
            yield from (os.path.join(model_name(name), result) for result in ("", "model", "value"))
