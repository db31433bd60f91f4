"""Turns one test, with its parameters, fixtures and set-up, into a flat list of steps."""

import ast
import builtins
import copy
import re
import unittest
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from repairgym.languages.python.parsing import bound
from repairgym.mining.statements.rewriting import TEST_CASE, plain
from repairgym.mining.statements.sources import (
    Function,
    Module,
    Sources,
    arguments_of,
    assignment,
    dotted,
    last_name,
    leaves,
    named,
    parse,
    used,
)

Resolve = Callable[[str], ast.expr | None]

_SET_UP = ("setUpClass", "setup_class", "setUp", "setup_method", "setup")
_STAND_INS = {
    "tmp_path": "tmp_path = pathlib.Path(tempfile.mkdtemp())",
    "monkeypatch": "monkeypatch = pytest.MonkeyPatch()",
    TEST_CASE: f"{TEST_CASE} = unittest.TestCase()",
}
_MARKS_THAT_ACT = ("asyncio", "anyio", "trio", "filterwarnings", "django_db")

Classes = Sequence[tuple[Module, ast.ClassDef]]


# Parameters.


@dataclass(frozen=True)
class _Case:
    label: re.Pattern[str]
    values: dict[str, ast.expr]


def parameter_names(decorators: Sequence[ast.expr]) -> list[str]:
    return [name for mark in _marks(decorators) for name in _names(mark)]


def parameter_values(decorators: Sequence[ast.expr], label: str, resolve: Resolve) -> dict[str, ast.expr]:
    """Find the values of the parametrised case whose id has `label` in its brackets.

    The result is empty unless exactly one case fits. `decorators` start with the one nearest to the function.
    """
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
    """Give a pattern for what pytest makes of one value in an id."""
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


# Fixtures.


@dataclass(frozen=True)
class Fixture:
    module: Module
    function: Function
    mark: ast.expr

    def option(self, name: str) -> ast.expr | None:
        return argument(self.mark, name) if isinstance(self.mark, ast.Call) else None

    @property
    def name(self) -> str:
        given = self.option("name")
        return str(given.value) if isinstance(given, ast.Constant) else self.function.name

    @property
    def needs(self) -> list[str]:
        return [name for name in arguments_of(self.function) if name != "request"]

    def as_parametrize(self) -> ast.expr | None:
        """Make the `parametrize` mark that would give the same ids as the fixture's `params`."""
        if not (params := self.option("params")):
            return None
        ids = [ast.keyword("ids", given)] if (given := self.option("ids")) else []
        return ast.Call(ast.Name("parametrize", ast.Load()), [ast.Constant(self.name), params], ids)

    def as_steps(self, param: ast.expr | None) -> list[ast.stmt] | None:
        """Turn the fixture's body into plain steps, or give None unless it runs straight to its one value."""
        if isinstance(self.function, ast.AsyncFunctionDef):
            return None
        steps: list[ast.stmt] = []
        for step in _WithoutRequest(param).visit(copy.deepcopy(self.function)).body:
            if "request" in used(step):
                return None
            match step:
                case ast.Return(value=value) | ast.Expr(value=ast.Yield(value=value)):
                    return [*steps, assignment(self.name, value)] if value else steps
            if leaves(step):
                return None
            steps.append(step)
        return steps


def fixtures_in(module: Module, body: Iterable[ast.stmt]) -> Iterator[Fixture]:
    for function in body:
        if isinstance(function, Function):
            marks = (x for x in function.decorator_list if last_name(x).endswith("fixture"))
            yield from (Fixture(module, function, mark) for mark in marks)


def asked_for(marks: Iterable[ast.expr]) -> Iterator[str]:
    """Yield the fixtures that `usefixtures` marks name."""
    for mark in marks:
        if isinstance(mark, ast.Call) and last_name(mark) == "usefixtures":
            yield from (str(x.value) for x in mark.args if isinstance(x, ast.Constant))


class _WithoutRequest(ast.NodeTransformer):
    def __init__(self, param: ast.expr | None) -> None:
        self._param = param

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if dotted(node) == "request.param" and self._param:
            return self._param
        if dotted(node.value) in ("request.cls", "request.instance") and not node.attr.startswith("__"):
            return ast.Attribute(ast.Name("self", ast.Load()), node.attr, node.ctx)
        return self.generic_visit(node)

    def visit_If(self, node: ast.If) -> ast.AST | list[ast.stmt]:
        """Keep only the branch taken, where filling in `request.param` gave `if 'json' == 'json'`."""
        self.generic_visit(node)
        match node.test:
            case ast.Compare(ast.Constant(left), [ast.Eq() | ast.NotEq() as sign], [ast.Constant(right)]):
                return node.body if (left == right) == isinstance(sign, ast.Eq) else node.orelse
        return node

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        return None if dotted(node.value) == "request.addfinalizer" else self.generic_visit(node)


