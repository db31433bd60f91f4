"""Every load here is bounded, so a limit that fails to hold cannot harm the machine."""

from contextlib import closing

import pytest

from repairgym.errors import InputError
from repairgym.sandbox.backends import get_backend
from repairgym.sandbox.native import Cgroups
from repairgym.sandbox.protocol import Limits, SandboxCrashed
from repairgym.store.scratch import Scratch

from projects import shell

LIMITS = Limits(memory_mb=128, processes=24, disk_mb=16)
HOG = "python -c 'import time; held = b\"x\" * ({} << 20); time.sleep(20)'"
LOADS = {
    "one large process": ("memory", HOG.format(600)),
    "many small processes": ("memory", f"for n in 1 2 3 4 5 6; do {HOG.format(60)} & done; wait"),
    "processes": ("processes", "for n in $(seq 100); do sleep 20 & done; wait"),
    "threads": (
        "processes",
        "python -c 'import threading, time\nfor _ in range(100): threading.Timer(20, int).start()'",
    ),
    "one large file": ("disk", "head -c 200M /dev/zero > /tmp/big"),
    "many files": ("disk", "for n in $(seq 100); do head -c 2M /dev/zero > /tmp/big$n; done; sleep 20"),
}


@pytest.fixture(params=["native", "native without cgroups", "docker"])
def limited(request, toy_image, monkeypatch):
    if request.param == "native without cgroups":
        monkeypatch.setattr(Cgroups, "take", lambda *_: None)
    with closing(get_backend(request.param.split()[0]).start(toy_image, LIMITS)) as sandbox:
        yield sandbox


@pytest.mark.parametrize(("limit", "command"), LOADS.values(), ids=LOADS)
def test_a_runaway_is_stopped_and_harms_no_other_sandbox(limited, native_sandbox, limit, command):
    shell(native_sandbox, "sleep 1000 &")
    assert limited.run(command, timeout=60).stopped_by == limit
    assert shell(limited, "rm -f /tmp/big*; pgrep -c 'sleep|python'; true") == "0\n"
    assert shell(limited, "echo fine > file; cat file") == "fine\n"
    assert shell(native_sandbox, "pgrep -c sleep") == "1\n"


def test_a_file_past_the_limit_is_named_though_others_free_space_meanwhile(toy_image):
    with Scratch.current().temporary_folder() as folder:
        (folder / "other").write_bytes(bytes(64 << 20))
        with closing(get_backend("native").start(toy_image, LIMITS)) as sandbox:
            (folder / "other").unlink()
            assert sandbox.run("head -c 200M /dev/zero > /tmp/big", timeout=60).stopped_by == "disk"


def test_nothing_more_is_written_while_over_the_disk_limit(limited):
    limited.run("head -c 200M /dev/zero > /tmp/big", timeout=60)
    limited.run("head -c 10M /dev/zero > /tmp/more", timeout=60)
    assert shell(limited, "stat -c %s /tmp/more") == "0\n"


def test_a_runaway_in_the_background_is_stopped_too(limited):
    shell(limited, f"(sleep 0.2; {HOG.format(300)}; touch survived) &")
    for _ in range(100):
        limited.run("sleep 0.1", timeout=10)
        if limited.run("pgrep 'sleep|python'", timeout=10).exit_code == 1:
            return
    pytest.fail("The background job was never stopped.")


def test_going_far_past_the_disk_limit_costs_the_sandbox(limited):
    with pytest.raises(SandboxCrashed, match="disk limit"):
        # Sparse, so that they take no real room; a snapshot would hold them in full.
        limited.run("truncate -s 16M $(seq -f /tmp/%g 200); sleep 20", timeout=60)


def test_a_limit_that_nothing_could_run_under_is_refused():
    with pytest.raises(InputError, match=r"memory_mb is 1\. Give a whole number from 128"):
        Limits(memory_mb=1)
