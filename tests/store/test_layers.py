import os
import stat
import tarfile

import pytest
from publishing import entry, tar_of

from repairgym.errors import BuildError
from repairgym.images.built import BuiltImage, withheld_files
from repairgym.sandbox.docker import connect, load_image
from repairgym.store.home import Store
from repairgym.store.layers import Image, Member, StoreDamaged, unpack
from repairgym.store.scratch import Scratch, remove_tree
from repairgym.task import Recipe

FILE, LINK = stat.S_IFREG | 0o644, stat.S_IFLNK


def test_equal_contents_give_one_layer_that_unpacks_exactly(tmp_path):
    members = [
        Member("a/é \udcff" + "n" * 200, FILE | 0o4111, b"\0\1"),
        Member("a/link", LINK, b"/etc"),
        Member("gone", 0),
    ]
    store = Store(tmp_path / "store")
    layer = store.add_layer("snapshot", members)
    assert store.add_layer("snapshot", members) == layer
    assert len(list(store.root.glob("layers/*"))) == 1
    folder = Scratch(tmp_path / "scratch").unpacked(store, layer)
    assert (folder / members[0].path).read_bytes() == b"\0\1"
    assert (folder / members[0].path).stat().st_mode == stat.S_IFREG | 0o755
    assert os.readlink(folder / "a/link") == "/etc"
    assert (folder / "gone").is_char_device()
    assert folder.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize(
    ("name", "kind", "to"),
    [
        ("../outside/new", tarfile.REGTYPE, ""),
        ("{}/new", tarfile.REGTYPE, ""),
        ("folder/new", tarfile.REGTYPE, ""),
        ("file", tarfile.REGTYPE, ""),
        ("folder", tarfile.DIRTYPE, ""),
        ("folder/.wh.canary", tarfile.REGTYPE, ""),
        (".wh...", tarfile.REGTYPE, ""),
        ("twin", tarfile.LNKTYPE, "{}/canary"),
        ("twin", tarfile.LNKTYPE, "folder/canary"),
        ("twin", tarfile.LNKTYPE, "file"),
        ("device", tarfile.BLKTYPE, ""),
    ],
)
def test_a_layer_cannot_write_outside_its_folder(tmp_path, name, kind, to):
    (outside := tmp_path / "outside").mkdir()
    (canary := outside / "canary").write_text("the host's")
    before = outside.stat().st_ctime_ns, canary.stat().st_ctime_ns
    links = (
        entry(x, kind=tarfile.SYMTYPE, to=str(path)) for x, path in (("folder", outside), ("file", canary))
    )
    hostile = entry(name.format(outside), kind=kind, mode=0o777, to=to.format(outside))
    (tmp_path / "layer.tar").write_bytes(tar_of(*links, hostile))
    with pytest.raises(BuildError, match="unsafe path"):
        unpack(tmp_path / "layer.tar", tmp_path / "target")
    assert (outside.stat().st_ctime_ns, canary.stat().st_ctime_ns) == before


@pytest.mark.parametrize("path", ["../a", "/a", "/a/b", "a//b", "a/./b", "link/a", "link", "a\0b", "n" * 256])
def test_what_would_not_unpack_is_not_stored(tmp_path, path):
    """Docker unpacks stored layers by rules of its own, and a build's sandbox may report any path."""
    with pytest.raises(BuildError, match="unsafe path"):
        Store(tmp_path).add_layer("snapshot", [Member("link", LINK, b"elsewhere"), Member(path, FILE)])
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


@pytest.mark.parametrize("reader", ["native", "docker", "grading"])
def test_a_damaged_or_missing_layer_is_noticed(tmp_path, reader):
    store = Store(tmp_path / "store")
    layer = store.add_layer("snapshot", [Member("file", FILE, b"right")])
    image = Image(architecture="amd64", layers=(layer,), env=())
    built = BuiltImage(image=image, source="", recipe=Recipe(), withheld=layer)
    read = {
        "native": lambda: Scratch(tmp_path / "scratch").unpacked(store, layer),
        "docker": lambda: load_image(connect(), store, image),
        "grading": lambda: withheld_files(store, built),
    }[reader]
    store.layer_file(layer).write_bytes(store.layer_file(layer).read_bytes().replace(b"right", b"wrong"))
    with pytest.raises(StoreDamaged, match="was damaged, and is removed"):
        read()
    with pytest.raises(StoreDamaged, match="is missing"):
        read()


def test_a_tree_of_any_depth_and_mode_is_removed_without_following_links(tmp_path, monkeypatch):
    (tmp_path / "kept").mkdir()
    (tmp_path / "kept/file").touch()
    (tmp_path / "tree/shut").mkdir(parents=True)
    (tmp_path / "tree/shut/link").symlink_to(tmp_path / "kept")
    (tmp_path / "tree/shut").chmod(0)
    monkeypatch.chdir(tmp_path / "tree")
    for _ in range(3000):
        os.mkdir("deep")
        os.chdir("deep")
    remove_tree(tmp_path / "tree")
    assert sorted(tmp_path.glob("**/*")) == [tmp_path / "kept", tmp_path / "kept/file"]
