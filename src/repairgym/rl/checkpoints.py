"""Keeps a training folder's checkpoint, metrics and episodes consistent with each other."""

import json
import os
import re
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from repairgym.datasets.runs import EPISODES, MANIFEST, TASKS, append_episode, read_manifest, resume_rollout
from repairgym.errors import InputError, RepairGymError
from repairgym.files import write_atomically
from repairgym.rl.metrics import METRICS, WANDB, MetricsLog, StepMetrics
from repairgym.task import Task
from repairgym.trajectory import Trajectory
from repairgym.versions import FORMAT_VERSION, FormatVersion, parse_stored, refuse_newer

if TYPE_CHECKING:
    from repairgym.rl.engine.core import Engine

VLLM_LOG = "vllm.log"
FITTED_TASKS, RATINGS, BUGS = SYNTH_FILES = "fitted-tasks.jsonl", "ratings.jsonl", "injected-bugs"
"""What a `synth` stage writes beside its episodes."""
_PROGRESS = "progress.json"
_STEP = "repairgym-step.txt"
_WRITTEN = (
    "checkpoint",
    "model",
    "adapter",
    "value",
    "critic",
    "rollouts",
    "held-out",
    "tensorboard",
    VLLM_LOG,
    WANDB,
    METRICS,
)


class TrainerState(BaseModel):
    """What a checkpoint holds beside the engine's files."""

    repairgym_format: FormatVersion = FORMAT_VERSION
    history: list[StepMetrics] = []
    state: Any = None
    """What the method needs to resume, such as GRPO's curriculum."""

    @property
    def step(self) -> int:
        return self.history[-1].step if self.history else 0


class TrainingFolder:
    """A run's files, which are rolled back to the checkpoint on resuming. The caller holds the lock."""

    def __init__(self, path: Path, *, is_value_model: bool = False) -> None:
        self.path, self.checkpoint, self.adapter = path, path / "checkpoint", path / "adapter"
        self.value, self.critic = path / "value", path / "critic"
        self.model = self.value if is_value_model else path / "model"
        """The run's main result."""
        self.log = MetricsLog(path)

    def recover(self) -> None:
        """Undo a replacement that was killed between its two renames."""
        for target in (self.checkpoint, self.model, self.adapter, self.value):
            if _beside(target, "old").exists() and not target.exists():
                _beside(target, "old").rename(target)
            _remove_leftovers(target)

    def refuse_newer(self) -> None:
        """Refuse a later release's checkpoint before anything is written. Damage is reported on restoring."""
        from safetensors import SafetensorError, safe_open

        with suppress(OSError, ValueError):
            parse_stored((self.checkpoint / _PROGRESS).read_bytes(), self.checkpoint / _PROGRESS)
        for path in self.checkpoint.rglob("*.safetensors"):
            with suppress(OSError, SafetensorError), safe_open(path, "np") as file:
                refuse_newer(file.metadata(), path)

    def has_weights(self) -> bool:
        return self.checkpoint.exists() or self.model.exists()

    def holds_files(self) -> bool:
        """Whether the folder has any file that training would overwrite."""
        return any(os.path.lexists(self.path / name) for name in _WRITTEN)

    def roll_back(self) -> TrainerState:
        """Forget the steps after the checkpoint, and return those up to it."""
        progress = TrainerState()
        if self.checkpoint.exists():
            try:
                file = self.checkpoint / _PROGRESS
                progress = TrainerState.model_validate(parse_stored(file.read_bytes(), file))
            except (OSError, ValueError) as error:
                raise InputError(
                    f"{self.checkpoint}: cannot resume from this checkpoint "
                    f"({str(error).splitlines()[0]}). Restore it, or give another --out."
                ) from None
        elif self.model.exists():
            raise InputError(
                f"{self.path}: this run has a model but no checkpoint left, so it cannot go on. "
                f"Give {self.model} as --model, with another --out."
            )
        self.keep_steps(progress.history)
        return progress

    def keep_steps(self, history: Sequence[StepMetrics]) -> None:
        """Forget the metrics and the episodes of all other steps."""
        self.log.rewrite(history)
        kept = {_step_name(row.step) for row in history}
        for later in (*self.path.glob("rollouts/step-*"), *self.path.glob("held-out/step-*")):
            # A user's copy or archive of a step may lie beside it.
            if re.fullmatch(r"step-\d{6,}", later.name) and later.name not in kept:
                shutil.rmtree(later)

    def save_episodes(
        self,
        kind: str,
        step: int,
        episodes: Sequence[Trajectory],
        tasks: Sequence[Task],
        settings: Mapping[str, Any],
    ) -> None:
        folder = self.path / kind / _step_name(step)
        folder.mkdir(parents=True)
        resume_rollout(folder, settings, tasks, may_change=())
        for episode in episodes:
            append_episode(folder, episode)

    def save(self, engine: "Engine", progress: TrainerState, value_model: "Engine | None" = None) -> None:
        """Replace the checkpoint. `value_model` is one that is trained beside the main model."""

        def write(folder: Path) -> None:
            engine.save(folder)
            if value_model:
                value_model.save(folder / "value")

        rows = [row.model_dump(exclude_unset=True) for row in progress.history]
        text = json.dumps(progress.model_dump(exclude={"history"}) | {"history": rows})
        _replace(self.checkpoint, engine, write, {_PROGRESS: text})

    def restore(self, engine: "Engine", value_model: "Engine | None" = None) -> None:
        engine.restore(self.checkpoint)
        if value_model:
            value_model.restore(self.checkpoint / "value")

    def export(self, engine: "Engine", step: int, value_model: "Engine | None" = None) -> None:
        """Write the final models. The main one comes last, so its step marks the others as complete."""
        if value_model:
            _replace(self.value, value_model, value_model.export, {})
        if engine.is_lora and self.model != self.value:
            _replace(self.adapter, engine, engine.export_adapter, {})
        _replace(self.model, engine, engine.export, {_STEP: f"{step}\n"})

    def has_exported(self, step: int) -> bool:
        return (self.model / _STEP).exists() and (self.model / _STEP).read_text().strip() == str(step)


