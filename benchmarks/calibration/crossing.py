"""Studies whose features are drawn at random and apart, so that every two of them meet."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy.optimize import brentq
from scipy.special import expit, logit, ndtri
from scipy.stats import qmc

from benchmarks.calibration.study import Random

TIMED = ("time", "competing")
SIZES = {"3 even": [1] * 3, "1 large": [12, 2, 1, 1], "12 uneven": np.geomspace(1, 10, 12), "25 small": [1] * 25}
GRAPHS = {
    "trial": "t -> y\nbase -> y",
    "back door": "base -> t -> y\nbase -> y",
    "mediator": "base -> t -> m -> y\nbase -> m\nbase -> y\nt -> y",
    "front door": "base -> t -> m -> y\nbase -> m\nbase -> y\nt <-> y",
}
END = 5.0
TIMES = np.linspace(0, END, 101)


def features_of(random: Random) -> dict[str, str]:
    def pick(*options: str) -> str:
        return str(random.choice(options))

    outcome, graph = pick("number", "event", "count", *TIMED), pick(*GRAPHS)
    scales = {"number": [], "event": ["ratio", "odds_ratio"], "count": ["ratio"]}.get(
        outcome, ["ratio", "rmst", "hazard_ratio"]
    )
    return {
        "outcome": outcome,
        "rarity": "common" if outcome == "number" else pick("common", "rare"),
        "sites": pick(*SIZES),
        "rows": pick("500", "1500"),
        "effects": pick("alike", "differ"),
        "entry": pick("at once", "late") if outcome in TIMED else "at once",
        "missing": pick(*["none"] * 5, "covariate", "outcome", "outcome"),
        "clusters": pick("none", "none", "families"),
        "weights": pick("none", "none", "sampling"),
        "graph": graph,
        "scale": pick("difference", *scales),
        "who": pick("all", "all", "subgroup", *["treated"] * (graph != "front door")),
    }


@dataclass
class Crossed:
    """One structural model, which draws the rows and works out the truth."""

    random: Random
    features: dict[str, str]

    def __post_init__(self) -> None:
        random, shares = self.random, np.array(SIZES[self.features["sites"]], float)
        self.shares = shares / shares.sum()
        self.means, self.habits, self.levels, slopes = random.normal(size=(4, len(shares))) * [
            [0.3],
            [0.4],
            [0.3],
            [0.3],
        ]
        self.levels = self.levels + self.habits / 2  # so the site confounds
        self.effects = random.choice([-0.6, 0, 0.4]) + slopes * self.has("effects", "differ")
        self.shape, self.at = random.choice([0.7, 1, 1.5]), float(random.choice([1.5, 2, 3]))
        self.base = -4.0 if self.has("rarity", "rare") else -1.2

    def has(self, feature: str, *values: str) -> bool:
        return self.features[feature] in values

    def people(self, site: np.ndarray, noise: np.ndarray) -> dict[str, np.ndarray]:
        """From six standard normals each: their covariates, their chance of treatment, and the rest of their risk."""
        x0, x1, g = noise[0] + self.means[site], noise[1], 1.0 * (noise[2] > 0.3)
        hidden, habit, family = (
            noise[3] * self.has("graph", "front door"),
            *noise[4:] * self.has("clusters", "families"),
        )
        confounded = (self.habits[site] + 0.7 * x0 - 0.4 * g + 0.3 * np.tanh(x1)) * (not self.has("graph", "trial"))
        risk = self.base + self.levels[site] + 0.6 * x0 + 0.4 * np.tanh(2 * x1) + 0.3 * g + 0.4 * hidden + 0.4 * family
        return {"x0": x0, "x1": x1, "g": g, "chance": expit(confounded + 0.6 * hidden + 0.5 * habit), "risk": risk}

    def mediating(self, people: dict[str, np.ndarray], t: Any) -> np.ndarray:
        return expit(-0.8 + 1.6 * t + 0.3 * people["x0"])

    def predictor(self, people: dict[str, np.ndarray], site: np.ndarray, t: Any, m: Any) -> np.ndarray:
        cause = m if self.has("graph", "front door") else t
        return people["risk"] + self.effects[site] * cause + 0.4 * m * self.has("graph", "mediator")

    def hazards(self, predictor: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Of the cause and of its rival, cumulated up to the time 2."""
        return np.exp(predictor), np.full(len(predictor), 0.15 * self.has("outcome", "competing"))

    @cached_property
    def sites(self) -> dict[str, pd.DataFrame]:
        random, size = self.random, int(self.features["rows"]) * (1 + self.has("weights", "sampling"))
        site = np.repeat(np.arange(len(self.shares)), 4 * np.maximum(1, np.rint(self.shares * size / 4).astype(int)))
        self.shares, size = np.bincount(site) / len(site), len(site)
        family = np.arange(size) // 4
        people = self.people(site, np.r_[random.normal(size=(4, size)), random.normal(size=(2, size))[:, family]])
        t = random.binomial(1, people["chance"])
        m = random.binomial(1, self.mediating(people, t))
        table = pd.DataFrame({key: people[key] for key in ("x0", "x1", "g")}).assign(t=t, m=m, family=family)
        table = table.assign(**self._outcomes(people, self.predictor(people, site, t, m)))
        gaps = random.random(size) < expit(-2 + 0.6 * people["x1"] + 0.4 * t)
        for name in {"covariate": ["x0"], "outcome": ["y", "time"]}.get(self.features["missing"], []):
            table[name] = table[name].mask(gaps) if name in table else np.nan
        table["weight"] = 1 / (0.2 + 0.6 * expit(people["x0"])) if self.has("weights", "sampling") else 1.0
        kept = (random.random(size) * table.weight < 1) & table.get("entered", True)
        return {f"site {name}": rows for name, rows in table[kept].groupby(site[kept])}

    def _outcomes(self, people: dict[str, np.ndarray], predictor: np.ndarray) -> dict[str, np.ndarray]:
        random, size = self.random, len(predictor)
        if not self.has("outcome", *TIMED):
            drawn = {
                "number": predictor + random.normal(size=size),
                "event": random.binomial(1, expit(predictor)),
                "count": random.poisson(np.exp(predictor)),
            }
            return {"y": drawn[self.features["outcome"]]}
        entry = random.uniform(0, 2, size) * (random.random(size) < 0.7) * self.has("entry", "late")
        causes = [
            2 * (random.exponential(size=size) / each.clip(1e-12)) ** (1 / self.shape)
            for each in self.hazards(predictor)
        ]
        times = np.stack([np.minimum(END, entry + random.exponential(8 * np.exp(-0.3 * people["x0"]))), *causes])
        return {"time": times.min(0), "event": times.argmin(0), "entry": entry, "entered": times.min(0) > entry}

    @property
    def graph(self) -> str:
        return f"base = x0, x1, g\n{GRAPHS[self.features['graph']]}"

    @property
    def overrides(self) -> list[str]:
        timed = (
            "dataset.types={y:{type:survival,time:time,event:event" + ",entry:entry" * self.has("entry", "late") + "}}"
        )
        stated = {
            timed: self.has("outcome", *TIMED),
            "dataset.cluster=family": self.has("clusters", "families"),
            "dataset.weights=weight": self.has("weights", "sampling"),
        }
        return [*filter(stated.get, stated)]

    @property
    def question(self) -> dict[str, Any]:
        given = {"subgroup": {"x1": {"min": 0}}, "treated": {"t": 1}}.get(self.features["who"])
        timed = {"cause": 1, "at": self.at} if self.has("outcome", *TIMED) else {}
        return {"treatment": "t", "outcome": "y", "scale": self.features["scale"], "given": given, **timed}

    def truths(self) -> dict[str | None, float]:
        """At each site, and under None for all, by averaging exact means over an even sample of people."""
        noise, sums = ndtri(qmc.Sobol(6, rng=0).random(2048)).T, {}
        for site, share in enumerate(self.shares):
            people = self.people(place := np.full(noise.shape[1], site), noise)
            counted = {"subgroup": people["x1"] >= 0, "treated": people["chance"]}.get(
                self.features["who"], 1 + 0 * place
            )
            worlds = [
                sum(
                    self._expected(self.predictor(people, place, t, m))
                    @ (counted * np.abs(1 - m - self.mediating(people, t)))
                    for m in (0, 1)
                )
                for t in (0, 1)
            ]
            sums[f"site {site}"] = share * np.array(worlds), share * counted.sum()
        everyone = sum(each for each, _ in sums.values()), sum(each for _, each in sums.values())
        return {name: self._contrast(totals / mass) for name, (totals, mass) in (sums | {None: everyone}).items()}

    def _expected(self, predictor: np.ndarray) -> np.ndarray:
        """A mean, or by each of `TIMES` the incidence of the cause and of any, along the first axes."""
        if not self.has("outcome", *TIMED):
            return {"number": predictor, "event": expit(predictor), "count": np.exp(predictor)}[
                self.features["outcome"]
            ]
        own, rival = self.hazards(predictor)
        every = -np.expm1(-(own + rival) * (TIMES[: round(self.at / TIMES[1]) + 1, None] / 2) ** self.shape)
        return np.stack([every * own / (own + rival), every])

    def _contrast(self, means: np.ndarray) -> float:
        scale = self.features["scale"]
        if scale == "hazard_ratio":
            spared = 1 - (means[:, 1, 1:] + means[:, 1, :-1]) / 2
            hazards, at_risk = np.diff(means[:, 0]) / spared, spared * np.exp(-TIMES[: spared.shape[1]] / 8)

            def score(ratio: float) -> float:
                return (at_risk.prod(0) / (at_risk[0] + at_risk[1] * ratio) * (hazards[1] - ratio * hazards[0])).sum()

            return brentq(score, 1e-2, 1e2)
        if self.has("outcome", *TIMED):
            means = self.at - np.trapezoid(means[:, 0], dx=TIMES[1]) if scale == "rmst" else means[:, 0, -1]
        linked = logit(means) if scale == "odds_ratio" else np.log(means) if scale == "ratio" else means
        return float(np.exp(np.diff(linked)[0]) if scale.endswith("ratio") else np.diff(linked)[0])
