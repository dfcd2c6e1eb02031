"""A site's part in a study with a privacy budget.

What the coordinator can observe depends on the rows only through the noisy releases that the budget was planned for,
and each of those is made once. So no fault of the site's own work is reported, except on its console.
"""

import traceback
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import pandas as pd
from torch import Tensor

from fedcm_lightning.agreement import Agreement
from fedcm_lightning.data import TableSettings
from fedcm_lightning.data.declared import Types
from fedcm_lightning.data.design import plain_types
from fedcm_lightning.deployment.ledger import Releases
from fedcm_lightning.deployment.messages import OFFER, Message, prefixed
from fedcm_lightning.deployment.participation import Participation
from fedcm_lightning.deployment.rounds import PrivateRounds, Rounds
from fedcm_lightning.errors import FedcmError, PolicyError
from fedcm_lightning.federation.statistic import Statistic
from fedcm_lightning.federation.sums import NoisyCounts
from fedcm_lightning.privacy.reading import conform, part_types, require_declared
from fedcm_lightning.training.stages import Stage

_FINISHED, _SITE_TERMS = "finished", "site_terms"


class PrivateParticipation(Participation):
    @cached_property
    def releases(self) -> Releases:
        return Releases(self.kit, self.task.name)

    @property
    def finished(self) -> bool:
        return self.releases.holds(_FINISHED)

    def reply(self, request: Message) -> Message:
        """The budget is charged before any of the coordinator's decisions meets a row."""
        if request.kind == OFFER:
            self.releases.require_affordable(self.settings.privacy, self.policy.budget)
        else:
            self.releases.charge(self.settings.privacy, self.policy.budget)
            self.releases.pin("settings", self.task.model_dump())
            if "0" in request.body["decisions"]:
                self.releases.pin("schema", request.body["decisions"]["0"])
        return super().reply(request)

    def consents(self, kind: str) -> bool:
        return super().consents(kind) and kind != "checks"

    def would_send(self, kind: str) -> bool:
        return self.consents(kind)

    def release(self, statistic: Statistic) -> Message:
        if not statistic.noised:
            raise PolicyError(f"differential privacy doesn't cover this request ({statistic.name})")
        self.releases.pin(f"{statistic.name} request", statistic.model_dump())
        return self._once(statistic.name, partial(super().release, statistic))

    def rounds(self, name: str) -> Rounds:
        if name != "proxies":
            raise PolicyError(f"differential privacy doesn't cover the stage {name}")
        return super().rounds(name)

    def round(self, request: Message) -> Message:
        is_new = not self.releases.holds(name := f"round_{int(request.body['round'])}")
        reply = self._once(name, partial(super().round, request))
        if is_new:
            assert isinstance(self._rounds, PrivateRounds)
            self.releases.keep(_SITE_TERMS, Message(_SITE_TERMS, {}, self._rounds.proxies.site_terms))
        return reply

    def finish(self, request: Message) -> Message:
        self.releases.once(_FINISHED, lambda: self._followed)
        return self._regardless(self._finish, request)

    def close(self, request: Message) -> Message:
        return self._regardless(super().close, request)

    def restart(self) -> None:
        super().restart()
        self._followed = Message(_FINISHED, {"decisions": []})

    def _new_rounds(self, stage: Stage) -> Rounds:
        kept = partial(self.releases.once, _SITE_TERMS, lambda: Message(_SITE_TERMS))
        return PrivateRounds(stage, self.settings, lambda: kept().tensors)

    def _read(self, columns: Sequence[str] | None, types: Types) -> pd.DataFrame:
        types = plain_types(part_types(types))
        table, notes = conform(self.policy.cells(columns or ()), TableSettings(**self.policy.dataset, types=types))
        for note in notes:
            self.say(f"Warning: {note}")
        self._reading_notes = notes
        return table

    def _admit(self, agreement: Agreement) -> None:
        super()._admit(agreement)
        require_declared(agreement.schema, self.settings.dataset.types)

    def _follow(self, stated: Mapping[str, Any], weights: Mapping[str, Tensor]) -> None:
        if stated.get("type") == "pooled":
            self.sites.released_counts = dict(self.release(NoisyCounts()).tensors)
        super()._follow(stated, weights)
        decisions, tensors = self._followed.body["decisions"], self._followed.tensors
        self._followed = Message(
            _FINISHED, {"decisions": [*decisions, stated]}, {**tensors, **prefixed(len(decisions), weights)}
        )

    def _restore(self) -> None:
        """A finished study stands on the decisions that the site kept, whatever became of its run folder."""
        kept = self.releases.once(_FINISHED, lambda: self._followed)
        if len(self.journal) < len(kept.body["decisions"]):
            run = self.run
            self.restart()
            for index, decision in enumerate(kept.body["decisions"]):
                self._follow(decision, kept.under(str(index)))
            self.run = run

    def _finish(self, request: Message) -> Message:
        if self.run is None:
            self._restore()
            self.sites.notes += self._reading_notes
        return super().finish(request)

    def _once(self, name: str, make: Callable[[], Message]) -> Message:
        if self.finished and not self.releases.holds(name):
            raise PolicyError("this private study is over")
        return self.releases.once(name, make)

    def _regardless(self, work: Callable[[Message], Message], request: Message) -> Message:
        try:
            work(request)
        except Exception as error:
            self.say(f"Error: {error}" if isinstance(error, FedcmError) else traceback.format_exc())
        return Message(request.kind)
