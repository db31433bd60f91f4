"""Builds the layers that all projects share: a small Debian, the guest's interpreter, and toolchains."""

import logging
import os
import posixpath
import re
import shutil
import stat
import subprocess
import tarfile
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path

from repairgym.errors import BuildError, InputError, SetupError, UnknownPackage
from repairgym.images.filetree import File, tree_of
from repairgym.images.steps import Builder, StepRecord
from repairgym.languages.interface import COMPILERS, TOOLCHAIN
from repairgym.patches.changes import EXECUTABLE
from repairgym.sandbox.guest.wire import PRIVATE_DIR, PYTHON, RUN_DIR, WRITABLE_LAYER
from repairgym.sandbox.protocol import HOSTNAME, HOSTS
from repairgym.store import programs as conda
from repairgym.store.disk import blame_full_disk, explaining_disk_errors
from repairgym.store.layers import Layer, Member, members_of
from repairgym.store.processes import run_subprocess
from repairgym.store.scratch import Scratch

log = logging.getLogger(__name__)

SUITE = "bookworm"
_PACKAGES = (
    *(
        "base-files",
        "bash",
        "bzip2",
        "coreutils",
        "dash",
        "debianutils",
        "diffutils",
        "findutils",
        "git",
        "grep",
    ),
    *("gzip", "hostname", "libc-bin", "mawk", "ncurses-base", "netbase", "patch", "procps", "sed", "tar"),
    *("unzip", "util-linux", "xz-utils"),
    # Wheels take these libraries for granted, and the C library reads time zones from the system.
    *("libatomic1", "libgomp1", "libstdc++6", "tzdata"),
)
_IMAGE_WITHOUT_APT = f"buildpack-deps:{SUITE}-scm"
_FILE, _FOLDER, _LINK = stat.S_IFREG | 0o644, stat.S_IFDIR | 0o755, stat.S_IFLNK
_KEYRING = "usr/share/keyrings/debian-archive-keyring.gpg"

# What Debian's install scripts would have made, in place of the files that mmdebstrap copies from the host.
_CONFIGURED = (
    Member("etc/passwd", _FILE, b"root:x:0:0:root:/root:/bin/bash\nnobody:x:65534:65534::/:/bin/false\n"),
    Member("etc/group", _FILE, b"root:x:0:\nnogroup:x:65534:\n"),
    Member("usr/bin/awk", _LINK, b"mawk"),
    Member("usr/bin/which", _LINK, b"which.debianutils"),
    Member("usr/bin/bash", _LINK, b"/bin/bash"),
)
NETWORK_FILES = (
    Member("etc/hosts", _FILE, HOSTS),
    Member("etc/hostname", _FILE, f"{HOSTNAME}\n".encode()),
    Member("etc/resolv.conf", _FILE),
)
_UNWANTED = {
    *(member.path for member in NETWORK_FILES),
    *("etc/apt", "var/cache", "var/lib/apt", "var/log", ".dockerenv"),
    *("usr/share/doc", "usr/share/info", "usr/share/locale", "usr/share/man"),
}

_DEBIAN = "debian:"
_COMPILERS_PREFIX = "/opt/compilers"
_HEADERS = ("libxcrypt",)
"""Python.h includes crypt.h up to Python 3.8."""
_UNWANTED_IN_TOOLCHAIN = re.compile(
    r"conda-meta|CACHEDIR\.TAG|(share/)?(man|doc|info)|(.*/)?__pycache__|lib/python[\d.]+/(test|idlelib)"
    # Its wheels hold copies of other projects, from after the date of any task.
    r"|lib/python[\d.]+/ensurepip/_bundled|lib/python[\d.]+/site-packages/.+"
    r"|.*/sysroot/usr/(share|s?bin|lib(64)?/(locale|gconv))|.*/lib(a|hwa|l|t|ub)san\..*|bin/.*lto-dump"
)


def configured_base_image() -> str | None:
    return os.environ.get("REPAIRGYM_BASE_IMAGE") or None


