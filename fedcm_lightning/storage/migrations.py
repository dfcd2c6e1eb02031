"""What older run folders lack, with the values that give their answers as they were."""

from collections.abc import Mapping
from typing import Any

import torch
import yaml
from torch import Tensor

from fedcm_lightning.config.composing import CONF
from fedcm_lightning.config.section import Config
from fedcm_lightning.config.settings import Graph, Query
from fedcm_lightning.findings import Finding
from fedcm_lightning.models.layers import Network
from fedcm_lightning.models.mechanisms.default import WideAndDeep

_ABSENT_FROM_1: Config = {
    "holdout": 0.0,
    "report": True,
    "federation": {"server_lr": 1.0, "server_momentum": 0.0, "site_effects": "none"},
    "model": {"bends": 0, "deep_covariates": None, "mechanisms": None, "networks": None},
    "stopping": {"patience": 0, "tolerance": 0.0},
    "dataset": {"noise_variance": None},
}
_IGNORED_BY_1: Config = {"optimizer": {"_target_": None}, "scheduler": {"_target_": None}, "callbacks": None}


def config(stored: Config, format_: int) -> Config:
    """Before format 3 a run answered with no smallest count. Format 1 also kept keys that nothing read."""
    if format_ > 2:
        return stored
    stored = stored | {"privacy": {"secure_aggregation": False, "smallest_count": 1} | stored["privacy"]}
    if format_ > 1:
        return stored
    images = yaml.safe_load((CONF / "images" / "conv.yaml").read_text(encoding="utf-8"))
    filled = {"images": images} | stored | _IGNORED_BY_1
    for key, absent in _ABSENT_FROM_1.items():
        filled[key] = absent | (stored.get(key) or {}) if isinstance(absent, dict) else stored.get(key, absent)
    for key, section in (("graph", Graph), ("query", Query)):
        filled[key] = {name: each for name, each in stored[key].items() if name in section.model_fields}
    return filled


def rows(stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """A site's rows in format 1 were their own units, of weight one, and had a single draw of each missing cell."""
    values = stored["values"]
    design = torch.stack([torch.arange(values.shape[-1]), torch.ones(values.shape[-1])])[None].double()
    filled = {"design": design, "draws": values[:, :0]} | stored | {"weights": stored["weights"].float()}
    persons = filled["design"][0, 0].unique(return_inverse=True)[1]  # before format 3, a person was a unit
    return {"identity": torch.stack([persons, torch.arange(len(persons))])[None]} | filled


def findings(manifest: Mapping[str, Any]) -> list[Finding]:
    """Before format 3 a warning was only its text, and is taken to bear on every answer."""
    if "findings" in manifest:
        return [*map(Finding.from_dict, manifest["findings"])]
    missing = "taken to be missing at random"
    return [Finding("missing_cells" if missing in each else "earlier", each) for each in manifest["warnings"]]


def network(stored: Network) -> None:
    """Format 1 held the weights of wide layers without their gain."""
    if isinstance(stored, WideAndDeep):
        for weight, gain in zip(stored.mlp.weights, stored.gains, strict=True):
            weight.data = weight.data / gain
