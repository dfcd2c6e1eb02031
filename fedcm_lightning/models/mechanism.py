"""The seam for mechanisms. Each member is one file in `mechanisms`."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from fedcm_lightning.config.settings import Model
from fedcm_lightning.models.heads import Head
from fedcm_lightning.models.layers import Network

MECHANISMS: dict[str, type["Mechanism"]] = {}  # by the name that `model.mechanisms` takes


@dataclass(frozen=True)
class Mechanism(ABC):
    """How a column follows from its inputs: a network, and the head that is its likelihood and its sampler.

    Columns whose mechanisms are equal are stacked and trained as one tensor.
    """

    name: ClassVar[str]
    pads: ClassVar[bool] = False  # whether its networks can take zeros after their inputs, to stack with wider ones
    looks_up: ClassVar[bool] = False  # whether they can read `Lookups`
    grows: ClassVar[bool] = False  # whether they start from terms that were grown and solved

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            MECHANISMS[cls.name] = cls

    @classmethod
    @abstractmethod
    def of(cls, column: str, settings: Model) -> "Mechanism": ...

    @abstractmethod
    def network(self, inputs: int, outputs: int, confounded: bool = False) -> Network:
        """An untrained network for one member. A `confounded` column has outputs for each class of its latents."""

    def head(self, usual: Head) -> Head:
        """Given the usual head of the column's type."""
        return usual

    def is_tuned(self, saturated: bool) -> bool:
        """Whether its flexibility is worth choosing. `saturated` inputs have a term for each of their combinations."""
        return True
