"""The search for each conditional's terms. It sees totals alone, so it is the same over many sites as at one."""

from collections.abc import Generator, Hashable, Iterable, Mapping, Sequence
from itertools import islice

import numpy as np

from fedcm_lightning.gate.statistic import Sum, Sums, blur_in, under
from fedcm_lightning.models.heads import LOGIT_GAIN, Mixture
from fedcm_lightning.models.prior import VAGUE
from fedcm_lightning.models.structure import Conditional
from fedcm_lightning.models.terms import Term
from fedcm_lightning.models.variables import Variables
from fedcm_lightning.training.growth import candidates, shapes
from fedcm_lightning.training.growth.proposals import Gains
from fedcm_lightning.training.growth.random_effects import SITE, varying_effects
from fedcm_lightning.training.growth.regression import MOST_LEVELS, Fit, Regression
from fedcm_lightning.training.growth.selection import Equations, Step, reweighed, unblurred
from fedcm_lightning.training.growth.sums import FRACTIONS, LineSearch, Survey, Trial

PASSES = 8
MOST_KNOTTED, MOST_PARENTS, MOST_NEIGHBOURS, MOST_SLOPES, MOST_SMOOTHS = 40, 96, 320, 8, 16
# What a term has to gain, as a squared z-score. It grows with the factors, as the logarithm of the number of rivals
# does. ACIC and IHDP, in `benchmarks.flexible`, were better with these than with 4 and 5.
COST, COST_PER_FACTOR, BORROWED = 3.0, 3.5, 2.0
MANY_CHOSEN = 10  # terms. With fewer, each costs more, as under a false discovery rate (Abramovich et al., 2006).
SETTLED = 8.0  # what a pass has to gain beyond its costs
SHIFTS = (0.045, 0.12)  # of a knot, in standard deviations, in turn
BOLD = 1.0  # logits: a step that moves a coefficient further is checked
FIRST_PRECISION = 30.0

Requests = list[Survey | Trial | LineSearch]
Smooth = tuple[Term, tuple[str, ...]]  # a parent times a curve in one column, or a surface in two


class Growth:
    """Some searches, as far as they have come. It `take`s the totals that are `needed`, until it has its `fits`."""

    needed: Requests
    fits: list[Fit]

    def __init__(self, searches: Sequence["Search"]) -> None:
        self._steps = _passes(searches)
        self.take([])

    def take(self, totals: list[Sums]) -> None:
        try:
            self.needed = self._steps.send(totals) if totals else next(self._steps)
        except StopIteration as done:
            self.needed, self.fits = [], done.value


def _passes(searches: Sequence["Search"]) -> Generator[Requests, list[Sums], list[Fit]]:
    """Yields each request, and takes its totals. Causes and effects lend each other their terms (double selection:
    Belloni, Chernozhukov and Hansen, 2014), so the last pass is also for those that haven't tried all that is lent."""
    for number in range(PASSES):
        owed = [each for each in searches if each.borrow(searches)]
        active = [each for each in searches if not each.is_settled]
        if last := not active or number == PASSES - 1:
            active = [each for each in searches if each in owed or each in active]
        if active:
            surveys = [each.survey() for each in active]
            for each, survey, sums in zip(active, surveys, (yield [*surveys]), strict=True):
                each.propose(survey, sums)
            for each, sums in zip(
                active, (yield [Trial(fit=each.fit, terms=each.terms) for each in active]), strict=True
            ):
                each.solve(sums)
        if bold := [each for each in active if each.is_bold]:
            for each, sums in zip(bold, (yield [each.line_search() for each in bold]), strict=True):
                each.shorten(FRACTIONS[int(sums["losses"].nan_to_num(np.inf).argmin())])
        if last:
            break
    return [each.finished() for each in searches]


def grow_alone(rows: Mapping[Conditional, Regression]) -> list[Fit]:
    """At one site, from exact sums that never leave it."""

    def totals(request: Survey | Trial | LineSearch) -> Sums:
        entries = request(rows[request.fit.conditional])
        return {
            name: (each.value[0] if isinstance(each, Sum) else each.value).double() for name, each in entries.items()
        }

    growth = Growth([Search(each, own.variables, False) for each, own in rows.items()])
    while growth.needed:
        growth.take([*map(totals, growth.needed)])
    return growth.fits


