"""The checks that follow every fit, each from sums that the sites release. docs/warnings.md describes them."""

from collections.abc import Sequence

from fedcm_lightning.diagnostics.encoders import encoder_warnings
from fedcm_lightning.diagnostics.homogeneity import differing, homogeneity_warnings
from fedcm_lightning.diagnostics.independence import independence_warnings
from fedcm_lightning.diagnostics.misfit import misfit_warnings
from fedcm_lightning.diagnostics.subsample import examined
from fedcm_lightning.errors import some
from fedcm_lightning.federation.base import Federation
from fedcm_lightning.findings import Finding
from fedcm_lightning.training.trained import Record


def diagnose(federation: Federation, history: Sequence[Record] = ()) -> list[Finding]:
    """Where shared mechanisms differ between sites, the data contradict the graph, or the model fits badly."""
    willing = federation.consenting("checks")
    others = [site for site in federation.sites if site not in willing.sites]
    text = (
        f"The checks of the fit and of the graph leave out {some(others)}, for want of `checks: true` at enough sites. "
        "Each of those runs them for itself, so ask what it found."
    )
    unchecked = [Finding("unchecked", text)] * bool(others)
    if not (sites := examined(willing)).sites:
        return [*unchecked, *_objective_warnings(federation)]
    differences = differing(sites)
    return [
        *unchecked,
        *homogeneity_warnings(sites, differences),
        *independence_warnings(sites),
        *(() if federation.settings.dataset.unit else misfit_warnings(sites, differences)),  # that draws no rows
        *encoder_warnings(sites, history),
        *_objective_warnings(federation),
    ]


def _objective_warnings(federation: Federation) -> list[Finding]:
    """The bias is in the training, so every replica has it and no interval shows it."""
    numeric = [name for name, each in federation.variables.items() if not each.levels]
    if federation.settings.objective.likelihood:
        return []
    return [
        Finding(
            "critics_alone",
            f"Critics alone learn {f'numeric columns such as {some(numeric)} ' if numeric else ''}slowly, so effects "
            "may be off by more than their intervals allow. Use objective=hybrid, or raise federation.rounds until "
            "they stop moving.",
            numeric,
        )
    ]
