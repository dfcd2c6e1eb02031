"""Working on groups of sites of similar size gives what padding them all to the largest does."""

import math

import numpy as np
import pandas as pd
import pytest

import fedcm_lightning as fedcm
from fedcm_lightning.models import rows
from fedcm_lightning.training import proxies, trained

pytestmark = pytest.mark.filterwarnings("ignore::fedcm_lightning.FedcmWarning")

SIZES = [40, 55, 1500, 30, 48, 60, 35]
GRAPH = "G -> T -> M -> Y\nG -> Y\nW -> Y\nW -> A"
UNTUNED = "federation.tuning_rounds=0"


def table(size, seed):
    random = np.random.default_rng(seed)
    w, g, noise = random.normal(size=size), random.integers(2, size=size), random.normal(size=(3, size))
    t = random.binomial(1, 0.3 + 0.4 * g)
    columns = {"W": w, "G": g, "T": t, "M": t + noise[0], "Y": t + noise[0] + g + w + noise[1], "A": w**2 + noise[2]}
    return pd.DataFrame(columns | {"family": [f"{seed}-{row // 2}" for row in range(size)]})


TABLES = {f"site {seed}": table(size, seed) for seed, size in enumerate(SIZES)}


@pytest.mark.parametrize(
    "overrides", [["holdout=0.2", "dataset.cluster=family"], ["federation.share=[Y]"]], ids=["clusters", "unshared"]
)
def test_groups_of_sites_change_no_answer(monkeypatch, quick, overrides):
    def answers(free_padding):
        monkeypatch.setattr(rows, "FREE_PADDING", free_padding)
        run = fedcm.fit(TABLES, GRAPH, overrides=[*quick, UNTUNED, *overrides])
        effect, drawn = run.effect("T", "Y"), run.sample(2000, do={"T": 1}, seed=0)
        found = [number for each in (effect, *effect.sites.values()) for number in (each.estimate, *each.interval)]
        losses = [value for each in run._history for name, value in each.items() if name.endswith("_loss")]
        return [*found, *losses, *drawn[["M", "Y", "A"]].mean()], effect.warnings

    (grouped, warned), (padded, expected) = answers(0), answers(math.inf)
    assert grouped == pytest.approx(padded, abs=1e-3) and warned == expected


def test_no_small_site_is_padded_to_the_largest(monkeypatch, quick, tmp_path):
    def side_by_side(tensors, real=rows.side_by_side):
        lengths.append([each.shape[-1] for each in tensors])
        return real(tensors)

    lengths = []
    monkeypatch.setattr(rows, "FREE_PADDING", 0)
    for module in (rows, proxies, trained):
        monkeypatch.setattr(module, "side_by_side", side_by_side)
    run = fedcm.fit(TABLES, GRAPH, overrides=[*quick, UNTUNED])
    run.save(tmp_path / "run")
    assert fedcm.load(tmp_path / "run").effect("T", "Y").estimate == pytest.approx(run.effect("T", "Y").estimate)
    assert lengths and all(max(each) <= 2 * min(each) for each in lengths)
