"""Turns a failing test into programs that stand alone, and prints them for a reader or for a trial run."""

import ast
import copy
import doctest
import posixpath
import re
import textwrap
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, pairwise
from keyword import iskeyword
from typing import Any

from repairgym.harness.evaluation.audit.fairness import text_of
from repairgym.languages.python.parsing import bound
from repairgym.mining.statements.evidence import Evidence
from repairgym.mining.statements.rewriting import Preamble, is_assertion, plain
from repairgym.mining.statements.running import SCRIPT, Program
from repairgym.mining.statements.scenario import Scenario, find_test, parameter_names
from repairgym.mining.statements.sources import (
    Function,
    Module,
    Sources,
    dotted,
    globals_of,
    leaves,
    named,
    parse,
    statements_in,
    used,
)

PREAMBLE = -1
"""The number of the step that stands for the imports and helpers."""
_WIDTH = 100
_STEP = "    "
_NAME = "test_reproduce"

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
Cut = frozenset[int | str]
"""Parts of a reproducer: steps by their numbers, and the methods of helpers as `Class.method`."""


@dataclass(frozen=True)
class Reproducer:
    """A test's steps, and what they need around them."""

    steps: tuple[ast.stmt, ...]
    preamble_for: Callable[[set[str], Collection[str]], Preamble]
    """Collects the imports and definitions for some names, without some methods."""
    holders: tuple[Definition, ...] = ()
    """For a program that pytest runs: its test function without a body, after its class if it has one."""
    fixtures: tuple[ast.stmt, ...] = ()
    path: str = SCRIPT
    data: Mapping[str, str] = field(default_factory=dict)
    imports: str = ""
    helpers: tuple[ast.stmt, ...] = ()
    cases: tuple[range, ...] = ()
    """The steps of each case, if the test is parametrised."""
    spare_methods: frozenset[str] = frozenset()

    def completed(self) -> "Reproducer":
        """Fill in the imports and helpers that the steps need."""
        around = set[str]().union(*map(used, (*self.holders, *self.fixtures)))
        given = {x.arg for holder in self.holders for x in ast.walk(holder) if isinstance(x, ast.arg)}
        preamble = self.preamble_for((_free_names(self.steps) - given) | around, self.spare_methods)
        helpers = (*preamble.definitions(), *self.fixtures)
        code = "\n".join(map(_unparsed, (*helpers, *self.holders, *self.steps)))
        if any(map(_is_annotated, (*helpers, *self.holders, *self.steps))):
            preamble.postpone_annotations()
        return replace(self, imports=preamble.imports(code), helpers=helpers)

    def without(self, cut: Cut) -> "Reproducer":
        """Leave out some steps and methods. The other steps keep their numbers."""
        shorter = replace(
            self, steps=tuple(ast.Pass() if at in cut else x for at, x in enumerate(self.steps))
        )
        methods = {x for x in cut if isinstance(x, str)}
        return (
            replace(shorter, spare_methods=self.spare_methods | methods).completed() if methods else shorter
        )

    def constants(self) -> Iterator[ast.Constant]:
        """Yield the inputs' literals: none in a docstring, a helper's definition or a loop's count."""
        tables = (x for x in self.helpers if not isinstance(x, Definition))
        nodes = [x for part in (*self.steps, *self.holders, *tables) for x in ast.walk(part)]
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        loops = (x for x in nodes if isinstance(x, ast.For | ast.comprehension) and dotted(x.iter) == "range")
        counts = {x for loop in loops if bound(loop.target) == {"_"} for x in ast.walk(loop.iter)}
        return (x for x in nodes if isinstance(x, ast.Constant) and x not in docstrings and x not in counts)

    def copy(self) -> "Reproducer":
        steps, holders, helpers = copy.deepcopy((self.steps, self.holders, self.helpers))
        return replace(self, steps=steps, holders=holders, helpers=helpers)

    def shown(self, remarks: Mapping[int, str] | None = None) -> Program:
        """Give the program as a statement has it, with a comment on the first line of some steps."""
        kept = {at: step for at, step in enumerate(self.steps) if not isinstance(step, ast.Pass)}
        texts = dict(zip(kept, as_code(list(kept.values())), strict=True))
        for at, remark in (remarks or {}).items():
            first, newline, rest = texts[at].partition("\n")
            texts[at] = f"{first}  # {remark}{newline}{rest}"
        body = self._held(_joined(list(kept.values()), list(texts.values())))
        code = "\n\n".join(filter(None, [self.imports, *as_code(self.helpers), body]))
        return Program(code, self.path, self.data)

    def instrumented(self) -> Program:
        """Give a program that reports each step that fails, with the values it compared, and then goes on."""

        def reporting(number: int, code: str) -> str:
            holder = statements_in(f"with _example_step({number}): pass")[0]
            vars(holder)["body"] = [_Comparing().visit(x) for x in statements_in(code)] or [ast.Pass()]
            return _unparsed(holder)

        future, _, imports = self.imports.rpartition("import annotations")
        preamble = reporting(PREAMBLE, "\n".join([imports, *map(_unparsed, self.helpers)]))
        steps = [reporting(at, _unparsed(step)) for at, step in enumerate(self.steps)]
        parts = [future and f"{future}import annotations", preamble, self._held("\n".join(steps))]
        return Program("\n".join(parts), self.path, self.data)

    def _held(self, body: str) -> str:
        for holder in reversed(self.holders):
            opening = as_code([holder])[0].removesuffix("pass").rstrip(" ")
            body = opening + textwrap.indent(body, _STEP)
        return body


