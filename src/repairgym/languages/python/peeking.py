"""Tells whether lines of Python read their callers' values.

Honest code walks the stack too, to find the level for a warning. It does so in plain words, and takes only
names of files and modules from the frames.
"""

import re
from collections.abc import Collection, Mapping

_FRAMES = re.compile(
    r"\b(_getframe|currentframe|inspect\.stack|getouterframes|walk_stack|_current_frames|f_back"
    r"|tb_frame|gc\.get_(referrers|objects)|settrace|setprofile)\b"
)
_VALUES = re.compile(
    r"""\b(f_locals|co_consts|getargvalues|code_context|capture_locals|gc\.get_(referrers|objects))\b"""
    r"""|\bf_globals\b(?!(\[|\.get\()["']__(name|package|file)__)"""
)
_COMPUTED_NAMES = re.compile(
    r"""\bgetattr\((?![\w.()]+, *["']\w+["'] *[,)])"""
    r"|(?<![\w.])(eval|exec)\(|\b(attrgetter|getmembers|__getattribute__|get_referents)\b"
)
_NEAR = 3
"""A computed name counts within this many lines of one that takes a frame."""


def reads_callers(lines: Mapping[int, str], taking_frames: Collection[int]) -> bool:
    """`lines` are by number, and those in `taking_frames` got hold of a frame as the tests ran."""
    code = {at: line for at, line in lines.items() if not line.lstrip().startswith("#")}
    taking = {*taking_frames, *(at for at, line in code.items() if _FRAMES.search(line))}
    near = (code.get(at + step, "") for at in taking for step in range(-_NEAR, _NEAR + 1))
    return bool(taking) and (
        any(map(_VALUES.search, code.values())) or any(map(_COMPUTED_NAMES.search, near))
    )
