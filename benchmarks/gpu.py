"""Many sites on one GPU: as one batched computation, and stepped one by one. `--set trainer=cpu` tries it without."""

import time
from collections.abc import Callable

import torch

from benchmarks.accuracy import FRONT_DOOR
from benchmarks.harness import Bench, main, show
from benchmarks.overhead import prepare, train
from fedcm_lightning.data.synthetic import LinearSCM, front_door_example
from fedcm_lightning.graph import ADMG
from fedcm_lightning.training.stages import Stages

ROWS, FEW, MANY = 1000, 5, 100


def seconds(bench: Bench, rows: Callable, sites: int) -> float:
    """Wall-clock, of all the stages. They end by copying the model to the host, which waits for the device."""
    prepared = prepare(rows(ROWS * sites), FRONT_DOOR, sites, ["trainer=gpu", *bench.overrides])
    started = time.perf_counter()
    train(prepared, Stages)
    return time.perf_counter() - started


def sites(bench: Bench) -> None:
    """One by one, a hundred sites take a hundred times the steps of one, before anything is averaged."""
    print(torch.cuda.get_device_name() if torch.cuda.is_available() else "No GPU")
    linear = LinearSCM.random(ADMG.parse(FRONT_DOOR), binary=["Z"])
    for name, model in (("discrete", front_door_example()), ("continuous", linear)):
        _, one, few, many = (seconds(bench, model.sample, count) for count in (1, 1, FEW, MANY))  # the first warms up
        show(f"{name} front door", seconds=many, many_over_few=many / few, one_by_one_over_batched=MANY * one / many)


if __name__ == "__main__":
    main(__doc__, {"sites": sites})
