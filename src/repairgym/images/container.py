"""Lets our sandboxes run a stranger's image as a container would: in its own folder, and as any user.

A sandbox has only root. So a change of owner or of user succeeds and does nothing.
"""

import re
import stat
from collections.abc import Iterator, Mapping, Sequence

from repairgym.errors import BuildError
from repairgym.images import base
from repairgym.images.built import ImageConfig
from repairgym.images.filetree import FileTree, tree_of
from repairgym.images.steps import Builder, StepRecord
from repairgym.patches.changes import REGULAR
from repairgym.sandbox.guest.wire import PRIVATE_DIR, PYTHON, USER_FILTER, WORKDIR
from repairgym.sandbox.seccomp import single_user_filter
from repairgym.store import programs
from repairgym.store.home import Store
from repairgym.store.layers import Image, Layer, Member

DOCKER_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_LOADERS = {"amd64": "/lib64/ld-linux-x86-64.so.2", "arm64": "/lib/ld-linux-aarch64.so.1"}
_ROLE = "container"
_ALWAYS_CLOSED = re.compile(
    r"/(etc/(g?shadow|sudoers|security/|ssh/|ssl/private/)|var/(cache|log|lib/(apt|dpkg))/|(root|home/[^/]+)/\.)"
)
"""What the system's own packages close, and users' settings."""
_APT_SETTINGS = b'APT::Sandbox::User "root";\n'
"""apt checks that it has really become the user that it downloads as."""


def missing_programs(tree: FileTree) -> list[str]:
    """List what an image lacks of the things that every sandbox needs."""
    needed = {"glibc": _LOADERS[programs.architecture()], "bash": "/bin/bash"}
    return [name for name, path in needed.items() if not tree.has(path)]


def check_programs(tree: FileTree) -> None:
    if missing := missing_programs(tree):
        raise BuildError(
            f"An image without {' and '.join(missing)}, such as Alpine, is not supported. "
            "Start from Debian or Ubuntu."
        )


def without_our_layers(image: Image) -> list[Layer]:
    return [layer for layer in image.layers if layer.role not in ("guest", _ROLE)]


def home_of(tree: FileTree, user: str) -> str:
    """Look up the home folder of a user, given as `NAME`, `UID` or either with `:GROUP`."""
    name, table = user.partition(":")[0] or "root", tree.file(tree.real_path("/etc/passwd"))
    rows = (line.split(":") for line in (table.read() if table else b"").decode(errors="replace").split("\n"))
    return next(
        (x[5] for x in rows if len(x) > 5 and name in (x[0], x[2])), "/root" if name == "root" else "/"
    )


def closed_paths(store: Store, image: Image, user: str) -> list[str]:
    """List what the image's author may have kept from `user` by a mode. Who owns a file is not known."""
    if user.partition(":")[0] in ("", "0", "root"):
        return []
    tree = tree_of(store, without_our_layers(image))
    home, found = home_of(tree, user).rstrip("/") or "/nonexistent", []
    for path, node in tree.walk():
        if not node.mode & stat.S_IROTH and not f"{path}/".startswith(f"{home}/"):
            found += [x for x, file in tree.files(path).items() if file.size and not _ALWAYS_CLOSED.match(x)]
    return sorted(found)


def runnable(
    builder: Builder, layers: Sequence[Layer], tree: FileTree, env: Mapping[str, str], config: ImageConfig
) -> Image:
    """Put the guest over `layers`, whose files are `tree`."""
    inputs = (_ROLE, PYTHON, single_user_filter().hex())
    own = builder.once(inputs, lambda: StepRecord(layer=builder.store.add_layer(_ROLE, _members()))).layer
    variables = {"PATH": DOCKER_PATH, "HOME": home_of(tree, config.user), **env, WORKDIR: config.workdir}
    return Image(
        architecture=programs.architecture(),
        layers=(*layers, base.guest_layer(builder), own),
        env=tuple(sorted(variables.items())),
    )


def _members() -> Iterator[Member]:
    """Yield the filter, the module through which the guest installs it, and what a runtime would add."""
    yield Member(USER_FILTER[1:], REGULAR, single_user_filter())
    with programs.installed([f"python={PYTHON}"], PRIVATE_DIR) as (prefix, _):
        [module] = prefix.glob(f"lib/python{PYTHON}/lib-dynload/_ctypes.*.so")
        for file in (module, *prefix.glob("lib/libffi.so.?")):
            yield Member(f"{PRIVATE_DIR[1:]}/{file.relative_to(prefix)}", REGULAR, file.read_bytes())
    yield from base.NETWORK_FILES
    yield Member("etc/apt/apt.conf.d/99single-user", REGULAR, _APT_SETTINGS)
    yield from (Member(name, stat.S_IFDIR) for name in ("dev", "proc", "sys"))
    yield Member("tmp", stat.S_IFDIR | 0o1777)
