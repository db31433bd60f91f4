"""Cuts a small, readable program that shows a failure from the test that found it."""

import ast
import builtins
import copy
import re
import sys
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from repairgym.mining.statements.evidence import Evidence
from repairgym.mining.statements.rewriting import TEST_CASE, Preamble, is_assertion, needed_steps
from repairgym.mining.statements.scenario import Scenario, find_test
from repairgym.mining.statements.sources import Function, Sources, bound, dotted, globals_of, leaves, used
from repairgym.mining.statements.symptoms import entered_function, failing_line

_WIDTH = 100
_STEP = "    "

_FURTHER_ASSERTIONS = 3
_MARK = "  # <- fails here"
_RECORDERS = {"capsys", "capsysbinary", "capfd", "capfdbinary", "caplog", "recwarn", "monkeypatch", "mocker"}
"""With these fixtures, any step can affect any other."""
_TEST_SUPPORT = {TEST_CASE, "tmp_path", *_RECORDERS}
_TOOLS = {"pytest", "mock", "hypothesis", "tests", "test", *sys.stdlib_module_names}


def as_code(statements: Sequence[ast.stmt]) -> list[str]:
    """Format statements readably. `ast.unparse` alone puts a table or a page of text on one line."""
    texts = (ast.unparse(ast.fix_missing_locations(_laid_out(copy.deepcopy(x), 0))) for x in statements)
    return [re.sub(r"^( *class .*:\n)\n", r"\1", text, flags=re.M) for text in texts]


def _verbatim(text: str) -> ast.expr:
    """Make a node that unparses as `text`."""
    return ast.Name(text, ast.Load())


def _laid_out(statement: ast.stmt, depth: int) -> ast.stmt:
    for node in ast.iter_child_nodes(statement):
        for inner in node.body if isinstance(node, ast.ExceptHandler) else [node]:
            if isinstance(inner, ast.stmt):
                _laid_out(inner, depth + 1)
    match statement:
        case ast.Assert(test=ast.Compare(left=left, comparators=[right]) as test):
            if len(ast.unparse(test)) + 4 * depth + 7 > _WIDTH:
                half = _WIDTH // 2
                test.left, test.comparators = _wrapped(left, depth, half), [_wrapped(right, depth, half)]
        case ast.Expr(value=ast.Constant()):
            pass  # A docstring keeps its own lines.
        case ast.Assign() | ast.Expr() | ast.Return() if statement.value:
            statement.value = _wrapped(statement.value, depth, _WIDTH - 4 * depth - 12)
    return statement


def _wrapped(node: ast.expr, depth: int, width: int) -> ast.expr:
    return node if _fits(node, width) else _verbatim(_lines(node, depth, width))


def _fits(node: ast.expr, width: int) -> bool:
    """Tell whether an expression can go on one line. Strings that were written one below the other cannot."""
    for rows in (x.elts for x in ast.walk(node) if isinstance(x, ast.List)):
        starts = {
            getattr(x, "lineno", 0) for x in rows if isinstance(x, ast.Constant) and isinstance(x.value, str)
        }
        if len(starts) == len(rows) > 2:
            return False
    return len(ast.unparse(node)) <= width


