"""A small disk that can be filled: a tmpfs in a mount namespace of its own, which ends with its processes."""

import os
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

from benchmarks.soak.site import Site


@contextmanager
def small_disk(folder, size):
    folder.mkdir()
    is_root = os.geteuid() == 0
    command = ["unshare", "--mount", *([] if is_root else ["--map-root-user"]), "sh", "-c"]
    command += [f'mount -t tmpfs -o size={size} soak "$0" && echo && exec cat', folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            raise SystemExit(
                "The full-disk phase cannot mount a tmpfs. It needs util-linux, Linux 6.6 or later, and "
                "root or user namespaces. Leave it out with --only."
            )
        user = () if is_root else ("--user", "--preserve-credentials")
        entering = ("nsenter", f"--target={holder.pid}", "--mount", *user)
        yield Site(folder, Path(f"/proc/{holder.pid}/root{folder}"), entering), holder.pid


def fill(site, leave):
    """Take all the free space but `leave` bytes."""
    status = os.statvfs(site.outside)
    with open(site.outside / "ballast", "ab") as ballast, suppress(OSError):  # A runner took some first.
        if (room := status.f_bavail * status.f_frsize - leave) > 0:
            os.posix_fallocate(ballast.fileno(), ballast.tell(), room)


def free(site):
    (site.outside / "ballast").unlink()
