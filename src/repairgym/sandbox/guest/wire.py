"""What host and guest agree on. A message is a list of byte strings, so decoding one runs no code."""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

REPO_ROOT = "/testbed"
PRIVATE_DIR = "/.repairgym"
"""Our own files in a sandbox. Nothing under it counts as a change."""
WRITABLE_LAYER = f"{PRIVATE_DIR}/changes"
"""Where a backend shows the guest the overlay's upper folder, if it can."""
RUN_DIR = f"{PRIVATE_DIR}/run"
"""For the files that we put into a running sandbox."""
WORKDIR = "REPAIRGYM_WORKDIR"
"""An image that a Dockerfile made has this variable. It names the folder that stands for `REPO_ROOT`."""
MANY_USERS = "REPAIRGYM_MANY_USERS"
"""It has this one too if its build could tell users apart. Root may then become the others."""
OWNERS = f"{PRIVATE_DIR}/owners"
"""It lists here the owners and modes that no layer keeps, as rows of `UID GID MODE PATH` and a NUL."""
OWNER_FILTER, USER_FILTER = f"{PRIVATE_DIR}/owner.bpf", f"{PRIVATE_DIR}/user.bpf"
"""Where there is only root, the guest installs these filters, which feign a change of owner and of user."""
GUARDS_ANSWERS = "REPAIRGYM_GUARDS_ANSWERS"
"""With this variable no change of user is feigned, since a script may rely on one to hide its answers."""
PYTHON = "3.12"
"""The version of the guest's interpreter."""
RELAY_PORT = 13128
RELAY_NAME = f"{PRIVATE_DIR}/relay"
"""Reading this path gives the name of the sandbox's relay. The host answers, so no image can lie."""
PROCESS_SLACK = 16
"""The kernel's limit is this much higher than ours, so that the guest sees an excess and can name it."""
MEMORY_SLACK = 256 << 20
"""Likewise for memory. At its own limit the kernel may kill the guest along with the culprit."""
PIECE = 1 << 20
"""A larger file crosses the channel in pieces of this size. Those of only zeros are left out."""
DISK_OVERRUN_EXIT = 86
RESTRICTED_EXIT = 87


def encode(fields: list[bytes]) -> bytes:
    sizes = [len(field).to_bytes(8) for field in fields]
    return b"".join([len(fields).to_bytes(8), *sizes, *fields])


def decode(read_exactly: "Callable[[int], bytes]") -> list[bytes]:
    sizes = read_exactly(8 * int.from_bytes(read_exactly(8)))
    return [read_exactly(int.from_bytes(sizes[at : at + 8])) for at in range(0, len(sizes), 8)]
