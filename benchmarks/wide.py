"""Vectors, codes, pictures and notes as a confounder or a mediator, beside pooled double machine learning."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.special import expit
from sklearn.base import clone
from sklearn.datasets import load_digits
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Lasso, Ridge
from sklearn.model_selection import KFold, cross_val_predict

from benchmarks.harness import Bench, main, peak_memory, show, timed
from fedcm_lightning.tables import pretrained
from fedcm_lightning.tables.types.text import DEFAULT_ENCODER

Random = np.random.Generator
Drawn = tuple[list[Any], Any, np.ndarray, str]  # the cells, their matrix, the confounding that they hold, and the type
GRAPH, ROWS = "x -> t -> y\nx -> y", 3000
UNDRAWN = "images.generator.rounds=0"


def embedding(random: Random, rows: int = ROWS, width: int = 512, shape: str = "linear") -> Drawn:
    """Twelve factors, mixed, squashed and blurred."""
    factors = random.normal(size=(rows, 12))
    x = np.tanh(factors @ random.normal(size=(12, width)) / 3) + 0.3 * random.normal(size=(rows, width))
    a, b, c = factors[:, :3].T
    shapes = {
        "linear": a + b + c,
        "curved": np.abs(a) + b * c / 2,
        "together": (a > 0) & (b > 0),
        "wavy": np.sin(2 * a) + b / 2,
    }
    return [*x], x, shapes[shape], "vector"


def independent(random: Random) -> Drawn:
    """512 unrelated numbers that all matter a little, which no learner can get right from so few rows."""
    return [*(x := random.normal(size=(ROWS, 512)))], x, x @ random.normal(size=512), "vector"


def correlated(random: Random) -> Drawn:
    """512 numbers that share five factors. Eight of them matter."""
    x = random.normal(size=(ROWS, 5)) @ random.normal(size=(5, 512)) / 2 + random.normal(size=(ROWS, 512))
    return [*x], x, x[:, :8].sum(1), "vector"


def diagnoses(random: Random, rows: int = ROWS, codes: int = 5000, matter: int = 40) -> Drawn:
    """About ten codes each, by Zipf's law. Some `matter`, among ten times as many of the commonest."""
    chances, owners = 1 / np.arange(5, codes + 5), np.repeat(np.arange(rows), random.poisson(10, rows))
    drawn = random.choice(codes, len(owners), p=chances / chances.sum())
    x = (sparse.csr_array((np.ones(len(drawn)), (owners, drawn)), shape=(rows, codes)) > 0).astype(float)
    cells = [";".join(f"D{code}" for code in each) for each in np.split(x.indices, x.indptr[1:-1])]
    return (
        cells,
        x,
        x @ (np.isin(np.arange(codes), random.choice(10 * matter, matter, False)) * random.uniform(0.5, 1.5, codes)),
        "codes",
    )


