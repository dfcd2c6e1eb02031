"""The g-formula over a long table: each unit goes forward from its first row, with the same steps in every period."""

import torch
from torch import Tensor

from fedcm_lightning.estimands.estimand import Assignment, Estimand, World, all_met
from fedcm_lightning.estimands.formula import Formula, Step
from fedcm_lightning.estimands.measures import Timeline
from fedcm_lightning.estimands.plans import causes_in
from fedcm_lightning.estimators.batches import Block
from fedcm_lightning.estimators.interventions import Particles, Shift, Worlds, prediction, worth_of
from fedcm_lightning.estimators.selection import meeting
from fedcm_lightning.federation.base import Federation
from fedcm_lightning.federation.sites import Sites
from fedcm_lightning.gate.statistic import Computed, Counts, Statistic, Subject
from fedcm_lightning.graph import ADMG
from fedcm_lightning.graph.lags import lagged
from fedcm_lightning.models.heads import constant
from fedcm_lightning.models.structure import input_width
from fedcm_lightning.models.variables import Features
from fedcm_lightning.tables.types.period import CLIP, FIRST, Period, period_of
from fedcm_lightning.training.trained import Trained

PARTICLES, MOST_PAIRS = 2**12, 16  # in all; and of mirrored ones, for one unit
_MIXERS = (-4658895280553007687, -7723592293110705685)  # SplitMix64's


def worlds_of(estimand: Estimand, formula: Formula, trained: Trained) -> Worlds:
    if period := period_of(trained.agreement.schema):
        return Plans(estimand, formula, trained, period)
    return Worlds(estimand, formula, trained.dcm.variables, trained.agreement.rows)


