"""Makes a Harbor task ready to play: its images, its limits, and sandboxes that start as containers do."""

import shlex
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal

from repairgym.datasets.harbor import (
    Environment,
    Hosts,
    Settings,
    Unsupported,
    digest_of,
    environments_of,
    variables_of,
)
from repairgym.errors import BuildError, InputError, SetupError
from repairgym.harness.prepare import retrying_after_damage
from repairgym.images.container import closed_paths
from repairgym.images.dockerfile import Container, build_environment
from repairgym.images.filetree import FileTree, Folder, tree_of
from repairgym.images.steps import Step
from repairgym.sandbox.backends import get_backend
from repairgym.sandbox.guest.wire import GUARDS_ANSWERS, RUN_DIR, WORKDIR
from repairgym.sandbox.protocol import (
    Backend,
    CommandResult,
    Limits,
    Sandbox,
    SandboxWrapper,
    SavedEntry,
    StartSandbox,
    has_users,
    restore_changes,
)
from repairgym.store.home import Store
from repairgym.store.layers import Image, members_of
from repairgym.task import HarborFolder, Task

Network = Literal["none", "packages", "public"]
"""The most that an agent may reach, where its task allows a network."""

VERIFIER_LOGS, ARTIFACTS = "/logs/verifier", "/logs/artifacts"
_STARTED = "/dev/shm/.started"
_HOSTS_BYTES = 30_000
_FIRST_WAIT, _LATER_WAIT = 30, 3
"""The seconds to wait for an entry point, and for one that has been seen never to reach its command."""
_SETTLING_SECONDS = 10
"""How long to wait then for its services to come to rest. Under Docker, Harbor's own slow start does that."""
# Harbor gives the entry point this kind of command, which it reaches once it has started its services.
_START = f"""
setsid {{entrypoint}} sh -c ': > {_STARTED}; exec sleep infinity' > {RUN_DIR}/entrypoint.log 2>&1 &
while [ ! -e {_STARTED} ] && kill -0 $!; do [ $SECONDS -lt {{seconds}} ] || exit 1; sleep 0.02; done
is_busy() {{{{
  for file in /proc/[0-9]*/stat; do
    read -r pid rest < $file && [[ $pid != $$ && $pid != 1 && ${{{{rest##*) }}}} = [RD]* ]] && return
  done
}}}}
for ((calm = SECONDS = 0; calm < 3 && SECONDS < {_SETTLING_SECONDS}; calm++)); do
  sleep 0.02; ! is_busy || calm=-1
done"""
_never_started: set[str] = set()
_known: dict[tuple[Store, HarborFolder, bool], tuple[Settings, Container, Container]] = {}


class Unhealthy(BuildError):
    """A task's health check did not pass."""


class _TaskSandbox(SandboxWrapper):
    """Gives each command the variables that no image may hold, and keeps its own hosts from the relay."""

    def __init__(self, sandbox: Sandbox, variables: Mapping[str, str]) -> None:
        from repairgym.sandbox.relay import relay_of

        super().__init__(sandbox)
        self._variables, self._relay = dict(variables), relay_of(sandbox)

    def run(
        self, command: str, *, timeout: float, max_output: int = 16_000, env: Mapping[str, str] | None = None
    ) -> CommandResult:
        if self._relay:
            with suppress(OSError):
                table = self._sandbox.read("/etc/hosts")[:_HOSTS_BYTES].decode(errors="replace")
                names = (x for line in table.splitlines() for x in line.partition("#")[0].split()[1:])
                self._relay.own_names = tuple(x for x in names if x != "localhost" and x.isprintable())
        variables = self._variables | dict(env or {})
        return self._sandbox.run(command, timeout=timeout, max_output=max_output, env=variables)


@dataclass(frozen=True)
class HarborEnvironment:
    """Starts the sandboxes of one phase of a task. It holds neither the tests nor the solution."""

    container: Container
    settings: Environment
    hosts: Hosts
    backend: str | Backend
    limits: Limits
    is_verifier: bool = False
    restarts: bool = False
    """The entry point runs after a sandbox's changes are made, as when a container is restarted."""

    @property
    def workdir(self) -> str:
        return self.settings.workdir or self.container.workdir

    @property
    def image(self) -> Image:
        image = self.container.image
        own = {WORKDIR: self.workdir} | ({GUARDS_ANSWERS: "1"} if self.is_verifier else {})
        env = tuple(sorted((dict(image.env) | own).items()))
        return Image(architecture=image.architecture, layers=image.layers, env=env)

    def start(self, entries: Sequence[SavedEntry] = (), start: StartSandbox | None = None) -> Sandbox:
        """Start a sandbox and its entry point, and make these changes."""
        backend, image = get_backend(self.backend), self.image
        with ExitStack() as on_failure:
            if start:
                sandbox = start(backend, image, self.limits)
            else:
                sandbox = backend.start(image, self.limits, network=self.hosts != ())
            on_failure.callback(sandbox.close)
            restore_changes(sandbox, entries if self.restarts else ())
            variables = self._open_network(sandbox) if start or self.hosts != () else {}
            variables = {name: value for name, value in variables.items() if name not in dict(image.env)}
            sandbox = _TaskSandbox(sandbox, variables | variables_of(self.settings.env))
            sandbox.run(f"mkdir -p -m 777 {VERIFIER_LOGS} {ARTIFACTS} /logs/agent", timeout=60)
            self._run_entrypoint(sandbox)
            self._await_health(sandbox)
            restore_changes(sandbox, () if self.restarts else entries)
            on_failure.pop_all()
        return sandbox

    def _open_network(self, sandbox: Sandbox) -> dict[str, str]:
        """Let the sandbox's relay reach the phase's hosts, and give the package managers' variables."""
        from repairgym.sandbox.relay import relay_of

        if not (relay := relay_of(sandbox)) and self.hosts is not None:
            raise SetupError(
                "This backend has no relay, so it cannot limit what a sandbox reaches. "
                'Use native or docker, or set `network` to "none".'
            )
        if relay and self.hosts == ():
            relay.confine()
            return {}
        variables = Step(sandbox, self.container.image, online=True).package_settings()
        if relay:
            relay.narrow(self.hosts)
        return variables

    def _run_entrypoint(self, sandbox: Sandbox) -> None:
        image, entrypoint = self.container.image.id, self.container.config.entrypoint
        seconds = _LATER_WAIT if image in _never_started else _FIRST_WAIT
        script = _START.format(entrypoint=shlex.join(entrypoint), seconds=seconds)
        if entrypoint and sandbox.run(script, timeout=2 * _FIRST_WAIT).exit_code and not self.restarts:
            _never_started.add(image)

    def _await_health(self, sandbox: Sandbox) -> None:
        if not (check := self.settings.healthcheck):
            return
        deadline = time.monotonic() + check.start_period_sec + (check.retries - 1) * check.interval_sec
        while (result := sandbox.run(check.command, timeout=check.timeout_sec)).exit_code:
            if time.monotonic() > deadline:
                raise Unhealthy(
                    f"The task's health check does not pass. It printed:\n{result.output[-2000:]}"
                )
            sandbox.run("sleep 0.2", timeout=60)  # The relay works only while a command runs.


