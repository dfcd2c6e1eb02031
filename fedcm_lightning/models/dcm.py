"""The deep causal model (FeDCM, definition 3.4), with one module of generators per c-component.

`dcm_pairs` trains them. A trained model needs neither critics nor Lightning.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from fedcm_lightning.graph import ADMG
from fedcm_lightning.models.cells import Cells
from fedcm_lightning.models.generator import Generator
from fedcm_lightning.models.heads import LOGIT_GAIN, NOISE_WIDTH, choose
from fedcm_lightning.models.latents import Factor, Scope, class_count, marginalise
from fedcm_lightning.models.layers import concatenate, map_members, zeros
from fedcm_lightning.models.mechanisms.default import WideAndDeep
from fedcm_lightning.models.structure import (
    Conditional,
    component_columns,
    conditional,
    input_parts,
    input_width,
    outside_parents,
)
from fedcm_lightning.models.variables import Codes, Features, Variables

Classes = dict[int, Tensor]


class Component(nn.Module):
    """The generators of a c-component S and its latents: a model of P(S | do(Pa(S)))."""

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


def ancestral(components: Sequence[Component], order: Sequence[str], features: Features, rows: int) -> Features:
    """Sample the columns of `order` that `features` lacks, each after its parents (FeDCM, definition 3.6)."""
    owners = {each.column: (component, each) for component in components for each in component.generators}
    device = next(components[0].parameters()).device
    uniform = {latent: torch.rand(rows, device=device) for component in components for latent in component.latents}
    classes: Classes = {}
    for name in order:
        noise = torch.rand(NOISE_WIDTH, rows, device=device)  # drawn even if unused: interventions share their noise
        if name not in features.codes:
            component, generator = owners[name]
            for latent in set(generator.scope) - classes.keys():
                classes[latent] = component.draw_class(latent, features, uniform[latent])
            features.codes[name] = generator.draw(features, noise, component.joint_class(generator.scope, classes))
    return features


class DCM(nn.Module):
    """Components in one causal order."""

    def __init__(self, components: Sequence[Component], order: Sequence[str]) -> None:
        super().__init__()
        self.components, self.order = list(components), tuple(order)
        self.pairs = nn.ModuleList(components)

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

    def owner(self, name: str) -> tuple[Component, Generator]:
        return next((pair, each) for pair in self.components for each in pair.generators if each.column == name)

    def sample(self, fixed: Codes, rows: int) -> Features:
        return ancestral(self.components, self.order, Features(self.variables, dict(fixed)), rows)
