import math
import re
import secrets

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import fedcm_lightning as fedcm
from benchmarks.audit import epsilon_of
from fedcm_lightning.api import fitting as pipeline
from fedcm_lightning.config.composing import compose_config
from fedcm_lightning.config.settings import Privacy, Settings
from fedcm_lightning.deployment.rounds import Rounds
from fedcm_lightning.errors import ConfigError
from fedcm_lightning.federation.batched import Batched
from fedcm_lightning.federation.decisions import Agreed, Pooled
from fedcm_lightning.federation.sites import Sites
from fedcm_lightning.federation.sums import TableCounts
from fedcm_lightning.federation.withheld import summarised
from fedcm_lightning.gate import noise
from fedcm_lightning.models.proxies import Batch
from fedcm_lightning.privacy.budget import SUMMARY_SHARE, multiplier, multipliers
from fedcm_lightning.privacy.counts import pool, with_replicas
from fedcm_lightning.privacy.gradients import clipped_sums, steepest
from fedcm_lightning.privacy.plan import Plan

pytestmark = pytest.mark.filterwarnings("ignore::fedcm_lightning.FedcmWarning")

BUDGET = Privacy(epsilon=3, delta=1e-5, sample_rate=0.25, clip=2, secure_aggregation=True, smallest_count=5)
GRAPH = "A -> B\nB -> Y\nW -> Y\nA -> W"
TYPES = "dataset.types={A:binary,B:[a,b,c],W:{type:bounded,low:-9,high:9},Y:{type:bounded,low:-9,high:9}}"
PRIVATE = ["privacy.epsilon=3", TYPES, "objective=likelihood", "trainer.progress_bar=false"]


def table(rows=200, seed=0):
    draw = np.random.default_rng(seed)
    a, b = draw.integers(2, size=rows), draw.choice(list("abc"), rows)
    w = a + draw.normal(size=rows)
    return pd.DataFrame({"A": a, "B": b, "W": w, "Y": w / 2 + (b == "c") + draw.normal(size=rows) / 2})


def plan_for(rows, *overrides, graph=GRAPH):
    config = compose_config(["dataset=csv", *PRIVATE, *overrides]) | {"graph": {"edges": graph, "path": None}}
    prepared = pipeline.prepare(config, {"north": rows})
    return Plan.of(prepared.sites.agreement, prepared.settings)


def site_of(plan, rows):
    site = Sites({"north": rows}, plan.asked)
    site.follow(Agreed.on(plan.agreement))
    return site


def noisy_counts(site):
    return torch.cat([each for name, each in Batched(site).total(TableCounts()).items() if name != "sites"])


def rounds_of(plan, rows, pooled=None):
    site = site_of(plan, rows)
    if pooled:
        site.follow(Pooled(counts=pooled))
    return Rounds(site.stage("proxies"), site.settings)


@pytest.mark.parametrize("epsilon", [0.05, 1, 3, 30])
def test_the_releases_together_stay_within_the_budget_and_use_most_of_it(epsilon):
    found = multipliers(BUDGET.model_copy(update={"epsilon": epsilon, "sample_rate": 1.0}), 2, 1, 50, True, True)
    once = found.summary, found.discovery, found.answer, found.counts
    mu = math.sqrt(sum(each**-2 for each in once) + 50 * found.gradients**-2)
    assert 0.8 * epsilon < epsilon_of(mu, BUDGET.delta) <= found.epsilon <= epsilon


def test_another_accountant_agrees_on_subsampled_gradients():
    found = multipliers(BUDGET, 1, 2, 200)
    from opacus.accountants import PRVAccountant

    accountant = PRVAccountant()
    accountant.history = [(found.summary, 1.0, 1), (found.counts, 1.0, 1), (found.gradients, 0.25, 200)]
    with np.errstate(divide="ignore"):
        assert 2.5 < accountant.get_epsilon(BUDGET.delta) <= 3


def test_the_noise_is_normal(fix_noise):
    assert stats.kstest(noise.gaussian(3.0, 20_000), "norm", (0, 3)).pvalue > 0.01


def test_the_seed_does_not_determine_the_noise(monkeypatch):
    monkeypatch.setattr("fedcm_lightning.gate.noise.secrets", secrets)
    plan = plan_for(table(), "seed=0")
    assert plan.agreement.schema != plan_for(table(), "seed=0").agreement.schema
    torch.manual_seed(0)
    first = noisy_counts(site_of(plan, table()))
    torch.manual_seed(0)
    assert not torch.equal(first, noisy_counts(site_of(plan, table())))


