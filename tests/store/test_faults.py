"""The store and the scratch space on a full disk, under SIGKILL, and beside a prune."""

import errno
import fcntl
import os
import signal
import stat
import subprocess
import sys
import traceback
from itertools import count
from pathlib import Path

import pytest

import repairgym
from repairgym.harness.prepare import prepare
from repairgym.images import built as housekeeping, git
from repairgym.images.built import BuiltImage
from repairgym.sandbox.native import find_bubblewrap
from repairgym.store.disk import partial_file
from repairgym.store.home import Store
from repairgym.store.layers import Image, Member
from repairgym.store.scratch import Scratch, remove_tree

from projects import FIX, SUBMIT
from stores import as_first_release, mount, unpacked

FILES = {"a/one": b"1" * 20_000, "a/b/two": b"2"}
_CHANGES = {"open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.chmod", "os.utime", "fcntl.flock"}


def build_and_unpack(scratch):
    store = Store.current()

    def make():
        members = [Member(path, stat.S_IFREG | 0o644, data) for path, data in FILES.items()]
        image = Image(architecture="amd64", layers=(store.add_layer("snapshot", members),), env=())
        return BuiltImage(image=image, source="source", recipe=repairgym.Recipe())

    built = store.once("images", "key", BuiltImage, make, lambda built: built.stored_layers)
    store.put(f"results/{built.image.id}/runs", "key", built)
    folder = unpacked(store, built.image.layers[0], scratch)
    if scratch.trimming:
        scratch.trimming.join()
    return {str(x.relative_to(folder)): x.read_bytes() for x in folder.rglob("*") if x.is_file()}


def in_a_child(work, killed_at=0):
    """Whether it finished. It is killed just before that change to a file, if it gets so far."""
    if not (child := os.fork()):
        changes = count(1)

        def kill(event, _):
            if event in _CHANGES and next(changes) == killed_at:
                os.kill(os.getpid(), signal.SIGKILL)

        try:
            sys.addaudithook(kill)
            work()
            os._exit(0)
        finally:
            traceback.print_exc()
            os._exit(1)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code in (0, -signal.SIGKILL)
    return code == 0


def files_in(home, scratch):
    """Without the empty locks, and what a living process owns."""
    files = (x for x in home.rglob("*") if x.is_file() and not x.is_relative_to(scratch.owned))
    return {x.relative_to(home) for x in files if x.parent.name != "locks"}


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("job", ["build", "prune", "conversion"])
def test_a_kill_at_any_point_leaves_nothing_that_is_trusted_or_stays(tmp_path, monkeypatch, job):
    monkeypatch.setenv("REPAIRGYM_HOME", str(home := tmp_path / "home"))
    monkeypatch.setattr(housekeeping, "_prune_engine", lambda _: None)

    def build():
        build_and_unpack(Scratch.current())

    def prune():
        repairgym.prune_images([image.source for image in repairgym.list_images().images])

    def build_as_first_release():
        build()
        as_first_release(Store.current(), *Store.current().layers())

    def recover():
        scratch = Scratch.current()
        if job == "conversion":  # Nothing is built here, so the image must have come through whole.
            [layer] = Store.current().get("images", "key", BuiltImage).image.layers
            assert {x.path: x.read() for x in Store.current().members(layer) if x.data} == FILES
            repairgym.prune_images()
            assert Store.current().layer_file(layer).suffix == ".zst"
        if job == "prune" and point % 2:
            prune()
            assert files_in(home, scratch) == set()
        assert build_and_unpack(scratch) == FILES
        assert len(files_in(home, scratch)) == 4 + 2 * len(FILES), (
            "An image, a layer, its seal, a result, and the files both stored and unpacked."
        )

    for point in count(1):
        remove_tree(home)
        assert job == "build" or in_a_child(build if job == "prune" else build_as_first_release)
        finished = in_a_child(
            {"build": build, "prune": prune, "conversion": repairgym.prune_images}[job], killed_at=point
        )
        assert in_a_child(recover)
        if finished:
            break
    assert point > 30


