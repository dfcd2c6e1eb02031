"""The coordinator's side of secure aggregation. It adds ciphertexts, and a site decrypts each sum for it."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fedcm_lightning.deployment.messages import AGREE, DECRYPT, LOSSES, OFFER, Message, commonest
from fedcm_lightning.deployment.remote import Remote, T
from fedcm_lightning.deployment.roster import Answers
from fedcm_lightning.discovery import unheeded_advice
from fedcm_lightning.errors import ConfigError, DeploymentError, QueryError, some
from fedcm_lightning.federation.base import Federation
from fedcm_lightning.federation.decisions import Agreed
from fedcm_lightning.federation.statistic import BySite, Statistic, Sums
from fedcm_lightning.models.pair import Losses
from fedcm_lightning.privacy.encryption import add, layout_of, load_ciphertexts
from fedcm_lightning.privacy.secure import FEWEST_SITES
from fedcm_lightning.queries.questions import check_question
from fedcm_lightning.settings import Settings
from fedcm_lightning.study import Study


class SecureRemote(Remote):
    _fewest = FEWEST_SITES  # in a sum, by the strictest policy that it has heard of

    @property
    def per_site(self) -> bool:
        return False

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

    def agree(self, study: Study) -> None:
        """A site runs `Study.agree`, on summaries that the coordinator carries but can't read."""
        graph = study.graph
        asked = {"graph": graph and graph.to_text(), "anchored": self.settings.anchored, "fewest": self._fewest}
        question = self.settings.question if self.settings.private else None
        asked["query"] = question.arguments if question else {}
        sealed: list[list[str]] = []
        while AGREE not in self.checkpoint.releases:
            body = self._ask_one(AGREE, asked | {"sealed": sealed}, {}, self.sites, self.roster.limits.give_up).body
            if "mistake" in body:
                raise ConfigError(body["mistake"])
            if "needed" in body:
                name, arguments = body["needed"]
                tokens = self._join(name, {"arguments": arguments}, lambda site, reply: str(reply.body["sealed"]))
                self.sites, sealed = tuple(tokens), [*sealed, [*tokens.values()]]
            else:
                self.checkpoint.releases[AGREE] = body
                self._save()
        body = self.checkpoint.releases[AGREE]
        self._seal = body["seal"]
        self.announce(Agreed(**body["agreed"]))
        study.say(f"The sites agreed on:\n{self.agreement.partial.to_text()}{self.agreement.schema}")
        if self.settings.question:
            check_question(self.agreement, self.settings.question)
        study.notes = [*body["notes"], *(unheeded_advice(self.settings) if graph else ())]

    def consenting(self, consent: str) -> Federation:
        """None, where they are too few to hide each other."""
        willing = super().consenting(consent)
        return willing if len(willing.sites) >= self._fewest else self.among([])

    def by_site(self, statistic: Statistic) -> BySite:
        raise QueryError(
            f"This needs each site's own {statistic.name}, which privacy.secure_aggregation hides from the "
            "coordinator. Ask each site's own run folder."
        )

    def total(self, statistic: Statistic) -> Sums:
        return super().by_site(statistic).total()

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

    def _vet_sums(self, statistic: Statistic, site: str, reply: Message) -> Message:
        return _loaded(reply)

    def _vet_update(self, own: Mapping[str, Tensor], site: str, reply: Message) -> Message:
        if [*map(tuple, reply.body["layout"][:-1])] != layout_of(own):
            raise ValueError("its tensors have the wrong shape or type")
        return _loaded(reply)

    def _joined(self, replies: Mapping[str, Message]) -> BySite:
        """Of the replies that have the commonest layout. The site axis holds only their sum."""
        kept = commonest(replies, lambda each: each.body["layout"])
        return BySite(tuple(kept), dict(self._decrypted(kept)) if kept else {}, {})

    def _updates(self, replies: Mapping[str, Message], rows: Mapping[str, Tensor]) -> tuple[Losses, dict[str, Tensor]]:
        """Each site seems to have sent the mean, so a strategy aggregates as ever."""
        sums, sent = self._decrypted(replies), {}
        answered = [index for index, site in enumerate(self.agreement.sites) if site in replies]
        for name, each in rows.items():
            share = (each[:, answered].sum(1) / each.sum(1)).cpu().view(-1, *[1] * (sums[name].dim() - 1))
            sent[name] = (sums[name] / share).repeat_interleave(len(replies), 1)
        losses = zip(LOSSES, sums["losses"].tolist(), strict=True)
        return {name: torch.tensor([total / sites]) for name, (total, sites) in losses if sites}, sent

    def _decrypted(self, replies: Mapping[str, Message]) -> Mapping[str, Tensor]:
        total = add([each.body["loaded"] for each in replies.values()])
        body = {"receipts": [each.body["receipt"] for each in replies.values()]}
        tensors = {str(index): each for index, each in enumerate(total)}
        return self._ask_one(DECRYPT, body, tensors, replies, self.roster.limits.patience).tensors

    def _ask_one(
        self, kind: str, body: dict[str, Any], tensors: Mapping[str, Tensor], sites: Collection[str], seconds: float
    ) -> Message:
        """The reply of the first of the sites that gives one in time."""
        request, faults = Message(kind, {"task": self.task} | body, tensors), []
        for site in sites:
            try:
                answers = self.roster.ask(request, lambda: request, [site], lambda _, reply: reply, give_up=seconds)
                return answers.accepted[site]
            except DeploymentError as error:
                faults.append(error)
        raise faults[0]


def remote_for(settings: Settings) -> type[Remote]:
    return SecureRemote if settings.privacy.secure_aggregation else Remote


def _loaded(reply: Message) -> Message:
    loaded = load_ciphertexts([*reply.tensors.values()])
    return replace(reply, body=reply.body | {"loaded": loaded, "receipt": str(reply.body["receipt"])}, tensors={})
