"""Reads a test as a list of steps, each with the values that it spells out and the names that it needs."""

import ast
import builtins
import keyword
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from repairgym.languages import grammar
from repairgym.languages.braces import nodes
from repairgym.languages.braces.test_code import TestIndex
from repairgym.languages.grammar import parts, text_of
from repairgym.languages.python.parsing import parse_python
from repairgym.languages.python.test_files import code_in, definitions
from repairgym.languages.syntax import parse
from repairgym.patches.changes import Tree

if TYPE_CHECKING:
    from tree_sitter import Node

_VALUE = re.compile(r"(?<![\w.])(?:-?\d\w*(?:\.\d+)?|(?:True|False|None|true|false|nil|null)\b)")
_ASSERTS = re.compile(
    r"(?i)assert|expect|should|require[.(_]|\bCHECK|raises|warns|\bt\.(Error|Fatal|Fail|is)"
)
_OF_THE_RUNNER = re.compile(
    r"(?i:\w*assert\w*|expect\w*|should\w*|require\w*|check\w*|\w*equals?|eql?|ok|is|raises|warns|throws|approx)"
    r"|to[A-Z]\w*|(Error|Fatal|Fail|Log)f?|Run|Parallel|subTest|param|unwrap|to_string|vec|Some|Ok|Err|String"
    r"|func|function|switch|catch|new|var|let|const|range|sizeof|mut|self|this|_"
)
_REPORTS = re.compile(r"(Error|Fatal|Log|[Pp]rint)(f|ln)?|fail")
_CALL = re.compile(r"(?<![\w$])([A-Za-z_$][\w$]*+)!?\(")
_NAME = re.compile(r"(?<![\w$])[A-Za-z_$][\w$]*+(?!\(|\.|::|!)")
_HOLDS_CODE = re.compile(r"=>|\b(lambda|func|function)\b")
_LITERALS = (*nodes.STRINGS, "char_literal", "character_literal", "rune_literal")
_BINDS = re.compile(
    r"(short_var|let)_declaration|\w+_declarator|var_spec|assignment\w*|\w*for_\w+|range_clause|as_pattern"
)
_LISTS = (*nodes.LISTS, "list", "tuple")
_ROWS = (*_LISTS, "literal_element", "keyed_element", "object", "dictionary", "tuple_expression")
_LOOPS = re.compile(r"\bfor\b|\.(forEach|each|map)\(")


def values_in(text: str) -> list[str]:
    """List the numbers, truth values and nulls in any text, in order."""
    return _VALUE.findall(text.replace("\N{MINUS SIGN}", "-"))


@dataclass
class Data:
    """What someone must be told to write a piece of a test."""

    strings: list[set[str]] = field(default_factory=list)
    """Each string, in the ways in which it may be spelled."""
    values: list[list[str]] = field(default_factory=list)
    """Runs of `values_in`. The arguments of one call make one run."""
    words: set[str] = field(default_factory=set)
    """The strings of one word that it gives to a function. Prose may have the same word by chance."""
    names: set[str] = field(default_factory=set)
    """The functions that it calls, and the constants and keywords that it gives them."""


@dataclass(frozen=True)
class Step:
    """A statement of a test."""

    span: tuple[int, int]
    data: Data
    asserts: bool
    binds: set[str]
    uses: set[str]
    """The test's own variables, arguments and file-level definitions that it reads."""
    rows: list[tuple[tuple[int, int], Data]]
    """If it holds a table that the test loops over, each row's bytes with its comma, and its data."""


@dataclass(frozen=True)
class TestSteps:
    __test__ = False

    path: str
    steps: list[Step]
    given: dict[str, Data]
    """The data behind the fixtures and constants of the test's file that it uses."""
    case: list[Data]
    """The rows of `parametrize` that this test id stands for."""
    filler: str
    """A statement that does nothing."""


def python_steps(test_id: str, files: Tree) -> TestSteps | None:
    """Read the test that has one of pytest's ids. Gives None if its file does not define it."""
    whole, _, case = test_id.partition("[")
    path, *inner = whole.split("::")
    source = files[path].data if path in files else b""
    if not (inner and (root := parse(path, source))):
        return None
    defined = {name: node for name, node in definitions(root, source) if node.type == "function_definition"}
    inherited = (node for name, node in defined.items() if name.endswith(f".{inner[-1]}"))
    if not (function := defined.get(".".join(inner)) or next(inherited, None)):
        return None
    arguments = _identifiers(grammar.field(function, "parameters"), source)
    helpers = {name.rpartition(".")[2] for name in defined}
    reader = _Reader(source, function, arguments, {*helpers, *vars(builtins)})
    tops = {name: grammar.field(defined[name], "body") for name in arguments if name in defined}
    for statement in (x for top in parts(root) for x in parts(top) if x.type == "assignment"):
        if value := statement.child_by_field_name("right"):
            tops[text_of(grammar.field(statement, "left"), source)] = value
    tops = {name: node for name, node in tops.items() if name in _identifiers(function, source)}
    reader.variables |= tops.keys()
    given = {name: reader.literals(node) for name, node in tops.items()}
    rows = [reader.data(row) for row in _rows_of_case(function, root, source, case.removesuffix("]"))]
    return TestSteps(path, reader.steps(code_in(grammar.field(function, "body"))), given, rows, "pass")


