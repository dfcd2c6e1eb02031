"""Each row's expected outcomes in a world where the treatments are set, by the g-formula, differentiably.

A row goes forward as weighted particles. While there is room a discrete step splits each into all of its levels, and
other steps are drawn from evenly spread noise that all worlds share.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import count

import torch
from torch import Tensor

from fedcm_lightning.estimands.estimand import Assignment, Estimand, World, all_met
from fedcm_lightning.estimands.formula import Formula, Step
from fedcm_lightning.estimators.batches import Block
from fedcm_lightning.models.generator import Generator
from fedcm_lightning.models.hazards import SurvivalVariable, incidence, refined
from fedcm_lightning.models.heads import constant
from fedcm_lightning.models.structure import input_width
from fedcm_lightning.models.variables import DiscreteVariable, Features, Variable, Variables
from fedcm_lightning.tables.time_grid import STEPS
from fedcm_lightning.tables.types.survival import CONTINUES

PARTICLES, WIDEST_SPLIT = 2**15, 64  # in all, where some step is drawn; and for one row
FEWEST_DRAWS, MOST_DRAWS = 4, 64
LEAST_SPARED = 0.1  # the chance of reaching one's late entry, as far as it weighs a row

# What is added to a step's `prediction`, given its inputs' features and that prediction.
Shift = Callable[[Step, "Particles", Features, Tensor], Tensor]


def prediction(variable: Variable, params: Tensor, cuts: Sequence[int] = ()) -> Tensor:
    """A mean, the levels' chances, or each interval's hazards: `(sites, copies, intervals or 1, channels, rows)`."""
    if isinstance(variable, SurvivalVariable):
        hazards = variable.head.log_hazards(params)[0][..., 1:, :].exp()
        return refined(hazards, cuts) if cuts else hazards
    if isinstance(variable, DiscreteVariable):
        return variable.head.log_probabilities(params).exp().unsqueeze(2)
    return variable.mean(params)[:, :, None, None]


class Particles(dict[str, Tensor]):
    """Codes, `(sites, copies, width, particles)`. A row's particles lie a whole block's rows apart."""

    def __init__(self, block: Block, repeats: int = 1) -> None:
        super().__init__()
        self.block, self.rows = block, block.weights.shape[-1]
        self.size, self.weights = self.rows * repeats, torch.full((1, 1, 1), 1 / repeats)

    def __missing__(self, name: str) -> Tensor:
        return self.block.features.codes[name]

    def wide(self, tensor: Tensor) -> Tensor:
        return tensor if tensor.shape[-1] in (1, self.size) else tensor.tile(self.size // tensor.shape[-1])

    def split(self, chances: Tensor) -> Tensor:
        """Into one particle for each of the `chances`, `(sites, copies, levels, particles)`. Gives their levels."""
        weights = self.wide(self.weights).unsqueeze(2) * self.wide(chances)
        levels = torch.arange(chances.shape[2]).repeat_interleave(self.size)[None, None].float()
        self.weights, self.size = weights.expand(-1, -1, -1, self.size).flatten(2), levels.shape[-1]
        return levels

    def uniform(self, dimension: int) -> Tensor:
        """A Kronecker sequence, in which a row's particles are neighbours."""
        fan = self.size // self.rows
        index = self.wide(self.block.numbers.expand(-1, -1, self.rows)) * fan + torch.arange(self.size) // self.rows
        return ((index + 1).double() * _irrational(dimension) % 1).float().unsqueeze(2)

    def draw(self, generator: Generator, params: Tensor, plain: Tensor, predicted: Tensor, noise: Tensor) -> Tensor:
        """A code from the proxy, whose `plain` prediction was corrected. A number moves, and a level is weighted."""
        variable = generator.variable
        code = variable.head.draw(params.detach() if variable.levels else params, generator.log_scale, noise)
        if not variable.levels:
            return code + (predicted - plain)[:, :, 0] * (torch.arange(code.shape[2]) == 0)[:, None]
        odds = (predicted[:, :, 0] * code).sum(2) / (plain[:, :, 0].detach() * code).sum(2).clamp(min=1e-6)
        self.weights = self.wide(self.weights) * odds
        return code

    def by_row(self, values: Tensor) -> Tensor:
        """The weighted sum over each row's particles, `(sites, copies, values, rows)`."""
        weighted = self.wide(values) * self.wide(self.weights).unsqueeze(2)
        return weighted.expand(*self.block.weights.shape[:2], -1, self.size).unflatten(-1, (-1, self.rows)).sum(-2)