def test_the_summary_has_the_noise_that_was_accounted_and_no_undeclared_label(fix_noise):
    types = {"B": ["a", "b", "c", "unseen"], "W": {"type": "bounded", "low": -9, "high": 9}}
    config = compose_config(["dataset=csv", "privacy.epsilon=3"])
    settings = Settings.of(config | {"dataset": config["dataset"] | {"types": types}})
    (site := Batched(Sites({"north": table()[["B", "W"]]}, settings))).columns = ["B", "W"]
    summaries = [(sites["north"], rest) for sites, rest in (summarised(site) for _ in range(400))]
    sd = multiplier(settings.privacy, SUMMARY_SHARE) * math.sqrt(1 + 1 + 4)
    assert np.std([each.rows for each, _ in summaries]) == pytest.approx(sd, rel=0.12)
    assert np.std([rest["B"].counts[0] for _, rest in summaries]) == pytest.approx(sd, rel=0.12)
    assert np.std([rest["W"].mean for _, rest in summaries]) == pytest.approx(9 * sd / 200, rel=0.12)
    assert {tuple(rest["B"].levels) for _, rest in summaries} == {tuple(types["B"])}
    assert all(each.observed("W") == each.rows for each, _ in summaries)


def test_one_row_moves_the_counts_by_the_accounted_sensitivity(fix_noise):
    plan, released = plan_for(table()), []
    for rows in (table(), table()[:-1]):
        fix_noise()
        released.append(noisy_counts(site_of(plan, rows)))
    assert float((released[0] - released[1]).norm()) == pytest.approx(plan.count_sd / plan.noise.counts, rel=1e-4)
    site = site_of(plan, table())
    spread = torch.stack([noisy_counts(site) for _ in range(100)]).std(0).mean()
    assert float(spread) == pytest.approx(plan.count_sd, rel=0.1)


def test_shared_tables_learn_nothing_more_from_the_rows(fix_noise):
    plan = plan_for(table(), "federation.share=[A,B]")
    pooled, updates = pool(plan, Batched(site_of(plan, table())).total(TableCounts())), []
    for rows in (table(), table(77, seed=1).assign(A=[np.nan, *[1] * 76])):
        rounds = rounds_of(plan, rows, pooled)
        updates.append(rounds.train(1, None, rounds.train(0, None, {})))
    assert updates[0]
    torch.testing.assert_close(*updates, atol=0, rtol=0)


def first_gradient(plan, rows):
    """Adam's first moment after one step is a tenth of the gradient."""
    update = rounds_of(plan, rows).train(0, None, {})
    return 10 * torch.cat([each.flatten() for name, each in update.items() if name.endswith("exp_avg")])


@pytest.mark.parametrize("surprise", [0, 1])
def test_an_event_is_shortened_as_if_it_were_the_greatest_surprise(surprise):
    plan = plan_for(table(), "federation.share=[A]", graph="W -> A")
    (stack,) = site_of(plan, table()).proxies.proxies.shared_stacks
    inputs = torch.full((1, 1, stack.width + stack.curves * stack.network.terms, 1), 2.0)
    batch = Batch(inputs, torch.eye(2)[surprise].view(1, 1, 2, 1), torch.ones(1, 1, 1))
    length = torch.cat([each.flatten() for each in clipped_sums(stack, batch, 0.5)]).norm()
    chance = float(torch.exp(-stack.likelihood_loss(batch).detach()))
    assert float(length) == pytest.approx(0.5 * steepest(stack.signature.head) * (1 - chance), rel=1e-4)


def test_one_row_moves_a_gradient_by_no_more_than_the_clip(fix_noise):
    rows = table().assign(A=lambda each: each["A"].mask(each["Y"] > 1))
    plan = plan_for(rows, "federation.share=[W,Y]", "federation.local_steps=1", "privacy.sample_rate=1")
    with_outlier, gradients = pd.concat([rows, pd.DataFrame([{"A": 1, "B": "a", "W": -9, "Y": 9}])]), []
    for each in (rows, with_outlier):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("fedcm_lightning.privacy.gradients.gaussian", lambda sd, *shape: np.zeros(shape))
            gradients.append(first_gradient(plan, each) * plan.agreement.rows)
    sensitivity = plan.gradient_sd / plan.noise.gradients
    assert float((gradients[0] - gradients[1]).norm()) == pytest.approx(sensitivity, rel=1e-3)
    noisy = first_gradient(plan, rows) * plan.agreement.rows
    assert float((noisy - gradients[0]).std()) == pytest.approx(plan.gradient_sd, rel=0.1)


def test_rows_are_sampled_one_by_one(fix_noise, monkeypatch):
    plan, sizes = plan_for(table(), "federation.share=[Y]", "federation.local_steps=60"), []

    def counting(stack, batch, clip):
        sizes.append(float(batch.weights.sum()))
        return clipped_sums(stack, batch, clip)

    monkeypatch.setattr("fedcm_lightning.privacy.gradients.clipped_sums", counting)
    first_gradient(plan, table())
    expected = stats.binom(200, plan.asked.privacy.sample_rate)
    assert np.mean(sizes) == pytest.approx(expected.mean(), rel=0.1)
    assert np.std(sizes) == pytest.approx(expected.std(), rel=0.3)


