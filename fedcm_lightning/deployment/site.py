"""A site's side of the protocol. Everything that leaves the site is a return value of `Site.answer`."""

import traceback
from pathlib import Path

import fedcm_lightning.run
import fedcm_lightning.study  # noqa: F401  With `run` and `report`, it defines every statistic.
from fedcm_lightning.deployment.ledger import log_sent
from fedcm_lightning.deployment.messages import FAILED, REFUSED, Message
from fedcm_lightning.deployment.participation import Participation
from fedcm_lightning.deployment.policy import Policy
from fedcm_lightning.deployment.private import PrivateParticipation
from fedcm_lightning.deployment.secure_site import SecureAggregation
from fedcm_lightning.deployment.task import Task
from fedcm_lightning.errors import FedcmError, PolicyError
from fedcm_lightning.planning import Say
from fedcm_lightning.settings import Config, Privacy
from fedcm_lightning.threads import one_thread


class Site:
    def __init__(self, name: str, kit: Path, config: Config, say: Say) -> None:
        """`config` is a training config, of which the hardware, the logger and the callbacks count."""
        self.name, self.kit, self.config, self.say = name, kit, config, say
        self._current: Participation | None = None
        self._secure: SecureAggregation | None = None

    @one_thread()
    def answer(self, payload: bytes) -> bytes:
        """An error's text can quote a cell, so it stays here. The coordinator learns only its class."""
        study, keep_payload = None, False
        try:
            policy, request = Policy.read(self.kit), Message.from_bytes(payload)
            task, keep_payload = Task.model_validate(request.body["task"]), policy.keep_payloads
            study = task.name
            reply, outgoing = self._reply(request, task, policy)
        except PolicyError as error:
            self.say(f"Refused the study {study}: {error}.")
            reply = outgoing = Message(REFUSED, {"reason": str(error)})
        except Exception as error:  # no request may end the site's service
            self.say(f"Error: {error}" if isinstance(error, FedcmError) else traceback.format_exc())
            reply = outgoing = Message(FAILED, {"reason": type(error).__name__})
            self._current = None
        sent = outgoing.to_bytes()
        log_sent(self.kit, study, reply, sent, outgoing is not reply, keep_payload)
        return sent

    def _reply(self, request: Message, task: Task, policy: Policy) -> tuple[Message, Message]:
        """What the site says, and the form in which that leaves."""
        if self._current is None or (self._current.task, self._current.policy) != (task, policy):
            privacy, self._current = Privacy(**task.settings["privacy"]), None
            policy.admit_aggregation(privacy.secure_aggregation)
            kind = Participation if privacy.epsilon is None else PrivateParticipation
            part = kind(self.name, task, policy, self.config, self.kit, self.say)
            self._secure, self._current = (
                SecureAggregation(part, self.kit) if privacy.secure_aggregation else None,
                part,
            )
        if self._secure:
            return self._secure.reply(request)
        return (reply := self._current.reply(request)), reply
