"""How much of a target lies in codes that too few people have to be learned from.

If such codes matter, people who share one are alike in what the score leaves. Haseman and Elston (1972) measure
heritability in this way. Three totals leave a site, and they name no code.
"""

import numpy as np
import pandas as pd
from scipy import sparse

from fedcm_lightning.federation.sites import Sites
from fedcm_lightning.federation.wide_sums import Design, Fits, Gradients
from fedcm_lightning.gate.statistic import NOISE, Computed
from fedcm_lightning.tables.types.codes import exploded
from fedcm_lightning.tables.types.scores import FOUND


class RareCodes(Fits, Gradients):
    """Over the pairs of people at a site who share a rare code: their number, and the products of their residuals."""

    name = "rare_codes"

    def __call__(self, sites: Sites) -> Computed:
        own = self.designs(sites)
        sums, sharing = zip(*(self.at(sites, *each) for each in zip(sites.names, own, strict=True)), strict=True)
        (products, pairs, held), own = (
            np.sum(sums, 0),
            [a._replace(people=b) for a, b in zip(own, sharing, strict=True)],
        )
        return {
            "products": self.blurred(own, products, 4.0),  # each pair counts twice
            "pairs": self.sealed_sum(own, pairs),
            "held": self.sealed_sum(own, held),
        }

    def at(self, sites: Sites, site: str, design: Design) -> tuple[np.ndarray, int]:
        """The site's three sums for each target, and the people who are in a pair."""
        table, people = self.cells(sites, site)
        rows, codes = exploded(table[self.column])
        numbers, distinct = pd.factorize(codes)
        counts = people[rows].in_groups(numbers, len(distinct))
        rare = ~pd.Index(distinct, dtype=object).isin(self.dictionary.codes.split(";"))
        rare |= (counts < people.fewest) & (not sites.gate.pools)  # so naming a code can't show who has it
        rows, numbers = rows[rare[numbers]], numbers[rare[numbers]]
        persons = pd.factorize(people.numbers[rows] * len(distinct) + numbers)[0]

        def summed(groups: np.ndarray, values: np.ndarray) -> np.ndarray:
            return sparse.csr_array((np.ones(len(rows)), (groups, rows)), (len(codes), len(table))) @ values

        def over_pairs(values: np.ndarray) -> np.ndarray:
            return np.square(summed(numbers, values)).sum(0) - np.square(summed(persons, values)).sum(0)

        fitted = (self.predicted(design, self.weights)[1][:, :, 0] * design.folds[:, None]).sum(-1)
        seen, sharing = design.seen[:, self.targets], people[rows[counts[numbers] > 1]].count
        return np.stack([over_pairs(self.residuals(design) - fitted), over_pairs(seen), seen[rows].sum(0)]), sharing


def in_rare_codes(sums: dict[str, np.ndarray], variances: np.ndarray) -> np.ndarray:
    """For each target, the sum of squares that rare codes explain, if it stands out. `variances` are the residuals'."""
    chance = 2 * sums["pairs"] * np.square(variances) + sums["products" + NOISE]
    return (sums["products"] > np.sqrt(FOUND * chance)) * sums["products"] / sums["pairs"].clip(min=1) * sums["held"]
