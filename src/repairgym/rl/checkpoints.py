"""A training folder's checkpoint, metrics and episodes, kept consistent with each other."""

import json
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from repairgym.errors import InputError, RepairGymError
from repairgym.files import write_atomically
from repairgym.rl.metrics import StepMetrics

_OPTIMIZER = "optimizer.pt"
_HISTORY = "history.json"


class TrainingFolder:
    """The checkpoint is the truth: opening a folder rolls the rest back to it. The caller holds the lock."""

    def __init__(self, path: Path) -> None:
        self.model = path / "model"
        self._metrics = path / "metrics.jsonl"
        self._rollouts = path / "rollouts"
        self._incoming = path / ".model.new"
        self._outgoing = path / ".model.old"
        # A save that was killed between its two renames.
        if self._outgoing.exists() and not self.model.exists():
            self._outgoing.rename(self.model)

    def holds_files(self) -> bool:
        return any(path.exists() for path in (self.model, self._metrics, self._rollouts))

    def rollouts(self, step: int) -> Path:
        return self._rollouts / f"step-{step:06d}"

    def roll_back(self) -> list[StepMetrics]:
        """Forget the steps after the checkpoint, and return those up to it."""
        history = []
        if self.model.exists():
            try:
                history = [StepMetrics(**row) for row in json.loads((self.model / _HISTORY).read_bytes())]
            except (OSError, ValueError) as error:
                raise self._cannot_resume(error) from None
        write_atomically(self._metrics, "".join(row.model_dump_json() + "\n" for row in history))
        # The next step's episodes came from the checkpoint's weights, so they still count.
        last_kept = self.rollouts(len(history) + 1 if history else 0)
        for stale in self._rollouts.glob("step-*"):
            if stale > last_kept:
                shutil.rmtree(stale)
        return history

    def restore_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        try:
            optimizer.load_state_dict(torch.load(self.model / _OPTIMIZER, "cpu", weights_only=True))
        except (OSError, RuntimeError) as error:
            raise self._cannot_resume(error) from None

    def log(self, row: StepMetrics) -> None:
        with open(self._metrics, "a") as file:
            file.write(row.model_dump_json() + "\n")

    def save(
        self, model: Any, tokenizer: Any, optimizer: torch.optim.Optimizer, history: Sequence[StepMetrics]
    ) -> None:
        """Replace the checkpoint. Wherever this is killed, a whole one is left."""
        self._remove_leftovers()
        try:
            model.save_pretrained(self._incoming)
            tokenizer.save_pretrained(self._incoming)
            torch.save(optimizer.state_dict(), self._incoming / _OPTIMIZER)
            (self._incoming / _HISTORY).write_text(json.dumps([row.model_dump() for row in history]))
            for path in self._incoming.iterdir():
                _flush_to_disk(path)
        except (OSError, RuntimeError, SafetensorError) as error:
            self._remove_leftovers()
            raise RepairGymError(
                f"{self.model}: saving failed ({error}). Check the free space, and run again to resume."
            ) from error
        if self.model.exists():
            self.model.rename(self._outgoing)
        self._incoming.rename(self.model)
        self._remove_leftovers()

    def _remove_leftovers(self) -> None:
        shutil.rmtree(self._incoming, ignore_errors=True)
        shutil.rmtree(self._outgoing, ignore_errors=True)

    def _cannot_resume(self, cause: Exception) -> InputError:
        return InputError(
            f"{self.model}: cannot resume from this checkpoint ({cause}). "
            "To go on from its weights, give it as --model with another --out."
        )


def _flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
