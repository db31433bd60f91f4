import random

import pytest

from repairgym.errors import PatchError
from repairgym.patches.changes import EXECUTABLE, SYMLINK, Blob, FileChange
from repairgym.patches.edits import apply_edits, unique_replacements, write_edits

TREE = {"src/f.py": Blob(b"x = 1\n  x = 1\nx = 1\ny = 2\n"), "link": Blob(b"src", SYMLINK)}


def edit(search, replacement, path="src/f.py"):
    return f"```python\n### {path}\n<<<<<<< SEARCH\n{search}\n=======\n{replacement}\n>>>>>>> REPLACE\n```\n"


def response(*edits):
    return f"<think>Why.</think>\n<solution>\n{''.join(edits)}</solution>"


def edited(data, *edits):
    (change,) = apply_edits(response(*edits), {"src/f.py": Blob(data, EXECUTABLE)})
    assert change.new.mode == EXECUTABLE
    return change.new.data


def random_versions(rng, choices):
    old = rng.choices(choices, k=rng.choice([0, 1, 5, 60]))
    new = list(old)
    for _ in range(rng.randrange(1, 5)):
        at = rng.randrange(len(new) + 1)
        new[at : at + rng.randrange(3)] = rng.choices(choices, k=rng.randrange(3))
    return ["\n".join(lines) + rng.choice(["\n", "\n", ""]) for lines in (old, new)]


def test_a_search_matches_at_every_line_start():
    assert (
        edited(TREE["src/f.py"].data, edit("x =", "z ="), edit("z = 1\ny", "w")) == b"z = 1\n  x = 1\nw = 2\n"
    )


def test_other_bytes_stay():
    assert edited(b"caf\xe9\r\nb\r\nend", edit("café\nb", "thé\nb\nc")) == b"th\xe9\r\nb\r\nc\r\nend"
    assert edited(b"a\r\nb\n\tc\r\n", edit("b", "B")) == b"a\r\nB\n\tc\r\n"


def test_a_replacement_without_lines_removes_the_lines():
    assert edited(b"a\nb\nb\nc\n", edit("b", "").replace("\n\n", "\n")) == b"a\nc\n"
    assert edited(b"a\nb\nc\n", edit("b", "")) == b"a\n\nc\n"


def test_an_underline_is_not_the_divider():
    assert (
        edited(b"Changes\n=======\n", edit("Changes\n=======", "History\n=======")) == b"History\n=======\n"
    )


def test_an_empty_search_creates_a_file():
    assert apply_edits(response(edit("", "é", "new/g")), TREE) == (
        FileChange("new/g", None, Blob("é\n".encode())),
    )


GOOD = edit("y = 2", "y = 3")


@pytest.mark.parametrize(
    ("opener", "closer"), [("<think>", "</think>"), ("", "</think>"), ("[THINK]", "[/THINK]")]
)
def test_only_the_edits_after_the_thought_count(opener, closer):
    draft, final = edit("y = 2", "y = 4"), edit("y = 2", "y = 3  # <think> or </think>")
    [change] = apply_edits(
        f"{opener}<solution>\n{draft}</solution>{closer}<solution>\n{final}</solution>", TREE
    )
    assert b"y = 3  # <think> or </think>" in change.new.data


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (GOOD, "0 <think>"),
        ("<think>Again.</think>" + response(GOOD), "2 <think>"),
        (response(GOOD).replace("Why.", " \n"), "empty"),
        (response(GOOD).replace("</think>", ""), "not closed"),
        (response(GOOD).replace("</think>", "") + "</think>", "0 <solution>"),
        (response(GOOD).replace("</solution>", ""), "0 </solution>"),
        (response("Nothing to do."), "no edit"),
        (response(GOOD, edit("x = 1", "x = 1")), "changes nothing"),
        (response(GOOD, edit("y = 3", "y = 2")), "undo"),
        (response(GOOD, edit("= 1", "= 2")), "is not in"),
        (response(GOOD, GOOD.replace("### src/f.py\n", "")), "lacks"),
        (response(GOOD, GOOD.replace(">>>>>>> REPLACE\n", "")), "lacks"),
        (response(GOOD.replace("=======\n", "")), "has no `====="),
        (response(edit("a", "b", "absent.py")), "does not exist"),
        (response(edit("", "b")), "exists"),
        (response(edit("", "b", "../x")), r"\.\."),
        (response(edit("", "b", "/x")), "absolute"),
        (response(edit("", "b", ".GIT/x")), r"\.git"),
        (response(edit("", "b", "link/x")), "through the symlink"),
        (response(edit("src", "b", "link")), "is a symlink"),
        (response(edit("", "b", "src")), "is a folder"),
        (response(*[edit("y", "y\n" * 2000 + "y")] * 4), "too large"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_responses_are_refused_with_the_reason(text, reason):
    with pytest.raises(PatchError, match=reason):
        apply_edits(text, TREE)


@pytest.mark.parametrize(("newline", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-8"), ("\n", "latin-1")])
def test_written_edits_replay(newline, encoding):
    rng = random.Random(0)
    for _ in range(400):
        versions = random_versions(rng, ["", "", "a", "aa", " a", "é", "```", "### x", "b\fc"])
        if encoding == "latin-1":
            versions[0] += "é"
        old, new = (Blob(text.replace("\n", newline).encode(encoding)) for text in versions)
        if old != new and (newline == "\n" or all("\n" in text for text in versions)):
            changes = (FileChange("f", old if old.data or rng.random() < 0.5 else None, new),)
            assert apply_edits(write_edits(changes), {"f": old} if changes[0].old else {}) == changes


@pytest.mark.parametrize(
    "new", [None, Blob(b"a\n", EXECUTABLE), Blob(b"\0"), Blob(b"\xe9"), Blob(b"<solution>\n")]
)
def test_what_edits_cannot_say_is_refused(new):
    with pytest.raises(PatchError, match="cannot be written as edits"):
        write_edits([FileChange("f", Blob(b"a\n"), new)])


def test_replacements_are_unique_at_their_turn():
    rng = random.Random(0)
    for _ in range(1000):
        text, new = random_versions(rng, rng.choice([["a"], ["", "a", "aa", "b\r"]]))
        for before, after in unique_replacements(text, new):
            assert text.find(before) == text.rfind(before) >= 0
            text = text.replace(before, after)
        assert text == new


def test_replacements_take_only_the_context_they_need():
    replacements = unique_replacements("a\nx\nb\nx\nc\nd\n", "a\nx\nb\ny\nc\nD\n")
    assert replacements == [("b\nx\n", "b\ny\n"), ("d\n", "D\n")]
