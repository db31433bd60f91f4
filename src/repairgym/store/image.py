"""An image: content-addressed layers and the environment to run them in."""

from functools import cached_property

from pydantic import BaseModel, ConfigDict

from repairgym.files import content_key
from repairgym.task import OUR_IMAGES


class Layer(BaseModel):
    model_config = ConfigDict(frozen=True)

    role: str
    """Such as `system`, `published`, `guest`, `dependencies` or `snapshot`; see docs/reference/images.md."""
    digest: str
    """SHA-256 of the layer's tar file, which is also its id in Docker."""


class Image(BaseModel):
    """What a backend runs."""

    model_config = ConfigDict(frozen=True)

    architecture: str
    layers: tuple[Layer, ...]
    """Lowest first."""
    env: tuple[tuple[str, str], ...]

    @cached_property
    def id(self) -> str:
        return content_key(self.architecture, [layer.digest for layer in self.layers], self.env)

    @property
    def repository_layers(self) -> tuple[Layer, ...]:
        """The highest layer with files, and beneath a variant the two that it shares with others."""
        layers = tuple(layer for layer in self.layers if layer.role != "cover")
        return layers[-3:] if layers[-1].role == "variant" else layers[-1:]

    @property
    def tag(self) -> str:
        """The image's name, in the store and in Docker."""
        return f"{OUR_IMAGES}:{self.id[:24]}"
