"""What it takes to be one job of a sweep."""

import hashlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from hydra.core.hydra_config import HydraConfig

from fedcm_lightning.cli.command import warned
from fedcm_lightning.config.section import Config
from fedcm_lightning.config.settings import Settings
from fedcm_lightning.storage.folder import MANIFEST
from fedcm_lightning.sweeps.jobs import RECORD, FigureSpec, Job, read_jobs, tracked

SEARCH_HOLDOUT = 0.2  # a search needs a score, so it never goes without held-out rows


@contextmanager
def sweep_job(config: Config) -> Iterator[None]:
    """Complete `config` for the job, keep its record in its `output_dir`, and hold a GPU for it if it wants one."""
    hydra, folder = HydraConfig.get(), Path(config["output_dir"])
    print(f"\nJob {hydra.job.num}: {' '.join(hydra.overrides.task)}", flush=True)
    stated = _stated()
    if "optuna" in hydra.sweeper["_target_"]:
        config["holdout"] = config["holdout"] or SEARCH_HOLDOUT
    if config["logger"].get("name") == "wandb":
        config["logger"]["group"] = config["logger"].get("group") or _sweep_name(Path(hydra.sweep.dir))
    job = Job(
        settings=stated, figure=FigureSpec.of(config.get("figure")), federated=bool(config["federation"]["share"])
    )
    with tracked(job, folder), ExitStack() as stack:
        if (hardware := config["trainer"]).get("accelerator") == "gpu":
            from fedcm_lightning.sweeps.devices import free_gpu

            wanted = hardware["device"] if hardware["device"] or "trainer.device" in stated else None
            hardware["device"] = stack.enter_context(free_gpu(wanted, Settings.of(config).trainer.jobs_per_gpu))
        yield
        job.warnings = warned()


def finished_before(folder: Path) -> bool:
    """Whether an earlier run of the sweep finished this very job."""
    if not ((folder / RECORD).exists() and (folder / MANIFEST).exists()):
        return False
    job = read_jobs(folder)[folder]
    same = {key: value for key, value in job.settings.items() if key != "overwrite"} == _stated()
    return same and job.status == "finished"


def _stated() -> dict[str, str]:
    pairs = (each.partition("=") for each in HydraConfig.get().overrides.task)
    return {key.lstrip("+"): value for key, _, value in pairs}


def _sweep_name(folder: Path) -> str:
    """Folders of one name in different places hold different sweeps."""
    place = folder.resolve()
    return f"{place.name}-{hashlib.sha256(bytes(place)).hexdigest()[:6]}"
