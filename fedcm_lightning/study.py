"""FeDCM (Rahman and Kocaoglu), from the sites' tables to a causal model at each site.

This is the only statement of the sequence. It reaches the sites through a `Federation` alone, so a simulation and a
deployment do the same, and neither brings two sites' rows together.
"""

from dataclasses import replace

import torch
from torch import Tensor

import anchored
from fedcm_lightning import planning
from fedcm_lightning.config.settings import Query, Settings
from fedcm_lightning.diagnostics.fit import diagnose
from fedcm_lightning.diagnostics.holdout import held_out_loss
from fedcm_lightning.errors import SMALLEST_COUNT, DataError, some
from fedcm_lightning.estimands.questions import check_question
from fedcm_lightning.estimands.results import Effect
from fedcm_lightning.estimators.private import answer
from fedcm_lightning.federation.base import Federation
from fedcm_lightning.federation.callback import FederatedLoop
from fedcm_lightning.federation.decisions import Agreed, Ended, Grown, Pooled, Sorted, Tuned
from fedcm_lightning.federation.growth import GrowthSums, shared_growth
from fedcm_lightning.federation.private_moments import discover_privately
from fedcm_lightning.federation.representation import represented
from fedcm_lightning.federation.sums import Covariances, EncoderGains, HeldOutLosses, KindMoments, TableCounts
from fedcm_lightning.federation.withheld import summarised
from fedcm_lightning.findings import Finding
from fedcm_lightning.graph import PartialGraph
from fedcm_lightning.images.kinds import Moments, find_centres
from fedcm_lightning.images.model import score_units
from fedcm_lightning.images.wiring import wire
from fedcm_lightning.privacy.counts import pool
from fedcm_lightning.privacy.plan import Plan
from fedcm_lightning.tables.agreement import Agreement
from fedcm_lightning.tables.discovery import discover
from fedcm_lightning.training.images import in_standard_errors, stage_name
from fedcm_lightning.training.networks import covariates_apart, growing, tunes
from fedcm_lightning.training.stages import Stages
from fedcm_lightning.training.tuning import choose_strength


