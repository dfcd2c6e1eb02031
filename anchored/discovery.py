"""From tables or summaries to a result."""

import warnings
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from numbers import Integral, Real
from typing import Any

import networkx as nx
import numpy as np
import pandas as pd
from tqdm import tqdm

from anchored.confounders import equivalence_class
from anchored.diagnostics import about_estimate, about_noise
from anchored.errors import DiscoveryError, DiscoveryWarning, listed
from anchored.frugal import most_frugal
from anchored.knowledge import Groups, knowledge_of
from anchored.noise import Additive, Moments, MomentTransform
from anchored.pc import pc
from anchored.pooling import Data, check_noise, pool, positive_definite, summaries_of
from anchored.problem import Estimate, Problem, Progress
from anchored.result import Result
from anchored.score import score
from anchored.sparsest import sparsest_permutation
from anchored.stability import edge_frequencies, resampled

_METHODS: dict[str, Callable[[Problem, Progress], Estimate]] = {
    "score": score,
    "frugal_pc": partial(most_frugal, pc),
    "anchored_sp": partial(most_frugal, sparsest_permutation),
    "pc": partial(most_frugal, pc),  # on a grid of one point
}
_QUIET_SECONDS = 1


def discover(
    data: Data,
    method: str = "score",
    *,
    noise: MomentTransform | None = None,
    error_variance: float | None = None,
    alpha: float = 0.01,
    required: Groups = (),
    forbidden: Groups = (),
    tiers: Groups = (),
    confounded: Groups = (),
    resamples: int = 0,
    seed: int = 0,
    progress: bool | None = None,
) -> Result:
    """The causal graph of X, from rows of Z = f(X + E) with a known randomisation f and an unknown error E.

    Args:
        data: A DataFrame or a summary from `summarize`, or a list or mapping with one of them for each site.
        method: "score", "frugal_pc", "anchored_sp", or "pc", which estimates no error variance.
        noise: The randomisation f: `Additive`, `Dropout`, or any function from `Moments` to `Moments`.
        error_variance: The variance of E where it is known; otherwise it is estimated.
        alpha: The level of the independence tests. "score" makes none.
        required: Edges (cause, effect) that the graph has.
        forbidden: Edges (cause, effect) that it has not.
        tiers: Lists of columns, earliest first. No column causes one of an earlier tier.
        confounded: Pairs of columns with a hidden common cause.
        resamples: How often to repeat the search for `Result.stability`.
        seed: For the resamples; nothing else is random.
        progress: Whether to show a progress bar. By default one appears when a search takes long.

    >>> a, b, rest = np.random.default_rng(0).normal(size=(3, 1000))
    >>> print(discover(pd.DataFrame({"a": a, "b": b, "c": a + b + rest}), error_variance=0).to_text(), end="")
    a -> c
    b -> c
    """
    _check_settings(method, noise, error_variance, alpha, resamples, seed)
    summaries = summaries_of(data, noise)
    stated = pool(summaries, noise).minus(error_variance or 0)
    check_noise(stated)
    moments, columns = positive_definite(stated), stated.columns
    knowledge = knowledge_of(columns, required, forbidden, tiers, confounded)
    estimates_eta = error_variance is None and method != "pc"

    def search(sample: Moments, shown: bool | None) -> tuple[Problem, Estimate]:
        problem = Problem(sample, knowledge, alpha, estimates_eta)
        return problem, _METHODS[method](problem, partial(_bar, shown))

    problem, estimate = search(moments, progress)
    cpdag, generator = equivalence_class(problem, estimate), np.random.default_rng(seed)
    repeats = [
        equivalence_class(*search(positive_definite(resampled(moments, generator)), False))
        for _ in _bar(progress, range(resamples), "Resampling")
    ]
    reasons = (*about_noise(summaries, noise, stated, moments), *about_estimate(problem, estimate))
    for reason in reasons:
        warnings.warn(reason, DiscoveryWarning, stacklevel=2)

    known = float(error_variance or 0)
    added = noise.variances(columns) if isinstance(noise, Additive) else np.zeros(len(columns))
    graph = nx.DiGraph()
    graph.add_nodes_from(columns)
    graph.add_edges_from(_named(cpdag, columns))
    return Result(
        cpdag=graph,
        confounded=_named(np.triu(knowledge.confounded), columns),
        error_variance=known + estimate.eta,
        noise_variance=dict(zip(columns, (added + known + estimate.eta).tolist(), strict=True)),
        grid=pd.DataFrame([point._replace(error_variance=known + point.error_variance) for point in estimate.grid]),
        stability=edge_frequencies(cpdag, repeats, columns) if repeats else None,
        warnings=reasons,
    )


def _named(pairs: np.ndarray, columns: Sequence[Hashable]) -> tuple[tuple[Hashable, Hashable], ...]:
    return tuple((columns[a], columns[b]) for a, b in np.argwhere(pairs))


def _bar(shown: bool | None, steps: Sequence[Any], title: str) -> Iterable[Any]:
    if shown is False or not steps:
        return steps
    return tqdm(steps, desc=title, leave=False, delay=0 if shown else _QUIET_SECONDS)


def _check_settings(method: str, noise: Any, error_variance: Any, alpha: Any, resamples: Any, seed: Any) -> None:
    if method not in _METHODS:
        raise DiscoveryError(f'There is no method "{method}". Choose one of {listed(_METHODS)}.')
    if noise is not None and (not callable(noise) or isinstance(noise, type)):
        raise DiscoveryError(f"noise is {noise!r}. Give Additive(variance=...), Dropout(keep=...) or a function.")
    if error_variance is not None and not (isinstance(error_variance, Real) and 0 <= float(error_variance) < np.inf):
        raise DiscoveryError(f"error_variance is {error_variance!r}. Give a number, 0 or more, or None to estimate it.")
    if not (isinstance(alpha, Real) and 0 < float(alpha) < 1):
        raise DiscoveryError(f"alpha is {alpha!r}. Give a number between 0 and 1.")
    for name, value in (("resamples", resamples), ("seed", seed)):
        if not isinstance(value, Integral) or int(value) < 0:
            raise DiscoveryError(f"{name} is {value!r}. Give a whole number, 0 or more.")
