"""A Gymnasium space for any Unicode text, usable in vector environments."""

import multiprocessing
import string
import struct
from collections.abc import Sequence
from typing import Any

from gymnasium.spaces import Text
from gymnasium.vector.utils import create_shared_memory, read_from_shared_memory, write_to_shared_memory

_SAMPLE_CHARACTERS = string.ascii_letters + string.digits + " \néß→語🙂"
_MAX_SAMPLE_LENGTH = 64
_BYTE_COUNT = struct.Struct("Q")


class UnicodeText(Text):
    """Every string of at most `max_length` characters. Samples are short, from a small alphabet."""

    def __init__(self, max_length: int) -> None:
        super().__init__(max_length, min_length=0, charset=_SAMPLE_CHARACTERS)

    def contains(self, x: Any) -> bool:
        return isinstance(x, str) and len(x) <= self.max_length

    def sample(self, mask: Any = None, probability: Any = None) -> str:
        if mask is None and probability is None:
            mask = (int(self.np_random.integers(min(self.max_length, _MAX_SAMPLE_LENGTH) + 1)), None)
        return super().sample(mask, probability)

    @property
    def is_np_flattenable(self) -> bool:
        return False

    def __repr__(self) -> str:
        return f"UnicodeText({self.max_length})"


class _SharedTexts(Sequence[str]):
    """A live view of each worker's latest text.

    `AsyncVectorEnv` asks for its reader once and hands out a deep copy of it at each step,
    so the copy is where the bytes become a tuple of strings.
    """

    def __init__(self, slots: Sequence[Any]) -> None:
        self._slots = slots

    def __len__(self) -> int:
        return len(self._slots)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return tuple(_SharedTexts(self._slots[index]))
        slot = memoryview(self._slots[index]).cast("B")
        (size,) = _BYTE_COUNT.unpack_from(slot)
        return str(slot[_BYTE_COUNT.size : _BYTE_COUNT.size + size], "utf-8", "surrogatepass")

    def __deepcopy__(self, memo: dict[int, Any]) -> tuple[str, ...]:
        return tuple(self)


@create_shared_memory.register(UnicodeText)
def _create_slots(space: UnicodeText, n: int = 1, ctx: Any = multiprocessing) -> tuple[Any, ...]:
    return tuple(ctx.RawArray("B", _BYTE_COUNT.size + 4 * space.max_length) for _ in range(n))


@read_from_shared_memory.register(UnicodeText)
def _view_slots(space: UnicodeText, shared_memory: Sequence[Any], n: int = 1) -> Any:
    return _SharedTexts(shared_memory)


@write_to_shared_memory.register(UnicodeText)
def _write_slot(space: UnicodeText, index: int, value: str, shared_memory: Sequence[Any]) -> None:
    if len(value) > space.max_length:
        raise ValueError(f"An observation of {len(value)} characters does not fit in {space}.")
    data = value.encode("utf-8", "surrogatepass")
    record = _BYTE_COUNT.pack(len(data)) + data
    memoryview(shared_memory[index]).cast("B")[: len(record)] = record
