"""What secure aggregation asks of a study."""

from fedcm_lightning.config.settings import Settings
from fedcm_lightning.errors import ConfigError
from fedcm_lightning.models.structure import proxy_conditionals
from fedcm_lightning.models.variables import variables_for
from fedcm_lightning.tables.agreement import Agreement


def require_all_sites(settings: Settings) -> None:
    if settings.privacy.secure_aggregation and settings.federation.site_fraction < 1:
        raise ConfigError(
            "With privacy.secure_aggregation all sites take part in each round, since sums over changing sites can be "
            "subtracted from each other. Set federation.site_fraction=1."
        )


def require_hideable(settings: Settings, agreement: Agreement, fewest: int) -> None:
    """Refuse a study in which a sum would rest on fewer sites than that."""
    require_all_sites(settings)
    if len(agreement.sites) < fewest:
        raise ConfigError(
            f"privacy.secure_aggregation needs sums over {fewest} sites, and the study has {len(agreement.sites)}."
        )
    for each in proxy_conditionals(agreement.graph, variables_for(agreement, settings)):
        if (sites := sum(map(bool, agreement.contributions(each.column, each.inputs).values()))) < fewest and sites:
            raise ConfigError(
                f"privacy.secure_aggregation needs sums over {fewest} sites, and the columns of the mechanism of "
                f'"{each.column}" are recorded at {sites}. Leave out the column that the others lack.'
            )
