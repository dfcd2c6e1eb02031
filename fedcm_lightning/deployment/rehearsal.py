"""`federation.engine=flare`: a whole consortium on this machine, each site in a process that has only its own table."""

import json
import logging
import os
import shutil
import socket
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from subprocess import Popen

import pandas as pd
import yaml

from fedcm_lightning.config.logs import captured
from fedcm_lightning.config.settings import Settings
from fedcm_lightning.config.trainer import Hardware
from fedcm_lightning.deployment.flare.processes import running
from fedcm_lightning.deployment.kits import COORDINATOR, POLICY, Kit, provision
from fedcm_lightning.deployment.launched import flare_roster
from fedcm_lightning.deployment.launching import agreed_study, run_study
from fedcm_lightning.deployment.ledger import SENT
from fedcm_lightning.deployment.participation import RUNS
from fedcm_lightning.deployment.secure_remote import remote_for
from fedcm_lightning.deployment.state import SECRET, State
from fedcm_lightning.errors import DeploymentError, PolicyError
from fedcm_lightning.findings import Finding
from fedcm_lightning.planning import checked_graph
from fedcm_lightning.privacy.encryption import write_key
from fedcm_lightning.storage.folder import OWNER_ONLY, subfolders
from fedcm_lightning.storage.format import gather
from fedcm_lightning.study import Study
from fedcm_lightning.tables.declared import declared_type, encoders
from fedcm_lightning.training.stages import Stages
from fedcm_lightning.training.trained import Trained

log = logging.getLogger(__name__)

_CONSOLE = "console.txt"
_LINES_SHOWN = 8


def rehearse(
    settings: Settings, tables: Mapping[str, pd.DataFrame], stages: Stages
) -> tuple[Trained, list[Finding], Study]:
    """Unlike a deployment, it stops if a site is lost: on one machine, that is a fault to look into."""
    types = _numbered_categories(tables) | (settings.dataset.types or {})
    dataset = settings.dataset.model_copy(update={"types": types})
    limits = settings.deployment.model_copy(update={"min_sites": len(tables)})
    settings, graph = settings.model_copy(update={"dataset": dataset, "deployment": limits}), checked_graph(settings)
    with tempfile.TemporaryDirectory(prefix="fedcm-", ignore_cleanup_errors=True) as scratch:
        kits = provision(list(tables), "localhost", _free_port(), Path(scratch) / "kits")
        if key := Path(scratch) / "sites.key" if settings.privacy.secure_aggregation else None:
            write_key(key)
        for site, table in tables.items():
            _write_site(kits[site], table, settings, key)
            State(_state(scratch, kits[site])).once(SECRET, str(settings.seed).encode())  # it selects as simulated
        log.info("Starting a coordinator and %d sites.", len(tables))
        kit, stages.checkpoints = Kit.open(kits[COORDINATOR], coordinates=True), stages.checkpoints or Path(scratch)
        with (
            _services(kits, settings, scratch) as services,
            flare_roster(kit, settings, partial(_require_running, services)) as roster,
            captured(),  # the simulation has told of the agreement already
        ):
            remote = remote_for(settings)(settings, graph, roster, stages.checkpoints)
            run_study(study := agreed_study(remote, graph), remote, stages)
        trained, notes = gather([kits[site] / RUNS / remote.checkpoint.name for site in tables])
        for site, name in subfolders(list(tables)).items() if settings.output_dir else ():
            (home := Path(str(settings.output_dir)) / "sites" / name).mkdir(OWNER_ONLY, parents=True, exist_ok=True)
            shutil.copy(kits[site] / SENT, home)
    return replace(trained, settings=remote.settings), notes, study


def _state(scratch: str, kit: Path) -> Path:
    return Path(scratch) / "state" / kit.name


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


def _write_site(kit: Path, table: pd.DataFrame, settings: Settings, key: Path | None) -> None:
    """The policy shares and approves everything, but keeps the simulation's smallest count."""
    for number, name in enumerate(name for name in table if declared_type(name, settings.dataset.types).image):
        files = {row: kit / f"{number}_{row}.png" for row, cell in table[name].items() if isinstance(cell, bytes)}
        for row, file in files.items():
            file.write_bytes(table[name][row])
        table = table.assign(**{name: [str(files[row]) if row in files else cell for row, cell in table[name].items()]})
    table.to_parquet(kit / "table.parquet", index=False)
    # The labels are clean already: any that differ only by case were meant to.
    dataset: dict = {"path": "table.parquet", "keep_case": list(table.select_dtypes(exclude="number"))}
    dataset |= {"person": settings.dataset.person}
    policy = {"dataset": dataset, "share": "all", "discovery": True, "allow": [*filter(None, settings.classes)]}
    policy["encoders"] = [*encoders(settings.dataset.types), *settings.images.pretrained]
    policy |= {"columns": "all", "approval": "none", "smallest_count": settings.privacy.smallest_count}
    policy |= {"answers": settings.private, "key": key and str(key), "secure_aggregation": key is not None}
    (kit / POLICY).write_text(yaml.safe_dump(policy), encoding="utf-8")


@contextmanager
def _services(kits: Mapping[str, Path], settings: Settings, scratch: str) -> Iterator[dict[Path, Popen[bytes]]]:
    own = {"accelerator", "device", "precision", "progress_bar", "checkpoint_seconds", *Hardware.STEPPING}
    hardware = [
        f"trainer.{key}={json.dumps(value)}" for key, value in settings.trainer if key in own and value is not None
    ]
    path = os.pathsep.join([*(str(Path(each).resolve()) for each in sys.path), str(Path(__file__).parents[2])])
    with ExitStack() as stack:
        services = {}
        for party, kit in kits.items():
            of_site = [*hardware, "report=false", f"state={json.dumps(str(_state(scratch, kit)))}"]
            command, more = ("coordinator", []) if party == COORDINATOR else ("site", of_site)
            services[kit] = stack.enter_context(
                running(f"fedcm_lightning.cli.{command}", more, kit / _CONSOLE, {"TMPDIR": scratch, "PYTHONPATH": path})
            )
        try:
            yield services
        except (DeploymentError, PolicyError) as error:  # the consoles are about to be deleted
            raise type(error)("\n".join([str(error), *map(_console_tail, services)])) from error


def _console_tail(kit: Path) -> str:
    lines = (kit / _CONSOLE).read_text(encoding="utf-8").splitlines()[-_LINES_SHOWN:]
    return "\n".join(f"{kit.name}: {line}" for line in lines)


def _require_running(services: Mapping[Path, Popen[bytes]]) -> None:
    if stopped := [kit.name for kit, process in services.items() if process.poll() is not None]:
        raise DeploymentError(f"The process of {stopped[0]} stopped.")
