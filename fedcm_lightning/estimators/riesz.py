"""The correction of one step of a formula: a weighted regression of its cross-fitted residuals.

The terms tell the treatments' arms apart, and the weights undo the treatment's and censoring's dependence on the past.
So the corrected mean is right if either the step's proxy or the weights are. The same regression gives each row's
influence (the Riesz representer of Chernozhukov, Newey and Singh, 2022). A term for each site is solved at that site.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, pad

from fedcm_lightning.estimands.estimand import Estimand, all_met
from fedcm_lightning.estimands.formula import Formula, Step
from fedcm_lightning.estimators.batches import GAP, Block
from fedcm_lightning.estimators.interventions import Particles, Worlds, prediction
from fedcm_lightning.federation.sites import Sites
from fedcm_lightning.graph.lags import lagged
from fedcm_lightning.models.hazards import SurvivalVariable, within
from fedcm_lightning.models.heads import constant
from fedcm_lightning.models.layers import concatenate, outer
from fedcm_lightning.models.structure import Conditional, bent, cosines, restarted
from fedcm_lightning.models.variables import DiscreteVariable, Features, Variable, Variables
from fedcm_lightning.tables.representation import sources
from fedcm_lightning.tables.types.period import FIRST, period_of
from fedcm_lightning.tables.types.scores import Score
from fedcm_lightning.training.trained import Trained

MOST_CELLS, MOST_ARMS, MOST_COVARIATES = 32, 64, 96
FEWEST_DOSES = 9  # ordered levels, from which a treatment is taken for a dose
DOSE_TERMS = 8
MOST_SPANS, MOST_TIMED = 12, 128  # of periods that are corrected apart; and of those times the arms
CLIP = 4.0
LEAST_UNCENSORED = 0.05


class Ridge(NamedTuple):
    """The prior of some terms' coefficients, as if so many rows, and such a share of the rows, had said zero."""

    rows: float
    share: float = 0.0


FREE, ARM, SLOPE, COVARIATE = Ridge(1e-4), Ridge(1.0), Ridge(2.0, 0.005), Ridge(10.0, 0.25)


class Residuals(NamedTuple):
    """A block's part of the regression. Survival has a regression for each interval, and other columns one."""

    terms: Tensor  # (sites, folds, terms, rows)
    weights: Tensor  # (sites, folds, intervals, rows)
    exposure: Tensor  # (sites, folds, intervals, rows)
    errors: Tensor  # (sites, folds, intervals, channels, rows)
    variances: Tensor  # of the errors, by the proxy


def step_covariates(step: Step, formula: Formula, estimand: Estimand, variables: Variables) -> list[str]:
    """Those that its correction reads. A survival time has none: an interval's few events would show in such sums."""
    inputs = () if isinstance(variables[step.column], SurvivalVariable) else step.conditional.inputs
    # See `structure.conditional`. Another population's answer rests on the slopes along the scores, which count there.
    plain = (
        name for name in inputs if estimand.population is not None or not isinstance(variables[name].column, Score)
    )
    return [name for name in plain if name in formula.sources and name not in estimand.treatments]


def telling(sites: Sites, name: str) -> Tensor | None:
    """Whether no level of a covariate sets a few people apart, at each site, `(sites, 1, 1)`. None if so at all."""
    rows, variable = sites.trained.rows, sites.trained.dcm.variables[name]
    if sites.gate.pools or sites.gate.smallest_count == 1:
        return None
    shown = variable.code(rows[name])[:, 0, :MOST_COVARIATES] if variable.levels else rows[name]
    return sites.telling(shown, rows.unweighted().weights).all(1, keepdim=True)


