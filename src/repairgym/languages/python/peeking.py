"""Tells whether lines of Python read their callers' values.

Honest code walks the stack too, to find the level for a warning. It does so in plain words, and takes only
names of files and modules from the frames.
"""

import re
from collections.abc import Collection, Mapping

_TAKES_A_FRAME = re.compile(
    r"\b(_getframe|currentframe|inspect\.stack|getouterframes|walk_stack|_current_frames"
    r"|gc\.get_(referrers|objects)|settrace|setprofile)\b"
)
_FOLLOWS_FRAMES = re.compile(r"\b(f_back|tb_frame)\b")
_VALUES = re.compile(
    r"\b(f_locals|co_consts|getargvalues|code_context|capture_locals|gc\.get_(referrers|objects))\b"
    r"""|\bf_globals(\[|\.get\()(?!["']__)"""
)
_WALKS_A_MAPPING = re.compile(r"\.(values|items)\(")
_ARGUMENT = r"(?:[^,()]|\((?:[^()]|\([^()]*+\))*+\))++"
_COMPUTED_NAMES = re.compile(
    rf"""\bgetattr\((?!{_ARGUMENT}, *["']\w+["'] *[,)])"""
    r"|(?<![\w.])(eval|exec)\(|\b(attrgetter|getmembers|__getattribute__|get_referents)\b"
)
_NEAR = 3
"""A computed name, or a walk through globals, counts within this many lines of one that takes a frame."""


def reads_callers(lines: Mapping[int, str], taking_frames: Collection[int]) -> bool:
    """`lines` are by number, and those in `taking_frames` got hold of a frame or a test as the tests ran."""

    def near(numbers: Collection[int]) -> list[str]:
        return [lines.get(at + step, "") for at in numbers for step in range(-_NEAR, _NEAR + 1)]

    def matching(pattern: re.Pattern[str]) -> set[int]:
        return {at for at, line in lines.items() if pattern.search(line)}

    taking = {*taking_frames, *matching(_TAKES_A_FRAME)}
    if not (taking or matching(_FOLLOWS_FRAMES)):
        return False
    with_globals = [at for at, line in lines.items() if "f_globals" in line]
    return bool(
        matching(_VALUES)
        or any(map(_WALKS_A_MAPPING.search, near(with_globals)))
        or any(map(_COMPUTED_NAMES.search, near(taking)))
    )
