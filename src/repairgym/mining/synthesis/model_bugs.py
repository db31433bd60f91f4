"""Asks a model to put a bug into one function."""

import ast
import difflib
import re
import textwrap
from collections.abc import Iterator
from dataclasses import replace

from repairgym.agents.llm import LLMClient, code_in as block_in, user
from repairgym.languages import grammar
from repairgym.languages.braces import nodes
from repairgym.languages.mutation import Mutation
from repairgym.languages.python.parsing import parse_python
from repairgym.languages.python.test_files import code_in, definitions, is_docstring
from repairgym.languages.syntax import only_comments_differ, parse, parse_leniently
from repairgym.mining.candidates import MODEL, CandidateRejected
from repairgym.mining.statements.asking import rejecting_long_prompts
from repairgym.mining.statements.excerpts import fence_of

KIND = "model"
BUG_CATEGORIES = (
    "an edge case that is no longer handled",
    "a wrong assumption about the input, or state that is not kept up to date",
    "a refactoring that looks equivalent but is not",
)
"""The model is asked about each function once with each of these."""
_LINES = range(3, 121)
_MOST_CHANGED_LINES = 20
_FENCED = re.compile(r"^[ \t]*```[\w+-]*[ \t]*\n(.*?)^[ \t]*```[ \t]*$", re.MULTILINE | re.DOTALL)
_PROMPT = """\
We make exercises in debugging. Rewrite this function from `{path}` so that it has one realistic bug, of the \
kind that passes a code review: {category}.

- Change only a few lines. Keep the name, the parameters and the docstring.
- The function must still run, and give a wrong result for some inputs.
- Add no comment, and nothing else that hints at the bug.

Answer with the whole function in one fenced code block.

```{fence}
{function}```"""


def functions_in(path: str, source: bytes) -> Iterator[Mutation]:
    """Yield, for each function of a fair size, a mutation that spans it and changes nothing yet."""
    if not path.endswith(".py"):
        yield from _functions_in_braces(path, source)
        return
    root = parse(path, source)
    for name, node in definitions(root, source) if root else ():
        if node.type == "function_definition" and (lines := grammar.own_lines(node, source)):
            text, code = source[slice(*lines)], code_in(grammar.field(node, "body"))
            if code and text.count(b"\n") in _LINES and text.decode(errors="ignore").encode() == text:
                line = grammar.line_of(code[0])
                yield Mutation(path, *lines, text, KIND, name, line, line)


def _functions_in_braces(path: str, source: bytes) -> Iterator[Mutation]:
    root = parse_leniently(path, source)
    for node in nodes.own_functions(root, source) if root else ():
        text, line = grammar.text(node, source), grammar.line_of(node)
        is_whole = grammar.own_lines(node, source) and text.decode(errors="ignore").encode() == text
        if is_whole and text.count(b"\n") + 1 in _LINES:
            start = grammar.line_start(source, node.start_byte)
            yield Mutation(
                path, start, node.end_byte, source[start : node.end_byte], KIND, str(line), line, line
            )


def ask_for_bug(llm: LLMClient, function: Mutation, category: str, seed: int) -> Mutation:
    """Have the model rewrite a function. An answer that is more than a change to a few lines is rejected."""
    original = function.text.decode().replace("\r\n", "\n")
    shown = original.rstrip("\n") + "\n"
    fence = fence_of(function.path)
    prompt = _PROMPT.format(path=function.path, category=category, fence=fence, function=shown)
    with rejecting_long_prompts(MODEL):
        answer = llm.ask([user(prompt)], seed=seed)
    in_python = function.path.endswith(".py")
    code = _read_python(original, answer) if in_python else _read_braces(function.path, original, answer)
    changed = difflib.ndiff(original.split("\n"), code.split("\n"))
    if sum(line[0] in "+-" for line in changed) > 2 * _MOST_CHANGED_LINES:
        raise CandidateRejected(MODEL, "too much was changed", code)
    newline = b"\r\n" if b"\r\n" in function.text else b"\n"
    return replace(function, text=code.encode().replace(b"\n", newline))


