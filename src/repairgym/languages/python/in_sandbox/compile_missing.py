"""Run when an image is imported: compiles the installed modules that have no bytecode, as uv leaves them.

It stops at once on Python 3.6 and older, which cannot check bytecode against its source's hash.
"""

import importlib.util
import py_compile
import sysconfig
from pathlib import Path

if __name__ == "__main__":
    by_hash = py_compile.PycInvalidationMode.CHECKED_HASH
    for source in Path(sysconfig.get_path("purelib")).rglob("*.py"):
        if not Path(importlib.util.cache_from_source(str(source))).exists() and source.is_file():
            py_compile.compile(str(source), invalidation_mode=by_hash)
