"""How far a study has come. It is saved after every round, and says who took part."""

import secrets
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fedcm_lightning.deployment.rounds import Stage
from fedcm_lightning.errors import RunFolderError
from fedcm_lightning.training.stages import Record


@dataclass
class Progress:
    fingerprint: str
    name: str = field(default_factory=lambda: time.strftime("%Y-%m-%d_%H-%M-%S_") + secrets.token_hex(3))
    agreement: dict[str, Any] | None = None
    notes: list[str] = field(default_factory=list)
    stage: Stage = "tuning"
    round: int = 0
    chosen: list[list[int]] = field(default_factory=list)
    average: list[Tensor] = field(default_factory=list)
    history: list[Record] = field(default_factory=list)
    attendance: list[dict[str, Any]] = field(default_factory=list)  # for each round, its `sites` and the `missing`

    @classmethod
    def resumed(cls, path: Path, fingerprint: str) -> "Progress":
        progress = cls(**torch.load(path, weights_only=True)) if path.exists() else cls(fingerprint)
        if progress.fingerprint == fingerprint:
            return progress
        if progress.history:
            raise RunFolderError(
                f"{path.parent} holds a study with other settings, graph or sites. Repeat its command to resume it, "
                "choose another output_dir, or start again with overwrite=true."
            )
        return cls(fingerprint)

    def save(self, path: Path) -> None:
        draft = path.with_suffix(".draft")
        torch.save(vars(self), draft)
        draft.replace(path)

    @property
    def warnings(self) -> list[str]:
        """The `notes`, and one for each site and each reason for which it missed rounds."""
        missed = Counter(each for round_ in self.attendance for each in round_["missing"].items())
        absences = [
            f'Site "{site}" had no part in {count} of the {len(self.attendance)} rounds ({reason}). Its rows count '
            "for less in the shared mechanisms."
            for (site, reason), count in missed.items()
        ]
        return [*self.notes, *absences]
