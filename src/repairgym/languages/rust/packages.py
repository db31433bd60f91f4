"""What a repository's manifests say: its packages and their targets, as cargo would find them."""

import posixpath
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from repairgym.languages.documents import read_toml
from repairgym.patches.changes import Tree

MANIFEST = "Cargo.toml"
FOLDERS = {"bin": "src/bin", "test": "tests", "example": "examples", "bench": "benches"}
"""Where cargo looks for each kind of target."""
_AUTOMATIC = {"bin": "autobins", "test": "autotests", "example": "autoexamples", "bench": "autobenches"}
_DEPENDENCIES = ("dependencies", "dev-dependencies", "build-dependencies")

Table = Mapping[str, Any]


def parsed(data: bytes) -> Table:
    try:
        return read_toml(data.decode("utf-8-sig")) or {}
    except UnicodeDecodeError:
        return {}


def table(owner: object, *keys: str) -> Table:
    """Empty where a manifest has nothing, or something else."""
    for key in keys:
        owner = owner.get(key) if isinstance(owner, dict) else None
    return owner if isinstance(owner, dict) else {}


def listed(owner: Table, key: str) -> list[Any]:
    return found if isinstance(found := owner.get(key), list) else []


def dependencies(manifest: Table) -> Iterator[tuple[str, str, object]]:
    """Each with its section and name."""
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
    """Its folder."""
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
        """Where cargo would look for one."""
        path = table(self.manifest, "package").get("build")
        return joined(self.folder, path if isinstance(path, str) else "build.rs")

    @property
    def options(self) -> list[str]:
        """A crate with a feature `full` has next to nothing without it."""
        return ["--features=full"] if "full" in table(self.manifest, "features") else []

    def finds_by_itself(self, kind: str) -> bool:
        about = table(self.manifest, "package")
        is_default = about.get("edition", "2015") != "2015" or not listed(self.manifest, kind)
        return bool(about.get(_AUTOMATIC[kind], is_default))


class Workspace:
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
        for kind, place in FOLDERS.items():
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
