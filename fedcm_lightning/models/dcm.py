"""The deep causal model (FeDCM, definition 3.4), as one generator/critic pair per c-component."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fedcm_lightning.graph import ADMG
from fedcm_lightning.models.cells import Cells
from fedcm_lightning.models.critic import Critic, CriticBatch, TableCritic, adversarial_loss
from fedcm_lightning.models.generator import Generator
from fedcm_lightning.models.heads import LOGIT_GAIN, NOISE_WIDTH, choose
from fedcm_lightning.models.latents import Factor, Scope, class_count, marginalise
from fedcm_lightning.models.layers import concatenate, map_members, spread, zeros
from fedcm_lightning.models.mechanisms.default import WideAndDeep
from fedcm_lightning.models.pair import Losses, Pair, add_losses
from fedcm_lightning.models.rows import Rows
from fedcm_lightning.models.structure import (
    Conditional,
    component_columns,
    conditional,
    input_parts,
    input_width,
    outside_parents,
    small_table,
)
from fedcm_lightning.models.variables import Codes, Features, Variables
from fedcm_lightning.settings import Objective

Classes = dict[int, Tensor]

SIMILAR_WIDTHS = 32


class Component(Pair):
    """The generators of a c-component S, its latents, and the critic of P(S | do(Pa(S)))."""

    def __init__(
        self, generators: Sequence[Generator], parents: Sequence[str], variables: Variables, classes: int = 1
    ) -> None:
        super().__init__()
        self.generators, self.parents = list(generators), tuple(parents)
        self.networks = nn.ModuleList(generators)
        self.variables, self.classes = variables, classes
        self.latents = sorted({latent for each in generators for latent in each.scope})
        self.class_logits = zeros(len(self.latents), classes) if self.latents else None
        self.selectors = nn.ModuleDict()
        self.critic: Critic | None = None
        self.cells: Cells | None = None  # those of a critic that is a table

    @classmethod
    def confounded(cls, graph: ADMG, nodes: Sequence[str], variables: Variables, classes: int) -> "Component":
        """An untrained component, with one latent per bidirected clique."""
        scopes = {node: tuple(i for i, clique in enumerate(graph.latents) if node in clique) for node in nodes}
        classes = class_count(scopes.values(), classes, nodes)
        generators = [
            Generator.untrained(
                conditional(graph, variables, name, graph.parents(node)), variables, scopes[node], classes
            )
            for node in nodes
            for name in graph.columns(node)
        ]
        component = cls(generators, component_columns(graph, outside_parents(graph, nodes)), variables, classes)
        for latent in component.latents:
            next(each for each in generators if latent in each.scope).tell_apart(latent, classes)
        return component

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(each.column for each in self.generators)

    def let_classes_vary(self, hidden: Sequence[int]) -> None:
        """Make each latent's class probabilities depend on the columns that all its children read.

        The model can then express the same distributions, under any intervention, but it needs far fewer classes to
        reach the extreme ones, in which a class decides its children outright.
        """
        for latent in self.latents:
            if inputs := self._common_inputs(latent):
                self.selectors[str(latent)] = WideAndDeep(
                    input_width(self.variables, inputs), hidden, self.classes, gated=False
                )

    def _common_inputs(self, latent: int) -> list[str]:
        first, *others = (each.inputs for each in self.generators if latent in each.scope)
        return [name for name in first if all(name in inputs for inputs in others)]

    def class_log_probabilities(self, latent: int, features: Features) -> Tensor:
        """`(sites, copies, classes, 1 or rows)`."""
        assert self.class_logits is not None
        logits = self.class_logits[:, :, self.latents.index(latent), :, None]
        if str(latent) in self.selectors:
            logits = logits + self.selectors[str(latent)](
                concatenate(input_parts(features, self._common_inputs(latent)))
            )
        return (LOGIT_GAIN * logits).log_softmax(2)

    def joint_class(self, scope: Scope, classes: Classes) -> Tensor | None:
        joint = None
        for latent in scope:
            joint = classes[latent] if joint is None else joint * self.classes + classes[latent]
        return joint

    def draw_class(self, latent: int, features: Features, uniform: Tensor) -> Tensor:
        return choose(self.class_log_probabilities(latent, features).detach().exp(), uniform).argmax(2)

    def log_prob(self, features: Features) -> Tensor:
        """log P(S | do(Pa(S))) of each row, `(sites, copies, rows)`."""
        return self._sum_out(
            [each.log_prob(features, features.codes[each.column]) for each in self.generators], features
        )

    def cell_log_prob(self, cells: Cells) -> Tensor:
        """The same of each cell."""
        return self._sum_out([cells.log_prob(each) for each in self.generators], Features(self.variables, {}))

    def _sum_out(self, by_class: Sequence[Tensor], features: Features) -> Tensor:
        factors = [Factor(each.scope, table) for each, table in zip(self.generators, by_class, strict=True)]
        priors = [Factor((latent,), self.class_log_probabilities(latent, features)) for latent in self.latents]
        return marginalise([*priors, *factors], self.classes)


def component_losses(components: Sequence[Component], targets: Sequence[Rows], objective: Objective) -> Losses:
    """Summed over the components. Critics that read rows of a similar shape are batched together."""
    parts, critic_batches = [], defaultdict(list)
    for each, target in zip(components, targets, strict=True):
        if each.cells is not None:
            parts.append(exact_adversarial_loss(each, [each], target, objective.interventional))
            continue
        real = Features(each.variables, target.codes(each.variables))
        if objective.likelihood:
            parts.append({"generator": -objective.likelihood * (target.shares * each.log_prob(real)).sum(-1)})
        if each.critic is not None:
            fake = ancestral([each], each.columns, {name: real.codes[name] for name in each.parents}, len(target))
            found = critic_batch(each.critic, real, fake, target)
            critic_batches[len(target), found.real.shape[2] // SIMILAR_WIDTHS].append(found)
    return add_losses(
        [*parts, *(adversarial_loss(alike, objective.interventional) for alike in critic_batches.values())]
    )


def ancestral(components: Sequence[Component], order: Sequence[str], fixed: Codes, rows: int) -> Features:
    """Sample the columns of `order` that are not `fixed`, each after its parents (FeDCM, definition 3.6)."""
    owners = {each.column: (component, each) for component in components for each in component.generators}
    device = next(components[0].parameters()).device
    features = Features(components[0].variables, dict(fixed))
    uniform = {latent: torch.rand(rows, device=device) for component in components for latent in component.latents}
    classes: Classes = {}
    for name in order:
        noise = torch.rand(NOISE_WIDTH, rows, device=device)  # drawn even if unused: interventions share their noise
        if name not in fixed:
            component, generator = owners[name]
            for latent in set(generator.scope) - classes.keys():
                classes[latent] = component.draw_class(latent, features, uniform[latent])
            features.codes[name] = generator.draw(features, noise, component.joint_class(generator.scope, classes))
    return features


def critic_batch(critic: Critic, real: Features, fake: Features, batch: Rows) -> CriticBatch:
    real_rows, fake_rows = (concatenate(each[name] for name in batch.columns) for each in (real, fake))
    return CriticBatch(critic, real_rows, fake_rows, batch.shares)


def exact_adversarial_loss(
    judge: "Component | DCM", components: Sequence[Component], counted: Rows, weight: float
) -> Losses:
    critic, cells = judge.critic, judge.cells
    assert isinstance(critic, TableCritic) and cells is not None
    first, *rest = (each.cell_log_prob(cells) for each in components)
    real, generated = (each.unflatten(-1, (-1, cells.conditions)) for each in (counted.shares, sum(rest, first).exp()))
    return critic.adversarial_loss(real, generated, weight)


class DCMBatch(NamedTuple):
    """One step's rows: the site's own, and the proxies' samples for each component that learns."""

    own: Rows | None
    targets: Sequence[Rows]


