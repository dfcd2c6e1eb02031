"""The warnings that follow every fit. docs/warnings.md describes each test."""

import torch

from fedcm_lightning.models.variables import NumericVariable
from fedcm_lightning.queries.excerpt import Excerpt, some
from fedcm_lightning.queries.homogeneity import differing, homogeneity_warnings
from fedcm_lightning.queries.independence import independence_warnings
from fedcm_lightning.queries.misfit import misfit_warnings
from fedcm_lightning.queries.pictures import encoder_warnings
from fedcm_lightning.queries.residuals import residuals
from fedcm_lightning.randomness import seeded
from fedcm_lightning.training.simulation import Trained


@torch.no_grad()
def diagnose(trained: Trained) -> list[str]:
    """Where shared mechanisms differ between sites, the data contradict the graph, or the model fits badly."""
    with seeded(trained.settings.seed, "diagnostics"):
        excerpt = Excerpt.of(trained)
        found = residuals(excerpt)
        differences = differing(excerpt, found)
        return [
            *homogeneity_warnings(excerpt, differences),
            *independence_warnings(excerpt, found),
            *misfit_warnings(excerpt, differences),
            *encoder_warnings(trained),
            *_objective_warnings(trained),
        ]


def _objective_warnings(trained: Trained) -> list[str]:
    """The bias is in the training, so every replica has it and no interval shows it."""
    numeric = [name for name, each in trained.dcm.variables.items() if isinstance(each, NumericVariable)]
    if trained.settings.objective.likelihood:
        return []
    return [
        f"Critics alone learn {f'numeric columns such as {some(numeric)} ' if numeric else ''}slowly, so effects may "
        "be off by more than their intervals allow. Use objective=hybrid, or raise federation.rounds until they stop "
        "moving."
    ]
