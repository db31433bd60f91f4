"""Reaches registries through skopeo, and pulls a published image from one or from the local Docker engine."""

import json
import logging
import os
import re
import shutil
import tarfile
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from time import sleep
from typing import IO, TYPE_CHECKING, Any

from repairgym.errors import BuildError, InputError, SetupError
from repairgym.files import content_key
from repairgym.images import network
from repairgym.images.built import BuiltImage, ImageConfig
from repairgym.images.filetree import apply_layer, tree_of
from repairgym.images.steps import StepRecord
from repairgym.runs.driver import retrying
from repairgym.store.disk import blame_full_disk, explaining_disk_errors
from repairgym.store.home import Store
from repairgym.store.layers import Image, Layer, size_of
from repairgym.store.processes import run_subprocess
from repairgym.store.programs import architecture, fetch_program, version_of
from repairgym.store.scratch import Scratch
from repairgym.task import Recipe

if TYPE_CHECKING:
    import docker

log = logging.getLogger(__name__)

_OLDEST_SKOPEO = (1, 6)
PAUSES: tuple[float, ...] = (2, 10, 45)
"""Seconds before each further try. After a 429, skopeo has already waited and asked again itself."""
QUOTA_PAUSES: tuple[float, ...] = (600,) * 37
"""Seconds before each further try once Docker Hub's quota of pulls is spent. It counts the last six hours."""
_LARGE_BYTES = 1 << 20
REBUILD = "or build the task from source with --rebuild"
_POLICIES = ("~/.config/containers/policy.json", "/etc/containers/policy.json")
_TRANSIENT_ERRORS = (
    r"toomanyrequests|too many requests|(status( code)?|StatusCode|from registry):? (429|5\d\d)\b"
    r"|connection reset|unexpected EOF"
)
_ABSENT = "There is no such image. Check its name"
_CAUSES = {
    r"no image found in (manifest list|image index)": "It is for another processor. Use a matching machine",
    r"x509|tls: failed to verify": "The registry's certificate is not trusted. Set SSL_CERT_FILE to your CA",
    r"dial tcp|no such host|proxyconnect|pinging container registry|i/o timeout|deadline exceeded": (
        "The registry cannot be reached. Check the network and proxy settings"
    ),
    r"unauthorized|denied|authentication required|forbidden|invalid username": (
        "Access is refused, or there is no such image. Check its name, run `skopeo login` or `docker login`"
    ),
    r"(manifest|name) (unknown|not known)|not found|no such file|no descriptor found"
    r"|(StatusCode:|registry) 404": _ABSENT,
}

_OpenLayer = Callable[[int], IO[bytes]]
_ON_DISK = ("oci:", "oci-archive:", "docker-archive:")
_NAME = re.compile(
    r"(([A-Za-z0-9.-]+|\[[0-9a-f:]+\])(:\d+)?/)?[a-z0-9][a-z0-9._/-]*(:\w[\w.-]*)?(@sha256:[0-9a-f]{64})?",
    re.ASCII,
)
_LOOPBACK = re.compile(r"(localhost:\d+|localhost|127(\.\d+){3}(:\d+)?|\[::1\](:\d+)?)/")
_DIGEST = re.compile(r"sha(256|512):[0-9a-f]{64,128}")

MAX_LAYERS = 20
"""An overlay's options must fit into 4 KB, at worst about thirty paths. Further layers are merged."""


# Running skopeo.


class RegistryBusy(BuildError):
    """A registry kept limiting or failing our requests. Try again later."""

    retryable = True


class QuotaSpent(RegistryBusy):
    """A registry allows no more pulls until earlier ones have aged."""


class NoSuchImage(BuildError):
    """A registry or a file has no image of that name."""


def find_skopeo() -> str:
    """Return the path of the machine's own skopeo if it is new enough, or else of conda-forge's."""
    if (program := shutil.which("skopeo")) and version_of(program) >= _OLDEST_SKOPEO:
        return program
    try:
        return fetch_program("skopeo", "skopeo>=1.15", "skopeo")
    except (BuildError, SetupError) as error:
        raise SetupError(
            "Pulling an image needs skopeo 1.6 or later, and it could not be fetched. "
            f"Install skopeo, or `docker pull` the image first. ({error})"
        ) from error


