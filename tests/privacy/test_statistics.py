"""Every statistic, held to the people and the bound that it declares. The truth is found by taking people out.

A new statistic fails here until one of `STUDIES` asks for it.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import fedcm_lightning as fedcm
import fedcm_lightning.deployment.site
from fedcm_lightning.federation.sites import Sites
from fedcm_lightning.gate import small_counts
from fedcm_lightning.gate.gate import Gate
from fedcm_lightning.gate.statistic import STATISTICS, Blurred, Counts, CrossProducts, Described, Sum, Tally
from fedcm_lightning.tables.columns import PERSON
from fedcm_lightning.tables.protocol import REMOVED
from fedcm_lightning.training.images import stage_name

pytestmark = pytest.mark.filterwarnings("ignore::fedcm_lightning.FedcmWarning")

FEWEST, PEOPLE, VISITS = 5, 14, 6
GRAPH = "C = W, G\nC -> T -> Y\nC -> Y"
ASKED = ["query.treatment=T", "query.outcome=Y"]
TYPES = "dataset.types={W:{type:bounded,low:-3,high:3},G:[a,b,c],T:[0,1],Y:{type:bounded,low:-4,high:8}}"


def table(seed, people, visits):
    """One person has the label "c" at the first site, where it is no rarer than that by rows."""
    random, person = np.random.default_rng(seed), np.repeat(np.arange(people), visits)
    w, t = random.normal(size=len(person)).clip(-3, 3), person % 2
    g = np.where(person == 2, "c", random.choice([*"ab"] if seed == 0 else [*"abc"], len(person)))
    y = t + w * (1 + (g == "a")) + random.normal(size=len(person))
    columns = {"id": person + 1000 * seed, "W": w, "G": g, "T": t, "Y": y.clip(-4, 8)}
    return pd.DataFrame(columns | {"days": random.exponential(9, len(w)).round(1) + 1, "died": (y > 0) * 1})


def tables(visits=VISITS, others=60):
    return {"first": table(0, PEOPLE, visits), "second": table(1, others, visits), "third": table(2, others, visits)}


def effects(fit, folder):
    run = fit(tables(), GRAPH, "dataset.cluster=id", "holdout=0.1", f"output_dir={folder}", *ASKED)
    run.effect("T", "Y", given={"G": "a"})
    run.effect_modifiers("T", "Y")
    run.individual_effects("T", "Y", (rows := tables()["second"][:9])[["W", "G"]])
    run.counterfactual(rows[["W", "G", "T", "Y"]], {"T": 1})


def survival(fit, folder):
    types = "dataset.types={death:{type:survival,time:days,event:died}}"
    run = fit(tables(), "W -> T -> death\nW -> death", "dataset.person=id", types)
    fedcm.manuscript(run, run.effect("T", "death", at=5))


def periods(fit, folder):
    long = {site: each.assign(visit=each.index % VISITS, T=1 * (each.days > 7)) for site, each in tables().items()}
    settings = ["dataset.unit=id", "dataset.time=visit", "dataset.where='W > -5'"]
    run = fit(long, "W -> T -> Y\nW -> Y\nT[past] -> T", *settings)
    fedcm.manuscript(run, run.effect("T", "Y", at=2))


def chain(fit, folder):
    fit(tables(), "W -> T -> Y", "dataset.person=id")


def controls(fit, folder):
    fit(tables(), "W -> T -> Y\nW -> Y", "dataset.person=id", "dataset.negative_controls=[died,days]").effect("T", "Y")


def gaps(fit, folder):
    gapped = {site: each.assign(W=each.W.mask(each.id % 2 == each.index % 2)) for site, each in tables().items()}
    fit(gapped, "W -> T -> Y\nW -> Y", "dataset.person=id").effect("T", "Y")


def wide(fit, folder):
    def widened(each):
        return each.assign(V=[*np.c_[each.W, each.W**2, each.days]], C=each.G + ";" + (each.id % 2).astype(str))

    types = "dataset.types={V:vector,C:codes}"
    fit({site: widened(each) for site, each in tables().items()}, "V -> T -> Y\nC -> Y", "dataset.person=id", types)


def latents(fit, folder):
    binary = {site: each.assign(W=each.W > 0) for site, each in tables().items()}
    run = fit(binary, "G -> W -> T -> died\nG <-> T\nG <-> died", "dataset.person=id")
    run.effect("T", "died")


def doses(fit, folder):
    run = fit(tables(), "G -> W -> Y\nG -> Y", "dataset.person=id", "intervals.folds=0")
    run.effect("W", "Y", values=(0, 1))
    run.effect("W", "Y", values=(0, 1), population=tables()["second"][["G"]])


def pictures(fit, folder):
    random, drawn = np.random.default_rng(0), tables(others=20)
    for shade in (0, 1):
        for index in range(20):
            pixels = random.normal(60 + 120 * shade, 20, (8, 8)).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(folder / f"{shade}_{index}.png")
    for each in drawn.values():
        each["I"] = [str(folder / f"{shade}_{random.integers(20)}.png") for shade in each["T"]]
    rounds = [f"images.{part}.rounds=1" for part in ("encoder", "generator", "styles")]
    fit(drawn, "T -> I -> died", "dataset.types={I:image}", "dataset.person=id", "images.kinds=3", *rounds)


def discovery(fit, folder):
    numbers = {site: each[["id", "W", "Y"]] for site, each in tables().items()}
    fit(numbers, "discovered", "dataset.person=id", "graph.columns=[W,Y]").effect("W", "Y", values=(0, 1))


def budget(fit, folder):
    fit(tables(1, 900), GRAPH.replace("C = W, G", "G -> W\nW -> T\nW -> Y").replace("C", "G"), TYPES, *PRIVATE, *ASKED)


def private_discovery(fit, folder):
    numbers = {site: each[["W", "Y"]] for site, each in tables(1, 900).items()}
    fit(
        numbers,
        "discovered",
        "dataset.types={W:{type:bounded,low:-3,high:3},Y:{type:bounded,low:-4,high:8}}",
        "graph.columns=[W,Y]",
        *PRIVATE,
    )


PRIVATE = ["privacy.epsilon=8", "privacy.delta=1e-5"]
STUDIES = [
    effects,
    survival,
    periods,
    chain,
    controls,
    gaps,
    wide,
    latents,
    doses,
    pictures,
    discovery,
    budget,
    private_discovery,
]


class Open(Gate):
    def admit_training(self, people):
        """Or no site could be made of two people."""


@dataclass
class Moment:
    """A study at the point where it asked for some statistics, with any choice of the first site's people."""

    sites: Sites
    tables: dict | None
    decisions: list
    made: dict = field(default_factory=dict)

    @cached_property
    def persons(self):
        if self.tables is None:
            return self.sites.trained.identity[0, 0, : self.sites.trained.rows.counts[0]].numpy()
        first = self.tables["first"]
        return pd.factorize(first[PERSON])[0] if PERSON in first else np.arange(len(first))

    def of(self, people, pools):
        if (key := (*people, pools)) not in self.made:
            gate = Open(FEWEST, pools, self.sites.gate.noisy, 0, 0)
            self.made[key] = (self._finished if self.tables is None else self._unfinished)(people, gate)
        return self.made[key]

    def _finished(self, people, gate):
        trained, kept = self.sites.trained.site("first"), np.flatnonzero(np.isin(self.persons, people))
        own = {key: each[..., kept] for key, each in trained.own[0].items() if key != REMOVED}
        own[REMOVED] = torch.tensor([[[0.0, len(people)]] * 2])
        sites = Sites.of(replace(trained, own=[own]), gate)
        if self.sites.held_out:  # the same people stand in for those who were held out
            kept = np.isin(self.sites.people_at["first"].numbers, people)
            sites.held_out = {"first": self.sites.tables["first"][kept]}
            sites.people_held_out = {"first": self.sites.people_at["first"][kept]}
        return sites

    def _unfinished(self, people, gate):
        """Its networks are as they started, so that only the rows differ."""
        settings = self.sites.settings.model_copy(update={"holdout": 0.0})
        sites = Sites(
            {"first": self.tables["first"][np.isin(self.persons, people)].reset_index(drop=True)}, settings, gate
        )
        for decision in self.decisions[:1]:
            sites.follow(decision)
            sites.stage(
                stage_name(sites.agreement, "I", "encoder") if sites.images else "proxies" if gate.noisy else "tuning"
            )
        return sites


