"""Keeps the store in REPAIRGYM_HOME. Several processes may share it, and it may be read-only.

Everything is written under a temporary name and then renamed, so an entry is whole or absent. Layers are
named by their digest and records carry theirs, so later damage is noticed too.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import platformdirs
from pydantic import BaseModel

from repairgym.errors import SetupError
from repairgym.files import content_key
from repairgym.store.disk import locked, partial_file
from repairgym.store.layers import Layer, Member, StoreDamaged, reading, write_tar
from repairgym.versions import refuse_newer, versioned

Record = TypeVar("Record", bound=BaseModel)
_DIGEST = "repairgym_digest"


def home_folder() -> Path:
    named = os.environ.get("REPAIRGYM_HOME")
    return Path(named or platformdirs.user_cache_dir("repairgym")).expanduser().absolute()


@contextmanager
def explaining_disk_errors(place: Path, variable: str = "") -> Iterator[None]:
    """Turn a failed write into a `SetupError`. `variable` is the environment variable that sets `place`."""
    try:
        yield
    except OSError as error:
        step = f"set {variable} to a writable folder" if variable else "make it writable, and resume"
        raise SetupError(f"Cannot write to {place}: {error}. Free some space, or {step}.") from error


def _move(partial: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    partial.replace(target)


@dataclass(frozen=True)
class Store:
    root: Path

    @classmethod
    def current(cls) -> "Store":
        return cls(home_folder() / "store-v1")

    def layer_file(self, layer: Layer) -> Path:
        return self.root / "layers" / f"{layer.digest}.tar"

    def checked_file(self, layer: Layer) -> Path:
        """Give the layer's file after checking its digest. A damaged one is removed, and raises."""
        with reading(archive := self.layer_file(layer)):
            return archive

    @property
    def partial_folder(self) -> Path:
        """The folder where every entry is written first, so that any writer finds what a killed one left."""
        return self.root / "partial"

    def add_layer(self, role: str, members: Iterable[Member]) -> Layer:
        """Write a layer, and store it under the digest of its contents."""
        with (
            explaining_disk_errors(self.root, "REPAIRGYM_HOME"),
            partial_file(self.partial_folder) as partial,
        ):
            with partial.open("w+b") as file:
                write_tar(members, file)
                file.seek(0)
                layer = Layer(role=role, digest=hashlib.file_digest(file, "sha256").hexdigest())
                os.fsync(file.fileno())
            _move(partial, self.layer_file(layer))
        return layer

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
        return record if record and all(self.layer_file(x).exists() for x in layers(record)) else None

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
        with ExitStack() as locks:
            with explaining_disk_errors(self.root, "REPAIRGYM_HOME"):
                locks.enter_context(locked(self.pruning_lock, shared=True))
                locks.enter_context(locked(self.root / "locks" / content_key(kind, key)))
            if not (record := self.whole(kind, key, model, layers)):
                if broken := self.get(kind, key, model):
                    self.remove_damaged(layers(broken))  # Damage seldom stops at one file.
                record = make()
                self.put(kind, key, record)
        return record

    def remove_damaged(self, layers: Iterable[Layer]) -> None:
        for layer in layers:
            with suppress(StoreDamaged):
                self.checked_file(layer)

    def forget_results(self) -> None:
        """Remove what was found by running tests, as far as the store is writable."""
        for folder in self.root.glob("results/*"):
            shutil.rmtree(folder, ignore_errors=True)

    @property
    def pruning_lock(self) -> Path:
        """The lock that builds share, since no image refers to their layers yet. Pruning takes it alone."""
        return self.root / "locks" / "pruning"
