"""Tells what a model thought from what it answered, whichever family's marks it uses."""

import re
from typing import NamedTuple

_TAG = (
    r"(?!(?<=\w<)[A-Z][a-z])"  # Not a type's parameter, as in Vec<Thought>.
    r"(?i:(?:\w{1,16}[:_|])?think(?:ing)?(?::\w{1,16}|_fast|_faster|_never_used_\w{32})?"
    r"|thoughts?|reasoning|reflection|scratch_?pad|analysis|inner_monologue)"
)
_FINAL_CHANNEL = r"<\|channel\|>final(?:<\|message\|>)?"
# Each of these ends only thoughts, so alone it shows that the chat template opened one.
_PAIRS = {
    rf"<{_TAG}>": rf"</{_TAG}>",
    r"\[THINK\]": r"\[/THINK\]",  # Mistral
    "◁think▷": "◁/think▷",  # Kimi
    r"<\|open\|>think<\|sep\|>": r"<\|close\|>think<\|sep\|>",  # Kimi K3
    r"<\|START_THINKING\|>": r"<\|END_THINKING\|>",  # Cohere
    r"<\|channel>thought": r"<channel\|>",  # Gemma
    "<unused94>": "<unused95>",  # MedGemma
    r"\[unused16\]": r"\[unused17\]",  # Pangu
    r"<\|inner_prefix\|>": r"<\|inner_suffix\|>",  # Apertus
    r"<\|begin_of_thought\|>": r"<\|end_of_thought\|>",  # OpenThinker
    "Here are my reasoning steps:": r"\[BEGIN FINAL RESPONSE\]",  # Apriel
    # Harmony, from a server that drops special tokens.
    r"\Aanalysis(?=[A-Z])": r"assistant(?:final|(?:commentary|analysis)(?= to=))",
}
# Each of these closers has other uses, so alone it shows nothing.
_MESSAGES = {
    r"<\|channel\|>analysis(?! to=)(?:<\|message\|>)?": rf"<\|end\|>|<\|start\|>|{_FINAL_CHANNEL}",  # Harmony
    r"<\|think\|>": r"<\|end\|>",  # Solar
    r"<\|content_thinking\|>": r"<\|end_message\|>",  # Inkling
    r"to=self<\|message\|>": r"<\|eo[mt]\|>",  # Muse
    r"\AHere is my thought process:": "Here is my response:",  # Granite
}
_CLOSERS = [(re.compile(opener), re.compile(closer)) for opener, closer in (_PAIRS | _MESSAGES).items()]

CLOSER = "|".join([*_PAIRS.values(), _FINAL_CHANNEL])
"""A pattern for the marks that end a thought wherever it began."""
MARK = rf"(?P<opener>{'|'.join(_PAIRS | _MESSAGES)})|(?P<closer>{CLOSER})"
"""A pattern for a thought's `opener` or `closer`, to be joined with those of what a reader looks for."""

PROMPT_END_TOKENS = 32
"""How many of a prompt's last tokens are enough to show whether it opens a thought."""

_MARK_OR_CODE = re.compile(
    rf"(?=[<\[◁Hat`])(?:{MARK}|(?P<edit>^<<<<<<< SEARCH)|(?P<fence>(?<!`)`{{3,}}+)\w++[ \t\r]*+\n)", re.M
)
_EDIT_BOUNDARY = re.compile(r"^(?:<<<<<<< SEARCH|(?P<end>>>>>>>> REPLACE))", re.M)
# An edit has its own end, and its lines may hold fences.
_FENCE_BOUNDARY = re.compile(r"^[ \t]*+`{3,}+(?P<end>[ \t\r]*+$)?|```\w++[ \t\r]*+\n|^<<<<<<< SEARCH", re.M)
_STARTS_QUOTATION = re.compile(r"""(?<=[\s(\[=][`"'])|(?<=\W[bfr]["'])""")
_AFTER_WORD = re.compile(r"(?<=[\w,] )")


class Thought(NamedTuple):
    opener: str
    """The mark that opened it, or "" if the chat template did."""
    text: str


class SplitReply(NamedTuple):
    thoughts: list[Thought]
    """The thoughts that were closed."""
    answer: str
    unclosed: str
    """The opener of the thought in which the reply ends, if it does."""


