"""Loaded at start-up in every image: bytecode is trusted only if it holds its source's hash.

A timestamp has whole seconds, so it cannot see a same-length edit made right after compiling.
"""

import sys


def _refuse(*arguments: object) -> None:
    raise ImportError("bytecode checked by timestamp may be stale")


vars(sys.modules["_frozen_importlib_external"])["_validate_timestamp_pyc"] = _refuse