def _lines(node: ast.expr, depth: int, width: int) -> str:
    flat = ast.unparse(node)
    if _fits(node, width):
        return flat

    def inner(item: ast.expr) -> str:
        return _lines(item, depth + 1, _WIDTH - 4 * depth - 5)

    match node:
        case ast.Constant(value=str(text)) if "\n" in text.rstrip("\n"):
            opening, items, closing, comma = "(", list(map(repr, text.splitlines(keepends=True))), ")", ""
        case ast.List(elts=elements) | ast.Tuple(elts=elements) | ast.Set(elts=elements) if elements:
            opening, items, closing, comma = flat[0], list(map(inner, elements)), flat[-1], ","
        case ast.Dict(keys=keys, values=values) if keys:
            pairs = zip(keys, values, strict=True)
            items = [(f"{ast.unparse(key)}: " if key else "**") + inner(value) for key, value in pairs]
            opening, closing, comma = "{", "}", ","
        case ast.Call(func=function, args=[ast.List() | ast.Dict() as only], keywords=[]):
            return f"{ast.unparse(ast.Call(function, [], []))[:-1]}{_lines(only, depth, 0)})"
        case ast.Call(func=function, args=arguments, keywords=keywords) if arguments or keywords:
            items = [*map(inner, arguments)]
            items += [(f"{x.arg}=" if x.arg else "**") + inner(x.value) for x in keywords]
            opening, closing, comma = ast.unparse(ast.Call(function, [], []))[:-1], ")", ","
        case ast.Constant() | ast.Name() | ast.Attribute() | ast.Subscript() | ast.JoinedStr():
            return flat
        case _:
            return flat if isinstance(node, ast.Starred | ast.Call) else f"({flat})"
    rows: list[str] = []
    for item in items:
        if comma and rows and len(item) < 12 and len(rows[-1]) < 60 and all(len(x) < 12 for x in items):
            rows[-1] += f" {item},"
        else:
            rows.append(f"{_STEP * (depth + 1)}{item}{comma}")
    return "\n".join([opening, *rows, _STEP * depth + closing])


@dataclass(frozen=True)
class Reproducer:
    code: str
    subject: str = ""
    """The project's function that the failing step is about."""
    failing: ast.stmt | None = None
    needs_pytest: bool = False
    undefined: tuple[str, ...] = ()
    """The names that the code uses, and whose definitions were not found."""
    case: str = ""
    """If the code keeps a whole table of cases, the id of the one that fails."""
    helpers: tuple[str, ...] = ()
    """The definitions in `code` that stand between its imports and its steps."""
    is_entered: bool = True
    """False if a traceback shows that the error came from another call than that to `subject`."""
    fence: str = "python"
    """The code's language, as a Markdown code fence names it."""


def cut_reproducer(evidence: Evidence, sources: Sources, test_id: str) -> Reproducer | None:
    if not (test := find_test(sources, test_id)):
        return None
    output, function = evidence.failures[test_id], test.function
    lines = range(function.body[0].lineno, (function.end_lineno or 0) + 1)
    line = failing_line(output, test.home.path, lines)
    at = sum(step.lineno <= line for step in function.body) - 1 if line else 0
    earlier, rest = test.plain(function.body[:at]), test.plain(function.body[at:])
    shown = _with_expectations(rest, 0 if evidence.injected else _FURTHER_ASSERTIONS) if line else rest
    if not shown:
        return None
    label = test_id.partition("[")[2].removesuffix("]")
    earlier = [*test.set_up(label, [*earlier, *shown]), *earlier]
    is_recorded = any(used(step) & _RECORDERS for step in (*earlier, *shown))
    steps = [*(earlier if is_recorded else needed_steps(earlier, shown)), *shown]

    free, local = _free_names(steps), set[str]().union(*map(bound, steps))
    arguments = [x for x in test.arguments if x in free or test.decorators or test.fixtures]
    is_async = isinstance(function, ast.AsyncFunctionDef)
    needs_pytest = bool(arguments or test.decorators or is_async or any(map(leaves, steps)))
    preamble = Preamble(sources, {change.path for change in evidence.tests})
    outer = set[str]().union(*map(used, [*test.decorators, *test.fixtures]))
    preamble.provide((free - set(arguments)) | outer, test.modules)

    texts = as_code(steps)
    if line and (len(shown) > 1 or any(map(is_assertion, steps[:-1]))):
        first, newline, others = texts[-len(shown)].partition("\n")
        texts[-len(shown)] = first + _MARK + newline + others
    body = _joined(steps, texts)
    if needs_pytest:
        body = f"{_header(test, arguments)}\n{textwrap.indent(body, '    ')}"
    definitions = [*preamble.definitions(), *test.fixtures]
    if "annotations" in test.home.statements and any(map(_is_annotated, [*definitions, *steps])):
        preamble.provide(["annotations"], [test.home])
    helpers = tuple(as_code(definitions))
    code = "\n\n".join([*helpers, body])
    code = f"{preamble.imports(code)}\n\n{code}".lstrip("\n")
    up_to_failure = steps[: len(steps) - len(shown) + 1] if line else steps
    subjects, entered = list(_subjects(up_to_failure, preamble, local)), entered_function(output)
    called = [name for name in subjects if _enters(name, entered)]
    subject = next(iter(called or subjects), "")
    case = label if re.search(r"^@.*(parametrize|params=)", code, re.M) else ""
    failing = shown[0] if line else None
    undefined, is_entered = tuple(sorted(preamble.undefined)), bool(called or not entered)
    return Reproducer(code, subject, failing, needs_pytest, undefined, case, helpers, is_entered)


