"""Keeps the store's records of finished images, lists them, and removes what no image needs."""

import datetime
import os
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ConfigDict, Field

from repairgym.errors import InputError, RepairGymError, SetupError
from repairgym.images.snapshot import blob_of
from repairgym.images.steps import StepRecord
from repairgym.patches.changes import Blob
from repairgym.store.disk import explaining_disk_errors, locked, remove_abandoned
from repairgym.store.home import Store
from repairgym.store.layers import Image, Layer, Member, StoreDamaged
from repairgym.store.scratch import Scratch, remove_tree, scratch_folder
from repairgym.task import Recipe

_DIGEST = "[0-9a-f]" * 64


@dataclass(frozen=True)
class ImageResult:
    """What became of one image. `on_result` gets it in `build`, `pull_images` and `convert_tasks`."""

    instance_id: str
    """For an image that is pulled by its name, that name."""
    image: str | None = None
    error: str | None = None

    @classmethod
    def of(cls, instance_id: str, ended: str | RepairGymError | None) -> Self:
        if isinstance(ended, RepairGymError):
            return cls(instance_id, error=str(ended))
        return cls(instance_id, ended)


class ImageConfig(BaseModel):
    """What an image's configuration says besides its variables. The aliases are OCI's names."""

    model_config = ConfigDict(frozen=True, validate_by_name=True)

    workdir: str = Field(default="/", alias="WorkingDir")
    user: str = Field(default="", alias="User")
    entrypoint: tuple[str, ...] = Field(default=(), alias="Entrypoint")
    shell: tuple[str, ...] = Field(default=("/bin/sh", "-c"), alias="Shell")
    on_build: tuple[str, ...] = Field(default=(), alias="OnBuild")

    @classmethod
    def of(cls, config: Mapping[str, object] | None) -> Self:
        return cls.model_validate({name: value for name, value in (config or {}).items() if value})


class BuiltImage(BaseModel):
    image: Image
    source: str
    recipe: Recipe
    """The complete, locked recipe. Given as a task's recipe, it installs the same versions again."""
    withheld: Layer | None = None
    """The files of the task's `hidden_paths`. This layer is in no image."""
    problem: str = ""
    """Why the check after the build expects no test to run, if it does."""
    absent_submodules: tuple[str, ...] = ()
    """For each submodule that the image lacks, why it could not be read."""
    own_day: datetime.date | None = None
    """The commit's day, if it shares the lock of an earlier one."""
    config: ImageConfig | None = Field(default=None, exclude_if=lambda config: config is None)
    """It is known for an image that a Dockerfile made, and for most that were pulled."""

    @property
    def stored_layers(self) -> tuple[Layer, ...]:
        return (*self.image.layers, self.withheld) if self.withheld else self.image.layers


def withhold(store: Store, files: Mapping[str, Blob]) -> Layer | None:
    """Store `files`, which are named by absolute paths, for grading alone."""
    members = [Member(path[1:], blob.mode, blob.data) for path, blob in sorted(files.items())]
    return store.add_layer("withheld", members) if members else None


def withheld_files(store: Store, built: BuiltImage) -> dict[str, Blob]:
    members = store.members(built.withheld) if built.withheld else ()
    return {f"/{x.path}": blob for x in members if (blob := blob_of(x.mode, x.read()))}


@dataclass(frozen=True)
class StoredImage:
    tag: str
    source: str
    recipe: Recipe
    """For an image that was built from source, its complete and locked recipe."""
    own_bytes: int
    """The disk space, stored and unpacked, of what no other image uses."""
    shared_bytes: int


@dataclass(frozen=True)
class StoreListing:
    images: list[StoredImage]
    total_bytes: int
    """All that the store and the unpacked layers take. A Docker engine's copies are not counted."""
    unused_bytes: int
    """The part of it that no image uses."""


def list_images() -> StoreListing:
    """List the store's images, sorted by source, with the disk space that they take."""
    store = Store.current()
    built: dict[str, BuiltImage] = {}
    layers = defaultdict[str, set[str]](set)  # Tasks may share an image and withhold different files.
    for record in _records(store).values():
        built[record.image.id] = record
        layers[record.image.id] |= _digests(record)
    sizes = Counter(store.contents.sizes())
    for path in (*store.root.glob("layers/*"), *scratch_folder().glob("layers/*")):
        sizes[f"layer {path.name.partition('.')[0]}"] += _disk_use(path)
    parts = {x.digest: _parts(store, x) for x in store.layers()}
    users = Counter(digest for digests in layers.values() for digest in digests)
    # Counting each part once for every image would take minutes where thousands share a large layer.
    common = {part for digest, count in users.items() if count > 1 for part in parts.get(digest, ())}
    rest = {x: {p for d in ds if users[d] == 1 for p in parts.get(d, ())} for x, ds in layers.items()}
    owners = Counter(part for found in rest.values() for part in found)

    @lru_cache(maxsize=8)
    def in_layers(digests: frozenset[str]) -> tuple[set[str], int]:
        found = {part for digest in digests for part in parts.get(digest, ())}
        return found, sum(map(sizes.__getitem__, found))

    def stored(record: BuiltImage) -> StoredImage:
        below, shared = in_layers(frozenset(x for x in layers[record.image.id] if users[x] > 1))
        others = rest[record.image.id] - below
        own = sum(sizes[part] for part in others if owners[part] == 1 and part not in common)
        shared += sum(map(sizes.__getitem__, others)) - own
        return StoredImage(record.image.tag, record.source, record.recipe, own, shared)

    images = list(map(stored, sorted(built.values(), key=lambda record: record.source)))
    unused = sum(size for part, size in sizes.items() if part not in common and part not in owners)
    return StoreListing(images, _total(store), unused)


