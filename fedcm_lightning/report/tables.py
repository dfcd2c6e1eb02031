"""The tables of a paper, as DataFrames. A report shows the same ones."""

import math
from collections.abc import Mapping

import numpy as np
import pandas as pd
from scipy.stats import foldnorm

from fedcm_lightning.config.settings import Dataset
from fedcm_lightning.diagnostics.cohort import Counted
from fedcm_lightning.estimands.results import Effect, Z
from fedcm_lightning.queries.medians import medians as medians_of
from fedcm_lightning.report.content import number, span
from fedcm_lightning.report.review import Review
from fedcm_lightning.report.review_figures import BALANCED
from fedcm_lightning.tables.protocol import criteria

PER_YEAR = {"days": 365.25, "weeks": 365.25 / 7, "months": 12.0, "years": 1.0}
POWER = 0.8416212335729143  # the normal score of 80%
ALL = "all sites"


def attrition(counted: Counted, dataset: Dataset) -> pd.DataFrame:
    """Each criterion removes people from those whom the earlier ones left."""
    steps = ["assessed", *(f"did not meet {each.sql('duckdb')}" for each in criteria(dataset)), "in the study"]
    counts = [(site, [*map(int, own.values())]) for site, own in ((ALL, counted.total), *counted.sites.items())]
    lines = zip(steps, *([sum(own), *own] for _, own in counts), strict=True)
    return pd.DataFrame(lines, columns=["step", *(site for site, _ in counts)])


def cohort(review: Review, dataset: Dataset) -> pd.DataFrame:
    """A line for each site and arm."""
    assert review.cohort
    time, lines = f"person-{'years' if dataset.time_unit else 'time'}", []
    for site, own in ((ALL, review.cohort.total), *review.cohort.sites.items()):
        found = {"site": site, "arm": review.groups, "people": own["rows"]}
        found |= {"events": own["events"]} if "events" in own else {}
        if "time" in own:
            found[time] = [each / PER_YEAR[dataset.time_unit or "years"] or math.nan for each in own["time"]]
            found["events"] = [
                each if each or told else math.nan for each, told in zip(own["events"], own["time"], strict=True)
            ]
        lines.append(pd.DataFrame(found))
    return pd.concat(lines, ignore_index=True)


def characteristics(review: Review, dataset: Dataset) -> pd.DataFrame:
    """Table 1, as text that is ready to print."""
    totals = cohort(review, dataset)[: len(review.groups)].drop(columns=["site", "arm"])
    lines = [[name, *(f"{each:,.0f}" * (each == each) for each in own)] for name, own in totals.items()]
    for at, each in enumerate(listed := review.characteristics):
        if each.counts is not None:
            shares = (f"{count:,.0f} ({count / known:.1%})" if known else "" for count, known in each.counts)
            lines.append([f"{each.column} = {each.label}, n (%)", *shares])
        if each.moments is not None and each.quartiles is not None:
            means = (f"{number(mean)} ({number(spread, 3)})" * (mean == mean) for mean, spread in each.moments.tolist())
            middles = (f"{number(b, 3)} ({span((a, c), digits=3)})" * (b == b) for a, b, c in each.quartiles.tolist())
            lines += [[f"{each.column}, mean (SD)", *means], [f"{each.column}, median (quartiles)", *middles]]
        if each.missing.any() and all(other.column != each.column for other in listed[at + 1 : at + 2]):
            lines.append([f"{each.column}, missing", *(f"{count:,.0f}" for count in each.missing)])
    return pd.DataFrame(lines, columns=["characteristic", *review.groups])


def estimates(effects: Mapping[str, Effect], heading: str) -> pd.DataFrame:
    names = ["estimate", "low", "high", "standard_error", "p_value"]
    lines = [
        (label, each.estimate, *(each.interval or (None, None)), each.standard_error, each.p_value)
        for label, each in effects.items()
    ]
    return pd.DataFrame(lines, columns=[heading, *names]).astype(dict.fromkeys(names, float))


def results(effect: Effect) -> pd.DataFrame:
    found = {"adjusted": effect, "crude": effect.crude, "calibrated": effect.calibrated, **effect.parts}
    table = estimates({label: each for label, each in found.items() if each}, "analysis")
    if (pooled := effect.random_effects) is None:
        return table
    line = {"analysis": "random effects", "estimate": pooled.estimate, "i2": pooled.i2}
    line |= dict(zip(("low", "high"), pooled.interval, strict=True))
    line |= dict(zip(("prediction_low", "prediction_high"), pooled.prediction_interval or (), strict=False))
    return pd.concat([table, pd.DataFrame([line])], ignore_index=True)


def risks(review: Review) -> pd.DataFrame:
    curves = review.curves
    assert curves
    return pd.concat(
        [
            pd.DataFrame({"arm": arm, "time": curves.times} | dict(zip(("risk", "low", "high"), own.T, strict=True)))
            for arm, own in zip(review.arms, curves.risks, strict=True)
        ],
        ignore_index=True,
    )


def medians(review: Review) -> pd.DataFrame:
    curves = review.curves
    assert curves
    found = medians_of(risks(review).rename(columns={"arm": "value"}), curves.times[0], len(curves.times))
    return found.rename(columns={"value": "arm"})


def diagnostics(review: Review) -> pd.DataFrame:
    """At the default thresholds of OHDSI's CohortMethod."""
    compared, effect = review.compared, review.effect
    counts = review.cohort.total if review.cohort else {}
    balance = compared.balance.after.abs().max() if compared and len(compared.balance) else math.nan
    detectable = error = math.nan
    if "events" in counts and len(counts["rows"]) == 2:  # by Schoenfeld's formula
        information = sum(counts["events"]) * math.prod(counts["rows"]) / max(1, sum(counts["rows"])) ** 2
        detectable = math.exp((Z + POWER) / math.sqrt(information)) if information > 1e-3 else math.inf
    if (null := effect._null) and effect.scale.endswith("ratio"):
        spread = math.sqrt(null.between)
        error = foldnorm.mean(abs(null.mean) / spread, scale=spread) if spread else abs(null.mean)
    checks = (
        ("balance", "largest standardised difference after weighting", balance, "below", BALANCED),
        ("overlap", "share in equipoise", _equipoise(compared.overlap.numpy()) if compared else math.nan, "above", 0.2),
        ("power", "smallest detectable ratio", detectable, "below", 10),
        ("systematic error", "expected absolute error of the log ratio", error, "below", 0.25),
    )
    lines = [
        (name, what, value, f"{side} {limit}", "pass" if (value < limit) == (side == "below") else "fail")
        for name, what, value, side, limit in checks
    ]
    table = pd.DataFrame(lines, columns=["check", "measure", "value", "threshold", "result"])
    return table.assign(result=table.result.where(table.value.notna(), "not assessed"))


def _equipoise(counts: np.ndarray) -> float:
    """The share with a preference score from 0.3 to 0.7 (Walker et al., 2013), from the arms' histograms."""
    if not (sizes := counts.sum(1)).all():
        return math.nan
    odds = sizes[1] / sizes[0] * np.array([3 / 7, 7 / 3])
    below = np.interp(odds / (1 + odds), np.linspace(0, 1, counts.shape[1] + 1), np.r_[0, counts.sum(0).cumsum()])
    return float((below[1] - below[0]) / sizes.sum())
