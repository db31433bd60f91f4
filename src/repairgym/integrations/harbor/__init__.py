"""Adapters for Harbor: `export` writes its task folders, and `RepairGymEnvironment` runs its trials.

Only that class needs Harbor, so it is loaded at first use.
"""

from typing import TYPE_CHECKING

from repairgym.errors import SetupError

if TYPE_CHECKING:
    from repairgym.integrations.harbor.environment import RepairGymEnvironment as RepairGymEnvironment


def __getattr__(name: str) -> object:
    if name != "RepairGymEnvironment":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        from repairgym.integrations.harbor.environment import RepairGymEnvironment
    except ImportError as error:
        raise SetupError(
            f"RepairGymEnvironment needs Harbor 0.26 or later ({error}). "
            "Install `repairgym[harbor]` on Python 3.12 or later."
        ) from error
    return RepairGymEnvironment
