"""The stages of an image column. They come first, and leave tables that have each picture's kind."""

import math
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from fedcm_lightning.config.randomness import seeded
from fedcm_lightning.config.settings import Settings
from fedcm_lightning.gate.gate import Gate
from fedcm_lightning.images.dataset import ImageDataset, draw_rows
from fedcm_lightning.images.encoder import EncoderBatch, EncoderTraining
from fedcm_lightning.images.generator import GeneratorBatch, GeneratorTraining, StyleTraining
from fedcm_lightning.images.kinds import Moments, find_centres, moments, nearest
from fedcm_lightning.images.model import ImageModel
from fedcm_lightning.images.wiring import wire
from fedcm_lightning.models.pair import Pair, Schedule
from fedcm_lightning.models.rows import side_by_side, take
from fedcm_lightning.models.variables import Features, variables_for
from fedcm_lightning.tables.agreement import Agreement
from fedcm_lightning.training.stage import Stage

SMALLEST_BATCH = 8  # per site
STYLES_PER_PICTURE = 4  # a style is so much cheaper that its batches are larger
HELD_OUT_SHARE, HELD_OUT_BATCHES = 1 / 6, 6
FASTEST = 3.0  # times the stated learning rates; see `pace`
SHOWN = 12  # real pictures that a site keeps for its report


def stage_name(agreement: Agreement, column: str, stage: str) -> str:
    """It names a checkpoint's file too, so it has the column's number and not its name."""
    return f"image_{list(agreement.schema.images).index(column) + 1}_{stage}"


def pace(rows: Tensor, site_fraction: float) -> float:
    """The factor on the learning rates of a network that is averaged over sites with these `rows`.

    Adam divides each step by the noise of one site's small batch. The average has less noise, by the root of the
    number of sites, so at the stated rates it would learn that much slower than on the pooled rows.
    """
    sites = float(rows.sum().square() / rows.square().sum()) * site_fraction
    return min(FASTEST, max(1.0, sites) ** 0.5)


def in_standard_errors(gain: Tensor, squares: Tensor) -> Tensor:
    return gain / squares.sqrt().clamp(min=1e-12)


class ImageNetworks:
    """The networks of one column at `sites`, without any picture."""

    def __init__(
        self, agreement: Agreement, name: str, settings: Settings, sites: Sequence[str], device: torch.device
    ) -> None:
        self.agreement, self.name, self.settings, self.sites, self.device = agreement, name, settings, sites, device
        self.variables, images = variables_for(agreement, settings), settings.images
        self.wiring, self.taught = wire(agreement, self.variables, name)
        with seeded(settings.seed, "images", name):
            self.model = ImageModel(self.wiring, self.variables, images, len(sites)).to(device)
            self.generator = GeneratorTraining(self.model, images, settings.objective.adversarial).to(device)
            self.encoder = EncoderTraining(self.model, self.taught, self.variables).to(device)

    def stage(self, part: str) -> Stage:
        """Of the "encoder", the "generator" or the "styles"."""
        images, pairs = self.settings.images, {"encoder": self.encoder, "generator": self.generator}
        pair: Pair = pairs.get(part) or StyleTraining(self.model)
        shared = self.wiring.common if part == "encoder" else self.name in self.agreement.shared
        rows = torch.tensor([[float(site.observed[self.name]) for site in self.agreement.sites.values()]])
        stated, factor = getattr(images, part), pace(rows, self.settings.federation.site_fraction) if shared else 1.0
        pair.schedule = Schedule(stated.rounds, images.local_steps, factor * stated.lr, factor * images.critic.lr)
        name = stage_name(self.agreement, self.name, part)
        return Stage(name, pair, shared={pair: rows.to(self.device)} if shared else {}, validates=part == "encoder")


