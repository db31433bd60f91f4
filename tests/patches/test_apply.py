import base64
import zlib
from collections.abc import Mapping

import pytest

from repairgym.errors import PatchError
from repairgym.patches import apply, parse
from repairgym.patches.apply import Applied, apply_patch
from repairgym.patches.changes import SYMLINK, Blob, FileChange
from repairgym.patches.diff import encode_block, object_id, write_diff

BUGGY, FIXED = Blob(b"one\n\ntwo\nbug\nthree\nfour\n"), Blob(b"one\n\ntwo\nfix\nthree\nfour\n")
TREE = {"src/f.py": BUGGY, "link": Blob(b"src", SYMLINK)}
HEADER = "--- a/src/f.py\n+++ b/src/f.py\n"
HUNK = "@@ -1,6 +1,6 @@\n one\n \n two\n-bug\n+fix\n three\n four\n"
PATCH = HEADER + HUNK
FIX = (FileChange("src/f.py", BUGGY, FIXED),)


def test_a_binary_notice_with_no_header_is_left_out_and_listed():
    applied = apply_patch(PATCH + "Binary files a/g and b/g differ\n", TREE)
    assert (applied.changes, applied.left_out) == (FIX, ("g",))


def creation(path, text="x"):
    return f"--- /dev/null\n+++ {path}\n@@ -0,0 +1 @@\n+{text}\n"


def rename(source, target):
    return f"diff --git a/{source} b/{target}\nrename from {source}\nrename to {target}\n"


def patched(data, hunks):
    return apply_patch(HEADER + hunks, {"src/f.py": Blob(data)}).changes[0].new.data


@pytest.mark.parametrize("patch", ["", " \n\n"])
def test_a_blank_patch_changes_nothing(patch):
    assert apply_patch(patch, TREE) == Applied((), ())


def test_a_change_to_the_same_text_is_left_out():
    assert apply_patch(PATCH.replace("+fix", "+bug"), TREE).changes == ()


@pytest.mark.parametrize(
    ("patch", "note"),
    [
        (PATCH[:-1], "final newline"),
        (f"```diff\n{PATCH}```\n", "fence"),
        (f"Here is the fix:\n\n{PATCH}\nIt does this:\n- fixes the bug\n", "text around"),
        (f"{PATCH}\n- fixes the bug\n- and no more\n", "text around"),
        (f"Subject: [PATCH] Fix\n\n---\n src/f.py | 2 +-\n\n{PATCH}-- \n2.47.3\n\n", "text around"),
        (PATCH.replace("-1,6 +1,6", "-1,9 +1,12"), "counts"),
        (PATCH.replace("-1,6 +1,6", "-1,2 +1,2"), "counts"),
        (PATCH.replace("-1,6 +1,6", "-1,1 +1,1").replace("\n \n", "\n\n"), "counts"),
        (PATCH.replace("-1,6 +1,6", "-1,7 +1,7") + "\n\nThat is all.\n", "text around"),
        (PATCH.replace("-1,6 +1,6", "..."), "without line numbers"),
        (PATCH.replace("-1,6 +1,6", "-90,6 +90,6"), "moved"),
        ("--- src/f.py\n+++ src/f.py\n" + HUNK, "prefixes"),
        (
            "--- ./src/f.py.orig\t2024-01-01 10:00:00\n+++ ./src/f.py\t2024-01-01 10:00:01\n" + HUNK,
            "prefixes",
        ),
        ("--- a/src/f.py\n+++ a/src/f.py\n" + HUNK, "prefixes"),
        (PATCH.replace("\n", "\r\n"), "CRLF"),
    ],
)
def test_slips_are_mended_and_recorded(patch, note):
    applied = apply_patch(patch, TREE)
    assert applied.changes == FIX
    assert any(note in mended for mended in applied.mended)


