"""Handing the store's images to a Docker engine, as `docker save` would write them."""

import json
import logging
import tarfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import docker
from docker.errors import DockerException, ImageNotFound

from repairgym.sandbox.protocol import REPO_ROOT
from repairgym.store.home import Store
from repairgym.store.image import Image

log = logging.getLogger(__name__)
LABEL = "repairgym.image"
"""Its value is `task` for a task's image, and `step` for one that only serves a build."""


def load_image(client: docker.APIClient, store: Store, image: Image) -> None:
    with suppress(ImageNotFound):
        client.inspect_image(image.tag)
        return None
    log.info("Loading %s into Docker", image.tag)
    # The classic image store never opens a layer that it has, so first try without the likely ones.
    if known := _layers_in_engine(client, image):
        with suppress(DockerException):
            return _load(client, _archive(image, _files(store, image, known)))
    return _load(client, _archive(image, _files(store, image, 0)))


def _files(store: Store, image: Image, without: int) -> list[Path]:
    return [store.checked_file(layer) for layer in image.layers[without:]]


def leftover_steps(client: docker.APIClient) -> list[str]:
    """What killed builds left. A build that is still running loads its image again."""
    return [str(name) for name in client.images(filters={"label": f"{LABEL}=step"}, quiet=True)]


def _diff_ids(image: Image) -> list[str]:
    return [f"sha256:{layer.digest}" for layer in image.layers]


def _layers_in_engine(client: docker.APIClient, image: Image) -> int:
    """How many of the lowest layers the engine shares with one of our latest images."""
    wanted, most = _diff_ids(image), 0
    for other in client.images(filters={"label": LABEL}, quiet=True)[:20]:
        with suppress(ImageNotFound):
            theirs = client.inspect_image(str(other))["RootFS"]["Layers"]
            most = max(most, *(n for n in range(len(wanted) + 1) if wanted[:n] == theirs[:n]))
    return most


def _load(client: docker.APIClient, archive: Iterator[bytes]) -> None:
    for message in client.load_image(archive):
        if "error" in message:
            raise DockerException(message["error"])


def _archive(image: Image, files: list[Path]) -> Iterator[bytes]:
    def header(name: str, size: int) -> bytes:
        info = tarfile.TarInfo(name)
        info.size = size
        return info.tobuf(tarfile.GNU_FORMAT)

    config = {
        "architecture": image.architecture,
        "os": "linux",
        "created": "2000-01-01T00:00:00Z",
        "config": {
            "Env": [f"{name}={value}" for name, value in image.env],
            "WorkingDir": REPO_ROOT,
            "Cmd": ["/bin/bash"],
            "Labels": {LABEL: "task" if image.repository_layers[0].role == "snapshot" else "step"},
        },
        "rootfs": {"type": "layers", "diff_ids": _diff_ids(image)},
    }
    names = [f"{layer.digest}.tar" for layer in image.layers]
    manifest = [{"Config": "config.json", "RepoTags": [image.tag], "Layers": names}]
    for name, document in (("manifest.json", manifest), ("config.json", config)):
        data = json.dumps(document).encode()
        yield header(name, len(data)) + data + bytes(-len(data) % tarfile.BLOCKSIZE)
    for path in files:
        yield header(path.name, path.stat().st_size)
        with path.open("rb") as file:
            yield from iter(lambda: file.read(1 << 20), b"")
    yield bytes(2 * tarfile.BLOCKSIZE)
