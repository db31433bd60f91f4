"""Additions to the toy project: bugs, and hidden tests in every style that a report must cope with."""

BUGGY_SHAPES = '''
def area(width, height):
    """
    >>> area(2, 3)
    6
    """
    return width + height


def ratio(a, b):
    return a / (b - b)


def side(length):
    return length


def is_round(degrees):
    return False


def loader():
    import importlib
    return importlib.util.LazyLoader and 1


def spin():
    import os
    os._exit(3)


def page(word):
    return "".join(f"{word} {n}\\n" for n in range(1, 30))
'''
FIXED_SHAPES = (
    BUGGY_SHAPES.replace("width + height", "width * height")
    .replace("(b - b)", "b")
    .replace("    return length", "    if length < 0:\n        raise ValueError(length)\n    return length")
    .replace("return False", "return degrees in (180, 360, 540, 720, 900, 1080)")
    .replace("LazyLoader and 1", "LazyLoader and 2")
    .replace("os._exit(3)", "return os.sep")
    .replace("range(1, 30)", "range(30)")
    + "\n\ndef perimeter(width, height):\n    return 2 * (width + height)\n"
)
PAGE = "".join(f"line {n}\n" for n in range(30))
SUPPORT = {
    "framework.py": "import unittest\n\nclass Case(unittest.TestCase):\n    def setUp(self):\n        self.base = 1\n",
    "tests/__init__.py": "class SumMixin:\n    def test_inherited(self):\n        self.assertEqual(9, self.operation(4, 5))\n",
    "tests/helpers.py": "import os\n\ndef check_sum(function, a, b):\n    assert function(a, b) == sum([a, b])\n\ndef same(a, b):\n    print('Expected:', a, 'Got:', b)\n    assert a == b\n\ndef unused():\n    return os\n",
    "tests/conftest.py": """
import os
import pytest
from calc import Counter

@pytest.fixture(autouse=True)
def configured(monkeypatch):
    monkeypatch.setenv("CALC_BASE", "1")

@pytest.fixture
def bumped():
    made = Counter()
    made.bump()
    yield made
    made.count = 0

@pytest.fixture(params=[7])
def seven(request):
    return request.param

@pytest.fixture(scope="class")
def two(request):
    request.cls.two = 2

@pytest.fixture
def load():
    return lambda name: open(os.path.join(os.path.dirname(__file__), "data", name)).read()
""",
}
HIDDEN = {
    "tests/common.py": "from calc import *\n\nBASE = 6\n",
    "tests/test_starred.py": "try:\n    from tests.common import *\nexcept ImportError:\n    from .common import *\n\n"
    "def test_sum():\n    assert add(BASE, 2) == 8\n",
    "tests/data/width.txt": "4\n",
    "tests/test_new.py": "from calc.shapes import area, perimeter\n\ndef test_bystander():\n    assert area(2, 2) == 4\n\n"
    "def test_perimeter_is_there():\n    assert perimeter(2, 3) == 10\n",
    "tests/test_styles.py": f'''
import json
import os
import unittest
from unittest import mock

import pytest

import calc
from calc import Counter, add, shapes
from framework import Case
from . import SumMixin
from .helpers import check_sum, same

CASES = [(1, 0, 1), (2, 3, 5), pytest.param(4, 4, 8, id="twins")]
UNRELATED = json.dumps("\\d")


def test_cut():
    """The fix: use plus."""
    other = json.loads("[]")
    assert other == []
    counter = Counter()
    alias = counter
    assert alias.bump() == 1
    # It used minus, see issue 12.
    total = add(counter.count, 2)
    assert total == 3, "add must use plus"
    later = 5
    assert later


@pytest.mark.parametrize("scale", [1, 10])
@pytest.mark.parametrize("a, b, expected", CASES)
def test_table(a, b, expected, scale):
    assert expected * scale == add(a, b) * scale


@pytest.mark.parametrize("a, text", [(n, "x-" * n) for n in range(2, 3)])
def test_computed(a, text):
    assert add(a, len(text)) == 6


@pytest.mark.parametrize("items", [[0, 0], [1, 2]])
def test_numbered(items):
    assert add(*items) == sum(items)


def test_fixtures(bumped, seven, tmp_path):
    (tmp_path / "n").write_text("2")
    assert add(bumped.count + seven, int((tmp_path / "n").read_text())) == 10


def test_printed(capsys):
    print(add(2, 3))
    assert capsys.readouterr().out == "5\\n"


def test_data(load):
    assert shapes.area(int(load("width.txt")), 3) == 12


def test_equality_helper():
    def documented():
        """5"""

    same(int(documented.__doc__), add(2, 3))


def test_helper():
    check_sum(add, 2, 3)


@mock.patch("os.getpid", return_value=3)
def test_patched(getpid):
    assert add(2, getpid()) == 5


def test_crash():
    half = shapes.ratio(1, 2)
    assert half == 0.5


@pytest.mark.parametrize("degrees", [180, 360, 540, 720, 900, 1080])
def test_each_angle(degrees):
    angle = abs(degrees)
    assert shapes.is_round(angle) and angle == degrees


class Ruler:
    unit = 1

    def length(self):
        return 2

    def colour(self):
        return "red"


def test_wrong_error():
    with pytest.raises(TypeError):
        shapes.ratio(None, Ruler().length() * 0.5) if shapes.ratio(1, 2) else 0


def checked(number):
    assert number is not None
    return number


def test_round_trip():
    width = 7
    assert width == shapes.area(width, 1)


def test_with_a_module_that_pytest_loads():
    assert shapes.loader() == 2


def test_repeated():
    assert all(add(2, 2) for _ in range(3))


def test_made_value():
    found = shapes.area(5, 5)
    assert found == int("25")


def test_asserting_helper():
    assert shapes.area(3, 3) == checked(9)


@pytest.mark.parametrize("text", ["a\\\\b"])
def test_formatted(text, capsys):
    assert add(len(f"<{{text}}>"), 2) > 6


def test_either_error():
    with pytest.raises((ValueError, TypeError)):
        shapes.side(-3)


def test_within():
    assert "line 0" in shapes.page("line")[:6]


def test_exit():
    assert shapes.spin() == "/"


def test_long_text():
    expected = """{PAGE}"""
    assert shapes.page("line") == expected


def test_configured():
    assert add(int(os.environ["CALC_BASE"]), 2) == 3


def test_needs_hidden_file():
    assert add(len(os.listdir("tests/data")), 2) == 3


def test_without_inputs():
    assert add(True, True)
    assert not add(True, -True)


class TestFramework(Case):
    def test_with_its_base(self):
        self.assertEqual(add(self.base, 2), 3)


def test_own_class():
    class Number(int):
        def __repr__(self):
            return f"<{{type(self).__module__}}.{{type(self).__qualname__}}>"

    assert add(2, 3) == Number(5)


@pytest.mark.usefixtures("two")
class TestMarked:
    def test_class_fixture(self):
        assert add(self.two, 3) == 5


class Base(unittest.TestCase):
    def setUp(self):
        self.counter = Counter()


class TestOld(Base, SumMixin):
    operation = staticmethod(calc.add)

    def setUp(self):
        super().setUp()
        self.counter.bump()
        self.spare = []

    def add(self, n):
        self.last = add(self.counter.count, n)

    def test_method(self):
        self.add(2)
        with self.subTest():
            self.assertEqual(self.last, 3)

    def test_raises(self):
        self.assertRaises(ValueError, shapes.side, -1)

    def test_rare_assertion(self):
        self.assertAlmostEqual(add(0.1, 0.2), 0.3)
''',
}
