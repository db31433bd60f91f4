"""Finding a bubblewrap that can mount overlays, and saying why when it cannot run."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from repairgym.errors import BuildError, SandboxError, SetupError
from repairgym.store.home import explaining_disk_errors
from repairgym.store.programs import fetch_program, version_of
from repairgym.store.scratch import Scratch

OLDEST = (0, 11)
_TRIES = 5
_KILLED = (-signal.SIGKILL, 128 + signal.SIGKILL)
"""bubblewrap, or what it started. That says nothing of what the machine can do."""
_SWITCHES = {
    "user.max_user_namespaces": ("0", "15000"),
    "kernel.unprivileged_userns_clone": ("0", "1"),
    "kernel.apparmor_restrict_unprivileged_userns": ("1", "0"),
}
"""Kernel settings, each with its value that blocks user namespaces and one that allows them."""


def find_bubblewrap() -> str:
    """The machine's own if it is new enough, else conda-forge's. It has been seen to work."""
    if sys.platform != "linux":
        raise SetupError("The native backend needs Linux. Use the docker backend.")
    program = shutil.which("bwrap")
    version = version_of(program) if program else ()
    if not program or version < OLDEST:
        try:
            program = fetch_program("bubblewrap", "bubblewrap>=0.11", "bwrap")
        except (BuildError, SetupError) as error:
            found = (
                f"{'.'.join(map(str, version))} is too old for overlays" if version else "is not installed"
            )
            raise SetupError(
                f"bubblewrap {found}, and a newer one could not be fetched. Install bubblewrap 0.11 or "
                f"later, or use the docker backend. ({error})"
            ) from error
    _try_out(program)
    return program


def _complaint(program: str, *options: str) -> str:
    """Why a sandbox with these options does not start, if it does not."""
    namespaces = ["--unshare-user", "--unshare-pid", "--unshare-net"]
    command = [program, *namespaces, "--ro-bind", "/", "/", *options, "--proc", "/proc", "/bin/sh", "-c", ":"]
    for _ in range(_TRIES):
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode not in _KILLED:
            return (done.stderr.strip() or f"exit status {done.returncode}") if done.returncode else ""
    raise SandboxError("Each trial sandbox was killed from outside. Check the machine's free memory.")


def _try_out(program: str) -> None:
    scratch = Scratch.current()
    with explaining_disk_errors(scratch.root, "REPAIRGYM_SCRATCH"), scratch.temporary_folder() as folder:
        lower, upper, work = (str(folder / name) for name in ("lower", "upper", "work"))
        for path in (lower, upper, work):
            os.mkdir(path)
        overlay_failed = _complaint(program, "--overlay-src", lower, "--overlay", upper, work, lower)
    if not overlay_failed:
        return
    if said := _complaint(program):
        raise SetupError(
            f"User namespaces are blocked ({said}). {_how_to_unblock()}, or use the docker backend."
        )
    raise SetupError(
        f"An overlay cannot be mounted in {scratch.root} ({overlay_failed}). It needs Linux 5.11 or later "
        "and a local file system such as ext4 or XFS: set REPAIRGYM_SCRATCH to a folder on one."
    )


def _how_to_unblock() -> str:
    for name, (blocking, allowing) in _SWITCHES.items():
        setting = Path("/proc/sys", name.replace(".", "/"))
        if setting.exists() and setting.read_text().strip() == blocking:
            return f"Have an administrator run `sysctl -w {name}={allowing}`"
    return "Inside a container, start it with --privileged; elsewhere ask an administrator to allow them"
