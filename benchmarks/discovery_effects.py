"""Discovery and then an effect, as a user would ask for them: how often the interval holds the truth, and its width.

python -m benchmarks.discovery_effects {cases,random} [--models N] [--seeds N] [--first SEED] [--set key=value ...]
"""

import argparse
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import networkx as nx
import numpy as np
import pandas as pd

import fedcm_lightning as fedcm
from benchmarks import discovery_cases as cases
from benchmarks.discovery_data import Simulation
from fedcm_lightning.errors import FedcmError

WIDTH, ROWS = 6, 4000
QUIET = ("report=false", "trainer.progress_bar=false")


class Study(NamedTuple):
    """The truth is the effect of raising the treatment by 1 from `start`."""

    kind: str
    tables: list[pd.DataFrame]
    overrides: list[str]
    treatment: str
    outcome: str
    truth: float
    start: float = 0.0


def known_cases(seed: int) -> Iterator[Study]:
    tiers = ["anchored.tiers=[[A,B],[X],[Y]]", "anchored.error_variance=0"]
    yield Study("confounded", cases.confounded(seed), tiers, "X", "Y", 0)
    yield Study("confounded, hidden=true", cases.confounded(seed), [*tiers, "anchored.hidden=true"], "X", "Y", 0)
    yield Study("bent", cases.bent(seed), [], "M", "Y", 0)
    yield Study("triangle", cases.triangle(seed), [], "T", "Y", 0.5)
    yield Study("triangle with tiers", cases.triangle(seed), ["anchored.tiers=[[C],[T],[Y]]"], "T", "Y", 0.5)
    yield Study("labelled", cases.labelled(seed), [], "X", "Y", 0)


def random_study(seed: int) -> Study:
    """A quarter of the models have measurement error, and half come with their true order as tiers."""
    model, generator = Simulation.draw(WIDTH, 1 + seed % 3, seed), np.random.default_rng(seed)
    noisy, tiered, names = seed % 4 == 1, seed // 4 % 2, model.columns
    table, effects = model.table(ROWS, 0.25 * noisy), np.linalg.inv(np.eye(WIDTH) - model.weights)
    order = list(nx.topological_sort(nx.DiGraph(model.weights)))
    cause, effect = (order[at] for at in np.sort(generator.choice(WIDTH, 2, replace=False)))
    tiers = [f"anchored.tiers=[{','.join(f'[{names[node]}]' for node in order)}]"] * tiered
    kind = f"{'noisy' if noisy else 'exact'}, {'tiers' if tiered else 'no tiers'}"
    start, truth = float(table[names[cause]].mean()) - 0.5, round(float(effects[cause, effect]), 9)
    return Study(kind, [table[::2], table[1::2]], tiers, names[cause], names[effect], truth, start)


def measured(study: Study, overrides: Sequence[str]) -> dict[str, Any]:
    """With the graph's doubt, and `alone`, by the same trained model with its graph taken as known."""
    run = fedcm.fit(study.tables, "discovered", overrides=[*QUIET, *study.overrides, *overrides])
    record: dict[str, Any] = {"kind": study.kind}
    for prefix in ("", "alone "):
        low, high = run.effect(study.treatment, study.outcome, (study.start, study.start + 1)).interval or (np.nan,) * 2
        record |= {f"{prefix}covers": low <= study.truth <= high, f"{prefix}width": high - low}
        run = fedcm.Run(replace(run._trained, agreement=replace(run._agreement, discovery=None)), run._config, [])
    return record


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["cases", "random"])
    parser.add_argument("--models", type=int, default=200, help="random ones")
    parser.add_argument("--seeds", type=int, default=5, help="for each of the cases")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--set", nargs="*", default=[], help="settings for each run, as for fedcm-train")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    seeds = range(
        arguments.first, arguments.first + (arguments.seeds if arguments.part == "cases" else arguments.models)
    )
    records = []
    for seed in seeds:
        for study in known_cases(seed) if arguments.part == "cases" else [random_study(seed)]:
            try:
                records.append(measured(study, arguments.set))
            except FedcmError as error:  # a refusal counts as a miss
                print(seed, error)
                records.append({"kind": study.kind, "covers": False, "alone covers": False})
            print(seed, records[-1], flush=True)
    table = pd.DataFrame(records)
    summary = {name: "mean" if "covers" in name else "median" for name in table.columns[1:]}
    print(pd.concat([table, table.assign(kind="all")]).groupby("kind", sort=False).agg(summary).round(3).to_string())


if __name__ == "__main__":
    main()
