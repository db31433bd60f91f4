"""Where a published image's layers come from: the local Docker engine, or else skopeo."""

import json
import os
import re
import tarfile
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from repairgym.errors import BuildError, InputError, SetupError
from repairgym.images.skopeo import run_skopeo

if TYPE_CHECKING:
    import docker

OpenLayer = Callable[[int], IO[bytes]]
_ON_DISK = ("oci:", "oci-archive:", "docker-archive:")
_NAME = re.compile(
    r"(([A-Za-z0-9.-]+|\[[0-9a-f:]+\])(:\d+)?/)?[a-z0-9][a-z0-9._/-]*(:\w[\w.-]*)?(@sha256:[0-9a-f]{64})?",
    re.ASCII,
)
_LOOPBACK = re.compile(r"(localhost:\d+|localhost|127(\.\d+){3}(:\d+)?|\[::1\](:\d+)?)/")
_DIGEST = re.compile(r"sha(256|512):[0-9a-f]{64,128}")


@dataclass(frozen=True)
class Source:
    platform: str
    """Such as `linux/amd64`."""
    layers: tuple[str, ...]
    """Digests, lowest first."""
    env: tuple[str, ...]
    download: Callable[[Collection[int]], AbstractContextManager[OpenLayer]]
    """Takes the numbers of the layers that are wanted."""


def is_image_name(text: str) -> bool:
    return text.startswith(_ON_DISK) or bool(_NAME.fullmatch(text.removeprefix("docker://")))


def canonical_name(name: str) -> str:
    """One spelling for all that mean the same image."""
    if not is_image_name(name) or "\0" in name:
        raise InputError(
            f"{name!r} is no image name. Write [REGISTRY/]NAME[:TAG] in lower case, "
            "oci:PATH or docker-archive:PATH."
        )
    if name.startswith(_ON_DISK):
        transport, path, *tag = name.split(":", 2)
        return ":".join([transport, os.path.abspath(os.path.expanduser(path)), *tag])
    name = re.sub(r"^(index\.)?docker\.io/(library/)?", "", name.removeprefix("docker://"))
    name, at, digest = name.partition("@")
    untagged = re.sub(r":[^/]*$", "", name)
    return f"{untagged}@{digest}" if at else name if name != untagged else f"{name}:latest"


def find_source(name: str, folder: Path) -> Source:
    """`folder` takes the downloads."""
    return (None if name.startswith(_ON_DISK) else _in_engine(name, folder)) or _through_skopeo(name, folder)


def _in_engine(name: str, folder: Path) -> Source | None:
    from docker.errors import DockerException

    from repairgym.sandbox.docker import connect

    with suppress(SetupError, DockerException):
        client = connect()
        found = client.inspect_image(name)
        return Source(
            f"{found['Os']}/{found['Architecture']}",
            tuple(found["RootFS"].get("Layers") or ()),
            tuple((found.get("Config") or {}).get("Env") or ()),
            lambda _: _saved(client, found["Id"], folder / "image.tar"),
        )
    return None


@contextmanager
def _saved(client: "docker.APIClient", image: str, archive: Path) -> Iterator[OpenLayer]:
    """An engine only hands out whole images."""
    from docker.errors import DockerException
    from requests import RequestException

    try:
        with archive.open("wb") as file:
            file.writelines(client.get_image(image))
    except (DockerException, RequestException) as error:
        raise BuildError(f"Docker could not save it: {error}. Check the engine's disk space.") from error
    with tarfile.open(archive) as tar:

        def open_member(name: str) -> IO[bytes]:
            file = tar.extractfile(name)
            assert file
            return file

        names = json.load(open_member("manifest.json"))[0]["Layers"]
        yield lambda number: open_member(names[number])


def _through_skopeo(name: str, folder: Path) -> Source:
    address = name if name.startswith(_ON_DISK) else f"docker://{name}"
    # As Docker does, and it also allows plain HTTP.
    trusting = ["--tls-verify=false"] if _LOOPBACK.match(name) else []
    found = json.loads(
        run_skopeo(["--command-timeout=5m", "inspect", "--no-tags", *trusting, address], folder)
    )
    layers = tuple(found["Layers"] or ())
    if not all(map(_DIGEST.fullmatch, layers)):
        raise BuildError("Its manifest names a layer by something that is no digest.")
    arguments = [*(flag.replace("--", "--src-") for flag in trusting), address]
    download = partial(_copied, arguments, layers, folder)
    return Source(f"{found['Os']}/{found['Architecture']}", layers, tuple(found["Env"] or ()), download)


@contextmanager
def _copied(
    source: list[str], layers: tuple[str, ...], folder: Path, wanted: Collection[int]
) -> Iterator[OpenLayer]:
    def blob(digest: str) -> Path:
        return folder / "layout/blobs" / digest.replace(":", "/")

    def document(path: Path) -> Any:
        return json.loads(path.read_bytes())

    # skopeo downloads no blob that the target seems to have.
    for digest in set(layers) - {layers[number] for number in wanted}:
        blob(digest).parent.mkdir(parents=True, exist_ok=True)
        blob(digest).touch()
    options = ("--quiet", "--remove-signatures", "--dest-oci-accept-uncompressed-layers")
    run_skopeo(["copy", *options, *source, "oci:layout:image"], folder)
    manifest = document(blob(document(folder / "layout/index.json")["manifests"][0]["digest"]))
    if tuple(layer["digest"] for layer in manifest["layers"]) != layers:
        raise BuildError("It changed while it was being pulled. Try again.")
    yield lambda number: blob(layers[number]).open("rb")
