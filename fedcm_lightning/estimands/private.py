"""Which questions a private study can answer within its budget."""

from collections.abc import Iterator

from fedcm_lightning.config.settings import Query, Settings
from fedcm_lightning.errors import some
from fedcm_lightning.estimands.estimand import Estimand
from fedcm_lightning.estimands.formula import Formula, NoFormula
from fedcm_lightning.estimands.questions import ask, compared
from fedcm_lightning.models.variables import variables_for
from fedcm_lightning.tables.agreement import Agreement


def request_of(agreement: Agreement, query: Query) -> Estimand:
    return ask(agreement, compared(agreement, query), query)


def obstacle(agreement: Agreement, settings: Settings, query: Query) -> str | None:
    """Why the budget can't cover the answer, if it can't."""
    return next(_obstacles(agreement, settings, query), None)


def _obstacles(agreement: Agreement, settings: Settings, query: Query) -> Iterator[str]:
    if asked := [key for key in ("population", "instrument", "via", "times", "rows") if key in query.arguments]:
        yield f"it takes query.{asked[0]}"
    estimand, graph, variables = request_of(agreement, query), agreement.graph, variables_for(agreement, settings)
    (treatment, *others), outcome = estimand.treatments, estimand.outcome.column
    if others or not variables[treatment].levels or any(each[treatment].when for each in estimand.worlds):
        yield "it isn't about two levels of one discrete treatment"
    if estimand.scale == "hazard_ratio":
        yield "it asks for a hazard ratio, rather than risks or restricted mean times"
    if any(each.reach or (each.column == treatment and not each.values) for each in estimand.given):
        yield "its condition isn't a range of a number or a list of levels"
    read = [outcome, *(each.column for each in estimand.given if each.column != treatment)]
    if agreement.partial.edges_that_matter([treatment], read):
        yield "it depends on the direction of an undirected edge"
    if len(graph.c_component(node := graph.node_of(treatment))) > 1:
        yield f'"{treatment}" has a hidden confounder'
    if estimand.worlds[0] == estimand.worlds[1] or graph.node_of(outcome) not in graph.descendants([node]):
        yield "by the graph the effect is exactly zero"
    try:
        steps = [step.column for step in Formula.of(estimand.under(graph), variables).steps]
    except NoFormula as reason:
        yield str(reason)
        return
    if estimand.times and steps[1:]:
        yield f'{some(steps[:-1])} lies between "{treatment}" and the time to an event'
    if unshared := [name for name in (treatment, *steps) if name not in agreement.shared]:
        yield f"federation.share lacks {some(unshared)}"
