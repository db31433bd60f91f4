"""Runs one build step in a sandbox, and keeps what it changed as a layer."""

import logging
import posixpath
import shlex
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from pydantic import BaseModel

from repairgym.errors import BuildError, PatchError
from repairgym.files import content_key
from repairgym.images import network
from repairgym.images.snapshot import GIT_INDEX, IGNORED_LIST, INDEX_MTIME, TRACKED_LIST, as_entries
from repairgym.languages.interface import TOOLCHAIN, Language, Relayed
from repairgym.languages.python import conventions
from repairgym.languages.registry import language_named
from repairgym.patches.changes import Tree, checked_path
from repairgym.sandbox.guest.wire import RUN_DIR
from repairgym.sandbox.protocol import Backend, Limits, Sandbox, SandboxCrashed, Spooled, save_changes
from repairgym.store.home import Store
from repairgym.store.layers import MTIME, Extent, Image, Layer, Member
from repairgym.store.programs import architecture
from repairgym.store.scratch import check_layers

log = logging.getLogger(__name__)

TOOLS = "/opt/build-tools"
_LIMITS = Limits(memory_mb=8192, processes=1024, disk_mb=8192)
_STEP_TIMEOUT = 3600
CA_FILE = f"{RUN_DIR}/ca.pem"
_ENV = {
    "PATH": f"{TOOLCHAIN}/bin:/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin",
    "HOME": "/root",
    "LANG": "C.UTF-8",
    "PAGER": "cat",
    "TERM": "dumb",
    # Root has no capabilities here, so it cannot give files away.
    "TAR_OPTIONS": "--no-same-owner",
}
_LEFT_OUT = ("/tmp/", "/var/tmp/", "/root/.cache/", f"{TOOLS}/")
_FAR_AHEAD = 4_102_444_800
"""The time of 2100-01-01."""

_GIT_SETTINGS = {
    "user.name": "repairgym",
    "user.email": "repairgym@localhost",
    "gc.auto": "0",
    # A layer keeps a file's size and time but not its inode, so only those may mark it as changed.
    "core.checkStat": "minimal",
    "core.trustctime": "false",
}
_NEW_REPOSITORY = "\n".join(
    [
        "git init -q --template=",
        "git symbolic-ref HEAD refs/heads/main",  # A published image's git may be too old for `init -b`.
        *(f"git config {name} {x}" for name, x in _GIT_SETTINGS.items()),
    ]
)
# Loose objects only live until they are packed. A file that counts as big goes straight into a pack.
_QUICKLY = "-c core.looseCompression=0 -c pack.compression=1 -c core.fsync=none"
_DATES = dict.fromkeys(("GIT_AUTHOR_DATE", "GIT_COMMITTER_DATE"), f"@{MTIME} +0000")


class StepFailed(BuildError):
    """A build step's script failed. The message has the ends of its output."""

    doing = ""
    """The step's name, such as "Locking dependencies"."""
    output = ""
    """More of that output, for the rules that look for the cause."""
    refusals: tuple[str, ...] = ()
    """What the relay refused during the step."""


class StepRecord(BaseModel):
    layer: Layer
    packages: tuple[str, ...] = ()


def image_of(layers: Iterable[Layer], env: Mapping[str, str] | None = None) -> Image:
    variables = tuple(sorted({**_ENV, **(env or {})}.items()))
    return Image(architecture=architecture(), layers=tuple(layers), env=variables)


