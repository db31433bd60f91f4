"""Reads a fenced shell block as a call. The shell's own quoting decides which fence is the last."""

import re

from repairgym import thoughts
from repairgym.actions.calls import ActionError, BrokenCall, ToolCall

_COMMAND_TOKEN = re.compile(
    rf"""(?P<fence>`{{3,}}+)(?P<language>\w)?
    | (?P<thought>(?<=\n)(?-x:{thoughts.CLOSER})|(?-x:{thoughts.CLOSER})(?=[ \t\r]*+\n))
    | \\[\s\S] | <<<
    | \(\((?:[^()\n]|\([^()\n]*+\))*+\)\)                      # Arithmetic, in which << shifts.
    | \$'(?:[^'\\]++|\\[\s\S])*+'
    | (?<=[a-zA-Z])'(?=(?:s|t|d|m|re|ve|ll)\ [^'\n]*+\n)         # An apostrophe, which bash will report.
    | '[^']*+' | (?P<unclosed>')
    | (?<![^\s;&|(])\#(?:[^\n`]++|`(?!``[ \t\r]*+(?:\n|\Z)))*+  # A comment, up to a fence that ends its line.
    | <<(?P<tabs>-?)[ \t]*+(?P<word>(?:'[^'\n]*+'|"[^"\n]*+"|[^\s;&|<>()'"`])++)
    | (?P<open>["(]) | (?P<close>\)) | (?P<newline>\n)
    """,
    re.VERBOSE,
)
_QUOTED_TOKEN = re.compile(r"""\\[\s\S]|(?P<open>\$\((?!\())|(?P<close>")""")
_LINE = re.compile(r"[^\n]*+\n|[^\n]++")


def read_shell(opener: re.Match[str]) -> tuple[ToolCall, int]:
    text = opener.string
    margin = text[text.rfind("\n", 0, opener.start()) + 1 : opener.start()]
    margin = margin if margin.isspace() else ""
    fence = _find_closing_fence(opener, margin)
    command = text[opener.end() : fence.start()]
    if opener[0].endswith("\r\n"):
        command = command.replace("\r\n", "\n")
    command = command.removeprefix(margin).replace(f"\n{margin}", "\n").removesuffix("\n")
    call = ToolCall("submit", {}) if command.strip() == "submit" else ToolCall("bash", {"command": command})
    return call, fence.end("fence")


def _find_closing_fence(opener: re.Match[str], margin: str) -> re.Match[str]:
    text, position = opener.string, opener.end()
    problem = "The bash block has no closing fence."
    nesting: list[str] = []
    here_documents: list[re.Match[str]] = []
    while token := (_QUOTED_TOKEN if nesting[-1:] == ['"'] else _COMMAND_TOKEN).search(text, position):
        position = token.end()
        match token.lastgroup:
            case "fence" | "language" if len(token["fence"]) >= len(opener["ticks"]):
                # A fence that opens another block, or one in mid-line, would leave a part of the command.
                line = text[max(0, token.start() - 80) : token.start()].rstrip(" \t")
                is_inline = not line.endswith("\n") and text[position : position + 1].strip()
                if token["language"] or is_inline or here_documents or '"' in nesting:
                    raise BrokenCall(problem, token.start())
                return token
            case "thought":
                raise BrokenCall(problem, token.start())
            case "unclosed":
                nesting.append("'")
                break
            case "word":
                here_documents.append(token)
            case "open":
                nesting.append(token[0])
            case "close" if nesting:
                nesting.pop()
            case "newline":
                for document in here_documents:
                    position = _skip_here_document(document, position, margin)
                here_documents.clear()
    if {"'", '"'} & set(nesting):
        raise ActionError("A quote in the bash block is not closed.")
    raise BrokenCall(problem, len(text))


def _skip_here_document(opener: re.Match[str], start: int, margin: str) -> int:
    word = re.sub(r"""['"\\]""", "", opener["word"])
    for line in _LINE.finditer(opener.string, start):
        content = line[0].rstrip("\r\n").removeprefix(margin).lstrip("\t" if opener["tabs"] else "")
        if content.partition("```")[0] == word or content == f"{word})":
            return line.start() + line[0].index(word) + len(word)
    raise ActionError(f"The here-document is not closed by a line that holds only {word[:64]}.")