def _unparsed(node: ast.AST) -> str:
    return ast.unparse(ast.fix_missing_locations(node))


def sides_of(check: ast.AST) -> tuple[ast.expr, ast.expr] | None:
    """Split an assertion of equality into the expression that it checks, and the value that it expects."""
    match check:
        case ast.Assert(test=ast.Compare(left=left, ops=[ast.Eq() | ast.Is()], comparators=[right])):
            return (right, left) if _looks_expected(left) > _looks_expected(right) else (left, right)
    return None


def _looks_expected(node: ast.expr) -> bool:
    names = used(node)
    return not names or any(re.search(r"(^|_)(expect|want|exp$)", name, re.I) for name in names)


class _Comparing(ast.NodeTransformer):
    """Makes each assertion of a comparison tell `in_sandbox/run_examples.py` the values that it compared."""

    def visit_Assert(self, node: ast.Assert) -> ast.Assert:
        def call(name: str, *arguments: ast.expr) -> ast.expr:
            return ast.Call(ast.Name(f"_example_{name}", ast.Load()), list(arguments), [])

        if (sides := sides_of(node)) and isinstance(test := node.test, ast.Compare):
            how = "side" if _looks_expected(sides[1]) else "either"
            left, right = (call(how, ast.Constant(sides.index(x)), x) for x in (test.left, *test.comparators))
            message = call("differs", ast.Constant(ast.unparse(sides[0])))
            return ast.Assert(ast.Compare(left, test.ops, [right]), message)
        if isinstance(test := node.test, ast.Compare) and not test.ops[1:]:
            both = [test.left, *test.comparators]
            at = int(
                not used(both[0]) or (bool(used(both[1])) and isinstance(test.ops[0], ast.In | ast.NotIn))
            )
            message = call("value", ast.Constant(ast.unparse(both[at])))
            both[at] = call("side", ast.Constant(0), both[at])
            return ast.Assert(ast.Compare(both[0], test.ops, both[1:]), message)
        return node


def reproducers(evidence: Evidence, sources: Sources, test_ids: Sequence[str]) -> Iterator[Reproducer]:
    """Yield ways to show some cases of one test, from the most readable to the nearest to the test itself."""
    hidden = {change.path for change in evidence.tests}

    def preamble_for(modules: Sequence[Module], names: set[str], spare: Collection[str]) -> Preamble:
        preamble = Preamble(sources, hidden, modules, spare)
        preamble.provide(names, modules)
        return preamble

    cases = [(test, name) for name in test_ids if (test := find_test(sources, name))]
    if not cases:
        if steps := _doctest_steps(evidence, test_ids[0]):
            yield Reproducer(steps, partial(preamble_for, []))
        return
    first, bodies = cases[0][0], [_flattened(*case) for case in cases]
    in_tests = posixpath.join(posixpath.dirname(test_ids[0].partition("::")[0]), f"{_NAME}.py")
    # A table that is computed stays whole, and so has every case.
    bodies = bodies[:1] if parameter_names(first.decorators) else bodies
    steps = tuple(x for body in bodies for x in body)
    spans = tuple(range(*ends) for ends in pairwise(accumulate(map(len, bodies), initial=0)))
    flat = Reproducer(
        steps, partial(preamble_for, [x for test, _ in cases for x in test.modules]), cases=spans
    )
    arguments = [x for x in first.arguments if x in _free_names(steps) or first.decorators or first.fixtures]
    is_async = isinstance(first.function, ast.AsyncFunctionDef)
    if not (arguments or first.decorators or is_async or any(map(leaves, steps))):
        yield flat
    function = statements_in(f"{'async ' * is_async}def {_NAME}({', '.join(arguments)}): pass")[0]
    assert isinstance(function, Function)
    function.decorator_list = first.decorators
    yield replace(flat, holders=(function,), fixtures=tuple(first.fixtures), path=in_tests)
    yield _as_written(first, replace(flat, path=in_tests, cases=()))


def _flattened(test: Scenario, test_id: str) -> list[ast.stmt]:
    body = test.plain(test.function.body)
    return _inlined([*test.set_up(test_id.partition("[")[2].removesuffix("]"), body), *body], test.parameters)


