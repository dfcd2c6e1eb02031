"""The coordinator's side of the protocol: the simulation's study, with each step of a site asked for by a message."""

import math
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import pandas as pd
import torch
from torch import Tensor

from fedcm_lightning.deployment.messages import Kind, Message
from fedcm_lightning.deployment.progress import Progress
from fedcm_lightning.deployment.roll import Answers, Roll
from fedcm_lightning.deployment.rounds import Position, Rounds
from fedcm_lightning.deployment.terms import Agreement, Brief
from fedcm_lightning.deployment.vetting import vetted_summary, vetted_tensors, vetted_update
from fedcm_lightning.errors import ConfigError
from fedcm_lightning.federation.aggregate import average, participants, rows_taking_part, site_rows
from fedcm_lightning.federation.local import LocalTraining
from fedcm_lightning.federation.study import Study
from fedcm_lightning.federation.tuning import choose_strength
from fedcm_lightning.privacy.counts import pool
from fedcm_lightning.privacy.plan import Plan
from fedcm_lightning.privacy.summary import private_summary
from fedcm_lightning.recording import check_query, digest
from fedcm_lightning.settings import Config, Settings
from fedcm_lightning.training.agreement import Say, checked_graph, settle
from fedcm_lightning.training.discovery import discover
from fedcm_lightning.training.stages import Record

T = TypeVar("T")


