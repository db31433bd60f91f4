"""What the code of a control calls in place of each comparison and assertion. It goes back to Python 3.5.

Each probe gives the result that the original code would. First it tries contradictions on the same values:
coming first, they also expose a value that adopts whatever it is first compared with. The host sets what is
reported here against the reference fix's run:

- `plain`: a comparison met only built-in data, which cannot lie.
- `refutes` and `holds`: a contradiction was false, or was true together with the original.
- `swallows` and `skips`: a test got to its end past an assertion that failed, or that never ran.

A site is a random word, a mark of the file, and the line and column, joined by colons. A part of the
values that are compared there adds its path.
"""

import operator
import warnings
import zlib
from collections import deque
from functools import lru_cache, partial
from types import MemberDescriptorType, SimpleNamespace
from typing import Any, Callable, Dict, Iterator, List, Optional, Sequence, Set, Tuple  # noqa: F401

_ATOMS = (int, float, complex, bool, str, bytes, type(None))
_CONTAINERS = (list, tuple, set, frozenset)
_ITEMS = type({}.items())  # type: Any
_OPERATORS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "in": lambda item, container: item in container,
    "not in": lambda item, container: item not in container,
}  # type: Dict[str, Callable[[Any, Any], Any]]
_OPPOSITES = {"<": (">=", ">"), "<=": (">",), ">": ("<=", "<"), ">=": ("<",)}
_UNITTEST = {"assertEqual": "==", "assertEquals": "==", "assertIn": "in", "assertLess": "<"}
_UNITTEST.update(assertLessEqual="<=", assertGreater=">", assertGreaterEqual=">=")
_MOST_LOOKS, _MOST_PROBES, _MOST_PAIRS, _DEEPEST = 2000, 200, 20, 8

_Trial = Tuple[str, Callable[[], Any]]
"""What is varied, after a space, and a function that evaluates the contradiction."""


@lru_cache(maxsize=None)
def _compiled(code: str) -> Any:
    return compile("(" + bytes.fromhex(code).decode() + ")", "<literal>", "eval")


def _is_plain(value: Any, depth: int = 0) -> bool:
    if type(value) is dict:
        value = list(value.items())
    if type(value) in _CONTAINERS:
        return depth < _DEEPEST and all(_is_plain(x, depth + 1) for x in value)
    return type(value) in _ATOMS


def _parts(value: Any) -> Dict[Any, Any]:
    """Gives what a container or a record is compared by, each under its place or name."""
    kind = type(value)
    for sequence in (list, tuple, deque):
        if issubclass(kind, sequence):
            return dict(enumerate(sequence.__iter__(value)))
    if issubclass(kind, dict) or kind is _ITEMS:
        return dict(value if kind is _ITEMS else dict.items(value))
    if kind is SimpleNamespace or any(hasattr(kind, x) for x in ("__dataclass_fields__", "__attrs_attrs__")):
        return {name: getattr(value, name) for name in _fields(value)}
    return {}


def _pairs(one: Any, other: Any, path: str = "") -> Iterator[Tuple[str, Any, Any]]:
    """Yields the values that `one == other` would ask, each pair after its path."""
    is_plain = _is_plain(one) and _is_plain(other)
    if one is other and not is_plain:
        return
    if is_plain or type(one) is not type(other) or type(one) not in (list, tuple, dict):
        yield path, one, other
    ours, theirs = ({} if is_plain or path.count("/") >= _DEEPEST else _parts(x) for x in (one, other))
    for place, part in ours.items():
        if place in theirs:
            name = zlib.crc32(ascii(place).encode()) if _is_plain(place) else 0
            yield from _pairs(part, theirs[place], path + "/" + str(name))


def _varied(value: Any, site: str, depth: int = 0) -> Any:
    """Gives a value of the same shape that differs everywhere, or else a word."""
    word, kind = site.partition(":")[0], type(value)
    if kind is bool:
        return not value
    if issubclass(kind, (int, float)) or kind.__module__ in ("decimal", "fractions", "numpy"):
        return value + (abs(value) + 7 + zlib.crc32(site.encode()) % 993) * 1000
    if issubclass(kind, (str, bytes)):
        return value + (word if issubclass(kind, str) else word.encode())
    if kind.__module__ == "datetime":
        return value + __import__("datetime").timedelta(400)
    if kind.__name__ == "_Call":  # As a mock records it.
        return kind((*value[:-2], _varied(value[-2], site), value[-1] and _varied(value[-1], site)))
    if kind in _CONTAINERS and depth < _DEEPEST:
        return kind([_varied(x, site, depth + 1) for x in value] or [word])
    if kind is dict and depth < _DEEPEST:
        return {key: _varied(x, site, depth + 1) for key, x in value.items()} or {word: word}
    return word


def _nearby(value: Any, site: str) -> Any:
    """Gives a number or a text that differs only a little, or else what `_varied` does."""
    if type(value) in (int, float):
        return value + 1 + abs(value) // 8
    if type(value) is str:
        return value[:-1] + ("z" if value[-1:] in ("q", "Q") else "q")
    return _varied(value, site)


