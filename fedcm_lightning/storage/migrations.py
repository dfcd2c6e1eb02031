"""What older run folders lack, with the values that give their answers as they were."""

import yaml

from fedcm_lightning.config import CONF
from fedcm_lightning.settings import Config, Graph, Query

_ABSENT_FROM_1: Config = {
    "holdout": 0.0,
    "report": True,
    "federation": {"server_lr": 1.0, "server_momentum": 0.0},
    "model": {"mechanisms": None, "networks": None},
    "stopping": {"patience": 0, "tolerance": 0.0},
    "dataset": {"noise_variance": None},
}
_IGNORED_BY_1: Config = {"optimizer": {"_target_": None}, "scheduler": {"_target_": None}, "callbacks": None}


def config(stored: Config, format_: int) -> Config:
    """Format 1 also kept keys that nothing read."""
    if format_ > 1:
        return stored
    images = yaml.safe_load((CONF / "images" / "conv.yaml").read_text(encoding="utf-8"))
    filled = {"images": images} | stored | _IGNORED_BY_1
    for key, absent in _ABSENT_FROM_1.items():
        filled[key] = absent | (stored.get(key) or {}) if isinstance(absent, dict) else stored.get(key, absent)
    for key, section in (("graph", Graph), ("query", Query)):
        filled[key] = {name: each for name, each in stored[key].items() if name in section.model_fields}
    return filled
