import hashlib
import io
import os
import random
import stat
import tarfile
import zlib
from itertools import pairwise

import pytest
from publishing import entry, tar_of

from repairgym.errors import BuildError
from repairgym.images.built import BuiltImage, withheld_files
from repairgym.sandbox.docker import connect, load_image
from repairgym.store.contents import LARGEST_CHUNK, chunks_of
from repairgym.store.home import Store
from repairgym.store.layers import Image, Member, StoreDamaged, members_in, tar_size, unpack
from repairgym.store.scratch import Scratch, remove_tree
from repairgym.task import Recipe

from stores import alter_chunk, as_first_release, chunk_file, tar_of_layer, unpacked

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
    folder = unpacked(store, layer, Scratch(tmp_path / "scratch"))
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
        unpack(members_in(tmp_path / "layer.tar"), tmp_path / "target")
    assert (outside.stat().st_ctime_ns, canary.stat().st_ctime_ns) == before


@pytest.mark.parametrize("path", ["../a", "/a", "/a/b", "a//b", "a/./b", "link/a", "link", "a\0b", "n" * 256])
def test_what_would_not_unpack_is_not_stored(tmp_path, path):
    """Docker unpacks stored layers by rules of its own, and a build's sandbox may report any path."""
    with pytest.raises(BuildError, match="unsafe path"):
        Store(tmp_path).add_layer("snapshot", [Member("link", LINK, b"elsewhere"), Member(path, FILE)])
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


@pytest.mark.parametrize("reader", ["native", "docker", "grading"])
@pytest.mark.parametrize("part", ["chunk", "manifest", "tar file"])
def test_a_damaged_or_missing_layer_is_noticed(tmp_path, reader, part):
    store = Store(tmp_path / "store")
    layer = store.add_layer("snapshot", [Member("file", FILE, b"right")])
    image = Image(architecture="amd64", layers=(layer,), env=())
    built = BuiltImage(image=image, source="", recipe=Recipe(), withheld=layer)
    read = {
        "native": lambda: unpacked(store, layer, Scratch(tmp_path / "scratch")),
        "docker": lambda: load_image(connect(), store, image),
        "grading": lambda: withheld_files(store, built),
    }[reader]
    if part == "chunk":
        alter_chunk(chunk_file(store, layer, "file"))
    elif part == "manifest":
        store.layer_file(store.add_layer("other", [])).rename(store.layer_file(layer))
    else:
        as_first_release(store, layer)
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


@pytest.mark.parametrize("seed", range(5))
def test_a_layer_is_named_by_the_tar_file_that_tarfile_would_write(tmp_path, seed):
    rng, store = random.Random(seed), Store(tmp_path)
    sizes = (0, 1, 511, 512, 513, 9216, LARGEST_CHUNK, LARGEST_CHUNK + 1)
    members = [
        Member(f"{'d' * rng.choice((1, 150))}/é{n}", FILE, rng.randbytes(rng.choice(sizes)), n)
        for n in range(6)
    ]
    members += [
        Member("twin", FILE, same_as=members[0].path),
        Member("link", LINK, b"t" * 200),
        Member("x", 0),
    ]
    data = tar_of_layer(layer := store.add_layer("snapshot", members), store)
    assert (hashlib.sha256(data).hexdigest(), len(data)) == (layer.digest, tar_size(store.members(layer)))
    with tarfile.open(fileobj=io.BytesIO(data)) as tar:
        assert [tar.extractfile(x.path).read() for x in members[:6]] == [x.data for x in members[:6]]
        with tarfile.open(fileobj=(again := io.BytesIO()), mode="w", format=tarfile.GNU_FORMAT) as copy:
            for info in tar:
                copy.addfile(info, tar.extractfile(info) if info.isfile() else None)
    assert again.getvalue() == data
    as_first_release(store, layer)
    store.convert(layer)
    assert (store.layer_file(layer).suffix, tar_of_layer(layer, store)) == (".zst", data)


def test_a_tar_file_that_cannot_be_written_again_is_kept(tmp_path):
    data, store = tar_of(entry("owned by another user", b"data")), Store(tmp_path)
    (file := tmp_path / f"layers/{hashlib.sha256(data).hexdigest()}.tar").parent.mkdir()
    file.write_bytes(data)
    [layer] = store.layers()
    store.convert(layer)
    assert (file.read_bytes(), store.members(layer)[0].read()) == (data, b"data")


@pytest.mark.parametrize("name", ["a.pack", "a.so"])
def test_chunks_do_not_depend_on_how_the_bytes_arrive(name):
    rng = random.Random(name)
    data = b"".join(zlib.compress(rng.randbytes(rng.choice((9, 900, 9000))), 1) for _ in range(300))
    data += bytes(2 * LARGEST_CHUNK + 5)
    whole = list(chunks_of(name, len(data), [data]))
    assert (b"".join(whole), max(map(len, whole))) == (data, LARGEST_CHUNK)
    in_headers = [at + 1 for at in range(200_000) if data[at : at + 2] == b"\x78\x01"]
    for cuts in (in_headers, sorted(rng.sample(range(len(data)), 40))):
        pieces = (data[start:end] for start, end in pairwise([0, *cuts, len(data)]))
        assert list(chunks_of(name, len(data), pieces)) == whole


def test_a_further_commit_stores_only_its_new_files_and_git_objects(tmp_path):
    def stored(files):
        pack = b"PACK" + b"".join(zlib.compress(data, 1) for data in files)
        members = [Member(f"file{n}", FILE, data) for n, data in enumerate(files)]
        store.add_layer("snapshot", [*members, Member(f"{len(pack)}.pack", FILE, pack)])
        return sum(store.contents.sizes().values())

    rng, store = random.Random(0), Store(tmp_path)
    files = [rng.randbytes(rng.randrange(100, 9000)) for _ in range(400)]
    first = stored(files)
    assert first < stored([*files[:200], b"new", *files[200:-1]]) < 1.02 * first


def test_unpacked_files_show_nothing_of_what_other_layers_share(tmp_path):
    store, scratch = Store(tmp_path / "store"), Scratch(tmp_path / "scratch")
    layers = [
        store.add_layer("s", [Member("same", FILE, b"0"), Member("fixed", FILE, x)]) for x in (b"1", b"2")
    ]
    files = [file.stat() for layer in layers for file in unpacked(store, layer, scratch).iterdir()]
    assert (len({x.st_ino for x in files}), {x.st_nlink for x in files}) == (4, {1})
