"""Unpacked layers, and the images that sandboxes load into Docker, are caches with a limit."""

import os
import stat
import subprocess
import sys
from contextlib import closing

import pytest

import repairgym
from repairgym.store.home import Store
from repairgym.store.layers import Member
from repairgym.store.scratch import Scratch

from projects import shell
from stores import mount

MEGABYTE = 1_000_000


@pytest.fixture
def layers(tmp_path, monkeypatch):
    """Five layers, and a cache with room for three."""
    monkeypatch.setenv("REPAIRGYM_HOME", str(tmp_path))
    monkeypatch.setenv("REPAIRGYM_CACHE_GB", "0.0035")
    files = (Member("file", stat.S_IFREG | 0o644, bytes([n]) * MEGABYTE) for n in range(5))
    return [Store.current().add_layer("snapshot", [file]) for file in files]


def use(layer):
    mounted = mount(Store.current(), layer)
    Scratch.current().trimming.join()
    for lease in Scratch.current().root.glob(
        "locks/*.lease"
    ):  # Two uses may fall into one tick of the clock.
        os.utime(lease, (0, lease.stat().st_mtime - 10))
    return mounted


def cached(layers):
    return [n for n, layer in enumerate(layers) if Scratch.current().layer_folder(layer).exists()]


def test_the_layers_unused_for_longest_go_and_come_back_on_demand(layers):
    for number in (0, 1, 2, 0, 3):
        use(layers[number])
    assert cached(layers) == [0, 2, 3]
    assert (use(layers[1]).folders[0] / "file").read_bytes() == b"\1" * MEGABYTE
    assert cached(layers) == [0, 1, 3]


def test_a_layer_under_a_sandbox_stays_whichever_process_has_it(layers, monkeypatch):
    monkeypatch.setenv("REPAIRGYM_CACHE_GB", "0")
    script = "from stores import *; s = Store.current(); kept = mount(s, s.layers()[0]); print(flush=True); input()"
    layers.sort(key=lambda layer: layer.digest)
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], env=env, **pipes) as other:
        other.stdout.readline()
        ours = use(layers[1])
        use(layers[2])
        use(layers[3])
        assert cached(layers) == [0, 1, 3]
        ours.check()
        other.communicate(b"\n")
    del ours
    use(layers[4])
    assert cached(layers) == [4]


def test_the_tar_files_for_another_backend_have_the_same_limit(layers):
    def ask(layer):
        return Scratch.current().tar_file(Store.current(), layer)

    files = list(map(ask, layers))
    assert all(file.exists() for file in files), "a backend may be about to read them"
    for age, file in enumerate(files):
        os.utime(file.with_suffix(".size"), (0, age))
    data = files[1].read_bytes()
    ask(layers[0])
    assert [file.exists() for file in files] == [True, False, False, True, True]
    assert ask(layers[1]).read_bytes() == data


@pytest.mark.parametrize("limit", ["5 GB", "-1", "nan"])
def test_a_limit_that_is_no_size_is_refused(layers, monkeypatch, limit):
    monkeypatch.setenv("REPAIRGYM_CACHE_GB", limit)
    with pytest.raises(repairgym.SetupError, match=r"REPAIRGYM_CACHE_GB is .* Give a number"):
        mount(Store.current(), layers[0])


def test_docker_keeps_what_was_built_for_it_and_what_is_running(toy_image, own_store, monkeypatch):
    def start(image):
        return closing(backend.start(image, repairgym.Limits()))

    def in_engine():
        return [n for n, image in enumerate(images) if backend.client.images(image.tag)]

    monkeypatch.delenv("REPAIRGYM_SCRATCH")
    monkeypatch.setenv("REPAIRGYM_CACHE_GB", "0")
    backend, marks = repairgym.get_backend("docker"), [os.urandom(8).hex() for _ in range(4)]
    tops = (Store.current().add_layer("snapshot", [Member("mark", 0o100644, x.encode())]) for x in marks)
    images = [repairgym.Image(**{**dict(toy_image), "layers": (*toy_image.layers, x)}) for x in tops]
    try:
        backend.load(images[0])
        with start(images[1]):
            with start(images[2]):
                pass
            with start(images[3]):
                assert in_engine() == [0, 1, 3]
        with start(images[2]) as sandbox:
            assert (shell(sandbox, "cat /mark"), in_engine()) == (marks[2], [0, 2])
    finally:
        for image in images:
            backend.unload(image.tag)
