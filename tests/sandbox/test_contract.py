"""What every backend's sandboxes must do."""

import os
import pickle
import stat
import tracemalloc
from collections import Counter
from contextlib import ExitStack, closing

import pytest

from repairgym.errors import SandboxError
from repairgym.sandbox import client
from repairgym.sandbox.backends import get_backend
from repairgym.sandbox.docker import DockerBackend
from repairgym.sandbox.protocol import MAX_FILE_BYTES, Limits, restore_changes, save_changes

from projects import shell

LISTING = (
    "find /testbed /tmp /opt/toolchain/bin -mindepth 1 -printf '%p %y %m %l\\n' | sort; cat note /tmp/note"
)


def test_each_command_gets_a_new_shell_at_the_root_with_no_input_or_terminal(sandbox):
    shell(sandbox, "cd /tmp; export LEFT=over")
    assert shell(sandbox, 'pwd; echo "[$LEFT]"; wc -c; tty; true') == "/testbed\n[]\n0\nnot a tty\n"


def test_exit_codes_and_both_streams_come_back(sandbox):
    result = sandbox.run("echo out; echo err >&2; printf '\\377'; exit 7", timeout=10)
    assert (result.exit_code, result.head, result.stopped_by) == (7, b"out\nerr\n\xff", None)
    assert sandbox.run("kill -9 $$", timeout=10).exit_code == 137


def test_long_output_keeps_its_ends_and_counts_the_rest(sandbox):
    result = sandbox.run("seq 100000", timeout=10, max_output=20)
    whole = "".join(f"{number}\n" for number in range(1, 100001)).encode()
    assert (result.head, result.tail, result.omitted) == (whole[:10], whole[-10:], len(whole) - 20)


def test_bytes_go_in_and_out_exactly(sandbox):
    data = bytes(range(256)) * 8000
    sandbox.write("new folder/é.bin", data)
    assert sandbox.read("/testbed/new folder/é.bin") == data
    shell(sandbox, "chmod 750 new*/*")
    sandbox.write("new folder/é.bin", b"short")
    assert shell(sandbox, "stat -c %a new*/*; cat new*/*") == "750\nshort"


@pytest.mark.parametrize("path", ["absent", "docs", "/dev/zero", "fifo", "huge", "a\0b"])
def test_reading_what_is_no_plain_file_is_an_os_error(native_sandbox, path):
    shell(native_sandbox, f"mkfifo fifo; truncate -s {MAX_FILE_BYTES + 1} huge")
    with pytest.raises(OSError, match=r"."):
        native_sandbox.read(path)
    assert native_sandbox.read("README.md") == b"# calc\n"


def test_a_background_job_lives_on_and_may_print(sandbox):
    shell(sandbox, "(while [ ! -e go ]; do sleep 0.01; done; echo late; touch done) &")
    assert shell(sandbox, "touch go; while [ ! -e done ]; do sleep 0.01; done; echo seen") == "seen\n"


def test_a_timeout_ends_even_daemons_but_not_earlier_jobs(sandbox):
    shell(sandbox, "sleep 1001 &")
    result = sandbox.run("(setsid sleep 1002 &); trap '' TERM; sleep 1003", timeout=0.5)
    assert result.stopped_by == "time"
    assert shell(sandbox, "pgrep -a sleep | cut -d' ' -f3") == "1001\n"


def test_commands_cannot_reach_the_guest(sandbox):
    sandbox.run("for signal in 2 9 15 19; do kill -$signal 1; done; kill -9 -1", timeout=10)
    assert sandbox.run("echo forged > /proc/1/fd/1", timeout=10).exit_code == 1
    assert sandbox.run("head -c 1 /proc/1/environ", timeout=10).exit_code == 1
    assert shell(sandbox, "grep CapEff /proc/self/status") == "CapEff:\t0000000000000000\n"


def test_file_requests_cannot_reach_the_guests_own_files(sandbox):
    shell(sandbox, "ln -s /proc/self/fd through-a-link")
    for path in ("/proc/self/mem", *(f"through-a-link/{fd}" for fd in range(40))):
        with pytest.raises(OSError, match=r"."):
            sandbox.read(path)
        with pytest.raises(OSError, match=r"."):
            sandbox.write(path, b"0")


def test_a_folder_that_the_agent_filled_is_no_failure_of_ours(sandbox):
    sandbox.run("head -c 70M /dev/zero > /dev/shm/big", timeout=30)
    with pytest.raises(OSError, match="full"):
        sandbox.write("/dev/shm/more", bytes(100_000))


def test_the_repository_may_be_deleted(sandbox):
    shell(sandbox, "rm -rf /testbed")
    assert shell(sandbox, "pwd; ls -A") == "/testbed\n"


def test_sandboxes_share_nothing(start_sandbox, backend):
    first, second = start_sandbox(backend), start_sandbox(backend)
    shell(first, "echo changed > README.md; touch /tmp/mine /dev/shm/mine; sleep 1004 &")
    assert (
        shell(second, "cat README.md; ls /tmp /dev/shm; pgrep -c sleep; true")
        == "# calc\n/dev/shm:\n\n/tmp:\n0\n"
    )


def test_host_root_does_not_own_the_native_devices(native_sandbox):
    host = os.stat("/dev/null")
    inode, owner = shell(native_sandbox, "echo x > /dev/null && stat -c '%d:%i %u' /dev/null").split()
    assert owner != "0"
    assert os.geteuid() != 0 or inode != f"{host.st_dev}:{host.st_ino}"


