"""The g-formula of an estimand: which columns the rows supply, and which the proxies do once the treatments are set.

It holds wherever no treatment has a child in its own c-component (Tian and Pearl, 2002; "primal fixability" in
Bhattacharya, Nabi and Shpitser, 2022). That covers adjustment, the front door and treatment over time. The proxies of a
treatment's c-component read its natural value, and all others the value that it is set to.
"""

from collections.abc import Collection
from dataclasses import dataclass, field, replace

from fedcm_lightning.errors import QueryError, some
from fedcm_lightning.estimands.estimand import Estimand
from fedcm_lightning.estimands.grid import cuts_of
from fedcm_lightning.graph import ADMG
from fedcm_lightning.models.structure import Conditional, proxy_conditionals
from fedcm_lightning.models.variables import Variables
from fedcm_lightning.tables.agreement import Agreement
from fedcm_lightning.tables.types.period import Period, period_of
from fedcm_lightning.tables.visits import periods
from fedcm_lightning.training.copies import has_many_gaps


class NoFormula(QueryError):
    """The estimand has no formula of this kind. The message is the reason."""


@dataclass(frozen=True)
class Step:
    """A column that follows from the treatments."""

    conditional: Conditional
    sets: tuple[str, ...]  # the treatments that it reads as they are set
    mediates: bool

    @property
    def column(self) -> str:
        return self.conditional.column


@dataclass(frozen=True)
class Formula:
    steps: tuple[Step, ...]
    sources: tuple[str, ...]  # the columns that the rows supply
    propensities: dict[str, Conditional]  # of each treatment
    through: tuple[Step, ...] = ()  # where it is `reduced` to one step: those that make that step's prediction
    cuts: dict[str, tuple[int, ...]] = field(default_factory=dict)  # of a time to an event: see `Grid`
    order: tuple[str, ...] = ()  # of a long table: a period's steps and treatments

    @property
    def read(self) -> frozenset[str]:
        return frozenset(name for step in self.steps for name in (step.column, *step.conditional.inputs))

    def reduced(self, estimand: Estimand, agreement: Agreement) -> "Formula":
        """A total effect by adjustment is one regression on the treatments and the sources.

        The mediators' proxies then only help to predict, and needn't be right. They are needed where they may say who
        is lost to follow-up, or whose outcome is missing.
        """
        if estimand.periods:
            return self
        last, before = self.steps[-1], {each.column for each in self.steps[:-1]}
        confounders = {name for each in self.propensities.values() for name in each.inputs}
        natural = any({*estimand.treatments} & {*each.conditional.inputs} - {*each.sets} for each in self.steps)
        treated = {name for each in self.steps for name in each.sets}
        whole = estimand.population is None and not (estimand.mediators or estimand.consulted or estimand.uptake)
        lost = estimand.times or has_many_gaps(agreement, [last.column])
        if not (before and treated and whole) or lost or natural or not confounders.isdisjoint({*before, last.column}):
            return self
        sets = tuple(name for name in estimand.treatments if name in treated)
        read = {name for each in self.steps for name in each.conditional.inputs} - {*sets}
        step = Step(Conditional(last.column, (*sets, *(name for name in self.sources if name in read))), sets, False)
        return replace(self, steps=(step,), through=self.steps)

    @classmethod
    def of(cls, estimand: Estimand, variables: Variables) -> "Formula":
        graph, treatments = ADMG.parse(estimand.graph), estimand.treatments
        chain = {each.column: each for each in proxy_conditionals(graph, variables)}
        columns = {name: each.column for name, each in variables.items()}
        if period := period_of(columns):
            return _over_time(graph, chain, period, estimand)
        cuts, own = cuts_of(columns, estimand), periods(columns, estimand.outcome.column)
        outcomes = [*cuts, *(each.column for each in estimand.outcomes[bool(cuts) :])]
        # Those who left before a visit have no cells of it, so the proxies supply these for everyone.
        visited = {name for each in own for name in each.visit}
        if visited and not graph.c_component(own[-1].name).isdisjoint(map(graph.node_of, treatments)):
            raise QueryError("With dataset.measured_at, no hidden confounder may join the treatment to the event.")
        last = max(graph.nodes.index(graph.node_of(name)) for name in (*outcomes, *estimand.consulted))
        prefix = graph.subgraph(graph.nodes[: last + 1])
        districts = {name: _district(graph, prefix, name) for name in treatments}
        mediating = _mediating(prefix, estimand) if estimand.mediators else frozenset()
        moved: dict[str, Step] = {}
        for name in prefix.all_columns:
            each, node = chain[name], graph.node_of(name)
            sets = tuple(other for other in treatments if other in each.inputs and node not in districts[other])
            unknown = name in visited if estimand.population is None else name not in estimand.population
            if sets or unknown or name in outcomes or any(other in moved for other in each.inputs if other not in sets):
                moved[name] = Step(each, sets, node in mediating)
        needed = {*outcomes, *estimand.consulted}
        for step in reversed(moved.values()):
            if step.column in needed:
                needed |= {*step.conditional.inputs} - {*step.sets}
        steps = tuple(moved[name] for name in (*(each for each in moved if each not in cuts), *cuts) if name in needed)
        sources = {*(needed - moved.keys()), *(each.column for each in estimand.given)}
        formula = cls(
            steps,
            tuple(name for name in chain if name in sources),
            {name: chain[name] for name in treatments},
            cuts=cuts,
        )
        _require_supplied(graph, formula, moved.keys(), estimand)
        return formula


