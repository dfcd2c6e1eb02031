"""What each proxy leaves unexplained in the real rows."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedcm_lightning.config.randomness import seeded
from fedcm_lightning.diagnostics.subsample import Subsample
from fedcm_lightning.federation.sites import Sites
from fedcm_lightning.models.basis import CLIP, curves, indicators, terms
from fedcm_lightning.models.generator import Generator
from fedcm_lightning.models.hazards import SurvivalVariable
from fedcm_lightning.models.heads import NOISE_WIDTH
from fedcm_lightning.models.variables import DiscreteVariable, Features

DRAWS = 8
GROUPS, INPUT_GROUPS = 6, 12
MOST_TERMS, MOST_CURVES = 48, 32
LEAST_VARIANCE = 0.02  # so that one row of a rare level is no evidence


@dataclass(frozen=True)
class Residuals:
    """Bounded scores whose mean is zero, whatever the inputs, where the proxy is right.

    A discrete column has one for each group of levels. A numeric one has two, for its location and its spread, from
    its rank among the proxy's draws: those don't mind heavy tails, ties or a spread that varies. A time to an event
    has its martingale residual.
    """

    column: str
    inputs: tuple[str, ...]
    scores: Tensor  # (sites, scores, rows)
    variances: Tensor  # of the scores, under the proxy
    design: Tensor  # (sites, terms, rows): a constant, the prediction and the inputs, then curves
    plain: int  # the terms before the curves
    unit: Tensor  # (sites,): a score's standard deviation, in those of the column


def residuals(sites: Sites) -> tuple[Subsample, dict[str, Residuals]]:
    """Those of each column, in causal order."""

    def compute() -> tuple[Subsample, dict[str, Residuals]]:
        with seeded(sites.settings.seed, "residuals"):
            return (subsample := Subsample.of(sites)), _residuals(subsample)

    return sites.cached("residuals", None, compute)


def _residuals(subsample: Subsample) -> dict[str, Residuals]:
    features = Features(subsample.variables, subsample.rows.codes(subsample.variables))
    inputs = {
        name: terms(variable, subsample.rows[name], INPUT_GROUPS) for name, variable in subsample.variables.items()
    }
    found = {}
    for key, proxy in subsample.proxies.items():
        present = subsample.recording((key.column, *key.inputs))
        scores, variances, prediction, unit = scores_of(subsample, proxy, features)
        plain = torch.cat([present, *[prediction] * bool(key.inputs), *(inputs[name] for name in key.inputs)], 1)
        plain = plain[:, :MOST_TERMS]
        bends = curves(
            [subsample.variables[n] for n in key.inputs], [subsample.rows[n] for n in key.inputs], MOST_CURVES
        )
        design = subsample.common(torch.cat([plain, *bends], 1) * present)
        found[key.column] = Residuals(key.column, key.inputs, scores * present, variances, design, plain.shape[1], unit)
    return found


def scores_of(subsample: Subsample, proxy: Generator, features: Features) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The scores, their variances, the proxy's prediction and the unit."""
    variable, name, rows = proxy.variable, proxy.column, len(subsample.rows)
    params = proxy.params(features).expand(-1, -1, -1, rows)
    if isinstance(variable, DiscreteVariable):
        groups = indicators(variable, GROUPS)
        chances = groups @ variable.head.log_probabilities(params)[:, 0].exp()
        variances = (chances * (1 - chances)).clamp(min=LEAST_VARIANCE)
        return groups @ features.codes[name][:, 0] - chances, variances, chances, torch.ones(len(chances))
    if isinstance(variable, SurvivalVariable):
        events, exposure, _ = variable.head.observed(features.codes[name])
        expected = (exposure * (1 - variable.head.log_hazards(params)[0][..., 0, :].exp())).sum(2)
        level = params[:, 0, 1:2].clamp(-CLIP, CLIP)
        return events.sum((2, 3)) - expected, expected.clamp(min=LEAST_VARIANCE), level, torch.ones(len(level))
    drawn = variable.value(variable.head.draw(params, proxy.log_scale, torch.rand(DRAWS, NOISE_WIDTH, rows)))
    gaps = subsample.rounded(name, subsample.rows[name]) - subsample.rounded(name, drawn)
    above, ties = (gaps > 0).sum(1, keepdim=True), (gaps == 0).sum(1, keepdim=True)
    rank = above + (torch.rand(rows) * (ties + 1)).long()
    centred = torch.linspace(-1, 1, DRAWS + 1)
    table = torch.stack([centred, centred.square()], 1)
    scores = ((table - table.mean(0)) / table.std(0, correction=0))[rank[:, 0]].mT
    return scores, torch.ones_like(scores), params[:, 0, :1].clamp(-CLIP, CLIP), proxy.log_scale.exp()[:, 0, 0, 0]
