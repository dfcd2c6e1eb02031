"""Running a stage of training through Lightning's trainer."""

import logging
import signal
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.pytorch.callbacks import Checkpoint, ModelSummary, ProgressBar
from lightning.pytorch.loggers import Logger
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch import Tensor
from torch.optim import Optimizer

from fedcm_lightning.config.randomness import seeded
from fedcm_lightning.config.settings import Hardware, Stopping
from fedcm_lightning.errors import ConfigError
from fedcm_lightning.models.pair import Pair, Round
from fedcm_lightning.training.callbacks import History, Record, Resumable, RoundBar, metric_names
from fedcm_lightning.training.checkpoints import last_whole

Batches = Callable[[int], Iterable[Any]]


@dataclass
class Stage:
    """A pair on its schedule. `shared` has, for each part that is averaged, its `(conditionals, sites)` rows."""

    name: str
    pair: Pair
    batches: Batches = lambda round_: ()
    shared: dict[Pair, Tensor] = field(default_factory=dict)
    stopping: Stopping | None = None
    validates: bool = False
    after_restoring: Callable[[], None] = lambda: None

    def weights(self) -> dict[str, Tensor]:
        """The shared tensors, named by the number of their part and their path in it."""
        named = (
            (f"{index}.{path}", each)
            for index, part in enumerate(self.shared)
            for path, each in part.shared_tensors().items()
        )
        return {name: each for name, each in named if each.numel()}

    def update(self, optimizers: Sequence[Optimizer]) -> dict[str, Tensor]:
        """All that a site sends after a round, as `(conditionals, sites, ...)` views that can be written back to.

        The optimiser's moments travel with the weights. Left at home, they make each site rescale its steps in its own
        way, and the average then settles away from the pooled fit.
        """
        found: dict[str, Tensor] = {}
        for name, weight in self.weights().items():
            states = (state for each in optimizers for state in each.state.get(weight, {}).items())
            moments = {
                f"{name}/{key}": each for key, each in states if torch.is_tensor(each) and each.shape == weight.shape
            }
            found |= {name: weight.detach(), **moments}
        return {name: each.unflatten(0, (len(self.rows(name)), -1)) for name, each in found.items()}

    def rows(self, name: str) -> Tensor:
        """Those that weigh the sites in the average of one tensor of the `update`."""
        return [*self.shared.values()][int(name.partition(".")[0])]

    def round(self, number: int, seed: int) -> Round:
        """Each round has its own seed, so resuming is exact, and a site steps alike wherever it runs."""

        def batches() -> Iterator[Any]:
            with seeded(seed, self.name, number):
                yield from self.batches(number)

        return Round(number, batches())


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
    callbacks: Callable[[], list[Callback]] = list  # the user's, made anew for each stage
    folder: Path | None = None
    history: list[Record] = field(default_factory=list)
    _passed: list[Path] = field(default_factory=list, init=False)

    def run(self, stage: Stage, callbacks: Sequence[Callback] = ()) -> int:
        """Train until the schedule ends or something stops it, and give the number of rounds."""
        path, hardware = self.checkpoints and self.checkpoints / f"{stage.name}.ckpt", self.hardware
        history = History(stage.name, stage.stopping, self.history)
        names = (None, *metric_names(stage.name, stage.validates))
        own = [each for each in self.callbacks() if getattr(each, "monitor", None) in names]
        if hardware.progress_bar and not any(isinstance(each, ProgressBar) for each in own):
            own.append(RoundBar(stage.name))
        stage.pair.precision = hardware.precision
        resumed = path and last_whole(path, self._passed)
        self._passed += [path] if path else []
        with _quiet_lightning(), _interruptible():
            trainer = Trainer(
                accelerator=hardware.accelerator,
                devices=[hardware.device] if hardware.accelerator == "gpu" else 1,
                strategy=_Resident(find_device(hardware)),
                precision=hardware.precision,
                max_epochs=stage.pair.schedule.rounds,
                callbacks=[
                    *callbacks,
                    history,
                    *own,
                    *([Resumable(path, hardware.checkpoint_seconds)] if path else []),
                ],
                plugins=[LightningEnvironment()],
                logger=list(self.loggers) or False,
                log_every_n_steps=1,
                num_sanity_val_steps=0,
                limit_val_batches=int(stage.validates and any(not isinstance(each, RoundBar) for each in own)),
                default_root_dir=self.folder,
                enable_checkpointing=any(isinstance(each, Checkpoint) for each in own),
                enable_progress_bar=any(isinstance(each, ProgressBar) for each in own),
                enable_model_summary=any(isinstance(each, ModelSummary) for each in own),
            )
            rounds = _Rounds(stage, self.seed, history, restored=bool(resumed))
            trainer.fit(stage.pair.train(), rounds, [0], ckpt_path=resumed, weights_only=True)
        rounds.settle()
        stage.pair.trainer = None
        return len(history.records)


class _Resident(SingleDeviceStrategy):
    """Leaves the model on its device after a stage, where the next stage's views of it and its rows already are."""

    def teardown(self) -> None:
        pass


class _Rounds:
    """An epoch of one item: the next round."""

    def __init__(self, stage: Stage, seed: int, history: History, restored: bool) -> None:
        self.stage, self.seed, self.history, self.restored = stage, seed, history, restored

    def __len__(self) -> int:
        return 1

    def __iter__(self) -> Iterator[Round]:
        self.settle()
        yield self.stage.round(len(self.history.records), self.seed)

    def settle(self) -> None:
        if self.restored:
            with seeded(self.seed, self.stage.name, "restored"):
                self.stage.after_restoring()
        self.restored = False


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
def _quiet_lightning() -> Iterator[None]:
    """Lightning announces the hardware, and advertises, at each of our stages."""
    loggers = [
        logging.getLogger(name)
        for name in (
            "lightning.pytorch.utilities.rank_zero",
            "lightning.pytorch.accelerators.cuda",
            "lightning.pytorch.callbacks.early_stopping",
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
