import contextlib
import json
import pickle
import random

import pytest

from repairgym.envs.actions import JSON_FORM, ActionError, ToolCall, format_call, parse_action

LS = ToolCall("bash", {"command": "ls"})
SUBMIT = ToolCall("submit", {})
LS_JSON = '{"name": "bash", "arguments": {"command": "ls"}}'
LS_MARKUP = "<function=bash><parameter=command>ls</parameter></function>"
LS_FENCE = "```bash\nls\n```"
LS_TEXTS = [LS_JSON, f"<tool_call>{LS_JSON}</tool_call>", LS_MARKUP, LS_FENCE]
FRAGMENTS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<function=f>", "</function>"),
    *("<parameter=k>", "</parameter>", "```bash\n", "```", "\n", "\r\n", " ", "cat <<EOF\n", "EOF\n"),
    *('{"name": ', '"arguments": ', '{"function": ', '"x"', "{", "}", "[", "]", ",", '"', "\\", "null"),
    *("1e999", "\0", "\udc80", "é", "submit", *LS_TEXTS),
]


def noise(rng, fragments=FRAGMENTS):
    return "".join(rng.choices(fragments, k=rng.randrange(12)))


@pytest.mark.parametrize(
    "action",
    [
        *LS_TEXTS,
        json.loads(LS_JSON),
        {"id": "1", "type": "function", "function": {"name": "bash", "arguments": '{"command": "ls"}'}},
        '{"type": "function", "function": {"name": "bash", "arguments": "{\\"command\\": \\"ls\\"}"}}',
        '{"arguments": {"command": "ls"}, "name": "bash"}',
        '{"name": "bash", "parameters": {"command": "ls"}}',
        f"[{LS_JSON}]",
        f"Let me look. {LS_JSON} That should do.",
        f"```json\n{LS_JSON}\n```",
        f"<tool_call>\n{LS_JSON}",
        f"<tool_call>\n```json\n{LS_JSON}\n```\n</tool_call>",
        "<tool_call>\n<function=bash>\n<parameter=command>\nls\n</parameter>\n</function>\n</tool_call>",
        "<function=bash>\n  <parameter=command>ls</parameter>\n",
        "Look: ```sh\nls```",
        "```bash\r\nls\r\n```\r\n",
        "1. List:\n   ```bash\n   ls\n   ```",
        f'The row {{"name": "Ann", "age": 3}} and {{"name": x}} fail. I use <tool_call> tags. {LS_JSON}',
        f"It mishandles `<think>` and `<function=x>`. {LS_JSON}",
    ],
)
def test_each_syntax_gives_the_same_call(action):
    assert parse_action(action) == [LS]


@pytest.mark.parametrize(
    "action",
    [
        {"name": "submit"},
        'Done.\n{"name": "submit"}',
        '{"name": "submit", "arguments": null}',
        '{"name": "submit", "arguments": ""}',
        "<function=submit></function>",
        "```bash\n submit \n```",
    ],
)
def test_a_call_may_have_no_arguments(action):
    assert parse_action(action) == [SUBMIT]


def test_calls_keep_their_order_across_syntaxes():
    action = f'{LS_FENCE}\n<function=submit></function>[{LS_JSON}, {{"name": "submit"}}]'
    assert parse_action(action) == [LS, SUBMIT, LS, SUBMIT]


def test_raw_newlines_are_allowed_in_json_strings():
    assert parse_action('{"name": "f", "arguments": {"k": "a\n\tb"}}') == [ToolCall("f", {"k": "a\n\tb"})]


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ("    x = 1 ", "    x = 1 "),
        ("\n    x\n\ty\n", "    x\n\ty"),
        ("\n\nx\n\n", "\nx\n"),
        ("x\n", "x\n"),
        ("", ""),
        ("a </parameter> b </function> c", "a </parameter> b </function> c"),
    ],
)
def test_markup_keeps_a_value_but_for_its_layout(written, value):
    action = f"<function=f><parameter=k>{written}</parameter></function>"
    assert parse_action(action) == [ToolCall("f", {"k": value})]


