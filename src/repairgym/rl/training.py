"""`train`: check the input, then step, log and save until done. Importing this loads no torch."""

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from repairgym.agents.config import OPERATIONAL, ConfigSource
from repairgym.agents.loop import make_env
from repairgym.agents.rollouts import fingerprint_tasks
from repairgym.datasets.runs import MANIFEST, load_run, lock_folder, save_config
from repairgym.datasets.tasks import TaskSource, load_tasks
from repairgym.errors import InputError, RepairGymError
from repairgym.extras import require_extra
from repairgym.harness.examiner import runners_for
from repairgym.rl.config import CPU_SIZES, TrainConfig
from repairgym.rl.metrics import StepMetrics
from repairgym.task import Task

if TYPE_CHECKING:
    from repairgym.agents.hf import HFPolicy

_MAY_CHANGE = (*OPERATIONAL, "steps", "micro_batch_size", "save_every", "patience", "trust_logs")

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainResult:
    model: Path
    """The folder to give to `from_pretrained`, or to `hf:`."""
    metrics: list[StepMetrics]
    """Every step, those before a resume included."""


def train(
    data: TaskSource,
    *,
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    method: str | None = None,
    steps: int | None = None,
    config: ConfigSource = None,
    on_step: Callable[[StepMetrics], object] | None = None,
    **settings: Any,
) -> TrainResult:
    """Train `model` on tasks until `out` holds `steps` steps; the same call resumes.

    `config` is a `TrainConfig`, a mapping or a TOML file; keywords override it. `method` is `grpo`.
    """
    loaded = TrainConfig.load(config, method=method, steps=steps, **settings)
    tasks = load_tasks(data)
    make_env(tasks[0], loaded).close()
    if not loaded.trust_logs:
        _refuse_log_only(tasks)
    require_extra("train", "Training")
    name = os.path.expanduser(model).removeprefix("hf:")
    loaded = _fit_to_device(loaded)
    # A new run loads its model first, so that a wrong name leaves no folder behind.
    policy = None if Path(out, MANIFEST).expanduser().exists() else _load_policy(name, name, loaded)
    with lock_folder(out) as folder:
        return _train(tasks, name, policy, folder, loaded, on_step)


def _refuse_log_only(tasks: Sequence[Task]) -> None:
    if names := [task.instance_id for task in tasks if runners_for(task) == ("log",)]:
        raise InputError(
            f"{len(names)} of the tasks, such as {names[0]}, can only be graded from a test log, which a "
            "policy can learn to forge. Leave them out, or set `trust_logs = true` in the config."
        )


def _train(
    tasks: Sequence[Task],
    name: str,
    policy: "HFPolicy | None",
    path: Path,
    config: TrainConfig,
    on_step: Callable[[StepMetrics], object] | None,
) -> TrainResult:
    import torch

    from repairgym.rl.checkpoints import TrainingFolder
    from repairgym.rl.grpo import grpo_step

    folder = TrainingFolder(path)
    described = {"model": name, **config.describe(), "tasks": fingerprint_tasks(tasks)}
    has_results = folder.model.exists() if (path / MANIFEST).exists() else folder.holds_files()
    save_config(path, "train", described, has_results=has_results, may_change=_MAY_CHANGE)
    history = folder.roll_back()
    if len(history) >= config.steps:
        return TrainResult(folder.model, history)

    if history or policy is None:
        policy = _load_policy(str(folder.model) if history else name, name, config)
    # The loss is divided by the whole context, so gradients can be as small as Adam's usual epsilon.
    optimizer = torch.optim.Adam(policy.model.parameters(), lr=config.learning_rate, eps=1e-12)
    if history:
        folder.restore_optimizer(optimizer)

    idle_steps = 0
    for step in range(len(history) + 1, config.steps + 1):
        try:
            metrics = grpo_step(step, tasks, policy, optimizer, config, folder.rollouts(step))
        except torch.OutOfMemoryError as error:
            raise RepairGymError(
                f"Step {step} ran out of memory. Lower `micro_batch_size`, or use a smaller model."
            ) from error
        if metrics.errors == metrics.episodes:
            _report_failed_step(step, folder.rollouts(step), is_every_task=metrics.groups == len(tasks))
        history.append(metrics)
        folder.log(metrics)
        idle_steps = 0 if metrics.updated else idle_steps + 1
        is_stuck = idle_steps == config.patience and step < config.steps
        # Until an episode has been graded there is nothing to keep, and the settings may still be corrected.
        is_worth_saving = any(row.reward is not None for row in history) or step == config.steps
        if is_worth_saving and (step % config.save_every == 0 or step == config.steps or is_stuck):
            folder.save(policy.model, policy.tokenizer, optimizer, history)
        if on_step:
            on_step(metrics)
        if is_stuck:
            raise RepairGymError(
                f"Stopped after step {step}. {_why_nothing_was_learned(history[-idle_steps:])}"
            )
    if not any(row.updated for row in history):
        logger.warning("The weights are unchanged. %s", _why_nothing_was_learned(history))
    return TrainResult(folder.model, history)


def _load_policy(weights: str, name: str, config: TrainConfig) -> "HFPolicy":
    from repairgym.agents.hf import HFPolicy, load_model

    # In bfloat16 most of an update at the default learning rate would be rounded away.
    return HFPolicy(*load_model(weights, config.dtype or "float32"), config, name=f"hf:{name}")


def _fit_to_device(config: TrainConfig) -> TrainConfig:
    import torch

    sizes = {key: value for key, value in CPU_SIZES.items() if key not in config.model_fields_set}
    if torch.cuda.is_available() or not sizes:
        return config
    listed = ", ".join(f"{key} = {value}" for key, value in sizes.items())
    logger.warning("There is no GPU, so this run uses trial sizes: %s. Set them to override that.", listed)
    return TrainConfig.load(config, **sizes)


def _report_failed_step(step: int, episodes: Path, *, is_every_task: bool) -> None:
    """A few broken tasks must not block the rest, but if there is no rest there is no point in going on."""
    cause = load_run(episodes)[0].error or "only a log could grade it, and `trust_logs` is not set."
    message = f"Every episode of step {step} failed. The first: {cause}"
    if is_every_task:
        raise RepairGymError(message)
    logger.warning(message)


def _why_nothing_was_learned(steps: Sequence[StepMetrics]) -> str:
    def total(name: str) -> int:
        return sum(getattr(row, name) for row in steps)

    return (
        f"No update in {len(steps)} step(s): {total('flat_groups')} of {total('groups')} groups had equal "
        f"rewards; of {total('episodes')} episodes, {total('truncated')} were cut by a limit and "
        f"{total('errors')} failed. Use a stronger model or easier tasks, raise the limits, "
        "or set `mask_truncated = false` and a `length_penalty` to try the trainer out."
    )
