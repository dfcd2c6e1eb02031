"""Long tables with feedback between a covariate and the treatment, and with dropout that depends on both."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit

from benchmarks.calibration.study import LARGE, Random, Study, dealt

GRAPH = "V -> L -> A -> y\nV -> A\nV -> y\nL -> y\nL[-1] -> L\nA[-1] -> L\nA[-1] -> A"
LONG = ["dataset.unit=id", "dataset.time=visit"]
EVENT = "dataset.types={y:{type:survival,event:ended}}"

Plan = Callable[[np.ndarray, np.ndarray, dict[str, Any]], np.ndarray]  # from L, A's own value and what it remembers


@dataclass(frozen=True)
class Cohort:
    """The outcome is an event, with one cause or two, or else a number in each period."""

    periods: int
    causes: int = 1
    bent: bool = False
    dose: bool = False
    trait: float = 0.0  # how much a hidden one bears on L and the outcome, in every period
    builds_up: bool = False  # whether each earlier period's treatment adds to the effect

    @property
    def graph(self) -> str:
        return GRAPH + "\nL <-> y" * bool(self.trait) + "\nA[past] -> y" * self.builds_up

    def draw(self, random: Random, people: int, plan: Plan | None = None) -> pd.DataFrame:
        """Under a `plan`, nobody drops out."""
        v, a, rows, memory = random.normal(size=people), np.zeros(people), [], {}
        level, here, longer = random.normal(size=people), np.ones(people, bool), np.log(self.periods / 8)
        hidden, total = self.trait * random.normal(size=people) if self.trait else 0, np.zeros(people)
        for visit in range(self.periods):
            level = 0.6 * level - 0.5 * a + 0.3 * v + 0.7 * random.normal(size=people) + hidden / 2
            ill = 0.8 * np.abs(level) + 0.5 * level - 0.6 if self.bent else level
            if self.dose:
                a = 0.5 * a + 0.4 * ill + 0.2 * v + 0.7 * random.normal(size=people)
            else:
                stays = (2 * a - 1) * (2 + longer) * (visit > 0)
                a = 1.0 * (random.random(people) < expit(stays + 0.6 * ill + 0.2 * v))
            a = plan(level, a, memory) if plan else a
            besides, total = 0.3 * v + hidden - 0.25 * total * self.builds_up, total + a
            hazard, chance = expit(-3 - longer + 0.6 * ill - 0.4 * a + besides), random.random(people)
            other = expit(-3.5 - longer + 0.5 * v) * (self.causes > 1)
            ended = ((chance < hazard) + 2 * (chance > 1 - other * (1 - hazard))) * (self.causes > 0)
            outcome = {"ended": ended} if self.causes else {"y": ill - 0.4 * a + besides + random.normal(size=people)}
            row = {"id": np.arange(people), "visit": visit, "V": v, "L": level, "A": a, **outcome}
            rows.append(pd.DataFrame(row)[here])
            leaves = random.random(people) < expit(-3 - longer + 0.6 * ill - 0.3 * a)
            here = here & (ended == 0) & ~(leaves & (plan is None))
        return pd.concat(rows, ignore_index=True)

    def mean(self, plan: Plan) -> float:
        people = LARGE // 2
        rows = self.draw(np.random.default_rng(0), people, plan)
        return (rows.ended == 1).sum() / people if self.causes else rows.y[rows.visit == self.periods - 1].mean()

    def study(self, random: Random, people: int, *contrasts: str) -> Study:
        options = {"at": self.periods} | ({"cause": 1} if self.causes > 1 else {})

        def question(first: str, second: str) -> tuple[Any, float]:
            (before, one), (after, other) = PLANS[first], PLANS[second]
            return lambda run: run.effect("A", "y", (before, after), **options), self.mean(other) - self.mean(one)

        table = self.draw(random, people)
        questions = {each: question(*each.split(" against ")[::-1]) for each in contrasts}
        return Study(
            dealt(table, table.id.to_numpy() % 3), self.graph, questions, [*LONG, *[EVENT] * bool(self.causes)]
        )


def _started(level: np.ndarray, _: np.ndarray, memory: dict[str, Any]) -> np.ndarray:
    memory["on"] = memory.get("on", False) | (level >= 0.5)
    return 1.0 * memory["on"]


def _with_grace(_: np.ndarray, own: np.ndarray, memory: dict[str, Any]) -> np.ndarray:
    given = np.where(memory.get("off", 0) >= 2, 1.0, own)
    memory["off"] = (memory.get("off", 0) + 1) * (1 - given)
    return given


PLANS: dict[str, tuple[Any, Plan]] = {
    "never": (0, lambda _, own, __: 0 * own),
    "always": (1, lambda _, own, __: 0 * own + 1),
    "rule": ({"if": {"L": {"min": 0.5}}, "then": 1, "else": 0, "stay": True}, _started),
    "grace": ({"value": 1, "grace": 2}, _with_grace),
    "observed": ({"shift": 0}, lambda _, own, __: own),
    "shifted": ({"shift": 0.25}, lambda _, own, __: own + 0.25),
}
ALWAYS = "always against never"


def five_periods(random: Random) -> Study:
    return Cohort(5).study(random, 3000, ALWAYS, "rule against never", "grace against never")


def two_years(random: Random) -> Study:
    return Cohort(24).study(random, 1500, ALWAYS)


def bent_and_competing(random: Random) -> Study:
    return Cohort(10, causes=2, bent=True).study(random, 2400, ALWAYS)


def repeated_measures(random: Random) -> Study:
    return Cohort(6, causes=0, bent=True).study(random, 1500, ALWAYS)


def shifted_dose(random: Random) -> Study:
    return Cohort(8, dose=True).study(random, 2400, "shifted against observed")


def lasting_trait(random: Random) -> Study:
    return Cohort(8, trait=0.8).study(random, 2400, ALWAYS)


def growing_effect(random: Random) -> Study:
    return Cohort(10, builds_up=True).study(random, 2400, ALWAYS)


KINDS = (five_periods, two_years, bent_and_competing, repeated_measures, shifted_dose, lasting_trait, growing_effect)
