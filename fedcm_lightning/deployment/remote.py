"""The federation whose sites are other processes. Each thing that a study asks of them is one message to each."""

import getpass
import logging
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from fedcm_lightning.config.settings import Query, Settings
from fedcm_lightning.deployment.checkpoint import Checkpoint
from fedcm_lightning.deployment.messages import CLOSE, CONSENT, FINISH, LOSSES, OFFER, ROUND, Message, joined, prefixed
from fedcm_lightning.deployment.roster import Answers, Roster
from fedcm_lightning.deployment.task import Task, told
from fedcm_lightning.errors import ConfigError, DeploymentError
from fedcm_lightning.federation.base import Federation
from fedcm_lightning.federation.callback import rows_taking_part
from fedcm_lightning.federation.decisions import Agreed, Decision, Ended
from fedcm_lightning.federation.sites import Party
from fedcm_lightning.findings import Finding
from fedcm_lightning.gate import small_counts
from fedcm_lightning.gate.statistic import BySite, Statistic, Sums, Tallied
from fedcm_lightning.graph import PartialGraph
from fedcm_lightning.models.pair import Losses, Pair
from fedcm_lightning.privacy.encryption import layout_of
from fedcm_lightning.queries.inquiry import Inquiry
from fedcm_lightning.storage.checksums import digest
from fedcm_lightning.tables.agreement import Agreement
from fedcm_lightning.training.callbacks import LARGEST_LOSS
from fedcm_lightning.training.stage import Stage
from fedcm_lightning.training.stages import Stages

log = logging.getLogger(__name__)

T = TypeVar("T")

_LARGEST_ENTRY = 1e20  # far above any weight or moment that training gives, and far below what overflows an average
_SQUARES = ("exp_avg_sq", "square_avg", "sum", "acc_delta")  # moments of which a negative one would give NaN steps


class Updates(NamedTuple):
    """Those of some `sites` in one round: their losses, and their tensors side by side."""

    sites: list[str]
    losses: Losses
    tensors: dict[str, Tensor]


