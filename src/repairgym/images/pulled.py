"""A published image in the store, with its files as they were published. No task runs on it as it is."""

import logging
from functools import partial
from pathlib import Path

from repairgym.errors import BuildError
from repairgym.files import content_key
from repairgym.images.built import BuiltImage
from repairgym.images.filetree import tree_of
from repairgym.images.oci_layers import apply_layer
from repairgym.images.skopeo import REBUILD
from repairgym.images.sources import OpenLayer, Source, canonical_name, find_source
from repairgym.images.steps import StepRecord
from repairgym.store.conda import architecture
from repairgym.store.home import Store, explaining_disk_errors
from repairgym.store.image import Image, Layer
from repairgym.store.scratch import Scratch
from repairgym.task import Recipe

log = logging.getLogger(__name__)

MOST_LAYERS = 20
"""An overlay's options must fit into 4 KB, which at worst is about thirty paths. Any more become one."""


def pull_key(name: str) -> str:
    return content_key("pulled", architecture(), canonical_name(name))


def pull(name: str) -> BuiltImage:
    """From the store if it is there. Layers that the store has are not downloaded."""
    store, name = Store.current(), canonical_name(name)

    def make() -> BuiltImage:
        scratch = Scratch.current()
        with explaining_disk_errors(scratch.root, "REPAIRGYM_SCRATCH"), scratch.temporary_folder() as folder:
            log.info("Pulling %s", name)
            try:
                source = find_source(name, folder)
                if source.platform != f"linux/{architecture()}":
                    raise BuildError(
                        f"It is for another processor or system: {source.platform}, not "
                        f"linux/{architecture()}. Use a matching machine, {REBUILD}."
                    )
                layers = _stored_layers(store, source, folder)
            except BuildError as error:
                raise type(error)(f"Cannot pull {name}. {error}") from error
        env = tuple((key, value) for key, _, value in (pair.partition("=") for pair in source.env))
        image = Image(architecture=architecture(), layers=layers, env=env)
        return BuiltImage(image=image, source=name, recipe=Recipe())

    return store.once("images", pull_key(name), BuiltImage, make, lambda pulled: pulled.stored_layers)


def _stored_layers(store: Store, source: Source, folder: Path) -> tuple[Layer, ...]:
    """What a layer means depends on those beneath it, so each is keyed by them all."""
    count = len(source.layers)
    starts = range(min(count, MOST_LAYERS))
    groups = [range(start, count if start == starts[-1] else start + 1) for start in starts]
    keys = [content_key("published", source.layers[: group.stop]) for group in groups]
    layers: list[Layer] = []
    for key in keys:
        if not (step := store.get("steps", key, StepRecord)) or not store.layer_file(step.layer).exists():
            break
        layers.append(step.layer)
    if (known := len(layers)) == len(groups):
        return tuple(layers)
    log.info("Getting %d of its %d layers", count - known, count)
    with source.download(range(known, count)) as open_layer:
        for group, key in zip(groups[known:], keys[known:], strict=True):
            make = partial(_convert, store, layers, group, open_layer, folder)
            layers.append(store.once("steps", key, StepRecord, make, lambda step: [step.layer]).layer)
    return tuple(layers)


def _convert(
    store: Store, below: list[Layer], group: range, open_layer: OpenLayer, folder: Path
) -> StepRecord:
    lower = tree_of(store, below)
    tree, spools = lower.copy(), {number: folder / f"{number}.spool" for number in group}
    for number, spool in spools.items():
        with open_layer(number) as blob:
            apply_layer(tree, blob, spool)
    layer = store.add_layer("published", tree.members_above(lower))
    for spool in spools.values():
        spool.unlink()
    return StepRecord(layer=layer)
