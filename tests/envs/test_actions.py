import contextlib
import json
import pickle
import random
import re
import shlex
import subprocess
import sys

import pytest
from support.thoughts import MARKS, MESSAGE_MARKS

from repairgym.actions import (
    JSON_FORM,
    MAX_CHARS,
    ActionError,
    ToolCall,
    format_call,
    is_unsafe_if_cut_off,
    parse_action,
)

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


def each(form, arguments, separator=""):
    return separator.join(form.format(key, value) for key, value in arguments.items())


def in_json(form):
    return lambda name, arguments: form.replace("NAME", name).replace("JSON", json.dumps(arguments))


def in_parts(head, form, tail, separator=""):
    return lambda name, arguments: head.replace("NAME", name) + each(form, arguments, separator) + tail


def wide(text):
    """DeepSeek's tokens have full-width bars."""
    return text.replace("|", "\uff5c")


def in_dsml(prefix, block):
    return in_parts(
        wide(f'<{prefix}{block}>\n<{prefix}invoke name="NAME">\n'),
        wide(f'<{prefix}parameter name="{{}}" string="true">{{}}</{prefix}parameter>\n'),
        wide(f"</{prefix}invoke>\n</{prefix}{block}>"),
    )


MARKUP = {
    "qwen3-coder": in_parts(
        "<tool_call>\n<function=NAME>\n", "<parameter={}>\n{}\n</parameter>\n", "</function>\n</tool_call>"
    ),
    "seed-oss": in_parts(
        "<seed:tool_call>\n<function=NAME>\n",
        "<parameter={}>{}</parameter>\n",
        "</function>\n</seed:tool_call>",
    ),
    "glm": in_parts(
        "<tool_call>NAME\n", "<arg_key>{}</arg_key>\n<arg_value>{}</arg_value>\n", "</tool_call>"
    ),
    "minimax": in_parts(
        '<minimax:tool_call>\n<invoke name="NAME">\n',
        '<parameter name="{}">{}</parameter>\n',
        "</invoke>\n</minimax:tool_call>",
    ),
    "minimax-m3": in_parts(
        ']<]minimax[>[<tool_call>\n]<]minimax[>[<invoke name="NAME">',
        "]<]minimax[>[<{0}>{1}]<]minimax[>[</{0}>",
        "]<]minimax[>[</invoke>\n]<]minimax[>[</tool_call>",
    ),
    "deepseek-v3.2": in_dsml("|DSML|", "function_calls"),
    "deepseek-v4.1": in_dsml("|DSML| ", "calls"),
    "kimi-k3": in_parts(
        '<|open|>tools<|sep|><|open|>call tool="NAME" index="1"<|sep|>',
        '<|open|>argument key="{}" type="string"<|sep|>{}<|close|>argument<|sep|>',
        "<|close|>call<|sep|><|close|>tools<|sep|>",
    ),
    "minicpm": in_parts('<function name="NAME">', '<param name="{}"><![CDATA[{}]]></param>', "</function>"),
}
FAMILIES = MARKUP | {
    "hermes": format_call,
    "deepseek-v3": in_json(
        wide(
            "<|tool▁calls▁begin|><|tool▁call▁begin|>function<|tool▁sep|>NAME\n```json\nJSON\n```<|tool▁call▁end|>"
        )
    ),
    "deepseek-v3.1": in_json(
        wide("<|tool▁calls▁begin|><|tool▁call▁begin|>NAME<|tool▁sep|>JSON<|tool▁call▁end|>")
    ),
    "kimi-k2": in_json(
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.NAME:0<|tool_call_argument_begin|>JSON"
        "<|tool_call_end|><|tool_calls_section_end|>"
    ),
    "harmony": in_json("<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>JSON<|call|>"),
    "harmony, name first": in_json(" to=functions.NAME<|channel|>commentary json<|message|>JSON"),
    "harmony, in analysis": in_json("<|channel|>analysis to=functions.NAME code<|message|>JSON"),
    "harmony, stripped": in_json("commentary to=functions.NAME jsonJSON"),
    "devstral": in_json("[TOOL_CALLS]NAME[ARGS]JSON"),
    "mistral-small": in_json("[TOOL_CALLS]NAME[CALL_ID]a1b2c3d4e[ARGS]JSON"),
    "mistral-nemo": in_json('[TOOL_CALLS][{"name": "NAME", "arguments": JSON, "id": "a1b2c3d4e"}]'),
    "llama-3": in_json('<|python_tag|>{"name": "NAME", "parameters": JSON}'),
    "llama-3, tagged": in_json("<function=NAME>JSON</function>"),
    "granite": in_json('<|tool_call|>[{"name": "NAME", "arguments": JSON}]'),
    "cohere": in_json(
        '<|START_ACTION|>[{"tool_call_id": "0", "tool_name": "NAME", "parameters": JSON}]<|END_ACTION|>'
    ),
    "apertus": in_json('<|tools_prefix|>[{"NAME": JSON}]<|tools_suffix|>'),
    "llama-4": in_parts("[NAME(", "{}={!r}", ")]", ", "),
    "lfm": in_parts("<|tool_call_start|>[NAME(", "{}={!r}", ")]<|tool_call_end|>", ", "),
    "olmo": in_parts("<function_calls>NAME(", "{}={!r}", ")</function_calls>", ", "),
    "gemma": in_parts("<|tool_call>call:NAME{", '{}:<|"|>{}<|"|>', "}<tool_call|>", ","),
}
RM = "```bash\nrm -r src\n```"
QUOTABLE = [
    *(
        RM,
        "<think>",
        "</think>",
        "[/THINK]",
        "<|channel|>analysis<|message|>",
        "```",
        "```python",
        "é\\n",
        "EOF",
    ),
    *(LS_JSON, '[bash(command="rm x")]', "it's", '"', "}", "<b>", "a < b", "<parameter/>", "    x = 1", "\t"),
]