def braces_steps(test_id: str, index: TestIndex) -> TestSteps | None:
    """Read a test in a language with braces. Gives None if it cannot be found."""
    if not (test := index.named(test_id) or index.program(test_id)):
        return None
    if not (body := next((x for x in grammar.walk(test.last) if x.type in nodes.BLOCKS), None)):
        return None
    helpers = {x.name for x in index.tests_in(test.path)}
    reader = _Reader(test.source, test.last, set(), helpers)
    return TestSteps(test.path, reader.steps(nodes.statements(body)), {}, [], "")


def _rows_of_case(function: "Node", root: "Node", source: bytes, case: str) -> Iterator["Node"]:
    """Yield the row of each `parametrize` that the id names. If it names none, yield the whole table."""
    for decorator in parts(function.parent) if function.parent and case else ():
        call = parts(decorator)[0] if decorator.type == "decorator" else None
        if not (call and call.type == "call" and nodes.callee(call, source) == "parametrize"):
            continue
        names, table, *_ = *parts(grammar.field(call, "arguments")), call, call
        for top in (x for statement in parts(root) for x in parts(statement) if x.type == "assignment"):
            if text_of(grammar.field(top, "left"), source) == text_of(table, source):
                table = top.child_by_field_name("right") or table
        columns = re.findall(r"\w+", text_of(names, source))
        rows = parts(table) if table.type in _LISTS else []
        ids = {row: _id_of(row, number, columns, source) for number, row in enumerate(rows)}
        named = (row for row in rows if f"-{ids[row]}-" in f"-{case}-")
        yield max(named, key=lambda row: len(ids[row]), default=table)


def _id_of(row: "Node", number: int, columns: list[str], source: bytes) -> str:
    """Give the id that pytest makes for a row by default, or the row's own."""
    cells = [row] if len(columns) == 1 else parts(row)
    if row.type == "call" and nodes.callee(row, source) == "param":
        cells = parts(grammar.field(row, "arguments"))
        if own := [x for x in cells if text_of(x.child_by_field_name("name"), source) == "id"]:
            cells = [grammar.field(own[0], "value")]
    words = []
    for column, cell in zip(columns, cells, strict=False):
        if isinstance(value := _constant(text_of(cell, source)), str):
            words.append(value.encode("unicode_escape").decode())
        else:
            words.append(
                text_of(cell, source) if _VALUE.fullmatch(text_of(cell, source)) else f"{column}{number}"
            )
    return "-".join(words)


def _constant(code: str) -> object:
    match parse_python(f"({code})"):
        case ast.Module([ast.Expr(ast.Constant(value))]):
            return value.decode("latin-1") if isinstance(value, bytes) else value
    return None


def _identifiers(node: "Node", source: bytes) -> set[str]:
    return {text_of(x, source) for x in grammar.walk(node) if x.type == "identifier"}


def _targets(node: "Node") -> Iterator[tuple["Node", int]]:
    """Yield the identifiers that are given a value anywhere in `node`, each with the byte where it has it."""
    for inner in grammar.walk(node):
        if _BINDS.fullmatch(inner.type):
            fields = map(inner.child_by_field_name, ("left", "name", "pattern", "declarator", "alias"))
            if target := next(filter(None, fields), None):
                parts_of = ("attribute", "subscript", "member_expression", "selector_expression")
                end = target.end_byte if "for_" in inner.type else inner.end_byte
                yield from ((x, end) for x in grammar.walk(target, parts_of) if x.type == "identifier")


