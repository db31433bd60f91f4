"""Fetches programs from conda-forge into the store.

Packages are only unpacked, and none of their scripts runs.
"""

import asyncio
import hashlib
import logging
import os
import platform
import re
import shutil
import subprocess
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

from repairgym.errors import BuildError, InputError, SetupError, UnknownPackage
from repairgym.files import content_key
from repairgym.store.disk import blame_full_disk, explaining_disk_errors, locked
from repairgym.store.home import Store
from repairgym.store.scratch import Scratch, remove_tree

log = logging.getLogger(__name__)

# A spec can also name a channel, a URL or a file, and so any archive for the host to unpack.
_NAME_AND_VERSION = re.compile(r"\w[\w .*+!<>=~,|()-]*(?<!\.conda)(?<!\.tar\.bz2)", re.ASCII)
_DIGEST_FILE = "repairgym-digest"
_fetching_ripgrep = threading.Lock()


def architecture() -> str:
    """Return this machine's processor, as OCI and Debian name it."""
    machine = platform.machine().lower()
    names = {"x86_64": "amd64", "amd64": "amd64", "aarch64": "arm64", "arm64": "arm64"}
    if machine not in names:
        raise SetupError(f"Images cannot be built for {machine}. Use an x86-64 or ARM64 machine.")
    return names[machine]


@contextmanager
def installed(specs: Sequence[str], prefix: str) -> Iterator[tuple[Path, tuple[str, ...]]]:
    """Install `specs` in a temporary folder, to run from `prefix` on Linux. Yield it and the versions."""
    if odd := [spec for spec in specs if not _NAME_AND_VERSION.fullmatch(spec.strip())]:
        raise InputError(
            f"`toolchain` has {odd[0]!r}. Give a conda-forge package's name and version, such as python=3.11."
        )
    log.info("Fetching %s from conda-forge", ", ".join(specs))
    scratch = Scratch.current()
    # A thread of its own, since the caller may already be inside an event loop.
    with scratch.temporary_folder() as folder, ThreadPoolExecutor(1) as thread:
        work = _install(specs, prefix, folder, scratch.owned / "conda")
        yield folder / "prefix", thread.submit(asyncio.run, work).result()


async def _install(specs: Sequence[str], prefix: str, folder: Path, cache: Path) -> tuple[str, ...]:
    import rattler
    from rattler.exceptions import SolverError

    subdir = rattler.Subdir("linux-64" if architecture() == "amd64" else "linux-aarch64")
    system = [
        rattler.GenericVirtualPackage(
            rattler.PackageName(name), rattler.Version(at), rattler.BuildString("0")
        )
        for name, at in (("__unix", "0"), ("__linux", "5.11"), ("__glibc", "2.28"))
    ]
    try:
        records = await rattler.solve(
            [os.environ.get("REPAIRGYM_CONDA_CHANNEL") or "conda-forge"],
            list(specs),
            gateway=rattler.Gateway(cache_dir=cache / "index"),
            platforms=[subdir, rattler.Subdir("noarch")],
            virtual_packages=system,
        )
        await rattler.install(
            records,
            folder / "prefix",
            cache_dir=folder / "packages",
            platform=subdir,
            alternative_target_prefix=prefix,
            execute_link_scripts=False,
            show_progress=False,
        )
    except Exception as error:  # py-rattler's errors have no common base.
        blame_full_disk(str(error), folder)
        raise (UnknownPackage if isinstance(error, SolverError) else BuildError)(
            f"Could not get {', '.join(specs)} from conda-forge: {str(error).strip()}\n"
            "Check the name and the network, or set REPAIRGYM_CONDA_CHANNEL to a mirror."
        ) from error
    return tuple(sorted(f"{record.name.normalized}={record.version}" for record in records))


def version_of(program: str) -> tuple[int, ...]:
    said = subprocess.run([program, "--version"], capture_output=True, text=True, check=False).stdout
    found = re.search(r"\d+(\.\d+)+", said)
    return tuple(map(int, found[0].split("."))) if found else ()


def fetch_program(package: str, spec: str, program: str) -> str:
    """Return the path of `program` in the store. conda-forge's `package` is fetched if absent or damaged."""
    store = Store.current()
    prefix = store.root / "programs" / package
    if not is_sound_program(prefix, program):
        with explaining_disk_errors(store.root, "REPAIRGYM_HOME"), locked(store.root / "locks" / package):
            if not is_sound_program(prefix, program):
                partial = prefix.with_suffix(".partial")
                remove_tree(partial)
                with installed([spec], str(prefix)) as (folder, _):
                    shutil.copytree(folder, partial, symlinks=True)
                (partial / _DIGEST_FILE).write_text(_digest_of(partial))
                remove_tree(prefix)
                partial.rename(prefix)
    return str(prefix / "bin" / program)


def find_ripgrep() -> Path:
    """Return the folder of conda-forge's ripgrep, which runs in any image with the library beside it."""
    return Path(fetch_program("ripgrep", "ripgrep>=14", "rg")).parents[1]


def ripgrep_files() -> dict[str, bytes]:
    """Give ripgrep's files by path, or none on a machine that neither has them nor can fetch them."""
    with _fetching_ripgrep:  # Offline, every episode's thread would otherwise try in its turn.
        return _ripgrep_files(Store.current())


@lru_cache(maxsize=1)
def _ripgrep_files(store: Store) -> dict[str, bytes]:
    try:
        prefix = find_ripgrep()
    except (BuildError, SetupError) as error:
        log.info("`search` goes without ripgrep, and so is slower. %s", error)
        return {}
    return {path: (prefix / path).read_bytes() for path in ("lib/libgcc_s.so.1", "bin/rg")}


def is_sound_program(prefix: Path, program: str) -> bool:
    """Check a fetched package against its digest. The first release kept none, so its programs are tried."""
    try:
        if (prefix / _DIGEST_FILE).exists():
            return (prefix / _DIGEST_FILE).read_text() == _digest_of(prefix)
        return bool(version_of(str(prefix / "bin" / program)))
    except (OSError, ValueError):
        return False


def _digest_of(prefix: Path) -> str:
    contents = {}
    for path in prefix.rglob("*"):
        if path.is_symlink():
            contents[str(path.relative_to(prefix))] = str(path.readlink())
        elif path.is_file() and path.name != _DIGEST_FILE:
            with path.open("rb") as file:
                contents[str(path.relative_to(prefix))] = hashlib.file_digest(file, "sha256").hexdigest()
    return content_key(contents)
