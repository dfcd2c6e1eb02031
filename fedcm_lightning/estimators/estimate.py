"""What every estimator gives."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from scipy.special import stdtrit
from torch import Tensor

from fedcm_lightning.errors import SMALLEST_COUNT, QueryError
from fedcm_lightning.federation.base import Federation
from fedcm_lightning.gate.statistic import BySite
from fedcm_lightning.models.structure import hidden_columns
from fedcm_lightning.training.copies import Copies


@dataclass(frozen=True)
class Estimate:
    """A measure's results, with their variances and the degrees of freedom of those; NaN where there are none."""

    results: Tensor
    variances: Tensor
    freedom: Tensor
    means: Tensor  # (worlds, 1 or times), in the user's units
    method: str
    mass: float = 0.0  # the weight of the rows that it is for
    corrections: Tensor | None = None
    sites: dict[str, "Estimate"] = field(default_factory=dict)  # borrowing from the others as far as they agree
    evidence: dict[str, "Estimate"] = field(default_factory=dict)  # from the site's own rows alone
    heterogeneity: tuple[float, float] | None = None  # the first result's spread between sites, and its p-value
    influence: dict[str, Any] | None = None  # the arguments of `Influences`
    tilt: Tensor | float = 0.0  # how far the middle of each interval lies above its result, in margins
    # Of the linear measure's results: the sum of the outcomes' squared weights in each, and what one event adds to it.
    leverage: Tensor | None = None
    jumps: Tensor | None = None
    halves: tuple[Tensor, Tensor] | None = None  # the early and the late log hazard ratio, and their variances
    no_events: bool = False  # whether half an event stands in for none

    def quantile(self) -> Tensor:
        return torch.from_numpy(stdtrit(self.freedom.clamp(min=1).cpu().numpy(), 0.975)).to(self.freedom.device)

    def margin(self) -> Tensor:
        """Half the width of each 95% interval."""
        return self.quantile() * self.variances.sqrt()

    def limits(self) -> tuple[Tensor, Tensor]:
        return self.results + (self.tilt - 1) * self.margin(), self.results + (self.tilt + 1) * self.margin()


def copies_of(federation: Federation) -> Copies:
    agreement = federation.agreement
    return Copies.of(agreement, federation.settings, hidden_columns(agreement, federation.variables))


def lines_of(released: BySite, whole: Estimate) -> dict[str, Estimate]:
    """Of the sites that released an `statistics.line`."""
    found = {name: each[..., 0].where(each[..., 1] > 0, torch.nan) for name, each in released.sums.items()}
    return {
        site: replace(whole, results=results, variances=variances, means=means, mass=float(mass), tilt=0.0)
        for site, results, variances, means, mass in zip(released.sites, *found.values(), strict=True)
        if mass > 0
    }


def require_rows(told: Tensor) -> None:
    if not told:
        raise QueryError(f"The question has no support: fewer people than the smallest count meet it. {SMALLEST_COUNT}")
