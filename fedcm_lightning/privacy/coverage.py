"""Which studies a privacy budget can cover."""

from collections.abc import Sequence

from fedcm_lightning.config.settings import Settings
from fedcm_lightning.errors import ConfigError
from fedcm_lightning.tables.columns import Declared
from fedcm_lightning.tables.declared import declared_type
from fedcm_lightning.tables.labels import listing


def require_coverable(settings: Settings, columns: Sequence[str] | None) -> None:
    """Refuse a private study that needs something the budget doesn't cover. `columns` is None for all there are."""
    if settings.privacy.epsilon is None:
        return
    if settings.holdout:
        raise ConfigError("privacy.epsilon doesn't cover the score of the held-out rows. Set holdout=0.")
    if columns is None:
        raise ConfigError("With privacy.epsilon, list the columns to discover from: 'graph.columns=[age,dose,pain]'.")
    if settings.graph.discover:
        _require_moments(settings, columns)
    if not settings.objective.likelihood:
        raise ConfigError(
            f"privacy.epsilon doesn't cover objective={settings.objective.name}, whose shared critics see the rows. "
            "Use objective=hybrid or objective=likelihood."
        )
    if settings.dataset.noise_variance:
        raise ConfigError(
            "privacy.epsilon doesn't cover dataset.noise_variance: the draw of each true value depends on all the "
            "site's rows. Unset one of the two."
        )
    types = settings.dataset.types
    for name in columns:
        options = (declared := declared_type(name, types)).options.keys()
        if declared.type == "survival" and ("entry" in options or not {"time", "until", "causes"} <= options):
            raise ConfigError(
                f'With privacy.epsilon, "{name}" needs its time in one column, no late entry, and the end of follow-up '
                "and the causes declared: {type: survival, time: days, event: died, until: 365, causes: [1]}."
            )
    if open_ended := [name for name in columns if not _has_domain(declared_type(name, types))]:
        raise ConfigError(
            "With privacy.epsilon, levels and ranges can't be read from the rows. Declare them for "
            f"{listing(open_ended)}, as in "
            "'dataset.types={smoker:binary,ward:{type:categorical,levels:[a,b,c]},age:{type:bounded,low:18,high:100}}'."
        )


def _require_moments(settings: Settings, columns: Sequence[str]) -> None:
    if settings.anchored.get("keep") is not None:
        raise ConfigError("privacy.epsilon doesn't cover anchored.keep. Unset one of the two.")
    declared = {name: declared_type(name, settings.dataset.types) for name in columns}
    if labels := [name for name, each in declared.items() if len(each.levels or ()) > 2 or each.sources]:
        raise ConfigError(
            f"With privacy.epsilon, discovery takes numbers and binary columns, and not {listing(labels)}. Declare "
            "a score as bounded, or leave it out of graph.columns."
        )


def _has_domain(declared: Declared) -> bool:
    bounded = declared.numeric and None not in (declared.low, declared.high)
    return declared.type in ("binary", "survival") or bool(declared.levels) or bounded
