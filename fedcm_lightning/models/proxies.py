"""The proxies: one conditional model per column, whose chain samples a c-factor (FeDCM, section 4.2)."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call

from fedcm_lightning.config.settings import Objective
from fedcm_lightning.models.critic import Critic, CriticBatch, TableCritic, adversarial_loss
from fedcm_lightning.models.generator import Generator
from fedcm_lightning.models.heads import NOISE_WIDTH, Categorical, Head
from fedcm_lightning.models.layers import (
    Evidence,
    Network,
    Penalty,
    concatenate,
    map_members,
    pick_copies,
    spread,
    view_members,
    zeros,
)
from fedcm_lightning.models.lookups import Lookups
from fedcm_lightning.models.mechanism import Mechanism
from fedcm_lightning.models.pair import Losses, Pair, add_losses
from fedcm_lightning.models.pieces import in_pieces
from fedcm_lightning.models.prior import VAGUE, Role, on_site_terms
from fedcm_lightning.models.rows import in_order
from fedcm_lightning.models.structure import WIDEST_TREATMENT, Conditional, bent, input_width, joint_cells, small_table
from fedcm_lightning.models.variables import Variables

STRONGEST = 2.0  # decay, for a network that has nothing to switch off


class Batch(NamedTuple):
    """Rows of one stack, or the cells of its table of counts."""

    inputs: Tensor | Lookups  # (conditionals * sites, 1 or copies, inputs, rows)
    codes: Tensor  # (conditionals * sites, 1 or copies, width, rows)
    weights: Tensor  # (conditionals * sites, 1 or copies, rows)

    @property
    def dense(self) -> Tensor:
        """The inputs, where nothing is looked up: before critics, and under differential privacy."""
        assert isinstance(self.inputs, Tensor)
        return self.inputs

    def of(self, members: slice) -> "Batch":
        return Batch(self.inputs[members], self.codes[members], self.weights[members])


class GroupedBatch(NamedTuple):
    """A batch for each group of sites, no longer than that group needs."""

    groups: Sequence[Sequence[int]]
    parts: Sequence[Batch]


@dataclass(frozen=True)
class Signature:
    """What conditionals must have in common to be trained as one tensor."""

    mechanism: Mechanism
    head: Head
    width: int  # of the inputs, padded
    cells: int  # input configurations, padded, where all is discrete and counts can stand for rows; otherwise zero
    shared: bool
    replicated: bool
    site_terms: bool


def table_cells(conditional: Conditional, variables: Variables) -> int:
    """The number of input configurations, or zero unless that is small and all the columns are discrete."""
    return small_table(variables, conditional.inputs) if variables[conditional.column].levels else 0


def padded(size: int, step: int) -> int:
    """The next power of `step` from 8 on: sizes that are close then share a stack."""
    return size and 8 * step ** max(0, math.ceil(math.log(size / 8, step) - 1e-9))


class ProxyStack(Pair):
    """The generator/critic pairs of conditionals of one kind. The site axis runs over conditionals, then sites."""

    roles: Tensor
    variances: Tensor
    rows: Tensor
    own_rows: Tensor
    rarity: Tensor
    strength: Tensor

    def __init__(
        self, signature: Signature, conditionals: Sequence[Conditional], variables: Variables, rows: Tensor, own: Tensor
    ) -> None:
        """`rows`, `(conditionals, sites)`, stand behind each site's copy of each conditional; `own` are the site's."""
        super().__init__()
        self.signature, self.conditionals, self.variables = signature, tuple(conditionals), variables
        self.width = max(input_width(variables, each.inputs) for each in conditionals)
        self.sites = rows.shape[1]
        self.curves = max(len(bent(variables, each.inputs)) for each in conditionals) * signature.replicated
        network = signature.mechanism.network(self.width, signature.head.outputs)
        network.add_curves(self.curves, signature.head.leads)
        if signature.site_terms:
            network.site_term = zeros(signature.head.outputs, 1)
        self.network = spread(network, rows.numel(), 1)
        biases = torch.tensor([variables[each.column].first_bias for each in conditionals], dtype=torch.float32)
        self.network.bias.data += biases.repeat_interleave(self.sites, 0).view_as(self.network.bias)
        self.critic: Critic | None = None
        roles, variances = zip(*map(self._describe_inputs, conditionals), strict=True)
        self.register_buffer("roles", torch.stack(roles).repeat_interleave(self.sites, 0)[:, None], persistent=False)
        self.register_buffer(
            "variances", torch.stack(variances).repeat_interleave(self.sites, 0)[:, None, None], persistent=False
        )
        self.register_buffer("rows", rows.reshape(-1, 1, 1, 1).float().clamp(min=1), persistent=False)
        self.register_buffer("own_rows", own.repeat(len(rows)).view_as(self.rows).float(), persistent=False)
        rarity = torch.tensor([variables[each.column].rarity for each in conditionals])
        self.register_buffer("rarity", rarity.repeat_interleave(self.sites).view_as(self.rows), persistent=False)
        self.register_buffer("strength", torch.zeros_like(self.rows))
        self.share_of_rows = 1.0  # that a copy learns from
        self._penalties: list[Penalty] = []
        self.network.ignore_padding(self.roles.sum(-1).unsqueeze(2))

    def _describe_inputs(self, conditional: Conditional) -> tuple[Tensor, Tensor]:
        roles, variances = np.zeros((self.width, len(Role)), np.float32), np.ones(self.width, np.float32)
        start = 0
        for variable in (self.variables[name] for name in conditional.inputs):
            dense, end = start + variable.dense_width, start + variable.width
            roles[start:dense, Role.DENSE if start else Role.FIRST] = 1
            roles[dense:end, Role.ONE_HOT if start or end > WIDEST_TREATMENT else Role.CELL] = 1
            variances[dense:end] = 1 / max(1, end - dense)
            start = end
        if cells := joint_cells(self.variables, conditional.inputs):
            roles[start : start + cells, Role.CELL] = 1
            variances[start : start + cells] = 1 / cells
        return torch.from_numpy(roles), torch.from_numpy(variances)

    def add_critic(self, objective: Objective, hidden: Sequence[int]) -> None:
        self.objective = objective
        outputs, cells = self.signature.head.width, max(table_cells(each, self.variables) for each in self.conditionals)
        critic = TableCritic(outputs * cells) if self.signature.cells else Critic(self.width + outputs, hidden)
        self.critic = spread(critic, *self.network.bias.shape[:2])

    @torch.no_grad()
    def start_at(self, index: int, sites: range, bias: Sequence[float], variance: float) -> None:
        """Set the bias and the residual spread of one conditional at some sites."""
        members = slice(index * self.sites + sites.start, index * self.sites + sites.stop)
        self.network.bias[members] = torch.tensor(bias)[:, None]
        self.network.log_scale[members] = math.log(variance) / 2

    def replicate(self, copies: int) -> None:
        """Repeat the single copy."""
        self.network = spread(self.network, -1, copies)
        if self.critic is not None:
            self.critic = spread(self.critic, -1, copies)

    @torch.no_grad()
    def set_strength(self, strength: Tensor) -> None:
        """The weight decay per member; infinity switches off what the network can spare."""
        self.strength = strength.nan_to_num(posinf=STRONGEST).expand(*self.network.bias.shape[:2], 1, 1).clone()
        self.network.keep_flexible(strength.isfinite())

    def keep(self, copy: Tensor) -> None:
        """Keep one copy for each conditional and site."""
        self.network = pick_copies(self.network, copy)
        self.network.rest_if_unused()
        self.strength = self.strength.gather(1, copy.view(-1, 1, 1, 1))

    def among(self, chosen: Sequence[int]) -> "ProxyStack":
        """A stack of some of the conditionals, as they stand."""

        def own(tensor: Tensor) -> Tensor:
            return tensor.unflatten(0, (-1, self.sites))[list(chosen)].flatten(0, 1)

        rows, conditionals = own(self.rows).view(-1, self.sites), [self.conditionals[index] for index in chosen]
        part = ProxyStack(self.signature, conditionals, self.variables, rows, self.own_rows.flatten()[: self.sites])
        network = view_members(self.network, own)
        network.drop_padding(part.width, part.curves)
        part.network, part.strength = map_members(network), own(self.strength)
        part.network.rest_if_unused()
        return part.to(rows.device)

    def likelihood_loss(self, batch: Batch) -> Tensor:
        def loss_of(network: Network, members: slice | None) -> Tensor:
            inputs, codes, weights = batch if members is None else batch.of(members)
            return (weights * self.signature.head.loss(network(inputs), network.log_scale, codes)).sum(-1)

        return in_pieces(loss_of, self.network, batch.weights.shape[-1])

    def losses(self, batch: Batch | GroupedBatch) -> Losses:
        if isinstance(batch, Batch):
            return self.forward(batch)
        members = [
            [start + site for start in range(0, len(self.rows), self.sites) for site in each] for each in batch.groups
        ]
        parts = []
        for own, part in zip(members, batch.parts, strict=True):
            index = torch.tensor(own, device=self.rows.device)
            weights = {name: each.index_select(0, index) for name, each in self.named_parameters()}
            parts.append(functional_call(self, weights, (part,)))
        return {name: in_order([each[name] for each in parts], members) for name in parts[0]}

    def forward(self, batch: Batch) -> Losses:
        if self.critic is None:
            return {"generator": self.likelihood_loss(batch)}
        if isinstance(self.critic, TableCritic):
            assert isinstance(self.signature.head, Categorical)
            return self.critic.adversarial_loss(
                batch.codes, self.signature.head.log_probabilities(self.network(batch.dense)).exp()
            )
        noise = torch.rand(NOISE_WIDTH, batch.dense.shape[-1], device=batch.dense.device)
        drawn = self.signature.head.draw(self.network(batch.dense), self.network.log_scale, noise)
        inputs = batch.dense[:, :, : self.width]
        real, fake = concatenate([inputs, batch.codes]), concatenate([inputs, drawn])
        return adversarial_loss([CriticBatch(self.critic, real, fake, batch.weights)])

    @torch.no_grad()
    def start_round(self, round_: int) -> None:
        if self.critic is None:
            network, rows = self.network, self.rows * self.share_of_rows
            own = network.penalties(self.signature.head, Evidence(self.roles, self.variances, rows, self.strength))
            self._penalties = [Penalty(network.bias, VAGUE / rows, network.bias), *own]
            if network.site_term is not None:
                information = self.signature.head.information(network.log_scale) * self.rarity
                self._penalties.append(
                    on_site_terms(network.site_term, self.signature.head, information, self.own_rows)
                )

    def shared_tensors(self) -> dict[str, Tensor]:
        return {name: each for name, each in super().shared_tensors().items() if each is not self.network.site_term}

    @torch.no_grad()
    def regularise(self) -> None:
        for parameter, precision, source in self._penalties:
            if parameter.grad is not None:
                parameter.grad.addcmul_(precision, source)

    def generators(self) -> dict[Conditional, Generator]:
        """A view of each conditional's generator on its own, with the usual member axes."""
        return {each: self._generator(index, each) for index, each in enumerate(self.conditionals)}

    def _generator(self, index: int, conditional: Conditional) -> Generator:
        network = view_members(self.network, lambda p: p[index * self.sites : (index + 1) * self.sites])
        network.drop_padding(
            input_width(self.variables, conditional.inputs), len(bent(self.variables, conditional.inputs))
        )
        return Generator(conditional, self.variables[conditional.column], network)


