"""Federated deep causal models: train one across sites that can't pool their rows, then ask it causal questions."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fedcm_lightning.errors import FedcmError, FedcmWarning
from fedcm_lightning.findings import Finding

if TYPE_CHECKING:
    from fedcm_lightning.api.data import SitesDataModule
    from fedcm_lightning.api.fitting import fit
    from fedcm_lightning.api.loading import load
    from fedcm_lightning.api.module import FederatedDCM
    from fedcm_lightning.estimands.results import Effect, Mediation
    from fedcm_lightning.federation.callback import FederatedLoop
    from fedcm_lightning.graph import identify
    from fedcm_lightning.report.paper import Manuscript, manuscript
    from fedcm_lightning.report.standalone import write_report
    from fedcm_lightning.run.run import Run

__all__ = [
    "Effect",
    "FedcmError",
    "FedcmWarning",
    "FederatedDCM",
    "FederatedLoop",
    "Finding",
    "Manuscript",
    "Mediation",
    "Run",
    "SitesDataModule",
    "fit",
    "identify",
    "load",
    "manuscript",
    "write_report",
]

# Importing torch and Lightning takes seconds, which `--help`, `identify` and discovery shouldn't pay.
_HOMES = {
    "Effect": "estimands.results",
    "FederatedDCM": "api.module",
    "FederatedLoop": "federation.callback",
    "SitesDataModule": "api.data",
    "Mediation": "estimands.results",
    "Run": "run.run",
    "fit": "api.fitting",
    "identify": "graph",
    "load": "api.loading",
    "Manuscript": "report.paper",
    "manuscript": "report.paper",
    "write_report": "report.standalone",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
