"""One site's part in one study: it follows the coordinator's decisions, and hands its gate what is asked for."""

import logging
import traceback
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
from pydantic import TypeAdapter
from torch import Tensor

from fedcm_lightning.config.settings import Settings
from fedcm_lightning.deployment import table
from fedcm_lightning.deployment.ledger import log_sent
from fedcm_lightning.deployment.messages import BEHIND, CLOSE, CONSENT, FINISH, OFFER, ROUND, Message
from fedcm_lightning.deployment.rounds import Rounds
from fedcm_lightning.deployment.site_gate import SiteGate
from fedcm_lightning.deployment.task import Task, heard
from fedcm_lightning.diagnostics.fit import diagnose
from fedcm_lightning.errors import FedcmError, PolicyError
from fedcm_lightning.estimands.questions import check_question
from fedcm_lightning.federation.batched import Batched
from fedcm_lightning.federation.decisions import Agreed, Decision, Ended, Grown
from fedcm_lightning.federation.sites import Sites
from fedcm_lightning.findings import Finding
from fedcm_lightning.gate.statistic import STATISTICS
from fedcm_lightning.graph import PartialGraph
from fedcm_lightning.run.loggers import open_trackers
from fedcm_lightning.run.recording import answer, record, report
from fedcm_lightning.run.run import Run
from fedcm_lightning.storage.checksums import digest
from fedcm_lightning.storage.folder import MANIFEST
from fedcm_lightning.storage.format import amend, read, read_agreement
from fedcm_lightning.tables.agreement import Agreement
from fedcm_lightning.tables.columns import DESIGN
from fedcm_lightning.tables.declared import declared_type, encoder_of
from fedcm_lightning.tables.design import columns_to_read
from fedcm_lightning.tables.people import People
from fedcm_lightning.tables.periods import graph_with_past
from fedcm_lightning.tables.protocol import behind
from fedcm_lightning.tables.representation import without_scores
from fedcm_lightning.tables.types.period import FIRST, period_of
from fedcm_lightning.tables.visits import in_periods, joined
from fedcm_lightning.training.callbacks import log_records
from fedcm_lightning.training.stage import Stage
from fedcm_lightning.training.stages import Stages
from fedcm_lightning.training.trained import Record, Trained

log = logging.getLogger(__name__)

RUNS = "runs"
_DECISION: TypeAdapter[Decision] = TypeAdapter(Decision)


def log_error(error: Exception) -> None:
    """For the site's console alone, since it can quote a cell. A fault of the program comes with its traceback."""
    log.error(f"Error: {error}" if isinstance(error, FedcmError) else "".join(traceback.format_exception(error)))


def finished_agreement(kit: Path, task: Task) -> Agreement | None:
    return read_agreement(folder) if ((folder := kit / RUNS / task.name) / MANIFEST).exists() else None


