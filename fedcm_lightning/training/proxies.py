"""The sites' side of training the proxies. One object serves one site on its own machine, or all in a simulation."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple, replace
from functools import cached_property

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fedcm_lightning.config.randomness import derive, seeded
from fedcm_lightning.config.settings import Settings
from fedcm_lightning.findings import Finding
from fedcm_lightning.gate.gate import Gate
from fedcm_lightning.models.generator import Generator
from fedcm_lightning.models.layers import view_members
from fedcm_lightning.models.proxies import Batch
from fedcm_lightning.models.rows import Rows, join_sites, side_by_side
from fedcm_lightning.models.structure import Conditional, informative, proxy_conditionals
from fedcm_lightning.tables import Numeric
from fedcm_lightning.tables.agreement import Agreement
from fedcm_lightning.tables.design import MARK, PERSON, UNIT, WEIGHT
from fedcm_lightning.tables.people import People
from fedcm_lightning.training.copies import IMPUTATIONS, Copies
from fedcm_lightning.training.growth.regression import Fit, Regression, Sample
from fedcm_lightning.training.growth.search import grow_alone
from fedcm_lightning.training.imputation import Imputation
from fedcm_lightning.training.loader import Loader
from fedcm_lightning.training.networks import ProxyNetworks, draws_cells, tunes
from fedcm_lightning.training.stages import Stage
from fedcm_lightning.training.tuning import PARTS, STRENGTHS, choose_strength, is_held_out, split_weights

MOST_GROWN_FROM = 2**16  # rows of all sites
SWEEPS = 5
HELD_OUT_BATCHES = 32
FULL_BATCHES = 3  # the sites together take no fewer rows in a step than so many batches hold


def encode(
    agreement: Agreement, site: str, table: pd.DataFrame, secret: int, copies: Copies
) -> tuple[Rows, Tensor, Tensor]:
    """A site's rows, shuffled once and NaN where missing; and their `design` and `identity`, as `Trained` has them."""
    order = np.random.default_rng(derive(secret, "rows", site)).permutation(len(table))
    units = table[UNIT].to_numpy()[order] if UNIT in table else np.arange(len(table))
    sampling = table[WEIGHT].to_numpy()[order] if WEIGHT in table else np.ones(len(table))
    weights = copies.weights(units, derive(secret, "replicas", site)) * sampling / sampling.mean()
    by_column = torch.from_numpy(np.ascontiguousarray(agreement.schema.encode(table)[order].T))
    counts = torch.tensor([len(table)])
    rows = Rows(tuple(agreement.schema), by_column[None, None], torch.from_numpy(weights).float()[None], counts)
    identity = torch.from_numpy(table[[PERSON, MARK]].to_numpy(np.int64)[order].T.copy())
    return rows, torch.from_numpy(np.stack([units, sampling]).astype(np.float64))[None], identity[None]


def batch_size(agreement: Agreement, settings: Settings) -> int:
    """Of one site. The average of many sites' steps is steady enough with smaller batches."""
    size = settings.federation.batch_size * math.sqrt(max(1.0, agreement.largest / 4096))
    return math.ceil(size * min(1.0, max(1 / 8, FULL_BATCHES * agreement.largest / agreement.rows)))