def system_members() -> Iterator[Member]:
    """Yield the files of the configured base image if Docker can get it, or else of a bootstrapped Debian."""
    can_bootstrap = bool(shutil.which("apt-get"))
    name = configured_base_image() or (None if can_bootstrap else _IMAGE_WITHOUT_APT)
    with Scratch.current().temporary_folder() as folder:
        if name:
            try:
                _export(name, folder / "base.tar")
            except SetupError as error:
                if not can_bootstrap:
                    raise SetupError(
                        f"Without apt, the base image must come through Docker. {error}"
                    ) from error
                log.warning("%s Bootstrapping Debian instead.", error)
                name = None
        if name:
            yield from _exported_members(folder / "base.tar")
        else:
            _bootstrap(folder, _PACKAGES)
            replaced = {member.path for member in _CONFIGURED}
            yield from members_of(folder / "root", "", lambda path: path in replaced or _unwanted(path))
            yield from _CONFIGURED
        yield from NETWORK_FILES


def debian_members(names: Sequence[str]) -> Iterator[Member]:
    """Yield the files of Debian packages and their dependencies. None of their scripts runs."""
    if odd := [name for name in names if not re.fullmatch(r"[a-z0-9][a-z0-9+.-]+", name)]:
        raise InputError(f"`toolchain` has debian:{odd[0]}. Give one package's name, such as debian:jq.")
    if not shutil.which("apt-get"):
        raise UnknownPackage(
            f"Debian's {names[0]} needs a machine with apt. Name a conda-forge package instead."
        )
    with Scratch.current().temporary_folder() as folder:
        _bootstrap(folder, names)
        yield from members_of(folder / "root", "", _unwanted)


def _unwanted(path: str) -> bool:
    return path in _UNWANTED or path.startswith(("dev/", "tmp/", *(f"{name}/" for name in _UNWANTED)))


def _export(name: str, target: Path) -> None:
    from docker.errors import DockerException, ImageNotFound

    from repairgym.sandbox.docker import LABEL, connect

    client = connect()
    log.info("Getting the base image %s", name)
    try:
        try:
            client.inspect_image(name)
        except ImageNotFound:
            client.pull(name)
        # Labelled like a sandbox, so that the next docker backend removes it if we are killed.
        container = client.create_container(name, ["true"], labels={LABEL: str(Scratch.current().owned)})[
            "Id"
        ]
        try:
            with explaining_disk_errors(target.parent, "REPAIRGYM_SCRATCH"), target.open("wb") as file:
                file.writelines(client.export(container))
        finally:
            client.remove_container(container, v=True)
    except DockerException as error:
        raise SetupError(f"Docker could not get the base image {name}: {error}.") from error


def _exported_members(archive: Path) -> Iterator[Member]:
    with tarfile.open(archive) as tar:
        for info in tar:
            path = posixpath.normpath(info.name)
            if path == "." or _unwanted(path):
                continue
            if info.isdir():
                yield Member(path, stat.S_IFDIR | info.mode)
            elif info.issym():
                yield Member(path, _LINK, os.fsencode(info.linkname))
            elif file := tar.extractfile(info):
                yield Member(path, stat.S_IFREG | info.mode, file.read())


def _bootstrap(folder: Path, packages: Sequence[str]) -> None:
    # The scratch space is swept after a kill, but apt cannot name a keyring in a path with spaces.
    is_plain = re.fullmatch(r"[\w./-]+", str(folder), re.ASCII)
    with tempfile.TemporaryDirectory(dir=folder if is_plain else None) as tools:
        _extract(folder, Path(tools), packages)