class ImageTraining(ImageNetworks):
    """The networks with the pictures that they learn from."""

    def __init__(
        self,
        agreement: Agreement,
        name: str,
        settings: Settings,
        sites: Sequence[str],
        device: torch.device,
        gate: Gate,
    ) -> None:
        super().__init__(agreement, name, settings, sites, device)
        self.secret, floor = gate.secret, max(SMALLEST_BATCH, gate.smallest_count)
        self.batch_size = max(floor, math.ceil(settings.images.batch_size / len(agreement.sites)))
        self.is_sorted = False

    def take_weights(self, earlier: ImageModel) -> None:
        """Those of a finished run at the same sites. Its kinds stay, so that only the drawing goes on learning."""
        self.model.load_state_dict(earlier.state_dict())
        self.is_sorted = True

    def load(self, tables: Mapping[str, pd.DataFrame]) -> None:
        """The image columns from this one on have no kinds yet."""
        schema, images = self.agreement.schema, list(self.agreement.schema.images)
        waiting = images[images.index(self.name) :]
        encoded = (schema.encode(table.drop(columns=waiting, errors="ignore")) for table in tables.values())
        self.values = side_by_side([torch.from_numpy(each.T)[None, None] for each in encoded])
        cells = [table.reindex(columns=[self.name])[self.name] for table in tables.values()]
        self.dataset = ImageDataset(tempfile.TemporaryFile(), cells, *self.model.shape[:2])  # noqa: SIM115

    def stage(self, part: str) -> Stage:
        stage, eligible, size = super().stage(part), self.dataset.present, self.batch_size
        batch: Callable[[Tensor], Any] = self._encoder_batch
        if part == "encoder":
            eligible = eligible & ~self._hold_out()
        elif part == "generator":
            batch = self._generator_batch(self.dataset.read)
        else:
            styles, size = (
                self.dataset.apply(self.generator.eval().styles, self.device).cpu(),
                STYLES_PER_PICTURE * size,
            )
            batch = self._generator_batch(lambda rows: take(styles, rows))

        def batches(round_: int) -> Iterator[Any]:
            with seeded(self.secret, stage.name, "rows", round_):
                drawn = draw_rows(eligible, self.settings.images.local_steps, size)
            yield from map(batch, drawn)

        return replace(stage, batches=batches)

    @cached_property
    def scores(self) -> Tensor:
        """The trained encoder's, of every picture, `(sites, rows, width)`."""
        if self.taught and not self.is_sorted:
            self.encoder.keep_best()
        self.model.encoder.eval().requires_grad_(False)
        return self.dataset.apply(self.model.scores, self.device)[:, 0].mT.cpu()

    def gains(self) -> tuple[Tensor, Tensor, Tensor]:
        """The trained encoder's on held-out pictures: each site's sum, sum of squares and rows."""
        if not (len(self.scores) and self.taught):
            return torch.zeros(3, len(self.sites)).unbind()  # type: ignore[return-value]
        gains = self.encoder.gains().cpu()
        return gains.sum(1), gains.square().sum(1), self.encoder.present().sum((1, 2)).cpu()

    def sort(
        self, tables: Mapping[str, pd.DataFrame], centres: Tensor | None, evidence: float
    ) -> dict[str, pd.DataFrame]:
        """`tables` with each picture's kind. Without shared `centres`, each site finds its own."""
        model, present, column = self.model, self.dataset.present, self.agreement.schema.images[self.name]
        if not self.is_sorted:
            model.evidence.copy_(in_standard_errors(*self.gains()[:2]) if centres is None else torch.tensor(evidence))
            for index, own in enumerate(zip(self.scores, present, strict=True)):
                model.centres[index] = self._own_centres(*own) if centres is None else centres
        kinds = nearest(self.scores, model.centres.cpu()).float().where(present, math.nan)
        self.values[:, 0, list(self.agreement.schema).index(self.name)] = kinds
        return {
            site: table.assign(**{column.kinds_column: column.decode(own[: len(table)].numpy()).to_numpy()})
            for (site, table), own in zip(tables.items(), kinds, strict=True)
        }

    def finish(self) -> tuple[ImageModel, Tensor]:
        """The model, and the pictures for the sites' reports."""
        with seeded(self.settings.seed, "shown", self.name), self.dataset.file:
            order = (self.dataset.present * torch.rand(self.dataset.present.shape)).argsort(1, True)
            return self.model.eval().cpu(), self.dataset.read(order[:, :SHOWN])

    def _own_centres(self, scores: Tensor, present: Tensor) -> Tensor:
        def total(centres: Tensor) -> Moments:
            return Moments(*(each[0] for each in moments(scores[None], present[None], centres)))

        return find_centres(total, scores.shape[1], self.settings.images.kinds)

    def _hold_out(self) -> Tensor:
        present = self.dataset.present
        with seeded(self.secret, "pictures", self.name):
            rows = torch.rand(present.shape).where(present, 1.0).argsort(1)[:, : HELD_OUT_BATCHES * self.batch_size]
        held = torch.arange(rows.shape[1]) < (HELD_OUT_SHARE * present.sum(1, keepdim=True)).floor()
        rows, held = (each[:, : max(1, int(held.sum(1).max()))] for each in (rows, held))
        self.encoder.held_out = self._encoder_batch(rows, held)
        return torch.zeros_like(present).scatter(1, rows, held)

    def _generator_batch(self, subjects: Callable[[Tensor], Tensor]) -> Callable[[Tensor], GeneratorBatch]:
        return lambda rows: GeneratorBatch(
            subjects(rows).to(self.device), self.model.condition(self._features(rows)[0])
        )

    def _encoder_batch(self, rows: Tensor, counted: Tensor | bool = True) -> EncoderBatch:
        features, observed = self._features(rows)
        present = (self.dataset.present.gather(1, rows) & counted)[:, None].to(self.device)
        seen = {name: (observed[name] & present).float() for name in self.wiring.taught}
        return EncoderBatch(self.dataset.read(rows).to(self.device), features, seen)

    def _features(self, rows: Tensor) -> tuple[Features, dict[str, Tensor]]:
        """Of the columns that the networks read, and where their cells hold a value."""
        values = dict(zip(self.agreement.schema, take(self.values, rows).to(self.device).unbind(2), strict=True))
        needed = {
            self.name,
            *self.wiring.parents,
            *(name for each in self.taught for name in (each.column, *each.inputs)),
        }
        codes = {name: self.variables[name].code(values[name]).nan_to_num() for name in needed}
        return Features(self.variables, codes), {name: ~values[name].isnan() for name in needed}
