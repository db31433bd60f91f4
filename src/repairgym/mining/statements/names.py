"""Names that a fix brings in and its tests call for. An agent cannot guess them."""

import ast
import builtins
import re
from collections.abc import Iterator

from repairgym.mining.statements.evidence import Evidence, text_of, words
from repairgym.mining.statements.sources import Function, bound, parse

_OPTION = re.compile(r"-{0,2}[A-Za-z_][\w-]{2,}")


def new_names(evidence: Evidence) -> list[str]:
    """Modules, functions, classes, attributes, keywords and option strings that no source file has yet."""
    # Undoing a mutation seldom brings in even a word, and reading whole files is most of a report's cost.
    if evidence.injected and all(words(text_of(x.new)) <= words(text_of(x.old)) for x in evidence.fix):
        return []
    offered, needed = set[str](), set[str]()
    for change in evidence.fix:
        if change.path.endswith(".py"):
            offered |= set(_offered(text_of(change.new))) - set(_offered(text_of(change.old)))
            if change.old is None:
                offered.add(change.path.removesuffix(".py").removesuffix("/__init__").rpartition("/")[2])
    for change in evidence.tests if offered else ():
        if change.path.endswith(".py"):
            needed |= set(_needed(text_of(change.new)))
    # Python itself gives special methods their names.
    names = {x for x in offered & needed if not re.fullmatch(r"__\w+__", x) and not hasattr(builtins, x)}
    for path in evidence.files:
        if names and path.endswith((".py", ".pyi", ".pyx")):
            text = text_of(evidence.files[path])
            names -= {name for name in names if name in text and _is_in_code(name, text)}
    return sorted(names)


def mentions(text: str, name: str) -> bool:
    return bool(re.search(rf"(?<!\w){re.escape(name)}(?!\w)", text))


def _is_in_code(name: str, text: str) -> bool:
    """A word in a comment or a docstring is not a name."""
    if not mentions(text, name):
        return False
    return not parse(text) or name in _offered(text) or name in _needed(text)


def _offered(text: str) -> Iterator[str]:
    tree = parse(text)
    for node in ast.walk(tree) if tree else ():
        if isinstance(node, ast.Module | ast.ClassDef):
            yield from bound(ast.Module(node.body, []))
        elif isinstance(node, Function):
            yield from (x.arg for x in ast.walk(node.args) if isinstance(x, ast.arg))
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node.attr
        else:
            yield from _option(node)


def _needed(text: str) -> Iterator[str]:
    tree = parse(text)
    for node in ast.walk(tree) if tree else ():
        match node:
            case ast.Attribute(attr=name) | ast.keyword(arg=str(name)):
                yield name
            case ast.alias(name=name) | ast.ImportFrom(module=str(name)):
                yield from name.split(".")
            case _:
                yield from _option(node)


def _option(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Constant) and isinstance(node.value, str) and _OPTION.fullmatch(node.value):
        yield node.value
