"""What a task brings cannot touch the host. Every archive here aims at a canary in the test's own folder."""

import datetime
import io
import os
import random
import stat
import tarfile
import zipfile
from contextlib import closing, suppress

import pytest
from publishing import entry, tar_of

from repairgym.errors import BuildError, InputError, SandboxError
from repairgym.images import git as repositories, pypi
from repairgym.images.build import builder_on, read_release
from repairgym.images.filetree import FileTree, apply_layer, tree_of
from repairgym.mining.history import list_commits
from repairgym.sandbox.backends import get_backend
from repairgym.sandbox.protocol import Limits
from repairgym.store import programs
from repairgym.store.home import Store
from repairgym.store.layers import MOUNT_POINTS, Image, Member, members_in, unpack
from repairgym.store.scratch import remove_tree

from projects import commit, git

FILE, FOLDER, SYMLINK, LINK = tarfile.REGTYPE, tarfile.DIRTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE
KINDS = (FILE, FILE, FOLDER, SYMLINK, SYMLINK, LINK, tarfile.CHRTYPE, tarfile.FIFOTYPE)


def state_of(folder):
    """The change time also moves with a chmod, a new hard link, and a name that came and went."""
    return {path: (path.lstat().st_mode, path.lstat().st_ctime_ns) for path in (folder, *folder.rglob("*"))}


@pytest.fixture
def outside(tmp_path):
    (folder := tmp_path / "outside").mkdir()
    (folder / "canary").write_text("the host's")
    before = state_of(folder)
    yield folder
    assert state_of(folder) == before


def hostile_tar(rng, outside):
    """For a folder beside `outside`. No name or link leads further up than their parent."""

    def entries():
        for _ in range(rng.randint(1, 5)):
            name = "/".join([*rng.choices("ab", k=rng.choice((0, 0, 1, 2))), rng.choice(last_names)])
            name = rng.choice(far) if rng.random() < 0.05 else name
            kind, mode = rng.choice(KINDS), rng.choice((0, 0o644, 0o6777, 0o7777))
            to = rng.choice([*far, "a", "b", "a/canary", "b/a"]) if kind in (SYMLINK, LINK) else ""
            yield entry(name, b"forged" if kind == FILE else b"", kind, mode, to)

    last_names = ("a", "a", "b", "b", "canary", ".wh.a", ".wh.canary", ".wh..wh..opq")
    far = [f"{start}{end}" for start in (outside, "../outside") for end in ("", "/canary", "/new")]
    return tar_of(*entries())


def unpacked_safely(members, target):
    try:
        unpack(members, target)
        found = {}
        for folder, folders, files in os.walk(target):
            for path in (os.path.join(folder, name) for name in (*folders, *files)):
                status = found[path.removeprefix(str(target))] = os.lstat(path)
                assert not status.st_mode & (stat.S_ISUID | stat.S_ISGID)
                assert not status.st_rdev
        return found
    finally:
        remove_tree(target)


def test_a_random_hostile_layer_is_refused_or_stays_in_its_folder(tmp_path, outside):
    rng, archive, refused = random.Random(0), tmp_path / "layer.tar", 0
    for _ in range(400):
        archive.write_bytes(hostile_tar(rng, outside))
        try:
            unpacked_safely(members_in(archive), tmp_path / "target")
        except BuildError:
            refused += 1
    assert 100 < refused < 380


def test_random_hostile_images_are_refused_or_stored_as_layers_that_unpack(tmp_path, outside):
    rng, store, stored = random.Random(0), Store(tmp_path / "store"), 0
    for _ in range(100):
        tree, layers = FileTree(), []
        for _ in range(4):
            lower = tree.copy()
            try:
                apply_layer(tree, io.BytesIO(hostile_tar(rng, outside)), tmp_path / "spool")
                layers.append(store.add_layer("published", tree.members_above(lower)))
            except BuildError:
                break
            expected = {path: file.read() for path, file in tree.files().items()}
            tree = tree_of(store, layers)
            assert {path: file.read() for path, file in tree.files().items()} == expected
            assert b"the host's" not in expected.values()
            unpacked_safely(store.members(layers[-1]), tmp_path / "target")
            stored += 1
    assert stored > 50


