"""Tables with two readings stop a study across machines too, under the default policy."""

import numpy as np
import pandas as pd
import pytest

from fedcm_lightning.errors import DataError

GRAPH = "age -> y\nill -> y"
CHECK = ["check_only=true", "dataset.types={y:{type:survival,time:time,event:died}}"]


def table(seed):
    random = np.random.default_rng(seed)
    death, stop = random.exponential(700, 400), random.uniform(100, 1100, 400)
    columns = {"age": random.integers(40, 90, 400), "ill": random.integers(2, size=400)}
    return pd.DataFrame(columns | {"time": np.minimum(death, stop).round(1), "died": 1 * (death < stop)})


def test_each_is_named_and_the_sites_settings_and_the_launchs_settle_them(consortium):
    odd = table(1).assign(time=lambda rows: rows.time / 30).replace({"ill": {0: np.nan}})
    odd.loc[:39, "age"] = -1
    sites = consortium({"north": table(0), "odd": odd, "south": pd.concat([table(2), table(0)[:300]])}, secure=True)
    with pytest.raises(DataError) as refusal:
        sites.launch(GRAPH, *CHECK)
    for cause in ("heap at -1", 'blanks at "odd"', 'as short at "odd"', 'Site "south" has many of the rows of "north"'):
        assert cause in str(refusal.value)
    reading = {"missing_in": {"age": [-1]}, "blanks": {"ill": 0}, "multiply": {"time": 30}}
    sites.set_policy("odd", dataset={"path": "table.csv", **reading})
    sites.restart("odd")
    sites.launch(GRAPH, *CHECK, "dataset.as_is=[south]", folder="again")
    assert any("40 of 4,500 cells are missing" in each for each in sites.said)
