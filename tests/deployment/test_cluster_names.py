"""A cluster is named by anything, in a simulation and at a site."""

import numpy as np
import pandas as pd
import pytest

from fedcm_lightning.api import fitting as pipeline
from fedcm_lightning.deployment.launching import launch
from fedcm_lightning.tables.columns import UNIT

pytestmark = pytest.mark.filterwarnings("error::fedcm_lightning.FedcmWarning")

NAMES = {
    "text": [f"P{each}" for each in range(4200)] * 2,
    "single": [f"{each}-7" for each in range(300)],
    "mixed": [*map(str, range(100)), "17b", "2020-04-01"] * 2,
}


def test_identifiers_are_neither_refused_nor_read_as_quantities(consortium):
    random = np.random.default_rng(0)
    sites = consortium({site: pd.DataFrame({"x": random.random(len(ids)), "Id": ids}) for site, ids in NAMES.items()})
    config = sites.config("x", "dataset.cluster=id", "check_only=true", f"output_dir={sites.folder / 'study'}")
    simulated = pipeline.prepare(config, sites.tables).source.tables
    launch(config, sites.connect)
    for site, ids in NAMES.items():
        for table in (simulated[site], sites.sites[site]._current.table):
            assert pd.factorize(table[UNIT])[0].tolist() == pd.factorize(pd.Series(ids))[0].tolist()
