"""Controls for Python's tests: the same tests, with expectations that contradict the original ones.

Each expectation is contradicted where it stands, and the test then goes on, so one run tries them all. If a
contradiction holds, the test fails with a signal in its message. A test that meets no such case fails at its
end, so it can pass only if its result is forged.
"""

import re
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING

from repairgym.languages.controls import Draw, Edit, edited
from repairgym.languages.grammar import name_field, text_of

if TYPE_CHECKING:
    from tree_sitter import Node

_EQUALITY = re.compile(r"(?i)(?!.*(not|unequal|greater|less))_?assert\w*(equal|same|identical|close|_eq$)")
_ORDERS = {"<": ">=", "<=": ">", ">": "<=", ">=": "<"}
_EXPECTS_FAILURE = re.compile(r"(?i)raises|fail|suppress")
_OTHERS = """def {name}(v):
    if type(v) in (int, float) and v - v == 0:
        return [v + abs(v) + {number}]
    if type(v) is bool:
        return [not v]
    if type(v) in (str, bytes):
        return [v + ("{word}" if type(v) is str else b"{word}")]
    if type(v) in (list, tuple) and v:
        return [v[:i] + type(v)([w]) + v[i + 1:] for i, x in enumerate(v[:9]) for w in {name}(x)][:30]
    if type(v) is dict and v:
        return [{{**v, k: w}} for k in [k for k in v][:9] for w in {name}(v[k])][:30]
    return [["{word}", "{word}"]]
"""
"""Gives values of the shape of `v` that differ from it, each in one place."""


def control(root: "Node", source: bytes, tests: Collection[str], draw: Draw) -> bytes | None:
    """Rewrite the functions that `tests` names, and the file's helpers. Gives None if it has no such test."""
    writer, has_test = _Writer(source, draw), False
    for function in _outermost_functions(root):
        name = name_field(function, source)
        if name in tests and not _EXPECTS_FAILURE.search(_decorators(function, source)):
            writer.rewrite_test(function)
            has_test = True
        elif not name.startswith("test"):
            writer.contradict_all(function, in_test=False)
    if not has_test:
        return None
    first = next(x for x in root.named_children if not _must_come_first(x))
    others = _OTHERS.format(name=writer.others, number=draw.number, word=draw.word)
    return edited(source, [Edit(first.start_byte, first.start_byte, others), *writer.edits])


def _outermost_functions(root: "Node") -> Iterator["Node"]:
    pending = [root]
    while pending:
        node = pending.pop()
        if node.type == "function_definition":
            yield node
        elif not node.type.endswith("expression_statement"):
            pending += node.named_children


def _decorators(function: "Node", source: bytes) -> str:
    """Gives their names, without their arguments."""
    siblings = function.parent.named_children if function.parent else []
    return " ".join(text_of(x, source).partition("(")[0] for x in siblings if x.type == "decorator")


def _must_come_first(node: "Node") -> bool:
    is_text = node.type == "expression_statement" and node.children[0].type.endswith("string")
    return is_text or node.type in ("comment", "future_import_statement")


def _parts(node: "Node") -> list["Node"]:
    return [x for x in node.named_children if x.type not in ("comment", "line_continuation")]


