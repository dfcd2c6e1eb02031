"""The sites' side of training the proxies. One object serves one site on its own machine, or all in a simulation."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fedcm_lightning.data import Numeric
from fedcm_lightning.errors import ConfigError, DataError
from fedcm_lightning.federation.completion import Completion
from fedcm_lightning.federation.feed import Feed
from fedcm_lightning.federation.study import Study
from fedcm_lightning.federation.tuning import FOLDS, STRENGTHS, UNTUNED, fold_weights
from fedcm_lightning.models.generator import Generator
from fedcm_lightning.models.layers import view_members
from fedcm_lightning.models.pair import Schedule
from fedcm_lightning.models.proxies import Bank, Batch, Proxies, group
from fedcm_lightning.models.rows import Rows, stack
from fedcm_lightning.models.structure import Conditional, covariate_columns, proxy_conditionals
from fedcm_lightning.models.variables import Variables, variables_of
from fedcm_lightning.randomness import derive, seeded
from fedcm_lightning.settings import Settings

REDRAWN_PER_ROUND = 4096
SWEEPS = 5
HELD_OUT_BATCHES = 32


def study_variables(study: Study, settings: Settings) -> Variables:
    return variables_of(study.schema, study.shares, settings.model.components)


def study_conditionals(study: Study, variables: Variables) -> tuple[Conditional, ...]:
    """The proxies of the study's graph, then those that only another orientation of its undirected edges needs."""
    graphs = (study.graph, *study.orientations)
    return tuple(dict.fromkeys(each for graph in graphs for each in proxy_conditionals(graph, variables)))


def encode(study: Study, site: str, table: pd.DataFrame, settings: Settings) -> Rows:
    """A site's rows, shuffled once and NaN where missing. Each replica but the first is a Poisson bootstrap."""
    random = np.random.default_rng(derive(settings.seed, "rows", site))
    values = study.schema.encode(table)[random.permutation(len(table))]
    weights = random.poisson(1.0, (1 + settings.intervals.replicas, len(table))).astype(np.float32)
    weights[0] = 1
    by_column = torch.from_numpy(np.ascontiguousarray(values.T))
    return Rows(tuple(study.schema), by_column[None, None], torch.from_numpy(weights)[None], torch.tensor([len(table)]))


def batch_size(study: Study, settings: Settings) -> int:
    largest = max(site.rows for site in study.sites.values())
    return round(settings.federation.batch_size * math.sqrt(max(1.0, largest / 4096)))


def contributions(study: Study, conditional: Conditional) -> dict[str, int]:
    """The rows that each site brings to a conditional: none where it lacks one of the columns."""
    needed = (conditional.column, *conditional.inputs)
    rows = {name: site.rows * site.absent.isdisjoint(needed) for name, site in study.sites.items()}
    if conditional.column in study.shared and not any(rows.values()):
        raise DataError(
            f'No site has all of {", ".join(needed)}, so the mechanism of "{conditional.column}" can\'t be learned. '
            "At least one site must record these columns together."
        )
    return rows


