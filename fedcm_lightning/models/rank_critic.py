"""A least-squares critic of where real values rank among generated ones, which stays on to correct the samples.

Given a row's inputs, a generated value's rank is uniform. So the best such critic is the density of the real ranks
(Kanamori, Hido and Sugiyama, 2009), and in a basis of cosines it has a closed form. Drawing ranks from that density is
discriminator rejection sampling (Azadi et al., 2019), and reaches shapes that the generator's few normals can't.
"""

import math

import torch
from torch import Tensor, nn

from fedcm_lightning.models.heads import Mixture, Shape, standard_normal
from fedcm_lightning.models.layers import concatenate, zeros

BANDS = (2, 2, 4, 8, 8, 8, 16, 16)  # of cosines, which are shrunk together
TERMS, BINS = sum(BANDS), 128
MOST_INPUTS, CLIP = 6, 3.0
FALSE_ALARM = 1e-3  # the chance that a site keeps the critic of a column whose generator is right
NOISE_MARGIN = 1.5  # standard deviations of a band's energy, which it must exceed to count at all
BISECTIONS = 20


class RankCritic(nn.Module):
    """The cosines' coefficients are linear in a few inputs and in the generator's mean. Zeros change nothing."""

    def __init__(self, inputs: int) -> None:
        super().__init__()
        width = 2 + min(inputs, MOST_INPUTS)
        self.whitening, self.coefficients = zeros(width, width), zeros(TERMS, width)
        self.requires_grad_(False)

    def fit(self, inputs: Tensor, params: Tensor, ranks: Tensor, weights: Tensor) -> bool:
        """From each site's `ranks` and `weights`, `(sites, 1, rows)`. Gives whether any site can tell real rows."""
        context, weights = _context(inputs, params).double(), weights.unsqueeze(2).double()
        weights = weights / weights.square().sum(-1, keepdim=True).clamp(min=1e-30) * weights.sum(-1, keepdim=True)
        identity = torch.eye(context.shape[2], dtype=torch.float64)
        factor = torch.linalg.cholesky((context * weights) @ context.mT + identity)
        whitening = torch.linalg.solve_triangular(factor, identity.expand_as(factor), upper=False)
        # Each is standard normal where the generator is right, since the weights now add up to the effective rows.
        scores = _cosines(ranks.unsqueeze(2)) @ (whitening @ context * weights).float().mT
        kept, chances = [], []
        for band in scores.split(BANDS, 2):
            size, energy = band.shape[2], band.square().sum(2, keepdim=True)
            chances.append(torch.special.gammaincc(torch.tensor(size / 2), energy / 2))
            kept.append(band * (1 - (size + NOISE_MARGIN * math.sqrt(2 * size)) / energy.clamp(min=1e-9)).relu())
        tells = torch.cat(chances, 2).amin((2, 3), keepdim=True) < FALSE_ALARM / (len(BANDS) * context.shape[2])
        self.whitening.data, self.coefficients.data = whitening.float(), torch.cat(kept, 2) * tells
        return bool(tells.any())

    def draw(self, head: Mixture, inputs: Tensor, params: Tensor, log_scale: Tensor, noise: Tensor) -> Tensor:
        """As `head.draw`, with the same chance of the point mass."""
        whitened = self.whitening @ _context(inputs, params)
        trust = (1 - 4 * whitened.square().sum(2, keepdim=True)).relu()  # none where the site has no such rows
        density = 1 + _cosines((torch.arange(BINS)[None] + 0.5) / BINS).T @ (self.coefficients @ (whitened * trust))
        ends = (density := density.clamp(min=1e-3)).cumsum(2)
        reach = noise[..., 1:, :] * ends[:, :, -1:]
        ends, density = (each.expand(*reach.shape[:2], -1, reach.shape[-1]) for each in (ends, density))
        index = (ends < reach).sum(2, keepdim=True).clamp(max=BINS - 1)
        ranks = (index + 1 - (ends.gather(2, index) - reach) / density.gather(2, index)) / BINS
        value = params[:, :, :1] + log_scale.exp() * quantile(head.shape(params), ranks.clamp(1e-6, 1 - 1e-6))
        if not head.spike:
            return value
        off = (noise[..., :1, :] < head.off_spike(params)).float()
        return concatenate([value * off, off])


def rank(shape: Shape, residual: Tensor) -> Tensor:
    """The distribution function, `(..., 1, rows)`."""
    within = torch.special.ndtr((residual - shape.offsets) * torch.exp(-shape.log_sds))
    return (shape.log_weights.exp() * within).sum(-2, keepdim=True)


def quantile(shape: Shape, ranks: Tensor) -> Tensor:
    """It lies between the components' own quantiles."""
    low, high = (shape.offsets + shape.log_sds.exp() * standard_normal(ranks)).aminmax(dim=-2, keepdim=True)
    for _ in range(BISECTIONS):
        middle = (low + high) / 2
        below = rank(shape, middle) < ranks
        low, high = middle.where(below, low), high.where(below, middle)
    return (low + high) / 2


def _context(inputs: Tensor, params: Tensor) -> Tensor:
    """The first input, which is the most like a treatment, comes before the mean, and so has the first say."""
    parts = [torch.ones(1, 1, 1, 1), inputs[:, :, :1], params[:, :, :1], inputs[:, :, 1:MOST_INPUTS]]
    return concatenate(parts).clamp(-CLIP, CLIP)


def _cosines(ranks: Tensor) -> Tensor:
    return math.sqrt(2) * torch.cos(math.pi * torch.arange(1, TERMS + 1)[:, None] * ranks)
