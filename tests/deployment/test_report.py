"""A launched study's report, which rests on the sites' sums."""

import numpy as np
import pandas as pd
import pytest

from fedcm_lightning.report.review import Review

pytestmark = pytest.mark.filterwarnings("ignore::fedcm_lightning.FedcmWarning")


def table(rows, treated, seed):
    random = np.random.default_rng(seed)
    columns = {"W": random.normal(size=rows), "G": np.where(np.arange(rows) % 97, "common", "rare")}
    return pd.DataFrame(columns).assign(
        T=(np.arange(rows) < treated) * 1, days=random.integers(1, 200, rows), died=random.integers(2, size=rows)
    )


def test_the_report_has_curves_and_balance_and_keeps_the_small_count_rule(consortium):
    tables = {"north": table(403, 201, 0), "south": table(302, 148, 1), "west": table(101, 2, 2)}
    sites = consortium(tables, answers=True, smallest_count=5)
    asked = ["query.treatment=T", "query.outcome=D", "query.at=100", "report=true"]
    sites.launch("X = W, G\nX -> T -> D\nX -> D", "dataset.types={D:{type:survival,time:days,event:died}}", *asked)
    page = (sites.study / "report.html").read_text(encoding="utf-8")
    assert all(f'id="{key}"' in page for key in ("survival", "cohort", "balance", "overlap", "subgroups"))
    assert "those beside it are rounded" in page

    review = Review.of(sites.finished(), sites.effect)
    assert review.cohort.sites["west"]["rows"] == [100, 0] and review.cohort.total["rows"] == [
        202 + 154 + 100,
        201 + 148,
    ]
    assert not (np.array([*review.curves.at_risk.values()]) % 5).any() and not (review.compared.overlap % 5).any()
    large = pd.concat([tables["north"], tables["south"]]).groupby("T").W.mean()
    line = review.compared.balance.set_index("covariate").loc["W"]
    assert [line["first"], line["second"]] == pytest.approx(large.tolist(), abs=1e-4)

    # West's untreated, taken from its known totals, would give its two treated rows away.
    north, west = (
        [each["sums"] for each in sites.sent(site) if each["kind"] == "balance"][-1] for site in ("north", "west")
    )
    assert not np.any(west["covariate/W"]) and np.all(north["covariate/W"])
    by_level = np.array(north["covariate/G"])[0, :2]  # 2 of the untreated and 3 of the treated are "rare"
    assert (step := by_level[1, 1]) == pytest.approx(5, abs=0.1)
    assert by_level / step == pytest.approx((np.array([[200, 2], [198, 3]]) / step).round(), abs=1e-3)

    sites.set_policy("south", answers=False)
    assert 'site "south"' in Review.of(sites.finished(), sites.effect).gap
