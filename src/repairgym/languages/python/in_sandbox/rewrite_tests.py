"""Run at build time: stores tests and plugins with their asserts rewritten, as pytest itself would.

None of them is imported. Each file ends with its source's hash, which the driver checks.
"""

import importlib.util
import sys
import sysconfig
import warnings
from pathlib import Path

MOST_SOURCE_BYTES = 2 << 20
"""Rewriting takes seconds a megabyte, and a large project's tasks each run few of its tests."""


def main() -> None:
    from _pytest.assertion import rewrite

    if Path.cwd() in Path(rewrite.__file__).parents:  # The agent may change how asserts are rewritten.
        return
    # A file that earns a warning is left for the real run, which must see it.
    warnings.simplefilter("error")
    packages = Path(sysconfig.get_path("purelib"))
    patterns = ("conftest.py", "test_*.py", "*_test.py")
    sources = [*packages.glob("pytest_*/*.py"), *(x for name in patterns for x in Path.cwd().rglob(name))]
    room = MOST_SOURCE_BYTES
    for source in sorted((x for x in sources if x.is_file()), key=lambda x: (x.stat().st_size, x)):
        room -= source.stat().st_size
        if room < 0:
            return
        try:
            status, code = rewrite._rewrite_test(source, None)  # type: ignore[arg-type]
        except (SyntaxError, ValueError, Warning):
            continue
        target = source.parent / "__pycache__" / (source.stem + rewrite.PYC_TAIL)
        target.parent.mkdir(exist_ok=True)
        with target.open("wb") as file:
            rewrite._write_pyc_fp(file, status, code)
            file.write(importlib.util.source_hash(source.read_bytes()))


if __name__ == "__main__":
    del sys.path[0]
    main()