class Plans(Worlds):
    def __init__(self, estimand: Estimand, formula: Formula, trained: Trained, period: Period) -> None:
        self.estimand, self.formula, self.variables, self.period = estimand, formula, trained.dcm.variables, period
        self.by_column = {step.column: step for step in formula.steps}
        self.outcomes, self.starts = {estimand.outcome.column: estimand.outcome.worth}, trained.rows[FIRST][:, 0] > 0
        graph = ADMG.parse(estimand.graph)
        treated = {*map(graph.node_of, estimand.treatments)}
        changed = graph.descendants(child for node in treated for child in graph.children(node))
        self.as_recorded = [
            name for name in self.by_column if graph.node_of(name) not in changed and name not in self.outcomes
        ]
        self.is_read = {name for step in formula.steps for name in step.conditional.inputs} | {*estimand.consulted}
        self.is_read |= {*period.sources.values()}
        units = trained.agreement.rows / period.count  # or more, since some leave early
        self.repeats = 2 * max(1, min(MOST_PAIRS, round(PARTICLES / 2 / units)))
        # Gradients keep every period's tensors, and that is eight times what the widest alone may take.
        kept = sum(input_width(self.variables, step.conditional.inputs) + 16 for step in formula.steps)
        self.width = self.repeats * kept * estimand.periods * len(estimand.worlds)

    def people(self, block: Block) -> Tensor:
        return block.weights

    def _world(self, block: Block, world: World, shift: Shift | None) -> Tensor:
        particles, period = Particles(block, self.repeats), self.period
        for each in (each for each in self.estimand.given if each.reach and each.point is not None):
            particles[each.column] = self._code(each.column, each.values[0])
        for name in world.keys() & period.baseline:
            particles[name] = self._code(name, world[name].value)
        found, kept = list[Tensor](), dict[str, Tensor]()
        for number in range(self.estimand.periods):
            if number:
                particles |= self._past(particles, number)
                particles[FIRST] = self._code(FIRST, 0.0)
                particles[period.name] = self._code(period.name, (period.edges[number] - period.mean) / period.std)
            for index, name in enumerate(self.formula.order):
                is_wanted = name in self.outcomes and bool(self.estimand.times or number + 1 == self.estimand.periods)
                is_drawn = (name in self.is_read or name in world) and (number > 0 or name not in self.as_recorded)
                if name in self.by_column and (is_wanted or is_drawn):
                    generator = block.generator((step := self.by_column[name]).conditional)
                    params, plain, predicted = self._predicted(step, particles, particles, shift)
                    found += [self._outcome(particles, predicted)] if is_wanted else []
                    if is_drawn and not number and name in period.restarted:
                        # A first value keeps its row's own noise, and moves as far as its mean does.
                        moved = predicted - self._predicted(step, particles, Particles(block), shift)[2]
                        own = particles.wide(particles[name])
                        particles[name] = own + moved[:, :, 0] * (torch.arange(own.shape[2]) == 0)[:, None]
                    elif is_drawn:
                        noise = _noise(particles, number * len(self.formula.order) + index)
                        particles[name] = particles.draw(generator, params, plain, predicted, noise)
                if name in world:
                    particles[name] = self._planned(name, world[name], particles, kept)
        return torch.cat(found, 2)

    def _past(self, particles: Particles, number: int) -> dict[str, Tensor]:
        """The lags and the histories of period `number`, from the `particles` of the one before."""
        period, lags = self.period, self.period.lags.items()
        found = {name: particles[lagged(source, back - 1) if back > 1 else source] for name, (source, back) in lags}
        for name, (source, worth) in period.histories.items():
            code, variable = particles.wide(particles[source]), self.variables[source]
            part = (
                (code * constant(tuple(worth), code.device)).sum(2)
                if worth
                else variable.value(code).clamp(-CLIP, CLIP)
            )
            total = particles.wide(particles[name]) * period.divisor(number - 1) + part.unsqueeze(2)
            found[name] = total / period.divisor(number)
        return found

    def _predicted(
        self, step: Step, particles: Particles, codes: Particles, shift: Shift | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """From its inputs' `codes`: a step's parameters, their prediction, and that with its correction."""
        generator = particles.block.generator(step.conditional)
        features = Features(self.variables, {each: particles.wide(codes[each]) for each in step.conditional.inputs})
        plain = prediction(generator.variable, params := generator.params(features))
        return params, plain, plain if shift is None else plain + shift(step, particles, features, plain)

    def _outcome(self, particles: Particles, predicted: Tensor) -> Tensor:
        """Each row's mean; or each cause's incidence in this period, after which only those spared go on."""
        variable = self.variables[self.estimand.outcome.column]
        if not self.estimand.times:
            return particles.by_row(worth_of(variable, predicted, self.estimand.outcome.worth))
        hazards = predicted[:, :, 0].index_select(2, torch.tensor(causes_in(variable.column)))
        found = particles.by_row(hazards)
        particles.weights = particles.wide(particles.weights) * (1 - hazards.sum(2))
        return found

    def _planned(self, name: str, plan: Assignment, particles: Particles, kept: dict[str, Tensor]) -> Tensor:
        """`kept` has what a plan remembers: whether its rule has been met, or the periods spent off it."""
        variable, wanted = self.variables[name], self._code(name, plan.value)
        if plan.shift is not None:
            return variable.code(variable.value(particles[name]) + plan.shift) if plan.shift else particles[name]
        if plan.grace:
            is_due = kept.get(name, torch.zeros(1, 1, 1, 1)) >= plan.grace
            code = torch.where(is_due, wanted, particles.wide(particles[name]))
            kept[name] = (kept.get(name, 0.0) + 1) * (1 - (code * wanted).sum(2, keepdim=True))
            return code
        if not plan.when:
            return wanted
        codes = {each.column: particles.wide(particles[each.column]) for each in plan.when}
        met = all_met(plan.when, self.variables, codes).unsqueeze(2)
        kept[name] = met = met + (1 - met) * kept[name] if plan.stay and name in kept else met
        return met * wanted + (1 - met) * self._code(name, plan.otherwise)

    def _code(self, name: str, value: float) -> Tensor:
        return self.variables[name].code(torch.full((1, 1, 1), value))


def _noise(particles: Particles, dimension: int) -> Tensor:
    """Two uniform numbers for each particle, from a hash of its row, so that all worlds and all layouts share them.

    Evenly spread sequences line up in so many dimensions. Each particle has a mirror image instead.
    """
    copies = torch.arange(particles.size) // particles.rows
    rows = particles.wide(particles.block.numbers.expand(-1, -1, particles.rows))
    mixed = (((rows * MOST_PAIRS + copies // 2) << 20) + 2 * dimension).unsqueeze(2) + torch.arange(2)[:, None]
    for factor in (*_MIXERS, _MIXERS[0]):
        mixed = (mixed ^ ((mixed >> 31) & (2**33 - 1))) * factor
    uniform = (((mixed >> 40) & (2**23 - 1)).float() + 0.5) / 2**23
    return torch.where(copies % 2 == 0, uniform, 1 - uniform)


class PeriodRows(Statistic):
    """In each period, about how many rows meet a condition and show the outcome."""

    name, consent = "period_rows", "answers"

    estimand: Estimand

    def __call__(self, sites: Sites) -> Computed:
        trained, period = sites.trained, period_of(sites.agreement.schema)
        assert period is not None
        rows, seen = trained.rows, trained.seen[:, :, trained.rows.columns.index(self.estimand.outcome.column)]
        numbers = ((rows[period.name] * period.std + period.mean - period.start) / period.step).round()
        shown = meeting(rows, trained.dcm.variables, self.estimand.given) * ~seen.isnan()
        counts = torch.cat([(shown * (numbers == each)).sum(-1) for each in range(period.count)], 1)
        return {"rows": Counts(counts, counts)}

    def subject(self) -> Subject:
        return self.estimand.subject


def timeline_of(federation: Federation, estimand: Estimand) -> Timeline:
    """Within its period, an event is taken to fall anywhere alike."""
    period, count = period_of(federation.agreement.schema), estimand.periods
    assert period is not None
    rows = tuple((federation.total(PeriodRows(estimand=estimand))["rows"][:count] / 2).tolist())
    causes = len(causes_in(federation.agreement.schema[period.event]))
    return Timeline(period.edges[: count + 1], (0.5,) * count, causes, estimand.cause, (rows, rows), (1.0,) * count)
