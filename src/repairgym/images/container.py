"""Lets our sandboxes run a stranger's image as a container would: in its own folder, and with users.

Commands start as root. Where a backend has no other users, a change of owner or of user does nothing.
"""

import os
import re
import stat
from collections.abc import Iterator, Mapping, Sequence

from repairgym.errors import BuildError
from repairgym.images import base
from repairgym.images.built import ImageConfig
from repairgym.images.filetree import File, FileTree, tree_of
from repairgym.images.steps import Builder, StepRecord
from repairgym.patches.changes import REGULAR
from repairgym.sandbox.guest.wire import (
    MANY_USERS,
    OWNER_FILTER,
    OWNERS,
    PRIVATE_DIR,
    PYTHON,
    USER_FILTER,
    WORKDIR,
)
from repairgym.sandbox.protocol import has_users
from repairgym.sandbox.seccomp import owner_filter, user_filter
from repairgym.store import programs
from repairgym.store.home import Store
from repairgym.store.layers import Image, Layer, Member

DOCKER_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_LOADERS = {"amd64": "/lib64/ld-linux-x86-64.so.2", "arm64": "/lib/ld-linux-aarch64.so.1"}
_ROLE = "container"
_ALWAYS_CLOSED = re.compile(
    rf"{PRIVATE_DIR}/|/etc/(g?shadow|\w+-$|sudoers|security/|ssh/|ssl/private/)|/var/(cache|log|lib/(apt|dpkg))/"
    r"|/(root|home/[^/]+)/\.(bash_logout$|bashrc$|profile$|\w+[_-]h(istory|sts)$|(cache|cargo|config|local|npm)/)"
)
"""What the system's own packages close, and the settings and caches of common tools."""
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


def _account(tree: FileTree, table: str, name: str) -> list[str]:
    """Find the row of /etc/passwd or /etc/group that has this name or number."""
    file = tree.file(tree.real_path(f"/etc/{table}"))
    rows = (line.split(":") for line in (file.read() if file else b"").decode(errors="replace").split("\n"))
    return next((row for row in rows if len(row) > 3 and name in (row[0], row[2])), [])


def home_of(tree: FileTree, user: str) -> str:
    """Look up the home folder of a user, given as `NAME`, `UID` or either with `:GROUP`."""
    name = user.partition(":")[0] or "root"
    return "".join(_account(tree, "passwd", name)[5:6]) or ("/root" if name == "root" else "/")


def set_owner(tree: FileTree, modes: Mapping[str, int], owner: str) -> None:
    """Record who owns these paths, as `USER[:GROUP]` or else root, and their whole modes."""
    user, _, group = (owner or "0").partition(":")

    def number(table: str, name: str) -> int:
        if not (found := name if name.isdecimal() else "".join(_account(tree, table, name)[2:3])).isdecimal():
            raise BuildError(f"/etc/{table} has no {name}. Add it in an earlier instruction.")
        return int(found)

    ids = number("passwd", user), number("group", group) if group else number("passwd", user)
    before = file.read() if (file := tree.file(OWNERS)) else b""
    rows = [x for x in before.split(b"\0")[:-1] if os.fsdecode(x.split(b" ", 3)[-1]) not in modes]
    rows += [
        b"%d %d %o %b" % (*ids, mode, os.fsencode(path))
        for path, mode in modes.items()
        if any(ids) or (mode & 0o022 and not stat.S_ISLNK(mode))
    ]
    if (after := b"".join(row + b"\0" for row in rows)) != before:
        tree.put(OWNERS, File(stat.S_IFREG | 0o600, after))


def closed_paths(store: Store, image: Image, user: str) -> list[str]:
    """List what the image's author may have kept from `user` by a mode."""
    if user.partition(":")[0] in ("", "0", "root"):
        return []
    tree = tree_of(store, without_our_layers(image))
    home, found = home_of(tree, user).rstrip("/") or "/nonexistent", []
    uid = "".join(_account(tree, "passwd", name := user.partition(":")[0])[2:3]) or name
    table = os.fsdecode(file.read()) if (file := tree.file(OWNERS)) else ""
    own = {row.split(" ", 3)[-1] for row in table.split("\0") if row.startswith(f"{uid} ")}
    for path, node in tree.walk():
        if not node.mode & stat.S_IROTH and path not in own and not f"{path}/".startswith(f"{home}/"):
            found += [x for x, file in tree.files(path).items() if file.size and not _ALWAYS_CLOSED.match(x)]
    return sorted(found)


def runnable(
    builder: Builder, layers: Sequence[Layer], tree: FileTree, env: Mapping[str, str], config: ImageConfig
) -> Image:
    """Put the guest over `layers`, whose files are `tree`."""
    inputs = (_ROLE, PYTHON, owner_filter().hex(), user_filter().hex())
    own = builder.once(inputs, lambda: StepRecord(layer=builder.store.add_layer(_ROLE, _members()))).layer
    variables = {"PATH": DOCKER_PATH, "HOME": home_of(tree, config.user), **env, WORKDIR: config.workdir}
    if has_users(builder.backend):
        variables[MANY_USERS] = "1"
    return Image(
        architecture=programs.architecture(),
        layers=(*layers, base.guest_layer(builder), own),
        env=tuple(sorted(variables.items())),
    )


def _members() -> Iterator[Member]:
    """Yield the filters, the module through which the guest installs them, and what a runtime would add."""
    yield Member(OWNER_FILTER[1:], REGULAR, owner_filter())
    yield Member(USER_FILTER[1:], REGULAR, user_filter())
    with programs.installed([f"python={PYTHON}"], PRIVATE_DIR) as (prefix, _):
        [module] = prefix.glob(f"lib/python{PYTHON}/lib-dynload/_ctypes.*.so")
        for file in (module, *prefix.glob("lib/libffi.so.?")):
            yield Member(f"{PRIVATE_DIR[1:]}/{file.relative_to(prefix)}", REGULAR, file.read_bytes())
    yield from base.NETWORK_FILES
    yield Member("etc/apt/apt.conf.d/99single-user", REGULAR, _APT_SETTINGS)
    yield from (Member(name, stat.S_IFDIR) for name in ("dev", "proc", "sys"))
    yield Member("tmp", stat.S_IFDIR | 0o1777)
