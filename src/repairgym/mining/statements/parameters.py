"""The values that a parametrised test had, found from its id."""

import ast
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from repairgym.mining.statements.sources import last_name

Resolve = Callable[[str], ast.expr | None]


@dataclass(frozen=True)
class _Case:
    label: re.Pattern[str]
    values: dict[str, ast.expr]


def parameter_names(decorators: Sequence[ast.expr]) -> list[str]:
    return [name for mark in _marks(decorators) for name in _names(mark)]


def parameter_values(decorators: Sequence[ast.expr], label: str, resolve: Resolve) -> dict[str, ast.expr]:
    """Empty unless just one case fits `label`, the part of the id in brackets. The lowest mark is first."""
    groups = [list(_cases(mark, resolve)) for mark in _marks(decorators)]
    # pytest numbers ids that would be equal.
    for text in (label, re.sub(r"_?\d$", "", label)):
        fitting = {
            tuple(map(ast.dump, values.values())): values for values in _matches(groups, text) if values
        }
        if fitting:
            return fitting.popitem()[1] if len(fitting) == 1 else {}
    return {}


def _matches(groups: Sequence[Sequence[_Case]], label: str) -> Iterator[dict[str, ast.expr]]:
    if not groups:
        return
    ends = [at for at, x in enumerate(label) if x == "-"] if groups[1:] else [len(label)]
    for end in ends:
        for case in groups[0]:
            if case.label.fullmatch(label, 0, end):
                for rest in _matches(groups[1:], label[end + 1 :]) if groups[1:] else [{}]:
                    yield case.values | rest


def _marks(decorators: Sequence[ast.expr]) -> Iterator[ast.Call]:
    for mark in decorators:
        if isinstance(mark, ast.Call) and last_name(mark) == "parametrize":
            yield mark


def argument(call: ast.Call, name: str, position: int | None = None) -> ast.expr | None:
    if position is not None and position < len(call.args):
        return call.args[position]
    return next((x.value for x in call.keywords if x.arg == name), None)


def _names(mark: ast.Call) -> list[str]:
    match argument(mark, "argnames", 0):
        case ast.Constant(value=str(text)):
            return re.findall(r"\w+", text)
        case ast.Tuple(elts=items) | ast.List(elts=items):
            return [str(x.value) for x in items if isinstance(x, ast.Constant)]
    return []


def _items(node: ast.expr | None, resolve: Resolve) -> list[ast.expr]:
    if isinstance(node, ast.Name):
        node = resolve(node.id)
    return node.elts if isinstance(node, ast.Tuple | ast.List) else []


def _cases(mark: ast.Call, resolve: Resolve) -> Iterator[_Case]:
    if argument(mark, "indirect"):
        return
    names, ids = _names(mark), _items(argument(mark, "ids"), resolve)
    is_bare = len(names) == 1 and isinstance(argument(mark, "argnames", 0), ast.Constant)
    for index, case in enumerate(_items(argument(mark, "argvalues", 1), resolve)):
        given = ids[index] if index < len(ids) else None
        if isinstance(case, ast.Call) and last_name(case) == "param":
            values, given = case.args, argument(case, "id") or given
        else:
            values = [case] if is_bare else _items(case, resolve)
        if len(values) == len(names):
            pairs = dict(zip(names, values, strict=True))
            labels = [_label(value, f"{name}{index}") for name, value in pairs.items()]
            yield _Case(re.compile(_label(given, "") if given else "-".join(labels), re.S), pairs)


def _label(value: ast.expr, numbered: str) -> str:
    """A pattern for what pytest makes of one value in an id."""
    match value:
        case ast.Constant(value=str(text)):
            escaped = text.encode("unicode_escape").decode()
            return f"(?:{re.escape(escaped)}|{re.escape(text)})"
        case ast.Constant(value=bytes(data)):
            return re.escape(repr(b"'\"" + data)[5:-1].replace("\\\\", "\\").replace("\\'", "'"))
        case ast.Constant() | ast.UnaryOp(operand=ast.Constant()):
            return re.escape(ast.unparse(value))
        case ast.List() | ast.Tuple() | ast.Dict() | ast.Set():
            return numbered
        case ast.Name() | ast.Attribute() if (
            last_name(value)[:1].isupper() and not last_name(value).isupper()
        ):
            return f"(?:{numbered}|{last_name(value)})"
    return ".*"
