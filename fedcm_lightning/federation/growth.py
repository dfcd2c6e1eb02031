"""Growing the shared proxies' terms over the sites."""

from fedcm_lightning.config.settings import Settings
from fedcm_lightning.federation.decisions import Grown
from fedcm_lightning.federation.sites import Sites
from fedcm_lightning.gate.statistic import Computed, Statistic, Sums, under
from fedcm_lightning.models.variables import variables_for
from fedcm_lightning.tables.agreement import Agreement
from fedcm_lightning.training.growth.search import Requests, Search, grow
from fedcm_lightning.training.networks import growing


class GrowthSums(Statistic):
    """Whoever both chose the terms and read these sums could single a person out, so they are sealed."""

    name, consent, sealed = "growth", "study", True

    requests: Requests

    def __call__(self, sites: Sites) -> Computed:
        found = (each(sites.regression(each.fit.conditional)) for each in self.requests)
        return {f"{index}/{name}": entry for index, each in enumerate(found) for name, entry in each.items()}

    def blur_key(self) -> str:
        """The terms, whatever their columns are called. The coefficients' last digits depend on the order of sums."""
        terms = (term for each in self.requests for key in ("parents", "terms") for term in getattr(each, key, ()))
        numbers: dict[str, int] = {}
        return repr([[(numbers.setdefault(each.column, len(numbers)), *each[1:]) for each in term] for term in terms])


class Growth:
    """The search, as far as it has come. It is `needed` to be given a statistic's total, until it has `grown`."""

    needed: GrowthSums | None
    grown: Grown

    def __init__(self, agreement: Agreement, settings: Settings) -> None:
        variables, by_site = variables_for(agreement, settings), settings.federation.site_effects == "auto"
        searches = [
            Search(each, variables, by_site and agreement.has_site_term(each.column, each.inputs))
            for each in growing(agreement, settings)
            if each.column in agreement.shared
        ]
        self._steps, self.needed = grow(searches), None
        self.take({})

    def take(self, total: Sums) -> None:
        parts = self.needed and [under(total, index) for index in range(len(self.needed.requests))]
        try:
            self.needed = GrowthSums(requests=self._steps.send(parts) if parts else next(self._steps))
        except StopIteration as done:
            self.needed, self.grown = None, Grown(fits=done.value)
