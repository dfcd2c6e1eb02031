"""The stages of image columns. They come first, and leave tables in which each picture has become its kind."""

import math
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import IO, Any

import pandas as pd
import torch
from torch import Tensor

from fedcm_lightning.federation.callback import FedAvg
from fedcm_lightning.federation.local import study_variables
from fedcm_lightning.federation.study import Study
from fedcm_lightning.images.album import Album, draw_rows
from fedcm_lightning.images.kinds import find_centres, nearest
from fedcm_lightning.images.model import ImageModel
from fedcm_lightning.images.painting import Exercise, Painting, Styling
from fedcm_lightning.images.reading import Reading, Sitting
from fedcm_lightning.images.wiring import wire
from fedcm_lightning.models.layers import one_site
from fedcm_lightning.models.pair import Schedule
from fedcm_lightning.models.rows import side_by_side, take
from fedcm_lightning.models.variables import Features
from fedcm_lightning.randomness import seeded
from fedcm_lightning.settings import Settings
from fedcm_lightning.training.stages import Stages, find_device

SMALLEST_BATCH = 8  # per site
STYLES_PER_PICTURE = 4  # a style is so much cheaper that its batches are larger
HELD_OUT_SHARE, HELD_OUT_BATCHES = 1 / 6, 6
FASTEST = 3.0  # times the stated learning rates; see `pace`
SHOWN = 12  # real pictures that a site keeps for its report


@dataclass(frozen=True)
class TrainedImages:
    """By column, on the CPU. `real` holds a few of each site's pictures, `(sites, n, channels, size, size)`."""

    models: dict[str, ImageModel] = field(default_factory=dict)
    real: dict[str, Tensor] = field(default_factory=dict)

    def site(self, index: int) -> "TrainedImages":
        models = {name: one_site(each, index) for name, each in self.models.items()}
        return TrainedImages(models, {name: each[index : index + 1] for name, each in self.real.items()})


def stage_name(study: Study, column: str, stage: str) -> str:
    """It names a checkpoint's file too, so it has the column's number and not its name."""
    return f"image_{list(study.schema.images).index(column) + 1}_{stage}"


def pace(rows: Tensor, site_fraction: float) -> float:
    """The factor on the learning rates of a network that is averaged over sites with these `rows`.

    Adam divides each step by the noise of one site's small batch. The average has less noise, by the root of the
    number of sites, so at the stated rates it would learn that much slower than on the pooled rows.
    """
    sites = float(rows.sum().square() / rows.square().sum()) * site_fraction
    return min(FASTEST, max(1.0, sites) ** 0.5)


def train_images(
    study: Study, tables: Mapping[str, pd.DataFrame], settings: Settings, stages: Stages
) -> tuple[TrainedImages, Mapping[str, pd.DataFrame]]:
    trained, columns = TrainedImages(), study.schema.images
    # All are built before any trains, so that a faulty network is found at once.
    trainings = [_ImageTraining(study, name, settings, stages) for name in columns]
    for training in trainings:
        with tempfile.TemporaryFile() as file:
            waiting = columns.keys() - trained.models.keys()
            kinds, trained.real[training.name] = training.run(tables, waiting, file)
        trained.models[training.name], column = training.model.cpu(), columns[training.name]
        tables = {
            site: table.assign(**{column.name: column.decode(own[: len(table)].numpy()).to_numpy()})
            for (site, table), own in zip(tables.items(), kinds, strict=True)
        }
    return trained, tables


