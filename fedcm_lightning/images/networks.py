"""The default architectures. They are plain modules, which know nothing of sites; `conf/images` names them."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn

OUTPUT_GAIN = 0.3  # a calm start
FINEST, COARSEST = 8, 4  # cells a side of the map that is pooled, and of the one that is flattened
WIDEST = 8  # times the width


def halvings(size: int, cells: int) -> int:
    return max(1, math.ceil(math.log2(size / cells)))


def widths(width: int, layers: int) -> list[int]:
    return [width * min(2**layer, WIDEST) for layer in range(layers)]


def channels_last(maps: Tensor) -> Tensor:
    """The layout in which convolutions are fastest. `torch.vmap` doesn't take `memory_format`."""
    return maps.movedim(1, -1).contiguous().movedim(-1, 1)


class ConvEncoder(nn.Module):
    """Pictures `(n, channels, size, size)` to `(n, outputs)`.

    `pooled` looks for the same things everywhere, which takes few labels to learn. Otherwise each place has its own
    weights, which is what redrawing a picture takes.
    """

    places: Tensor

    def __init__(self, channels: int, size: int, outputs: int, width: int, pooled: bool, normalised: bool) -> None:
        super().__init__()
        sizes = [channels + 2, *widths(width, halvings(size, FINEST))]
        convolutions = [nn.Conv2d(before, after, 4, 2, 1) for before, after in pairwise(sizes)]
        convolutions.append(nn.Conv2d(sizes[-1], sizes[-1], 3, 1 if pooled else 2, 1))
        self.pooled, self.body = pooled, nn.Sequential()
        for each in convolutions:
            self.body.extend([each, *[nn.GroupNorm(1, each.out_channels)] * normalised, nn.LeakyReLU(0.1)])
        line = torch.linspace(-0.3, 0.3, size)
        self.register_buffer("places", torch.stack(torch.meshgrid(line, line, indexing="ij")), persistent=False)
        self.head = nn.Linear(self._features(torch.zeros(1, channels, size, size)).shape[1], outputs)

    def forward(self, pictures: Tensor) -> Tensor:
        return OUTPUT_GAIN * self.head(self._features(pictures))

    def _features(self, pictures: Tensor) -> Tensor:
        placed = torch.cat([pictures, self.places.expand(len(pictures), -1, -1, -1)], 1)
        found = self.body(channels_last(placed))
        return torch.cat([found.mean((2, 3)), found.amax((2, 3))], 1) if self.pooled else found.flatten(1)


class ConvDecoder(nn.Module):
    """`(n, inputs)` to pictures `(n, channels, size, size)`."""

    def __init__(self, inputs: int, channels: int, size: int, width: int) -> None:
        super().__init__()
        doublings = halvings(size, COARSEST)
        sizes, cells, hidden = widths(width, doublings)[::-1], math.ceil(size / 2**doublings), 8 * width
        self.size, self.body = size, nn.Sequential()
        self.layout = nn.Sequential(
            *(nn.Linear(inputs, hidden), nn.SiLU(), nn.Linear(hidden, hidden), nn.SiLU()),
            *(nn.Linear(hidden, sizes[0] * cells**2), nn.SiLU(), nn.Unflatten(1, (sizes[0], cells, cells))),
        )
        for before, after in pairwise(sizes):
            self.body.extend([nn.ConvTranspose2d(before, after, 4, 2, 1), nn.GroupNorm(1, after), nn.SiLU()])
        self.body.extend([nn.Conv2d(sizes[-1], 4 * channels, 3, 1, 1), nn.PixelShuffle(2)])

    def forward(self, x: Tensor) -> Tensor:
        pictures = self.body(channels_last(self.layout(x)))
        return OUTPUT_GAIN * pictures[..., : self.size, : self.size]