class LocalTraining(ProxyNetworks):
    """The proxies with the rows that they learn from."""

    def __init__(
        self, agreement: Agreement, settings: Settings, sites: Sequence[str], device: torch.device, gate: Gate
    ) -> None:
        super().__init__(agreement, settings, sites, device)
        self.secret, self.smallest_batch = gate.secret, 2 * gate.smallest_batch(max(self.copies.folds, PARTS))
        self.fewest, self._draws_often = gate.smallest_count, draws_cells(agreement, settings)
        self._regressions: dict[Conditional, Regression] = {}
        self._own: dict[Conditional, list[tuple[range, Fit, Regression | None]]] = {}
        self.size = max(batch_size(agreement, settings), self.smallest_batch)  # a batch has at least half of it

    def batch_note(self) -> list[Finding]:
        note = (
            f"federation.batch_size is raised to {self.smallest_batch}, since a smaller batch would show single rows."
        )
        return [Finding("batch_raised", note)] * (self.settings.federation.batch_size < self.smallest_batch)

    def load(self, tables: Mapping[str, pd.DataFrame]) -> None:
        # Batches or folds of other sizes get another order, or their edges could be set one row apart.
        secret = derive(self.secret, self.size, self.copies.folds)
        sites = (encode(self.agreement, site, tables[site], secret, self.copies) for site in self.sites)
        rows, design, identity = zip(*sites, strict=True)
        self._on_host, self.design, self.identity = join_sites(rows), side_by_side(design), side_by_side(identity)
        self.seen = self._on_host.to(self.device)
        self.rows = replace(self.seen, values=self.seen.values.nan_to_num())
        chain = proxy_conditionals(self.agreement.graph, self.variables)
        counted = informative(self.seen, chain, self.agreement.incomplete)
        self._counted = {name: each.float() for name, each in counted.items()}

    def regression(self, conditional: Conditional) -> Regression:
        if conditional not in self._regressions:
            rows = Regression(
                conditional, self.variables, self._sample, len(self.sites), self.copies.folds, self.fewest
            )
            self._regressions[conditional] = rows
        return self._regressions[conditional]

    @cached_property
    def _sample(self) -> Sample:
        """The same share of each site's rows. They were shuffled, and are left out by the batch."""
        rows, share = self._on_host, min(1.0, MOST_GROWN_FROM / self.agreement.rows)
        counts = rows.counts - (rows.counts * (1 - share)).long() // self.smallest_batch * self.smallest_batch
        site, place = (torch.arange(len(rows)) < counts[:, None]).nonzero().T
        values = dict(zip(rows.columns, rows.values[site, 0, :, place].T, strict=True))
        units, persons = self.design[site, 0, place].long(), self.identity[site, 0, place]
        return Sample(values, rows.weights[site, 0, place], site, units, persons)

    def start_from(self, fits: Sequence[Fit]) -> None:
        """Each site first grows the terms of what it doesn't share."""
        unshared = [each for each in self.growing if each.column not in self.agreement.shared]
        for index in range(len(self.sites) * bool(unshared)):
            own = self._sample[self._sample.site == index]
            own = replace(own, site=0 * own.site)
            rows = {each: Regression(each, self.variables, own, 1, self.copies.folds, 1) for each in unshared}
            for fit in grow_alone(rows):
                self._own.setdefault(fit.conditional, []).append((range(index, index + 1), fit, rows[fit.conditional]))
        super().start_from(fits)

    def _fitted(self, conditional: Conditional) -> list[tuple[range, Fit, Regression | None]]:
        if conditional in self.fits:
            return [(range(len(self.sites)), self.fits[conditional], self.regression(conditional))]
        return self._own.get(conditional) or super()._fitted(conditional)

    def people_apart(self, fewest: int) -> list[float]:
        """At the first site, the people in each part of a batch that subtracting two copies' updates would show."""
        count, (folds, replicas) = int(self._on_host.counts[0]), astuple(self.copies)
        units, people = self.design[0, 0, :count].long().numpy(), People(self.identity[0, 0, :count].numpy())
        parts = [units % folds == fold for fold in range(folds)]
        parts += [is_held_out(torch.from_numpy(units)).numpy()] * tunes(self.agreement, self.settings)
        found = [float(min(people[each].count, math.ceil(each.sum() / math.ceil(count / self.size)))) for each in parts]
        # With no more units than copies, each unit's part could be solved for.
        distinct, codes = np.unique(units, return_inverse=True)
        solvable = replicas and people.in_groups(codes, len(distinct)).min() < fewest
        return [*found, bool(solvable) * fewest * len(distinct) / (fewest + len(self.copies))]

    def stage(self, name: str) -> Stage:
        stage, tuning = super().stage(name), name == "tuning"
        units = self.design[:, 0].long().to(self.device)
        weights = split_weights(self.seen, units, held_out=False) if tuning else self.seen.weights
        copies = weights.shape[1] if self.hidden and self.copies.replicas and not tuning else 1
        self.rows = replace(self.rows, values=self.rows.values[:, :1].repeat(1, copies, 1, 1), weights=weights)
        looks_up = bool(self.settings.objective.likelihood) and not self.settings.private
        self._loader = Loader(self.proxies.active, self.rows, self.size, self._counted, looks_up)
        self._chain = self._views(copies) if self.hidden else []
        self.proxies.validate = self._validate if tuning else None
        if tuning:
            held_out = replace(self.rows, weights=split_weights(self.seen, units, held_out=True))
            self._held_out = Loader(self.tuned, held_out, self.size, self._counted, looks_up)
        return replace(stage, batches=self.batches, after_restoring=self.settle_draws)

    @cached_property
    def held_out_losses(self) -> dict[int, Tensor]:
        """By stack, the loss of each strength on the rows that it didn't see, `(conditionals, sites, strengths)`."""
        self._held_out.forget()
        steps = min(HELD_OUT_BATCHES, math.ceil(self.agreement.largest / self._held_out.size))
        return {
            self.proxies.stacks.index(stack): each.view(-1, stack.sites, len(STRENGTHS))
            for stack, each in zip(self.tuned, self._losses(0, steps), strict=True)
        }

    def keep(self, strengths: Mapping[int, Tensor]) -> None:
        """The sites choose for themselves where nothing is shared."""
        own = {
            index: choose_strength(losses, stack.rows.view(-1, stack.sites))
            for index, losses in self.held_out_losses.items()
            if not (stack := self.proxies.stacks[index]).signature.shared
        }
        super().keep({**own, **strengths})

    @torch.no_grad()
    def _losses(self, first: int, steps: int) -> list[Tensor]:
        losses = [
            [stack.likelihood_loss(each) for stack, each in zip(self.tuned, batch, strict=True)]
            for batch in self._held_out.batches(first, steps)
        ]
        return [torch.stack(own).mean(0) for own in zip(*losses, strict=True)]

    def _validate(self, round_: int) -> Tensor:
        """Each site's loss on one batch, which each copy scores in the rows that it doesn't learn from."""
        if self.hidden:
            self._held_out.forget()
        return torch.cat([each.mean(1).view(-1, len(self.sites)) for each in self._losses(round_, 1)]).sum(0)

    def batches(self, round_: int) -> Iterator[Sequence[Batch]]:
        if self.hidden and (self._draws_often or round_ % SWEEPS == SWEEPS - 1):
            self._imputation.redraw(self.rows, self._chain, round_)
            self._loader.forget()
        steps = self.settings.federation.local_steps
        return self._loader.batches(round_ * steps, steps)

    def settle_draws(self) -> None:
        """Let the draws of the hidden cells catch up with proxies that were restored rather than trained."""
        for _ in range(SWEEPS if self.hidden else 0):
            self._imputation.redraw(self.rows, self._chain)

    def imputed_rows(self) -> tuple[Rows, Tensor]:
        """The rows with one draw of each value that is missing or blurred, and any replicas' own draws."""
        rows = replace(self.rows, values=self.rows.values[:, :1].clone())
        if hidden := sorted(self.agreement.incomplete | self.agreement.noise.keys()):
            imputation, chain = self._imputing(hidden), self._views(1)
            with seeded(self.settings.seed, "completed rows"):
                for _ in range(4 * SWEEPS):
                    imputation.redraw(rows, chain)
        return rows, self.rows.values[:, 1 + self.copies.folds :][:, :IMPUTATIONS]

    def _views(self, copies: int) -> list[Generator]:
        generators = self.proxies.generators()
        chain = proxy_conditionals(self.agreement.graph, self.variables)
        views = [view_members(generators[each], lambda p: p[:, :copies]) for each in chain]
        for each in views if self.device.type == "cpu" else ():  # an accelerator would wait for the answer
            each.network.rest_if_unused()
        return views

    @cached_property
    def _imputation(self) -> Imputation:
        return self._imputing(self.hidden)

    def _imputing(self, hidden: list[str]) -> Imputation:
        numeric = {name: column for name, column in self.agreement.schema.items() if isinstance(column, Numeric)}
        noise = {name: variance / numeric[name].std ** 2 for name, variance in self.agreement.noise.items()}
        return Imputation(self._on_host, hidden, noise, self.variables, self.agreement.incomplete, self.device)
