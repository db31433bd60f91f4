"""Registers the environments as soon as Gymnasium is loaded, whether before repairgym or after.

Gymnasium and NumPy would be nine tenths of the time that `import repairgym` takes, and most commands need
neither. Gymnasium has no plug-in mechanism, so this waits for its import.
"""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

ENTRY_POINTS = {
    "repairgym/Repair-v0": "repairgym.envs.repair:RepairEnv",
    "repairgym/Patch-v0": "repairgym.envs.patch:PatchEnv",
}


def register_environments() -> None:
    if "gymnasium" in sys.modules:
        _register()
    else:
        sys.meta_path.insert(0, _Finder())


def _register() -> None:
    import gymnasium

    for name, entry_point in ENTRY_POINTS.items():
        if name not in gymnasium.registry:
            gymnasium.register(name, entry_point)


class _Finder:
    """Leaves the finding to those behind it. It stays: to remove it could disturb another thread's import."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name == "gymnasium":
            for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
                if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                    spec.loader = spec.loader and _Loader(spec.loader)  # type: ignore[assignment]
                    return spec
        return None


class _Loader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _register()