def _read_braces(path: str, original: str, answer: str) -> str:
    """Take the function from an answer, without new comments.

    Its syntax is left for the compiler to check.
    """
    header, block = original.partition("\n")[0], block_in(answer, r"\S").encode(errors="replace").decode()
    if not block:
        raise CandidateRejected(MODEL, "the answer holds no function", answer[-1000:])
    if not (found := re.search(rf"^([ \t]*){re.escape(header.strip())}", block, re.MULTILINE)):
        raise CandidateRejected(MODEL, "the signature was changed", block)
    code, indent = block[found.start() :].rstrip(), header[: len(header) - len(header.lstrip())]
    new = (code if found[1] == indent else textwrap.indent(textwrap.dedent(code), indent)).encode()
    root = parse_leniently(path, new)
    comments = [x for x in grammar.walk(root) if x.type.endswith("comment")] if root else []
    spans = [
        (x.start_byte, x.end_byte) for x in comments if grammar.text(x, new).decode().strip() not in original
    ]
    code = _edited(new, [(start, end, b"") for start, end in spans])
    if only_comments_differ(path, original.encode(), code.encode()):
        raise CandidateRejected(MODEL, "the code is unchanged", code)
    return code


def _read_python(original: str, answer: str) -> str:
    indent = original[: len(original) - len(original.lstrip())]
    before = _function(original)
    blocks = (_indented(x, indent) for x in reversed(_FENCED.findall(answer.replace("\r\n", "\n"))))
    code, after = next(((x, node) for x in blocks if (node := _function(x))), ("", None))
    if not (before and after):
        raise CandidateRejected(MODEL, "the answer holds no function", answer[-1000:])
    if _signature(before) != _signature(after):
        raise CandidateRejected(MODEL, "the signature was changed", code)
    code = _with_only_the_bug(original, code)
    if not (after := _function(code)) or _defaults_and_body(after) == _defaults_and_body(before):
        raise CandidateRejected(MODEL, "the code is unchanged", code)
    return code


def _indented(code: str, indent: str) -> str:
    """Take the code from its `def` on, at `indent`. Models often add decorators, and unindent a method."""
    found = re.search(r"^([ \t]*)(async +)?def ", code, re.MULTILINE)
    code = code[found.start() :].rstrip() + "\n" if found else ""
    return code if found and found[1] == indent else textwrap.indent(textwrap.dedent(code), indent)


def _function(code: str) -> ast.FunctionDef | ast.AsyncFunctionDef | None:
    is_indented = code[:1].isspace()
    module = parse_python(f"if 1:\n{code}" if is_indented else code)
    body = module.body if module else []
    match body[0].body if is_indented and len(body) == 1 and isinstance(body[0], ast.If) else body:
        case [ast.FunctionDef() | ast.AsyncFunctionDef() as function]:
            return function
    return None


def _signature(function: ast.FunctionDef | ast.AsyncFunctionDef) -> object:
    """Give the function's kind, name and parameters. Defaults are left out, since a bug may change them."""
    return type(function), function.name, [x.arg for x in ast.walk(function.args) if isinstance(x, ast.arg)]


def _defaults_and_body(function: ast.FunctionDef | ast.AsyncFunctionDef) -> list[str]:
    has_docstring = ast.get_docstring(function) is not None
    return list(map(ast.dump, [function.args, *function.body[has_docstring:]]))


def _with_only_the_bug(original: str, code: str) -> str:
    """Remove new comments and restore the docstring: models explain their bugs whatever they are told."""
    old, new = original.encode(), code.encode()
    old_comments, old_docstring = _comments_and_docstring(old)
    comments, docstring = _comments_and_docstring(new)
    known = {old[start:end] for start, end in old_comments}
    edits = [(start, end, b"") for start, end in comments if new[start:end] not in known]
    if docstring:
        edits.append((*docstring, old[slice(*old_docstring)] if old_docstring else b""))
    return _edited(new, edits)


def _edited(new: bytes, edits: list[tuple[int, int, bytes]]) -> str:
    """Apply edits to spans of bytes. If a removed comment was all of its line, the line goes too."""
    for start, end, text in sorted(edits, reverse=True):
        line = grammar.line_start(new, start)
        if text:
            new = new[:start] + text + new[end:]
        elif new[line:start].strip():
            new = new[:start].rstrip(b" \t") + new[end:]
        else:
            new = new[:line] + new[grammar.line_end(new, end - 1) :]
    return new.decode()


def _comments_and_docstring(function: bytes) -> tuple[list[tuple[int, int]], tuple[int, int] | None]:
    """Give the byte spans of a function's comments, and that of its docstring."""
    head = b"if 1:\n" if function[:1].isspace() else b""
    nodes = list(grammar.walk(root)) if (root := parse("function.py", head + function)) else []
    bodies = [grammar.field(node, "body") for node in nodes if node.type == "function_definition"]
    docstrings = [x for body in bodies[:1] for x in grammar.parts(body)[:1] if is_docstring(x)]
    comments, docstring = (
        [(node.start_byte - len(head), node.end_byte - len(head)) for node in found]
        for found in ([node for node in nodes if node.type == "comment"], docstrings)
    )
    return comments, next(iter(docstring), None)