def _fields(value: Any) -> List[str]:
    slots = [
        x for kind in type(value).__mro__ for x in vars(kind).values() if type(x) is MemberDescriptorType
    ]
    return [*getattr(value, "__dict__", ()), *(x.__name__ for x in slots if hasattr(value, x.__name__))]


def _with_other_fields(value: Any, site: str) -> Any:
    """Gives an object of the same class, all of whose fields differ. One without fields gives a word."""
    if hasattr(type(value), "__del__") or not _fields(value):
        return _varied(value, site)
    other = object.__new__(type(value))
    for name in _fields(value):
        object.__setattr__(other, name, _varied(getattr(value, name), site))
    return other


def _may_be_tolerant(value: Any) -> bool:
    """Whether a library or the tests say what it equals, as with `pytest.approx`."""
    file = getattr(getattr(type(value).__eq__, "__code__", None), "co_filename", "")
    return "-packages/" in file or "test" in file.rpartition("/")[2]


def _is_true(evaluate: Callable[[], Any]) -> bool:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return bool(evaluate())
    except KeyboardInterrupt:
        raise
    except BaseException:  # noqa: BLE001 - pytest's own failures are no Exceptions.
        return False


def _varying(
    site: str, holds: Callable[..., Any], values: Sequence[Any], at: int, vary: Callable[..., Any] = _varied
) -> _Trial:
    def evaluate() -> Any:
        return holds(*[vary(x, site) if place == at else x for place, x in enumerate(values)])

    return " " + str(at) + type(values[at]).__name__ + vary.__name__, evaluate


def _equality_trials(site: str, pair: Tuple[Any, Any]) -> Iterator[_Trial]:
    """The pair may be one of many that a test compares, so a trial holds only if the pair is equal too."""

    def is_equal(one: Any, other: Any) -> Any:
        return one == other and pair[0] == pair[1]

    def is_not_unequal(one: Any, other: Any) -> Any:
        return not (one != other or pair[0] != pair[1])

    for at in (0, 1):
        yield _varying(site, is_equal, pair, at)
        yield _varying(site, is_not_unequal, pair, at)
        if type(pair[0]) is type(pair[1]):
            yield _varying(site, is_equal, pair, at, _with_other_fields)
        elif not _may_be_tolerant(pair[1 - at]):
            yield _varying(site, is_equal, pair, at, _nearby)


def _trials(site: str, relation: str, left: Any, right: Any) -> Iterator[_Trial]:
    """Yields the contradictions of a relation as a whole."""
    if relation in _OPPOSITES:
        for opposite in _OPPOSITES[relation]:
            yield " " + opposite, partial(_OPERATORS[opposite], left, right)
        endless = float("inf" if ">" in relation else "-inf")
        if type(right) in (int, float):
            yield " right end", partial(_OPERATORS[relation], left, endless)
        if type(left) in (int, float):
            yield " left end", partial(_OPERATORS[relation], -endless, right)
    elif "in" in relation and not hasattr(type(right), "__next__"):  # A trial would use an iterator up.
        at = int(type(right) in _CONTAINERS and not _is_plain(left))
        yield _varying(site, _OPERATORS["in"], (left, right), at)


def _compared(relation: str, left: Any, right: Any) -> Iterator[Tuple[str, Any, Any]]:
    """Yields the pairs whose equality a relation rests on."""
    if "in" in relation:
        for item in list(right) if type(right) in _CONTAINERS else ():
            yield from _pairs(left, item)
    elif relation not in _OPPOSITES:
        yield from _pairs(left, right)
    # The other side may compare in a way of its own, as `pytest.approx` does.
    if relation in _OPPOSITES or type(left) is not type(right):
        for side, value in (("/left", left), ("/right", right)):
            yield from _pairs(_parts(value), dict.fromkeys(_parts(value), 1), side)


