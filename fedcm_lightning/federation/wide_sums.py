"""The sums from which a wide column's scores are learned. Under secure aggregation only the leading site reads them."""

from dataclasses import replace
from functools import partial
from typing import Annotated, Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from pydantic import Field
from torch import Tensor

from fedcm_lightning.config.settings import Settings
from fedcm_lightning.data.sources import configured_graph
from fedcm_lightning.errors import PolicyError
from fedcm_lightning.federation.sites import Sites
from fedcm_lightning.gate.statistic import Blurred, Computed, CrossProducts, Statistic, Sum, Tally
from fedcm_lightning.graph import ADMG, agree_on_share
from fedcm_lightning.models.hazards import SurvivalVariable
from fedcm_lightning.models.variables import Variable, Variables, variables_of
from fedcm_lightning.tables import Schema
from fedcm_lightning.tables.declared import declared_type, encoder_of
from fedcm_lightning.tables.limits import MAX_WIDTH
from fedcm_lightning.tables.people import People
from fedcm_lightning.tables.types.codes import exploded, in_groups
from fedcm_lightning.tables.types.scores import AXES, CLIP, FOLDS, Dictionary, Score, as_array, folds_of
from fedcm_lightning.tables.types.text import encoded_pictures
from fedcm_lightning.tables.types.vector import unpacked

MOST_CHANNELS, MOST_LEARNERS = 3, 3  # of one column; and of each channel
SPARE_AXES = 16  # beyond those that are kept, so that those converge
MOST_MODERATING = 2.5  # standard deviations
HELD_OUT_FOLDS = 2  # that test the axes


def plain_variables(schema: Schema, shares: dict[str, list[float]], settings: Settings) -> Variables:
    """Without the user's own mechanisms and networks, which may name other columns."""
    return variables_of(schema, shares, settings.model.model_copy(update={"mechanisms": None, "networks": None}))


def channels_of(variable: Variable) -> int:
    """The numbers that stand for a column: its value, its commonest labels, or each cause of an event."""
    if isinstance(variable, SurvivalVariable):
        return min(MOST_CHANNELS, len(variable.column.causes))
    return 1 if variable.dense_width else min(MOST_CHANNELS, variable.levels - 1)


def _channels(variable: Variable, values: np.ndarray) -> np.ndarray:
    code, count = variable.code(torch.from_numpy(np.nan_to_num(values))), channels_of(variable)
    if isinstance(variable, SurvivalVariable):  # martingale residuals
        events, exposure, _ = variable.head.observed(code)
        found = (events - exposure[:, None] * (events.sum(-1) / exposure.sum(-1, True).clamp(min=1))[..., None]).sum(0)
        return 2 * found[:count].T.numpy()
    if variable.dense_width:
        return variable.features(code)[:1].clamp(-CLIP, CLIP).T.numpy()
    return 2 * code[np.argsort(variable.shares)[::-1][:count].copy()].T.numpy()  # type: ignore[attr-defined]


class OfWide(Statistic):
    consent, precedes_agreement = "study", True

    column: str

    def cells(self, sites: Sites, site: str) -> tuple[pd.DataFrame, People]:
        """The rows that have the column. Without a pool, a site with few such people has none."""
        if not ((declared := declared_type(self.column, sites.settings.dataset.types)).wide or declared.image):
            raise PolicyError(f'"{self.column}" is no vector, text, picture or set of codes')
        table = sites.tables[site].assign(**sites.design[site].reset_index(drop=True))
        table = table if self.column in table else table.assign(**{self.column: None})
        if declared.image:
            vectors = partial(encoded_pictures, table[self.column], encoder_of(declared))
            table = table.assign(**{self.column: sites.cached(f"pictures at {site}", self.column, vectors)})
        people = sites.people_at[site][present := table[self.column].notna().to_numpy()]
        kept = slice(None) if sites.gate.pools or people.are_enough else slice(0)
        return table[present][kept].reset_index(drop=True), people[kept]


