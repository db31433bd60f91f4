"""Builds the layers that hold an outside harness, and puts them into a task's image."""

import datetime
import shlex
from collections.abc import Sequence

from repairgym.images import network
from repairgym.images.base import base_layers, conda_layer
from repairgym.images.build import builder_on
from repairgym.images.steps import TOOLS, Step, image_of
from repairgym.languages.python import commands
from repairgym.sandbox.protocol import Backend
from repairgym.store.layers import Image

PREFIX = "/opt/harness"
_PYTHON = "python=3.12"
_SHARED_BY_TASKS = ("system", "published", "guest")


def with_harness(
    image: Image, packages: Sequence[str], date: datetime.date | None, backend: Backend
) -> Image:
    """Add an interpreter that has `packages`, under `PREFIX`. It is built once for all tasks.

    Its layers lie low, where a Docker engine shares them between images too.
    """
    if not packages:
        return image

    def install(step: Step) -> None:
        python = f"{PREFIX}/bin/python"
        as_of = f"--exclude-newer {commands.end_of(date)}" if date else ""
        # A layer resets its files' times, so bytecode that is checked by time would be stale.
        script = f"""
printf '%s\\n' {shlex.join(packages)} | uv pip install --python {python} {as_of} -r -
{python} -m compileall -qq -f -j0 -x '/tests?/' --invalidation-mode unchecked-hash {PREFIX}/lib || true"""
        step.run("Installing the harness", script, commands.build_env(), "Correct the harness's `packages`.")
        step.mask_logins()

    with builder_on(backend) as builder:
        interpreter = conda_layer(builder, "harness", (_PYTHON,), PREFIX).layer
        tools = conda_layer(builder, "tools", commands.BUILD_TOOLS, TOOLS).layer
        inputs = ("harness", interpreter.digest, network.package_index(), packages, str(date))
        lower = image_of([*base_layers(builder), interpreter, tools])
        installed = builder.build_layer("harness", inputs, lower, install)
    at = 1 + max((at for at, x in enumerate(image.layers) if x.role in _SHARED_BY_TASKS), default=0)
    layers = (*image.layers[:at], interpreter, installed, *image.layers[at:])
    return Image(architecture=image.architecture, layers=layers, env=image.env)
