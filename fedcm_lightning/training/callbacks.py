"""The Lightning callbacks of every stage: its history and early stop, its checkpoint, and its progress bar."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.loggers import Logger
from tqdm.auto import tqdm

from fedcm_lightning.config.settings import Stopping
from fedcm_lightning.errors import TrainingError
from fedcm_lightning.models.pair import Pair
from fedcm_lightning.training.checkpoints import keep
from fedcm_lightning.training.trained import Record

LARGEST_LOSS, LARGEST_WEIGHT = 1e6, 50.0
ALIASES = {"train_loss": "generator_loss", "val_loss": "held_out_loss"}  # for callbacks to monitor in any stage
_NO_LOSSES = ("bytes_sent", "sites", "seconds")


def metric_names(stage: str, validates: bool) -> list[str]:
    """Those that a callback can monitor."""
    names = {alias: name for alias, name in ALIASES.items() if validates or alias != "val_loss"}
    return [*names, *(f"{stage}/{name}" for name in names.values())]


def log_records(records: Sequence[Record], loggers: Sequence[Logger], history: list[Record]) -> None:
    """A round's step is its place in the whole run."""
    for record in records:
        for logger in loggers:
            logger.log_metrics(_metrics(record), step=len(history))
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

    def __init__(self, stage: str, stopping: Stopping | None, history: list[Record]) -> None:
        self.stage, self.stopping, self.history = stage, stopping, history
        self.records: list[Record] = []
        self.finished = False

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Callbacks that follow read the rates of the round that is about to run."""
        assert isinstance(pl_module, Pair)
        pl_module.set_rates(trainer.optimizers, len(self.records))

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        means = {name: float(each.double().mean()) for name, each in outputs.items()}
        losses = {f"{name}_loss": each for name, each in means.items() if name not in _NO_LOSSES}
        self._require_finite(pl_module, [*losses.values()])
        record = {"stage": self.stage, "round": len(self.records), **losses}
        record |= {name: each for name, each in means.items() if name in _NO_LOSSES}
        # `LightningModule.log` costs a third of a millisecond for each number, and would restart its steps each stage.
        named = _metrics(record) | {alias: losses[name] for alias, name in ALIASES.items() if name in losses}
        trainer.callback_metrics.update({name: torch.tensor(each) for name, each in named.items()})
        trainer.progress_bar_metrics.update({name: named[name] for name in ALIASES if name in named})
        log_records([record], trainer.loggers, self.history)
        self.records.append(record)
        # A round is one `global_step`. While that stands still, Lightning's ModelCheckpoint saves nothing.
        trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress.increment_completed()
        self._review(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.finished = True

    def state_dict(self) -> dict[str, Any]:
        return {"records": self.records, "finished": self.finished}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.records, self.finished = state_dict["records"], state_dict["finished"]

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        log_records(self.records, trainer.loggers, self.history)
        self._review(trainer, pl_module)
        if self.finished or trainer.should_stop:
            trainer.fit_loop.max_epochs = len(self.records)

    def _review(self, trainer: Trainer, pair: LightningModule) -> None:
        assert isinstance(pair, Pair)
        if self.stopping and pair.schedule.plateau is None:
            losses = [record["generator_loss"] for record in self.records if "generator_loss" in record]
            pair.schedule = replace(pair.schedule, plateau=plateau(losses, self.stopping))
        trainer.should_stop |= len(self.records) >= pair.schedule.end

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
                f'The loss diverged in round {len(self.records) + 1} of the stage "{self.stage}": it is '
                f"{max(losses, default=math.nan):.3g}, and a weight has reached {weight:.3g}. Lower that stage's "
                "learning rate: federation.lr, latents.lr, critics.lr or critics.generator_lr."
            )


class Resumable(Callback):
    """Saves Lightning's checkpoint between two rounds once `seconds` have passed, and at the end."""

    def __init__(self, path: Path, seconds: float) -> None:
        self.path, self.seconds, self._saved_at = path, seconds, time.monotonic()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if time.monotonic() - self._saved_at >= self.seconds:
            self.on_train_end(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainer.save_checkpoint(draft := self.path.with_suffix(".draft"), weights_only=False)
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
