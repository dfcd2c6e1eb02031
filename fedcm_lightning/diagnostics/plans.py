"""Whether a long table's rows can say what a plan would do."""

from dataclasses import replace

from fedcm_lightning.diagnostics.overlap import overlap_warnings
from fedcm_lightning.diagnostics.support import FEW_ROWS, RowsMeeting
from fedcm_lightning.errors import SMALLEST_COUNT, QueryError
from fedcm_lightning.estimands.estimand import Estimand
from fedcm_lightning.estimands.wording import spell_world
from fedcm_lightning.estimators.plans import PeriodRows
from fedcm_lightning.federation.base import Federation
from fedcm_lightning.findings import Finding
from fedcm_lightning.graph import ADMG
from fedcm_lightning.tables.types.period import Period

FAR_SHIFT = 1.0  # standard deviations of a dose


def plan_warnings(federation: Federation, period: Period, graph: ADMG, estimand: Estimand) -> list[Finding]:
    schema, name, notes = federation.agreement.schema, estimand.outcome.column, list[Finding]()
    if (rows := float(federation.total(PeriodRows(estimand=estimand))["rows"][estimand.periods - 1])) < FEW_ROWS:
        text = f'Hardly any row shows "{name}" in the period that ends at {period.edges[estimand.periods]:g}'
        if not rows:
            raise QueryError(f"{text}. Ask about another time. {SMALLEST_COUNT}")
        notes.append(Finding("few_at_risk", f"{text}, so the answer is mostly extrapolation.", [name]))
    if period.event and not estimand.times:
        text = (
            f'"{name}" doesn\'t exist after "{period.event}". This answer is for a world in which that never happens, '
            "and not for its survivors. Ask about the risk of it too."
        )
        notes.append(Finding("truncated_by_event", text, [name, period.event]))
    for world in (estimand.worlds[0], estimand.worlds[-1]):
        if any(abs(each.shift or 0) > FAR_SHIFT for each in world.values()):
            text = f"{spell_world(schema, world)} moves many doses to where few rows are, so the answer extrapolates."
            notes.append(Finding("extrapolation", text, [*world]))
        # Some of every kind must start on a plan, and of those who have kept to it so far, keep to it once more.
        one = replace(estimand, worlds=(world, world))
        first, *before = one.adherent
        lags = (each for each in before if each.column in schema and schema[each.column].levels)
        later = tuple(dict.fromkeys(lags)) if world.keys().isdisjoint(period.baseline) else (first,)
        for kept in dict.fromkeys([later, (first,)]):
            if not kept or federation.total(RowsMeeting(given=(*one.given, *kept)))["rows"]:
                notes += overlap_warnings(federation, graph, replace(one, given=(*one.given, *kept)))
    return notes
