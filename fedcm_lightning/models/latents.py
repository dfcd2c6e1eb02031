"""The hidden confounders of a c-component, as discrete classes that are summed out exactly.

Averaging a likelihood over random draws of a latent is biased under strong confounding. A finite number of classes
has no such bias, and variable elimination keeps the sum small when latents overlap.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import Tensor

from fedcm_lightning.errors import GraphError

MOST_ENTANGLED = 10

Scope = tuple[int, ...]


class Factor(NamedTuple):
    """Log-probabilities `(sites, copies, classes ** len(scope), rows)` for each joint class of a sorted scope."""

    scope: Scope
    table: Tensor


def elimination(scopes: Iterable[Scope]) -> list[tuple[int, Scope]]:
    """Each latent in a greedy order of elimination, with all the latents that its sum ranges over.

    >>> elimination([(0,), (0, 1), (1,)])
    [(0, (0, 1)), (1, (1,))]
    """
    remaining, steps = {frozenset(scope) for scope in scopes}, []
    while latents := sorted(frozenset().union(*remaining)):
        joined = {latent: frozenset().union(*(scope for scope in remaining if latent in scope)) for latent in latents}
        latent = min(latents, key=lambda each: len(joined[each]))
        steps.append((latent, tuple(sorted(joined[latent]))))
        remaining = {scope for scope in remaining if latent not in scope} | {joined[latent] - {latent}}
    return steps


def class_count(scopes: Iterable[Scope], most: int, nodes: Sequence[str]) -> int:
    """Classes per latent: `most`, shared out among the latents that have to be summed at once."""
    entangled = max((len(scope) for _, scope in elimination(scopes)), default=1)
    if entangled > MOST_ENTANGLED:
        raise GraphError(
            f"The c-component of {', '.join(nodes)} entangles {entangled} hidden confounders; the limit is "
            f"{MOST_ENTANGLED}. Merge variables that are all confounded into one node: `name = a, b, c`."
        )
    return max(2, round(most / entangled))


def marginalise(factors: Sequence[Factor], classes: int) -> Tensor:
    """The log of the sum, over all latent classes, of the product of the factors: `(sites, copies, rows)`."""
    for latent, scope in elimination(factor.scope for factor in factors):
        first, *rest = (
            factor.table.unflatten(2, [classes if each in factor.scope else 1 for each in scope])
            for factor in factors
            if latent in factor.scope
        )
        summed = sum(rest, first).logsumexp(2 + scope.index(latent), keepdim=True).flatten(2, -2)
        kept = [factor for factor in factors if latent not in factor.scope]
        factors = [*kept, Factor(tuple(each for each in scope if each != latent), summed)]
    first, *rest = (factor.table[:, :, 0] for factor in factors)
    return sum(rest, first)
