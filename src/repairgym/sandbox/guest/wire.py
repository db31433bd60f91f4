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
USER_FILTER = f"{PRIVATE_DIR}/single-user.bpf"
"""Such an image also has this filter for system calls, which the guest installs."""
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
