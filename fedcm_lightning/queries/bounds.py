"""The least and the greatest effect among models that fit the data equally well (FeDCM, appendix A.5).

The confounded components are trained again, on each site's own proxies, with the effect added to their loss. Its
weight falls until the fit is all that counts. No site is asked for anything more.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fedcm_lightning.graph import ADMG
from fedcm_lightning.models.dcm import DCM, Component, Lesson
from fedcm_lightning.models.layers import join_members, main_replica, map_members, pick_replicas, spread
from fedcm_lightning.models.pair import Losses, Pair
from fedcm_lightning.models.rows import Rows
from fedcm_lightning.models.targets import distance_to_proxies, proxy_chain
from fedcm_lightning.queries.expectation import Expectation, distinct_rows, expect, relevant_graph, upstream_columns
from fedcm_lightning.queries.questions import Asked
from fedcm_lightning.randomness import seeded
from fedcm_lightning.training.causal_model import (
    STEPS_PER_ROUND,
    CausalModelTraining,
    lesson,
    schedule,
    untrained_components,
)
from fedcm_lightning.training.simulation import Trained

STARTS = 3  # random starts for each end
STEPS, REPLICA_STEPS = 800, 100
FIRST_PULL, LAST_PULL = 0.3, 0.001
LR = 0.05
BARRIER = 0.001
ANY_LEVEL = 0.4  # a rare level of an instrument narrows the bounds as much as a common one
ROWS, PARTICLES = 64, 512


class Ends(NamedTuple):
    effects: Tensor  # (2, sites, replicas), encoded
    masses: Tensor  # (sites, replicas): the probability of the condition
    distances: Tensor  # (2, sites): how far each end's model is from the proxies, in total variation


class Search(Pair):
    """Replicas with a `sign` of 1 lower the effect, and those with -1 raise it."""

    def __init__(self, graph: ADMG, free: DCM, fixed: Sequence[Component], asked: Asked, sign: Tensor) -> None:
        super().__init__()
        self.free, self.graph, self.asked, self.sign = free, graph, asked, sign
        self.whole = DCM([*free.components, *fixed], graph.all_columns)
        self.pulls = (FIRST_PULL, LAST_PULL)
        self._plan: Expectation | None = None

    def start_round(self, round_: int) -> None:
        first, last = self.pulls
        self.pull = first * (last / first) ** min(1.0, round_ / (0.8 * self.schedule.rounds))
        self.barrier = BARRIER * self.pull * self.schedule.decay(round_)

    def losses(self, batch: Lesson) -> Losses:
        assert batch.own is not None
        self._plan = self._plan or Expectation(self.graph, self.whole, self.asked.question, batch.own, PARTICLES)
        (before, after), _ = self._plan(self.whole, batch.own, self.asked.settings)
        return {
            "generator": self.free.losses(batch)["generator"]
            + self.pull * self.sign * (after - before) / self.asked.span
        }

    @torch.no_grad()
    def regularise(self) -> None:
        """Keeps logits from saturating under the early pull, where the likelihood could never win them back."""
        for parameter in self.free.parameters():
            if parameter.grad is not None:
                parameter.grad.add_(parameter, alpha=self.barrier)

    def run(self, start: Rows, targets: Sequence[Rows], steps: int, lr: float, size: int) -> None:
        self.schedule = schedule(steps, lr)
        optimizers = self.configure_optimizers()

        def batches(first: int) -> Iterator[Lesson]:
            for step in range(first, first + STEPS_PER_ROUND):
                yield Lesson(start.batch(step, ROWS), lesson(None, targets, step, size).targets)

        for round_ in range(self.schedule.rounds):
            self.local_update(batches(round_ * STEPS_PER_ROUND), optimizers, round_)


@torch.enable_grad()
def find_ends(trained: Trained, graph: ADMG, dcm: DCM, asked: Asked) -> Ends:
    question, rows, variables = asked.question, trained.rows, dcm.variables
    relevant = set(relevant_graph(graph, question).all_columns) - {
        *question.treatments,
        *upstream_columns(graph, variables, question),
    }
    fixed = [
        map_members(each).requires_grad_(False)
        for each in dcm.components
        if not each.latents or relevant.isdisjoint(each.columns)
    ]
    training = CausalModelTraining(trained.study, graph, variables, trained.proxies, rows, trained.settings)
    with seeded(trained.settings.seed, "bounds"):
        starts = [
            DCM(
                [
                    each
                    for each in untrained_components(graph, variables, trained.settings)
                    if not relevant.isdisjoint(each.columns)
                ],
                (),
            )
            for _ in range(2 * STARTS)
        ]
        free = spread(join_members(starts, axis=1), len(trained.sites), -1)
        start = distinct_rows(rows, upstream_columns(graph, variables, question), question.given)
        every_target = training.targets(free.components, main=False, any_level=ANY_LEVEL)
        targets = [each.main() for each in every_target]
        sign = torch.tensor([1.0, -1.0]).repeat_interleave(STARTS)
        search = Search(graph, free, [main_replica(each) for each in fixed], asked, sign)
        search.run(start.main(), targets, STEPS, LR, training.batch_size)

        (before, after), _ = expect(graph, search.whole, question, rows.main(), asked.settings)
        chains = [
            [main_replica(proxy) for proxy in proxy_chain(graph, each, trained.proxies)] for each in free.components
        ]
        distances = torch.stack(list(map(distance_to_proxies, free.components, chains, targets))).sum(0)
        merit = (sign * (after - before) / asked.span + distances).unflatten(1, (2, STARTS))
        best = merit.argmin(-1) + torch.tensor([0, STARTS])  # (sites, 2)

        effects = []
        for end in best.T:
            replicas = Search(
                graph, spread(pick_replicas(free, end), -1, rows.weights.shape[1]), fixed, asked, sign[end][:, None]
            )
            if rows.weights.shape[1] > 1:
                replicas.pulls = (LAST_PULL, LAST_PULL)
                replicas.run(start, every_target, REPLICA_STEPS, LR / 4, training.batch_size // 2 + 1)
            (low, high), masses = expect(graph, replicas.whole, question, rows, asked.settings)
            effects.append(torch.cat([(after - before).gather(1, end[:, None]), (high - low)[:, 1:]], 1))
    return Ends(torch.stack(effects), masses, distances.gather(1, best).T)
