"""`fedcm-train`."""

import tempfile
import time
from pathlib import Path
from typing import TYPE_CHECKING

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode

from fedcm_lightning.cli.command import command, warn
from fedcm_lightning.errors import FedcmError
from fedcm_lightning.settings import Config

if TYPE_CHECKING:
    from fedcm_lightning.pipeline import Prepared


@command("train")
def main(config: Config) -> None:
    from fedcm_lightning import pipeline
    from fedcm_lightning.recording import query_of

    prepared = pipeline.prepare(config, say=print)
    if config["check_only"]:
        return
    prepared.config["output_dir"] = folder = run_folder(config)
    if (hydra := HydraConfig.get()).mode == RunMode.MULTIRUN and config["logger"]["name"] == "wandb":
        config["logger"]["group"] = config["logger"]["group"] or Path(hydra.sweep.dir).name
    run, effect = pipeline.train(prepared, say=print)
    warn(dict.fromkeys([*run.warnings, *(effect.warnings if effect else ())]))
    if effect:
        print(f"\n{effect}")
        _compare(prepared, query_of(config) or {})
    print(f"\nThe run is in {folder}")


def run_folder(config: Config) -> str:
    """Each job of a sweep gets its own subfolder, unless `output_dir` already tells the jobs apart."""
    hydra, stated = HydraConfig.get(), config["output_dir"]
    if hydra.mode == RunMode.MULTIRUN:
        if stated is None:
            return str(Path(hydra.sweep.dir) / hydra.sweep.subdir)
        varies = any(each.startswith("output_dir=") and "${" in each for each in hydra.overrides.task)
        return str(stated if varies else Path(str(stated)) / str(hydra.job.num))
    if stated is not None:
        return str(stated)
    Path("runs").mkdir(exist_ok=True)
    return str(Path("runs") / Path(tempfile.mkdtemp(prefix=time.strftime("%Y-%m-%d_%H-%M-%S_"), dir="runs")).name)


def _compare(prepared: "Prepared", query: Config) -> None:
    """On simulated data, print the true effect and what a plain comparison of the rows would have said."""
    import pandas as pd

    treatment, outcome, truth = query["treatment"], query["outcome"], prepared.source.truth
    if truth is None or not isinstance(treatment, str) or query.get("level") is not None:
        return
    before, after = query.get("values") or (0, 1)
    try:
        value = truth(treatment, outcome, (before, after))
    except FedcmError:  # the model has no closed form for this effect
        return
    if value is not None:
        print(f"True effect: {value:.4g}")
    means = (
        pd.concat(prepared.source.tables.values())[[treatment, outcome]]
        .astype(float)
        .groupby(treatment)[outcome]
        .mean()
    )
    if before in means.index and after in means.index:
        print(f"Naive association: {means[after] - means[before]:.4g}")
