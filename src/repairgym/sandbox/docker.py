"""Implements the docker backend: one container for each sandbox, with the guest on its attached streams."""

import io
import json
import logging
import os
import socket
import sys
import tarfile
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import docker
from docker.errors import APIError, DockerException, ImageNotFound
from docker.types import LogConfig, Mount

from repairgym.errors import SandboxError, SetupError
from repairgym.files import write_atomically
from repairgym.sandbox.client import GUEST_COMMAND, Cores, GuestSandbox, GuestSettings, core_files, new_relay
from repairgym.sandbox.guest.wire import MEMORY_SLACK, PROCESS_SLACK, WRITABLE_LAYER
from repairgym.sandbox.protocol import (
    HOSTNAME,
    HOSTS,
    SHARED_MEMORY_BYTES,
    Limits,
    capabilities_of,
    workdir_of,
)
from repairgym.store.home import Store
from repairgym.store.layers import Image, Layer, tar_blocks, tar_padding, tar_size, unpacked_size
from repairgym.store.processes import usable_cpus
from repairgym.store.scratch import Scratch, cache_limit, trim
from repairgym.task import OUR_IMAGES

log = logging.getLogger(__name__)

IMAGE_LABEL = "repairgym.image"
"""Its value is `task` for a task's image, and `step` for one that only serves a build."""

LABEL = "repairgym.sandbox"
_ENGINE_ERRORS = (DockerException, OSError)  # The errors of `requests` are OSErrors.
_STDOUT = 1
_HOSTS = "/etc/hosts"
_ONLINE_CORES = "/sys/devices/system/cpu/online"


# Loading the store's images into an engine, as `docker save` would write them.


def load_image(client: docker.APIClient, store: Store, image: Image) -> tuple[Layer, ...]:
    """Load an image unless the engine has it, and give the layers that are new to the engine."""
    with suppress(ImageNotFound):
        client.inspect_image(image.tag)
        return ()
    log.info("Loading %s into Docker", image.tag)
    # The classic image store never opens a layer that it has, so first try without the likely ones.
    if known := _layers_in_engine(client, image):
        with suppress(DockerException):
            _load(client, _archive(store, image, image.layers[known:]))
            return image.layers[known:]
    _load(client, _archive(store, image, image.layers))
    return image.layers[known:]


def leftover_steps(client: docker.APIClient) -> list[str]:
    """List the step images that killed builds left. A build that is still running loads its image again."""
    return [str(name) for name in client.images(filters={"label": f"{IMAGE_LABEL}=step"}, quiet=True)]


def _diff_ids(image: Image) -> list[str]:
    return [f"sha256:{layer.digest}" for layer in image.layers]


def _layers_in_engine(client: docker.APIClient, image: Image) -> int:
    """Count the lowest layers that the engine already has in one of our latest images."""
    wanted, most = _diff_ids(image), 0
    for other in client.images(filters={"label": IMAGE_LABEL}, quiet=True)[:20]:
        with suppress(ImageNotFound):
            theirs = client.inspect_image(str(other))["RootFS"]["Layers"]
            most = max(most, *(n for n in range(len(wanted) + 1) if wanted[:n] == theirs[:n]))
    return most


def _load(client: docker.APIClient, archive: Iterator[bytes]) -> None:
    for message in client.load_image(archive):
        if "error" in message:
            raise DockerException(message["error"])


def image_config(image: Image) -> dict[str, Any]:
    """Give the image's OCI configuration."""
    return {
        "architecture": image.architecture,
        "os": "linux",
        "created": "2000-01-01T00:00:00Z",
        "config": {
            "Env": [f"{name}={value}" for name, value in image.env],
            "WorkingDir": workdir_of(image),
            "Cmd": ["/bin/bash"],
            "Labels": {IMAGE_LABEL: "task" if image.repository_layers[0].role == "snapshot" else "step"},
        },
        "rootfs": {"type": "layers", "diff_ids": _diff_ids(image)},
    }


def _archive(store: Store, image: Image, layers: Iterable[Layer]) -> Iterator[bytes]:
    def header(name: str, size: int) -> bytes:
        info = tarfile.TarInfo(name)
        info.size = size
        return info.tobuf(tarfile.GNU_FORMAT)

    names = [f"{layer.digest}.tar" for layer in image.layers]
    manifest = [{"Config": "config.json", "RepoTags": [image.tag], "Layers": names}]
    for name, document in (("manifest.json", manifest), ("config.json", image_config(image))):
        data = json.dumps(document).encode()
        yield header(name, len(data)) + data + tar_padding(len(data))
    for layer in layers:
        yield header(f"{layer.digest}.tar", tar_size(members := store.members(layer)))
        yield from tar_blocks(members)
    yield bytes(2 * tarfile.BLOCKSIZE)


# Running containers.