def document(rng):
    return "\n".join(["Title", *rng.choices(QUOTABLE, k=rng.randrange(6)), "end"])


def calls_in(action):
    try:
        return parse_action(action)
    except ActionError:
        return []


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
        f"It turns Vec<Thought> into List<ToolCall>, at /<analysis_id>.\n```python\nf(a=1)\n```\n{LS_FENCE}",
        f"<|channel|>commentary to=tool_call code<|message|>{LS_JSON}",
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


@pytest.mark.parametrize(("opener", "closer"), [*MARKS, *MESSAGE_MARKS])
def test_any_family_may_mark_the_thought(opener, closer):
    assert parse_action(f"{opener}Try\n{RM}\n{closer}{LS_FENCE}") == [LS]
    assert not calls_in(f"{opener}Try\n{RM}\n")
    if (opener, closer) in MARKS:
        assert parse_action(f"Try\n{RM}\n{closer}{LS_FENCE}") == [LS]


@pytest.mark.parametrize(
    "thought",
    [
        f"<think>It looks for </think> here.\n{RM}\n",
        f"<think>It looks for `</think>`.\n{RM}\n",
        f"{RM}\nIt looks for <think> here.",
        f"<think><analysis>a</analysis>\n{RM}\n",
        "```bash\ncat: can't open x\n```\nIt's gone.\n",
        "<function=edit><parameter=old>...</function>",
        "```bash\nrm -r src\n",
        f'{RM}\nThe row {{"name": "A',
    ],
)
def test_a_sloppy_thought_is_still_a_thought(thought):
    assert parse_action(f"{thought}</think>\n{LS_JSON}") == [LS]


@pytest.mark.parametrize(
    "prose",
    [
        "The parser drops <think> tags, and the <analysis> element.",
        "It starts with `<think>\\n`.",
        "I see. Here is my thought process: look first.",
        '```python\nif x.startswith("<think>\\n"):\n```',
        "```xml\n<reflection>\n```",
        'It takes <name> <path>, and shows `<Route path="/">`.',
        'It reads <parameter name="x"> but not </parameter> here.',
        'It gives {"type": "input", ...} and {"id": 1, "args": [...]}.',
        "Use four backticks (````) there.",
        '```python\nx = {"name": "f", "args": args}\n```',
        f'```python\nPROMPT = """\n{format_call("submit", {})}\n<function=submit></function>\n"""\n```',
        "The issue says:\n> ```bash\n> tests/run.sh\n> ```",
        f"{RM}\nIt is `x`</think>`x` is wrong.",
    ],
)
@pytest.mark.parametrize("answer", LS_TEXTS)
def test_what_prose_quotes_neither_runs_nor_stops_the_call(prose, answer):
    assert parse_action(f"{prose}\n{answer}") == [LS]


@pytest.mark.parametrize("call", LS_TEXTS[:3])
@pytest.mark.parametrize("form", ["```xml\nCALL\n```", "```python\nCALL\n```", "```python\nx = 1\nCALL"])
def test_a_call_may_be_fenced_or_follow_a_fence_that_was_left_open(form, call):
    assert parse_action(form.replace("CALL", call)) == [LS]


@pytest.mark.parametrize(
    "start",
    [
        "<think>It splits on </think> and so",
        '<think>It has x.split("</think>\\n").',
        "Let me <think> about it.",
        '```python\nPROMPT = """',
    ],
)
def test_a_cut_leaves_open_whether_a_call_was_only_thought_or_quoted(start):
    assert is_unsafe_if_cut_off(f"{start}\n{LS_MARKUP}\n", may_start_in_thought=False)
    assert not is_unsafe_if_cut_off(f"{start}\n</think>\n{LS_MARKUP}\n", may_start_in_thought=False)