class Worlds:
    starts: Tensor | None = None  # `(sites, rows)`: those that go forward, if not all do
    as_recorded: Sequence[str] = ()  # the steps that these rows supply in a long table's first period

    def __init__(self, estimand: Estimand, formula: Formula, variables: Variables, rows: int) -> None:
        """`rows` are those of the whole study."""
        self.estimand, self.formula, self.variables = estimand, formula, variables
        self.steps = formula.through or formula.steps
        named = {each.column: each.worth for each in estimand.outcomes[bool(formula.cuts) :]}
        self.outcomes: dict[str, tuple[float, ...]] = dict.fromkeys(formula.cuts, ()) | named  # with their worth
        read = {name for step in self.steps for name in step.conditional.inputs} | {*estimand.consulted}
        self.drawn = [step.column for step in self.steps if step.column in read]
        self.split, fan = set[str](), 1
        for name in self.drawn:
            if 0 < fan * variables[name].levels <= WIDEST_SPLIT:
                self.split.add(name)
                fan *= variables[name].levels
        draws = min(MOST_DRAWS, max(FEWEST_DRAWS, PARTICLES // rows))
        self.repeats = 1 if len(self.split) == len(self.drawn) else max(2, draws // fan)
        widths = (
            input_width(variables, step.conditional.inputs) * 8 + 4 * variables[step.column].head.outputs + 64
            for step in self.steps
        )
        self.width = self.repeats * fan * sum(widths) * len(estimand.worlds)  # a row's numbers, for sizing blocks

    def __call__(self, block: Block, shift: Shift | None = None) -> Tensor:
        """`(sites, copies, worlds, values, rows)`."""
        return torch.stack([self._world(block, world, shift) for world in self.estimand.worlds], 2)

    def as_treated(self, block: Block) -> Tensor:
        """Of a reduced formula: its `prediction` for each row under the treatments that the row had."""
        return self._forward(block, Particles(block, self.repeats), {}, None)[self.steps[-1].column]

    def mass(self, block: Block) -> Tensor:
        """The weight of each row that the answer is for."""
        return self.people(block) * all_met(self.estimand.given, self.variables, block.features.codes)

    @torch.no_grad()
    def people(self, block: Block) -> Tensor:
        """A person counts by their first row. One who entered late also stands for their like who never got there."""
        if block.people is None:
            block.people = block.weights
            for step in (each for each in self.steps if each.column in self.formula.cuts.keys() & block.values):
                variable, values = self.variables[step.column], block.values[step.column]
                assert isinstance(variable, SurvivalVariable)
                if (entries := block.features.codes[step.column][:, :, 1:2]).any():
                    spared = variable.head.log_hazards(block.generator(step.conditional).params(block.features))[0]
                    missed = (entries / STEPS - torch.arange(variable.head.intervals)[:, None]).clamp(0, 1)
                    reached = (spared[..., 0, :] * missed).sum(2).exp().clamp(min=LEAST_SPARED)
                    block.people = block.people * (values < CONTINUES) / reached
        return block.people

    def _world(self, block: Block, world: World, shift: Shift | None) -> Tensor:
        variables, particles = self.variables, Particles(block, self.repeats)
        for each in (each for each in self.estimand.given if each.reach and each.point is not None):
            particles[each.column] = variables[each.column].code(torch.full((1, 1, 1), each.values[0]))
        if not self.formula.through:
            values = self._forward(block, particles, world, shift)
            return torch.cat([values[name] for name in self.outcomes], 2)
        (step,), rows, given = self.formula.steps, Particles(block), dict(particles)
        predicted = self._forward(block, particles, world, None)[step.column]
        rows |= given | {name: variables[name].code(self._assign(world[name], rows, False)) for name in step.sets}
        features = Features(variables, {name: rows.wide(rows[name]) for name in step.conditional.inputs})
        predicted = predicted if shift is None else predicted + shift(step, rows, features, predicted)
        return worth_of(variables[step.column], predicted, self.estimand.outcome.worth)

    def _forward(self, block: Block, particles: Particles, world: World, shift: Shift | None) -> dict[str, Tensor]:
        """Each outcome's worth by row, or in a reduced formula its prediction."""
        variables, dimensions = self.variables, count()
        assigned: dict[tuple[str, bool], Tensor] = {}
        values: dict[str, Tensor] = {}
        for step in self.steps:
            sides = {
                name: (name, step.mediates and world[name].for_mediators is not None) for name in step.sets if world
            }
            for name, side in (each for each in sides.items() if each[1] not in assigned):
                assigned[side] = variables[name].code(self._assign(world[name], particles, side[1]))
            inputs = {
                name: assigned[sides[name]] if name in sides else particles[name] for name in step.conditional.inputs
            }
            features = Features(variables, {name: particles.wide(code) for name, code in inputs.items()})
            generator = block.generator(step.conditional)
            params = generator.params(features)
            plain = prediction(variable := generator.variable, params, self.formula.cuts.get(step.column, ()))
            predicted = plain if shift is None else plain + shift(step, particles, features, plain)
            if step.column in self.outcomes:
                values[step.column] = (
                    particles.by_row(predicted[:, :, 0]).unsqueeze(2)
                    if self.formula.through
                    else particles.by_row(worth_of(variable, predicted, self.outcomes[step.column]))
                )
            if (
                step.column in self.formula.cuts and step is not self.steps[-1]
            ):  # only those spared reach the next period
                particles.weights = particles.wide(particles.weights) * particles.wide((1 - predicted.sum(3)).prod(2))
            if step.column in self.split:
                particles[step.column] = variable.code(particles.split(predicted[:, :, 0]))
            elif step.column in self.drawn:
                noise = torch.cat([particles.uniform(next(dimensions)) for _ in range(2)], 2)
                particles[step.column] = particles.draw(generator, params, plain, predicted, noise)
        return values

    def _assign(self, assignment: Assignment, particles: Particles, mediating: bool) -> Tensor:
        if not assignment.when:
            return torch.full((1, 1, 1), assignment.for_mediators or 0.0 if mediating else assignment.value)
        codes = {each.column: particles.wide(particles[each.column]) for each in assignment.when}
        met = all_met(assignment.when, self.variables, codes).unsqueeze(2)
        return torch.where(particles.split(torch.cat([1 - met, met], 2)) > 0, assignment.value, assignment.otherwise)


def worth_of(variable: Variable, predicted: Tensor, worth: Sequence[float]) -> Tensor:
    if isinstance(variable, SurvivalVariable):
        return incidence(predicted).flatten(2, 3)
    return (predicted * constant(tuple(worth), predicted.device)).sum(3) if worth else predicted[:, :, 0]


def _irrational(dimension: int) -> float:
    """The golden ratio, then the roots of the other primes."""
    primes: Iterator[int] = (n for n in count(2) if n != 5 and all(n % k for k in range(2, math.isqrt(n) + 1)))
    return math.sqrt([next(primes) for _ in range(dimension)][-1]) % 1 if dimension else (math.sqrt(5) - 1) / 2