def test_a_writer_removes_abandoned_files_but_not_a_living_writers(tmp_path):
    (tmp_path / f".{'0' * 16}.partial").touch()
    with partial_file(tmp_path) as first, partial_file(tmp_path) as second:
        assert set(tmp_path.iterdir()) == {first, second}
    assert not list(tmp_path.iterdir())


def test_a_lock_that_cannot_be_had_is_the_machines_fault(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)
    with pytest.raises(repairgym.SetupError, match=r"No locks available.*REPAIRGYM_HOME"):
        Store(tmp_path).once("images", "key", BuiltImage, pytest.fail)


def fill_disks(small, task):
    """Runs where `small` is a file system of its own. Gives each kind of write's error."""
    image = prepare(task).image
    mount(Store.current(), *image.layers)
    scratch = Scratch.current()
    scratch.owned = small  # The writable layers go there, and the unpacked ones stay where they are.
    backend = repairgym.get_backend("native")

    def in_sandbox(work):
        sandbox = backend.start(image, repairgym.Limits())
        try:
            work(sandbox)
        finally:
            sandbox.close()

    def run(command):
        return lambda: in_sandbox(lambda sandbox: sandbox.run(command, timeout=120))

    def clone():
        (small / "filler").write_bytes(bytes(os.statvfs(small).f_bavail * os.statvfs(small).f_frsize))
        git.read_commit(f"file://{task.source}", task.base_commit)

    large, store = os.urandom(5 << 20), Store(small / "store")
    record = BuiltImage(image=image, source="x" * len(large), recipe=repairgym.Recipe())
    writes = {
        "layer": lambda: store.add_layer("snapshot", [Member("large", stat.S_IFREG, large)]),
        "record": lambda: store.put("images", "key", record),
        "unpacking": lambda: unpacked(Store.current(), image.layers[0], Scratch(small / "scratch")),
        "command": run("head -c 5M /dev/zero > large"),
        "command that tidies up": run("head -c 5M /dev/zero > large; sleep 1; rm large"),
        "write": lambda: in_sandbox(lambda sandbox: sandbox.write("large", large)),
        "restore": lambda: in_sandbox(lambda x: x.apply([repairgym.Entry("/large", 0o100644, 0, large)])),
        "clone": clone,
    }
    for name, write in writes.items():
        try:
            write()
        except repairgym.RepairGymError as error:
            print(name, type(error).__name__, "Free some space" in str(error), sep=": ")
    print("left:", *(x.name for x in small.rglob("*") if x.is_file() and x.stat().st_size > 1000))


def test_a_full_disk_is_the_machines_fault_at_each_kind_of_write(toy_task, toy_image, tmp_path):
    small = tmp_path / "small"
    disk = [find_bubblewrap(), "--dev-bind", "/", "/", "--size", str(4 << 20), "--tmpfs", small]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [*disk, sys.executable, __file__, small, toy_task.model_dump_json()]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.stdout.splitlines() == [
        *(f"{name}: SetupError: True" for name in ("layer", "record", "unpacking")),
        *(
            f"{name}: SandboxError: True"
            for name in ("command", "command that tidies up", "write", "restore")
        ),
        "clone: SetupError: True",
        "left: filler",
    ], done.stderr


@pytest.mark.parametrize("backend", [pytest.param("native", marks=pytest.mark.thorough), "docker"])
def test_an_episode_ends_well_after_another_process_pruned_its_image(
    own_store, make_env, toy_image, backend, monkeypatch
):
    monkeypatch.delenv("REPAIRGYM_SCRATCH")
    env = make_env(backend)
    # The engine is shared with other tests, which need this image.
    script = "import repairgym.images.built as h, sys; h._prune_engine = len; h.prune_images(sys.argv[1])"
    subprocess.run([sys.executable, "-c", script, toy_image.tag], check=True)
    assert not repairgym.list_images().images
    env.step(FIX)
    assert env.step(SUBMIT)[1] == 1.0


if __name__ == "__main__":
    fill_disks(Path(sys.argv[1]), repairgym.Task.model_validate_json(sys.argv[2]))
