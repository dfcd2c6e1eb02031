"""A site's side of secure aggregation: it encrypts all that it releases, and decrypts sums for the coordinator.

Each ciphertext travels with a sealed receipt, which says whose it is and what it answers. A site decrypts only the
sum of exactly those ciphertexts whose receipts it is shown, so the coordinator can't pass one site's off as a sum.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fedcm_lightning.deployment import secure_agreement
from fedcm_lightning.deployment.messages import AGREE, CONSENT, DECRYPT, LOSSES, OFFER, ROUND, Message
from fedcm_lightning.deployment.participation import Participation
from fedcm_lightning.errors import PolicyError
from fedcm_lightning.federation.callback import rows_taking_part
from fedcm_lightning.federation.statistic import STATISTICS
from fedcm_lightning.privacy.encryption import Key, Layout, layout_of
from fedcm_lightning.recording import digest

Receipt = dict[str, Any]


class SecureAggregation:
    def __init__(self, part: Participation, kit: Path) -> None:
        if part.policy.key is None:
            raise PolicyError("it has no `key` for secure aggregation. One site makes it, with fedcm-key")
        self.part, self.key, self.fewest = part, Key(Path(part.policy.key)), part.policy.fewest_sites
        self._retired, self._last_round = kit / f"retired_key_{self.key.fingerprint}", ("", "")

    def reply(self, request: Message) -> tuple[Message, Message]:
        """What the site says, and the form in which that leaves."""
        part = self.part
        if self._retired.exists():
            raise PolicyError("its `key` was retired when it was sent a false sum. The sites need a new one")
        if request.kind in (AGREE, DECRYPT):
            reply = self._agree(request) if request.kind == AGREE else self._decrypt(request)
            return reply, reply
        first = request.body["decisions"].get("0")
        if first is not None and self.key.unseal(request.body["seal"]).decode() != digest([part.task.name, first]):
            raise PolicyError("the study's schema isn't the one that a site worked out")
        subject, reply = self._subject(request), part.reply(request)
        if reply.kind in (OFFER, CONSENT):
            reply = Message(reply.kind, reply.body | {"key": self.key.fingerprint, "fewest": self.fewest})
        if reply.kind == ROUND:
            return reply, self._encrypted(ROUND, subject, *self._share_of_average(reply))
        if reply.kind not in STATISTICS:
            return reply, reply
        if not (part.journal or part.finished):
            labelled = Message(reply.kind, {"body": reply.body} | self._label(subject), reply.tensors)
            return reply, Message(reply.kind, {"sealed": self.key.seal(labelled.to_bytes())})
        if reply.body:
            raise PolicyError(f"its {reply.kind} message is no sum, so it can't be aggregated securely")
        return reply, self._encrypted(reply.kind, subject, reply.tensors, {})

    def _subject(self, request: Message) -> str:
        """Terms of one sum must answer the same question. In a round, they start from the same weights."""
        if request.kind != ROUND:
            return digest([request.kind, request.body.get("arguments")])
        where = digest([request.body[key] for key in ("stage", "round")])
        start = hashlib.sha256(Message(ROUND, {}, request.under("now")).to_bytes()).hexdigest()
        if where == self._last_round[0] and start != self._last_round[1]:
            raise PolicyError("it was asked for the same round from other weights")
        self._last_round = where, start
        return digest([where, start, request.body["plateau"]])

    def _label(self, subject: str) -> Receipt:
        part = self.part
        study = digest([part.task.model_dump(), None if part.finished else part.journal])
        return {"site": part.site, "fewest": self.fewest, "study": study, "subject": subject}

    def _share_of_average(self, reply: Message) -> tuple[dict[str, Tensor], dict[str, list[bool]]]:
        """The update times the site's weight, and the conditionals in which it has any."""
        part, tensors, parts = self.part, {}, {}
        stage, index = part.rounds(reply.body["stage"]).stage, [*part.sites.agreement.sites].index(part.site)
        for name, each in reply.tensors.items():
            rows = rows_taking_part(stage.rows(name), part.settings, reply.body["round"])
            shares = (rows[:, index] / rows.sum(1)).to(each.device)
            tensors[name], parts[name] = each * shares.view(-1, *[1] * (each.dim() - 1)), (shares > 0).tolist()
        losses = reply.body["losses"]
        tensors["losses"] = torch.tensor([(losses.get(name, 0.0), name in losses) for name in LOSSES]).double()
        return tensors, parts | {"losses": [name in losses for name in LOSSES]}

    def _encrypted(
        self, kind: str, subject: str, tensors: Mapping[str, Tensor], parts: Mapping[str, list[bool]]
    ) -> Message:
        label, layout = self._label(subject), layout_of(tensors)
        ciphertexts, checksum = self.key.encrypt(tensors, label["study"] + subject)
        receipt = json.dumps(label | {"layout": layout, "parts": parts, "checksum": checksum})
        body = {"receipt": self.key.seal(receipt.encode()), "layout": layout, "fewest": self.fewest}
        return Message(kind, body, {str(index): each for index, each in enumerate(ciphertexts)})

    def _decrypt(self, request: Message) -> Message:
        """A line of a tensor in which too few of the sites have a part is withheld as zero."""
        receipts = [json.loads(self.key.unseal(each)) for each in request.body["receipts"]]
        fewest, first = self._require_enough(receipts), receipts[0]
        layout: Layout = first["layout"]
        if any(each["layout"] != layout for each in receipts):
            raise PolicyError("the terms of the sum differ in shape")
        checksums = [each["checksum"] for each in receipts]
        sums = self.key.decrypt([*request.tensors.values()], layout, first["study"] + first["subject"], checksums)
        if sums is None:  # whoever may go on trying learns the key from which sums pass
            self._retired.touch()
            raise PolicyError("what it was asked to decrypt isn't the sum that its receipts name")
        for name in first["parts"]:
            sums[name][torch.tensor([each["parts"][name] for each in receipts]).sum(0) < fewest] = 0
        return Message(DECRYPT, {}, sums)

    def _agree(self, request: Message) -> Message:
        """Summaries hold labels, which can't be added under encryption, so one site reads them all."""
        part, replies = self.part, {}
        for tokens in request.body["sealed"]:
            opened = [Message.from_bytes(self.key.unseal(each)) for each in tokens]
            self._require_enough(labels := [each.body for each in opened])
            if labels[0]["study"] != digest([part.task.model_dump(), []]):
                raise PolicyError("it was sent the summaries of another study")
            replies[labels[0]["subject"]] = {
                each.body["site"]: Message(each.kind, each.body["body"], each.tensors) for each in opened
            }
        fewest = max([self.fewest, request.body["fewest"]])
        body = secure_agreement.agree(part, request.body, replies, fewest)
        if "agreed" in body:
            body["seal"] = self.key.seal(digest([part.task.name, body["agreed"]]).encode())
        return Message(AGREE, body)

    def _require_enough(self, receipts: Sequence[Receipt]) -> int:
        """The strictest of the sites' policies counts, this one's included."""
        fewest = max([self.fewest, *(each["fewest"] for each in receipts)])
        if len({(each["study"], each["subject"]) for each in receipts}) > 1:
            raise PolicyError("the terms of the sum answer different requests")
        if (sites := len({each["site"] for each in receipts})) < max(fewest, len(receipts)):
            raise PolicyError(f"a sum must be over {fewest} different sites (`fewest_sites`), and this is over {sites}")
        return fewest
