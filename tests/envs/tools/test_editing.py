import random

import pytest

from repairgym.envs.tools import files
from repairgym.envs.tools.files import TextFile

CODE = "import os\n\n\ndef total(items):\n    result = sum(items)\n    return result\n\n\nLIMIT = 10\n"


@pytest.mark.parametrize(
    ("before", "old", "new", "after"),
    [
        (b"all:\n\tcc a.c  \n", "cc", "gcc", b"all:\n\tgcc a.c  \n"),
        (b"a\r\nb\r\nc\r\n", "a\nb", "x\ny\nz", b"x\r\ny\r\nz\r\nc\r\n"),
        (b"a\r\nb", "b", "b\nc", b"a\r\nb\r\nc"),
        (b"a\r\nb\r\n", "\nb\n", "\n", b"a\r\n"),
        (b"a\r\nb\nc\r\nd\n", "a\nb\nc\n", "a\nB\nc\n", b"a\r\nB\nc\r\nd\n"),
        (b"a\r\nb\nc\r\nd\n", "a\nb\nc\n", "n\na\nb\nc\n", b"n\r\na\r\nb\nc\r\nd\n"),
        (b"a\r\nb\r\n", "a\r\n", "a\n", b"a\nb\r\n"),
        (b"a\rb\r", "b", "c", b"a\rc\r"),
        (b"caf\xe9 \x85 old\n", "old", "new", b"caf\xe9 \x85 new\n"),
        (b"caf\xe9\n", "café", "thé", b"th\xe9\n"),
        (b"\xef\xbb\xbfa = 1", "a", "é", b"\xef\xbb\xbf\xc3\xa9 = 1"),
        (b"all", "all", "", b""),
    ],
)
def test_every_other_byte_stays(before, old, new, after, call, native_sandbox):
    native_sandbox.write("file", before)
    assert call("edit", path="file", old=old, new=new).startswith("Edited file")
    assert native_sandbox.read("file") == after


def test_random_edits_keep_what_surrounds_them():
    rng = random.Random(0)
    for _ in range(3000):
        head, middle, tail = (
            b"".join(rng.choices([b"a", b"\n", b"\r\n", b"\t", b"\xe9"], k=rng.randrange(8)))
            for _ in range(3)
        )
        old = "<" + middle.decode("latin-1").replace("\r\n", "\n") + ">"
        file = TextFile("file", (head + b"<" + middle + b">" + tail) * 2)
        edited = files.replace(file, old, old.replace("<", "(("), everywhere=True)
        assert edited.data == file.data.replace(b"<", b"((")


def test_the_reply_shows_the_new_lines(call):
    call("write", path="a.py", content=CODE)
    assert call("edit", path="a.py", old="10", new="20") == "Edited a.py:\n7\t\n8\t\n9\tLIMIT = 20"


@pytest.mark.parametrize(
    "old",
    [
        "\tresult = sum(items)\n\treturn result",
        "result = sum(itmes)",
        "sum(item)",
        "def total(xs):\n  result",
    ],
)
def test_no_match_shows_the_nearest(old, call, native_sandbox):
    call("write", path="a.py", content=CODE)
    reply = call("edit", path="a.py", old=old, new="x")
    assert "5\t    result = sum(items)" in reply
    assert "LIMIT" not in reply
    assert native_sandbox.read("a.py") == CODE.encode()


def test_no_match_in_a_huge_file_gets_a_short_reply(call):
    call("write", path="a.py", content="value = compute(1)\n" * 300_000)
    assert len(call("edit", path="a.py", old="value = compute(2)\n" * 10_000, new="x")) < 2000


def test_several_matches_show_their_places_unless_all_are_meant(call, native_sandbox):
    native_sandbox.write("file", b"x\r\na\r\nb\r\nc\r\nx\n")
    assert call("edit", path="file", old="x\n", new="y\n").endswith(":\n1\tx\n2\ta\n--\n4\tc\n5\tx")
    assert "in 2 places" in call("edit", path="file", old="x\n", new="y\n", replace_all=True)
    assert native_sandbox.read("file") == b"y\r\na\r\nb\r\nc\r\ny\n"


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ("", "x", "is empty"),
        ("b", "b", "the same"),
        ("aa", "x", "occurs 2 times"),
        ("語", "x", "Nothing like it"),
        ("b", "語", "cannot be stored in a latin-1 file"),
    ],
)
def test_a_refused_edit_changes_nothing(old, new, problem, call, native_sandbox):
    native_sandbox.write("file", b"aaa b \xe9")
    assert problem in call("edit", path="file", old=old, new=new)
    assert native_sandbox.read("file") == b"aaa b \xe9"


def test_an_edit_cannot_blow_a_file_up(call):
    call("write", path="file", content="a" * 9000)
    assert "too large" in call("edit", path="file", old="a", new="b" * 9000, replace_all=True)


def test_modes_and_links_survive(call):
    call("bash", command="echo 'echo old' > run.sh; chmod 755 run.sh; ln -s run.sh link")
    call("edit", path="link", old="old", new="new")
    assert call("bash", command="./run.sh; readlink link") == "new\nrun.sh\n"


def test_write_makes_folders_and_stores_exact_bytes(call, native_sandbox):
    assert call("write", path="new dir/é.txt", content="é\r\n\udce9") == "Wrote 5 bytes to new dir/é.txt."
    assert native_sandbox.read("new dir/é.txt") == b"\xc3\xa9\r\n\xe9"
    assert call("write", path="new dir", content="") == "Error: new dir: Is a directory"
