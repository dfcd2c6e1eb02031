"""The gate of a real site: a simulation's, with the site's policy, approvals, memory, budget and encryption."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np
import pandas as pd
import torch
from pydantic import TypeAdapter
from torch import Tensor

from fedcm_lightning.config.section import Config
from fedcm_lightning.config.settings import Settings
from fedcm_lightning.deployment import memory, plain_words
from fedcm_lightning.deployment.approvals import Approvals, Waiting
from fedcm_lightning.deployment.ledger import Ledger
from fedcm_lightning.deployment.messages import CONSENT, OFFER, Message
from fedcm_lightning.deployment.policy import Policy
from fedcm_lightning.deployment.secure_site import SecureAggregation, require_people
from fedcm_lightning.deployment.state import State
from fedcm_lightning.deployment.task import Task, heard
from fedcm_lightning.errors import PolicyError
from fedcm_lightning.estimands.private import request_of
from fedcm_lightning.estimators.selection import meeting
from fedcm_lightning.federation.sites import Sites
from fedcm_lightning.gate.gate import Gate
from fedcm_lightning.gate.statistic import Described, Entry, Statistic, Subject, Sum, Tally
from fedcm_lightning.graph import ADMG
from fedcm_lightning.privacy.coverage import require_coverable
from fedcm_lightning.privacy.encryption import Key
from fedcm_lightning.queries.inquiry import Inquiry
from fedcm_lightning.storage.checksums import digest
from fedcm_lightning.tables.agreement import Agreement
from fedcm_lightning.tables.columns import MARK, WEIGHT
from fedcm_lightning.tables.design import columns_to_read, composites
from fedcm_lightning.tables.labels import name_key
from fedcm_lightning.tables.people import People
from fedcm_lightning.tables.protocol import behind

log = logging.getLogger(__name__)

INQUIRY = TypeAdapter(Inquiry)
FINISHED = "finished"  # in the ledger of a private study


class SiteGate(Gate):
    """For one study under one policy. Making it refuses a study beyond that policy, and reads no row."""

    def __init__(self, site: str, task: Task, policy: Policy, state: State, own: Config) -> None:
        self.site, self.task, self.policy, self.own, self.state = site, task, policy, own, state
        config = task.config(own)
        self.config = config | {"dataset": config["dataset"] | policy.reading}
        self.settings = settings = Settings.of(self.config)
        secure, key = settings.privacy.secure_aggregation, Key(Path(policy.key)) if policy.key else None
        policy.admit_aggregation(secure)
        policy.admit(
            columns_to_read(settings.dataset, task.columns) or (),
            behind(settings.dataset, task.shared),
            settings.private,
        )
        policy.admit_classes(settings)
        require_coverable(settings, task.columns)
        super().__init__(
            policy.smallest_count, secure, settings.private, state.secret, key.seed if key else state.secret
        )
        self.approvals, self.memory, self.ledger = Approvals(state), memory.Memory(state), Ledger(state, task.name)
        self.secure = SecureAggregation(self, key, state) if key and secure else None
        self._remembered: set[str] = set()

    # Requests

    def approves(self, request: Message, asker: str, agreement: Callable[[], Agreement | None]) -> bool:
        """Whether the site has approved the request's study and question. If not, they now wait for that."""
        if self.policy.approval == "none":
            return True
        task, body = self.task.model_dump(), request.body
        question = (body.get("launched") or body.get("inquiry")) if self.policy.answers else None
        keys = [digest(task), *([digest([task, question])] if question else [])]
        if self.approvals.take_decline(keys):
            raise PolicyError("it declined this request, with fedcm-approve. Asked again, it will decide anew")
        if (undecided := self.approvals.undecided(keys)) and not self.approvals.is_filed(undecided):
            lines, is_new = plain_words.heading(self.task, asker), keys[0] in undecided
            lines += plain_words.study(self.task, self.settings, self.policy, self.own) if is_new else []
            if question and (query := heard(body.get("launched"))):
                lines += plain_words.launched(query)
            elif question:
                if (agreed := agreement()) is None:
                    raise PolicyError("it has no finished study to put this question to")
                lines += plain_words.question(INQUIRY.validate_python(question).spelt(agreed.schema))
            if not is_new:
                lines += plain_words.context(self.settings, self.policy, self.approvals.texts(self.task.name))
            launch = {"task": task, "query": body.get("launched")} if is_new else None
            self.approvals.file(Waiting(undecided, plain_words.printable(lines), launch))
            log.info("A request of the study %s waits. Run fedcm-approve to see it.", self.task.name)
        return not undecided

    def admit(self, request: Message) -> None:
        """A budget is charged before any of the coordinator's decisions meets a row."""
        if self.noisy and request.kind == OFFER:
            self.ledger.require_affordable(self.settings.privacy, self.policy.budget)
        elif self.noisy:
            self.ledger.charge(self.settings.privacy, self.policy.budget)
            self.ledger.pin("settings", self.task.model_dump())
            if "0" in request.body.get("decisions", ()):
                self.ledger.pin("schema", request.body["decisions"]["0"])
        if self.secure:
            self.secure.admit(request)

    def consents(self, kind: str) -> bool:
        """No budget covers the checks, and a study that states its graph has nothing to discover."""
        needless = (self.noisy and kind == "checks") or (self.task.graph and kind == "discovery")
        return self.policy.consents(kind) and not needless

    def admit_rows(self, present: pd.DataFrame, design: pd.DataFrame, people: People, held_out: np.ndarray) -> None:
        """A column is remembered by what the table calls it, however a study spells it or names its parts."""
        if self.noisy:
            return
        if WEIGHT in design:
            weights = np.bincount(people.numbers, design[WEIGHT])
            if weights.sum() ** 2 < min(self.smallest_count, people.count / 2) * (weights @ weights):  # Kish's size
                raise PolicyError(
                    f"fewer than {self.smallest_count} people carry most of the weights (`smallest_count`)"
                )
        made = {name_key(name): each.sources for name, each in composites(self.settings.dataset.types).items()}
        sets = {memory.ROWS: np.stack([~held_out, held_out])}
        for name, each in present.items():
            sources = sorted(map(name_key, made.get(name_key(str(name)), [str(name)])))
            sets[f"cells of {', '.join(sources)}"] = (each.to_numpy() & ~held_out)[None]
        self._require_far(design[MARK].to_numpy(), people, sets, "study")

    def parties(self, sites: Sites) -> int:
        return len(sites.agreement.sites if hasattr(sites, "agreement") else self.task.sites)

    def fresh(self, sites: Sites, rows: Tensor) -> bool:
        return self.memory.admit(*self._identity(sites), {memory.ROWS: rows[0].numpy()})

    # Replies

    def statistic(self, request: Message, statistic: Statistic, sites: Sites) -> Message:
        """As its `form` asks, and as far as it may leave in that form."""
        if not self.consents(statistic.consent):
            raise PolicyError(f"it doesn't send {statistic.name} for {statistic.consent} (`{statistic.consent}`)")
        if statistic.consent == "answers":
            self._admit_question(request, statistic, sites)
        # Sums over different sites could be subtracted from each other, so there is a pool only among all of them.
        everyone = () if statistic.precedes_agreement else sites.agreement.sites
        self.pools = self.secure is not None and {*request.body["sites"]} >= {*everyone}
        arguments = digest([request.kind, request.body["arguments"], len(request.body["journal"])])
        entries = sites.cached("entries", arguments, lambda: self.entries(statistic, sites))
        if statistic.leaves_as == "labels":
            tallies = {name: self.told(cast(Tally, each))[0] for name, each in entries.items()}
            plain = Message(statistic.name, {name: [*each.items()] for name, each in tallies.items()})
            return self.secure.labels(request, tallies) if self.secure else plain
        alone = self.alone(entries, sites)
        plain = Message(statistic.name, {name: each for name, (each,) in alone.described.items()}, alone.sums)
        if self.secure is None or (statistic.leaves_as == "line" and request.body["form"] == "by_site"):
            return plain
        if statistic.leaves_as == "description":
            return self.secure.sealed(request, plain, self.policy.checks)
        if (cleared := self.secure.cleared(request)) is not None:
            return self.secure.term(request, statistic, self.pool(entries, cleared.tensors))
        return self.secure.term(request, statistic, self.terms(entries) if self.pools else alone.sums)

    def entries(self, statistic: Statistic, sites: Sites) -> dict[str, Entry]:
        """Under a budget each statistic gets its noise once."""
        if not self.noisy or statistic.multiplier(sites) is None:
            return super().entries(statistic, sites)

        def release() -> Message:
            entries = Gate.entries(self, statistic, sites)
            described = {name: each.by_site for name, each in entries.items() if isinstance(each, Described)}
            return Message(statistic.name, described, self.alone(entries, sites).sums)

        self.ledger.pin(f"{statistic.name} request", statistic.model_dump())
        kept = self.once(statistic.name, release)
        statistic.sent(sites, dict(kept.tensors))
        sums = {name: Sum(each, torch.ones(1)) for name, each in kept.tensors.items()}
        return {**{name: Described(each) for name, each in kept.body.items()}, **sums}

    def once(self, name: str, release: Callable[[], Message]) -> Message:
        if self.ledger.holds(FINISHED) and not self.ledger.holds(name):
            raise PolicyError("this private study is over")
        return self.ledger.once(name, release)

    def update(
        self, request: Message, reply: Message, shares: Callable[[], Mapping[str, Tensor]], people: Sequence[float]
    ) -> Message:
        """A round's weights, with its losses if the policy sends checks."""
        reply = reply if self.consents("checks") else replace(reply, body=reply.body | {"losses": {}})
        if self.secure:
            return self.secure.update(request, reply, shares(), people)
        require_people(people, self.smallest_count)
        return reply

    def plain(self, kind: str, given: bool | None = None) -> Message:
        """A reply that says nothing about the rows."""
        body = {} if given is None else {"given": given}
        return Message(kind, body | (self.secure.terms_of_offer if self.secure and kind in (OFFER, CONSENT) else {}))

    def _admit_question(self, request: Message, statistic: Statistic, sites: Sites) -> None:
        """A statistic must be about the question that came with it, and that about others than earlier ones were."""
        if query := heard(request.body.get("launched")):
            inquiry = Inquiry(request_of(sites.agreement, query.without_files))
        else:
            inquiry = INQUIRY.validate_python(request.body.get("inquiry") or {})
        if not (query or request.body.get("inquiry")) or not inquiry.covers(
            subject := statistic.subject(), self.settings.dataset.negative_controls or ()
        ):
            raise PolicyError(f"the {statistic.name} that it was asked for is no part of the question")
        if subject.brings_rows:
            self._admit_mechanisms(subject, sites.agreement.graph)
        if not self.noisy and (key := repr((subject.treatments, subject.selections))) not in self._remembered:
            self._require_far(*self._identity(sites), self._selected(subject, sites), "question")
            self._remembered.add(key)

    def _admit_mechanisms(self, subject: Subject, graph: ADMG) -> None:
        """A mechanism's values at rows of the asker's choice say as much as its weights."""
        treated = {*map(graph.node_of, subject.treatments)}
        nodes = graph.descendants(treated) - treated
        nodes &= graph.ancestors(map(graph.node_of, subject.outcomes)) if subject.outcomes else nodes
        read = behind(self.settings.dataset, [column for node in nodes for column in graph.columns(node)])
        self.policy.admit((), read, self.noisy)

    def _selected(self, subject: Subject, sites: Sites) -> dict[str, np.ndarray]:
        """Sums are split by arm, so each arm that has enough people is a selection too."""
        rows, variables, (_, people) = sites.trained.rows, sites.trained.dcm.variables, self._identity(sites)
        chosen = [meeting(rows, variables, each)[0, 0].numpy() > 0 for each in subject.selections]
        sets = {memory.ROWS: chosen}
        for name in (each for each in subject.treatments if variables[each].levels == 2):
            for level, label in enumerate(sites.agreement.schema[name].levels):
                arms = (each & (rows[name][0, 0] == level).numpy() for each in chosen)
                sets[f"{name_key(name)} = {label}"] = [each for each in arms if people[each].are_enough]
        return {topic: np.stack(each) for topic, each in sets.items() if each}

    def _identity(self, sites: Sites) -> tuple[np.ndarray, People]:
        persons, marks = sites.trained.identity[0].numpy()
        return marks, People(persons, self.smallest_count)

    def _require_far(self, marks: np.ndarray, people: People, sets: Mapping[str, np.ndarray], what: str) -> None:
        if not self.memory.admit(marks, people, sets):
            log.info("The site remembers what it released in %s. Deleting that file forgets it all.", self.memory.path)
            raise PolicyError(
                f"the people whom this {what} rests on differ from those of earlier ones by fewer than "
                f"{self.smallest_count} (`smallest_count`), in all or within an arm or a column, so subtracting them "
                "would show those few. Ask about the same people as before, or about people who differ more"
            )
