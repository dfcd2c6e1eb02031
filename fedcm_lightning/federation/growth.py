"""Growing the shared proxies' terms over the sites."""

from fedcm_lightning.config.settings import Settings
from fedcm_lightning.federation.sites import Sites
from fedcm_lightning.gate.statistic import Computed, Statistic, Sums, under
from fedcm_lightning.models.variables import variables_for
from fedcm_lightning.tables.agreement import Agreement
from fedcm_lightning.training.growth.search import Growth, Requests, Search
from fedcm_lightning.training.networks import growing


class GrowthSums(Statistic):
    """Whoever both chose the terms and read these sums could single a person out, so they are sealed."""

    name, consent, sealed = "growth", "study", True

    requests: Requests

    def __call__(self, sites: Sites) -> Computed:
        found = (each(sites.regression(each.fit.conditional)) for each in self.requests)
        return {f"{index}/{name}": entry for index, each in enumerate(found) for name, entry in each.items()}

    def by_request(self, total: Sums) -> list[Sums]:
        return [under(total, index) for index in range(len(self.requests))]

    def blur_keys(self) -> list[str]:
        """The terms, whatever their columns are called. The coefficients' last digits depend on the order of sums."""
        terms = (term for each in self.requests for key in ("parents", "terms") for term in getattr(each, key, ()))
        numbers: dict[str, int] = {}
        spelt = [[(numbers.setdefault(each.column, len(numbers)), *each[1:]) for each in term] for term in terms]
        return [repr(spelt)]


def shared_growth(agreement: Agreement, settings: Settings) -> Growth:
    variables, by_site = variables_for(agreement, settings), settings.federation.site_effects == "auto"
    return Growth(
        [
            Search(each, variables, by_site and agreement.has_site_term(each.column, each.inputs))
            for each in growing(agreement, settings)
            if each.column in agreement.shared
        ]
    )
