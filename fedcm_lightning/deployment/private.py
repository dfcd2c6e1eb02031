"""A site's part in a study with a privacy budget.

What the coordinator can observe depends on the rows only through the noisy releases that the budget was planned for,
and each of those is made once. So no fault of the site's own work is reported, except on its console.
"""

import traceback
from collections.abc import Callable
from functools import cached_property, partial

from fedcm_lightning.deployment.ledger import Releases
from fedcm_lightning.deployment.messages import OFFER, Message
from fedcm_lightning.deployment.participation import Participation
from fedcm_lightning.deployment.rounds import Rounds
from fedcm_lightning.errors import FedcmError, PolicyError
from fedcm_lightning.federation.statistic import Statistic

_FINISHED = "finished"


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
        return super().consents(kind) and kind not in ("checks", "answers")

    def release(self, statistic: Statistic) -> Message:
        if not statistic.noised:
            raise PolicyError(f"differential privacy doesn't cover this request ({statistic.name})")
        return self._once(statistic.name, partial(super().release, statistic))

    def rounds(self, name: str) -> Rounds:
        if name != "proxies":
            raise PolicyError(f"differential privacy doesn't cover the stage {name}")
        return super().rounds(name)

    def round(self, request: Message) -> Message:
        return self._once(f"round_{int(request.body['round'])}", partial(super().round, request))

    def finish(self, request: Message) -> Message:
        self.releases.once(_FINISHED, lambda: Message(_FINISHED))
        return self._regardless(super().finish, request)

    def close(self, request: Message) -> Message:
        return self._regardless(super().close, request)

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
