"""Coverage of the 95% intervals, answers that are wrong without a warning, and false alarms.

Each seed draws a new study of each kind. A study with several questions counts once, by their mean.
"""

import warnings
import zlib
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import pandas as pd

from benchmarks.calibration import averages, long, questions, structure, survival
from benchmarks.calibration.study import Study
from benchmarks.harness import Bench, main, show, timed

SEEDS = 20
KINDS = {each.__name__: each for module in (averages, structure, questions, survival, long) for each in module.KINDS}
RESULTS: list[pd.DataFrame] = []


def answers(kind: Callable[..., Study], seed: int, bench: Bench) -> Iterator[dict[str, object]]:
    study = kind(np.random.default_rng([seed, zlib.crc32(kind.__name__.encode())]))
    run, seconds = timed(partial(study.fit, seed, *bench.overrides))
    for name, (ask, truth) in study.questions.items():
        with warnings.catch_warnings(record=True, action="always") as caught:
            effect, asking = timed(partial(ask, run))
        (low, high), notes = effect.interval, {*effect.warnings, *(str(each.message) for each in caught)}
        named = study.fault is not None and any(study.fault in note for note in notes)
        for note in () if study.fault else notes:
            print(f"  {kind.__name__}, seed {seed}: {note[:200]}")
        yield {
            "question": name,
            "seed": seed,
            "covered": low <= truth <= high,
            "silently_wrong": abs(effect.estimate - truth) > high - low and not named,
            "false_alarm": np.nan if study.fault else float(bool(notes)),
            "bias": effect.estimate - truth,
            "error": abs(effect.estimate - truth),
            "half_width": (high - low) / 2,
            "seconds": seconds + asking,
        }


def measure(kind: Callable[..., Study], bench: Bench) -> None:
    found = pd.DataFrame([each for seed in bench.seeds(SEEDS) for each in answers(kind, seed, bench)])
    for name, own in found.groupby("question", sort=False):
        show(f"{kind.__name__} {name}".strip(), **own.drop(columns=["question", "seed"]).mean())
    RESULTS.append(found.drop(columns="question").groupby("seed").mean())


if __name__ == "__main__":
    main(__doc__, {name: partial(measure, kind) for name, kind in KINDS.items()})
    studies = pd.concat(RESULTS)
    lowest = min(each["covered"].mean() for each in RESULTS)
    show(f"{len(studies)} studies", **studies[["covered", "silently_wrong", "false_alarm"]].mean(), lowest_kind=lowest)
