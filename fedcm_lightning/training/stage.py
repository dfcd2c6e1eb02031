"""A stage of training: a pair, its batches, and what the sites average of it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from fedcm_lightning.config.randomness import seeded
from fedcm_lightning.config.settings import Stopping
from fedcm_lightning.models.pair import Pair, Round

Batches = Callable[[int], Iterable[Any]]


@dataclass
class Stage:
    """A pair on its schedule. `shared` has, for each part that is averaged, its `(conditionals, sites)` rows."""

    name: str
    pair: Pair
    batches: Batches = lambda round_: ()
    shared: dict[Pair, Tensor] = field(default_factory=dict)
    stopping: Stopping | None = None
    validates: bool = False
    after_restoring: Callable[[], None] = lambda: None
    held: Sequence[int] | slice = field(default_factory=lambda: slice(None))  # this process's sites, among all
    taking_part: Callable[[Tensor, int], Tensor] = lambda rows, round_: rows  # the `rows` that count in a round
    named: Sequence[str] = ()  # all the sites, if each one's own loss may be told

    @property
    def answered(self) -> Sequence[int] | slice:
        """The sites of the last round's losses and updates. At a coordinator, they are those that replied."""
        return self.pair.received[1] if hasattr(self.pair, "received") else self.held  # type: ignore[index, return-value]

    def weights(self) -> dict[str, Tensor]:
        """The shared tensors, named by the number of their part and their path in it."""
        named = (
            (f"{index}.{path}", each)
            for index, part in enumerate(self.shared)
            for path, each in part.shared_tensors().items()
        )
        return {name: each for name, each in named if each.numel()}

    def update(self, optimizers: Sequence[Optimizer]) -> dict[str, Tensor]:
        """All that a site sends after a round, as `(conditionals, sites, ...)` views that can be written back to.

        The optimiser's moments travel with the weights. Left at home, they make each site rescale its steps in its own
        way, and the average then settles away from the pooled fit.
        """
        found: dict[str, Tensor] = {}
        for name, weight in self.weights().items():
            states = (state for each in optimizers for state in each.state.get(weight, {}).items())
            moments = {
                f"{name}/{key}": each for key, each in states if torch.is_tensor(each) and each.shape == weight.shape
            }
            found |= {name: weight.detach(), **moments}
        return {name: each.unflatten(0, (len(self.rows(name)), -1)) for name, each in found.items()}

    def rows(self, name: str) -> Tensor:
        """Those that weigh the sites in the average of one tensor of the `update`."""
        return [*self.shared.values()][int(name.partition(".")[0])]

    def round(self, number: int, seed: int) -> Round:
        """Each round has its own seed, so resuming is exact, and a site steps alike wherever it runs."""

        def batches() -> Iterator[Any]:
            with seeded(seed, self.name, number):
                yield from self.batches(number)

        return Round(number, batches())
