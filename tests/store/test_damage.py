"""Damage to the store is mended or raised. It never becomes a verdict, and nothing is remembered from it."""

import errno
import fcntl
import json
import os
import random
import shutil
import stat
import threading
from contextlib import contextmanager, suppress

import pytest

import repairgym
from repairgym.harness.prepare import prepare
from repairgym.harness.testing.running import SuiteJob
from repairgym.images.filetree import tree_of
from repairgym.images.steps import Builder, StepRecord
from repairgym.store import programs, scratch as scratch_module
from repairgym.store.home import Store
from repairgym.store.layers import Layer, Member, StoreDamaged
from repairgym.store.scratch import Scratch, remove_tree

from projects import BUGGY, FIX, FIXED, SUBMIT, call, cli, diff
from stores import alter_chunk, as_first_release, chunk_file, mount, unpacked

FILE = stat.S_IFREG | 0o644
MEMBERS = [
    Member("a/file", FILE, b"right" * 5000),
    Member("a/twin", FILE, same_as="a/file"),
    Member("a/link", stat.S_IFLNK, b"file"),
    Member("b/only", FILE, b"right"),
    Member("gone", 0),
]
RECORD = StepRecord(layer=Layer(role="snapshot", digest="0" * 64), packages=("python=3.11",))
KEY = "1" * 64
WRONG = diff({"calc/__init__.py": BUGGY.replace("a - b", "a * b")})


def flip(path, old=b"right", new=b"wrong"):
    """Changes bytes and keeps the size and the time."""
    before, data = path.stat(), path.read_bytes()
    assert old in data
    path.write_bytes(data.replace(old, new))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def relink(path):
    path.unlink()
    path.symlink_to("elsewhere")


def contents(folder):
    return {
        x.relative_to(folder): (x.lstat().st_mode, x.is_file() and x.read_bytes()) for x in folder.rglob("*")
    }


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("REPAIRGYM_HOME", str(tmp_path / "home"))
    return Store.current()


@pytest.fixture
def layer(store):
    return store.add_layer("snapshot", MEMBERS)


def test_a_damaged_record_is_absent_or_unchanged(store):
    store.put("steps", KEY, RECORD)
    whole, chance = (file := store.record_file("steps", KEY)).read_bytes(), random.Random(0)
    for at in range(len(whole)):
        flipped = whole[:at] + bytes([whole[at] ^ 1 << chance.randrange(8)]) + whole[at + 1 :]
        for damaged in (flipped, whole[:at]):
            file.write_bytes(damaged)
            assert store.get("steps", KEY, StepRecord) in (None, RECORD), damaged
    store.record_file("steps", "2" * 64).write_bytes(whole)
    assert store.get("steps", "2" * 64, StepRecord) is None


@pytest.mark.parametrize("damage", [flip, lambda path: os.truncate(path, 2000), os.unlink])
def test_a_tar_file_that_is_damaged_after_it_was_indexed_gives_no_bytes(store, layer, damage):
    as_first_release(store, layer)
    file = tree_of(store, [layer]).file("/b/only")
    assert file.read() == b"right"
    damage(store.layer_file(layer))
    with pytest.raises(StoreDamaged, match="Try again"):
        file.read()
    assert not store.layer_file(layer).exists()
    store.add_layer("snapshot", MEMBERS)
    assert tree_of(store, [layer]).file("/b/only").read() == b"right"


@pytest.mark.parametrize("damage", [alter_chunk, flip, lambda path: os.truncate(path, 0), os.unlink])
def test_a_damaged_chunk_gives_no_bytes_and_building_one_layer_mends_all(store, layer, damage):
    other, file = store.add_layer("snapshot", MEMBERS[3:]), tree_of(store, [layer]).file("/b/only")
    damage(chunk_file(store, layer, "b/only"))
    with pytest.raises(StoreDamaged, match="Try again"):
        file.read()
    assert not store.has_layers([layer])
    store.add_layer("snapshot", MEMBERS)
    assert file.read() == tree_of(store, [other]).file("/b/only").read() == b"right"


def test_a_damaged_manifest_is_noticed_or_unchanged(store, layer):
    whole, members = store.layer_file(layer).read_bytes(), store.members(layer)
    for at in range(len(whole)):
        for damaged in (whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :], whole[:at]):
            store.layer_file(layer).write_bytes(damaged)
            with suppress(StoreDamaged):
                assert store.members(layer) == members


def test_a_damaged_layer_in_a_read_only_store_is_the_machines_fault(store, layer, monkeypatch):
    def refuse(*_):
        raise OSError(30, "Read-only file system")

    alter_chunk(chunk_file(store, layer, "b/only"))
    monkeypatch.setattr(type(store.root), "unlink", refuse)
    with pytest.raises(repairgym.SetupError, match=r"is damaged.*where the store is writable"):
        store.verify(layer)


