"""Each site's real rows beside rows that its model generates."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedcm_lightning.diagnostics.metrics import TotalVariation, Wasserstein
from fedcm_lightning.diagnostics.subsample import MOST_ROWS, Subsample
from fedcm_lightning.models.basis import level_groups
from fedcm_lightning.models.variables import DiscreteVariable
from fedcm_lightning.tables import Numeric

GENERATED_PER_REAL = 4
BLUR = 0.3  # standard deviations: readings that heap on round numbers are no misfit


@dataclass(frozen=True)
class Comparison:
    """One column's encoded values as they would be read, noise included. Each is `(sites, rows)`, NaN-padded."""

    real: Tensor
    generated: Tensor
    weights: Tensor  # of the real values
    observed: Tensor  # (sites,): the real values that are no draws
    variable: DiscreteVariable | None

    def distances(self) -> Tensor:
        """For each site, the total variation distance of levels, or the Wasserstein distance of numbers."""
        metric = Wasserstein() if self.variable is None else TotalVariation(self.variable.levels)
        metric.update(self.real, self.generated, self.weights)
        return metric.compute().view(-1)  # torchmetrics squeezes a single site

    def binned(self, bins: int) -> tuple[Tensor, Tensor]:
        """The bin of each real and generated value: groups of levels, or the generated values' quantiles."""
        real, generated = self.real.nan_to_num(), self.generated
        if self.variable is None:
            real, generated = (each + BLUR * torch.randn(each.shape[-1]) for each in (real, generated))
            edges = generated.quantile(torch.arange(1, bins) / bins, -1).T.contiguous()
            real, generated = torch.searchsorted(edges, real), torch.searchsorted(edges, generated)
        else:
            groups = level_groups(self.variable, bins)
            real, generated = groups[real.long()], groups[generated.long()]
        return torch.where(self.real.isnan(), torch.nan, real), generated.float()


@torch.no_grad()
def compare(subsample: Subsample) -> dict[str, Comparison]:
    """Draws from the global random state."""
    size, comparisons = min(MOST_ROWS, GENERATED_PER_REAL * len(subsample.rows)), {}
    codes = subsample.dcm.sample({}, size).codes
    for name, variable in subsample.variables.items():
        if variable.column.kind == "survival":  # its histogram would tell event times
            continue
        seen, present = subsample.seen[name], subsample.recording([name]) > 0
        real = torch.where(seen.isnan(), _as_read(subsample, name, subsample.rows[name]), subsample.rounded(name, seen))
        comparisons[name] = Comparison(
            torch.where(present, real, torch.nan)[:, 0],
            _as_read(subsample, name, variable.value(codes[name]))[:, 0].contiguous(),
            subsample.weights[:, 0],
            (present & ~seen.isnan()).sum((1, 2)),
            variable if isinstance(variable, DiscreteVariable) else None,
        )
    return comparisons


def _as_read(subsample: Subsample, name: str, values: Tensor) -> Tensor:
    column, noise = subsample.agreement.schema[name], subsample.agreement.noise.get(name)
    if noise and isinstance(column, Numeric):
        return values + noise**0.5 / column.std * torch.randn(values.shape[-1])
    return subsample.rounded(name, values)
