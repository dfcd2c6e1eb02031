"""Where a site's model generates rows that are unlike its real ones."""

import json
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import islice

import torch
from pydantic import PositiveInt
from torch import Tensor

from fedcm_lightning.config.randomness import seeded
from fedcm_lightning.diagnostics.comparison import Comparison, compare
from fedcm_lightning.diagnostics.metrics import level_counts
from fedcm_lightning.diagnostics.subsample import FALSE_ALARM, ROWS_IN_ALL, Subsample, is_population
from fedcm_lightning.errors import some
from fedcm_lightning.federation.base import Federation
from fedcm_lightning.federation.sites import Sites
from fedcm_lightning.findings import Finding
from fedcm_lightning.gate.statistic import Computed, Statistic, Sum
from fedcm_lightning.models.targets import SMALL_TABLE, c_factor, distance_to_proxies, proxy_chain

BINS, PAIR_BINS = 6, 3
MATERIAL = 0.1  # total variation distance, beyond what sampling alone gives
FAR_FROM_PROXIES = 0.15
MOST_PAIRS = 400
MOST_NAMED = 4


class Misfit(Statistic):
    """The distance of each confounded component from its proxies, and of each table of real rows from generated ones.

    A distance is zero where it is small or chance explains it.
    """

    name, leaves_as = "misfit", "line"

    examined: PositiveInt = 1  # the sites that share the chance of a false alarm

    def __call__(self, sites: Sites) -> Computed:
        subsample = Subsample.of(sites)
        with seeded(sites.settings.seed, "misfit"):
            confounded, comparisons = _confounded(subsample), compare(subsample)
            tables = dict(_tables(subsample, comparisons))
        surprise = math.log(max(1, len(tables)) * self.examined / FALSE_ALARM)
        found = {json.dumps(["confounded", *names]): Sum(each, sites.people()) for names, each in confounded.items()}
        for names, (real, generated, inflation) in tables.items():
            observed = torch.stack([comparisons[name].observed for name in names]).amin(0)
            found[json.dumps(["rows", *names])] = Sum(
                _beyond_chance(real, generated, observed / inflation, surprise), sites.people_at_least(observed)
            )
        return found


def misfit_warnings(federation: Federation, blended: Collection[str]) -> list[Finding]:
    """What follows from a `blended` node, or from a component that is far from its proxies, isn't reported again."""
    graph, released = federation.agreement.graph, federation.by_site(Misfit(examined=len(federation.sites)))
    found = {tuple(json.loads(key)): each for key, each in sorted(released.sums.items()) if each.any()}
    confounded = {key[1:]: each for key, each in found.items() if key[0] == "confounded"}
    faulty = [*blended, *(graph.node_of(names[0]) for names in confounded)]
    explained = graph.descendants(node for each in faulty for node in graph.c_component(each))
    unlike = {
        key[1:]: each
        for key, each in found.items()
        if key[0] == "rows"
        and explained.isdisjoint(map(graph.node_of, key[1:]))
        and not is_population(federation.agreement, key[-1])
    }
    return _warning(
        "confounded_misfit",
        released.sites,
        confounded,
        some,
        "The model of {sites} fits the confounded {what} badly",
        "The graph may be wrong there, or need more latents.steps or model.latent_classes.",
    ) + _warning(
        "misfit",
        released.sites,
        unlike,
        lambda names: " with ".join(f'"{name}"' for name in names),
        "The model fits the rows of {sites} badly in {what}",
        "Samples and counterfactuals are then off. Check the columns' types, or give a number of an odd shape more "
        "model.components.",
    )


def _warning(
    code: str,
    names: Sequence[str],
    distances: Mapping[tuple[str, ...], Tensor],
    spell: Callable[[Sequence[str]], str],
    sentence: str,
    advice: str,
) -> list[Finding]:
    """`distances` are zero at the sites that fit."""
    bad = sorted((what for what, each in distances.items() if each.any()), key=lambda what: -distances[what].max())
    if not bad:
        return []
    worst = torch.stack([distances[what] for what in bad]).amax(0)
    sites = [names[index] for index in worst.argsort(descending=True, stable=True) if worst[index]]
    what = "; ".join(map(spell, bad[:MOST_NAMED])) + (f" and {len(bad) - MOST_NAMED} more" if bad[MOST_NAMED:] else "")
    text = f"{sentence.format(sites=some(sites), what=what)} (total variation distance up to {worst.max():.2f})."
    return [Finding(code, f"{text} {advice}", [name for each in bad for name in each], sites)]