def group(
    conditionals: Sequence[Conditional],
    variables: Variables,
    shared: Collection[str],
    unreplicated: Collection[str],
    with_site_terms: Collection[Conditional],
) -> dict[Signature, list[Conditional]]:
    """Sort conditionals into stacks. This reads the agreed schema and graph alone, so all sites sort alike."""
    kinds = defaultdict(list)
    for each in conditionals:
        replicated = each.column not in unreplicated
        cells = padded(table_cells(each, variables), 8) if replicated else 0
        variable, width = variables[each.column], input_width(variables, each.inputs)
        width = padded(width, 4 if replicated else 16) if variable.mechanism.pads else width
        roles = each.column in shared, replicated, each in with_site_terms
        kinds[Signature(variable.mechanism, variable.head, width, cells, *roles)].append(each)
    return kinds


class Proxies(Pair):
    """All the proxies of a study. Those of shared columns are averaged between rounds; the others stay at home."""

    def __init__(self, stacks: Sequence[ProxyStack]) -> None:
        super().__init__()
        self.hold(stacks)

    def hold(self, stacks: Sequence[ProxyStack]) -> None:
        self.stacks = list(stacks)
        self.modules_ = nn.ModuleList(stacks)

    @property
    def shared_stacks(self) -> list[ProxyStack]:
        return [stack for stack in self.stacks if stack.signature.shared]

    @property
    def active(self) -> list[ProxyStack]:
        """The stacks that train, and send, in this stage."""
        return [stack for stack in self.stacks if stack.network.bias.requires_grad]

    def losses(self, batch: Sequence[Batch | GroupedBatch]) -> Losses:
        active = self.active
        copies = max(stack.network.bias.shape[1] for stack in active)

        def per_site(loss: Tensor, stack: ProxyStack) -> Tensor:
            loss = loss.unflatten(0, (-1, stack.sites)).sum(0) if stack.conditionals[1:] else loss
            return loss if loss.shape[1] == copies else nn.functional.pad(loss, (0, copies - loss.shape[1]))

        return add_losses(
            {name: per_site(loss, stack) for name, loss in stack.losses(rows).items()}
            for stack, rows in zip(active, batch, strict=True)
        )

    def clipped_together(self) -> Sequence[nn.Module]:
        """Each proxy by itself, so that one that stays at home leaves no trace in a shared one."""
        return self.active

    def start_round(self, round_: int) -> None:
        for stack in self.active:
            stack.start_round(round_)

    @torch.no_grad()
    def regularise(self) -> None:
        for stack in self.active:
            stack.regularise()

    def generators(self) -> dict[Conditional, Generator]:
        return {conditional: each for stack in self.stacks for conditional, each in stack.generators().items()}
