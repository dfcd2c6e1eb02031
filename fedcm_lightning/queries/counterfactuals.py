"""What a row would have been, had some of its values been others: abduction, action and prediction.

The graph doesn't settle that, so more is assumed. A number, or a level that has an order, keeps its rank among the
values that its causes allow. A label without order keeps its Gumbel noise (Oberst and Sontag, 2019). The site, the
hidden confounders and any missing cells are weighted by how well they explain the row.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fedcm_lightning.config.randomness import seeded
from fedcm_lightning.diagnostics.support import outside_the_data
from fedcm_lightning.errors import QueryError, some
from fedcm_lightning.estimators.estimate import copies_of
from fedcm_lightning.federation.base import Federation
from fedcm_lightning.federation.sites import Sites
from fedcm_lightning.findings import Finding
from fedcm_lightning.gate.statistic import Computed, Statistic, Subject, Sum
from fedcm_lightning.graph import ADMG, identify
from fedcm_lightning.models.dcm import DCM, Classes
from fedcm_lightning.models.generator import Generator
from fedcm_lightning.models.heads import NOISE_WIDTH, Categorical, Mixture
from fedcm_lightning.models.layers import one_site, view_members
from fedcm_lightning.models.rank_critic import quantile, rank
from fedcm_lightning.models.variables import Features
from fedcm_lightning.queries.alternative_graphs import uncovered
from fedcm_lightning.queries.individuals import ROWS_AT_ONCE, largest_sites
from fedcm_lightning.tables import ColumnType, Discrete, Numeric

PARTICLES, QUANTILES = 64, 96
CELLS = 2**21
LEAST_LOG_WEIGHT = -600.0

ASSUMED = Finding(
    "rank_preserved",
    "A counterfactual assumes more than the graph, and no data can check it: that each row's noise keeps its rank "
    "when its causes change.",
)


class Counterfactuals(Statistic):
    """Under a site's model: each row's weight, and that times each changed column's mean or chances."""

    name, consent = "counterfactuals", "answers"

    rows: dict[str, list[float]]  # NaN where missing
    do: dict[str, float]
    copies: int

    def __call__(self, sites: Sites) -> Computed:
        trained, rows = sites.trained, {name: torch.tensor(each) for name, each in self.rows.items()}
        found: list[dict[str, Tensor]] = []
        for index, count in enumerate(trained.rows.counts):
            dcm = view_members(one_site(trained.dcm, index), lambda p: p[:, : self.copies])
            with seeded(0, "counterfactuals"):
                sums = _Twin(trained.agreement.graph, dcm, rows, self.do).sums(self.copies)
            found.append({name: count * each for name, each in sums.items()})
        return {name: Sum(torch.cat([each[name] for each in found]), sites.people()) for name in found[0]}

    def subject(self) -> Subject:
        return Subject(tuple(self.do), brings_rows=True)


def changed_columns(graph: ADMG, columns: Collection[str], do: Mapping[str, float]) -> list[str]:
    after = graph.descendants(child for name in do for child in graph.children(graph.node_of(name)))
    return [name for name in graph.all_columns if graph.node_of(name) in after and name not in do and name in columns]


