"""Manages REPAIRGYM_SCRATCH, this machine's space for unpacked layers and each process's writable ones.

Unpacked layers are a cache, made on demand. Past REPAIRGYM_CACHE_GB, those that have been unused longest go.

An unpacked layer is compared with the store once a boot and once a day, and then gets a seal: a hash of
its files' change times, which no write can keep. Checking a seal reads no file, and so is cheap enough to
follow every use of a sandbox whose outcome counts. For much-used layers, inotify spares even that.
"""

import hashlib
import logging
import math
import os
import secrets
import shutil
import stat
import subprocess
import tempfile
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from inotify_simple import INotify, flags

from repairgym.errors import SandboxError, SetupError
from repairgym.files import replacing
from repairgym.store.contents import DIGEST
from repairgym.store.disk import acquire, blame_spent_quota, explaining_disk_errors, locked
from repairgym.store.home import Store, home_folder
from repairgym.store.layers import (
    RECHECK_SECONDS,
    Image,
    Layer,
    Member,
    StoreDamaged,
    is_unpacked,
    tar_blocks,
    unpack,
    unpacked_size,
)
from repairgym.store.processes import on_exit

log = logging.getLogger(__name__)

_WRITES = flags.MODIFY | flags.ATTRIB | flags.CLOSE_WRITE | flags.CREATE | flags.DELETE
_MOVES = flags.MOVED_FROM | flags.MOVED_TO | flags.MOVE_SELF | flags.DELETE_SELF
_CHECKS_BEFORE_WATCHING = 3
_MOST_WATCHES = 4096
"""Each folder takes one, from an allowance that the user's other programs share."""
_CACHE_GB = 5
_TAR_FILE_SECONDS = 600
_CACHE_SLACK = 1 / 20
"""The share of the cache's limit that a process unpacks between two looks at the whole cache."""


def remove_tree(root: str | Path) -> None:
    """Remove what untrusted code left: any depth, any modes, and no symlink is followed."""
    opening = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
    try:
        fd = os.open(root, opening)
    except FileNotFoundError:
        return
    entered: list[tuple[str, list[str]]] = []
    names = os.listdir(fd)
    try:
        while names or entered:
            if not names:
                name, names = entered.pop()
                fd, left = os.open("..", opening, dir_fd=fd), fd
                os.close(left)
                os.rmdir(name, dir_fd=fd)
            elif stat.S_ISDIR(mode := os.lstat(name := names.pop(), dir_fd=fd).st_mode):
                if mode & 0o700 != 0o700:
                    os.chmod(name, 0o700, dir_fd=fd)
                fd, left = os.open(name, opening, dir_fd=fd), fd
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


def cache_limit() -> int:
    """Give the bytes that unpacked layers may take. Those under a sandbox stay even past it."""
    text = os.environ.get("REPAIRGYM_CACHE_GB") or str(_CACHE_GB)
    with suppress(ValueError):
        if 0 <= (gigabytes := float(text)) < math.inf:
            return int(gigabytes * 1e9)
    raise SetupError(f"REPAIRGYM_CACHE_GB is {text!r}. Give a number of gigabytes, such as {_CACHE_GB}.")


def trim(entries: Iterable[Path], limit: int, evict: Callable[[Path], bool]) -> None:
    """Evict from a cache until it fits `limit`, the longest unused first. `evict` tells whether it could.

    Each entry is a file that holds a size, and has the time of the last use.
    """
    cached = []
    for file in entries:
        with suppress(OSError, ValueError):
            cached.append((file.stat().st_mtime, file, int(file.read_text())))
    total = sum(size for *_, size in cached)
    for _, file, size in sorted(cached):
        if total > limit and evict(file):
            total -= size


def _remove_idle_tar_file(entry: Path) -> bool:
    """Remove a tar file unless a backend has lately asked for it, and so may be about to read it."""
    with suppress(OSError), locked(entry.with_suffix(".lock"), wait=False):
        if time.time() - entry.stat().st_mtime > _TAR_FILE_SECONDS:
            entry.unlink()
            entry.with_suffix(".tar").unlink()
            return True
    return False


