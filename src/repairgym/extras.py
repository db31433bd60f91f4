"""Optional dependencies, and the command that installs each."""

import importlib.util
import shlex
import sys

from repairgym.errors import SetupError

_TRAIN = ("torch", "transformers", "accelerate", "peft")
_MODULES = {
    "embedding": ("onnxruntime", "tokenizers"),
    "mini-swe-agent": ("minisweagent",),
    "ray": ("ray",),
    "swebench": ("swebench",),
    "train": _TRAIN,
    "trl": ("trl", "datasets", *_TRAIN),
}


def install_command(extra: str) -> str:
    """It names this interpreter, where pip and uv keep the installed repairgym, wherever that came from.

    A bare `pip` may belong to another environment, and would then look for repairgym on an index.
    """
    python, wanted = shlex.quote(sys.executable), f"'repairgym[{extra}]'"
    if importlib.util.find_spec("pip"):
        return f"{python} -m pip install {wanted}"
    return f"uv pip install {wanted} --python {python}"


def require_extra(extra: str, needed_by: str) -> None:
    if missing := [name for name in _MODULES[extra] if not importlib.util.find_spec(name)]:
        raise SetupError(f"{needed_by} needs {', '.join(missing)}. Run `{install_command(extra)}`.")
