"""Reads a Rust repository's packages and targets, and gives the scripts that fetch and compile them."""

import datetime
import json
import os
import posixpath
import re
import shlex
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from repairgym.languages.documents import read_toml
from repairgym.languages.interface import Relayed
from repairgym.patches.changes import Tree

MANIFEST = "Cargo.toml"
_FOLDERS = {"bin": "src/bin", "test": "tests", "example": "examples", "bench": "benches"}
"""Where cargo looks for each kind of target."""
_AUTOMATIC = {"bin": "autobins", "test": "autotests", "example": "autoexamples", "bench": "autobenches"}
_DEPENDENCIES = ("dependencies", "dev-dependencies", "build-dependencies")

Table = Mapping[str, Any]

HOME = "/opt/cargo"
_WRAPPER = "/usr/local/bin/rustc-without-lints"
ENV = {
    "CARGO_HOME": HOME,
    "CARGO_TARGET_DIR": "/var/cache/cargo",
    "CARGO_NET_OFFLINE": "true",
    "CARGO_BUILD_JOBS": "4",
    # Both would multiply the size of layers and snapshots.
    "CARGO_INCREMENTAL": "0",
    "CARGO_PROFILE_DEV_DEBUG": "0",
    "CARGO_PROFILE_TEST_DEBUG": "0",
    # Old crates deny warnings that newer compilers give. RUSTFLAGS would replace the project's own flags.
    "RUSTC_WRAPPER": _WRAPPER,
}
PREPARE = f"""mkdir -p {HOME} {posixpath.dirname(_WRAPPER)}
printf '#!/bin/sh\\nexec "$@" --cap-lints=allow\\n' > {_WRAPPER}
chmod +x {_WRAPPER}
cargo --version
cc --version"""
_USER_CONFIG = "REPAIRGYM_CARGO_CONFIG"
_MOST_WARMED = 12
_QUARTER = datetime.timedelta(days=92)


def parsed(data: bytes) -> Table:
    try:
        return read_toml(data.decode("utf-8-sig")) or {}
    except UnicodeDecodeError:
        return {}


def table(owner: object, *keys: str) -> Table:
    """Give the table at `keys`, or an empty one where the manifest has nothing or something else."""
    for key in keys:
        owner = owner.get(key) if isinstance(owner, dict) else None
    return owner if isinstance(owner, dict) else {}


def listed(owner: Table, key: str) -> list[Any]:
    return found if isinstance(found := owner.get(key), list) else []


def dependencies(manifest: Table) -> Iterator[tuple[str, str, object]]:
    """Yield each dependency of a manifest, after its section and name."""
    for owner in (manifest, table(manifest, "workspace"), *table(manifest, "target").values()):
        for section in _DEPENDENCIES:
            found = {**table(owner, section), **table(owner, section.replace("-", "_"))}
            yield from ((section, name, spec) for name, spec in found.items())


def joined(folder: str, path: str) -> str:
    return posixpath.normpath(posixpath.join(folder, path))


def holds(folder: str, path: str) -> bool:
    return folder in (".", "") or f"{path}/".startswith(f"{folder}/")


@dataclass(frozen=True)
class Target:
    package: str
    """The package's folder."""
    kind: str
    name: str
    root: str
    """The file that its crate starts from."""
    is_tested: bool = True
    """`cargo test` runs it, with Rust's own harness."""
    has_doc_tests: bool = False
    features: tuple[str, ...] = ()

    @property
    def options(self) -> list[str]:
        chosen = ["--lib"] if self.kind == "lib" else [f"--{self.kind}={self.name}"]
        return chosen + [f"--features={x}" for x in self.features]


@dataclass(frozen=True)
class Package:
    folder: str
    manifest: Table
    targets: tuple[Target, ...]

    @property
    def name(self) -> str:
        return str(table(self.manifest, "package").get("name", ""))

    @property
    def build_script(self) -> str:
        """The path at which cargo would look for a build script."""
        path = table(self.manifest, "package").get("build")
        return joined(self.folder, path if isinstance(path, str) else "build.rs")

    @property
    def options(self) -> list[str]:
        """Cargo's options for the package. A crate with a feature `full` has next to nothing without it."""
        return ["--features=full"] if "full" in table(self.manifest, "features") else []

    def finds_by_itself(self, kind: str) -> bool:
        about = table(self.manifest, "package")
        is_default = about.get("edition", "2015") != "2015" or not listed(self.manifest, kind)
        return bool(about.get(_AUTOMATIC[kind], is_default))


