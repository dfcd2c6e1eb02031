"""Running a stage of training through Lightning's trainer."""

import logging
import math
import signal
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, LightningDataModule, Trainer
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.pytorch.callbacks import Checkpoint, ModelCheckpoint, ModelSummary, ProgressBar, Timer
from lightning.pytorch.loggers import Logger
from lightning.pytorch.profilers import AdvancedProfiler, PyTorchProfiler, SimpleProfiler
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from lightning.pytorch.utilities.exceptions import SIGTERMException

from fedcm_lightning.config.trainer import Hardware
from fedcm_lightning.errors import ConfigError
from fedcm_lightning.findings import Finding
from fedcm_lightning.training.callbacks import History, Record, Resumable, RoundBar, metric_names
from fedcm_lightning.training.checkpoints import last_whole
from fedcm_lightning.training.module import StageModule
from fedcm_lightning.training.ranks import Ranks
from fedcm_lightning.training.stage import Stage


def find_device(hardware: Hardware) -> torch.device:
    if hardware.accelerator == "cpu" or (hardware.accelerator == "auto" and not torch.cuda.is_available()):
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
    callbacks: Callable[[], list[Callback]] = list  # the user's, made anew for each stage
    folder: Path | None = None
    history: list[Record] = field(default_factory=list)
    ranks: Ranks = field(default_factory=Ranks)
    module: StageModule = field(default_factory=StageModule)
    data: LightningDataModule | None = None
    notes: list[Finding] = field(default_factory=list)
    _passed: list[Path] = field(default_factory=list, init=False)
    _savers: list[ModelCheckpoint] = field(default_factory=list, init=False)  # of the stage before

    def __post_init__(self) -> None:
        self._deadline = time.monotonic() + _seconds(self.hardware.max_time)

    def run(self, stage: Stage, callbacks: Sequence[Callback] = ()) -> int:
        """Train until the schedule ends or something stops it, and give the number of rounds."""
        hardware, rounds = self.hardware, stage.pair.schedule.rounds
        kept = self.checkpoints and hardware.enable_checkpointing is not False
        path = self.checkpoints / f"{stage.name}.ckpt" if self.checkpoints and kept else None
        resumed = self.ranks.first(last_whole(path, self._passed) if path and not self.ranks.rank else None)
        self._passed += [path] if path else []
        own, history = self._own_callbacks(stage), self.begin(stage, self.module)
        resumable = [Resumable(path, hardware.checkpoint_seconds, self.ranks)] if path else []
        with quiet_lightning(), _interruptible(), _torch_flags_kept():
            trainer = Trainer(
                **self._placement(),
                precision="32-true",  # the pair casts its own products
                max_epochs=min(rounds, int(hardware.fast_dev_run or rounds)),
                min_epochs=min(rounds, hardware.fewest_rounds),
                callbacks=[*callbacks, history, *own, *resumable],
                logger=list(self.loggers) or False,
                num_sanity_val_steps=0,
                limit_val_batches=int(stage.validates and any(not isinstance(each, RoundBar) for each in own)),
                default_root_dir=self.folder,
                enable_checkpointing=any(isinstance(each, Checkpoint) for each in own),
                enable_progress_bar=any(isinstance(each, ProgressBar) for each in own),
                enable_model_summary=hardware.enable_model_summary
                or any(isinstance(each, ModelSummary) for each in own),
                **self._passed_on(stage),
            )
            trainer.fit(self.module, datamodule=self.data, ckpt_path=resumed, weights_only=True)
        return self.end(self.module)

    def begin(self, stage: Stage, module: StageModule) -> History:
        """Ready `module` for a trainer's fit, which needs the callback that this gives."""
        stage.pair.hardware = self.hardware
        module.begin(stage, history := History(stage, self.history, self.ranks, self._deadline), self.seed)
        return history

    def end(self, module: StageModule) -> int:
        module.settle()
        module.pair.trainer, done = None, len(module.history.records)
        timers = (each for each in module.trainer.callbacks if isinstance(each, Timer))  # type: ignore[attr-defined]
        late = module.history.timed_out or self.ranks.first(any((each.time_remaining() or 0) < 0 for each in timers))
        limit = "trainer.fast_dev_run" if self.hardware.fast_dev_run else "its time limit" if late else None
        if limit and done < module.pair.schedule.end:
            text = f"Training was cut short by {limit}, so the model and its answers may be far off."
            self.notes.append(Finding("cut_short", text))
        return done

    def _own_callbacks(self, stage: Stage) -> list[Callback]:
        """The user's, but for those that wait for a metric that this stage lacks."""
        names, hardware = (None, *metric_names(stage.name, stage.validates)), self.hardware
        own = [each for each in self.callbacks() if getattr(each, "monitor", None) in names]
        savers = [each for each in own if isinstance(each, ModelCheckpoint)]
        for each, earlier in zip_longest(savers, self._savers[: len(savers)]):
            each.filename = f"{stage.name}-{each.filename or '{epoch}-{step}'}"
            each.last_model_path = earlier.last_model_path if earlier else ""  # all stages share one `last.ckpt`
        self._savers = savers or self._savers
        shown = hardware.progress_bar if hardware.enable_progress_bar is None else hardware.enable_progress_bar
        if shown and not self.ranks.rank and not any(isinstance(each, ProgressBar) for each in own):
            own.append(RoundBar(stage.name))
        return own

    def _placement(self) -> dict[str, Any]:
        device, hardware = find_device(self.hardware), self.hardware
        if self.ranks.size > 1:
            nodes = hardware.num_nodes or 1
            several = {"devices": hardware.devices or "auto", "num_nodes": nodes, "strategy": _ResidentRanks()}
            return {"accelerator": device.type} | several
        return {
            "accelerator": device.type,
            "devices": [device.index] if device.type == "cuda" else 1,
            "strategy": _Resident(device),
            "plugins": [LightningEnvironment()],
        }

    def _passed_on(self, stage: Stage) -> dict[str, Any]:
        stated = {key: each for key, each in self.hardware.stated.items() if key in Hardware.PASSED_ON}
        if name := stated.get("profiler"):
            kind = {"simple": SimpleProfiler, "advanced": AdvancedProfiler, "pytorch": PyTorchProfiler}[name]
            stated["profiler"] = kind(self.folder, f"profile-{stage.name}") if self.folder else kind()
        return {"log_every_n_steps": 1} | stated