def pictures(random: Random, kinds: int, rows: int = ROWS) -> Drawn:
    """Scikit-learn's digits, light or dark, and with 40 kinds also upside down. Each kind has its own risk."""
    digits, (dark, turned) = load_digits(), random.integers((2, kinds // 20), size=(rows, 2)).T
    chosen = random.integers(len(digits.target), size=rows)
    shown = (np.abs(16 * b - digits.images[a][:: 1 - 2 * c]) for a, b, c in zip(chosen, dark, turned, strict=True))
    cells = [
        np.uint8((14 * np.kron(each, np.ones((2, 2))) + random.normal(12, 4, (16, 16))).clip(0, 255)) for each in shown
    ]
    ill = random.normal(size=kinds)[digits.target[chosen] + 10 * dark + 20 * turned]
    return cells, np.array(cells, float).reshape(rows, -1) - 128, ill, "image"


def notes(random: Random) -> Drawn:
    """Three of twelve findings, each with a risk of its own, among words that don't matter."""
    findings = (
        "fever,a cough,chest pain,dizziness,a rash,nausea,back pain,a headache,swollen ankles,fatigue,wheezing,jaundice"
    )
    chosen, days = random.random((ROWS, 12)).argsort(1)[:, :3], random.integers(1, 30, ROWS)
    listed = np.array(findings.split(","))[chosen]
    cells = [
        f"Day {day}. The patient has {a} and {b}, and mentions {c}."
        for day, (a, b, c) in zip(days, listed, strict=True)
    ]
    vectors = pretrained.of_texts(DEFAULT_ENCODER, cells)
    return cells, vectors - vectors.mean(0), random.normal(size=12)[chosen].sum(1), "text"


def study(random: Random, drawn: Drawn, effect: float = 1) -> pd.DataFrame:
    cells, _, ill, _ = drawn
    t = random.binomial(1, expit(ill := (ill - ill.mean()) / ill.std()))
    return pd.DataFrame({"x": cells, "t": t, "y": effect * t + 1.5 * ill + random.normal(size=len(t))})


def double_ml(x: Any, table: pd.DataFrame) -> float:
    """The partially linear model, with whichever learner predicts each column best."""
    learners = [Ridge(each) for each in (10, 100, 1000, 10_000)]
    if sparse.issparse(x):
        x = sparse.csr_matrix((x.data, x.indices.astype(np.int32), x.indptr.astype(np.int32)), x.shape)
        learners += [Lasso(each) for each in (0.001, 0.002, 0.004)]
    else:
        x = x / x.std()
        learners += [Lasso(each, precompute=True, tol=1e-3, max_iter=3000) for each in (0.01, 0.03)] + [
            KernelRidge(alpha, kernel="rbf", gamma=gamma / x.shape[1]) for alpha, gamma in ((0.3, 0.3), (3, 1))
        ]

    def left(values: np.ndarray) -> np.ndarray:
        found = (values - cross_val_predict(clone(each), x, values, cv=KFold(5)) for each in learners)
        return min(found, key=np.var)

    t, y = (left((table[name] - table[name].mean()).to_numpy()) for name in "ty")
    return float(t @ y / (t @ t))


def confounder(draw: Callable[[Random], Drawn], bench: Bench, truth: float = 1) -> None:
    found = []
    for seed in bench.seeds(20):
        table = study(np.random.default_rng(seed), drawn := draw(np.random.default_rng([seed, 1])), truth)
        run, seconds = timed(
            partial(bench.fit, table, GRAPH, 3, [f"dataset.types={{x:{drawn[3]}}}", UNDRAWN], seed=seed)
        )
        effect = run.effect("t", "y")
        covered = effect.interval[0] <= truth <= effect.interval[1]
        found.append(
            [
                effect.estimate - truth,
                double_ml(drawn[1], table) - truth,
                covered,
                bool(effect.warnings),
                np.diff(effect.interval)[0],
                seconds,
            ]
        )
    ours, theirs, *rest = np.array(found).T
    figures = dict(zip(("covered", "warned", "width", "seconds"), np.mean(rest, 1), strict=True))
    show(f"{len(found)} draws", bias=ours.mean(), error=np.abs(ours).mean(), double_ml=np.abs(theirs).mean(), **figures)


def mediator(bench: Bench) -> None:
    """A front door through 384 numbers, whose effect is 1; and the same vector as a confounder."""
    for seed in bench.seeds(3):
        random, hidden = np.random.default_rng(seed), np.random.default_rng([seed, 1]).binomial(1, 0.5, 4000)
        t, factors = random.binomial(1, 0.2 + 0.6 * hidden), random.normal(size=(4000, 12))
        factors[:, 0] += t
        x = np.tanh(factors @ random.normal(size=(12, 384)) / 3) + 0.3 * random.normal(size=(4000, 384))
        table = pd.DataFrame({"x": [*x], "t": t, "y": factors[:, :2].sum(1) + 2 * hidden + random.normal(size=4000)})

        def answer(graph: str, table: pd.DataFrame = table, seed: int = seed) -> Any:
            return bench.fit(table, graph, 3, ["dataset.types={x:vector}"], seed=seed).effect("t", "y")

        ((effect, own), held), ((_, other), least) = (
            peak_memory(partial(timed, partial(answer, each))) for each in ("t -> x -> y\nt <-> y", GRAPH)
        )
        ratios = {"time_ratio": own / other, "memory_ratio": held / least}
        show(f"seed {seed}", estimate=effect.estimate, interval=effect.interval, **ratios)


def small_sites(bench: Bench) -> None:
    """Ten sites of 100 pictures, together and each alone."""
    settings, errors = ["dataset.types={x:image}", UNDRAWN], []
    for seed in bench.seeds(3):
        table = study(random := np.random.default_rng(seed), pictures(random, 20, 1000))
        parts = [(table, 10), *((table[start : start + 100], 1) for start in range(0, 1000, 100))]
        errors.append(
            [bench.fit(own, GRAPH, sites, settings, seed=seed).effect("t", "y").estimate - 1 for own, sites in parts]
        )
    together, *alone = np.abs(errors).mean(0)
    show(f"{len(errors)} draws", together=together, best_site=min(alone), mean_site=np.mean(alone))


def many_people(bench: Bench) -> None:
    for rows in (10_000, 100_000):
        table = study(random := np.random.default_rng(0), diagnoses(random, rows, 20_000))
        work = partial(bench.fit, table, GRAPH, 5, ["dataset.types={x:codes}"])
        (effect, seconds), megabytes = peak_memory(partial(timed, lambda work=work: work().effect("t", "y")))
        show(f"{rows} people", estimate=effect.estimate, interval=effect.interval, seconds=seconds, megabytes=megabytes)


if __name__ == "__main__":
    kinds = {
        "embedding": embedding,
        **{shape: partial(embedding, shape=shape) for shape in ("curved", "together", "wavy")},
        "independent": independent,
        "correlated": correlated,
        "codes": diagnoses,
        "rare_codes": partial(diagnoses, matter=200),
        "notes": notes,
        **{f"pictures_{kinds}": partial(pictures, kinds=kinds) for kinds in (20, 40)},
    }
    cases = {name: partial(confounder, draw) for name, draw in kinds.items()}
    cases["codes_negative"] = partial(confounder, diagnoses, truth=-1)
    main(__doc__, cases | {"mediator": mediator, "small_sites": small_sites, "many_people": many_people})
