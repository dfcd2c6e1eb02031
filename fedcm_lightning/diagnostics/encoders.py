"""Whether an image's encoder found what the pictures show."""

from collections.abc import Sequence

from fedcm_lightning.errors import some
from fedcm_lightning.federation.base import Federation
from fedcm_lightning.federation.sites import Sites
from fedcm_lightning.findings import Finding
from fedcm_lightning.gate.statistic import Computed, Statistic, Sum
from fedcm_lightning.images.wiring import wire
from fedcm_lightning.training.images import stage_name
from fedcm_lightning.training.trained import Record

EVIDENCE = 2.0  # standard errors
LATE = 0.2  # the share of the held-out loss's fall that may come in the second half of the rounds


class EncoderEvidence(Statistic):
    name, leaves_as = "encoder_evidence", "line"

    def __call__(self, sites: Sites) -> Computed:
        return {name: Sum(model.evidence, sites.people()) for name, model in sites.trained.images.models.items()}


def encoder_warnings(federation: Federation, history: Sequence[Record]) -> list[Finding]:
    """An encoder that missed what matters gives the same answer as pictures that don't matter."""
    if not (agreement := federation.agreement).schema.images:
        return []
    notes, released = [], federation.by_site(EncoderEvidence())
    for name, evidence in released.sums.items():
        wiring, _ = wire(agreement, federation.variables, name)
        found = evidence.max().expand_as(evidence) if wiring.common else evidence  # a tiny site tells none
        blind = [site for site, each in zip(released.sites, found, strict=True) if each < EVIDENCE]
        if blind and wiring.taught:
            where = "" if wiring.common else f" at {some(blind)}"
            notes.append(
                Finding(
                    "blind_encoder",
                    f'The encoder of "{name}" found nothing about {some(wiring.taught)} in held-out pictures{where}. '
                    "If they do show something, effects through the image come out too near zero, and confounding by "
                    "it stays in. More rows, images.size or images.encoder.rounds can help.",
                    [name],
                    () if wiring.common else blind,
                )
            )
        elif _still_learning(history, stage_name(agreement, name, "encoder")):
            notes.append(
                Finding(
                    "unfinished_encoder",
                    f'The encoder of "{name}" was still learning when it stopped, so effects through the image may '
                    "come out too near zero. Raise images.encoder.rounds.",
                    [name],
                )
            )
    return notes


def _still_learning(history: Sequence[Record], stage: str) -> bool:
    losses = [record["held_out_loss"] for record in history if record["stage"] == stage and "held_out_loss" in record]
    return bool(losses) and min(losses[: (len(losses) + 1) // 2]) - min(losses) > LATE * (losses[0] - min(losses))