class CodeCounts(OfWide):
    """The people who have each code; or beside the `common` ones, those who have another in each group of codes."""

    name, leaves_as = "code_counts", "labels"

    common: str | None = None  # between semicolons

    def __call__(self, sites: Sites) -> Computed:
        found = []
        for table, people in (self.cells(sites, site) for site in sites.names):
            rows, codes = exploded(table[self.column])
            if self.common is not None:
                rare = ~pd.Index(codes, dtype=object).isin(self.common.split(";"))
                rows, codes = in_groups(rows[rare], codes[rare])
            numbers, distinct = pd.factorize(codes)
            found.append(dict(zip(distinct, people[rows].in_groups(numbers, len(distinct)).tolist(), strict=True)))
        return {self.column: Tally(found)}


class VectorMoments(OfWide):
    """Each number's few extremes are moved in to the next value, or one large dose could be read from its mean.

    Where only a few people differ from the rest at all, it is theirs, and needs the other sites' few to leave.
    """

    name = "vector_moments"

    width: Annotated[int, Field(gt=0, le=MAX_WIDTH)]

    def __call__(self, sites: Sites) -> Computed:
        sums, people, apart = [], [], []
        for table, own in (self.cells(sites, site) for site in sites.names):
            values = unpacked([*table[self.column]], self.width).astype(np.float64)
            differs = values != 0
            if (few := own.rows_for_enough - 1) and len(values) > 4 * few:
                low, high = np.partition(values, (few, -1 - few), axis=0)[[few, -1 - few]]
                values, differs = np.where(low < high, values.clip(low, high), values), values != low
            sums.append([np.full(self.width, len(values)), values.sum(0), np.square(values).sum(0)])
            people.append([own.count] * self.width)
            apart.append(pd.DataFrame(differs).groupby(own.numbers).any().sum() if own.repeat else differs.sum(0))
        behind = torch.tensor(people), torch.tensor(np.array(apart)).unsqueeze(-1)
        return {"moments": Sum(torch.tensor(np.array(sums)).mT, *behind)}


class VectorAxes(OfWide):
    """The covariance of the standardised vectors, times some `axes`: in the rows that find those, or in the others."""

    name = "vector_axes"

    dictionary: Dictionary
    axes: str
    held_out: bool = False

    def __call__(self, sites: Sites) -> Computed:
        axes, products, rows, people = as_array(self.axes, self.dictionary.width, AXES + SPARE_AXES), 0.0, 0, []
        for table, own in (self.cells(sites, site) for site in sites.names):
            chosen = (folds_of(table) < HELD_OUT_FOLDS) == self.held_out
            lines = self.dictionary(table[self.column][chosen])
            products, rows = products + (lines.T @ (lines @ axes)).astype(np.float64), rows + len(lines)
            people.append(own[chosen].count)
        found = {"products": np.asarray(products), "rows": np.array(float(rows))}
        return {name: CrossProducts(torch.from_numpy(each), torch.tensor(people)) for name, each in found.items()}


class Design(NamedTuple):
    """A site's rows that have the wide column."""

    features: Any  # (rows, size), dense or sparse
    channels: np.ndarray  # (rows, channels) of the other columns, less their means at the site, and 0 where missing
    causes: np.ndarray  # the same, with zeros for the columns on which nothing depends. Only these enter exact sums.
    seen: np.ndarray  # the same shape
    folds: np.ndarray  # (rows, folds), one-hot
    people: int


