"""Questions and their assumptions in words, with the user's own labels and units."""

import math
from collections.abc import Mapping, Sequence

from fedcm_lightning.errors import some
from fedcm_lightning.estimands.estimand import Assignment, Condition, Estimand, World
from fedcm_lightning.estimands.plans import causes_in
from fedcm_lightning.tables import Schema
from fedcm_lightning.tables.agreement import Agreement
from fedcm_lightning.tables.types.period import period_of
from fedcm_lightning.tables.types.rate import Rate
from fedcm_lightning.tables.types.survival import Survival
from fedcm_lightning.tables.visits import edges_across


def spell(schema: Schema, setting: Mapping[str, float]) -> str:
    return ", ".join(f"{name} = {schema[name].spell(code)}" for name, code in setting.items())


def spell_conditions(schema: Schema, conditions: Sequence[Condition]) -> str:
    def one(each: Condition) -> str:
        column = schema[each.column]
        if each.values:
            return f"{each.column} = {' or '.join(map(column.spell, each.values))}"
        ends = (("at least", each.low), ("at most", each.high))
        return f"{each.column} " + " and ".join(
            f"{side} {column.spell_limit(end)}" for side, end in ends if math.isfinite(end)
        )

    return ", ".join(map(one, conditions))


def spell_world(schema: Schema, world: World) -> str:
    period = period_of(schema)

    def one(name: str, each: Assignment) -> str:
        column = schema[name]
        if each.shift is not None:
            moved = each.shift * getattr(column, "std", 1.0)
            return f"{name} shifted by {moved:.6g}" if moved else f"{name} as observed"
        setting = spell(schema, {name: each.value})
        if each.when:
            condition = f"{'from when' if each.stay else 'if'} {spell_conditions(schema, each.when)}"
            return f"{setting} {condition}, or else {column.spell(each.otherwise)}"
        grace = f", but for up to {each.grace} period{'s' * (each.grace > 1)} in a row" * bool(each.grace)
        return f"{setting} throughout{grace}" if period and name not in period.baseline else setting

    return ", ".join(one(name, each) for name, each in world.items())


def event_of(schema: Schema, estimand: Estimand) -> str:
    if estimand.cause is None:
        return estimand.outcome.column
    column = schema[estimand.outcome.column]
    causes = column.causes if isinstance(column, Survival) else [column.levels[at] for at in causes_in(column)]
    return f"{column.name} from cause {causes[estimand.cause]}"


def measured(schema: Schema, estimand: Estimand) -> str:
    name, worth, period = estimand.outcome.column, estimand.outcome.worth, period_of(schema)
    if estimand.times:
        forms = {"rmst": "the mean time without {} up to {:g}", "hazard_ratio": "the hazard of {} up to {:g}"}
        return forms.get(estimand.scale, "the risk of {} by {:g}").format(event_of(schema, estimand), estimand.times[0])
    if isinstance(column := schema[name], Rate):
        return f"the rate of {name} for each unit of {column.exposure}"
    when = f" at {period.edges[estimand.periods]:g}" if period else ""
    is_level = sorted(worth)[-2:] == [0, 1] and sum(worth) == 1
    return (f"P({spell(schema, {name: worth.index(1)})})" if is_level else name) + when


def describe(schema: Schema, estimand: Estimand, kind: str = "Effect") -> str:
    before, after = (spell_world(schema, each) for each in (estimand.worlds[0], estimand.worlds[-1]))
    clauses = [f"{kind} on {measured(schema, estimand)} of {after} against {before}"]
    clauses += [f"given {spell_conditions(schema, estimand.given)}"] if estimand.given else []
    clauses += [f"among those whom {estimand.instrument} moves"] if estimand.instrument else []
    return ", ".join(clauses + ["in the stated population"] * (estimand.population is not None))


def reading(schema: Schema, estimand: Estimand, means: Sequence[float]) -> str:
    what = measured(schema, estimand).replace("the hazard of", "the risk of")
    what = (
        f"The mean of {what}"
        if what.partition(" at ")[0] == estimand.outcome.column.partition(" at ")[0]
        else what[0].upper() + what[1:]
    )
    before, after = (spell_world(schema, each) for each in (estimand.worlds[0], estimand.worlds[-1]))
    if estimand.scale == "hazard_ratio":
        what = f"If that ratio holds throughout, {what[0].lower()}{what[1:]}".replace(" up to ", " by ")
    return f"{what} is {means[1]:.4g} with {after}, and {means[0]:.4g} with {before}."


def assumptions(agreement: Agreement, estimand: Estimand, site_effects: bool) -> tuple[str, ...]:
    start = edges_across(agreement.schema, estimand.outcome.column)[0] if estimand.times and not estimand.periods else 0
    gapped = any(map(agreement.gaps, agreement.incomplete))
    randomised = [name for name in (*estimand.treatments, estimand.instrument) if name in agreement.randomised]
    by_design = agreement.randomised.issuperset(estimand.treatments)
    stated = {
        **{_assigned(agreement, str(name)): True for name in randomised},
        "The graph is right: it shows every common cause of its variables, measured or not.": (
            not by_design or estimand.mediators or estimand.given or estimand.population is not None
        ),
        "Everyone whom the answer is for could have had either value of the treatment.": not estimand.instrument,
        "One row's treatment doesn't affect another row's outcome.": True,
        "Being at a site causes nothing.": not site_effects and len(agreement.sites) > 1,
        "Whether a cell is missing depends only on what its row does show.": gapped,
        f"The unseen values of {some(estimand.marked)} had no part in choosing the treatment.": estimand.marked,
        f"Risks are for those free of the event at {start:.6g}, before which hardly anyone was at risk.": start,
        "Censoring and late entry depend only on the outcome's causes in the graph and on the site.": estimand.times
        and not estimand.periods,
        "Each period, and leaving the study, depend on the past only as the graph says.": estimand.periods,
        "The other population differs in its covariates alone.": estimand.population is not None,
        "The instrument moves nobody's treatment the opposite way.": estimand.instrument,
        "The mediator's noise under one treatment is independent of the outcome's under the other.": estimand.mediators,
    }
    return tuple(text for text, holds in stated.items() if holds)


def _assigned(agreement: Agreement, name: str) -> str:
    strata = agreement.graph.parents(agreement.graph.node_of(name))
    within = f" within strata of {', '.join(strata)}" * bool(strata)
    return (
        f'"{name}" was assigned at random{within}, so any{" other" * bool(strata)} difference between its arms at the '
        "start is chance. The covariates were measured before it, and no row was left out for what followed."
    )
