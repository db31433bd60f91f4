"""Defines the errors that repairgym raises, and the check for a missing extra."""

import importlib.util
import shlex
import sys
from collections.abc import Collection

# An error's type says whose fault it is and whether to try again.
#
# Each message names the thing, the cause and the next step.


class RepairGymError(Exception):
    """Base of every error that repairgym raises on purpose."""

    retryable = False


class InputError(RepairGymError):
    """The caller's arguments or files are wrong."""


class SetupError(RepairGymError):
    """This machine lacks something; `repairgym doctor` says what."""


class BuildError(RepairGymError):
    """A task's image could not be built."""


class UnknownPackage(BuildError):
    """A recipe's toolchain names a package that cannot be had, however often the build is tried."""


class PatchError(RepairGymError):
    """A patch does not apply. Grading turns this into the verdict `patch_failed`."""


class SandboxError(RepairGymError):
    """A sandbox failed through no fault of the agent. There is no reward; try again."""

    retryable = True


class PolicyError(RepairGymError):
    """The model or its server failed. There is no reward; try again."""

    retryable = True


def joined(summary: str, errors: Collection[RepairGymError]) -> RepairGymError:
    """One error for a batch that went on past these. It is the caller's fault only if they all are."""
    kind = InputError if all(isinstance(error, InputError) for error in errors) else BuildError
    return kind("\n\n".join([summary, *map(str, errors)]))


# Optional dependencies, and the command that installs each.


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