class Neighbours(OfWide):
    """The products of the other `columns` with each other and with the wide column's features."""

    name = "neighbours"

    dictionary: Dictionary
    columns: dict[str, Any]  # a schema
    shares: dict[str, list[float]]
    by: tuple[int, ...] = ()  # for each target, if any: the channel that multiplies the features

    def __call__(self, sites: Sites) -> Computed:
        own = self.designs(sites)
        features = (each.features.astype(np.float64) for each in own)
        squares = sum((each * each).sum(0) - each.sum(0) ** 2 / max(1, each.shape[0]) for each in features)
        found: dict[str, Any] = {
            "causes": self.sealed_sum(own, sum(each.causes.T.astype(np.float64) @ each.causes for each in own)),
            "products": self.blurred(own, sum(each.channels.T.astype(np.float64) @ each.channels for each in own)),
            "squares": self.sealed_sum(own, squares),
        }
        if not self.by:
            across = sum((each.features.T @ each.channels).astype(np.float64) for each in own)
            found["across"] = self.blurred(own, across, sizes=feature_sizes(own))
        return found

    def moderated(self, design: Design, values: np.ndarray) -> np.ndarray:
        """`values`, `(rows, targets, ...)`, times the channel that is `by` each target."""
        if not self.by:
            return values
        factors = design.causes[:, [*self.by]].clip(-MOST_MODERATING, MOST_MODERATING)
        return values * factors.reshape(*factors.shape, *[1] * (values.ndim - 2))

    def blur_keys(self) -> list[str]:
        """Other coefficients or features get half of the same noise."""
        return [repr((self.name, self.column, bool(self.by))), *super().blur_keys()]

    @staticmethod
    def sealed_sum(own: list[Design], value: Any) -> CrossProducts:
        return CrossProducts(
            torch.from_numpy(np.asarray(value, np.float64)), torch.tensor([each.people for each in own])
        )

    @staticmethod
    def blurred(own: list[Design], value: Any, share: float = 1.0, sizes: Tensor | float = 1.0) -> Blurred:
        """A person adds each of their rows to a cell."""
        rows = torch.tensor([len(each.channels) / max(1, each.people) for each in own]).clamp(min=1)
        steps = share**0.5 * rows.reshape(-1, *[1] * value.ndim) * sizes
        return Blurred(torch.from_numpy(value), torch.tensor([each.people for each in own]), steps)

    def designs(self, sites: Sites) -> list[Design]:
        key = self.column, self.dictionary, self.columns, self.shares
        return sites.cached("wide", key, lambda: [self._design(sites, site) for site in sites.names])

    def _design(self, sites: Sites, site: str) -> Design:
        (table, people), schema, settings = self.cells(sites, site), Schema.from_dict(self.columns), sites.settings
        # The table has a picture's vector already, so no request makes the site load an encoder.
        schema = Schema(replace(each, encoder="") if isinstance(each, Score) else each for each in schema.values())
        graph = _shared_graph(sites, [self.column, *(each.source for each in schema.values())])
        encoded = schema.encode(table.assign(**schema.admitted(table))).T
        variables = plain_variables(schema, self.shares, settings)
        parts = [_channels(variable, values) for variable, values in zip(variables.values(), encoded, strict=True)]
        seen = np.repeat(~np.isnan(encoded.T), [each.shape[1] for each in parts], 1)
        channels, features = np.hstack(parts), self.dictionary(table[self.column])
        if not sites.gate.pools:  # nothing may set a few of this one site's people apart
            for at, each in enumerate(channels.T):
                apart = people[seen[:, at] & (each != np.median(each[seen[:, at]]) if seen[:, at].any() else False)]
                seen[:, at] &= apart.are_enough
            if not self.dictionary.width:
                rows, places = features.nonzero()
                features = (features * (people[rows].in_groups(places, self.dictionary.size) >= people.fewest)).tocsr()
        read = {each for node in graph.nodes for each in graph.pillow(node)}
        is_cause = np.repeat(
            [graph.node_of(each.source) in read for each in schema.values()], [each.shape[1] for each in parts]
        )
        channels, folds = centred(channels, seen), np.eye(FOLDS, dtype=bool)[folds_of(table)]
        return Design(features, channels, channels * is_cause, seen, folds, people.count)


def feature_sizes(own: list[Design]) -> Tensor:
    """What a row adds to a feature's sum, `(sites, features, 1)`, so that stretching a feature stretches its noise."""
    squares = [np.asarray((each.features * each.features).sum(0)) / max(1, len(each.folds)) for each in own]
    return torch.from_numpy(np.stack(squares)).sqrt().clamp(min=1)[..., None]


def centred(values: np.ndarray, seen: np.ndarray) -> np.ndarray:
    return ((values - (values * seen).sum(0) / seen.sum(0).clip(min=1)) * seen).astype(np.float32)


def _shared_graph(sites: Sites, names: list[str]) -> ADMG:
    if (stated := configured_graph(sites.settings)) is None:
        raise PolicyError("a study without a graph learns no scores")
    graph, federation = stated.extension(), sites.settings.federation
    if not {*agree_on_share(graph, federation.share, federation.accept_offer)} >= {*map(graph.node_of, names)}:
        raise PolicyError("scores are learned from shared mechanisms alone")
    return graph