class Study:
    """Call `agree` and then `run`. Questions then go to the same federation: see `queries.effects`."""

    def __init__(self, federation: Federation, settings: Settings, graph: PartialGraph | None) -> None:
        """Without a `graph`, it is discovered."""
        self.federation, self.settings, self.graph = federation, settings, graph
        federation.columns = graph.all_columns if graph else settings.graph.columns
        self.notes: list[Finding] = []
        self.loop = FederatedLoop()
        self.keeps_kinds = False  # those of an earlier run's pictures
        self.scores: dict[str, float] = {}
        self.effect: Effect | None = None  # of a private study, within its budget

    def agree(self) -> Agreement:
        """Section 4.1: a graph, a shared set that is a union of its c-components, and one schema for all sites."""
        agreement, self.notes = self.federation.settled(self)
        if self.settings.question:
            check_question(agreement, self.settings.question)
        self.federation.announce(Agreed.on(agreement))
        return agreement

    def settle(self) -> tuple[Agreement, list[Finding]]:
        """The part that reads single sites' summaries. Under secure aggregation a site does this."""
        graph, left_out = (self.graph, []) if self.graph or self.settings.private else self._discover()
        summaries = summarised(self.federation)
        graph = graph or discover_privately(self.federation, summaries)
        agreement, notes = planning.settle(self.settings, graph, summaries)
        return represented(self.federation, agreement), [*left_out, *notes]

    def run(self, stages: Stages) -> None:
        self.start(stages)
        # Section 4.3: the proxies of equation 9, one for each column. Those of the shared set are averaged.
        self._train("proxies", stages)
        self.finish(stages)

    def start(self, stages: Stages) -> None:
        """All that comes before the proxies' stage."""
        federation, agreement = self.federation, self.federation.agreement
        for column in agreement.schema.images:
            self._learn_image(column, stages)
        if self.settings.private and (plan := Plan.of(agreement, self.settings)).tables:
            federation.announce(Pooled(counts=pool(plan, federation.total(TableCounts()))))
        grown = Grown(fits=[])
        if growing(agreement, federation.settings):
            federation.announce(grown := federation.grown(self))
        if covariates_apart(agreement, federation.settings, grown.fits):
            self._train("covariates", stages)
        if tunes(agreement, federation.settings):
            self._tune(stages)

    def finish(self, stages: Stages) -> None:
        """All that comes after it."""
        federation = self.federation
        if federation.agreement.answers and (question := self.settings.question):
            self._answer_privately(question)

        # Algorithm 2, at each site alone: its DCM learns from its own rows, and from the proxies' samples of each
        # c-factor, against the observational and the interventional critics of equation 7.
        federation.finish(stages, [*self.notes, *stages.notes])
        self.notes += stages.notes

        if not self.settings.private:  # no budget covers the checks, so each site then runs them for itself
            self.notes += diagnose(federation, stages.history)
        if self.settings.holdout:
            self.scores |= held_out_loss(federation)

    def grow(self) -> Grown:
        """Not in the paper: the terms that the shared proxies start from. Under secure aggregation a site does this."""
        growth = shared_growth(self.federation.agreement, self.federation.settings)
        while growth.needed:
            statistic = GrowthSums(requests=growth.needed)
            growth.take(statistic.by_request(self.federation.total(statistic)))
        return Grown(fits=growth.fits)

    def _train(self, name: str, stages: Stages) -> None:
        """Algorithm 1: in each round the sites take local steps, and the shared networks become their aggregate."""
        stage = self.federation.stage(name)
        rounds = stages.run(stage, [self.loop])
        self.federation.announce(Ended(stage=name, rounds=rounds, plateau=stage.pair.schedule.plateau))

    def _answer_privately(self, question: Query) -> None:
        """The budget covers this one question, which is put to the shared proxies."""
        if (willing := self.federation.consenting("answers")).sites:
            effect = answer(willing, question)
            others = [site for site in self.federation.agreement.sites if site not in willing.sites]
            note = Finding(
                "sites_left_out", f"The answer leaves out the people of {some(others)}, for want of `answers: true`."
            )
            self.effect = replace(effect, warnings=(*[note] * bool(others), *effect.warnings, *self.notes))

    def _tune(self, stages: Stages) -> None:
        """Not in the paper: how flexible each proxy may be, by its loss on held-out rows."""
        self._train("tuning", stages)
        sums, strengths = self.federation.total(HeldOutLosses()), {}
        for index in {int(name.partition("/")[0]) for name in sums}:
            rows = sums[f"{index}/rows"]
            strengths[index] = choose_strength(sums[f"{index}/loss"] / rows[:, None], rows).tolist()
        self.federation.announce(Tuned(strengths=dict(sorted(strengths.items()))))

    def _learn_image(self, column: str, stages: Stages) -> None:
        """An encoder sorts the pictures into kinds, which the proxies take for a discrete column."""
        federation, agreement = self.federation, self.federation.agreement
        wiring, taught = wire(agreement, federation.variables, column)
        if taught and not self.keeps_kinds:
            self._train(stage_name(agreement, column, "encoder"), stages)

        def moments(centres: Tensor) -> Moments:
            sums = federation.total(KindMoments(column=column, centres=centres.tolist()))
            return Moments(**{name: each.to(torch.float32) for name, each in sums.items()})

        kinds = Sorted(column=column)
        if wiring.common and not self.keeps_kinds:
            centres = find_centres(moments, len(score_units(wiring, federation.variables)), self.settings.images.kinds)
            evidence = in_standard_errors(**federation.total(EncoderGains(column=column)))
            kinds = Sorted(column=column, centres=centres.tolist(), evidence=float(evidence))
        federation.announce(kinds)
        for part in ("generator", "styles") if self.settings.images.generator.rounds else ():
            self._train(stage_name(agreement, column, part), stages)

    def _discover(self) -> tuple[anchored.Result, list[Finding]]:
        released = self.federation.by_site(Covariances())
        sent = dict(zip(released.sites, released.described["covariances"], strict=True))
        small = [site for site, each in sent.items() if each is None]
        reason = "too few people for their covariances to leave them"
        if len(small) == len(sent):
            raise DataError(f"No graph can be discovered: the sites have {reason}. {SMALLEST_COUNT}")
        result = discover(self.settings, {site: each for site, each in sent.items() if each is not None})
        return result, [Finding("sites_left_out", f"Discovery leaves out {some(small)}, which have {reason}.")] * bool(
            small
        )