def _extract(folder: Path, tools: Path, packages: Sequence[str]) -> None:
    """Extract packages with mmdebstrap. They are not installed, so it needs no root or subordinate uids."""
    program, keyring = shutil.which("mmdebstrap"), Path("/", _KEYRING)
    if not program or not keyring.exists():
        unpacked = download_debian_packages(tools, "mmdebstrap", "debian-archive-keyring")
        program, keyring = str(unpacked / "usr/bin/mmdebstrap"), unpacked / _KEYRING
    log.info("Bootstrapping Debian %s", SUITE)
    mirror = os.environ.get("REPAIRGYM_DEBIAN_MIRROR")
    options = [
        "--mode=chrootless",
        "--variant=extract",
        f"--keyring={keyring}",
        f"--include={','.join(packages)}",
    ]
    if proxy := _apt_proxy():
        options.append(f"--aptopt={proxy}")
    _on_host([program, *options, SUITE, str(folder / "root"), *([mirror] if mirror else [])], folder)


def _apt_proxy() -> str:
    command = ["apt-config", "dump", "--no-empty", "Acquire::http::Proxy", "Acquire::https::Proxy"]
    return (
        subprocess.run(command, capture_output=True, text=True, check=False).stdout.replace("\n", " ").strip()
    )


def download_debian_packages(folder: Path, *names: str) -> Path:
    """Download and unpack packages from the machine's sources. Our own package lists avoid root."""
    log.info("Fetching %s", names[0])
    (folder / "lists/partial").mkdir(parents=True)
    apt = ["apt-get", "-q", "-o", f"Dir::State::Lists={folder}/lists", "-o", f"Dir::Cache={folder}"]
    # A source that does not answer matters only if the download then fails.
    run_subprocess([*apt, "update"], folder)
    _on_host([*apt, "download", *names], folder)
    for package in folder.glob("*.deb"):
        _on_host(["dpkg-deb", "--extract", str(package), "unpacked"], folder)
    return folder / "unpacked"


def _on_host(command: list[str], folder: Path) -> None:
    done = run_subprocess(command, folder, umask=0o022)
    if done.returncode:
        said = "\n".join((done.stdout + done.stderr).decode(errors="replace").splitlines()[-15:])
        blame_full_disk(said, folder)
        is_unknown = re.search("Unable to locate package|has no installation candidate", said)
        raise (UnknownPackage if is_unknown else BuildError)(
            f"Bootstrapping Debian failed in {Path(command[0]).name}:\n{said}\n"
            "Check the names and the network, or set REPAIRGYM_DEBIAN_MIRROR or REPAIRGYM_BASE_IMAGE."
        )


def guest_layer(builder: Builder) -> Layer:
    def make() -> StepRecord:
        conda.ripgrep_files()  # Fetched now, it is there for machines that use the store offline.
        return StepRecord(layer=builder.store.add_layer("guest", _guest_members()))

    return builder.once(("guest", PYTHON), make).layer


def _guest_members() -> Iterator[Member]:
    """Yield the few files that CPython needs to start, under a prefix of their own."""
    from repairgym.sandbox.relay import socket_module

    root, library = PRIVATE_DIR[1:], f"lib/python{PYTHON}"
    with conda.installed([f"python={PYTHON}"], PRIVATE_DIR) as (prefix, _):
        socket_module(prefix)  # Stored now, it needs no second download.
        # The kernel lets nobody trace, or open the descriptors of, a program that cannot be read.
        yield Member(f"{root}/bin/guest", stat.S_IFREG | 0o111, (prefix / "bin/python").read_bytes())
        yield Member(f"{root}/{library}/os.py", _FILE)  # The landmark by which it finds its prefix.
        for name in ("__init__", "aliases", "utf_8"):
            [bytecode] = prefix.glob(f"{library}/encodings/__pycache__/{name}.cpython-???.pyc")
            yield Member(f"{root}/{library}/encodings/{name}.pyc", _FILE, bytecode.read_bytes())
        for name in ("resource", "select"):
            [module] = prefix.glob(f"{library}/lib-dynload/{name}.*.so")
            yield Member(f"{root}/{module.relative_to(prefix)}", _FILE, module.read_bytes())
    yield Member(f"{WRITABLE_LAYER[1:]}/absent", _FILE)
    yield Member(RUN_DIR[1:], _FOLDER)


def base_layers(builder: Builder) -> list[Layer]:
    add = builder.store.add_layer
    system = builder.once(
        ("system", configured_base_image(), SUITE, _PACKAGES),
        lambda: StepRecord(layer=add("system", system_members())),
    )
    return [system.layer, guest_layer(builder)]


