"""Tries out each part that repairgym needs on this machine, and names the fix for any that fails."""

import os
import shutil
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from repairgym.errors import RepairGymError, SetupError, require_extra
from repairgym.images.base import configured_base_image
from repairgym.images.built import BuiltImage
from repairgym.images.registry import find_skopeo
from repairgym.sandbox.native import Cgroups, find_bubblewrap
from repairgym.sandbox.protocol import Limits
from repairgym.store.disk import explaining_disk_errors
from repairgym.store.home import Store, home_folder
from repairgym.store.layers import StoreDamaged, forget_checks
from repairgym.store.programs import find_ripgrep, is_sound_program, version_of
from repairgym.store.scratch import Scratch, remove_tree

_LEAST_FREE_GB = 2
_DIGEST = "[0-9a-f]" * 64
_PROGRAMS = {"bubblewrap": "bwrap", "ripgrep": "rg", "skopeo": "skopeo"}


@dataclass(frozen=True)
class Check:
    name: str
    ok: bool
    detail: str
    """What was found and, if the check failed, how to fix it."""


def doctor(*, verify: bool = False) -> list[Check]:
    """Check this machine. Episodes can run if the check `native` or the check `docker` is ok.

    With `verify`, the check `contents` reads the whole store, and restores or removes what is damaged.
    """
    parts: dict[str, Callable[[], str]] = {
        "store": _store,
        **({"contents": _contents} if verify else {}),
        "native": _native,
        "docker": _docker,
        "base image": _base_image,
        "skopeo": _skopeo,
        "ripgrep": _ripgrep,
        "git": _git,
        "training": _training,
    }
    checks = []
    for name, part in parts.items():
        try:
            checks.append(Check(name, True, part()))
        except RepairGymError as error:
            checks.append(Check(name, False, str(error)))
    return checks


def _store() -> str:
    scratch, home = Scratch.current().root.parent, home_folder()
    existing = next(folder for folder in (Store.current().root, home, *home.parents) if folder.exists())
    free = shutil.disk_usage(scratch).free / 1e9
    if free < _LEAST_FREE_GB:
        raise SetupError(f"Only {free:.1f} GB is free in {scratch}. Make room, or set REPAIRGYM_SCRATCH.")
    access = "" if os.access(existing, os.W_OK) else " (read-only: only built tasks can be played)"
    return f"{home}{access}; scratch space in {scratch}, {free:.0f} GB free."


def _contents() -> str:
    store = Store.current()
    with explaining_disk_errors(store.root, "REPAIRGYM_HOME"):
        found = Counter([*_verified_layers(store), *_verified_records(store), *_verified_programs(store)])
    damaged = [f"{count} {kind}" for (kind, is_sound), count in found.items() if not is_sound]
    images = filter(None, (store.get("images", key, BuiltImage) for key in store.keys("images")))
    lost = {x.source for x in images if not store.has_layers(x.stored_layers)}
    lacking = f" Images that lack a layer, and are built again at their next use: {len(lost)}." * bool(lost)
    if damaged:
        raise SetupError(
            f"Damaged, and now restored or removed: {', '.join(damaged)}.{lacking} Check the disk."
        )
    return f"All {found.total():,} layers, records and programs are sound.{lacking}"


def _verified_layers(store: Store) -> Iterator[tuple[str, bool]]:
    scratch = Scratch.current()
    forget_checks()
    for layer in store.layers():
        try:
            store.verify(layer)
            yield "layers", True
            if os.path.lexists(scratch.layer_folder(layer)):
                yield "unpacked layers", not scratch.restore(store, layer, compare=True)[1]
        except StoreDamaged:
            yield "layers", False


def _verified_records(store: Store) -> Iterator[tuple[str, bool]]:
    for file in store.root.rglob(f"{_DIGEST}.json"):
        with suppress(FileNotFoundError):  # A prune has just removed it.
            try:
                store.checked_record(file.parent.relative_to(store.root).as_posix(), file.stem)
                yield "records", True
            except ValueError:
                file.unlink()
                yield "records", False


def _verified_programs(store: Store) -> Iterator[tuple[str, bool]]:
    for package, program in _PROGRAMS.items():
        if (prefix := store.root / "programs" / package).exists():
            if not (is_sound := is_sound_program(prefix, program)):
                remove_tree(prefix)
            yield "programs", is_sound


def _native() -> str:
    program = find_bubblewrap()
    if Cgroups().take(Limits()):
        limits = "Memory and processes are limited by cgroups; time, output and disk by the watchdog."
    elif os.geteuid():
        limits = "No cgroup is writable: processes are limited by an rlimit, the rest by the watchdog."
    else:
        limits = "No cgroup is writable and rlimits do not bind root: only the watchdog limits a sandbox."
    return f"bubblewrap {'.'.join(map(str, version_of(program)))}. {limits}"


def _docker() -> str:
    from repairgym.sandbox.docker import DockerBackend

    backend = DockerBackend()
    limits = "cgroups" if backend.limits_enforced else "the watchdog alone"
    slow = (
        ""
        if backend.tracks_changes
        else " Its writable layers are out of reach, so diffs and forks scan all files."
    )
    return (
        f"Engine {backend.client.version()['Version']}. Memory and processes are limited by {limits}.{slow}"
    )


def _base_image() -> str:
    if name := configured_base_image():
        return f"{name}, through Docker."
    if sys.platform == "linux" and shutil.which("apt-get"):
        return "Debian, bootstrapped with mmdebstrap."
    _docker()
    return "This machine has no apt, so the base image is pulled through Docker."


def _skopeo() -> str:
    program = find_skopeo()
    return f"{program}, version {'.'.join(map(str, version_of(program)))}, pulls published images."


def _ripgrep() -> str:
    return f"{find_ripgrep() / 'bin/rg'} speeds up the `search` tool."


def _git() -> str:
    if not (program := shutil.which("git")):
        raise SetupError(
            "Tasks from git repositories need the git program; starter tasks do not. Install git."
        )
    return program


def _training() -> str:
    require_extra("train", "Training, like any `hf:` or `vllm:` policy,")
    return "torch and transformers are installed."
