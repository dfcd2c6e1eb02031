"""E[outcome | do(...), given] under a DCM, for every member at once, and differentiably.

Weighted particles go forward through the graph. While there is room, a discrete step splits each particle into all of
its levels, so small discrete models are summed exactly. Other steps are sampled from evenly spread noise that all
members and interventions share.
"""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from fedcm_lightning.config.randomness import seeded
from fedcm_lightning.estimands.estimand import Estimand
from fedcm_lightning.graph import ADMG
from fedcm_lightning.models.dcm import DCM, Classes
from fedcm_lightning.models.hazards import SurvivalVariable, incidence
from fedcm_lightning.models.heads import NOISE_WIDTH, constant
from fedcm_lightning.models.layers import one_site
from fedcm_lightning.models.rows import Rows, join_sites, tally
from fedcm_lightning.models.targets import sobol
from fedcm_lightning.models.variables import Codes, DiscreteVariable, Features, Variables

PARTICLES = 8192
CHUNK = 4096


def upstream_columns(graph: ADMG, variables: Variables, estimand: Estimand) -> tuple[str, ...]:
    """The covariates that the site's own rows can stand in for (FeDCM, section 5.1, approach 2).

    They are untouched by the treatment, share no latent with the rest, and don't follow a continuous condition, which
    no row meets exactly.
    """
    continuous = [name for name in estimand.points if not variables[name].levels]
    relevant = relevant_graph(graph, estimand)
    sources = map(graph.node_of, (*estimand.treatments, estimand.outcome.column, *continuous))
    touched = relevant.descendants(node for node in sources if node in relevant.nodes)
    while (wider := relevant.descendants(node for each in touched for node in relevant.c_component(each))) != touched:
        touched = wider
    return tuple(name for name in _needed(graph, estimand) if graph.node_of(name) not in touched)


def relevant_graph(graph: ADMG, estimand: Estimand) -> ADMG:
    """The ancestors of the outcome and the condition, once the treatments are set."""
    cut = graph.without_incoming([graph.node_of(name) for name in estimand.treatments])
    return cut.subgraph(cut.ancestors([graph.node_of(name) for name in (estimand.outcome.column, *estimand.points)]))


def _needed(graph: ADMG, estimand: Estimand) -> list[str]:
    relevant = {*relevant_graph(graph, estimand).all_columns} - {*estimand.treatments}
    return [name for name in graph.all_columns if name in relevant]


def distinct_rows(rows: Rows, columns: Sequence[str], given: Mapping[str, float]) -> Rows:
    """Each site's distinct settings of `columns` that meet the condition, in random order, with their probabilities."""
    sites = []
    for site in map(rows.site, range(len(rows.counts))):
        # The row of zeros makes an empty set of columns one setting.
        values = torch.cat([torch.zeros(1, len(site)), *(site[name][0] for name in columns)])
        weights = site.shares / site.shares.sum(-1, keepdim=True).clamp(min=1e-30)
        for name in given.keys() & columns:
            weights = weights * (site[name] == given[name])
        distinct, which = map(torch.from_numpy, np.unique(values.numpy(), axis=1, return_inverse=True))
        weights = tally(which.flatten(), weights, distinct.shape[1])
        order = torch.from_numpy(np.random.default_rng(0).permutation(distinct.shape[1]))
        kept = order[weights[0, 0, order] > 0] if weights[0, 0].any() else order[:1]
        sites.append(
            Rows(tuple(columns), distinct[None, None, 1:, kept], weights[..., kept], torch.tensor([len(kept)]))
        )
    return join_sites(sites)


@torch.no_grad()
def expect(graph: ADMG, dcm: DCM, estimand: Estimand, rows: Rows) -> tuple[Tensor, Tensor]:
    """The expectation, `(settings, sites, copies)`, and the probability of the condition, `(sites, copies)`."""
    columns, answers = upstream_columns(graph, dcm.variables, estimand), []
    for site in range(len(rows.counts)):
        own, start = one_site(dcm, site), distinct_rows(rows.site(site), columns, estimand.points)
        with seeded(0, "expectation"):
            answers.append(Expectation(graph, own, estimand, start, PARTICLES)(own, start, estimand.settings))
    means, masses = zip(*answers, strict=True)
    return torch.cat(means, 1), torch.cat(masses, 1).mean(0)


