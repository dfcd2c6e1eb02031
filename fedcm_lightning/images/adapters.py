"""A pretrained model in the encoder that the sites train. It stays frozen, and only the additions travel."""

from copy import deepcopy

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, layer_norm

from fedcm_lightning.tables import pretrained

GAIN = 0.1  # a calm start


class LowRank(nn.Module):
    """A frozen linear layer with an adapter (Hu et al., 2022)."""

    def __init__(self, frozen: nn.Linear, rank: int) -> None:
        super().__init__()
        self.frozen, self.down = frozen, nn.Linear(frozen.in_features, rank, bias=False)
        self.up = nn.Parameter(torch.zeros(rank, frozen.out_features))

    def forward(self, x: Tensor) -> Tensor:
        return self.frozen(x) + GAIN * self.down(x) @ self.up


class Pretrained(nn.Module):
    """A linear head on `model`. With a `rank`, each of the model's linear layers gets an adapter too."""

    def __init__(self, channels: int, size: int, outputs: int, model: str, rank: int = 0) -> None:
        super().__init__()
        backbone, self.stated = pretrained.loaded(model, "pixel_values")
        self.backbone = deepcopy(backbone).requires_grad_(False)
        linear = [(name, each) for name, each in self.backbone.named_modules() if isinstance(each, nn.Linear)]
        linear = [(name, each) for name, each in linear if not name.startswith("pooler")]
        if rank and not linear:
            raise ValueError(f"{model} has no linear layers to adapt, so set rank=0")
        for name, each in linear if rank else ():
            self.backbone.set_submodule(name, LowRank(each, rank))
        # Frozen weights become buffers, and the model reads its device and type off a parameter.
        self.backbone.anchor = nn.Parameter(torch.zeros(0))
        self.head = nn.Linear(pretrained.width(model), outputs)

    def forward(self, pictures: Tensor) -> Tensor:
        coloured = pictures.expand(-1, 3, -1, -1)
        resized = interpolate(coloured, pretrained.side(self.stated), mode="bilinear")
        features = pretrained.pooled(self.backbone.eval(), self.stated, resized)
        return GAIN * self.head(layer_norm(features, features.shape[1:]))