def _seconds(limit: str | Mapping[Any, float] | None) -> float:
    return math.inf if limit is None else Timer(limit).time_remaining() or 0.0  # type: ignore[arg-type]


class _Resident(SingleDeviceStrategy):
    """Leaves the model on its device after a stage, where the next stage's views of it and its rows already are."""

    def teardown(self) -> None:
        pass


class _ResidentRanks(DDPStrategy):
    """The same in several processes. They have different sites, so no gradient is shared between them."""

    def configure_ddp(self) -> None:
        pass

    def teardown(self) -> None:
        pass


@contextmanager
def _torch_flags_kept() -> Iterator[None]:
    """A trainer's `deterministic` and `benchmark` would outlast it, into a sweep's next job."""
    strict, warns = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    benchmark = torch.backends.cudnn.benchmark
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = benchmark
        if (strict, warns) != (
            torch.are_deterministic_algorithms_enabled(),
            torch.is_deterministic_algorithms_warn_only_enabled(),
        ):
            torch.use_deterministic_algorithms(strict, warn_only=warns)


@contextmanager
def _interruptible() -> Iterator[None]:
    """Lightning exits with status 0 on SIGTERM, as if the run were finished. On Ctrl-C it exits even from a notebook,
    and ignores each later one.
    """
    handler = signal.getsignal(signal.SIGINT)
    try:
        yield
    except SIGTERMException:
        raise SystemExit(128 + signal.SIGTERM) from None
    except SystemExit as error:
        if not isinstance(error.__context__, KeyboardInterrupt):
            raise
        signal.signal(signal.SIGINT, handler)
        raise KeyboardInterrupt from None


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Lightning announces the hardware, and advertises, at each of our stages."""
    loggers = [
        logging.getLogger(name)
        for name in (
            "lightning.pytorch.utilities.rank_zero",
            "lightning.pytorch.accelerators.cuda",
            "lightning.pytorch.callbacks.early_stopping",
            "lightning.fabric.utilities.distributed",
        )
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
