"""Asking a model to put a bug into one function."""

import ast
import difflib
import re
import textwrap
from collections.abc import Iterator
from dataclasses import replace

from repairgym.agents.asking import Asker
from repairgym.languages.python import trees
from repairgym.languages.python.mutations import Mutation
from repairgym.languages.python.parsing import parse_python
from repairgym.languages.syntax import parse
from repairgym.mining.statements import Rejected
from repairgym.mining.statements.author import ask

KIND = "model"
SLIPS = (
    "an edge case that is no longer handled",
    "a wrong assumption about the input, or state that is not kept up to date",
    "a refactoring that looks equivalent but is not",
)
"""Each function is asked for once with each of these."""
_LINES = range(3, 121)
_MOST_CHANGED_LINES = 20
_FENCED = re.compile(r"^[ \t]*```[\w+-]*[ \t]*\n(.*?)^[ \t]*```[ \t]*$", re.MULTILINE | re.DOTALL)
_PROMPT = """\
We make exercises in debugging. Rewrite this function from `{path}` so that it has one realistic bug, of the \
kind that passes a code review: {slip}.

- Change only a few lines. Keep the name, the parameters and the docstring.
- The function must still run, and give a wrong result for some inputs.
- Add no comment, and nothing else that hints at the bug.

Answer with the whole function in one fenced code block.

```python
{function}```"""


def functions_in(path: str, source: bytes) -> Iterator[Mutation]:
    """For each function of a fair size, a mutation that spans it and changes nothing yet."""
    root = parse(path, source)
    for name, node in trees.definitions(root, source) if root else ():
        if node.type == "function_definition" and (lines := trees.own_lines(node, source)):
            text, code = source[slice(*lines)], trees.code_in(trees.field(node, "body"))
            if code and text.count(b"\n") in _LINES and text.decode(errors="ignore").encode() == text:
                line = trees.line_of(code[0])
                yield Mutation(path, *lines, text, KIND, name, line, line)


def ask_for_bug(asker: Asker, function: Mutation, slip: str, seed: int) -> Mutation:
    """Raises `Rejected` for an answer that is not this function with a few lines changed."""
    original = function.text.decode().replace("\r\n", "\n")
    prompt = _PROMPT.format(path=function.path, slip=slip, function=original)
    answer = ask(asker, [{"role": "user", "content": prompt}], seed)
    indent = original[: len(original) - len(original.lstrip())]
    before = _function(original)
    blocks = (_indented(x, indent) for x in reversed(_FENCED.findall(answer.replace("\r\n", "\n"))))
    code, after = next(((x, node) for x in blocks if (node := _function(x))), ("", None))
    if not (before and after):
        raise Rejected("the answer holds no function", answer[-1000:])
    if _outside(before) != _outside(after):
        raise Rejected("the signature was changed", code)
    code = _with_only_the_bug(original, code)
    if not (after := _function(code)) or _inside(after) == _inside(before):
        raise Rejected("the code is unchanged", code)
    changed = difflib.ndiff(original.split("\n"), code.split("\n"))
    if sum(line[0] in "+-" for line in changed) > 2 * _MOST_CHANGED_LINES:
        raise Rejected("too much was changed", code)
    return replace(
        function, text=code.encode().replace(b"\n", b"\r\n" if b"\r\n" in function.text else b"\n")
    )


def _indented(code: str, indent: str) -> str:
    """From its `def` on. Models often add the decorators, and drop the indentation of a method."""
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


def _outside(function: ast.FunctionDef | ast.AsyncFunctionDef) -> object:
    """Defaults are fair game."""
    return type(function), function.name, [x.arg for x in ast.walk(function.args) if isinstance(x, ast.arg)]


def _inside(function: ast.FunctionDef | ast.AsyncFunctionDef) -> list[str]:
    has_docstring = ast.get_docstring(function) is not None
    return list(map(ast.dump, [function.args, *function.body[has_docstring:]]))


def _with_only_the_bug(original: str, code: str) -> str:
    """Models explain their bugs whatever they are told, so new comments go and the docstring is put back."""
    old, new = original.encode(), code.encode()
    (old_comments, old_docstring), (comments, docstring) = _prose(old), _prose(new)
    known = {old[start:end] for start, end in old_comments}
    edits = [(start, end, b"") for start, end in comments if new[start:end] not in known]
    if docstring:
        edits.append((*docstring, old[slice(*old_docstring)] if old_docstring else b""))
    for start, end, text in sorted(edits, reverse=True):
        line = trees.line_start(new, start)
        if text:
            new = new[:start] + text + new[end:]
        elif new[line:start].strip():
            new = new[:start].rstrip(b" \t") + new[end:]
        else:
            new = new[:line] + new[trees.line_end(new, end - 1) :]
    return new.decode()


def _prose(function: bytes) -> tuple[list[tuple[int, int]], tuple[int, int] | None]:
    """Where its comments and its docstring are."""
    head = b"if 1:\n" if function[:1].isspace() else b""
    nodes = list(trees.walk(root)) if (root := parse("function.py", head + function)) else []
    bodies = [trees.field(node, "body") for node in nodes if node.type == "function_definition"]
    docstrings = [x for body in bodies[:1] for x in trees.parts(body)[:1] if trees.is_docstring(x)]
    comments, docstring = (
        [(node.start_byte - len(head), node.end_byte - len(head)) for node in found]
        for found in ([node for node in nodes if node.type == "comment"], docstrings)
    )
    return comments, next(iter(docstring), None)
