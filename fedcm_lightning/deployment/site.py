"""A site's side of the protocol. Everything that leaves the site is a return value of `Site.answer`."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path

import fedcm_lightning.run.run
import fedcm_lightning.study  # noqa: F401  With `run` and `report`, it defines every statistic.
from fedcm_lightning.config.section import Config
from fedcm_lightning.config.threads import one_thread
from fedcm_lightning.deployment import ledger
from fedcm_lightning.deployment.messages import AGREE, DECRYPT, FAILED, GROW, REFUSED, WAITING, Message, own_version
from fedcm_lightning.deployment.participation import Participation, finished_agreement, log_error
from fedcm_lightning.deployment.policy import Policy
from fedcm_lightning.deployment.private import PrivateParticipation
from fedcm_lightning.deployment.site_gate import SiteGate
from fedcm_lightning.deployment.state import State
from fedcm_lightning.deployment.task import Task
from fedcm_lightning.errors import PolicyError

log = logging.getLogger(__name__)


class Site:
    def __init__(
        self, name: str, kit: Path, config: Config, state: State | None = None, coordinator: str = "the coordinator"
    ) -> None:
        """`config` is a training config, of which the hardware, the logger and the callbacks count."""
        self.name, self.kit, self.config, self.coordinator = name, kit, config, coordinator
        self.state = state or State.of(name, kit)
        self.policy: Callable[[], Policy] = partial(Policy.read, kit)
        ledger.take_over(kit, self.state)
        self._gate: SiteGate | None = None
        self._current: Participation | None = None
        self._waiting = b""  # the last request that was told to wait

    @one_thread()
    def answer(self, payload: bytes) -> bytes:
        """An error's text can quote a cell, so it stays here. The coordinator learns only its class."""
        study, keep_payload = None, False
        try:
            policy, request = self.policy(), Message.from_bytes(payload)
            if request.version != own_version():
                raise PolicyError(f"it runs {own_version()}, and the coordinator {request.version!r:.60}")
            task, keep_payload = Task.model_validate(request.body["task"]), policy.keep_payloads
            study = task.name
            reply = self._reply(request, task, policy)
        except PolicyError as error:
            log.warning("Refused the study %s: %s.", study, error)
            reply = Message(REFUSED, {"reason": str(error), "code": error.code})
        except Exception as error:  # no request may end the site's service
            log_error(error)
            reply, self._current = Message(FAILED, {"reason": type(error).__name__}), None
        sent = reply.to_bytes()
        if reply.kind != WAITING or payload != self._waiting:  # the coordinator asks until it is approved
            ledger.log_sent(self.kit, study, reply, sent, keep_payload)
        self._waiting = payload if reply.kind == WAITING else b""
        return sent

    def _reply(self, request: Message, task: Task, policy: Policy) -> Message:
        if self._gate is None or (self._gate.task, self._gate.policy) != (task, policy):
            self._gate = self._current = None
            self._gate = SiteGate(self.name, task, policy, self.state, self.config)
        gate, asker = self._gate, f'{self.coordinator}, whose user calls themself "{request.body.get("user")}"'
        if not gate.approves(request, asker, partial(finished_agreement, self.kit, task)):
            return Message(WAITING)
        gate.admit(request)
        if gate.secure and request.kind in (AGREE, GROW, DECRYPT):
            return gate.secure.open(request)
        self._current = self._current or (PrivateParticipation if gate.noisy else Participation)(gate, self.kit)
        return self._current.reply(request)
