"""An error's type says whose fault it is and whether to try again.

Each message names the thing, the cause and the next step.
"""

from collections.abc import Collection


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