def connect() -> docker.APIClient:
    try:
        client = docker.from_env(timeout=600, max_pool_size=64).api
        client.ping()
    except _ENGINE_ERRORS as error:
        if "Permission denied" in str(error):
            raise SetupError(
                "This user may not use the Docker engine. Join the `docker` group, or use the native backend."
            ) from error
        address = os.environ.get("DOCKER_HOST") or "the default socket"
        raise SetupError(
            f"No Docker engine answers at {address}. Start one, set DOCKER_HOST, or use the native backend."
        ) from error
    return client


class DockerBackend:
    has_users = True

    def __init__(self) -> None:
        self.client = connect()
        self._store, self._scratch = Store.current(), Scratch.current()
        self._loading: dict[str, threading.Lock] = {}
        # More at once would only make each slower, until they time out.
        self._starting = threading.Semaphore(2 * usable_cpus())
        info = self.client.info()
        self.limits_enforced = bool(info.get("MemoryLimit") and info.get("PidsLimit"))
        self._loads_whole = info.get("Driver") == "overlayfs"
        """Whether it has containerd's store. The classic one reuses layers, so there images load in turn."""
        self._cores, self._engine_cores = Cores(), int(info.get("NCPU") or 1)
        self._is_here = info.get("Name") == socket.gethostname()
        self._shares_files = None if self._is_here else False
        """Whether the engine can mount our scratch space. The first container with a mount settles it."""
        self.tracks_changes = self._is_here and info.get("Driver") in ("overlay2", "fuse-overlayfs")
        """Whether the guest can be shown its container's writable layer; otherwise it scans all files."""
        self._remove_never_started()

    def _remove_never_started(self) -> None:
        """Remove the containers of dead processes that never started. Running ones remove themselves."""
        for container in self.client.containers(all=True, filters={"label": LABEL, "status": "created"}):
            owner = Path(container["Labels"][LABEL])
            if owner.parent == self._scratch.owned.parent and not owner.exists():
                with suppress(APIError):
                    self.client.remove_container(container["Id"], force=True)

    def load(self, image: Image) -> None:
        """Make sure that the engine has `image` under its tag, and keeps it until it is pruned."""
        self._marker(image.tag).unlink(missing_ok=True)
        self._load(image)

    def _load(self, image: Image) -> tuple[Layer, ...]:
        try:
            with self._loading.setdefault(image.tag if self._loads_whole else "", threading.Lock()):
                return load_image(self.client, self._store, image)
        except _ENGINE_ERRORS as error:
            raise SandboxError(
                f"Docker could not load {image.tag}: {error}. Check its disk space."
            ) from error

    def _marker(self, tag: str) -> Path:
        """Give the file that marks an image as a mere cache, with its size and the time of its last use."""
        return self._scratch.root / "engine" / tag

    def _load_as_cache(self, image: Image) -> None:
        """Load an image for a sandbox. Past the cache's limit, those that have been unused longest go."""
        if not (new := self._load(image)):
            return
        size = sum(unpacked_size(self._store.members(layer)) for layer in new)
        write_atomically(own := self._marker(image.tag), str(size))
        trim(own.parent.glob(f"{OUR_IMAGES}:*"), cache_limit(), lambda x: x != own and self.unload(x.name))

    def unload(self, tag: str) -> bool:
        """Remove one of our images from the engine unless it is in use, and tell whether it is gone."""
        try:
            with suppress(ImageNotFound):
                self.client.remove_image(tag)
        except _ENGINE_ERRORS:
            return False
        self._marker(tag).unlink(missing_ok=True)
        return True

    def start(self, image: Image, limits: Limits, *, network: bool = False) -> GuestSandbox:
        relay = new_relay(network)
        self._scratch.hold(image.layers)
        with suppress(FileNotFoundError):
            os.utime(self._marker(image.tag))
        try:
            with self._starting, ExitStack() as on_failure:
                is_here = self._is_here and sys.platform == "linux"
                allowed = os.sched_getaffinity(0) if is_here else range(self._engine_cores)
                cores = on_failure.enter_context(self._cores.take(allowed, limits))
                shares_files = self._shares_files is not False
                try:
                    channel = self._run(image, limits, cores, shares_files)
                except APIError:
                    if self._shares_files or not shares_files:
                        raise
                    # A container on the host's network has the engine's host name, but not its files.
                    channel = self._run(image, limits, cores, False)
                    self._shares_files = self.tracks_changes = False
                if self._shares_files is None and channel.has_mounts:
                    self._shares_files = True
                channel.cleanup = on_failure.pop_all()
        except _ENGINE_ERRORS as error:
            raise SandboxError(
                f"Docker did not start a container: {error}. Run `repairgym doctor`."
            ) from error
        return GuestSandbox(channel, image, limits, relay)

    def _run(self, image: Image, limits: Limits, cores: tuple[int, ...], shares_files: bool) -> "_Container":
        with ExitStack() as cleanup:
            mounts: dict[str, Path] = {}
            if shares_files:
                folder = cleanup.enter_context(self._scratch.temporary_folder())
                mounts = core_files(cores, folder) | {_HOSTS: folder / "hosts"}
                mounts[_HOSTS].write_bytes(HOSTS)
                mounts[_HOSTS].chmod(0o666)
                if cores:
                    mounts[_ONLINE_CORES] = folder / "online"
                    mounts[_ONLINE_CORES].write_text(",".join(map(str, cores)) + "\n")
                if self.tracks_changes:
                    mounts[WRITABLE_LAYER] = folder / "changes"
                    mounts[WRITABLE_LAYER].symlink_to(folder)
            try:
                container = self._create(image, limits, mounts)
            except ImageNotFound:
                self._load_as_cache(image)
                container = self._create(image, limits, mounts)
            with ExitStack() as on_failure:
                on_failure.callback(_remove, self.client, container)
                if link := mounts.get(WRITABLE_LAYER):
                    # The layer's path is only known now, and the engine resolves mounts at the start.
                    upper = self.client.inspect_container(container)["GraphDriver"]["Data"]["UpperDir"]
                    link.unlink()
                    link.symlink_to(upper)
                channel = _Container(self.client, container, GuestSettings(cores=cores), bool(mounts))
                on_failure.pop_all()
        return channel

    def _create(self, image: Image, limits: Limits, mounts: dict[str, Path]) -> str:
        host_config = self.client.create_host_config(
            auto_remove=True,
            cap_add=list(capabilities_of(image, self)),
            cap_drop=["ALL"],
            extra_hosts={HOSTNAME: "127.0.0.1"},
            init=False,
            log_config=LogConfig(type=LogConfig.types.NONE),
            mem_limit=(limits.memory_mb << 20) + MEMORY_SLACK,
            memswap_limit=(limits.memory_mb << 20) + MEMORY_SLACK,
            mounts=[Mount(path, str(x), type="bind", read_only=path != _HOSTS) for path, x in mounts.items()],
            network_mode="none",
            pids_limit=limits.processes + PROCESS_SLACK,
            security_opt=["no-new-privileges"],
            shm_size=SHARED_MEMORY_BYTES,
        )
        # Attached with stdin open: when we go away, stdin closes, the guest leaves and the container goes.
        created = self.client.create_container(
            image.tag,
            list(GUEST_COMMAND),
            hostname=HOSTNAME,
            stdin_open=True,
            labels={LABEL: str(self._scratch.owned)},
            host_config=host_config,
            # This spares the engine a third of a start, but it then writes no list of hosts.
            network_disabled=_HOSTS in mounts,
            use_config_proxy=False,
        )
        return str(created["Id"])


