"""The generator/critic pairs that train a deep causal model (FeDCM, equation 7)."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fedcm_lightning.config.settings import Objective
from fedcm_lightning.models.cells import Cells
from fedcm_lightning.models.critic import Critic, CriticBatch, TableCritic, adversarial_loss
from fedcm_lightning.models.dcm import DCM, Component, ancestral
from fedcm_lightning.models.layers import concatenate, spread
from fedcm_lightning.models.pair import LIKELIHOOD, Losses, Pair, add_losses
from fedcm_lightning.models.rows import Rows
from fedcm_lightning.models.structure import small_table
from fedcm_lightning.models.variables import Features

SIMILAR_WIDTHS = 32


class DCMBatch(NamedTuple):
    """One step's rows: the site's own, and the proxies' samples for each component that learns."""

    own: Rows | None
    targets: Sequence[Rows]


class JudgedPair(Pair):
    """The components that are `judged`, and the critic of their joint distribution, if they have one."""

    def __init__(self, judged: Sequence[Component], objective: Objective) -> None:
        super().__init__()
        self.judged, self.objective = list(judged), objective
        self.critic: Critic | None = None
        self.cells: Cells | None = None  # those of a critic that is a table

    def add_critic(self, conditions: Sequence[str], hidden: Sequence[int], members: Sequence[int]) -> None:
        """Where no likelihood helps it, the critic of a small discrete table judges every cell instead of samples."""
        generators, variables = [each for own in self.judged for each in own.generators], self.judged[0].variables
        names = [*conditions, *(each.column for each in generators)]
        if not self.objective.likelihood and small_table(variables, names):
            self.cells = Cells(generators, conditions, variables)
        width = sum(variables[name].width for name in names)
        critic = TableCritic(len(self.cells)) if self.cells else Critic(width, hidden)
        self.critic = spread(critic, *members).to(generators[0].log_scale.device)

    def exact_adversarial_loss(self, counted: Rows, weight: float) -> Losses:
        critic, cells = self.critic, self.cells
        assert isinstance(critic, TableCritic) and cells is not None
        first, *rest = (each.cell_log_prob(cells) for each in self.judged)
        tables = (counted.shares, sum(rest, first).exp())
        real, generated = (each.unflatten(-1, (-1, cells.conditions)) for each in tables)
        return critic.adversarial_loss(real, generated, weight)

    def critic_batch(self, real: Features, fake: Features, batch: Rows) -> CriticBatch:
        assert self.critic is not None
        real_rows, fake_rows = (
            concatenate(each[name] for name in batch.columns if name in fake.codes) for each in (real, fake)
        )
        return CriticBatch(self.critic, real_rows, fake_rows, batch.shares)


class ComponentPair(JudgedPair):
    """The generators of a c-component S, and the interventional critic of P(S | do(Pa(S)))."""

    def __init__(self, component: Component, objective: Objective) -> None:
        super().__init__([component], objective)
        self.component = component

    def losses(self, batch: Rows) -> Losses:
        return component_losses([self], [batch], self.objective)


def component_losses(pairs: Sequence[ComponentPair], targets: Sequence[Rows], objective: Objective) -> Losses:
    """Summed over the components. Critics that read rows of a similar shape are batched together."""
    parts, alike = [], defaultdict(list)
    for pair, target in zip(pairs, targets, strict=True):
        if pair.cells is not None:
            parts.append(pair.exact_adversarial_loss(target, objective.interventional))
            continue
        each = pair.component
        real = Features(each.variables, target.codes(each.variables))
        real.outputs[each.generators[0]] = each.generators[0].by_class(real)  # it reads parents, which samples keep
        if objective.likelihood:
            parts.append({"generator": -objective.likelihood * (target.shares * each.log_prob(real)).sum(-1)})
        if pair.critic is not None:
            fake = ancestral([each], each.columns, real.only(each.parents), len(target))
            batch = pair.critic_batch(real, fake, target)
            alike[len(target), batch.real.shape[2] // SIMILAR_WIDTHS].append(batch)
    return add_losses([*parts, *(adversarial_loss(each, objective.interventional) for each in alike.values())])


class DCMPair(JudgedPair):
    """The components' pairs, and the observational critic over all their columns.

    The generators of the `given` columns stay as they are, and the site's rows stand in for their samples.
    """

    def __init__(self, dcm: DCM, objective: Objective = LIKELIHOOD, given: Collection[str] = ()) -> None:
        generated = [each for each in dcm.components if {*given}.isdisjoint(each.columns)]
        super().__init__(generated, objective)
        self.dcm, self.given = dcm, sorted(given)
        self.pairs = [ComponentPair(each, objective) for each in generated]
        self.modules_ = nn.ModuleList(self.pairs)
        for component in (each for each in dcm.components if each not in generated):
            component.requires_grad_(False)

    @property
    def learners(self) -> list[ComponentPair]:
        """The pairs that have a loss of their own."""
        return [each for each in self.pairs if self.objective.likelihood or each.critic is not None]

    def add_critics(self, hidden: Sequence[int], shared: Collection[str]) -> None:
        """The observational critic judges all generators, and an interventional one each shared component."""
        members = np.broadcast_shapes(*(p.shape[:2] for p in self.parameters()))
        self.add_critic(self.given, hidden, members)
        for pair in (each for each in self.pairs if each.component.columns[0] in shared):
            pair.add_critic(pair.component.parents, hidden, members)

    @torch.no_grad()
    def surprise(self, targets: Sequence[Rows]) -> Tensor:
        """At each site, the negative log-likelihood of some samples of the learners' c-factors."""
        variables, pairs = self.dcm.variables, zip(self.learners, targets, strict=True)
        found = (
            rows.shares * each.component.log_prob(Features(variables, rows.codes(variables))) for each, rows in pairs
        )
        return -torch.stack([each.sum(-1)[:, 0] for each in found]).sum(0)

    def losses(self, batch: DCMBatch) -> Losses:
        parts, weight = [component_losses(self.learners, batch.targets, self.objective)], self.objective.observational
        if self.cells is not None and batch.own is not None:
            parts.append(self.exact_adversarial_loss(batch.own, weight))
        elif self.critic is not None and batch.own is not None:
            real = Features(self.dcm.variables, batch.own.codes(self.dcm.variables))
            fake = ancestral(self.dcm.components, self.dcm.order, real.only(self.given), len(batch.own))
            parts.append(adversarial_loss([self.critic_batch(real, fake, batch.own)], weight))
        return add_losses(parts)
