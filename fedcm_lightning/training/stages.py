"""Running a stage of training through Lightning, with its progress bar, log and checkpoint."""

import logging
import math
import signal
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.pytorch.loggers import Logger
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.utilities.exceptions import SIGTERMException
from tqdm.auto import tqdm

from fedcm_lightning.errors import ConfigError, TrainingError
from fedcm_lightning.models.pair import Pair
from fedcm_lightning.randomness import seeded
from fedcm_lightning.settings import Hardware, Stopping
from fedcm_lightning.training.stopping import plateau

LARGEST_LOSS, LARGEST_WEIGHT = 1e6, 50.0

Record = dict[str, Any]
Batches = Callable[[int], Iterator[Any]]


def find_device(hardware: Hardware) -> torch.device:
    if hardware.accelerator == "cpu":
        return torch.device("cpu")
    if hardware.device >= (found := torch.cuda.device_count()):
        reason = (
            f"PyTorch sees {found}" if torch.version.cuda else f"PyTorch {torch.__version__} was built without CUDA"
        )
        raise ConfigError(f"trainer=gpu needs GPU number {hardware.device}, but {reason}. Use trainer=cpu.")
    return torch.device("cuda", hardware.device)


@dataclass
class Stages:
    """Runs stages one after another. With a `checkpoints` folder, each goes on from where it last stood."""

    hardware: Hardware
    seed: int
    loggers: Sequence[Logger] = ()
    checkpoints: Path | None = None
    history: list[Record] = field(default_factory=list)

    def run(
        self,
        name: str,
        module: Pair,
        batches: Batches,
        callbacks: Sequence[Callback] = (),
        after_restoring: Callable[[], None] = lambda: None,
        stopping: Stopping | None = None,
    ) -> None:
        """Train `module` on its schedule, or until `stopping` ends it. `batches` gives the batches of a round."""
        stage = _Stage(self, name, stopping)
        if stage.restore(module):
            with seeded(self.seed, name, "restored"):
                after_restoring()
        if (remaining := module.schedule.end - len(stage.records)) <= 0:
            return
        with _quiet_lightning(), stage.bar(module.schedule.rounds):
            trainer = Trainer(
                accelerator=self.hardware.accelerator,
                devices=[self.hardware.device] if self.hardware.accelerator == "gpu" else 1,
                strategy=_Resident(find_device(self.hardware)),
                max_epochs=remaining,
                callbacks=[*callbacks, stage],
                plugins=[LightningEnvironment()],
                logger=False,
                enable_checkpointing=False,
                enable_progress_bar=False,
                enable_model_summary=False,
            )
            try:
                trainer.fit(module, train_dataloaders=_Rounds(stage, batches))
            except SIGTERMException:  # Lightning would exit with status 0, as if the run were finished
                raise SystemExit(128 + signal.SIGTERM) from None

    def log(self, record: Record) -> None:
        prefix = record["stage"]
        metrics = {f"{prefix}/{key}": value for key, value in record.items() if key != "stage"}
        for logger in self.loggers:
            logger.log_metrics(metrics, step=len(self.history))
        self.history.append(record)


class _Resident(SingleDeviceStrategy):
    """Leaves the model on its device after a stage, where the next stage's views of it and its rows already are."""

    def teardown(self) -> None:
        pass


class _Stage(Callback):
    def __init__(self, stages: Stages, name: str, stopping: Stopping | None) -> None:
        self.stages, self.name, self.stopping = stages, name, stopping
        self.path = None if stages.checkpoints is None else stages.checkpoints / f"{name}.pt"
        self.records: list[Record] = []
        self._optimizers: list[dict[str, Any]] = []
        self._saved_at = time.monotonic()

    def restore(self, module: Pair) -> bool:
        if self.path is None or not self.path.exists():
            return False
        saved = torch.load(self.path, map_location="cpu", weights_only=True)
        module.load_state_dict(saved["model"])
        self.records, self._optimizers = saved["records"], saved["optimizers"]
        for record in self.records:
            self.stages.log(record)
        self._review(module)
        return True

    def _review(self, module: Pair) -> None:
        if self.stopping and module.schedule.plateau is None:
            found = plateau([record["generator_loss"] for record in self.records], self.stopping)
            module.schedule = replace(module.schedule, plateau=found)

    def bar(self, rounds: int) -> tqdm:
        hidden = None if self.stages.hardware.progress_bar else True  # None hides it where nobody watches
        self._bar = tqdm(
            desc=self.name, total=rounds, initial=len(self.records), unit="round", leave=False, disable=hidden
        )
        return self._bar

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for optimizer, state in zip(trainer.optimizers, self._optimizers, strict=False):
            optimizer.load_state_dict(state)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        measured = {name if name == "bytes_sent" else f"{name}_loss": float(value) for name, value in outputs.items()}
        self._check(pl_module, [value for name, value in measured.items() if name != "bytes_sent"])
        self.records.append({"stage": self.name, "round": len(self.records), **measured})
        self.stages.log(self.records[-1])
        self._bar.set_postfix(loss=f"{measured['generator_loss']:.4f}", refresh=False)
        self._bar.update()
        assert isinstance(pl_module, Pair)
        self._review(pl_module)
        trainer.should_stop = len(self.records) >= pl_module.schedule.end
        if time.monotonic() - self._saved_at >= self.stages.hardware.checkpoint_seconds:
            self._save(trainer, pl_module)

    def _check(self, module: LightningModule, losses: Sequence[float]) -> None:
        """A run that blew up can settle again at a finite loss, so the weights are watched too."""
        weight = float(torch.nn.utils.get_total_norm([p.detach() for p in module.parameters() if p.numel()], math.inf))
        if not (weight < LARGEST_WEIGHT and all(abs(loss) < LARGEST_LOSS for loss in losses)):
            raise TrainingError(
                f'The loss diverged in round {len(self.records) + 1} of the stage "{self.name}": it is '
                f"{losses[0]:.3g}, and a weight has reached {weight:.3g}. Lower that stage's learning rate: "
                "federation.lr, latents.lr, critics.lr or critics.generator_lr."
            )

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save(trainer, pl_module)

    def _save(self, trainer: Trainer, module: LightningModule) -> None:
        if self.path is not None:
            optimizers = [optimizer.state_dict() for optimizer in trainer.optimizers]
            draft = self.path.with_suffix(".draft")
            torch.save({"model": module.state_dict(), "optimizers": optimizers, "records": self.records}, draft)
            draft.replace(self.path)
            self._saved_at = time.monotonic()


class _Rounds:
    """An epoch of one item: the round's number and its batches. Each round has its own seed, so resuming is exact."""

    def __init__(self, stage: _Stage, batches: Batches) -> None:
        self.stage, self.batches = stage, batches

    def __len__(self) -> int:
        return 1

    def __iter__(self) -> Iterator[tuple[int, Iterator[Any]]]:
        round_ = len(self.stage.records)
        yield round_, self._seeded(round_)

    def _seeded(self, round_: int) -> Iterator[Any]:
        with seeded(self.stage.stages.seed, self.stage.name, round_):
            yield from self.batches(round_)


@contextmanager
def _quiet_lightning() -> Iterator[None]:
    """Lightning announces the hardware, and advertises, at each of our stages."""
    loggers = [
        logging.getLogger(name)
        for name in ("lightning.pytorch.utilities.rank_zero", "lightning.pytorch.accelerators.cuda")
    ]
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"lightning\.")
        try:
            for logger in loggers:
                logger.setLevel(logging.WARNING)
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)
