"""Incomplete, uneven, oddly shaped and noisy tables."""

import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn.ensemble import GradientBoostingRegressor, HistGradientBoostingRegressor

from benchmarks.accuracy import generated_conditional
from benchmarks.harness import Bench, adjusted, conditional, counted, main, show, tvd

TRIPLE = "C -> T -> Y\nC -> Y"
LALONDE = adjusted(["age", "education", "black", "hispanic", "married", "nodegree", "re74", "re75"], "treat", "re78")


def slope_of_t(table: pd.DataFrame) -> float:
    return np.linalg.lstsq(np.column_stack([table["T"], table["C"], np.ones(len(table))]), table["Y"])[0][0]


def missing(bench: Bench) -> None:
    """The confounder is missing in about 30% of the rows, mostly where the outcome is high. The effect is 2."""
    ours, complete = [], []
    for seed in bench.seeds(3):
        random = np.random.default_rng(seed)
        c = random.normal(size=9000)
        t = random.binomial(1, expit(c))
        table = pd.DataFrame({"C": c, "T": t, "Y": 2 * t + c + 1.5 * random.normal(size=9000)})
        table.loc[random.random(9000) < expit(1.5 * (table["Y"] - 2.4)), "C"] = np.nan
        ours.append(bench.fit(table, TRIPLE, 3, seed=seed).effect("T", "Y").estimate - 2)
        complete.append(slope_of_t(table.dropna()) - 2)
    show(
        "missing confounder",
        missing=table["C"].isna().mean(),
        bias=ours,
        complete_rows=complete,
        left=np.abs(ours).mean() / np.abs(complete).mean(),
    )


def populations(bench: Bench) -> None:
    """The effect is 2 + M, and M has mean -1, 0 and 1 at the three sites. The last one doesn't record C."""
    for seed in bench.seeds(3):
        random, sites = np.random.default_rng(seed), []
        for mean in (-1, 0, 1):
            m, c = mean + 0.7 * random.normal(size=2000), random.normal(size=2000)
            t = random.binomial(1, expit(c))
            sites.append(
                pd.DataFrame({"M": m, "C": c, "T": t, "Y": t * (2 + m) + 1.5 * c + 0.5 * m + random.normal(size=2000)})
            )
        sites[2] = sites[2].drop(columns="C")
        effect = bench.fit(sites, f"{TRIPLE}\nM -> Y", share=["C", "T", "Y"], seed=seed).effect("T", "Y")
        show(f"populations, seed {seed}", effects=[site.estimate for site in effect.sites.values()])


def uneven(bench: Bench) -> None:
    ours, pooled = [], []
    for seed in bench.seeds(5):
        random, sites = np.random.default_rng(seed), []
        truth = random.dirichlet(np.full(20, 0.5), size=2)
        for rows, share in zip((50, 150, 500, 1500, 5000), (0.98, 0.9, 0.7, 0.3, 0.02), strict=True):
            z = random.binomial(1, share, rows)
            sites.append(pd.DataFrame({"Z": z, "X": random.multinomial(1, truth[z]).argmax(1)}))
        run = bench.fit(sites, "Z -> X", share=["X"], seed=seed)
        ours.append(max(tvd(generated_conditional(run, site, 20), truth, axis=1) for site in run.sites))
        pooled.append(tvd(conditional(counted(pd.concat(sites), truth.shape)), truth, axis=1))
    show("50 to 5,000 rows", tvd=np.mean(ours), pooled=np.mean(pooled), ratio=np.mean(ours) / np.mean(pooled))


def lalonde(bench: Bench) -> None:
    for name in ("nsw_dw", "nsw_treated_psid_controls"):
        table = pd.read_csv(bench.data / f"lalonde/{name}.csv")
        run = bench.fit(table, LALONDE, 3, seed=bench.first_seed)
        drawn, effect = run.sample(50_000, seed=0)["re78"], run.effect("treat", "re78")
        warned = any("overlap" in note for note in effect.warnings)
        show(
            name,
            lowest=drawn.min(),
            zeros=(drawn == 0).mean(),
            real_zeros=(table["re78"] == 0).mean(),
            effect=effect.estimate,
            overlap_warning=int(warned),
        )


def acic(bench: Bench) -> None:
    x = pd.read_csv(bench.data / "acic2016/x.csv")
    dummies = pd.get_dummies(x, dtype=float)
    for instance in (1, 2):
        made = pd.read_csv(bench.data / f"acic2016/zymu_{instance}.csv")
        z, y, truth = made["z"], made["y1"].where(made["z"] == 1, made["y0"]), (made["mu1"] - made["mu0"]).mean()
        boosted = [
            np.diff(
                [peer(random_state=0).fit(dummies[z == arm], y[z == arm]).predict(dummies).mean() for arm in (0, 1)]
            )[0]
            - truth
            for peer in (GradientBoostingRegressor, HistGradientBoostingRegressor)
        ]
        runs = (bench.fit(x.assign(z=z, y=y), adjusted(list(x), "z", "y"), 5, seed=seed) for seed in bench.seeds(1))
        show(
            f"ACIC {instance}", errors=[run.effect("z", "y").estimate - truth for run in runs], boosting_errors=boosted
        )


def noise(bench: Bench) -> None:
    """Noise of variance 0.5 on every column of a linear triple whose slope is 0.9."""
    ours, ignoring = [], []
    for seed in bench.seeds(3):
        random = np.random.default_rng(seed)
        c, to_t, to_y = random.normal(size=(3, 12_000))
        t = 0.8 * c + to_t
        table = pd.DataFrame({"C": c, "T": t, "Y": 0.9 * t - 0.7 * c + to_y}) + random.normal(0, 0.5**0.5, (12_000, 3))
        run = bench.fit(table, TRIPLE, 3, ["dataset.noise_variance=0.5"], seed=seed)
        ours.append(run.effect("T", "Y", values=(0, 1)).estimate - 0.9)
        ignoring.append(slope_of_t(table) - 0.9)
    show("noisy triple", bias=ours, ignoring_the_noise=ignoring, left=np.abs(ours).mean() / np.abs(ignoring).mean())


if __name__ == "__main__":
    main(__doc__, {each.__name__: each for each in (missing, populations, uneven, lalonde, acic, noise)})