class Participation:
    def __init__(self, gate: SiteGate, kit: Path) -> None:
        self.gate, self.kit, self.folder = gate, kit, kit / RUNS / gate.task.name
        self.site, self.task, self.policy = gate.site, gate.task, gate.policy
        self.config = gate.config | {"output_dir": str(self.folder)}
        self.settings = Settings.of(self.config)
        self.restart()
        if (self.folder / MANIFEST).exists():
            self._reopen()
        else:
            rows, columns = len(self.table), ", ".join(self.table.columns.difference([*DESIGN], sort=False))
            log.info(f"Taking part in the study {self.task.name}, with {rows:,} rows of {columns}.")

    @cached_property
    def table(self) -> pd.DataFrame:
        found, self._reading_notes = table.read(self.site, self.policy, self.settings, self.task.columns, self._pinned)
        return found

    @property
    def _pinned(self) -> Path:
        return self.gate.state.folder / "studies" / self.task.name / "rows.parquet"

    @cached_property
    def sites(self) -> Sites:
        """Not before the sites have accepted the study, since the gate then remembers its rows."""
        return Sites({self.site: self.table}, self.settings, self.gate)

    def restart(self) -> None:
        vars(self).pop("sites", None)
        self.journal: list[str] = []
        self.run: Run | None = None
        self._rounds: Rounds | None = None
        self._last_round: tuple[str, Message] | None = None

    @property
    def finished(self) -> bool:
        return self.run is not None

    def reply(self, request: Message) -> Message:
        if request.kind == OFFER:
            return self.gate.plain(OFFER)
        if not self.catch_up(request):
            return Message(BEHIND)
        if request.kind == CONSENT:
            given = (self.finished or self.gate.noisy) and self.gate.consents(request.body["to"])
            return self.gate.plain(CONSENT, given)
        if request.kind in STATISTICS:
            statistic = STATISTICS[request.kind].model_validate(request.body["arguments"])
            return self.gate.statistic(request, statistic, self.sites)
        if request.kind == ROUND:
            return self.gate.update(request, self.round(request), lambda: self._shares(request), self._people(request))
        {FINISH: self.finish, CLOSE: self.close}[request.kind](request)
        return self.gate.plain(request.kind)

    def catch_up(self, request: Message) -> bool:
        """Follow the decisions that are new to this site. False if the request lacks some."""
        wanted, decisions, rounds = request.body["journal"], request.body["decisions"], self._rounds
        if self.finished:
            return True
        again = request.kind == ROUND and rounds and wanted == self.journal and request.body["round"] < rounds.done - 1
        if again or wanted[: len(self.journal)] != self.journal:
            self.restart()
        for index in map(str, range(len(self.journal), len(wanted))):
            if index not in decisions:
                return False
            self._follow(decisions[index], request.under(index))
        return True

    def rounds(self, name: str) -> Rounds:
        if self._rounds is None or self._rounds.stage.name != name:
            self._rounds = self._new_rounds(self.sites.stage(name))
        return self._rounds

    def round(self, request: Message) -> Message:
        """A coordinator that was cut short asks for its last round again."""
        where = {key: request.body[key] for key in ("stage", "round")}
        if self._last_round is None or self._last_round[0] != repr(where):
            rounds = self.rounds(where["stage"])
            update = rounds.train(where["round"], request.body["plateau"], request.under("now"))
            sites = self.sites
            rows = sites.agreement.sites[self.site].rows if self.settings.private else len(sites.tables[self.site])
            body = where | {"rows": rows, "losses": rounds.losses}
            self._last_round = repr(where), Message(ROUND, body, {name: each.clone() for name, each in update.items()})
        return self._last_round[1]

    def finish(self, request: Message) -> None:
        """Train the causal model and write the run folder."""

        def work(stages: Stages) -> tuple[Trained, list[Finding]]:
            log_records(request.body["history"], stages.loggers, stages.history)
            self.sites.finish(stages)
            own = [] if self.gate.consents("checks") else diagnose(Batched.of(self.sites.trained), stages.history)
            return self.sites.trained, [*_notes(request), *self._reading_notes, *self.sites.notes, *own]

        if self.run is None:
            terms = {"settings": digest([self.task.model_dump(), self.journal])}
            at_home = self.settings.model_copy(update={"report": False, "logger": {"name": "csv"}})
            self.run, _ = record(self.config, at_home, terms, work)
            self._track(self.run._history if self.gate.consents("checks") else request.body["history"])

    def close(self, request: Message) -> None:
        """Add the study's warnings to the run folder, and answer its query for this site's own report."""
        assert self.run is not None
        notes = [*self.run.warnings, *_notes(request)]
        if self.gate.consents("checks") and any(each.code == "unchecked" for each in notes):  # it may be among those
            notes += diagnose(Batched.of(self.run._trained), self.run._history)
        self.run._notes = list(dict.fromkeys(notes))
        amend(self.folder, self.run.warnings)
        query, effect = heard(request.body["launched"]), None
        try:
            if query and not query.population:
                check_question(self.run._agreement, query.without_files)  # or the value of an image could name a file
                effect = answer(self.run, self.settings.model_copy(update={"query": query.without_files}))
        except FedcmError as error:  # that this site can't answer alone is nothing to the others
            log_error(error)
        report(self.run, self.settings, effect)
        for note in dict.fromkeys([*self.run.warnings, *(effect.warnings if effect else ())]):
            log.warning("Warning: %s", note)
        if effect:
            log.info("%s", effect)
        self._pinned.unlink(missing_ok=True)
        log.info("The run is in %s. It holds the rows.", self.folder)

    def _track(self, history: Sequence[Record]) -> None:
        """The site's own loggers may be elsewhere, so they get losses alone, and those stand in the log."""
        with open_trackers(self.settings, self.task.settings, self.folder) as trackers:
            if trackers:
                sent = Message("loggers", {"history": history})
                log_sent(self.kit, self.task.name, sent, sent.to_bytes(), keep_payload=False)
                log_records(history, trackers, [])

    def _people(self, request: Message) -> list[float]:
        """Those behind an update, and behind each part of it. Under a budget, its noise protects them."""
        if self.gate.noisy:
            return [self.gate.smallest_count]
        has_copies = request.body["stage"] in ("tuning", "proxies")
        parts = self.sites.proxies.people_apart(self.gate.smallest_count) if has_copies else []
        return [self.sites.people_at[self.site].count, *parts]

    def _shares(self, request: Message) -> dict[str, Tensor]:
        """The site's weight in the average of each tensor's conditionals."""
        rounds, index = self.rounds(request.body["stage"]), [*self.sites.agreement.sites].index(self.site)
        rows = {name: rounds.stage.rows(name) for name in rounds.update()}
        return {name: each[:, index] / each.sum(1) for name, each in rows.items()}

    def _new_rounds(self, stage: Stage) -> Rounds:
        return Rounds(stage, self.settings)

    def _follow(self, stated: Mapping[str, Any], weights: Mapping[str, Tensor]) -> None:
        if isinstance(decision := _DECISION.validate_python(stated), Agreed):
            if self.journal:
                raise PolicyError("the study has agreed on its schema before")
            self._admit(decision.agreement())
        if isinstance(decision, Ended):
            self.rounds(decision.stage).end(decision.rounds, decision.plateau, weights)
        if isinstance(decision, Grown) and self.gate.secure:
            decision = self.gate.secure.completed(decision)
        self.sites.follow(decision)
        self.journal.append(digest(stated))

    def _admit(self, agreement: Agreement) -> None:
        dataset, sources = self.settings.dataset, {name: each.source for name, each in agreement.schema.items()}
        if period := period_of(agreement.schema):
            sources |= period.sources
            sources = {name: each for name, each in sources.items() if name not in (period.name, FIRST)}
        shared = {sources[name] for name in agreement.shared if name in sources}
        read = columns_to_read(dataset, [*dict.fromkeys(sources.values())]) or ()
        self.policy.admit(read, behind(dataset, shared), self.settings.private)
        for score in (each for each in agreement.schema.scores.values() if each.encoder):
            if score.encoder != encoder_of(declared_type(score.of, dataset.types)):
                raise PolicyError("the study reads its pictures with another encoder than it was offered with")
        if self.task.graph:
            offered = PartialGraph.parse(self.task.graph)
            if period:
                offered = PartialGraph(graph_with_past(offered, period))
            if dataset.measured_at:
                offered = in_periods(offered, joined(agreement.schema), dataset.measured_at)[0]
            if without_scores(agreement) != offered:
                raise PolicyError("the graph isn't the one that the study was offered with")
        if self.task.graph and not {*self.task.shared} >= shared:
            raise PolicyError("the study shares more mechanisms than it was offered with")

    def _reopen(self) -> None:
        """A finished study answers from its run folder."""
        self.run = Run(*read(self.folder, self.policy.allow))
        trained = self.run._trained
        if trained.settings.privacy != self.settings.privacy:
            raise PolicyError("the settings of this study's privacy changed after its first release")
        self._admit(trained.agreement)
        if not self.gate.noisy:
            finished = Sites.of(trained, self.gate)
            finished.held_out, finished.people_held_out = self._held_out()
            self.sites = finished

    def _held_out(self) -> tuple[dict[str, pd.DataFrame], dict[str, People]]:
        """The run folder lacks these rows, and the table may have changed in a way that the gate refuses."""
        with suppress(PolicyError):
            if self.settings.holdout:
                return self.sites.held_out, self.sites.people_held_out
        return {self.site: pd.DataFrame()}, {self.site: People.one_each(0)}


def _notes(request: Message) -> list[Finding]:
    return [Finding.from_dict(each) for each in request.body["notes"]]
