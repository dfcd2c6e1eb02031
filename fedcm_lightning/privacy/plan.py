"""How a private study spends its budget. The plan reads the agreed study alone, so every party works out the same."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import median

from fedcm_lightning.config.settings import Intervals, Settings
from fedcm_lightning.findings import Finding
from fedcm_lightning.models.structure import Conditional
from fedcm_lightning.models.variables import variables_for
from fedcm_lightning.privacy.budget import Multipliers, multipliers
from fedcm_lightning.tables.agreement import Agreement
from fedcm_lightning.tables.labels import listing
from fedcm_lightning.training.networks import signatures

# The mean count of a table's cells, over the noise's standard deviation. Below it, many cells are clipped at zero,
# which biases the fit by more than the replicas show.
LEAST_SIGNAL_TO_NOISE = 3.0
FEWEST_STEPS = 150  # no check of the fit is covered, so nothing else would show that it hasn't settled


@dataclass(frozen=True)
class Plan:
    """The shared conditionals that learn from `tables` of counts, with their shapes, and those that learn `by_rows`."""

    agreement: Agreement
    asked: Settings
    tables: dict[Conditional, tuple[int, ...]]  # the levels of the column, then those of each input
    by_rows: tuple[Conditional, ...]

    @classmethod
    def of(cls, agreement: Agreement, settings: Settings) -> "Plan":
        variables = variables_for(agreement, settings)
        stacks = signatures(agreement, variables).items()
        shared = [(each, signature.cells) for signature, members in stacks if signature.shared for each in members]
        tables = {
            each: tuple(variables[name].levels for name in (each.column, *each.inputs))
            for each, cells in shared
            if cells
        }
        return cls(agreement, settings, tables, tuple(each for each, cells in shared if not cells))

    @property
    def noise(self) -> Multipliers:
        fixed = self.asked.graph.discover, self.agreement.answers
        return multipliers(self.asked.privacy, len(self.tables), len(self.by_rows), self._steps, *fixed)

    @property
    def count_sd(self) -> float:
        """A row adds 1 to one cell of each table."""
        return self.noise.counts * math.sqrt(len(self.tables))

    @property
    def gradient_sd(self) -> float:
        """A row adds one clipped gradient to each mechanism."""
        return self.noise.gradients * self.asked.privacy.clip * math.sqrt(len(self.by_rows))

    @property
    def settings(self) -> Settings:
        """Held-out losses aren't covered, so nothing is tuned. Replicas that would miss the noise aren't trained.

        No fold is trained either: `folds` is left only to say that the doubly robust correction takes their place.
        """
        stated, drowned = self.asked.intervals, {"site_effects": "none"} if self._drowns_site_terms else {}
        federation = self.asked.federation.model_copy(update={"tuning_rounds": 0, **drowned})
        intervals = Intervals(replicas=stated.replicas)
        if self._uncovered and stated.replicas != 0:
            intervals = Intervals(folds=stated.folds, replicas=0)
        return self.asked.model_copy(update={"federation": federation, "intervals": intervals})

    @property
    def statement(self) -> str:
        noise, privacy = self.noise, self.asked.privacy
        releases = [f"its summary (noise multiplier {noise.summary:.3g})"]
        if noise.discovery:
            releases.append(f"the moments for discovery ({noise.discovery:.3g})")
        if self.tables:
            releases.append(f"the counts behind {_names(self.tables)} ({noise.counts:.3g})")
        if self.by_rows:
            releases.append(f"the gradients of {_names(self.by_rows)} ({noise.gradients:.3g})")
        if noise.answer:
            releases.append(f"the answer to the study's query ({noise.answer:.3g})")
        return (
            f"Differential privacy: each site spent epsilon {noise.epsilon:.3g} at delta {privacy.delta:g}, for one "
            f"row added or removed, on {', '.join(releases)}. Row counts are noisy, and the sites' tables weren't "
            "checked against each other. The budget doesn't cover a run folder, whose answers read its exact rows."
        )

    @property
    def notes(self) -> list[Finding]:
        """What was spent, and what that does to the answers."""
        notes = {
            Finding(
                "privacy_noise", f"Only doubly robust answers have intervals. Others may be far off: {self._uncovered}."
            ): self._uncovered,
            Finding(
                "no_site_terms",
                "The sites are too small for terms of their own under this budget. If they differ both in whom they "
                "treat and in how their people fare, the answers are biased.",
            ): self._drowns_site_terms,
            Finding(
                "few_steps",
                f"The proxies take only {self._steps} steps, too few to learn the sites' own terms, so the answers may "
                "be biased. Raise federation.rounds.",
            ): self._steps < FEWEST_STEPS,
        }
        return [Finding("budget", self.statement), *filter(notes.get, notes), *self._misfits]

    @property
    def _steps(self) -> int:
        return self.asked.federation.usual_rounds * self.asked.federation.local_steps

    @property
    def _drowns_site_terms(self) -> bool:
        """Whether at the median site the privacy noise in such a term would outweigh that of sampling."""
        agreement, apart = self.agreement, self.asked.federation.site_effects == "auto"
        needed = {each: self.count_sd**2 * math.prod(shape) for each, shape in self.tables.items()}
        needed |= dict.fromkeys(self.by_rows, (self.gradient_sd / self.asked.privacy.sample_rate) ** 2 / self._steps)
        rows = median(site.rows for site in agreement.sites.values())
        return apart and any(
            rows < n and agreement.has_site_term(each.column, each.inputs) for each, n in needed.items()
        )

    @property
    def _misfits(self) -> list[Finding]:
        sites, shares = self.agreement.sites.values(), {}
        for name in self.agreement.schema:
            if lost := sum(site.rows - site.observed[name] for site in sites if site.observed[name]):
                shares[name] = f'{lost / self.agreement.rows:.0%} of "{name}"'
        note = Finding(
            "privacy_misfit",
            f"By the noisy counts, about {', '.join(shares.values())} is missing or outside the declared types. Such "
            "cells are left out or clipped, which can bias the answers. Each site's console says which.",
            shares,
        )
        return [note] if shares else []

    @property
    def _uncovered(self) -> str | None:
        if self.by_rows:
            return (
                f"{_names(self.by_rows)} learned from clipped, noisy gradients, whose bias and noise no replica shows"
            )
        clear = LEAST_SIGNAL_TO_NOISE * self.count_sd * math.sqrt(len(self.agreement.sites))
        if noisy := [each for each, shape in self.tables.items() if self.agreement.rows / math.prod(shape) < clear]:
            return f"the privacy noise drowns the counts behind {_names(noisy)}. Use fewer levels or a larger epsilon"
        return None


def _names(conditionals: Iterable[Conditional]) -> str:
    return listing(dict.fromkeys(each.column for each in conditionals))
