"""The stages that each site runs alone: from the proxies to its deep causal model."""

import math
from collections.abc import Iterator, Mapping, Sequence

import torch

from fedcm_lightning.config.randomness import seeded
from fedcm_lightning.config.settings import Settings
from fedcm_lightning.config.trainer import Hardware
from fedcm_lightning.graph import ADMG
from fedcm_lightning.models.dcm import DCM, Component
from fedcm_lightning.models.dcm_pairs import DCMBatch, DCMPair
from fedcm_lightning.models.generator import Generator
from fedcm_lightning.models.layers import main_copy, map_members, set_main_copy, some_sites, spread
from fedcm_lightning.models.pair import Schedule
from fedcm_lightning.models.rows import Grouped, Rows
from fedcm_lightning.models.structure import Conditional, covariate_columns
from fedcm_lightning.models.targets import SMALL_TABLE, c_factor
from fedcm_lightning.models.variables import Features, Variables
from fedcm_lightning.tables.agreement import Agreement
from fedcm_lightning.training.loader import SMALLEST_BATCH
from fedcm_lightning.training.proxies import LocalTraining, batch_size
from fedcm_lightning.training.stage import Stage
from fedcm_lightning.training.stages import Stages
from fedcm_lightning.training.trained import Trained

STEPS_PER_ROUND = 10
FEWEST_SAMPLES, MOST_SAMPLES = 2**13, 2**16
MOST_JUDGED = 2**13  # of a site's rows
MOST_POLISHED = 2**12  # samples in a step at all the sites, each of which draws as many as the largest
HELD_OUT = 256  # samples

Proxies = Mapping[Conditional, Generator]


def untrained_components(graph: ADMG, variables: Variables, settings: Settings) -> list[Component]:
    """The components that have latents, for one member."""
    model = settings.model
    return [
        Component.confounded(graph, nodes, variables, model.latent_classes)
        for nodes in graph.c_components
        if len(nodes) > 1
    ]


def schedule(steps: int, lr: float, critic_lr: float = 0.0) -> Schedule:
    return Schedule(math.ceil(steps / STEPS_PER_ROUND), STEPS_PER_ROUND, lr, critic_lr)


def dcm_batch(own: Rows | Grouped | None, targets: Sequence[Rows], step: int, size: int) -> DCMBatch:
    """A target that is an exact table is taken whole."""
    parts = [each if len(each) <= SMALL_TABLE else each.batch(step, size) for each in targets]
    return DCMBatch(None if own is None else own.batch(step, size), parts)


