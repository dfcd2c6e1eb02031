"""A site's part in a study with a privacy budget.

What the coordinator can observe depends on the rows only through the noisy releases that the budget was planned for,
and each of those is made once. So no fault of the site's own work is reported, except on its console.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor

from fedcm_lightning.deployment.messages import Message, prefixed
from fedcm_lightning.deployment.participation import Participation, log_error
from fedcm_lightning.deployment.rounds import PrivateRounds, Rounds
from fedcm_lightning.deployment.site_gate import FINISHED
from fedcm_lightning.errors import PolicyError
from fedcm_lightning.federation.sums import TableCounts
from fedcm_lightning.privacy.reading import require_declared
from fedcm_lightning.tables.agreement import Agreement
from fedcm_lightning.training.stage import Stage

_SITE_TERMS = "site_terms"


class PrivateParticipation(Participation):
    @property
    def finished(self) -> bool:
        return self.gate.ledger.holds(FINISHED)

    def catch_up(self, request: Message) -> bool:
        """Once the study is over, the site stands on the decisions that it kept."""
        if self.finished and request.body["journal"]:
            self._restore()
        return super().catch_up(request)

    def rounds(self, name: str) -> Rounds:
        if name != "proxies":
            raise PolicyError(f"differential privacy doesn't cover the stage {name}")
        return super().rounds(name)

    def round(self, request: Message) -> Message:
        is_new = not self.gate.ledger.holds(name := f"round_{int(request.body['round'])}")
        reply = self.gate.once(name, partial(super().round, request))
        if is_new:
            assert isinstance(self._rounds, PrivateRounds)
            self.gate.ledger.keep(_SITE_TERMS, Message(_SITE_TERMS, {}, self._rounds.proxies.site_terms))
        return reply

    def finish(self, request: Message) -> None:
        self.gate.ledger.once(FINISHED, lambda: self._followed)
        self._regardless(self._finish, request)

    def close(self, request: Message) -> None:
        self._regardless(super().close, request)

    def restart(self) -> None:
        super().restart()
        self._followed = Message(FINISHED, {"decisions": []})

    def _new_rounds(self, stage: Stage) -> Rounds:
        kept = partial(self.gate.ledger.once, _SITE_TERMS, lambda: Message(_SITE_TERMS))
        return PrivateRounds(stage, self.settings, lambda: kept().tensors)

    def _admit(self, agreement: Agreement) -> None:
        super()._admit(agreement)
        require_declared(agreement.schema, self.settings.dataset.types)

    def _follow(self, stated: Mapping[str, Any], weights: Mapping[str, Tensor]) -> None:
        if stated.get("type") == "pooled":
            self.gate.entries(TableCounts(), self.sites)  # a site that was restarted needs its own noisy counts again
        super()._follow(stated, weights)
        decisions, tensors = self._followed.body["decisions"], self._followed.tensors
        self._followed = Message(
            FINISHED, {"decisions": [*decisions, stated]}, {**tensors, **prefixed(len(decisions), weights)}
        )

    def _restore(self) -> None:
        """A finished study stands on the decisions that the site kept, whatever became of its run folder."""
        kept = self.gate.ledger.once(FINISHED, lambda: self._followed)
        if len(self.journal) < len(kept.body["decisions"]):
            run = self.run
            self.restart()
            for index, decision in enumerate(kept.body["decisions"]):
                self._follow(decision, kept.under(str(index)))
            self.run = run

    def _finish(self, request: Message) -> None:
        if self.run is None:
            self._restore()
        super().finish(request)

    def _regardless(self, work: Callable[[Message], None], request: Message) -> None:
        try:
            work(request)
        except Exception as error:
            log_error(error)
