"""Keeps the store's records of finished images, lists them, and removes what no image needs."""

import os
import stat
import tarfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from repairgym.errors import InputError, RepairGymError, SetupError
from repairgym.images.snapshot import blob_of
from repairgym.images.steps import StepRecord
from repairgym.patches.changes import SYMLINK, Blob
from repairgym.store.disk import locked, remove_abandoned
from repairgym.store.home import Store, explaining_disk_errors
from repairgym.store.layers import Image, Layer, Member, reading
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

    @property
    def stored_layers(self) -> tuple[Layer, ...]:
        return (*self.image.layers, self.withheld) if self.withheld else self.image.layers


def withhold(store: Store, files: Mapping[str, Blob]) -> Layer | None:
    """Store `files`, which are named by absolute paths, for grading alone."""
    members = [Member(path[1:], blob.mode, blob.data) for path, blob in sorted(files.items())]
    return store.add_layer("withheld", members) if members else None


def withheld_files(store: Store, built: BuiltImage) -> dict[str, Blob]:
    files: dict[str, Blob] = {}
    if built.withheld:
        with reading(store.layer_file(built.withheld)) as packed, tarfile.open(fileobj=packed) as tar:
            for info in tar:
                if info.issym():
                    files[f"/{info.name}"] = Blob(os.fsencode(info.linkname), SYMLINK)
                elif (file := tar.extractfile(info)) and (
                    blob := blob_of(stat.S_IFREG | info.mode, file.read())
                ):
                    files[f"/{info.name}"] = blob
    return files


@dataclass(frozen=True)
class StoredImage:
    tag: str
    source: str
    recipe: Recipe
    """For an image that was built from source, its complete and locked recipe."""
    own_bytes: int
    """The disk space, packed and unpacked, of the layers that no other image uses."""
    shared_bytes: int


@dataclass(frozen=True)
class StoreListing:
    images: list[StoredImage]
    total_bytes: int
    """All that the store and the unpacked layers take. A Docker engine's copies are not counted."""
    unused_bytes: int
    """The part of it in layers that no image uses."""


def list_images() -> StoreListing:
    """List the store's images, sorted by source, with the disk space that they take."""
    store = Store.current()
    built: dict[str, BuiltImage] = {}
    layers = defaultdict[str, set[str]](set)  # Tasks may share an image and withhold different files.
    for record in _records(store).values():
        built[record.image.id] = record
        layers[record.image.id] |= _digests(record)
    users = Counter(digest for digests in layers.values() for digest in digests)
    sizes: Counter[str] = Counter()
    for path in (*store.root.glob("layers/*"), *scratch_folder().glob("layers/*")):
        sizes[path.name.removesuffix(".tar")] += _disk_use(path)
    images = [
        StoredImage(
            record.image.tag,
            record.source,
            record.recipe,
            own_bytes=sum(sizes[digest] for digest in layers[record.image.id] if users[digest] == 1),
            shared_bytes=sum(sizes[digest] for digest in layers[record.image.id] if users[digest] > 1),
        )
        for record in sorted(built.values(), key=lambda record: record.source)
    ]
    return StoreListing(
        images, _total(store), sum(size for digest, size in sizes.items() if digest not in users)
    )


def prune_images(images: Iterable[str] = ()) -> int:
    """Remove the images named, then every layer that no image uses. Returns the bytes freed.

    A name is a tag, or the source of any number of images. Only files that repairgym made are touched,
    and a layer that a running process has used stays.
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
        keep |= Scratch.current().prune(keep)
        for kind in ("steps", "blobs"):
            for key in store.keys(kind):
                if (step := store.get(kind, key, StepRecord)) and step.layer.digest not in keep:
                    store.record_file(kind, key).unlink()
        for path in store.root.glob(f"layers/{_DIGEST}.tar"):
            if path.stem not in keep:
                path.unlink()
        remove_abandoned(store.partial_folder)
        _prune_engine(unwanted)
        return max(0, before - _total(store))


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
