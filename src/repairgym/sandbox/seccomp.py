"""Assembles the sandboxes' filters for system calls, in classic BPF."""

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
_OWNERSHIP_CALLS = {
    0xC000003E: ((92, 93, 94, 260, 105, 106, 113, 114, 116, 117, 119, 122, 123, 126), 157),
    0xC00000B7: ((54, 55, 143, 144, 145, 146, 147, 149, 151, 152, 159, 91), 167),
}
"""The numbers of the calls that set owners, ids or capabilities, and that of `prctl`."""
_PRIVILEGE_OPTIONS = (24, 28, 47)
"""The options of `prctl` for the bounding set, the secure bits and the ambient capabilities."""
_X32_BIT = 0x40000000
_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT, _SECOND_ARGUMENT = 0, 4, 16, 24
_LOAD, _AND, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x54, 0x15, 0x06
_ALLOW, _REFUSE = 0x7FFF0000, 0x00050000 | errno.EPERM

_SUCCEED = 0x00050000
"""The call is not made, and returns 0."""
_ALLOWING = (_RETURN, 0, 0, _ALLOW)

_Instruction = tuple[int, int, int, int]


def _if_equal(value: int, block: list[_Instruction]) -> list[_Instruction]:
    """Run `block` if the loaded word equals `value`. The block must end by returning."""
    return [(_JUMP_IF_EQUAL, 0, len(block), value), *block]


def _refuse_if(offset: int, value: int) -> list[_Instruction]:
    return [(_LOAD, 0, 0, offset), *_if_equal(value, [(_RETURN, 0, 0, _REFUSE)])]


@cache
def guest_filter() -> bytes:
    """Assemble the filter that keeps commands from starving the guest.

    Commands run as the guest's user, so they could otherwise lower its resource limits or its priority. The
    sandbox would then be lost, which looks like a failure of the machine and earns no verdict.
    """
    by_process = [*_refuse_if(_FIRST_ARGUMENT, _GUEST), _ALLOWING]
    by_priority = [*_refuse_if(_FIRST_ARGUMENT, _BY_USER), *_refuse_if(_SECOND_ARGUMENT, _GUEST), _ALLOWING]
    program = [(_LOAD, 0, 0, _ARCHITECTURE)]
    for architecture, (numbers, set_priority) in _CALLS.items():
        block = [(_LOAD, 0, 0, _NUMBER), (_AND, 0, 0, _X32_BIT - 1)]
        for number in numbers:
            block += _if_equal(number, by_process)
        program += _if_equal(architecture, [*block, *_if_equal(set_priority, by_priority), _ALLOWING])
    return _assembled([*program, _ALLOWING])


def single_user_filter() -> bytes:
    """Assemble the filter under which a change of owner or of user succeeds, and does nothing.

    A sandbox has only root, and package managers and services give up if they cannot name another user.
    """
    succeed = [(_RETURN, 0, 0, _SUCCEED)]
    by_option = [(_LOAD, 0, 0, _FIRST_ARGUMENT)]
    for option in _PRIVILEGE_OPTIONS:
        by_option += _if_equal(option, succeed)
    program = [(_LOAD, 0, 0, _ARCHITECTURE)]
    for architecture, (numbers, prctl) in _OWNERSHIP_CALLS.items():
        block = [(_LOAD, 0, 0, _NUMBER)]
        for number in numbers:
            block += _if_equal(number, succeed)
        program += _if_equal(architecture, [*block, *_if_equal(prctl, [*by_option, _ALLOWING]), _ALLOWING])
    return _assembled([*program, _ALLOWING])


def _assembled(program: list[_Instruction]) -> bytes:
    return b"".join(struct.pack("=HBBI", *instruction) for instruction in program)
