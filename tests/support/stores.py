"""Ways to look into a store, to copy from it and to damage it."""

import os
import shutil
from pathlib import Path

from repairgym.store.contents import LARGEST_CHUNK, compressed, decompressed
from repairgym.store.home import Store
from repairgym.store.layers import Image, tar_blocks
from repairgym.store.scratch import Scratch


def tar_of_layer(layer, store=None):
    return b"".join(tar_blocks((store or Store.current()).members(layer)))


def paths_in(layer):
    return {member.path for member in Store.current().members(layer)}


def mount(store, *layers, scratch=None):
    image = Image(architecture="amd64", layers=layers, env=())
    with (scratch or Scratch.current()).mounting(store, image) as mounted:
        return mounted


def unpacked(store, layer, scratch=None):
    return mount(store, layer, scratch=scratch).folders[0]


def chunk_file(store, layer, path):
    [member] = (x for x in store.members(layer) if x.path == path)
    return Path(store.contents.file(member.data.digests[0]))


def alter_chunk(file, old=b"right", new=b"wrong"):
    """Leaves a well-formed chunk that holds other bytes. A store that shares the file keeps its own."""
    data = decompressed(file.read_bytes(), LARGEST_CHUNK)
    assert old in data
    file.unlink()
    file.write_bytes(compressed(data.replace(old, new)))


def as_first_release(store, *layers):
    """Turns layers into the tar files that the first release stored."""
    for layer in layers:
        data = tar_of_layer(layer, store)
        store.remove_layer(layer)
        (store.root / f"layers/{layer.digest}.tar").write_bytes(data)
    store.contents.remove_all_but({x for layer in store.layers() for x in store.chunks(layer)})


def share_layers(source, target, layers):
    """Gives `target` the layers, as hard links where it can."""
    for folder in ("layers", *(f"contents/{number:02x}" for number in range(256))):
        (target.root / folder).mkdir(parents=True, exist_ok=True)
    link = os.link if source.root.stat().st_dev == target.root.stat().st_dev else shutil.copy
    for digest in {x for layer in layers for x in source.chunks(layer)}:
        link(source.contents.file(digest), target.contents.file(digest))
    for file in {source.layer_file(layer) for layer in layers}:
        link(file, target.root / "layers" / file.name)
