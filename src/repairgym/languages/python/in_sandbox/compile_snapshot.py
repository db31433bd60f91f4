"""Run at build time: compiles the modules that are named, but for those whose bytecode is in place.

The arguments are a JSON file with the SHA-256 of each source that has bytecode already, a pattern for the
paths to leave out, and the paths.
"""

import hashlib
import importlib.util
import json
import os
import py_compile
import re
import sys
from typing import Any, Dict


def _is_compiled(path: str, digests: Dict[str, str]) -> bool:
    if path not in digests or not os.path.isfile(importlib.util.cache_from_source(path)):
        return False
    with open(path, "rb") as source:
        return hashlib.sha256(source.read()).hexdigest() == digests[path]


def main() -> None:
    with open(sys.argv[1]) as file:
        digests = json.load(file)
    modes = getattr(py_compile, "PycInvalidationMode", None)  # Python 3.6 can only check by time.
    options: Dict[str, Any] = {"invalidation_mode": modes.CHECKED_HASH} if modes else {}
    compile("pass", "", "exec")  # The first call sets the compiler up, which no child should repeat.
    for path in filter(os.path.isfile, sys.argv[3:]):
        if (sys.argv[2] and re.search(sys.argv[2], path)) or _is_compiled(path, digests):
            continue
        # Bytecode shows which strings its process had seen, and so would show which files were reused.
        if not os.fork():
            try:
                py_compile.compile(path, doraise=True, **options)
            finally:
                os._exit(0)  # Test data often holds errors.
        os.wait()


if __name__ == "__main__":
    main()
