"""The store's record of a finished image, and of the files that were kept out of it."""

import os
import stat
import tarfile
from collections.abc import Mapping

from pydantic import BaseModel

from repairgym.images.snapshot import blob_of
from repairgym.patches.changes import SYMLINK, Blob
from repairgym.store.home import Store
from repairgym.store.image import Image, Layer
from repairgym.store.layers import Member
from repairgym.task import Recipe


class BuiltImage(BaseModel):
    image: Image
    source: str
    recipe: Recipe
    """Complete and locked: given as a task's recipe, it installs the same versions again."""
    withheld: Layer | None = None
    """The task's `hidden_paths`. It is in no image."""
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
        with tarfile.open(store.checked_file(built.withheld)) as tar:
            for info in tar:
                if info.issym():
                    files[f"/{info.name}"] = Blob(os.fsencode(info.linkname), SYMLINK)
                elif (file := tar.extractfile(info)) and (
                    blob := blob_of(stat.S_IFREG | info.mode, file.read())
                ):
                    files[f"/{info.name}"] = blob
    return files
