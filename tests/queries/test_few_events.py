"""Intervals with few events or none, and each site's line. Coverage is found by enumeration or by simulated lines."""

import itertools

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import logit
from scipy.stats import binom

import fedcm_lightning as fedcm
from fedcm_lightning.estimands.measures import Measure
from fedcm_lightning.estimators.estimate import Estimate
from fedcm_lightning.estimators.score_intervals import on_scale
from fedcm_lightning.estimators.site_answers import with_sites
from fedcm_lightning.gate.statistic import BySite

pytestmark = pytest.mark.filterwarnings("ignore::fedcm_lightning.FedcmWarning")

LINKS = {"difference": lambda risks: risks, "ratio": np.log, "odds_ratio": logit}
QUICK = ["objective=likelihood", "trainer.progress_bar=false"]


def of_counts(scale, events, sizes):
    """Two independent arms, for each row of `events`."""
    measure, sizes = Measure(scale, worth=(0.0, 1.0)), torch.tensor(sizes).double()
    risks = torch.tensor(events) / sizes
    variances, jumps = (
        torch.cat([each.sum(1, True), each], 1) for each in (risks * (1 - risks) / sizes, 0 * risks + 1 / sizes)
    )
    linear = Estimate(
        measure.linear(risks[..., None]), variances, 1e9 + 0 * jumps, risks[..., None], "", leverage=jumps, jumps=jumps
    )
    return [each[:, 0].numpy() for each in on_scale(measure, linear).limits()]


def test_a_difference_has_newcombes_interval():
    """The examples of Newcombe (1998), table II, method 10."""
    for events, sizes, expected in [
        ((48, 56), (80, 70), (0.0524, 0.3339)),
        ((0, 5), (29, 56), (-0.0381, 0.1926)),
        ((0, 0), (20, 10), (-0.1611, 0.2775)),
    ]:
        assert np.ravel(of_counts("difference", [events], sizes)) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("scale", LINKS)
@pytest.mark.parametrize("sizes", [(150, 150), (400, 60)])
def test_intervals_hold_their_level_down_to_one_expected_event(scale, sizes):
    events = np.array([*itertools.product(range(60), repeat=2)])
    low, high = of_counts(scale, events, sizes)
    assert np.isfinite(high - low).all() and (high > low).all()
    for risks in itertools.product([0.005, 0.01, 0.03, 0.07], repeat=2):
        truth = np.diff(LINKS[scale](np.array(risks)))
        assert binom.pmf(events, sizes, risks).prod(1) @ ((low <= truth) & (truth <= high)) > 0.92


def lines_of(random, errors, spread, apart=0.0):
    """Sites whose effects vary, each with a normal estimate of its own, and their pooled answer."""
    truths = random.normal(0, spread, len(errors)) + apart * (np.arange(len(errors)) == 0)
    own, mass = torch.tensor(random.normal(truths, errors)), torch.tensor(errors**-2.0)
    found = Estimate((mass @ own / mass.sum())[None], 1 / mass.sum()[None], torch.tensor([1e9]), torch.zeros(2, 1), "")
    evidence = own[:, None, None] + torch.tensor(errors)[:, None, None] * torch.tensor([0, -1.96, 1.96])
    zeros = torch.zeros(len(own), 2).double()
    sums = {"mass": mass, "levels": zeros, "means": zeros[..., None], "middle": zeros[:, 0], "spread": zeros[:, :1]}
    lines = BySite(tuple(map(str, range(len(own)))), sums | {"evidence": evidence}, {})
    sites = with_sites(found, Measure(), lines, True).sites.values()
    results, margins = np.array([(float(each.results), float(each.margin())) for each in sites]).T
    between = (results - own.numpy()) * (results - float(found.results)) <= 1e-12
    assert between.all() and (margins >= float(found.margin()) - 1e-9).all()
    return np.abs(results - truths) <= margins, margins / (1.96 * errors)


