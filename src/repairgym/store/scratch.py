"""Manages REPAIRGYM_SCRATCH, this machine's space for unpacked layers and each process's writable ones."""

import os
import secrets
import stat
import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from repairgym.store.disk import acquire, locked
from repairgym.store.home import Store, explaining_disk_errors, home_folder
from repairgym.store.layers import Layer, unpack
from repairgym.store.processes import on_exit


def remove_tree(root: str | Path) -> None:
    """Remove what untrusted code left: any depth, any modes, and no symlink is followed."""
    flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
    try:
        fd = os.open(root, flags)
    except FileNotFoundError:
        return
    entered: list[tuple[str, list[str]]] = []
    names = os.listdir(fd)
    try:
        while names or entered:
            if not names:
                name, names = entered.pop()
                fd, left = os.open("..", flags, dir_fd=fd), fd
                os.close(left)
                os.rmdir(name, dir_fd=fd)
            elif stat.S_ISDIR(mode := os.lstat(name := names.pop(), dir_fd=fd).st_mode):
                if mode & 0o700 != 0o700:
                    os.chmod(name, 0o700, dir_fd=fd)
                fd, left = os.open(name, flags, dir_fd=fd), fd
                os.close(left)
                entered.append((name, names))
                names = os.listdir(fd)
            else:
                os.unlink(name, dir_fd=fd)
    finally:
        os.close(fd)
    os.rmdir(root)


def scratch_folder() -> Path:
    named = os.environ.get("REPAIRGYM_SCRATCH")
    return (Path(named).expanduser().absolute() if named else home_folder() / "scratch") / "v1"


class Scratch:
    """One process's use of the scratch space. What a killed process left is removed by the next."""

    _instances: dict[tuple[int, Path], "Scratch"] = {}  # noqa: RUF012
    _creating = threading.Lock()

    @classmethod
    def current(cls) -> "Scratch":
        key = (os.getpid(), scratch_folder())
        with cls._creating:
            if key not in cls._instances:
                cls._instances[key] = cls(key[1])
            return cls._instances[key]

    def __init__(self, root: Path) -> None:
        self.root = root
        self.owned = root / "processes" / secrets.token_hex(6)
        self._pid = os.getpid()
        self._held: set[str] = set()
        self._unpacked: dict[str, Path] = {}
        with explaining_disk_errors(root, "REPAIRGYM_SCRATCH"), locked(root / "locks" / "processes"):
            self._sweep()
            acquire(self.owned / "alive")
            self.owned.chmod(0o700)
        on_exit(self._leave)

    def _sweep(self) -> None:
        for folder in self.root.glob("processes/*"):
            with suppress(OSError), locked(folder / "alive", wait=False):
                remove_tree(folder)

    def _leave(self) -> None:
        if os.getpid() == self._pid:
            with suppress(OSError):
                remove_tree(self.owned)

    def new_folder(self) -> Path:
        with explaining_disk_errors(self.root, "REPAIRGYM_SCRATCH"):
            return Path(tempfile.mkdtemp(dir=self.owned))

    @contextmanager
    def temporary_folder(self) -> Iterator[Path]:
        folder = self.new_folder()
        try:
            yield folder
        finally:
            remove_tree(folder)

    def hold(self, layers: Iterable[Layer]) -> None:
        """Keep `layers`, packed and unpacked, from pruning for as long as this process lives."""
        if new := {layer.digest for layer in layers} - self._held:
            with (
                explaining_disk_errors(self.root, "REPAIRGYM_SCRATCH"),
                locked(self.root / "locks" / "layers"),
                (self.owned / "layers").open("a") as in_use,
            ):
                # The first newline ends whatever a full disk cut short.
                print("", *new, sep="\n", file=in_use)
            self._held |= new

    def unpacked(self, store: Store, layer: Layer) -> Path:
        """Return the layer as a folder, which is safe from pruning for as long as this process lives."""
        if layer.digest not in self._unpacked:
            self.hold([layer])
            target = self.root / "layers" / layer.digest
            with (
                explaining_disk_errors(self.root, "REPAIRGYM_SCRATCH"),
                locked(self.root / "locks" / "layers"),
            ):
                if not target.exists():
                    self._unpack(store.checked_file(layer), target)
            self._unpacked[layer.digest] = target
        return self._unpacked[layer.digest]

    def _unpack(self, archive: Path, target: Path) -> None:
        with self.temporary_folder() as folder:
            unpack(archive, folder / "layer")
            target.parent.mkdir(exist_ok=True)
            (folder / "layer").rename(target)

    def prune(self, keep: set[str]) -> set[str]:
        """Remove unpacked layers, except `keep` and those that living processes use, which are returned."""
        with locked(self.root / "locks" / "processes"), locked(self.root / "locks" / "layers"):
            self._sweep()
            in_use = {d for file in self.root.glob("processes/*/layers") for d in file.read_text().split()}
            for folder in self.root.glob("layers/" + "[0-9a-f]" * 64):
                if folder.name not in keep | in_use:
                    # Moved first, so that an interrupted removal leaves no half layer in place.
                    with self.temporary_folder() as trash:
                        folder.rename(trash / "layer")
        return in_use


os.register_at_fork(after_in_child=lambda: setattr(Scratch, "_creating", threading.Lock()))
