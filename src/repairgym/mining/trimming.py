"""Reading a test file's functions, and fitting a release's file to a fix that is only a part of it."""

import ast
import re
from collections import Counter
from collections.abc import Collection, Iterator

from repairgym.languages.python.parsing import parse_python
from repairgym.mining.statements.sources import Function, bound_name
from repairgym.patches.changes import Blob, FileChange

_STOPWATCHES = ("perf_counter", "perf_counter_ns", "process_time", "process_time_ns", "timeit")
_Edit = tuple[ast.stmt, list[str]]
"""A statement, and the lines to put in its place."""


def function_of(test_id: str) -> str:
    """The id without parameters."""
    path, separator, name = test_id.partition("::")
    return path + separator + name.partition("[")[0]


def rewritten_tests(change: FileChange) -> set[str]:
    """The ids of the test functions that are new or changed."""
    old, new = _modules(change)
    before = {name: ast.dump(node) for name, node, _ in _tests(old)}
    return {f"{change.path}::{name}" for name, node, _ in _tests(new) if before.get(name) != ast.dump(node)}


def timed_tests(path: str, file: Blob) -> set[str]:
    """The ids of the test functions that read a stopwatch, themselves or through their file's helpers."""
    if not any(name.encode() in file.data for name in _STOPWATCHES):
        return set()
    module = parse_python(file.data) or ast.Module([], [])
    functions = [node for node in ast.walk(module) if isinstance(node, Function)]
    uses = {node: set(re.findall(r"\w+", ast.dump(node))) for node in functions}
    timed: set[ast.stmt] = set()
    names = set(_STOPWATCHES)
    while more := {node for node in functions if node not in timed and uses[node] & names}:
        timed |= more
        names |= {node.name for node in more}
    return {f"{path}::{name}" for name, node, _ in _tests(module) if node in timed}


def with_tolerant_imports(change: FileChange) -> FileChange:
    """So that a name which does not exist yet fails the tests that use it, and not the whole file."""
    old, new = _modules(change)
    known = {text for node in old.body for _, text in _imports(node)}
    edits = [
        (node, [line for _, x in _imports(node) for line in (f"try: {x}", "except ImportError: pass")])
        for node in new.body
        if any(text not in known for _, text in _imports(node))
    ]
    return _edited(change, edits)


def without_tests(change: FileChange, unwanted: Collection[str]) -> FileChange:
    """Without those test functions, and without the new imports and helpers that only they used."""
    old, new = _modules(change)
    edits: list[_Edit] = []
    gone = [(node, owner) for name, node, owner in _tests(new) if f"{change.path}::{name}" in unwanted]
    for node, owner in gone:
        is_last = owner and node is owner.body[-1] and sum(x is owner for _, x in gone) == len(owner.body)
        edits.append((node, [" " * node.col_offset + "pass"] if is_last else []))
    known = {name for node in old.body for name in _defined(node)}
    was_used = _words(change)
    while edits:
        change = _edited(change, edits)
        module, used = _modules(change)[1], _words(change)
        emptied = {owner.name for _, owner in gone if owner} - {x.name for _, _, x in _tests(module) if x}
        unused = {x for x in was_used if used.get(x) == 1 and (was_used[x] > 1 or x in emptied)} - known
        edits = [edit for node in module.body if (edit := _without_names(node, unused, emptied))]
        if _edited(change, edits) == change:
            break
    return change


def _without_names(node: ast.stmt, unused: set[str], emptied: set[str]) -> _Edit | None:
    if not unused & set(_defined(node)):
        return None
    if isinstance(node, ast.Import | ast.ImportFrom):
        node.names = [x for x in node.names if bound_name(x) not in unused]
        return node, [ast.unparse(node)] if node.names else []
    is_test = isinstance(node, ast.ClassDef | Function) and "test" in node.name.lower()
    return None if is_test and not emptied & set(_defined(node)) else (node, [])


def _modules(change: FileChange) -> tuple[ast.Module, ast.Module]:
    old, new = (
        (blob and change.path.endswith(".py") and parse_python(blob.data)) or ast.Module([], [])
        for blob in (change.old, change.new)
    )
    return old, new


def _tests(module: ast.Module) -> Iterator[tuple[str, ast.stmt, ast.ClassDef | None]]:
    for top in module.body:
        owner = top if isinstance(top, ast.ClassDef) else None
        for node in owner.body if owner else [top]:
            if isinstance(node, Function) and node.name.startswith("test"):
                yield f"{owner.name}::{node.name}" if owner else node.name, node, owner


def _imports(node: ast.stmt) -> list[tuple[str, str]]:
    """Each name that the statement imports, with a statement for that name alone."""
    if isinstance(node, ast.Import):
        return [(bound_name(x), ast.unparse(ast.Import([x]))) for x in node.names]
    if isinstance(node, ast.ImportFrom) and node.module != "__future__":
        alone = [ast.unparse(ast.ImportFrom(node.module, [x], node.level)) for x in node.names]
        return [(bound_name(x), text) for x, text in zip(node.names, alone, strict=True)]
    return []


def _defined(node: ast.stmt) -> list[str]:
    match node:
        case ast.ClassDef(name) | ast.FunctionDef(name) | ast.AsyncFunctionDef(name):
            return [name]
        case ast.Assign([ast.Name(name)]):
            return [name]
    return [name for name, _ in _imports(node)]


def _words(change: FileChange) -> dict[str, int]:
    """Counted in the text, since a fixture may be named in a string or an argument."""
    return Counter(re.findall(r"\w+", change.new.data.decode(errors="replace") if change.new else ""))


def _edited(change: FileChange, edits: list[_Edit]) -> FileChange:
    """Unchanged if the result is not Python, as when statements share a line."""
    if not (edits and change.new):
        return change
    lines = change.new.data.splitlines(keepends=True)
    for node, text in sorted(edits, key=lambda edit: -edit[0].lineno):
        start = min(x.lineno for x in [node, *getattr(node, "decorator_list", ())]) - 1
        while not text and start and not lines[start - 1].strip():
            start -= 1
        ending = b"\r\n" if lines[start].endswith(b"\r\n") else b"\n"
        lines[start : node.end_lineno] = [line.encode() + ending for line in text]
    data = b"".join(lines)
    return FileChange(change.path, change.old, Blob(data, change.new.mode)) if parse_python(data) else change
