"""The coordinator's side of secure aggregation. It adds ciphertexts, and a site decrypts each sum for it."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fedcm_lightning.config.settings import Settings
from fedcm_lightning.deployment.messages import AGREE, DECRYPT, GROW, LOSSES, OFFER, Message, commonest
from fedcm_lightning.deployment.remote import Remote, T, Updates
from fedcm_lightning.deployment.roster import Answers
from fedcm_lightning.deployment.secure_site import ROUND_OPENED
from fedcm_lightning.errors import ConfigError, DataError, DeploymentError, GraphError, PolicyError, QueryError, some
from fedcm_lightning.federation.base import Federation
from fedcm_lightning.federation.decisions import Agreed, Decision, Grown
from fedcm_lightning.federation.growth import GrowthSums
from fedcm_lightning.findings import Finding
from fedcm_lightning.gate.statistic import STATISTICS, BySite, Statistic
from fedcm_lightning.privacy.encryption import add, layout_of, load_ciphertexts
from fedcm_lightning.study import Study
from fedcm_lightning.tables.agreement import Agreement
from fedcm_lightning.tables.discovery import unheeded_advice

log = logging.getLogger(__name__)


class SecureRemote(Remote):
    _opener: str | None = None  # the site that decrypts

    def offer(self) -> None:
        if self.checkpoint.releases:
            return
        offers = self._join(OFFER, {}, lambda site, reply: str(reply.body["key"]))
        self.sites = tuple(offers)
        if len({*offers.values()}) > 1:
            keys = ", ".join(f'"{site}" has {key}' for site, key in offers.items())
            raise DeploymentError(f"The sites don't hold the same key: {keys}. One site hands its file to the others.")
        if len(offers) < self._fewest:
            raise DeploymentError(
                f"A sum must be over {self._fewest} sites (`fewest_sites`), and only {some(offers)} can take part."
            )

    def settled(self, study: Study) -> tuple[Agreement, list[Finding]]:
        """A site runs `Study.settle`, on summaries that the coordinator carries but can't read."""
        sealed: list[list[str]] = []
        while AGREE not in self.checkpoint.releases:
            body = self._ask_one(AGREE, {"sealed": sealed}, {}, self.sites, self.roster.limits.give_up).body
            if "mistake" in body:
                kind, text = body["mistake"]
                raise {each.__name__: each for each in (DataError, QueryError, GraphError)}.get(kind, ConfigError)(text)
            if "needed" in body:
                form, name, arguments = body["needed"]
                sealed.append(self._sealed(STATISTICS[name].model_validate(arguments), form))
            else:
                self.checkpoint.releases[AGREE] = body
                self._save()
        body = self.checkpoint.releases[AGREE]
        self._seal, self._agreed = body["seal"], Agreed(**body["agreed"])
        for text in body["said"]:
            log.info("%s", text)
        agreement, notes = self._agreed.agreement(), [*map(Finding.from_dict, body["notes"])]
        return agreement, [*notes, *(unheeded_advice(self.settings) if study.graph else ())]

    def grown(self, study: Study) -> Grown:
        """A site leads the search, on totals that the coordinator carries but can't read. If it drops out, another
        starts afresh. So it does without any other site that drops out, since all passes must be over the same."""
        sealed, sites = list[str](), self.sites
        while GROW not in self.checkpoint.releases:
            known = {"agreed": self._agreed.model_dump(mode="json"), "seal": self._seal}
            body = self._ask_one(GROW, known | {"sealed": sealed}, {}, self.sites, self.roster.limits.give_up).body
            if "needed" in body:
                opened, over = self._opened(GrowthSums.model_validate(body["needed"]), sites)
                if not opened:
                    raise DeploymentError(f"Only {some(over)} sent the sums that grow terms. Repeat the command.")
                sealed = [] if sealed and over != sites else [str(each.body["sealed"]) for each in opened]
                sites = over
            else:
                self.checkpoint.releases[GROW] = body
                self._save()
        return Grown.model_validate(self.checkpoint.releases[GROW])

    def announce(self, decision: Decision) -> None:
        """The agreement goes back to the sites as it was sealed."""
        super().announce(self._agreed if isinstance(decision, Agreed) else decision)

    def consenting(self, consent: str) -> Federation:
        """None, where they are too few to hide each other."""
        willing = super().consenting(consent)
        return willing if len(willing.sites) >= self._fewest else self.among([])

    def _sealed(self, statistic: Statistic, form: str) -> list[str]:
        if form == "total":
            return [str(each.body["sealed"]) for each in self._opened(statistic, self.sites)[0]]
        body: dict[str, Any] = {"cleared": None}
        while "sealed" not in body:
            sites = self.sites
            tokens = self._replies(
                statistic, form, sites, lambda site, reply: str(reply.body["sealed"]), body["cleared"]
            )
            if (answered := tuple(tokens)) != sites:
                self.sites, body = answered, {"cleared": None}
            elif form == "by_site":
                return [*tokens.values()]
            else:  # in an order that doesn't say whose each is
                body = self._ask_one(DECRYPT, {"tallies": sorted(tokens.values())}, {}, sites).body
        return [str(body["sealed"])]

    def _total(self, statistic: Statistic) -> BySite:
        """The site axis holds only the sum."""
        first, *pools = self._opened(statistic, self.sites)[0] or [Message(DECRYPT)]
        sums = {name: each + sum(pool.tensors.get(name, 0.0) for pool in pools) for name, each in first.tensors.items()}
        return BySite((), {name: each[None] for name, each in sums.items()}, {})

    def _opened(self, statistic: Statistic, sites: tuple[str, ...]) -> tuple[list[Message], tuple[str, ...]]:
        """The total of the sites' terms, and then that of any pools which it cleared; and the sites that they are over.

        A total is over exactly the sites that were asked for it, so it is asked anew if one drops out.
        """
        opened = list[Message]()
        while len(sites) >= self._fewest and (not opened or "cleared" in opened[-1].body):
            cleared = opened[-1].body["cleared"] if opened else None
            replies = self._replies(statistic, "total", sites, lambda site, reply: _loaded(reply), cleared)
            if (kept := tuple(commonest(replies, lambda each: each.body["layout"]))) == sites:
                opened.append(self._decrypted(replies, sites))
            else:
                self._require_all(statistic, kept)
                sites, opened = kept, []
        return opened, sites

    def _ask(
        self,
        kind: str,
        body: dict[str, Any],
        sites: Collection[str],
        accept: Callable[[str, Message], T],
        *more: Any,
        **named: Any,
    ) -> Answers[T]:
        def noting(site: str, reply: Message) -> T:
            self._fewest = max(self._fewest, int(reply.body.get("fewest", 0)))
            return accept(site, reply)

        return super()._ask(kind, body, sites, noting, *more, **named)

    def _vet_update(self, own: Mapping[str, Tensor], site: str, reply: Message) -> Message:
        if [*map(tuple, reply.body["layout"][:-1])] != layout_of(own):
            raise ValueError("its tensors have the wrong shape or type")
        return _loaded(reply)

    def _terms_of_round(self, asked: Sequence[str]) -> dict[str, Any]:
        return {"opener": self._opener if self._opener in asked else asked[0]}

    def _updates(self, replies: Mapping[str, Message], rows: Mapping[str, Tensor]) -> Updates | None:
        """Each site seems to have sent the mean, so a strategy aggregates as ever.

        A site lets only one other open a round, and that opens one sum. If it doesn't, the round is lost.
        """
        replies = commonest(replies, lambda each: each.body["opener"])
        opener, sent = next(iter(replies.values())).body["opener"], {}
        self._opener = next((site for site in replies if site != opener), None)
        if opener not in replies or len(replies) < self._fewest:
            return None
        try:
            sums, self._opener = self._decrypted(replies, [opener]).tensors, opener
        except (DeploymentError, PolicyError) as error:
            if isinstance(error, PolicyError) and error.code != ROUND_OPENED:
                raise
            return None
        answered = [index for index, site in enumerate(self.agreement.sites) if site in replies]
        for name, each in rows.items():
            share = (each[:, answered].sum(1) / each.sum(1)).cpu().view(-1, *[1] * (sums[name].dim() - 1))
            sent[name] = (sums[name] / share).repeat_interleave(len(replies), 1)
        losses = zip(LOSSES, sums["losses"].tolist(), strict=True)
        return Updates(
            [*replies], {name: torch.tensor([total / sites]) for name, (total, sites) in losses if sites}, sent
        )

    def _decrypted(self, replies: Mapping[str, Message], openers: Collection[str]) -> Message:
        total = add([each.body["loaded"] for each in replies.values()])
        body = {"receipts": [each.body["receipt"] for each in replies.values()]}
        return self._ask_one(DECRYPT, body, {str(index): each for index, each in enumerate(total)}, openers)

    def _ask_one(
        self, kind: str, body: dict[str, Any], tensors: Mapping[str, Tensor], sites: Collection[str], seconds: float = 0
    ) -> Message:
        """The reply of the first of the sites that gives one in time, by default within the study's patience."""
        request, faults = Message(kind, self.head | body, tensors), []
        for site in sites:
            try:
                limit = seconds or self.roster.limits.patience
                return self.roster.ask(
                    request, lambda: request, [site], lambda _, reply: reply, give_up=limit
                ).accepted[site]
            except DeploymentError as error:
                faults.append(error)
        raise faults[0]


def remote_for(settings: Settings) -> type[Remote]:
    return SecureRemote if settings.privacy.secure_aggregation else Remote


def _loaded(reply: Message) -> Message:
    loaded = load_ciphertexts([*reply.tensors.values()])
    return replace(reply, body=reply.body | {"loaded": loaded, "receipt": str(reply.body["receipt"])}, tensors={})
