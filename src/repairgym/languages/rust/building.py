"""The scripts that fetch a Rust project's dependencies and compile it, and the user's settings for them."""

import datetime
import json
import os
import posixpath
import shlex
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from repairgym.languages.rust.packages import Package, Table, Workspace, dependencies, joined, parsed, table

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


def network_env(ca_file: str) -> dict[str, str]:
    home, config = Path(os.environ.get("CARGO_HOME") or Path.home() / ".cargo"), table(None)
    for name in ("config.toml", "config"):
        with suppress(OSError):
            config = parsed((home / name).read_bytes())
    wanted = {key: table(config, key) for key in ("source", "registries", "http", "net")}
    env = {name: x for name, x in os.environ.items() if name.startswith(("CARGO_HTTP_", "CARGO_NET_"))}
    env |= {"CARGO_NET_OFFLINE": "false", "CARGO_HTTP_CAINFO": ca_file}
    return env | {_USER_CONFIG: "\n".join(_as_toml(wanted, ""))}


def _as_toml(settings: Table, prefix: str) -> Iterator[str]:
    for key, value in settings.items():
        name = prefix + json.dumps(key, ensure_ascii=False)
        if isinstance(value, dict):
            yield from _as_toml(value, f"{name}.")
        elif key != "token":
            yield f"{name} = {json.dumps(value, ensure_ascii=False, default=str)}"


def fetch_script(workspace: Workspace, date: datetime.date | None, is_locked: bool) -> str:
    """Dependencies are vendored, because cargo's own cache works only with the mirror that filled it."""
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
    """The members, and the packages that they name by path."""
    found = workspace.members
    for package in found:
        for _, _, spec in dependencies(package.manifest):
            other = workspace.packages.get(joined(package.folder, str(table(spec).get("path", "."))))
            if other and other not in found:
                found.append(other)
    return found


def _needed_sources(workspace: Workspace) -> list[str]:
    """Without these cargo reads no manifest. A new test file is not among them, so commits share."""
    roots = {
        target.root
        for package in workspace.packages.values()
        for target in package.targets
        if target.kind in ("lib", "bin") or target.kind in package.manifest
    }
    return sorted(roots | {x.build_script for x in workspace.packages.values()} & workspace.sources)


def _locking(workspace: Workspace, date: datetime.date | None) -> str:
    """By the day if cargo and the registry can. Nothing later may be a release of the project itself."""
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
    """One package at a time, as the tests run: together they would get other features."""
    sizes = [workspace.package_of(path) for path in workspace.sources]
    folders = [package.folder for package in sizes if package]
    largest = sorted(workspace.members, key=lambda x: (x.folder != workspace.root, -folders.count(x.folder)))
    build = "cargo build -q --keep-going --tests"
    return "\n".join(
        f"(cd ./{shlex.quote(x.folder)} && {build} {shlex.join(x.options)}) || true"
        for x in sorted(largest[:_MOST_WARMED], key=lambda x: x.folder)
    )
