import io
import os
import stat
import tarfile

import pytest

from repairgym.errors import BuildError, SetupError
from repairgym.store.home import Store
from repairgym.store.layers import Member, unpack
from repairgym.store.scratch import Scratch, remove_tree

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


@pytest.mark.parametrize("name", ["../escaped", "{outside}/escaped", "link/escaped", "link", ".wh..."])
def test_a_layer_cannot_write_outside_its_folder(tmp_path, name):
    outside = tmp_path / "outside"
    outside.mkdir()
    with tarfile.open(tmp_path / "layer.tar", "w") as tar:
        link = tarfile.TarInfo("link")
        link.type, link.linkname = tarfile.SYMTYPE, str(outside / "escaped" if name == "link" else outside)
        tar.addfile(link)
        tar.addfile(tarfile.TarInfo(name.format(outside=outside)), io.BytesIO())
    with pytest.raises((BuildError, FileExistsError)):
        unpack(tmp_path / "layer.tar", tmp_path / "target")
    assert not list(tmp_path.glob("**/escaped"))


def test_a_write_that_fails_leaves_no_half_layer(tmp_path):
    def members():
        yield Member("first", FILE, b"data")
        raise OSError(28, "No space left on device")

    with pytest.raises(SetupError, match=r"No space left on device\. Free some space"):
        Store(tmp_path).add_layer("snapshot", members())
    assert not list(tmp_path.glob("layers/*"))


def test_a_damaged_layer_is_noticed(tmp_path):
    store = Store(tmp_path / "store")
    layer = store.add_layer("snapshot", [Member("file", FILE, b"right")])
    store.layer_file(layer).write_bytes(store.layer_file(layer).read_bytes().replace(b"right", b"wrong"))
    with pytest.raises(SetupError, match="is damaged"):
        Scratch(tmp_path / "scratch").unpacked(store, layer)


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