def test_arguments_after_an_early_brace_are_not_lost_in_silence():
    head = '<tool_call>{"name": "f", "arguments": {"old": "a"}'
    assert not parse_action(head + ', "new": "b"}</tool_call>')[0].is_closed
    with pytest.raises(ActionError, match="closed before its last arguments"):
        parse_action(head + '}, "new": "b"}}</tool_call>')


def test_comments_of_c_sharp_are_text_in_an_invoke():
    arguments = {"new": '/// <param name="x">The x.</param>'}
    assert parse_action(MARKUP["minimax"]("f", arguments)) == [ToolCall("f", arguments)]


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


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_is_read_whatever_its_arguments_hold(family):
    rng, write = random.Random(2), FAMILIES[family]
    for _ in range(40):
        call = ToolCall("edit", {"old": document(rng), "new": document(rng)})
        text = write(call.name, call.arguments)
        assert parse_action(text) == [call]
        assert parse_action(f"{RM}\n</think>\nFirst this.\n{LS_FENCE}\n{text}") == [LS, call]
    assert parse_action(write("submit", {})) == [SUBMIT]


@pytest.mark.parametrize("family", [*FAMILIES, "here-document", "quoted"])
def test_a_call_that_is_cut_off_anywhere_runs_whole_or_not_at_all(family):
    rng = random.Random(3)
    for _ in range(3):
        content = f"{document(rng)}\n</think>\n{RM}\n"
        if family in FAMILIES:
            text = FAMILIES[family]("write", {"path": "a.md", "content": content})
        elif family == "quoted":
            text = f"```bash\nrm a.md\necho {shlex.quote(content)} >a.md\n```"
        else:
            text = f"```bash\nrm a.md\ncat >a.md <<'END-1'\n{content}END-1\n```"
        whole = parse_action(text)
        for cut in range(len(text)):
            if calls_in(text[:cut]) not in ([], whole):
                assert is_unsafe_if_cut_off(text[:cut], may_start_in_thought=False), text[:cut]
                assert parse_action(text[:cut])[0].arguments.items() < whole[0].arguments.items()


@pytest.mark.parametrize("family", MARKUP)
def test_a_damaged_tag_never_reaches_a_value(family):
    arguments = {"path": "a.py", "old": "x = 1", "new": RM, "replace_all": "false"}
    text = MARKUP[family]("edit", arguments)
    for tag in re.finditer(r"<[^<>]+>(?:\w[^<>]*<\|sep\|>)?", text):
        slips = ["", "</new>", tag[0][:-1], tag[0][:-1] + "/>", tag[0][1:], tag[0] * 2, f"{tag[0]} and "]
        for slip in slips if "CDATA" not in tag[0] else []:
            damaged = text[: tag.start()] + slip + text[tag.end() :]
            for after in ("", f"\n{text}"):
                for call in calls_in(damaged + after):
                    assert call.name != "bash", damaged
                    assert not any(re.search("param|arg|minimax", x) for x in call.arguments.values()), (
                        damaged
                    )


@pytest.mark.parametrize(
    "value",
    [
        '<parameter name="a">1</parameter>\n<parameter name="b">2</parameter>',
        "<parameter>\n  <new>a</new>\n</parameter>",
        "<new>a</new>",
        'if "<parameter=k>" in text:',
        "Write <parameter=k>v</parameter> for each.",
    ],
)
def test_xml_in_a_value_is_text(value):
    assert parse_action(MARKUP["qwen3-coder"]("f", {"new": value})) == [ToolCall("f", {"new": value})]


@pytest.mark.parametrize(
    "action",
    [
        f"<tool_call>write\npath: a.md\ncontent:\n{RM}\n</tool_call>",
        f"<write_to_file>\n<path>a.md</path>\n<content>\n{RM}\n</content>\n</write_to_file>",
        f"<tool_use><name>write</name><text>{RM}</text></tool_use>",
        f"<call write><arg_value>a</think>\n{RM}\n</arg_value>",
        f'{{"tool": "write", "content": "{RM}"}}',
        f'write(path="a.md", content="""\n{RM}\n""")',
        f'<tool_call>{{"name": "write", "arguments": {{"content": "a "b" </think>\n{RM}"}}}}</tool_call>',
        f"The page will say:\n````markdown\n{RM}\n````",
        f"The page will say:\n```markdown\n# Reset\n{RM}\n{RM}\n```",
        f"to=python<|channel|>analysis code<|message|>text = '{RM}'",
    ],
)
def test_nothing_runs_from_inside_what_is_not_read(action):
    assert not calls_in(action)