def run_skopeo(arguments: list[str], folder: Path) -> bytes:
    """Run skopeo in `folder`, which takes its temporary files, and return its output.

    skopeo uses the user's own logins, certificates and proxies. A busy registry is asked again.
    """
    left: dict[type, list[float]] = {RegistryBusy: list(PAUSES), QuotaSpent: list(QUOTA_PAUSES)}

    def wait_if_busy(error: BaseException) -> bool:
        if not (pauses := left.get(type(error))):
            return False
        log.warning("Trying again in %g s. %s", pauses[0], error)
        sleep(pauses.pop(0))
        return True

    return retrying(wait_if_busy, tries=1 + sum(map(len, left.values())))(_run_skopeo_once)(arguments, folder)


def _run_skopeo_once(arguments: list[str], folder: Path) -> bytes:
    policy = next(filter(os.path.isfile, map(os.path.expanduser, _POLICIES)), None)
    command = [
        *(find_skopeo(), f"--policy={policy}" if policy else "--insecure-policy", f"--tmpdir={folder}"),
        *("--override-os=linux", f"--override-arch={architecture()}", *arguments),
    ]
    if not (done := run_subprocess(command, folder, _env(folder))).returncode:
        return done.stdout
    said = _fatal_message(done.stderr)
    blame_full_disk(said, folder)
    words = re.sub(r"[\w.:-]{2,}/\S+", "", said)  # An image's name may hold any word.
    if "pull rate limit" in words:
        raise QuotaSpent(f"The registry's quota of pulls is spent. Log in to it, {REBUILD}. (skopeo: {said})")
    if re.search(_TRANSIENT_ERRORS, words, re.IGNORECASE):
        limited = re.search(r"too ?many ?requests|\b429\b", words, re.IGNORECASE)
        cause = "The registry limits our requests (429)" if limited else "The registry is failing"
        raise RegistryBusy(f"{cause}. Try later, log in to it, {REBUILD}. (skopeo: {said})")
    causes = (cause for pattern, cause in _CAUSES.items() if re.search(pattern, words, re.IGNORECASE))
    cause = next(causes, "Try again")
    raise (NoSuchImage if cause is _ABSENT else BuildError)(f"{cause}, {REBUILD}. (skopeo: {said})")


def _env(folder: Path) -> dict[str, str]:
    env = {"SSL_CERT_FILE": network.ca_bundle(), **os.environ}
    # Without this variable skopeo looks for logins there, and fails where only root may look.
    if not os.access(f"/run/containers/{os.getuid()}", os.R_OK):
        env.setdefault("XDG_RUNTIME_DIR", str(folder))
    return env


def _fatal_message(stderr: bytes) -> str:
    text = stderr.decode(errors="replace").strip()
    text = text.rpartition("level=fatal msg=")[2].replace('\\"', "'").replace("\\n", " ").strip('"')
    return " ".join(text.split())[-600:] or "it ended without a message"


# Getting an image's layers from the local Docker engine, or else through skopeo.


@dataclass(frozen=True)
class Source:
    platform: str
    """Such as `linux/amd64`."""
    layers: tuple[str, ...]
    """The layers' digests, lowest first."""
    env: tuple[str, ...]
    download: Callable[[Collection[int]], AbstractContextManager[_OpenLayer]]
    """Takes the numbers of the layers that are wanted."""
    labels: Mapping[str, str] = field(default_factory=dict)
    config: ImageConfig | None = None
    """It is None where it would have taken a further request."""


def is_image_name(text: str) -> bool:
    return text.startswith(_ON_DISK) or bool(_NAME.fullmatch(text.removeprefix("docker://")))


def canonical_name(name: str) -> str:
    """Normalise an image's name, so that all spellings of it give the same key."""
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