UNPACKED_DAMAGE = {
    "flipped": lambda top: flip(top / "b/only"),
    "truncated": lambda top: os.truncate(top / "a/file", 5),
    "deleted": lambda top: (top / "b/only").unlink(),
    "whiteout deleted": lambda top: (top / "gone").unlink(),
    "added": lambda top: (top / "b/conftest.py").touch(),
    "mode": lambda top: (top / "b/only").chmod(0o755),
    "link": lambda top: relink(top / "a/link"),
    "all deleted": remove_tree,
}


@pytest.mark.parametrize("damage", UNPACKED_DAMAGE)
@pytest.mark.parametrize("when", ["mounted", "watched", "between processes", "before it had a seal"])
def test_a_damaged_unpacked_layer_is_restored(store, layer, damage, when):
    mounted = mount(store, layer)
    whole = contents(top := mounted.folders[0])
    for _ in range(5 if when == "watched" else 1):
        mounted.check()
    UNPACKED_DAMAGE[damage](top)
    if when in ("mounted", "watched"):
        with pytest.raises(StoreDamaged, match="changed under a sandbox"):
            mounted.check()
    else:
        if when == "before it had a seal":
            remove_tree(Scratch.current().root / "seals")
        unpacked(store, layer, Scratch(Scratch.current().root))
    assert contents(top) == whole
    assert not mounted.are_current
    with pytest.raises(StoreDamaged):  # Whoever restored it, this sandbox has seen the damaged copy.
        mounted.check()
    mount(store, layer).check()


@pytest.mark.parametrize("event", ["a day", "a reboot"])
def test_decay_that_changes_no_time_is_found_and_results_are_forgotten(store, layer, monkeypatch, event):
    mounted, seal = mount(store, layer), Scratch.current().root / "seals" / layer.digest
    store.put("results/image/runs", KEY, RECORD)

    def let_it_pass():
        if event == "a day":
            os.utime(seal, (0, seal.stat().st_mtime - 86_401))
        else:
            seal.write_text(f"{seal.read_text().split()[0]} another-boot")

    let_it_pass()
    mount(store, layer)
    mounted.check()  # A sound copy stays in place.
    assert store.keys("results/image/runs")
    flip(file := mounted.folders[0] / "b/only")
    monkeypatch.setattr(scratch_module, "_seal_of", lambda _: mounted.seals[layer])
    let_it_pass()
    mount(store, layer)
    assert (file.read_bytes(), store.keys("results/image/runs")) == (b"right", [])


