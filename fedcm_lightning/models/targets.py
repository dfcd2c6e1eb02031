"""The proxies' version of a c-factor P(S | do(Pa(S))), as rows for the DCM to learn from (FeDCM, algorithm 2)."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.quasirandom import SobolEngine

from fedcm_lightning.graph import ADMG
from fedcm_lightning.models.dcm import Component
from fedcm_lightning.models.generator import Generator
from fedcm_lightning.models.heads import NOISE_WIDTH
from fedcm_lightning.models.rows import Rows, cell_of, configurations, take, tally
from fedcm_lightning.models.structure import SMALL_TABLE, Conditional, conditional, small_table
from fedcm_lightning.models.variables import Features, Variables

CHUNK = 2048
SHUFFLED = 0.5


def sobol(dimensions: int, rows: int, device: torch.device) -> Tensor:
    """Evenly spread uniform noise, `(dimensions, rows)`, scrambled from the global random state."""
    engine = SobolEngine(max(1, dimensions), scramble=True, seed=int(torch.randint(2**31, ())))
    return engine.draw(rows).T.contiguous().to(device)


def parent_values(
    graph: ADMG, parents: Sequence[str], variables: Variables, rows: Rows, size: int, any_level: float
) -> Rows:
    """Settings of Pa(S) from the site's own rows.

    Interventions reach combinations that the site never saw. So in part of the rows each node takes its value from
    another row, and in the share `any_level` a discrete one takes any level.
    """
    device = rows.values.device
    own = rows.positions(0, size)
    elsewhere = {node: (torch.rand(size, device=device) * rows.counts[:, None]).long() for node in graph.nodes}
    shuffled = torch.rand(size, device=device) < SHUFFLED
    columns = []
    for name in parents:
        node, variable = graph.node_of(name), variables[name]
        column = take(rows[name][:, :1], torch.where(shuffled, elsewhere[node] % rows.counts[:, None], own))
        if variable.levels and len(graph.columns(node)) == 1:
            anything = torch.randint(variable.levels, (size,), device=device)
            column = torch.where(torch.rand(size, device=device) < any_level, anything, column)
        columns.append(column)
    values = torch.stack(columns or [torch.zeros_like(own[:, None]).float()], 2)
    return Rows(tuple(parents), values, torch.ones_like(values[:, :, 0]), torch.full_like(rows.counts, size))


def proxy_chain(graph: ADMG, component: Component, proxies: Mapping[Conditional, Generator]) -> list[Generator]:
    pillows = ((name, graph.pillow(graph.node_of(name))) for name in component.columns)
    return [proxies[conditional(graph, component.variables, name, pillow)] for name, pillow in pillows]


def chain_log_prob(chain: Sequence[Generator], features: Features) -> Tensor:
    """FeDCM's equation 9, `(sites, copies, rows)`."""
    first, *rest = (each.log_prob(features, features.codes[each.column])[:, :, 0] for each in chain)
    return sum(rest, first)


@torch.no_grad()
def distance_to_proxies(component: Component, chain: Sequence[Generator], target: Rows) -> Tensor:
    """The total variation distance between the two versions of a c-factor, `(sites, copies)`."""
    rows = target.batch(0, SMALL_TABLE)
    features = Features(component.variables, rows.codes(component.variables))
    ratio = (component.log_prob(features) - chain_log_prob(chain, features)).exp()
    return (rows.shares * (1 - ratio).clamp(min=0)).sum(-1)


@torch.no_grad()
def c_factor(
    graph: ADMG, component: Component, proxies: Mapping[Conditional, Generator], rows: Rows, size: int, any_level: float
) -> Rows:
    """Every cell with its exact weight where the table is small, and otherwise `size` samples."""
    variables = component.variables
    chain = proxy_chain(graph, component, proxies)
    parents = parent_values(graph, component.parents, variables, rows, size, any_level)
    if small_table(variables, involved := (*component.parents, *component.columns)):
        return _enumerated(chain, variables, parents, [variables[name].levels for name in involved])
    return _sampled(chain, variables, parents)


def _enumerated(chain: Sequence[Generator], variables: Variables, parents: Rows, levels: Sequence[int]) -> Rows:
    values = configurations(levels, parents.values.device).expand(len(parents.counts), 1, -1, -1)
    columns = (*parents.columns, *(each.column for each in chain))
    cells = Rows(columns, values, parents.weights, torch.full_like(parents.counts, values.shape[-1]))
    outer = levels[: len(parents.columns)]
    seen = tally(cell_of(parents, parents.columns, outer), parents.shares, math.prod(outer))
    features = Features(variables, cells.codes(variables))
    weights = len(cells) * seen.gather(-1, cell_of(cells, parents.columns, outer))
    return Rows(columns, values, weights * chain_log_prob(chain, features).exp(), cells.counts)


def _sampled(chain: Sequence[Generator], variables: Variables, parents: Rows) -> Rows:
    """Copies share their noise, so that they differ by their proxies alone."""
    columns = (*parents.columns, *(each.column for each in chain))
    noise = sobol(NOISE_WIDTH * len(chain), len(parents), parents.values.device)
    chunks = []
    for step, uniform in enumerate(noise.split(CHUNK, -1)):
        fixed = parents.values[..., step * CHUNK : (step + 1) * CHUNK]
        values = dict(zip(parents.columns, fixed.unbind(2), strict=False))
        features = Features(variables, {name: variables[name].code(value) for name, value in values.items()})
        for each, own in zip(chain, uniform.split(NOISE_WIDTH), strict=True):
            features.codes[each.column] = each.draw(features, own)
            values[each.column] = each.variable.value(features.codes[each.column])
        chunks.append(torch.stack(torch.broadcast_tensors(*values.values()), 2))
    return Rows(columns, torch.cat(chunks, -1), parents.weights, parents.counts)
