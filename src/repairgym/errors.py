"""An error's type says whose fault it is and whether to try again.

Each message names the thing, the cause and the next step.
"""


class RepairGymError(Exception):
    """Base of every error that repairgym raises on purpose."""

    retryable = False


class InputError(RepairGymError):
    """The caller's arguments or files are wrong."""


class SetupError(RepairGymError):
    """This machine lacks something; `repairgym doctor` says what."""


class BuildError(RepairGymError):
    """A task's image could not be built."""


class PatchError(RepairGymError):
    """A patch does not apply. Grading turns this into the verdict `patch_failed`."""


class SandboxError(RepairGymError):
    """A sandbox failed through no fault of the agent. There is no reward; try again."""

    retryable = True


class PolicyError(RepairGymError):
    """The model or its server failed. There is no reward; try again."""

    retryable = True