class _Twin:
    """The factual and the counterfactual world of some rows, side by side."""

    def __init__(self, graph: ADMG, dcm: DCM, rows: Mapping[str, Tensor], do: Mapping[str, float]) -> None:
        self.dcm, self.rows, self.do, self.variables = dcm, rows, do, dcm.variables
        self.changed = changed_columns(graph, rows, do)
        self.gapped = {name for name, each in rows.items() if each.isnan().any()}
        read = {name for each in self.changed for name in dcm.owner(each)[1].inputs}
        random = any(self.variables[name].levels for name in read.intersection(self.changed))
        random |= bool(self.gapped & read) or any(dcm.owner(name)[1].scope for name in self.changed)
        self.particles = PARTICLES if random or any(self.variables[name].levels for name in self.changed) else 1

    def sums(self, copies: int) -> dict[str, Tensor]:
        size = max(1, CELLS // (copies * self.particles * QUANTILES))
        starts = range(0, len(next(iter(self.rows.values()))), size)
        parts = [
            self._part({name: each[start : start + size] for name, each in self.rows.items()}, copies)
            for start in starts
        ]
        return {name: torch.cat([each[name] for each in parts], -1) for name in parts[0]}

    def _part(self, rows: Mapping[str, Tensor], copies: int) -> dict[str, Tensor]:
        variables, size = self.variables, len(next(iter(rows.values())))
        real, other, classes = Features(variables, {}), Features(variables, {}), Classes()
        log_weights, values = torch.zeros(1, copies, self.particles * size), {}

        def uniform() -> Tensor:
            """Each row's particles cover the unit interval evenly."""
            return ((torch.rand(self.particles, size).argsort(0) + 0.5) / self.particles).flatten()

        for name in (name for name in self.dcm.order if name in rows):
            (component, generator), variable = self.dcm.owner(name), variables[name]
            seen = rows[name].repeat(self.particles)[None, None]
            real.codes[name] = variable.code(seen.nan_to_num())
            if generator.scope or name in self.changed or not self.gapped.isdisjoint((name, *generator.inputs)):
                for latent in (each for each in generator.scope if each not in classes):
                    classes[latent] = component.draw_class(latent, real, uniform())
                joint = component.joint_class(generator.scope, classes)
                params = generator.params(real, joint)
                fit = variable.head.log_prob(params, generator.log_scale, real.codes[name])
                log_weights = log_weights + fit.masked_fill(seen.isnan(), 0)
                if name in self.gapped:
                    drawn = variable.head.draw(params, generator.log_scale, torch.stack([uniform(), uniform()]))
                    real.codes[name] = torch.where(seen.isnan().unsqueeze(2), drawn, real.codes[name])
            other.codes[name] = (
                variable.code(torch.full((1, 1, 1), self.do[name])) if name in self.do else real.codes[name]
            )
            if name in self.changed:
                after, noise = generator.params(other, joint), uniform().view(self.particles, size)
                carry = _carried_level if isinstance(variable.head, Categorical) else _carried_number
                other.codes[name] = carry(generator, params, after, real.codes[name], noise)
                values[name] = other.codes[name] if variable.levels else variable.value(other.codes[name]).unsqueeze(2)
        weights = log_weights.double().clamp(min=LEAST_LOG_WEIGHT).exp().unsqueeze(2)
        totals = {"weights": weights, **{f"totals/{name}": weights * each for name, each in values.items()}}
        return {name: each.unflatten(-1, (self.particles, size)).mean(-2) for name, each in totals.items()}


def _carried_level(generator: Generator, before: Tensor, after: Tensor, code: Tensor, uniform: Tensor) -> Tensor:
    """The code under the parameters `after`, with the noise that gave `code` under those `before`."""
    variable, head = generator.variable, generator.variable.head
    assert isinstance(head, Categorical)
    old, new = (head.log_probabilities(each) for each in (before, after))
    if head.levels == 2 or variable.column.kind in ("ordinal", "count"):
        place = ((old.exp().cumsum(2) - old.exp() * uniform.flatten()) * code).sum(2, keepdim=True)
        return variable.code((new.exp().cumsum(2) < place).sum(2).clamp(max=head.levels - 1).float())
    # Given that the seen level won, its Gumbel is the largest, and the others are truncated below it.
    waits = -torch.rand(head.levels + 1, uniform.numel()).clamp(min=1e-12).log()
    times = waits[:1] + (1 - code) * waits[1:] / old.exp().clamp(min=1e-20)
    return variable.code((new - old - times.log()).argmax(2).float())


def _carried_number(generator: Generator, before: Tensor, after: Tensor, code: Tensor, uniform: Tensor) -> Tensor:
    """The same for a number. `uniform` is `(particles, rows)`."""
    variable, steps = generator.variable, torch.arange(QUANTILES)
    if type(head := variable.head) is Mixture and not head.spike:  # exactly, since a table of quantiles has jumps
        scale, shapes = generator.log_scale.exp(), [head.shape(each) for each in torch.broadcast_tensors(before, after)]
        ranks = rank(shapes[0], (code - before[:, :, :1]) / scale).clamp(1e-4, 1 - 1e-4)
        was, now = (quantile(each, ranks) for each in shapes)
        return code + (after - before)[:, :, :1] + scale * (now - was)
    noise = torch.stack([(steps * 0.6180339887 + 0.5) % 1, (steps + 0.5) / QUANTILES], 1).view(-1, 1, 1, NOISE_WIDTH, 1)

    def by_particle(tensor: Tensor) -> Tensor:
        """`(..., particles, rows)`, where one particle stands for all if they agree."""
        each = tensor.expand(*tensor.shape[:-1], uniform.numel()).unflatten(-1, uniform.shape)
        return each[..., :1, :] if torch.allclose(each, each[..., :1, :], atol=1e-6) else each

    def quantiles(params: Tensor) -> Tensor:
        drawn = variable.head.draw(by_particle(params).flatten(-2), generator.log_scale, noise)
        return variable.value(drawn).sort(0).values.unflatten(-1, (-1, uniform.shape[1]))

    old, new, value = quantiles(before), quantiles(after), by_particle(variable.value(code))
    below, ties = (old < value - 1e-6).sum(0), ((old - value).abs() <= 1e-6).sum(0)
    place = (below + ties * uniform).long().clamp(max=QUANTILES - 1)[None]
    old, new = (each.expand(-1, *place.shape[1:]).gather(0, place)[0] for each in (old, new))
    moved = torch.where((ties > 0) | (old == new), new + (value - old) * (old == new), value + new - old)
    return variable.code(moved.flatten(-2))


def counterfactual(
    federation: Federation, frame: pd.DataFrame, encoded: dict[str, np.ndarray], do: dict[str, float], details: bool
) -> tuple[pd.DataFrame, list[Finding]]:
    """`frame` with the columns that follow from `do` replaced. Those in `do` are left to the caller."""
    agreement, copies = federation.agreement, copies_of(federation)
    graph, schema = agreement.graph, agreement.schema
    if schema.images or agreement.partial.edges_that_matter(list(do)):
        raise QueryError("Counterfactuals need a graph without images, whose edges near the intervention are directed.")
    if graph.descendants(map(graph.node_of, do)) & {*map(graph.node_of, schema.scores)}:
        raise QueryError("A counterfactual can't change a vector, a text or a set of codes.")
    tabular = [name for name, column in schema.items() if column.kind != "survival"]
    rows = {name: encoded.get(name, np.full(len(frame), np.nan)) for name in tabular}
    changed, asked, parts = changed_columns(graph, rows, do), largest_sites(federation), []
    for start in range(0, len(frame), ROWS_AT_ONCE):
        part = {name: each[start : start + ROWS_AT_ONCE].tolist() for name, each in rows.items()}
        parts.append(asked.total(Counterfactuals(rows=part, do=do, copies=len(copies) if details else 1)))
    weights, table = torch.cat([each["weights"] for each in parts], -1), frame.copy()
    untouched = np.all([rows[name] == np.float32(value) for name, value in do.items()], 0)
    for name in changed:
        column, means = schema[name], torch.cat([each[f"totals/{name}"] for each in parts], -1) / weights
        if isinstance(column, Discrete) and isinstance(column.levels[0], str):
            found = column.decode(means[0].argmax(0).numpy())
            more = {f"P({name} = {level})": each.numpy() for level, each in zip(column.levels, means[0], strict=True)}
        else:
            means = (
                (means * torch.tensor(column.scores)[:, None]).sum(1) if isinstance(column, Discrete) else means[:, 0]
            )
            margin = copies.quantile * copies.error(means.T) if details else 0.0
            found, low, high = (
                _expected(column, each.numpy()) for each in (means[0], means[0] - margin, means[0] + margin)
            )
            more = {f"{name}_low": low.array, f"{name}_high": high.array}
        found = found.set_axis(frame.index)
        table[name] = found.mask(untouched & frame[name].notna(), frame[name]) if name in frame else found
        table = table.assign(**more) if details else table
    notes = [ASSUMED, *uncovered(federation), *outside_the_data(federation, [do])]
    if changed and not (verdict := identify(graph, list(do), changed)).identifiable:
        notes.append(
            Finding(
                "unidentified",
                f"{verdict} These counterfactuals come from one of many models that fit the data equally well.",
            )
        )
    if timed := [name for name in schema if name not in tabular]:
        notes.append(
            Finding(
                "left_out",
                f"{some(timed)} is a time to an event, which has no expected value under censoring. It is left out.",
                timed,
            )
        )
    return table, notes


def _expected(column: ColumnType, means: np.ndarray) -> pd.Series:
    """A mean of whole numbers needn't be whole."""
    return replace(column, integer=False).decode(means) if isinstance(column, Numeric) else pd.Series(means)
