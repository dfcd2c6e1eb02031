"""The bias that a doubly robust answer keeps where both the proxy and the weights miss the same part of a mechanism.

A flexible proxy misses about twice as much variance as it overfits, and cross-fitting shows the latter. What it misses
is taken to be confounded as strongly as what it found (the proportional selection of Oster, 2019). That is too rough
to correct an answer by, so it widens the interval. A regression, or a randomised treatment, adds next to nothing.
"""

from dataclasses import replace

import torch
from torch import Tensor

from fedcm_lightning.estimands.formula import Step
from fedcm_lightning.estimators.correction import Correction, Slopes
from fedcm_lightning.estimators.interventions import prediction
from fedcm_lightning.estimators.riesz import COVARIATE, SLOPE, SURFACE
from fedcm_lightning.models.hazards import SurvivalVariable
from fedcm_lightning.models.structure import input_width
from fedcm_lightning.models.variables import Variables

MISSED_PER_OVERFIT = 2.0


def remainder_sums(correction: Correction, slopes: Slopes, index: int) -> tuple[Tensor, Tensor]:
    """For one step: how far adjusting by its proxy moves the totals, `(sites, results)`; and, `(sites, 4)`, the sums of
    what it explains within the arms, of what it overfits, and of its errors' variances and their squares."""
    step, parts = correction.formula.steps[index], []
    arms = torch.tensor([each not in (SLOPE, COVARIATE, SURFACE) for each in correction.terms[step.column].ridges])
    for block, residuals in zip(correction.blocks, correction.residuals[index], strict=True):
        main = replace(block, copies=slice(1), _generators={})
        own, whole = (each.generator(step.conditional) for each in (block, main))
        unseen, seen = (prediction(each.variable, each.params(block.features)).double() for each in (own, whole))
        exposure, terms, gain = residuals.exposure.double(), residuals.terms[:, :, arms].double(), seen - unseen
        weights, variances = exposure.unsqueeze(3), residuals.variances.double().expand_as(gain)
        gain = gain - (weights * gain).sum(-1, keepdim=True) / weights.sum(-1, keepdim=True).clamp(min=1e-9)
        sums = (weights * unseen**2, gain * (2 * residuals.errors - weights * gain), variances, variances**2)
        parts.append(
            (
                torch.einsum("sfar,sfjr,sfbr->sjab", terms, exposure, terms),
                torch.einsum("sfar,sfjcr->sjac", terms, weights * unseen),
                torch.stack([each.flatten(1).sum(1) for each in sums], 1),
            )
        )
    gram, across, totals = (correction.by_site(correction.blocks, each) for each in zip(*parts, strict=True))
    by_arm = torch.linalg.solve(gram + 1e-6 * torch.eye(gram.shape[-1]), across)
    totals[:, 0] -= (by_arm * across).sum((1, 2, 3))
    along_arms = slopes.steps[index][:, :, arms].unflatten(3, (by_arm.shape[3], -1))
    # An arm that a site lacks, or that it may not tell of, says nothing about confounding there.
    lacking = (gram.diagonal(dim1=2, dim2=3) == 0)[..., None, None] & (along_arms != 0)
    moved = slopes.stretches[index] - torch.einsum("sjac,sjacq->sjq", by_arm, along_arms)
    return moved.where(~lacking.any(3).any(2), 0.0).sum(1), totals


def remainder(step: Step, variables: Variables, moved: Tensor, totals: Tensor) -> Tensor:
    """The likely bias of the totals. Overfitting by slopes doesn't count, since the correction has those too."""
    explained, overfit, variances, squares = totals
    variable = variables[step.column]
    outputs = variable.head.intervals * variable.head.causes if isinstance(variable, SurvivalVariable) else 1
    slopes = 2 * (1 + input_width(variables, step.conditional.inputs)) * max(outputs, variable.levels)
    noise = squares / variances.clamp(min=1e-300)
    missed = MISSED_PER_OVERFIT * (overfit - 2 * slopes * noise).clamp(min=0)
    return moved * missed / (missed + explained.clamp(min=1e-300))
