"""Asking all sites at once, without letting a slow, dead or faulty one hold up the rest."""

import time
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from fedcm_lightning.deployment.messages import Kind, Message
from fedcm_lightning.errors import DeploymentError, PolicyError
from fedcm_lightning.settings import Deployment
from fedcm_lightning.training.agreement import Say

T = TypeVar("T")
Line = Callable[[bytes], bytes]  # to one site; it blocks until the site has answered, however often it has to redial

NO_ANSWER = "no answer"
_REMINDER_SECONDS = 30.0


@dataclass
class Answers(Generic[T]):
    accepted: dict[str, T] = field(default_factory=dict)
    missing: dict[str, str] = field(default_factory=dict)  # why each other site that was asked has no part


class Roll:
    def __init__(self, lines: Mapping[str, Line], limits: Deployment, say: Say) -> None:
        self.lines, self.limits, self.say = lines, limits, say
        self._workers = {site: ThreadPoolExecutor(1) for site in lines}
        self._overdue: dict[str, Future[bytes]] = {}

    def ask(
        self,
        request: Message,
        sites: Collection[str],
        accept: Callable[[str, Message], T],
        enough: Callable[[Collection[str]], bool] = lambda sites: True,
    ) -> Answers[T]:
        """`accept` raises ValueError to reject a reply.

        Once `min_sites` have answered and they are `enough`, the others have `patience`. A site that ran out of it
        isn't waited for again until it has answered. Only in a round may a site fail without stopping the study.
        """
        payload, answers, fewest = request.to_bytes(), Answers[T](), min(self.limits.min_sites, len(sites))
        pending = {self._workers[site].submit(self.lines[site], payload): site for site in sites}
        deadline, quorate = time.monotonic() + self.limits.give_up, False
        while (left := deadline - time.monotonic()) > 0 and self._awaited(pending, quorate, request.kind):
            done, _ = wait(pending, min(left, _REMINDER_SECONDS), FIRST_COMPLETED)
            if not done and left > _REMINDER_SECONDS:
                self.say(f"Waiting for {', '.join(pending.values())}.")
            for future in done:
                self._receive(pending.pop(future), future.result(), request.kind, accept, answers)
            if not quorate and len(answers.accepted) >= fewest and enough(answers.accepted):
                deadline, quorate = time.monotonic() + self.limits.patience, True
        self._give_up_on(pending, answers)
        if not quorate:
            reasons = "; ".join(f'"{site}": {reason}' for site, reason in answers.missing.items())
            raise DeploymentError(f"Too few sites answered to go on ({reasons}). Repeat the command to resume.")
        answers.accepted = {site: answers.accepted[site] for site in sites if site in answers.accepted}
        return answers

    def close(self) -> None:
        for worker in self._workers.values():
            worker.shutdown(wait=False, cancel_futures=True)

    def _awaited(self, pending: Mapping[Future[bytes], str], quorate: bool, kind: Kind) -> bool:
        """The final proxies are worth waiting for, even for a site that is overdue."""
        self._overdue = {site: future for site, future in self._overdue.items() if not future.done()}
        return any(not quorate or kind == Kind.FINISH or site not in self._overdue for site in pending.values())

    def _give_up_on(self, pending: Mapping[Future[bytes], str], answers: Answers[T]) -> None:
        for future, site in pending.items():
            answers.missing[site] = NO_ANSWER
            if not future.cancel() and site not in self._overdue:
                self._overdue[site] = future
                self.say(f'"{site}" has not answered. The study goes on without it until it does.')

    def _receive(
        self, site: str, payload: bytes, kind: Kind, accept: Callable[[str, Message], T], answers: Answers[T]
    ) -> None:
        try:
            reply = Message.from_bytes(payload)
            if reply.kind == Kind.REFUSED:
                raise PolicyError(f'The policy of site "{site}" refuses the study: {reply.body["reason"]}.')
            if reply.kind == Kind.FAILED:
                failure = f"it failed with a {reply.body['reason']}, which its own console explains"
                if kind in (Kind.OFFER, Kind.COVARIANCES, Kind.SUMMARY, Kind.COUNTS):
                    raise DeploymentError(f'Site "{site}" can\'t join: {failure}.')
                raise ValueError(failure)
            answers.accepted[site] = accept(site, reply)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            answers.missing[site] = f"rejected: {error if isinstance(error, ValueError) else 'it is malformed'}"
            self.say(f'The {kind} message of "{site}" was {answers.missing[site]}.')