@dataclass(frozen=True)
class PreparedFolder:
    """A Harbor task with its images built."""

    task: Task
    folder: Path
    settings: Settings
    environment: HarborEnvironment
    """The agent's, which the solution has too."""
    verifier: HarborEnvironment

    @property
    def image(self) -> Image:
        return self.environment.container.image

    @property
    def has_solution(self) -> bool:
        return (self.folder / "solution/solve.sh").is_file()


def files_of(task: Task, part: str, image: Image | None = None) -> list[SavedEntry]:
    """Give the changes that put `tests` or `solution` at the top of a sandbox, over what `image` has there.

    Whatever else is in that folder goes.
    """
    assert task.harbor
    _check_unchanged(task.harbor)
    tree, top = FileTree(), f"/{part}"
    if image and isinstance(folder := tree_of(Store.current(), image.layers).get(top), Folder):
        tree.put(top, folder)
    tree.stack(members_of(Path(task.harbor.path, part), part, lambda _: False))
    return [SavedEntry(top, 0, 0, b""), *tree.entries_above(FileTree())]


def prepare_folder(
    task: Task, backend: str | Backend = "auto", limits: Limits | None = None, network: Network = "public"
) -> PreparedFolder:
    """Build a Harbor task's images, unless the store has them. Without `limits`, the task's own hold."""
    assert task.harbor
    try:
        settings, agent, verifier = _built(task.harbor, backend)
        tables = (settings.environment, settings.solution, settings.verifier, settings.verifier.environment)
        for table in filter(None, tables):
            variables_of(table.env)
    except (BuildError, InputError) as error:
        raise type(error)(f"{task.instance_id}: {error}") from error

    def phase(container: Container, given: Environment, hosts: Hosts) -> HarborEnvironment:
        usual = Limits()
        memory = max(given.memory_mb or given.memory or usual.memory_mb, 128)
        own = Limits(memory_mb=memory, disk_mb=max(given.storage_mb or given.storage or 0, usual.disk_mb))
        return HarborEnvironment(container, given, hosts, backend, limits or own)

    ours, theirs = settings.environment, settings.verifier.environment or settings.environment
    return PreparedFolder(
        task,
        Path(task.harbor.path),
        settings,
        phase(agent, ours, _within(settings.agent.hosts(ours.baseline), network, agent.image)),
        replace(phase(verifier, theirs, settings.verifier.hosts(theirs.baseline)), is_verifier=True),
    )


def _within(hosts: Hosts, network: Network, image: Image) -> Hosts:
    """Narrow the hosts that a task allows to those that the user does."""
    from repairgym.sandbox.grant import PACKAGE_HOSTS

    if network != "packages":
        return hosts if network == "public" else ()
    # Go's proxy serves any public repository, such as the one that holds the task's solution.
    usual = (x for x in PACKAGE_HOSTS if "GOPATH" in dict(image.env) or not x.endswith(".golang.org"))
    return tuple(x for x in usual if hosts is None or any(fnmatchcase(x, pattern) for pattern in hosts))


def _check_unchanged(folder: HarborFolder) -> None:
    if digest_of(Path(folder.path)) != folder.digest:
        raise InputError(
            f"{folder.path} is missing on this machine, or has changed since the task was read from it. "
            "Put it back, or load the folder again."
        )


@retrying_after_damage
def _built(given: HarborFolder, backend: str | Backend) -> tuple[Settings, Container, Container]:
    """Give a task's settings, and the containers of its agent and its verifier."""
    key = (store := Store.current(), given, has_users(get_backend(backend)))
    if (known := _known.get(key)) and all(store.has_layers(x.image.layers) for x in known[1:]):
        return known
    _check_unchanged(given)
    settings = Settings.read(Path(given.path))
    built = [
        build_environment(x, backend, docker_image=image, workdir=workdir)
        for x, image, workdir in environments_of(given, settings)
    ]
    user = str(built[0].config.user if settings.agent.user is None else settings.agent.user)
    if closed := closed_paths(store, built[0].image, user):
        raise Unsupported(
            f"It keeps {closed[0]} from the agent's user, {user}. That is not supported, "
            "since an agent runs as root. Run it with Harbor."
        )
    known = _known[key] = settings, built[0], built[-1]
    return known
