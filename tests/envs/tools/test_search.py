import random

import pytest

from repairgym.envs.tools import default
from repairgym.envs.tools.default import MAX_MATCHES

from projects import shell


def test_matches_are_sorted_and_skip_what_is_not_source(call, native_sandbox):
    for path in ("z.txt", "d/b.txt", "d/a.txt", ".hidden", ".git/x", "d/__pycache__/x", ".mypy_cache/x"):
        native_sandbox.write(path, b"hay\nneedle7\n")
    native_sandbox.write("binary", b"needle7\0")
    native_sandbox.write("latin.txt", b"needle7 caf\xe9\r\n")
    expected = [".hidden:2:needle7", "d/a.txt:2:needle7", "d/b.txt:2:needle7"]
    expected += ["latin.txt:1:needle7 café", "z.txt:2:needle7"]
    assert call("search", pattern=r"needle\d").splitlines() == expected
    call("bash", command="rm -rf .git")
    assert call("search", pattern=r"(?i)NEEDLE\d", path="/testbed").splitlines() == expected


@pytest.mark.parametrize("path", ["d", "d/", "./d", "/testbed/d", "d/a.txt", "/testbed/d/a.txt"])
def test_a_path_narrows_the_search(path, call):
    call("write", path="d/a.txt", content="naïve\n")
    call("write", path="b.txt", content="naïve\n")
    assert call("search", pattern="naïve", path=path) == "d/a.txt:1:naïve"


def test_a_skipped_or_outside_folder_is_searched_when_named(call):
    call("write", path="node_modules/a.js", content="needle\n")
    call("write", path="/tmp/d/a.txt", content="needle\n")
    assert call("search", pattern="needle", path="node_modules") == "node_modules/a.js:1:needle"
    assert call("search", pattern="needle", path="/tmp/d") == "/tmp/d/a.txt:1:needle"


@pytest.mark.parametrize("text", ["-delete", "it's; touch ran", '"; touch ran; "', "`touch ran`", "a b", "!"])
def test_text_stays_text(text, call):
    call("write", path=f"{text}/a", content=f"{text}\n")
    assert call("search", pattern=text, path=text) == f"{text}/a:1:{text}"
    assert call("read", path=text) == f"{text} is a folder with:\na"
    assert "No such file" in call("read", path="ran")


def test_a_broken_expression_is_taken_as_text(call):
    call("write", path="a.py", content="needle(1)\n")
    note, match = call("search", pattern="needle(").splitlines()
    assert "plain text" in note
    assert match == "a.py:1:needle(1)"


def test_nothing_found_says_why(call):
    assert call("search", pattern="needle") == "No matches."
    assert call("search", pattern="a", path="gone") == "Error: gone: No such file or directory"
    assert "one line" in call("search", pattern="a\nb")


def test_output_is_bounded_and_repeatable(call_on_each_backend):
    call = call_on_each_backend
    call("write", path="a.txt", content=f"needle{'語' * 1000}\n" * 1000)
    reply = call("search", pattern="needle")
    *matches, note = reply.splitlines()
    assert [int(match.split(":")[1]) for match in matches] == list(range(1, MAX_MATCHES + 1))
    assert all(match.endswith("語...") and len(match) < 250 for match in matches)
    assert "Narrow the search" in note
    assert call("search", pattern="needle") == reply


def test_ripgrep_picks_the_files_and_is_no_part_of_the_diff(call_on_each_backend, sandbox):
    sandbox.write("/usr/local/bin/find", b"#!/bin/sh\n")
    shell(sandbox, "chmod +x /usr/local/bin/find; echo needle7 > a.txt")
    for pattern in (r"ne+dle\d", r"(?<=ne)edle(?!8)"):
        assert call_on_each_backend("search", pattern=pattern) == "a.txt:1:needle7"
    assert [x.path for x in sandbox.changes() if "ripgrep" in x.path] == []


def test_replies_are_the_same_without_ripgrep(call, native_sandbox, monkeypatch):
    rng, text = random.Random(0), [*"ab1 -&~<>[]{},^\\_", "é", "\t", "\v", "\r", "A"]
    atoms = [
        *"ab1 .-&~<^$|*+?é]}",
        "[a-b]",
        "[^a ]",
        "[a&&b]",
        "[[a]]",
        "[a--]",
        "[é]",
        "[[:digit:]]",
        "(a|b)",
        "(?i)",
    ]
    atoms += [
        *(f"\\{x}" for x in "<>bBsSwWdvhZz[.\\"),
        "{,2}",
        "{1}",
        "{ 1 }",
        "(?=a)",
        r"\xc3",
        "(?x)",
        "(?U)",
    ]
    for number in range(40):
        native_sandbox.write(f"d/{number % 3}/{number}", "".join(rng.choices(text, k=6)).encode() + b"\n")
    native_sandbox.write("d/.ignore", b"*\n")
    native_sandbox.write("d/marked", b"\xef\xbb\xbfab\n\xff\xfea\n")
    shell(native_sandbox, "ln -s 0 d/link; mkfifo d/pipe")
    patterns = ["".join(rng.choices(atoms, k=rng.randint(1, 3))) for _ in range(150)]
    replies = [call("search", pattern=pattern, path="d") for pattern in patterns]
    assert sum(reply.startswith("d/") for reply in replies) > 50
    shell(native_sandbox, "rm -r /.repairgym/run/ripgrep")
    monkeypatch.setattr(default, "ripgrep_files", dict)
    for pattern, reply in zip(patterns, replies, strict=True):
        assert call("search", pattern=pattern, path="d") == reply, pattern
