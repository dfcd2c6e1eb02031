"""The regressions behind a wide column's scores, by conjugate gradients on the sites' sums."""

import math
from typing import Any

import numpy as np

from fedcm_lightning.federation.base import Federation
from fedcm_lightning.federation.wide_sums import Curvatures, Gradients, Neighbours
from fedcm_lightning.tables.types.scores import FOLDS, as_text

MOST_PASSES, PATIENCE, GAIN = 30, 3, 1e-3  # the least share of the held-out loss that counts as a gain
LEAST_Z, RELAXING = 2.0, 0.15  # the z-score at which a line joins the sparse learner, and its fall in each pass
AGREEING = 2.5  # a z-score
BLUR = 10  # people, that the noise in the sums is taken to be worth


class WideRegressions:
    """All the regressions at once. Weights are `(features, targets, learners, folds)`."""

    def __init__(
        self, federation: Federation, arguments: dict[str, Any], targets: list[int], others: np.ndarray
    ) -> None:
        """`others` marks the channels that each target is adjusted for."""
        self.federation, self.arguments, self.dictionary = federation, arguments, arguments["dictionary"]
        sums = self.total(Neighbours)
        inverses = np.linalg.pinv(sums["causes"] * others[:, None] * others[:, :, None], 1e-8, hermitian=True)
        # A product with a centred channel has little in common with the channels.
        across = sums.get("across", np.zeros((self.dictionary.size, others.shape[1])))
        self.beside = (inverses @ across.T).astype(np.float32)  # (targets, channels, features)
        explained = np.einsum("tab,bt->at", inverses, sums["products"][:, targets])
        self.arguments = arguments | {"targets": targets}
        self.sizes = sums["squares"].astype(np.float32)[:, None, None] * (FOLDS - 1) / FOLDS
        sums = self.total(Gradients, others=as_text(explained))
        self.by_fold = sums["by_fold"].reshape(self.dictionary.size, -1, FOLDS).astype(np.float32)
        self.squares, self.rows = sums["squares"].clip(min=1.0), sums["rows"]

    def promising(self) -> np.ndarray:
        """The targets whose gradients agree from fold to fold, as a whole or in one feature. Some noise passes."""
        scaled = self.by_fold / np.sqrt(self.sizes + BLUR)
        first, second = np.triu_indices(FOLDS, 1)
        found = np.zeros(len(self.rows), bool)
        for part in filter(len, np.split(scaled, [self.dictionary.lines])):
            pairs = np.einsum("ptf,ptg->tfg", part, part)[:, first, second]
            found |= pairs.sum(1) > AGREEING * np.sqrt(np.square(pairs).sum(1))
        z = np.abs(scaled.sum(-1)) / np.sqrt(self.squares / self.rows.clip(min=1) * FOLDS / (FOLDS - 1))
        return found | (z.max(0) > math.sqrt(2 * math.log(len(z))) + AGREEING)

    def keep(self, kept: np.ndarray) -> None:
        """Solve for these targets alone."""
        self.arguments |= {key: np.array(self.arguments[key])[kept].tolist() for key in ("targets", "by")}
        self.beside, self.by_fold = self.beside[kept], self.by_fold[:, kept]
        self.squares, self.rows = self.squares[kept], self.rows[kept]

    def with_targets(self, weights: np.ndarray) -> np.ndarray:
        """Each learner's held-out predictions times its target, `(targets, learners)`."""
        return np.einsum("ptlf,ptf->tl", weights, self.by_fold, dtype=np.float64)

    def total(self, kind: type[Neighbours], **more: Any) -> dict[str, np.ndarray]:
        return {name: each.numpy() for name, each in self.federation.total(kind(**self.arguments, **more)).items()}

    def packed(self, weights: np.ndarray) -> str:
        """With the coefficients that take out of each score what its target's other causes explain."""
        return as_text(np.concatenate([weights, -np.einsum("tcp,ptlf->ctlf", self.beside, weights, optimize=True)]))

    def solved(self) -> np.ndarray:
        """For each learner, its weights at the pass where they predicted the other folds best."""
        size, lines = self.dictionary.size, self.dictionary.lines
        by_fold, squares, rows = self.by_fold, self.squares, self.rows
        is_line = (np.arange(size) < lines)[:, None, None]
        reads = [is_line, is_line / (self.sizes + BLUR), *[~is_line] * (size > lines)]
        gradient = np.repeat((by_fold.sum(-1, keepdims=True) - by_fold)[:, :, None], len(reads), 2)
        weights, best, direction, last = np.zeros((4, *gradient.shape), np.float32)
        scales, active = np.stack(reads, 2).astype(np.float32), np.zeros(by_fold.shape, bool)
        least, stale = np.full(gradient.shape[1:3], np.inf), np.zeros(gradient.shape[1:3])
        left, slope = squares[:, None] + np.zeros(len(reads)), np.ones(gradient.shape[1:], np.float32)
        for number in range(MOST_PASSES):
            z = (
                np.abs(gradient[:, :, 1])
                * is_line
                / np.sqrt((self.sizes + BLUR) * (left[:, 1] / rows.clip(min=1) + 1e-9)[:, None])
            )
            limit = np.maximum(
                max(LEAST_Z, math.sqrt(2 * math.log(lines + 1)) - RELAXING * number), (z * ~active).max(0) / 2
            )
            active |= z >= np.minimum(limit, z.max(0) + active.any(0))
            steepest = gradient * scales
            steepest[:, :, 1] *= active
            turn = ((gradient * (steepest - last)).sum(0) / slope).clip(min=0)  # Polak and Ribière's
            direction, last, slope = steepest + turn * direction, steepest, (gradient * steepest).sum(0) + 1e-30
            lengths = np.sqrt(np.square(direction).sum(0)) + 1e-30
            sums = self.total(
                Curvatures,
                learners=len(reads),
                weights=self.packed(weights),
                directions=self.packed(direction / lengths),
            )
            left = (squares[:, None] - 2 * self.with_targets(weights) + sums["squares"]).clip(
                min=1e-3 * squares[:, None]
            )
            better = left < least if number else np.zeros(least.shape, bool)
            stale = np.where(left < least * (1 - GAIN), 0, stale + 1)
            best, least = np.where(better[..., None], weights, best), np.where(better, left, least)
            if (stale >= PATIENCE).all():
                break
            own, others = np.split(sums["products"].astype(np.float32).reshape(-1, *gradient.shape[1:]), [size])
            curved = own - np.einsum("tcp,ctlf->ptlf", self.beside, others, optimize=True)
            step = (gradient * direction).sum(0) / (curved * direction).sum(0).clip(min=1e-30)
            weights, gradient = weights + step * direction / lengths, gradient - step * curved
        return best
