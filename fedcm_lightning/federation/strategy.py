"""The seam for federated optimisation. Each member is one file in `strategies`."""

from collections.abc import Mapping
from typing import ClassVar

from torch import Tensor

from fedcm_lightning.config import settings

STRATEGIES: dict[str, type["Strategy"]] = {}  # by the name that `federation.algorithm` takes


class Strategy:
    """What a site adds to its objective, and how the sites' updates become one. As it stands, it is FedAvg.

    The sites and the coordinator each have an instance, over their own `weights`: the shared tensors, by name.
    """

    name: ClassVar[str]

    def __init_subclass__(cls) -> None:
        STRATEGIES[cls.name] = cls

    def __init__(self, weights: Mapping[str, Tensor], settings: settings.Federation) -> None:
        self.weights, self.settings = weights, settings
        self.state: dict[str, Tensor] = {}  # the coordinator's, which its checkpoints keep

    def start_round(self) -> None:
        """Called everywhere, while `weights` hold the last aggregate."""

    def regularise(self) -> None:
        """Called at the sites before each step, to add to the gradients of `weights`."""

    def aggregate(self, name: str, updates: Tensor, rows: Tensor) -> Tensor:
        """One of `weights`, or of their optimiser's moments, from `updates` `(conditionals, sites, ...)`.

        `rows`, `(conditionals, sites)`, is zero for a site that took no part.
        """
        return weighted(updates, rows / rows.sum(1, keepdim=True))


def weighted(updates: Tensor, shares: Tensor) -> Tensor:
    """The sum over the sites, which keeps their axis."""
    total = shares.unsqueeze(1) @ updates.reshape(*shares.shape, updates[0, 0].numel())
    return total.view(len(updates), 1, *updates.shape[2:])
