"""Holds the trainable weights and their optimizer in float32, and saves and loads them.

A step of 1e-6 is below bfloat16's resolution for most weights, and would be rounded away.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from repairgym.errors import InputError, RepairGymError
from repairgym.rl.engine.processes import Processes, laid_out_like, local, whole
from repairgym.rl.engine.settings import EngineSettings
from repairgym.versions import FORMAT_VERSION, refuse_newer

_MOMENTS = ("exp_avg", "exp_avg_sq")
_SAMPLED_VALUES = 4096


class Parameters:
    def __init__(
        self, weights: Mapping[str, Tensor], settings: EngineSettings, *, is_replicated: bool, frozen: str
    ) -> None:
        """`frozen` is the `fingerprint` of the weights that are not trained."""
        self.frozen = frozen
        self.live = {name: weight for name, weight in weights.items() if weight.requires_grad}
        self.masters = {name: _master_of(weight) for name, weight in self.live.items()}
        self.optimizer = torch.optim.AdamW(
            self.masters.values(), settings.learning_rate, weight_decay=settings.weight_decay, fused=True
        )
        self._settings, self._is_replicated = settings, is_replicated
        self._starting: Sequence[Tensor] | None = None
        if settings.needs_reference or settings.lora_rank:
            self._starting = [local(weight).to("cpu", copy=True) for weight in self.live.values()]

    def step(self, learning_rate: float) -> float:
        """Sum the processes' gradients, clip and apply them. Returns their norm before clipping."""
        for master in self.masters.values():
            if master.grad is None:  # An idle process, or an expert that no token chose.
                master.grad = torch.zeros_like(master)
            if self._is_replicated:
                dist.all_reduce(master.grad)
        norm = torch.nn.utils.clip_grad_norm_(self.masters.values(), self._settings.max_grad_norm)
        if not local(norm).isfinite():
            raise RepairGymError("The gradient is not finite, so no update was made. Lower `learning_rate`.")
        self.optimizer.param_groups[0]["lr"] = learning_rate
        self.optimizer.step()
        self.refresh_model()
        return float(local(norm))

    def drop_gradients(self) -> None:
        self.optimizer.zero_grad()

    @torch.no_grad()
    def refresh_model(self) -> None:
        for name, master in self.masters.items():
            if master is not self.live[name]:
                self.live[name].copy_(master)

    @contextmanager
    def reference_weights(self) -> Iterator[None]:
        """Swap in the starting weights meanwhile. They are kept in host memory, not on the GPU."""
        if self._starting is None:
            raise RepairGymError("The starting weights were not kept. Set `kl_coef` or `lora_rank`.")
        weights = [local(weight) for weight in self.live.values()]
        present = [weight.to("cpu", copy=True) for weight in weights]
        try:
            _assign(weights, self._starting)
            yield
        finally:
            _assign(weights, present)


def fingerprint(weights: Iterable[Tensor]) -> str:
    """Hash a sample of each tensor. It is rounded first, so the dtype that it was loaded in plays no part."""
    digest = hashlib.sha256()
    for weight in weights:
        sample = weight.detach().flatten()[:: weight.numel() // _SAMPLED_VALUES + 1]
        digest.update(sample.to("cpu", torch.bfloat16).float().numpy().tobytes())
    return digest.hexdigest()


def _assign(weights: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    for weight, value in zip(weights, values, strict=True):
        weight.copy_(value)


def _master_of(weight: Tensor) -> Tensor:
    if weight.dtype == torch.float32:
        return weight
    master = weight.detach().float()
    hook: Any = weight.register_post_accumulate_grad_hook
    hook(partial(_move_gradient, master))
    return master


def _move_gradient(master: Tensor, weight: Tensor) -> None:
    """Move a gradient into its float32 master's sum, so the model never holds a second whole gradient."""
    assert weight.grad is not None
    master.grad = weight.grad.float() if master.grad is None else master.grad.add_(weight.grad)
    weight.grad = None


def write_once(folder: Path, write: Callable[[], object], processes: Processes) -> None:
    """Write in the main process while the others wait. A failure is raised in all of them."""
    failure = None
    if processes.is_main:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            write()
        except (OSError, SafetensorError) as error:
            failure = str(error)
    if (failure := processes.broadcast(failure)) is not None:
        raise RepairGymError(f"{folder}: saving failed ({failure}). Check the free space, and run again.")


def save(parameters: Parameters, folder: Path, processes: Processes) -> None:
    """Save the weights and the optimizer. Tensors are stored whole, so any number of processes can resume."""
    states = {name: parameters.optimizer.state.get(master) for name, master in parameters.masters.items()}
    steps = max(int(state["step"]) if state else 0 for state in states.values())
    metadata = {"repairgym_format": str(FORMAT_VERSION), "steps": str(steps), "frozen": parameters.frozen}

    def write(kind: str, tensors: Mapping[str, Tensor]) -> None:
        gathered = ((name, whole(tensor)) for name, tensor in tensors.items())
        kept = {name: tensor.cpu().contiguous() for name, tensor in gathered if processes.is_main}
        write_once(folder, lambda: save_file(kept, _file(folder, kind), metadata), processes)

    write("weights", parameters.masters)
    for kind in _MOMENTS:
        write(kind, {name: state[kind] for name, state in states.items() if state})


@torch.no_grad()
def restore(parameters: Parameters, folder: Path) -> None:
    steps = _check(parameters, folder)
    optimizer = parameters.optimizer
    optimizer.state.clear()
    for kind in ("weights", *_MOMENTS) if steps else ("weights",):
        with safe_open(_file(folder, kind), "pt") as file:
            for name, master in parameters.masters.items():
                tensor = laid_out_like(master, file.get_tensor(name))
                if kind == "weights":
                    master.copy_(tensor)
                else:
                    optimizer.state[master][kind] = tensor
                    optimizer.state[master]["step"] = torch.tensor(float(steps), device=master.device)
    parameters.refresh_model()


def _check(parameters: Parameters, folder: Path) -> int:
    """Return the number of steps taken. Raises, before anything is changed, unless every file fits."""
    expected = {name: list(master.shape) for name, master in parameters.masters.items()}
    steps = 0
    for kind in ("weights", *_MOMENTS):
        path = _file(folder, kind)
        try:
            with safe_open(path, "pt") as file:
                metadata, names = file.metadata() or {}, file.keys()
                shapes = {name: file.get_slice(name).get_shape() for name in names}
        except (OSError, SafetensorError) as error:
            raise InputError(f"{path} cannot be read ({error}). Start again with another --out.") from None
        refuse_newer(metadata, path)
        if not metadata.get("steps", "").isdecimal():
            raise InputError(f"{path}: repairgym did not write this file. Start again with another --out.")
        steps = int(metadata["steps"])
        if shapes != expected and (steps or kind == "weights"):
            raise InputError(
                f"{path} holds other weights than are being trained. "
                "Resume with the model and the LoRA settings that the run began with."
            )
        if metadata.get("frozen", parameters.frozen) != parameters.frozen:
            raise InputError(
                f"{path} was trained on a starting model whose weights have changed since. "
                "Restore that model, or start again with another --out."
            )
    return steps


def saved_names(folder: Path) -> list[str]:
    """List the trained tensors in a checkpoint. `restore` reports one that cannot be read."""
    with suppress(OSError, SafetensorError), safe_open(_file(folder, "weights"), "pt") as file:
        return list(file.keys())
    return []


def _file(folder: Path, kind: str) -> Path:
    return folder / f"state-{kind}.safetensors"