def _inlined(steps: list[ast.stmt], names: Sequence[str]) -> list[ast.stmt]:
    """Put each parameter's value in the place of its name, if it is read just once."""
    for name in names:
        setters = [x for x in steps if name in bound(x)]
        nodes = [x for step in steps for x in ast.walk(step)]
        reads = [x for x in nodes if isinstance(x, ast.Name) and x.id == name and isinstance(x.ctx, ast.Load)]
        # Older Pythons allow neither a backslash nor the same quotes inside an f-string's braces.
        if any(isinstance(x, ast.JoinedStr) and name in used(x) for x in nodes):
            continue
        if len(setters) == len(reads) == 1 and isinstance(setter := setters[0], ast.Assign):
            steps = [Replacing(reads[0], setter.value).visit(x) for x in steps if x is not setter]
    return steps


class Replacing(ast.NodeTransformer):
    def __init__(self, old: ast.AST, new: ast.AST) -> None:
        self._old, self._new = old, new

    def visit(self, node: ast.AST) -> Any:
        if node is self._old:
            return self._new
        if isinstance(node := self.generic_visit(node), ast.Call):
            node.args = [each for argument in node.args for each in _unpacked(argument)]
            node.keywords = [each for keyword in node.keywords for each in _spelled_out(keyword)]
        return node


def _unpacked(argument: ast.expr) -> list[ast.expr]:
    """Turn `*[1, 2]` into `1, 2`."""
    is_plain = isinstance(argument, ast.Starred) and isinstance(argument.value, ast.List | ast.Tuple)
    return vars(argument)["value"].elts if is_plain else [argument]


def _spelled_out(keyword: ast.keyword) -> list[ast.keyword]:
    """Turn `**{'a': 1}` into `a=1`."""
    if keyword.arg or not isinstance(table := keyword.value, ast.Dict):
        return [keyword]
    names = [str(x.value) if isinstance(x, ast.Constant) else "" for x in table.keys]
    is_plain = all(name.isidentifier() and not iskeyword(name) for name in names)
    return [ast.keyword(*each) for each in zip(names, table.values, strict=True)] if is_plain else [keyword]


def _as_written(test: Scenario, flat: Reproducer) -> Reproducer:
    """Keep the test's own class and arguments, as a framework's base class or a plugin's fixture needs."""
    function = copy.deepcopy(test.function)
    steps = [x for step in function.body for x in plain(step, test.home.path, keeps_self=True)]
    function.name, function.body = _NAME, [ast.Pass()]
    holders: list[Definition] = [function]
    for module, owner in test.classes[:1]:
        [owner] = plain(owner, module.path)  # type: ignore[assignment]
        members = [x for x in owner.body if not isinstance(x, ast.Expr)]
        members = [x for x in members if not (isinstance(x, Function) and x.name.startswith("test"))]
        owner.name, owner.body = "TestExample", [*members, ast.Pass()]
        holders.insert(0, owner)
    return replace(flat, steps=tuple(steps), holders=tuple(holders), fixtures=tuple(test.fixtures))


def _doctest_steps(evidence: Evidence, test_id: str) -> tuple[ast.stmt, ...]:
    """Turn a doctest's session into statements. What it prints is not checked, but what it gives is."""
    path, _, name = test_id.partition("::")
    fixed = {change.path: change.new for change in evidence.fix}.get(path) or evidence.files_with_tests.get(
        path
    )
    text, lines = text_of(fixed), []
    if path.endswith(".py"):
        module = path.removeprefix("src/").removesuffix(".py").removesuffix("/__init__").replace("/", ".")
        node: ast.AST | None = parse(text)
        for part in name.removeprefix(module).split(".")[1:]:
            node = named(getattr(node, "body", ()), part)
        text = (isinstance(node, ast.Module | Definition) and ast.get_docstring(node)) or ""
        lines.append(f"from {module} import *")
    try:
        examples = doctest.DocTestParser().get_examples(text)
    except ValueError:
        return ()
    for example in examples:
        source, want = example.source.strip(), example.want.strip()
        is_value = want and not example.exc_msg and not source.startswith("print")
        checks = [f"assert repr({source}) == {want!r}"] if is_value else []
        lines += [next((x for x in (*checks, source) if parse(x)), "")] * (not example.exc_msg)
    tree = parse("\n".join(lines))
    return tuple(copy.deepcopy(tree.body)) if tree else ()


def _is_annotated(statement: ast.stmt) -> bool:
    return any(getattr(x, "annotation", None) or getattr(x, "returns", None) for x in ast.walk(statement))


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
    checks = list(map(is_assertion, steps))
    gaps = [
        "\n\n" if apart[at] or apart[at - 1] or checks[at - 1] > checks[at] else "\n"
        for at in range(len(steps))
    ]
    return "".join(gap + text for gap, text in zip(gaps, texts, strict=True)).lstrip("\n")


# Layout.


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
        case ast.Call(
            func=ast.Attribute(value=ast.Constant(str()) as literal, attr=method), args=[], keywords=[]
        ):
            return f"{_lines(literal, depth, width)}.{method}()"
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
