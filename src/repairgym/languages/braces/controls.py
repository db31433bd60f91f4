"""Writes controls for the languages with braces, in which one assertion of each test is contradicted.

Changing the expected value is best: a result that equals anything, or one that was read from the test, then
passes and gives itself away. Negating the assertion exposes only one that has been disarmed.

A failed assertion may end the program, so each takes a run of its own. Only assertions that the test reaches
whatever the code under test does are chosen. Values that came with the hidden tests go first.
"""

import random
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, NamedTuple

from repairgym.languages import grammar
from repairgym.languages.braces import nodes
from repairgym.languages.mutation import Draw, Replacement, edited

if TYPE_CHECKING:
    from tree_sitter import Node


_EQUALITY = re.compile(
    r"(\w+\.)?(assert|require|t|is)\.((deep|strict|deepStrict)?[eE]qual(s|f|Values)?|is|same|Exactly)"
    r"|(deep|strict|deepStrict)Equal|(\w+\.)*assert(Array|Iterable)?Equals|(\w+::)*assert_eq!"
    r"|(EXPECT|ASSERT|CHECK|REQUIRE)_(STR)?EQ|TEST_ASSERT_EQUAL\w*|BOOST_(CHECK|REQUIRE)_EQUAL"
    r"|assert_(int|string)_equal|ck_assert_(int|uint|str)_eq"
)
_MATCHER = re.compile(
    r"(?s)(\w+\.)*(expect|assertThat)\(.*\)\s*(\.resolves)?\s*"
    r"\.(to(Be|Equal|StrictEqual)|isEqualTo|containsExactly|to\.(be\.)?(deep\.)?(equal|eql))"
    r"|.*\.should\.(deep\.)?(equal|eql)"
)
_TRUTH = re.compile(
    r"(\w+\.)*assert(True|False)|(assert|require|t)\.(ok|True|False|true|false|isTrue|isFalse)|assert!?"
    r"|(EXPECT|ASSERT|TEST_ASSERT|REQUIRE|CHECK)(_TRUE|_FALSE)?|BOOST_(CHECK|REQUIRE|TEST)|(ck|g)_assert"
)
_REGISTERS = re.compile(r"(?i)(?:run_test|unit_test\w*)\((\w+)[,)]")
_OPPOSITE_MATCHERS = {"isTrue": "isFalse", "isFalse": "isTrue", "isNull": "isNotNull", "isNotNull": "isNull"}
_OPPOSITE_MATCHERS |= {
    x: f"not.{x}" for x in ("toBeTruthy", "toBeFalsy", "toBeNull", "toBeUndefined", "toThrow")
}
_COMPARES = re.compile(r"(Deep)?Equal|equals|deepEquals")
_DIFFERS = re.compile(r"strcmp|Diff")
_FAILS = re.compile(
    r"(t|tb|tt|b)\.(Fatalf?|Errorf?|Fail|FailNow|fail)\(|(panic!?|abort|(\w+\.)?fail|(ADD_)?FAIL(URE)?)\("
    r"|(std::)?exit\(([1-9]\d?|EXIT_FAILURE)\)|throw\b"
)
_RETURNS_FAILURE = re.compile(r"return \(?(-?[1-9]\d?|EXIT_FAILURE)\)?;")
_OPPOSITES = {"<": ">=", "<=": ">", ">": "<=", ">=": "<"}

