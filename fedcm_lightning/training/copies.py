"""The copy axis: the main model, then one without each fold of the rows, then the bootstrap's replicas."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import stdtrit
from torch import Tensor

from fedcm_lightning.config.settings import Settings
from fedcm_lightning.tables.agreement import Agreement

IMPUTATIONS = 8
MANY_GAPS = 0.02  # of the rows; with fewer, one draw of each missing cell leaves an interval as it is


@dataclass(frozen=True)
class Copies:
    folds: int
    replicas: int

    @classmethod
    def of(cls, agreement: Agreement, settings: Settings, hidden: list[str]) -> "Copies":
        """Unless the user states their number, there are replicas only where answers rest on them."""
        stated, graph = settings.intervals, agreement.graph
        folds = folds_of(settings)
        if stated.replicas is not None or not folds or agreement.noise:
            return cls(folds, stated.bootstrap)
        if any(not graph.c_component(node).isdisjoint(graph.children(node)) for node in graph.nodes):
            return cls(folds, stated.bootstrap)
        return cls(folds, IMPUTATIONS * has_many_gaps(agreement, hidden))

    def __len__(self) -> int:
        return 1 + self.folds + self.replicas

    def weights(self, units: np.ndarray, seed: int) -> np.ndarray:
        """Each copy's weight of each row. The rows of one unit stay together; the bootstrap is Poisson."""
        distinct, which = np.unique(units, return_inverse=True)
        in_fold = units % max(1, self.folds) == np.arange(self.folds)[:, None]
        drawn = np.random.default_rng(seed).poisson(1.0, (self.replicas, len(distinct)))[:, which]
        return np.vstack([np.ones(len(units)), ~in_fold * self.folds / max(1, self.folds - 1), drawn])

    def left_out(self, weights: Tensor) -> Tensor:
        """From the copies' `weights`, those of each fold's own rows. A mean over the copies then counts a row once."""
        found = torch.zeros_like(weights)
        found[:, 1 : 1 + self.folds] = (weights[:, 1 : 1 + self.folds] == 0) * weights[:, :1] * len(self)
        return found

    def error(self, values: Tensor) -> Tensor:
        """The standard error from the last axis: the bootstrap's, or without replicas the folds' jackknife."""
        if self.replicas:
            return values[..., 1 + self.folds :].std(-1)
        if self.folds:
            return values[..., 1 : 1 + self.folds].std(-1) * (self.folds - 1) / self.folds**0.5
        return torch.full_like(values[..., 0], torch.nan)

    @property
    def quantile(self) -> float:
        """Of Student's t, which allows for the copies being few."""
        return float(stdtrit(max(2, self.replicas or self.folds) - 1, 0.975))

    @property
    def method(self) -> str:
        """Of an answer that the proxies give as they stand."""
        return "bootstrap" if self.replicas else "jackknife" if self.folds else "plug-in"


def has_many_gaps(agreement: Agreement, columns: Iterable[str]) -> bool:
    return sum(map(agreement.gaps, columns)) > MANY_GAPS * agreement.rows


def folds_of(settings: Settings) -> int:
    """No privacy budget covers the folds."""
    return 0 if settings.private or settings.intervals.replicas == 0 else settings.intervals.folds
