"""Discovery where the linear Gaussian model fails, beside causal-learn on the pooled rows. Ours gets two sites.

python -m benchmarks.discovery_real [missing mixed nonlinear kernels hidden] [--graphs N]
"""

import argparse
import contextlib
import io
import random
import time
import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import networkx as nx
import numpy as np
import pandas as pd
from causallearn.search.ConstraintBased.FCI import fci
from causallearn.search.ConstraintBased.PC import pc
from causallearn.search.PermutationBased.BOSS import boss
from scipy.special import ndtri

import anchored
from benchmarks import discovery_tables as tables
from benchmarks.discovery_data import Simulation, distance, from_causal_learn
from benchmarks.discovery_hidden import Confounded, mark_distance, our_marks, peer_marks

Method = Callable[[pd.DataFrame], Any]

ALPHA, ROWS = 0.01, 2000


def discovered(table: pd.DataFrame, **settings: Any) -> anchored.Result:
    return anchored.discover([table[::2], table[1::2]], progress=False, **settings)


def ours(table: pd.DataFrame) -> nx.DiGraph:
    return discovered(table).cpdag


def codes(table: pd.DataFrame) -> np.ndarray:
    return table.astype(float).to_numpy()


def normal_scores(table: pd.DataFrame) -> np.ndarray:
    return ndtri(table.astype(float).rank().to_numpy() / (len(table) + 1))


def classes(table: pd.DataFrame) -> np.ndarray:
    """Columns of many values as their quartiles."""
    cut = table.astype(float).apply(lambda x: x if x.nunique() <= 5 else pd.qcut(x, 4, False, duplicates="drop"))
    return cut.apply(lambda x: pd.factorize(x)[0]).to_numpy()


def peer_pc(table: pd.DataFrame, test: str = "fisherz", form: Method = codes, **more: Any) -> nx.DiGraph:
    np.random.seed(0)  # noqa: NPY002
    return from_causal_learn(pc(form(table), ALPHA, test, show_progress=False, **more).G, list(table))


def peer_boss(table: pd.DataFrame, form: Method = codes) -> nx.DiGraph:
    random.seed(0)
    return from_causal_learn(boss(form(table), verbose=False), list(table))


QUICK: dict[str, Method] = {
    "ours": ours,
    "PC": peer_pc,
    "PC chi-square": partial(peer_pc, test="chisq", form=classes),
    "BOSS": peer_boss,
    "BOSS on ranks": partial(peer_boss, form=normal_scores),
}


def compare(
    title: str, methods: Mapping[str, Method], cases: Iterable[tuple[pd.DataFrame, Any]], measure: Any = distance
) -> None:
    """Print each method's mean distance from the truth, and its CPU time as a multiple of the first method's."""
    records = []
    for table, truth in cases:
        for name, method in methods.items():
            start = time.process_time()
            with contextlib.redirect_stdout(io.StringIO()):
                found = method(table)
            records.append((name, time.process_time() - start, measure(found, truth)))
    groups = pd.DataFrame(records, columns=["method", "seconds", "distance"]).groupby("method", sort=False)
    unit = groups.seconds.mean().iloc[0]
    parts = (
        f"{name} {each.distance.mean():.1f} ± {each.distance.sem():.1f} (x{each.seconds.mean() / unit:.1f})"
        for name, each in groups
    )
    print(f"  {title}, {groups.size().iloc[0]} graphs, ours in {unit:.2f} s: {', '.join(parts)}", flush=True)


def models(graphs: int, width: int = 20) -> list[Simulation]:
    return [Simulation.draw(width, 1 + seed % 3, seed) for seed in range(graphs)]


def with_gaps(table: pd.DataFrame, at_random: bool) -> pd.DataFrame:
    """A fifth of the cells missing: anywhere, or in half of the columns where one of the other half is high."""
    generator, half = np.random.default_rng(0), table.shape[1] // 2
    chance = np.full(table.shape, 0.2)
    if at_random:
        chance = np.hstack([chance[:, :half] * 0, 0.1 + 0.6 * (table > table.median()).to_numpy()[:, :half]])
    return table.mask(generator.random(table.shape) < chance)


def missing(graphs: int) -> None:
    """20 variables and 10,000 rows, with a fifth of the cells missing."""
    for error_variance in (0, 0.25):
        methods: dict[str, Method] = {"complete": ours}
        for name, at_random in (("anywhere", False), ("by other columns", True)):
            methods[f"ours, {name}"] = lambda table, how=at_random: ours(with_gaps(table, how))
        cases = [(model.table(10_000, error_variance), model.cpdag) for model in models(graphs)]
        compare(f"error variance {error_variance}", methods, cases)


def mvpc(graphs: int) -> None:
    """The same beside MVPC, without measurement error."""
    for name, at_random in (("anywhere", False), ("by other columns", True)):
        cases = [(with_gaps(model.table(10_000, 0), at_random), model.cpdag) for model in models(graphs // 5)]
        compare(name, {"ours": ours, "MVPC": partial(peer_pc, test="mv_fisherz", mvpc=True)}, cases)


def _kinds(kinds: Iterable[tables.Table], methods: Mapping[str, Method], drawn: list[Simulation], rows: int) -> None:
    for kind in kinds:
        compare(kind.__name__, methods, ((kind(model, rows), model.cpdag) for model in drawn))


def mixed(graphs: int) -> None:
    """20 variables and 2,000 rows of labels, counts, classes and skewed numbers."""
    _kinds((tables.mixed, tables.coarsened, tables.skewed, tables.non_gaussian), QUICK, models(graphs), ROWS)


def nonlinear(graphs: int) -> None:
    """20 variables and 2,000 rows of nonlinear mechanisms."""
    _kinds((tables.nonlinear, tables.nonlinear_non_gaussian), QUICK, models(graphs), ROWS)


def kernels(graphs: int) -> None:
    """Beside PC with a kernel test, whose time allows only 10 variables."""
    methods = QUICK | {"PC RCIT": partial(peer_pc, test="rcit")}
    _kinds((tables.nonlinear, tables.mixed), methods, models(graphs // 5, width=10), ROWS)


def hidden(graphs: int) -> None:
    """20 variables and 4 hidden confounders. The distance counts the pairs whose edge marks differ."""
    methods: dict[str, Method] = {
        "ours": lambda table: our_marks(discovered(table, hidden=True), list(table)),
        "FCI": lambda table: peer_marks(fci(table.to_numpy(), alpha=ALPHA, show_progress=False)[0]),
    }
    drawn = [Confounded.draw(20, 1 + seed % 3, seed, hidden=4) for seed in range(graphs)]
    for rows, error_variance, count in ((ROWS, 0, graphs), (10_000, 0, graphs), (ROWS, 0.25, graphs // 2)):
        cases = ((model.table(rows, error_variance), model.marks) for model in drawn[:count])
        compare(f"{rows:,} rows, error variance {error_variance}", methods, cases, mark_distance)


def main() -> None:
    parts = {part.__name__: part for part in (missing, mvpc, mixed, nonlinear, kernels, hidden)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=f"any of {', '.join(parts)}; all by default")
    parser.add_argument("--graphs", type=int, default=30, help="the slowest peers get a fifth of them")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    warnings.simplefilter("ignore")
    for name in arguments.parts:
        print(f"{name}: {parts[name].__doc__}", flush=True)
        parts[name](arguments.graphs)


if __name__ == "__main__":
    main()
