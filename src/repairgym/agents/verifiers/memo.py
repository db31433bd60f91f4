"""What a model wrote for a problem is kept, because a search asks a verifier again and again."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from repairgym.files import content_key
from repairgym.harness.problem import Problem

_T = TypeVar("_T")
_REMEMBERED = 4096


@dataclass
class _Slot(Generic[_T]):
    lock: threading.Lock = field(default_factory=threading.Lock)
    made: list[_T] = field(default_factory=list)


class Memo(Generic[_T]):
    """Threads that want the same value wait for one of them to make it. A failure is not kept."""

    def __init__(self) -> None:
        self._slots = OrderedDict[str, _Slot[_T]]()
        self._lock = threading.Lock()

    def get(self, problem: Problem, make: Callable[[], _T], *details: str) -> _T:
        key = content_key(problem.instance_id, problem.problem_statement, details)
        with self._lock:
            slot = self._slots.setdefault(key, _Slot())
            self._slots.move_to_end(key)
            if len(self._slots) > _REMEMBERED:
                self._slots.popitem(last=False)
        with slot.lock:
            if not slot.made:
                slot.made.append(make())
            return slot.made[0]

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), ()