def test_one_layer_unpacks_while_another_is_being_unpacked(store, layer, monkeypatch):
    other, real, free = store.add_layer("snapshot", MEMBERS[3:]), scratch_module.unpack, []

    def unpack(members, target):
        if members[0].path == "a":
            with (Scratch.current().root / "locks/layers").open() as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            free.append(unpacked(store, other))
        real(members, target)

    monkeypatch.setattr(scratch_module, "unpack", unpack)
    threads = [threading.Thread(target=unpacked, args=(store, layer)) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [(folder / "b/only").read_bytes() for folder in free] == [b"right"]


def test_a_damaged_program_is_fetched_again(store, tmp_path, monkeypatch):
    fetched = []

    @contextmanager
    def installed(specs, _):
        (program := tmp_path / "prefix/bin/tool").parent.mkdir(parents=True, exist_ok=True)
        program.write_text("#!/bin/sh\necho right 1.0\n")
        program.chmod(0o755)
        fetched.append(specs)
        yield tmp_path / "prefix", ()

    def fetch():
        program = store.root / programs.fetch_program("tool", "tool", "tool")
        assert b"right" in program.read_bytes()
        return program

    monkeypatch.setattr(programs, "installed", installed)
    for count, damage in enumerate((flip, os.unlink), 2):
        damage(fetch())
        assert (fetch(), len(fetched))[1] == count
    (store.root / "programs/tool/repairgym-digest").unlink()  # As the first release left it.
    os.truncate(fetch(), 0)
    assert (fetch(), len(fetched))[1] == 4


def test_doctor_verifies_the_whole_store(store, layer, monkeypatch):
    def verified():
        [check] = [x for x in repairgym.doctor(verify=True) if x.name == "contents"]
        return check.ok, check.detail

    for part in ("_native", "_docker", "_base_image", "_skopeo", "_ripgrep"):
        monkeypatch.setattr(f"repairgym.diagnosis.{part}", str)
    other, top = (
        store.add_layer("snapshot", [Member("own", FILE, b"rightly")]),
        mount(store, layer).folders[0],
    )
    store.put("results/image/runs", KEY, RECORD)
    store.put("steps", KEY, RECORD)
    store.record_file("steps", "2" * 64).write_text(json.dumps(RECORD.model_dump()))
    assert verified() == (True, "All 6 layers, records and programs are sound.")
    alter_chunk(chunk_file(store, other, "own"))
    flip(top / "b/only")
    flip(store.record_file("results/image/runs", KEY), b"3.11", b"3.12")
    (store.root / "programs/skopeo/bin").mkdir(parents=True)
    is_sound, detail = verified()
    assert not is_sound
    assert all(f"1 {kind}" in detail for kind in ("layers", "unpacked layers", "records", "programs"))
    assert (top / "b/only").read_bytes() == b"right"
    assert verified() == (True, "All 4 layers, records and programs are sound.")


@pytest.mark.thorough
def test_the_doctor_command_fails_once_on_damage(own_store, monkeypatch):
    monkeypatch.delenv("REPAIRGYM_SCRATCH")
    (own_store / f"images/{KEY}.json").write_text('{"cut')
    assert "1 records" in " ".join(cli("doctor", "--verify", status=1).stdout.split())
    cli("doctor", "--verify")


@pytest.fixture(scope="module")
def own_scratch(tmp_path_factory):
    yield (folder := tmp_path_factory.mktemp("scratch"))
    for layers in folder.glob("*/layers"):
        shutil.rmtree(layers)


@pytest.fixture
def source(own_store, own_scratch, toy_task, monkeypatch):
    """The toy task's source file, unpacked in a scratch space that only these tests use."""
    monkeypatch.setenv("REPAIRGYM_SCRATCH", str(own_scratch))
    snapshot = prepare(toy_task).image.layers[-1]
    return unpacked(Store.current(), snapshot) / "testbed/calc/__init__.py"


def source_chunk(task):
    return chunk_file(Store.current(), prepare(task).image.layers[-1], "testbed/calc/__init__.py")


def test_a_reset_builds_a_snapshot_again_that_proves_damaged_as_it_is_unpacked(toy_task, source, make_env):
    remove_tree(source.parents[2])
    (Scratch.current().root / "seals" / source.parents[2].name).unlink()
    alter_chunk(source_chunk(toy_task), b"a - b", b"a + b")
    assert make_env().step(call("bash", command="cat calc/__init__.py"))[0] == BUGGY


def test_damage_during_a_test_run_decides_nothing(toy_task, source, monkeypatch):
    waiting, real = [True], SuiteJob.before_tests

    def before_tests(job, sandbox):
        if waiting and waiting.pop():
            flip(source, b"a - b", b"a + b")
        return real(job, sandbox)

    monkeypatch.setattr(SuiteJob, "before_tests", before_tests)
    outcomes = [repairgym.grade(toy_task, diff({"README.md": "Fixed.\n"})).outcome for _ in range(2)]
    assert (outcomes, waiting, source.read_text()) == (["unresolved"] * 2, [], BUGGY)


def test_an_episode_on_damaged_files_has_no_reward_and_the_next_is_sound(make_env, source):
    env = make_env()
    env.reset()  # From now on there are spare sandboxes, which mount the copy that is about to be damaged.
    flip(source, b"count += 1", b"count += 2")
    env.step(FIX)
    with pytest.raises(repairgym.SandboxError, match="changed under a sandbox"):
        env.step(SUBMIT)
    env.reset()
    env.step(FIX)
    assert env.step(SUBMIT)[1] == 1.0


def test_no_layer_is_built_on_damaged_files(toy_image, source):
    builder = Builder(Store.current(), repairgym.get_backend("native"))
    steps = Store.current().keys("steps")
    with pytest.raises(StoreDamaged):
        builder.build_layer("snapshot", "inputs", toy_image, lambda _: flip(source, b"a - b", b"a + b"))
    assert Store.current().keys("steps") == steps


def test_a_damaged_snapshot_is_built_again_and_damaged_results_are_run_again(toy_task, source):
    assert repairgym.grade(toy_task, WRONG).outcome == "unresolved"
    for file in Store.current().root.glob("results/*/runs/*.json"):
        file.write_bytes(file.read_bytes().replace(b'"failed"', b'"passed"', 1))
    assert repairgym.grade(toy_task, WRONG).outcome == "unresolved"
    alter_chunk(source_chunk(toy_task), b"a - b", b"a / b")
    assert repairgym.grade(toy_task, diff({"calc/__init__.py": FIXED})).resolved


@pytest.mark.parametrize(("most_watches", "walks"), [(100, 0), (2, 4)])
def test_a_much_used_layer_is_not_walked_again_while_it_can_be_watched(
    store, layer, monkeypatch, most_watches, walks
):
    monkeypatch.setattr(scratch_module, "_MOST_WATCHES", most_watches)
    mounted, walked, seal_of = mount(store, layer), [], scratch_module._seal_of
    for _ in range(3):
        mounted.check()
    monkeypatch.setattr(scratch_module, "_seal_of", lambda x: walked.append(x) or seal_of(x))
    for _ in range(4):
        mounted.check()
    assert len(walked) == walks


def test_a_spent_quota_gives_no_verdict(toy_task, monkeypatch):
    prepare(toy_task)

    def refuse(*_):
        raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))

    monkeypatch.setattr(os, "posix_fallocate", refuse)
    with pytest.raises(repairgym.SetupError, match="quota"):
        repairgym.grade(toy_task, WRONG, backend="native", cache=False)