class Step:
    """A sandbox with the user's package settings. If it has a relay, their logins stay on the host."""

    def __init__(self, sandbox: Sandbox, image: Image, *, online: bool) -> None:
        from repairgym.sandbox.relay import relay_of

        self.sandbox, self.image = sandbox, image
        self._relay = relay_of(sandbox) if online else None
        self._env = {"PATH": f"{_ENV['PATH']}:{TOOLS}/bin"}
        self._secrets: dict[bytes, bytes] = {}
        if online:
            self._env |= self._pass_on(network.sandbox_env(CA_FILE), lambda env, _: Relayed(env))

    @property
    def package_index(self) -> str:
        return self._env["UV_DEFAULT_INDEX"]

    def settings_for(self, language: Language) -> dict[str, str]:
        """Grant the user's mirrors for `language`, and return the variables that name them."""
        return self._pass_on(language.network_env(CA_FILE), language.relayed)

    def package_settings(self) -> dict[str, str]:
        """Grant the user's Python and npm indexes, and return the variables for a script that is not ours."""
        env = {name: value for name, value in self._env.items() if name != "PATH"}
        env |= self.settings_for(language_named("javascript"))
        pip = {"PIP_INDEX_URL": env["UV_DEFAULT_INDEX"], "PIP_EXTRA_INDEX_URL": env.get("UV_EXTRA_INDEX_URL")}
        return env | {name: value for name, value in pip.items() if value} | {"CARGO_HTTP_CAINFO": CA_FILE}

    def _pass_on(
        self, env: dict[str, str], split: Callable[[dict[str, str], str], Relayed]
    ) -> dict[str, str]:
        bundle = Path(network.ca_bundle()).read_bytes()
        if relay := self._relay:
            settings = split(env, relay.address)
            env = network.grant(relay, settings)
            bundle = b"\n".join([bundle, settings.certificates.encode(), relay.certificate])
        else:
            env = network.proxy_env() | env
        self.sandbox.write(CA_FILE, bundle)
        self._secrets |= network.masks_for(env)
        return env

    def run(self, doing: str, script: str, env: Mapping[str, str] | None = None, advice: str = "") -> None:
        log.info("%s", doing)
        self.sandbox.write(f"{RUN_DIR}/step.sh", script.encode(errors="surrogateescape"))
        result = self.sandbox.run(
            f"bash -e -o pipefail {RUN_DIR}/step.sh",
            timeout=_STEP_TIMEOUT,
            max_output=200_000,
            env=self._env | dict(env or {}),
        )
        refusals, failures = self._relay.take_notes() if self._relay else ([], [])
        if result.exit_code or result.stopped_by:
            cause = (
                f"the {result.stopped_by} limit" if result.stopped_by else f"exit status {result.exit_code}"
            )
            output = result.output.strip()
            shown = output if len(output) < 6000 else f"{output[:1500]}\n[...]\n{output[-4500:]}"
            error = StepFailed(
                "\n".join([f"{doing} failed with {cause}:", shown, *refusals, *failures, advice]).strip()
            )
            error.doing, error.output, error.refusals = doing, output, tuple(refusals)
            raise error
        for refusal in refusals:
            log.warning("%s went on without a request. %s", doing, refusal)

    def mask_logins(self) -> None:
        """Mask the logins that a sandbox without a relay got. Tools such as node-gyp record them."""
        masks, masked = self._secrets, []
        for entry in self.sandbox.changes() if masks else ():
            data = entry.data
            for login, mask in masks.items():
                data = data.replace(login, mask)
            if data != entry.data and stat.S_ISREG(entry.mode):
                masked.append(entry._replace(data=data))
        if masked:
            self.sandbox.apply(masked)


def copy_in(step: Step, tree: Tree) -> None:
    try:
        files = [(checked_path(path), blob) for path, blob in tree.items()]
    except PatchError as error:
        raise BuildError(f"The snapshot cannot be used. {error}") from error
    step.sandbox.apply(as_entries(files, MTIME))


def _for_layer(data: bytes | Spooled) -> bytes | Extent:
    return data.extent if isinstance(data, Spooled) else data