def test_high_counts_do_not_swallow_the_next_file():
    patch = PATCH.replace("-1,6 +1,6", "-1,7 +1,7") + creation("b/z")
    assert apply_patch(patch, TREE).changes == (*FIX, FileChange("z", None, Blob(b"x\n")))


def test_a_patch_takes_on_its_files_line_ends():
    assert patched(BUGGY.data.replace(b"\n", b"\r\n"), HUNK) == FIXED.data.replace(b"\n", b"\r\n")


def test_the_nearest_match_is_taken():
    assert (
        patched(b"a\nb\n.\n.\n.\na\nb\n.\n", "@@ -5,2 +5,3 @@\n a\n+x\n b\n")
        == b"a\nb\n.\n.\n.\na\nx\nb\n.\n"
    )


def test_hunks_may_be_out_of_order_and_share_context():
    hunks = "@@ -3,3 +3,3 @@\n c\n-d\n+D\n e\n@@ -1,3 +1,3 @@\n a\n-b\n+B\n c\n"
    assert patched(b"a\nb\nc\nd\ne\n", hunks) == b"a\nB\nc\nD\ne\n"


def test_patches_of_one_file_follow_each_other():
    again = HEADER + HUNK.replace("+fix", "+better").replace("-bug", "-fix")
    assert b"better" in apply_patch(PATCH + again, TREE).changes[0].new.data


def test_renames_are_simultaneous():
    tree = {"x": Blob(b"1"), "y": Blob(b"2")}
    changes = apply_patch(rename("x", "y") + rename("y", "x"), tree).changes
    assert {change.path: change.new for change in changes} == {"x": tree["y"], "y": tree["x"]}


@pytest.mark.parametrize(
    ("data", "hunks"),
    [
        (FIXED.data, HUNK),
        (BUGGY.data, HUNK.replace("-bug\n+fix", "-fix\n+bug")),
        (b"a\nb\n", "@@ -1 +1,2 @@\n a\n+b\n"),
        (b"b\na\n", "@@ -1 +1,2 @@\n+b\n a\n"),
        (b"a\nb\nc\n", "@@ -1,0 +2 @@\n+b\n"),
        (FIXED.data + BUGGY.data, HUNK),
    ],
)
def test_never_backwards_or_twice(data, hunks):
    with pytest.raises(PatchError, match="already applied, or reversed"):
        patched(data, hunks)


@pytest.mark.parametrize(
    ("patch", "reason"),
    [
        ("I could not find the bug.", "no diff"),
        (PATCH + PATCH, "already applied"),
        (PATCH + HUNK, "twice"),
        (PATCH + "@@ -6 +6 @@\n-five\n+5\n", "no line 'five"),
        (PATCH + PATCH.replace("f.py", "g.py"), "does not exist"),
        (PATCH.replace(" three", "three") + "-five\n", "interrupts"),
        (PATCH[: PATCH.index("+fix")], "cut off"),
        (PATCH + "And then:\n" + HUNK, "belongs to no file"),
        (PATCH + "--- a/g\n+++ b/g\n-x\n+y\n", "hunk|match"),
        (PATCH + "diff --git a/g b/g\n", "hunk is missing"),
        (PATCH + "diff --git a/g b/g\nnew file mode 100644\nindex 0000000..1234567\n", "content is missing"),
        (PATCH.replace("+fix\n", "+fix\n\\ No newline at end of file\n"), "would not be the last"),
        (PATCH.replace("fix", "\ud800"), "surrogate"),
        (HEADER + "@@\n-o\n+x\n", "does not match"),
        ("--- a/src/f.py\n+++ /dev/null\n@@ -1 +0,0 @@\n-one\n", "all its content"),
        (creation("b/src/f.py"), "already exists"),
        (creation("b/src"), "is a folder"),
        (creation("b/src/f.py/x"), "through the file"),
        (creation("b/new") + creation("b/new/x"), "through the file"),
    ],
)
def test_never_in_part(patch, reason):
    with pytest.raises(PatchError, match=reason):
        apply_patch(patch, TREE)


