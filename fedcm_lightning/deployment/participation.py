"""One site's part in one study: it follows the coordinator's decisions, and answers each kind of request."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from pydantic import TypeAdapter
from torch import Tensor

from fedcm_lightning.agreement import Agreement
from fedcm_lightning.checks import diagnose
from fedcm_lightning.data.cleaning import reading_notes
from fedcm_lightning.data.declared import Types
from fedcm_lightning.data.design import assemble, columns_to_read, plain_types
from fedcm_lightning.deployment.messages import BEHIND, CLOSE, CONSENT, FINISH, OFFER, ROUND, Message
from fedcm_lightning.deployment.policy import Policy
from fedcm_lightning.deployment.rounds import Rounds
from fedcm_lightning.deployment.task import Task
from fedcm_lightning.errors import FedcmError, PolicyError
from fedcm_lightning.federation.batched import Batched
from fedcm_lightning.federation.decisions import Agreed, Decision, Ended
from fedcm_lightning.federation.sites import Sites
from fedcm_lightning.federation.statistic import STATISTICS, Statistic, release
from fedcm_lightning.planning import Say
from fedcm_lightning.privacy.summary import require_coverable
from fedcm_lightning.recording import answer, digest, record, report
from fedcm_lightning.run import Run
from fedcm_lightning.settings import Config, Query, Settings
from fedcm_lightning.storage import format as storage
from fedcm_lightning.storage.folder import MANIFEST
from fedcm_lightning.training.callbacks import log_records
from fedcm_lightning.training.stages import Stage, Stages
from fedcm_lightning.training.trained import Trained

RUNS = "runs"
_DECISION: TypeAdapter[Decision] = TypeAdapter(Decision)


class Participation:
    def __init__(self, site: str, task: Task, policy: Policy, own: Config, kit: Path, say: Say) -> None:
        if task.release != storage.installed_version():
            raise PolicyError(f"it runs release {storage.installed_version()}, and the coordinator {task.release}")
        self.site, self.task, self.policy, self.say, self.folder = site, task, policy, say, kit / RUNS / task.name
        config, self.kit = task.config(own), kit
        self.config = config | {"output_dir": str(self.folder), "dataset": config["dataset"] | policy.dataset}
        self.settings = Settings.of(self.config)
        policy.admit(columns_to_read(self.settings.dataset, task.columns) or (), task.shared, self.settings.private)
        policy.admit_classes(self.settings)
        require_coverable(self.settings, task.columns)
        dataset = self.settings.dataset
        table = self._read(columns_to_read(dataset, task.columns), dataset.types)
        self.table = assemble(site, table, dataset, task.columns)
        self.restart()
        if (self.folder / MANIFEST).exists():
            self._reopen()
        say(f"Taking part in the study {task.name}, with {len(self.table):,} rows of {', '.join(table)}.")

    def restart(self) -> None:
        self.sites = Sites({self.site: self.table}, self.settings, self.policy.smallest_count)
        self.journal: list[str] = []
        self.run: Run | None = None
        self._rounds: Rounds | None = None
        self._last_round: tuple[str, Message] | None = None

    @property
    def finished(self) -> bool:
        return self.run is not None

    def reply(self, request: Message) -> Message:
        if request.kind == OFFER:
            return Message(OFFER)
        if not self.catch_up(request):
            return Message(BEHIND)
        if request.kind == CONSENT:
            return Message(CONSENT, {"given": self.would_send(request.body["to"])})
        if request.kind in STATISTICS:
            return self.release(STATISTICS[request.kind].model_validate(request.body["arguments"]))
        return {ROUND: self.round, FINISH: self.finish, CLOSE: self.close}[request.kind](request)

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

    def consents(self, kind: str) -> bool:
        return self.policy.consents(kind)

    def would_send(self, kind: str) -> bool:
        return self.finished and self.consents(kind)

    def release(self, statistic: Statistic) -> Message:
        if not self.consents(statistic.consent):
            raise PolicyError(f"it doesn't send {statistic.name} for {statistic.consent} (`{statistic.consent}`)")
        released = release(statistic, self.sites)
        return Message(statistic.name, {name: each for name, (each,) in released.described.items()}, released.sums)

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
            rows = (
                self.sites.agreement.sites[self.site].rows
                if self.settings.private
                else len(self.sites.tables[self.site])
            )
            body = where | {"rows": rows, "losses": rounds.losses if self.consents("checks") else {}}
            self._last_round = repr(where), Message(ROUND, body, {name: each.clone() for name, each in update.items()})
        return self._last_round[1]

    def finish(self, request: Message) -> Message:
        """Train the causal model and write the run folder. The reply says only that this is done."""

        def work(stages: Stages) -> tuple[Trained, list[str]]:
            log_records(request.body["history"], stages.loggers, stages.history)
            self.sites.finish(stages)
            checked = self.consents("checks") and not self.settings.privacy.secure_aggregation
            own = [] if checked else diagnose(Batched.of(self.sites.trained), stages.history)
            return self.sites.trained, [*request.body["notes"], *reading_notes([self.table]), *self.sites.notes, *own]

        if self.run is None:
            terms = {"settings": digest([self.task.model_dump(), self.journal])}
            self.run, _ = record(self.config, self.settings.model_copy(update={"report": False}), terms, work, self.say)
        return Message(FINISH)

    def close(self, request: Message) -> Message:
        """Add the study's warnings to the run folder, and answer its query for this site's own report."""
        assert self.run is not None
        self.run._notes = list(dict.fromkeys([*self.run.warnings, *map(str, request.body["notes"])]))
        storage.amend(self.folder, self.run.warnings)
        settings, effect = self.settings.model_copy(update={"query": Query(**request.body["query"] or {})}), None
        try:
            effect = answer(self.run, settings)
        except FedcmError as error:  # that this site can't answer alone is nothing to the others
            self.say(f"Error: {error}")
        report(self.run, settings, effect)
        lines = [
            f"Warning: {each}" for each in dict.fromkeys([*self.run.warnings, *(effect.warnings if effect else ())])
        ]
        self.say("\n".join([*lines, *([str(effect)] if effect else []), f"The run is in {self.folder}"]))
        return Message(CLOSE)

    def _new_rounds(self, stage: Stage) -> Rounds:
        return Rounds(stage, self.settings)

    def _read(self, columns: Sequence[str] | None, types: Types) -> pd.DataFrame:
        return self.policy.table(columns, plain_types(types), self.settings.dataset.cluster)

    def _follow(self, stated: Mapping[str, Any], weights: Mapping[str, Tensor]) -> None:
        if isinstance(decision := _DECISION.validate_python(stated), Agreed):
            if self.journal:
                raise PolicyError("the study has agreed on its schema before")
            self._admit(decision.agreement())
        if isinstance(decision, Ended):
            self.rounds(decision.stage).end(decision.rounds, decision.plateau, weights)
        self.sites.follow(decision)
        self.journal.append(digest(stated))

    def _admit(self, agreement: Agreement) -> None:
        columns = columns_to_read(self.settings.dataset, list(agreement.schema)) or ()
        self.policy.admit(columns, agreement.shared, self.settings.private)

    def _reopen(self) -> None:
        """A finished study answers from its run folder."""
        self.run = Run(*storage.read(self.folder, self.policy.allow))
        trained = self.run._trained
        if trained.settings.privacy != self.settings.privacy:
            raise PolicyError("the settings of this study's privacy changed after its first release")
        self._admit(trained.agreement)
        self.sites.agreement, self.sites.trained = trained.agreement, trained