@pytest.fixture(scope="module")
def asked(quick, tmp_path_factory):
    """By name, each study's first such statistic, with its moment."""
    found, moments, start, follow, entries = {}, {}, Sites.__init__, Sites.follow, Gate.entries

    def starting(self, tables, *more):
        start(self, tables, *more)
        self.given, self.decisions = tables, []

    def following(self, decision):
        self.decisions.append(decision)
        follow(self, decision)

    def noting(self, statistic, sites):
        # A moment replays the agreement alone, and a study with pictures tunes after they have their kinds.
        if sites.names[0] == "first" and not (statistic.name == "held_out" and sites.images):
            finished = hasattr(sites, "trained")
            key = study, finished, bool(sites.decisions), bool(sites.held_out), self.noisy
            moment = moments.setdefault(key, Moment(sites, None if finished else sites.given, [*sites.decisions]))
            found.setdefault(statistic.name, {}).setdefault(study, (statistic, moment))
        return entries(self, statistic, sites)

    def fit(sites, graph, *overrides):
        return fedcm.fit(sites, graph, overrides=[*quick, "objective=likelihood", *overrides])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Sites, "__init__", starting)
        patch.setattr(Sites, "follow", following)
        patch.setattr(Gate, "entries", noting)
        for study in STUDIES:
            study(fit, tmp_path_factory.mktemp(study.__name__))
    return found


