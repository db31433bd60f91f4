"""Reads task folders in Harbor's format, and refuses by name what we do not support."""

import logging
import os
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveInt,
    ValidationError,
    model_validator,
)

from repairgym.errors import InputError
from repairgym.files import folder_digest, read_toml
from repairgym.task import HarborFolder, Task

log = logging.getLogger(__name__)

PASSED_VARIABLES = "REPAIRGYM_PASS_ENV"
_SETTINGS, _INSTRUCTION = "task.toml", "instruction.md"
_PARTS = (_SETTINGS, _INSTRUCTION, "environment", "tests", "solution")
_DEEPEST = 4
_CANARY = re.compile(r"(?i)\A(?:[ \t]*(?:<!--.*canary.*-->|#.*canary.*)[ \t]*\n)*\s*")
"""Benchmarks open their instructions with a line that marks them as not for training."""
_FROM_HOST = re.compile(r"\$\{([^}:]+)(?::-(.*))?\}")
_MEGABYTES = {"G": 1024, "M": 1, "K": 1 / 1024}

Hosts = tuple[str, ...] | None
"""Patterns of the hosts that may be reached. None stands for the whole internet."""


class Unsupported(InputError):
    """A Harbor task needs something that our sandboxes do not have."""


def _megabytes(size: object) -> object:
    if isinstance(size, str) and (found := re.fullmatch(r"([\d.]+)\s*([GMK])", size.strip().upper())):
        return int(float(found[1]) * _MEGABYTES[found[2]])
    return size


_Seconds = Annotated[float, Field(gt=0, le=4_000_000)]
_Megabytes = Annotated[PositiveInt | None, BeforeValidator(_megabytes)]