def split_thoughts(reply: str) -> SplitReply:
    """Take the thoughts out of a reply. A mark in quotes, a code block or an edit is only text."""
    thoughts: list[Thought] = []
    parts: list[str] = []
    kept_from = position = 0
    while mark := _MARK_OR_CODE.search(reply, position):
        position = mark.end()
        if mark["edit"] or mark["fence"]:
            boundary = (_EDIT_BOUNDARY if mark["edit"] else _FENCE_BOUNDARY).search(reply, position)
            if boundary and boundary["end"] is not None:
                position = boundary.end()
        elif not (is_quoted(mark) or is_mentioned_opener(mark)):
            parts.append(reply[kept_from : mark.start()])
            if not (closer := closer_of(mark)):
                return SplitReply(thoughts, "".join(parts).lstrip(), mark[0])
            if ends_earlier_thought(mark, has_thought=bool(thoughts)):
                thoughts.append(Thought("", "".join(parts)))
                parts = []
            if mark["opener"]:
                thoughts.append(Thought(mark[0], reply[position : closer.start()]))
            kept_from = position = closer.end()
    answer = "".join([*parts, reply[kept_from:]])
    return SplitReply(thoughts, answer.lstrip() if thoughts else answer, "")


def closer_of(mark: re.Match[str]) -> re.Match[str] | None:
    """Find the mark that ends the thought, which is `mark` itself if that is a closer."""
    if mark["closer"]:
        return mark
    pattern = next(closer for opener, closer in _CLOSERS if opener.match(mark.string, mark.start()))
    for closer in pattern.finditer(mark.string, mark.end()):
        is_other_tag = closer[0].startswith("</") and _tag_name(closer[0]) != _tag_name(mark[0])
        if not (is_other_tag or is_quoted(closer)):
            return closer
    return None


def closing_mark(prompt_end: str) -> str:
    """Return the text that ends a thought which the end of a prompt leaves open, or "" if there is none."""
    opener = split_thoughts(prompt_end).unclosed
    if re.fullmatch(f"<{_TAG}>", opener):
        return f"</{opener[1:]}"
    return next((y.replace("\\", "") for x, y in _PAIRS.items() if re.fullmatch(x, opener)), "")


def ends_earlier_thought(mark: re.Match[str], *, has_thought: bool) -> bool:
    """Tell whether all that stands before the mark of a closed thought was thought too.

    A lone closer shows that the template opened a thought, or that an earlier closer was only mentioned. So
    does an opener in mid-sentence. Some models just repeat the closer as their last word.
    """
    if mark["opener"]:
        return not has_thought and mark[0].startswith("<") and "|" not in mark[0] and not starts_line(mark)
    return not has_thought or bool(mark.string[mark.end() : mark.end() + 80].strip())


def is_quoted(mark: re.Match[str]) -> bool:
    """Tell whether a mark stands between a pair of quotes or backticks, as when prose mentions it."""
    before, after = mark.string[mark.start() - 1 : mark.start()], mark.string[mark.end() : mark.end() + 2]
    if before == "`" and re.match(r"[\w)`]", mark.string[max(0, mark.start() - 2) : mark.start() - 1]):
        return False  # The backtick ends code, and the one after the mark starts other code.
    return before in ("`", '"', "'") and after[:1] == before and after != "``"


def may_be_mentioned(mark: re.Match[str]) -> bool:
    """Tell whether a mark starts a quotation or stands as a word of a sentence, which is weak evidence."""
    text, start, end = mark.string, mark.start(), mark.end()
    is_word = _AFTER_WORD.match(text, start) and text.startswith((" ", ".", ",", ")"), end)
    return bool(is_word or _STARTS_QUOTATION.match(text, start))


def is_mentioned_opener(mark: re.Match[str]) -> bool:
    """Tell whether prose only names an opening tag, as in "it drops <think> tags", with no closer nearby."""
    if not (mark["opener"] and re.fullmatch(r"<[\w:]++>", mark[0]) and may_be_mentioned(mark)):
        return False
    return f"</{mark[0][1:]}" not in mark.string[mark.end() : mark.end() + 200]


def starts_line(mark: re.Match[str]) -> bool:
    """Tell whether a mark follows a line break or other markup, and not words."""
    return mark.string[max(0, mark.start() - 80) : mark.start()].rstrip(" \t")[-1:] in "\n>}]`▷"


def _tag_name(tag: str) -> str:
    return tag.strip("</>").lower().removesuffix("ing")