class Coordinator:
    """Call `agree`, `train` and `finish` in turn. With a `checkpoint` that exists, they go on from its last round."""

    def __init__(self, config: Config, roll: Roll, checkpoint: Path, say: Say) -> None:
        self.config, self.roll, self.checkpoint, self.say = config, roll, checkpoint, say
        self.settings = Settings.of(config)
        if self.settings.deployment.min_sites > len(roll.lines):
            raise ConfigError(f"deployment.min_sites is more than the consortium's {len(roll.lines)} sites.")
        self.graph = checked_graph(config, self.settings)
        terms = Brief.of("0", config, self.settings, self.graph).model_dump()
        graph = self.graph.to_text() if self.graph else config["anchored"]
        self.progress = Progress.resumed(checkpoint, digest([terms, graph, list(roll.lines)]))
        self.brief = terms | {"name": self.progress.name}
        self._save_if_private()

    def agree(self) -> Study:
        progress = self.progress
        if progress.agreement is None:
            self._try_without_rows()
            sites = self._join(Kind.OFFER, self.roll.lines, lambda reply: None)
            found = self.graph or discover(self.config, self._join(Kind.COVARIANCES, sites, lambda reply: reply.body))
            study, notes = settle(
                self.config, self.settings, found, self._join(Kind.SUMMARY, sites, vetted_summary), self.say
            )
            check_query(self.config, study)
            progress.notes, progress.agreement = [*progress.notes, *notes], Agreement.on(study).model_dump()
            self._save_if_private()
        self.study = Agreement.model_validate(progress.agreement).study()
        return self.study

    def train(self, log: Callable[[Record], None]) -> None:
        progress, settings = self.progress, self.settings
        if settings.privacy.epsilon is not None:
            settings = self._pool_counts().settings
        for record in progress.history:
            log(record)
        stand_in = self._stand_in(settings)
        if progress.stage == "tuning":
            if stand_in.local.tunes and self.study.shared:
                self._rounds(stand_in, settings.federation.tuning_rounds, log)
                progress.chosen = self._choose_strengths(stand_in)
            progress.stage, progress.round = "proxies", 0
        if self.study.shared:
            stand_in.reach(Position("proxies", 0, progress.chosen), None)
            self._rounds(stand_in, settings.federation.rounds, log)
        progress.round = settings.federation.rounds

    def finish(self) -> Answers[None]:
        """Hand the sites the final proxies. They answer when their causal models are trained."""
        request = self._request(Kind.FINISH, notes=self.progress.warnings, history=self.progress.history)
        return self.roll.ask(request, self.study.sites, lambda site, reply: None)

    def _save_if_private(self) -> None:
        """Until its first round, only a private study has something to lose: the budget that it was charged."""
        if self.settings.privacy.epsilon is not None:
            self.progress.save(self.checkpoint)

    def _request(self, kind: Kind, **more: Any) -> Message:
        progress = self.progress
        at = Position(progress.stage, progress.round, progress.chosen)
        return Message(kind, {"brief": self.brief, "agreement": progress.agreement, "at": at, **more}, progress.average)

    def _try_without_rows(self) -> None:
        """A mistake in a private study should show before the sites' budgets are charged."""
        if self.graph and self.settings.privacy.epsilon is not None:
            empty = pd.DataFrame(columns=list(self.graph.all_columns))
            summary = private_summary(empty, self.config["dataset"].get("types"), self.settings.privacy)
            check_query(self.config, settle(self.config, self.settings, self.graph, {"": summary}, lambda _: None)[0])

    def _join(self, kind: Kind, sites: Collection[str], accept: Callable[[Message], T]) -> dict[str, T]:
        """A request that is made once. The study goes on without the sites that miss it."""
        answers = self.roll.ask(self._request(kind), sites, lambda site, reply: accept(reply))
        self.progress.notes += [
            f'The study goes without the {kind} message of site "{site}" ({reason}), so its rows are left out.'
            for site, reason in answers.missing.items()
        ]
        return answers.accepted

    def _pool_counts(self) -> Plan:
        plan, agreement = Plan.of(self.study, self.settings), self.progress.agreement or {}
        if plan.tables and not agreement["counts"]:
            shapes = [(math.prod(each),) for each in plan.tables.values()]
            released = self._join(Kind.COUNTS, self.study.sites, lambda reply: vetted_tensors(reply, shapes))
            agreement["counts"] = pool(plan, released)
        return plan

    def _stand_in(self, settings: Settings) -> Rounds:
        """A site without data, whose messages have the shapes that real ones must have."""
        one_round = settings.federation.model_copy(update={"tuning_rounds": min(1, settings.federation.tuning_rounds)})
        brief = settings.model_copy(update={"federation": one_round})
        return Rounds(lambda: LocalTraining(self.study, self.study.blank_site(), brief, torch.device("cpu")))

    def _rounds(self, stand_in: Rounds, rounds: int, log: Callable[[Record], None]) -> None:
        progress, sites = self.progress, self.study.sites
        stand_in.train()
        model, squares = stand_in.update(), stand_in.second_moments()
        shapes, rows = [each.shape for _, each in model], {bank: site_rows(self.study, bank) for bank, _ in model}
        clock = time.monotonic()
        while model and progress.round < rounds:  # in tuning, all that is shared may be at rest
            mask = participants(len(sites), self.settings.federation.site_fraction, self.settings.seed, progress.round)
            drawn = {bank: rows_taking_part(each, torch.from_numpy(mask)) for bank, each in rows.items()}
            answers = self._ask_for(
                Kind.ROUND, drawn.values(), lambda site, reply: vetted_update(reply, shapes, squares, sites[site].rows)
            )
            updates = {site: reply.tensors for site, reply in answers.accepted.items()}
            progress.average = self._averages(updates, [drawn[bank] for bank, _ in model])
            started, clock = clock, time.monotonic()
            progress.history.append(self._record(answers.accepted, clock - started))
            where = {"stage": progress.stage, "round": progress.round}
            progress.attendance.append(where | {"sites": list(answers.accepted), "missing": answers.missing})
            progress.round += 1
            progress.save(self.checkpoint)
            log(progress.history[-1])

    def _choose_strengths(self, stand_in: Rounds) -> list[list[int]]:
        if not (model := stand_in.shared_held_out_losses()):
            return []
        shapes, rows = [each.shape for _, each in model], [site_rows(self.study, bank) for bank, _ in model]
        # A strength that diverged has a loss of NaN, and merely isn't chosen.
        answers = self._ask_for(Kind.HELD_OUT, rows, lambda site, reply: vetted_tensors(reply, shapes, finite=False))
        pooled = zip(self._averages(answers.accepted, rows), model, strict=True)
        return [choose_strength(losses, bank.rows.view(-1, 1))[:, 0].tolist() for losses, (bank, _) in pooled]

    def _ask_for(self, kind: Kind, rows: Collection[Tensor], accept: Callable[[str, Message], T]) -> Answers[T]:
        """Asks the sites that have weight in `rows`, and needs one of them for each conditional."""
        weights = torch.cat(list(rows))
        asked = [site for site, column in zip(self.study.sites, weights.T, strict=True) if column.any()]
        return self.roll.ask(
            self._request(kind), asked, accept, lambda sites: bool(weights[:, self._indices(sites)].any(1).all())
        )

    def _averages(self, sent: Mapping[str, Sequence[Tensor]], rows: Sequence[Tensor]) -> list[Tensor]:
        pairs = zip(zip(*sent.values(), strict=True), rows, strict=True)
        return [average(torch.cat(parts, 1), weights[:, self._indices(sent)]) for parts, weights in pairs]

    def _indices(self, sites: Collection[str]) -> list[int]:
        return [index for index, site in enumerate(self.study.sites) if site in sites]

    def _record(self, replies: Mapping[str, Message], seconds: float) -> Record:
        progress = self.progress
        record: Record = {"stage": progress.stage, "round": progress.round, "sites": len(replies), "seconds": seconds}
        if losses := [each.body["loss"] for each in replies.values() if each.body["loss"] is not None]:
            record["generator_loss"] = sum(losses) / len(losses)
        return record | {"bytes_sent": float(sum(each.nbytes for each in progress.average))}