# The whole test.


def find_test(sources: Sources, test_id: str) -> "Scenario | None":
    path, *inner = test_id.partition("[")[0].split("::")
    if not (inner and (module := sources.module(path))):
        return None
    classes: Classes = []
    found = sources.definition(module, inner[0])
    if found and not isinstance(found[1], Function | ast.ClassDef):
        within = named([found[1]], inner[0])
        found = (found[0], within) if within else None
    for name in inner[1:]:
        if not (found and isinstance(found[1], ast.ClassDef)):
            return None
        classes = sources.lineage(found[0], found[1])
        found = _member(classes, name)
    if not (found and isinstance(found[1], Function)):
        return None
    return Scenario(sources, module, classes, found[0], found[1])


def _member(classes: Classes, name: str) -> tuple[Module, ast.stmt] | None:
    return next(((module, found) for module, owner in classes if (found := named(owner.body, name))), None)


class Scenario:
    def __init__(
        self, sources: Sources, module: Module, classes: Classes, home: Module, function: Function
    ) -> None:
        self.home, self.function = home, function
        self.modules = [home, module, *(place for place, _ in classes)]
        """The modules in which the test's names are looked up."""
        self.arguments: list[str] = []
        """What pytest or a decorator still has to supply."""
        self.decorators: list[ast.expr] = []
        self.fixtures: list[ast.stmt] = []
        """The fixtures that could not be turned into steps."""
        self.parameters: list[str] = []
        """The parameters whose values became steps."""
        self._sources, self._module, self.classes = sources, module, classes
        self._steps: list[ast.stmt] = []
        self._members: dict[str, list[ast.stmt]] = {}
        self._variables: dict[str, str] = {}
        self._supplied: set[str] = set()

    def plain(self, statements: Sequence[ast.stmt], module: Module | None = None) -> list[ast.stmt]:
        place = module or self.home
        is_equality = partial(self._is_equality, place)
        return [x for each in statements for x in plain(each, place.path, self._variable_for, is_equality)]

    def set_up(self, label: str, body: Sequence[ast.stmt]) -> list[ast.stmt]:
        """List the steps that run before `body`, in the case whose id has `label` in its brackets."""
        marks = [*reversed(self.function.decorator_list)]
        marks += [mark for _, owner in self.classes for mark in reversed(owner.decorator_list)]
        given = parameter_names(marks)
        # A conftest's automatic fixtures mostly keep tests apart, which one script has no need of.
        automatic = [
            name
            for name, fixture in self._fixtures.items()
            if fixture.option("autouse") and not fixture.module.path.endswith("conftest.py")
        ]
        names = [x for x in (*automatic, *asked_for(marks), *arguments_of(self.function)) if x not in given]
        tables = [table for fixture in self._with_needs(names) if (table := fixture.as_parametrize())]
        values = parameter_values([*tables, *marks], label, self._constant) if label else {}
        if values:
            self.parameters += given
            self._steps += self.plain([assignment(name, values[name]) for name in given if name in values])
        else:
            self.arguments += given
            self.decorators += [mark for mark in reversed(marks) if parameter_names([mark])]
        self._supplied |= set(given)
        for mark in self.function.decorator_list:
            is_inert = re.search(r"mark\.|skip|parametrize", dotted(mark))
            if last_name(mark) in _MARKS_THAT_ACT or not is_inert:
                self.decorators.append(mark)
        for name in _SET_UP:
            self._run_set_up(name)
        for name in names:
            self._supply(name, values)
        steps = [*(each for group in self._members.values() for each in group), *self._steps]
        needs_case = any(TEST_CASE in used(step) for step in [*steps, *body])
        return [*(_stand_in(TEST_CASE) if needs_case and self.classes else []), *steps]

    def _is_equality(self, module: Module, name: str) -> bool:
        """Tell whether the helper of that name only asserts that its two arguments are equal."""
        found = self._sources.definition(module, name)
        if not (found and isinstance(helper := found[1], ast.FunctionDef)):
            return False
        match [x for x in helper.body if not (isinstance(x, ast.Expr) and dotted(x.value) in ("print", ""))]:
            case [ast.Assert(test=ast.Compare(left=left, ops=[ast.Eq()], comparators=[right]))]:
                return {ast.unparse(left), ast.unparse(right)} == set(arguments_of(helper))
        return False

    def _constant(self, name: str) -> ast.expr | None:
        found = _member(self.classes, name) or self._sources.definition(self.home, name)
        return found[1].value if found and isinstance(found[1], ast.Assign) else None

    def _variable_for(self, attribute: str) -> str | None:
        """Name the variable that replaces an attribute of `self`.

        The name is empty for what only a real TestCase has, and None if the test is no method.
        """
        if not self.classes:
            return None
        found = _member(self.classes, attribute)
        if attribute in ("self", "cls") or (not found and hasattr(unittest.TestCase, attribute)):
            return ""
        if not found and any(re.search(rf"attr\(self, .{attribute}\b", x.text) for x in self.modules):
            return ""
        is_alias = found and isinstance(found[1], ast.Assign) and dotted(found[1].value) == attribute
        is_taken = hasattr(builtins, attribute) or any(attribute in x.statements for x in self.modules)
        if found and isinstance(found[1], Function):
            is_taken |= any(attribute in bound(step) for step in self.function.body)
        name = f"my_{attribute.lstrip('_')}" if is_taken and not is_alias else attribute
        name = self._variables.setdefault(attribute, name)  # More modules come into view as fixtures do.
        if found and attribute not in self._members:
            self._members[attribute] = []
            definition = self._as_global(found[1], found[0], attribute, name)
            del self._members[attribute]  # It comes after what it uses.
            self._members[attribute] = definition
        return name

    def _as_global(self, member: ast.stmt, module: Module, attribute: str, name: str) -> list[ast.stmt]:
        if isinstance(member, ast.Assign | ast.AnnAssign) and member.value:
            for other in used(member.value) - {attribute}:
                if _member(self.classes, other):
                    self._variable_for(other)
            value = member.value
            if isinstance(value, ast.Call) and dotted(value) == "staticmethod":
                value = value.args[0]
            return self.plain([assignment(name, value)], module)
        member = copy.deepcopy(member)
        if isinstance(member, Function | ast.ClassDef):
            member.name = name
        if not isinstance(member, Function):
            return self.plain([member], module)
        kinds = set(map(last_name, member.decorator_list))
        member.args.args = [x for x in member.args.args if x.arg not in ("self", "cls")]
        member.decorator_list = [x for x in member.decorator_list if not last_name(x).endswith("method")]
        stored = {
            variable
            for node in ast.walk(member)
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
            if dotted(node.value) == "self" and (variable := self._variable_for(node.attr))
        }
        if stored := stored - set(arguments_of(member)):
            member.body.insert(0, ast.Global(sorted(stored)))
        if kinds & {"property", "cached_property"}:
            member.decorator_list = []
            call = ast.Call(ast.Name(name, ast.Load()), [], [])
            return self.plain([member, assignment(name, call)], module)
        return self.plain([member], module)

    def _run_set_up(self, name: str) -> None:
        chain = []
        for module, owner in self.classes:
            method = named(owner.body, name)
            if isinstance(method, Function) and not any(fixtures_in(module, [method])):
                chain.append((module, method))
                if "super" not in used(method):
                    break
        for module, method in reversed(chain):
            self._steps += self.plain(method.body, module)

    @cached_property
    def _fixtures(self) -> dict[str, Fixture]:
        """Give the fixtures by name. Of two with one name, that nearest to the test counts."""
        places = [self._module, *self._sources.conftests(self._module.path)]
        found = [x for module, owner in self.classes for x in fixtures_in(module, owner.body)]
        for place in places:
            found += fixtures_in(place, place.tree.body)
            for name in place.statements:
                if (imported := self._sources.definition(place, name)) and imported[0] is not place:
                    found += fixtures_in(imported[0], imported[1:])
        return {fixture.name: fixture for fixture in reversed(found)}

    def _with_needs(self, names: Iterable[str]) -> list[Fixture]:
        found: list[Fixture] = []
        pending = list(names)
        for name in pending:
            if (fixture := self._fixtures.get(name)) and fixture not in found:
                found.append(fixture)
                pending += fixture.needs
        return found

    def _supply(self, name: str, params: Mapping[str, ast.expr]) -> None:
        if name in self._supplied:
            return
        self._supplied.add(name)
        if not (fixture := self._fixtures.get(name)):
            if name in _STAND_INS:
                self._steps += _stand_in(name)
            else:
                self.arguments.append(name)
            return
        steps = fixture.as_steps(params.get(name))
        # Its own variables must not overwrite what the test is given.
        taken = self._supplied - {name, *fixture.needs}
        if steps is not None and not any(bound(step) & taken for step in steps):
            for need in fixture.needs:
                self._supply(need, params)
            self.modules.append(fixture.module)
            self._steps += self.plain(steps, fixture.module)
            return
        self.arguments.append(name)
        for kept in self._with_needs([name]):
            own = kept.function.name
            if not any(own in bound(other) for other in self.fixtures):
                self.modules.append(kept.module)
                self.fixtures += self._as_global(kept.function, kept.module, own, own)


def _stand_in(name: str) -> list[ast.stmt]:
    tree = parse(_STAND_INS[name])
    return list(tree.body) if tree else []
