"""A generalised linear model. It serves the many covariates of a wide table, on which no effect rests."""

from dataclasses import dataclass

from torch import Tensor

from fedcm_lightning.config.settings import Model
from fedcm_lightning.models import prior
from fedcm_lightning.models.heads import Head
from fedcm_lightning.models.layers import Evidence, Network, Penalty, apply_weight, zeros
from fedcm_lightning.models.mechanism import Mechanism


@dataclass(frozen=True)
class Linear(Mechanism):
    name = "linear"
    pads = True

    @classmethod
    def of(cls, column: str, settings: Model) -> "Linear":
        return cls()

    def network(self, inputs: int, outputs: int, confounded: bool = False) -> Network:
        return Regression(inputs, outputs)

    def is_tuned(self, saturated: bool) -> bool:
        return False


class Regression(Network):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(outputs)
        self.linear = zeros(outputs, inputs)

    def unbiased(self, x: Tensor) -> Tensor:
        return apply_weight(self.linear, x)

    def penalties(self, head: Head, evidence: Evidence) -> list[Penalty]:
        return [prior.on_plain_slopes(self.linear, self.log_scale, head, evidence)]

    def drop_padding(self, inputs: int, curves: int) -> None:
        self.linear.data = self.linear.data[..., :inputs]