class _Reader:
    """Reads the code of one test. Macros have no syntax tree inside, so calls are found in the text."""

    def __init__(self, source: bytes, test: "Node", arguments: set[str], helpers: set[str]) -> None:
        self._source, self._test, self._helpers = source, test, helpers
        self.variables = arguments | {text_of(x, source) for x, _ in _targets(test)}

    def steps(self, statements: Iterable["Node"]) -> list[Step]:
        found = []
        for node in statements:
            targets = dict(_targets(node))
            binds = {text_of(x, self._source): end for x, end in reversed(targets.items())}
            used = (x for x in grammar.walk(node) if x.type == "identifier" and x not in targets)
            places = ((text_of(x, self._source), x.start_byte) for x in used)
            uses = {name for name, at in places if at < binds.get(name, node.end_byte)} & self.variables
            asserts = bool(_ASSERTS.search(self._texts(node)[1]))
            span = node.start_byte, node.end_byte
            found.append(Step(span, self.data(node), asserts, set(binds), uses, list(self._rows(node))))
        return found

    def literals(self, node: "Node") -> Data:
        data = Data(
            values=[[x] for x in values_in(re.sub(r"(?<=[\w)\]])\[-?\d\]", "", self._texts(node)[1]))]
        )
        for literal in self._pieces(node)[0]:
            code = text_of(literal, self._source)
            inner = re.sub(r"""(?s)^\w*#*(\"\"\"|'''|["'`])(.*)\1#*$""", r"\2", code)
            value = _constant(code)
            if value := value if isinstance(value, str) else inner:
                data.strings.append({inner, value, repr(value)[1:-1]})
        return data

    def data(self, node: "Node") -> Data:
        data, (spelled, code) = self.literals(node), self._texts(node)
        for call in _CALL.finditer(code):
            if keyword.iskeyword(call[1]) or _OF_THE_RUNNER.fullmatch(call[1]):
                continue
            data.names |= {call[1]} - self._helpers
            arguments = slice(call.end(), _closing(code, call.end()))
            if call[1] not in self._helpers and not _HOLDS_CODE.search(code[arguments]):
                data.values.append(values_in(re.sub(r"(?<=[\w)\]])\[-?\d\]", "", spelled[arguments])))
                data.words |= set(re.findall(r"""["'](\w+)["']""", spelled[arguments], re.ASCII))
                data.names |= {x for x in _NAME.findall(code[arguments]) if not _OF_THE_RUNNER.fullmatch(x)}
        data.names -= {*self.variables, *keyword.kwlist}
        return data

    @cached_property
    def _has_loop(self) -> bool:
        return bool(_LOOPS.search(self._texts(self._test)[1]))

    def _rows(self, node: "Node") -> Iterator[tuple[tuple[int, int], Data]]:
        lists = (x for x in grammar.walk(node) if x.type in _LISTS and parts(x)) if self._has_loop else ()
        table = next((x for x in lists if all(row.type in _ROWS for row in parts(x))), None)
        around = (x for x in grammar.ancestors(table) if x.start_byte >= node.start_byte) if table else ()
        if table and not any(x.type in ("argument_list", "arguments", "token_tree") for x in around):
            for row in parts(table):
                comma = row.next_sibling if row.next_sibling and row.next_sibling.type == "," else row
                data = self.data(row)
                # A row's first string is often its title, which is no input.
                is_titled = re.match(
                    r'(?i)(\{\s*(name|title|desc\w*)\s*:\s*)?["\'](?(1)|.*?["\']\s*:)',
                    text_of(row, self._source),
                )
                data.strings = data.strings[bool(is_titled) :]
                yield (row.start_byte, comma.end_byte), data

    def _pieces(self, node: "Node") -> tuple[list["Node"], list["Node"]]:
        """List the strings in `node`, and the comments and failure messages, which are no part of a case."""
        strings, remarks, waiting = [], [], [node]
        while waiting:
            inner = waiting.pop()
            is_call = inner.type in (*nodes.CALLS, "call")
            if inner.type.endswith("comment") or self._is_message(inner):
                remarks.append(inner)
            elif is_call and _REPORTS.fullmatch(nodes.callee(inner, self._source)):
                remarks.append(grammar.field(inner, "arguments"))
            elif inner.type in _LITERALS:
                strings.append(inner)
            else:
                waiting += reversed(inner.named_children)
        return strings, remarks

    def _is_message(self, node: "Node") -> bool:
        if node.type == "keyword_argument":
            return text_of(grammar.field(node, "name"), self._source) in ("msg", "id", "marks")
        return bool(node.parent and node.parent.type == "assert_statement" and node != parts(node.parent)[0])

    def _texts(self, node: "Node") -> tuple[str, str]:
        """Give the code without its remarks, and the same without its strings. All else keeps its place."""
        text, texts = bytearray(grammar.text(node, self._source)), []
        for pieces in reversed(self._pieces(node)):
            for piece in pieces:
                start, end = piece.start_byte - node.start_byte, piece.end_byte - node.start_byte
                text[start:end] = b" " * (end - start)
            texts.append(text.decode("latin-1"))
        return texts[0], texts[1]


def _closing(code: str, start: int) -> int:
    """Find the parenthesis that closes the one before `start`."""
    depth = 1
    for found in re.compile(r"[()]").finditer(code, start):
        if not (depth := depth + (1 if found[0] == "(" else -1)):
            return found.start()
    return len(code)
