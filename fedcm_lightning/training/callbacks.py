"""The Lightning callbacks of every stage: its history and early stop, its checkpoint, and its progress bar."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.loggers import Logger, WandbLogger
from tqdm.auto import tqdm

from fedcm_lightning.config.settings import Stopping
from fedcm_lightning.errors import ConfigError, TrainingError
from fedcm_lightning.training.checkpoints import keep
from fedcm_lightning.training.ranks import Ranks
from fedcm_lightning.training.stage import Stage
from fedcm_lightning.training.trained import Record

LARGEST_LOSS, LARGEST_WEIGHT = 1e6, 50.0
ALIASES = {"train_loss": "generator_loss", "val_loss": "held_out_loss"}  # for callbacks to monitor in any stage
MOST_SITES_LOGGED = 64
_NO_LOSSES = ("bytes_sent", "sites", "seconds")


UNSUPPORTED = {
    "BaseFinetuning": "each stage decides for itself what learns. images=pretrained has a frozen backbone",
    "BasePredictionWriter": "there is no loop for predicting. Ask the run its questions",
    "BatchSizeFinder": "a batch's size is part of the study, and protects its people. Set federation.batch_size",
    "GradientAccumulationScheduler": "Lightning sees only whole rounds. Set accumulate_grad_batches",
    "LearningRateFinder": "its trial steps would be rounds at the sites. search=optuna finds federation.lr",
    "ModelPruning": "it takes all the weights for one model's, and they are many sites' side by side",
    "SpikeDetection": "a round has a loss for each site, and training already stops when one diverges",
    "StochasticWeightAveraging": "it needs one optimiser that Lightning steps. The falling rate does the same job",
    "ThroughputMonitor": "a batch is a round, which has no one size. Set profiler",
    "WeightAveraging": "the model that answers is put together from the last round's weights",
}


def require_supported(kind: type) -> None:
    for base in (each for each in kind.__mro__ if each.__module__.startswith("lightning.")):
        if base.__name__ in UNSUPPORTED:
            raise ConfigError(f"The callback {kind.__name__} can't be used, since {UNSUPPORTED[base.__name__]}.")


def metric_names(stage: str, validates: bool) -> list[str]:
    """Those that a callback can monitor."""
    names = {alias: name for alias, name in ALIASES.items() if validates or alias != "val_loss"}
    return [*names, *(f"{stage}/{name}" for name in names.values())]


def log_records(
    records: Sequence[Record], loggers: Sequence[Logger], history: list[Record], more: Mapping[str, float] | None = None
) -> None:
    """A round's step is its place in the whole run."""
    for record in records:
        for logger in loggers:
            logger.log_metrics(_metrics({**record, **(more or {})}), step=len(history))
        history.append(record)


def _metrics(record: Record) -> dict[str, float]:
    return {f"{record['stage']}/{key}": value for key, value in record.items() if key != "stage"}


def plateau(losses: Sequence[float], stopping: Stopping) -> int | None:
    """The first round before which `patience` rounds gained less than the tolerance on the `patience` before them.

    Means are compared, since the loss of one round is noisy.

    >>> plateau([9, 7, 5, 4, 4, 4, 4, 4, 4], Stopping(patience=2, tolerance=0.1))
    7
    """
    window = stopping.patience
    for end in range(2 * window, len(losses) + 1) if window else ():
        if fmean(losses[end - 2 * window : end - window]) - fmean(losses[end - window : end]) < stopping.tolerance:
            return end
    return None


