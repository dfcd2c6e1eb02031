"""`fedcm-train`."""

import io
import secrets
import time
import warnings
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hydra.core.hydra_config import HydraConfig

from fedcm_lightning.cli.command import command, importing, in_sweep, warn
from fedcm_lightning.cli.job import finished_before, sweep_job
from fedcm_lightning.config.composing import name_for_wandb
from fedcm_lightning.config.section import Config
from fedcm_lightning.config.settings import HELD_OUT_LOSS
from fedcm_lightning.errors import ConfigError, DataError
from fedcm_lightning.findings import abridged

if TYPE_CHECKING:
    from fedcm_lightning.api.preparing import Prepared


@command("train")
def main(config: Config) -> float | None:
    """Returns the held-out loss, for a search to minimise."""
    name_for_wandb(config, HydraConfig.get().overrides.task)
    if config["check_only"] or not in_sweep():
        return _train(config)
    if config["trainer"].get("devices") not in (None, 1) or (config["trainer"].get("num_nodes") or 1) > 1:
        raise ConfigError("Each job of a sweep has one device. launcher=joblib runs them side by side on several.")
    config["output_dir"] = run_folder(config)
    if not config["overwrite"] and finished_before(folder := Path(config["output_dir"])):
        from fedcm_lightning.sweeps.summary import logged_results

        print(f"{folder} has finished before, and is left as it is. overwrite=true trains it again.")
        return logged_results(folder).get(HELD_OUT_LOSS)
    with sweep_job(config):
        return _train(config)


def _train(config: Config) -> float | None:
    with importing():
        from lightning.pytorch.utilities import rank_zero_only

        from fedcm_lightning.api import fitting

    if vars(rank_zero_only)["rank"] and config["trainer"].get("devices"):  # the first process says it all
        with redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
            fitting.train(fitting.prepare(config))
        return None
    try:
        prepared = fitting.prepare(config)
    except DataError as error:
        if config["dataset"].get("name") != "csv" or _chose_a_graph():
            raise
        raise DataError(
            f"{error} No graph was chosen, so it is the example's: add graph=file graph.path=FILE, or graph=discovered."
        ) from error
    if config["check_only"]:
        return None
    folder = config["output_dir"] if in_sweep() else run_folder(config)
    settings = prepared.settings.model_copy(update={"output_dir": folder})
    prepared = replace(prepared, config=prepared.config | {"output_dir": folder}, settings=settings)
    run, effect, scores = fitting.train(prepared)
    warn([*abridged(run.warnings), *(effect.warnings if effect else ())])
    if effect:
        print(f"\n{effect}")
    if "truth/effect" in scores:
        print(f"True effect: {scores['truth/effect']:.4g}")
        _print_association(prepared)
    if HELD_OUT_LOSS in scores:
        print(f"\nHeld-out loss: {scores[HELD_OUT_LOSS]:.5g} nats a row")
    print(f"\nThe run is in {folder}. Its sites/ folder holds the sites' rows, and only you can read it.")
    return scores.get(HELD_OUT_LOSS)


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
    return str(Path("runs") / (time.strftime("%Y-%m-%d_%H-%M-%S_") + secrets.token_hex(4)))


def _print_association(prepared: "Prepared") -> None:
    """What a plain comparison of the rows would have said."""
    query = prepared.settings.question
    assert query is not None
    before, after = query.values or (0, 1)
    tables = (each[[query.treatment, query.outcome]].astype(float) for each in prepared.source.tables.values())
    sums = (
        each.groupby(query.treatment)[query.outcome].agg(["sum", "count"]).reindex([before, after]) for each in tables
    )
    total: Any = sum(each.fillna(0) for each in sums)
    if total["count"].all():
        print(f"Naive association: {(total['sum'] / total['count']).diff().iloc[1]:.4g}")