class DCM(Pair):
    """Components in one causal order, with the observational critic over all their columns."""

    def __init__(self, components: Sequence[Component], order: Sequence[str]) -> None:
        super().__init__()
        self.components, self.order = list(components), tuple(order)
        self.pairs = nn.ModuleList(components)
        self.critic: Critic | None = None
        self.cells: Cells | None = None
        self.given: frozenset[str] = frozenset()

    @classmethod
    def from_proxies(
        cls,
        graph: ADMG,
        variables: Variables,
        proxies: Mapping[Conditional, Generator],
        confounded: Sequence[Component],
    ) -> "DCM":
        """A component without a latent has the same inputs as its proxies, so it starts as a copy of them."""
        trained = {component.columns: component for component in confounded}
        components = []
        for nodes in graph.c_components:
            columns = component_columns(graph, nodes)
            if len(nodes) == 1:
                parents = graph.parents(nodes[0])
                copies = [map_members(proxies[conditional(graph, variables, name, parents)]) for name in columns]
                trained[columns] = Component(copies, component_columns(graph, parents), variables)
            components.append(trained[columns])
        return cls(components, graph.all_columns)

    @property
    def variables(self) -> Variables:
        return self.components[0].variables

    @property
    def generated(self) -> list[Component]:
        return [each for each in self.components if self.given.isdisjoint(each.columns)]

    @property
    def learners(self) -> list[Component]:
        """The components that have a loss of their own."""
        return [each for each in self.generated if self.objective.likelihood or each.critic is not None]

    def owner(self, name: str) -> tuple[Component, Generator]:
        return next((pair, each) for pair in self.components for each in pair.generators if each.column == name)

    def add_critics(
        self, objective: Objective, hidden: Sequence[int], shared: Collection[str], given: frozenset[str]
    ) -> None:
        """Equation 7: the observational critic judges all generators, an interventional one each shared component.

        The generators of the `given` columns stay as they are, and the site's rows stand in for their samples.
        Where no likelihood helps the critics, those of small discrete tables judge every cell instead of samples.
        """
        members = torch.broadcast_shapes(*(p.shape[:2] for p in self.parameters()))
        device = next(self.parameters()).device

        def critic(judged: Sequence[Component], conditions: Sequence[str]) -> tuple[Critic, Cells | None]:
            generators = [each for component in judged for each in component.generators]
            names = [*conditions, *(each.column for each in generators)]
            exact = not objective.likelihood and small_table(self.variables, names)
            cells = Cells(generators, conditions, self.variables) if exact else None
            width = sum(self.variables[name].width for name in names)
            return spread(TableCritic(len(cells)) if cells else Critic(width, hidden), *members).to(device), cells

        self.objective, self.given = objective, given
        self.critic, self.cells = critic(self.generated, sorted(given))
        for component in self.components:
            component.objective = objective
            if not given.isdisjoint(component.columns):
                component.requires_grad_(False)
            elif component.columns[0] in shared:
                component.critic, component.cells = critic([component], component.parents)

    def remove_critics(self) -> None:
        self.critic = self.cells = None
        for component in self.components:
            component.critic = component.cells = None

    def sample(self, fixed: Codes, rows: int) -> Features:
        return ancestral(self.components, self.order, fixed, rows)

    def losses(self, batch: DCMBatch) -> Losses:
        parts = [component_losses(self.learners, batch.targets, self.objective)]
        if self.cells is not None and batch.own is not None:
            parts.append(exact_adversarial_loss(self, self.generated, batch.own, self.objective.observational))
        elif self.critic is not None and batch.own is not None:
            real = Features(self.variables, batch.own.codes(self.variables))
            fake = self.sample({name: real.codes[name] for name in self.given}, len(batch.own))
            parts.append(
                adversarial_loss([critic_batch(self.critic, real, fake, batch.own)], self.objective.observational)
            )
        return add_losses(parts)