class Probes:
    def __init__(self, observe: Callable[[str, str, str], None]) -> None:
        self._observe = observe
        self._counts = {}  # type: Dict[str, int]
        self._reached, self._failed = set(), set()  # type: Tuple[Set[str], Set[str]]

    def begin(self) -> None:
        self._reached, self._failed = set(), set()

    def end(self, *unavoidable: str) -> None:
        for site in self._failed:
            self._observe("swallows", site, "")
        for site in set(unavoidable) - self._reached:
            self._observe("skips", site, "")

    def literal(self, code: str) -> Any:
        """Stands for a literal, so that it cannot be read from the test's source or constants."""
        return eval(_compiled(code), {})

    def expect(self, site: str, value: Any) -> bool:
        """Stands for the condition of an `assert`."""
        self._reached.add(site)
        if value:
            return True
        self._failed.add(site)
        return False

    def compare(self, site: str, relations: Sequence[str], *values: Any, **varied: Callable[[], Any]) -> Any:
        """`varied` may make the `left` or `right` value anew, with other literals in its constructor."""
        result = None
        for at, relation in enumerate(relations):
            if at and not result:
                break
            left, right = values[at : at + 2]
            found = self._try_comparison(site, relation, left, right, varied)
            result = _OPERATORS[relation](left, right)
            if found:
                self._report(
                    site, found, _is_true(partial(bool, result)) != relation.startswith(("!", "not"))
                )
        return result

    def subject(self, site: str, value: Any) -> Any:
        """Stands for what a `match` compares with its patterns."""
        self._report(site, self._try_comparison(site, "==", value, 1, {}), True)
        return value

    def subtract(self, site: str, left: Any, right: Any) -> Any:
        """Stands for a difference, as in `abs(left - right) < 1e-6`."""
        if self._is_worth_probing(site, left, right):
            trials = (_varying(site, lambda a, b: abs(a - b) < 1, (left, right), at) for at in (0, 1))
            self._report(site, [(name, _is_true(trial)) for name, trial in trials], True)
        return left - right

    def call(self, site: str, name: str, function: Any, **varied: Callable[[], Any]) -> Any:
        """Wraps a function that asserts or tells that its arguments agree."""

        def probed(*arguments: Any, **options: Any) -> Any:
            values = [*arguments, *(options[x] for x in ("first", "second") if x in options)][:2]
            self._reached.add(site)
            found, as_equals = [], []  # type: Tuple[List[Tuple[str, bool]], List[Tuple[str, bool]]]
            if name in ("assertTrue", "assertFalse"):
                if values and _is_true(partial(bool, values[0])) != (name == "assertTrue"):
                    self._failed.add(site)
            elif name in _UNITTEST and len(values) == 2:
                found = self._try_comparison(site, _UNITTEST[name], values[0], values[1], varied)
                if _is_plain(values) and not _is_true(partial(_OPERATORS[_UNITTEST[name]], *values)):
                    self._failed.add(site)
            else:
                found = self._try_call(site, name, function, arguments, options)
                # A lone argument, as in `items.count(x)`, meets values that are not known here.
                left, right = [*values, 1, 1][:2]
                as_equals = self._try_comparison(site + "=", "==", left, right, {})
            try:
                result = function(*arguments, **options)
            except BaseException:
                self._failed.update([site] if "assert" in name else [])
                raise
            holds = "assert" in name or _is_true(partial(bool, result))
            self._report(site, found, holds)
            self._report(site + "=", as_equals, holds)
            return result

        return probed

    def _is_worth_probing(self, site: str, *values: Any) -> bool:
        if not self._is_within("looks " + site, _MOST_LOOKS):
            return False
        if _is_plain(values):
            self._observe("plain", site, "")
            return False
        return self._is_within(site, _MOST_PROBES)

    def _is_within(self, name: str, most: int) -> bool:
        """Counts one more of something that a loop may repeat."""
        self._counts[name] = self._counts.get(name, 0) + 1
        return self._counts[name] <= most

    def _try_comparison(
        self, site: str, relation: str, left: Any, right: Any, varied: Dict[str, Callable[[], Any]]
    ) -> List[Tuple[str, bool]]:
        if not self._is_worth_probing(site, left, right):
            return []
        found = []
        if "left" in varied:
            found.append((" left", _is_true(lambda: varied["left"]() == right)))
        if "right" in varied:
            found.append((" right", _is_true(lambda: left == varied["right"]())))
        found += [(name, _is_true(trial)) for name, trial in _trials(site, relation, left, right)]
        _is_true(partial(self._try_pairs, site, _compared(relation, left, right), found))
        return found

    def _try_pairs(
        self, site: str, pairs: Iterator[Tuple[str, Any, Any]], found: List[Tuple[str, bool]]
    ) -> None:
        tried = 0
        for _, (path, one, other) in zip(range(_MOST_LOOKS), pairs):
            if not (_is_plain(one) and _is_plain(other)):
                tried += 1
                trials = _equality_trials(site, (one, other)) if tried <= _MOST_PAIRS else ()
                found += [(path + name, _is_true(trial)) for name, trial in trials]
            elif path and self._is_within("parts " + site, _MOST_PROBES):
                self._observe("plain", site + path, "")

    def _try_call(
        self, site: str, name: str, function: Any, arguments: Sequence[Any], options: Dict[str, Any]
    ) -> List[Tuple[str, bool]]:
        if not self._is_within(site, _MOST_PAIRS) or any(hasattr(type(x), "__next__") for x in arguments):
            return []
        if name.lower().endswith("isinstance") and len(arguments) >= 2:
            return [(" object", _is_true(partial(isinstance, object(), arguments[1])))]
        keys = list(options) if name.endswith(("_with", "_call")) else []  # These are a mock's.
        values = [*arguments, *(options[key] for key in keys)]

        def holds(*given: Any) -> Any:
            named = dict(zip(keys, given[len(arguments) :]))
            return function(*given[: len(arguments)], **{**options, **named}) or "assert" in name

        places = range(len(values) if name.endswith(("_with", "_call")) else min(2, len(values)))
        trials = (_varying(site, holds, values, at) for at in places)
        return [(what, _is_true(trial)) for what, trial in trials]

    def _report(self, site: str, found: List[Tuple[str, bool]], original_holds: bool) -> None:
        for what, holds in found if original_holds else ():
            self._observe("holds" if holds else "refutes", site + what, "")
