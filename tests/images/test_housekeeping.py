import json
import os
import subprocess
import sys

import pytest

import repairgym
from repairgym.harness.prepare import prepare
from repairgym.images.built import BuiltImage
from repairgym.store.disk import locked
from repairgym.store.home import Store
from repairgym.store.layers import Image, Member

from projects import cli
from stores import as_first_release


@pytest.fixture(autouse=True)
def own_scratch(own_store, monkeypatch):
    monkeypatch.delenv("REPAIRGYM_SCRATCH")


def du(*paths):
    listed = subprocess.run(
        ["du", "-slcB1", "--files0-from=-"],
        input="\0".join(map(str, paths)),
        capture_output=True,
        text=True,
        check=True,
    ).stdout
    return int(listed.splitlines()[-1].split()[0])


def test_the_listing_agrees_with_du(toy_task, own_store):
    repairgym.grade(toy_task, toy_task.patch, backend="native")
    listing = json.loads(cli("images", "list", "--json").stdout)
    assert listing["total_bytes"] == du(own_store, own_store.parent / "scratch/v1/layers")
    [image] = listing["images"]
    layers = [
        path
        for x in prepare(toy_task).image.layers
        for path in own_store.parent.glob(f"**/layers/{x.digest}*")
    ]
    store = Store.current()
    chunks = {store.contents.file(x) for layer in prepare(toy_task).image.layers for x in store.chunks(layer)}
    assert (image["own_bytes"], image["shared_bytes"]) == (du(*layers, *chunks), 0)
    assert "pytest==7.2.2" in image["recipe"]["dependencies"]


def test_pruning_removes_unused_layers_and_nothing_else(toy_task, own_store):
    unused = Store.current().add_layer("snapshot", [Member("big", 0o100644, os.urandom(100_000))])
    (own_store / "layers/notes.tar").write_text("Someone else's file.")
    abandoned = own_store / f"partial/.{'0' * 16}.partial"
    abandoned.touch()
    kept, orphaned = (own_store / "results" / name for name in (prepare(toy_task).image.id, "0" * 64))
    for folder in (kept, orphaned):
        (folder / "runs").mkdir(parents=True)
    assert repairgym.prune_images() > 100_000
    assert (kept.exists(), orphaned.exists(), abandoned.exists()) == (True, False, False)
    assert not Store.current().layer_file(unused).exists()
    assert (own_store / "layers/notes.tar").exists()
    assert repairgym.grade(toy_task, toy_task.patch, cache=False).resolved


def test_a_named_image_goes_but_its_layers_stay_while_a_process_uses_them(toy_task, own_store):
    script = "import sys, repairgym as r; t = r.Task.model_validate_json(sys.argv[1]); r.grade(t, t.patch); print(flush=True); input()"
    task = toy_task.model_copy(update={"recipe": repairgym.Recipe(install=())})
    command = [sys.executable, "-c", script, task.model_dump_json()]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as user:
        user.stdout.readline()
        image = prepare(task).image
        get = repairgym.get_backend("docker")
        get.load(image)
        repairgym.prune_images([image.tag])
        assert len(list(own_store.parent.glob(f"**/layers/{image.layers[-1].digest}*"))) == 2
        user.communicate("\n")
    repairgym.prune_images()
    assert not list(own_store.parent.glob(f"**/layers/{image.layers[-1].digest}*"))
    assert not get.client.images(image.tag)
    assert [stored.tag for stored in repairgym.list_images().images] == [prepare(toy_task).image.tag]


def test_pruning_refuses_when_it_cannot_know_what_is_needed(own_store):
    with pytest.raises(repairgym.InputError, match="has no image debian:12"):
        repairgym.prune_images(["debian:12"])
    with (
        locked(Store.current().pruning_lock, shared=True),
        pytest.raises(repairgym.SetupError, match="under way"),
    ):
        repairgym.prune_images()
    (own_store / "images/damaged.json").write_text('{"image": 2}')
    with pytest.raises(repairgym.SetupError, match="is damaged"):
        repairgym.prune_images()


def test_images_that_share_files_own_only_the_rest(tmp_path, monkeypatch):
    def add(name):
        files = [Member("same", 0o100644, same), Member("own", 0o100644, os.urandom(100_000))]
        image = Image(architecture="amd64", layers=(store.add_layer("snapshot", files),), env=())
        store.put("images", name, BuiltImage(image=image, source=name, recipe=repairgym.Recipe()))

    def sizes():
        return [(x.own_bytes // 100_000, x.shared_bytes // 100_000) for x in repairgym.list_images().images]

    monkeypatch.setenv("REPAIRGYM_HOME", str(tmp_path / "empty"))
    store, same = Store.current(), os.urandom(300_000)
    add("first")
    add("second")
    assert sizes() == [(1, 3), (1, 3)]
    assert repairgym.prune_images("first") // 100_000 == 1
    assert sizes() == [(4, 0)]
    store.verify(*store.layers())


def test_a_task_in_the_first_release_s_tar_files_is_graded_before_and_after_they_are_converted(toy_task):
    store, layer = Store.current(), prepare(toy_task).image.layers[-1]
    as_first_release(store, layer)
    assert prepare(toy_task).baseline.layer_files == (store.root / f"layers/{layer.digest}.tar",)
    assert repairgym.grade(toy_task, toy_task.patch, backend="native", cache=False).resolved
    repairgym.prune_images()
    assert store.layer_file(layer).suffix == ".tar", "A running process has used it."
    store.convert(layer)  # As a prune on another machine would, which does not see this process.
    assert repairgym.grade(toy_task, toy_task.patch, backend="native", cache=False).resolved
