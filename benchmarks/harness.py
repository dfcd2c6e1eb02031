"""What the benchmarks share: choosing cases on the command line, fitting, and printing a result."""

import argparse
import ctypes
import os
import pickle
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pandas as pd

import fedcm_lightning as fedcm
from fedcm_lightning.graph import ADMG

T = TypeVar("T")

ROOT = Path(__file__).parents[1]
ONE_THREAD = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
WARM_UP = ("federation.rounds=1", "federation.tuning_rounds=1", "latents.steps=1", "critics.steps=1")


@dataclass(frozen=True)
class Bench:
    data: Path
    overrides: Sequence[str]
    share_of_repeats: float
    first_seed: int
    baseline: Path | None = None  # a checkout of an earlier release

    def seeds(self, repeats: int) -> range:
        return range(self.first_seed, self.first_seed + max(1, round(repeats * self.share_of_repeats)))

    def fit(
        self, table: Any, graph: str, sites: int | None = None, overrides: Sequence[str] = (), **arguments: Any
    ) -> fedcm.Run:
        split = [] if sites is None else [f"dataset.sites={sites}"]
        return fedcm.fit(
            table, graph, overrides=["trainer.progress_bar=false", *split, *overrides, *self.overrides], **arguments
        )


def adjusted(covariates: Sequence[str], treatment: str, outcome: str) -> str:
    """The back-door graph with one node of covariates."""
    return f"covariates = {', '.join(covariates)}\ncovariates -> {treatment} -> {outcome}\ncovariates -> {outcome}"


def random_graph(variables: int, seed: int) -> ADMG:
    """Each variable but the first has one to three parents among the six before it."""
    random, edges = np.random.default_rng(seed), []
    for child in range(1, variables):
        near = np.arange(max(0, child - 6), child)
        edges += [f"v{parent} -> v{child}" for parent in random.permutation(near)[: random.integers(1, 4)]]
    return ADMG.parse("\n".join(edges))


def tvd(p: np.ndarray, q: np.ndarray, axis: int | None = None) -> float:
    """The total variation distance; along `axis`, its mean over the other axes."""
    return float(np.abs(p - q).sum(axis).mean() / 2)


def counted(table: pd.DataFrame, shape: Sequence[int]) -> np.ndarray:
    counts = np.zeros(shape)
    np.add.at(counts, tuple(table.to_numpy().T), 1)
    return counts / counts.sum()


def conditional(joint: np.ndarray) -> np.ndarray:
    """Of the last axis given the others."""
    return joint / joint.sum(-1, keepdims=True)


def timed(work: Callable[[], T]) -> tuple[T, float]:
    """The result, and the CPU seconds that it took."""
    started = time.process_time()
    return work(), time.process_time() - started


def peak_memory(work: Callable[[], T]) -> tuple[T, float]:
    """The result, and the most megabytes that the process held meanwhile above its start. It needs Linux's glibc."""

    def megabytes(field: str) -> float:
        return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) / 1000

    ctypes.CDLL(None).malloc_trim(0)  # or the work would reuse freed memory unseen
    Path("/proc/self/clear_refs").write_text("5")  # forgets the earlier peak
    before = megabytes("VmRSS")
    return work(), megabytes("VmHWM") - before


def in_new_process(checkout: Path, work: Callable[..., T], *arguments: Any) -> T:
    """A function of these benchmarks, run on one thread with the `fedcm_lightning` of `checkout`."""
    start = (
        "import benchmarks, pickle, sys, warnings; sys.path.insert(0, sys.argv[1]); warnings.simplefilter('ignore');"
        "work, arguments = pickle.load(sys.stdin.buffer); pickle.dump(work(*arguments), open(sys.argv[2], 'wb'))"
    )
    if not (checkout / "fedcm_lightning").is_dir():
        raise SystemExit(f"{checkout} is no checkout of fedcm-lightning.")
    with tempfile.TemporaryDirectory() as folder:
        command, result = [sys.executable, "-c", start, checkout.resolve()], Path(folder, "result")
        subprocess.run([*command, result], input=pickle.dumps((work, arguments)), cwd=ROOT, env=ONE_THREAD, check=True)
        return pickle.loads(result.read_bytes())


def show(case: str, **figures: Any) -> None:
    spelt = (f"{name} {np.round(value, 4).tolist()}" for name, value in figures.items())
    print(f"{case}: {', '.join(spelt)}", flush=True)


def main(description: str | None, cases: Mapping[str, Callable[[Bench], None]]) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(cases)}; by default all")
    parser.add_argument("--data", type=Path, default=Path("../shared/data"), help="the folder of public data sets")
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE", help="settings other than the defaults")
    parser.add_argument("--repeats", type=float, default=1.0, help="the share of each case's repeats to run")
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--baseline", type=Path, help="a checkout of an earlier release, for the cases that compare")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", fedcm.FedcmWarning)
    for name in arguments.cases or cases:
        started = time.process_time()
        try:
            cases[name](Bench(arguments.data, arguments.set, arguments.repeats, arguments.seed, arguments.baseline))
        except FileNotFoundError as error:
            print(f"{name}: skipped, since {error.filename} is absent")
        print(f"({name} took {time.process_time() - started:.0f} CPU seconds)", flush=True)
