"""Real git is the oracle, in both directions."""

import os
import random
import shutil
import subprocess

import pytest

from repairgym.errors import PatchError
from repairgym.patches import diff
from repairgym.patches.apply import Applied, apply_patch
from repairgym.patches.changes import EXECUTABLE, REGULAR, SYMLINK, Blob, FileChange
from repairgym.patches.diff import write_diff

NAMES = ["x.py", "a", "b", "two words", "é.txt", "latin\udce9", 'q"uote', "tab\t", "back\\slash", "new\nline"]
NAMES += [" lead", "trail ", "x b", "-- dash", "dev", "null", "日本 語"]
LINES = [
    b"",
    b" ",
    b"x",
    b"x",
    b"-- a/x",
    b"++ b/x",
    b"@@ -1 +1 @@",
    b"\\ No newline",
    b"```",
    b"- ",
    b"a\rb",
]
LINES += [b"diff --git a/x b/x", b"form\x0cfeed", "é\u2028\u0085".encode(), b"\ttab  "]


def git(folder, *arguments, stdin=b""):
    env = {"PATH": os.environ["PATH"], "GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
    done = subprocess.run(["git", *arguments], cwd=folder, input=stdin, env=env, capture_output=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.decode(errors="surrogateescape")


def random_line(rng):
    return rng.choice(LINES) if rng.random() < 0.6 else b"line %d" % rng.randrange(1000)


def random_blob(rng):
    kind = rng.choice(["text"] * 5 + ["crlf", "latin", "binary", "empty", "link"])
    if kind == "link":
        return Blob(rng.choice([b"nowhere", b"../else where", b"caf\xe9"]), SYMLINK)
    end = b"\r\n" if kind == "crlf" else b"\n"
    data = end.join(random_line(rng) for _ in range(rng.choice([1, 3, 40]))) + rng.choice([end, end, b""])
    data = {"latin": b"caf\xe9\n" + data, "binary": b"\0" + rng.randbytes(2000), "empty": b""}.get(kind, data)
    return Blob(data, rng.choice([REGULAR, REGULAR, EXECUTABLE]))


def edited(rng, blob):
    if blob.mode == SYMLINK:
        return Blob(blob.data + b"2", SYMLINK)
    lines = blob.data.split(b"\n")
    for _ in range(rng.randrange(4)):
        at = rng.randrange(len(lines) + 1)
        lines[at : at + rng.randrange(3)] = [random_line(rng) for _ in range(rng.randrange(3))]
    return Blob(b"\n".join(lines), rng.choice([blob.mode, blob.mode, REGULAR, EXECUTABLE]))


def add_somewhere(rng, tree, blob):
    path = "/".join(rng.choices(NAMES, k=rng.choice([1, 2, 2])))
    if not any(other.startswith(path + "/") or path.startswith(other + "/") for other in tree):
        tree[path] = blob


def random_trees(seed):
    rng = random.Random(seed)
    old, new = {}, {}
    for _ in range(30):
        add_somewhere(rng, old, random_blob(rng))
    for path, blob in old.items():
        if rng.random() < 0.6:
            new[path] = edited(rng, blob) if rng.random() < 0.8 else random_blob(rng)
    for blob in rng.sample(list(old.values()), 8):
        add_somewhere(rng, new, rng.choice([blob, edited(rng, blob), random_blob(rng)]))
    return old, new


def changes_between(old, new):
    changes = (FileChange(path, old.get(path), new.get(path)) for path in sorted(old.keys() | new.keys()))
    return tuple(change for change in changes if change.old != change.new)


def write_tree(folder, tree):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for path, blob in tree.items():
        file = folder / path
        file.parent.mkdir(exist_ok=True)
        if blob.mode == SYMLINK:
            file.symlink_to(os.fsdecode(blob.data))
        else:
            file.write_bytes(blob.data)
            file.chmod(blob.mode & 0o777)


def read_tree(folder):
    tree = {}
    for file in folder.rglob("*"):
        path = str(file.relative_to(folder))
        if file.is_symlink():
            tree[path] = Blob(os.fsencode(os.readlink(file)), SYMLINK)
        elif file.is_file():
            tree[path] = Blob(file.read_bytes(), EXECUTABLE if file.stat().st_mode & 0o100 else REGULAR)
    return tree


def git_tree_ids(folder, *trees):
    git(folder, "init", "--quiet", "--template=")
    ids = []
    for tree in trees:
        write_tree(folder / "work", tree)
        (folder / ".git/index").unlink(missing_ok=True)
        git(folder, "--work-tree=work", "add", "--all")
        ids.append(git(folder, "write-tree").strip())
    return ids


@pytest.mark.parametrize("seed", range(25))
def test_git_and_we_apply_our_diff(tmp_path, seed):
    old, new = random_trees(seed)
    changes = changes_between(old, new)
    patch = write_diff(changes)
    assert "\0" not in patch
    assert patch == write_diff(reversed(changes))
    write_tree(tmp_path / "work", old)
    git(tmp_path / "work", "apply", stdin=patch.encode())
    assert read_tree(tmp_path / "work") == new
    assert apply_patch(patch, old) == Applied(changes, ())


@pytest.mark.parametrize("seed", range(25))
def test_we_apply_gits_diff(tmp_path, seed):
    old, new = random_trees(seed)
    ids = git_tree_ids(tmp_path, old, new)
    for options in (["-M"], ["-C", "-C"], ["-U0"], ["-U1", "-B", "--no-renames"], ["--no-renames", "-D"]):
        patch = git(tmp_path, "-c", f"core.quotePath={seed % 2}", "diff", "--binary", *options, *ids)
        assert apply_patch(patch, old) == Applied(changes_between(old, new), ()), options
    patch = git(tmp_path, "diff", "--binary", "--no-prefix", *ids)
    assert apply_patch(patch, old).changes == changes_between(old, new)


@pytest.mark.parametrize("seed", range(10))
def test_no_change_applies_twice(seed):
    old, new = random_trees(seed)
    for change in changes_between(old, new):
        with pytest.raises(PatchError):
            apply_patch(write_diff([change]), new)


def test_a_binary_delta(tmp_path):
    data = random.Random(0).randbytes(200_000)
    old, new = {"f": Blob(data)}, {"f": Blob(data[:150_000] + b"\0new" + data[150_100:])}
    patch = git(tmp_path, "diff", "--binary", *git_tree_ids(tmp_path, old, new))
    assert "\ndelta " in patch
    assert apply_patch(patch, old).changes == changes_between(old, new)


@pytest.mark.parametrize("seed", range(10))
def test_we_apply_plain_diff(tmp_path, seed):
    old, new = (
        {
            path.replace("/", "_"): Blob(blob.data)
            for path, blob in tree.items()
            if blob.data and b"\0" not in blob.data
        }
        for tree in random_trees(seed)
    )
    write_tree(tmp_path / "before", old)
    write_tree(tmp_path / "after", new)
    done = subprocess.run(["diff", "-ruN", "before", "after"], cwd=tmp_path, capture_output=True)
    assert apply_patch(done.stdout.decode(errors="surrogateescape"), old).changes == changes_between(old, new)


def test_coarse_hunks_are_still_exact(tmp_path, monkeypatch):
    body = b"".join(b"%d\n" % number for number in range(100))
    old, new = {"f": Blob(b"a\n" + body + b"b\n" + body)}, {"f": Blob(b"A\n" + body + b"B\n" + body)}
    assert write_diff(changes_between(old, new)).count("@@ -") == 2
    monkeypatch.setattr(diff, "LINE_STEPS", 10)
    patch = write_diff(changes_between(old, new))
    assert patch.count("@@ -") == 1
    write_tree(tmp_path / "work", old)
    git(tmp_path / "work", "apply", stdin=patch.encode())
    assert read_tree(tmp_path / "work") == new
