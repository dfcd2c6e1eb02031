"""What each site keeps of an image's networks: the way from a picture to its kind, and from a kind to a picture."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from fedcm_lightning.config.settings import Images
from fedcm_lightning.images.kinds import nearest
from fedcm_lightning.images.sitewise import build
from fedcm_lightning.images.wiring import Wiring
from fedcm_lightning.models.heads import Head, Mixture, constant
from fedcm_lightning.models.layers import MLP, concatenate, some_sites, spread
from fedcm_lightning.models.variables import Features, Variables
from fedcm_lightning.tables import Image

SMALLEST = 8  # pixels a side
FLOW_STEPS, TRIES = 24, 8


def scored(head: Head) -> int:
    """How many of a taught column's first outputs the encoder adds to."""
    return head.leads if isinstance(head, Mixture) else head.outputs


def score_units(wiring: Wiring, variables: Variables) -> tuple[float, ...]:
    """One for each of the encoder's scores. In these units, a step in any tells about as much of its column."""
    heads = [variables[name].head for name in wiring.taught]
    units = (head.information(torch.zeros(1, 1))[: scored(head), 0].sqrt().tolist() for head in heads)
    return tuple(unit for each in units for unit in each) or (1.0, 1.0)


class ImageModel(nn.Module):
    """A picture is the decoding of its condition, which is its kind and parents, and of a style, which is the rest."""

    def __init__(self, wiring: Wiring, variables: Variables, settings: Images, sites: int) -> None:
        super().__init__()
        variable, self.wiring, self.style = variables[wiring.column], wiring, settings.styles.width
        assert isinstance(variable.column, Image)
        channels, size = variable.column.channels, max(SMALLEST, min(settings.size, variable.column.side))
        self.units = score_units(wiring, variables)
        self.shape, scores = (channels, size, size), len(self.units)
        self.condition_width = variable.head.width + scores + sum(variables[name].width for name in wiring.parents)
        inputs = self.style + self.condition_width
        sizes = {"channels": channels, "size": size}
        self.encoder = build(
            "images.encoder.network", settings.encoder.network, sites, self.shape, (scores,), **sizes, outputs=scores
        )
        self.decoder = build(
            "images.generator.network", settings.generator.network, sites, (inputs,), self.shape, **sizes, inputs=inputs
        )
        self.flow = spread(MLP(inputs + 1, settings.styles.hidden, self.style, output_gain=1.0), sites, 1)
        self.grain = nn.Parameter(torch.zeros(sites, 1))  # the spread of the pixels' own noise
        self.centres = nn.Parameter(torch.zeros(sites, variable.head.width, scores), requires_grad=False)
        self.evidence = nn.Parameter(torch.zeros(sites), requires_grad=False)  # in standard errors; see `gains`

    def scores(self, pictures: Tensor) -> Tensor:
        """`(sites, n, channels, size, size)` to `(sites, n, scores)`."""
        return self.encoder(pictures) * constant(self.units, pictures.device).T

    def kinds(self, pictures: Tensor) -> Tensor:
        return nearest(self.scores(pictures), self.centres)

    def condition(self, features: Features) -> Tensor:
        """`(sites, 1, condition_width, n)`. With its centre, a rare kind borrows from its neighbours."""
        kind = features.codes[self.wiring.column]
        return concatenate(
            [kind, 3 * self.centres.mT[:, None] @ kind, *(features[name] for name in self.wiring.parents)]
        )

    def decode(self, style: Tensor, condition: Tensor) -> Tensor:
        return self.decoder(concatenate([style, condition])[:, 0].mT)

    def grainy(self, pictures: Tensor) -> Tensor:
        """A decoder draws smooth pictures, and real ones have noise."""
        return pictures + self.grain.detach().view(-1, 1, 1, 1, 1) * torch.randn_like(pictures)

    def velocity(self, style: Tensor, time: Tensor, condition: Tensor) -> Tensor:
        """Of a style on its way from noise, at time 0, to that of a real picture, at time 1."""
        return self.flow(concatenate([style, 4 * time - 2, condition]))

    def generate(self, features: Features) -> Tensor:
        """A new picture for each row of a single site, `(1, n, channels, size, size)`, from the global random state.

        One that the encoder doesn't read as its kind is drawn again. If no try succeeds, the nearest counts.
        """
        condition = self.condition(features)
        wanted = features.codes[self.wiring.column][0, 0].argmax(0).expand(condition.shape[-1])
        pictures, misses = condition.new_zeros(1, len(wanted), *self.shape), condition.new_full(wanted.shape, math.inf)
        for _ in range(TRIES):
            if not len(rows := misses.nonzero()[:, 0]):
                break
            drawn = self._draw(condition[..., rows])
            distances = torch.cdist(self.scores(drawn), self.centres)[0]
            miss = distances.gather(1, wanted[rows, None])[:, 0] - distances.amin(1)
            better = miss < misses[rows]
            pictures[:, rows[better]], misses[rows[better]] = drawn[:, better], miss[better]
        return pictures

    def _draw(self, condition: Tensor) -> Tensor:
        style = torch.randn(1, 1, self.style, condition.shape[-1], device=condition.device)
        for step in range(FLOW_STEPS):
            time = condition.new_full((1, 1, 1, 1), (step + 0.5) / FLOW_STEPS)
            style = style + self.velocity(style, time, condition) / FLOW_STEPS
        return self.grainy(self.decode(style, condition))


@dataclass(frozen=True)
class TrainedImages:
    """By column, on the CPU. `real` holds a few of each site's pictures, `(sites, n, channels, size, size)`."""

    models: dict[str, ImageModel] = field(default_factory=dict)
    real: dict[str, Tensor] = field(default_factory=dict)

    def among(self, sites: list[int]) -> "TrainedImages":
        models = {name: some_sites(each, sites) for name, each in self.models.items()}
        return TrainedImages(models, {name: each[sites] for name, each in self.real.items()})