def _remove(client: docker.APIClient, container: str) -> None:
    with suppress(*_ENGINE_ERRORS):
        try:
            client.remove_container(container, force=True)
        except APIError:  # It is already removing itself.
            client.wait(container, condition="removed", timeout=60)


class _Container:
    def __init__(
        self, client: docker.APIClient, container: str, settings: GuestSettings, has_mounts: bool
    ) -> None:
        self.settings, self.has_mounts, self.cleanup = settings, has_mounts, ExitStack()
        self._client, self._id = client, container
        self._since = time.time()
        self._attached: Any = client.attach_socket(
            container, {"stdin": 1, "stdout": 1, "stderr": 1, "stream": 1}
        )
        self.socket: socket.socket = getattr(self._attached, "_sock", self._attached)
        self._left_in_frame = 0
        self._stderr = b""
        client.start(container)

    def output(self) -> io.RawIOBase:
        return _Stdout(self)

    def receive_into(self, buffer: memoryview) -> int:
        """Read from stdout. Each frame's header has a byte for the stream, three unused, and the size."""
        while not self._left_in_frame:
            header = self._receive_exactly(8)
            size = int.from_bytes(header[4:])
            if header[0] == _STDOUT:
                self._left_in_frame = size
            else:
                self._stderr = (self._stderr + self._receive_exactly(size))[-4000:]
        received = self.socket.recv_into(buffer[: self._left_in_frame])
        self._left_in_frame -= received
        return received

    def _receive_exactly(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (chunk := self.socket.recv(size - len(data))):
                raise EOFError("the container's output ended")
            data += chunk
        return data

    def _events(self, event: str, seconds: float) -> list[dict[str, Any]]:
        """Read the engine's event log, since the container itself may be gone."""
        filters = {"container": self._id, "event": event}
        window: dict[str, Any] = {"since": f"{self._since:.6f}", "until": f"{time.time() + seconds:.6f}"}
        try:
            return list(self._client.events(filters=filters, decode=True, **window))
        except _ENGINE_ERRORS:
            return []

    def out_of_memory(self) -> bool:
        happened = bool(self._events("oom", 0.1))
        self._since = time.time()
        return happened

    def post_mortem(self) -> tuple[int | None, str]:
        deaths = self._events("die", 1)
        code = int(deaths[0]["Actor"]["Attributes"]["exitCode"]) if deaths else None
        return code, self._stderr.decode(errors="replace")

    def close(self) -> None:
        self.cleanup.close()
        _remove(self._client, self._id)
        self._attached._response.close()
        self.socket.close()


class _Stdout(io.RawIOBase):
    def __init__(self, container: _Container) -> None:
        self._container = container

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._container.receive_into(memoryview(buffer))
