"""Defines the errors that repairgym raises, and the check for a missing extra.

An error's type says whose fault it is and whether to try again. Its message names the thing, the cause and
the next step.
"""

import importlib.util
import re
import shlex
import sys
from collections.abc import Collection

_TRAIN = ("torch", "transformers", "accelerate", "peft")
_MODULES_BY_EXTRA = {
    "embedding": ("onnxruntime", "tokenizers"),
    "mini-swe-agent": ("minisweagent",),
    "ray": ("ray",),
    "swebench": ("swebench",),
    "train": _TRAIN,
    "trl": ("trl", "datasets", *_TRAIN),
    "wandb": ("wandb",),
}
_LOGIN = re.compile(
    r"""(?<=://)(?<!ssh://)[^/\s]*@  # A token may stand alone, but SSH's user is no secret and is needed.
    | (?<=ssh://)[^/\s:]*:[^/\s]*@
    | (?<![^\s'"(])[^/\s:@'"(]+:[^/\s]+@(?=[\w.-]+(?::\d+)?/)  # An image's name has no scheme.
    | (?<=[\w/])\?[\w=&%.-]{0,200}?(?:token|key|secret|password)=[^\s'"]*[^\s'":.]
    | (?<=\.git)\?[^\s'"]*[^\s'":.]""",
    re.IGNORECASE | re.VERBOSE,
)


def without_logins(text: str) -> str:
    """Remove the login from each address in a text."""
    return _LOGIN.sub("", text) if "@" in text or "?" in text else text


class RepairGymError(Exception):
    """Base of every error that repairgym raises on purpose. Reports store its message, so it has no login."""

    retryable = False

    def __init__(self, *args: object) -> None:
        super().__init__(*(without_logins(x) if isinstance(x, str) else x for x in args))


class InputError(RepairGymError):
    """The caller's arguments or files are wrong."""


class SetupError(RepairGymError):
    """This machine lacks something; `repairgym doctor` says what."""


class BuildError(RepairGymError):
    """A task's image could not be built."""


class SourceUnavailable(BuildError):
    """A git repository or a release could not be read, perhaps only for now."""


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
    """Combine a batch's errors into one. It is an `InputError` only if they all are."""
    kind = InputError if all(isinstance(error, InputError) for error in errors) else BuildError
    return kind("\n\n".join([summary, *map(str, errors)]))


def install_command(extra: str) -> str:
    """Write the command that installs an extra into this interpreter, keeping the installed repairgym.

    A bare `pip` may belong to another environment, and would then look for repairgym on an index.
    """
    python, wanted = shlex.quote(sys.executable), f"'repairgym[{extra}]'"
    if importlib.util.find_spec("pip"):
        return f"{python} -m pip install {wanted}"
    return f"uv pip install {wanted} --python {python}"


def require_extra(extra: str, needed_by: str) -> None:
    if missing := [name for name in _MODULES_BY_EXTRA[extra] if not importlib.util.find_spec(name)]:
        raise SetupError(f"{needed_by} needs {', '.join(missing)}. Run `{install_command(extra)}`.")
