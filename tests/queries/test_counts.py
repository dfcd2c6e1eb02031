"""Rows that stand for counts, and rates in person-time, against closed forms."""

import numpy as np
import pandas as pd
import pytest

import fedcm_lightning as fedcm
from fedcm_lightning.errors import DataError, QueryError

pytestmark = pytest.mark.filterwarnings("ignore::fedcm_lightning.FedcmWarning")

GRAPH = "w -> t -> y\nw -> y"
FEWER = ["federation.tuning_rounds=2", "federation.rounds=20", "objective=likelihood", "trainer.progress_bar=false"]
CELLS = pd.MultiIndex.from_product([[0, 1]] * 3, names=[*"wty"]).to_frame(index=False)
COUNTS = CELLS.assign(n=[900_000, 9_000, 300_000, 1_500, 200_000, 8_000, 700_000, 15_000])


def test_counts_give_the_answer_of_their_people_with_no_row_for_each():
    run = fedcm.fit({"north": COUNTS}, GRAPH, overrides=[*FEWER, "dataset.counts=n"])
    effect, n = run.effect("t", "y"), COUNTS.n.to_numpy().reshape(2, 2, 2)
    risks, shares = n[..., 1] / n.sum(2), n.sum((1, 2)) / n.sum()
    error = np.sqrt(shares**2 @ (risks * (1 - risks) / n.sum(2)).sum(1))
    assert effect.estimate == pytest.approx(shares @ (risks[:, 1] - risks[:, 0]), abs=error / 2)
    assert effect.standard_error == pytest.approx(error, rel=0.15) and len(run._trained.rows) < 2000
    assert fedcm.manuscript(run, effect).tables["cohort"].events[:2].tolist() == [17_000, 16_500]


@pytest.mark.parametrize("bad", [-1, 0.5, np.nan])
def test_a_count_is_a_whole_number(bad):
    with pytest.raises(DataError, match="whole numbers"):
        fedcm.fit(
            {"north": COUNTS.assign(n=COUNTS.n.mask(COUNTS.index == 0, bad))}, GRAPH, overrides=["dataset.counts=n"]
        )


def test_a_rate_ratio_undoes_confounding_and_unequal_follow_up():
    random = np.random.default_rng(0)
    w = random.normal(size=3000)
    t = 1 * (w + random.logistic(size=3000) > 0)
    years = random.uniform(0.1, 2, 3000) * (1 + 2 * t)
    table = pd.DataFrame({"w": w, "t": t, "years": years, "y": random.poisson(years * np.exp(0.5 * w - 0.7 * t - 0.5))})
    types = "dataset.types={y:{type:count,exposure:years}}"
    run = fedcm.fit(table, GRAPH, overrides=[*FEWER, types, "dataset.sites=2"])
    effect, sums = run.effect("t", "y", scale="ratio"), table.groupby("t").sum()
    assert effect.interval[0] < np.exp(-0.7) < effect.interval[1] < effect.crude.interval[0]
    assert effect.crude.estimate == pytest.approx((sums.y / sums.years).pct_change().iloc[1] + 1, rel=1e-3)
    cohort = fedcm.manuscript(run, effect).tables["cohort"][:2]
    assert cohort[["events", "person-time"]].to_numpy() == pytest.approx(sums[["y", "years"]].to_numpy(), rel=1e-5)
    with pytest.raises(QueryError, match="only about rates"):
        run.effect("w", "t", (0, 1))


def test_counts_of_people_with_like_events_and_person_time_give_their_rates():
    random = np.random.default_rng(0)
    w, years = random.integers(2, size=50_000), random.choice([0.5, 1, 4], 50_000)
    t = random.binomial(1, 0.3 + 0.4 * w)
    people = pd.DataFrame({"w": w, "t": t, "years": years, "y": random.poisson(years * np.exp(w - 0.7 * t - 2))})
    settings = [*FEWER, "dataset.types={y:{type:count,exposure:years}}", "dataset.counts=n"]
    run = fedcm.fit(people.value_counts().reset_index(name="n"), GRAPH, overrides=settings)
    effect, cells = run.effect("t", "y"), people.groupby(["w", "t"]).sum()
    rates, shares = (cells.y / cells.years).unstack(), people.groupby("w").years.sum() / years.sum()
    error = np.sqrt(shares**2 @ (cells.y / cells.years**2).unstack().sum(axis=1))
    assert effect.estimate == pytest.approx(shares @ (rates[1] - rates[0]), abs=error / 2)
    assert effect.standard_error == pytest.approx(error, rel=0.15) and not effect.warnings
    cohort = fedcm.manuscript(run, effect).tables["cohort"][:2][["people", "events", "person-time"]]
    assert cohort.to_numpy() == pytest.approx(
        people.groupby("t").agg({"w": "size", "y": "sum", "years": "sum"}).to_numpy(), rel=1e-4
    )
