"""The user's own optimiser and scheduler for the proxies."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import SGD, Optimizer
from torch.optim.lr_scheduler import LRScheduler

from fedcm_lightning.config.classes import resolve
from fedcm_lightning.config.settings import Settings, Target
from fedcm_lightning.errors import ConfigError
from fedcm_lightning.models.pair import Schedule

_FAULTS = (TypeError, ValueError, RuntimeError, KeyError)


def proxy_optimizer(stated: Target) -> Callable[[list[nn.Parameter], float], Optimizer] | None:
    """None stands for our Adam. An `lr` is the schedule's business."""
    arguments = {key: tuple(each) if isinstance(each, list) else each for key, each in stated.arguments.items()}
    arguments.pop("lr", None)
    if stated.target is None and not arguments:
        return None
    kind: Any = resolve("optimizer", stated.target or "torch.optim.Adam", Optimizer)

    def build(parameters: list[nn.Parameter], lr: float) -> Optimizer:
        return kind(parameters, lr=lr, **arguments)

    try:
        if not torch.equal(*(_first_sites_steps(build, other) for other in (1.0, 50.0))):
            raise ValueError("its step depends on a whole tensor, in which the sites lie side by side")
    except _FAULTS as error:
        raise ConfigError(f"optimizer can't use {kind.__name__}: {error}.") from error
    return build


def _first_sites_steps(build: Callable[[list[nn.Parameter], float], Optimizer], other: float) -> torch.Tensor:
    sizes = torch.tensor([1.0, other]).view(2, 1, 1, 1)
    weight = nn.Parameter(sizes * torch.ones(2, 1, 2, 2))
    optimizer = build([weight], 0.1)
    for _ in range(3):
        weight.grad = sizes * torch.arange(4.0).view(2, 2)
        optimizer.step()
    return weight.detach()[0]


def proxy_schedule(settings: Settings, rounds: int) -> Schedule:
    """A scheduler is run through once, so that any site can join at any round."""
    stated, lr = settings.scheduler, settings.optimizer.arguments.get("lr", settings.federation.lr)
    if not isinstance(lr, int | float) or not lr > 0:
        raise ConfigError(f"optimizer.lr={lr!r} can't be used: it must be a number above 0.")
    factors = []
    if stated.target or stated.arguments:
        kind, optimizer = resolve("scheduler", stated.target, LRScheduler), SGD([nn.Parameter(torch.zeros(()))], lr)
        try:
            with warnings.catch_warnings(action="ignore"):  # that the optimiser never stepped
                scheduler = kind(optimizer, **stated.arguments)
                for round_ in range(rounds):
                    if round_:
                        scheduler.step()
                    factors.append(optimizer.param_groups[0]["lr"] / lr)
        except _FAULTS as error:
            raise ConfigError(
                f"scheduler can't use {stated.target}: {error}. It is stepped once a round, without a metric."
            ) from error
    return Schedule(rounds, settings.federation.local_steps, lr, settings.critics.lr, tuple(factors))
