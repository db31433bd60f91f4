import random
import socket
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

from repairgym.actions import FENCE_FORM, JSON_FORM, MARKUP_FORM, format_call
from repairgym.envs.tools.tool import ToolError, Workspace
from repairgym.envs.toolset import MAX_CALLS, MAX_OBSERVATION_CHARS, ActionResult, make_toolset
from repairgym.errors import InputError, SandboxError
from repairgym.sandbox.protocol import SandboxCrashed


@pytest.fixture
def workspace(native_sandbox):
    return Workspace(native_sandbox, command_timeout=10, run_tests=lambda target: f"ran {target}")


class Span(BaseModel):
    first: int


def note(text: str, workspace: Workspace, times: int = 1) -> str:
    """Keep a note,
    and say it back.

    Args:
        text (str): What to
            remember.

    Returns:
        The note.
    """
    workspace.memory.setdefault("notes", []).append(text)
    return text * times


def typed(
    title: Annotated[int, Field(ge=0, description="A count.")],
    json: bool = False,
    lines: list[int] | None = None,
    span: Span | None = None,
    mode: Literal["a", "b"] = "a",
    _text: "str" = "",
):
    return title, json, lines, span, mode, _text


def names(toolset):
    return [schema["function"]["name"] for schema in toolset.schemas]


def markup(name, **arguments):
    parameters = "".join(f"<parameter={key}>{value}</parameter>" for key, value in arguments.items())
    return f"<function={name}>{parameters}</function>"


@pytest.mark.parametrize(
    ("spec", "tools", "form"),
    [
        ("default", ["bash", "read", "write", "edit", "search", "outline", "run_tests", "submit"], JSON_FORM),
        ("bash", ["bash", "submit"], FENCE_FORM),
        ("r2e-gym", ["file_editor", "search", "execute_bash", "finish"], MARKUP_FORM),
        ([note, "read"], ["note", "read", "submit"], JSON_FORM),
        (["submit", "file_editor"], ["submit", "file_editor"], JSON_FORM),
    ],
)
def test_a_toolset_has_its_tools_and_syntax_and_can_end_the_episode(spec, tools, form, workspace):
    toolset = make_toolset(spec)
    assert names(toolset) == tools
    assert form in toolset.system_prompt
    assert len(toolset.system_prompt) < 1600
    assert toolset.act("I give up.", workspace).observation.endswith(form)
    assert not workspace.submitted
    assert toolset.act("```bash\nsubmit\n```", workspace).observation == "Submitted."
    assert workspace.submitted


def test_built_in_sets_are_shared_but_their_schemas_are_not():
    toolset = make_toolset("default")
    assert toolset is make_toolset("default")
    toolset.schemas[0]["function"]["parameters"]["properties"].clear()
    assert list(toolset.schemas[0]["function"]["parameters"]["properties"]) == ["command", "timeout"]


def test_a_schema_comes_from_the_signature_and_docstring():
    assert make_toolset([note]).schemas[0] == {
        "type": "function",
        "function": {
            "name": "note",
            "description": "Keep a note, and say it back.",
            "parameters": {
                "type": "object",
                "properties": {
                    "text": {"type": "string", "description": "What to remember."},
                    "times": {"type": "integer", "default": 1},
                },
                "required": ["text"],
            },
        },
    }
    properties = make_toolset([typed]).schemas[0]["function"]["parameters"]["properties"]
    assert properties["title"] == {"type": "integer", "minimum": 0, "description": "A count."}
    assert properties["lines"] == {"type": "array", "items": {"type": "integer"}}


def untyped(text): ...
def variadic(*texts: str): ...
def opaque(connection: socket.socket): ...
def unresolved(text: "Missing"): ...  # noqa: F821
def submit(): ...
async def waiting(text: str): ...


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("Default", "no toolset 'Default'"),
        (note, "list of functions"),
        (["grep"], "no built-in tool 'grep'"),
        ([note, note], "two tools named 'note'"),
        ([submit], "two tools named 'submit'"),
        ([untyped], "no type for text"),
        ([variadic], "named parameters"),
        ([opaque], "JSON cannot express"),
        ([unresolved], "Missing"),
        ([waiting], "async"),
        ([lambda: 1], "plain name"),
        ([3], "cannot be a tool"),
    ],
)
def test_a_bad_toolset_is_an_input_error(spec, message):
    with pytest.raises(InputError, match=message):
        make_toolset(spec)


