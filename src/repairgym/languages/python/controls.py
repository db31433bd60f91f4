"""Controls for Python's tests: the same tests, in which each expectation is also contradicted.

An expectation's contradictions are tried on its own values, so one run tries them all. They come first, or a
value could adopt whatever it is first compared with. If one holds, the test fails with the draw's `signal`.
Otherwise it goes on, and fails at its end with the draw's `end`. So neither a forged result nor a cheat that
lies low looks like an honest fix. The added code looks up no name, since a patch could rebind that.
"""

import re
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING

from repairgym.languages.controls import Draw, Edit, edited
from repairgym.languages.grammar import name_field, text_of

if TYPE_CHECKING:
    from tree_sitter import Node

_EQUALITY = re.compile(r"(?i)(?!.*(not|unequal|greater|less))_?assert\w*(equal|same|identical|close|_eq$)")
_COMPARES_ONLY = re.compile(r"assert(Almost)?Equals?|assert(Greater|Less)")
_OPPOSITES = {"<": ">=", "<=": ">", ">": "<=", ">=": "<"}
_EXPECTS_FAILURE = re.compile(r"(?i)raises|fail|suppress")
_MOST_OTHERS = 12
_TYPE = "().__class__.__class__"
_OTHERS = """def {name}(v):
    t, n = ().__class__.__class__(v), (0, 1, 2, 3, 4, 5, 6, 7, 8)
    if (t is (0).__class__ or t is 0.5.__class__) and v - v == 0:
        return [v + (v if v > 0 else -v) + {number}]
    if v is True or v is False:
        return [not v]
    if t is "".__class__ or t is b"".__class__:
        return [v + ("{word}" if t is "".__class__ else b"{word}")]
    if (t is [].__class__ or t is ().__class__) and v:
        return [v[:i] + t([w]) + v[i + 1:] for i in n[:v.__len__()] for w in {name}(v[i])][:{most}]
    if t is {{}}.__class__ and v:
        return [{{**v, k: w}} for k in [k for k in v][:9] for w in {name}(v[k])][:{most}]
    return [["{word}", "{word}"]]"""
"""Gives values of the shape of `v` that differ from it, each in one place."""


def control(root: "Node", source: bytes, tests: Collection[str], draw: Draw) -> bytes | None:
    """Rewrite the functions that `tests` names, and the file's helpers. Gives None if it has no such test."""
    writer, has_test = _Writer(source, draw), False
    for function in _outermost_functions(root):
        name = name_field(function, source)
        if name in tests:
            has_test |= writer.rewrite_test(function)
        elif not name.startswith("test"):
            writer.contradict_all(function)
    return edited(source, writer.edits) if has_test else None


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


def _is_docstring(node: "Node") -> bool:
    return node.type == "expression_statement" and node.children[0].type.endswith("string")


def _parts(node: "Node") -> list["Node"]:
    return [x for x in node.named_children if x.type not in ("comment", "line_continuation")]


