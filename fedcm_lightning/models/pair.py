"""What every generator/critic pair has in common: one training step, with or without Lightning's trainer."""

import math
from collections.abc import Callable, Container, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from lightning import LightningModule
from torch import Tensor, nn
from torch.optim import Adam, Optimizer

from fedcm_lightning.config.settings import Objective
from fedcm_lightning.config.trainer import Hardware
from fedcm_lightning.errors import ConfigError
from fedcm_lightning.models.critic import Critic

if TYPE_CHECKING:
    from fedcm_lightning.federation.strategy import Strategy

Losses = dict[str, Tensor]

COOLING = 20  # rounds after a plateau: weights that stopped at a high learning rate would keep its noise
LOSS_SCALE = 256.0  # in float16, where small gradients would vanish
LIKELIHOOD = Objective(name="likelihood", likelihood=1.0, observational=0.0, interventional=0.0)


@dataclass(frozen=True)
class Schedule:
    """`rounds` of `steps` each, over which the learning rates fall to zero along a cosine."""

    rounds: int
    steps: int
    lr: float
    critic_lr: float = 0.0
    factors: tuple[float, ...] = ()  # of the rates in each round, in the place of the cosine
    plateau: int | None = None  # the round from which the fall is hurried, since the fit no longer improves

    @property
    def end(self) -> int:
        return self.rounds if self.plateau is None else min(self.rounds, self.plateau + COOLING)

    def hurried(self, most: int) -> "Schedule":
        """Over at most so many rounds. Unless they are stated, the rates then first rise.

        Full rates from the first step throw a mixture's spreads further than a few rounds can bring them back.
        """
        rounds = min(most, self.rounds)
        factors = (self.factors[each * self.rounds // rounds] for each in range(rounds) if self.factors)
        shares = ((each + 0.5) / rounds for each in range(rounds) if rounds < self.rounds)
        peaked = (min(each / 0.35, 1.0, (1 - each) / 0.55) for each in shares)
        return replace(self, rounds=rounds, factors=tuple(factors) or tuple(peaked))

    def decay(self, round_: int) -> float:
        progress = round_ / self.rounds
        if self.plateau is not None and round_ > self.plateau:
            reached = self.plateau / self.rounds
            progress = reached + (1 - reached) * (round_ - self.plateau) / (self.end - self.plateau)
        if self.factors:
            return self.factors[min(self.rounds - 1, round(progress * self.rounds))]
        return 0.5 * (1 + math.cos(math.pi * progress))


class Round:
    """To Lightning, a round is an epoch with this single batch."""

    def __init__(self, number: int, batches: Iterable[Any]) -> None:
        self.number, self.batches = number, batches


class Pair(LightningModule):
    """Generators and the critics that judge them."""

    objective = LIKELIHOOD
    schedule: Schedule
    sites: int  # of a pair that is averaged
    hardware = Hardware.plain()  # its precision, clipping and accumulation
    member_axes = 2  # that its parameters lead with: the sites, and the copies
    optimizer: Callable[[list[nn.Parameter], float], Optimizer] | None = None  # the generators', if it isn't Adam
    strategy: "Strategy | None" = None
    validate: Callable[[int], Tensor] | None = None  # each site's loss on rows that the pair doesn't learn from

    def __init__(self) -> None:
        super().__init__()
        self.automatic_optimization = False

    def losses(self, batch: Any) -> Losses:
        """Per member: what the generators minimise under "generator", and what the critics do under "critic"."""
        raise NotImplementedError

    def start_round(self, round_: int) -> None:
        """Prepare whatever stays fixed during a round."""

    def regularise(self) -> None:
        """Add the penalties' gradients to those of the generators' loss."""

    def critic_parameters(self) -> list[nn.Parameter]:
        return [p for module in self.modules() if isinstance(module, Critic) for p in module.parameters()]

    def generator_parameters(self) -> list[nn.Parameter]:
        critics = set(self.critic_parameters())
        return [p for p in self.parameters() if p not in critics and p.requires_grad]

    def shared_tensors(self) -> dict[str, Tensor]:
        """What the sites average, if this pair is shared."""
        return {name: each for name, each in self.named_parameters() if each.requires_grad}

    def configure_optimizers(self) -> list[Optimizer]:
        """The generators' optimiser, then any critics'. Adam works cell by cell, so members stay apart."""
        fused = next(self.parameters()).device.type in ("cpu", "cuda")
        betas = (0.9 if self.objective.likelihood else 0.5, 0.99)
        build = self.optimizer or partial(Adam, betas=betas, fused=fused)
        optimizers: list[Optimizer] = [build(self.generator_parameters(), self.schedule.lr)]
        if critics := self.critic_parameters():
            optimizers.append(Adam(critics, self.schedule.critic_lr, (0.5, 0.99), fused=fused))
        return [*map(_with_moments, optimizers)] if self.strategy else optimizers

    def local_update(self, batches: Iterable[Any], optimizers: Sequence[Optimizer], round_: int) -> Losses:
        """One round of steps on a site's own batches, or on many sites' at once. Returns each site's mean losses."""
        self.start_round(round_)
        if self.strategy:
            self.strategy.start_round()
        self.set_rates(optimizers, round_)
        held_out = {"held_out": self.validate(round_)} if self.validate else {}
        steps, optimizers, every = list[Losses](), self.moving(optimizers), self.hardware.accumulate_grad_batches or 1
        for batch in batches:
            steps.append(self._add_gradients(batch, optimizers, afresh=not len(steps) % every))
            if not len(steps) % every:
                self._step(optimizers, every)
        if len(steps) % every:
            self._step(optimizers, len(steps) % every)
        return {name: torch.stack([losses[name] for losses in steps]).mean(0) for name in steps[0]} | held_out

    def set_rates(self, optimizers: Sequence[Optimizer], round_: int) -> None:
        for optimizer, lr in zip(optimizers, (self.schedule.lr, self.schedule.critic_lr), strict=False):
            optimizer.param_groups[0]["lr"] = lr * self.schedule.decay(round_)

    def moving(self, optimizers: Sequence[Optimizer]) -> Sequence[Optimizer]:
        """Those that step in this round."""
        return optimizers

    def clipped_together(self) -> Sequence[nn.Module]:
        """The parts whose gradients have one norm for each member."""
        return [self]

    def _add_gradients(self, batch: Any, optimizers: Sequence[Optimizer], afresh: bool) -> Losses:
        """Those of generators and critics, from one forward pass."""
        with self._autocast(True):
            losses = self.losses(batch)
        for name, optimizer in zip(("generator", "critic"), optimizers, strict=False):
            if afresh:
                self._tell("on_before_zero_grad", optimizer)
                optimizer.zero_grad()
            self._tell("on_before_backward", loss := losses[name].sum())
            (loss * LOSS_SCALE if self._is_scaled else loss).backward(inputs=optimizer.param_groups[0]["params"])
            self._tell("on_after_backward")
        return {name: loss.detach()[:, 0] for name, loss in losses.items()}

    def _step(self, optimizers: Sequence[Optimizer], batches: int) -> None:
        if batches > 1 or self._is_scaled:  # a cell that overflowed sits this step out
            for gradient in (each for own in optimizers for each in _gradients(own)):
                gradient.div_(batches * LOSS_SCALE**self._is_scaled)
                if self._is_scaled:
                    gradient.nan_to_num_(0.0, 0.0, 0.0)
        self.regularise()
        if self.strategy:
            self.strategy.regularise()
        for optimizer in optimizers:
            self._tell("on_before_optimizer_step", optimizer)
            for part in self.clipped_together() if self.hardware.gradient_clip_val else ():
                clip(_gradients(optimizer, {*part.parameters()}), self.hardware, self.member_axes)
            optimizer.step()

    @property
    def _is_scaled(self) -> bool:
        return self.hardware.precision == "16-mixed"

    def training_step(self, batch: Round) -> Losses:
        if not batch.number:
            self._require_own(self.trainer.optimizers)
        with self._autocast(False):  # Lightning's would reach the priors and the imputation too
            return self.local_update(batch.batches, self.trainer.optimizers, batch.number)

    def _require_own(self, optimizers: Sequence[Optimizer]) -> None:
        given, critics = [{*each.param_groups[0]["params"]} for each in optimizers], {*self.critic_parameters()}
        is_apart = given and given[0].isdisjoint(critics) and all(each.requires_grad for each in given[0])
        if not is_apart or given[1:] != [critics] * bool(critics):
            raise ConfigError(
                "configure_optimizers must return an optimiser of self.pair.generator_parameters(), and then one of "
                "self.pair.critic_parameters() if there are any. For another kind of optimiser, set optimizer._target_."
            )

    def _tell(self, hook: str, *arguments: object) -> None:
        """The callbacks' hooks within a step. Lightning sees only whole rounds, and so can't call them."""
        if trainer := self._trainer:
            for callback in trainer.callbacks:  # type: ignore[attr-defined]
                getattr(callback, hook)(trainer, trainer.lightning_module, *arguments)
            getattr(trainer.lightning_module, hook)(*arguments)

    def _autocast(self, enabled: bool) -> AbstractContextManager[object]:
        if self.hardware.precision == "32-true":
            return nullcontext()
        kind = torch.float16 if self._is_scaled else torch.bfloat16
        return torch.autocast(next(self.parameters()).device.type, kind, enabled)


def _gradients(optimizer: Optimizer, among: Container[Tensor] | None = None) -> list[Tensor]:
    own = (each for each in optimizer.param_groups[0]["params"] if among is None or each in among)
    return [each.grad for each in own if each.grad is not None and each.numel()]


def clip(gradients: Sequence[Tensor], hardware: Hardware, member_axes: int) -> None:
    """As Lightning does, but for each member apart. One norm over all would let a site's rows shape another's step."""
    limit, alike = hardware.gradient_clip_val or math.inf, dict[torch.Size, list[Tensor]]()
    for each in gradients:
        if hardware.gradient_clip_algorithm == "value":
            each.clamp_(-limit, limit)
        else:
            alike.setdefault(each.shape[:member_axes], []).append(each)
    for members, own in alike.items():
        norms = torch.cat([each.reshape(*members, -1) for each in own], -1).norm(dim=-1)
        factors = (limit / (norms + 1e-6)).clamp(max=1)
        for each in own:
            each.mul_(factors.view(*members, *[1] * (each.dim() - len(members))))


def _with_moments(optimizer: Optimizer) -> Optimizer:
    """A step that moves nothing makes the optimiser's moments, so that every update has one layout."""
    (group,) = optimizer.param_groups
    lr, group["lr"] = group["lr"], 0.0
    for parameter in group["params"]:
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    for state in optimizer.state.values():
        state["step"] = 0 * state.get("step", 0)
    group["lr"] = lr
    return optimizer


def add_losses(parts: Iterable[Losses]) -> Losses:
    total: Losses = {}
    for part in parts:
        for name, loss in part.items():
            total[name] = total[name] + loss if name in total else loss
    return total
