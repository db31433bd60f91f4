import re

import pytest

from repairgym.envs.tools.files import MAX_BYTES, MAX_LINES

CODE = "class A:\n    @property\n    def f(self):\n        return 1\n\n\ndef f(x, y=2):\n    pass\n"


@pytest.mark.parametrize(
    "data",
    [b"caf\xc3\xa9\n\tb\x0cc\n", b"caf\xe9\r\n\tb\x0cc\r\n", b"\xef\xbb\xbfcaf\xc3\xa9\n\tb\x0cc"],
)
def test_lines_are_numbered_alike_in_any_encoding(data, call, native_sandbox):
    native_sandbox.write("a.txt", data)
    assert call("read", path="a.txt") == call("read", path="/testbed/a.txt") == "1\tcafé\n2\t\tb\x0cc"


def test_a_range_is_clamped_to_the_file(call):
    call("write", path="a.txt", content="a\n\nc\n")
    assert call("read", path="a.txt", start=2, end=2) == "2\t"
    assert (
        call("read", path="a.txt", start=3, end=99) == call("read", path="a.txt", start=3, end=-1) == "3\tc"
    )
    assert "has lines 1 to 3" in call("read", path="a.txt", start=4)
    assert "has lines 1 to 3" in call("read", path="a.txt", start=3, end=2)


@pytest.mark.parametrize("width", [1, 99])
def test_following_the_hints_shows_every_line_once(width, call):
    lines = [f"{number}{'é' * width}" for number in range(1200)]
    call("write", path="a.txt", content="\n".join(lines))
    seen, start = [], 1
    while start:
        reply = call("read", path="a.txt", start=start)
        assert len(reply) < MAX_BYTES + 8 * MAX_LINES
        seen += re.findall(r"^(\d+)\t(.*)", reply, re.MULTILINE)
        start = (hint := re.search(r"use start=(\d+)", reply)) and hint[1]
    assert seen == [(str(number), line) for number, line in enumerate(lines, 1)]


def test_one_huge_line_is_cut(call):
    call("write", path="a.txt", content="語" * 100_000 + "\nend\n")
    reply = call("read", path="a.txt")
    assert len(reply) < MAX_BYTES
    assert reply.endswith("語[... rest of the line omitted]\n[Lines 1-1 of 2. For more, use start=2.]")


def test_what_is_not_text_gets_a_plain_reply(call):
    call("bash", command="mkdir -p d/sub d/__pycache__; touch d/b d/.a; printf 'a\\0b' > bin; mkfifo pipe")
    assert call("read", path="d") == "d is a folder with:\n.a\nb\nsub/"
    assert call("read", path="d/sub") == "d/sub is an empty folder."
    assert call("read", path="d/b") == "[d/b is empty.]"
    assert "binary file of 3 bytes" in call("read", path="bin")
    assert call("read", path="gone.py") == "Error: gone.py: No such file or directory"
    assert call("read", path="pipe").startswith("Error: pipe: ")


def test_a_symbol_shows_all_its_definitions(call):
    call("write", path="a.py", content=CODE)
    method = "2\t    @property\n3\t    def f(self):\n4\t        return 1"
    assert call("read", path="a.py", symbol="A.f") == method
    assert call("read", path="a.py", symbol="f") == f"{method}\n\n7\tdef f(x, y=2):\n8\t    pass"
    assert call("read", path="a.py", symbol="B.f").endswith("It defines: A.f, f, A.")


def test_outline_gives_lines_and_signatures(call):
    call("write", path="a.py", content=CODE)
    assert call("outline", path="a.py") == "1-4 class A\n  2-4 @property def f(self)\n7-8 def f(x, y=2)"
    call("write", path="a.txt", content=CODE)
    assert "Read it by lines" in call("outline", path="a.txt")


def test_many_definitions_stay_within_the_bounds(call):
    call("write", path="a.py", content=("class A:\n" + "    def f(self): pass\n" * 400) * 2)
    assert call("outline", path="a.py").startswith("1-401 class A\n402-802 class A\n[800 more")
    assert "[760 more not shown, at lines 42-42, " in call("read", path="a.py", symbol="f")
