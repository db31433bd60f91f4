"""Keeps the store in REPAIRGYM_HOME. Several processes may share it, and it may be read-only.

Everything is written under a temporary name and then renamed, so an entry is whole or absent. Layers are
named by their digest and records carry theirs, so later damage is noticed too.

A layer is a manifest, which lists its members and the chunks of their bytes. The first release stored each as
a tar file. Those are read as they are, until `Store.convert` gives them manifests.
"""

import hashlib
import json
import os
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TypeVar

import platformdirs
from pydantic import BaseModel

from repairgym.errors import SetupError
from repairgym.files import content_key
from repairgym.store.contents import DIGEST, Contents, chunks_of, compressed, decompressed
from repairgym.store.disk import explaining_disk_errors, locked, partial_file
from repairgym.store.layers import (
    Chunks,
    Data,
    Layer,
    Member,
    StoreDamaged,
    completed,
    members_in,
    open_layer,
    pieces_of,
    remove_damaged,
    size_of,
    tar_ending,
    tar_header,
    tar_padding,
)
from repairgym.versions import refuse_newer, versioned

Record = TypeVar("Record", bound=BaseModel)
_DIGEST = "repairgym_digest"
LARGEST_MANIFEST = 1 << 30


def home_folder() -> Path:
    named = os.environ.get("REPAIRGYM_HOME")
    return Path(named or platformdirs.user_cache_dir("repairgym")).expanduser().absolute()