def toolchain_layers(
    builder: Builder, specs: tuple[str, ...], left_out: str = ""
) -> tuple[list[StepRecord], list[StepRecord]]:
    """Return the layers of the language's own packages, and those of the compilers.

    The compilers are large, so all languages share their layer.
    """
    compilers = tuple(spec for spec in specs if _package(spec) in map(_package, COMPILERS))
    debian = tuple(sorted(spec.removeprefix(_DEBIAN) for spec in specs if spec.startswith(_DEBIAN)))
    rest = tuple(spec for spec in specs if spec not in compilers and not spec.startswith(_DEBIAN))
    own = [conda_layer(builder, "toolchain", rest, TOOLCHAIN, left_out=left_out)] if rest else []
    own += [_debian_layer(builder, debian)] if debian else []
    if not compilers:
        return own, []
    return own, [conda_layer(builder, "compilers", (*compilers, *_HEADERS), _COMPILERS_PREFIX, _launchers())]


def locked_toolchain(specs: tuple[str, ...], records: Iterable[StepRecord]) -> tuple[str, ...]:
    """Return `specs` with the exact versions that conda-forge gave."""
    chosen = set(map(_package, specs))
    return tuple(x for record in records for x in record.packages if _package(x) in chosen)


def conda_layer(
    builder: Builder,
    role: str,
    specs: tuple[str, ...],
    prefix: str,
    scripts: Mapping[str, str] | None = None,
    left_out: str = "",
) -> StepRecord:
    """Build a layer of conda-forge packages under `prefix`. Each of `scripts` goes on PATH by its name."""
    unwanted = re.compile(f"{_UNWANTED_IN_TOOLCHAIN.pattern}|{left_out}")

    def make() -> StepRecord:
        with conda.installed(specs, prefix) as (folder, packages):
            members = members_of(folder, prefix[1:], lambda path: bool(unwanted.fullmatch(path)))
            added = [
                Member(f"usr/local/bin/{x}", EXECUTABLE, text.encode()) for x, text in (scripts or {}).items()
            ]
            return StepRecord(layer=builder.store.add_layer(role, chain(members, added)), packages=packages)

    return builder.once((role, specs, *filter(None, (scripts, left_out))), make)


def _debian_layer(builder: Builder, names: tuple[str, ...]) -> StepRecord:
    """Build a layer of Debian packages and their dependencies. Files of the system layer are not replaced."""
    system = base_layers(builder)[0]

    def make() -> StepRecord:
        lower = tree_of(builder.store, [system])
        tree = lower.copy()
        for member in debian_members(names):
            place = tree.place_of(f"/{member.path}")
            if not stat.S_ISDIR(member.mode) and not tree.get(place):
                tree.put(place, File(member.mode, member.data))
        layer = builder.store.add_layer("debian", tree.members_above(lower))
        return StepRecord(layer=layer, packages=tuple(_DEBIAN + name for name in names))

    return builder.once(("debian", system.digest, SUITE, names), make)


def _package(spec: str) -> str:
    return re.split(r"[^\w.-]", spec)[0]


def _launchers() -> dict[str, str]:
    """Write the scripts that put the compilers on PATH.

    They drop `--sysroot`, since older interpreters ask to link against `/`, which has no development files.
    """
    arguments = f'"${{@/#-Wl,--sysroot=*/-pipe}}" -idirafter {_COMPILERS_PREFIX}/include'
    programs = dict.fromkeys(("c++", "cc", "g++", "gcc"), arguments) | {"make": '"$@"'}
    scripts = {
        name: f"#!/bin/bash\nexec {_COMPILERS_PREFIX}/bin/{name} {rest}\n" for name, rest in programs.items()
    }
    return scripts | {
        "ar": f'#!/bin/bash\nexec {_COMPILERS_PREFIX}/bin/"$(uname -m)"-conda-linux-gnu-ar "$@"\n'
    }
