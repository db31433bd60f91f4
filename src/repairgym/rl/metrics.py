"""Defines what a training step reports, and writes it to `metrics.jsonl`, TensorBoard and W&B."""

import json
import shutil
import time
import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict

from repairgym.errors import InputError, SetupError
from repairgym.files import write_atomically
from repairgym.trajectory import Trajectory
from repairgym.versions import parse_stored, versioned

METRICS = "metrics.jsonl"
WANDB = "weights-and-biases"


class StepMetrics(BaseModel):
    """One row of `metrics.jsonl`, which leaves out the fields that the method does not have."""

    model_config = ConfigDict(frozen=True, extra="allow")

    step: int
    """Counts from 1. Step 0 is the held-out evaluation before training."""
    stage: str | None = None
    updated: bool = False
    """False if no episode gave a gradient. The weights then stay as they were."""
    loss: float | None = None
    grad_norm: float | None = None
    """The gradient's norm before clipping."""
    learning_rate: float | None = None
    entropy: float | None = None
    kl: float | None = None
    clip_share: float | None = None
    capped_share: float | None = None
    """The share of trained tokens whose importance weight met `importance_cap`."""
    accuracy: float | None = None
    """The share of pairs whose better side was ahead before the update."""
    value_loss: float | None = None
    logprob_gap: float | None = None
    """The mean difference between sampler and trainer, over the trained tokens."""
    trained_tokens: int = 0

    reward: float | None = None
    """The mean over graded episodes, before any length penalty."""
    reward_terms: dict[str, float] = {}
    resolve_rate: float | None = None
    episodes: int = 0
    errors: int = 0
    truncated: int = 0
    tampering: int = 0
    """Episodes whose pass was not believed."""
    sampled_tokens: int = 0

    groups: int = 0
    flat_groups: int = 0
    resampled_groups: int = 0
    tasks_set_aside: int = 0
    staleness: int = 0
    spot_checked: int = 0
    rejected: dict[str, int] = {}
    """How many episodes failed verification, by reason."""

    tasks: dict[str, int] = {}
    """What became of the candidates in one step of a `synth` stage."""

    held_out: dict[str, float] = {}
    seconds: dict[str, float] = {}
    """Where the trainer's time went."""
    episode_seconds: dict[str, float] = {}
    """Where an episode's time went, on average."""

    def as_line(self) -> str:
        return json.dumps(versioned(self.model_dump(exclude_unset=True))) + "\n"

    def scalars(self) -> Iterator[tuple[str, float]]:
        for name, value in self.model_dump(exclude_unset=True).items():
            parts = value.items() if isinstance(value, dict) else [("", value)]
            for part, number in parts:
                if isinstance(number, int | float) and name != "step":
                    yield f"{name}/{part}".rstrip("/"), float(number)


@dataclass(frozen=True)
class TrainResult:
    model: Path
    """The folder to give to `from_pretrained`, to `hf:` or to vLLM. For `ppm` it is `value_model`."""
    metrics: list[StepMetrics]
    """Every step, those before a resume included."""
    value_model: Path | None = None
    """The folder to give to `value:`, where a value model was trained."""


class StepResult(NamedTuple):
    """What a method yields after each step."""

    number: int
    measured: dict[str, Any]
    episodes: Sequence[Trajectory] = ()
    state: Any = None
    """JSON values from which the method can go on after this step."""


