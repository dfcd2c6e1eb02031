"""Asking all sites at once, without letting a slow, dead or faulty one hold up the rest."""

import logging
import threading
import time
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from fedcm_lightning.config.settings import Deployment
from fedcm_lightning.deployment.messages import BEHIND, FAILED, FINISH, REFUSED, WAITING, Message, own_version
from fedcm_lightning.errors import DeploymentError, PolicyError, some

log = logging.getLogger(__name__)

T = TypeVar("T")
Transport = Callable[[bytes], bytes]  # to one site; it blocks until that has answered, however often it reconnects

NO_ANSWER = "no answer"
_REMINDER_SECONDS = 30.0
_POLL_SECONDS = 0.5  # for a site's approval


@dataclass
class Answers(Generic[T]):
    accepted: dict[str, T] = field(default_factory=dict)
    missing: dict[str, str] = field(default_factory=dict)  # why each other site that was asked has no part


class Roster:
    def __init__(
        self, transports: Mapping[str, Transport], limits: Deployment, watch: Callable[[], None] = lambda: None
    ) -> None:
        """`watch` is called whenever the sites have been silent for a while, and may raise to end the wait."""
        self.transports, self.limits, self.watch = transports, limits, watch
        self._workers = {site: ThreadPoolExecutor(1) for site in transports}
        self._overdue: dict[str, Future[bytes]] = {}
        self._undecided: set[str] = set()  # the sites whose approval is awaited

    def ask(
        self,
        request: Message,
        whole: Callable[[], Message],
        sites: Collection[str],
        accept: Callable[[str, Message], T],
        enough: Callable[[Collection[str]], bool] = lambda sites: True,
        joining: bool = False,
        give_up: float | None = None,
    ) -> Answers[T]:
        """`accept` raises ValueError to reject a reply. A site that is behind gets the `whole` request.

        Once `min_sites` have answered and they are `enough`, the others have `patience`. A site that ran out of it
        isn't waited for again until it has answered. A site that fails while `joining` stops the study. A site
        that has yet to approve the request is there, and is waited for as long as `give_up`.
        """
        payload, answers, fewest = request.to_bytes(), Answers[T](), min(self.limits.min_sites, len(sites))
        over, limit, has_quorum = threading.Event(), time.monotonic() + (give_up or self.limits.give_up), False
        pending = {self._workers[site].submit(self._exchange, site, payload, whole, over): site for site in sites}
        deadline = limit
        try:
            while (left := (limit if self._undecided else deadline) - time.monotonic()) > 0 and self._awaited(
                pending, has_quorum, request.kind
            ):
                done, _ = wait(pending, min(left, _REMINDER_SECONDS), FIRST_COMPLETED)
                if not done:
                    self.watch()
                    if left > _REMINDER_SECONDS:
                        log.warning("Waiting for %s.", ", ".join(pending.values()))
                for future in done:
                    self._receive(pending.pop(future), future.result(), request, accept, answers, joining)
                if (self._undecided or not has_quorum) and len(answers.accepted) >= fewest and enough(answers.accepted):
                    deadline, has_quorum = time.monotonic() + self.limits.patience, True
            if undecided := sorted(self._undecided):
                raise DeploymentError(
                    f"The request still waits for the approval of {some(undecided)}. Repeat the command once "
                    "fedcm-approve has run there, with the same output_dir if it is a launch."
                )
        finally:
            over.set()
        self._give_up_on(pending, answers)
        if not has_quorum:
            reasons = "; ".join(f'"{site}": {reason}' for site, reason in answers.missing.items())
            raise DeploymentError(f"Too few sites answered to go on ({reasons}). Repeat the command to resume.")
        answers.accepted = {site: answers.accepted[site] for site in sites if site in answers.accepted}
        return answers

    def close(self) -> None:
        for worker in self._workers.values():
            worker.shutdown(wait=False, cancel_futures=True)

    def _exchange(self, site: str, payload: bytes, whole: Callable[[], Message], over: threading.Event) -> bytes:
        try:
            while (reply := self.transports[site](payload)) == Message(WAITING).to_bytes():
                if site not in self._undecided:
                    self._undecided.add(site)
                    log.warning('Waiting for "%s" to approve the request, with fedcm-approve.', site)
                if over.wait(_POLL_SECONDS):
                    break
        finally:
            self._undecided.discard(site)
        return self.transports[site](whole().to_bytes()) if reply == Message(BEHIND).to_bytes() else reply

    def _awaited(self, pending: Mapping[Future[bytes], str], has_quorum: bool, kind: str) -> bool:
        """The final proxies are worth waiting for, even for a site that is overdue."""
        self._overdue = {site: future for site, future in self._overdue.items() if not future.done()}
        return any(not has_quorum or kind == FINISH or site not in self._overdue for site in pending.values())

    def _give_up_on(self, pending: Mapping[Future[bytes], str], answers: Answers[T]) -> None:
        for future, site in pending.items():
            answers.missing[site] = NO_ANSWER
            if not future.cancel() and site not in self._overdue:
                self._overdue[site] = future
                log.warning('"%s" has not answered. The study goes on without it until it does.', site)

    def _receive(
        self,
        site: str,
        payload: bytes,
        request: Message,
        accept: Callable[[str, Message], T],
        answers: Answers[T],
        joining: bool,
    ) -> None:
        try:
            reply = Message.from_bytes(payload)
            if reply.version != own_version():
                raise PolicyError(
                    f'Site "{site}" runs {reply.version!r:.60}, and the coordinator {own_version()}. Upgrade.'
                )
            if reply.kind == REFUSED:
                what = "question" if request.body.get("inquiry") else "study"
                refusal = f'The policy of site "{site}" refuses the {what}: {reply.body["reason"]}.'
                raise PolicyError(refusal, reply.body.get("code", ""))
            if reply.kind == FAILED:
                failure = f"it failed with a {reply.body['reason']}, which its own console explains"
                if joining:
                    raise DeploymentError(f'Site "{site}" can\'t join: {failure}.')
                raise ValueError(failure)
            answers.accepted[site] = accept(site, reply)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            answers.missing[site] = f"rejected: {error if isinstance(error, ValueError) else 'it is malformed'}"
            log.warning('The %s message of "%s" was %s.', request.kind, site, answers.missing[site])
