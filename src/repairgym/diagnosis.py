"""Tries out each part that repairgym needs on this machine, and names the fix for any that fails."""

import os
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass

from repairgym.errors import RepairGymError, SetupError, require_extra
from repairgym.images.base import configured_base_image
from repairgym.images.registry import find_skopeo
from repairgym.sandbox.native import Cgroups, find_bubblewrap
from repairgym.sandbox.protocol import Limits
from repairgym.store.home import Store, home_folder
from repairgym.store.programs import version_of
from repairgym.store.scratch import Scratch

_LEAST_FREE_GB = 2


@dataclass(frozen=True)
class Check:
    name: str
    ok: bool
    detail: str
    """What was found and, if the check failed, how to fix it."""


def doctor() -> list[Check]:
    """Check this machine. Episodes can run if the check `native` or the check `docker` is ok."""
    parts: dict[str, Callable[[], str]] = {
        "store": _store,
        "native": _native,
        "docker": _docker,
        "base image": _base_image,
        "skopeo": _skopeo,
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


def _git() -> str:
    if not (program := shutil.which("git")):
        raise SetupError(
            "Tasks from git repositories need the git program; starter tasks do not. Install git."
        )
    return program


def _training() -> str:
    require_extra("train", "Training, like any `hf:` or `vllm:` policy,")
    return "torch and transformers are installed."
