"""A question as a site sees it before approving it."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace

from fedcm_lightning.estimands import wording
from fedcm_lightning.estimands.estimand import NEAR, Estimand
from fedcm_lightning.gate.statistic import Subject
from fedcm_lightning.tables import Schema


@dataclass(frozen=True)
class Inquiry:
    """An `estimand`, or the counterfactuals under `do`, for so many `rows` of the asker's that go to the sites."""

    estimand: Estimand | None = None
    do: dict[str, float] = field(default_factory=dict)
    rows: int = 0

    @classmethod
    def of(cls, estimand: Estimand, rows: int = 0) -> "Inquiry":
        if estimand.population is None:
            return cls(estimand, rows=rows)
        return cls(replace(estimand, population={}), rows=len(next(iter(estimand.population.values()), ())))

    def covers(self, subject: Subject, controls: Collection[str] = ()) -> bool:
        """Whether a statistic is about nothing but this question's treatments, outcome and conditions.

        The study's negative `controls` go with any question, and a plan with the people who kept to it a period before.
        """
        treatments, outcomes, conditions = {*self.do}, set[str](), []
        if estimand := self.estimand:
            treatments = {*estimand.treatments, *filter(None, [estimand.instrument])}
            outcomes = {estimand.outcome.column, *controls, *(estimand.treatments if estimand.instrument else ())}
            rules = (each for world in estimand.worlds for rule in world.values() for each in rule.when)
            conditions = [replace(each, reach=0.0) for each in (*estimand.given, *rules, *estimand.adherent)]
        selecting = (each for selection in subject.selections for each in selection)
        return (
            treatments.issuperset(subject.treatments)
            and outcomes.issuperset(subject.outcomes)
            and all(each.reach in (0, NEAR) and replace(each, reach=0.0) in conditions for each in selecting)
        )

    def spelt(self, schema: Schema) -> str:
        brought = f", for {self.rows:,} rows that the coordinator sends" * bool(self.rows)
        if (estimand := self.estimand) is None:
            return f"What would have been, had {wording.spell(schema, self.do)}{brought}."
        more = {
            f", as a {estimand.scale.replace('_', ' ')}": estimand.scale not in ("difference", "rmst"),
            f", and its parts through {', '.join(estimand.mediators)}": estimand.mediators,
            f", at {len(estimand.times)} times": estimand.times[1:],
        }
        between = (wording.spell_world(schema, each) for each in estimand.worlds[1:-1])
        values = f", and at {'; '.join(between)}" * bool(estimand.worlds[2:])
        return f"{wording.describe(schema, estimand)}{values}{''.join(filter(more.get, more))}{brought}."