class Search:
    """Each pass is a `survey`, a list of terms to try, and a step of Newton's that chooses among them."""

    def __init__(self, conditional: Conditional, variables: Variables, by_site: bool) -> None:
        self.variables, self.by_site, self.inputs = variables, by_site, conditional.inputs
        self.head, self.fit = variables[conditional.column].head, Fit.empty(conditional, variables)
        self.outputs, self.passes, self.is_settled = range(self.head.solved), 0, False
        self.knotted, self.freedom = [*self.inputs], 0.0
        self.lines, self.smooths = candidates.line_groups(variables, self.inputs), list[Smooth]()
        self.idle: set[Hashable] = set()  # the groups that were shrunk to nothing
        self.terms, self.chosen, self.borrowed = list[Term](), list[Term](), list[Term]()
        self.blends: list[Term] = []
        self.precisions = [dict[Term, float]() for _ in self.outputs]

    def borrow(self, searches: Iterable["Search"]) -> bool:
        """The terms of this column's causes and effects, as far as it reads them. Whether any is untried."""
        column = self.fit.column
        related = (each for each in searches if each.fit.column in self.inputs or column in each.inputs)
        parts = (tuple(each for each in term if each.column != column) for other in related for term in other.chosen)
        read = (term for term in parts if term and all(each.column in self.inputs for each in term))
        self.borrowed = [*dict.fromkeys(read)][:MOST_PARENTS]
        return not {*self.terms}.issuperset(self.borrowed)

    def survey(self) -> Survey:
        """The first is of single columns, alone and times the first input, and decides which are `knotted`."""
        variables, later = self.variables, self.knotted * bool(self.passes)
        numbers = [(each,) for each in candidates.numbers(variables, later)]
        parents: list[Term] = [(), *((each,) for each in candidates.factors(variables, self.inputs[:1], ())[:1])]
        parents += candidates.parents([*self.chosen, *self.borrowed])[:MOST_PARENTS]
        parents += [(each,) for each in candidates.factors(variables, later, ())]

        def slopes(label: str | None, terms: Sequence[Term]) -> list[Term]:
            return [
                *dict.fromkeys([*(each.term for each in self.fit.varying if each.label == label and each.term), *terms])
            ]

        varying = {SITE: [(), *slopes(None, numbers)]} if self.by_site else {}
        bending = [each for each in numbers if variables[each[0].column].bends][:MOST_SLOPES]
        for name, variable in ((name, variables[name]) for name in self.inputs):
            own = slopes(name, bending) if variable.levels > candidates.FEW_LEVELS and not variable.dense_width else []
            varying |= {name: own} if own or variable.levels > MOST_LEVELS else {}
        return Survey(fit=self.fit, parents=[*dict.fromkeys(parents)], knotted=self.knotted, varying=varying)

    def propose(self, survey: Survey, totals: Sums) -> None:
        """Steps the biases and the random effects, and lists the `terms` to try."""
        sums, is_number = [under(totals, at) for at in self.outputs], isinstance(self.head, Mixture)
        (self.squares, self.rows), self.dispersions = sums[0]["squares"].tolist(), [1.0] * len(sums)
        if is_number:
            self.dispersions[0] = max(self.squares / max(1.0, self.rows - self.freedom), 1e-6)
        varying = [
            each
            for at, own in enumerate(sums)
            for each in varying_effects(self.fit, at, survey.varying, own, self.dispersions[at], is_number and not at)
        ]
        # A label's effects and the terms are solved in turn, which takes some passes.
        self.is_moving = len(varying) > len(self.fit.varying) or (
            any(each.label for each in varying) and self.passes < 4
        )
        is_whole = shapes.are_plain(totals) if is_number else len(self.outputs) == self.head.outputs
        self.varying, told = varying, [each.model_copy(update={"information": []}) for each in varying]
        self.fit = self.fit.model_copy(update={"bias": self._biases(totals), "varying": told, "is_whole": is_whole})
        gains = Gains(
            survey.parents, candidates.factors(self.variables, self.inputs, self.knotted), sums, self.dispersions
        )
        if not self.passes:
            self.knotted = gains.ranked_columns()[:MOST_KNOTTED]
        bent = (
            {each.column for each in term if self.variables[each.column].bends} for term in self.chosen + self.borrowed
        )
        surfaces = [((), tuple(sorted(each))) for each in bent if len(each) == 2][: MOST_SMOOTHS // 3]
        smooths = dict.fromkeys([*self.smooths, *(gains.curves(2) if self.passes else ()), *surfaces])
        self.smooths = [each for each in smooths if each not in self.idle][:MOST_SMOOTHS]
        self.dense = {term: group for term, group in self.lines.items() if group not in self.idle}
        self.dense |= {term: each for each in self.smooths for term in candidates.waves(self.variables, *each)}
        shift = SHIFTS[self.passes % 2]
        near = (each for term in self.chosen for each in candidates.neighbours(term, self.variables, shift))
        shorter = (each for term in self.chosen for each in candidates.shorter(term))
        tried = [
            *self.chosen,
            *self.blends,
            *self.borrowed,
            *gains.products(),
            *shorter,
            *islice(near, MOST_NEIGHBOURS),
        ]
        self.terms = [*dict.fromkeys([*self.dense, *tried])]

    def _biases(self, totals: Sums) -> list[float]:
        """The logit of each interval, or of each ordered level, moves by the ratio of its events to those expected."""
        bias, solved = np.array(self.fit.bias), len(self.outputs)
        if "biases" in totals:
            surplus, expected = totals["biases"].numpy()[:, solved:] / np.array([[LOGIT_GAIN], [LOGIT_GAIN**2]])
            bias[solved:] += np.log((1 + surplus / (expected.clip(min=0) + 2)).clip(0.1, 10)) / LOGIT_GAIN
        return bias.tolist()

    def solve(self, totals: Sums) -> None:
        terms, dense, names = self.terms, len(self.dense), [*dict.fromkeys(self.dense.values())]
        groups = np.array([*map(names.index, self.dense.values())])
        start = dict(zip(self.fit.terms, np.array(self.fit.coefficients[0]).T, strict=True))
        before = np.array([start.get(each, np.zeros(len(self.outputs))) for each in terms]).T
        self.steps = [self._step(at, under(totals, at), before[at], groups) for at in self.outputs]
        coefficients = np.array([each.coefficients for each in self.steps])
        determined = np.bincount(groups, np.max([each.determined[:dense] for each in self.steps], 0))
        self.idle |= {names[at] for at in np.flatnonzero(determined < 0.5) if at and self.passes}
        strength = np.max([np.abs(each.coefficients) * each.sizes for each in self.steps], 0)
        self.chosen = [terms[at] for at in dense + np.argsort(-strength[dense:], kind="stable") if strength[at]]
        kept = [
            at for at, each in enumerate(terms) if (self.dense[each] not in self.idle if at < dense else strength[at])
        ]
        weights = {
            terms[at]: float(coefficients[:, at].sum()) for at in kept if at >= dense and coefficients[:, at].sum()
        }
        self.blends = [*candidates.blends(weights)]
        self.is_moving |= not {*terms}.issuperset(self.blends)
        found = {"terms": [terms[at] for at in kept], "coefficients": [coefficients[:, kept].tolist()]}
        self.fit = self.fit.model_copy(update=found | {"variance": self.dispersions[0]})
        self.is_settled = bool(self.passes) and max(each.gain for each in self.steps) < SETTLED and not self.is_moving
        logits = np.abs(coefficients - before)[isinstance(self.head, Mixture) :] * LOGIT_GAIN
        self.is_bold, self.before, self.fraction = bool((logits > BOLD).any()), before, 1.0
        self.passes += 1

    def line_search(self) -> LineSearch:
        before = {"terms": self.terms, "coefficients": [self.before.tolist()]}
        return LineSearch(before=self.fit.model_copy(update=before), fit=self.fit)

    def shorten(self, fraction: float) -> None:
        """Take only so much of the last step. Where events are rare, Newton's method overshoots."""
        self.fraction, self.is_settled = fraction, self.is_settled and fraction == 1
        if fraction < 1:
            found = self._shortened(np.array([each.coefficients for each in self.steps]))
            kept = [
                at
                for at, each in enumerate(self.terms)
                if found[:, at].any() and self.dense.get(each, ()) not in self.idle
            ]
            self.chosen += [
                self.terms[at] for at in kept if at >= len(self.dense) and self.terms[at] not in self.chosen
            ]
            self.fit = self.fit.model_copy(
                update={"terms": [self.terms[at] for at in kept], "coefficients": [found[:, kept].tolist()]}
            )

    def _shortened(self, coefficients: np.ndarray) -> np.ndarray:
        return self.before + self.fraction * (coefficients - self.before)

    def _step(self, output: int, sums: Sums, before: np.ndarray, groups: np.ndarray) -> Step:
        """For one output. The coefficients, their priors and a number's residual variance are solved in turn."""
        is_number, dispersion, dense = (
            isinstance(self.head, Mixture) and not output,
            self.dispersions[output],
            len(groups),
        )
        gram, (support, sizes), spread = np.zeros((len(before),) * 2), sums["sizes"].numpy(), sums["spread"].numpy()
        gram[np.triu_indices(len(gram))] = sums["gram"].numpy()
        gram += np.triu(gram, 1).T + np.diag(1e-5 * sizes + 1e-6)
        by_fold = sums["scores"].numpy()
        by_fold = unblurred(by_fold, gram * dispersion, len(by_fold) * blur_in(sums, "scores"))
        # Clusters and uneven spreads make a score vary more than the model says, but so does what is yet to be found.
        doubt = (spread / (dispersion * (sizes + 1e-3))).clip(min=1) ** 0.5
        orders = np.array([max(1, sum(each.at for each in term if each.shape == "wave")) for term in self.dense])
        scales, borrowed = orders**3 * doubt[:dense], {*self.borrowed}
        rarity = 2 * np.log(max(1, MANY_CHOSEN / (1 + len(self.chosen))))
        costs = np.array(
            [
                BORROWED if each in borrowed else COST + rarity + COST_PER_FACTOR * len(each)
                for each in self.terms[dense:]
            ]
        )
        priced = np.where(support[dense:] < 1, np.inf, costs * doubt[dense:])
        scales[(support[:dense] < 1) & (np.array([*map(len, self.dense)]) > 1)] = 1e12
        precisions = np.array([self.precisions[output].get(each, FIRST_PRECISION) for each in self.dense])
        for _ in range(3):
            priors = np.r_[np.where(groups, precisions * scales, VAGUE), np.ones(len(costs))]
            step = Step(Equations(gram / dispersion, dense, priors, priced), before, by_fold / dispersion, costs)
            scaled = step.coefficients[:dense] * scales**0.5, step.variances[:dense] * scales
            precisions = reweighed(*scaled, precisions, groups).clip(VAGUE, 1e7)
            if is_number:
                self.freedom = min(step.determined.sum(), self.rows / 2)
                left = (self.squares - step.explained * dispersion) / max(1.0, self.rows - self.freedom)
                self.dispersions[0] = dispersion = float(max(left, dispersion / 4, 1e-6))
        self.precisions[output] = dict(zip(self.dense, precisions.tolist(), strict=True))
        return step

    def finished(self) -> Fit:
        """With each fold's own choice of terms. The errors are rough, so as to tell no count."""
        coefficients = np.array([[each.coefficients, *each.without_each_fold()] for each in self.steps]).swapaxes(0, 1)
        coefficients, sizes = self._shortened(coefficients), np.array([each.sizes for each in self.steps])
        errors = (
            2 ** np.log2(np.array([each.sizes**2 + each.equations.precisions for each in self.steps]) ** -0.5).round()
        )
        kept = [0, *1 + np.flatnonzero((np.abs(coefficients) * sizes > 0.1).any((0, 1))[1:])]
        found = {"coefficients": coefficients[..., kept].tolist(), "errors": errors[:, kept].tolist()}
        return self.fit.model_copy(update=found | {"terms": [self.terms[at] for at in kept], "varying": self.varying})
