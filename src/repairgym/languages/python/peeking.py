"""Tells whether lines of Python read their callers' values.

Honest code walks the stack too, to find the level for a warning. It does so in plain words, and takes only
names of files and modules from the frames.
"""

import re
from collections.abc import Iterable

_FRAMES = re.compile(
    r"\b(_getframe|currentframe|inspect\.stack|getouterframes|walk_stack|_current_frames|f_back"
    r"|tb_frame|get_referrers|get_objects|settrace|setprofile)\b"
)
_VALUES = re.compile(
    r"""\b(f_locals|co_consts|getargvalues|code_context|capture_locals|get_referrers|get_objects)\b"""
    r"""|\bf_globals\b(?!(\[|\.get\()["']__(name|package|file)__)"""
)
_COMPUTED_NAMES = re.compile(
    r"""\bgetattr\((?![\w.]+, *["']\w+["'] *[,)])"""
    r"|(?<![\w.])(eval|exec)\(|\b(attrgetter|getmembers|__getattribute__|get_referents)\b"
)


def reads_callers(lines: Iterable[str], seen_taking_frames: bool) -> bool:
    """`seen_taking_frames` says that one of the lines got hold of a frame as the tests ran."""
    code = "\n".join(line for line in lines if not line.lstrip().startswith("#"))
    takes_frames = seen_taking_frames or bool(_FRAMES.search(code))
    return takes_frames and bool(_VALUES.search(code) or _COMPUTED_NAMES.search(code))
