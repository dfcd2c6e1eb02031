"""One conditional as a regression on terms: what is known of it so far, and the sums that rows give of what is left."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated

import torch
from pydantic import BaseModel, Field
from torch import Tensor
from torch.nn.functional import one_hot, pad

from fedcm_lightning.models.heads import LOGIT_GAIN, Mixture
from fedcm_lightning.models.structure import Conditional, restarted
from fedcm_lightning.models.terms import MOST_FACTORS, Places, Term, evaluated, tabulated
from fedcm_lightning.models.variables import DiscreteVariable, Variables
from fedcm_lightning.tables.types.period import FIRST

MOST_LEVELS = 64  # of a column whose levels are terms. More of them get random effects.
MOST_TERMS, FEWEST_PEOPLE = 4096, 10
CELLS = 2**18  # numbers in a table of terms by rows

Terms = Annotated[list[Annotated[Term, Field(max_length=MOST_FACTORS)]], Field(max_length=MOST_TERMS)]


class Varying(BaseModel, extra="forbid"):
    """A term whose coefficient differs by site or by label, as a random effect in one output."""

    term: Term
    output: int
    precision: float  # of the effects, for a residual variance of one
    label: str | None = None  # None stands for the site, which works out its effect for itself
    effects: list[float] = Field(default_factory=list)  # of each level
    # Of each level. These are exact sums, so no request has them, and a finished fit's travel sealed.
    information: list[float] = Field(default_factory=list)


class Fit(BaseModel, extra="forbid"):
    """It travels to the sites, and with one copy of the coefficients while it grows."""

    column: str
    inputs: tuple[str, ...]
    bias: list[float]
    terms: Terms
    coefficients: list[list[list[float]]]  # (the main copy and each fold, outputs, terms)
    errors: list[list[float]] = Field(default_factory=list)  # (outputs, terms), standard ones
    varying: list[Varying] = Field(default_factory=list)
    variance: float = 1.0  # of a number's residuals
    is_whole: bool = False  # whether it leaves nothing for a perceptron to learn

    @classmethod
    def empty(cls, conditional: Conditional, variables: Variables) -> "Fit":
        variable, named = variables[conditional.column], vars(conditional)
        zeros = [[0.0]] * max(1, variable.head.solved)
        return cls(**named, bias=[*variable.first_bias], terms=[()], coefficients=[zeros], errors=zeros)

    def dispersion(self, output: int) -> float:
        return 1.0 if output else self.variance

    @property
    def conditional(self) -> Conditional:
        return Conditional(self.column, self.inputs)


def held_features(variables: Variables, inputs: Sequence[str]) -> list[tuple[str, int]]:
    """The features that terms may read."""
    widths = {name: variables[name].width for name in inputs}
    widths |= {name: variables[name].dense_width for name in inputs if variables[name].levels > MOST_LEVELS}
    return [(name, feature) for name, width in widths.items() for feature in range(width)]


@dataclass(frozen=True)
class Sample:
    """The rows of all the sites that are held, one site after another."""

    values: Mapping[str, Tensor]
    weights: Tensor
    site: Tensor
    unit: Tensor  # a row's cluster, or else its place at its site
    person: Tensor

    def __getitem__(self, rows: Tensor) -> "Sample":
        values = {name: each[rows] for name, each in self.values.items()}
        return Sample(values, *(each[rows] for each in (self.weights, self.site, self.unit, self.person)))


class Regression:
    """The rows that have all of a conditional's columns."""

    def __init__(
        self, conditional: Conditional, variables: Variables, rows: Sample, sites: int, folds: int, fewest: int
    ) -> None:
        """A term needs twice the `fewest` people that anything may rest on."""
        complete = torch.stack([rows.values[name] for name in (conditional.column, *conditional.inputs)])
        later = rows.values[FIRST] == 0 if conditional.column in restarted(variables) else True
        self.rows = rows = rows[complete.isfinite().all(0) & later]
        self.variables, self.sites, self.folds = variables, sites, max(1, folds)
        self.fewest = max(FEWEST_PEOPLE, 2 * fewest)
        self.head = variables[conditional.column].head
        self.code, self.fold = (
            variables[conditional.column].code(rows.values[conditional.column]),
            rows.unit % self.folds,
        )
        self.places: Places = {each: at for at, each in enumerate(held_features(variables, conditional.inputs))}
        self.lines = torch.cat([*map(self._features, conditional.inputs), rows.weights[None]])

    def _features(self, name: str) -> Tensor:
        variable, values = self.variables[name], self.rows.values[name]
        if isinstance(variable, DiscreteVariable) and variable.levels > MOST_LEVELS:
            return variable.first_features(values)[:-1]
        return variable.features(variable.code(values))

    def design(self, terms: Sequence[Term]) -> Tensor:
        """`(terms, rows)`."""
        return evaluated(self.lines[None], **tabulated(terms, self.places))[0]

    def pieces(self, *sets: Sequence[Term]) -> Iterator[tuple[slice, list[Tensor]]]:
        """The designs of some sets of terms, for as many rows at a time as stay in the cache."""
        tables, size = [tabulated(each, self.places) for each in sets], max(256, CELLS // sum(map(len, sets)))
        for rows in (slice(start, start + size) for start in range(0, len(self.fold), size)):
            yield rows, [evaluated(self.lines[None, :, rows], **each)[0] for each in tables]

    def by_site(self, values: Tensor) -> Tensor:
        """From `(..., rows)` to `(sites, ...)`."""
        return grouped(values, self.rows.site, self.sites).movedim(-1, 0)

    @cached_property
    def people(self) -> Tensor:
        return self.by_site(self.headcount).round()

    @cached_property
    def headcount(self) -> Tensor:
        """Each row's share of its person."""
        _, person, rows = (self.rows.person * self.sites + self.rows.site).unique(
            return_inverse=True, return_counts=True
        )
        return 1 / rows[person]

    @cached_property
    def clusters(self) -> Tensor | None:
        """Each row's number of its cluster at its site, if rows share any."""
        distinct, numbers = (self.rows.unit * self.sites + self.rows.site).unique(return_inverse=True)
        return numbers if len(distinct) < len(numbers) else None


class Residuals:
    """Each row's scores and information under a `Fit`, once its site has solved for its own effects."""

    def __init__(self, regression: Regression, fit: Fit) -> None:
        self.regression, self.fit, rows = regression, fit, regression.rows
        coefficients = torch.tensor(fit.coefficients[0])
        parts = [coefficients @ design for _, (design,) in regression.pieces(fit.terms)]
        self.common = torch.cat([coefficients[:, :0], *parts], 1)
        for each in (each for each in fit.varying if each.label):
            levels = rows.values[str(each.label)].long()
            self.common[each.output] += torch.tensor(each.effects)[levels] * regression.design([each.term])[0]
        self.local = [[each for each in fit.varying if not each.label and each.output == at] for at in self.outputs]
        self.bases = [regression.design([(), *(each.term for each in own)])[1:] for own in self.local]
        self.effects = [torch.zeros(regression.sites, len(own)) for own in self.local]
        self._score()
        for _ in range(3 * any(self.local)):
            for at in self.outputs:
                self.effects[at] = self.effects[at] + self.step(at)
            self._score()

    @property
    def outputs(self) -> range:
        return range(self.regression.head.solved)

    def _score(self) -> None:
        regression, bias = self.regression, torch.tensor(self.fit.bias)[:, None]
        own = [
            (each[regression.rows.site].T * basis).sum(0) for each, basis in zip(self.effects, self.bases, strict=True)
        ]
        params = bias + pad(self.common + torch.stack(own), (0, 0, 0, len(bias) - len(own)))
        self.params = params
        scores, information = regression.head.scores(params, regression.code)
        self.scores, self.information = scores * regression.rows.weights, information * regression.rows.weights

    def precision(self, output: int, kept: Tensor | float = 1.0) -> Tensor:
        """Of each site's own effects, `(sites, effects, effects)`, given the `kept` rows."""
        basis, prior = self.bases[output], torch.tensor([each.precision for each in self.local[output]])
        return self.regression.by_site(basis[:, None] * (basis * self.information[output] * kept)) + prior.diag()

    def step(self, output: int, kept: Tensor | float = 1.0) -> Tensor:
        """Newton's, for each site's own effects."""
        prior = torch.tensor([each.precision for each in self.local[output]])
        slope = self.regression.by_site(self.bases[output] * self.scores[output] * kept) - prior * self.effects[output]
        return torch.linalg.solve(self.precision(output, kept), slope.unsqueeze(-1))[..., 0]

    def steps(self, output: int) -> tuple[Tensor, Tensor]:
        """At each site, about what one person adds to a sum of scores, and to one of information."""
        regression = self.regression
        rows = regression.by_site(regression.rows.weights) / regression.people.clamp(min=1)
        if output or not isinstance(regression.head, Mixture):  # an event against even odds
            return rows * LOGIT_GAIN / 2, rows * LOGIT_GAIN**2 / 4
        squares, information = regression.by_site(torch.stack([self.scores[0].square(), self.information[0]])).T
        return rows * (squares / information.clamp(min=1)).sqrt(), rows

    def normal_equations(self, output: int, terms: Sequence[Term]) -> tuple[Tensor, Tensor, Tensor]:
        """The terms' Gram matrix, less what the sites' own effects take; their scores by fold, `(folds, terms)`;
        and for each term, the variance of its score by clusters, the people for whom it isn't zero as a share of those
        that it needs, and its information.
        """
        regression, size, basis = self.regression, len(terms), self.bases[output]
        gram, by_fold = torch.zeros(size, size).double(), torch.zeros(regression.folds, size).double()
        across, spread = torch.zeros(len(basis), size, regression.sites), torch.zeros(3, size)
        clusters = regression.clusters
        by_cluster = torch.zeros(size, 0 if clusters is None else int(clusters.max()) + 1)
        for rows, (design,) in regression.pieces(terms):
            scores, weighted = self.scores[output, rows], design * self.information[output, rows]
            gram.addmm_(weighted.double(), exact := design.double().T)
            by_fold += (one_hot(regression.fold[rows], regression.folds).T * scores.double()) @ exact
            for total, each in zip(across, basis[:, rows], strict=True):
                total += grouped(weighted * each, regression.rows.site[rows], regression.sites)
            spread[1] += design.sign().abs_() @ regression.headcount[rows] / regression.fewest
            if clusters is None:
                spread[0] += design.square() @ scores.square()
            else:
                by_cluster.index_add_(1, clusters[rows], design * scores)
        spread[0] += by_cluster.square().sum(1)
        spread[2] = gram.diagonal()
        across = across.permute(2, 0, 1).double()
        taken = torch.linalg.solve(self.precision(output).double(), across)
        own = torch.stack(
            [
                regression.by_site(basis * self.scores[output] * (regression.fold == each))
                for each in range(regression.folds)
            ]
        )
        own = own - own.mean(0)  # so that no fold's score comes from its sites' levels
        by_fold -= own.flatten(1).double() @ taken.flatten(0, 1)
        return gram - across.flatten(0, 1).T @ taken.flatten(0, 1), by_fold, spread

    def products(self, output: int, parents: Sequence[Term], factors: Sequence[Term]) -> Tensor:
        """For each parent times each factor: its score, and its information with the parent and with itself."""
        regression, found = self.regression, torch.zeros(3, len(parents), len(factors))
        for rows, (left, right) in regression.pieces(parents, factors):
            squares = left.square() * self.information[output, rows]
            found[:2].flatten(0, 1).addmm_(torch.cat([left * self.scores[output, rows], squares]), right.T)
            found[2].addmm_(squares, right.square_().T)
        return found

    def by_group(self, output: int, terms: Sequence[Term], label: str | None) -> Tensor:
        """The terms' scores, their information and the scores' variances, `(3, terms, sites or levels)`."""
        regression, design = self.regression, self.regression.design(terms)
        group, scores = regression.rows.values[label].long() if label else regression.rows.site, self.scores[output]
        found = torch.stack([design * scores, design.square() * self.information[output], (design * scores).square()])
        return grouped(found, group, regression.variables[label].levels if label else regression.sites)


def grouped(values: Tensor, group: Tensor, groups: int) -> Tensor:
    """From `(..., rows)` to the sums in each group, `(..., groups)`."""
    flat = values.reshape(math.prod(values.shape[:-1]), values.shape[-1])
    if groups <= MOST_LEVELS:
        return (flat @ one_hot(group, groups).to(flat.dtype)).view(*values.shape[:-1], groups)
    return flat.new_zeros(len(flat), groups).index_add_(1, group, flat).view(*values.shape[:-1], groups)