_WRAPPERS = ("parenthesized_expression", "condition_clause", "literal_element", "expression_list")
_COLLECTIONS = (*nodes.LISTS, "object", "tuple_expression", "field_initializer_list")
_HOLDERS = (
    *("composite_literal", "struct_expression", "compound_literal_expression", "array_creation_expression"),
    *("pair", "keyed_element", "field_initializer", "initializer_pair"),
    *("cast_expression", "reference_expression"),
)
"""Their last part is their value."""
_CONVERSION = re.compile(
    r"u?int\d*|float\d+|string|Some|Ok|Err|String::from|std::string|Buffer\.from|Arrays\.asList"
    r"|(Immutable)?(List|Set|Map|Optional)\.of|Collections\.singleton(List)?"
)
_CONSTRUCTOR = re.compile(r"new .*|(\w+::)*[A-Z]\w*::(new|from|[A-Z]\w*)|[A-Z]\w*\.(of|valueOf)")
_NAMES_EXPECTATION = re.compile(r"(?i)want|expect|^exp([A-Z_]|$)|\.(out|output|result)$")
_NUMBER = re.compile(r"(-?)(0[xX][\da-fA-F]{1,7}|0|[1-9]\d{0,8})(\.\d*)?((_?[iuf]\d+|_?usize|[nuUlLfFd]*))")

_CHECKS = (*nodes.CALLS, "if_statement", "if_expression")
_BRANCH = re.compile(
    r"if_|else_|switch|match_|select_|try_s|catch_|while_|loop_|ternary|conditional|binary_e"
)
_LOOP = re.compile(r"(enhanced_)?for_(statement|in_statement|expression|range_loop)")
_LEAVES = re.compile(r"\b(return|continue|break|goto)\b")
_TAKES_A_TEST = re.compile(
    r"(?s)(\w+\.)?(test|it|describe|suite|context|specify|Run)(\.(only|serial|concurrent))?(\.each[(`].*)?"
)
_TEST_NAME = re.compile(r"(?i)main$|test|typed_test|boost_\w+_test_case")
_MARKED = re.compile(r"#\[[\w:]*test\b|@\w*Test\b")
_EXPECTS_FAILURE = re.compile(r"should_panic|\bexpected\s*=")
_COUNTS = re.compile(r"len|sizeof|Object|(.*\.)?(iter|into_iter|enumerate|size|entries|keys|values)")


class Contradiction(NamedTuple):
    edits: tuple[Replacement, ...]
    changes_value: bool


