"""Any torch module, with one set of weights per site."""

from copy import deepcopy
from typing import Self

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap
from torch.nn.modules.batchnorm import _BatchNorm

from fedcm_lightning.config.classes import resolve
from fedcm_lightning.config.settings import Target
from fedcm_lightning.errors import ConfigError


class SiteWise(nn.Module):
    """`(sites, n, ...)` to `(sites, n, ...)`. Its parameters lead with the site axis, along which FedAvg averages."""

    def __init__(self, module: nn.Module, sites: int, batched: bool = True) -> None:
        """Unless it is `batched`, the module is called once for each site."""
        super().__init__()
        self.module, self.batched = module, batched
        for part in module.modules():  # what is frozen is held once, and isn't sent
            for name, frozen in [each for each in part.named_parameters(recurse=False) if not each[1].requires_grad]:
                delattr(part, name)
                part.register_buffer(name, frozen.data)
        for parameter in module.parameters():
            parameter.data = parameter.data.expand(sites, *parameter.shape).clone(memory_format=torch.contiguous_format)

    def train(self, mode: bool = True) -> Self:
        """A frozen batch norm keeps its statistics."""
        super().train(mode)
        _rest_norms(self)
        return self

    def forward(self, x: Tensor) -> Tensor:
        """The sites' convolutions run as one, in groups."""
        names, weights = [name for name, _ in self.module.named_parameters()], [*self.module.parameters()]

        def one(rows: Tensor, *own: Tensor) -> Tensor:
            return functional_call(self.module, dict(zip(names, own, strict=True)), (rows,))

        if self.batched and len(x) > 1:
            return vmap(one, randomness="different")(x, *weights).float()
        return torch.stack([one(*own) for own in zip(x, *weights, strict=True)]).float()


def _rest_norms(module: nn.Module) -> None:
    for each in module.modules():
        if isinstance(each, _BatchNorm):
            each.eval()


def build(
    key: str, network: Target, sites: int, takes: tuple[int, ...], gives: tuple[int, ...], **sizes: int
) -> SiteWise:
    """The module that the setting `key` names, checked on a blank batch. Only a torch module's class is ever called."""
    options, target, kind = network.arguments, network.target, resolve(key, network.target, nn.Module)
    try:
        module = kind(**sizes, **{name: each for name, each in options.items() if each is not None})
        _rest_norms(module)
        found = tuple(module(torch.zeros(2, *takes)).shape[1:])
    except (AttributeError, TypeError, ValueError, RuntimeError) as error:
        raise ConfigError(
            f"{key} can't use {target}: {error}. It must take {', '.join(sizes)} as arguments."
        ) from error
    if found != gives:
        raise ConfigError(f"{key}: {target} must turn each input of shape {takes} into {gives}, not {found}.")
    norms = (each for each in module.modules() if isinstance(each, _BatchNorm))
    if any(not (each.affine and each.track_running_stats) or each.weight.requires_grad for each in norms):
        raise ConfigError(
            f"{key}: {target} has a batch norm that learns, whose statistics would mix the sites. Freeze it with "
            "requires_grad_(False), or use a GroupNorm."
        )
    return SiteWise(module, sites, _can_be_batched(module, takes))


def _can_be_batched(module: nn.Module, takes: tuple[int, ...]) -> bool:
    """A module that branches on its input's values, say, can't run under `vmap`, and is still allowed."""
    try:
        with torch.random.fork_rng(devices=[]):
            SiteWise(deepcopy(module), 2)(torch.zeros(2, 2, *takes))
    except RuntimeError:
        return False
    return True
