import copy
from functools import partial

import pytest

from repairgym.envs.toolset import make_toolset


@pytest.fixture
def editor(call_r2e):
    return partial(call_r2e, "file_editor", path="/testbed/d/a.py")


def test_an_episode_in_markup(workspace):
    def act(name, **arguments):
        parameters = "".join(f"  <parameter={key}>{value}</parameter>\n" for key, value in arguments.items())
        action = f"Next.\n<function={name}>\n{parameters}</function>"
        return make_toolset("r2e-gym").act(action, workspace).observation

    act("file_editor", command="create", path="a.py", file_text="\nif x:\n    needle(1)\n\n")
    act("file_editor", command="str_replace", path="a.py", old_str="    needle(1)", new_str="\tneedle(2)")
    view = act("file_editor", command="view", path="a.py", view_range="[2, -1]", concise="True")
    assert view == "2\t\tneedle(2)"
    assert act("search", search_term="needle(2)") == "a.py:2:\tneedle(2)"
    assert act("execute_bash", cmd="cat a.py") == "if x:\n\tneedle(2)\n"
    assert act("execute_bash", command="pwd") == act("bash", command="pwd") == "/testbed\n"
    act("finish", command="submit", result="Fixed.")
    assert workspace.submitted


@pytest.mark.parametrize(
    ("before", "line", "text", "after"),
    [
        (b"a\nb\n", 1, "  x", b"a\n  x\nb\n"),
        (b"a\r\nb\r\n", 2, "x\ny\n", b"a\r\nb\r\nx\r\ny\r\n"),
        (b"a\r\nb", 2, "x", b"a\r\nb\r\nx"),
        (b"\xef\xbb\xbfa\n", 0, "x", b"\xef\xbb\xbfx\na\n"),
        (b"\xe9\n", 1, "è", b"\xe9\n\xe8\n"),
        (b"", 0, "x", b"x\n"),
    ],
)
def test_insert_follows_the_file(before, line, text, after, editor, native_sandbox):
    native_sandbox.write("d/a.py", before)
    editor(command="insert", insert_line=line, new_str=text)
    assert native_sandbox.read("d/a.py") == after


def test_undo_steps_back_to_before_the_file_existed(editor, workspace):
    editor(command="create", file_text="a b\n")
    editor(command="str_replace", old_str=" b")
    editor(command="create", path="other.py", file_text="")
    editor(command="insert", path="d/a.py", insert_line=0, new_str="c")
    workspace.memory = copy.deepcopy(workspace.memory)
    for expected in ("1\ta", "1\ta b", "Error: /testbed/d/a.py: No such file or directory"):
        editor(command="undo_edit")
        assert editor(command="view") == expected
    assert "no edit" in editor(command="undo_edit")


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ({"command": "create", "file_text": "b"}, "exists already"),
        ({"command": "create"}, "needs file_text"),
        ({"command": "str_replace", "new_str": "b"}, "needs old_str"),
        ({"command": "insert", "new_str": "b"}, "needs insert_line"),
        ({"command": "insert", "new_str": "b", "insert_line": 2}, "0 to 1"),
        ({"command": "view", "view_range": [1]}, "two line numbers"),
        ({"command": "delete"}, "'undo_edit'"),
    ],
)
def test_misuse_changes_nothing(arguments, problem, editor, native_sandbox):
    native_sandbox.write("d/a.py", b"a\n")
    assert problem in editor(**arguments)
    assert native_sandbox.read("d/a.py") == b"a\n"


def test_view_lists_two_levels_and_pages_long_files(editor):
    editor(command="create", path="d/e/f/g.py", file_text="x\n" * 600)
    assert editor(command="view", path="d") == "d is a folder with:\ne/\ne/f/"
    assert editor(command="view", path="d/e/f/g.py").endswith("use view_range=[501, -1].]")
