"""Programs that wait on a server end with the process that started them."""

import os
import socket
import subprocess
import sys

import psutil
import pytest

from repairgym.store.processes import run_subprocess, usable_cpus

from projects import eventually, has_ended

DOWNLOADS = {
    "git": "from repairgym.images import git; git.read_files(sys.argv[1], 'main')",
    "mmdebstrap": "from repairgym.images import base; base._apt_proxy = str; list(base.debian_members(['jq']))",
}


@pytest.mark.parametrize(
    ("groups", "files", "wanted"),
    [
        ("0::/job/step", {"job/step/cpu.max": "max 100000"}, 16),
        ("0::/job/step", {"job/step/cpu.max": "max 100000", "job/cpu.max": "250000 100000"}, 3),
        ("0::/seen/only/from/the/host", {"cpu.max": "10000 100000"}, 1),
        ("0::/", {"cpu.max": "6400000 100000"}, 16),
        (
            "3:cpu,cpuacct:/a",
            {"cpu,cpuacct/a/cpu.cfs_quota_us": "4000", "cpu,cpuacct/a/cpu.cfs_period_us": "1000"},
            4,
        ),
        ("3:cpu:/\n2:cpuset:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "1000"}, 16),
    ],
)
def test_usable_cpus_follow_the_affinity_and_the_quota(tmp_path, monkeypatch, groups, files, wanted):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    for path, text in {
        "proc/self/cgroup": groups,
        **{f"sys/fs/cgroup/{x}": y for x, y in files.items()},
    }.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(f"{text}\n")
    assert usable_cpus(tmp_path) == wanted


def test_default_workers_follow_the_affinity():
    script = (
        "import os, threading; from repairgym.runs.threads import run_on_threads as run; "
        "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); os.cpu_count = lambda: 64; "
        "print(max(count for _, count in run(lambda _: threading.active_count(), range(5000), None)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "2\n"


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
