"""A system call filter that keeps commands from starving the guest.

They run as the guest's user, so they could otherwise lower its resource limits or its priority. The sandbox
would then be lost, which looks like a failure of the machine and earns no verdict.
"""

import errno
import struct
from functools import cache

_GUEST = 1
_BY_USER = 2
_CALLS = {
    0xC000003E: ((302, 144, 314), 141),  # x86-64
    0x40000003: ((340, 156, 351), 97),  # x86
    0xC00000B7: ((261, 119, 274), 140),  # AArch64
    0x40000028: ((369, 156, 380), 97),  # Arm
}
"""The numbers of `prlimit64`, `sched_setscheduler` and `sched_setattr`, and that of `setpriority`."""
_X32_BIT = 0x40000000
_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT, _SECOND_ARGUMENT = 0, 4, 16, 24
_LOAD, _AND, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x54, 0x15, 0x06
_ALLOW, _REFUSE = 0x7FFF0000, 0x00050000 | errno.EPERM

_Instruction = tuple[int, int, int, int]


def _if_equal(value: int, block: list[_Instruction]) -> list[_Instruction]:
    """The block must end by returning."""
    return [(_JUMP_IF_EQUAL, 0, len(block), value), *block]


def _refuse_if(offset: int, value: int) -> list[_Instruction]:
    return [(_LOAD, 0, 0, offset), *_if_equal(value, [(_RETURN, 0, 0, _REFUSE)])]


@cache
def guest_filter() -> bytes:
    """Give the filter as a program in classic BPF."""
    allow = (_RETURN, 0, 0, _ALLOW)
    by_process = [*_refuse_if(_FIRST_ARGUMENT, _GUEST), allow]
    by_priority = [*_refuse_if(_FIRST_ARGUMENT, _BY_USER), *_refuse_if(_SECOND_ARGUMENT, _GUEST), allow]
    program = [(_LOAD, 0, 0, _ARCHITECTURE)]
    for architecture, (numbers, set_priority) in _CALLS.items():
        block = [(_LOAD, 0, 0, _NUMBER), (_AND, 0, 0, _X32_BIT - 1)]
        for number in numbers:
            block += _if_equal(number, by_process)
        program += _if_equal(architecture, [*block, *_if_equal(set_priority, by_priority), allow])
    return b"".join(struct.pack("=HBBI", *instruction) for instruction in (*program, allow))
