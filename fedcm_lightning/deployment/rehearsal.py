"""`federation.engine=flare`: a whole consortium on this machine, each site in a process that has only its own table."""

import json
import shutil
import socket
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from subprocess import Popen

import pandas as pd
import yaml

from fedcm_lightning.deployment.coordinator import Coordinator
from fedcm_lightning.deployment.flare.processes import running
from fedcm_lightning.deployment.kits import COORDINATOR, POLICY, Kit, provision
from fedcm_lightning.deployment.launching import CHECKPOINT, flare_roll, train
from fedcm_lightning.deployment.ledger import SENT
from fedcm_lightning.deployment.participation import RUNS
from fedcm_lightning.errors import DeploymentError, PolicyError
from fedcm_lightning.settings import Config, Settings
from fedcm_lightning.training import storage
from fedcm_lightning.training.agreement import Say
from fedcm_lightning.training.folder import subfolders
from fedcm_lightning.training.simulation import Trained
from fedcm_lightning.training.stages import Stages

_CONSOLE = "console.txt"
_LINES_SHOWN = 8


def rehearse(config: Config, tables: Mapping[str, pd.DataFrame], stages: Stages, say: Say) -> tuple[Trained, list[str]]:
    """Unlike a deployment, it stops if a site is lost: on one machine, that is a fault to look into."""
    config = config | {"deployment": config["deployment"] | {"min_sites": len(tables)}}
    config["dataset"] = config["dataset"] | {
        "types": _numbered_categories(tables) | (config["dataset"].get("types") or {})
    }
    with tempfile.TemporaryDirectory(prefix="fedcm-", ignore_cleanup_errors=True) as scratch:
        kits = provision(list(tables), "localhost", _free_port(), Path(scratch) / "kits")
        for site, table in tables.items():
            _furnish(kits[site], table)
        say(f"Starting a coordinator and {len(tables)} sites.")
        kit = Kit.open(kits[COORDINATOR], coordinates=True)
        with (
            _services(kits, config, scratch) as services,
            flare_roll(kit, Settings.of(config), _watching(services)) as roll,
        ):
            coordinator = Coordinator(config, roll, (stages.checkpoints or Path(scratch)) / CHECKPOINT, lambda _: None)
            coordinator.agree()
            train(coordinator, stages)
            coordinator.finish()
        trained, notes = storage.gather([kits[site] / RUNS / coordinator.progress.name for site in tables])
        for site, name in subfolders(list(tables)).items() if config["output_dir"] else ():
            (home := Path(config["output_dir"]) / "sites" / name).mkdir(parents=True, exist_ok=True)
            shutil.copy(kits[site] / SENT, home)
    return replace(trained, settings=trained.settings.model_copy(update={"trainer": stages.hardware})), notes


def _free_port() -> int:
    with socket.create_server(("localhost", 0)) as probe:
        return probe.getsockname()[1]


def _numbered_categories(tables: Mapping[str, pd.DataFrame]) -> dict[str, str]:
    """Parquet forgets that a column of numbers is categorical, so the study has to say it."""
    categorical = (each for table in tables.values() for _, each in table.select_dtypes("category").items())
    return {
        str(each.name): "ordinal" if each.cat.ordered else "categorical"
        for each in categorical
        if len(each.cat.categories) > 2 and pd.api.types.is_numeric_dtype(each.cat.categories)
    }


def _furnish(kit: Path, table: pd.DataFrame) -> None:
    """The policy shares everything, but keeps its smallest count."""
    table.to_parquet(kit / "table.parquet", index=False)
    # The labels are clean already: any that differ only by case were meant to.
    dataset = {"path": "table.parquet", "keep_case": list(table.select_dtypes(exclude="number"))}
    policy = {"dataset": dataset, "share": "all", "discovery": True}
    (kit / POLICY).write_text(yaml.safe_dump(policy), encoding="utf-8")


@contextmanager
def _services(kits: Mapping[str, Path], config: Config, scratch: str) -> Iterator[dict[Path, Popen[bytes]]]:
    hardware = [f"trainer.{key}={json.dumps(value)}" for key, value in config["trainer"].items()]
    with ExitStack() as stack:
        services = {}
        for party, kit in kits.items():
            command, more = ("coordinator", []) if party == COORDINATOR else ("site", [*hardware, "report=false"])
            services[kit] = stack.enter_context(
                running(f"fedcm_lightning.cli.{command}", more, kit / _CONSOLE, {"TMPDIR": scratch})
            )
        try:
            yield services
        except (DeploymentError, PolicyError) as error:  # the consoles are about to be deleted
            raise type(error)("\n".join([str(error), *map(_last_words, services)])) from error


def _last_words(kit: Path) -> str:
    lines = (kit / _CONSOLE).read_text(encoding="utf-8").splitlines()[-_LINES_SHOWN:]
    return "\n".join(f"{kit.name}: {line}" for line in lines)


def _watching(services: Mapping[Path, Popen[bytes]]) -> Say:
    """The roll speaks up when it has waited for a while, which is the time to see whether the services still run."""

    def check(_: str) -> None:
        if stopped := [kit.name for kit, process in services.items() if process.poll() is not None]:
            raise DeploymentError(f"The process of {stopped[0]} stopped.")

    return check
