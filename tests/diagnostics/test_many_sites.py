"""What many sites have in common is said once."""

import warnings

import numpy as np
import pandas as pd

from fedcm_lightning.api.fitting import prepare
from fedcm_lightning.config.composing import compose_config
from fedcm_lightning.estimands.results import Effect


def test_an_effect_of_many_sites_prints_their_range():
    sites = {f"s{at}": Effect("", at or None, None, True) for at in range(79)}
    _, line = str(Effect("Effect", 40, (30, 50), True, sites=sites)).splitlines()
    assert 'from 1 at "s1" to 78 at "s78", the middle half from 20 to 59; 1 with no estimate' in line
    assert len(str(Effect("Effect", 40, (30, 50), True, sites=dict([*sites.items()][:5]))).splitlines()) == 6


def test_warnings_that_repeat_for_each_site_are_merged():
    random, tables = np.random.default_rng(0), {}
    for at in range(8):
        x = at + 0.5 if at < 4 else random.normal(2, 1, 40)
        tables[f"s{at}"] = pd.DataFrame({"x": x, "y": ["yes", "Yes", "no", "no"] * 10})
    config = compose_config(["dataset=csv"]) | {"graph": {"edges": "x -> y", "path": None}}
    with warnings.catch_warnings(record=True, action="always") as caught:
        notes = prepare(config, tables).study.notes
    (read,), (constant,) = caught, (each for each in notes if "is constant" in each)
    assert 'warnings like this for "s1"' in str(read.message)
    assert all(f'({at + 0.5}) at "s{at}"' in constant for at in range(4))
