"""What a Lightning checkpoint holds of a run, beside the state that resumes its stage. It has no rows."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from fedcm_lightning.config.section import Config
from fedcm_lightning.config.settings import Settings
from fedcm_lightning.errors import ConfigError, RunFolderError
from fedcm_lightning.federation.sites import Sites
from fedcm_lightning.findings import Finding
from fedcm_lightning.images.model import TrainedImages
from fedcm_lightning.models.dcm import DCM, Component
from fedcm_lightning.models.structure import proxy_conditionals
from fedcm_lightning.run.run import Run
from fedcm_lightning.storage.checksums import digest
from fedcm_lightning.storage.format import (
    FORMAT,
    contents_of,
    findings_in,
    from_contents,
    joined_contents,
    listed,
    require_allowed,
)
from fedcm_lightning.storage.placeholders import stand_in_note
from fedcm_lightning.tables.agreement import Agreement
from fedcm_lightning.training.trained import Trained

if TYPE_CHECKING:  # a finished run answers questions without Lightning
    from fedcm_lightning.training.stages import Stages

KEY, FINISHED = "fedcm", "finished"
WITH_PROXIES = ("proxies", "latents", "replicas", "critics")  # the stages in which those make a model

Snapshot = dict[str, Any]


def of_run(run: Run) -> Snapshot:
    return _packed(FINISHED, contents_of(run._trained, with_rows=False), run._config, run.warnings)


def of_stage(stage: str, sites: Sites, stages: "Stages", config: Config, notes: Sequence[Finding]) -> Snapshot:
    """The chain of the proxies stands in the place of the causal model."""
    from fedcm_lightning.training.causal_model import finished_proxies

    if stage not in WITH_PROXIES:
        return {"format": FORMAT, "stage": stage}
    agreement, variables, proxies = sites.agreement, sites.proxies.variables, finished_proxies(sites.proxies)
    chain = [
        Component([proxies[each]], each.inputs, variables) for each in proxy_conditionals(agreement.graph, variables)
    ]
    images = TrainedImages({name: each.model for name, each in sites.images.items()})
    own = Trained(
        agreement,
        sites.settings,
        sites.names,
        DCM(chain, agreement.graph.all_columns),
        proxies,
        (),
        stages.history,
        images,
    )
    parts = stages.ranks.gathered(contents_of(own, with_rows=False))
    return _packed(stage, joined_contents(parts, agreement.sites), config, notes)


def _packed(stage: str, contents: Mapping[str, Any], config: Config, notes: Sequence[Finding]) -> Snapshot:
    """JSON and tensors, which `weights_only` admits."""
    described = {key: each for key, each in contents.items() if key != "sites"} | {"config": config} | listed(notes)
    return {"format": FORMAT, "stage": stage, "described": json.dumps(described), "sites": contents["sites"]}


def require_same_study(snapshot: Snapshot | None, agreement: Agreement) -> None:
    described = json.loads((snapshot or {}).get("described", "{}"))
    if "schema" in described and digest(described["schema"]) != digest(agreement.to_dict()):
        raise ConfigError(
            "Training can go on only in the same study, and the checkpoint is of other tables or another graph."
        )


def read(path: Path, allow: Collection[str]) -> Run:
    try:
        checkpoint = torch.load(path, "cpu", weights_only=True)
    except Exception as error:  # its unpickler raises whatever it meets
        raise RunFolderError(f"{path} is neither a run folder nor a checkpoint that holds only weights.") from error
    return as_run(checkpoint.get(KEY) if isinstance(checkpoint, dict) else None, str(path), allow)


def as_run(snapshot: Snapshot | None, origin: str, allow: Collection[str | None]) -> Run:
    if snapshot is None or snapshot["format"] > FORMAT:
        raise RunFolderError(f"{origin} was not written by a FederatedDCM of this release or an earlier one.")
    if "described" not in snapshot:
        raise RunFolderError(
            f'{origin} is of the stage "{snapshot["stage"]}", before there is a model. Take a later one.'
        )
    described = json.loads(snapshot["described"])
    require_allowed(origin, settings := Settings.of(described["config"]), [*filter(None, allow)], FORMAT)
    sites = {
        site: {name: {key: each.cpu() for key, each in own.items()} for name, own in files.items()}
        for site, files in snapshot["sites"].items()
    }
    trained = from_contents(described | {"sites": sites}, settings)
    notes = [*findings_in(described), stand_in_note([*trained.sites])]
    if snapshot["stage"] != FINISHED:
        from fedcm_lightning.training.causal_model import from_proxies

        text = f'This model was taken amid the stage "{snapshot["stage"]}", so it is neither fully trained nor checked.'
        trained, notes = (
            replace(trained, dcm=from_proxies(trained, trained.agreement.graph)),
            [*notes, Finding("cut_short", text)],
        )
    return Run(trained, described["config"], notes)
