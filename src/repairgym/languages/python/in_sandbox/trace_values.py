"""Shows a traced program's variables as short lines of text, whatever their size or their `repr`."""

import collections
import itertools
import re
import time
import types
from types import FrameType
from typing import Any, Callable, Dict, Iterable, List, Optional, Set, Tuple

_VALUE_CHARACTERS = 100
_VARIABLES = 60
_STATE_CHARACTERS = 300
_HUGE_REPR = 100000
_REPR_SECONDS = 1.0
"""For all the instances of one class."""
_MOST_LISTED = 2000
_ITEMS = (8, 4)
"""How many items of a container are shown, by its depth."""
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]{6,}| id='\d{9,}'")
_LONG_NUMBER = re.compile(r"\b[1-9]\d{13,14}\b")
_HEAPS = (id([]), id(bytes(1 << 12)), id(type("", (), {})))
_BRACKETS: Dict[Any, str] = {list: "[]", tuple: "()", set: "{}", frozenset: "{}", dict: "{}"}
_BRACKETS[collections.deque] = "[]"
_DICTS = (collections.OrderedDict, collections.defaultdict, collections.Counter)
_CONTAINER_REPRS = {id(kind.__repr__) for kind in (*_BRACKETS, *_DICTS)}
_CODE = (type, types.FunctionType, types.BuiltinFunctionType, types.MethodType, types.ModuleType)


class TooSlow(BaseException):
    """Interrupts a `repr`. It is no `Exception`, so that the `repr` does not catch it."""


def is_code(value: object) -> bool:
    # `isinstance` would ask a proxy for its `__class__`, and so run the program's code.
    return issubclass(type(value), _CODE)