def _move(partial: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    partial.replace(target)


@dataclass(frozen=True)
class Store:
    root: Path

    @classmethod
    def current(cls) -> "Store":
        return cls(home_folder() / "store-v1")

    @cached_property
    def contents(self) -> Contents:
        return Contents(f"{self.root}/contents", self.partial_folder)

    def layer_file(self, layer: Layer) -> Path:
        """Give the layer's manifest, or its tar file if it has only that."""
        manifest = self._manifest_file(layer)
        return manifest if manifest.exists() or not (tar := self._tar_file(layer)).exists() else tar

    def _manifest_file(self, layer: Layer) -> Path:
        return self.root / f"layers/{layer.digest}.json.zst"

    def _tar_file(self, layer: Layer) -> Path:
        return self.root / f"layers/{layer.digest}.tar"

    def has_layers(self, layers: Iterable[Layer]) -> bool:
        return all(self._manifest_file(x).exists() or self._tar_file(x).exists() for x in layers)

    def layers(self) -> list[Layer]:
        """List the stored layers. Only an image knows their roles."""
        names = (x.name.removesuffix(".json.zst").removesuffix(".tar") for x in self.root.glob("layers/*.*"))
        return [Layer(role="", digest=name) for name in sorted(set(filter(DIGEST.fullmatch, names)))]

    def remove_layer(self, layer: Layer) -> None:
        """Remove a layer, but not its chunks, which others may share."""
        self._tar_file(layer).unlink(missing_ok=True)
        self._manifest_file(layer).unlink(missing_ok=True)

    def members(self, layer: Layer) -> list[Member]:
        """List a layer's members, parents first. Their bytes are read, and checked, on demand."""
        if (path := self.layer_file(layer)).suffix == ".tar":
            return members_in(path)
        with open_layer(path) as file:
            frame, inode = file.read(), os.fstat(file.fileno()).st_ino
        try:
            return list(_recent_manifest(self, frame, layer, path))
        except ValueError:
            remove_damaged(path, inode)

    def read_manifest(self, frame: bytes, layer: Layer, path: Path) -> list[Member]:
        """List the members of the manifest that was read from `path`. Raises ValueError if it is damaged."""
        fields = json.loads(decompressed(frame, LARGEST_MANIFEST) or b"")
        refuse_newer(fields, path, SetupError)
        if fields["digest"] != layer.digest:
            raise ValueError(path)
        contents = self.contents
        return [
            Member(name, mode, Chunks(contents, chunks, size, path), mtime)
            if chunks
            else Member(name, mode, os.fsencode(link), mtime)
            if stat.S_ISLNK(mode)
            else Member(name, mode, b"", mtime, link)
            for name, mode, mtime, link, size, chunks in fields["members"]
        ]

    def chunks(self, layer: Layer) -> set[str]:
        """Give the digests of a layer's chunks. A tar file has none."""
        if self.layer_file(layer).suffix == ".tar":
            return set()
        return {x for each in self.members(layer) if isinstance(each.data, Chunks) for x in each.data.digests}

    def verify(self, layer: Layer) -> None:
        """Read the whole layer. A damaged one is removed, and raises."""
        for member in self.members(layer):
            if isinstance(member.data, Chunks):
                for _ in member.data.pieces():
                    pass

    @property
    def partial_folder(self) -> Path:
        """The folder where every entry is written first, so that any writer finds what a killed one left."""
        return self.root / "partial"

    def add_layer(self, role: str, members: Iterable[Member]) -> Layer:
        """Store the chunks that are new in a layer, and its manifest under the digest of its tar file."""
        tar, size, rows = hashlib.sha256(), 0, []

        def hashing(data: Data) -> Iterator[bytes]:
            for piece in pieces_of(data):
                tar.update(piece)
                yield piece

        with explaining_disk_errors(self.root, "REPAIRGYM_HOME"), self.contents.adding() as put:
            for member in completed(members):
                tar.update(header := tar_header(member))
                path, mode, data, mtime, link = member
                if stat.S_ISLNK(mode):
                    link, data = os.fsdecode(member.read()), b""
                length = size_of(data)
                chunks = list(map(put, chunks_of(path, length, hashing(data)))) if length else []
                tar.update(padding := tar_padding(length))
                size += len(header) + length + len(padding)
                rows.append((path, mode, mtime, link, length, chunks))
            tar.update(tar_ending(size))
            layer = Layer(role=role, digest=tar.hexdigest())
            manifest = json.dumps(versioned({"digest": layer.digest, "members": rows}), separators=(",", ":"))
            with partial_file(self.partial_folder) as partial:
                partial.write_bytes(compressed(manifest.encode()))
                _move(partial, self._manifest_file(layer))
        return layer

    def convert(self, layer: Layer) -> None:
        """Replace a layer's tar file, if it has one, with a manifest. It stays until that is on the disk."""
        archive = self._tar_file(layer)
        # It can go only if its members give the same tar file again, bit for bit.
        if archive.exists() and self.add_layer(layer.role, members_in(archive)) == layer:
            os.sync()
            archive.unlink(missing_ok=True)

    def record_file(self, kind: str, key: str) -> Path:
        return self.root / kind / f"{key}.json"

    def keys(self, kind: str) -> list[str]:
        return sorted(path.stem for path in (self.root / kind).glob("*.json"))

    def get(self, kind: str, key: str, model: type[Record]) -> Record | None:
        """Read a record, or give None. Every record can be made again, so a damaged one counts as absent."""
        try:
            return model.model_validate_json(self.checked_record(kind, key))
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return None
        except OSError as error:
            raise SetupError(f"Cannot read the store: {error}. Check REPAIRGYM_HOME.") from error

    def checked_record(self, kind: str, key: str) -> bytes:
        """Read a record's JSON, or raise ValueError if it is damaged. The first release wrote no digests."""
        data = (file := self.record_file(kind, key)).read_bytes()
        try:
            fields = json.loads(data)
        except RecursionError:
            fields = None
        if not isinstance(fields, dict):
            raise ValueError(file)
        if _DIGEST in fields and fields.pop(_DIGEST) != content_key(kind, key, fields):
            raise ValueError(file)
        refuse_newer(fields, file, SetupError)
        return data

    def put(self, kind: str, key: str, record: BaseModel) -> None:
        fields = versioned(record.model_dump(mode="json"))
        text = json.dumps({_DIGEST: content_key(kind, key, fields), **fields})
        with (
            explaining_disk_errors(self.root, "REPAIRGYM_HOME"),
            partial_file(self.partial_folder) as partial,
        ):
            partial.write_bytes(text.encode())
            _move(partial, self.record_file(kind, key))

    def whole(
        self, kind: str, key: str, model: type[Record], layers: Callable[[Record], Iterable[Layer]]
    ) -> Record | None:
        """Read a record, or give None unless its `layers` are in the store too."""
        record = self.get(kind, key, model)
        return record if record and self.has_layers(layers(record)) else None

    def once(
        self,
        kind: str,
        key: str,
        model: type[Record],
        make: Callable[[], Record],
        layers: Callable[[Record], Iterable[Layer]] = lambda _: (),
    ) -> Record:
        """Read a record as `whole` does. If there is none, one caller makes it while the others wait."""
        if record := self.whole(kind, key, model, layers):
            return record
        with self.without_pruning(), ExitStack() as locks:
            with explaining_disk_errors(self.root, "REPAIRGYM_HOME"):
                locks.enter_context(locked(self.root / "locks" / content_key(kind, key)))
            if not (record := self.whole(kind, key, model, layers)):
                if broken := self.get(kind, key, model):
                    self._check_all(layers(broken))  # Damage seldom stops at one file.
                record = make()
                self.put(kind, key, record)
        return record

    @contextmanager
    def without_pruning(self) -> Iterator[None]:
        """Keep pruning away while layers are added that no record names yet."""
        with ExitStack() as lock:
            with explaining_disk_errors(self.root, "REPAIRGYM_HOME"):
                lock.enter_context(locked(self.pruning_lock, shared=True))
            yield

    def _check_all(self, layers: Iterable[Layer]) -> None:
        for layer in layers:
            with suppress(StoreDamaged):
                self.verify(layer)

    def forget_results(self) -> None:
        """Remove what was found by running tests, as far as the store is writable."""
        for folder in self.root.glob("results/*"):
            shutil.rmtree(folder, ignore_errors=True)

    @property
    def pruning_lock(self) -> Path:
        """The lock that builds share, since no image refers to their layers yet. Pruning takes it alone."""
        return self.root / "locks" / "pruning"


_recent_manifest = lru_cache(maxsize=4)(Store.read_manifest)
"""Spares a task's first use the second reading, for its index and then for unpacking."""
