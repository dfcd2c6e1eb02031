"""The parties of a study, as they follow its decisions: a coordinator, which has no rows, and the sites."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import pad

import fedcm_lightning.federation.strategies  # noqa: F401
from fedcm_lightning.config.settings import Settings
from fedcm_lightning.data.sources import possible_outcomes
from fedcm_lightning.errors import ConfigError, DataError, PolicyError
from fedcm_lightning.federation.decisions import Agreed, Decision, Grown, Pooled, Sorted, Tuned
from fedcm_lightning.federation.strategy import STRATEGIES, Strategy
from fedcm_lightning.findings import Finding
from fedcm_lightning.gate.gate import Gate
from fedcm_lightning.gate.statistic import Entry, Statistic, Sum
from fedcm_lightning.images.model import TrainedImages
from fedcm_lightning.models.rows import in_order, side_by_side, similar_sizes, tally
from fedcm_lightning.models.structure import Conditional
from fedcm_lightning.tables.agreement import Agreement
from fedcm_lightning.tables.clusters import cluster_traces
from fedcm_lightning.tables.columns import DESIGN, MARK, PERSON, UNIT
from fedcm_lightning.tables.declared import declared_type
from fedcm_lightning.tables.discovery import without_dropped_cells
from fedcm_lightning.tables.own_notes import rare_cells, stray_zeros
from fedcm_lightning.tables.people import People
from fedcm_lightning.tables.protocol import REMOVED
from fedcm_lightning.tables.screening import Wild, without_wild_values
from fedcm_lightning.tables.types.period import period_of
from fedcm_lightning.training.growth.regression import Regression
from fedcm_lightning.training.trained import Trained

if TYPE_CHECKING:  # what trains is imported where it is built, so that a finished run answers without Lightning
    from fedcm_lightning.training.images import ImageNetworks, ImageTraining
    from fedcm_lightning.training.networks import ProxyNetworks
    from fedcm_lightning.training.proxies import LocalTraining
    from fedcm_lightning.training.stage import Stage
    from fedcm_lightning.training.stages import Stages

T = TypeVar("T")

IMAGE_STAGES = ("encoder", "generator", "styles")
MOST_NOTED = 5  # sites of a simulation whose rare labels are listed


class Party:
    """The networks of the sites `names`. A coordinator has those of one site, and keeps the aggregate in them."""

    agreement: Agreement
    proxies: ProxyNetworks
    images: Mapping[str, ImageNetworks]

    def __init__(self, names: Sequence[str], settings: Settings) -> None:
        if (algorithm := settings.federation.algorithm) not in STRATEGIES:
            raise ConfigError(f"federation.algorithm={algorithm} can't be used: choose {', '.join(STRATEGIES)}.")
        self.names, self.settings = tuple(names), settings

    def follow(self, decision: Decision) -> None:
        from fedcm_lightning.privacy.plan import Plan
        from fedcm_lightning.training.stages import find_device

        if isinstance(decision, Agreed):
            self.agreement = decision.agreement()
            self.plan = Plan.of(self.agreement, self.settings) if self.settings.private else None
            self.settings = self.plan.settings if self.plan else self.settings
            self._build(find_device(self.settings.trainer))  # all at once, so that a faulty network is found early
        elif isinstance(decision, Grown):
            self._prepare(None)
            self.proxies.start_from(decision.fits)
        elif isinstance(decision, Tuned):
            self.proxies.keep({index: torch.tensor(each)[:, None] for index, each in decision.strengths.items()})

    def stage(self, name: str) -> Stage:
        """`federation.algorithm` is for the proxies. The networks of images are plainly averaged."""
        from fedcm_lightning.federation.callback import rows_taking_part
        from fedcm_lightning.training.images import stage_name

        images = {stage_name(self.agreement, each, part): (each, part) for each in self.images for part in IMAGE_STAGES}
        self._prepare(images[name][0] if name in images else None)
        stage = self.images[images[name][0]].stage(images[name][1]) if name in images else self.proxies.stage(name)
        strategy = Strategy if name in images else STRATEGIES[self.settings.federation.algorithm]
        stage.pair.strategy = strategy(stage.weights(), self.settings.federation)
        stage.taking_part = lambda rows, round_: rows_taking_part(rows, self.settings, round_)
        everyone, privacy = [*self.agreement.sites], self.settings.privacy
        stage.named = () if privacy.secure_aggregation or self.settings.private else everyone
        if 0 < len(self.names) < len(everyone):
            stage.held = [*map(everyone.index, self.names)]
        return stage

    def _build(self, device: torch.device) -> None:
        from fedcm_lightning.training.images import ImageNetworks
        from fedcm_lightning.training.networks import ProxyNetworks

        agreement, settings, one = self.agreement, self.settings, [*self.agreement.sites][:1]
        self.images = {name: ImageNetworks(agreement, name, settings, one, device) for name in agreement.schema.images}
        self.proxies = ProxyNetworks(agreement, settings, one, device)

    def _prepare(self, image: str | None) -> None:
        """Before the stages of an image column, or those of the proxies."""


class Sites(Party):
    """The rows of one site on its own machine, or of all in a simulation. Only the `gate` reads them out."""

    proxies: LocalTraining
    images: Mapping[str, ImageTraining]
    trained: Trained
    earlier: Trained | None = None  # a finished run of the study, whose weights go on training

    def __init__(self, tables: Mapping[str, pd.DataFrame], settings: Settings, gate: Gate | None = None) -> None:
        super().__init__(list(tables), settings)
        self.gate, self.notes = gate or Gate.of(settings), list[Finding]()
        self.wild, self.design, self.as_read, self.people_at, self.people_held_out, held = {}, {}, {}, {}, {}, {}
        self._held_design, self.removed = (
            dict[str, pd.DataFrame](),
            {site: each.attrs.get(REMOVED) for site, each in tables.items()},
        )
        self.cluster_traces: dict[str, dict[str, Any]] = {}
        outcomes = possible_outcomes(settings) if tables else ()
        for site, table in tables.items():
            design, clusters = self._design(table), table.get(UNIT)
            table, self.wild[site] = table.drop(columns=[*DESIGN], errors="ignore"), dict[str, Wild]()
            if not settings.private:  # the declared ranges serve there
                table, self.wild[site] = without_wild_values(table, settings.dataset.types, outcomes)
            out = self.gate.held_out(site, design.get(UNIT, design[PERSON]), settings.holdout)
            people = People(design[PERSON].to_numpy(), self.gate.smallest_count, design[PERSON].duplicated().any())
            if clusters is not None and settings.dataset.nested is None:
                self.cluster_traces[site] = cluster_traces(clusters, self.comparable(table), people, self.sketch_key)
            self.gate.admit_rows(without_dropped_cells(settings, {site: table})[site].notna(), design, people, out)
            self.design[site], self.people_at[site], self.people_held_out[site] = (
                design[~out],
                people[~out],
                people[out],
            )
            self.as_read[site] = table[~out].reset_index(drop=True)  # before the zeros of dropout are blanked
            held[site], self._held_design[site] = table[out].reset_index(drop=True), design[out]
        if tables:
            self.gate.admit_training(self.people_at)
        self.tables = without_dropped_cells(settings, self.as_read)
        self.held_out = without_dropped_cells(settings, held)
        self.released_counts: dict[str, torch.Tensor] = {}  # of a private study, with their noise
        self._loaded: set[str | None] = set()
        self._cache: dict[str, tuple[Hashable, Any]] = {}

    @classmethod
    def of(cls, trained: Trained, gate: Gate | None = None) -> Sites:
        """The sites of a finished run, which have their encoded rows and no tables."""
        sites = cls({}, trained.settings, gate or Gate.of(trained.settings, finished=True))
        sites.names, sites.agreement, sites.trained = trained.sites, trained.agreement, trained
        return sites

    def follow(self, decision: Decision) -> None:
        from fedcm_lightning.privacy.training import PrivateTraining, gaps_note

        super().follow(decision)
        if isinstance(decision, Agreed):
            self._admit_labels()
            for site in self.names if (period := period_of(schema := self.agreement.schema)) else ():
                self.tables[site] = period.with_past(self.tables[site], self.design[site], schema)  # type: ignore[union-attr]
                self.held_out[site] = period.with_past(self.held_out[site], self._held_design[site], schema)  # type: ignore[union-attr]
            for site, design in self.design.items() if self.agreement.nested else ():
                self.design[site] = design.assign(**{UNIT: self.gate.units(f"{site} " + design[UNIT].astype(str))})
            self.notes += stray_zeros(self.agreement.schema, self.tables, self.people_at)
            self.notes += self.proxies.batch_note()
            self.notes += gaps_note(self.agreement, self.tables) if self.plan else []
        elif isinstance(decision, Pooled):
            assert isinstance(self.proxies, PrivateTraining)
            self.proxies.learn_from(decision.counts, self.released_counts)
        elif isinstance(decision, Sorted):
            centres = None if decision.centres is None else torch.tensor(decision.centres)
            self.tables = self.image(decision.column).sort(self.tables, centres, decision.evidence)

    def start_from(self, earlier: Trained) -> None:
        self.earlier = earlier
        for name, model in earlier.among(self.names).images.models.items():
            self.images[name].take_weights(model)

    def stage(self, name: str) -> Stage:
        stage = super().stage(name)
        if self.earlier and name in ("covariates", "proxies"):
            self.proxies.take_weights(self.earlier.proxies)
            stage.after_restoring()
        return stage

    @property
    def sketch_key(self) -> str:
        """Other declarations may change a few cells, so their sketches mustn't be comparable."""
        return repr((self.gate.common_secret, self.settings.dataset.types))

    def comparable(self, table: pd.DataFrame) -> pd.DataFrame:
        """Without pictures, which each site keeps under its own paths."""
        return table[[name for name in table if not declared_type(str(name), self.settings.dataset.types).image]]

    def image(self, column: str) -> ImageTraining:
        self._prepare(column)
        return self.images[column]

    def regression(self, conditional: Conditional) -> Regression:
        self._prepare(None)
        if conditional not in self.proxies.growing or conditional.column not in self.agreement.shared:
            raise PolicyError(f'the study grows no shared terms for "{conditional.column}" from those columns')
        return self.proxies.regression(conditional)

    def finish(self, stages: Stages) -> None:
        from fedcm_lightning.training.causal_model import train_causal_models

        finished = {name: each.finish() for name, each in self.images.items()}
        images = TrainedImages(*({name: each[part] for name, each in finished.items()} for part in (0, 1)))  # type: ignore[arg-type]
        self.trained = replace(train_causal_models(self.proxies, stages), images=images)
        for own, removed in zip(self.trained.own, self.removed.values(), strict=True):
            own |= {REMOVED: torch.tensor([removed], dtype=torch.float64)} if removed else {}

    def computed(self, statistic: Statistic) -> dict[str, Entry]:
        """Each group works out its sums alone, as each site of a deployment does, so that little is padded."""
        if statistic.on_device and hasattr(self, "trained") and (device := self.trained.device).type != "cpu":
            with device:
                there = self.cached("placed", None, lambda: Sites.of(self.trained.placed, self.gate))
                return {name: cast(Sum, each).cpu() for name, each in there.computed(statistic).items()}
        groups = similar_sizes(self.trained.counts.tolist()) if statistic.by_group and hasattr(self, "trained") else []
        if len(groups) < 2:
            return dict(statistic(self))
        found = [statistic(each) for each in self.cached("groups", None, lambda: [*map(self._among, groups)])]
        return {name: _joined([cast(Sum, each[name]) for each in found], groups) for name in found[0]}

    def people(self, rows: Tensor | None = None, identity: Tensor | None = None) -> Tensor:
        """The people who have a row where `rows`, `(sites, ..., rows)`, isn't zero; by default each site's.

        The rows are the first of a finished run's, unless their `identity` is given.
        """
        persons = (self.trained.identity if identity is None else identity)[:, 0]
        marked = self.trained.design[:, 1] > 0 if rows is None else rows != 0
        if not self.persons_repeat:
            return marked.sum(-1)
        persons = pad(persons, (0, marked.shape[-1] - persons.shape[-1]))
        index = persons.view(len(persons), *[1] * (marked.dim() - 2), -1).expand_as(marked)
        found = torch.zeros(*marked.shape[:-1], int(persons.max()) + 1)
        return found.scatter_add_(-1, index, marked.float()).count_nonzero(-1)

    def people_in(self, cells: Tensor, rows: Tensor, size: int) -> Tensor:
        """`people` for each of `size` cells, `(sites, any, size)`, from the cell that each of the `rows` is in."""
        if not self.persons_repeat:
            return tally(cells, (rows != 0).double(), size)
        return torch.stack([self.people(rows * (cells == at)) for at in range(size)], -1).double()

    def people_at_least(self, rows: Tensor) -> Tensor:
        """The fewest people that so many of each site's rows can be of, where it isn't known which rows they are."""
        return (rows / self._most_rows.view(-1, *[1] * (rows.dim() - 1))).ceil()

    def telling(self, terms: Tensor, present: Tensor, identity: Tensor | None = None) -> Tensor:
        """Which of a regression's `terms`, `(sites, terms, rows)`, set no few of the `present` rows' people apart.

        In a pool all do, since the agreed labels are those that enough people have in all.
        """
        if self.gate.pools or self.gate.smallest_count == 1:
            return torch.ones(*terms.shape[:2], 1, dtype=torch.bool)
        usual = terms.where(present > 0, torch.nan).nanmedian(-1, keepdim=True).values
        apart = self.people((terms != usual) & (present > 0), identity).unsqueeze(-1)
        return (apart == 0) | (apart >= self.gate.smallest_count)

    @property
    def persons_repeat(self) -> bool:
        return bool(self._most_rows.max() > 1)

    @cached_property
    def identity_as_read(self) -> Tensor:
        return side_by_side([torch.tensor(each.numbers)[None, None] for each in self.people_at.values()])

    @cached_property
    def _most_rows(self) -> Tensor:
        """Of any one person at each site."""
        if self.people_at:
            return torch.tensor([np.bincount(each.numbers, minlength=1).max() or 1 for each in self.people_at.values()])
        own = zip(self.trained.identity[:, 0], self.trained.rows.counts, strict=True)
        return torch.stack([persons[:count].bincount().max() for persons, count in own])

    def cached(self, slot: str, key: object, compute: Callable[[], T]) -> T:
        """For the statistics of one check or question, which share their work. A slot keeps its latest result."""
        key = key, self.gate.pools
        if slot not in self._cache or self._cache[slot][0] != key:
            self._cache[slot] = key, compute()
        return self._cache[slot][1]

    def _among(self, group: Sequence[int]) -> Sites:
        part = Sites.of(self.trained.among([self.names[at] for at in group]), self.gate)
        part.held_out, part.people_held_out = self.held_out, self.people_held_out
        return part

    def _build(self, device: torch.device) -> None:
        from fedcm_lightning.privacy.training import PrivateTraining
        from fedcm_lightning.training.images import ImageTraining
        from fedcm_lightning.training.proxies import LocalTraining

        agreement, settings, names = self.agreement, self.settings, self.names
        self.images = {
            name: ImageTraining(agreement, name, settings, names, device, self.gate) for name in agreement.schema.images
        }
        self.proxies = (
            PrivateTraining(self.plan, self.tables, device, self.gate)
            if self.plan
            else LocalTraining(agreement, settings, names, device, self.gate)
        )

    def _prepare(self, image: str | None) -> None:
        if image not in self._loaded:
            tables = {
                site: table.assign(**self.design[site].reset_index(drop=True)) for site, table in self.tables.items()
            }
            (self.proxies if image is None else self.images[image]).load(tables)
            self._loaded.add(image)

    def _design(self, table: pd.DataFrame) -> pd.DataFrame:
        """With clusters and persons as numbers. Unless they are named, each row is a person, marked by its place."""
        design, places = table.filter(DESIGN), np.arange(len(table))
        numbers = {UNIT: self.gate.units(design[UNIT])} if UNIT in design else {}
        numbers[PERSON] = pd.factorize(design[PERSON])[0] if PERSON in design else places
        return design.assign(**numbers, **{MARK: design.get(MARK, places)})

    def _admit_labels(self) -> None:
        """A label that too few people have goes no further than this."""
        schema, notes = self.agreement.schema, {name: list[Finding]() for name in self.agreement.schema}
        for site, table in self.tables.items():
            self.tables[site] = table.assign(**(admitted := schema.admitted(table)))
            for name in (each for each in admitted if getattr(schema[each], "coarse", False)):
                cells = table[name]
                if len(changed := cells[cells.notna() & (admitted[name].astype(object) != cells.astype(object))]):
                    notes[name].append(rare_cells(site, changed, schema[name]))
            gaps = {*table.columns[self.tables[site].isna().any()]} - self.agreement.incomplete
            for name in (each for each in schema if each in gaps and not self.plan):
                raise DataError(f'"{name}" no longer fits the agreed schema. Declare its type, and launch a new study.')
        self.notes += [note for each in notes.values() if len(each) <= MOST_NOTED for note in each]


def _joined(sums: Sequence[Sum], groups: Sequence[Sequence[int]]) -> Sum:
    """Without their `rows`: only a real site remembers those, and it is one group."""
    by_site = (name for name, each in vars(sums[0]).items() if torch.is_tensor(each) and name != "rows")
    joined: dict[str, Any] = {name: in_order([getattr(each, name) for each in sums], groups) for name in by_site}
    return replace(sums[0], rows=None, **joined)