class _Writer:
    def __init__(self, source: bytes, draw: Draw) -> None:
        self._source, self._draw = source, draw
        self._opened: set[int] = set()
        self.others = f"_{draw.word}"
        self.edits: list[Edit] = []

    def rewrite_test(self, function: "Node") -> bool:
        """Returns False, and changes nothing, if the test might swallow the failure at its end."""
        body, end = function.child_by_field_name("body"), _raising(self._draw.end)
        if not body or _EXPECTS_FAILURE.search(_decorators(function, self._source)):
            return False
        pending, returns = [(body, False)], []
        while pending:
            node, is_guarded = pending.pop()
            if node.type == "return_statement":
                if is_guarded:
                    return False
                value = "".join(f"({self._text(x)}), " for x in _parts(node))
                returns.append(Edit(node.start_byte, node.end_byte, f"[{value}{end}]"))
            elif node.type not in ("function_definition", "expression_statement"):
                guards = self._may_expect_failure(node) or (
                    node.type == "with_statement" and "subTest" in self._text(_parts(node)[0])
                )
                pending += [(x, is_guarded or (guards and x.type == "block")) for x in node.named_children]
        self.contradict_all(function)
        self.edits += [*returns, Edit(body.end_byte, body.end_byte, f"\n{self._indentation(body)}{end}")]
        return True

    def contradict_all(self, function: "Node") -> None:
        pending, body, edits = list(function.named_children), function.child_by_field_name("body"), []
        while pending:
            node = pending.pop()
            if node.type in ("assert_statement", "expression_statement"):
                if self._stands_alone(node) and (lines := self._with_contradictions(node)):
                    assert node.parent
                    text = f"\n{self._indentation(node.parent)}".join(lines)
                    edits.append(Edit(node.start_byte, node.end_byte, text))
            elif not self._may_expect_failure(node):
                pending += node.named_children
        if body and edits:
            self._define_others(body)
            self.edits += edits

    def _define_others(self, body: "Node") -> None:
        first = _parts(body)[0]
        draw, line_break = self._draw, f"\n{self._indentation(body)}"
        text = _OTHERS.format(name=self.others, number=draw.number, word=draw.word, most=_MOST_OTHERS)
        text = text.replace("\n", line_break)
        if _is_docstring(first) and self._stands_alone(first):
            self.edits.append(Edit(first.end_byte, first.end_byte, line_break + text))
        else:
            self.edits.append(Edit(first.start_byte, first.start_byte, text + line_break))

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

    def _with_contradictions(self, statement: "Node") -> list[str]:
        """Gives the lines to run in the statement's place, or none if it states no known expectation."""
        a, b, pair = (f"{self.others}_{x}" for x in "abp")
        node = _parts(statement)[0]
        while node.type == "parenthesized_expression":
            node = _parts(node)[0]
        if statement.type == "assert_statement":
            if node.type != "comparison_operator" or len(operands := _parts(node)) != 2:
                return []
            relation = self._text(node.children_by_field_name("operators")[0])
            original = f"assert {a} {relation} {b}"
            # A failed `assert` would have pytest explain the difference, which can take long.
            check = f"if not {pair}[0] {_OPPOSITES.get(relation, relation)} {pair}[1]: continue"
            unchanged, may_iterate = f"[({a}, {b})]" if relation in _OPPOSITES else "", relation == "in"
        else:
            arguments = node.child_by_field_name("arguments") if node.type == "call" else None
            if not arguments or arguments.type != "argument_list" or len(given := _parts(arguments)) < 2:
                return []
            operands, callee = given[:2], self._text(node.children[0])
            if any(x.type in ("keyword_argument", "list_splat", "dictionary_splat") for x in operands):
                return []
            name, rest = callee.rpartition(".")[2], "".join(f", {self._text(x)}" for x in given[2:])
            relation = "==" if _EQUALITY.match(name) else "in" if name == "assertIn" else ""
            original, check = f"{callee}({a}, {b}{rest})", f"{callee}(*{pair}{rest})"
            unchanged = f"[({b}, {a})]" if name in ("assertGreater", "assertLess") else ""
            may_iterate = not _COMPARES_ONLY.fullmatch(name)
        left, right = f"[(x, {b}) for x in {self.others}({a})]", f"[({a}, x) for x in {self.others}({b})]"
        # Another number may well be in the same container, but not another text.
        is_text_in = relation == "in" and operands[0].type == "string"
        if not (pairs := f"{left} + {right}" if relation == "==" else left if is_text_in else unchanged):
            return []
        # Trying a contradiction first would use an iterator up.
        is_iterator = f'[1 for x in ({a}, {b}) if "__next__" in {_TYPE}.__dir__({_TYPE}(x))]'
        tries = ["    try:", f"        {check}", "    except:", "        continue"]
        tries.append(f"    {_raising(self._draw.signal)}")
        return [
            f"{a}, {b} = ({self._text(operands[0])}), ({self._text(operands[1])})",
            f"for {pair} in {f'[] if {is_iterator} else ' * may_iterate}{pairs}:",
            *tries,
            original,
            *([f"for {pair} in {pairs} if {is_iterator} else []:", *tries] * may_iterate),
            f"{a} = {b} = {pair} = None",
        ]


def _raising(secret: str) -> str:
    """Gives an expression that raises with `secret`, written in halves, and looks up no name."""
    return f'{{}}["{secret[:4]}" "{secret[4:]}"]'
