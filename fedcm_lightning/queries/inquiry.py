"""A question as a site sees it before approving it."""

from dataclasses import dataclass, field, replace

from fedcm_lightning.estimands import wording
from fedcm_lightning.estimands.estimand import NEAR
from fedcm_lightning.estimands.questions import Request
from fedcm_lightning.gate.statistic import Subject
from fedcm_lightning.tables import Schema


@dataclass(frozen=True)
class Inquiry:
    """A `request`, or the counterfactuals under `do`. `rows` are those that the asker brings and sends to the sites."""

    request: Request | None = None
    do: dict[str, float] = field(default_factory=dict)
    rows: int = 0

    @classmethod
    def of(cls, request: Request, rows: int = 0) -> "Inquiry":
        if request.population is None:
            return cls(request, rows=rows)
        return cls(replace(request, population={}), rows=len(next(iter(request.population.values()), ())))

    def covers(self, subject: Subject) -> bool:
        """Whether a statistic is about nothing but this question's treatments, outcome and conditions."""
        treatments, outcomes, conditions = {*self.do}, set[str](), []
        if request := self.request:
            treatments = {*request.treatments, *filter(None, [request.instrument])}
            outcomes = {request.outcome.column, *(request.treatments if request.instrument else ())}
            rules = (each for world in request.worlds for rule in world.values() for each in rule.when)
            conditions = [replace(each, reach=0.0) for each in (*request.given, *rules)]
        selecting = (each for selection in subject.selections for each in selection)
        return (
            treatments.issuperset(subject.treatments)
            and outcomes.issuperset(subject.outcomes)
            and all(each.reach in (0, NEAR) and replace(each, reach=0.0) in conditions for each in selecting)
        )

    def spelt(self, schema: Schema) -> str:
        brought = f", for {self.rows:,} rows that the coordinator sends" * bool(self.rows)
        if (request := self.request) is None:
            return f"What would have been, had {wording.spell(schema, self.do)}{brought}."
        more = {
            f", as a {request.scale.replace('_', ' ')}": request.scale not in ("difference", "rmst"),
            f", and its parts through {', '.join(request.mediators)}": request.mediators,
            f", at {len(request.times)} times": request.times[1:],
        }
        between = (wording.spell_world(schema, each) for each in request.worlds[1:-1])
        values = f", and at {'; '.join(between)}" * bool(request.worlds[2:])
        return f"{wording.describe(schema, request)}{values}{''.join(filter(more.get, more))}{brought}."
