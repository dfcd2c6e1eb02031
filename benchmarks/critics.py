"""What the critics add: the distance between true and sampled outcomes under interventions, for each objective."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
from scipy.stats import wasserstein_distance

from benchmarks.harness import Bench, main, show, timed

SITES, ROWS, DRAWS = 3, 1500, 20_000
OBJECTIVES = ("likelihood", "hybrid")

Random = np.random.Generator
Mechanism = Callable[[Random, np.ndarray, np.ndarray], np.ndarray]  # the outcome, given a treatment and a confounder

MECHANISMS: dict[str, Mechanism] = {
    "two_modes": lambda r, t, w: (
        0.5 * w + np.where(r.random(len(t)) < 0.3 + 0.4 * t, 2, -2) + 0.4 * r.normal(size=len(t))
    ),
    "five_modes": lambda r, t, w: 0.2 * w + 2.0 * r.binomial(4, 0.3 + 0.35 * t) + 0.25 * r.normal(size=len(t)),
    "splitting": lambda r, t, w: 0.5 * w + 2.5 * t * r.choice([-1, 1], len(t)) + 0.5 * r.normal(size=len(t)),
    "log_normal": lambda r, t, w: np.exp(0.5 * t + 0.4 * w + 0.8 * r.normal(size=len(t))),
    "turning_skew": lambda r, t, w: 0.5 * w + (2 * t - 1) * r.gamma(0.7, 1.5, len(t)),
    "normal": lambda r, t, w: t + w + r.normal(size=len(t)),
}
GRAPHS = {"adjusted": "W -> T -> Y\nW -> Y", "front_door": "T -> M -> Y\nT <-> Y"}


def draw(mechanism: Mechanism, graph: str, random: Random, rows: int, do: int | None = None) -> pd.DataFrame:
    """Behind a front door W is hidden, and Y follows the mediator."""
    w = random.normal(size=rows)
    t = (random.random(rows) < 1 / (1 + np.exp(-w))) * 1 if do is None else np.full(rows, do)
    if graph == "adjusted":
        return pd.DataFrame({"W": w, "T": t, "Y": mechanism(random, t, w)})
    m = (random.random(rows) < 0.15 + 0.7 * t) * 1
    return pd.DataFrame({"T": t, "M": m, "Y": mechanism(random, m, w)})


def distances(bench: Bench, mechanism: Mechanism, graph: str, objective: str, seed: int) -> list[float]:
    """Wasserstein's in standard deviations, total variation over 40 equally likely bins, and the fit's seconds."""
    random = np.random.default_rng(seed)
    table, found = draw(mechanism, graph, random, SITES * ROWS), []
    run, seconds = timed(partial(bench.fit, table, GRAPHS[graph], SITES, [f"objective={objective}"], seed=seed))
    for value in (0, 1):
        true, ours = draw(mechanism, graph, random, 10 * DRAWS, value).Y, run.sample(DRAWS, {"T": value}, seed=seed).Y
        edges = np.quantile(true, np.arange(1, 40) / 40)
        shares = np.bincount(np.searchsorted(edges, ours), minlength=40) / DRAWS
        found.append([wasserstein_distance(true, ours) / true.std(), np.abs(shares - 1 / 40).sum() / 2])
    return [*np.mean(found, 0), seconds]


def case(name: str, graph: str, bench: Bench) -> None:
    for objective in OBJECTIVES:
        found = [distances(bench, MECHANISMS[name], graph, objective, seed) for seed in bench.seeds(3)]
        wasserstein, variation, seconds = np.mean(found, 0)
        show(f"{name}, {graph}, {objective}", wasserstein=wasserstein, total_variation=variation, seconds=seconds)


if __name__ == "__main__":
    cases = {name: partial(case, name, "adjusted") for name in MECHANISMS}
    main(__doc__, cases | {f"{name}_hidden": partial(case, name, "front_door") for name in MECHANISMS})
