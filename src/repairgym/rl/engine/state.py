"""The weights and the optimizer on disk. Tensors are stored whole, so any number of processes can resume."""

from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from repairgym.errors import InputError, RepairGymError
from repairgym.rl.engine.parameters import Parameters
from repairgym.rl.engine.processes import Processes
from repairgym.rl.engine.sharding import laid_out_like, whole
from repairgym.versions import FORMAT_VERSION, refuse_newer

_MOMENTS = ("exp_avg", "exp_avg_sq")


def write_once(folder: Path, write: Callable[[], object], processes: Processes) -> None:
    """The main process writes, the others wait for it, and a failure is raised in all."""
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
    states = {name: parameters.optimizer.state.get(master) for name, master in parameters.masters.items()}
    steps = max(int(state["step"]) if state else 0 for state in states.values())
    metadata = {"repairgym_format": str(FORMAT_VERSION), "steps": str(steps)}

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
    """The number of steps taken. Raises, before anything is changed, unless every file fits."""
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
    return steps


def _file(folder: Path, kind: str) -> Path:
    return folder / f"state-{kind}.safetensors"