class _Lease:
    """Keeps a layer in the cache for as long as this value lives. Its file's time is that of the last use."""

    def __init__(self, file: Path) -> None:
        os.utime(fd := acquire(file, shared=True))
        weakref.finalize(self, self._end, fd)

    @staticmethod
    def _end(fd: int) -> None:
        with suppress(OSError):
            os.utime(fd)
        os.close(fd)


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
        self._checked: set[str] = set()
        self._leases = weakref.WeakValueDictionary[str, _Lease]()
        self._unpacked_since_trim = math.inf
        self.trimming: threading.Thread | None = None
        """The latest thread that brings the cache back within its limit."""
        self.seals = _PresentSeals()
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
        """Keep `layers` from pruning for as long as this process lives."""
        if new := {layer.digest for layer in layers} - self._held:
            with (
                explaining_disk_errors(self.root, "REPAIRGYM_SCRATCH"),
                locked(self.root / "locks" / "layers"),
                (self.owned / "layers").open("a") as in_use,
            ):
                # The first newline ends whatever a full disk cut short.
                print("", *new, sep="\n", file=in_use)
            self._held |= new

    def layer_folder(self, layer: Layer) -> Path:
        return self.root / "layers" / layer.digest

    def tar_file(self, store: Store, layer: Layer) -> Path:
        """Give the layer as a tar file. This process's tar files are a cache with the same limit."""
        self.hold([layer])
        file = self.owned / f"{layer.digest}.tar"
        with explaining_disk_errors(self.root, "REPAIRGYM_SCRATCH"), locked(file.with_suffix(".lock")):
            if not file.exists():
                with replacing(file) as partial, partial.open("wb") as tar:
                    tar.writelines(tar_blocks(store.members(layer)))
            file.with_suffix(".size").write_text(str(file.stat().st_size))
        trim(self.owned.glob("*.size"), cache_limit(), _remove_idle_tar_file)
        return file

    def _lease_file(self, digest: str) -> Path:
        return self.root / f"locks/{digest}.lease"

    def _lease(self, layer: Layer) -> _Lease:
        """Give this process's lease on a layer. Its sandboxes share one, since each takes a descriptor."""
        if not (lease := self._leases.get(layer.digest)):
            with explaining_disk_errors(self.root, "REPAIRGYM_SCRATCH"):
                lease = self._leases[layer.digest] = _Lease(self._lease_file(layer.digest))
        return lease

    @contextmanager
    def mounting(self, store: Store, image: Image) -> Iterator["MountedLayers"]:
        """Unpack an image for a sandbox that starts in the block. If it does not, look for damage."""
        # An overlay refuses the same folder twice; the higher copy is the one that counts.
        layers = list({layer.digest: layer for layer in image.layers[::-1]}.values())[::-1]
        leases = tuple(map(self._lease, layers))
        mounted = MountedLayers(self, store, {layer: self._sealed(store, layer) for layer in layers}, leases)
        try:
            yield mounted
        except SandboxError:
            mounted.check()
            raise

    def _sealed(self, store: Store, layer: Layer) -> str:
        if layer.digest not in self._checked or not (seal := self.valid_seal(layer)):
            seal = self.restore(store, layer)[0]
        return seal

    def valid_seal(self, layer: Layer) -> str:
        """Give the layer's seal, or an empty string if the layer is due to be compared with the store."""
        seal, is_recent = self._read_seal(layer)
        return seal if is_recent else ""

    def _read_seal(self, layer: Layer) -> tuple[str, bool]:
        try:
            with open(f"{self.root}/seals/{layer.digest}", encoding="ascii", errors="ignore") as file:
                seal, _, boot = file.read().partition(" ")
                age = time.time() - os.fstat(file.fileno()).st_mtime
        except OSError:
            return "", False
        # A power cut loses what was not yet written to the disk, and changes no time.
        return seal, boot == _boot_id() and abs(age) < RECHECK_SECONDS

    def restore(self, store: Store, layer: Layer, *, compare: bool = False) -> tuple[str, bool]:
        """Make the unpacked layer sound. Give its seal, and whether a damaged copy was replaced.

        With `compare`, even a valid seal is not trusted.
        """
        self.hold([layer])
        target, seal_file = self.layer_folder(layer), self.root / "seals" / layer.digest
        _lease = self._lease(layer)  # Until this returns, no trimming takes the layer away.
        limit = cache_limit()
        with (
            explaining_disk_errors(self.root, "REPAIRGYM_SCRATCH"),
            locked(self.root / "locks" / layer.digest),
        ):
            (old, is_recent), is_damaged = self._read_seal(layer), False
            seal = _seal_of(target) if target.exists() else ""
            if compare or not (is_recent and seal and seal == old):
                seal_file.parent.mkdir(exist_ok=True)
                seal_file.write_text(old)  # It is no longer valid, whatever fails below.
                members = store.members(layer)
                self._lease_file(layer.digest).write_text(str(size := unpacked_size(members)))
                if not (seal and is_unpacked(members, target)):
                    if is_damaged := os.path.lexists(target):
                        log.warning("The unpacked layer %s is damaged. Unpacking it again.", target)
                    if seal and seal == old:  # The seal hid the damage, so tests may have run on it.
                        store.forget_results()
                    seal = self._unpack(members, target)
                    self._unpacked_since_trim += size
                seal_file.write_text(f"{seal} {_boot_id()}")
                self._trim_later(limit)
        self._checked.add(layer.digest)
        return seal, is_damaged

    def _unpack(self, members: Iterable[Member], target: Path) -> str:
        with self.temporary_folder() as folder:
            unpack(members, folder / "layer")
            if not (seal := _seal_of(folder / "layer")):
                raise SetupError("The native backend needs GNU find. Install findutils, or use docker.")
            target.parent.mkdir(exist_ok=True)
            with suppress(FileNotFoundError):
                target.rename(folder / "damaged")
            (folder / "layer").rename(target)
        return seal

    def _trim_later(self, limit: int) -> None:
        """Trim the cache in the background, since removing a layer takes about as long as unpacking one."""
        if self._unpacked_since_trim >= limit * _CACHE_SLACK:
            self._unpacked_since_trim = 0
            self.trimming = threading.Thread(target=self._trim, args=(limit,), name="repairgym-cache")
            self.trimming.start()

    def _trim(self, limit: int) -> None:
        # One that an earlier release unpacked has no size on record, until it is used or pruned.
        with suppress(OSError, SetupError):
            trim(map(self._lease_file, self._cached()), limit, lambda file: self._evict(file.stem))

    def _cached(self) -> list[str]:
        return [x.name for x in self.root.glob("layers/*") if DIGEST.fullmatch(x.name)]

    def _evict(self, digest: str) -> bool:
        """Remove an unpacked layer unless a sandbox is on it, and tell whether it is gone."""
        with self.temporary_folder() as trash:
            try:
                with locked(self._lease_file(digest), wait=False), suppress(FileNotFoundError):
                    (self.root / "seals" / digest).unlink(missing_ok=True)
                    # Moved first, so that an interrupted removal leaves no half layer in place.
                    (self.root / "layers" / digest).rename(trash / "layer")
            except BlockingIOError:
                return False
        return True

    def prune(self) -> set[str]:
        """Remove the unpacked layers, except those that living processes have used, which are returned."""
        with locked(self.root / "locks" / "processes"), locked(self.root / "locks" / "layers"):
            self._sweep()
            in_use = {d for file in self.root.glob("processes/*/layers") for d in file.read_text().split()}
        sealed = (x.name for x in self.root.glob("seals/*") if DIGEST.fullmatch(x.name))
        for digest in {*self._cached(), *sealed} - in_use:
            self._evict(digest)
        return in_use


