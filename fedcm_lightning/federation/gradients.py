"""The regressions behind a wide column's scores, by conjugate gradients on the sites' sums."""

import math
from typing import Any

import numpy as np
from scipy.special import expit, logit

from fedcm_lightning.federation.base import Federation
from fedcm_lightning.federation.wide_sums import Curvatures, Gradients, Neighbours
from fedcm_lightning.gate.statistic import NOISE
from fedcm_lightning.tables.types.scores import FOLDS, as_text

MOST_PASSES, PATIENCE, GAIN = 30, 3, 1e-3  # the least share of the held-out loss that counts as a gain
AGREEING = 2.5  # a z-score
SPARSE = 1  # the learner whose weights have a spike-and-slab prior
FIRST_SHARE, EM_STEPS, LEAST_KEPT = 0.05, 10, 1e-3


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
        sizes = sums["squares"].clip(min=0)[:, None, None]
        self.others = as_text(explained)
        sums = self.total(Gradients, others=self.others)
        self.by_fold = sums["by_fold"].reshape(self.dictionary.size, -1, FOLDS).astype(np.float32)
        self.squares, self.rows = sums["squares"].clip(min=1.0), sums["rows"]
        # Of one fold: each feature's squares in the rows that have each target, and the variance of the gate's noise.
        self.sizes = (sizes * self.rows[:, None] / max(1.0, self.rows.max()) / FOLDS).astype(np.float32)
        self.blur = sums["by_fold" + NOISE].astype(np.float32)[..., None]

    def variances(self, left: np.ndarray) -> np.ndarray:
        """Of one fold's gradients, if the targets' residuals have these sums of squares."""
        return self.sizes * (left / self.rows.clip(min=1)).astype(np.float32)[:, None] + self.blur + 1e-6

    def promising(self) -> np.ndarray:
        """The targets whose gradients agree from fold to fold, as a whole or in one feature. Some noise passes."""
        scaled = self.by_fold / np.sqrt(self.variances(self.squares))
        first, second = np.triu_indices(FOLDS, 1)
        found = np.zeros(len(self.rows), bool)
        for part in filter(len, np.split(scaled, [self.dictionary.lines])):
            pairs = np.einsum("ptf,ptg->tfg", part, part)[:, first, second]
            found |= pairs.sum(1) > AGREEING * np.sqrt(np.square(pairs).sum(1))
        z = np.abs(scaled.sum(-1)) / math.sqrt(FOLDS)
        return found | (z.max(0) > math.sqrt(2 * math.log(len(z))) + AGREEING)

    def keep(self, kept: np.ndarray) -> None:
        """Solve for these targets alone."""
        self.arguments |= {key: np.array(self.arguments[key])[kept].tolist() for key in ("targets", "by")}
        self.beside, self.by_fold, self.sizes = self.beside[kept], self.by_fold[:, kept], self.sizes[:, kept]
        self.squares, self.rows = self.squares[kept], self.rows[kept]

    def with_targets(self, weights: np.ndarray) -> np.ndarray:
        """Each learner's held-out predictions times its target, `(targets, learners)`."""
        return np.einsum("ptlf,ptf->tl", weights, self.by_fold, dtype=np.float64)

    def optimism(self, weights: np.ndarray) -> np.ndarray:
        """How much larger those products are in the rows that a learner saw: its degrees of freedom times the noise."""
        seen = (self.by_fold.sum(-1, keepdims=True) - self.by_fold) / (FOLDS - 1)
        return np.einsum("ptlf,ptf->tl", weights, seen - self.by_fold, dtype=np.float64)

    def total(self, kind: type[Neighbours], **more: Any) -> dict[str, np.ndarray]:
        return {name: each.numpy() for name, each in self.federation.total(kind(**self.arguments, **more)).items()}

    def packed(self, weights: np.ndarray) -> str:
        """With the coefficients that take out of each score what its target's other causes explain."""
        return as_text(np.concatenate([weights, -np.einsum("tcp,ptlf->ctlf", self.beside, weights, optimize=True)]))

    def solved(self) -> np.ndarray:
        """For each learner, its weights at the pass where they predicted the other folds best."""
        size, lines = self.dictionary.size, self.dictionary.lines
        by_fold, squares, sizes = self.by_fold, self.squares, self.sizes[:lines] * (FOLDS - 1) + 1
        is_line = (np.arange(size) < lines)[:, None, None]
        reads, sparse = [is_line, is_line, *[~is_line] * (size > lines)], np.s_[:lines, :, SPARSE]
        gradient = np.repeat((by_fold.sum(-1, keepdims=True) - by_fold)[:, :, None], len(reads), 2)
        weights, best, direction, last, penalties = np.zeros((5, *gradient.shape), np.float32)
        scales = np.stack(reads, 2) * np.ones_like(gradient)
        least, stale = np.full(gradient.shape[1:3], np.inf), np.zeros(gradient.shape[1:3])
        left, slope = squares[:, None] + np.zeros(len(reads)), np.ones(gradient.shape[1:], np.float32)
        for number in range(MOST_PASSES):
            errors = self.variances(left[:, SPARSE])[:lines] * (FOLDS - 1) / np.square(sizes)
            kept = shrinkage(weights[sparse] + gradient[sparse] / sizes, errors)
            scales[sparse], penalties[sparse] = kept / sizes, sizes * (1 / kept - 1)
            penalised = gradient - penalties * weights
            steepest = penalised * scales
            turn = ((penalised * (steepest - last)).sum(0) / slope).clip(min=0)  # Polak and Ribière's
            turn[:, SPARSE] = 0  # its loss changes with each pass
            direction, last, slope = steepest + turn * direction, steepest, (penalised * steepest).sum(0) + 1e-30
            unit = direction / (np.sqrt(np.square(direction).sum(0)) + 1e-30)
            sums = self.total(
                Curvatures,
                learners=len(reads),
                weights=self.packed(weights),
                directions=self.packed(unit),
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
            step = (penalised * unit).sum(0) / ((curved + penalties * unit) * unit).sum(0).clip(min=1e-30)
            weights, gradient = weights + step * unit, gradient - step * curved
        return best


def shrinkage(estimates: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """The share of each estimate that its posterior mean keeps, if most true values are 0 and the rest are normal.

    EM learns how many aren't 0, and their variance, along the first axis (after Johnstone and Silverman, 2004).
    `errors` are the estimates' variances.
    """
    squares, share = np.square(estimates), np.float32(FIRST_SHARE)
    chances = np.square(ratios := squares / errors) + 1e-12
    slab = (chances * squares).sum(0) / chances.sum(0)
    for _ in range(EM_STEPS):
        kept = slab / (slab + errors)
        chances = expit(logit(share) + (kept * ratios - np.log1p(slab / errors)) / 2)
        share = (chances.sum(0) + 1) / (len(chances) + 2)
        slab = (chances * kept * (kept * squares + errors)).sum(0) / (chances.sum(0) + 1e-12)
    return (chances * kept).clip(min=LEAST_KEPT)