class Expectation:
    """A plan for one question. `start` holds the upstream covariates, with weights that sum to their probability."""

    def __init__(self, graph: ADMG, dcm: DCM, estimand: Estimand, start: Rows, particles: int) -> None:
        self.estimand, self.variables = estimand, dcm.variables
        self.columns = [name for name in _needed(graph, estimand) if name not in start.columns]
        self.closed_form = self.columns[-1] == estimand.outcome.column
        self.split: set[str | int] = set()
        self.fan, sampled = 1, 0
        for step, levels in self._random_steps(dcm):
            if levels and len(start) * self.fan * levels <= 8 * particles and self.fan * levels <= particles:
                self.split.add(step)
                self.fan *= levels
            else:
                sampled += 1
        self.repeats = math.ceil(particles / min(len(start) * self.fan, particles)) if sampled else 1
        self.sampled = sampled

    def _random_steps(self, dcm: DCM) -> Iterator[tuple[str | int, int]]:
        """Each latent and column that has to be drawn, in order, with its number of levels if it is discrete."""
        latents: set[int] = set()
        for name in self.columns:
            component, generator = dcm.owner(name)
            yield from ((latent, component.classes) for latent in generator.scope if latent not in latents)
            latents.update(generator.scope)
            if name not in self.estimand.points and not (self.closed_form and name == self.estimand.outcome.column):
                yield name, generator.variable.levels

    def __call__(self, dcm: DCM, start: Rows, settings: Sequence[Mapping[str, float]]) -> tuple[Tensor, Tensor]:
        """The expectation and the probability of the condition, each `(settings, sites, copies)`."""
        rows = len(start) * self.repeats
        noise = sobol(NOISE_WIDTH * self.sampled, rows * self.fan if self.sampled else 1, start.values.device)
        totals, masses = [], []
        for do in settings:
            total = mass = torch.zeros(())
            for chunk in torch.arange(rows).split(max(1, CHUNK // self.fan)):
                own = noise[:, int(chunk[0]) * self.fan :] if self.sampled else noise
                worth, weights = self._forward(dcm, start, do, chunk // self.repeats, iter(own.split(NOISE_WIDTH)))
                total, mass = total + (worth * weights).sum(-1), mass + weights.sum(-1)
            totals.append(total / mass.clamp(min=1e-30))
            masses.append(mass.expand_as(total))
        return torch.stack(totals), torch.stack(masses)

    def _forward(
        self, dcm: DCM, start: Rows, do: Mapping[str, float], rows: Tensor, noise: Iterator[Tensor]
    ) -> tuple[Tensor, Tensor]:
        estimand, variables = self.estimand, self.variables
        codes = {name: variables[name].code(start[name][..., rows]) for name in start.columns}
        codes |= {name: variables[name].code(torch.full((1, 1, 1), value)) for name, value in do.items()}
        particles = _Particles(variables, codes, start.weights[..., rows] / self.repeats)
        for name in self.columns:
            component, generator = dcm.owner(name)
            inputs = particles.features  # from before they split by class, which only repeats them
            for latent in (each for each in generator.scope if each not in particles.classes):
                levels = particles.branch(
                    component.class_log_probabilities(latent, particles.features),
                    None if latent in self.split else next(noise),
                )
                particles.classes[latent] = levels
            params = generator.params(inputs, component.joint_class(generator.scope, particles.classes))
            variable, log_scale = generator.variable, generator.log_scale
            if name in estimand.points:
                particles.codes[name] = variable.code(torch.full((1, 1, 1), estimand.points[name]))
                particles.weights = (
                    particles.weights * variable.head.log_prob(params, log_scale, particles.codes[name]).exp()
                )
            elif name == estimand.outcome.column and self.closed_form:
                if isinstance(variable, DiscreteVariable):
                    return self._worth(variable.head.log_probabilities(params).exp()), particles.weights
                if isinstance(variable, SurvivalVariable):  # its last worth is that of no event
                    chances = incidence(variable.head.log_hazards(params)[0][..., 1:, :].exp()).flatten(2, 3)
                    return self._worth(torch.cat([chances, 1 - chances.sum(2, keepdim=True)], 2)), particles.weights
                return variable.mean(params).clamp(*estimand.limits), particles.weights
            elif isinstance(variable, DiscreteVariable):
                levels = particles.branch(
                    variable.head.log_probabilities(params), None if name in self.split else next(noise)
                )
                particles.codes[name] = variable.code(levels)
            else:
                particles.codes[name] = variable.head.draw(params, log_scale, next(noise)[:, : len(particles)])
        code = particles.codes[estimand.outcome.column]
        if estimand.outcome.worth:
            return self._worth(code), particles.weights
        return variables[estimand.outcome.column].value(code).clamp(*estimand.limits), particles.weights

    def _worth(self, probabilities: Tensor) -> Tensor:
        return (probabilities * constant(self.estimand.outcome.worth, probabilities.device)).sum(-2)


class _Particles:
    """The particles: their weights `(sites, copies, particles)`, and all that has been drawn for them so far."""

    def __init__(self, variables: Variables, codes: Codes, weights: Tensor) -> None:
        self.variables, self.codes, self.weights = variables, codes, weights
        self.classes: Classes = {}

    def __len__(self) -> int:
        return self.weights.shape[-1]

    @property
    def features(self) -> Features:
        return Features(self.variables, self.codes)

    def branch(self, log_probabilities: Tensor, noise: Tensor | None) -> Tensor:
        """Each particle's level, from `(sites, copies, levels, particles)`: one draw, or without `noise` all."""
        levels, size = log_probabilities.shape[2], len(self)
        log_probabilities = log_probabilities.expand(-1, -1, -1, size)
        if noise is not None:
            below = log_probabilities.detach().exp().cumsum(2) < noise[0, :size]
            drawn = below.sum(2, keepdim=True).clamp(max=levels - 1)
            log_chance = log_probabilities.gather(2, drawn)[:, :, 0]
            self.weights = (
                self.weights * (log_chance - log_chance.detach()).exp()
            )  # one, with the score as its gradient
            return drawn[:, :, 0]

        def copied(tensor: Tensor) -> Tensor:
            return tensor if tensor.shape[-1] == 1 else tensor.repeat_interleave(levels, -1)

        self.codes = {name: copied(code) for name, code in self.codes.items()}
        self.classes = {latent: copied(drawn) for latent, drawn in self.classes.items()}
        self.weights = (self.weights.unsqueeze(2) * log_probabilities.exp()).mT.flatten(2)
        return torch.arange(levels).repeat(size)[None, None]