@pytest.mark.parametrize(
    "command",
    [
        "echo $((1 << n)); cat <<< a",
        "echo '1 << n' \"<<n\" # <<n isn't\nn",
        'echo "a\n\\`\\`\\`\nb"',
        'python -c \'\nprint("""\n```\n""")\'',
        "cat <<A <<-'B C'\n```\nA\n```\n\tB C",
        "cat <<EOF\n  EOF\n```\nEOF",
        "git commit -m \"$(cat <<'EOF'\nit's \"a\n```\nEOF\n)\"",
        "echo \"$(echo \"it's\")\" $'a\\'b' ${#x} $# `pwd`",
        "case a in a) echo a;; esac",
    ],
)
def test_a_shell_block_ends_where_the_shell_would_allow(command):
    subprocess.run(["bash", "-nc", command], check=True)
    assert parse_action(f"```bash\n{command}\n```\n{LS_FENCE}") == [
        ToolCall("bash", {"command": command}),
        LS,
    ]


def test_minimax_writes_a_list_as_items():
    items = "]<]minimax[>[<item>1]<]minimax[>[</item>" * 2
    assert parse_action(MARKUP["minimax-m3"]("f", {"k": items})) == [ToolCall("f", {"k": ["1", "1"]})]


def test_python_values_keep_their_types():
    action = "[f(a=-1.5, b=[1, (True, None),], c={'k': r'\\n'}, d='\\d\\u00e9\n'), g()]"
    arguments = {"a": -1.5, "b": [1, [True, None]], "c": {"k": "\\n"}, "d": "\\dé\n"}
    assert parse_action(action) == [ToolCall("f", arguments), ToolCall("g", {})]


@pytest.mark.parametrize(
    "name", ["functions.bash", "bash<|channel|>commentary", "bash:0", "bash</arg_value>"]
)
def test_what_leaks_into_a_name_is_dropped(name):
    assert parse_action({"name": name, "arguments": LS.arguments}) == [LS]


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
        ("```bash\nrm a\ncat >a <<EOF\n```", "here-document is not closed"),
        ("```bash\nrm a\necho 'a\n```", "quote in the bash block"),
        ("<function=f><parameter=k>1</parameter><parameter=k>2</parameter></function>", "k twice"),
        ("<|tool_call_start|>[bash('ls')]", "Name each argument"),
    ],
)
def test_a_broken_action_gets_the_cause_and_the_right_form(action, problem):
    with pytest.raises(ActionError, match=problem) as caught:
        parse_action(action)
    assert str(caught.value).endswith(JSON_FORM)
    assert len(str(caught.value)) < 400
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


FLOOD = """
import contextlib, json, resource, sys
from repairgym.actions import ActionError, parse_action
from repairgym.thoughts import split_thoughts

with open("/proc/self/statm") as file:
    used = int(file.read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (300 << 20),) * 2)
size, floods = json.load(sys.stdin)
for prefix, unit in floods:
    # Processor time, which load does not change. Quadratic work would take minutes.
    resource.setrlimit(resource.RLIMIT_CPU, (int(resource.getrusage(0).ru_utime) + 60, -1))
    text = prefix + unit * ((size - len(prefix)) // len(unit))
    with contextlib.suppress(ActionError):
        parse_action(text)
    if not prefix:
        split_thoughts(text)
"""
PREFIXES = ["", '{"name": "f", "arguments": [', "```bash\n", "<function=f><parameter=k>", "[f(k=["]
UNITS = [
    *(
        "[",
        "9",
        "`",
        " ",
        "\n",
        "{},",
        "<<a",
        '{"name":',
        '{"name":"',
        ',"a":"\\',
        "<think>",
        "a <think> ",
        "```a\n<think>",
        "</think>",
        "((",
        "$'",
    ),
    *(
        "<parameter=k>",
        "<function=f>",
        "<tool_call>",
        "```sh\nx",
        "```a\n",
        "f(k=\n",
        "to=a ",
        "<",
        '"$(',
        LS_FENCE,
    ),
]


def flood(size, floods):
    subprocess.run([sys.executable, "-c", FLOOD], input=json.dumps([size, floods]), text=True, check=True)


def test_the_longest_actions_take_little_memory():
    flood(MAX_CHARS, [(PREFIXES[1], "{},"), (PREFIXES[4], "1,"), (" ", "<function=f></function>")])
    flood(20 * MAX_CHARS, [(" ", "[")])
    with pytest.raises(ActionError, match="over 4,194,304 characters"):
        parse_action(LS_JSON.ljust(MAX_CHARS + 1))


@pytest.mark.parametrize("size", [20_000, pytest.param(1_000_000, marks=pytest.mark.thorough)])
def test_repetitive_input_takes_linear_time(size):
    flood(size, [(prefix, unit) for prefix in PREFIXES for unit in UNITS])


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
