"""The proxies: one conditional model per column, whose chain samples a c-factor (FeDCM, section 4.2)."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fedcm_lightning.models.critic import Critic, Duel, TableCritic, contest
from fedcm_lightning.models.generator import Generator
from fedcm_lightning.models.heads import NOISE_WIDTH, Categorical, Head
from fedcm_lightning.models.layers import Network, concatenate, pick_replicas, spread, view_members
from fedcm_lightning.models.pair import Losses, Pair, add_losses
from fedcm_lightning.models.pieces import in_pieces
from fedcm_lightning.models.prior import Pull, Role, pulls
from fedcm_lightning.models.structure import WIDEST_TREATMENT, Conditional, input_width, joint_cells
from fedcm_lightning.models.variables import DiscreteVariable, Variables
from fedcm_lightning.settings import Objective

LARGEST_TABLE = 1024


class Batch(NamedTuple):
    """Rows of one bank, or the cells of its table of counts."""

    inputs: Tensor  # (conditionals * sites, 1 or replicas, inputs, rows)
    codes: Tensor  # (conditionals * sites, 1 or replicas, width, rows)
    weights: Tensor  # (conditionals * sites, 1 or replicas, rows)


@dataclass(frozen=True)
class Kind:
    """What conditionals must have in common to be trained as one tensor."""

    head: Head
    width: int  # of the inputs, padded
    cells: int  # input configurations, padded, where all is discrete and counts can stand for rows; otherwise zero
    shared: bool
    replicated: bool


def table_cells(conditional: Conditional, variables: Variables) -> int:
    """The number of input configurations, or zero unless that is small and all the columns are discrete."""
    involved = [variables[name] for name in (conditional.column, *conditional.inputs)]
    levels = [variable.levels for variable in involved if isinstance(variable, DiscreteVariable)]
    cells = math.prod(levels[1:])
    return cells if len(levels) == len(involved) and cells <= LARGEST_TABLE else 0


def padded(size: int, step: int) -> int:
    """The next power of `step` from 8 on: sizes that are close then share a bank."""
    return size and 8 * step ** max(0, math.ceil(math.log(size / 8, step) - 1e-9))


class Bank(Pair):
    """The generator/critic pairs of conditionals of one kind. The site axis runs over conditionals, then sites."""

    roles: Tensor
    variances: Tensor
    rows: Tensor
    strength: Tensor

    def __init__(
        self, kind: Kind, conditionals: Sequence[Conditional], variables: Variables, hidden: Sequence[int], rows: Tensor
    ) -> None:
        """`rows`, `(conditionals, sites)`, are those that stand behind each site's copy of each conditional."""
        super().__init__()
        self.kind, self.conditionals, self.variables = kind, tuple(conditionals), variables
        self.width = max(input_width(variables, each.inputs) for each in conditionals)
        self.sites = rows.shape[1]
        self.network = spread(Network(self.width, hidden, kind.head.outputs), rows.numel(), 1)
        self.critic: Critic | None = None
        roles, variances = zip(*map(self._describe_inputs, conditionals), strict=True)
        self.register_buffer("roles", torch.stack(roles).repeat_interleave(self.sites, 0)[:, None], persistent=False)
        self.register_buffer(
            "variances", torch.stack(variances).repeat_interleave(self.sites, 0)[:, None, None], persistent=False
        )
        self.register_buffer("rows", rows.reshape(-1, 1, 1, 1).float().clamp(min=1), persistent=False)
        self.register_buffer("strength", torch.zeros_like(self.rows))
        self.share_of_rows = 1.0  # that a replica learns from
        self._pulls: Sequence[Pull] = ()
        with torch.no_grad():
            self.network.mlp.weights[0].mul_(self.roles.sum(-1).unsqueeze(2))

    def _describe_inputs(self, conditional: Conditional) -> tuple[Tensor, Tensor]:
        roles, variances = torch.zeros(self.width, len(Role)), torch.ones(self.width)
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
        return roles, variances

    def add_critic(self, objective: Objective, hidden: Sequence[int]) -> None:
        self.objective = objective
        outputs, cells = self.kind.head.width, max(table_cells(each, self.variables) for each in self.conditionals)
        critic = TableCritic(outputs * cells) if self.kind.cells else Critic(self.width + outputs, hidden)
        self.critic = spread(critic, *self.network.bias.shape[:2])

    def replicate(self, replicas: int) -> None:
        """Repeat the single replica."""
        self.network = spread(self.network, -1, replicas)
        if self.critic is not None:
            self.critic = spread(self.critic, -1, replicas)

    @torch.no_grad()
    def set_strength(self, strength: Tensor) -> None:
        """The perceptron's decay per member; infinity switches it off."""
        self.strength = strength.nan_to_num(posinf=0.0).expand(*self.network.bias.shape[:2], 1, 1).clone()
        for parameter in self.network.mlp.parameters():
            parameter.mul_(strength.isfinite())

    def keep(self, replica: Tensor) -> None:
        """Keep one replica for each conditional and site."""
        self.network = pick_replicas(self.network, replica)
        self.network.rest_if_unused()
        self.strength = self.strength.gather(1, replica.view(-1, 1, 1, 1))

    def likelihood_loss(self, batch: Batch) -> Tensor:
        def loss_of(network: Network, members: slice) -> Tensor:
            inputs, codes, weights = (each[members] for each in batch)
            return (weights * self.kind.head.loss(network(inputs), network.log_scale, codes)).sum(-1)

        return in_pieces(loss_of, self.network, batch.inputs.shape[-1])

    def losses(self, batch: Batch) -> Losses:
        if self.critic is None:
            return {"generator": self.likelihood_loss(batch)}
        if isinstance(self.critic, TableCritic):
            assert isinstance(self.kind.head, Categorical)
            return self.critic.contest(batch.codes, self.kind.head.log_probabilities(self.network(batch.inputs)).exp())
        noise = torch.rand(NOISE_WIDTH, batch.inputs.shape[-1], device=batch.inputs.device)
        drawn = self.kind.head.draw(self.network(batch.inputs), self.network.log_scale, noise)
        real, fake = concatenate([batch.inputs, batch.codes]), concatenate([batch.inputs, drawn])
        return contest([Duel(self.critic, real, fake, batch.weights)])

    def start_round(self, round_: int) -> None:
        if self.critic is None:
            self._pulls = pulls(
                self.network, self.kind.head, self.roles, self.variances, self.rows * self.share_of_rows, self.strength
            )

    @torch.no_grad()
    def regularise(self) -> None:
        for parameter, precision, source in self._pulls:
            if parameter.grad is not None:
                parameter.grad.addcmul_(precision, source)

    def generators(self) -> dict[Conditional, Generator]:
        """A view of each conditional's generator on its own, with the usual member axes."""
        return {each: self._generator(index, each) for index, each in enumerate(self.conditionals)}

    def _generator(self, index: int, conditional: Conditional) -> Generator:
        network = view_members(self.network, lambda p: p[index * self.sites : (index + 1) * self.sites])
        network.drop_padding(input_width(self.variables, conditional.inputs))
        return Generator(conditional, self.variables[conditional.column], network)