def test_a_closed_sandbox_says_so(sandbox):
    sandbox.close()
    sandbox.close()
    with pytest.raises(SandboxError, match="closed"):
        sandbox.read("README.md")


@pytest.fixture(params=["native", "docker", "docker without its writable layer"])
def any_backend(request):
    if request.param in ("native", "docker"):
        return get_backend(request.param)
    backend = DockerBackend()
    backend.tracks_changes = False
    return backend


def test_changes_can_be_made_again_in_another_sandbox(any_backend, toy_image, native_sandbox):
    with closing(any_backend.start(toy_image, Limits())) as first:
        shell(
            first,
            """set -e
            echo one > note; echo two > /tmp/note; chmod 755 README.md; rm pyproject.toml /opt/toolchain/bin/2to3
            rm -r docs; mkdir -p docs/guide; echo new > docs/guide/other.txt
            mv tests checks; rm -r calc; ln -s nowhere calc; rm .gitignore; mkdir .gitignore
            mkfifo pipe; touch "$(printf 'odd \\377\\n')"; mkdir -p shut/in; echo x > shut/in/f; chmod 0 shut/in/f shut""",
        )
        entries = first.changes()
        native_sandbox.apply(entries)
        assert native_sandbox.run(LISTING, timeout=30) == first.run(LISTING, timeout=30)
        assert shell(native_sandbox, "stat -c %a shut; chmod -R u+rwx shut; cat shut/in/f") == "0\nx\n"
        assert shell(first, "stat -c %y note") == shell(native_sandbox, "stat -c %y note")


def test_only_what_changed_is_reported_even_with_size_and_time_kept(any_backend, toy_image):
    with closing(any_backend.start(toy_image, Limits())) as sandbox:
        shell(sandbox, "cat docs/*.txt; echo '# CALC' > README.md; touch -r pyproject.toml README.md")
        files = [
            (entry.path, entry.data) for entry in sandbox.changes("/testbed") if stat.S_ISREG(entry.mode)
        ]
    assert files == [("/testbed/README.md", b"# CALC\n")]


def test_the_sandboxs_own_name_resolves(sandbox):
    assert (
        shell(sandbox, "python -c 'import socket as s; print(s.gethostbyname(s.gethostname()))'")
        == "127.0.0.1\n"
    )


def test_large_and_sparse_files_are_saved_and_restored_outside_memory(sandbox, start_sandbox, monkeypatch):
    monkeypatch.setattr(client, "_IN_MEMORY_BYTES", 1 << 20)
    script = """set -e; mkdir -p /tmp/shut; cd /tmp/shut; truncate -s 100M hole; seq 3000000 > large
        echo middle | dd of=hole bs=1 seek=50000001 conv=notrunc status=none; split -b 500000 large
        chmod 400 hole; chmod 500 ."""
    shell(sandbox, script)
    other = start_sandbox("native")
    tracemalloc.start()
    try:
        saved = save_changes(sandbox)
        held, saving = tracemalloc.get_traced_memory()
        restore_changes(other, saved)
        restoring = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (held < 2 << 20, saving < 10 << 20, restoring < 40 << 20) == (True, True, True)
    listing = "cd /tmp/shut; stat -c '%n %a %s %y' . *; cksum *"
    assert shell(other, listing) == shell(sandbox, listing)
    [hole] = [x for x in saved if x.path == "/tmp/shut/hole"]
    assert (file := hole.data.extent.file).stat().st_blocks * 512 < 5 << 20
    assert pickle.loads(pickle.dumps(hole)) == hole
    assert [x.data for x in sandbox.changes("/tmp/shut/large")] == [sandbox.read("/tmp/shut/large")]
    del saved, hole
    assert not file.exists()


def test_sandboxes_see_few_cores_and_spread_over_those_allowed(start_sandbox, backend, monkeypatch):
    monkeypatch.setattr(client.Cores, "FEWEST", 1)
    count = "nproc; grep -c ^processor /proc/cpuinfo; python -c 'import os; print(os.cpu_count(), *os.sched_getaffinity(0))'"
    seen = [shell(start_sandbox(backend, processes=100), count).split() for _ in range(2)]
    allowed = os.sched_getaffinity(0)
    assert [x[0] for x in seen] == ["1", "1"]
    assert len({int(x[3]) for x in seen} & allowed) == min(2, len(allowed))
    assert len(allowed) == 1 or [x[1:3] for x in seen] == [["1", "1"]] * 2


def test_cores_are_lent_evenly_and_only_where_there_are_many():
    cores, allowed = client.Cores(), range(8, 72)
    with ExitStack() as stack:
        lent = [stack.enter_context(cores.take(allowed, Limits())) for _ in range(32)]
    assert Counter(core for each in lent for core in each) == dict.fromkeys(allowed, 2)
    with cores.take(allowed, Limits(processes=2048)) as many, cores.take(range(4), Limits()) as unpinned:
        assert (len(many), unpinned) == (16, ())


def test_an_engine_that_cannot_see_our_files_is_found_out(toy_image, monkeypatch):
    backend = DockerBackend()
    create = backend._create
    monkeypatch.setattr(
        backend, "_create", lambda *x: create(*x[:2], {a: b / "absent" for a, b in x[2].items()})
    )
    with closing(backend.start(toy_image, Limits())) as sandbox:
        sandbox.write("note", b"new")
        assert "/testbed/note" in [entry.path for entry in sandbox.changes("/testbed")]
    assert not backend.tracks_changes
