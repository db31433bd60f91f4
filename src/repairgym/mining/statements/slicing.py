"""Keeping only the steps that a failure depends on."""

import ast
from collections.abc import Sequence

from repairgym.mining.statements.plain import is_assertion
from repairgym.mining.statements.sources import Function, bound, dotted, globals_of, used

_PURE = {"len", "str", "repr", "isinstance", "type", "bool", "int", "float", "hasattr", "hash", "id"}


def needed_steps(earlier: Sequence[ast.stmt], shown: Sequence[ast.stmt]) -> list[ast.stmt]:
    """Those of `earlier` that may bear on `shown`. Where in doubt, a step stays."""
    variables = set[str]().union(*map(bound, earlier))
    steps = [*earlier, *shown]
    reads, writes = _through_helpers(steps)
    touched = _objects_touched(steps, reads)
    wanted = set[str]().union(*reads[len(earlier) :])
    objects = set[int]().union(*touched[len(earlier) :])
    kept = []
    for at in reversed(range(len(earlier))):
        step = earlier[at]
        alters = _may_alter(step) and (touched[at] & objects or _acts_globally(step, variables))
        if writes[at] & wanted or alters:
            kept.append(step)
            if isinstance(step, ast.Assign | Function | ast.ClassDef):
                wanted -= bound(step)
            wanted |= reads[at]
            objects |= touched[at]
    return kept[::-1]


def _through_helpers(steps: Sequence[ast.stmt]) -> tuple[list[set[str]], list[set[str]]]:
    """The names that each step reads and those it sets, with what the helpers it calls do."""
    helpers = {step.name: step for step in steps if isinstance(step, Function | ast.ClassDef)}
    reads, writes = [], []
    for step in steps:
        names, called = used(step), set[str]()
        while more := (names & helpers.keys()) - called:
            called |= more
            names = names.union(*(used(helpers[name]) for name in more))
        reads.append(names)
        writes.append(bound(step).union(*(globals_of(helpers[name]) for name in called)))
    return reads, writes


def _objects_touched(steps: Sequence[ast.stmt], reads: Sequence[set[str]]) -> list[set[int]]:
    """For each step, the steps that made the objects it can reach. A constant is no such object."""
    reach: dict[str, set[int]] = {}
    touched = []
    for at, step in enumerate(steps):
        objects = set[int]().union(*(reach.get(name, ()) for name in reads[at]))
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
    """As `register(x)` and `settings.debug = True` do."""
    if is_assertion(step):
        return False
    match step:
        case ast.Expr(value=value):
            return dotted(value).partition(".")[0] not in variables
        case ast.Assign(targets=targets):
            return any(used(target) - variables for target in targets)
    return isinstance(step, Function | ast.ClassDef | ast.With | ast.For | ast.If | ast.Try)
