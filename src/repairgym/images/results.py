"""What became of one task's image."""

from dataclasses import dataclass
from typing import Self

from repairgym.errors import RepairGymError


@dataclass(frozen=True)
class ImageResult:
    """What `on_result` gets in `build`, `pull_images` and `convert_tasks`."""

    instance_id: str
    """For an image that is pulled by its name, that name."""
    image: str | None = None
    error: str | None = None

    @classmethod
    def of(cls, instance_id: str, ended: str | RepairGymError | None) -> Self:
        if isinstance(ended, RepairGymError):
            return cls(instance_id, error=str(ended))
        return cls(instance_id, ended)
