"""The operations of a training step, and what the host reads back, counted on PyTorch's `meta` device.

On a GPU each operation is a launch and each read a wait. Views launch nothing, and a fused optimiser launches once.
`python -m benchmarks.speed steps` prints the counts.
"""

import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from itertools import islice
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fedcm_lightning as fedcm
from fedcm_lightning.data.drawn import scan_example, with_scans
from fedcm_lightning.data.synthetic import front_door_example

aten = torch.ops.aten

BACK_DOOR = "C = A, B\nC -> T -> Y\nC -> Y"
FREE = (aten._unsafe_view, aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided)
BOUNDED = "{type:bounded,low:-20,high:20}"
PRIVATE = ["privacy.epsilon=10", f"dataset.types={{A:{BOUNDED},B:{BOUNDED},T:binary,Y:{BOUNDED}}}"]


class Count(NamedTuple):
    operations: float  # in a step, with its share of those that prepare the round
    reads: int  # in a round


def back_door(rows: int) -> pd.DataFrame:
    a, b, to_t, to_y = np.random.default_rng(0).normal(size=(4, rows))
    return pd.DataFrame({"A": a, "B": b, "T": (t := (a + to_t > 0).astype(int)), "Y": t + a - b + to_y})


def incomplete(rows: int) -> pd.DataFrame:
    return (table := back_door(rows)).assign(A=table["A"].mask(table.index % 5 == 0))


def scans(rows: int) -> pd.DataFrame:
    return with_scans(scan_example().sample(rows), seed=0)


# By name: the table, the rows of a site, the graph and the settings.
STUDIES: dict[str, tuple[Callable[[int], pd.DataFrame], int, str, list[str]]] = {
    "front door": (lambda rows: front_door_example().sample(rows), 300, "Z -> X -> Y; Z <-> Y", []),
    "back door": (back_door, 300, BACK_DOOR, []),
    "imputation": (incomplete, 1500, BACK_DOOR, []),
    "privacy": (back_door, 300, BACK_DOOR, PRIVATE),
    "images": (scans, 12, "X -> I -> Y; X <-> Y", ["dataset.types={I:image}"]),
}


class Counter(TorchDispatchMode):
    """The device holds no values, so a read gets ones, or the index zero."""

    operations = reads = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, kind = kwargs or {}, func.overloadpacket
        if kind is aten._local_scalar_dense and args[0].is_meta:
            self.reads += 1
            return 1.0 if args[0].is_floating_point() else args[0].dtype == torch.bool or 0
        if kind is aten._to_copy and args[0].is_meta and kwargs.get("device") == torch.device("cpu"):
            self.reads += 1
            return torch.ones(args[0].shape, dtype=kwargs.get("dtype", args[0].dtype))
        result = func(*args, **kwargs)
        on_device = any(isinstance(each, torch.Tensor) and each.is_meta for each in tree_leaves((args, result)))
        self.operations += on_device and not func.is_view and kind not in FREE
        return result


class _Trained(Exception):
    """The last stage has been counted, and what follows it needs values."""


def count(study: str, sites: int, overrides: Sequence[str] = (), most_steps: int | None = None) -> dict[str, Count]:
    """By stage, for its last round. One step comes before, to fill what is made only once."""
    from fedcm_lightning.api import fitting as pipeline
    from fedcm_lightning.training.stages import Stages

    make, rows, graph, settings = STUDIES[study]
    counter, counts = Counter(), {}

    def run(stages: Stages, stage: Any, *rest: Any, **_: Any) -> int:
        """The first release's `Stages.run` takes a stage's name, pair and batches apart."""
        name, pair, batches = (stage, *rest[:2]) if isinstance(stage, str) else (stage.name, stage.pair, stage.batches)
        optimizers = pair.configure_optimizers()
        for round_, most in ((0, 1), (pair.schedule.rounds - 1, most_steps)):
            counter.operations, counter.reads, steps = 0, 0, []
            pair.local_update(_noted(islice(batches(round_), most), steps), optimizers, round_)
        counts[name] = Count(round(counter.operations / len(steps), 1), counter.reads)
        if name == "critics":
            raise _Trained
        return pair.schedule.rounds

    def fused_step(optimizer: torch.optim.Optimizer) -> None:
        counter.operations += 1

    def train(*arguments: Any, real: Callable[..., Any] = pipeline.train, **options: Any) -> Any:
        with counter:
            return real(*arguments, **options)

    with ExitStack() as stack:
        for name, module in [*sys.modules.items()]:
            if name.startswith("fedcm_lightning.") and hasattr(module, "find_device"):
                stack.enter_context(patch.object(module, "find_device", lambda hardware: torch.device("meta")))
        for owner, name, stand_in in (
            (Stages, "run", run),
            (torch.optim.Adam, "step", fused_step),
            (pipeline, "train", train),
        ):
            stack.enter_context(patch.object(owner, name, stand_in))
        with suppress(_Trained), warnings.catch_warnings(action="ignore"):
            fedcm.fit(make(rows * sites), graph, overrides=[f"dataset.sites={sites}", *settings, *overrides])
    return counts


def _noted(batches: Iterable[Any], steps: list[None]) -> Iterator[Any]:
    for batch in batches:
        steps.append(None)
        yield batch
