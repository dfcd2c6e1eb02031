"""Sums, products and ratios of observational probabilities, kept in lowest terms and written as text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from fedcm_lightning.graph.edge_text import spell

# A longer sum inside another is written once, under a name: spelled out, formulas grow exponentially with depth.
_LONGEST_INLINE = 12


@dataclass(frozen=True)
class Probability:
    """P(variables | given)."""

    variables: frozenset[str]
    given: frozenset[str]
    size = 1

    @cached_property
    def free(self) -> frozenset[str]:
        return self.variables | self.given


class Summation:
    """The sum of `body` over all values of `variables`."""

    def __init__(self, variables: frozenset[str], body: Term) -> None:
        self.variables, self.body = variables, body
        self.free: frozenset[str] = body.free - variables
        self.size: int = sum(factor.size for factor in body.powers)
        self._key = (variables, frozenset(body.powers.items()))

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Summation) and self._key == other._key


Factor = Probability | Summation


class Term:
    """A product of factors, each with a power that is negative in the denominator."""

    def __init__(self, powers: Iterable[tuple[Factor, int]] = ()) -> None:
        total: Counter[Factor] = Counter()
        for factor, power in powers:
            total[factor] += power
        self.powers = {factor: power for factor, power in total.items() if power}

    @property
    def free(self) -> frozenset[str]:
        return frozenset().union(*(factor.free for factor in self.powers))

    def __mul__(self, other: Term) -> Term:
        return Term([*self.powers.items(), *other.powers.items()])

    def __truediv__(self, other: Term) -> Term:
        return self * Term((factor, -power) for factor, power in other.powers.items())

    def summed(self, variables: Iterable[str]) -> Term:
        """The sum over `variables`, with every factor that can stand outside it moved out."""
        term, remaining = self, frozenset(variables)
        while absorbed := term._absorb(remaining):
            term, remaining = absorbed
        outside = Term(item for item in term.powers.items() if remaining.isdisjoint(item[0].free))
        for bound, body in (term / outside)._independent_parts(remaining):
            outside *= Term([(Summation(bound, body), 1)])
        return outside

    def _absorb(self, variables: frozenset[str]) -> tuple[Term, frozenset[str]] | None:
        """Sum out the variables that only one factor of the numerator holds; None where there is no such variable."""
        uses = Counter(name for factor in self.powers for name in factor.free & variables)
        private = frozenset(name for name, count in uses.items() if count == 1)
        powers: list[tuple[Factor, int]] = []
        done: set[str] = set()
        for factor, power in self.powers.items():
            own = private & (factor.free if isinstance(factor, Summation) else factor.variables)
            if power != 1 or not own:
                powers.append((factor, power))
                continue
            done |= own
            if isinstance(factor, Summation):
                powers += factor.body.summed(factor.variables | own).powers.items()
            elif factor.variables - own:
                powers.append((Probability(factor.variables - own, factor.given), 1))
        return (Term(powers), variables - done) if done else None

    def _independent_parts(self, variables: frozenset[str]) -> list[tuple[frozenset[str], Term]]:
        """The factors in groups, no two of which share one of `variables`."""
        groups: list[frozenset[str]] = []
        for factor in self.powers:
            own = factor.free & variables
            merged = own.union(*(group for group in groups if group & own))
            groups = [*(group for group in groups if not group & own), merged]
        return [(group, Term(item for item in self.powers.items() if item[0].free & group)) for group in groups]


def write_formula(term: Term, order: Sequence[str], asked: frozenset[str]) -> str:
    """`term` as text. A variable that a sum binds while its name is taken gets a prime."""
    writer = _Writer(order)
    text = writer.term(term, {name: spell(name) for name in asked | term.free}, nested=False)
    if spare := term.free - asked:
        text += f", for any value of {writer.names(spare, {name: spell(name) for name in spare})}"
    for named in writer.named:  # writing one definition can append more
        scope = {name: spell(name) for name in named.free}
        text += f"\nwhere {writer.factor(named, scope, nested=True)} = {writer.factor(named, scope, nested=False)}"
    return text


class _Writer:
    """`scope` maps each variable in reach to its spelling."""

    def __init__(self, order: Sequence[str]) -> None:
        self._rank = {name: index for index, name in enumerate(order)}
        self._numbers: dict[Summation, int] = {}
        self.named: list[Summation] = []

    def names(self, variables: Iterable[str], scope: Mapping[str, str]) -> str:
        return ", ".join(scope[name] for name in sorted(variables, key=self._rank.__getitem__))

    def term(self, term: Term, scope: Mapping[str, str], nested: bool) -> str:
        above, below = [], []
        for factor in sorted(term.powers, key=lambda factor: isinstance(factor, Summation)):
            text = self.factor(factor, scope, nested)
            above += [text] * term.powers[factor]
            below += [text] * -term.powers[factor]
        numerator = " ".join(above) or "1"
        if len(below) > 1:
            return f"{numerator} / ({' '.join(below)})"
        return " / ".join([numerator, *below])

    def factor(self, factor: Factor, scope: Mapping[str, str], nested: bool) -> str:
        if isinstance(factor, Probability):
            given = f" | {self.names(factor.given, scope)}" if factor.given else ""
            return f"P({self.names(factor.variables, scope)}{given})"
        if nested and factor.size > _LONGEST_INLINE:
            if factor not in self._numbers:
                self.named.append(factor)
                self._numbers[factor] = len(self.named)
            return f"Q{self._numbers[factor]}({self.names(factor.free, scope)})"
        inner = {**scope, **{name: f"{scope[name]}'" if name in scope else spell(name) for name in factor.variables}}
        return f"sum_{{{self.names(factor.variables, inner)}}} [{self.term(factor.body, inner, nested=True)}]"
