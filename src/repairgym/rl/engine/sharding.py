"""FSDP, and tensors that may be sharded."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from repairgym.rl.engine.processes import Processes
from repairgym.rl.engine.scoring import Scorer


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
    """FSDP keeps the outermost weights gathered for a backward pass, even if none follows."""
    if hasattr(scorer, "reshard"):
        scorer.reshard()


def local(tensor: Any) -> Tensor:
    """This process's part, sharing its memory."""
    part: Tensor = tensor.detach()
    return part.to_local() if hasattr(part, "to_local") else part


def whole(tensor: Any) -> Tensor:
    """Every process must call this for a sharded tensor."""
    part: Tensor = tensor.detach()
    return part.full_tensor() if hasattr(part, "full_tensor") else part


def laid_out_like(other: Any, tensor: Tensor) -> Tensor:
    """A whole tensor on the device of `other`, and sharded as that is."""
    if not hasattr(other, "placements"):
        return tensor.to(other.device, copy=True)
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, other.device_mesh, other.placements)


def with_weights(model: Any, make: Callable[[str, Tensor], Tensor]) -> Any:
    """A copy of an unsharded model, with `make(name, weight)` in place of each weight."""
    made: dict[int, Any] = {
        id(weight): torch.nn.Parameter(make(name, weight), requires_grad=False)
        for name, weight in model.named_parameters()
    }
    return copy.deepcopy(model, made)
