"""Long runs: whether anything grows over thousands of resets, and whether a deep chain of forks holds."""

import os
import subprocess
import time
from contextlib import closing
from pathlib import Path

from benchmarks import speed, workload
from benchmarks.contenders import Ours
from benchmarks.scale import kilobytes
from repairgym import get_backend
from repairgym.sandbox.docker import LABEL
from repairgym.store.home import home_folder
from repairgym.store.scratch import Scratch

RESETS, DEPTH = 5000, 1000


def _footprint():
    time.sleep(3)  # Lets the spares start and the old sandboxes go.
    ours = f"{LABEL}={Scratch.current().owned}"
    return {
        "memory_mb": kilobytes("/proc/self/status", "VmRSS") * 1024 / 1e6,
        "kernel_mb": kilobytes("/proc/meminfo", "SUnreclaim") * 1024 / 1e6,
        "descriptors": len(os.listdir("/proc/self/fd")),
        "mounts": len(Path("/proc/mounts").read_text().splitlines()),
        "disk_mb": int(subprocess.check_output(["du", "-sB1", home_folder()]).split()[0]) / 1e6,
        "containers": len(get_backend("docker").client.containers(all=True, filters={"label": ours})),
    }


def _resets(task, backend):
    footprints = {}
    with closing(Ours(task, backend)) as contender:
        for done in range(1, RESETS + 1):
            speed.first_command(contender)
            contender.step(*workload.EDITS[0])
            if done in (100, RESETS // 2, RESETS):
                footprints[f"after_{done}"] = _footprint()
    return footprints


def _chain(task, backend):
    contender = Ours(task, backend)
    contender.reset()
    seconds = []
    for depth in range(DEPTH):
        contender.step("bash", {"command": f"echo {depth} >> chain; rm -f at-*; touch at-{depth}"})
        started, parent = time.perf_counter(), contender.env
        contender.env = parent.unwrapped.fork()
        parent.close()
        seconds.append(time.perf_counter() - started)
    with closing(contender):
        seen = contender.step("bash", {"command": f"seq 0 {DEPTH - 1} | cmp - chain; ls at-*"})
    assert seen == f"at-{DEPTH - 1}\n"
    return {"depth": DEPTH, "first_100_ms": sum(seconds[:100]) * 10, "last_100_ms": sum(seconds[-100:]) * 10}


def native_resets(task):
    return _resets(task, "native")


def native_chain(task):
    return _chain(task, "native")


def docker_resets(task):
    return _resets(task, "docker")


def docker_chain(task):
    return _chain(task, "docker")


MEASURES = (native_resets, native_chain, docker_resets, docker_chain)