@pytest.mark.parametrize(
    "entries",
    [
        [entry("/".join(["n" * 200] * 30))],
        [entry("link", kind=SYMLINK, to="t" * 5000)],
        [entry("link", kind=SYMLINK, to="a/" * 1500), entry("link/file")],
        [entry("link", kind=SYMLINK, to="a/" * 1500), entry("link/b/.wh..wh..opq")],
    ],
    ids=["long path", "long target", "deep by a link", "deep by an opaque mark"],
)
def test_what_no_file_system_takes_is_the_images_fault_and_not_the_disks(tmp_path, entries):
    def convert():
        tree = FileTree()
        for number, each in enumerate(entries):
            apply_layer(tree, io.BytesIO(tar_of(each)), tmp_path / f"{number}.spool")
        Store(tmp_path).add_layer("published", tree.members_above(FileTree()))

    with pytest.raises(BuildError, match="unsafe path"):
        convert()


@pytest.mark.parametrize("mtime", [-1, 1e30, float("inf"), float("nan")])
def test_an_impossible_time_is_dropped(tmp_path, mtime):
    info, data = entry("file")
    info.pax_headers = {"mtime": str(mtime)}
    apply_layer(tree := FileTree(), io.BytesIO(tar_of((info, data))), tmp_path / "spool")
    assert tree.file("/file").mtime == 0


@pytest.mark.parametrize("point", sorted(MOUNT_POINTS))
def test_a_symlink_cannot_move_a_mount_point_to_the_host(toy_image, own_store, outside, point):
    # bubblewrap keeps the host's root there while it sets a sandbox up.
    target = f"/oldroot{outside}" + ("/new" if "/" in point else "")
    layer = Store.current().add_layer("snapshot", [Member(point, stat.S_IFLNK, target.encode())])
    image = Image(architecture=toy_image.architecture, layers=(*toy_image.layers, layer), env=toy_image.env)
    # The guest lies in /.repairgym, so nothing starts without that.
    with (
        suppress(*[SandboxError] * (point == ".repairgym")),
        closing(get_backend("native").start(image, Limits(), network=True)) as sandbox,
    ):
        assert sandbox.run(f"test -e /{point} -a ! -L /{point}", timeout=60).exit_code == 0


def zip_of(entries):
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as file:
        for info, data in entries:
            member = zipfile.ZipInfo(info.name)
            member.external_attr = (stat.S_IFLNK | 0o777 if info.issym() else stat.S_IFREG | 0o644) << 16
            file.writestr(member, info.linkname or data)
    return archive.getvalue()


@pytest.mark.parametrize("ending", ["tar.gz", "zip"])
def test_a_source_release_is_unpacked_out_of_the_hosts_reach(toy_image, outside, monkeypatch, ending):
    def read(*entries):
        archive = zip_of(entries) if ending == "zip" else tar_of(*entries)
        release = pypi.Release(f"p-1.{ending}", archive, datetime.date(2020, 1, 1))
        monkeypatch.setattr(pypi, "download", lambda _: release)
        with builder_on("native") as builder:
            return read_release(builder, "pypi:p==1").files

    link = entry("p-1/out", kind=SYMLINK, to=str(outside))
    assert read(link)["out"].data == bytes(outside)
    with pytest.raises(BuildError, match="Unpacking"):
        read(link, entry("p-1/out/canary", b"x"), entry(f"{outside}/new"), entry(f"../..{outside}/canary"))


@pytest.mark.parametrize(
    "spec", ["file://{}/p-1-0.conda", "{}/p-1-0.tar.bz2", "p-1-0.conda", "file://{}::p", "p[channel=other]"]
)
def test_a_toolchain_cannot_name_an_archive_or_a_channel(outside, monkeypatch, spec):
    monkeypatch.setenv("REPAIRGYM_CONDA_CHANNEL", outside.as_uri())
    with (
        pytest.raises(InputError, match="name and version"),
        programs.installed([spec.format(outside)], "/p"),
    ):
        pass


def test_a_repositorys_own_settings_run_no_command(tmp_path, outside):
    folder, command = tmp_path / "repository", f"touch {outside}/ran; false"
    first, second = commit(folder, {"a": "1"}), commit(folder, {"a": "2"})
    settings = {
        "core.fsmonitor": command,
        "remote.origin.url": str(folder),
        "remote.origin.promisor": "true",
        "remote.origin.uploadpack": command,
    }
    for name, value in settings.items():
        git(folder, "config", name, value)
    with pytest.raises(BuildError, match="has no commit"):
        repositories.read_commit(str(folder), "1" * 40)
    with repositories.opened(str(folder)) as run:
        assert len(list_commits(run, second)) == 1
        assert run.diff_tree("--name-only", first, second) == "a"


@pytest.mark.parametrize(
    ("source", "revision"),
    [("ext::touch {}/ran", "main"), ("--upload-pack=touch {}/ran", "main"), (".", "--output={}/ran")],
)
def test_a_source_or_a_revision_runs_no_command(outside, source, revision):
    with pytest.raises(BuildError):
        repositories.read_commit(source.format(outside), revision.format(outside))
