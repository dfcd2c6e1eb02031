"""The effect for each row of a table, given its covariates."""

from dataclasses import replace

import numpy as np
import pandas as pd
import torch

from fedcm_lightning.diagnostics.support import population_support
from fedcm_lightning.errors import QueryError, some
from fedcm_lightning.estimands.estimand import Estimand
from fedcm_lightning.estimands.formula import Formula, NoFormula
from fedcm_lightning.estimands.rows import covariates_in
from fedcm_lightning.estimators.batches import other_rows
from fedcm_lightning.estimators.estimate import copies_of
from fedcm_lightning.estimators.follow_up import measure_of
from fedcm_lightning.estimators.interventions import Worlds
from fedcm_lightning.estimators.statistics import OfEstimand
from fedcm_lightning.estimators.table import estimate
from fedcm_lightning.federation.base import Federation
from fedcm_lightning.federation.sites import Sites
from fedcm_lightning.findings import Finding
from fedcm_lightning.gate.statistic import Computed, Sum
from fedcm_lightning.queries.alternative_graphs import uncovered
from fedcm_lightning.queries.effects import settled_graph
from fedcm_lightning.tables.checks import SMALL_SITE
from fedcm_lightning.tables.representation import sources

ROWS_AT_ONCE = 4096
MOST_SITES = 12
MOST_MODIFIERS = 4  # that a row's interval allows for, where the model has shrunk them away


class RowMeans(OfEstimand):
    """Each copy's means for each row of the estimand's population, times the site's size. It reads none of its rows."""

    name = "row_means"

    def __call__(self, sites: Sites) -> Computed:
        trained, table, variables = sites.trained, self.estimand.population or {}, sites.trained.dcm.variables
        worlds = Worlds(self.estimand, Formula.of(self.estimand, variables), variables, ROWS_AT_ONCE // 4)
        totals, sizes = torch.zeros(0), trained.rows.counts.double()
        for block in other_rows(trained, table, worlds.width, False, shared_out=False):
            means = worlds(block).double()
            if not len(totals):
                totals = means.new_zeros(len(sizes), *means.shape[1:-1], len(next(iter(table.values()))))
            start = int(block.positions[0, 0, 0])
            totals[block.sites, ..., start : start + means.shape[-1]] = means
        return {"totals": Sum(totals * sizes.view(-1, 1, 1, 1, 1), sites.people()), "rows": Sum(sizes, sites.people())}


def largest_sites(federation: Federation) -> Federation:
    """Models that share their mechanisms differ little, so a few sites' stand for all."""
    largest = sorted(federation.sites, key=lambda site: -federation.agreement.sites[site].rows)[:MOST_SITES]
    if federation.agreement.sites[largest[-1]].rows < SMALL_SITE:  # then only all together have enough people
        return federation
    return federation.among([site for site in federation.sites if site in largest])


def individual_effects(
    federation: Federation, estimand: Estimand, encoded: dict[str, np.ndarray]
) -> tuple[pd.DataFrame, list[Finding]]:
    """The mean of the main copy and the folds, moved by the correction of the average effect.

    Each fold chose its own terms, so their spread holds the doubt about the terms as well as about their coefficients.
    """
    graph, variables = settled_graph(federation, estimand, "effect"), federation.variables
    measure, copies = replace(measure_of(federation, estimand), halves=False), copies_of(federation)
    size, columns = len(next(iter(encoded.values()))), covariates_in(federation.agreement, encoded, estimand)
    columns = columns or {estimand.treatments[0]: np.zeros(size, np.float32)}
    try:
        formula = Formula.of(replace(estimand.under(graph), population={name: [] for name in columns}), variables)
        average = estimate(federation, estimand.under(graph), measure)
    except NoFormula as reason:
        raise QueryError(f"The graph doesn't identify individual effects by the g-formula: {reason}.") from None
    complete = ~np.isnan([columns[name] for name in formula.sources] or np.zeros((1, size))).any(0)
    used = {name: np.nan_to_num(each[complete]) for name, each in columns.items()}
    if not complete.any():
        raise QueryError("Every row has a missing covariate, so there is no effect to give.")
    results, asked = [], largest_sites(federation)
    for start in range(0, int(complete.sum()), ROWS_AT_ONCE):
        part = {name: each[start : start + ROWS_AT_ONCE].tolist() for name, each in used.items()}
        sums = asked.total(RowMeans(estimand=replace(estimand.under(graph), population=part)))
        results.append(measure((sums["totals"] / sums["rows"]).permute(3, 0, 1, 2))[..., 0])
    found = torch.cat(results)
    centre = found[:, : 1 + copies.folds].mean(1) + (0 if average.corrections is None else average.corrections[0])
    features = [
        variables[name].features(variables[name].code(torch.from_numpy(used[name]))) for name in formula.sources
    ]
    distance = torch.cat(features).square().mean(0) * min(len(features), MOST_MODIFIERS) if features else 0.0
    margin = ((copies.quantile * copies.error(found)).square() + average.margin()[0].square() * (1 + distance)).sqrt()
    table = np.full((size, 3), np.nan)
    table[complete] = torch.stack([centre, centre - margin, centre + margin], 1).numpy()
    notes = population_support(federation, {name: used[name].tolist() for name in formula.sources})
    notes += uncovered(federation)
    if wide := sources(
        schema := federation.agreement.schema, [name for name in formula.sources if name in schema.scores]
    ):
        text = (
            f"These effects follow {some(wide)} only as far as its scores do. The intervals leave out what the scores "
            "miss, and are too narrow where the effect varies much."
        )
        notes.append(Finding("rows_through_scores", text, wide))
    if not complete.all():
        notes.append(
            Finding("missing_covariates", f"{(~complete).sum():,} rows have a missing covariate, and get no effect.")
        )
    return pd.DataFrame(np.exp(table) if measure.is_ratio else table, columns=["estimate", "low", "high"]), notes
