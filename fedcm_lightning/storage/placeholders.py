"""Generated rows in the place of a site's own, for a model that travelled without them (FeDCM 5.1, approach 1)."""

import torch
from torch import Tensor

from fedcm_lightning.config.randomness import seeded
from fedcm_lightning.config.settings import Settings
from fedcm_lightning.findings import Finding
from fedcm_lightning.models.dcm import DCM
from fedcm_lightning.models.layers import main_copy


@torch.no_grad()
def stand_in_rows(dcm: DCM, rows: int, settings: Settings) -> dict[str, Tensor]:
    """What `rows.safetensors` would hold, from one site's `dcm`."""
    with seeded(settings.seed, "stand-ins"):
        codes = main_copy(dcm).sample({}, rows).codes
        weights = torch.ones(1, max(each.shape[1] for each in dcm.parameters()), rows)
        weights[:, 1:] = torch.poisson(weights[:, 1:])
    values = torch.stack([each.possible_value(codes[name]) for name, each in dcm.variables.items()], 2)
    return {"seen": values, "values": values, "weights": weights}


def stand_in_note(sites: list[str]) -> Finding:
    return Finding(
        "stand_in_rows",
        f"The model came without the rows of {', '.join(sites)}, so generated rows stand in for them. Effects that "
        "average over covariates are less exact than their intervals say, and overlap is judged on generated rows.",
        sites=sites,
    )
