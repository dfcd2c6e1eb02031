"""What a coordinator remembers beside Lightning's checkpoints: the sites' releases, and who took part in what."""

import secrets
import time
import warnings
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from fedcm_lightning.errors import FedcmWarning, RunFolderError
from fedcm_lightning.findings import Finding
from fedcm_lightning.training.checkpoints import keep, newest_whole, versions

NAME = "coordinator.pt"


@dataclass
class Checkpoint:
    """A resumed study runs again from its start. It finds what it asked before in `releases`, so it decides alike."""

    fingerprint: str
    name: str = field(default_factory=lambda: time.strftime("%Y-%m-%d_%H-%M-%S_") + secrets.token_hex(3))
    releases: dict[str, dict[str, Any]] = field(default_factory=dict)
    missed: dict[str, dict[str, str]] = field(default_factory=dict)  # by site: the messages it didn't send, and why
    participation: dict[str, dict[str, Any]] = field(default_factory=dict)  # each round's `sites` and `missing`

    @classmethod
    def resumed(cls, folder: Path, fingerprint: str) -> "Checkpoint":
        saved = _saved(folder / NAME)
        if saved.get("fingerprint") == fingerprint:
            return cls(**saved)
        if saved.get("participation"):
            raise RunFolderError(
                f"{folder} holds a study with other settings, graph, sites or release. Repeat its command to resume "
                "it, choose another output_dir, or start again with overwrite=true."
            )
        return cls(fingerprint)

    def save(self, folder: Path) -> None:
        torch.save(vars(self), draft := folder / f"{NAME}.draft")
        keep(draft, folder / NAME)

    @property
    def warnings(self) -> list[Finding]:
        """One for each message that a site missed, and for each reason for which it missed rounds."""
        missed = Counter(each for round_ in self.participation.values() for each in round_["missing"].items())
        absences = [
            Finding(
                "missed_rounds",
                f'Site "{site}" had no part in {count} of the {len(self.participation)} rounds ({reason}). Its rows '
                "count for less in the shared mechanisms.",
                sites=[site],
            )
            for (site, reason), count in missed.items()
        ]
        lacking = [
            Finding(
                "missed_message",
                f'The study goes without the {kind} message of site "{site}" ({reason}), so its rows are left out of '
                "that.",
                sites=[site],
            )
            for site, kinds in self.missed.items()
            for kind, reason in kinds.items()
        ]
        return [*lacking, *absences]


def _saved(path: Path) -> dict[str, Any]:
    """Starting afresh costs the sites their time, and perhaps their privacy budgets, so that is left to the user."""
    whole = newest_whole(path)
    if whole is None and any(each.exists() for each in versions(path)):
        raise RunFolderError(
            f"The checkpoint {path} is damaged, or another release wrote it, so the study can't be resumed. Start it "
            "again with overwrite=true."
        )
    if whole not in (None, path):
        warnings.warn(f"The checkpoint {path} is damaged, so the study goes on from the one before.", FedcmWarning, 2)
    return torch.load(whole, weights_only=True) if whole else {}
