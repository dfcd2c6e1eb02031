"""A site's side of the protocol. Everything that leaves the site is a return value of `Site.answer`."""

import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path

from fedcm_lightning.deployment.ledger import Releases, log_sent
from fedcm_lightning.deployment.messages import Kind, Message
from fedcm_lightning.deployment.participation import Participation
from fedcm_lightning.deployment.policy import Policy
from fedcm_lightning.deployment.terms import Agreement, Brief
from fedcm_lightning.errors import FedcmError, PolicyError
from fedcm_lightning.settings import Config
from fedcm_lightning.threads import one_thread
from fedcm_lightning.training.agreement import Say

_PRIVATE = (Kind.SUMMARY, Kind.COUNTS, Kind.ROUND)


class Site:
    def __init__(self, name: str, kit: Path, config: Config, say: Say) -> None:
        """`config` is a training config, of which the hardware and the logger count."""
        self.name, self.kit, self.config, self.say = name, kit, config, say
        self._current: Participation | None = None

    @one_thread()
    def answer(self, payload: bytes) -> bytes:
        """An error's text can quote a cell, so it stays here. The coordinator learns only its class."""
        study, keep_payload = None, False
        try:
            policy, request = Policy.read(self.kit), Message.from_bytes(payload)
            brief, keep_payload = Brief.model_validate(request.body["brief"]), policy.keep_payloads
            study = brief.name
            reply = self._reply(request, brief, policy)
        except PolicyError as error:
            self.say(f"Refused the study {study}: {error}.")
            reply = Message(Kind.REFUSED, {"reason": str(error)})
        except Exception as error:  # no request may end the site's service
            self.say(f"Error: {error}" if isinstance(error, FedcmError) else traceback.format_exc())
            reply, self._current = Message(Kind.FAILED, {"reason": type(error).__name__}), None
        sent = reply.to_bytes()
        log_sent(self.kit, study, reply, sent, keep_payload)
        return sent

    def _reply(self, request: Message, brief: Brief, policy: Policy) -> Message:
        if self._current is None or (self._current.brief, self._current.policy) != (brief, policy):
            self._current = Participation(self.name, brief, policy, brief.config(self.config), self.kit, self.say)
        part, body = self._current, request.body
        if request.kind == Kind.OFFER:
            if part.private:
                Releases(self.kit, brief.name).require_affordable(part.settings.privacy, policy.budget)
            return Message(Kind.OFFER)
        if request.kind not in (Kind.COVARIANCES, Kind.SUMMARY):
            part.accept(Agreement.model_validate(body["agreement"]))
        handlers: dict[Kind, Callable[[], Message]] = {
            Kind.COVARIANCES: part.covariances,
            Kind.SUMMARY: part.summary,
            Kind.COUNTS: part.counts,
            Kind.ROUND: partial(part.round, request),
            Kind.HELD_OUT: partial(part.held_out, request),
            Kind.FINISH: partial(part.finish, request),
        }
        if part.private and request.kind != Kind.FINISH:
            return self._release(part, request, handlers[request.kind])
        return handlers[request.kind]()

    def _release(self, part: Participation, request: Message, make: Callable[[], Message]) -> Message:
        """Each release that the budget was planned for is made at most once, and there is no other."""
        name = str(request.kind)
        if request.kind == Kind.ROUND:
            name = f"round_{part.position(request).round}"
        if request.kind not in _PRIVATE or name == f"round_{part.settings.federation.rounds}":
            raise PolicyError(f"differential privacy doesn't cover this request ({name})")
        releases = Releases(self.kit, part.brief.name)
        releases.charge(part.settings.privacy, part.policy.budget)
        releases.pin("settings", part.brief.model_dump())
        if request.kind != Kind.SUMMARY:
            releases.pin("schema", part.agreement.model_dump(exclude={"counts"}))
        return releases.once(name, make)
