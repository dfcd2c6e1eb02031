"""What the sites agree on before any training. It is worked out from their summaries alone."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

from fedcm_lightning.config.settings import Federation
from fedcm_lightning.errors import ConfigError, DataError, closest
from fedcm_lightning.graph import ADMG, PartialGraph, agree_on_share
from fedcm_lightning.graph.alternatives import Discovery
from fedcm_lightning.tables import Discrete, Numeric, Schema, SiteSummary, agree
from fedcm_lightning.tables.columns import ColumnType, Parts
from fedcm_lightning.tables.harmonisation import REST, Rest, all_parts
from fedcm_lightning.tables.labels import OTHER, level_key
from fedcm_lightning.tables.summary import Remainder
from fedcm_lightning.tables.types.date import Date
from fedcm_lightning.tables.types.survival import Survival
from fedcm_lightning.tables.visits import in_periods

MOST_ORIENTATIONS = 1024

Noise = float | Mapping[str, float] | None


@dataclass(frozen=True)
class SiteCounts:
    rows: int
    observed: dict[str, int]  # the cells of each column that hold a value

    @property
    def absent(self) -> frozenset[str]:
        return frozenset(name for name, cells in self.observed.items() if not cells)


@dataclass(frozen=True)
class Agreement:
    partial: PartialGraph
    schema: Schema
    shares: dict[str, list[float]]  # of each level of each discrete column, over all sites
    shared: frozenset[str]  # columns
    sites: dict[str, SiteCounts]
    noise: dict[str, float]  # the variance of the added noise, in the user's units, of each column that has any
    site_level: frozenset[str] = frozenset()  # the columns that vary between sites and within none
    discovery: Discovery | None = None  # of a graph that was discovered
    answers: bool = False  # whether a private study keeps a share of its budget for an answer
    randomised: frozenset[str] = frozenset()  # the columns that were assigned at random
    nested: bool = False  # whether clusters of the same name at two sites are different ones

    @cached_property
    def graph(self) -> ADMG:
        """The graph that the causal model is trained on: with undirected edges, one of the `orientations`."""
        return self.partial.extension()

    @cached_property
    def orientations(self) -> tuple[ADMG, ...]:
        return self.partial.orientations(MOST_ORIENTATIONS)

    @property
    def rows(self) -> int:
        return sum(site.rows for site in self.sites.values())

    @cached_property
    def incomplete(self) -> frozenset[str]:
        gaps = (name for site in self.sites.values() for name in self.schema if site.observed[name] < site.rows)
        return frozenset(gaps).union(name for name, column in self.schema.items() if column.loses_cells)

    def gaps(self, name: str) -> int:
        """The column's missing cells. A visit's cell that doesn't exist, since its person had left, is none."""
        periods = (each for each in self.schema.values() if isinstance(each, Survival) and each.visit)
        period = next((each.name for each in periods if name in (each.name, *each.visit)), None)
        return sum(
            max(0, (site.observed[period] if period else site.rows) - site.observed[name])
            for site in self.sites.values()
        )

    @property
    def largest(self) -> int:
        return max(site.rows for site in self.sites.values())

    def contributions(self, column: str, inputs: Sequence[str]) -> dict[str, int]:
        """The rows that each site brings to a column's proxy: none where it lacks one of the columns."""
        needed = (column, *inputs)
        rows = {name: site.rows * site.absent.isdisjoint(needed) for name, site in self.sites.items()}
        if column in self.shared and not any(rows.values()):
            raise DataError(
                f'No site has all of {", ".join(needed)}, so the mechanism of "{column}" can\'t be learned. '
                "At least one site must record these columns together."
            )
        return rows

    def has_site_term(self, column: str, inputs: Sequence[str]) -> bool:
        """Beside a cause that each site holds fixed, such a term would take over that cause's effect."""
        fixed = self.site_level.intersection((column, *inputs))
        in_blocks = all(len(self.graph.columns(self.graph.node_of(name))) > 1 for name in fixed)
        return len(self.sites) > 1 and column in self.shared and in_blocks

    def to_dict(self) -> dict[str, Any]:
        """All but the graph, for JSON."""
        sites = {name: asdict(site) for name, site in self.sites.items()}
        return self.schema.to_dict() | {
            "shares": self.shares,
            "shared": sorted(self.shared),
            "sites": sites,
            "noise": self.noise,
            "site_level": sorted(self.site_level),
            "discovery": self.discovery and self.discovery.model_dump(),
            "answers": self.answers,
            "randomised": sorted(self.randomised),
            **({"nested": True} if self.nested else {}),
        }

    @classmethod
    def from_dict(cls, partial: PartialGraph, saved: Mapping[str, Any]) -> "Agreement":
        sites = {name: SiteCounts(**site) for name, site in saved["sites"].items()}
        shared, site_level = frozenset(saved["shared"]), frozenset(saved.get("site_level", ()))
        schema, discovery = Schema.from_dict(saved), Discovery(**saved["discovery"]) if saved.get("discovery") else None
        design = bool(saved.get("answers")), frozenset(saved.get("randomised", ())), bool(saved.get("nested"))
        return cls(partial, schema, saved["shares"], shared, sites, saved["noise"], site_level, discovery, *design)


