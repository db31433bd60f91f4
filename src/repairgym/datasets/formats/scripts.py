"""Writing an `eval_script` in SWE-bench's form for a set that has only a test command."""

import shlex
from collections.abc import Sequence

from repairgym.files import content_key

START, END = ">>>>> Start Test Output", ">>>>> End Test Output"
CONDA = "if [ -f /opt/miniconda3/bin/activate ]; then source /opt/miniconda3/bin/activate testbed; fi"
"""Enters the environment of an image that is laid out like SWE-bench's."""


def eval_script(commands: Sequence[str], *, folder: str, setup: Sequence[str] = ()) -> str:
    """The commands stop at the first that fails, and the end marker is printed even so."""
    lines = [
        "#!/bin/bash",
        "set -xo pipefail",
        f"cd {shlex.quote(folder)}",
        *setup,
        f": '{START}'",
        "(",
        "set -e +uo pipefail",
        *commands,
        ")",
        f": '{END}'",
    ]
    return "\n".join(lines) + "\n"


def applying(patch: str) -> str:
    """A command that applies the patch, whose text the shell leaves alone."""
    end = f"EOF_{content_key(patch)[:16]}"
    text = patch.removesuffix("\n")
    return f"git apply -v --whitespace=nowarn - <<'{end}'\n{text}\n{end}"
