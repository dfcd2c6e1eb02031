"""A site's side of the protocol. Everything that leaves the site is a return value of `Site.answer`."""

import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path

import fedcm_lightning.run
import fedcm_lightning.study  # noqa: F401  With `run` and `report`, it defines every statistic.
from fedcm_lightning.deployment.ledger import Releases, log_sent
from fedcm_lightning.deployment.messages import BEHIND, CLOSE, CONSENT, FAILED, FINISH, OFFER, REFUSED, ROUND, Message
from fedcm_lightning.deployment.participation import Participation
from fedcm_lightning.deployment.policy import Policy
from fedcm_lightning.deployment.task import Task
from fedcm_lightning.errors import FedcmError, PolicyError
from fedcm_lightning.federation.statistic import STATISTICS
from fedcm_lightning.planning import Say
from fedcm_lightning.settings import Config
from fedcm_lightning.threads import one_thread


class Site:
    def __init__(self, name: str, kit: Path, config: Config, say: Say) -> None:
        """`config` is a training config, of which the hardware, the logger and the callbacks count."""
        self.name, self.kit, self.config, self.say = name, kit, config, say
        self._current: Participation | None = None

    @one_thread()
    def answer(self, payload: bytes) -> bytes:
        """An error's text can quote a cell, so it stays here. The coordinator learns only its class."""
        study, keep_payload = None, False
        try:
            policy, request = Policy.read(self.kit), Message.from_bytes(payload)
            task, keep_payload = Task.model_validate(request.body["task"]), policy.keep_payloads
            study = task.name
            reply = self._reply(request, task, policy)
        except PolicyError as error:
            self.say(f"Refused the study {study}: {error}.")
            reply = Message(REFUSED, {"reason": str(error)})
        except Exception as error:  # no request may end the site's service
            self.say(f"Error: {error}" if isinstance(error, FedcmError) else traceback.format_exc())
            reply, self._current = Message(FAILED, {"reason": type(error).__name__}), None
        sent = reply.to_bytes()
        log_sent(self.kit, study, reply, sent, keep_payload)
        return sent

    def _reply(self, request: Message, task: Task, policy: Policy) -> Message:
        if self._current is None or (self._current.task, self._current.policy) != (task, policy):
            self._current = Participation(self.name, task, policy, self.config, self.kit, self.say)
        part, private = self._current, self._current.settings.private
        if request.kind == OFFER:
            if private:
                Releases(self.kit, task.name).require_affordable(part.settings.privacy, policy.budget)
            return Message(OFFER)
        if not part.catch_up(request):
            return Message(BEHIND)
        if request.kind == CONSENT:
            return Message(CONSENT, {"given": bool(part.run) and part.consents(request.body["to"])})
        if request.kind in (FINISH, CLOSE):
            return part.finish(request) if request.kind == FINISH else part.close(request)
        if request.kind == ROUND:
            name, make = f"round_{int(request.body['round'])}", partial(part.round, request)
        else:
            statistic = STATISTICS[request.kind].model_validate(request.body["arguments"])
            if private and not statistic.noised:
                raise PolicyError(f"differential privacy doesn't cover this request ({statistic.name})")
            name, make = statistic.name, partial(part.release, statistic)
        return self._once(part, name, make) if private else make()

    def _once(self, part: Participation, name: str, make: Callable[[], Message]) -> Message:
        """Each release that the budget was planned for is made at most once."""
        releases = Releases(self.kit, part.task.name)
        releases.charge(part.settings.privacy, part.policy.budget)
        releases.pin("settings", part.task.model_dump())
        if name != "summary":
            releases.pin("schema", part.sites.agreement.to_dict() | {"graph": part.sites.agreement.partial.to_text()})
        return releases.once(name, make)
