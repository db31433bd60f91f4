"""Implements Harbor's environment interface on a repairgym sandbox, for `harbor run --env`."""

import asyncio
import math
import posixpath
import re
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from shlex import quote
from typing import Any, Literal

from harbor.environments.base import BaseEnvironment, ExecResult, SandboxBuildFailedError
from harbor.environments.capabilities import EnvironmentCapabilities, EnvironmentResourceCapabilities
from harbor.environments.definition import (
    COMPOSE_FILE_NAME,
    DOCKERFILE_NAME,
    require_agent_environment_definition,
    should_use_prebuilt_docker_image,
)
from harbor.environments.options import EnvironmentOptions
from harbor.environments.tar_transfer import extract_dir, pack_dir
from harbor.models.task.config import NetworkMode, NetworkPolicy
from pydantic import Field, field_validator

from repairgym.datasets.harbor import Environment
from repairgym.errors import InputError, RepairGymError, SandboxError
from repairgym.harness.harbor import HarborEnvironment
from repairgym.images.container import closed_paths, home_of
from repairgym.images.dockerfile import build_environment
from repairgym.images.filetree import tree_of
from repairgym.integrations.harbor.container import AsyncContainer
from repairgym.sandbox.backends import get_backend
from repairgym.sandbox.protocol import Backend, Limits, Sandbox, has_users, wants_users
from repairgym.store.home import Store

_Account = tuple[str, dict[str, str]]
_MEMORY_MB, _DISK_MB = 8192, 10_240
"""The limits of a task that names none."""
_LEAST_MEMORY_MB = 128
_PROCESSES, _PROCESSES_PER_CPU = 1024, 128
_HOST_AND_PORT = re.compile(r"([a-z0-9.-]+):(\d{1,5})")
_ROOT = re.compile(r"(root|0|)(:.*)?")
_NO_HOST_YET = ("",)
"""This matches no host, and yet asks for a relay, which a later phase opens."""


class RuntimeRequestError(RuntimeError):
    """The sandbox failed. Harbor goes by this name to try the trial again, and to give it no reward."""


class RepairGymOptions(EnvironmentOptions):  # type: ignore[misc]
    """What `--ek NAME=VALUE` may set."""

    backend: Literal["auto", "native", "docker"] = Field("auto", description="What starts the sandboxes.")
    hosts: list[str] = Field(
        default_factory=list,
        description="Private addresses that count as public, as HOST:PORT with commas between them. "
        "host.docker.internal is this machine's loopback.",
    )

    @field_validator("hosts", mode="before")
    @classmethod
    def _split(cls, value: object) -> list[str]:
        text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
        hosts = text.lower().replace(",", " ").split()
        if odd := [
            x for x in hosts if not _HOST_AND_PORT.fullmatch(x) or x.startswith(("localhost:", "127."))
        ]:
            raise ValueError(
                f"{odd[0]!r} cannot be opened. Give HOST:PORT, and host.docker.internal for this machine"
            )
        return hosts


def _open_hosts(policy: NetworkPolicy) -> tuple[str, ...] | None:
    return None if policy.network_mode == NetworkMode.PUBLIC else tuple(policy.allowed_hosts)