def agree_on_model(
    partial: PartialGraph,
    summaries: Mapping[str, SiteSummary],
    federation: Federation,
    types: Mapping[str, Any] | None = None,
    noise: Noise = None,
    kinds: int = 0,
    rest: Rest = None,
) -> Agreement:
    graph = partial.extension()
    nodes = agree_on_share(graph, federation.share, federation.accept_offer)
    shared = frozenset(name for node in nodes for name in graph.columns(node))
    schema = agree(summaries, graph.all_columns, types, kinds, rest)
    sites = {
        site: SiteCounts(each.rows, {name: each.observed(name) for name in schema}) for site, each in summaries.items()
    }
    for name, site in sites.items():
        if unshared := sorted(site.absent - shared):
            raise DataError(
                f'Site "{name}" has no values of "{unshared[0]}", and that mechanism isn\'t shared, so the site can\'t '
                f'take it from the federation. Add "{graph.node_of(unshared[0])}" to federation.share, or supply the '
                "column."
            )
    for name in (name for name, column in schema.items() if column.kind == "survival"):
        if graph.children(node := graph.node_of(name)) or len(graph.columns(node)) > 1:
            raise ConfigError(f'"{name}" is a time to an event, so it must be a node of its own, without children.')
    variances = _noise_variances(schema, noise)
    # Noise carries readings past any limit, and hides whether the true values have one.
    free: dict[str, Any] = {"low": None, "high": None, "integer": False, "zero_spike": False}
    free |= {"knots": (), "knot_scores": ()}
    schema = Schema(
        replace(column, **free | {"kind": column.kind if isinstance(column, Date) else "continuous"})
        if name in variances
        else column
        for name, column in schema.items()
    )
    parts = {name: all_parts(summaries, name, rest) for name in schema}
    shares = {
        name: _level_shares(each, parts[name], rest) for name, each in schema.items() if isinstance(each, Discrete)
    }
    site_level = frozenset(name for name in schema if _is_site_level(parts[name], (rest or {}).get(name)))
    return Agreement(partial, schema, shares, shared, sites, variances, site_level)


def with_visits(agreement: Agreement, measured_at: Mapping[str, float]) -> Agreement:
    """With the time to an event cut into periods. About as many people reach a visit as have its fullest column."""
    partial, columns = in_periods(agreement.partial, agreement.schema, measured_at)
    schema = Schema(columns[name] for name in partial.extension().all_columns)

    def observed(site: SiteCounts, column: ColumnType) -> int:
        visit = column.visit if isinstance(column, Survival) else ()
        return min(site.observed[column.source], max((site.observed[name] for name in visit), default=site.rows))

    sites = {
        name: replace(site, observed={each.name: observed(site, each) for each in schema.values()})
        for name, site in agreement.sites.items()
    }
    shared = frozenset(name for name, each in schema.items() if each.source in agreement.shared)
    return replace(agreement, partial=partial, schema=schema, shared=shared, sites=sites)


def _is_site_level(parts: Parts, rest: Remainder | None) -> bool:
    held = {
        site: [level for level, count in zip(part.levels, part.counts, strict=True) if count]
        or ([part.mean] if part.numeric and not part.variance else [])
        for site, part in parts.items()
        if not part.type
    }
    if (rest and rest.mixed) or any(len(each) != 1 for site, each in held.items() if site != REST):
        return False
    return held.get(REST) == [] or len({level_key(level) for each in held.values() for level in each}) > 1


def _level_shares(column: Discrete, parts: Parts, rest: Rest) -> list[float]:
    counts = [1.0] * len(column.levels)
    merged = [(OTHER, rest[column.name].merged)] if rest and column.name in rest else []
    for level, count in (
        *merged,
        *(each for own in parts.values() for each in zip(own.levels, own.counts, strict=True)),
    ):
        if (index := column.index(level)) is not None:
            counts[index] += count
    total = sum(counts)
    return [count / total for count in counts]


def _noise_variances(schema: Schema, noise: Noise) -> dict[str, float]:
    """One value stands for every numeric column."""
    if noise is None:
        return {}
    numeric = {name: column for name, column in schema.items() if isinstance(column, Numeric)}
    stated = dict(noise) if isinstance(noise, Mapping) else dict.fromkeys(numeric, noise)
    if noise and not stated:
        raise ConfigError("dataset.noise_variance is set, but no column is continuous.")
    for name, variance in stated.items():
        if name not in schema:
            raise ConfigError(
                f'dataset.noise_variance names "{name}", which is not in the graph{closest(name, schema)}.'
            )
        if not isinstance(variance, int | float) or not variance >= 0:
            raise ConfigError(f'dataset.noise_variance of "{name}" must be a number from 0 up, not {variance!r}.')
        if variance and name not in numeric:
            raise ConfigError(
                f'dataset.noise_variance names "{name}", which is {schema[name].describe()}, not continuous.'
            )
        if variance and variance >= numeric[name].std ** 2:
            raise DataError(
                f'The stated noise variance of "{name}", {variance:g}, is at least its whole variance, '
                f"{numeric[name].std ** 2:.3g}. Check dataset.noise_variance: it is a variance, in the column's own "
                "units."
            )
    return {name: float(variance) for name, variance in stated.items() if variance}
