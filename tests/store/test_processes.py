"""Programs that wait on a server end with the process that started them."""

import os
import socket
import subprocess
import sys

import psutil
import pytest

from repairgym.store.processes import run_subprocess

from projects import eventually, has_ended

DOWNLOADS = {
    "git": "from repairgym.images import git; git.read_files(sys.argv[1], 'main')",
    "mmdebstrap": "from repairgym.images import base; base._apt_proxy = str; list(base.debian_members(['jq']))",
}


def test_a_program_gives_its_status_and_output_and_has_no_input_and_no_child(tmp_path):
    script = (
        "read children < /proc/$$/task/$$/children; echo $PWD $NAME $children; cat; echo said >&2; exit 3"
    )
    done = run_subprocess(["sh", "-c", script], tmp_path, {"NAME": "value"})
    assert (done.returncode, done.stdout, done.stderr) == (3, f"{tmp_path} value\n".encode(), b"said\n")


@pytest.mark.parametrize("program", ["git", pytest.param("mmdebstrap", marks=pytest.mark.thorough)])
def test_a_killed_build_leaves_no_download_running(program):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(120)
        url = f"http://127.0.0.1:{silent.getsockname()[1]}/repository"
        env = os.environ | {"REPAIRGYM_DEBIAN_MIRROR": url, "no_proxy": "127.0.0.1"}
        with subprocess.Popen(
            [sys.executable, "-c", f"import sys; {DOWNLOADS[program]}", url], env=env
        ) as build:
            try:
                connection, _ = silent.accept()
                started = psutil.Process(build.pid).children(recursive=True)
            finally:
                build.kill()
        with connection:
            assert len(started) > 1, "The program has helpers of its own."
            eventually(lambda: all(map(has_ended, started)), seconds=20)
