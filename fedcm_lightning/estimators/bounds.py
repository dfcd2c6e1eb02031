"""The least and the greatest effect among models that fit the data equally well (FeDCM, appendix A.5).

The confounded components are trained again, on each site's own proxies, with the effect added to their loss. Its
weight falls until the fit is all that counts. No site is asked for anything more.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fedcm_lightning.config.randomness import seeded
from fedcm_lightning.estimands.estimand import Estimand
from fedcm_lightning.estimators.expectation import Expectation, distinct_rows, expect, relevant_graph, upstream_columns
from fedcm_lightning.graph import ADMG
from fedcm_lightning.models.dcm import DCM, Component
from fedcm_lightning.models.dcm_pairs import DCMBatch, DCMPair
from fedcm_lightning.models.layers import join_members, main_copy, map_members, pick_copies, spread
from fedcm_lightning.models.pair import Losses, Pair
from fedcm_lightning.models.rows import Grouped, Rows
from fedcm_lightning.models.targets import SMALL_TABLE, distance_to_proxies, proxy_chain
from fedcm_lightning.training.causal_model import (
    STEPS_PER_ROUND,
    CausalModelTraining,
    dcm_batch,
    schedule,
    untrained_components,
)
from fedcm_lightning.training.trained import Trained

STARTS = 3  # random starts for each end
STEPS, REPLICA_STEPS = 800, 100
FIRST_PULL = 0.3
LAST_PULL, LAST_PULL_ON_SAMPLES = 0.001, 0.01  # a weaker pull would drown in the noise of sampled batches
LR = 0.05
BARRIER = 0.001
ANY_LEVEL = 0.4  # a rare level of an instrument narrows the bounds as much as a common one
ROWS, PARTICLES = 64, 512


class Ends(NamedTuple):
    effects: Tensor  # (2, sites, copies), encoded
    masses: Tensor  # (sites, copies): the probability of the condition
    distances: Tensor  # (2, sites): how far each end's model is from the proxies, in total variation


class Search(Pair):
    """Copies with a `sign` of 1 lower the effect, and those with -1 raise it."""

    def __init__(self, graph: ADMG, free: DCM, fixed: Sequence[Component], estimand: Estimand, sign: Tensor) -> None:
        super().__init__()
        self.free, self.graph, self.estimand, self.sign = DCMPair(free), graph, estimand, sign
        self.whole = DCM([*free.components, *fixed], graph.all_columns)
        self._plan: Expectation | None = None

    def start_round(self, round_: int) -> None:
        first, last = self.pulls
        self.pull = first * (last / first) ** min(1.0, round_ / (0.8 * self.schedule.rounds))
        self.barrier = BARRIER * self.pull * self.schedule.decay(round_)

    def losses(self, batch: DCMBatch) -> Losses:
        assert batch.own is not None
        self._plan = self._plan or Expectation(self.graph, self.whole, self.estimand, batch.own, PARTICLES)
        (before, after), _ = self._plan(self.whole, batch.own, self.estimand.settings)
        pulled = self.pull * self.sign * (after - before) / self.estimand.span
        return {"generator": self.free.losses(batch)["generator"] + pulled}

    @torch.no_grad()
    def regularise(self) -> None:
        """Keeps logits from saturating under the early pull, where the likelihood could never win them back."""
        for parameter in self.free.parameters():
            if parameter.grad is not None:
                parameter.grad.add_(parameter, alpha=self.barrier)

    def run(self, start: Rows, targets: Sequence[Rows], size: int, from_scratch: bool) -> None:
        last = LAST_PULL if all(len(each) <= SMALL_TABLE for each in targets) else LAST_PULL_ON_SAMPLES
        self.pulls = (FIRST_PULL if from_scratch else last, last)
        self.schedule = schedule(STEPS, LR) if from_scratch else schedule(REPLICA_STEPS, LR / 4)
        optimizers = self.configure_optimizers()

        def batches(first: int) -> Iterator[DCMBatch]:
            for step in range(first, first + STEPS_PER_ROUND):
                yield DCMBatch(start.batch(step, ROWS), dcm_batch(None, targets, step, size).targets)

        for round_ in range(self.schedule.rounds):
            self.local_update(batches(round_ * STEPS_PER_ROUND), optimizers, round_)


class Bounding:
    """The search for both ends of one effect. The components that bear on it are free, and the others stay fixed."""

    def __init__(self, trained: Trained, graph: ADMG, dcm: DCM, estimand: Estimand) -> None:
        self.trained, self.graph, self.estimand, self.variables = trained, graph, estimand, dcm.variables
        upstream = upstream_columns(graph, self.variables, estimand)
        self.relevant = {*relevant_graph(graph, estimand).all_columns} - {*estimand.treatments, *upstream}
        self.fixed = [map_members(each).requires_grad_(False) for each in dcm.components if not self._is_free(each)]
        self.start = distinct_rows(trained.rows, upstream, estimand.points)
        training = CausalModelTraining(
            trained.agreement, graph, self.variables, trained.proxies, Grouped.of(trained.rows), trained.settings
        )
        self.targets = training.targets(list(filter(self._is_free, dcm.components)), main=False, any_level=ANY_LEVEL)
        self.batch_size = training.batch_size

    @torch.enable_grad()
    def ends(self) -> Ends:
        sign = torch.tensor([1.0, -1.0]).repeat_interleave(STARTS)
        with seeded(self.trained.settings.seed, "bounds"):
            free = spread(join_members([self._untrained() for _ in sign], axis=1), len(self.trained.sites), -1)
            search = Search(self.graph, free, [main_copy(each) for each in self.fixed], self.estimand, sign)
            search.run(self.start.main(), [each.main() for each in self.targets], self.batch_size, from_scratch=True)
            (found, _), distances = self._effects(search, self.trained.rows.main()), self._distances(free)
            merit = (sign * found / self.estimand.span + distances).unflatten(1, (2, STARTS))
            best = merit.argmin(-1) + torch.tensor([0, STARTS])  # (sites, 2)
            (low, masses), (high, _) = (self._replicas(pick_copies(free, end), sign[end]) for end in best.T)
        effects = torch.stack([low, high])
        effects[..., 0] = found.gather(1, best).T
        return Ends(effects, masses, distances.gather(1, best).T)

    def _is_free(self, component: Component) -> bool:
        return bool(component.latents) and not self.relevant.isdisjoint(component.columns)

    def _untrained(self) -> DCM:
        components = untrained_components(self.graph, self.variables, self.trained.settings)
        free = list(filter(self._is_free, components))
        for component in free:
            component.let_classes_vary(self.trained.settings.model.hidden)
        return DCM(free, ())

    def _effects(self, search: Search, rows: Rows) -> tuple[Tensor, Tensor]:
        (before, after), masses = expect(self.graph, search.whole, self.estimand, rows)
        return after - before, masses

    def _distances(self, free: DCM) -> Tensor:
        distances = []
        for component, estimand in zip(free.components, self.targets, strict=True):
            chain = [main_copy(each) for each in proxy_chain(self.graph, component, self.trained.proxies)]
            distances.append(distance_to_proxies(component, chain, estimand.main()))
        return torch.stack(distances).sum(0)

    def _replicas(self, end: DCM, sign: Tensor) -> tuple[Tensor, Tensor]:
        """How an end moves when it is refitted to each bootstrap replica of the proxies."""
        replicas = self.trained.rows.weights.shape[1]
        search = Search(self.graph, spread(end, -1, replicas), self.fixed, self.estimand, sign[:, None])
        if replicas > 1:
            search.run(self.start, self.targets, self.batch_size // 2 + 1, from_scratch=False)
        return self._effects(search, self.trained.rows)
