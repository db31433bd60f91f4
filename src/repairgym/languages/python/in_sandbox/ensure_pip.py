"""Stands in for `python -m ensurepip`, which `python -m venv` calls: it copies the image's own pip.

The wheels that come with the interpreter hold later releases of other projects, so no image has them.
"""

import shutil
import sys
import sysconfig
from pathlib import Path

if __name__ == "__main__" and sys.prefix != sys.base_prefix:
    installed = Path(sysconfig.get_path("stdlib"), "site-packages")
    for folder in (*installed.glob("pip"), *installed.glob("pip-*.dist-info")):
        copy = Path(sysconfig.get_path("purelib"), folder.name)
        if not copy.exists():
            shutil.copytree(str(folder), str(copy), symlinks=True)
    for name in ("pip", "pip3"):
        launcher = Path(sysconfig.get_path("scripts"), name)
        launcher.write_text('#!/bin/sh\nexec "$(dirname "$0")/python" -m pip "$@"\n')
        launcher.chmod(0o755)