class LocalTraining:
    """The proxies of the sites in `tables`, and the batches that they learn from, through tuning and then fitting."""

    def __init__(
        self, study: Study, tables: Mapping[str, pd.DataFrame], settings: Settings, device: torch.device
    ) -> None:
        self.study, self.settings, self.sites = study, settings, list(tables)
        self.variables = study_variables(study, settings)
        self.seen = stack([encode(study, site, table, settings) for site, table in tables.items()]).to(device)
        self.rows = replace(self.seen, values=self.seen.values.nan_to_num())
        conditionals = study_conditionals(study, self.variables)
        # A missing cell that no proxy reads says nothing about its row, so it needs no draw while training.
        unread = study.incomplete - study.noise.keys() - {name for each in conditionals for name in each.inputs}
        self._counted = {name: (~self.seen[name].isnan()).float() for name in unread}
        self._hidden = sorted((study.incomplete | study.noise.keys()) - unread)
        by_likelihood = bool(settings.objective.likelihood)
        if self._hidden and not by_likelihood:
            raise ConfigError(
                f'Learning from the missing or noisy cells of "{self._hidden[0]}" takes a likelihood, which '
                f"objective={settings.objective.name} lacks. Use objective=hybrid or objective=likelihood."
            )
        unreplicated = () if study.partial.undirected_edges else covariate_columns(study.graph)
        with seeded(settings.seed, "proxies"):
            banks = [
                Bank(kind, members, self.variables, settings.model.hidden, self._rows_behind(members))
                for kind, members in group(conditionals, self.variables, study.shared, unreplicated).items()
            ]
            for bank in banks:
                bank.set_strength(torch.tensor(UNTUNED))
                if not by_likelihood:
                    bank.add_critic(settings.objective, settings.critics.hidden)
        self.proxies = Proxies(
            banks, settings.federation.proximal if settings.federation.algorithm == "fedprox" else 0.0
        )
        self.proxies.objective = settings.objective
        self.proxies.to(device)

    @property
    def tunes(self) -> bool:
        return bool(self.settings.objective.likelihood and self.settings.federation.tuning_rounds and self.replicated)

    @property
    def loss_measures_fit(self) -> bool:
        """Not against critics, nor while hidden cells are redrawn. Under privacy, no loss may decide anything."""
        return bool(self.settings.objective.likelihood) and not self._hidden and self.settings.privacy.epsilon is None

    @property
    def replicated(self) -> list[Bank]:
        return [bank for bank in self.proxies.banks if bank.kind.replicated]

    def start_tuning(self) -> None:
        """Each replica is now one strength of the perceptron's decay, trained without one fold of the rows."""
        strengths = torch.tensor(STRENGTHS, device=self.rows.values.device).repeat_interleave(FOLDS)
        for bank in self.replicated:
            bank.replicate(len(strengths))
            bank.share_of_rows = 1 - 1 / FOLDS
            bank.set_strength(strengths[:, None, None])
        for bank in self.proxies.banks:  # the others wait for the next stage, unless hidden cells are drawn from them
            bank.requires_grad_(bank.kind.replicated or bool(self._hidden))
        self._start(fold_weights(self.rows, held_out=False), self.settings.federation.tuning_rounds, copies=1)

    @torch.no_grad()
    def held_out_losses(self) -> dict[Bank, Tensor]:
        """The loss of each strength on the rows that it didn't see, `(conditionals, sites, strengths)`."""
        rows = replace(self.rows, weights=fold_weights(self.rows, held_out=True))
        feed = Feed(self.replicated, rows, self._feed.size, self._counted)
        steps = min(HELD_OUT_BATCHES, math.ceil(max(site.rows for site in self.study.sites.values()) / feed.size))
        losses = [
            [bank.likelihood_loss(each) for bank, each in zip(feed.banks, batch, strict=True)]
            for batch in feed.batches(0, steps)
        ]
        return {
            bank: torch.stack(own).mean(0).view(-1, bank.sites, len(STRENGTHS), FOLDS).mean(-1)
            for bank, own in zip(feed.banks, zip(*losses, strict=True), strict=True)
        }

    def start_fitting(self, chosen: Mapping[Bank, Tensor]) -> None:
        """Go on from each conditional's `chosen` strength. Each replica is now one bootstrap of the rows."""
        replicas = self.seen.weights.shape[1]
        self.proxies.requires_grad_(True)
        for bank, strength in chosen.items():
            bank.keep(strength.expand(-1, bank.sites).flatten() * FOLDS)
        for bank in self.replicated:
            bank.replicate(replicas)
            bank.share_of_rows = 1.0
        self._start(self.seen.weights, self.settings.federation.rounds, copies=replicas if self._hidden else 1)

    def batches(self, round_: int) -> Iterator[list[Batch]]:
        if self._hidden:
            count = max(REDRAWN_PER_ROUND, math.ceil(len(self.rows) / 3))
            start = round_ % math.ceil(len(self.rows) / count) * count
            self._completion(self._hidden).redraw(self.rows, self._chain, start, count)
            self._feed.forget()
        steps = self.settings.federation.local_steps
        return self._feed.batches(round_ * steps, steps)

    def settle_draws(self) -> None:
        """Let the draws of the hidden cells catch up with proxies that were restored rather than trained."""
        for _ in range(SWEEPS if self._hidden else 0):
            self._completion(self._hidden).redraw(self.rows, self._chain, 0, len(self.rows))

    def completed_rows(self) -> Rows:
        """The rows with one draw of each true value that is missing or blurred."""
        rows = replace(self.rows, values=self.rows.values[:, :1].clone())
        if hidden := sorted(self.study.incomplete | self.study.noise.keys()):
            completion, chain = self._completion(hidden), self._views(1)
            with seeded(self.settings.seed, "completed rows"):
                for _ in range(4 * SWEEPS):
                    completion.redraw(rows, chain, 0, len(rows))
        return rows

    def _start(self, weights: Tensor, rounds: int, copies: int) -> None:
        federation = self.settings.federation
        self.rows = replace(self.rows, values=self.rows.values[:, :1].repeat(1, copies, 1, 1), weights=weights)
        self.proxies.schedule = Schedule(rounds, federation.local_steps, federation.lr, self.settings.critics.lr)
        self._feed = Feed(self.proxies.active, self.rows, batch_size(self.study, self.settings), self._counted)
        self._chain = self._views(copies) if self._hidden else []

    def _views(self, replicas: int) -> list[Generator]:
        generators = self.proxies.generators()
        chain = proxy_conditionals(self.study.graph, self.variables)
        return [view_members(generators[each], lambda p: p[:, :replicas]) for each in chain]

    def _completion(self, hidden: list[str]) -> Completion:
        numeric = {name: column for name, column in self.study.schema.items() if isinstance(column, Numeric)}
        noise = {name: variance / numeric[name].std ** 2 for name, variance in self.study.noise.items()}
        return Completion(self.seen.values, hidden, noise, self.variables)

    def _rows_behind(self, conditionals: list[Conditional]) -> Tensor:
        pooled = {
            each: sum(contributions(self.study, each).values())
            for each in conditionals
            if each.column in self.study.shared
        }
        return torch.tensor(
            [[pooled.get(each, self.study.sites[site].rows) for site in self.sites] for each in conditionals]
        )