class CausalModelTraining:
    """Trains the DCMs of the sites in `rows`, side by side. Each reads only its own rows and its own proxies."""

    def __init__(
        self,
        agreement: Agreement,
        graph: ADMG,
        variables: Variables,
        proxies: Proxies,
        rows: Grouped,
        settings: Settings,
    ) -> None:
        self.agreement, self.graph, self.variables, self.proxies = agreement, graph, variables, proxies
        self.rows, self.settings, self.copies = rows, settings, rows.parts[0].weights.shape[1]
        self.batch_size = batch_size(agreement, settings)

    def by_likelihood(self, stages: Stages) -> DCM:
        """The latents are fitted for the main copy first. The replicas start from it and have little left to learn."""
        latents, components = self.settings.latents, self._untrained(copies=1)
        replicas, stopping = self.copies, self.settings.stopping
        if components:
            dcm = DCM(components, ())
            stage = self._stage("latents", DCMPair(dcm), main=True, size=2 * self.batch_size)
            stage.pair.schedule, stage.stopping = schedule(latents.steps, latents.lr), stopping
            stages.run(stage)
            if replicas > 1:
                main, dcm = dcm, spread(dcm, -1, replicas)
                stage = self._stage("replicas", DCMPair(dcm), main=False, size=self.batch_size // 2 + 1)
                stage.pair.schedule, stage.stopping = schedule(latents.steps // 4 + 1, latents.lr / 4), stopping
                stages.run(stage)
                set_main_copy(dcm, main)
            components = dcm.components
        return DCM.from_proxies(self.graph, self.variables, self.proxies, components)

    def train(self, stages: Stages) -> DCM:
        objective = self.settings.objective
        judged = objective.adversarial and len(covariate_columns(self.graph)) < len(self.variables)
        judged &= not self.settings.dataset.unit  # a long table's answers come from the proxies, and it has no samples
        if not objective.likelihood:
            dcm = DCM.from_proxies(self.graph, self.variables, self.proxies, self._untrained(self.copies))
            return self._against_critics(dcm, stages, main=False) if judged else dcm
        dcm = self.by_likelihood(stages)
        if judged:
            set_main_copy(dcm, self._against_critics(main_copy(dcm), stages, main=True))
        return dcm

    def _against_critics(self, dcm: DCM, stages: Stages, main: bool) -> DCM:
        """No critic judges a negative control, whose ties to the outcome the graph leaves out on purpose."""
        controls = {*(self.settings.dataset.negative_controls or ())}
        components = [each for each in dcm.components if not controls.issuperset(each.columns)]
        judged = DCM(components, [name for name in dcm.order if any(name in each.columns for each in components)])
        critics, pair = self.settings.critics, DCMPair(judged, self.settings.objective, covariate_columns(self.graph))
        with seeded(self.settings.seed, "critics"):
            pair.add_critics(critics.hidden, self.agreement.shared)
        pair.schedule = schedule(critics.steps, critics.generator_lr, critics.lr)
        polish = min(self.batch_size // 2 + 1, max(SMALLEST_BATCH, MOST_POLISHED // len(self.agreement.sites)))
        size = polish if self.settings.objective.likelihood else self.batch_size
        stages.run(self._stage("critics", pair, main, size, critics.steps))
        return dcm

    def _untrained(self, copies: int) -> list[Component]:
        with seeded(self.settings.seed, "latents"):
            components = untrained_components(self.graph, self.variables, self.settings)
        sites, device = sum(map(len, self.rows.groups)), self.rows.parts[0].values.device
        return [spread(each, sites, copies).to(device) for each in components]

    def targets(
        self,
        components: Sequence[Component],
        main: bool,
        any_level: float = 0.05,
        most: int = MOST_SAMPLES,
        use: str = "targets",
    ) -> list[Rows]:
        """Enough samples of each c-factor that their own noise is small beside that of the real rows."""
        size = min(most, MOST_SAMPLES, max(FEWEST_SAMPLES, 2 ** math.ceil(math.log2(self.agreement.rows))))
        columns = {name for each in components for name in each.columns}
        proxies = {
            key: main_copy(each) if main else each for key, each in self.proxies.items() if key.column in columns
        }
        drawn = []
        for group, rows in zip(self.rows.groups, self.rows.parts, strict=True):
            own = {key: some_sites(each, group) for key, each in proxies.items()}
            with seeded(self.settings.seed, use), torch.no_grad():
                drawn.append([c_factor(self.graph, each, own, rows, size, any_level) for each in components])
        return [Grouped(self.rows.groups, each).joined() for each in zip(*drawn, strict=True)]

    def _stage(self, name: str, pair: DCMPair, main: bool, size: int, steps: int = 0) -> Stage:
        read = max(SMALL_TABLE + 1, steps * size) if steps else MOST_SAMPLES  # no more are drawn than the stage reads
        drawn = self.targets([each.component for each in pair.learners], main, most=read)
        learners = zip(pair.learners, drawn, strict=True)
        targets = [each.cells.counted(target) if each.cells else target for each, target in learners]
        own = None if pair.critic is None else self.rows.map(Rows.main) if main else self.rows
        own = self.rows.map(pair.cells.counted) if pair.cells else own

        def batches(round_: int) -> Iterator[DCMBatch]:
            first = round_ * STEPS_PER_ROUND
            return (dcm_batch(own, targets, step, size) for step in range(first, first + STEPS_PER_ROUND))

        if drawn:  # an exact table has no noise that could be learned by heart
            exact = all(len(each) <= SMALL_TABLE for each in drawn)
            others = (
                drawn
                if exact
                else self.targets(
                    [each.component for each in pair.learners], True, most=SMALL_TABLE + 1, use="held out"
                )
            )
            held_out = dcm_batch(None, others, 0, HELD_OUT).targets
            pair.validate = lambda round_: pair.surprise(held_out)
        return Stage(name, pair, batches, validates=bool(drawn))


def fit_rank_critics(dcm: DCM, rows: Grouped, seed: int) -> None:
    """Each site's own rows judge its generators of numbers. A site reads the same rows wherever it runs."""
    judged = rows.map(Rows.main).batch(0, MOST_JUDGED).to("cpu")
    features = Features(dcm.variables, judged.codes(dcm.variables))
    for generator in (each for component in dcm.components for each in component.generators):
        with seeded(seed, "ranks", generator.column):
            generator.fit_critic(features, judged.weights)


@torch.enable_grad()
def from_proxies(trained: Trained, graph: ADMG) -> DCM:
    """A causal model of `graph` from a run's proxies, by likelihood alone."""
    rows, settings = Grouped.of(trained.rows), trained.settings
    training = CausalModelTraining(trained.agreement, graph, trained.dcm.variables, trained.proxies, rows, settings)
    return training.by_likelihood(Stages(Hardware.plain(), settings.seed)).eval()


def finished_proxies(local: LocalTraining) -> dict[Conditional, Generator]:
    """Copies of them as they stand."""
    proxies = {key: map_members(each) for key, each in local.proxies.generators().items()}
    for each in proxies.values():
        each.network.absorb_site_term()
        each.network.rest_if_unused()
    return proxies


def train_causal_models(local: LocalTraining, stages: Stages) -> Trained:
    """What the sites of `local` do on their own, once their proxies are fitted."""
    agreement, settings = local.agreement, local.settings
    (rows, draws), proxies = local.imputed_rows(), finished_proxies(local)
    dcm = CausalModelTraining(agreement, agreement.graph, local.variables, proxies, rows, settings).train(stages)
    at_home = {key: each.cpu().eval() for key, each in proxies.items()}
    if settings.objective.likelihood and settings.objective.observational and not settings.private:
        fit_rank_critics(dcm.cpu(), rows, settings.seed)
    own = local.by_site(
        values=(each.values for each in rows.parts),
        weights=(each.weights for each in rows.parts),
        seen=(each.values for each in local.seen.parts),
        draws=draws,
        follow_up=local.follow_up,
    )
    return Trained(
        agreement, settings, tuple(local.sites), dcm.cpu().eval(), at_home, own, stages.history, device=local.device
    )