def _enters(call: str, function: str) -> bool:
    name = call.rpartition(".")[2]
    return name == function or (function in ("__init__", "__new__") and name[:1].isupper())


def _is_annotated(statement: ast.stmt) -> bool:
    return any(getattr(x, "annotation", None) or getattr(x, "returns", None) for x in ast.walk(statement))


def _with_expectations(rest: Sequence[ast.stmt], further: int) -> list[ast.stmt]:
    """Keep the failing step, and enough of what follows to say what should have come of it."""
    first = next((at for at, step in enumerate(rest) if is_assertion(step)), 0)
    end = first + 1
    while end < min(len(rest), first + 1 + further) and is_assertion(rest[end]):
        end += 1
    return list(rest[:end])


def _free_names(steps: Sequence[ast.stmt]) -> set[str]:
    free, local = set[str](), set[str]().union(*map(globals_of, steps))
    everything = local.union(*map(bound, steps))
    for step in steps:
        if isinstance(step, Function | ast.ClassDef):
            free |= used(step) - everything
        else:
            free |= used(step) - local - (set() if isinstance(step, ast.Assign) else bound(step))
        local |= bound(step)
    return free


def _joined(steps: Sequence[ast.stmt], texts: Sequence[str]) -> str:
    apart = [isinstance(step, Function | ast.ClassDef) for step in steps]
    gaps = ["\n\n" if apart[at] or apart[at - 1] else "\n" for at in range(len(steps))]
    return "".join(gap + text for gap, text in zip(gaps, texts, strict=True)).lstrip("\n")


def _header(test: Scenario, arguments: Sequence[str]) -> str:
    keyword = "async def" if isinstance(test.function, ast.AsyncFunctionDef) else "def"
    decorators = "".join(f"@{ast.unparse(decorator)}\n" for decorator in test.decorators)
    return f"{decorators}{keyword} test_reproduce({', '.join(arguments)}):"


def _subjects(steps: Sequence[ast.stmt], preamble: Preamble, local: set[str]) -> Iterator[str]:
    """Yield the calls into the project, from the failing step backwards."""
    aliases = {
        dotted(step.targets[0]): dotted(step.value)
        for step in steps
        if isinstance(step, ast.Assign) and isinstance(step.value, ast.Name | ast.Attribute)
    }
    # The methods of a plain container, or of a helper's argument, say nothing of the project.
    literals = (ast.Dict, ast.List, ast.Set, ast.ListComp, ast.DictComp, ast.SetComp)
    support = _TEST_SUPPORT.union(
        *(bound(x) for x in steps if isinstance(x, ast.Assign) and isinstance(x.value, literals))
    )
    for step in reversed(steps):
        arguments = {x.arg for x in ast.walk(step) if isinstance(x, ast.arg)}
        for call in ast.walk(step):
            if not (isinstance(call, ast.Call) and (dotted(call) or isinstance(call.func, ast.Attribute))):
                continue
            name = (dotted(call) and aliases.get(dotted(call))) or dotted(call)
            root = name.partition(".")[0]
            if root in preamble.imported:
                if preamble.imported[root] not in _TOOLS and name.rpartition(".")[2] != "raises":
                    yield name
            elif isinstance(call.func, ast.Attribute) and root not in support | arguments:
                is_own = root in local or root in preamble.defined or not hasattr(builtins, root)
                if is_own and not hasattr(str, call.func.attr) and not call.func.attr.startswith("assert"):
                    yield call.func.attr