class TestFile:
    """Reads the assertions of one parsed file."""

    __test__ = False

    def __init__(self, root: "Node", source: bytes, draw: Draw) -> None:
        self.root, self.source, self._draw = root, source, draw
        self._is_javascript = root.type == "program" and not any(map(_is_java, root.named_children))
        self._is_c = root.type == "translation_unit"
        self.registered = set(_REGISTERS.findall(self.text(root)))
        """The functions that a C program lists as its tests."""

    def text(self, node: "Node | None") -> str:
        return grammar.text(node, self.source).decode(errors="surrogateescape") if node else ""

    def callee(self, call: "Node") -> str:
        """Give all that stands before the call's arguments."""
        return self.source[call.start_byte : call.children[-1].start_byte].decode(errors="replace").strip()

    def fails(self, statement: "Node") -> bool:
        """Tell whether this is an `if` with no `else`, whose body fails the test."""
        body = statement.child_by_field_name("consequence")
        if not body or statement.child_by_field_name("alternative"):
            return False
        function = next((x for x in grammar.ancestors(statement) if x.type in nodes.FUNCTIONS), None)
        is_main = self._is_c and function and self.text(nodes.name_of(function)) == "main"
        lines = map(self.text, nodes.statements(body) if body.type in nodes.BLOCKS else [body])
        return any(_FAILS.match(x) or (is_main and _RETURNS_FAILURE.match(x)) for x in lines)

    def contradictions(self, node: "Node") -> Iterator[Contradiction]:
        """Yield the ways to contradict a call or an `if`, if it is an assertion. The best comes first."""
        if node.type in ("if_statement", "if_expression"):
            condition = _inner(grammar.field(node, "condition"))
            if self.fails(node) and not condition.type.startswith("let_"):
                for call in filter(None, [node.child_by_field_name("initializer")]):
                    diffs = (x for x in grammar.walk(call) if nodes.callee(x, self.source) == "Diff")
                    yield from (found for x in diffs for found in self._in_condition(x, must_hold=False))
                yield from self._in_condition(condition, must_hold=False)
                yield self._negated(condition)
            return
        callee = self.callee(node)
        values = [
            x for x in grammar.parts(node.children[-1]) if not re.fullmatch(r"t|\w+\.T\(\)", self.text(x))
        ]
        if _MATCHER.fullmatch(callee) and values:
            yield from self._in_equality(None, values[0])
            yield from self._replaced(values[0]) if self._is_javascript else ()
        elif (found := re.fullmatch(r"(?s)(expect|assertThat)\(.*\)\s*\.(\w+)", callee)) and (
            opposite := _OPPOSITE_MATCHERS.get(found[2])
        ):
            end = node.children[-1].start_byte
            yield Contradiction((Replacement(end - len(found[2]), end, opposite),), changes_value=False)
        elif callee.endswith(".expect") and len(values) > 1 and self.text(values[-1]) == "done":  # SuperTest.
            yield from self._in_equality(None, values[-2])
        elif _EQUALITY.fullmatch(callee) and len(values) >= 2:
            yield from self._in_equality_call(node, values)
        elif _TRUTH.fullmatch(callee) and values:
            # JUnit 4 has the message first.
            condition = values[-1] if '"' in self.text(values[0])[:1] and "assert" in callee else values[0]
            yield from self._in_condition(condition, must_hold="false" not in callee.lower())
            yield self._negated(condition)

    def value_of(self, name: "Node") -> "Node | None":
        """Find what a variable was last given before `name`, in its scope or else in the file's."""
        scopes, wanted = set(grammar.ancestors(name)), self.text(name)
        for scope in grammar.ancestors(name):
            earlier = [x for x in scope.named_children if x not in scopes and x.end_byte <= name.start_byte]
            for statement in reversed(scope.named_children if scope == self.root else earlier):
                for node in grammar.walk(statement, skip=(*nodes.FUNCTIONS, *nodes.BLOCKS, *_COLLECTIONS)):
                    target = node.child_by_field_name("pattern") or node.child_by_field_name("left")
                    value = node.child_by_field_name("value") or node.child_by_field_name("right")
                    is_binding = value and node.type != "binary_expression"
                    if value and is_binding and self.text(target or nodes.name_of(node)) == wanted:
                        return _inner(value)
        return None

    def is_filled(self, node: "Node | None") -> bool:
        """Tell whether this spells out a collection that is not empty, or a number that is not zero."""
        while node and node.type in _HOLDERS:
            node = grammar.parts(node)[-1]
        if node and node.type in _COLLECTIONS:
            return bool(grammar.parts(node))
        return bool(re.fullmatch(r"[1-9]\d*", self.text(node)))

    def _in_equality_call(self, call: "Node", values: list["Node"]) -> Iterator[Contradiction]:
        callee, is_junit = self.callee(call), call.type == "method_invocation"
        if is_junit and len(values) > 2 and values[0].type in nodes.STRINGS and not self._is_text(values[-1]):
            values = values[1:]  # JUnit 4 has the message first, and JUnit 5 last.
        if is_junit and len(values) > 2 and not (self._is_text(values[2]) or "->" in self.text(values[2])):
            return  # That is a tolerance.
        if is_junit and len(values) > 2 and values[0].type in nodes.STRINGS:
            values = values[1:2] * 2  # The middle one is no message under either.
        is_testify = self.root.type == "source_file" and not callee.endswith("!")
        is_expected_first = is_junit or is_testify or callee.startswith("TEST_")
        actual, expected = values[1::-1] if is_expected_first else values[:2]
        yield from self._in_equality(actual, expected)
        if self._is_javascript:
            yield from self._replaced(expected)
        elif is_testify or (is_junit and callee.endswith("assertEquals")):
            cast = "(Object) " * is_junit
            other = Replacement(actual.start_byte, actual.end_byte, f'{cast}"{self._draw.word}"')
            if is_testify:  # Go refuses a variable that is no longer used.
                other = other._replace(text=f"[]interface{{}}{{{self.text(actual)}, {other.text}}}")
            yield Contradiction((other,), changes_value=False)
        elif callee.endswith("assert_eq!"):
            end = call.start_byte + len(callee)
            yield Contradiction((Replacement(end - 3, end, "ne!"),), changes_value=False)
        elif re.fullmatch(r"(EXPECT|ASSERT)_EQ", callee):  # The type may have no `!=`.
            text = f"{callee[:6]}_FALSE(({self.text(actual)}) == ({self.text(expected)}))"
            yield Contradiction((Replacement(call.start_byte, call.end_byte, text),), changes_value=False)

    def _in_condition(self, node: "Node", *, must_hold: bool) -> Iterator[Contradiction]:
        node = _inner(node)
        parts, sign = grammar.parts(node), node.child_by_field_name("operator")
        if node.type == "unary_expression" and self.text(node)[0] == "!":
            yield from self._in_condition(parts[0], must_hold=not must_hold)
        elif node.type in nodes.CALLS:
            name, values = nodes.callee(node, self.source), grammar.parts(node.children[-1])
            if (_COMPARES if must_hold else _DIFFERS).fullmatch(name) and values:
                receiver = node.child_by_field_name("object")
                yield from self._in_equality(values[-2] if values[1:] else receiver, values[-1])
        elif node.type == "binary_expression" and sign and len(parts) == 2:
            if sign.type == ("&&" if must_hold else "||"):
                for part in reversed(parts):
                    yield from self._in_condition(part, must_hold=must_hold)
            elif sign.type in (("==", "===") if must_hold else ("!=", "!==")):
                if self.text(parts[1]) == "0" and parts[0].type in nodes.CALLS:
                    yield from self._in_condition(parts[0], must_hold=False)
                yield from self._in_equality(*parts)
            elif sign.type in _OPPOSITES:  # NaN passes both a bound and its opposite.
                yield Contradiction(
                    (Replacement(sign.start_byte, sign.end_byte, _OPPOSITES[sign.type]),), True
                )

    def _in_equality(self, actual: "Node | None", expected: "Node") -> Iterator[Contradiction]:
        """Contradict an equality, whose sides may be swapped.

        A constructor on the actual side is under test.
        """
        for side, other, constructors in ((expected, actual, True), (actual, expected, False)):
            values = [*self._expectations_behind(side, other)] or [side] if side else []
            literals = [x for value in values for x in self._literals(value, constructors or value != side)]
            edits = [edit for place, x in enumerate(literals) if (edit := self._varied(x, place))]
            if edits:
                yield Contradiction(tuple(edits), changes_value=True)
                return

    def _expectations_behind(self, node: "Node", other: "Node | None") -> Iterator["Node"]:
        """Yield the values of a name such as `want`, or of a table's column such as `tt.want`."""
        text = self.text(node).lstrip("&*")
        if not (re.fullmatch(r"\w+(\.\w+)?", text) and _NAMES_EXPECTATION.search(text)):
            return
        top = [node, *grammar.ancestors(node)][-2]
        before = self.source[top.start_byte : node.start_byte].decode(errors="replace").rpartition("\n")[0]
        if re.search(rf"\w\([^()\n]*\b{re.escape(text)}\b", f"{before}\n{self.text(other)}"):
            return  # It may be an input as well.
        if "." not in text:
            yield from filter(None, [self.value_of(list(grammar.walk(node))[-1])])
            return
        for loop in (x for x in grammar.ancestors(node) if x.type.startswith("for_")):
            for name in self.names_in_header(loop):
                yield from self._column(self.value_of(name) or name, text.partition(".")[2])
            for table in loop.named_children[:-1]:
                yield from self._column(table, text.partition(".")[2])

    def names_in_header(self, loop: "Node") -> list["Node"]:
        """List the variables and functions that decide how often a loop runs."""
        header = [x for part in loop.named_children[:-1] for x in grammar.walk(part, skip=_COLLECTIONS)]
        fields = ("left", "pattern", "name", "declarator")
        binding = (x for x in (loop, *header) if x.type != "binary_expression")
        own = {word for x in binding for name in fields for word in self._words(x.child_by_field_name(name))}
        return [x for x in header if x.type == "identifier" and self.text(x) not in own]

    def _words(self, node: "Node | None") -> list[str]:
        return re.findall(r"\w+", self.text(node).partition("=")[0])

    def _column(self, table: "Node", name: str) -> Iterator["Node"]:
        fields = [
            self.text(x) for x in grammar.walk(table, skip=_COLLECTIONS) if x.type == "field_identifier"
        ]
        body = next((x for x in grammar.walk(table) if x.type in _COLLECTIONS), None)
        for row in grammar.parts(body) if body else ():
            while (row := _inner(row)).type in _HOLDERS:
                row = grammar.parts(row)[-1]
            for place, cell in enumerate(grammar.parts(row)):
                is_keyed = cell.type in ("pair", "keyed_element", "field_initializer")
                if [name] == ([self.text(grammar.parts(cell)[0])] if is_keyed else fields[place : place + 1]):
                    yield cell

    def _literals(self, node: "Node", constructors: bool) -> Iterator["Node"]:
        """Yield the literals that are part of this value, and not inputs to code that computes it."""
        pending = [node]
        while pending:
            node = _inner(pending.pop())
            parts = grammar.parts(node)
            if node.type in _COLLECTIONS:
                pending += [x for x in reversed(parts) if x != node.child_by_field_name("length")]
            elif node.type in _HOLDERS or (node.type == "unary_expression" and self.text(node)[0] in "-&"):
                pending.append(parts[-1])
            elif node.type in (*nodes.CALLS, "new_expression", "object_creation_expression"):
                callee = self.callee(node)
                if _CONVERSION.fullmatch(callee) or (constructors and _CONSTRUCTOR.fullmatch(callee)):
                    pending += reversed(grammar.parts(node.children[-1]))
                elif re.search(r"\.(to_string|to_owned|to_vec|into)$", callee):
                    pending.append(parts[0].children[0])
            elif node.type == "type_conversion_expression":
                pending.append(parts[-1])
            else:
                yield node

    def _varied(self, literal: "Node", place: int) -> Replacement | None:
        """Change a literal. A number changes only in its lowest bits, so that it still fits its type."""
        text, start, end = self.text(literal), literal.start_byte, literal.end_byte
        if text in ("true", "false"):
            return Replacement(start, end, "true" if text == "false" else "false")
        if found := _NUMBER.fullmatch(text):
            if self._is_c and text == "0":  # It may be a null pointer.
                return None
            number = int(found[2], 0) ^ (1 + (self._draw.number + place) % 7)
            digits = hex(number) if "x" in found[2].lower() else str(number)
            return Replacement(start, end, f"{found[1]}{digits}{found[3] or ''}{found[4]}")
        if literal.type in nodes.STRINGS and (found := re.match(r'"""\s*\n|[^"\'`]*["\'`]', text)):
            if not (self._is_c and "R" in found[0]):  # C++ has a delimiter there.
                return Replacement(start + len(found[0]), start + len(found[0]), self._draw.word)
        elif re.fullmatch(r"b?'[ -~]'", text):
            return Replacement(end - 2, end - 1, next(x for x in f"{self._draw.word}ab" if x != text[-2]))
        return None

    def _replaced(self, expected: "Node") -> Iterator[Contradiction]:
        """Replace the expected value whole. TypeScript accepts the result of `JSON.parse` for any type."""
        text = f"[{self.text(expected)}, JSON.parse('[\"{self._draw.word}\"]')][1]"
        yield Contradiction((Replacement(expected.start_byte, expected.end_byte, text),), changes_value=True)

    def _negated(self, condition: "Node") -> Contradiction:
        edit = Replacement(condition.start_byte, condition.end_byte, f"!({self.text(condition)})")
        return Contradiction((edit,), changes_value=False)

    def _is_text(self, node: "Node") -> bool:
        return node.type in nodes.STRINGS or self.text(node).startswith('"')


