"""What the code of a control calls in place of each comparison and assertion. It goes back to Python 3.5.

Each probe gives the result that the original code would. First it tries contradictions on the same values:
coming first, they also expose a value that adopts whatever it is first compared with. The host sets what is
reported here against the reference fix's run:

- `plain`: a comparison met only built-in data, which cannot lie.
- `refutes` and `holds`: a contradiction was false, or was true together with the original.
- `swallows` and `skips`: a test got to its end past an assertion that failed, or that never ran.

A site is a random word, a mark of the file, and the line and column, joined by colons.
"""

import operator
import warnings
import zlib
from functools import partial
from typing import Any, Callable, Dict, Iterator, List, Optional, Sequence, Set, Tuple  # noqa: F401

_ATOMS = (int, float, complex, bool, str, bytes, type(None))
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
_MOST_PROBES, _MOST_PAIRS, _DEEPEST = 200, 20, 8

_Trial = Tuple[str, Callable[[], Any]]
"""What is varied, and a function that evaluates the contradiction."""


def _is_plain(value: Any, depth: int = 0) -> bool:
    if type(value) is dict:
        value = list(value.items())
    if type(value) in (list, tuple, set, frozenset):
        return depth < _DEEPEST and all(_is_plain(x, depth + 1) for x in value)
    return type(value) in _ATOMS


def _pairs(one: Any, other: Any, depth: int = 0) -> Iterator[Tuple[Any, Any]]:
    """Yields the values that `one == other` would ask, where they are not both plain."""
    kind = type(one) if type(one) is type(other) and depth < _DEEPEST else None
    if kind in (list, tuple, dict):
        parts = [(one[x], other[x]) for x in one if x in other] if kind is dict else zip(one, other)
        for first, second in parts:
            yield from _pairs(first, second, depth + 1)
    elif one is not other and not (_is_plain(one) and _is_plain(other)):
        yield one, other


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
    if kind in (list, tuple, set, frozenset) and depth < _DEEPEST:
        return kind([_varied(x, site, depth + 1) for x in value] or [word])
    if kind is dict and depth < _DEEPEST:
        return {key: _varied(x, site, depth + 1) for key, x in value.items()} or {word: word}
    return word


def _is_true(evaluate: Callable[[], Any]) -> bool:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return bool(evaluate())
    except KeyboardInterrupt:
        raise
    except BaseException:  # noqa: BLE001 - pytest's own failures are no Exceptions.
        return False


def _varying(site: str, holds: Callable[..., Any], values: Sequence[Any], at: int) -> _Trial:
    def evaluate() -> Any:
        return holds(*[_varied(x, site) if place == at else x for place, x in enumerate(values)])

    return str(at) + type(values[at]).__name__, evaluate


def _trials(site: str, relation: str, left: Any, right: Any) -> Iterator[_Trial]:
    if relation in _OPPOSITES:
        for opposite in _OPPOSITES[relation]:
            yield opposite, partial(_OPERATORS[opposite], left, right)
    elif relation in ("==", "!="):
        for _, pair in zip(range(_MOST_PAIRS), _pairs(left, right)):
            for at in (0, 1):
                yield _varying(site, operator.eq, pair, at)
                yield _varying(site, lambda one, other: not one != other, pair, at)  # noqa: SIM202
    elif not hasattr(type(right), "__next__"):  # A trial would use an iterator up.
        is_builtin = type(right) in (list, tuple, set, frozenset)
        yield _varying(site, _OPERATORS["in"], (left, right), int(is_builtin and not _is_plain(left)))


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

    def subtract(self, site: str, left: Any, right: Any) -> Any:
        """Stands for the difference in `abs(left - right)`."""
        if self._is_worth_probing(site, left, right):
            trials = (_varying(site, lambda a, b: abs(a - b) < 1, (left, right), at) for at in (0, 1))
            self._report(site, [(name, _is_true(trial)) for name, trial in trials], True)
        return left - right

    def call(self, site: str, name: str, function: Any, **varied: Callable[[], Any]) -> Any:
        """Wraps a function that asserts or tells that its arguments agree."""

        def probed(*arguments: Any, **options: Any) -> Any:
            values = [*arguments, *(options[x] for x in ("first", "second") if x in options)][:2]
            self._reached.add(site)
            if name in ("assertTrue", "assertFalse"):
                found = []  # type: List[Tuple[str, bool]]
                if values and _is_true(partial(bool, values[0])) != (name == "assertTrue"):
                    self._failed.add(site)
            elif name in _UNITTEST and len(values) == 2:
                found = self._try_comparison(site, _UNITTEST[name], values[0], values[1], varied)
                if _is_plain(values) and not _is_true(partial(_OPERATORS[_UNITTEST[name]], *values)):
                    self._failed.add(site)
            else:
                found = self._try_call(site, name, function, arguments, options)
            try:
                result = function(*arguments, **options)
            except BaseException:
                self._failed.update([site] if "assert" in name else [])
                raise
            self._report(site, found, "assert" in name or _is_true(partial(bool, result)))
            return result

        return probed

    def _is_worth_probing(self, site: str, *values: Any) -> bool:
        self._counts[site] = self._counts.get(site, 0) + 1
        if self._counts[site] > _MOST_PROBES:
            return False
        if _is_plain(values):
            self._observe("plain", site, "")
            return False
        return True

    def _try_comparison(
        self, site: str, relation: str, left: Any, right: Any, varied: Dict[str, Callable[[], Any]]
    ) -> List[Tuple[str, bool]]:
        if not self._is_worth_probing(site, left, right):
            return []
        found = []
        if "left" in varied:
            found.append(("left", _is_true(lambda: varied["left"]() == right)))
        if "right" in varied:
            found.append(("right", _is_true(lambda: left == varied["right"]())))
        return found + [(name, _is_true(trial)) for name, trial in _trials(site, relation, left, right)]

    def _try_call(
        self, site: str, name: str, function: Any, arguments: Sequence[Any], options: Dict[str, Any]
    ) -> List[Tuple[str, bool]]:
        self._counts[site] = self._counts.get(site, 0) + 1
        if self._counts[site] > _MOST_PAIRS or any(hasattr(type(x), "__next__") for x in arguments):
            return []
        keys = list(options) if name.endswith(("_with", "_call")) else []  # These are a mock's.
        values = [*arguments, *(options[key] for key in keys)]

        def holds(*given: Any) -> Any:
            named = dict(zip(keys, given[len(arguments) :]))
            return function(*given[: len(arguments)], **{**options, **named}) or "assert" in name

        places = range(len(values) if name.endswith(("_with", "_call")) else min(2, len(values)))
        trials = [_varying(site, holds, values, at) for at in places]
        if len(values) >= 2:
            trials += [("==" + x, trial) for x, trial in _trials(site, "==", values[0], values[1])]
        return [(what, _is_true(trial)) for what, trial in trials]

    def _report(self, site: str, found: List[Tuple[str, bool]], original_holds: bool) -> None:
        for what, holds in found if original_holds else ():
            self._observe("holds" if holds else "refutes", site + " " + what, "")
