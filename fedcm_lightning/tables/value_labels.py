"""Whether a column of a Stata, SPSS or SAS file is taken as its codes or as their labels."""

import numpy as np
import pandas as pd

from fedcm_lightning.tables.declared import declared_type, entry_for
from fedcm_lightning.tables.labels import level_key, listing
from fedcm_lightning.tables.readers.statistical import ValueLabels
from fedcm_lightning.tables.settings import TableSettings


def labelled(name: str, cells: pd.Series, labels: ValueLabels | None, settings: TableSettings) -> pd.Series:
    """Labels, if each value has its own and no setting speaks of the codes. A missing marker may be either."""
    if labels is None:
        return cells
    markers = set(map(level_key, settings.markers(name)))
    dropped = [code for code, label in labels.by_code.items() if {level_key(code), level_key(label)} & markers]
    cells = cells.mask(cells.isin(dropped))
    by_code = {code: label for code, label in labels.by_code.items() if code not in dropped}
    found = {code for code in cells.dropna().unique() if code != "" and level_key(code) not in markers}
    declared = declared_type(name, settings.types)
    named = map(level_key, [*(declared.levels or ()), *(entry_for(name, settings.recode) or {})])
    by_setting = not settings.value_labels or (declared.type and not declared.discrete)
    by_setting = by_setting or not set(named).isdisjoint(map(level_key, by_code))
    if by_setting or not found or not found <= by_code.keys() or len(set(by_code.values())) < len(by_code):
        return cells
    ordered = labels.ordinal or declared.type == "ordinal" or list(by_code) == [0, 1]  # 0 is the reference
    return cells.map(by_code).astype(pd.CategoricalDtype(list(by_code.values()), ordered))


def stray_codes(distinct: np.ndarray, labels: ValueLabels | None) -> str | None:
    """A warning of labelled codes among quantities, such as 999 for "refused". The ends of a scale are none."""
    if labels is None:
        return None
    values = [each for each in distinct if isinstance(each, int | float)]
    others = np.array([each for each in values if each not in labels.by_code])
    apart = [code for code in labels.by_code if code in values and len(others) and code != 0]
    apart = [code for code in apart if not max(others.min() - 1, min(others.min(), 0)) <= code <= others.max() + 1]
    if not apart:
        return None
    return (
        f"the codes {listing(apart)}, labelled {listing(labels.by_code[code] for code in apart)}, count as numbers. If "
        "they mean a missing cell, list them in dataset.missing_in"
    )
