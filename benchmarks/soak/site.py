"""Where runners work: a store, a scratch space, run folders and a temporary folder, all of the soak's own."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from repairgym.store.home import Store

_CHECKOUT = Path(__file__).parents[2]


@dataclass(frozen=True)
class Site:
    path: Path
    """As the runners see it."""
    outside: Path
    """The same folder, from the soak's own process."""
    prefix: tuple[str, ...] = ()
    """What a command needs before it to see `path`."""

    def stock(self, image):
        """Copy an image from the current store, without any cached result. No file is shared with it."""
        warm = Store.current()
        own = self.outside / "home" / warm.root.name
        for folder in (own, self.outside / "scratch", self.outside / "tmp"):
            folder.mkdir(parents=True, exist_ok=True)
        for part in ("images", "steps", "programs/bubblewrap", "programs/ripgrep"):
            if (warm.root / part).exists() and not (own / part).exists():
                shutil.copytree(warm.root / part, own / part, True, shutil.ignore_patterns("*.partial"))
        for layer in image.layers:
            if not Store(own).has_layers([layer]):
                Store(own).add_layer(layer.role, warm.members(layer))

    @property
    def env(self):
        # With RAY_ADDRESS a runner would join the user's cluster, and not start one that is ours to harm.
        return {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"} | {
            "REPAIRGYM_HOME": str(self.path / "home"),
            "REPAIRGYM_SCRATCH": str(self.path / "scratch"),
            "TMPDIR": str(self.path / "tmp"),
            "RAY_TMPDIR": str(self.path),
            "PYTHONPATH": os.pathsep.join(filter(None, (str(_CHECKOUT), os.environ.get("PYTHONPATH")))),
        }

    def cached_results(self):
        """How many test runs the store holds. Each of them really ran."""
        return sum(1 for _ in self.outside.glob("home/*/results/*/runs/*.json"))
