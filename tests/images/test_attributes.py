"""git's own checkout is the oracle for what .gitattributes does to a file."""

import random

import pytest

from repairgym import grade
from repairgym.images.git import apply_to_checkout, read_files

from projects import FIXED, HIDDEN_TESTS, TOY_FILES, commit, diff, git

PATTERNS = ("*", "*.bat", "a.txt", "/a.txt", "sub", "sub/*", "sub/**", "**/deep/*.txt", '"b c.txt"', "[ab].*")
SETTINGS = (
    "text eol=crlf",
    "eol=crlf",
    "text=auto eol=crlf",
    "-text",
    "binary",
    "eol=lf",
    "ident",
    "!eol",
    "-ident",
    "-crlf",
    "windows",
)
PATHS = ("a.txt", "b c.txt", "run.bat", "sub/a.txt", "sub/run.bat", "sub/deep/b.txt", "other/sub/a.txt")
CONTENTS = (b"one\ntwo\n", b"mixed\r\nends\n", b"nul\0\n", b"$Id$\n", b"", b"no end")


def assert_as_git_checks_out(folder, files, attributes):
    commit(folder / "origin", files)
    for path, text in attributes.items():  # Added alone, so that git converts nothing on the way in.
        (folder / "origin" / path).write_text(text)
        git(folder / "origin", "add", path)
    git(folder / "origin", "commit", "-m", "Attributes")
    git(folder, "clone", "origin", "clone")
    found = read_files(str(folder / "origin"), "HEAD")
    assert {x: found[x].data for x in files} == {x: (folder / "clone" / x).read_bytes() for x in files}, (
        attributes
    )
    return found


@pytest.mark.parametrize("seed", range(20))
def test_files_are_read_as_git_checks_them_out(tmp_path, seed):
    draw = random.Random(seed)
    attributes = {
        path: "".join(f"{draw.choice(PATTERNS)} {draw.choice(SETTINGS)}\n" for _ in range(4))
        for path in (".gitattributes", "sub/.gitattributes")
    }
    attributes[".gitattributes"] = (
        "[attr]windows text eol=crlf\n*.[z-a] ident\n" + attributes[".gitattributes"]
    )
    assert_as_git_checks_out(tmp_path, {path: draw.choice(CONTENTS) for path in PATHS}, attributes)


def test_a_working_tree_encoding_is_applied(tmp_path):
    attributes = {
        ".gitattributes": "a working-tree-encoding=UTF-16LE-BOM eol=crlf\nb working-tree-encoding=latin1\n"
    }
    found = assert_as_git_checks_out(tmp_path, dict.fromkeys("ab", "é\n"), attributes)
    assert (found["a"].data, found["b"].data) == (b"\xff\xfe\xe9\0\r\0\n\0", b"\xe9\n")


def test_a_star_does_not_reach_into_subfolders(tmp_path):
    assert_as_git_checks_out(tmp_path, dict.fromkeys(PATHS, "one\n"), {".gitattributes": "sub/* eol=crlf\n"})


def test_gits_own_diff_applies_to_files_that_a_checkout_rewrites(tmp_path):
    files = {"a": "$Id$\nold\n", "b": "é\nold\n"}
    attributes = {".gitattributes": "a ident\nb working-tree-encoding=UTF-16LE\n"}
    found = assert_as_git_checks_out(tmp_path, files, attributes)
    patch = diff({path: text.replace("old", "new") for path, text in files.items()}, files)
    a, b = (change.new.data for change in apply_to_checkout(patch, found).changes)
    assert (a[:5], a[-6:], b) == (b"$Id: ", b"$\nnew\n", "é\nnew\n".encode("utf-16le"))


def test_tests_see_old_and_new_files_as_a_checkout_has_them(toy_task, tmp_path):
    files = TOY_FILES | {".gitattributes": "*.csv eol=crlf\ncalc/* eol=crlf\n", "tests/old.csv": "a\n"}
    text = (
        HIDDEN_TESTS
        + "    assert [open(f'tests/{x}.csv', 'rb').read() for x in ('old', 'new')] == [b'a\\r\\n'] * 2\n"
    )
    place = {"source": str(tmp_path), "base_commit": commit(tmp_path, files)}
    task = toy_task.model_copy(
        update=place | {"test_patch": diff({"tests/test_sum.py": text, "tests/new.csv": "a\n"})}
    )
    assert grade(task, diff({"calc/__init__.py": FIXED})).resolved
