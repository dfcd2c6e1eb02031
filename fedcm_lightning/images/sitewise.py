"""Any torch module, with one set of weights per site."""

from copy import deepcopy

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
        for parameter in module.parameters():
            parameter.data = parameter.data.expand(sites, *parameter.shape).clone(memory_format=torch.contiguous_format)

    def forward(self, x: Tensor) -> Tensor:
        """The sites' convolutions run as one, in groups; in bfloat16 on a GPU that has it."""
        names, weights = [name for name, _ in self.module.named_parameters()], [*self.module.parameters()]

        def one(rows: Tensor, *own: Tensor) -> Tensor:
            return functional_call(self.module, dict(zip(names, own, strict=True)), (rows,))

        with torch.autocast("cuda", torch.bfloat16, enabled=x.is_cuda and torch.cuda.is_bf16_supported(False)):
            if self.batched and len(x) > 1:
                return vmap(one, randomness="different")(x, *weights).float()
            return torch.stack([one(*own) for own in zip(x, *weights, strict=True)]).float()


def build(
    key: str, network: Target, sites: int, takes: tuple[int, ...], gives: tuple[int, ...], **sizes: int
) -> SiteWise:
    """The module that the setting `key` names, checked on a blank batch. Only a torch module's class is ever called."""
    options, target, kind = network.arguments, network.target, resolve(key, network.target, nn.Module)
    try:
        module = kind(**sizes, **{name: each for name, each in options.items() if each is not None})
        found = tuple(module(torch.zeros(2, *takes)).shape[1:])
    except (AttributeError, TypeError, ValueError, RuntimeError) as error:
        raise ConfigError(
            f"{key} can't use {target}: {error}. It must take {', '.join(sizes)} as arguments."
        ) from error
    if found != gives:
        raise ConfigError(f"{key}: {target} must turn each input of shape {takes} into {gives}, not {found}.")
    if any(isinstance(each, _BatchNorm) for each in module.modules()):
        raise ConfigError(f"{key}: {target} has a batch norm, whose statistics would mix the sites. Use a GroupNorm.")
    return SiteWise(module, sites, _can_be_batched(module, takes))


def _can_be_batched(module: nn.Module, takes: tuple[int, ...]) -> bool:
    """A module that branches on its input's values, say, can't run under `vmap`, and is still allowed."""
    try:
        with torch.random.fork_rng(devices=[]):
            SiteWise(deepcopy(module), 2)(torch.zeros(2, 2, *takes))
    except RuntimeError:
        return False
    return True