def _inner(node: "Node") -> "Node":
    while node.type in _WRAPPERS and len(grammar.parts(node)) == 1:
        [node] = grammar.parts(node)
    return node


def _is_java(node: "Node") -> bool:
    body = node.child_by_field_name("body")
    return bool(body and any(x.type == "method_declaration" for x in body.named_children))


def control(root: "Node", source: bytes, old: bytes, tests: Collection[str], draw: Draw) -> bytes | None:
    """Contradict one assertion in each test that the ids `tests` name. `old` lacks the hidden tests."""
    file, lines = TestFile(root, source, draw), source.split(b"\n")
    known = set(map(bytes.strip, old.splitlines()))
    by_test = defaultdict["Node", list[tuple[bool, Contradiction]]](list)
    for node, test in _reached(file):
        if found := next(file.contradictions(node), None):
            rows = {node.start_point[0], *(source.count(b"\n", 0, edit.start) for edit in found.edits)}
            by_test[test].append((any(lines[row].strip() not in known for row in rows), found))
    edits: list[Replacement] = []
    for test in [x for x in by_test if _is_target(file, x, tests)] or by_test:
        # An old assertion has held without the fix, so a cheat has less need to beat it.
        ranked = [found for is_new, found in by_test[test] if is_new] or [found for _, found in by_test[test]]
        random.Random(draw.number).shuffle(ranked)
        ranked.sort(key=lambda found: not found.changes_value)
        for found in ranked[draw.turn : draw.turn + 1]:
            # Tests may share a helper or a table.
            if not any(x.start <= y.end and y.start <= x.end for x in edits for y in found.edits):
                edits += found.edits
    return edited(source, edits) if edits else None