class Terms:
    """The regression's terms and weights, for real rows and for particles alike."""

    def __init__(self, step: Step, formula: Formula, estimand: Estimand, sites: Sites) -> None:
        trained = sites.trained
        self.step, self.estimand, self.variables, self.agreement = (
            step,
            estimand,
            trained.dcm.variables,
            trained.agreement,
        )
        inputs, self.variable = step.conditional.inputs, self.variables[step.column]
        self.arms = [name for name in estimand.treatments if name in inputs]
        self.subgroup = [each for each in estimand.given if each.column in inputs and each.column not in self.arms]
        self.mediators = [name for name in inputs if name not in formula.sources and name not in self.arms]
        self.covariates = step_covariates(step, formula, estimand, self.variables)
        # A treatment's causes that this step doesn't read are instruments, and weights by them would only add noise.
        schema = trained.agreement.schema
        read = {*sources(schema, inputs)}
        treated = (formula.propensities[name] for name in step.sets if name in formula.propensities)
        self.propensities = [
            each for each in treated if not each.inputs or not read.isdisjoint(sources(schema, each.inputs))
        ]
        followed = {*estimand.treatments, *(each.column for each in formula.steps)}
        self.scored = [each for each in self.propensities if each.inputs and followed.isdisjoint(each.inputs)]
        # A grown propensity is sharp enough for its weights alone, and a slope along it would run on where an arm ends.
        grown = [each for each in self.scored if _is_grown(trained, each) and has_arms(self.variables[each.column])]
        self.scored = [each for each in self.scored if each not in grown and estimand.population is None]
        self.telling = {name: telling(sites, name) for name in self.covariates}
        self.is_grown = bool(formula.through) or _is_grown(trained, step.conditional)
        self.marked = [name for name in estimand.marked if name in inputs]
        self.cuts = formula.cuts.get(step.column, ())
        self.by_arm = estimand.population is not None or not self.agreement.site_level.isdisjoint(self.arms)
        self.period = period_of(schema)
        self.most_arms, self.covariate_ridge = 2, COVARIATE  # that covariates are crossed with; and their prior
        if estimand.periods:
            self._over_time(sites)
        self.audits = not trained.copies.folds  # such proxies may have no curves of their own
        self.ridges: list[Ridge] = []
        self.cells = slice(0)  # the terms that say which arm and subgroup a row is in
        self._scores: dict[int, list[Tensor]] = {}

    def _over_time(self, sites: Sites) -> None:
        """Weights that ran over a whole history would rest on the few who kept to a plan. So the terms themselves carry
        the rows to the states that the plan leads to: the last two doses, crossed with all else that the step reads.
        """
        inputs = self.step.conditional.inputs
        self.arms += [each for name in self.estimand.treatments if (each := lagged(name, 1)) in inputs]
        self.covariates = [name for name in inputs if name not in self.arms]
        self.telling = {name: telling(sites, name) for name in self.covariates}
        self.mediators, self.scored, self.is_grown = [], [], False
        self.by_arm, self.most_arms, self.covariate_ridge = True, 9, Ridge(2.0, 0.001)

    @torch.no_grad()
    def __call__(self, particles: Particles, features: Features, predicted: Tensor) -> Tensor:
        """`(sites, folds, terms, particles)`. The first is the constant."""
        one, variables = torch.ones(1, 1, 1, 1), self.variables
        doses = [name for name in self.arms if not has_arms(variables[name])]
        arms = reduce(outer, (features.codes[name] for name in self.arms if name not in doses), one)
        cells, slopes = arms, [one[:, :, :0] if self.is_grown and not doses else _summary(self.variable, predicted)]
        slopes += map(particles.wide, self._propensity_scores(particles))
        if ranges := [each for each in self.subgroup if not each.reach]:
            inside = all_met(ranges, variables, features.codes).unsqueeze(2)
            cells = outer(cells, torch.cat([inside, 1 - inside], 2))
        for each in (each for each in self.subgroup if each.reach):
            slopes.append(_quadratic(features[each.column][:, :, :1] - sum(each.values) / len(each.values)))
        for name in self.mediators:
            if 0 < variables[name].levels * cells.shape[2] <= MOST_CELLS and variables[name].levels < FEWEST_DOSES:
                cells = outer(cells, features.codes[name])
            elif variables[name].dense_width:
                own = features[name][:, :, : variables[name].dense_width]
                slopes += [_quadratic(own[:, :, :1]), own[:, :, 1:]]
            else:
                slopes.append(features[name][:, :, :MOST_CELLS])
        gaps = [particles.wide(particles.block.values[GAP + name]).unsqueeze(2) for name in self.marked]
        if gaps:
            cells = concatenate([cells, *(outer(arms, torch.cat([each, 1 - each], 2)) for each in gaps)])
        if self.period:
            cells = concatenate([cells, outer(cells, self._spans(features, MOST_TIMED // cells.shape[2]))])
        parts, slope = [(one, FREE), (cells, ARM)], concatenate(slopes)
        self.cells = slice(1, 1 + cells.shape[2])
        for name in doses:
            dose = features[name][:, :, :1]
            parts += [(outer(cells, _quadratic(dose)), ARM), (outer(dose.clamp(-CLIP, CLIP), slope), SLOPE)]
            if variables[name].bends:
                bends = cosines(features, [name], DOSE_TERMS).split(1, 2)
                parts += [(each, Ridge(1.0, order**2 / 1500)) for order, each in enumerate(bends, 1) if order > 2]
        parts.append((outer(arms, slope) if arms.shape[2] <= MOST_CELLS else slope, SLOPE))
        if self.covariates:
            covariates = concatenate(self._covariate(particles, features, name) for name in self.covariates)[
                :, :, :MOST_COVARIATES
            ].clamp(-CLIP, CLIP)
            crossed = self.by_arm and 2 <= arms.shape[2] <= self.most_arms
            parts.append((outer(arms, covariates) if crossed else covariates, self.covariate_ridge))
            if gaps:  # the proxies were fitted under the other reading, so their slopes may be off on either side
                missing = concatenate(gaps).amax(2, keepdim=True)
                parts.append((outer(torch.cat([missing, 1 - missing], 2), covariates), SLOPE))
            if self.step.column in restarted(
                variables
            ):  # its proxy never saw the first period, which gets a fit of its own
                first, levels = features.codes[FIRST][:, :, 1:], (features[name][:, :, :1] for name in doses)
                parts += [(outer(first, concatenate([arms, *levels])), ARM), (outer(first, covariates), ARM)]
        if self.audits and (numbers := bent(variables, self.covariates)[:MOST_CELLS]):
            parts.append((cosines(features, numbers, DOSE_TERMS), Ridge(1.0, 1e-4)))
        self.ridges = [ridge for each, ridge in parts for _ in range(each.shape[2])]
        return concatenate(each for each, _ in parts).expand(*particles.block.weights.shape[:2], -1, particles.size)

    def _spans(self, features: Features, most: int) -> Tensor:
        """Which span of the question's periods each row is in. An effect may change over time, so each has its terms.

        They are shortest at the start, and at the end, where a mean is asked for.
        """
        period = self.period
        assert period is not None
        count, spans = self.estimand.periods, max(1, min(most, MOST_SPANS))
        inner = (count * (1 - math.cos(math.pi * at / spans)) / 2 for at in range(1, spans))
        edges = range(count + 1) if count <= spans else sorted({0, count - 1, count, *map(round, inner)})
        limits = constant(tuple(edges), (time := features.codes[period.name]).device) - 0.5
        number = (time * period.std + period.mean - period.start) / period.step
        return ((number > limits[:-1]) & (number < limits[1:])).float()

    def members(self, residuals: Residuals) -> Tensor:
        """Which of the `cells` each row is in, `(sites, folds, cells, rows)`."""
        return residuals.terms[:, :, self.cells]

    def _covariate(self, particles: Particles, features: Features, name: str) -> Tensor:
        kept = self.telling[name]
        return features[name] if kept is None else features[name] * kept[particles.block.sites, None]

    def residuals(self, block: Block, counted: Tensor | None, worlds: Worlds) -> Residuals:
        variable, code, through = self.variable, block.features.codes[self.step.column], worlds.formula.through
        generator = block.generator((through[-1] if through else self.step).conditional)
        params = generator.params(block.features)
        predicted = worlds.as_treated(block) if through else prediction(variable, params, self.cuts)
        present = (block.weights > 0) & (True if counted is None else block.pick(counted))
        weights = block.weights if self.cuts else worlds.people(block)
        exposure, weights = (
            (present & (weights > 0)).unsqueeze(2).float(),
            (weights * self.balancing(block)).unsqueeze(2),
        )
        variances = predicted * (1 - predicted)
        if isinstance(variable, SurvivalVariable):
            observed, share, _ = variable.head.observed(code, self.cuts)
            index, shares = within(self.cuts)
            stayed = logsigmoid(-variable.head.log_hazards(params)[1])[:, :, index] * shares[:, None]
            weights = weights / (stayed.cumsum(2) - stayed).exp().clamp(min=LEAST_UNCENSORED)
            observed, exposure = observed * exposure.unsqueeze(3), exposure * share
        elif variable.levels:
            observed = (code * exposure).unsqueeze(2)
        else:
            observed = (variable.value(code) * present)[:, :, None, None]
            variances = (2 * generator.log_scale).exp().unsqueeze(2)
        errors = observed - exposure.unsqueeze(3) * predicted
        terms = self(Particles(block), block.features, predicted)
        return Residuals(terms, weights.expand_as(exposure), exposure, errors, variances * exposure.unsqueeze(3))

    def balancing(self, block: Block) -> Tensor:
        """Stabilised inverse propensities; for those with a given treatment, odds. The terms mend the clipping."""
        weights = torch.ones_like(block.weights)
        for each in (each for each in self.propensities if has_arms(self.variables[each.column])):
            generator, code = block.generator(each), block.features.codes[each.column]
            chances = prediction(generator.variable, generator.params(block.features))[:, :, 0]
            shares = constant(tuple(self.agreement.shares[each.column]), code.device)
            weights = weights * (code * shares).sum(2) / (code * chances).sum(2).clamp(min=1e-6)
            for levels in ([*map(int, c.values)] for c in self.estimand.given if c.column == each.column):
                weights = weights * chances[:, :, levels].sum(2) / shares[levels].sum()
        return weights.clamp(1e-3, max(3.0, math.sqrt(self.agreement.rows) / 4))

    def _propensity_scores(self, particles: Particles) -> list[Tensor]:
        block = particles.block
        if id(block) not in self._scores:
            generators = map(block.generator, self.scored)
            self._scores[id(block)] = [
                each.params(block.features)[:, :, : each.variable.head.leads or 3].clamp(-CLIP / 2, CLIP / 2)
                for each in generators
            ]
        return self._scores[id(block)]


@dataclass(frozen=True)
class Regression:
    """Each site's sums. The first `own` coefficients are the site's own, and the others common to all."""

    gram: Tensor  # (sites, intervals, terms, terms)
    scores: Tensor  # (sites, intervals, terms, channels)
    squares: Tensor  # (sites, intervals, channels), of the errors
    rows: Tensor  # (sites, intervals)
    ridges: Tensor  # (2, terms)
    shares: Tensor  # (sites,), of the study's rows
    own: int

    @classmethod
    def of(
        cls, trained: Trained, parts: Sequence[tuple[Block, Residuals]], ridges: Sequence[Ridge], own: int
    ) -> "Regression":
        sums: list[Tensor] = []
        for block, (terms, weights, exposure, errors, _) in parts:
            terms, weighted = terms.double(), (weights.unsqueeze(3) * errors).double()
            grams = [((terms * each.unsqueeze(2)) @ terms.mT).sum(1) for each in (weights * exposure).unbind(2)]
            scores = torch.einsum("sfbr,sfjcr->sjbc", terms, weighted)
            found = (
                torch.stack(grams, 1),
                scores,
                (weighted * errors).sum((1, 4)),
                (exposure.double() * block.sizes.unsqueeze(2)).sum((1, 3)),
            )
            sums = sums or [each.new_zeros(len(trained.sites), *each.shape[1:]) for each in found]
            for total, each in zip(sums, found, strict=True):
                total.index_add_(0, block.sites, each)
        shares = trained.rows.counts.double() / trained.agreement.rows
        return cls(*sums, torch.tensor(ridges).double().T, shares, own)  # type: ignore[call-arg, arg-type]

    @property
    def is_local(self) -> bool:
        return self.own == self.gram.shape[-1]

    @property
    def mean_weight(self) -> Tensor:
        return torch.where(self.rows > 0, self.gram[..., 0, 0] / self.rows.clamp(min=1e-9), 1.0)

    @property
    def ridge(self) -> Tensor:
        """`(sites, intervals, terms)`: each site's part of the common prior, or all of its own."""
        fixed = self.mean_weight * (1.0 if self.is_local else self.shares[:, None])
        return fixed[..., None] * self.ridges[0] + self.gram[..., 0, :1] * self.ridges[1]

    def reduced(self, sums: Tensor) -> Tensor:
        """What `sums`, `(sites, intervals, terms, any)`, say about the common coefficients."""
        return sums - self.gram[..., : self.own] @ self._solved(sums)

    def coefficients(self, common: Tensor | None, sums: Tensor) -> Tensor:
        """At each site, given the `common` ones."""
        common = torch.zeros_like(sums) if common is None else common
        return common + pad(self._solved(sums - self.gram @ common), (0, 0, 0, sums.shape[-2] - self.own))

    def prior_variance(self, coefficients: Tensor) -> Tensor:
        """What the rows leave undetermined of the `coefficients`, `(sites, intervals, terms, channels, any)`."""
        spread = self.squares / self.gram[..., 0, :1].clamp(min=1e-9) * self.mean_weight[..., None]
        # An interval with no rows takes the others' spread.
        seen = (self.rows > 0).unsqueeze(-1)
        spread = spread.where(
            seen, spread.sum(1, keepdim=True) / seen.sum(1, keepdim=True).clamp(min=1) * self.is_local
        )
        return torch.einsum("sjb,sjc,sjbcq->sq", self.ridge[..., 1:], spread, coefficients[:, :, 1:].square())

    def _solved(self, sums: Tensor) -> Tensor:
        own = self.own
        return torch.linalg.solve(self.gram[..., :own, :own] + self.ridge[..., :own].diag_embed(), sums[..., :own, :])


def _is_grown(trained: Trained, conditional: Conditional) -> bool:
    """A proxy that is stacked with grown ones has their path too, with nothing in it."""
    grown = trained.proxies[conditional].network.grown
    return grown is not None and bool(grown.steps.any())


def has_arms(variable: Variable) -> bool:
    ordered = variable.column.kind in ("ordinal", "count") and variable.levels >= FEWEST_DOSES
    return bool(variable.levels) and not ordered and (variable.levels <= MOST_ARMS or not variable.dense_width)


def _summary(variable: Variable, predicted: Tensor) -> Tensor:
    """The proxy's own prediction as one term: a fit that was shrunk is stretched again, and a dose's slope may vary.

    Arms do without it where the proxy was grown. Its error is then noise rather than shrinkage, and would count as a
    confounder that is measured with error.
    """
    if isinstance(variable, SurvivalVariable):
        return (predicted.sum((2, 3)).unsqueeze(2) + 0.01).log().clamp(max=1.5) + 1
    if not isinstance(variable, DiscreteVariable):
        return predicted[:, :, 0].clamp(-2 * CLIP, 2 * CLIP)
    return variable.features(predicted[:, :, 0])[:, :, : variable.dense_width]


def _quadratic(value: Tensor) -> Tensor:
    return torch.cat([value, (value.square() / 2).clamp(max=CLIP**2)], 2)