def _find_source(name: str, folder: Path) -> Source:
    """Find the image in the Docker engine, or else through skopeo. Downloads will go to `folder`."""
    return (None if name.startswith(_ON_DISK) else _in_engine(name, folder)) or through_skopeo(name, folder)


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
            config=ImageConfig.of(found.get("Config")),
        )
    return None


@contextmanager
def _saved(client: "docker.APIClient", image: str, archive: Path) -> Iterator[_OpenLayer]:
    """Save the whole image from the engine, which cannot hand out single layers."""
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


def through_skopeo(name: str, folder: Path) -> Source:
    address = _address(name)
    source = [*_trusting(name, "src-"), address]
    # Docker Hub would count a look at the manifest as a pull of its own. The look is there to spare the
    # download of another processor's image, which is rare on x86-64.
    if is_on_docker_hub(name) and architecture() == "amd64":
        store = Store.current()
        known = [x for x in store.keys("blobs") if store.whole("blobs", x, StepRecord, lambda y: [y.layer])]
        layers, config = _copy(source, [f"sha256:{x}" for x in known], folder)
        platform, found = f"{config['os']}/{config['architecture']}", config.get("config") or {}
        settings = ImageConfig.of(found)
    else:
        settings = None
        found = _inspect(name, address, folder)
        layers = tuple(found["Layers"] or ())
        platform = f"{found['Os']}/{found['Architecture']}"
    if not all(map(_DIGEST.fullmatch, layers)):
        raise BuildError("Its manifest names a layer by something that is no digest.")
    download = partial(_copied, source, layers, folder)
    env, labels = tuple(found.get("Env") or ()), found.get("Labels") or {}
    return Source(platform, layers, env, download, labels, settings)


def _address(name: str) -> str:
    return name if name.startswith(_ON_DISK) else f"docker://{name}"


def _trusting(name: str, side: str = "") -> list[str]:
    """Give the option that trusts a registry on loopback, as Docker does. It also allows plain HTTP."""
    return [f"--{side}tls-verify=false"] if _LOOPBACK.match(name) else []


def _inspect(name: str, address: str, folder: Path, part: str = "--no-tags") -> Any:
    arguments = ["--command-timeout=5m", "inspect", part, *_trusting(name), address]
    return json.loads(run_skopeo(arguments, folder))


def labels_of(name: str, folder: Path) -> Mapping[str, str]:
    return _inspect(name, f"docker://{name}", folder).get("Labels") or {}


def tags_of(repository: str, folder: Path) -> list[str]:
    """List a repository's tags. One that does not exist yet has none."""
    listing = ["--command-timeout=5m", "list-tags", *_trusting(repository), f"docker://{repository}"]
    try:
        return list(json.loads(run_skopeo(listing, folder))["Tags"] or ())
    except NoSuchImage:
        return []


def push(source: str, name: str, folder: Path) -> None:
    """Copy the image that skopeo finds at `source`, from `folder`, to a registry."""
    run_skopeo(["copy", "--quiet", *_trusting(name, "dest-"), source, f"docker://{name}"], folder)


def is_on_docker_hub(name: str) -> bool:
    """Tell whether a canonical name has no registry of its own."""
    first, slash, _ = name.partition("/")
    return not (name.startswith(_ON_DISK) or (slash and re.search(r"[.:]|^localhost$", first)))


def _blob(folder: Path, digest: str) -> Path:
    return folder / "layout/blobs" / digest.replace(":", "/")


def _copy(source: list[str], unwanted: Collection[str], folder: Path) -> tuple[tuple[str, ...], Any]:
    """Download an image without the blobs `unwanted`, and give its layers' digests and its configuration."""

    def document(descriptor: Any) -> Any:
        return json.loads(_blob(folder, descriptor["digest"]).read_bytes())

    # skopeo downloads no blob that the target seems to have.
    for digest in unwanted:
        _blob(folder, digest).parent.mkdir(parents=True, exist_ok=True)
        _blob(folder, digest).touch()
    options = ("--quiet", "--remove-signatures", "--dest-oci-accept-uncompressed-layers")
    run_skopeo(["copy", *options, *source, "oci:layout:image"], folder)
    manifest = document(json.loads((folder / "layout/index.json").read_bytes())["manifests"][-1])
    return tuple(layer["digest"] for layer in manifest["layers"] or ()), document(manifest["config"])


