"""From tables or summaries to a result."""

import warnings
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import partial
from itertools import compress
from numbers import Integral, Real
from typing import Any

import networkx as nx
import numpy as np
import pandas as pd
from tqdm import tqdm

from anchored import ancestral
from anchored.diagnostics import about_confounders, about_sites, about_suspects
from anchored.errors import DiscoveryError, DiscoveryWarning, listed
from anchored.fci import partial_ancestral_graph, suspected_graph
from anchored.frugal import most_frugal
from anchored.identifiers import refuse_identifiers
from anchored.knowledge import Groups, knowledge_of
from anchored.linear import Method
from anchored.noise import Additive, MomentTransform
from anchored.pc import pc
from anchored.pooling import check_spread, discounted
from anchored.result import Graph, Result
from anchored.rivals import rivals_of
from anchored.score import score
from anchored.selection import MODELS, Search, Selection
from anchored.sites import Data, SiteMoments, sites_of
from anchored.sparsest import sparsest_permutation
from anchored.stability import edge_frequencies

_METHODS: dict[str, Method] = {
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
    hidden: bool = False,
    model: str = "auto",
    not_identifiers: Iterable[Hashable] = (),
    independent_rows: bool = False,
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
        alpha: The level of the independence tests. "score" makes none, unless `hidden` is set.
        required: Edges (cause, effect) that the graph has.
        forbidden: Edges (cause, effect) that it has not.
        tiers: Lists of columns, earliest first. No column causes one of an earlier tier.
        confounded: Pairs of columns with a hidden common cause.
        hidden: Whether other pairs may have one too. The result then has a partial ancestral graph.
        model: "linear", "copula" or "additive". With "auto" it is the linear one wherever that fits.
        not_identifiers: Columns that measure something, though they look like row or patient numbers.
        independent_rows: Whether the rows are known to be independent, though neighbours are alike.
        resamples: How often to repeat the search for `Result.stability`.
        seed: For the resamples and `Result.rivals`; nothing else is random.
        progress: Whether to show a progress bar. By default one appears when a search takes long.

    Examples:
        >>> a, b, rest = np.random.default_rng(0).normal(size=(3, 1000))
        >>> print(discover(pd.DataFrame({"a": a, "b": b, "c": a + b + rest}), error_variance=0).to_text(), end="")
        a -> c
        b -> c
    """
    _check_settings(method, noise, error_variance, alpha, resamples, seed)
    _check_model(model, hidden, independent_rows)
    counted = sites_of(data, noise)
    refuse_identifiers(counted.summaries, counted.columns, not_identifiers)
    check_spread(counted)
    sites, dependent = (counted, ()) if independent_rows else discounted(counted)
    columns, knowledge = sites.columns, knowledge_of(sites.columns, required, forbidden, tiers, confounded)
    noise = _on_numbers(noise, sites)
    estimates_eta = error_variance is None and method != "pc"
    selection = Selection(
        sites, knowledge, model, _METHODS[method], noise, error_variance, estimates_eta, alpha, partial(_bar, progress)
    )
    search, generator = selection.chosen, np.random.default_rng(seed)
    estimate, marks = search.estimate, _marks(search, hidden)
    repeats = [_marks(search.resampled(generator), hidden) for _ in _bar(progress, range(resamples), "Resampling")]
    reasons = (*dependent, *about_sites(counted), *selection.warnings)
    reasons += tuple(about_confounders(knowledge, estimate.dag, columns))
    if not hidden and method == "score" and (suspected := suspected_graph(search)) is not None:
        reasons += (about_suspects(ancestral.bidirected(suspected) & ~knowledge.confounded, columns),)
    for reason in reasons:
        warnings.warn(reason, DiscoveryWarning, stacklevel=2)

    known, arcs = float(error_variance or 0), ancestral.possibly_directed
    named = partial(_graph, columns, knowledge.confounded, known, selection.known_variance, selection.measured)
    return Result(
        **vars(named(marks, estimate.eta, hidden)),
        grid=pd.DataFrame([point._replace(error_variance=known + point.error_variance) for point in estimate.grid]),
        stability=edge_frequencies(arcs(marks), [arcs(each) for each in repeats], columns) if repeats else None,
        warnings=reasons,
        model=search.model,
        rows=int(counted.rows.sum()),
        _find_rivals=partial(rivals_of, search, hidden, seed, named),
    )


def _graph(
    columns: Sequence[Hashable],
    declared: np.ndarray,
    known_eta: float,
    known_variance: np.ndarray,
    measured: np.ndarray,
    marks: np.ndarray,
    eta: float,
    hidden: bool,
) -> Graph:
    cpdag = nx.DiGraph()
    cpdag.add_nodes_from(columns)
    cpdag.add_edges_from(_named(ancestral.possibly_directed(marks), columns))
    return Graph(
        cpdag=cpdag,
        confounded=_named(np.triu(declared | ancestral.bidirected(marks)), columns),
        error_variance=known_eta + eta,
        noise_variance=dict(zip(columns, (known_variance + eta * measured).tolist(), strict=True)),
        pag=ancestral.edges_of(marks, columns) if hidden else None,
        possibly_confounded=_named(np.triu(ancestral.possibly_confounded(marks)), columns) if hidden else (),
    )


def _on_numbers(noise: MomentTransform | None, sites: SiteMoments) -> MomentTransform | None:
    """One variance stands for all columns that can have had Gaussian noise added."""
    numbers = np.isin(sites.kinds, ("continuous", "ordinal"))
    if isinstance(noise, Additive) and not isinstance(noise.variance, Mapping) and numbers.any():
        return Additive(dict.fromkeys(compress(sites.columns, numbers), noise.variance))
    return noise


def _marks(search: Search, hidden: bool) -> np.ndarray:
    return partial_ancestral_graph(search, search.estimate.dag) if hidden else ancestral.marks_of(search.cpdag)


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


def _check_model(model: Any, hidden: Any, independent_rows: Any) -> None:
    if model not in MODELS:
        raise DiscoveryError(f'There is no model "{model}". Choose one of {listed(MODELS)}.')
    if not isinstance(hidden, bool):
        raise DiscoveryError(f"hidden is {hidden!r}. Give true or false; known confounders go in `confounded`.")
    if not isinstance(independent_rows, bool):
        raise DiscoveryError(f"independent_rows is {independent_rows!r}. Give true or false.")
