"""Accuracy, speed and memory of `anchored`, beside causal-learn's PC and BOSS and pgmpy's MMHC.

python -m benchmarks.discovery [accuracy peers small sites speed wide sachs] [--full]
"""

import argparse
import random
import resource
import time
import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import product
from pathlib import Path

import networkx as nx
import numpy as np
import pandas as pd
from causallearn.search.ConstraintBased.PC import pc
from causallearn.search.PermutationBased.BOSS import boss

import anchored
from benchmarks.discovery_data import Simulation, cpdag_of, distance, from_causal_learn

Method = Callable[[pd.DataFrame], nx.DiGraph]

SACHS = Path(__file__).resolve().parents[2] / "shared" / "data" / "sachs"
GRAPHS = 20  # for each width and most number of parents
KEEP = 0.8


def ours(*names: str, noise: anchored.Dropout | None = None) -> dict[str, Method]:
    def run(name: str, table: pd.DataFrame) -> nx.DiGraph:
        return anchored.discover(table, name, noise=noise, progress=False).cpdag

    return {name: partial(run, name) for name in names}


def peer_pc(table: pd.DataFrame) -> nx.DiGraph:
    return from_causal_learn(pc(table.to_numpy(), 0.01, show_progress=False).G, list(table))


def peer_boss(table: pd.DataFrame) -> nx.DiGraph:
    random.seed(0)
    return from_causal_learn(boss(table.to_numpy(), verbose=False), list(table))


def peer_mmhc(table: pd.DataFrame) -> nx.DiGraph:
    """pgmpy's MMHC takes only discrete data, so it gets each column's tertiles."""
    from pgmpy.estimators import MmhcEstimator  # slow to import, and it would count in the memory of `wide`

    dag = MmhcEstimator(table.apply(pd.qcut, q=3, labels=False)).estimate()
    return cpdag_of(nx.DiGraph({name: list(dag[name]) for name in table}))


PEERS: dict[str, Method] = {"causal-learn PC": peer_pc, "causal-learn BOSS": peer_boss}


def simulations(graphs: int, widths: Iterable[int] = (10, 20)) -> list[Simulation]:
    return [Simulation.draw(*cell) for cell in product(widths, (1, 2, 3), range(graphs))]


def compare(methods: Mapping[str, Method], models: list[Simulation], rows: int, keep: float = 1) -> None:
    """Print each method's mean distance from the true CPDAG, with its standard error."""
    distances = []
    for model in models:
        table, truth = model.table(rows, keep=keep), model.cpdag
        distances.append({name: distance(method(table), truth) for name, method in methods.items()})
    means = (f"{name} {each.mean():.2f} ± {each.sem():.2f}" for name, each in pd.DataFrame(distances).items())
    print(f"  {len(models)} graphs, {rows:,} rows, keep {keep}: {', '.join(means)}", flush=True)


def accuracy(full: bool) -> None:
    """Mean SHD on all graphs."""
    every = ("score", "frugal_pc", "pc")
    some = every if full else ("score", "pc")
    for rows in (500, 2000, 10_000) if full else (10_000,):
        compare(ours(*some), simulations(GRAPHS), rows)
    compare(ours(*every), simulations(GRAPHS), 100_000)
    compare(ours(*some, noise=anchored.Dropout(KEEP)), simulations(GRAPHS), 10_000, KEEP)


def peers(full: bool) -> None:
    """Mean SHD beside causal-learn: on the first graph of each kind, or on all."""
    methods = ours("score", "frugal_pc", "pc", *["anchored_sp"] * full) | PEERS
    for rows in (10_000, 100_000):
        compare(methods, simulations(GRAPHS if full else 1), rows)


def small(full: bool) -> None:
    """Mean SHD at 5 variables, since the time of pgmpy's MMHC grows exponentially with their number."""
    methods = ours("score", "frugal_pc", "anchored_sp", "pc") | PEERS | {"pgmpy MMHC": peer_mmhc}
    compare(methods, simulations(GRAPHS if full else 1, widths=[5]), 10_000)


def sites(full: bool) -> None:
    """The distance from one table's graph, with the rows at five sites of different means, or the columns shuffled."""
    generator, split, shuffled = np.random.default_rng(0), [], []
    for model in simulations(GRAPHS if full else 2):
        table = model.table(10_000)
        parts = [table.iloc[site::5] + generator.normal(0, 3, table.shape[1]) for site in range(5)]
        variants = (table, parts, table[generator.permutation(table.columns)])
        whole, from_parts, reordered = (anchored.discover(data, progress=False).cpdag for data in variants)
        split.append(distance(whole, from_parts))
        shuffled.append(distance(whole, reordered))
    print(f"  {len(split)} graphs, mean SHD: sites {np.mean(split):.2f}, shuffled {np.mean(shuffled):.2f}")


def cpu_seconds(method: Method, table: pd.DataFrame) -> float:
    start = time.process_time()
    method(table)
    return time.process_time() - start


def speed(full: bool) -> None:
    """CPU time at 50 variables and 10,000 rows, as a share of one run of causal-learn's PC."""
    for most_parents in (1, 2, 3) if full else (1, 2):
        table = Simulation.draw(50, most_parents, seed=0).table(10_000)
        peer = cpu_seconds(peer_pc, table)
        shares = (
            f"{name} {cpu_seconds(run, table) / peer:.4f}" for name, run in ours("pc", "frugal_pc", "score").items()
        )
        print(f"  up to {most_parents} parents (causal-learn {peer:.1f} s): {', '.join(shares)}", flush=True)


def wide(full: bool) -> None:
    """200 variables and 10,000 rows. The peak memory is that of the whole process so far."""
    model = Simulation.draw(200, 2, seed=0)
    table = model.table(10_000)
    for name in ("pc", "frugal_pc", "score") if full else ("pc", "score"):
        start = time.process_time()
        graph = anchored.discover(table, name).cpdag
        seconds, megabytes = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        errors = f"SHD {distance(graph, model.cpdag)} with {np.count_nonzero(model.weights)} true edges"
        print(f"  {name}: {seconds:.1f} s, peak {megabytes:.0f} MB, {errors}", flush=True)


def sachs(_full: bool) -> None:
    """SHD from the CPDAG of the consensus graph of Sachs et al. (2005)."""
    if not SACHS.is_dir():
        print(f"  skipped: there is no folder {SACHS}")
        return
    table = pd.read_csv(SACHS / "sachs_observational.csv")
    lines = (SACHS / "sachs_consensus_graph.txt").read_text(encoding="utf-8").splitlines()
    consensus = cpdag_of(nx.DiGraph([tuple(line.split(" -> ")) for line in lines]))
    methods = ours("score", "frugal_pc", "anchored_sp", "pc") | PEERS
    for scale, values in (("raw", table), ("log", np.log(table))):
        print(f"  {scale}: " + ", ".join(f"{name} {distance(consensus, run(values))}" for name, run in methods.items()))


def main() -> None:
    parts = {part.__name__: part for part in (wide, speed, accuracy, peers, small, sites, sachs)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=f"any of {', '.join(parts)}; all by default")
    parser.add_argument("--full", action="store_true", help="run the slow methods on all graphs, which takes hours")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    warnings.simplefilter("ignore", anchored.DiscoveryWarning)
    warnings.simplefilter("ignore", FutureWarning)  # pgmpy raises two for each test
    for name in arguments.parts:
        print(f"{name}: {parts[name].__doc__}", flush=True)
        parts[name](arguments.full)


if __name__ == "__main__":
    main()
