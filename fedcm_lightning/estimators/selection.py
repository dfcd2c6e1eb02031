"""Which of a site's rows have a setting, or meet a condition."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from fedcm_lightning.errors import PolicyError
from fedcm_lightning.estimands.estimand import NEAR, Condition, all_met
from fedcm_lightning.federation.sites import Sites
from fedcm_lightning.models.rows import Rows
from fedcm_lightning.models.variables import Variables
from fedcm_lightning.tables.types.period import FIRST, period_of


def near(rows: Rows, variables: Variables, setting: Mapping[str, float], reach: float = NEAR) -> Tensor:
    """One for each row with these levels and with numbers within `reach`, `(sites, 1, rows)`."""
    matches = rows.unweighted().weights
    for name, value in setting.items():
        tolerance = 0 if variables[name].levels else reach
        matches = matches * ((rows[name] - value).abs() <= tolerance)
    return matches


def meeting(rows: Rows, variables: Variables, conditions: Sequence[Condition]) -> Tensor:
    """One for each row that meets them, `(sites, 1, rows)`."""
    return rows.unweighted().weights * all_met(
        conditions, variables, rows.codes(variables, (c.column for c in conditions))
    )


def arms_of(sites: Sites, settings: Sequence[Mapping[str, float]], given: Sequence[Condition]) -> Tensor:
    """One for each row that had a setting and meets the conditions on other columns, `(sites, settings, rows)`.

    In a long table, a unit's first row stands for it.
    """
    rows, variables = sites.trained.rows, sites.trained.dcm.variables
    if not all(variables[name].levels for each in settings for name in each):
        raise PolicyError("only a discrete treatment has arms")
    others = [each for each in given if each.column not in settings[0]]
    others += [Condition(FIRST, (1.0,))] * bool(period_of(sites.agreement.schema))
    return torch.cat([near(rows, variables, each) for each in settings], 1) * meeting(rows, variables, others)


def on_grid(sites: Sites, setting: Mapping[str, float]) -> dict[str, float]:
    variables = sites.trained.dcm.variables
    return {name: each if variables[name].levels else sites.gate.on_grid(each) for name, each in setting.items()}