def _is_target(file: TestFile, test: "Node", ids: Collection[str]) -> bool:
    """Tell whether an id names the test, or a whole group that it is in. A computed title may be any."""
    names = [f" {_words(x)} " for x in ids]
    label = _label(file, test)
    if not label or any(f" {label} " in name for name in names):
        return True
    groups = filter(None, (_label(file, x) for x in grammar.ancestors(test) if x.type in nodes.FUNCTIONS))
    return any(name.endswith(f" {group} ") for group in groups for name in names)


def _label(file: TestFile, test: "Node") -> str:
    if call := _call_taking(test):
        title = grammar.parts(call.children[-1])[0]
        is_plain = title.type in nodes.STRINGS and not re.search(r"[$%\\]", file.text(title))
        return _words(file.text(title)) if is_plain else ""
    name = file.text(nodes.name_of(test)) if test.type in nodes.FUNCTIONS else ""
    if name.isupper():  # A macro such as `TEST(Suite, Name)`.
        name = file.text(test.child_by_field_name("declarator")).rpartition(",")[2]
    return _words(name)


def _words(text: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", text))


def _reached(file: TestFile) -> Iterator[tuple["Node", "Node"]]:
    """Yield each call and `if` that a test cannot pass without reaching, with that test."""
    helpers = _helpers(file)
    pending: list[tuple[Node, Node | None]] = [(file.root, None)]
    left_early: set[Node] = set()
    entered: set[tuple[str, Node]] = set()
    while pending:
        node, test = pending.pop()
        is_macros_body = node.type == "compound_statement" and not test  # As in Catch2's `TEST_CASE`.
        if is_macros_body or (node.type in nodes.FUNCTIONS and _is_test(file, node)):
            test = node
        elif node.type in nodes.FUNCTIONS and not _is_called(file, node, test):
            continue
        if test and test not in left_early and node.type in _CHECKS:
            yield node, test
            name = file.callee(node) if node.type in nodes.CALLS else ""
            if name in helpers and (name, test) not in entered:
                entered.add((name, test))
                pending.append((helpers[name], test))
        if test and _is_branch(file, node):
            if _LEAVES.search(file.text(node)) and not file.fails(node):
                left_early.add(test)
        else:
            pending += [(child, test) for child in reversed(node.named_children)]


def _helpers(file: TestFile) -> dict[str, "Node"]:
    """Give the bodies of the file's functions by name, without overloads or a Rust file's source."""
    bodies = defaultdict[str, list["Node"]](list)
    for function in nodes.functions(file.root):
        is_source = function.type == "function_item" and not nodes.is_inline_test(function, file.source)
        if not (is_source and b"cfg(test)" in file.source):
            bodies[file.text(nodes.name_of(function))].append(grammar.field(function, "body"))
    return {name: found[0] for name, found in bodies.items() if name and len(found) == 1}


def _is_test(file: TestFile, function: "Node") -> bool:
    if call := _call_taking(function):
        return bool(_TAKES_A_TEST.fullmatch(file.callee(call)))
    body = function.child_by_field_name("body") or function
    header = file.source[nodes.with_attributes(function)[0].start_byte : body.start_byte].decode("latin-1")
    name = file.text(nodes.name_of(function))
    is_named = function.type != "function_item" and (_TEST_NAME.match(name) or name in file.registered)
    return bool(is_named or _MARKED.search(header)) and not _EXPECTS_FAILURE.search(header)


def _call_taking(function: "Node") -> "Node | None":
    call = function.parent and function.parent.parent
    return call if call and call.type in nodes.CALLS and call.children[-1] == function.parent else None


def _is_called(file: TestFile, closure: "Node", test: "Node | None") -> bool:
    """Tell whether the `test` cannot pass unless this function runs."""
    if not (call := _call_taking(closure)):
        outer = next((x for x in grammar.ancestors(closure) if x.type != "parenthesized_expression"), closure)
        is_put_off = outer.parent and outer.parent.type in ("go_statement", "defer_statement")
        return outer.type in nodes.CALLS and not is_put_off and not file.text(closure).startswith("async")
    name, parent = nodes.callee(call, file.source), call.parent.type if call.parent else ""
    if name == "forEach":
        table = call.children[0].child_by_field_name("object")
        return not test or bool(table and file.is_filled(file.value_of(table) or table))
    if name == "then" and parent in ("return_statement", "await_expression", "arrow_function"):
        return grammar.parts(call.children[-1]) == [closure]
    ends = re.findall(r"\bdone\b|\bt\.end\b", file.text(test and test.child_by_field_name("body")))
    body = closure.child_by_field_name("body")
    last = file.text(grammar.parts(body)[-1]) if body and grammar.parts(body) else ""
    return len(ends) == 1 and last.startswith(f"{ends[0]}()")


def _is_branch(file: TestFile, node: "Node") -> bool:
    """Tell whether the code under test may decide that what is inside this does not run."""
    if node.type == "binary_expression":  # GoogleTest appends its messages with `<<`.
        return file.text(node.child_by_field_name("operator")) != "<<"
    if node.type.startswith("try_") and not any(x.type.startswith("catch") for x in node.children):
        return False
    if not _LOOP.fullmatch(node.type):
        return bool(_BRANCH.match(node.type))
    header = (x for part in node.named_children[:-1] for x in grammar.walk(part, skip=nodes.LISTS))
    if not all(_COUNTS.fullmatch(file.callee(x)) for x in header if x.type in nodes.CALLS):
        return True
    names = [x for x in file.names_in_header(node) if not _COUNTS.fullmatch(file.text(x))]
    is_lent = any(b"&" + grammar.text(x, file.source) in file.source[: node.start_byte] for x in names)
    return is_lent or not all(file.is_filled(file.value_of(x)) for x in names)
