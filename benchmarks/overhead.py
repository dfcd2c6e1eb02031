"""What the framework adds to the steps, and what compiling would gain."""

import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch
from lightning import Callback

from benchmarks.accuracy import FRONT_DOOR
from benchmarks.harness import Bench, adjusted, main, show, timed
from benchmarks.trust import COVARIATES, confounded_rows
from fedcm_lightning.api import fitting as pipeline
from fedcm_lightning.api.preparing import Prepared
from fedcm_lightning.config.composing import compose_config
from fedcm_lightning.data.synthetic import front_door_example
from fedcm_lightning.models.pair import Losses, Pair
from fedcm_lightning.run.loggers import open_loggers
from fedcm_lightning.training.stage import Stage
from fedcm_lightning.training.stages import Stages
from fedcm_lightning.training.trained import Trained

WANDB = ["logger=wandb", "logger.offline=true"]
WANDB += ["logger.settings={silent:true,x_disable_stats:true,x_disable_meta:true,x_disable_machine_info:true}"]


class BareLoop(Stages):
    """The same steps and averages, with no trainer, log, check or checkpoint."""

    def run(self, stage: Stage, callbacks: Sequence[Callback] = ()) -> int:
        pair, optimizers = stage.pair.train(), stage.pair.configure_optimizers()
        for number in range(pair.schedule.rounds):
            round_ = stage.round(number, self.seed)
            pair.local_update(round_.batches, optimizers, number)
            for loop in callbacks:
                loop.average(stage, optimizers, number, self.ranks)
        return pair.schedule.rounds


def studies() -> dict[str, tuple[pd.DataFrame, str, int]]:
    return {
        "embedded example": (front_door_example().sample(5000), FRONT_DOOR, 5),
        "back door, 4 covariates": (confounded_rows(0, extra_for_sex=0), adjusted(COVARIATES, "t", "y"), 3),
    }


def prepare(table: pd.DataFrame, graph: str, sites: int, overrides: Sequence[str] = ()) -> Prepared:
    config = compose_config(["dataset=csv", f"dataset.sites={sites}", "trainer.progress_bar=false", *overrides])
    return pipeline.prepare(config | {"graph": {"edges": graph, "path": None}}, table)


def train(prepared: Prepared, stages: Callable[..., Stages], *arguments: Any) -> Trained:
    """All the stages, without the checks that follow them. A prepared study can be trained once."""
    with patch("fedcm_lightning.study.diagnose", return_value=[]):
        prepared.study.run(stages(prepared.settings.trainer, prepared.settings.seed, *arguments))
    return prepared.sites.trained


def framed(prepared: Prepared) -> Trained:
    with tempfile.TemporaryDirectory() as name, open_loggers(prepared.settings, prepared.config, Path(name)) as loggers:
        return train(prepared, Stages, loggers, Path(name))


def time_fit(fit: Callable[[], Trained]) -> tuple[torch.Tensor, float, float]:
    """The fitted weights, the CPU seconds of the fit, and those of the sites' steps within it."""
    update, spent = Pair.local_update, []

    def timed_update(*arguments: Any) -> Losses:
        losses, seconds = timed(partial(update, *arguments))
        spent.append(seconds)
        return losses

    with patch.object(Pair, "local_update", timed_update):
        trained, seconds = timed(fit)
    return torch.nn.utils.parameters_to_vector(trained.dcm.parameters()).detach(), seconds, sum(spent)


def overhead(bench: Bench) -> None:
    """A shared machine's speed drifts by more than the overhead, so each fit is measured in units of its own steps.

    The steps are the same code with the same optimisers in every way, and end at the same weights.
    """
    for name, study in studies().items():
        ways = [(partial(train, stages=BareLoop), []), (framed, []), (framed, WANDB)]
        runs = [
            [time_fit(partial(way, prepare(*study, [*logger, *bench.overrides]))) for way, logger in ways]
            for _ in bench.seeds(5)
        ]
        bare, csv, wandb = np.median([[seconds / steps for _, seconds, steps in each] for each in runs], 0)
        show(
            name,
            bare_seconds=np.median([each[0][1] for each in runs]),
            added_with_csv=csv / bare - 1,
            added_with_wandb=wandb / bare - 1,
            weights_apart=np.ptp([weights for weights, *_ in runs[0]], axis=0).max(),
        )


class CompiledLoop(BareLoop):
    def run(self, stage: Stage, callbacks: Sequence[Callback] = ()) -> int:
        if stage.name == "critics":  # a compiled graph has no second derivative, which the gradient penalty needs
            return super().run(stage, callbacks)
        with patch.object(stage.pair, "losses", torch.compile(stage.pair.losses)):
            return super().run(stage, callbacks)


def compiled(bench: Bench) -> None:
    """Wall-clock time, since the compiler has processes of its own. The second fit finds its kernels ready."""
    for name, study in studies().items():
        seconds = []
        for loop in (BareLoop, BareLoop, CompiledLoop, CompiledLoop):
            prepared, started = prepare(*study, bench.overrides), time.perf_counter()
            train(prepared, loop)
            seconds.append(time.perf_counter() - started)
        show(f"{name}, compiled over eager", first_fit=seconds[2] / seconds[1], second_fit=seconds[3] / seconds[1])
        torch.compiler.reset()


if __name__ == "__main__":
    main(__doc__, {each.__name__: each for each in (overhead, compiled)})