class _ImageTraining:
    def __init__(self, study: Study, name: str, settings: Settings, stages: Stages) -> None:
        assert settings.images is not None
        self.study, self.name, self.settings, self.images, self.stages = study, name, settings, settings.images, stages
        self.variables, self.device = study_variables(study, settings), find_device(settings.trainer)
        self.wiring, self.lessons = wire(study, self.variables, name)
        self.batch_size = max(SMALLEST_BATCH, math.ceil(self.images.batch_size / len(study.sites)))
        with seeded(settings.seed, "images", name):
            self.model = ImageModel(self.wiring, self.variables, self.images, len(study.sites)).to(self.device)
            self.painting = Painting(self.model, self.images, settings.objective.adversarial).to(self.device)

    def run(self, tables: Mapping[str, pd.DataFrame], waiting: Iterable[str], file: IO[bytes]) -> tuple[Tensor, Tensor]:
        """Each row's kind, `(sites, rows)` and NaN without a picture, and the pictures for the sites' reports."""
        cells = [table.reindex(columns=[self.name])[self.name] for table in tables.values()]
        encoded = (self.study.schema.encode(table.drop(columns=waiting, errors="ignore")) for table in tables.values())
        self.values = side_by_side([torch.from_numpy(each.T)[None, None] for each in encoded])
        self.album = Album(file, cells, *self.model.shape[:2])
        with seeded(self.settings.seed, "pictures", self.name):
            if self.lessons:
                self._train_encoder()
            kinds = self._sort()
            self.values[:, 0, list(self.study.schema).index(self.name)] = kinds
            self._train_generator()
            return kinds, self.album.read((self.album.present * torch.rand_like(kinds)).argsort(1, True)[:, :SHOWN])

    def _train_encoder(self) -> None:
        present = self.album.present
        draws = torch.rand(present.shape).where(present, 1.0)
        rows = draws.argsort(1)[:, : HELD_OUT_BATCHES * self.batch_size]
        held = torch.arange(rows.shape[1]) < (HELD_OUT_SHARE * present.sum(1, keepdim=True)).floor()
        rows, held = (each[:, : max(1, int(held.sum(1).max()))] for each in (rows, held))
        reading = Reading(self.model, self.lessons, self.variables, self._sitting(rows, held)).to(self.device)
        reading.schedule = Schedule(self.images.encoder.rounds, self.images.local_steps, self.images.encoder.lr)
        taught = present & ~torch.zeros_like(present).scatter(1, rows, held)
        self._run("encoder", reading, self.wiring.common, taught, self.batch_size, self._sitting)
        reading.keep_best()
        self.model.evidence.copy_(reading.evidence())

    def _sort(self) -> Tensor:
        model, present = self.model, self.album.present.to(self.device)
        model.encoder.eval().requires_grad_(False)
        scores = self.album.apply(model.scores, self.device)[:, 0].mT
        for sites in [slice(None)] if self.wiring.common else (slice(each, each + 1) for each in range(len(scores))):
            model.centres[sites] = find_centres(scores[sites], present[sites], self.images.kinds)
        return nearest(scores, model.centres).float().where(present, math.nan).cpu()

    def _train_generator(self) -> None:
        images, model, present = self.images, self.model, self.album.present
        shared, styling = self.name in self.study.shared, Styling(model)

        def exercises(subjects: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Exercise]:
            return lambda rows: Exercise(subjects(rows).to(self.device), model.condition(self._features(rows)[0]))

        self.painting.schedule = Schedule(
            images.generator.rounds, images.local_steps, images.generator.lr, images.critic.lr
        )
        self._run("generator", self.painting, shared, present, self.batch_size, exercises(self.album.read))
        styles = self.album.apply(self.painting.eval().styles, self.device).cpu()
        styling.schedule = Schedule(images.styles.rounds, images.local_steps, images.styles.lr)
        size = STYLES_PER_PICTURE * self.batch_size
        self._run("styles", styling, shared, present, size, exercises(lambda rows: take(styles, rows)))
        model.eval()

    def _run(
        self,
        stage: str,
        module: Reading | Painting | Styling,
        shared: bool,
        eligible: Tensor,
        size: int,
        batch: Callable[[Tensor], Any],
    ) -> None:
        def batches(round_: int) -> Iterator[Any]:
            yield from map(batch, draw_rows(eligible, self.images.local_steps, size))

        rows = {module: eligible.sum(1)[None].float().to(self.device)} if shared else {}
        if shared:
            factor, stated = pace(rows[module], self.settings.federation.site_fraction), module.schedule
            module.schedule = replace(stated, lr=factor * stated.lr, critic_lr=factor * stated.critic_lr)
        fedavg = FedAvg(rows, self.settings.federation.site_fraction, self.settings.seed)
        self.stages.run(stage_name(self.study, self.name, stage), module, batches, [fedavg])

    def _sitting(self, rows: Tensor, counted: Tensor | bool = True) -> Sitting:
        features, observed = self._features(rows)
        present = (self.album.present.gather(1, rows) & counted)[:, None].to(self.device)
        seen = {name: (observed[name] & present).float() for name in self.wiring.taught}
        return Sitting(self.album.read(rows).to(self.device), features, seen)

    def _features(self, rows: Tensor) -> tuple[Features, dict[str, Tensor]]:
        """Of the columns that the networks read, and where their cells hold a value."""
        values = dict(zip(self.study.schema, take(self.values, rows).to(self.device).unbind(2), strict=True))
        needed = {
            self.name,
            *self.wiring.parents,
            *(name for each in self.lessons for name in (each.column, *each.inputs)),
        }
        codes = {name: self.variables[name].code(values[name]).nan_to_num() for name in needed}
        return Features(self.variables, codes), {name: ~values[name].isnan() for name in needed}