@contextmanager
def _copied(
    source: list[str], layers: tuple[str, ...], folder: Path, wanted: Collection[int]
) -> Iterator[_OpenLayer]:
    blobs = {layers[number]: _blob(folder, layers[number]) for number in wanted}
    if lacking := [blob for blob in blobs.values() if not (blob.exists() and blob.stat().st_size)]:
        for blob in lacking:
            blob.unlink(missing_ok=True)
        if _copy(source, set(layers) - blobs.keys(), folder)[0] != layers:
            raise BuildError("It changed while it was being pulled. Try again.")
    yield lambda number: blobs[layers[number]].open("rb")


# Storing the layers as they were published. No task runs on them until they are adapted.


def pull_key(name: str) -> str:
    return content_key("pulled", architecture(), canonical_name(name))


def pull(name: str) -> BuiltImage:
    """Pull an image, unless the store has it. Layers that the store has are not downloaded."""
    store, name = Store.current(), canonical_name(name)

    def make() -> BuiltImage:
        scratch = Scratch.current()
        with explaining_disk_errors(scratch.root, "REPAIRGYM_SCRATCH"), scratch.temporary_folder() as folder:
            log.info("Pulling %s", name)
            try:
                source = _find_source(name, folder)
                if source.platform != f"linux/{architecture()}":
                    raise BuildError(
                        f"It is for another processor or system: {source.platform}, not "
                        f"linux/{architecture()}. Use a matching machine, {REBUILD}."
                    )
                layers = _stored_layers(store, source, folder)
                _note_blobs(store, source, layers)
            except BuildError as error:
                raise type(error)(f"Cannot pull {name}. {error}") from error
        env = tuple((key, value) for key, _, value in (pair.partition("=") for pair in source.env))
        image = Image(architecture=architecture(), layers=layers, env=env)
        return BuiltImage(image=image, source=name, recipe=Recipe(), config=source.config)

    return store.once("images", pull_key(name), BuiltImage, make, lambda pulled: pulled.stored_layers)


def pull_with_config(name: str) -> BuiltImage:
    """Pull an image, and ask for its configuration too if that did not come with it."""
    if (pulled := pull(name)).config:
        return pulled
    with Scratch.current().temporary_folder() as folder:
        source = _in_engine(name := pulled.source, folder)
        config = source and source.config
        config = config or ImageConfig.of(_inspect(name, _address(name), folder, "--config").get("config"))
    Store.current().put("images", pull_key(name), pulled := pulled.model_copy(update={"config": config}))
    return pulled


def _stored_layers(store: Store, source: Source, folder: Path) -> tuple[Layer, ...]:
    """Store the image's layers. A layer's meaning depends on those beneath it, so its key covers them."""
    count = len(source.layers)
    starts = range(min(count, MAX_LAYERS))
    groups = [range(start, count if start == starts[-1] else start + 1) for start in starts]
    keys = [content_key("published", source.layers[: group.stop]) for group in groups]
    layers: list[Layer] = []
    for key in keys:
        if not (step := store.whole("steps", key, StepRecord, lambda step: [step.layer])):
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


def _note_blobs(store: Store, source: Source, layers: tuple[Layer, ...]) -> None:
    """Note the large blobs that the store has, so that a pull can leave them out before it sees a manifest.

    A small one, such as the empty layer, recurs above other layers, and would then cost a second pull.
    """
    for digest, layer in zip(source.layers, layers, strict=False):
        if not digest.startswith("sha256:") or store.get("blobs", key := digest[7:], StepRecord):
            continue
        if sum(size_of(member.data) for member in store.members(layer)) > _LARGE_BYTES:
            store.put("blobs", key, StepRecord(layer=layer))


def _convert(
    store: Store, below: list[Layer], group: range, open_layer: _OpenLayer, folder: Path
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
