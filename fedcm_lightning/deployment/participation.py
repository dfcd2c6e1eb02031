"""One site's part in one study: its answer to each kind of request."""

from pathlib import Path

import pandas as pd

import anchored
from fedcm_lightning.data import Discrete
from fedcm_lightning.deployment.messages import Kind, Message
from fedcm_lightning.deployment.policy import Policy
from fedcm_lightning.deployment.rounds import Position, Rounds
from fedcm_lightning.deployment.terms import Agreement, Brief
from fedcm_lightning.errors import DataError, PolicyError
from fedcm_lightning.federation.local import LocalTraining
from fedcm_lightning.privacy.counts import noisy_counts
from fedcm_lightning.privacy.plan import Plan
from fedcm_lightning.privacy.small_counts import guarded_summary, require_wide_covariances
from fedcm_lightning.privacy.summary import private_summary, require_coverable
from fedcm_lightning.privacy.training import PrivateTraining, gaps_note
from fedcm_lightning.recording import digest, record
from fedcm_lightning.settings import Config, Settings
from fedcm_lightning.training.agreement import Say
from fedcm_lightning.training.discovery import without_dropped_cells
from fedcm_lightning.training.folder import MANIFEST
from fedcm_lightning.training.simulation import Trained, train_causal_models
from fedcm_lightning.training.stages import Stages, find_device
from fedcm_lightning.training.storage import installed_version

RUNS = "runs"


class Participation:
    def __init__(self, site: str, brief: Brief, policy: Policy, config: Config, kit: Path, say: Say) -> None:
        if brief.release != installed_version():
            raise PolicyError(f"it runs release {installed_version()}, and the coordinator {brief.release}")
        self.site, self.brief, self.policy, self.say = site, brief, policy, say
        self.folder = kit / RUNS / brief.name
        self.config = config | {"output_dir": str(self.folder), "dataset": config["dataset"] | policy.dataset}
        self.settings = Settings.of(config)
        self.private = self.settings.privacy.epsilon is not None
        policy.admit(brief.columns or (), brief.shared, self.private)
        require_coverable(config, self.settings, brief.columns)
        self.as_read = policy.table(brief.columns, brief.types)
        self.table = without_dropped_cells(config, {site: self.as_read})[site]
        self.agreement, self.notes = Agreement(graph="", agreed={}), list[str]()
        self._rounds: Rounds | None = None
        say(f"Taking part in the study {brief.name}, with {len(self.table):,} rows of {', '.join(self.table)}.")

    def accept(self, agreement: Agreement) -> None:
        if agreement != self.agreement:
            study = agreement.study()
            self.policy.admit(study.schema, study.shared, self.private)
            self.study, self.agreement, self._rounds = study, agreement, None

    def covariances(self) -> Message:
        if not self.policy.discovery:
            raise PolicyError("it doesn't send covariances for discovery (`discovery`)")
        noise = None if self.brief.keep is None else anchored.Dropout(keep=self.brief.keep)
        try:
            summary = anchored.summarize(self.as_read, noise)
        except anchored.DiscoveryError as error:
            raise DataError(str(error)) from error
        require_wide_covariances(self.as_read, self.policy.smallest_count)
        return Message(Kind.COVARIANCES, dict(summary))

    def summary(self) -> Message:
        if self.private:
            summary = private_summary(self.table, self.brief.types, self.settings.privacy)
        else:
            summary = guarded_summary(self.table, self.brief.types, self.policy.smallest_count)
        return Message(Kind.SUMMARY, summary.to_dict())

    def counts(self) -> Message:
        return Message(Kind.COUNTS, tensors=noisy_counts(Plan.of(self.study, self.settings), self.table))

    def round(self, request: Message) -> Message:
        """Under differential privacy, the row count is the noisy one and there is no loss."""
        at, rounds = self.position(request), self._reach(request)
        rounds.train()
        rows, loss = (
            (self.study.sites[self.site].rows, None) if self.private else (len(self.table), rounds.shared_loss())
        )
        body = {"stage": at.stage, "round": at.round, "rows": rows, "loss": loss}
        return Message(Kind.ROUND, body, [each for _, each in rounds.update()])

    def held_out(self, request: Message) -> Message:
        return Message(Kind.HELD_OUT, tensors=[each for _, each in self._reach(request).shared_held_out_losses()])

    def finish(self, request: Message) -> Message:
        """Train the causal model and write the run folder. The reply says only that this is done."""

        def work(stages: Stages) -> tuple[Trained, list[str]]:
            rounds = self._reach(request)
            rounds.require_converged()
            for each in request.body["history"]:
                stages.log(each)
            return train_causal_models(rounds.local, stages), [*request.body["notes"], *self.notes]

        if not (self.folder / MANIFEST).exists():
            terms = {"settings": digest([self.brief.model_dump(), self.agreement.model_dump()])}
            run, effect = record(self.config, self.settings, terms, work, self.say)
            lines = [f"Warning: {each}" for each in (*run.warnings, *(effect.warnings if effect else ()))]
            self.say("\n".join([*lines, *([str(effect)] if effect else []), f"The run is in {self.folder}"]))
        return Message(Kind.FINISH)

    def position(self, request: Message) -> Position:
        """Of a round that the study has, or of the end of a stage."""
        at, federation = Position(*request.body["at"]), self.settings.federation
        last = {"proxies": federation.rounds} | ({} if self.private else {"tuning": federation.tuning_rounds})
        if type(at.round) is not int or not 0 <= at.round <= last.get(at.stage, -1):
            raise PolicyError("the round that was asked for is no part of the study")
        return at

    def _reach(self, request: Message) -> Rounds:
        self._rounds = self._rounds or Rounds(self._training)
        self._rounds.reach(self.position(request), request.tensors)
        return self._rounds

    def _training(self) -> LocalTraining:
        device = find_device(self.settings.trainer)
        if not self.private:
            return LocalTraining(self.study, {self.site: self._with_agreed_labels()}, self.settings, device)
        tables = {self.site: self.table}
        self.notes = gaps_note(self.study, tables)
        return PrivateTraining(Plan.of(self.study, self.settings), tables, device, self.agreement.counts)

    def _with_agreed_labels(self) -> pd.DataFrame:
        """A label that was too rare to send, and that no other site sent, is a missing cell."""
        table, self.notes = self.table.copy(), []
        for name, column in self.study.schema.items():
            if name in table and isinstance(column, Discrete):
                unknown = table[name].isin(
                    [each for each in table[name].dropna().unique() if column.index(each) is None]
                )
                if unknown.any():
                    table[name] = table[name].mask(unknown)
                    self.notes.append(
                        f'"{name}" is taken as missing in {unknown.sum()} of the rows of "{self.site}", whose '
                        "labels are rarer than its smallest_count. To use them, list all the levels in dataset.types."
                    )
            if name in table and name not in self.study.incomplete and table[name].isna().any():
                raise DataError(f'"{name}" no longer fits the agreed schema. Declare its type, and launch a new study.')
        return table
