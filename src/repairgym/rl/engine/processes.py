"""Coordinates the processes that `accelerate launch` or `torchrun` started, and shards tensors among them."""

import copy
import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import PartialState
from torch import Tensor

from repairgym.errors import InputError
from repairgym.rl.engine.loading import default_device
from repairgym.rl.engine.scoring import Scorer

T = TypeVar("T")

# The others wait while the main process plays a whole `rollout` stage, which can take days. If a process
# dies, the launcher ends the rest.
_LONGEST_WAIT = timedelta(days=14)


class Processes:
    """The processes of one run. Each must call every method, in the same order. Alone, they do nothing."""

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
        """Return each process's value, by rank."""
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value)
        return values

    def broadcast(self, value: T) -> T:
        """Return the main process's value."""
        box: list[Any] = [value]
        if self.count > 1:
            dist.broadcast_object_list(box, src=0)
        return box[0]  # type: ignore[no-any-return]

    def wait(self) -> None:
        self.gather(None)


def _refuse_plugins() -> None:
    """Refuse the plugins under which transformers loads empty or partitioned weights in other processes."""
    for plugin in ("FSDP", "DEEPSPEED"):
        if os.environ.get(f"ACCELERATE_USE_{plugin}", "").lower() == "true":
            raise InputError(
                f"accelerate's {plugin} plugin is on, but the trainer shards the model itself. Launch with "
                '`accelerate launch --multi_gpu`, and set `parallelism = "fsdp"` in the training config.'
            )


def shard(scorer: Scorer, dtype: torch.dtype, processes: Processes) -> None:
    """Move the model to the devices layer by layer. Trainable shards are float32, and gathered in `dtype`."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = init_device_mesh(processes.device.type, (processes.count,))
    precision = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for module in [*reversed(scorer.layers), scorer]:
        for weight in module.parameters():
            if weight.requires_grad and weight.dtype != torch.float32:
                weight.data = weight.data.float()
        fully_shard(module, mesh=mesh, mp_policy=precision)


def reshard(scorer: Any) -> None:
    """Free the outermost weights, which FSDP keeps gathered for a backward pass even if none follows."""
    if hasattr(scorer, "reshard"):
        scorer.reshard()


def local(tensor: Any) -> Tensor:
    """Return this process's part of a tensor, which shares its memory."""
    part: Tensor = tensor.detach()
    return part.to_local() if hasattr(part, "to_local") else part


def whole(tensor: Any) -> Tensor:
    """Gather a tensor. Every process must call this if it is sharded."""
    part: Tensor = tensor.detach()
    return part.full_tensor() if hasattr(part, "full_tensor") else part


def laid_out_like(other: Any, tensor: Tensor) -> Tensor:
    """Put a whole tensor on the device of `other`, and shard it as `other` is sharded."""
    if not hasattr(other, "placements"):
        return tensor.to(other.device, copy=True)
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, other.device_mesh, other.placements)


def with_weights(model: Any, make: Callable[[str, Tensor], Tensor]) -> Any:
    """Copy an unsharded model, with `make(name, weight)` in place of each weight."""
    made: dict[int, Any] = {
        id(weight): torch.nn.Parameter(make(name, weight), requires_grad=False)
        for name, weight in model.named_parameters()
    }
    return copy.deepcopy(model, made)