def computed(statistic, sites):
    with torch.no_grad():
        return dict(statistic(sites))


def told(statistic, sites):
    entries = computed(statistic, sites) if sites.gate.noisy else sites.gate.entries(statistic, sites)
    released = sites.gate.alone(entries, sites)
    tallies = {name: sites.gate.told(each) for name, each in entries.items() if isinstance(each, Tally)}
    return {name: each.tolist() for name, each in released.sums.items()}, released.described, tallies


def faults(statistic, moment, pools):
    everyone = np.unique(moment.persons)
    sites = moment.of(everyone, pools)
    whole = computed(statistic, sites)
    others = [computed(statistic, moment.of(np.delete(everyone, at), pools)) for at in range(len(everyone))]
    for name, entry in whole.items():
        if isinstance(entry, Tally):
            for label, people in entry.by_site[0].items():
                if sum(each[name].by_site[0].get(label) != people for each in others) < people:
                    yield f"{name} counts too many people with {label}"
        elif isinstance(entry, CrossProducts):
            yield from [f"{name} has small cells, and isn't sealed"] * (not statistic.sealed)
        elif isinstance(entry, Blurred):
            yield from (f"{name} {each}" for each in blur_faults(entry, [each[name] for each in others]))
        elif not isinstance(entry, Described):
            found = sum_faults(entry, [each[name] for each in others], sites.gate, statistic.name == "crude_sums")
            yield from (f"{name} {each}" for each in found)
    if not sites.gate.noisy and not pools:
        first, second = (told(statistic, moment.of(two, pools)) for two in (everyone[:2], everyone[2:4]))
        if first != second:
            yield "tells two people from two others"


def blur_faults(entry, others):
    """What a person typically does to the cells that they move is within the noise of a cell."""
    moves = torch.stack([(each.value - entry.value).abs() for each in others]) / (entry.steps[0] * FEWEST**0.5)
    if (moves > 1e-6).any() and (typical := float(moves[moves > 1e-6].median())) > 1:
        yield f"moves by {typical:.3g} times its blur"


def sum_faults(entry, others, gate, rates=False):
    """The two sums of a crude rate rest on those at risk together. The threat model says what that leaves open."""
    value, moves = entry.value.double(), torch.stack([each.value.double() - entry.value for each in others])
    if (longest := float(moves.flatten(1).norm(dim=1).max())) > entry.bound + 1e-6:
        yield f"moves by {longest:.3g}, beyond its bound"
    if gate.noisy:
        if entry.bound == np.inf:
            yield "has no bound"
        return
    moved = moves.abs() > 1e-7 * value.abs() + 1e-12
    movers = (moved.any(-1, keepdim=True).expand_as(moved) if rates else moved).sum(0)
    if isinstance(entry, Counts):
        if (entry.people > movers)[movers > 0].any():
            yield "counts more people than it has"
    elif (few := (small_counts.alone(entry, FEWEST) != 0) & (movers > 0) & (movers < FEWEST)).any():
        yield f"leaves with {movers[few].min()} people behind it, at {few.nonzero()[0].tolist()}"


@pytest.mark.parametrize("name", [name for name, each in STATISTICS.items() if each.__module__.startswith("fedcm")])
def test_a_statistic_keeps_to_the_people_and_the_bound_that_it_declares(asked, name):
    """A line is read site by site under secure aggregation too."""
    if name not in asked:
        pytest.fail("none of STUDIES asks for it")
    for study, (statistic, moment) in asked[name].items():
        for pools in {False, statistic.leaves_as == "line"}:
            assert not [*faults(statistic, moment, pools)], f"in {study.__name__}"
        if statistic.consent == "answers":
            assert statistic.subject() is not None


class Overstated(STATISTICS["rows_meeting"]):
    def __call__(self, sites):
        rows = sites.trained.rows
        return {"one": Sum((rows["Y"] * (rows["G"] == 2))[:, 0].sum(-1), sites.people())}


class ByRows(STATISTICS["rows_meeting"]):
    def __call__(self, sites):
        return {"all": Sum(sites.trained.rows["Y"][:, 0].sum(-1), sites.trained.rows.counts)}


class Unbounded(STATISTICS["rows_meeting"]):
    def __call__(self, sites):
        return {"all": Sum(sites.trained.rows["Y"][:, 0].sum(-1), sites.people(), bound=1.0)}


@pytest.mark.parametrize(("kind", "fault"), [(Overstated, "1 people"), (ByRows, "two people"), (Unbounded, "bound")])
def test_a_false_declaration_is_found(asked, kind, fault):
    _, moment = asked["rows_meeting"][effects]
    assert fault in next(faults(kind(given=()), moment, pools=False))