class Workspace:
    """A repository's packages and their targets, as cargo would find them."""

    def __init__(self, files: Tree) -> None:
        paths = list(files)
        self.manifests = {
            posixpath.dirname(path) or ".": parsed(files[path].data)
            for path in sorted(paths, key=lambda path: (path.count("/"), path))
            if posixpath.basename(path) == MANIFEST
        }
        self.root = next(iter(self.manifests), ".")
        self.sources = {path for path in paths if path.endswith(".rs")}
        self.packages = {
            folder: self._package(folder, manifest)
            for folder, manifest in self.manifests.items()
            if table(manifest, "package")
        }

    @property
    def members(self) -> list[Package]:
        settings = table(self.manifests.get(self.root), "workspace")
        patterns, excluded = (
            [joined(self.root, str(x)) for x in listed(settings, key)] for key in ("members", "exclude")
        )
        return [
            package
            for folder, package in self.packages.items()
            if folder in (self.root, *patterns)
            or (
                any(fnmatchcase(folder, x) and folder.count("/") == x.count("/") for x in patterns)
                and not any(holds(x, folder) for x in excluded)
            )
        ]

    def package_of(self, path: str) -> Package | None:
        return next((x for x in reversed(self.packages.values()) if holds(x.folder, path)), None)

    def _package(self, folder: str, manifest: Table) -> Package:
        package = Package(folder, manifest, ())
        targets, library = [], table(manifest, "lib")
        if (root := joined(folder, str(library.get("path", "src/lib.rs")))) in self.sources:
            targets.append(_target(folder, "lib", package.name, root, library))
        for kind, place in _FOLDERS.items():
            pattern = re.compile(rf"{re.escape(joined(folder, place))}/([^/]+?)(?:/main)?\.rs")
            found = {x[1]: x[0] for x in map(pattern.fullmatch, self.sources) if x}
            if kind == "bin" and (main := joined(folder, "src/main.rs")) in self.sources:
                found[package.name] = main
            declared = []
            for entry in map(table, listed(manifest, kind)):
                name = str(entry.get("name", ""))
                usual = found.get(name) or joined(
                    folder, "src/main.rs" if kind == "bin" else f"{place}/{name}.rs"
                )
                root = joined(folder, str(entry["path"])) if "path" in entry else usual
                declared.append(_target(folder, kind, name, root, entry))
            taken = {x for target in declared for x in (target.name, target.root)}
            others = sorted(x for x in found.items() if taken.isdisjoint(x) and package.finds_by_itself(kind))
            targets += [*declared, *(_target(folder, kind, name, root, {}) for name, root in others)]
        return Package(folder, manifest, tuple(targets))


def _target(folder: str, kind: str, name: str, root: str, entry: Table) -> Target:
    is_tested = entry.get("test", kind not in ("example", "bench")) and entry.get("harness", True)
    is_linkable = {"lib", "rlib", "proc-macro"} & set(map(str, listed(entry, "crate-type") or ["lib"]))
    has_doc_tests = kind == "lib" and entry.get("doctest", True) and is_linkable
    features = tuple(map(str, listed(entry, "required-features")))
    return Target(folder, kind, name, root, bool(is_tested), bool(has_doc_tests), features)


def network_env(ca_file: str) -> dict[str, str]:
    home, config = Path(os.environ.get("CARGO_HOME") or Path.home() / ".cargo"), table(None)
    for name in ("config.toml", "config"):
        with suppress(OSError):
            config = parsed((home / name).read_bytes())
    wanted = {key: table(config, key) for key in ("source", "registries", "http", "net")}
    env = {name: x for name, x in os.environ.items() if name.startswith(("CARGO_HTTP_", "CARGO_NET_"))}
    env |= {"CARGO_NET_OFFLINE": "false", "CARGO_HTTP_CAINFO": ca_file}
    return env | {_USER_CONFIG: "\n".join(_as_toml(wanted, ""))}


def relayed(env: Mapping[str, str]) -> Relayed:
    """Keep cargo's own proxy on the host. Without one, cargo takes the relay from `https_proxy`."""
    others, config = dict(env), dict(parsed(env[_USER_CONFIG].encode()))
    config["http"] = http = dict(table(config, "http"))
    saved = str(http.pop("proxy", ""))
    proxy = others.pop("CARGO_HTTP_PROXY", saved)
    return Relayed(others | {_USER_CONFIG: "\n".join(_as_toml(config, ""))}, proxy=proxy)


def _as_toml(settings: Table, prefix: str) -> Iterator[str]:
    for key, value in settings.items():
        name = prefix + json.dumps(key, ensure_ascii=False)
        if isinstance(value, dict):
            yield from _as_toml(value, f"{name}.")
        elif key != "token":
            yield f"{name} = {json.dumps(value, ensure_ascii=False, default=str)}"