def stored_manifests(folder: Path) -> list[dict[str, Any] | None]:
    """Read the manifest of a run, and that of each of its stages."""
    own = read_manifest(folder)
    stages = own["config"].get("stages") or () if own else ()
    return [own, *(read_manifest(folder / str(name)) for name in stages)]


def training_files(folder: Path, stages: Iterable[str]) -> list[Path]:
    """List what training replaces in a folder and in those of its stages, each manifest last."""
    with suppress(InputError):  # A manifest that is not ours names no stage.
        earlier = (read_manifest(folder) or {}).get("config", {}).get("stages") or ()
        stages = [*stages, *(name for name in earlier if re.fullmatch(r"[\w-]+", str(name)))]
    names = [*_WRITTEN, EPISODES, TASKS]
    # `recover` would bring back a folder that a killed run had set aside.
    names += [*(_beside(folder / name, "old").name for name in _WRITTEN), MANIFEST]
    in_stages = [folder / stage / name for stage in stages for name in (*SYNTH_FILES, *names)]
    return [*in_stages, *(folder / name for name in names)]


def _step_name(step: int) -> str:
    return f"step-{step:06d}"


def _replace(
    target: Path, engine: "Engine", write: Callable[[Path], object], texts: Mapping[str, str]
) -> None:
    """Replace a folder so that a kill leaves the old or the new one whole. Every process must call this."""
    incoming, is_main = _beside(target, "new"), engine.processes.is_main
    try:
        if is_main:
            incoming.mkdir()
        write(incoming)
        if is_main:
            for name, text in texts.items():
                write_atomically(incoming / name, text)
            for path in (*incoming.rglob("*"), incoming):
                _flush_to_disk(path)
            if target.exists():
                target.rename(_beside(target, "old"))
            incoming.rename(target)
            _flush_to_disk(target.parent)
            _remove_leftovers(target)
    except (OSError, RuntimeError) as error:
        raise RepairGymError(
            f"{target}: saving failed ({error}). Check the free space, and run again to resume."
        ) from error
    finally:
        if is_main:  # Half a checkpoint would keep the disk full.
            shutil.rmtree(incoming, ignore_errors=True)
    engine.processes.wait()


def _beside(target: Path, age: str) -> Path:
    return target.with_name(f".{target.name}.{age}")


def _remove_leftovers(target: Path) -> None:
    for age in ("new", "old"):
        shutil.rmtree(_beside(target, age), ignore_errors=True)


def _flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