@cache
def _boot_id() -> str:
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return "unknown"


def _seal_of(folder: Path) -> str:
    """Hash the names and change times beneath `folder`, or give an empty string if they cannot be listed.

    A walk in Python would hold the interpreter's lock, and so hold up every other episode.
    """
    program = shutil.which("find") or "/usr/bin/find"
    command = [program, str(folder), "-mindepth", "1", "-printf", "%C@%f/"]
    try:
        done = subprocess.run(command, env={}, capture_output=True, check=False, start_new_session=True)
    except FileNotFoundError:
        return ""
    except OSError as error:
        raise SandboxError(f"Cannot check the layer {folder}: {error}. Run fewer workers.") from error
    if done.returncode < 0:
        raise SandboxError(f"The check of the layer {folder} was killed. Check the machine's free memory.")
    return "" if done.returncode else hashlib.sha256(done.stdout).hexdigest()


class _PresentSeals:
    """Computes folders' seals, and remembers those of watched folders until the kernel reports a change."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._events: INotify | None = None
        self._checks: Counter[Path] = Counter()
        self._known: dict[Path, str] = {}
        self._watches = 0

    def of(self, folder: Path) -> str:
        with self._lock:
            if self._events and self._events.read(timeout=0):
                self._events.close()
                self._events, self._checks, self._known, self._watches = None, Counter(), {}, 0
            if seal := (known := self._known).get(folder):
                return seal
            self._checks[folder] += 1
            is_watched = self._checks[folder] == _CHECKS_BEFORE_WATCHING and self._watch(folder)
        seal = _seal_of(folder)
        if is_watched:
            known[folder] = seal  # After a change meanwhile, nothing reads this dict again.
        return seal

    def _watch(self, folder: Path) -> bool:
        """Watch a whole tree, and tell whether that was possible."""
        folders = [inner for inner, _, _ in os.walk(folder)] if self._watches < _MOST_WATCHES else []
        if not folders or self._watches + len(folders) > _MOST_WATCHES:
            return False
        self._watches += len(folders)
        try:
            self._events = self._events or INotify()
            for inner in folders:
                self._events.add_watch(inner, _WRITES | _MOVES)
        except OSError:
            return False
        return True


@dataclass(frozen=True)
class MountedLayers:
    """The unpacked layers of one sandbox, lowest first, each with its seal when the sandbox started."""

    scratch: Scratch
    store: Store
    seals: Mapping[Layer, str]
    leases: tuple[_Lease, ...]

    @property
    def folders(self) -> list[Path]:
        return list(map(self.scratch.layer_folder, self.seals))

    @property
    def are_current(self) -> bool:
        """Whether no process has found a change in them so far. This takes no look at their files."""
        return all(self.scratch.valid_seal(layer) == seal for layer, seal in self.seals.items())

    def check(self) -> None:
        """If any file has changed since the sandbox started, restore its layer and raise `StoreDamaged`."""
        folder_of, seal_of = self.scratch.layer_folder, self.scratch.seals.of
        if changed := [layer for layer, seal in self.seals.items() if seal_of(folder_of(layer)) != seal]:
            for layer in changed:
                with suppress(StoreDamaged):  # The store's is damaged too, and the next try builds that.
                    self.scratch.restore(self.store, layer)
            raise StoreDamaged(
                f"The unpacked layer {folder_of(changed[0])} changed under a sandbox, whose work is "
                "therefore discarded. Try again, and run `repairgym doctor --verify` if this recurs."
            )


def mounted_layers(sandbox: object) -> MountedLayers | None:
    """Give the unpacked layers that a sandbox runs on. Only the native backend's have any."""
    mounted = getattr(sandbox, "mounted", None)
    return mounted if isinstance(mounted, MountedLayers) else None


def check_layers(sandbox: object) -> None:
    """Raise if a sandbox may have read damaged files or failed to write. Call it before believing it."""
    if mounted := mounted_layers(sandbox):
        blame_spent_quota(mounted.scratch.owned)
        mounted.check()


os.register_at_fork(after_in_child=lambda: setattr(Scratch, "_creating", threading.Lock()))
