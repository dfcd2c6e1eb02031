"""An effect by regression within the sites, for the graphs that no network was trained on."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from scipy.special import stdtrit

from fedcm_lightning.estimands.estimand import Estimand
from fedcm_lightning.federation.sites import Sites
from fedcm_lightning.gate.statistic import Computed, Statistic, Subject, Sum, Sums
from fedcm_lightning.tables import Schema

MOST_KNOTS, ROWS_PER_KNOT = 12, 15
FEWEST_FREEDOM = 5


class PartialMoments(Statistic):
    """For each set of covariates, the cross-products of the treatments' terms, the noisy covariates and the outcome.

    Each site first takes out its own mean and the exact covariates (Robinson, 1988), so that no sum rests on the few
    rows of a label or of a spline's piece. The noisy ones wait for the coordinator, which takes their noise off.
    """

    name, consent = "partial_moments", "answers"

    estimand: Estimand
    covariates: list[tuple[str, ...]]
    noisy: list[str]
    curved: bool  # whether numbers act through curves

    def __call__(self, sites: Sites) -> Computed:
        trained, sums = sites.trained, dict[str, Sum]()
        tables = [
            dict(zip(trained.rows.columns, seen.flatten(0, -2)[:, :count].cpu().double().numpy(), strict=True))
            for seen, count in zip(trained.seen, trained.rows.counts.tolist(), strict=True)
        ]
        for index, given in enumerate(self.covariates):
            parts = [self._at_site(trained.agreement.schema, table, given) for table in tables]
            products, freedom, groups = (torch.tensor(np.array(each)) for each in zip(*parts, strict=True))
            behind = sites.people_at_least(freedom), sites.people_at_least(groups)
            sums |= {f"{index}/products": Sum(products, *behind), f"{index}/freedom": Sum(freedom, *behind)}
        worths = [
            self._outcome(each[np.isfinite(each)]) for each in (table[self.estimand.outcome.column] for table in tables)
        ]
        totals = torch.tensor([[each.sum(), len(each)] for each in worths])
        return sums | {"outcome": Sum(totals, sites.people_at_least(torch.tensor([*map(_resting_on, worths)])))}

    def subject(self) -> Subject:
        return Subject((*self.estimand.settings[0], *self.estimand.settings[1]), (self.estimand.outcome.column,))

    def effect(
        self, sums: Sums, schema: Schema, given: tuple[str, ...], noise: Mapping[str, float]
    ) -> tuple[float, float] | None:
        """The effect and its 95% margin given each column's `noise`, all encoded. None if the rows can't tell."""
        index, settings = self.covariates.index(given), (self.estimand.settings[0], self.estimand.settings[1])
        products, rows = sums[f"{index}/products"].numpy(), float(sums[f"{index}/freedom"])
        terms = {name: self._terms(schema, name, np.array([each[name] for each in settings])) for name in settings[0]}
        terms |= {name: np.zeros((2, 1)) for name in given if name in self.noisy}
        step = np.diff(np.hstack([*terms.values()]), axis=0)[0]
        if (freedom := rows - len(step)) < FEWEST_FREEDOM:
            return None
        sampled, cross, total = products[:-1, :-1] / rows, products[:-1, -1] / rows, products[-1, -1] / rows
        error = np.diag([noise.get(name, 0.0) for name, each in terms.items() for _ in each.T])
        inverse = np.linalg.pinv(latent := sampled - error, 1e-9, hermitian=True)
        slopes, weights = inverse @ cross, inverse @ step
        if np.linalg.eigvalsh(latent)[0] < -1e-9 or not np.allclose(latent @ weights, step, atol=1e-3):
            return None
        # The variance of a regression with known errors in its variables (Fuller, 1987, theorem 2.2.1).
        residual = max(total - 2 * slopes @ cross + slopes @ sampled @ slopes, 0)
        variance = (residual * (weights @ sampled @ weights) + (weights @ error @ slopes) ** 2) / freedom
        return float(step @ slopes), float(stdtrit(freedom, 0.975)) * math.sqrt(variance)

    def _at_site(
        self, schema: Schema, table: Mapping[str, np.ndarray], given: tuple[str, ...]
    ) -> tuple[np.ndarray, float, list[int]]:
        """The cross-products, their degrees of freedom, and the rows in each group that they set apart."""
        estimand = self.estimand
        used = np.isfinite([table[name] for name in (*estimand.settings[0], estimand.outcome.column, *given)]).all(
            axis=0
        )
        arms = [
            [table[name] == each[name] for each in (estimand.settings[0], estimand.settings[1])]
            for name in estimand.settings[0]
            if schema[name].levels
        ]
        for first, second in arms:
            used &= first | second
        kept = np.column_stack(
            [
                *(self._terms(schema, name, table[name][used]) for name in estimand.settings[0]),
                *(table[name][used] for name in given if name in self.noisy),
                self._outcome(table[estimand.outcome.column][used]),
            ]
        )
        if not used.any():
            return kept.T @ kept, 0.0, [0] * (1 + 2 * len(arms))
        exact = [self._basis(schema, name, table[name][used]) for name in given if name not in self.noisy]
        basis = np.column_stack([np.ones(len(kept)), *exact])
        slopes, _, rank, _ = np.linalg.lstsq(basis, kept, rcond=1e-9)
        left, freedom = kept - basis @ slopes, int(len(kept) - rank)
        groups = [int((arm & used).sum()) for both in arms for arm in both]
        return left.T @ left, float(freedom), [_resting_on(kept[:, -1]), *groups]

    def _outcome(self, values: np.ndarray) -> np.ndarray:
        return np.array(self.estimand.outcome.worth)[values.astype(int)] if self.estimand.outcome.worth else values

    def _terms(self, schema: Schema, name: str, values: np.ndarray) -> np.ndarray:
        """Of a treatment, alike at all sites. Waves, unlike a spline's pieces, rest on every row."""
        if schema[name].levels:
            return (values == self.estimand.settings[1][name])[:, None].astype(float)
        waves = [wave(each * values) for each in (1, 2) for wave in (np.sin, np.cos)]
        return np.column_stack([values, *(waves if self.curved and name not in self.noisy else [])])

    def _basis(self, schema: Schema, name: str, values: np.ndarray) -> np.ndarray:
        """Of a covariate, at this site alone."""
        if schema[name].levels:
            return (values[:, None] == np.unique(values)).astype(float)
        count = min(MOST_KNOTS, len(values) // ROWS_PER_KNOT) * self.curved
        knots = np.quantile(values, np.arange(count + 1) / (count + 1))
        return np.maximum(values[:, None] - knots, 0)


def _resting_on(values: np.ndarray) -> int:
    """The rows that differ from the commonest value, as the events of a rare outcome do; or all, if none does."""
    return len(values) - int(np.unique(values, return_counts=True)[1].max(initial=0)) or len(values)
