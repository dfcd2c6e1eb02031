"""What an effect may miss of a wide column, since it reads only scores that were learned from the same few rows."""

from dataclasses import replace
from itertools import chain

import torch
from torch import Tensor

from fedcm_lightning.estimands.estimand import Estimand
from fedcm_lightning.estimators.estimate import Estimate
from fedcm_lightning.federation.base import Federation
from fedcm_lightning.findings import Finding
from fedcm_lightning.tables.agreement import Agreement
from fedcm_lightning.tables.representation import sources
from fedcm_lightning.tables.types.scores import FOUND, Score

MOST_MISSED, CURVED, MOST_MISSED_CURVES = 2 / 3, 0.25, 1 / 6
DOUBT = 0.4  # the margin of error of a move, as a share of it


def allowing_for_scores(
    federation: Federation, estimand: Estimand, found: Estimate, crude: Estimate | None
) -> tuple[Estimate, list[Finding]]:
    """What the better of the treatment's score and the outcome's misses of the column, the other may miss too. So an
    effect misses that share of a confounder's pull, or of what passes through a mediator.

    What lines can't follow, both are taken to miss as much of again as their curves found, up to a limit. The interval
    is stretched that far in the direction in which richer scores would move the answer, or in both if other causes
    hide it.
    """
    agreement, graph, notes = federation.agreement, federation.agreement.graph, []
    relevant = graph.ancestors([graph.node_of(estimand.outcome.column)])
    follows, by_column = graph.descendants(map(graph.node_of, estimand.treatments)), dict[str, list[Score]]()
    for name, score in agreement.schema.scores.items():
        if graph.node_of(name) in relevant:
            by_column.setdefault(score.of, []).append(score)
    down = up = torch.zeros_like(found.results)
    for name, scores in by_column.items():
        sides = [[each for each in scores if (each.target in estimand.treatments) == side] for side in (True, False)]
        mediates = graph.node_of(scores[0].name) in follows
        is_via = scores[0].name in estimand.mediators
        confounded = any(graph.siblings(graph.node_of(each)) for each in estimand.treatments)
        if not all(sides) or (mediates and not (confounded or is_via)):
            continue  # it confounds nothing, or a total effect doesn't rest on it
        best = [max(side, key=lambda each: each.explained) for side in sides]
        if not (seeing := [each for each in best if each.explained * agreement.rows >= FOUND]):
            text = (
                f'The scores of "{name}" found nothing about "{best[0].target}" or "{best[1].target}" in held-out '
                "rows. If it bears on them, this answer doesn't allow for it. More rows or another encoder can help."
            )
            notes.append(Finding("blind_scores", text, [name]))
            continue
        if (curved := max(0.0, min(each.curved for each in seeing))) > CURVED and len(seeing) == 2:
            text = (
                f'Much of what "{name}" tells lies in curves, which its scores follow only in part. Richer scores may '
                "move this answer further, beyond its interval. An encoder that shows those things plainly can help."
            )
            notes.append(Finding("curved_scores", text, [name]))
        missed = min(MOST_MISSED, min(curved, MOST_MISSED_CURVES) + min(each.noise + each.rare for each in seeing))
        if is_via:  # the direct, the indirect and the total effect
            moves = found.results[1] * torch.tensor([[-1, 1, 0]])
        else:
            moves = found.results[-1:, None] if mediates else _pulls(agreement, estimand, found, crude, *best)
            moves = moves * torch.tensor([1, 0, 1]) if estimand.mediators else moves
        moves = moves * missed / (1 - missed)
        down, up = down + moves.amin(0).clamp(max=0), up + moves.amax(0).clamp(min=0)
        if (moves.abs() > found.margin()).any():
            rare = ", some of it in codes that few people have" * any(each.rare for each in best)
            text = (
                f'"{name}" has more in it than these rows can teach{rare}, so richer scores could move this answer by '
                f"about {float(moves.abs().max()):.2g}. The interval allows for that much, and not for what no "
                "score found."
            )
            notes.append(Finding("noisy_scores", text, [name]))
    if not (down.any() or up.any()):
        return found, notes

    sites = {site: _stretched(each, down, up) for site, each in found.sites.items()}
    return replace(_stretched(found, down, up), sites=sites), notes


def _stretched(found: Estimate, down: Tensor, up: Tensor) -> Estimate:
    low, high = (each - found.results for each in found.limits())
    low, high = down - low.hypot(DOUBT * down), up + high.hypot(DOUBT * up)
    return replace(found, variances=((high - low) / 2 / found.quantile()).square(), tilt=(high + low) / (high - low))


def _pulls(
    agreement: Agreement, estimand: Estimand, found: Estimate, crude: Estimate | None, first: Score, second: Score
) -> Tensor:
    """How far these two scores of a confounder may have moved the results, `(directions, results)`.

    The size is that of Cinelli and Hazlett's (2020) formula. The crude answer shows the direction too, unless the
    sites or the treatment's other causes have moved it.
    """
    strength = max(
        one.explained / max(1e-3, 1 - one.explained) * one.correlations.get(other.name, other.explained**0.5) ** 2
        for one, other in ((first, second), (second, first))
    )
    pull, graph = (found.variances.nan_to_num() * (found.mass or agreement.rows) * strength).sqrt(), agreement.graph
    causes = (graph.columns(node) for each in estimand.treatments for node in graph.pillow(graph.node_of(each)))
    alone = sources(agreement.schema, chain(*causes)) == [first.of]
    if crude and alone and (moved := found.results[-1:, None] - crude.results[0]).abs() < 2 * pull[-1]:
        return moved
    return torch.stack([-pull, pull])