def test_clipped_sums_match_a_loop_over_rows():
    plan = plan_for(table(), "federation.share=[Y]")
    (stack,) = site_of(plan, table()).proxies.proxies.shared_stacks
    torch.manual_seed(0)
    batch = Batch(
        torch.randn(1, 1, stack.width + stack.curves * stack.network.terms, 6),
        torch.randn(1, 1, 1, 6),
        torch.tensor([[[1.0, 1, 0, 1, 1, 1]]]),
    )
    expected = 0
    for row in range(6):
        loss = stack.likelihood_loss(Batch(*(each[..., row : row + 1] for each in batch))).sum()
        gradient = torch.cat([each.flatten() for each in torch.autograd.grad(loss, list(stack.network.parameters()))])
        expected = expected + gradient * min(1, 3 / max(float(gradient.norm()), 1e-9))
    torch.testing.assert_close(torch.cat([each.flatten() for each in clipped_sums(stack, batch, 3)]), expected)


def test_replicas_of_counts_vary_by_sampling_and_noise_together():
    torch.manual_seed(0)
    replicas = with_replicas(torch.full((2, 1), 400.0), sd=15, replicas=4000)[1:]
    assert float(replicas.std()) == pytest.approx(math.sqrt(400 + 15**2), rel=0.05)


def test_a_run_says_what_it_spent_and_gives_intervals_only_where_they_cover_the_noise(fix_noise):
    sites, quick = {"north": table(600), "south": table(600, 1)}, [*PRIVATE, "federation.rounds=40"]
    counted = fedcm.fit(sites, GRAPH, share=["A", "B"], overrides=quick)
    assert "epsilon 3 at delta 1e-05" in counted.warnings[0] or "epsilon 2.99 at delta 1e-05" in counted.warnings[0]
    assert counted.effect("A", "W").interval is not None
    by_rows = fedcm.fit(sites, GRAPH, share=["Y"], overrides=quick)
    effect = by_rows.effect("W", "Y", values=(0, 1))
    assert effect.method == "doubly robust" and 0.35 < effect.interval[0] < 0.5 < effect.interval[1] < 0.65
    assert by_rows.effect("A", "W").interval is None and "Only doubly robust answers have" in by_rows.warnings[1]
    assert "drowns the counts" in plan_for(table(), "federation.share=[B]", "privacy.epsilon=0.1").notes[1]


def test_a_block_of_covariates_a_lacking_column_and_missing_cells(fix_noise):
    sites = {
        "north": table(900).drop(columns="B"),
        "south": table(900, 1).assign(W=lambda t: t["W"].mask(t.index < 90)),
    }
    run = fedcm.fit(sites, "base = A, B\nbase -> W -> Y\nbase -> Y", overrides=[*PRIVATE, "federation.rounds=20"])
    assert run.sample(4000, site="north", seed=0)["A"].mean() == pytest.approx(0.5, abs=0.1)
    assert run.effect("W", "Y", values=(0, 1)).estimate == pytest.approx(0.5, abs=0.2)
    assert any("only from rows that have all their columns" in each for each in run.warnings)


def test_the_report_says_what_was_spent(tmp_path):
    quick = ["federation.rounds=2", "intervals.replicas=0", f"output_dir={tmp_path}"]
    fedcm.fit(table(), GRAPH, share=["A", "B"], overrides=[*PRIVATE, *quick])
    traffic = (tmp_path / "report.html").read_text().partition("What left each site")[2]
    assert re.search(r"spent epsilon (3|2\.99) at delta 1e-05", traffic)
    assert "Noisy tables of counts" in traffic


@pytest.mark.parametrize(
    ("graph", "overrides", "reason"),
    [
        ("discovered", PRIVATE, "list the columns"),
        ("discovered", [*PRIVATE, "graph.columns=[A,B,W]"], 'and not "B"'),
        ("A -> D", ["privacy.epsilon=3", "dataset.types={A:binary,D:{type:survival,time:W,event:B}}"], "until: 365"),
        (GRAPH, [*PRIVATE, "objective=wgan"], "shared critics"),
        (GRAPH, [*PRIVATE, "dataset.noise_variance=0.1"], "draw of each true value"),
        (GRAPH, ["privacy.epsilon=3", "dataset.types={A:binary,B:categorical,W:positive}"], 'for "B", "W", "Y"'),
        (GRAPH, ["privacy.epsilon=0"], "privacy.epsilon=0 can't be used"),
    ],
)
def test_what_the_budget_cannot_cover_is_refused(graph, overrides, reason):
    with pytest.raises(ConfigError, match=reason):
        fedcm.fit(table(), graph, overrides=overrides)
