"""The federation whose sites are other processes. Each thing that a study asks of them is one message to each."""

import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from fedcm_lightning.agreement import Agreement
from fedcm_lightning.deployment.checkpoint import Checkpoint
from fedcm_lightning.deployment.messages import CLOSE, CONSENT, FINISH, LOSSES, OFFER, ROUND, Message, joined, prefixed
from fedcm_lightning.deployment.roster import Answers, Roster
from fedcm_lightning.deployment.task import Task
from fedcm_lightning.errors import ConfigError, DeploymentError
from fedcm_lightning.federation.base import Federation
from fedcm_lightning.federation.callback import rows_taking_part
from fedcm_lightning.federation.decisions import Agreed, Decision, Ended
from fedcm_lightning.federation.sites import Party
from fedcm_lightning.federation.statistic import BySite, Statistic
from fedcm_lightning.graph import PartialGraph
from fedcm_lightning.models.pair import Losses, Pair
from fedcm_lightning.privacy.encryption import layout_of
from fedcm_lightning.recording import digest
from fedcm_lightning.settings import Settings
from fedcm_lightning.study import Study
from fedcm_lightning.training.callbacks import LARGEST_LOSS
from fedcm_lightning.training.stages import Stage, Stages

T = TypeVar("T")

_LARGEST_ENTRY = 1e20  # far above any weight or moment that training gives, and far below what overflows an average
_SQUARES = ("exp_avg_sq", "square_avg", "sum", "acc_delta")  # moments of which a negative one would give NaN steps