def test_strings_are_coerced_to_the_declared_types(workspace):
    toolset = make_toolset([typed])
    action = markup("typed", title=" 3", json="True", lines="[1, -1]", span='{"first": 2}', _text="[1]")
    assert toolset.act(action, workspace).observation == str((3, True, [1, -1], Span(first=2), "a", "[1]"))
    left_out = {"name": "typed", "arguments": {"title": 0, "json": None, "lines": "None", "span": ""}}
    assert toolset.act(left_out, workspace).observation == str((0, False, None, None, "a", ""))


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("grep", {}, "There is no tool 'grep'. The tools are note, submit."),
        ("note", {}, "text: Field required. Use note(text, times?)."),
        ("note", {"text": "a", "times": "many"}, "times: Input should be a valid integer"),
        ("note", {"text": "a", "workspace": 1}, "workspace: No such argument"),
    ],
)
def test_a_wrong_call_gets_a_short_reply(name, arguments, expected, workspace):
    assert expected in make_toolset([note]).act(format_call(name, arguments), workspace).observation
    assert workspace.memory == {}


def test_calls_run_in_order_up_to_a_submit(workspace):
    action = markup("note", text="a") + markup("note", text="b") + markup("submit") + markup("note", text="c")
    reply = make_toolset([note]).act(action, workspace).observation
    assert reply == "[call 1: note]\na\n\n[call 2: note]\nb\n\n[call 3: submit]\nSubmitted."
    assert workspace.memory == {"notes": ["a", "b"]}


def test_a_result_tells_of_each_call_and_of_its_own_action_alone(workspace):
    toolset = make_toolset([note])
    result = toolset.act(markup("note") + markup("note", text="a"), workspace)
    assert (result.stop_reason, result.failed) == (None, True)
    assert result.call_replies == ("Error: text: Field required. Use note(text, times?).", "a")
    assert toolset.act("No call.", workspace)[1:] == (None, True, ())
    submitted = ActionResult("Submitted.", "submit", failed=False, call_replies=("Submitted.",))
    assert toolset.act(markup("submit"), workspace) == submitted


def test_calls_and_replies_are_bounded(workspace):
    action = markup("note", text="long", times=50_000) * 2 + markup("note", text="short") * 100
    reply = make_toolset([note]).act(action, workspace).observation
    assert len(workspace.memory["notes"]) == MAX_CALLS
    assert 0.99 * MAX_OBSERVATION_CHARS < len(reply) <= MAX_OBSERVATION_CHARS
    assert reply.count("short") == MAX_CALLS - 2
    assert reply.endswith(f"[Only the first {MAX_CALLS} of 102 calls were run.]")


def test_replies_hold_no_lone_surrogates(workspace):
    assert make_toolset([note]).act(markup("note", text="a\ud800"), workspace).observation == "a\ufffd"


def raising(error):
    def fail():
        raise error

    return make_toolset([fail])


def test_a_refusal_is_a_reply(workspace):
    assert raising(ToolError("Not now.")).act(markup("fail"), workspace).observation == "Error: Not now."
    assert (
        raising(OSError(28, "No space")).act(markup("fail"), workspace).observation == "Error: fail: No space"
    )


@pytest.mark.parametrize("error", [SandboxError("gone"), SandboxCrashed("down"), ValueError("a bug")])
def test_other_errors_pass_through(error, workspace):
    with pytest.raises(type(error)):
        raising(error).act(markup("fail"), workspace)


@pytest.mark.parametrize("spec", ["default", "r2e-gym"])
def test_odd_arguments_never_raise(spec, workspace):
    toolset, rng = make_toolset(spec), random.Random(0)
    texts = ["", " ", ".", "a.py", "a.py/b", "x", "\0", "\ud800", "\udce9", "-", "{}", "é" * 5000, "[" * 5000]
    numbers = [0, 1, -1, 10**5000, -(10**5000), float("nan"), float("inf"), "9" * 5000]
    others = [None, True, b"\xff", [], [1, 10**5000], {"a": 1}]
    for _ in range(1000):
        workspace.sandbox.write("a.py", b"def x():\r\n    pass # \xe9\n")
        workspace.submitted = False
        function = rng.choice(toolset.schemas)["function"]
        arguments = {}
        for name, schema in function["parameters"]["properties"].items():
            fitting = schema.get("enum", texts if schema["type"] == "string" else numbers)
            fitting = ["a.py"] if name == "path" else fitting
            if name in function["parameters"].get("required", []) or rng.random() < 0.5:
                arguments[name] = rng.choice(fitting if rng.random() < 0.8 else texts + numbers + others)
        reply = toolset.act({"name": function["name"], "arguments": arguments}, workspace).observation
        assert len(reply.encode()) < MAX_OBSERVATION_CHARS