class History(Callback):
    """Checks, keeps and logs each round's losses, and ends the stage soon after they stop falling."""

    def __init__(self, stage: Stage, history: list[Record], ranks: Ranks, deadline: float = math.inf) -> None:
        """`history` has the records of all stages. The `deadline` is on the monotonic clock."""
        self.stage, self.history, self.ranks, self.deadline = stage, history, ranks, deadline
        self.records: list[Record] = []
        self.finished = self.timed_out = False
        self.stays_finished = True  # once it is restored

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Callbacks that follow read the rates of the round that is about to run, and log at its step."""
        self.stage.pair.set_rates(trainer.optimizers, len(self.records))
        trainer.fit_loop.epoch_loop._batches_that_stepped = len(self.history)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        own = {name: each.double().cpu().flatten() for name, each in outputs.items()}
        parts, sites, late = zip(
            *self.ranks.gathered((own, self._sites(), time.monotonic() > self.deadline)), strict=True
        )
        by_site = {name: torch.cat([each[name] for each in parts]) for name in own}
        losses = {f"{name}_loss": float(each.mean()) for name, each in by_site.items() if name not in _NO_LOSSES}
        self._require_finite(self.stage.pair, [*losses.values()])
        record = {"stage": self.stage.name, "round": len(self.records), **losses}
        record |= {name: float(each.mean()) for name, each in by_site.items() if name in _NO_LOSSES}
        # `LightningModule.log` costs a third of a millisecond for each number.
        named = _metrics(record) | {alias: losses[name] for alias, name in ALIASES.items() if name in losses}
        trainer.callback_metrics.update({name: torch.tensor(each) for name, each in named.items()})
        trainer.progress_bar_metrics.update({name: named[name] for name in ALIASES if name in named})
        told = zip(chain(*sites), by_site["generator"].tolist() if "generator" in by_site else (), strict=False)
        log_records([record], trainer.loggers, self.history, {f"site_loss/{site}": each for site, each in told})
        self.records.append(record)
        # A round is one `global_step`. While that stands still, Lightning's ModelCheckpoint saves nothing.
        trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress.increment_completed()
        self.timed_out = any(late)
        self._review(trainer)

    def _sites(self) -> list[str]:
        """Those of this round's losses, if they may be told apart."""
        named, held = self.stage.named, self.stage.answered
        return (
            []
            if not 0 < len(named) <= MOST_SITES_LOGGED
            else [*named[held]]
            if isinstance(held, slice)
            else [named[at] for at in held]
        )

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.finished = True

    def state_dict(self) -> dict[str, Any]:
        return {"records": self.records, "finished": self.finished}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.records, self.finished = state_dict["records"], state_dict["finished"]

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """A resumed W&B run has these rounds already."""
        log_records(self.records, [each for each in trainer.loggers if not isinstance(each, WandbLogger)], self.history)
        self._review(trainer)
        if (self.finished and self.stays_finished) or trainer.should_stop:
            trainer.fit_loop.max_epochs = len(self.records)

    def _review(self, trainer: Trainer) -> None:
        pair, stopping = self.stage.pair, self.stage.stopping
        if stopping and pair.schedule.plateau is None:
            losses = [record["generator_loss"] for record in self.records if "generator_loss" in record]
            if (found := plateau(losses, stopping)) is not None:
                pair.schedule = replace(pair.schedule, plateau=max(found, trainer.min_epochs or 0))
        trainer.should_stop |= self.timed_out or len(self.records) >= pair.schedule.end

    def _require_finite(self, module: LightningModule, losses: Sequence[float]) -> None:
        """A run that blew up can settle again at a finite loss, so the weights are watched too."""
        learned = [
            p.detach()
            for name, p in module.named_parameters()
            if p.numel() and p.requires_grad and ".fixed." not in name
        ]
        weight = float(torch.nn.utils.get_total_norm(learned, math.inf))
        if not (weight < LARGEST_WEIGHT and all(abs(loss) < LARGEST_LOSS for loss in losses)):
            raise TrainingError(
                f'The loss diverged in round {len(self.records) + 1} of the stage "{self.stage.name}": it is '
                f"{max(losses, default=math.nan):.3g}, and a weight has reached {weight:.3g}. Lower that stage's "
                "learning rate: federation.lr, latents.lr, critics.lr or critics.generator_lr."
            )


class Resumable(Callback):
    """Saves Lightning's checkpoint between two rounds once `seconds` have passed, and at the end."""

    def __init__(self, path: Path, seconds: float, ranks: Ranks) -> None:
        self.path, self.seconds, self.ranks, self._saved_at = path, seconds, ranks, time.monotonic()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.ranks.first(time.monotonic() - self._saved_at >= self.seconds):
            self.on_train_end(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainer.save_checkpoint(draft := self.path.with_suffix(".draft"), weights_only=False)
        if not self.ranks.rank:
            keep(draft, self.path)
        self._saved_at = time.monotonic()


class RoundBar(ProgressBar):
    """One bar for a stage. Lightning's own would start again for each round."""

    def __init__(self, stage: str) -> None:
        super().__init__()
        self.stage = stage

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        done = trainer.current_epoch
        self.bar = tqdm(
            desc=self.stage, total=trainer.max_epochs, initial=done, unit="round", leave=False, disable=None
        )

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self.bar.disable:
            self.bar.set_postfix(trainer.progress_bar_metrics, refresh=False)
        self.bar.update()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.bar.close()
