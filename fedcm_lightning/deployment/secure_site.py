"""The step of a site's gate that encrypts what it releases, and that opens totals for the coordinator.

Each ciphertext travels with a sealed receipt, which says whose it is and what it answers. A site decrypts only the
sum of exactly those ciphertexts whose receipts it is shown, so the coordinator can't pass one site's off as a sum.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fedcm_lightning.config.randomness import derive
from fedcm_lightning.deployment import secure_agreement
from fedcm_lightning.deployment.messages import AGREE, DECRYPT, GROW, LOSSES, ROUND, Message
from fedcm_lightning.deployment.state import State, write
from fedcm_lightning.errors import PolicyError
from fedcm_lightning.federation.decisions import Agreed, Grown
from fedcm_lightning.federation.growth import GrowthSums, shared_growth
from fedcm_lightning.gate import small_counts
from fedcm_lightning.gate.statistic import Statistic, Sums
from fedcm_lightning.privacy.encryption import MOST_TERMS, Key, layout_of
from fedcm_lightning.storage.checksums import digest
from fedcm_lightning.tables.labels import Level
from fedcm_lightning.training.growth.search import Growth

if TYPE_CHECKING:
    from fedcm_lightning.deployment.site_gate import SiteGate

ROUND_OPENED = "round_opened"  # the code of a refusal
_OTHER_SCHEMA = "the study's schema isn't the one that a site worked out"
_OTHER_TERMS = "the terms of the shared mechanisms aren't those that a site chose"

Receipt = dict[str, Any]


class SecureAggregation:
    def __init__(self, gate: SiteGate, key: Key, state: State) -> None:
        self.gate, self.key, self.state, self.fewest = gate, key, state, gate.policy.fewest_sites
        self.study, self._last_round = digest(gate.task.model_dump()), ("", "")
        self._growth: Growth | None = None
        self._grown_over: set[tuple[str, ...]] = set()  # the sites behind each of its totals
        self._retired = state.folder / "retired_keys" / key.fingerprint

    @property
    def terms_of_offer(self) -> dict[str, Any]:
        return {"key": self.key.fingerprint, "fewest": self.fewest}

    def admit(self, request: Message) -> None:
        if self._retired.exists():
            raise PolicyError("its `key` was retired when it was sent a false sum. The sites need a new one")
        first = request.body.get("decisions", {}).get("0")
        if first is not None:
            self._require_sealed(request.body["seal"], first, _OTHER_SCHEMA)
        for each in (each for each in request.body.get("decisions", {}).values() if each["type"] == "grown"):
            self._require_sealed(str(each["seal"]), [each["fits"], each.get("information")], _OTHER_TERMS)
        if request.kind == ROUND:
            where, start = digest([request.body[key] for key in ("stage", "round")]), _start_of(request)
            if where == self._last_round[0] and start != self._last_round[1]:
                raise PolicyError("it was asked for the same round from other weights")
            self._last_round = where, start

    def completed(self, grown: Grown) -> Grown:
        """With the exact sums by label that the leading site sealed for the others."""
        found, grown = self._unseal(str(grown.information)).tensors, grown.model_copy(deep=True)
        for at, each in enumerate(each for fit in grown.fits for each in fit.varying):
            each.information = found[str(at)].tolist()
        return grown

    # As one of the sites in a sum

    def update(
        self, request: Message, reply: Message, shares: Mapping[str, Tensor], people: Sequence[float]
    ) -> Message:
        """It names the one site that may open the round, which is the first that this site was told of."""
        body, losses = request.body, reply.body["losses"]
        where = digest([body["stage"], body["round"]])[:16]
        opener = self.state.first(self.gate.task.name, f"opener {where}", str(body["opener"]))
        tensors = {
            **reply.tensors,
            "losses": torch.tensor([(losses.get(n, 0.0), n in losses) for n in LOSSES]).double(),
        }
        parts = {name: (each > 0).tolist() for name, each in shares.items()} | {"losses": [n in losses for n in LOSSES]}
        label = self._label(request, [where, _start_of(request), body["plateau"]])
        label |= {"round": where, "opener": opener, "parts": parts, "people": [*people]}
        sent = self._encrypted(reply, label, tensors, shares)
        return Message(ROUND, sent.body | {"opener": opener}, sent.tensors, reply)

    def term(self, request: Message, statistic: Statistic, sums: Sums) -> Message:
        step = "pool" if request.body.get("cleared") else "terms" if self.gate.pools else "alone"
        label = self._label(request) | {"step": step, "sealed": statistic.sealed}
        return self._encrypted(Message(request.kind, {}, sums), label, {name: each[0] for name, each in sums.items()})

    def sealed(self, request: Message, reply: Message, comparable: bool) -> Message:
        """For the site that works out the agreement, which may tell the coordinator how this one is `comparable`."""
        label = self._label(request) | {"body": reply.body, "comparable": comparable}
        return Message(reply.kind, {"sealed": self._seal(Message(reply.kind, label, reply.tensors))}, inside=reply)

    def labels(self, request: Message, tallies: Mapping[str, Mapping[Level, int]]) -> Message:
        """With no name on it. A label goes as its digest, and is spelt only once enough people are known to have it."""
        cleared = known.body["digests"] if (known := self.cleared(request)) else {}

        def entry(column: str, label: Level, people: int) -> list[Any]:
            hidden = self.key.digest(json.dumps([self.study, column, label]))
            spelt = people >= self.gate.smallest_count or hidden in cleared.get(column, ())
            return [hidden, people, label if spelt else None]

        content = {name: sorted(entry(name, *each) for each in own.items()) for name, own in tallies.items()}
        label = self._label(request) | {"site": derive(self.gate.secret, self.study, self.gate.site), "body": content}
        token = self._seal(Message(request.kind, label))
        return Message(request.kind, {"sealed": token}, inside=Message(request.kind, content))

    def cleared(self, request: Message) -> Message | None:
        """What a site found to rest on enough people, when it opened the first step of this same request."""
        if not request.body.get("cleared"):
            return None
        found = self._unseal(request.body["cleared"])
        if (found.kind, found.body["about"]) != ("cleared", _about(self._label(request))):
            raise PolicyError("it was sent the clearance of another request")
        return found

    # As the site that opens it

    def open(self, request: Message) -> Message:
        if request.kind == AGREE:
            return self._agree(request)
        if request.kind == GROW:
            return self._grow(request)
        return self._pool_labels(request) if "tallies" in request.body else self._decrypt(request)

    def _decrypt(self, request: Message) -> Message:
        receipts = [self._unseal(each).body for each in request.body["receipts"]]
        fewest, first = self._require_enough(receipts), receipts[0]
        smallest, layout = max(each["smallest"] for each in receipts), first["layout"]
        if any((each["layout"], each.get("step")) != (first["layout"], first.get("step")) for each in receipts):
            raise PolicyError("the terms of the sum differ in shape")
        if "round" in first:
            self._require_first_sum(receipts, smallest)
        checksums = [each["checksum"] for each in receipts]
        sums = self.key.decrypt([*request.tensors.values()], layout, _about(first), checksums)
        if sums is None:  # whoever may go on trying learns the key from which sums pass
            write(self._retired, b"")
            raise PolicyError("what it was asked to decrypt isn't the sum that its receipts name")
        for name in first.get("parts", ()):  # a line of a tensor in which too few of the sites have a part is withheld
            sums[name][torch.tensor([each["parts"][name] for each in receipts]).sum(0) < fewest] = 0
        sums, cleared = small_counts.opened(sums, smallest) if first.get("step") == "terms" else (sums, {})
        body = {"cleared": self._seal(Message("cleared", {"about": _about(first)}, cleared))} if cleared else {}
        if not first.get("sealed"):
            return Message(DECRYPT, body, sums)
        over = {"step": first["step"], "sites": sorted(each["site"] for each in receipts)}
        token = self._seal(Message("total", _outline(first) | over, sums))
        return Message(DECRYPT, body | {"sealed": token}, inside=Message(DECRYPT, {}, sums))

    def _require_first_sum(self, receipts: Sequence[Receipt], smallest: int) -> None:
        """Two sums of one round could be subtracted from each other."""
        if any(each["opener"] != self.gate.site for each in receipts):
            raise PolicyError("the sites named another site to open this round", ROUND_OPENED)
        if self.fewest > 1:  # no policy says less: that is a site's rehearsal, which lacks the others' people
            require_people([*map(sum, zip(*(each["people"] for each in receipts), strict=True))], smallest)
        terms = digest([_about(receipts[0]), sorted(each["site"] for each in receipts)])
        if self.state.first(self.gate.task.name, f"sum {receipts[0]['round']}", terms) != terms:
            raise PolicyError("it has opened another sum of this round", ROUND_OPENED)

    def _pool_labels(self, request: Message) -> Message:
        receipts = [self._unseal(each).body for each in request.body["tallies"]]
        self._require_enough(receipts)
        smallest, found, digests = max(each["smallest"] for each in receipts), {}, {}
        for name in dict.fromkeys(name for each in receipts for name in each["body"]):
            own = [each["body"].get(name, ()) for each in receipts]
            counts, others = small_counts.common(({key: people for key, people, _ in each} for each in own), smallest)
            spelt = {key: label for each in own for key, _, label in each if label is not None}
            digests[name] = [key for key in counts if key not in spelt]
            found[name] = [[[spelt.get(key), each] for key, each in counts.items()], others]
        if any(digests.values()):
            clearance = Message("cleared", {"about": _about(receipts[0]), "digests": digests})
            return Message(DECRYPT, {"cleared": self._seal(clearance)}, inside=clearance)
        result = Message("tally", _outline(receipts[0]) | {"body": found})
        return Message(DECRYPT, {"sealed": self._seal(result)}, inside=Message(DECRYPT, found))

    def _agree(self, request: Message) -> Message:
        """Summaries can't be added under encryption, so one site reads them all."""
        groups = [[*map(self._unseal, tokens)] for tokens in request.body["sealed"]]
        for opened in groups:
            if any(each.body["study"] != self.study for each in opened):
                raise PolicyError("it was sent the summaries of another study")
            if "site" in opened[0].body:
                self._require_enough([each.body for each in opened])
        fewest = max([self.fewest, *(each.body.get("fewest", 0) for opened in groups for each in opened)])
        body = secure_agreement.agree(self.gate, request.body.get("launched"), groups, fewest)
        if "agreed" in body:
            body["seal"] = self._seal_on(body["agreed"])
        return Message(AGREE, body)

    def _grow(self, request: Message) -> Message:
        """One step of the search. It starts again unless it is brought the total that it asked for."""
        self._require_sealed(request.body["seal"], request.body["agreed"], _OTHER_SCHEMA)
        opened, growth = [*map(self._unseal, request.body["sealed"])], self._growth
        asked = GrowthSums(requests=growth.needed if growth else [])
        wanted = self.study, digest([asked.name, asked.model_dump(mode="json")])
        if growth and growth.needed and {(each.body["study"], each.body["subject"]) for each in opened} == {wanted}:
            self._grown_over |= {tuple(each.body["sites"]) for each in opened}
            if len(self._grown_over) > 1:  # the change from one pass to the next would be a site's own sums
                raise PolicyError("the passes of the search for terms aren't all over the same sites")
            growth.take(asked.by_request(secure_agreement.total_of(opened)))
        else:
            growth = shared_growth(Agreed(**request.body["agreed"]).agreement(), self.gate.settings)
            self._growth, self._grown_over = growth, set()
        if growth.needed:
            return Message(GROW, {"needed": GrowthSums(requests=growth.needed).model_dump(mode="json")})
        return self._announced(Grown(fits=growth.fits).model_copy(deep=True))

    def _announced(self, grown: Grown) -> Message:
        """The coordinator reads the terms, and only carries their sums by label."""
        exact = {}
        for at, each in enumerate(each for fit in grown.fits for each in fit.varying):
            exact[str(at)], each.information = torch.tensor(each.information, dtype=torch.float64), []
        fits, token = grown.model_dump(mode="json")["fits"], self._seal(Message("information", {}, exact))
        body = {"fits": fits, "information": token, "seal": self._seal_on([fits, token])}
        return Message(GROW, body, inside=Message(GROW, body, exact) if any(map(len, exact.values())) else None)

    def _require_enough(self, receipts: Sequence[Receipt]) -> int:
        """The strictest of the sites' policies counts, this one's included."""
        fewest = max([self.fewest, *(each["fewest"] for each in receipts)])
        if len({*map(_about, receipts)}) > 1 or receipts[0]["study"] != self.study:
            raise PolicyError("the terms of the sum answer different requests")
        if not max(fewest, len(receipts)) <= (sites := len({each["site"] for each in receipts})) <= MOST_TERMS:
            raise PolicyError(f"a sum must be over {fewest} different sites (`fewest_sites`), and this is over {sites}")
        if receipts[0]["among"] and sites != len(receipts[0]["among"]):
            raise PolicyError("the sum lacks some of the sites that were asked for it")
        return fewest

    def _label(self, request: Message, subject: object = None) -> Receipt:
        """Terms of one sum must answer the same question, at the same point of the study."""
        body, own = request.body, {"site": self.gate.site, "fewest": self.fewest, "smallest": self.gate.smallest_count}
        about = {
            "subject": digest(subject or [request.kind, body["arguments"]]),
            "among": sorted(body.get("sites", ())),
        }
        return own | about | {"study": self.study, "journal": digest(body["journal"])}

    def _encrypted(
        self, said: Message, label: Receipt, tensors: Mapping[str, Tensor], shares: Mapping[str, Tensor] | None = None
    ) -> Message:
        layout = layout_of(tensors)
        ciphertexts, checksum = self.key.encrypt(tensors, _about(label), shares)
        receipt = self._seal(Message("receipt", label | {"layout": layout, "checksum": checksum}))
        body = {"receipt": receipt, "layout": layout, "fewest": self.fewest}
        return Message(said.kind, body, {str(index): each for index, each in enumerate(ciphertexts)}, said)

    def _seal_on(self, decided: object) -> str:
        """Of what this site decided for the study, so that the others can tell it from the coordinator's."""
        return self.key.seal(digest([self.study, decided]).encode())

    def _require_sealed(self, seal: str, decided: object, refusal: str) -> None:
        if self.key.unseal(seal).decode() != digest([self.study, decided]):
            raise PolicyError(refusal)

    def _seal(self, message: Message) -> str:
        return self.key.seal(message.to_bytes())

    def _unseal(self, token: str) -> Message:
        return Message.from_bytes(self.key.unseal(token))


def require_people(people: Sequence[float], smallest: int) -> None:
    """Behind an update or a sum of updates, and then behind each of its parts."""
    if people[0] < smallest:
        raise PolicyError(f"the sites in this sum have fewer than {smallest} people (`smallest_count`)")
    if any(0 < each < smallest for each in people[1:]):
        raise PolicyError(
            f"a fold or a replica would set fewer than {smallest} people apart (`smallest_count`). Lower "
            "intervals.folds or intervals.replicas, or raise federation.batch_size. Where clusters aren't people, the "
            "site says so with dataset.person"
        )


def _outline(receipt: Receipt) -> Receipt:
    return {key: receipt[key] for key in ("study", "journal", "subject", "among")}


def _about(receipt: Receipt) -> str:
    return digest(_outline(receipt))


def _start_of(request: Message) -> str:
    return hashlib.sha256(Message(ROUND, {}, request.under("now")).to_bytes()).hexdigest()