def test_a_hunk_without_numbers_must_fit_one_place():
    with pytest.raises(PatchError, match="several places"):
        patched(b"a\nb\na\n", "@@\n-a\n+x\n")


@pytest.mark.parametrize(
    ("path", "reason"),
    [
        ("../x", r"\.\."),
        ("src/../../x", r"\.\."),
        ("/tmp/x", "absolute"),
        (".git/hooks/x", r"into \.git"),
        ("src/.GiT/config", r"into \.git"),
        ("./.git", r"into \.git"),
        ("link/f.py", "through the symlink"),
        ("x" * 256, "too long"),
        ("x/" * 200 + "x", "deep"),
        ("x\0y", "not a file's name"),
    ],
)
def test_unsafe_paths_are_refused(path, reason):
    patches = [creation(path), creation(f"b/{path}"), PATCH.replace("src/f.py", path)]
    for patch in [*patches, rename("src/f.py", path), rename(path, "new")]:
        with pytest.raises(PatchError, match=reason):
            apply_patch(patch, TREE)


def test_a_path_through_the_patchs_own_symlink_is_refused():
    link = write_diff([FileChange("out", None, Blob(b"..", SYMLINK))])
    for patch in (link + creation("b/out/x"), creation("b/out/x") + link):
        with pytest.raises(PatchError, match="through the symlink"):
            apply_patch(patch, TREE)


def binary_patch(block):
    index = f"index {object_id(BUGGY.data)}..{object_id(b'x')}"
    return f"diff --git a/src/f.py b/src/f.py\n{index}\nGIT binary patch\n{block}\n"


@pytest.mark.parametrize(
    ("block", "reason"),
    [
        ("literal 999999999999\n" + encode_block(b"x"), "over the limit"),
        ("literal 1\n" + encode_block(bytes(10**6)), "damaged"),
        ("literal 1\n" + encode_block(b"y"), "does not give"),
        ("literal 1\nE" + base64.b85encode(zlib.compress(b"x")[:5], pad=True).decode() + "\n", "damaged"),
        ("literal 1\n?é\n", "damaged"),
        ("delta 7\n" + encode_block(b"\x18\xff\xff\xff\xff\xff\x7f"), "over the limit"),
        ("delta 4\n" + encode_block(b"\x18\x01\x90\xff"), "damaged"),
    ],
    ids=range(7),
)
def test_bad_binary_patches_are_refused(block, reason):
    with pytest.raises(PatchError, match=reason):
        apply_patch(binary_patch(block), TREE)


@pytest.mark.parametrize(
    ("module", "limit"),
    [
        (parse, "MAX_PATCH_CHARACTERS"),
        (parse, "MAX_PATCH_LINES"),
        (parse, "MAX_PATCH_FILES"),
        (apply, "MAX_CONTENT_BYTES"),
        (apply, "PLACEMENT_STEPS"),
    ],
)
def test_limits_refuse(monkeypatch, module, limit):
    monkeypatch.setattr(module, limit, 1)
    with pytest.raises(PatchError, match=r"limit|too long"):
        apply_patch(PATCH + creation("b/z"), TREE)


class LazyTree(Mapping):
    def __init__(self):
        self.read, self.listings = set(), 0

    def __getitem__(self, path):
        self.read.add(path)
        return TREE[path]

    def __iter__(self):
        self.listings += 1
        return iter(TREE)

    def __len__(self):
        return len(TREE)


def test_only_the_named_paths_are_read():
    tree = LazyTree()
    apply_patch(PATCH, tree)
    assert (tree.read, tree.listings) == ({"src", "src/f.py"}, 0)
    apply_patch(creation("b/y") + creation("b/z"), tree)
    assert (tree.read, tree.listings) == ({"src", "src/f.py", "y", "z"}, 1)
