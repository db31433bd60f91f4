"""The gym where language-model agents learn to repair real software.

The names in `__all__` are the public interface. Each loads on first use, which keeps the import light.
"""

import importlib
from typing import TYPE_CHECKING, Any

import gymnasium

if TYPE_CHECKING:
    from repairgym.datasets.tasks import load_tasks

_HOMES = {
    "datasets.tasks": ("load_tasks",),
    "harness.grading": ("grade",),
    "task": ("Task", "Recipe"),
    "sandbox.protocol": ("Limits",),
}
_MODULES = {name: module for module, names in _HOMES.items() for name in names}

gymnasium.register("repairgym/Repair-v0", "repairgym.envs.repair:RepairEnv")
gymnasium.register("repairgym/Patch-v0", "repairgym.envs.patch:PatchEnv")


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'repairgym' has no attribute {name!r}")
    return getattr(importlib.import_module(f"repairgym.{_MODULES[name]}"), name)