def _tables(
    subsample: Subsample, comparisons: Mapping[str, Comparison]
) -> Iterator[tuple[tuple[str, ...], tuple[Tensor, Tensor, Tensor]]]:
    """Of each column and of the ends of each edge: real and generated counts, `(sites, bins, bins or 1)`, and the
    design effect."""

    def table(real: Tensor, generated: Tensor, *shape: int) -> tuple[Tensor, Tensor, Tensor]:
        cells = math.prod(shape)
        counts, drawn = level_counts(real, cells, subsample.weights[:, 0]), level_counts(generated, cells)
        return counts.unflatten(-1, shape), drawn.unflatten(-1, shape), _design_effect(subsample, real, counts)

    for name, each in comparisons.items():
        yield (name,), table(*each.binned(BINS), BINS, 1)
    graph, coarse = subsample.agreement.graph, {name: each.binned(PAIR_BINS) for name, each in comparisons.items()}
    edges = sorted(
        {*graph.directed_edges, *graph.bidirected_edges}, key=lambda edge: (len(graph.columns(edge[0])), edge)
    )
    pairs = ((a, b) for cause, effect in edges for a in graph.columns(cause) for b in graph.columns(effect))
    for a, b in islice((pair for pair in pairs if coarse.keys() >= {*pair}), MOST_PAIRS):
        real, generated = (first * PAIR_BINS + second for first, second in zip(coarse[a], coarse[b], strict=True))
        yield (a, b), table(real, generated, PAIR_BINS, PAIR_BINS)


def _design_effect(subsample: Subsample, cells: Tensor, counts: Tensor) -> Tensor:
    """At each site, how much more the shares of a table's cells vary than those of as many independent rows would."""
    if not subsample.has_design:
        return torch.ones(len(cells))
    present, total = ~cells.isnan()[:, None], counts.sum(1, keepdim=True).clamp(min=1e-30)
    gaps = ((cells[:, None] == torch.arange(counts.shape[1])[:, None]).float() - (counts / total)[..., None]) * present
    weights = subsample.weights * present.sum(-1, keepdim=True) / total[..., None]
    variance = subsample.by_cluster(weights * gaps).square().sum((1, 2))
    return (variance / (weights * gaps.square()).sum((1, 2)).clamp(min=1e-9)).clamp(min=1)


def _beyond_chance(real: Tensor, generated: Tensor, observed: Tensor, surprise: float) -> Tensor:
    """Each site's distance, or zero where it is small or chance explains it.

    By McDiarmid's inequality, a distance passes its mean by t with a chance below exp(-2 n t²). For a pair of columns
    only their dependence counts.
    """
    size = 1 / (1 / observed + 1 / generated.sum((1, 2)))
    real, generated = (counts / counts.sum((1, 2), keepdim=True) for counts in (real, generated))
    expected = (generated * (1 - generated) / (math.tau * size[:, None, None])).sqrt().sum((1, 2))
    if real.shape[2] > 1:
        real, generated = (each - each.sum(1, keepdim=True) * each.sum(2, keepdim=True) for each in (real, generated))
    distance = (real - generated).abs().sum((1, 2)) / 2
    return torch.where(distance - expected > (surprise / (2 * size)).sqrt().clamp(min=MATERIAL), distance, 0.0)


def _confounded(subsample: Subsample) -> dict[tuple[str, ...], Tensor]:
    """How far each component with latents is from the proxies that it was fitted to, where that is far."""
    graph, found = subsample.agreement.graph, {}
    size = min(SMALL_TABLE, max(64, ROWS_IN_ALL // len(subsample.agreement.sites)))
    for component in (each for each in subsample.dcm.components if each.latents):
        target = c_factor(graph, component, subsample.proxies, subsample.rows, size, any_level=0.0)
        distance = distance_to_proxies(component, proxy_chain(graph, component, subsample.proxies), target)[:, 0]
        rows = torch.tensor([subsample.agreement.sites[site].rows for site in subsample.sites])
        behind = subsample.agreement.rows if component.columns[0] in subsample.agreement.shared else rows
        limit = FAR_FROM_PROXIES + torch.as_tensor(1 / behind + 1 / size).sqrt()  # few rows make odd proxies
        found[component.columns] = torch.where(distance > limit, distance, 0.0)
    return found