class _Table(BaseModel):
    """A table of task.toml. As in Harbor, keys that are not known are passed over."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, hide_input_in_errors=True)


class _Phase(_Table):
    network_mode: Literal["public", "no-network", "allowlist"] | None = None
    allowed_hosts: tuple[str, ...] = ()
    env: dict[str, str] = {}
    user: str | int | None = None

    def hosts(self, otherwise: Hosts) -> Hosts:
        allowed = tuple(host.strip().lower().rstrip(".") for host in self.allowed_hosts)
        return {"public": None, "no-network": (), "allowlist": allowed, None: otherwise}[self.network_mode]


class Healthcheck(_Table):
    command: str
    interval_sec: float = 5
    timeout_sec: _Seconds = 30
    start_period_sec: float = 0
    retries: int = 3


class Environment(_Phase):
    docker_image: str | None = None
    workdir: str | None = Field(default=None, pattern="^/")
    memory_mb: _Megabytes = None
    memory: _Megabytes = None
    storage_mb: _Megabytes = None
    storage: _Megabytes = None
    allow_internet: bool = True
    healthcheck: Healthcheck | None = None
    os: str = "linux"
    gpus: int = 0
    tpu: Any = None
    mcp_servers: list[Any] = []

    @property
    def baseline(self) -> Hosts:
        return self.hosts(None if self.allow_internet else ())


class _Agent(_Phase):
    timeout_sec: _Seconds | None = None


class _Hook(_Table):
    command: str
    service: str = "main"
    timeout_sec: _Seconds = 60


class _Verifier(_Phase):
    timeout_sec: _Seconds = 600
    environment_mode: Literal["shared", "separate"] | None = None
    environment: Environment | None = None
    collect: tuple[_Hook, ...] = ()

    @property
    def is_separate(self) -> bool:
        return self.environment_mode == "separate" or bool(self.environment)


class Artifact(_Table):
    """A file or folder that a separate verifier is given."""

    source: str
    exclude: tuple[str, ...] = ()
    service: str = "main"

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, given: object) -> object:
        return {"source": given} if isinstance(given, str) else given


class Settings(_Table):
    """What task.toml says of how a task is run."""

    environment: Environment = Environment()
    agent: _Agent = _Agent()
    verifier: _Verifier = _Verifier()
    solution: _Phase = _Phase()
    artifacts: tuple[Artifact, ...] = ()
    steps: list[Any] = []
    metadata: dict[str, Any] = {}

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            return cls.model_validate(read_toml(folder / _SETTINGS))
        except ValidationError as error:
            problem = error.errors()[0]
            key = ".".join(map(str, problem["loc"]))
            raise InputError(f"{folder / _SETTINGS}: `{key}` is wrong. {problem['msg']}.") from None


def variables_of(table: Mapping[str, str]) -> dict[str, str]:
    """Fill in an `env` table. `${NAME}` is taken from this machine only if the user has passed that name."""
    passed, found = os.environ.get(PASSED_VARIABLES, "").replace(",", " ").split(), dict(table)
    for key, wanted in ((key, _FROM_HOST.fullmatch(value)) for key, value in table.items()):
        if wanted:
            name, default = wanted.groups()
            if (value := os.environ.get(name, default) if name in passed else default) is None:
                raise Unsupported(
                    f"It wants this machine's variable {name}, and none is passed in unasked. "
                    f"If you trust the task with it, set it, and add its name to {PASSED_VARIABLES}."
                )
            found[key] = value
    return found


def read_folder(folder: Path, wanted: Collection[str] = ()) -> Iterator[tuple[str, Task]]:
    """Yield the task in `folder`, or those beneath it, each with its place.

    Among several, those that we do not support are left out with a warning, unless they are `wanted`.
    """
    if not (found := list(_task_folders(folder, _DEEPEST))):
        raise InputError(
            f"{folder}: this is a folder with no {_SETTINGS} in it or beneath it. "
            "Give a Harbor task's folder, a folder of them, or a task file."
        )
    names = {path: path.name if path == folder else path.relative_to(folder).as_posix() for path in found}
    if wanted and set(wanted) <= set(names.values()):
        found = [path for path in found if names[path] in wanted]
    refused: list[Unsupported] = []
    for path in found:
        try:
            yield str(path), _read_task(path, names[path])
        except Unsupported as error:
            refused.append(Unsupported(f"{names[path]}: {error}"))
            if names[path] in wanted or len(refused) == len(found):
                raise refused[-1] from None
    if refused:
        causes = "\n".join(f"  {error}" for error in refused[:20])
        log.warning("Leaving out %d of %d Harbor tasks:\n%s", len(refused), len(found), causes)


def _task_folders(folder: Path, depth: int) -> Iterator[Path]:
    if os.path.lexists(folder / _SETTINGS):
        yield folder
    elif depth:
        try:
            inner = sorted(x for x in folder.iterdir() if x.is_dir() and not x.name.startswith((".", "__")))
        except OSError as error:
            raise InputError(f"{folder}: {error.strerror}. Check its permissions.") from None
        for path in inner:
            yield from _task_folders(path, depth - 1)


def _read_task(folder: Path, name: str) -> Task:
    folder = folder.resolve()
    for part in (*_PARTS, "environment/Dockerfile", "tests/Dockerfile"):
        if (folder / part).is_symlink():  # A stranger's task could otherwise read the user's files.
            raise InputError(f"{folder / part}: this is a symlink. Put a copy in its place.")
    settings = Settings.read(folder)
    _refuse_unsupported(folder, settings)
    if not (settings.environment.docker_image or (folder / "environment/Dockerfile").is_file()):
        raise InputError(f"{folder}: it has no environment/Dockerfile. Add one, or set `docker_image`.")
    if not (has_own_verifier_image(folder, settings) or (folder / "tests/test.sh").is_file()):
        raise InputError(f"{folder}: it has no tests/test.sh. Add the script that writes its reward.")
    try:
        instruction = (folder / _INSTRUCTION).read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        cause = getattr(error, "strerror", f"this is not UTF-8 ({error})")
        raise InputError(f"{folder / _INSTRUCTION}: {cause}. Write the task there, in UTF-8.") from None
    timeout = settings.agent.timeout_sec
    return Task(
        instance_id=name,
        problem_statement=_CANARY.sub("", instruction),
        harbor=HarborFolder(path=str(folder), digest=digest_of(folder), agent_timeout=timeout),
        **{
            x: value for x in ("category", "difficulty") if isinstance(value := settings.metadata.get(x), str)
        },
    )


def digest_of(folder: Path) -> str:
    return folder_digest(folder, _PARTS)


def has_own_verifier_image(folder: Path, settings: Settings) -> bool:
    """Tell whether the tests come in an image of their own, and are not copied in."""
    own = settings.verifier.environment
    return settings.verifier.is_separate and bool(
        (own and own.docker_image) or (folder / "tests/Dockerfile").exists()
    )


class Definition(NamedTuple):
    """What an image is made from."""

    folder: Path
    docker_image: str | None
    workdir: str | None


def environments_of(given: HarborFolder, settings: Settings) -> list[Definition]:
    """List the definition of the agent's environment, and then that of a verifier that has its own."""
    folder, ours, own = Path(given.path), settings.environment, settings.verifier.environment
    found = [Definition(folder / "environment", ours.docker_image, ours.workdir)]
    if has_own_verifier_image(folder, settings):
        found.append(Definition(folder / "tests", own.docker_image if own else None, (own or ours).workdir))
    return [
        x._replace(docker_image=None) if given.rebuild and (x.folder / "Dockerfile").exists() else x
        for x in found
    ]


def _refuse_unsupported(folder: Path, settings: Settings) -> None:
    environments = list(filter(None, (settings.environment, settings.verifier.environment)))
    services = {x.service for x in settings.artifacts} | {x.service for x in settings.verifier.collect}
    parts = ("environment", "tests") if settings.verifier.is_separate else ("environment",)
    needs = {
        "Docker Compose": any((folder / x / "docker-compose.yaml").exists() for x in parts)
        or services - {"main"},
        "several steps": settings.steps,
        "Windows": any(x.os.lower() != "linux" for x in environments),
        "a GPU": any(x.gpus for x in environments),
        "a TPU": any(x.tpu for x in environments),
        "MCP servers": settings.environment.mcp_servers,
    }
    if needed := [name for name, is_needed in needs.items() if is_needed]:
        raise Unsupported(f"It needs {' and '.join(needed)}, which is not supported. Run it with Harbor.")