class MetricsLog:
    """Writes `metrics.jsonl`, and the same numbers for TensorBoard."""

    def __init__(self, folder: Path) -> None:
        self._file, self._events = folder / METRICS, folder / "tensorboard"
        self._writer: Any = None
        self._wandb: Any = None

    def report_to_wandb(self, project: str, settings: Mapping[str, Any]) -> None:
        """Send the rows from now on to W&B too. A resumed run goes on in the same W&B run."""
        import wandb

        folder = self._file.parent
        if not (id_file := folder / WANDB / "id.txt").exists():
            id_file.parent.mkdir(exist_ok=True)
            write_atomically(id_file, uuid.uuid4().hex[:12])
        named: dict[str, Any] = {"project": project, "name": folder.name, "id": id_file.read_text().strip()}
        # The console and the machine's details may hold text of the tasks, or secrets.
        private = wandb.Settings(console="off", disable_git=True, x_disable_meta=True, save_code=False)
        try:
            self._wandb = wandb.init(
                **named,
                dir=id_file.parent,
                config=dict(settings),
                resume="allow",
                reinit="create_new",
                settings=private,
            )
        except wandb.Error as error:
            raise SetupError(
                f"W&B did not start: {error} Run `wandb login`, or set WANDB_MODE=offline."
            ) from error
        # W&B's own step cannot go back, as ours does to a checkpoint.
        self._wandb.define_metric("*", step_metric="step")

    def rewrite(self, rows: Sequence[StepMetrics]) -> None:
        text = "".join(row.as_line() for row in rows)
        if self._file.exists() and self._file.read_bytes() == text.encode() and self._events.exists():
            return
        shutil.rmtree(self._events, ignore_errors=True)
        self._plot(rows)
        # The file is written last, since the check above takes it to mean that the plots are right too.
        write_atomically(self._file, text)

    def append(self, row: StepMetrics) -> None:
        with open(self._file, "a", encoding="ascii") as file:
            file.write(row.as_line())
        self._plot([row])
        if self._wandb:
            self._wandb.log({"step": row.step, **dict(row.scalars())})

    def close(self) -> None:
        if self._writer:
            self._writer.close()
        if self._wandb:
            self._wandb.finish()

    def _plot(self, rows: Sequence[StepMetrics]) -> None:
        if not rows:
            return
        from torch.utils.tensorboard.writer import SummaryWriter

        self._writer = self._writer or SummaryWriter(self._events)
        for row in rows:
            for name, value in row.scalars():
                self._writer.add_scalar(name, value, row.step)
        self._writer.flush()


def read_metrics(folder: Path) -> list[StepMetrics]:
    path, rows = folder / METRICS, []
    try:
        for line in filter(bytes.strip, path.read_bytes().splitlines()):
            if isinstance(fields := parse_stored(line, path), dict):
                fields.pop("repairgym_format", None)
            rows.append(StepMetrics.model_validate(fields))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Restore it, or put an empty file there.") from None
    except (ValueError, RecursionError):
        raise InputError(f"{path}: row {len(rows) + 1} is damaged. Correct or remove it.") from None
    return rows


def summarize(episodes: Sequence[Trajectory]) -> dict[str, Any]:
    graded = [episode for episode in episodes if episode.reward is not None]
    return {
        "reward": fmean(episode.reward or 0.0 for episode in graded) if graded else None,
        "reward_terms": _means(episode.reward_terms for episode in graded),
        "resolve_rate": fmean(episode.resolved for episode in graded) if graded else None,
        "episodes": len(episodes),
        "errors": len(episodes) - len(graded),
        "truncated": sum(episode.truncated for episode in graded),
        "tampering": sum(bool(episode.tampering) for episode in graded),
        "sampled_tokens": sum(episode.sampled_tokens for episode in graded),
        "episode_seconds": _means(episode.timings for episode in graded),
    }


def _means(rows: Iterable[Mapping[str, float]]) -> dict[str, float]:
    columns = defaultdict(list)
    for row in rows:
        for name, value in row.items():
            columns[name].append(value)
    return {name: fmean(values) for name, values in columns.items()}


def summarize_updates(passes: Sequence[Any]) -> dict[str, Any]:
    """Average a step's `UpdateStats`. Sampler and trainer are compared only before the weights move."""
    first = passes[0]
    means = {
        name: None if getattr(first, name) is None else fmean(getattr(each, name) for each in passes)
        for name in ("loss", "grad_norm", "entropy", "kl", "clip_share", "capped_share")
    }
    if first.accuracy is not None:
        means["accuracy"] = first.accuracy
    return means | {name: getattr(first, name) for name in ("updated", "logprob_gap", "trained_tokens")}


@contextmanager
def timed(seconds: dict[str, float], name: str) -> Iterator[None]:
    started = time.perf_counter()
    yield
    seconds[name] = seconds.get(name, 0.0) + time.perf_counter() - started