class Gradients(Neighbours):
    """Each fold's part of the gradient of least squares, for the `targets` less what the `others` explain."""

    name = "wide_gradients"

    targets: list[int]
    others: str  # (channels, targets): the coefficients of the other channels

    def __call__(self, sites: Sites) -> Computed:
        own = self.designs(sites)
        residuals = [
            centred(self.residuals(each)[:, :, None] * each.folds[:, None], each.seen[:, self.targets, None])
            for each in own
        ]
        found = sum(
            each.features.T @ self.moderated(each, left).reshape(len(left), len(self.targets) * FOLDS)
            for each, left in zip(own, residuals, strict=True)
        )
        squares = sum(np.square(each).sum((0, 2), dtype=np.float64) for each in residuals)
        rows = sum(each.seen[:, self.targets].sum(0) for each in own)
        return {
            "by_fold": self.blurred(own, found, 1 / FOLDS, feature_sizes(own)),
            "squares": self.blurred(own, squares),
            "rows": self.sealed_sum(own, rows),
        }

    def residuals(self, design: Design) -> np.ndarray:
        others = as_array(self.others, design.channels.shape[1], len(self.targets))
        return centred(design.channels[:, self.targets] - design.causes @ others, design.seen[:, self.targets])


class Fits(Neighbours):
    """The scores that these `weights` give the folds that they didn't learn from.

    Their products with the targets follow from the blurred `Gradients`, so these sums hold no outcome.
    """

    name = "wide_fits"

    targets: list[int]
    learners: Annotated[int, Field(gt=0, le=MOST_LEARNERS)]
    weights: str  # (features, then channels; targets; learners; folds)

    def __call__(self, sites: Sites) -> Computed:
        own, found = self.designs(sites), list[dict[str, np.ndarray]]()
        for each in own:
            raw, left = self.predicted(each, self.weights)
            scores, held_out = raw.mean(-1), (left * each.folds[:, None, None]).sum(-1)
            found.append(
                {
                    "products": np.einsum("rta,rtb->tab", held_out, held_out, dtype=np.float64),
                    "rows": np.array(len(raw)),
                    "sums": raw.sum(0, dtype=np.float64),
                    "squares": np.einsum("rta,rtb->tab", scores, scores, dtype=np.float64),
                }
            )
        return {name: self.sealed_sum(own, sum(each[name] for each in found)) for name in found[0]}

    def predicted(self, design: Design, weights: str) -> tuple[np.ndarray, np.ndarray]:
        """`(rows, targets, learners, folds)`: the scores, and what the site and the other channels leave of them."""
        size, shape = self.dictionary.size, (len(self.targets), self.learners, FOLDS)
        both = as_array(weights, size + design.channels.shape[1], int(np.prod(shape)))
        raw = (design.features @ both[:size]).reshape(len(design.channels), *shape)
        return raw, centred(
            self.moderated(design, raw) + (design.causes @ both[size:]).reshape(raw.shape),
            design.seen[:, self.targets, None, None],
        )


class Curvatures(Fits):
    """The Gram matrix without each fold, times that fold's `directions`; and the `weights`' held-out squares."""

    name = "wide_curvatures"

    directions: str

    def __call__(self, sites: Sites) -> Computed:
        own, products, squares = self.designs(sites), np.zeros(()), np.zeros(())
        for each in own:
            fitted = (self.predicted(each, self.weights)[1] * each.folds[:, None, None]).sum(-1)
            squares = squares + np.square(fitted).sum(0, dtype=np.float64)
            moved = self.predicted(each, self.directions)[1] * ~each.folds[:, None, None]
            moved, shape = (
                centred(moved, each.seen[:, self.targets, None, None]),
                (len(moved), np.prod(moved.shape[1:])),
            )
            across = each.features.T @ self.moderated(each, moved).reshape(shape)
            products = products + np.vstack([across, each.causes.T @ moved.reshape(shape)])
        return {"products": self.sealed_sum(own, products), "squares": self.sealed_sum(own, squares)}
