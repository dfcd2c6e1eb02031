"""False alarms, misses and cost of the warnings, on data whose faults are known.

Run as `python -m benchmarks.diagnostics [SEEDS]`.
"""

import sys
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

import fedcm_lightning as fedcm
from fedcm_lightning.data.synthetic import DiscreteSCM, front_door_example
from fedcm_lightning.diagnostics.fit import diagnose
from fedcm_lightning.federation.batched import Batched
from fedcm_lightning.graph import ADMG

Random = np.random.Generator
Draw = Callable[[Random, int, int], pd.DataFrame]  # a site's table from its rows and its position

BACKDOOR, FORK, CHAIN = "W -> T -> Y; W -> Y", "W -> A; W -> B", "A -> B -> C"
KINDS = {"mechanism": "isn't the same", "independence": "contradict", "fit": "fits", "overlap": "overlap"}


@dataclass(frozen=True)
class Case:
    """`expected` names the kinds of warning that the data call for."""

    graph: str
    draw: Draw
    sizes: Sequence[int]
    expected: frozenset[str] = frozenset()
    overrides: Sequence[str] = ()
    question: tuple[str, str] | None = None

    def fit(self, seed: int) -> fedcm.Run:
        random = np.random.default_rng(seed)
        tables = {f"site{index}": self.draw(random, rows, index) for index, rows in enumerate(self.sizes)}
        return fedcm.fit(tables, self.graph, seed=seed, overrides=["intervals.replicas=0", *self.overrides])


def backdoor(
    random: Random, rows: int, site: int, selection: float = 1.0, odd: float = 0.0, shift: float = 0.0
) -> pd.DataFrame:
    w = random.normal(shift * (site - 1), size=rows)
    t = (selection * w + random.logistic(size=rows) > 0).astype(int)
    y = (1 + odd * (site == 0)) * t + w + np.sin(2 * w) + random.normal(size=rows)
    return pd.DataFrame({"W": w, "T": t, "Y": y})


def fork(random: Random, rows: int, site: int, edge: float = 0.0) -> pd.DataFrame:
    w = random.normal(size=rows)
    a = w**2 + np.sin(3 * w) + 0.3 * random.normal(size=rows)
    return pd.DataFrame({"W": w, "A": a, "B": w**2 + np.sin(3 * w) + edge * a + 0.3 * random.normal(size=rows)})


def noisy_chain(random: Random, rows: int, site: int) -> pd.DataFrame:
    true = random.normal(size=(rows, 3)).cumsum(1)
    return pd.DataFrame(true + random.normal(0, 0.5**0.5, true.shape), columns=[*"ABC"])


def incomplete(random: Random, rows: int, site: int) -> pd.DataFrame:
    table = backdoor(random, rows, site)
    return table.assign(W=table.W.mask(table.Y + random.logistic(size=rows) > 2))


def from_model(model: DiscreteSCM) -> Draw:
    return lambda random, rows, site: model.sample(rows, int(random.integers(2**31)))


def broken_instrument(random: Random, rows: int, site: int) -> pd.DataFrame:
    """Breaks the instrumental inequality, which is no independence."""
    z, t = random.integers(2, size=rows), (random.random(rows) < 0.1).astype(int)
    return pd.DataFrame({"Z": z, "T": t, "Y": z ^ (random.random(rows) < 0.05)})


CASES = {
    "front door": Case("Z -> X -> Y; Z <-> Y", from_model(front_door_example()), [1000] * 5, question=("Z", "Y")),
    "50-row sites": Case(BACKDOOR, backdoor, [50] * 12, question=("T", "Y")),
    "40,000 rows": Case(FORK, fork, [10_000] * 4),
    "nonlinear fork": Case(FORK, fork, [200] * 3),
    "256 levels": Case(
        FORK,
        from_model(DiscreteSCM.random(ADMG.parse(FORK), {"W": 256, "A": 4})),
        [1000] * 3,
        overrides=["dataset.types={W: categorical}"],
    ),
    "skewed parents": Case(
        BACKDOOR, partial(backdoor, shift=1.0, selection=0.5), [5000, 500, 50], overrides=["federation.share=[T,Y]"]
    ),
    "noisy readings": Case(CHAIN, noisy_chain, [1500] * 3, overrides=["dataset.noise_variance=0.5"]),
    "missing at random": Case(BACKDOOR, incomplete, [1500] * 3, question=("T", "Y")),
    "large odd site": Case(BACKDOOR, partial(backdoor, odd=1.0), [3000, 300, 300, 300], frozenset({"mechanism"})),
    "small odd site": Case(BACKDOOR, partial(backdoor, odd=1.5), [150, 1000, 1000], frozenset({"mechanism"})),
    "missing edge": Case(FORK, partial(fork, edge=0.4), [300] * 3, frozenset({"independence"})),
    "broken instrument": Case("Z -> T -> Y; T <-> Y", broken_instrument, [1000] * 2, frozenset({"fit"})),
    "strong selection": Case(
        BACKDOOR, partial(backdoor, selection=5.0), [300] * 3, frozenset({"overlap"}), question=("T", "Y")
    ),
}


def main(seeds: int) -> None:
    warnings.simplefilter("ignore", fedcm.FedcmWarning)
    print(f"{'case':20}{'expected':14}{'found':>7}{'false':>7}{'share of the fit':>18}")
    for name, case in CASES.items():
        found = false = 0
        fitting = diagnosing = 0.0
        for seed in range(seeds):
            start = time.process_time()
            run = case.fit(seed)
            fitted = time.process_time()
            notes = diagnose(Batched.of(run._trained))
            fitting, diagnosing = fitting + fitted - start, diagnosing + time.process_time() - fitted
            notes += run.effect(*case.question).warnings if case.question else ()
            kinds = {kind for kind, words in KINDS.items() if any(words in note for note in notes)}
            found, false = found + len(kinds & case.expected), false + len(kinds - case.expected)
        print(f"{name:20}{', '.join(case.expected) or '-':14}{found:7}{false:7}{diagnosing / fitting:18.1%}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 3)