def group(
    conditionals: Sequence[Conditional], variables: Variables, shared: Collection[str], unreplicated: Collection[str]
) -> dict[Kind, list[Conditional]]:
    """Sort conditionals into banks. This reads the agreed schema and graph alone, so all sites sort alike."""
    kinds = defaultdict(list)
    for each in conditionals:
        replicated = each.column not in unreplicated
        cells = padded(table_cells(each, variables), 8) if replicated else 0
        width = padded(input_width(variables, each.inputs), 4)
        kinds[Kind(variables[each.column].head, width, cells, each.column in shared, replicated)].append(each)
    return kinds


class Proxies(Pair):
    """All the proxies of a study. Those of shared columns are averaged between rounds; the others stay at home."""

    def __init__(self, banks: Sequence[Bank], proximal: float = 0.0) -> None:
        """`proximal` is FedProx's pull toward the weights that a round began with (Li et al., 2020)."""
        super().__init__()
        self.banks, self.proximal = list(banks), proximal
        self.modules_ = nn.ModuleList(banks)
        self._anchors: list[tuple[Tensor, Tensor]] = []

    @property
    def shared_banks(self) -> list[Bank]:
        return [bank for bank in self.banks if bank.kind.shared]

    @property
    def active(self) -> list[Bank]:
        """The banks that train, and send, in this stage."""
        return [bank for bank in self.banks if bank.network.bias.requires_grad]

    def losses(self, batch: Sequence[Batch]) -> Losses:
        replicas = max(bank.network.bias.shape[1] for bank in self.banks)

        def per_site(loss: Tensor, sites: int) -> Tensor:
            return nn.functional.pad(loss.unflatten(0, (-1, sites)).sum(0), (0, replicas - loss.shape[1]))

        return add_losses(
            {name: per_site(loss, bank.sites) for name, loss in bank.losses(rows).items()}
            for bank, rows in zip(self.active, batch, strict=True)
        )

    def start_round(self, round_: int) -> None:
        for bank in self.active:
            bank.start_round(round_)
        if self.proximal:
            self._anchors = [(p, p.detach().clone()) for bank in self.shared_banks for p in bank.network.parameters()]

    @torch.no_grad()
    def regularise(self) -> None:
        for bank in self.active:
            bank.regularise()
        for parameter, anchor in self._anchors:
            if parameter.grad is not None:
                parameter.grad.add_(parameter - anchor, alpha=self.proximal)

    def generators(self) -> dict[Conditional, Generator]:
        return {conditional: each for bank in self.banks for conditional, each in bank.generators().items()}