class Builder:
    """Makes layers on one backend. A layer is made once for each distinct input."""

    def __init__(self, store: Store, backend: Backend) -> None:
        self.store, self.backend = store, backend
        self.step_images: set[str] = set()
        """The tags of the images that only served as steps."""

    def once(self, inputs: object, make: Callable[[], StepRecord]) -> StepRecord:
        key = content_key(architecture(), inputs)
        return self.store.once("steps", key, StepRecord, make, lambda record: [record.layer])

    @contextmanager
    def step(self, image: Image, *, network: bool = True) -> Iterator[Step]:
        self.step_images.add(image.tag)
        try:
            with closing(self.backend.start(image, _LIMITS, network=network)) as sandbox:
                try:
                    yield Step(sandbox, image, online=network)
                finally:
                    check_layers(sandbox)
        except SandboxCrashed as error:
            raise BuildError(f"A build step brought its sandbox down: {error} Check the recipe.") from error

    def build_layer(
        self, role: str, inputs: object, image: Image, work: Callable[[Step], None], ahead: Sequence[str] = ()
    ) -> Layer:
        """Run `work` on `image` and capture its changes, unless the store has a layer for `inputs`."""

        def make() -> StepRecord:
            with self.step(image) as step:
                work(step)
                return StepRecord(layer=self.capture(role, step, image, ahead))

        return self.once(inputs, make).layer

    def capture(self, role: str, step: Step, image: Image, ahead: Sequence[str] = ()) -> Layer:
        """Store what `step` changed in `image` as a layer. Files in the folders `ahead` are dated 2100."""
        entries = [
            e for e in save_changes(step.sandbox) if not e.path.startswith(_LEFT_OUT) and e.path != TOOLS
        ]
        folders = {e.path: set(bytes(e.data).split(b"\0")) for e in entries if stat.S_ISDIR(e.mode)}
        members = [Member(path[1:], 0) for path in self._deleted(image, folders)]
        members += [
            Member(entry.path[1:], entry.mode, b"" if stat.S_ISDIR(entry.mode) else _for_layer(entry.data))
            for entry in entries
            if stat.S_IFMT(entry.mode) in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK)
            and entry.path not in ("/", "/root/.cache")
        ]
        young = tuple(f"{folder[1:]}/" for folder in ahead)
        members = [x._replace(mtime=_FAR_AHEAD) if x.path.startswith(young) else x for x in members]
        members = [x._replace(mtime=INDEX_MTIME) if f"/{x.path}" == GIT_INDEX else x for x in members]
        return self.store.add_layer(role, sorted(members, key=lambda member: member.path.split("/")))

    def _deleted(self, image: Image, folders: dict[str, set[bytes]]) -> list[str]:
        """List the paths that an untouched copy of `image` has in `folders`, beyond the names given."""
        listing = f"{RUN_DIR}/listing"
        with self.step(image, network=False) as untouched:
            untouched.sandbox.write(f"{listing}.in", "\0".join(folders).encode(errors="surrogateescape"))
            find = 'find "$@" -mindepth 1 -maxdepth 1 -print0 2>/dev/null'
            untouched.sandbox.run(
                f"xargs -r0 sh -c '{find}' - < {listing}.in > {listing}", timeout=_STEP_TIMEOUT
            )
            before = untouched.sandbox.read(listing).split(b"\0")[:-1]
        return [
            path.decode(errors="surrogateescape")
            for path in before
            if posixpath.basename(path)
            not in folders[posixpath.dirname(path).decode(errors="surrogateescape")]
        ]


# The last step of every image: a history of one commit.


def start_history(
    step: Step,
    tracked: Iterable[str],
    env: Mapping[str, str],
    tag: str | None = None,
    products: Iterable[str] = conventions.BUILD_PRODUCTS,
) -> None:
    """Make a new repository with one commit, so that no later commit can be in it."""
    sources = [path for path in tracked if not conventions.is_generated(path)]
    step.sandbox.write(f"{RUN_DIR}/sources", "\0".join([*sources, ""]).encode(errors="surrogateescape"))
    script = f"""
{_NEW_REPOSITORY}
mkdir .git/info
printf '%s\\n' {shlex.join(_ignored(products, sources))} > {IGNORED_LIST}
git {_QUICKLY} -c core.bigFileThreshold=0 add --all
git {_QUICKLY} update-index --add --remove -z --stdin < {RUN_DIR}/sources
{_commit(tag)}
git {_QUICKLY} repack -adq --window=0
git ls-files -z > {TRACKED_LIST}"""
    step.run("Committing the snapshot", script, {**env, **_DATES})


def _ignored(products: Iterable[str], tracked: Iterable[str]) -> list[str]:
    """List the patterns to ignore. A folder such as `build` is not ignored if it holds tracked sources."""
    folders = {f"/{path.partition('/')[0]}/" for path in tracked}
    return [pattern for pattern in products if pattern not in folders]


def stand_in_history(step: Step, tag: str) -> None:
    """Make a temporary commit and tag, which `git describe` needs while the project is installed."""
    step.run("Tagging the version", f"{_NEW_REPOSITORY}\n{_commit(tag)}", _DATES)


def _commit(tag: str | None) -> str:
    commit = f"git {_QUICKLY} -c core.logAllRefUpdates=false commit -q --allow-empty -m Snapshot"
    return f"{commit}\ngit tag -a -m Version -- {shlex.quote(tag)}" if tag else commit
