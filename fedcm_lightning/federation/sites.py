"""The parties of a study, as they follow its decisions: a coordinator, which has no rows, and the sites."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import pandas as pd
import torch

import fedcm_lightning.federation.strategies  # noqa: F401
from fedcm_lightning.agreement import Agreement
from fedcm_lightning.data.design import UNIT, WEIGHT
from fedcm_lightning.data.screening import Wild, without_wild_values
from fedcm_lightning.discovery import without_dropped_cells
from fedcm_lightning.errors import ConfigError, DataError
from fedcm_lightning.federation.decisions import Agreed, Decision, Pooled, Sorted, Tuned
from fedcm_lightning.federation.strategy import STRATEGIES, Strategy
from fedcm_lightning.images.model import TrainedImages
from fedcm_lightning.randomness import derive
from fedcm_lightning.settings import Settings
from fedcm_lightning.training.trained import Trained

if TYPE_CHECKING:  # what trains is imported where it is built, so that a finished run answers without Lightning
    from fedcm_lightning.training.images import ImageNetworks, ImageTraining
    from fedcm_lightning.training.networks import ProxyNetworks
    from fedcm_lightning.training.proxies import LocalTraining
    from fedcm_lightning.training.stages import Stage, Stages

T = TypeVar("T")

IMAGE_STAGES = ("encoder", "generator", "styles")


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
        elif isinstance(decision, Tuned):
            self.proxies.keep({index: torch.tensor(each)[:, None] for index, each in decision.strengths.items()})

    def stage(self, name: str) -> Stage:
        """`federation.algorithm` is for the proxies. The networks of images are plainly averaged."""
        from fedcm_lightning.training.images import stage_name

        images = {stage_name(self.agreement, each, part): (each, part) for each in self.images for part in IMAGE_STAGES}
        self._prepare(images[name][0] if name in images else None)
        stage = self.images[images[name][0]].stage(images[name][1]) if name in images else self.proxies.stage(name)
        strategy = Strategy if name in images else STRATEGIES[self.settings.federation.algorithm]
        stage.pair.strategy = strategy(stage.weights(), self.settings.federation)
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
    """The rows of one site on its own machine, or of all in a simulation. Only `statistic.release` reads them out."""

    proxies: LocalTraining
    images: Mapping[str, ImageTraining]
    trained: Trained

    def __init__(self, tables: Mapping[str, pd.DataFrame], settings: Settings, smallest_count: int = 1) -> None:
        super().__init__(list(tables), settings)
        self.smallest_count, self.notes = smallest_count, list[str]()
        self.wild, self.design, self.as_read, parts = {}, {}, {}, {}
        for site, table in tables.items():
            design = table.filter([UNIT, WEIGHT])
            table, self.wild[site] = table.drop(columns=design.columns), dict[str, Wild]()
            if not settings.private:  # the declared ranges serve there
                table, self.wild[site] = without_wild_values(table, settings.dataset.types)
            kept, _ = parts[site] = _hold_out(site, table.assign(**design), settings)
            self.design[site] = kept[design.columns]
            self.as_read[site] = kept.drop(columns=design.columns)  # before the zeros of dropout are blanked
        self.tables = without_dropped_cells(settings, self.as_read)
        self.held_out = without_dropped_cells(settings, {site: held for site, (_, held) in parts.items()})
        self.released_counts: dict[str, torch.Tensor] = {}  # of a private study, with their noise
        self._loaded: set[str | None] = set()
        self._cache: dict[str, tuple[Hashable, Any]] = {}

    @classmethod
    def of(cls, trained: Trained) -> Sites:
        """The sites of a finished run, which have their encoded rows and no tables."""
        sites = cls({}, trained.settings)
        sites.names, sites.agreement, sites.trained = trained.sites, trained.agreement, trained
        return sites

    def follow(self, decision: Decision) -> None:
        from fedcm_lightning.privacy.training import PrivateTraining, gaps_note

        super().follow(decision)
        if isinstance(decision, Agreed):
            self.tables = {site: self._with_agreed_labels(site, table) for site, table in self.tables.items()}
            self.notes += gaps_note(self.agreement, self.tables) if self.plan else []
        elif isinstance(decision, Pooled):
            assert isinstance(self.proxies, PrivateTraining)
            self.proxies.learn_from(decision.counts, self.released_counts)
        elif isinstance(decision, Sorted):
            centres = None if decision.centres is None else torch.tensor(decision.centres)
            self.tables = self.image(decision.column).sort(self.tables, centres, decision.evidence)

    def image(self, column: str) -> ImageTraining:
        self._prepare(column)
        return self.images[column]

    def finish(self, stages: Stages) -> None:
        from fedcm_lightning.training.causal_model import train_causal_models

        finished = {name: each.finish() for name, each in self.images.items()}
        images = TrainedImages(*({name: each[part] for name, each in finished.items()} for part in (0, 1)))  # type: ignore[arg-type]
        self.trained = replace(train_causal_models(self.proxies, stages), images=images)

    def cached(self, slot: str, key: object, compute: Callable[[], T]) -> T:
        """For the statistics of one check or question, which share their work. A slot keeps its latest result."""
        if slot not in self._cache or self._cache[slot][0] != key:
            self._cache[slot] = key, compute()
        return self._cache[slot][1]

    def _build(self, device: torch.device) -> None:
        from fedcm_lightning.privacy.training import PrivateTraining
        from fedcm_lightning.training.images import ImageTraining
        from fedcm_lightning.training.proxies import LocalTraining

        agreement, settings, names = self.agreement, self.settings, self.names
        self.images = {
            name: ImageTraining(agreement, name, settings, names, device) for name in agreement.schema.images
        }
        self.proxies = (
            PrivateTraining(self.plan, self.tables, device)
            if self.plan
            else LocalTraining(agreement, settings, names, device)
        )

    def _prepare(self, image: str | None) -> None:
        if image not in self._loaded:
            tables = {site: table.assign(**self.design[site]) for site, table in self.tables.items()}
            (self.proxies if image is None else self.images[image]).load(tables)
            self._loaded.add(image)

    def _with_agreed_labels(self, site: str, table: pd.DataFrame) -> pd.DataFrame:
        """A label that was too rare to send, and that no other site sent, is a missing cell."""
        schema = self.agreement.schema
        labelled = table[[name for name in table if name in schema and name not in schema.images]]
        known = schema.without_unknown(labelled)
        for name, lost in (labelled.count() - known.count()).items():
            if lost:
                self.notes.append(
                    f'"{name}" is taken as missing in {lost} of the rows of "{site}", whose labels are rarer than its '
                    "smallest_count. To use them, list all the levels in dataset.types."
                )
            if not self.plan and name not in self.agreement.incomplete and known[name].isna().any():
                raise DataError(f'"{name}" no longer fits the agreed schema. Declare its type, and launch a new study.')
        return table.assign(**known)


def _hold_out(site: str, table: pd.DataFrame, settings: Settings) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The rows to train on, and those to score on. A cluster stays whole, and no value decides which are which."""
    if not settings.holdout:
        return table, table[:0]
    units = pd.factorize(table[UNIT])[0] if UNIT in table else np.arange(len(table))
    order = np.random.default_rng(derive(settings.seed, "holdout", site)).permutation(units.max() + 1)
    out = order[units] < int(settings.holdout * len(order))
    return table[~out].reset_index(drop=True), table[out].reset_index(drop=True)
