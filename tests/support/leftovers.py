"""Killing a sandbox of the test's own, and finding what a process has left on the machine."""

import os
import signal
from contextlib import suppress
from pathlib import Path

from repairgym import get_backend
from repairgym.sandbox.docker import LABEL


def processes_with(text):
    found = []
    for file in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            found += [int(file.parent.name)] * (text.encode() in file.read_bytes())
    return found


def containers_of(owned):
    """`owned` is the scratch folder of the process that started them."""
    return get_backend("docker").client.containers(all=True, filters={"label": f"{LABEL}={owned}"})


def left_by(owned):
    mounts = [line for line in Path("/proc/mounts").read_text().splitlines() if str(owned) in line]
    return processes_with(str(owned)) + containers_of(owned) + mounts


def kill_from_outside(sandbox):
    channel = sandbox._channel
    if hasattr(channel, "_process"):
        os.killpg(channel._process.pid, signal.SIGKILL)
    else:
        get_backend("docker").client.kill(channel._id)