class Remote(Federation):
    """It keeps a journal of the study's decisions. A request brings the new ones, or all for a site that lacks some."""

    _fewest = 1  # sites in a sum
    _seal: str | None = None  # a site's, on the agreement

    def __init__(self, settings: Settings, graph: PartialGraph | None, roster: Roster, folder: Path) -> None:
        if settings.deployment.min_sites > len(roster.transports):
            raise ConfigError(f"deployment.min_sites is more than the consortium's {len(roster.transports)} sites.")
        self.settings, self.roster, self.folder, self.sites = settings, roster, folder, tuple(roster.transports)
        terms = Task.of("0", settings, graph).model_dump()
        self.checkpoint = Checkpoint.resumed(
            folder, digest([terms, graph.to_text() if graph else settings.anchored, self.sites])
        )
        self.task = terms | {"name": self.checkpoint.name}
        self.finished: Answers[None] | None = None
        self._party, self._journal, self._announced = Party([], settings), list[tuple[Any, Mapping[str, Tensor]]](), 0
        self._save()

    @classmethod
    def of_finished(
        cls, settings: Settings, agreement: Agreement, task: Any, roster: Roster, sites: Sequence[str]
    ) -> "Remote":
        """Its sites answer from their run folders, so it needs no journal."""
        remote = cls.__new__(cls)
        remote.settings, remote.agreement, remote.task, remote.roster, remote.sites = (
            settings,
            agreement,
            task,
            roster,
            tuple(sites),
        )
        remote.finished, remote._journal, remote._announced = Answers(), [], 0
        return remote

    def offer(self) -> None:
        if not self.checkpoint.releases:
            self.sites = tuple(self._join(OFFER, {}, lambda site, reply: None))

    def agree(self, study: Study) -> None:
        study.agree()

    def announce(self, decision: Decision) -> None:
        self._party.follow(decision)
        if isinstance(decision, Agreed):
            self.agreement, self.settings, self.sites = (
                self._party.agreement,
                self._party.settings,
                tuple(decision.agreed["sites"]),
            )
        weights = self._stage.update(()) if isinstance(decision, Ended) else {}
        self._journal.append((decision.model_dump(mode="json"), {name: each.clone() for name, each in weights.items()}))

    def stage(self, name: str) -> Stage:
        self._stage = self._party.stage(name)
        return replace(self._stage, pair=_Rounds(self._stage.pair, self._round))

    def finish(self, stages: Stages, notes: Sequence[str]) -> None:
        self.roster.say("The proxies are fitted. Each site now trains its causal model.")
        body = {"notes": [*notes, *self.checkpoint.warnings], "history": stages.history}
        self.finished = self._ask(FINISH, body, self.sites, lambda site, reply: None)
        self.sites = tuple(self.finished.accepted)

    def close(self, notes: Sequence[str]) -> None:
        """Hand the sites the study's warnings, for their run folders."""
        query = self.settings.question
        self._ask(CLOSE, {"notes": notes, "query": query and query.model_dump()}, self.sites, lambda site, reply: None)

    def consenting(self, consent: str) -> Federation:
        answers = self._ask(CONSENT, {"to": consent}, self.sites, lambda site, reply: reply.body["given"] is True)
        return self.among([site for site, given in answers.accepted.items() if given])

    def among(self, sites: Sequence[str]) -> Federation:
        (part := copy(self)).sites = tuple(sites)
        return part

    def by_site(self, statistic: Statistic) -> BySite:
        body, vetted = {"arguments": statistic.model_dump()}, partial(self._vet_sums, statistic)
        if self.finished is None:
            if (key := digest([statistic.name, body, len(self._journal)])) not in self.checkpoint.releases:
                self.checkpoint.releases[key] = vars(self._joined(self._join(statistic.name, body, vetted)))
                self._save()
            return BySite(**self.checkpoint.releases[key])
        answers = self._ask(statistic.name, body, self.sites, vetted) if self.sites else Answers()
        released = self._joined(answers.accepted)
        if statistic.consent == "answers" and (lost := [site for site in self.sites if site not in released.sites]):
            reason = answers.missing.get(lost[0], "its sums have the wrong shape")
            raise DeploymentError(f'Site "{lost[0]}" dropped out while it was answering ({reason}). Ask again.')
        return released

    def _round(self, number: int, plateau: int | None, optimizers: Sequence[Optimizer]) -> tuple[Losses, Any]:
        """Asks the sites that have weight in the round, and needs enough of them for each conditional."""
        stage, everyone, started = self._stage, list(self.agreement.sites), time.monotonic()
        own = stage.update(optimizers)
        drawn = {name: rows_taking_part(stage.rows(name), self.settings, number) for name in own}
        weights = torch.cat([*drawn.values()] or [torch.ones(1, len(everyone))])
        asked = [site for site, column in zip(everyone, weights.T, strict=True) if column.any()]

        def enough(sites: Collection[str]) -> bool:
            return bool(((weights[:, [everyone.index(site) for site in sites]] > 0).sum(1) >= self._fewest).all())

        where, vetted = {"stage": stage.name, "round": number}, partial(self._vet_update, own)
        answers = self._ask(ROUND, where | {"plateau": plateau}, asked, vetted, own if number else {}, enough)
        replies = answers.accepted
        outputs, sent = self._updates(replies, drawn)
        self.checkpoint.participation[repr(where)] = where | {"sites": [*replies], "missing": answers.missing}
        self._save()
        outputs |= {"sites": torch.tensor(len(replies)), "seconds": torch.tensor(time.monotonic() - started)}
        sent = {name: each.to(own[name].device) for name, each in sent.items()}
        return outputs, (sent, [everyone.index(site) for site in replies])

    def _vet_sums(self, statistic: Statistic, site: str, reply: Message) -> Message:
        statistic.vet(reply.body)
        _require_finite(reply.tensors.values())
        return reply

    def _vet_update(self, own: Mapping[str, Tensor], site: str, reply: Message) -> Message:
        if layout_of(reply.tensors) != layout_of(own):
            raise ValueError("its tensors have the wrong shape or type")
        _require_finite(reply.tensors.values())
        if reply.body["rows"] != (rows := self.agreement.sites[site].rows):
            raise ValueError(f"its row count, {reply.body['rows']!r}, isn't the {rows} of its summary")
        if any(bool((each < 0).any()) for name, each in reply.tensors.items() if name.endswith(_SQUARES)):
            raise ValueError("it holds a negative second moment")
        if not all(abs(each) < LARGEST_LOSS for each in reply.body["losses"].values()):
            raise ValueError("its loss diverged, for which a lower federation.lr may help")
        return reply

    def _joined(self, replies: Mapping[str, Message]) -> BySite:
        return joined(replies)

    def _updates(self, replies: Mapping[str, Message], rows: Mapping[str, Tensor]) -> tuple[Losses, dict[str, Tensor]]:
        """The sites' losses, and their tensors of each name in `rows`, side by side."""
        losses = [each.body["losses"] for each in replies.values()]
        stated = {name: [each[name] for each in losses if name in each] for name in LOSSES}
        sent = {name: torch.cat([each.tensors[name] for each in replies.values()], 1) for name in rows}
        return {name: torch.tensor(each) for name, each in stated.items() if each}, sent

    def _join(self, kind: str, body: dict[str, Any], accept: Callable[[str, Message], T]) -> dict[str, T]:
        """A request that is made once. The study goes on without the sites that miss it."""
        answers = self._ask(kind, body, self.sites, accept, joining=not self.checkpoint.participation)
        self.checkpoint.notes += [
            f'The study goes without the {kind} message of site "{site}" ({reason}), so its rows are left out of that.'
            for site, reason in answers.missing.items()
            if not any(f'{kind} message of site "{site}"' in each for each in self.checkpoint.notes)
        ]
        return answers.accepted

    def _ask(
        self,
        kind: str,
        body: dict[str, Any],
        sites: Collection[str],
        accept: Callable[[str, Message], T],
        average: Mapping[str, Tensor] | None = None,
        enough: Callable[[Collection[str]], bool] | None = None,
        joining: bool = False,
    ) -> Answers[T]:
        journal, now = [*self._journal], prefixed("now", {name: each.clone() for name, each in (average or {}).items()})

        def request(first: int) -> Message:
            decisions = {str(index): decision for index, (decision, _) in enumerate(journal) if index >= first}
            weights = {
                name: each for index in decisions for name, each in prefixed(index, journal[int(index)][1]).items()
            }
            head = {"task": self.task, "journal": [digest(each) for each, _ in journal], "decisions": decisions}
            return Message(kind, head | {"seal": self._seal} | body, weights | now)

        def quorum(sites: Collection[str]) -> bool:
            return kind in (OFFER, FINISH, CLOSE, CONSENT) or len(sites) >= self._fewest

        first, self._announced = self._announced, len(journal)
        return self.roster.ask(request(first), lambda: request(0), sites, accept, enough or quorum, joining)

    def _save(self) -> None:
        """Until its first round, only a private study has something to lose: the budget that it was charged."""
        if self.settings.private or self.checkpoint.participation:
            self.checkpoint.save(self.folder)


class _Rounds(Pair):
    """The coordinator's copy of a pair, to Lightning. Its round is a request to the sites."""

    def __init__(self, pair: Pair, ask: Callable[[int, int | None, Sequence[Optimizer]], tuple[Losses, Any]]) -> None:
        super().__init__()
        self.pair, self.ask, self.schedule, self.strategy = pair, ask, pair.schedule, pair.strategy

    def configure_optimizers(self) -> list[Optimizer]:
        return self.pair.configure_optimizers()

    def local_update(self, batches: Iterable[Any], optimizers: Sequence[Optimizer], round_: int) -> Losses:
        assert self.strategy is not None
        self.strategy.start_round()
        self.set_rates(optimizers, round_)
        losses, self.received = self.ask(round_, self.schedule.plateau, optimizers)
        return losses


def _require_finite(tensors: Iterable[Tensor]) -> None:
    if not all(bool((each.abs() < _LARGEST_ENTRY).all()) for each in tensors):
        raise ValueError("it holds NaN or an enormous number")
