"""Coverage where features meet: the outcome's type and rarity, the sites, late entry, gaps, clusters, weights and more.

None of these effects rests on the critics or on the latents, so the studies don't train those.
"""

import math
import warnings
from itertools import combinations

import numpy as np
import pandas as pd

import fedcm_lightning as fedcm
from benchmarks.calibration.crossing import Crossed, features_of
from benchmarks.harness import Bench, main, show

STUDIES, FEWEST = 600, 30


def drawn(seed: int) -> Crossed:
    random = np.random.default_rng([24, seed])
    return Crossed(random, features_of(random))


def fitted(study: Crossed, seed: int, bench: Bench) -> fedcm.Run:
    return bench.fit(
        study.sites, study.graph, overrides=["objective=likelihood", "latents.steps=1", *study.overrides], seed=seed
    )


def scored(study: Crossed, run: fedcm.Run) -> dict[str, object]:
    """An answer is silently wrong if it is off by over its interval's whole width, with no warning."""
    with warnings.catch_warnings(action="ignore"):
        effect = run.effect(**study.question)
    truths, link = study.truths(), math.log if effect.scale.endswith("ratio") else float
    low, value, high, truth = map(link, (effect.interval[0], effect.estimate, effect.interval[1], truths[None]))
    lines = [
        each.interval[0] <= truths[site] <= each.interval[1] for site, each in effect.sites.items() if each.interval
    ]
    risks = study.features["outcome"] not in ("number", "count") and effect.scale != "rmst"
    return {
        "covered": low <= truth <= high,
        "silently_wrong": abs(value - truth) > high - low and not effect.warnings,
        "impossible": not (low <= value <= high and 0 < high - low < math.inf)
        or (risks and not all(0 <= each <= 1 for each in effect.means or ())),
        "warned": bool(effect.warnings),
        "z": (value - truth) / (high - low) * 3.92,
        "lines": len(lines),
        "lines_covered": sum(lines),
        "codes": " ".join(sorted({each.code for each in effect.warnings})),
    }


def summarise(found: pd.DataFrame, features: list[str]) -> None:
    refused, found = found.covered.isna(), found.dropna(subset="covered").infer_objects()
    figures = found[["covered", "silently_wrong", "impossible", "warned"]].astype(float).mean()
    show(f"{len(found)} studies", **figures, refused=refused.sum())
    show(
        "single sites",
        covered=found.lines_covered.sum() / found.lines.sum(),
        by_study=(found.lines_covered / found.lines).mean(),
    )
    for size in (1, 2):
        groups = {
            (*zip(names, values, strict=True),): (rows.covered.astype(float).mean(), len(rows))
            for names in combinations(features, size)
            for values, rows in found.groupby([*names])
            if len(rows) >= FEWEST
        }
        for key in sorted(groups, key=groups.get)[:3]:
            show(f"low among {len(groups)}: {dict(key)}", covered=groups[key][0], studies=groups[key][1])
    clean = found[(found.rarity == "common") & (found.missing == "none") & (found.graph != "front door")]
    show(f"{len(clean)} with common events, whole tables and no latent", warned=clean.warned.astype(float).mean())


def crossed(bench: Bench) -> None:
    found = []
    for seed in bench.seeds(STUDIES):
        study = drawn(seed)
        try:
            found.append(study.features | scored(study, fitted(study, seed, bench)))
        except fedcm.FedcmError as error:
            found.append(study.features)
            print(f"  seed {seed}: {error}")
    summarise(pd.DataFrame(found), [*study.features])


if __name__ == "__main__":
    main(__doc__, {"crossed": crossed})
