"""Adds to a task's image what Harbor's agents need to install themselves. Our images have no apt."""

import shlex
import stat

from repairgym.files import content_key
from repairgym.images.base import conda_layer
from repairgym.images.build import build_image, builder_on
from repairgym.images.built import BuiltImage
from repairgym.images.filetree import File, symlink, tree_of
from repairgym.images.published import import_image
from repairgym.sandbox.protocol import Backend
from repairgym.store.home import Store
from repairgym.store.layers import Image
from repairgym.task import Task

_PREFIX = "/opt/agent-tools"
_PROGRAMS = {"curl": "curl", "rg": "ripgrep", "tmux": "tmux"}
"""Each program, and its package on conda-forge. Those run on any distribution that has glibc."""
_LEFT_OUT = r"include|.*\.a"
_CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"


def with_agent_tools(task: Task, backend: str | Backend) -> Image:
    """Give the task's image with the tools that it lacks. It is stored as an image of its own."""
    built = (import_image if task.published_image else build_image)(task, backend)
    image, store = built.image, Store.current()
    path = dict(image.env)["PATH"]

    def make() -> BuiltImage:
        with builder_on(backend) as builder:
            tools = conda_layer(
                builder, "agent-tools", (*_PROGRAMS.values(),), _PREFIX, None, _LEFT_OUT
            ).layer
        lower = tree_of(store, image.layers)
        added = {
            f"/usr/local/bin/{name}": symlink(f"{_PREFIX}/bin/{name}")
            for name in _PROGRAMS
            if not any(lower.has(f"{folder}/{name}") for folder in path.split(":"))
        }
        if not lower.has(_CERTIFICATES):
            added[_CERTIFICATES] = symlink(f"{_PREFIX}/ssl/cacert.pem")
        # Terminus and Codex start login shells, for which Debian's /etc/profile replaces PATH.
        keep_path = f"export PATH={shlex.quote(path)}:$PATH\n"
        added["/etc/profile.d/repairgym.sh"] = File(stat.S_IFREG | 0o644, keep_path.encode())
        tree = lower.copy()
        for place, file in added.items():
            tree.put(tree.place_of(place), file)
        links = store.add_layer("agent-tools", tree.members_above(lower))
        # They lie right above the guest, where a Docker engine shares them between images.
        at = 1 + [layer.role for layer in image.layers].index("guest")
        layers = (*image.layers[:at], tools, links, *image.layers[at:])
        whole = Image(architecture=image.architecture, layers=layers, env=image.env)
        return built.model_copy(update={"image": whole})

    key = content_key("harbor", image.id, _PROGRAMS)
    return store.once("images", key, BuiltImage, make, lambda x: x.stored_layers).image