@pytest.mark.parametrize(
    "thought",
    [*LS_TEXTS, "I could use <function=bash> or", '<tool_call>{"name": "bash", ...', "```bash\nrm x\n"],
)
@pytest.mark.parametrize("opening", ["<think>", ""])
@pytest.mark.parametrize("answer", LS_TEXTS[1:])
def test_calls_in_a_thought_do_not_run(opening, thought, answer):
    assert parse_action(f"{opening}{thought}\n</think>\n{answer}") == [LS]


def test_an_unclosed_thought_runs_to_the_end():
    assert parse_action(f"{LS_JSON}<think>{LS_MARKUP}") == [LS]
    with pytest.raises(ActionError, match="<think> was not closed"):
        parse_action(f"<think>{LS_JSON}")


def test_a_stray_closing_tag_after_a_thought_drops_nothing():
    assert parse_action(f"<think>a</think>{LS_JSON}</think>") == [LS]


@pytest.mark.parametrize("content", [*LS_TEXTS, "<think>", "</think>", "</tool_call>", "```\nplain\n```"])
def test_syntax_inside_arguments_is_text(content):
    content = f"before\n{content}\nafter"
    expected = [ToolCall("write", {"content": content}), LS]
    assert parse_action(format_call("write", {"content": content}) + LS_JSON) == expected
    markup = f"<function=write><parameter=content>{content}</parameter></function>"
    assert parse_action(markup + LS_JSON) == expected
    command = f"cat > notes.md <<'EOF'\n{content}\nEOF"
    assert parse_action(f"```bash\n{command}\n```\n{LS_JSON}") == [ToolCall("bash", {"command": command}), LS]


def test_a_shift_is_no_here_document():
    assert parse_action("```bash\necho $((1 << n))\n```")[0].arguments == {"command": "echo $((1 << n))"}


@pytest.mark.parametrize(
    ("action", "problem"),
    [
        *((action, "No tool call") for action in ("", "Done.", "```python\nx\n```", None, 7, b"ls", [])),
        ({"arguments": {}}, 'no "name"'),
        ({"name": "bash", "command": "ls"}, 'no "arguments"'),
        ({"name": "bash", "arguments": {1: 2}}, "not a JSON object"),
        ('{"name": "bash", "arguments": [1]}', "not a JSON object"),
        ('{"name": "bash", "arguments": "ls"}', "not valid JSON"),
        ("<tool_call>{'name': 'bash'}</tool_call>", "not valid JSON"),
        ('{"name": "write", "arguments": {"content": "```bash\nls\n```', "not valid JSON"),
        ('{"name": "edit", "arguments": {"old": }}\n{"name": "submit"}', "not valid JSON"),
        ("<function=write><parameter=content>\n```bash\nls\n```", "not closed"),
        ("<function=bash>ls</function>", "may hold only"),
        ("```bash\nrm -r build/tm", "no closing fence"),
    ],
)
def test_a_broken_action_gets_the_cause_and_the_right_form(action, problem):
    with pytest.raises(ActionError, match=problem) as caught:
        parse_action(action)
    assert str(caught.value).endswith(JSON_FORM)
    assert len(str(caught.value)) < 400
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


@pytest.mark.parametrize("prefix", ["", '{"name": "f", "arguments": ', "```bash\n", "<function=f>"])
@pytest.mark.parametrize(
    "unit",
    ["[", "9", "`", " ", "<<a", '{"name":', '{"name":"', "<think>", "<parameter=k>", "```sh\n" + "x" * 50],
)
def test_long_repetitive_input_ends(prefix, unit):
    # Quadratic work on this much text would not end in any test run.
    with contextlib.suppress(ActionError):
        parse_action(prefix + unit * (300_000 // len(unit)) + "!")


def test_random_text_raises_nothing_else():
    rng = random.Random(0)
    for _ in range(20_000):
        with contextlib.suppress(ActionError):
            assert parse_action(noise(rng))


def test_formatted_calls_parse_back_whatever_they_hold():
    rng = random.Random(1)
    thought_fragments = [fragment for fragment in FRAGMENTS if fragment != "</think>"]
    for _ in range(2000):
        calls = [ToolCall(noise(rng), {noise(rng): noise(rng)}) for _ in range(rng.randint(1, 3))]
        action = "\n".join(format_call(call.name, call.arguments) for call in calls)
        action.encode()
        assert parse_action(f"<think>{noise(rng, thought_fragments)}</think>{action}") == calls
