"""Training all sites in one process."""

from collections.abc import Mapping
from dataclasses import dataclass

import pandas as pd
from torch import Tensor

from fedcm_lightning.federation.study import Study
from fedcm_lightning.models.dcm import DCM
from fedcm_lightning.models.generator import Generator
from fedcm_lightning.models.layers import map_members
from fedcm_lightning.models.rows import Rows
from fedcm_lightning.models.structure import Conditional
from fedcm_lightning.settings import Settings
from fedcm_lightning.training.causal_model import CausalModelTraining
from fedcm_lightning.training.proxies import train_proxies
from fedcm_lightning.training.stages import Record, Stages


@dataclass(frozen=True)
class Trained:
    """What training leaves, on the CPU, with `sites` along the site axis."""

    study: Study
    settings: Settings
    sites: tuple[str, ...]
    dcm: DCM
    proxies: dict[Conditional, Generator]
    rows: Rows  # with one draw of each value that is missing or blurred, and the replicas' bootstrap weights
    seen: Tensor  # the same rows' values as they were given, NaN where missing
    history: list[Record]


def simulate(study: Study, tables: Mapping[str, pd.DataFrame], settings: Settings, stages: Stages) -> Trained:
    local = train_proxies(study, tables, settings, stages)
    proxies, rows = local.proxies.generators(), local.completed_rows()
    dcm = CausalModelTraining(study, study.graph, local.variables, proxies, rows, settings).train(stages)
    at_home = {key: map_members(each).cpu() for key, each in proxies.items()}
    return Trained(
        study, settings, tuple(tables), dcm.cpu(), at_home, rows.to("cpu"), local.seen.values.cpu(), stages.history
    )
