"""A private study's answer and graph against the truth. The noise is secret, so runs differ."""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd
from scipy.special import expit

from benchmarks.harness import Bench, main, show
from fedcm_lightning.api import fitting as pipeline
from fedcm_lightning.config.composing import compose_config
from fedcm_lightning.estimands.results import Effect

GRAPH = "W -> T\nV -> T\nW -> Y\nV -> Y\nT -> Y"
COVARIATES = "T:binary,V:binary,W:{type:bounded,low:-6,high:6}"
NUMBER, EVENT = "{type:bounded,low:-12,high:12}", "binary"
SURVIVAL = "{type:survival,time:days,event:died,until:8,causes:[1]}"
SITES, ROWS = 5, 2000

Outcome = Callable[[np.random.Generator, np.ndarray, np.ndarray], dict[str, np.ndarray]]  # of the risk and treatment


def number(random: np.random.Generator, risk: np.ndarray, treated: np.ndarray) -> dict[str, np.ndarray]:
    return {"Y": (risk + treated * (1 + 0.3 * risk) + random.normal(size=len(risk))).clip(-12, 12)}


def event(random: np.random.Generator, risk: np.ndarray, treated: np.ndarray) -> dict[str, np.ndarray]:
    return {"Y": (random.random(len(risk)) < expit(0.7 * risk + 0.6 * treated - 2.5)) * 1}


def survival(random: np.random.Generator, risk: np.ndarray, treated: np.ndarray) -> dict[str, np.ndarray]:
    time, censored = (random.exponential(each) for each in (10 * np.exp(0.5 * treated - 0.4 * risk), 20 + 0 * risk))
    return {"days": np.minimum(time, censored), "died": (time <= censored) * 1, "Y": (time <= 4) * 1}


def study(outcome: Outcome, seed: int, sites: int = SITES, rows: int = ROWS) -> tuple[dict[str, pd.DataFrame], float]:
    """The tables and the true effect. The outcome bends in W, and the sites differ in treatment and outcome alike."""

    def draw(random: np.random.Generator, rows: int, treatment: int | None = None) -> pd.DataFrame:
        site = np.repeat(np.arange(sites), rows)
        level = np.linspace(-0.8, 0.8, sites)[site]
        w, v = random.normal(0.3 * level).clip(-6, 6), random.integers(2, size=len(site))
        treated = (random.random(len(site)) < expit(0.7 * w + 0.5 * v - 0.25 + level)) * 1
        treated = treated if treatment is None else 0 * treated + treatment
        risk = w + 0.4 * np.abs(w) + 0.5 * v + level - 0.5
        return pd.DataFrame({"site": site, "W": w, "V": v, "T": treated, **outcome(random, risk, treated)})

    before, after = (draw(np.random.default_rng(0), 10**6 // sites, each)["Y"].mean() for each in (0, 1))
    table = draw(np.random.default_rng([1, seed]), rows)
    table = table.drop(columns="Y") if "days" in table else table
    return {f"site_{site}": each.drop(columns="site") for site, each in table.groupby("site")}, after - before


def answered(tables: dict[str, pd.DataFrame], kind: str, overrides: Sequence[str]) -> tuple[Effect, Effect]:
    """The study's answer, and that of its run folder."""
    asked = ["query.treatment=T", "query.outcome=Y", *["query.at=4"] * (kind == SURVIVAL)]
    quiet = ["dataset=csv", "objective=likelihood", "trainer.progress_bar=false", "federation.share=[T,Y]"]
    config = compose_config([*quiet, f"dataset.types={{{COVARIATES},Y:{kind}}}", *asked, *overrides])
    run, effect, _ = pipeline.train(prepared := pipeline.prepare(config | {"graph": {"edges": GRAPH}}, tables))
    return effect, run.effect(**prepared.settings.query.arguments) if prepared.settings.private else effect


def _coverage(bench: Bench, outcome: Outcome, kind: str, repeats: int) -> None:
    found: dict[str, list] = {"within the budget": [], "run folder": [], "lone site, no privacy": []}
    for seed in bench.seeds(repeats):
        tables, truth = study(outcome, seed)
        effects = [*answered(tables, kind, ["privacy.epsilon=3", *bench.overrides])]
        middle = {"alone": tables[f"site_{SITES // 2}"]}  # whose people are like those of all sites
        effects += [answered(middle, kind, bench.overrides)[0]] if seed % 4 == 0 else []
        for each, effect in zip(found.values(), effects, strict=False):
            each.append(
                [effect.estimate - truth, effect.interval[0] <= truth <= effect.interval[1], np.ptp(effect.interval)]
            )
        if seed % 10 == 9 or seed == bench.seeds(repeats)[-1]:
            for case, each in ((case, np.array(each)) for case, each in found.items() if each):
                errors, held, widths = each.T
                show(
                    case,
                    runs=len(each),
                    covered=held.sum(),
                    rmse=np.mean(errors**2) ** 0.5,
                    bias=errors.mean(),
                    width=widths.mean(),
                )


def continuous(bench: Bench) -> None:
    _coverage(bench, number, NUMBER, 100)


def binary(bench: Bench) -> None:
    _coverage(bench, event, EVENT, 20)


def time_to_event(bench: Bench) -> None:
    _coverage(bench, survival, SURVIVAL, 20)


def linear_tables(seed: int, columns: int, rows: int) -> tuple[dict[str, pd.DataFrame], set[frozenset[str]]]:
    """Standardised columns of which each has up to two parents, and the pairs that an edge joins."""
    random, table, pairs = np.random.default_rng(seed), pd.DataFrame(), set()
    for child in (f"v{index}" for index in range(columns)):
        parents = random.permutation(table.columns)[: random.integers(1, 3)].tolist()
        values = random.normal(size=SITES * rows)
        values += sum(random.choice([-1, 1]) * random.uniform(0.4, 0.9) * table[each].to_numpy() for each in parents)
        table[child], pairs = (
            (values / values.std()).clip(-5, 5),
            pairs | {frozenset((each, child)) for each in parents},
        )
    return {f"site_{site}": table[site::SITES] for site in range(SITES)}, pairs


def discovered_pairs(tables: dict[str, pd.DataFrame], overrides: Sequence[str]) -> set[frozenset[str]]:
    names = [*tables["site_0"]]
    types = ",".join(f"{name}:{{type:bounded,low:-5,high:5}}" for name in names)
    stated = ["dataset=csv", "graph=discovered", f"graph.columns=[{','.join(names)}]", f"dataset.types={{{types}}}"]
    graph = pipeline.prepare(compose_config([*stated, *overrides]), tables).sites.agreement.graph
    return {frozenset((parent, child)) for child in graph.nodes for parent in graph.parents(child)}


def discovery(bench: Bench) -> None:
    """Edges found and false edges, whatever their direction."""
    for columns, epsilon in ((5, "null"), (5, 3), (5, 1), (10, "null"), (10, 3)):
        counts = np.zeros(3, int)
        for seed in bench.seeds(10):
            tables, truth = linear_tables(seed, columns, ROWS)
            found = discovered_pairs(tables, [f"privacy.epsilon={epsilon}", *bench.overrides])
            counts += len(truth), len(found & truth), len(found - truth)
        show(f"{columns} columns, epsilon {epsilon}", true=counts[0], found=counts[1], false=counts[2])


if __name__ == "__main__":
    main(__doc__, {each.__name__: each for each in (continuous, binary, time_to_event, discovery)})
