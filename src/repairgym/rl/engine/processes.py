"""The processes of one run, as `accelerate launch` or `torchrun` started them."""

import os
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import PartialState

from repairgym.errors import InputError
from repairgym.rl.engine.loading import default_device

T = TypeVar("T")

# The others wait while the main process plays a whole `rollout` stage, which can take days. If a process
# dies, the launcher ends the rest.
_LONGEST_WAIT = timedelta(days=14)


class Processes:
    """Every process must call each method, in the same order. Alone, they do nothing."""

    def __init__(self, device: str | torch.device | None = None) -> None:
        self.device = torch.device(device or default_device())
        self.rank, self.count = 0, 1
        if int(os.environ.get("WORLD_SIZE", "1")) > 1:
            _refuse_plugins()
            state = PartialState(cpu=self.device.type == "cpu", timeout=_LONGEST_WAIT)
            self.rank, self.count = state.process_index, state.num_processes
            if self.device.type != "cpu":
                self.device = state.device

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Each process's value, by rank."""
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value)
        return values

    def broadcast(self, value: T) -> T:
        """The main process's value."""
        box: list[Any] = [value]
        if self.count > 1:
            dist.broadcast_object_list(box, src=0)
        return box[0]  # type: ignore[no-any-return]

    def wait(self) -> None:
        self.gather(None)


def _refuse_plugins() -> None:
    """Under these, transformers loads empty or partitioned weights on all but the main process."""
    for plugin in ("FSDP", "DEEPSPEED"):
        if os.environ.get(f"ACCELERATE_USE_{plugin}", "").lower() == "true":
            raise InputError(
                f"accelerate's {plugin} plugin is on, but the trainer shards the model itself. Launch with "
                '`accelerate launch --multi_gpu`, and set `parallelism = "fsdp"` in the training config.'
            )