def shortened(text: str, most: int = _VALUE_CHARACTERS) -> str:
    """On one line, so that it can stand in a comment."""
    if len(text) > most:
        text = text[: most * 2 // 3] + "..." + text[-(most // 3 - 3) :]
    if text.isprintable():
        return text
    return "".join(x if x.isprintable() else repr(x)[1:-1] for x in re.sub(r"\s*\n\s*", " ", text))


class Values:
    def __init__(self) -> None:
        self.repr_started: Optional[float] = None
        """When the `repr` that is now running began."""
        self._seconds: Dict[int, float] = collections.defaultdict(float)
        self._unusable: Set[int] = set()
        self._slots: Dict[int, Dict[str, Any]] = {}
        self._kinds: List[type] = []  # Keeps the ids above their own. A class may not be hashable.

    def show(self, value: Any, depth: int = 0) -> str:
        kind: Any = type(value)
        if value is None or kind is bool or kind is float:
            return repr(value)
        if kind is int:
            return _number(value)
        if kind is str or kind is bytes or kind is bytearray:
            if len(value) <= 4 * _VALUE_CHARACTERS:
                return _without_addresses(repr(value))
            ends = (_without_addresses(repr(x)) for x in (value[:200], value[-200:]))
            return "{}...{} ({} long)".format(*ends, len(value))
        if is_code(value):
            return f"<{_name_of(value)}>"
        try:
            if id(kind.__repr__) in _CONTAINER_REPRS:
                return self._container(value, depth)
            if kind.__repr__ is object.__repr__:
                return self._by_fields(value, depth)
            return self._by_repr(value) or self._by_fields(value, depth)
        except Exception:  # noqa: BLE001 - another thread may be changing it.
            return f"<{kind.__name__}>"

    def fields(self, value: Any) -> Dict[Any, Any]:
        """An object's own attributes, without running its properties or `__getattr__`."""
        kind = type(value)
        slots = self._slots.get(id(kind))
        if slots is None:
            self._kinds.append(kind)
            slots = self._slots[id(kind)] = {
                name: member
                for base in reversed(kind.__mro__)
                for name, member in vars(base).items()
                if (type(member) is types.MemberDescriptorType and "__slots__" in vars(base))
                or (name == "__dict__" and type(member) is types.GetSetDescriptorType)
            }
        found: Dict[Any, Any] = {}
        for name, member in slots.items():
            try:
                held = member.__get__(value)
            except AttributeError:
                continue
            if name == "__dict__" and len(slots) == 1:
                return held  # type: ignore[no-any-return]
            found.update(held if name == "__dict__" else {name: held})
        return found

    def _by_repr(self, value: Any) -> str:
        """Empty where the `repr` fails, as it does on an object that is still being made."""
        key = id(type(value))
        if key in self._unusable:
            return ""
        if key not in self._seconds:
            self._kinds.append(type(value))
        started, text = time.process_time(), ""
        try:
            try:
                self.repr_started = time.monotonic()
                text = str.__str__(repr(value))
            finally:
                self.repr_started = None
        except TooSlow:
            self._unusable.add(key)
        except BaseException:  # noqa: BLE001 - even SystemExit must not reach the program.
            pass
        self._seconds[key] += time.process_time() - started
        if self._seconds[key] > _REPR_SECONDS or len(text) > _HUGE_REPR:
            self._unusable.add(key)
            return ""
        return shortened(_without_addresses(text), 4 * _VALUE_CHARACTERS)

    def _by_fields(self, value: Any, depth: int) -> str:
        name = type(value).__name__
        if depth:
            return f"<{name}>"
        fields = list(itertools.islice(self.fields(value).items(), _ITEMS[0] + 1))
        shown = [f"{key}={self.show(item, 1)}" for key, item in fields[: _ITEMS[0]]]
        return "{}({})".format(name, ", ".join(shown + ["..."] * (len(fields) - len(shown))))

    def _container(self, value: Any, depth: int) -> str:
        base = next(kind for kind in _BRACKETS if issubclass(type(value), kind))
        size, (opening, closing) = base.__len__(value), tuple(_BRACKETS[base])

        def show(item: Any) -> str:
            if base is dict:
                return f"{self.show(item[0], depth + 1)}: {self.show(item[1], depth + 1)}"
            return self.show(item, depth + 1)

        if depth >= len(_ITEMS):
            inside = "..." if size else ""
        elif base in (set, frozenset):  # Their order may depend on addresses.
            texts = sorted(map(show, base.__iter__(value))) if size <= 4 * _ITEMS[depth] else []
            inside = _ends(texts, size, _ITEMS[depth], str)
        elif base in (list, tuple):
            items = base.__getitem__(value, slice(_ITEMS[0])) + base.__getitem__(value, slice(-2, None))
            inside = _ends(items[:size] if size <= _ITEMS[0] else items, size, _ITEMS[depth], show)
        else:
            is_ordered = issubclass(type(value), collections.OrderedDict)
            view = collections.OrderedDict.items if is_ordered else getattr(base, "items", base.__iter__)
            items = view(value) if size <= _MOST_LISTED else itertools.islice(view(value), _ITEMS[depth] // 2)
            inside = _ends(items, size, _ITEMS[depth], show)
        text = opening + inside + ("," if base is tuple and size == 1 else "") + closing
        if type(value) is not base or base in (frozenset, collections.deque) or (base is set and not size):
            text = "{}({})".format(type(value).__name__, text if size else "")
        return text + (f" ({size} items)" if depth < len(_ITEMS) and size > _ITEMS[depth] else "")


def _ends(items: Iterable[Any], size: int, most: int, show: Callable[[Any], str]) -> str:
    listed = list(items)
    if size <= most:
        return ", ".join(map(show, listed))
    head, rest = listed[: most // 2], listed[most // 2 :]
    return ", ".join([*map(show, head), "...", *map(show, rest[-(most // 4) :])])


def _without_addresses(text: str) -> str:
    return _LONG_NUMBER.sub(lambda digits: _number(int(digits.group())), _ADDRESS.sub("", text))


def _number(value: int) -> str:
    if value.bit_length() > 300:
        return f"<int of {value.bit_length()} bits>"
    is_address = value > 1 << 40 and not value % 8 and any(abs(value - x) < 1 << 34 for x in _HEAPS)
    return "<id>" if is_address else repr(value)


def _name_of(code: Any) -> str:
    if issubclass(type(code), type):
        return "class " + str(vars(type)["__name__"].__get__(code))
    if issubclass(type(code), types.ModuleType):
        return "module"
    function = code.__func__ if type(code) is types.MethodType else code
    return "function " + function.__name__ if issubclass(type(function), _CODE[1:3]) else "function"


Variables = Dict[str, Tuple[int, str]]
"""By name: the id of the object, or of the one whose attribute it is, and the value as text."""


def variables_of(frame: FrameType, values: Values) -> Variables:
    """The frame's own, with the globals and the attributes that its code names."""
    names, own = frame.f_code.co_names[:500], frame.f_locals
    shared = ((x, frame.f_globals[x]) for x in names if x in frame.f_globals and x not in own)
    plain = (
        (name, value)
        for name, value in itertools.chain(list(own.items()), shared)
        if name.isidentifier() and name[:2] != "__"  # pytest's rewritten asserts have `@py_assert1`.
        if not is_code(value) or (name in own and own is not frame.f_globals)
    )
    found: Variables = {}
    for name, value in itertools.islice(plain, _VARIABLES):
        found[name] = (id(value), values.show(value))
        fields = values.fields(value)
        for field in itertools.islice(filter(fields.__contains__, names), _VARIABLES if fields else 0):
            found[name + "." + field] = (id(value), values.show(fields.get(field)))
    return found


def changes_between(before: Variables, now: Variables) -> List[Tuple[str, str]]:
    """An object that was changed in place is shown by its changed attributes, if it has any."""
    changed = [name for name, (_, text) in now.items() if name not in before or before[name][1] != text]
    kept = {name for name in now if name in before and before[name][0] == now[name][0]}
    fields = [name for name in changed if "." in name and name.partition(".")[0] in kept]
    owners = {name.partition(".")[0] for name in fields}
    return [(name, now[name][1]) for name in changed if name in fields or not ("." in name or name in owners)]


def spelled(changes: List[Tuple[str, str]]) -> str:
    """The results come last, and are never left out."""
    parts: List[str] = []
    for name, text in changes:
        if name == "__exception__":
            parts.append(name + "=" + shortened(text, _STATE_CHARACTERS))
        elif name[:2] == "__" or sum(map(len, parts)) < _STATE_CHARACTERS:
            parts.append(shortened(name) + "=" + shortened(text))
        elif parts[-1] != "...":
            parts.append("...")
    return ", ".join(parts)
