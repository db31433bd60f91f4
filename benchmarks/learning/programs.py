"""Synthetic functions with one wrong operator. Only the function's name and docstring say which is right."""

import itertools
import operator
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple


class Operator(NamedTuple):
    apply: Callable
    functions: tuple[str, ...]
    wordings: tuple[str, ...]


OPERATORS = {
    "+": Operator(operator.add, ("add", "total"), ("{} plus {}", "the sum of {} and {}")),
    "-": Operator(operator.sub, ("subtract", "gap"), ("{} minus {}", "{} reduced by {}")),
    "*": Operator(operator.mul, ("multiply", "scale"), ("{} times {}", "the product of {} and {}")),
    "//": Operator(operator.floordiv, ("divide", "share"), ("{} divided by {}", "the quotient of {} and {}")),
    "<": Operator(
        operator.lt, ("smaller", "under"), ("whether {} is below {}", "whether {} is less than {}")
    ),
    ">": Operator(operator.gt, ("larger", "over"), ("whether {} is above {}", "whether {} exceeds {}")),
    "==": Operator(
        operator.eq, ("matches", "tied"), ("whether {} equals {}", "whether {} is the same as {}")
    ),
    "!=": Operator(
        operator.ne, ("mismatch", "changed"), ("whether {} differs from {}", "whether {} is not {}")
    ),
}
KINDS = (("+", "-", "*", "//"), ("<", ">", "==", "!="))
"""A fault puts one operator in the place of another of its kind."""


class Operand(NamedTuple):
    wording: str
    argument: Callable
    """What to pass for the operand to have a given value."""


OPERANDS = {
    "{}": Operand("{}", lambda value: value),
    "abs({})": Operand("the size of {}", lambda value: -value),
    "len({})": Operand("the length of {}", lambda value: "x" * value),
    "max({})": Operand("the largest of {}", lambda value: [0, value]),
    "{}[0]": Operand("the first of {}", lambda value: [value, 0]),
}
SHAPES = tuple(itertools.product(OPERANDS, repeat=2))
"""The forms of the left and the right operand."""
BODIES = (
    "return {expression}",
    "result = {expression}\n    return result",
    "if {guarded} is None:\n        return None\n    return {expression}",
)
PARAMETERS = ("a", "b", "cost", "data", "left", "limit", "right", "stock", "x", "y")
VALUES = ((17, 5), (5, 17), (6, 6))
"""The two operands' values in the hidden test. No two operators agree on all three."""


@dataclass(frozen=True)
class Program:
    right: str
    wrong: str
    wording: str
    shape: tuple[str, str]
    body: str
    function: str
    parameters: tuple[str, str]

    def source(self, sign):
        operands = list(zip(self.shape, self.parameters, strict=True))
        summary = self.wording.format(*(OPERANDS[form].wording.format(name) for form, name in operands))
        expression = f" {sign} ".join(form.format(name) for form, name in operands)
        body = self.body.format(expression=expression, guarded=self.parameters[0])
        head = f"def {self.function}({', '.join(self.parameters)}):"
        return f'{head}\n    """Return {summary}."""\n    {body}\n'

    def test(self, module):
        lines = [f"from {module} import {self.function}\n\n", f"def test_{self.function}():"]
        for values in VALUES:
            arguments = tuple(OPERANDS[form].argument(x) for form, x in zip(self.shape, values, strict=True))
            lines.append(f"    assert {self.function}{arguments} == {OPERATORS[self.right].apply(*values)}")
        return "\n".join(lines) + "\n"


def make_programs(shapes, repeats, generator):
    """Every wording with every fault, `repeats` times over. Shapes, bodies and names are drawn at random."""
    cases = [
        (right, wrong, wording)
        for kind in KINDS
        for right, wrong in itertools.permutations(kind, 2)
        for wording in OPERATORS[right].wordings
    ]
    programs = [
        Program(
            right,
            wrong,
            wording,
            shape=generator.choice(shapes),
            body=generator.choice(BODIES),
            function=generator.choice(OPERATORS[right].functions),
            parameters=tuple(generator.sample(PARAMETERS, 2)),
        )
        for right, wrong, wording in cases * repeats
    ]
    generator.shuffle(programs)
    return programs


def split_programs(seed):
    """Training and held-out programs, which share no shape: under no renaming is an expression in both."""
    generator = random.Random(seed)
    forms = generator.sample(list(OPERANDS), len(OPERANDS))
    # Each form is held out beside one other, so training still shows every form on both sides.
    held_out = list(zip(forms, forms[1:] + forms[:1], strict=True))
    training = [shape for shape in SHAPES if shape not in held_out]
    return make_programs(training, 2, generator), make_programs(held_out, 1, generator)
