"""What an effect may miss of a wide column, since it reads only scores that were learned from the same few rows."""

from dataclasses import replace

import torch

from fedcm_lightning.estimands.estimand import Estimand
from fedcm_lightning.estimators.estimate import Estimate
from fedcm_lightning.federation.base import Federation
from fedcm_lightning.findings import Finding
from fedcm_lightning.tables.types.scores import FOUND, Score

MOST_MISSED, CURVED = 0.5, 0.25


def allowing_for_scores(
    federation: Federation, estimand: Estimand, found: Estimate, crude: Estimate | None
) -> tuple[Estimate, list[Finding]]:
    """A score misses about as large a share of its signal as is noise in it. An effect misses the product of the
    treatment's share and the outcome's: of a confounder's pull, or of what passes through a mediator.

    What lines can't follow, both scores miss alike. They are taken to miss as much of it again as their curves found.
    The interval is stretched that far in the direction in which richer scores would move the answer.
    """
    agreement, graph, notes = federation.agreement, federation.agreement.graph, []
    relevant = graph.ancestors([graph.node_of(estimand.outcome.column)])
    follows, by_column = graph.descendants(map(graph.node_of, estimand.treatments)), dict[str, list[Score]]()
    for name, score in agreement.schema.scores.items():
        if graph.node_of(name) in relevant:
            by_column.setdefault(score.of, []).append(score)
    more = torch.zeros_like(found.results)
    for name, scores in by_column.items():
        sides = [[each for each in scores if (each.target in estimand.treatments) == side] for side in (True, False)]
        mediates = graph.node_of(scores[0].name) in follows
        is_via = scores[0].name in estimand.mediators
        confounded = any(graph.siblings(graph.node_of(each)) for each in estimand.treatments)
        if not all(sides) or (mediates and not (confounded or is_via)):
            continue  # it confounds nothing, or a total effect doesn't rest on it
        best = [max(side, key=lambda each: each.explained) for side in sides]
        if blind := [each.target for each in best if each.explained * agreement.rows < FOUND]:
            if len(blind) == 2:
                text = (
                    f'The scores of "{name}" found nothing about "{blind[0]}" or "{blind[1]}" in held-out rows. If it '
                    "does bear on them, this answer doesn't allow for it. More rows or another encoder can help."
                )
                notes.append(Finding("blind_scores", text, [name]))
            continue
        if min(each.curved for each in best) > CURVED:
            text = (
                f'Much of what "{name}" tells lies in curves, which its scores follow only in part. Richer scores may '
                "move this answer further, beyond its interval. An encoder that shows those things plainly can help."
            )
            notes.append(Finding("curved_scores", text, [name]))
        missed = min(MOST_MISSED, best[0].noise * best[1].noise + max(0.0, min(each.curved for each in best)))
        moved = found.results[-1] - (0 if mediates or crude is None else crude.results[0])
        if estimand.mediators:  # the direct, the indirect and the total effect
            moved = found.results[1] * torch.tensor([-1, 1, 0]) if is_via else moved * torch.tensor([1, 0, 1])
        more = more + (own := moved * missed / (1 - missed))
        if (own.abs() > found.margin()).any():
            text = (
                f'"{name}" has more in it than these rows can teach, so richer scores would move this answer further, '
                f"by about {float(own.abs().max()):.2g}. The interval allows for that much, and not for what no score "
                "found."
            )
            notes.append(Finding("noisy_scores", text, [name]))
    if not more.any():
        return found, notes

    def stretched(each: Estimate) -> Estimate:
        low, high = each.limits()
        low, high = low + more.clamp(max=0), high + more.clamp(min=0)
        variances = ((high - low) / 2 / each.quantile()).square()
        return replace(each, variances=variances, tilt=(high + low - 2 * each.results) / (high - low))

    return replace(stretched(found), sites={site: stretched(each) for site, each in found.sites.items()}), notes
