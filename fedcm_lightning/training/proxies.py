"""The sites' side of training the proxies. One object serves one site on its own machine, or all in a simulation."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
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
from fedcm_lightning.models.proxies import Batch, GroupedBatch, ProxyStack
from fedcm_lightning.models.rows import Grouped, Rows, join_sites, side_by_side, similar_sizes
from fedcm_lightning.models.structure import Conditional, informative, proxy_conditionals, restarted
from fedcm_lightning.tables import Numeric
from fedcm_lightning.tables.agreement import Agreement
from fedcm_lightning.tables.columns import MARK, PERSON, SIZE, UNIT, WEIGHT
from fedcm_lightning.tables.declared import declared_type
from fedcm_lightning.tables.people import People
from fedcm_lightning.tables.types.period import FIRST
from fedcm_lightning.tables.types.survival import Survival
from fedcm_lightning.training.copies import IMPUTATIONS, Copies
from fedcm_lightning.training.growth.regression import Fit, Regression, Sample
from fedcm_lightning.training.growth.search import grow_alone
from fedcm_lightning.training.imputation import Imputation
from fedcm_lightning.training.loader import Loader
from fedcm_lightning.training.networks import ProxyNetworks, tunes
from fedcm_lightning.training.stage import Stage
from fedcm_lightning.training.tuning import PARTS, STRENGTHS, choose_strength, is_held_out, split_weights

MOST_GROWN_FROM = 2**16  # rows of all sites
SWEEPS = 5
HELD_OUT_BATCHES = 32
FULL_BATCHES = 3  # the sites together take no fewer rows in a step than so many batches hold


def _shuffled(secret: int, site: str, rows: int) -> np.ndarray:
    return np.random.default_rng(derive(secret, "rows", site)).permutation(rows)


def encode(
    agreement: Agreement, site: str, table: pd.DataFrame, secret: int, copies: Copies
) -> tuple[Rows, Tensor, Tensor]:
    """A site's rows, shuffled once and NaN where missing; and their `design` and `identity`, as `Trained` has them."""
    order = _shuffled(secret, site, len(table))
    units = table[UNIT].to_numpy()[order] if UNIT in table else order if SIZE in table else np.arange(len(table))
    sampling = table[WEIGHT].to_numpy()[order] if WEIGHT in table else np.ones(len(table))
    weights = copies.weights(units, derive(secret, "replicas", site)) * sampling / sampling.mean()
    by_column = torch.from_numpy(np.ascontiguousarray(agreement.schema.encode(table)[order].T))
    counts = torch.tensor([len(table)])
    rows = Rows(tuple(agreement.schema), by_column[None, None], torch.from_numpy(weights).float()[None], counts)
    identity = torch.from_numpy(table[[PERSON, MARK]].to_numpy(np.int64)[order].T.copy())
    return rows, torch.from_numpy(np.stack([units, sampling]).astype(np.float64))[None], identity[None]


