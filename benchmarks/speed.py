"""What the framework adds to the steps, how time and memory grow, and what compiling would gain."""

import multiprocessing
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch
from lightning import Callback

from benchmarks.accuracy import FRONT_DOOR
from benchmarks.harness import WARM_UP, Bench, adjusted, main, peak_memory, random_graph, show, timed
from benchmarks.trust import COVARIATES, confounded_rows
from fedcm_lightning import pipeline
from fedcm_lightning.config import compose_config
from fedcm_lightning.data.synthetic import DiscreteSCM, LinearSCM, front_door_example
from fedcm_lightning.models.pair import Losses, Pair
from fedcm_lightning.randomness import seeded
from fedcm_lightning.training.loggers import open_loggers
from fedcm_lightning.training.stages import Batches, Stages
from fedcm_lightning.training.trained import Trained, simulate

BASE = {"rows": 1000, "sites": 3, "variables": 4}
WANDB = ["logger=wandb", "logger.offline=true"]
WANDB += ["logger.settings={silent:true,x_disable_stats:true,x_disable_meta:true,x_disable_machine_info:true}"]


class BareLoop(Stages):
    """The same steps and averages, with no trainer, log, check or checkpoint."""

    def run(
        self, name: str, module: Pair, batches: Batches, callbacks: Sequence[Callback] = (), *_: Any, **__: Any
    ) -> None:
        optimizers = module.configure_optimizers()
        for round_ in range(module.schedule.rounds):
            with seeded(self.seed, name, round_):
                losses = module.local_update(batches(round_), optimizers, round_)
            for fedavg in callbacks:
                fedavg.on_train_batch_end(SimpleNamespace(optimizers=optimizers), module, losses, (round_,), 0)


def studies() -> dict[str, tuple[pd.DataFrame, str, int]]:
    return {
        "embedded example": (front_door_example().sample(5000), FRONT_DOOR, 5),
        "back door, 4 covariates": (confounded_rows(0, extra_for_sex=0), adjusted(COVARIATES, "t", "y"), 3),
    }


def prepare(table: pd.DataFrame, graph: str, sites: int, overrides: Sequence[str] = ()) -> pipeline.Prepared:
    config = compose_config(["dataset=csv", f"dataset.sites={sites}", "trainer.progress_bar=false", *overrides])
    return pipeline.prepare(config | {"graph": {"edges": graph, "path": None}}, table)


def train(prepared: pipeline.Prepared, stages: Callable[..., Stages], *arguments: Any) -> Trained:
    settings = prepared.settings
    return simulate(
        prepared.agreement, prepared.source.tables, settings, stages(settings.trainer, settings.seed, *arguments)
    )


def framed(prepared: pipeline.Prepared, overrides: Sequence[str]) -> Trained:
    with tempfile.TemporaryDirectory() as folder, open_loggers(compose_config(overrides), Path(folder)) as loggers:
        return train(prepared, Stages, loggers, Path(folder))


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
        prepared = prepare(*study, bench.overrides)
        ways = [partial(train, prepared, BareLoop), partial(framed, prepared, []), partial(framed, prepared, WANDB)]
        runs = [[time_fit(way) for way in ways] for _ in bench.seeds(5)]
        bare, csv, wandb = np.median([[seconds / steps for _, seconds, steps in each] for each in runs], 0)
        show(
            name,
            bare_seconds=np.median([each[0][1] for each in runs]),
            added_with_csv=csv / bare - 1,
            added_with_wandb=wandb / bare - 1,
            weights_apart=np.ptp([weights for weights, *_ in runs[0]], axis=0).max(),
        )


def measure_fit(bench: Bench, kind: str, rows: int, sites: int, variables: int) -> tuple[float, float]:
    """CPU seconds, and the megabytes that the fit adds to its process at the peak."""
    graph = random_graph(variables, seed=0)
    levels = dict.fromkeys(graph.nodes, 3)
    model = (
        DiscreteSCM.random(graph, levels) if kind == "discrete" else LinearSCM.random(graph, binary=graph.nodes[::3])
    )
    table = model.sample(rows * sites)
    bench.fit(table[:100], graph.to_text(), 2, WARM_UP)
    (_, seconds), megabytes = peak_memory(partial(timed, partial(bench.fit, table, graph.to_text(), sites)))
    return seconds, megabytes


def scaling(bench: Bench) -> None:
    def in_new_process(kind: str, size: dict[str, int]) -> np.ndarray:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return np.array(pool.submit(measure_fit, bench, kind, **size).result())

    for kind in ("discrete", "mixed"):
        base = in_new_process(kind, BASE)
        show(f"{kind}, {BASE}", seconds=base[0], megabytes=base[1])
        for axis, size in BASE.items():
            seconds, memory = in_new_process(kind, BASE | {axis: 10 * size}) / base
            show(f"{kind}, ten times the {axis}", time=seconds, memory=memory)


class CompiledLoop(BareLoop):
    def run(self, name: str, module: Pair, *arguments: Any, **options: Any) -> None:
        if name == "critics":  # a compiled graph has no second derivative, which the gradient penalty needs
            return super().run(name, module, *arguments, **options)
        module.losses = torch.compile(module.losses)
        super().run(name, module, *arguments, **options)
        del module.losses


def compiled(bench: Bench) -> None:
    """Wall-clock time, since the compiler has processes of its own. The second fit finds its kernels ready."""
    for name, study in studies().items():
        prepared, seconds = prepare(*study, bench.overrides), []
        for loop in (BareLoop, BareLoop, CompiledLoop, CompiledLoop):
            started = time.perf_counter()
            train(prepared, loop)
            seconds.append(time.perf_counter() - started)
        show(f"{name}, compiled over eager", first_fit=seconds[2] / seconds[1], second_fit=seconds[3] / seconds[1])
        torch.compiler.reset()


if __name__ == "__main__":
    main(__doc__, {each.__name__: each for each in (overhead, scaling, compiled)})