def _parts(store: Store, layer: Layer) -> set[str]:
    """Name what a layer keeps on the disk: its own files, and its chunks."""
    with suppress(StoreDamaged):
        return {f"layer {layer.digest}", *map(sys.intern, store.chunks(layer))}
    return set()


def image_tagged(tag: str) -> BuiltImage | None:
    """Find one of the store's images by the tag that we gave it."""
    store = Store.current()
    found = (x for x in _records(store).values() if x.image.tag == tag and store.has_layers(x.image.layers))
    return next(found, None)


def prune_images(images: Iterable[str] = ()) -> int:
    """Remove the images named, all that no image uses, and the unpacked layers. Returns the bytes freed.

    A name is a tag, or the source of any number of images. Only files that repairgym made are touched,
    and a layer that a running process has used stays. Layers from the first release are converted, so that
    they too share their files.
    """
    store, named = Store.current(), {images} if isinstance(images, str) else set(images)
    with explaining_disk_errors(store.root, "REPAIRGYM_HOME"), ExitStack() as stack:
        try:
            stack.enter_context(locked(store.pruning_lock, wait=False))
        except BlockingIOError:
            raise SetupError("A build is under way in this store. Prune when it has finished.") from None
        records = _records(store)
        if unknown := named - {name for x in records.values() for name in (x.image.tag, x.source)}:
            raise InputError(f"The store has no image {min(unknown)}. See `repairgym images list`.")
        if unreadable := set(store.keys("images")) - records.keys():
            raise SetupError(
                f"{store.record_file('images', min(unreadable))} is damaged or from a later release, "
                "so its layers are unknown. Upgrade repairgym, or delete that file."
            )
        unwanted = {x.image.tag for x in records.values() if named & {x.image.tag, x.source}}
        before = _total(store)
        for key in [key for key, record in records.items() if record.image.tag in unwanted]:
            store.record_file("images", key).unlink()
            del records[key]
        # An episode may have stored results after its image went, and may be storing more now.
        ids = {record.image.id for record in records.values()}
        for folder in store.root.glob(f"results/{_DIGEST}"):
            if folder.name not in ids:
                with suppress(OSError):
                    remove_tree(folder)
        keep = {digest for record in records.values() for digest in _digests(record)}
        keep |= (in_use := Scratch.current().prune())
        for kind in ("steps", "blobs"):
            for key in store.keys(kind):
                if (step := store.get(kind, key, StepRecord)) and step.layer.digest not in keep:
                    store.record_file(kind, key).unlink()
        remove_tree(store.root / "failures")
        _prune_layers(store, keep, in_use)
        remove_abandoned(store.partial_folder)
        _prune_engine(unwanted)
        return max(0, before - _total(store))


def _prune_layers(store: Store, keep: set[str], in_use: set[str]) -> None:
    """Remove the layers and chunks that are not needed, and convert the tar files that are not being read."""
    needed: set[str] = set()
    for layer in store.layers():
        if layer.digest in keep:
            needed |= _parts(store, layer)
        else:
            store.remove_layer(layer)
    store.contents.remove_all_but(needed)
    for layer in store.layers():
        if layer.digest not in in_use:
            with suppress(StoreDamaged):
                store.convert(layer)


def _prune_engine(tags: set[str]) -> None:
    from repairgym.sandbox.docker import DockerBackend, leftover_steps

    with suppress(SetupError):  # No engine, so nothing of ours is in one.
        backend = DockerBackend()
        for tag in (*tags, *leftover_steps(backend.client)):
            backend.unload(tag)


def _records(store: Store) -> dict[str, BuiltImage]:
    return {key: record for key in store.keys("images") if (record := store.get("images", key, BuiltImage))}


def _digests(record: BuiltImage) -> set[str]:
    return {layer.digest for layer in record.stored_layers}


def _total(store: Store) -> int:
    return _disk_use(store.root) + _disk_use(scratch_folder() / "layers")


def _disk_use(path: Path) -> int:
    paths = [str(path)]
    for folder, folders, files in os.walk(path):
        paths += [os.path.join(folder, name) for name in (*folders, *files)]
    total = 0
    for each in paths:
        with suppress(OSError):
            total += os.lstat(each).st_blocks * 512
    return total
