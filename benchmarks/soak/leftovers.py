"""What runners have left behind."""

import ctypes
import os
import time
from contextlib import suppress
from pathlib import Path

import psutil

from repairgym.sandbox.docker import LABEL
from repairgym.sandbox.native import Cgroups

_SET_CHILD_SUBREAPER = 36
_SETTLING_TIMEOUT = 120
"""The two agents of a Ray node that was killed take a minute to notice."""
_RUN_FILES = {".lock", "run.json", "run-tasks.jsonl", "episodes.jsonl"}


def adopt_orphans():
    """Whatever a runner starts then stays among this process's descendants, however it detaches itself."""
    if ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise SystemExit("The soak needs Linux, to adopt the processes that a killed runner leaves.")


def reap_orphans(but):
    """Do what init would. `but` are children that someone else waits for."""
    with suppress(ChildProcessError):
        while (
            ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        ) and ended.si_pid not in but:
            os.waitpid(ended.si_pid, 0)


def containers_of(engine, site, **filters):
    found = engine.containers(all=True, filters={"label": LABEL, **filters})
    return [each["Id"] for each in found if Path(each["Labels"][LABEL]).is_relative_to(site.path)]


def living_descendants(but=()):
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if process.pid not in but and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def _cgroups_of(pids):
    prefixes = tuple(f"repairgym-{pid}-" for pid in pids)
    return [folder for folder, _, _ in os.walk("/sys/fs/cgroup") if Path(folder).name.startswith(prefixes)]


def leftovers(site, pids, engine, holder=None, timeout=_SETTLING_TIMEOUT, killed=()):
    """By kind. `pids` are of the runners and workers, and `holder` keeps a small disk mounted.

    The cgroups of those that were `killed` go at the first start after their sandboxes have ended. A paused
    sandbox or a Ray worker can outlast the last runner, so one more start follows for them.
    """

    def running():
        return {
            "processes": living_descendants(but=[holder]),
            "containers": containers_of(engine, site) if engine else [],
        }

    deadline = time.monotonic() + timeout
    while any((left := running()).values()) and time.monotonic() < deadline:
        time.sleep(0.2)
    cgroups = _cgroups_of(set(pids) - set(killed))
    Cgroups()
    mounts = Path(f"/proc/{holder or 'self'}/mounts").read_text().splitlines()
    in_runs = [path for path in site.outside.glob("runs/*/*") if path.name not in _RUN_FILES]
    left |= {
        "mounts": [line for line in mounts if f"{site.path}/" in line],
        "cgroups": cgroups + _cgroups_of(killed),
        "scratch": site.outside.glob("scratch/*/processes/*"),
        "temporary files": [*site.outside.glob("tmp/*"), *site.outside.glob("home/**/*.partial"), *in_runs],
    }
    return {kind: sorted(map(str, found)) for kind, found in left.items()}