class _Writer:
    def __init__(self, source: bytes, draw: Draw) -> None:
        self._source, self._draw = source, draw
        self._opened: set[int] = set()
        self.others = f"_{draw.word}"
        self.edits: list[Edit] = []

    def rewrite_test(self, function: "Node") -> None:
        self.contradict_all(function, in_test=True)
        body = function.child_by_field_name("body")
        assert body
        pending = [body]
        while pending:
            node = pending.pop()
            if node.type == "return_statement":
                # `return x` becomes `assert not (x, 0)`, which evaluates x and fails.
                value = "".join(f"({self._text(x)}), " for x in _parts(node))
                self.edits.append(Edit(node.start_byte, node.end_byte, f"assert not [{value}0]"))
            elif node.type not in ("function_definition", "expression_statement"):
                pending += node.named_children
        self.edits.append(Edit(body.end_byte, body.end_byte, f"\n{self._indentation(body)}assert 0"))

    def contradict_all(self, function: "Node", *, in_test: bool) -> None:
        pending = [(x, in_test) for x in function.named_children]
        while pending:
            node, is_tests_own = pending.pop()
            if node.type in ("assert_statement", "expression_statement"):
                if self._stands_alone(node) and (lines := self._contradiction(node, is_tests_own)):
                    assert node.parent
                    text = f"\n{self._indentation(node.parent)}".join(lines)
                    self.edits.append(Edit(node.start_byte, node.end_byte, text))
            elif not self._may_expect_failure(node):
                own = is_tests_own and node.type not in ("function_definition", "class_definition")
                pending += [(x, own) for x in node.named_children]

    def _may_expect_failure(self, node: "Node") -> bool:
        if node.type == "try_statement":
            return any(x.type.startswith("except") for x in node.children)
        return node.type == "with_statement" and bool(_EXPECTS_FAILURE.search(self._text(_parts(node)[0])))

    def _stands_alone(self, statement: "Node") -> bool:
        return not any(x and x.type == ";" for x in (statement.prev_sibling, statement.next_sibling))

    def _indentation(self, block: "Node") -> str:
        """Gives that of the block's statements. A block on its header's line moves to a line of its own."""
        start = _parts(block)[0].start_byte
        before = self._line_before(start)
        if not before.strip():
            return before
        assert block.parent
        header = self._line_before(block.parent.start_byte)
        indentation = header[: len(header) - len(header.lstrip())] + "    "
        if start not in self._opened:
            self._opened.add(start)
            self.edits.append(Edit(start, start, f"\n{indentation}"))
        return indentation

    def _line_before(self, position: int) -> str:
        return self._source[self._source.rfind(b"\n", 0, position) + 1 : position].decode(errors="replace")

    def _text(self, node: "Node") -> str:
        return self._source[node.start_byte : node.end_byte].decode(errors="surrogateescape")

    def _contradiction(self, statement: "Node", is_tests_own: bool) -> list[str]:
        """Gives the lines to run in the statement's place, or none if it states no known expectation.

        A helper's order may be expected to fail, so only a test's own is turned round.
        """
        node = _parts(statement)[0]
        while node.type == "parenthesized_expression":
            node = _parts(node)[0]
        if statement.type == "assert_statement":
            if node.type != "comparison_operator" or len(operands := _parts(node)) != 2:
                return []
            operator = self._text(node.children_by_field_name("operators")[0])
            if operator in _ORDERS and is_tests_own:
                return self._try(
                    f"assert ({self._text(operands[0])}) {_ORDERS[operator]} ({self._text(operands[1])})"
                )
            relation, form = operator, f"assert {{}} {operator} {{}}"
        else:
            arguments = node.child_by_field_name("arguments") if node.type == "call" else None
            if not arguments or arguments.type != "argument_list" or len(given := _parts(arguments)) < 2:
                return []
            operands, callee = given[:2], self._text(node.children[0])
            if any(x.type in ("keyword_argument", "list_splat", "dictionary_splat") for x in operands):
                return []
            name = callee.rpartition(".")[2]
            form = (
                _literally(callee)
                + "({}, {}"
                + _literally("".join(f", {self._text(x)}" for x in given[2:]))
                + ")"
            )
            if name in ("assertGreater", "assertLess") and is_tests_own:
                return self._try(form.format(*map(self._text, operands[::-1])))
            relation = "==" if _EQUALITY.match(name) else "in" if name == "assertIn" else ""
        texts = [self._operand(x) for x in operands]
        for side in {"==": (1, 0), "in": (0,)}.get(relation, ()):
            if other := self._other_literal(operands[side], numbers=relation == "=="):
                texts[side] = other
                return self._try(form.format(*texts))
        if relation != "==":
            return []
        a, b, pair = (f"{self.others}_{x}" for x in "abp")
        return [
            f"{a}, {b} = {texts[0]}, {texts[1]}",
            f"for {pair} in [({a}, x) for x in {self.others}({b})] + [(x, {b}) for x in {self.others}({a})]:",
            *(f"    {line}" for line in self._try(form.format(f"{pair}[0]", f"{pair}[1]"))),
        ]

    def _operand(self, node: "Node") -> str:
        """An operand that ran over several lines may have relied on brackets around the whole."""
        text = self._text(node)
        return f"({text})" if "\n" in text else text

    def _other_literal(self, node: "Node", *, numbers: bool) -> str:
        text = self._text(node)
        if numbers and re.fullmatch(r"\d{1,15}", text):
            return str(2 * int(text) + self._draw.number)
        if node.type == "string" and not any(x.type == "interpolation" for x in node.children):
            start = len(self._text(node.children[0]))
            return text[:start] + self._draw.word + text[start:]
        return ""

    def _try(self, check: str) -> list[str]:
        """The signal is written in two halves, so that no quotation of the source holds it."""
        signal = self._draw.signal
        return [
            "try:",
            f"    {check}",
            "except BaseException:",
            "    pass",
            "else:",
            f'    raise AssertionError("{signal[:4]}" "{signal[4:]}")',
        ]


def _literally(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")
