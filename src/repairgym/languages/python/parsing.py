"""Python's own parser, for other people's code and from any thread."""

import ast
import threading
import warnings

_FILENAME = "<mined source>"
# Python 3.11 keeps the depth of a parse in state that all threads share.
_parsing = threading.Lock()


def parse_python(source: str | bytes) -> ast.Module | None:
    """None also for syntax that is older or newer than this interpreter's."""
    with _parsing:
        warnings.filterwarnings("ignore", module=_FILENAME)  # Old code is full of invalid escapes.
        try:
            return ast.parse(source, _FILENAME)
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return None