@pytest.mark.parametrize("errors", [[1.0] * 3, [0.3, 1, 1, 2], [*np.geomspace(0.4, 2, 20)]], ids=len)
@pytest.mark.parametrize("spread", [0, 0.5, 1, 3])
def test_a_sites_line_lies_between_its_evidence_and_the_whole_and_covers(errors, spread):
    random, errors = np.random.default_rng(0), np.array(errors)
    covered, widths = np.mean([lines_of(random, errors, spread) for _ in range(900 // len(errors))], (0, 2))
    assert covered >= 0.92 and widths < (0.6 if len(errors) == 20 and not spread else 1.02)


def test_one_site_that_differs_keeps_its_own_answer():
    random = np.random.default_rng(0)
    assert np.mean([lines_of(random, np.r_[0.3, np.ones(12)], 0, 2.5)[0][0] for _ in range(100)]) >= 0.88


def trial(*events, size=150):
    t = np.repeat([0, 1], size)
    table = pd.DataFrame({"t": t, "y": 1 * (np.arange(2 * size) % size < np.array(events)[t])})
    return table.assign(time=np.where(table.y, 10 + np.arange(2 * size), 400 + np.arange(2 * size) % 50))


@pytest.mark.parametrize("smallest", [1, 5])
@pytest.mark.parametrize("timed", [False, True])
def test_two_events_against_none_claim_nothing(smallest, timed):
    """Fisher's p is 0.5. With the default smallest count, the study never sees the events."""
    types = ["dataset.types={death:{type:survival,time:time,event:y}}"] * timed
    outcome, question = ("death", {"at": 365}) if timed else ("y", {})
    run = fedcm.fit(
        trial(2, 0),
        f"t -> {outcome}",
        overrides=[*QUICK, *types, "dataset.sites=2", f"privacy.smallest_count={smallest}"],
    )
    for scale in [*LINKS, *["hazard_ratio", "rmst"] * timed]:
        effect, null = run.effect("t", outcome, scale=scale, **question), float(scale.endswith("ratio"))
        for each in (effect, effect.crude, *effect.sites.values()):
            assert each.interval[0] < null < each.interval[1] < np.inf
        if smallest == 5:
            assert effect.estimate == null and "few_events" in [each.code for each in effect.warnings]
        elif scale == "difference":
            assert effect.interval == pytest.approx(np.ravel(of_counts(scale, [(2, 0)], (150, 150))), abs=0.004)
        elif null:
            assert "no_events" in [each.code for each in effect.warnings]


def test_a_sites_means_and_e_value_are_those_of_its_own_number():
    sites = {"large": trial(60, 60, size=2000), "other": trial(40, 10, size=400), "third": trial(30, 9, size=300)}
    run = fedcm.fit(sites | {"tiny": trial(0, 0, size=6)}, "t -> y", overrides=QUICK)
    large, tiny = (run.effect("t", "y", scale="ratio", site=each) for each in ("large", "tiny"))
    assert (
        large.interval[0] < 1 < large.interval[1] and large.estimate > 0.85 and large.crude.estimate == pytest.approx(1)
    )
    assert tiny.interval[0] < 1 < tiny.interval[1]
    for each in (large, tiny):
        assert each.means[1] / each.means[0] == pytest.approx(each.estimate) and f"{each.means[1]:.4g}" in each.reading
        assert each.e_value == pytest.approx(1 / each.estimate + (each.estimate**-2 - 1 / each.estimate) ** 0.5)


def test_a_rare_count_keeps_the_values_that_few_people_have():
    """The controls' counts are 3 to 7, and those of the treated 1."""
    table = trial(11, 17, size=450)
    table["y"] *= np.where(table.t, 1, 3 + np.arange(900) % 5)
    run, (before, after) = (
        fedcm.fit(table, "t -> y", overrides=[*QUICK, "dataset.sites=3"]),
        table.groupby("t").y.mean(),
    )
    for effect, expected in (
        (run.effect("t", "y"), after - before),
        (run.effect("t", "y", scale="ratio"), after / before),
    ):
        assert effect.estimate == pytest.approx(expected, rel=0.05) and effect.crude.estimate == pytest.approx(
            expected, rel=1e-3
        )