def _over_time(graph: ADMG, chain: dict[str, Conditional], period: Period, estimand: Estimand) -> Formula:
    """The steps of one period, with what the treatments don't change first. `estimators.plans` repeats them."""
    treatments, past = estimand.treatments, graph.columns(graph.node_of(period.name))
    natural = {name for world in estimand.worlds for name, each in world.items() if each.reads_natural}
    needed, size = {estimand.outcome.column, *estimand.consulted}, 0
    while len(needed) > size:
        size = len(needed)
        needed |= {source for name, source in period.sources.items() if name in needed}
        needed |= {each for name in needed - {*past} - ({*treatments} - natural) for each in chain[name].inputs}
    changed = graph.descendants(graph.node_of(name) for name in treatments)
    order = sorted((name for name in chain if name not in past), key=lambda name: graph.node_of(name) in changed)
    drawn = (name for name in order if name in needed and (name in natural or name not in treatments))
    steps = (
        Step(chain[name], tuple(each for each in treatments if each in chain[name].inputs), False) for name in drawn
    )
    propensities = {name: chain[name] for name in treatments if name not in past}
    return Formula(
        tuple(steps), past, propensities, order=tuple(name for name in order if name in {*needed, *treatments})
    )


def _district(graph: ADMG, prefix: ADMG, treatment: str) -> frozenset[str]:
    if len(graph.columns(node := graph.node_of(treatment))) > 1:
        raise NoFormula(f'"{treatment}" is one of several columns of the node "{node}"')
    if node not in prefix.nodes:
        return frozenset()
    district = prefix.c_component(node)
    if confounded := [child for child in prefix.children(node) if child in district]:
        raise NoFormula(f'hidden confounders join "{treatment}" to its child {some(confounded)}')
    return district


def _mediating(graph: ADMG, estimand: Estimand) -> frozenset[str]:
    """The nodes that pass on the treatment's effect through the mediators (Shpitser, 2013)."""
    (treatment,), outcome = map(graph.node_of, estimand.treatments), graph.node_of(estimand.outcomes[0].column)
    via = {graph.node_of(name) for name in estimand.mediators}
    through = graph.ancestors(via) - {treatment}
    around = graph.ancestors([outcome], within=frozenset(graph.nodes) - via - {treatment})
    children = frozenset(graph.children(treatment))
    if witnesses := graph.ordered(children & through & around):
        raise NoFormula(
            f'{some(witnesses)} follows from "{treatment}" and affects "{outcome}" both through the mediator and '
            "around it. Add it to via= for the effect through both"
        )
    for district in map(graph.c_component, children & through):
        if torn := graph.ordered(district & children & around):
            raise NoFormula(f"a hidden confounder joins the mediator to {some(torn)}")
    return frozenset().union(*map(graph.c_component, children & through))


def _require_supplied(graph: ADMG, formula: Formula, moved: Collection[str], estimand: Estimand) -> None:
    treated = {graph.node_of(name) for name in estimand.treatments}
    affected = graph.descendants(child for node in treated for child in graph.children(node))
    if estimand.population is not None:
        lacking = [
            name
            for name in (*formula.sources, *(each.column for each in formula.steps))
            if name not in estimand.population
        ]
        if lacking := [
            name for name in lacking if graph.node_of(name) not in affected | treated and name not in formula.cuts
        ]:
            raise QueryError(f"The table has no column {some(lacking)}, on which the answer depends.")
    if late := [
        each.column for each in estimand.given if each.column in moved or graph.node_of(each.column) in affected
    ]:
        raise NoFormula(f"the condition is on {some(late)}, which the treatment may change")
    known = {*formula.sources}
    for step in formula.steps:
        read = {each.column for world in estimand.worlds for name in step.sets for each in world[name].when}
        if early := sorted(read - known):
            raise NoFormula(f"a rule reads {some(early)}, which isn't known before the treatment acts")
        known.add(step.column)
