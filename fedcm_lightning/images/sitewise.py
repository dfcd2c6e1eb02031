"""Any torch module, with one set of weights per site."""

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.modules.batchnorm import _BatchNorm

from fedcm_lightning.classes import resolve
from fedcm_lightning.errors import ConfigError
from fedcm_lightning.settings import Target


class SiteWise(nn.Module):
    """`(sites, n, ...)` to `(sites, n, ...)`. Its parameters lead with the site axis, along which FedAvg averages."""

    def __init__(self, module: nn.Module, sites: int) -> None:
        super().__init__()
        self.module = module
        for parameter in module.parameters():
            parameter.data = parameter.data.expand(sites, *parameter.shape).clone(memory_format=torch.contiguous_format)

    def forward(self, x: Tensor) -> Tensor:
        """In bfloat16 on a GPU that has it, which needs no loss scaling."""
        weights = {name: each.unbind() for name, each in self.module.named_parameters()}
        with torch.autocast("cuda", torch.bfloat16, enabled=x.is_cuda and torch.cuda.is_bf16_supported(False)):
            outputs = [
                functional_call(self.module, {name: each[site] for name, each in weights.items()}, (own,))
                for site, own in enumerate(x)
            ]
        return torch.stack(outputs).float()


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
    return SiteWise(module, sites)