def follow_up_as_read(agreement: Agreement, settings: Settings, table: pd.DataFrame) -> Tensor:
    """For each time to an event, each row's entry, its end, and its cause from 1 or else 0: `(columns, 3, rows)`.

    A row's code ends with the grid of times, whereas these end only where the study says `until`.
    """
    columns = [each for each in agreement.schema.values() if isinstance(each, Survival)]
    found = np.zeros((len(columns), 3, len(table)), np.float32)
    for own, column in zip(found, columns, strict=True):
        if column.name in table and (known := table[column.name].notna().to_numpy()).any():
            until = declared_type(column.name, settings.dataset.types).options.get("until", math.inf)
            ends, causes, entries, _ = zip(*table[column.name][known], strict=True)
            numbers = {each: 0 if each is None else 1 + column.cause_number(each) for each in {*causes}}
            own[:2, known] = np.minimum([entries, ends], until)
            own[2, known] = np.array([numbers[each] for each in causes]) * (np.array(ends) <= until)
    return torch.from_numpy(found)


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
        self.fewest = gate.smallest_count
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
        followed = [
            follow_up_as_read(self.agreement, self.settings, tables[site])[None, ..., _shuffled(secret, site, len(own))]
            for site, own in zip(self.sites, rows, strict=True)
        ]
        self.sizes = [
            torch.tensor(tables[site][SIZE].to_numpy()[_shuffled(secret, site, len(own))])[None, None]
            for site, own in zip(self.sites, rows, strict=True)
            if SIZE in tables[site]
        ]
        # Draws and noise are laid out along the rows of all the sites, so a study that has any is one group.
        draws = self.agreement.incomplete or restarted(self.variables) or self.agreement.noise or self.settings.private
        alike = draws or not self.settings.objective.likelihood
        groups = [[*range(len(rows))]] if alike else similar_sizes([*map(len, rows)])
        self._on_host = Grouped(groups, [join_sites([rows[at] for at in group]) for group in groups])
        self.design, self.identity, self.follow_up = (
            [side_by_side([each[at] for at in group]) for group in groups] for each in (design, identity, followed)
        )
        self.seen = self._on_host.map(lambda each: each.to(self.device))
        self.rows = self.seen.map(lambda each: replace(each, values=each.values.nan_to_num()))
        chain = proxy_conditionals(self.agreement.graph, self.variables)
        counted = informative(self.seen.parts[0], chain, self.agreement.incomplete)
        for name in restarted(self.variables):
            counted[name] = (self.seen.parts[0][FIRST] == 0) & counted.get(name, True)
        self._counted = {name: each.float() for name, each in counted.items()}

    def by_site(self, **by_group: Iterable[Tensor]) -> list[dict[str, Tensor]]:
        """Each site's own rows of the groups' tensors, on the CPU, with its `design`, `identity` and `sizes`."""
        tensors, found = {"design": self.design, "identity": self.identity, **by_group}, {}
        for group, rows, *parts in zip(self._on_host.groups, self._on_host.parts, *tensors.values(), strict=True):
            for at, (site, count) in enumerate(zip(group, rows.counts.tolist(), strict=True)):
                found[site] = {
                    name: each[at : at + 1, ..., :count].cpu() for name, each in zip(tensors, parts, strict=True)
                }
        return [found[at] | ({"sizes": self.sizes[at]} if self.sizes else {}) for at in sorted(found)]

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
        parts, share = self._on_host.parts, min(1.0, MOST_GROWN_FROM / self.agreement.rows)
        sites = self.by_site(values=(each.values for each in parts), weights=(each.weights for each in parts))
        counts = torch.tensor([each["values"].shape[-1] for each in sites])
        counts -= (counts * (1 - share)).long() // self.smallest_batch * self.smallest_batch
        values, weights, units, persons = (
            torch.cat([each[name][0, 0, ..., :count] for each, count in zip(sites, counts, strict=True)], -1)
            for name in ("values", "weights", "design", "identity")
        )
        columns = dict(zip(parts[0].columns, values, strict=True))
        return Sample(columns, weights, torch.repeat_interleave(counts), units.long(), persons)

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
        first, (folds, replicas) = self.by_site()[0], astuple(self.copies)
        units, people = first["design"][0, 0].long().numpy(), People(first["identity"][0, 0].numpy())
        count = len(units)
        parts = [units % folds == fold for fold in range(folds)]
        parts += [is_held_out(torch.from_numpy(units)).numpy()] * tunes(self.agreement, self.settings)
        found = [float(min(people[each].count, math.ceil(each.sum() / math.ceil(count / self.size)))) for each in parts]
        # With no more units than copies, each unit's part could be solved for.
        distinct, codes = np.unique(units, return_inverse=True)
        solvable = replicas and people.in_groups(codes, len(distinct)).min() < fewest
        return [*found, bool(solvable) * fewest * len(distinct) / (fewest + len(self.copies))]

    def stage(self, name: str) -> Stage:
        stage, tuning = super().stage(name), name == "tuning"
        weights = self._split(held_out=False) if tuning else [each.weights for each in self.seen.parts]
        copies = weights[0].shape[1] if self.hidden and self.copies.replicas and not tuning else 1
        self.rows = self.rows.map(lambda each: replace(each, values=each.values[:, :1].repeat(1, copies, 1, 1)))
        self.rows = self._weighted(weights)
        self._loaders = self._loaders_of(self.proxies.active, self.rows)
        self._chain = self._views(copies) if self.hidden else []
        self.proxies.validate = (lambda round_: self._validate(round_ * tuning)) if stage.validates else None
        if stage.validates:
            self._scored = self.tuned if tuning else [each for each in self.proxies.active if each.signature.replicated]
            unseen = self._split(held_out=True) if tuning else [*map(self.copies.left_out, weights)]
            self._held_out = self._loaders_of(self._scored, self._weighted(unseen))
        return replace(stage, batches=self.batches, after_restoring=self.settle_draws)

    def _split(self, held_out: bool) -> list[Tensor]:
        pairs = zip(self.seen.parts, self.design, strict=True)
        return [split_weights(rows, design[:, 0].long().to(self.device), held_out) for rows, design in pairs]

    def _weighted(self, weights: Sequence[Tensor]) -> Grouped:
        pairs = zip(self.rows.parts, weights, strict=True)
        return replace(self.rows, parts=[replace(rows, weights=each) for rows, each in pairs])

    def _loaders_of(self, stacks: Sequence[ProxyStack], rows: Grouped) -> list[Loader]:
        looks_up = bool(self.settings.objective.likelihood) and not self.settings.private
        return [Loader(stacks, each, self.size, self._counted, looks_up) for each in rows.parts]

    def _steps(self, loaders: Sequence[Loader], first: int, steps: int) -> Iterator[Sequence[Batch | GroupedBatch]]:
        for own, *others in zip(*(each.batches(first, steps) for each in loaders), strict=True):
            yield [GroupedBatch(self.rows.groups, each) for each in zip(own, *others, strict=True)] if others else own

    @cached_property
    def held_out_losses(self) -> dict[int, Tensor]:
        """By stack, the loss of each strength on the rows that it didn't see, `(conditionals, sites, strengths)`."""
        self._held_out[0].forget()
        steps = min(HELD_OUT_BATCHES, math.ceil(self.agreement.largest / self._held_out[0].size))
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
            [stack.losses(each)["generator"] for stack, each in zip(self._scored, batch, strict=True)]
            for batch in self._steps(self._held_out, first, steps)
        ]
        return [torch.stack(own).mean(0) for own in zip(*losses, strict=True)]

    def _validate(self, batch: int) -> Tensor:
        """Each site's loss on one batch, which each copy scores in the rows that it doesn't learn from."""
        if self.hidden:
            self._held_out[0].forget()
        return torch.cat([each.mean(1).view(-1, len(self.sites)) for each in self._losses(batch, 1)]).sum(0)

    def batches(self, round_: int) -> Iterator[Sequence[Batch | GroupedBatch]]:
        if self.hidden and (self.draws_cells or round_ % SWEEPS == SWEEPS - 1):
            self._imputation.redraw(self.rows.parts[0], self._chain, round_)
            self._loaders[0].forget()
        steps = self.settings.federation.local_steps
        return self._steps(self._loaders, round_ * steps, steps)

    def settle_draws(self) -> None:
        """Let the draws of the hidden cells catch up with proxies that were restored rather than trained."""
        for _ in range(SWEEPS if self.hidden else 0):
            self._imputation.redraw(self.rows.parts[0], self._chain)

    def imputed_rows(self) -> tuple[Grouped, list[Tensor]]:
        """The rows with one draw of each value that is missing or blurred, and any replicas' own draws."""
        rows = self.rows.map(lambda each: replace(each, values=each.values[:, :1].clone()))
        if hidden := sorted(self.agreement.incomplete | self.agreement.noise.keys()):
            imputation, chain = self._imputing(hidden), self._views(1)
            with seeded(self.settings.seed, "completed rows"):
                for _ in range(4 * SWEEPS):
                    imputation.redraw(rows.parts[0], chain)
        return rows, [each.values[:, 1 + self.copies.folds :][:, :IMPUTATIONS] for each in self.rows.parts]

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
        return Imputation(self._on_host.parts[0], hidden, noise, self.variables, self.agreement.incomplete, self.device)
