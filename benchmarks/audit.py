"""An empirical lower bound on epsilon: how well all that a site sends tells whether one planted row is in its table.

The adversary knows every other row, and so what both tables give without noise. Its errors on fresh trials bound the
mechanism's Gaussian trade-off curve, and so epsilon (Nasr et al., 2023).
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch
from scipy import optimize, special, stats

from benchmarks.harness import Bench, main, show
from fedcm_lightning.api import fitting as pipeline
from fedcm_lightning.config.composing import compose_config
from fedcm_lightning.deployment.rounds import Rounds
from fedcm_lightning.estimands.private import request_of
from fedcm_lightning.estimators.private import ScoreLengths, ScoreSums
from fedcm_lightning.federation.decisions import Agreed, Pooled
from fedcm_lightning.federation.sites import Sites
from fedcm_lightning.federation.summaries import Summary
from fedcm_lightning.federation.sums import TableCounts
from fedcm_lightning.federation.withheld import Withheld
from fedcm_lightning.privacy.counts import pool
from fedcm_lightning.tables.agreement import SiteCounts

EPSILON, DELTA, ROUNDS, CONFIDENCE = 3.0, 1e-5, 3, 0.95
GRAPH = "W -> T -> Y\nW -> Y"
SETTINGS = [
    *("dataset=csv", "objective=likelihood", "model.hidden=[2]", "intervals.replicas=0", "federation.local_steps=1"),
    *(f"federation.rounds={ROUNDS}", f"privacy.epsilon={EPSILON}", f"privacy.delta={DELTA}", "privacy.sample_rate=1"),
    "dataset.types={W:binary,T:binary,Y:{type:bounded,low:-20,high:20}}",
    *("query.treatment=T", "query.outcome=Y", "federation.site_effects=none", "privacy.secure_aggregation=false"),
]
ROWS = pd.DataFrame({"W": np.arange(400) % 2, "T": np.arange(400) // 2 % 2, "Y": np.linspace(-2, 2, 400)})
PLANTED = pd.concat([ROWS, pd.DataFrame([{"W": 1, "T": 1, "Y": 20.0}])], ignore_index=True)


@contextmanager
def scaled_noise(share: float) -> Iterator[None]:
    with patch("fedcm_lightning.gate.noise.ndtri", lambda uniform: share * special.ndtri(uniform)):
        yield


def transcripts(tables: list[pd.DataFrame]) -> np.ndarray:
    """All the numbers that each sends, as sites of one study whose coordinator always sends the same."""
    with scaled_noise(0):
        prepared = pipeline.prepare(compose_config(SETTINGS) | {"graph": {"edges": GRAPH}}, {"alone": ROWS})
    sites, agreement = (
        Sites({str(n): each for n, each in enumerate(tables)}, prepared.settings),
        prepared.sites.agreement,
    )
    counts = SiteCounts(len(ROWS), dict.fromkeys(ROWS, len(ROWS)))
    columns, release = {"named": {"W": [0, 1], "T": [0, 1], "Y": []}, "quantities": []}, sites.gate.by_site
    sent = [each for kind in (Summary, Withheld) for each in release(kind(**columns), sites).sums.values()]
    sites.follow(Agreed.on(replace(agreement, sites=dict.fromkeys(sites.names, counts))))
    sent += (released := release(TableCounts(), sites)).sums.values()
    sites.follow(
        Pooled(counts=pool(sites.plan, {name: torch.ones_like(each) for name, each in released.total().items()}))
    )
    rounds = Rounds(sites.stage("proxies"), sites.settings)
    start = {name: each.clone() for name, each in rounds.update().items()}
    for number in range(ROUNDS):
        update = rounds.train(number, None, start)
        sent += [each.transpose(0, 1).clone() for name, each in update.items() if name.endswith("exp_avg")]
    rounds.end(ROUNDS, None, start)
    target = request_of(agreement, prepared.settings.query).under(agreement.graph)
    for statistic in (ScoreLengths(estimand=target), ScoreSums(estimand=target, clip=4)):
        sent += release(statistic, sites).sums.values()
    return torch.cat([each.reshape(len(tables), -1).double() for each in sent], 1).numpy()


def lower_bound(trials: int, noise: float = 1.0) -> float:
    """From so many studies with the planted row and as many without, with this share of the proper noise."""
    with scaled_noise(0):
        without, with_row = transcripts([ROWS, PLANTED] * trials)[:2]
    with scaled_noise(noise):
        seen = transcripts([ROWS, PLANTED] * trials)
    variance = (seen[::2].var(0) + seen[1::2].var(0)) / 2 + 1e-12
    guesses = (seen - (without + with_row) / 2) @ ((with_row - without) / variance) > 0
    wrong = np.array([guesses[::2].sum(), (~guesses[1::2]).sum()])
    rates = stats.beta.ppf((1 + CONFIDENCE) / 2, wrong + 1, trials - wrong)  # Clopper and Pearson's upper limits
    return epsilon_of(float(-stats.norm.ppf(rates).sum()), DELTA)


def epsilon_of(mu: float, delta: float) -> float:
    """Of a Gaussian mechanism whose sensitivity is `mu` standard deviations (Balle and Wang, 2018)."""

    def excess(epsilon: float) -> float:
        cdf = stats.norm.cdf
        return cdf(mu / 2 - epsilon / mu) - math.exp(epsilon) * cdf(-mu / 2 - epsilon / mu) - delta

    return optimize.brentq(excess, 0, 200) if mu > 0 and excess(0) > 0 else 0.0


def audit(bench: Bench) -> None:
    for share in (1, 0.5, 0):
        show(f"{share:.0%} of the noise", stated=EPSILON, lower_bound=lower_bound(len(bench.seeds(2000)), share))


if __name__ == "__main__":
    main(__doc__, {"audit": audit})