class Remote(Federation):
    """It keeps a journal of the study's decisions. A request brings the new ones, or all for a site that lacks some."""

    _fewest = 1  # sites in a sum, by the strictest policy that it has heard of
    _seal: str | None = None  # a site's, on the agreement

    def __init__(self, settings: Settings, graph: PartialGraph | None, roster: Roster, folder: Path) -> None:
        if settings.deployment.min_sites > len(roster.transports):
            raise ConfigError(f"deployment.min_sites is more than the consortium's {len(roster.transports)} sites.")
        self.settings, self.roster, self.folder, self.sites = settings, roster, folder, tuple(roster.transports)
        terms = Task.of("0", self.sites, settings, graph).model_dump()
        self.checkpoint = Checkpoint.resumed(
            folder, digest([terms, graph.to_text() if graph else settings.anchored, self.sites])
        )
        self.task = terms | {"name": self.checkpoint.name}
        self.head = _head(self.task, settings.question)
        self.finished: Answers[None] | None = None
        self._party, self._journal, self._announced = Party([], settings), list[tuple[Any, Mapping[str, Tensor]]](), 0
        self._save()

    @classmethod
    def of_finished(
        cls,
        settings: Settings,
        agreement: Agreement,
        task: Any,
        roster: Roster,
        sites: Sequence[str],
        asked: Query | Inquiry | None,
    ) -> "Remote":
        """Its sites answer from their run folders, so it needs no journal. What is `asked` goes with each request."""
        remote = cls.__new__(cls)
        remote.settings, remote.agreement, remote.roster, remote.sites = settings, agreement, roster, tuple(sites)
        remote.head = _head(task, asked)
        remote.finished, remote._journal, remote._announced = Answers(), [], 0
        return remote

    def offer(self) -> None:
        if not self.checkpoint.releases:
            self.sites = tuple(self._join(OFFER, {}, lambda site, reply: None))

    def announce(self, decision: Decision) -> None:
        self._party.follow(decision)
        if isinstance(decision, Agreed):
            self.agreement, self.settings = self._party.agreement, self._party.settings
            self.sites = tuple(decision.agreed["sites"])
        weights = self._stage.update(()) if isinstance(decision, Ended) else {}
        self._journal.append((decision.model_dump(mode="json"), {name: each.clone() for name, each in weights.items()}))

    def stage(self, name: str) -> Stage:
        self._stage = self._party.stage(name)
        return replace(self._stage, pair=_RemotePair(self._stage.pair, self._round))

    def finish(self, stages: Stages, notes: Sequence[Finding]) -> None:
        log.info("The proxies are fitted. Each site now trains its causal model.")
        body = {"notes": [each.to_dict() for each in (*notes, *self.checkpoint.warnings)], "history": stages.history}
        self.finished = self._ask(FINISH, body, self.sites, lambda site, reply: None)
        self.sites = tuple(self.finished.accepted)

    def close(self, notes: Sequence[Finding]) -> None:
        """Hand the sites the study's warnings, for their run folders."""
        self._ask(CLOSE, {"notes": [each.to_dict() for each in notes]}, self.sites, lambda site, reply: None)

    def consenting(self, consent: str) -> Federation:
        answers = self._ask(CONSENT, {"to": consent}, self.sites, lambda site, reply: reply.body["given"] is True)
        return self.among([site for site, given in answers.accepted.items() if given])

    def among(self, sites: Sequence[str]) -> Federation:
        (part := copy(self)).sites = tuple(sites)
        return part

    @property
    def has_totals(self) -> bool:
        return len(self.sites) >= self._fewest

    def by_site(self, statistic: Statistic) -> BySite:
        return self._kept(statistic, "by_site", self._by_site)

    def total(self, statistic: Statistic) -> Sums:
        return self._kept(statistic, "total", self._total).total()

    def tally(self, statistic: Statistic) -> dict[str, Tallied]:
        def tallies(statistic: Statistic) -> BySite:
            own = self._replies(statistic, "tally", self.sites, lambda site, reply: _tallies(reply))
            names = dict.fromkeys(name for each in own.values() for name in each)
            return BySite(tuple(own), {}, {name: [each.get(name, {}) for each in own.values()] for name in names})

        self.sites = (released := self._kept(statistic, "tally", tallies)).sites
        return {name: Tallied(*small_counts.common(each, 1)) for name, each in released.described.items()}

    def _kept(self, statistic: Statistic, form: str, ask: Callable[[Statistic], BySite]) -> BySite:
        """A resumed study has to decide as it did, so it keeps what the sites released before they finished."""
        if self.finished is not None:
            return ask(statistic) if self.sites else joined({})
        key = digest([statistic.name, form, statistic.model_dump(), len(self._journal)])
        if key not in self.checkpoint.releases:
            self.checkpoint.releases[key] = vars(ask(statistic))
            self._save()
        return BySite(**self.checkpoint.releases[key])

    def _by_site(self, statistic: Statistic) -> BySite:
        released = joined(self._replies(statistic, "by_site", self.sites, partial(_vet_sums, statistic)))
        self._require_all(statistic, released.sites)
        return released

    def _total(self, statistic: Statistic) -> BySite:
        return self._by_site(statistic)

    def _replies(
        self,
        statistic: Statistic,
        form: str,
        sites: Sequence[str],
        accept: Callable[[str, Message], T],
        cleared: str | None = None,
    ) -> dict[str, T]:
        body = {"arguments": statistic.model_dump(), "form": form, "sites": [*sites], "cleared": cleared}
        if self.finished is None:
            return self._join(statistic.name, body, accept, sites)
        self._missing = (answers := self._ask(statistic.name, body, sites, accept)).missing
        return answers.accepted

    def _require_all(self, statistic: Statistic, answered: Collection[str]) -> None:
        """The steps of an answer only fit together if they are over the same sites."""
        if self.finished and statistic.consent == "answers" and (lost := [s for s in self.sites if s not in answered]):
            reason = self._missing.get(lost[0], "its sums have the wrong shape")
            raise DeploymentError(f'Site "{lost[0]}" dropped out while it was answering ({reason}). Ask again.')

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
        body = where | {"plateau": plateau} | self._terms_of_round(asked)
        answers = self._ask(ROUND, body, asked, vetted, own if number else {}, enough)
        updates = self._updates(answers.accepted, drawn)
        sites = updates.sites if updates else []
        missing = dict.fromkeys((site for site in asked if site not in sites), "no sum of the round was opened")
        self.checkpoint.participation[repr(where)] = where | {"sites": sites, "missing": missing | answers.missing}
        self._save()
        outputs = {"sites": torch.tensor(len(sites)), "seconds": torch.tensor(time.monotonic() - started)}
        if updates is None:  # the weights stay as they are
            unchanged = {name: each.repeat_interleave(len(everyone), 1) for name, each in own.items()}
            return outputs, (unchanged, slice(None))
        sent = {name: each.to(own[name].device) for name, each in updates.tensors.items()}
        return updates.losses | outputs, (sent, [everyone.index(site) for site in sites])

    def _terms_of_round(self, asked: Sequence[str]) -> dict[str, Any]:
        return {}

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

    def _updates(self, replies: Mapping[str, Message], rows: Mapping[str, Tensor]) -> Updates | None:
        """Of each name in `rows`."""
        losses = [each.body["losses"] for each in replies.values()]
        stated = {name: [each[name] for each in losses if name in each] for name in LOSSES}
        sent = {name: torch.cat([each.tensors[name] for each in replies.values()], 1) for name in rows}
        return Updates([*replies], {name: torch.tensor(each) for name, each in stated.items() if each}, sent)

    def _join(
        self, kind: str, body: dict[str, Any], accept: Callable[[str, Message], T], sites: Sequence[str] = ()
    ) -> dict[str, T]:
        """A request that is made once. The study goes on without the sites that miss it."""
        answers = self._ask(kind, body, sites or self.sites, accept, joining=not self.checkpoint.participation)
        for site, reason in answers.missing.items():
            self.checkpoint.missed.setdefault(site, {}).setdefault(kind, reason)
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
            head = self.head | {"journal": [digest(each) for each, _ in journal], "decisions": decisions}
            return Message(kind, head | {"seal": self._seal} | body, weights | now)

        def quorum(sites: Collection[str]) -> bool:
            return kind in (OFFER, FINISH, CLOSE, CONSENT) or len(sites) >= self._fewest

        first, self._announced = self._announced, len(journal)
        return self.roster.ask(request(first), lambda: request(0), sites, accept, enough or quorum, joining)

    def _save(self) -> None:
        """Until its first round a study keeps only its name, which the sites approved, unless it was charged for."""
        started = self.settings.private or self.checkpoint.participation
        kept = self.checkpoint if started else Checkpoint(self.checkpoint.fingerprint, self.checkpoint.name)
        kept.save(self.folder)


class _RemotePair(Pair):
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


def _head(task: Any, asked: Query | Inquiry | None) -> dict[str, Any]:
    """What each request starts with: the study, who asks, and the launch's query or a further question."""
    question = {"inquiry": asdict(asked)} if isinstance(asked, Inquiry) else {"launched": told(asked)}
    return {"task": task, "user": getpass.getuser()} | question


def _vet_sums(statistic: Statistic, site: str, reply: Message) -> Message:
    statistic.vet(reply.body)
    _require_finite(reply.tensors.values())
    return reply


def _tallies(reply: Message) -> dict[str, dict[Any, int]]:
    return {name: {label: int(people) for label, people in each} for name, each in reply.body.items()}


def _require_finite(tensors: Iterable[Tensor]) -> None:
    if not all(bool((each.abs() < _LARGEST_ENTRY).all()) for each in tensors):
        raise ValueError("it holds NaN or an enormous number")