def fetch_script(workspace: Workspace, date: datetime.date | None, is_locked: bool) -> str:
    """Give the script that vendors and compiles the dependencies.

    They are vendored because cargo's own cache works only with the mirror that filled it.
    """
    manifests = [workspace.manifests.get(workspace.root, {}), *(x.manifest for x in _used(workspace))]
    specs = (table(spec) for manifest in manifests for _, _, spec in dependencies(manifest))
    if all("path" in spec or "workspace" in spec for spec in specs):
        return ""
    return f"""
cp -r . /tmp/manifests
cd /tmp/manifests
for file in {shlex.join(_needed_sources(workspace))}; do
  mkdir -p "./$(dirname "./$file")"
  echo 'compile_error!("Only dependencies are built here.");' > "./$file"
done
cd ./{shlex.quote(workspace.root)}
{vendor_script(workspace, date, is_locked)}
cd /tmp/manifests
{_compiling(workspace)}"""


def vendor_script(workspace: Workspace, date: datetime.date | None, is_locked: bool) -> str:
    """Copy the dependencies of the workspace in the current folder to where cargo finds them offline."""
    return f"""\
export CARGO_HOME=/tmp/cargo CARGO_RESOLVER_INCOMPATIBLE_RUST_VERSIONS=fallback
mkdir -p $CARGO_HOME
printf '%s\\n' "${_USER_CONFIG}" > $CARGO_HOME/config.toml
unset {_USER_CONFIG}
{"" if is_locked else _locking(workspace, date)}
cargo vendor --respect-source-config --versioned-dirs {HOME}/vendor > /tmp/sources.toml
cp /tmp/sources.toml {HOME}/config.toml
cp Cargo.lock {HOME}
rm -rf {HOME}/vendor/{{winapi-,windows_}}*/lib
export CARGO_HOME={HOME} CARGO_NET_OFFLINE=true"""


def warm_script(workspace: Workspace) -> str:
    lock, manifest = (shlex.quote(f"./{workspace.root}/Cargo.{x}") for x in ("lock", "toml"))
    return f"""[ -e {lock} ] || {{ cp {HOME}/Cargo.lock {lock} && touch -r {manifest} {lock}; }}
{_compiling(workspace)}"""


def _used(workspace: Workspace) -> list[Package]:
    """List the members, and the packages that they name by path."""
    found = workspace.members
    for package in found:
        for _, _, spec in dependencies(package.manifest):
            other = workspace.packages.get(joined(package.folder, str(table(spec).get("path", "."))))
            if other and other not in found:
                found.append(other)
    return found


def _needed_sources(workspace: Workspace) -> list[str]:
    """List the sources without which cargo reads no manifest.

    A new test file is not among them, so that commits share their dependencies.
    """
    roots = {
        target.root
        for package in workspace.packages.values()
        for target in package.targets
        if target.kind in ("lib", "bin") or target.kind in package.manifest
    }
    return sorted(roots | {x.build_script for x in workspace.packages.values()} & workspace.sources)


def _locking(workspace: Workspace, date: datetime.date | None) -> str:
    """Give the script that locks dependencies, as of `date` if cargo and the registry can.

    A later lock may hold no release of the project itself, since that could have the fix.
    """
    by_day = "RUSTC_BOOTSTRAP=1 cargo generate-lockfile -Zunstable-options --publish-time"
    first, second = (f"{by_day} {x}T23:59:59Z" for x in (date, date + _QUARTER)) if date else ("false",) * 2
    own = shlex.join(sorted(f'name = "{x.name}"' for x in workspace.members))
    return f"""if ! {first} 2>/dev/null; then
  {second} 2>/dev/null || cargo generate-lockfile
  for name in {own}; do
    if grep -Fx -A2 "$name" Cargo.lock | grep ^source >/dev/null; then
      echo "A dependency needs a release of the project ($name) that may hold the fix. Set the recipe's date."
      exit 1
    fi
  done
fi"""


def _compiling(workspace: Workspace) -> str:
    """Compile one package at a time, as the tests run, since together they would get other features."""
    sizes = [workspace.package_of(path) for path in workspace.sources]
    folders = [package.folder for package in sizes if package]
    largest = sorted(workspace.members, key=lambda x: (x.folder != workspace.root, -folders.count(x.folder)))
    build = "cargo build -q --keep-going --tests"
    return "\n".join(
        f"(cd ./{shlex.quote(x.folder)} && {build} {shlex.join(x.options)}) || true"
        for x in sorted(largest[:_MOST_WARMED], key=lambda x: x.folder)
    )