class RepairGymEnvironment(BaseEnvironment):  # type: ignore[misc]
    """Runs a Harbor trial in a repairgym sandbox. Harbor itself refuses what `capabilities` leaves out."""

    options_model = RepairGymOptions
    options: RepairGymOptions
    _container: AsyncContainer | None = None
    _workdir = "/"

    @staticmethod
    def type() -> str:
        return "repairgym"

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        return EnvironmentCapabilities(
            disable_internet=True,
            dynamic_network_policy=True,
            network_allowlist=True,
            network_allowlist_hostnames=True,
            network_allowlist_wildcard_hostnames=True,
            network_allowlist_ipv4_addresses=True,
            network_allowlist_ipv6_addresses=True,
        )

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        return EnvironmentResourceCapabilities(memory_limit=True, fractional_cpus=True)

    @classmethod
    def preflight(cls, kwargs: dict[str, Any] | None = None) -> None:
        try:
            get_backend(cls.parse_options(kwargs).backend)
        except RepairGymError as error:
            raise SystemExit(str(error)) from None

    def _validate_definition(self) -> None:
        if self._host_mounts:
            raise InputError("repairgym mounts no host folder. Leave out `--mounts`, or use `--env docker`.")
        require_agent_environment_definition(
            self.environment_dir, docker_image=self.task_env_config.docker_image
        )

    def _limits(self) -> Limits:
        # A sandbox sees more cores as its limit on processes grows.
        processes = max(_PROCESSES, _PROCESSES_PER_CPU * math.ceil(self._effective_cpus or 0))
        return Limits(
            memory_mb=max(self._effective_memory_mb or _MEMORY_MB, _LEAST_MEMORY_MB),
            disk_mb=self._effective_storage_mb or _DISK_MB,
            processes=processes,
        )

    async def start(self, force_build: bool) -> None:
        settings, folder = self.task_env_config, self.environment_dir
        # Refused here, it fails this trial. An error in the constructor would end the whole job.
        if (folder / COMPOSE_FILE_NAME).exists():
            raise SandboxBuildFailedError(
                f"{folder}: repairgym does not support Docker Compose. Use `--env docker`."
            )
        name = settings.docker_image
        if not should_use_prebuilt_docker_image(folder, docker_image=name, force_build=force_build):
            name = None
        # Without a Dockerfile, it is for Harbor to say whether and where the folder's files go.
        context = folder if (folder / DOCKERFILE_NAME).exists() else folder / DOCKERFILE_NAME
        hosts = _open_hosts(self.network_policy)
        if hosts == () and any(_open_hosts(x) != () for x in self._phase_network_policies):
            hosts = _NO_HOST_YET

        def make(backend: Backend) -> Sandbox:
            self._built = build_environment(context, backend, docker_image=name)
            given = Environment(workdir=settings.workdir, env=self._persistent_env)
            # Harbor may run the verifier in any sandbox.
            environment = HarborEnvironment(
                self._built, given, hosts, backend, self._limits(), is_verifier=True
            )
            self._workdir = environment.workdir
            return environment.start()

        await self.stop(delete=True)
        self._container = AsyncContainer(self.options.backend, self.logger)
        self._accounts: dict[str, _Account] = {}
        opened = [(x.partition(":")[0], int(x.partition(":")[2])) for x in self.options.hosts]
        try:
            await self._container.start(make, opened)
        except Exception as error:  # Harbor counts an error that it does not know as a reward of 0.
            raise SandboxBuildFailedError(str(error)) from error
        await self.ensure_dirs(self._mount_targets())
        await self._upload_environment_dir_after_start()

    async def stop(self, delete: bool) -> None:
        container, self._container = self._container, None
        if container:
            await container.close()
            # Harbor passes over a failure to collect the agent's work, and would grade an empty workspace.
            if isinstance(container.failure, SandboxError):
                raise RuntimeRequestError(str(container.failure)) from container.failure

    async def _apply_network_policy(self, network_policy: NetworkPolicy) -> None:
        with self._running() as container:
            await container.narrow(_open_hosts(network_policy))

    @contextmanager
    def _running(self) -> Iterator[AsyncContainer]:
        if not self._container:
            raise RuntimeError("The environment is not running. Start it first.")
        try:
            yield self._container
        except SandboxError as error:
            raise RuntimeRequestError(str(error)) from error

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        folder = posixpath.join(self._workdir, cwd or "")
        with self._running() as container:
            name, home = await self._account_of(self._resolve_user(user))
            try:
                async with asyncio.timeout(timeout_sec or None):
                    done = await container.exec(command, folder, home | (self._merge_env(env) or {}), name)
            except TimeoutError:
                raise RuntimeError(f"Command timed out after {timeout_sec} seconds") from None
        if callback := self._output_callback():
            for text, stream in ((done.stdout, "stdout"), (done.stderr, "stderr")):
                if text:
                    await callback(text, stream)
        return ExecResult(stdout=done.stdout, stderr=done.stderr, return_code=done.exit_code)

    async def _account_of(self, user: str | int | None) -> _Account:
        """Give whom a command of `user`'s runs as, and its HOME. Where there is only root, root stands in."""
        image, usual = self._built.image, self._built.config.user
        name = usual if user is None else str(user)

        def look_up() -> _Account:
            is_real = wants_users(image) and has_users(get_backend(self.options.backend))
            if not is_real and (closed := closed_paths(Store.current(), image, name)):
                raise SandboxBuildFailedError(
                    f"The image keeps {closed[0]} from the user {name}, and this backend has only root. "
                    "Run Harbor as root, or give `--ek backend=docker`."
                )
            tree = tree_of(Store.current(), image.layers)
            has_own_home = dict(image.env)["HOME"] != home_of(tree, usual)
            home = {} if has_own_home else {"HOME": home_of(tree, name)}
            return name if is_real and not _ROOT.fullmatch(name) else "", home

        if _ROOT.fullmatch(name) and _ROOT.fullmatch(usual):
            return "", {}
        if name not in self._accounts:
            self._accounts[name] = await asyncio.to_thread(look_up)
        return self._accounts[name]

    def _inside(self, path: str) -> str:
        return quote(posixpath.join(self._workdir, path))

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        source = Path(source_path)
        command = (
            f'to={self._inside(target_path)}; mkdir -p "${{to%/*}}/" && '
            f'if [ -d "$to" ]; then to=$to/{quote(source.name)}; fi && '
            f'cat > "$to" && chmod {stat.S_IMODE(source.stat().st_mode) | 0o600:o} "$to"'
        )
        with self._running() as container, source.open("rb") as file:
            await container.send(file, command)

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        to = self._inside(target_dir)
        with self._running() as container, tempfile.TemporaryFile() as archive:
            await asyncio.to_thread(pack_dir, source_dir, archive, compress=False, include_root=False)
            archive.seek(0)
            await container.send(archive, f"mkdir -p {to} && tar -xof - -C {to}")

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        target, source = Path(target_path), self._inside(source_path)
        # A named pipe would never end.
        command = f"if [ -f {source} ]; then cat {source}; else echo {source}: no such file >&2; false; fi"
        with self._running() as container, tempfile.TemporaryFile() as copy:
            await container.receive(command, copy)
            copy.seek(0)
            target.parent.mkdir(parents=True, exist_ok=True)
            with target.open("wb") as file:
                await asyncio.to_thread(shutil.copyfileobj, copy, file)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        # GNU tar ends with 1 if a file grew while it was read, as a running agent's log does.
        command = f"cd {self._inside(source_dir)} && {{ tar -cf - . || [ $? = 1 ]; }}"
        with self._running() as container, tempfile.TemporaryFile() as archive:
            await container.receive(command, archive)
            archive.seek(0)
            await asyncio.to_thread(extract_dir, archive, target_dir)
