"""Assembles the sandboxes' filters for system calls, in classic BPF."""

import errno
import struct
from collections.abc import Mapping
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
_OWNER_CALLS = {0xC000003E: (92, 93, 94, 260), 0xC00000B7: (54, 55)}
"""The numbers of `chown` and its kin."""
_USER_CALLS = {
    0xC000003E: (105, 106, 113, 114, 116, 117, 119, 122, 123),
    0xC00000B7: (143, 144, 145, 146, 147, 149, 151, 152, 159),
}
"""The numbers of `setuid`, `setgid`, `setgroups` and their kin."""
_NAMESPACE_CALLS = {
    0xC000003E: (56, 272),
    0x40000003: (120, 310),
    0xC00000B7: (220, 97),
    0x40000028: (120, 337),
}
"""The numbers of `clone` and `unshare`."""
_CLONE3, _NEW_USER = 435, 0x10000000
_X32_BIT = 0x40000000
_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT, _SECOND_ARGUMENT = 0, 4, 16, 24
_LOAD, _AND, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x54, 0x15, 0x06
_ALLOW, _REFUSE = 0x7FFF0000, 0x00050000 | errno.EPERM

_ABSENT = 0x00050000 | errno.ENOSYS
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


@cache
def namespace_filter() -> bytes:
    """Assemble the filter that refuses new user namespaces. The C library falls back from `clone3`."""
    by_flags = [(_LOAD, 0, 0, _FIRST_ARGUMENT), (_AND, 0, 0, _NEW_USER)]
    by_flags += [*_if_equal(_NEW_USER, [(_RETURN, 0, 0, _REFUSE)]), _ALLOWING]
    program = [(_LOAD, 0, 0, _ARCHITECTURE)]
    for architecture, numbers in _NAMESPACE_CALLS.items():
        block = [(_LOAD, 0, 0, _NUMBER), (_AND, 0, 0, _X32_BIT - 1)]
        block += _if_equal(_CLONE3, [(_RETURN, 0, 0, _ABSENT)])
        for number in numbers:
            block += _if_equal(number, by_flags)
        program += _if_equal(architecture, [*block, _ALLOWING])
    return _assembled([*program, (_RETURN, 0, 0, _REFUSE)])


def owner_filter() -> bytes:
    """Assemble the filter under which a change of a file's owner succeeds, and does nothing."""
    return _feigning(_OWNER_CALLS)


def user_filter() -> bytes:
    """Assemble the filter under which a change of a process's user succeeds, and does nothing."""
    return _feigning(_USER_CALLS)


def _feigning(calls: Mapping[int, tuple[int, ...]]) -> bytes:
    program = [(_LOAD, 0, 0, _ARCHITECTURE)]
    for architecture, numbers in calls.items():
        block = [(_LOAD, 0, 0, _NUMBER)]
        for number in numbers:
            block += _if_equal(number, [(_RETURN, 0, 0, _SUCCEED)])
        program += _if_equal(architecture, [*block, _ALLOWING])
    return _assembled([*program, _ALLOWING])


def _assembled(program: list[_Instruction]) -> bytes:
    return b"".join(struct.pack("=HBBI", *instruction) for instruction in program)
