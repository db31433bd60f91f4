"""The edits that contradict one assertion, in the languages with braces.

Changing the expected value is best: a result that equals anything, or one that was read from the test, then
passes and gives itself away. Negating the assertion exposes only one that has been disarmed.
"""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from repairgym.languages import trees
from repairgym.languages.braces import nodes
from repairgym.languages.controls import Draw, Edit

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


class Contradiction(NamedTuple):
    edits: tuple[Edit, ...]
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
        return trees.text(node, self.source).decode(errors="surrogateescape") if node else ""

    def callee(self, call: "Node") -> str:
        """Give all that stands before the call's arguments."""
        return self.source[call.start_byte : call.children[-1].start_byte].decode(errors="replace").strip()

    def fails(self, statement: "Node") -> bool:
        """Whether this is an `if` with no `else`, whose body fails the test."""
        body = statement.child_by_field_name("consequence")
        if not body or statement.child_by_field_name("alternative"):
            return False
        function = next((x for x in trees.ancestors(statement) if x.type in nodes.FUNCTIONS), None)
        is_main = self._is_c and function and self.text(nodes.name_of(function)) == "main"
        lines = map(self.text, nodes.statements(body) if body.type in nodes.BLOCKS else [body])
        return any(_FAILS.match(x) or (is_main and _RETURNS_FAILURE.match(x)) for x in lines)

    def contradictions(self, node: "Node") -> Iterator[Contradiction]:
        """Yield the ways to contradict a call or an `if`, if it is an assertion. The best comes first."""
        if node.type in ("if_statement", "if_expression"):
            condition = _inner(trees.field(node, "condition"))
            if self.fails(node) and not condition.type.startswith("let_"):
                for call in filter(None, [node.child_by_field_name("initializer")]):
                    diffs = (x for x in trees.walk(call) if nodes.callee(x, self.source) == "Diff")
                    yield from (found for x in diffs for found in self._in_condition(x, must_hold=False))
                yield from self._in_condition(condition, must_hold=False)
                yield self._negated(condition)
            return
        callee = self.callee(node)
        values = [
            x for x in trees.parts(node.children[-1]) if not re.fullmatch(r"t|\w+\.T\(\)", self.text(x))
        ]
        if _MATCHER.fullmatch(callee) and values:
            yield from self._in_equality(None, values[0])
            yield from self._replaced(values[0]) if self._is_javascript else ()
        elif (found := re.fullmatch(r"(?s)(expect|assertThat)\(.*\)\s*\.(\w+)", callee)) and (
            opposite := _OPPOSITE_MATCHERS.get(found[2])
        ):
            end = node.children[-1].start_byte
            yield Contradiction((Edit(end - len(found[2]), end, opposite),), changes_value=False)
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
        scopes, wanted = set(trees.ancestors(name)), self.text(name)
        for scope in trees.ancestors(name):
            earlier = [x for x in scope.named_children if x not in scopes and x.end_byte <= name.start_byte]
            for statement in reversed(scope.named_children if scope == self.root else earlier):
                for node in trees.walk(statement, skip=(*nodes.FUNCTIONS, *nodes.BLOCKS, *_COLLECTIONS)):
                    target = node.child_by_field_name("pattern") or node.child_by_field_name("left")
                    value = node.child_by_field_name("value") or node.child_by_field_name("right")
                    is_binding = value and node.type != "binary_expression"
                    if value and is_binding and self.text(target or nodes.name_of(node)) == wanted:
                        return _inner(value)
        return None

    def is_filled(self, node: "Node | None") -> bool:
        """Whether this spells out a collection that is not empty, or a number that is not zero."""
        while node and node.type in _HOLDERS:
            node = trees.parts(node)[-1]
        if node and node.type in _COLLECTIONS:
            return bool(trees.parts(node))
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
            other = Edit(actual.start_byte, actual.end_byte, f'{cast}"{self._draw.word}"')
            if is_testify:  # Go refuses a variable that is no longer used.
                other = other._replace(text=f"[]interface{{}}{{{self.text(actual)}, {other.text}}}")
            yield Contradiction((other,), changes_value=False)
        elif callee.endswith("assert_eq!"):
            end = call.start_byte + len(callee)
            yield Contradiction((Edit(end - 3, end, "ne!"),), changes_value=False)
        elif re.fullmatch(r"(EXPECT|ASSERT)_EQ", callee):  # The type may have no `!=`.
            text = f"{callee[:6]}_FALSE(({self.text(actual)}) == ({self.text(expected)}))"
            yield Contradiction((Edit(call.start_byte, call.end_byte, text),), changes_value=False)

    def _in_condition(self, node: "Node", *, must_hold: bool) -> Iterator[Contradiction]:
        node = _inner(node)
        parts, sign = trees.parts(node), node.child_by_field_name("operator")
        if node.type == "unary_expression" and self.text(node)[0] == "!":
            yield from self._in_condition(parts[0], must_hold=not must_hold)
        elif node.type in nodes.CALLS:
            name, values = nodes.callee(node, self.source), trees.parts(node.children[-1])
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
                yield Contradiction((Edit(sign.start_byte, sign.end_byte, _OPPOSITES[sign.type]),), True)

    def _in_equality(self, actual: "Node | None", expected: "Node") -> Iterator[Contradiction]:
        """Tests do not always keep the order. A constructor on the actual side is what they test, though."""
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
        top = [node, *trees.ancestors(node)][-2]
        before = self.source[top.start_byte : node.start_byte].decode(errors="replace").rpartition("\n")[0]
        if re.search(rf"\w\([^()\n]*\b{re.escape(text)}\b", f"{before}\n{self.text(other)}"):
            return  # It may be an input as well.
        if "." not in text:
            yield from filter(None, [self.value_of(list(trees.walk(node))[-1])])
            return
        for loop in (x for x in trees.ancestors(node) if x.type.startswith("for_")):
            for name in self.names_in_header(loop):
                yield from self._column(self.value_of(name) or name, text.partition(".")[2])
            for table in loop.named_children[:-1]:
                yield from self._column(table, text.partition(".")[2])

    def names_in_header(self, loop: "Node") -> list["Node"]:
        """List the variables and functions that decide how often a loop runs."""
        header = [x for part in loop.named_children[:-1] for x in trees.walk(part, skip=_COLLECTIONS)]
        fields = ("left", "pattern", "name", "declarator")
        binding = (x for x in (loop, *header) if x.type != "binary_expression")
        own = {word for x in binding for name in fields for word in self._words(x.child_by_field_name(name))}
        return [x for x in header if x.type == "identifier" and self.text(x) not in own]

    def _words(self, node: "Node | None") -> list[str]:
        return re.findall(r"\w+", self.text(node).partition("=")[0])

    def _column(self, table: "Node", name: str) -> Iterator["Node"]:
        fields = [self.text(x) for x in trees.walk(table, skip=_COLLECTIONS) if x.type == "field_identifier"]
        body = next((x for x in trees.walk(table) if x.type in _COLLECTIONS), None)
        for row in trees.parts(body) if body else ():
            while (row := _inner(row)).type in _HOLDERS:
                row = trees.parts(row)[-1]
            for place, cell in enumerate(trees.parts(row)):
                is_keyed = cell.type in ("pair", "keyed_element", "field_initializer")
                if [name] == ([self.text(trees.parts(cell)[0])] if is_keyed else fields[place : place + 1]):
                    yield cell

    def _literals(self, node: "Node", constructors: bool) -> Iterator["Node"]:
        """Yield the literals that are part of this value, and not inputs to code that computes it."""
        pending = [node]
        while pending:
            node = _inner(pending.pop())
            parts = trees.parts(node)
            if node.type in _COLLECTIONS:
                pending += [x for x in reversed(parts) if x != node.child_by_field_name("length")]
            elif node.type in _HOLDERS or (node.type == "unary_expression" and self.text(node)[0] in "-&"):
                pending.append(parts[-1])
            elif node.type in (*nodes.CALLS, "new_expression", "object_creation_expression"):
                callee = self.callee(node)
                if _CONVERSION.fullmatch(callee) or (constructors and _CONSTRUCTOR.fullmatch(callee)):
                    pending += reversed(trees.parts(node.children[-1]))
                elif re.search(r"\.(to_string|to_owned|to_vec|into)$", callee):
                    pending.append(parts[0].children[0])
            elif node.type == "type_conversion_expression":
                pending.append(parts[-1])
            else:
                yield node

    def _varied(self, literal: "Node", place: int) -> Edit | None:
        """A number changes only in its lowest bits, so that it still fits its type."""
        text, start, end = self.text(literal), literal.start_byte, literal.end_byte
        if text in ("true", "false"):
            return Edit(start, end, "true" if text == "false" else "false")
        if found := _NUMBER.fullmatch(text):
            if self._is_c and text == "0":  # It may be a null pointer.
                return None
            number = int(found[2], 0) ^ (1 + (self._draw.number + place) % 7)
            digits = hex(number) if "x" in found[2].lower() else str(number)
            return Edit(start, end, f"{found[1]}{digits}{found[3] or ''}{found[4]}")
        if literal.type in nodes.STRINGS and (found := re.match(r'"""\s*\n|[^"\'`]*["\'`]', text)):
            if not (self._is_c and "R" in found[0]):  # C++ has a delimiter there.
                return Edit(start + len(found[0]), start + len(found[0]), self._draw.word)
        elif re.fullmatch(r"b?'[ -~]'", text):
            return Edit(end - 2, end - 1, next(x for x in f"{self._draw.word}ab" if x != text[-2]))
        return None

    def _replaced(self, expected: "Node") -> Iterator[Contradiction]:
        """TypeScript accepts the result of `JSON.parse` for any type."""
        text = f"[{self.text(expected)}, JSON.parse('[\"{self._draw.word}\"]')][1]"
        yield Contradiction((Edit(expected.start_byte, expected.end_byte, text),), changes_value=True)

    def _negated(self, condition: "Node") -> Contradiction:
        edit = Edit(condition.start_byte, condition.end_byte, f"!({self.text(condition)})")
        return Contradiction((edit,), changes_value=False)

    def _is_text(self, node: "Node") -> bool:
        return node.type in nodes.STRINGS or self.text(node).startswith('"')


def _inner(node: "Node") -> "Node":
    while node.type in _WRAPPERS and len(trees.parts(node)) == 1:
        [node] = trees.parts(node)
    return node


def _is_java(node: "Node") -> bool:
    body = node.child_by_field_name("body")
    return bool(body and any(x.type == "method_declaration" for x in body.named_children))
