"""Keeping only the steps that a failure depends on."""

import ast
from collections.abc import Sequence

from repairgym.mining.statements.plain import is_assertion
from repairgym.mining.statements.sources import Function, bound, dotted, used

_PURE = {"len", "str", "repr", "isinstance", "type", "bool", "int", "float", "hasattr", "hash", "id"}


def needed_steps(earlier: Sequence[ast.stmt], shown: Sequence[ast.stmt]) -> list[ast.stmt]:
    """Those of `earlier` that may bear on `shown`. Where in doubt, a step stays."""
    variables = set[str]().union(*map(bound, earlier))
    touched = _objects_touched([*earlier, *shown], variables)
    wanted = set[str]().union(*map(used, shown))
    objects = set[int]().union(*touched[len(earlier) :])
    kept = []
    for at in reversed(range(len(earlier))):
        step = earlier[at]
        binds = bound(step)
        alters = _may_alter(step) and (touched[at] & objects or _acts_globally(step, variables))
        if binds & wanted or alters:
            kept.append(step)
            if isinstance(step, ast.Assign | Function | ast.ClassDef):
                wanted -= binds
            wanted |= used(step)
            objects |= touched[at]
    return kept[::-1]


def _objects_touched(steps: Sequence[ast.stmt], variables: set[str]) -> list[set[int]]:
    """For each step, the steps that made the objects it can reach. A constant is no such object."""
    reach: dict[str, set[int]] = {}
    touched = []
    for at, step in enumerate(steps):
        objects = set[int]().union(*(reach.get(name, ()) for name in used(step) & variables))
        if not (isinstance(step, ast.Assign) and isinstance(step.value, ast.Constant)):
            objects.add(at)
        reach |= dict.fromkeys(bound(step), objects)
        touched.append(objects)
    return touched


def _may_alter(step: ast.stmt) -> bool:
    if isinstance(step, Function | ast.ClassDef):
        return bool(step.decorator_list)
    if isinstance(step, ast.Expr) and dotted(step.value) == "print":
        return False
    return any(
        (isinstance(node, ast.Call) and dotted(node) not in _PURE)
        or isinstance(node, ast.Subscript | ast.AugAssign | ast.Delete)
        or (isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store))
        for node in ast.walk(step)
    )


def _acts_globally(step: ast.stmt, variables: set[str]) -> bool:
    """As `register(x)`, `monkeypatch.setenv(...)` and `settings.debug = True` do."""
    if is_assertion(step):
        return False
    match step:
        case ast.Expr(value=value):
            root = dotted(value).partition(".")[0]
            return root not in variables or root in ("monkeypatch", "mocker")
        case ast.Assign(targets=targets):
            return any(used(target) - variables for target in targets)
    return isinstance(step, Function | ast.ClassDef | ast.With | ast.For | ast.If | ast.Try)
