"""`fedcm-train`."""

import tempfile
import time
from pathlib import Path
from typing import TYPE_CHECKING

from hydra.core.hydra_config import HydraConfig

from fedcm_lightning.cli.command import command, in_sweep, warn
from fedcm_lightning.cli.job import finished_before, sweep_job
from fedcm_lightning.errors import DataError
from fedcm_lightning.settings import Config

if TYPE_CHECKING:
    from fedcm_lightning.pipeline import Prepared


@command("train")
def main(config: Config) -> float | None:
    """Returns the held-out loss, for a search to minimise."""
    if config["check_only"] or not in_sweep():
        return _train(config)
    config["output_dir"] = run_folder(config)
    if not config["overwrite"] and finished_before(folder := Path(config["output_dir"])):
        from fedcm_lightning.sweeps.holdout import LOSS
        from fedcm_lightning.sweeps.summary import logged_results

        print(f"{folder} has finished before, and is left as it is. overwrite=true trains it again.")
        return logged_results(folder).get(LOSS)
    with sweep_job(config):
        return _train(config)


def _train(config: Config) -> float | None:
    from fedcm_lightning import pipeline
    from fedcm_lightning.recording import query_of
    from fedcm_lightning.sweeps.holdout import LOSS

    try:
        prepared = pipeline.prepare(config, say=print)
    except DataError as error:
        if config["dataset"]["name"] != "csv" or _chose_a_graph():
            raise
        raise DataError(
            f"{error} No graph was chosen, so it is the example's: add graph=file graph.path=FILE, or graph=discovered."
        ) from error
    if config["check_only"]:
        return None
    prepared.config["output_dir"] = folder = config["output_dir"] if in_sweep() else run_folder(config)
    scores: dict[str, float] = {}
    run, effect = pipeline.train(prepared, print, scores.update)
    warn(dict.fromkeys([*run.warnings, *(effect.warnings if effect else ())]))
    if effect:
        print(f"\n{effect}")
    if "truth/effect" in scores:
        print(f"True effect: {scores['truth/effect']:.4g}")
        _print_association(prepared, query_of(config) or {})
    if LOSS in scores:
        print(f"\nHeld-out loss: {scores[LOSS]:.5g} nats a row")
    print(f"\nThe run is in {folder}")
    return scores.get(LOSS)


def _chose_a_graph() -> bool:
    hydra = HydraConfig.get()
    return hydra.runtime.choices["graph"] != "frontdoor" or any(
        each.startswith("graph") for each in hydra.overrides.task
    )


def run_folder(config: Config) -> str:
    """Each job of a sweep gets its own subfolder, unless `output_dir` already tells the jobs apart."""
    hydra, stated = HydraConfig.get(), config["output_dir"]
    if in_sweep():
        if stated is None:
            return str(Path(hydra.sweep.dir) / hydra.sweep.subdir)
        varies = any(each.startswith("output_dir=") and "${" in each for each in hydra.overrides.task)
        return str(stated if varies else Path(str(stated)) / str(hydra.job.num))
    if stated is not None:
        return str(stated)
    Path("runs").mkdir(exist_ok=True)
    return str(Path("runs") / Path(tempfile.mkdtemp(prefix=time.strftime("%Y-%m-%d_%H-%M-%S_"), dir="runs")).name)


def _print_association(prepared: "Prepared", query: Config) -> None:
    """What a plain comparison of the rows would have said."""
    import pandas as pd

    treatment, outcome = query["treatment"], query["outcome"]
    before, after = query.get("values") or (0, 1)
    means = (
        pd.concat(prepared.source.tables.values())[[treatment, outcome]]
        .astype(float)
        .groupby(treatment)[outcome]
        .mean()
    )
    if before in means.index and after in means.index:
        print(f"Naive association: {means[after] - means[before]:.4g}")
