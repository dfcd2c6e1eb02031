"""What leaves a site while the scores of a wide column are learned."""

import numpy as np
import pytest
import torch

import fedcm_lightning as fedcm
from fedcm_lightning.federation.batched import Batched
from fedcm_lightning.federation.sites import Sites
from fedcm_lightning.federation.wide_sums import Neighbours
from fedcm_lightning.gate.statistic import NOISE, Blurred
from fedcm_lightning.tables.types.scores import AXES, FOLDS, Dictionary, as_array, as_text
from tests.deployment.conftest import Consortium
from tests.queries.wide_studies import GRAPH, assert_right, confounded, diagnoses, fit

pytestmark = pytest.mark.filterwarnings("ignore::fedcm_lightning.FedcmWarning")


@pytest.fixture
def asked(monkeypatch):
    """Each total that is asked for, with its federation."""
    found, total = [], Batched.total
    monkeypatch.setattr(Batched, "total", lambda self, each: found.append((self, each)) or total(self, each))
    return found


def dictionary_of(cells):
    table = confounded([*cells], np.arange(len(cells)) % 7.0)
    data = fedcm.SitesDataModule({"a": table[::2], "b": table[1::2]}, GRAPH, overrides=["dataset.types={x:vector}"])
    found = Dictionary(**data.prepared.sites.agreement.schema["x for y"].dictionary)
    return as_array(found.moments, 2, found.width), as_array(found.loadings, found.width, AXES)


def test_no_moment_and_no_axis_is_one_persons():
    random = np.random.default_rng(0)
    cells = random.normal(size=(900, 6)) @ random.normal(size=(6, 200)) + 0.1 * random.normal(size=(900, 200))
    cells[:12], cells[:, -2:] = 2 * random.normal(size=(12, 200)), 0
    cells[20, -1], cells[20:26, -2], cells[30, 0] = 173.25, 1, 1e6  # one person's; three at each site; and an outlier
    (means, spreads), loadings = dictionary_of(cells)
    odd = (cells[:12] - means) / spreads
    within = np.square(odd @ loadings @ np.linalg.pinv(loadings)).sum(1) / np.square(odd).sum(1)
    assert means[-1] == 0 and np.linalg.matrix_rank(loadings) >= 6 and within.max() < 0.3
    assert means[-2] == pytest.approx(6 / 900) and abs(means[0]) < 1


def test_rare_codes_are_counted_by_pairs_of_different_people(asked):
    table = diagnoses(300).assign(person=np.arange(300) // 2)
    table["x"] = table.x[table.person].to_numpy()
    fit(table, "codes", GRAPH, "federation.rounds=1", "dataset.cluster=person")
    sites, statistic = next((own.local, each) for own, each in asked if each.name == "rare_codes")
    named, pairs = {"", *statistic.dictionary.codes.split(";")}, 0
    for site in sites.names:
        own, people = statistic.cells(sites, site)
        rows = [(person, {*cell.split(";")} - named) for person, cell in zip(people.numbers, own.x, strict=True)]
        pairs += sum(len(codes & others) for one, codes in rows for other, others in rows if one != other)
    assert pairs and statistic(sites)["pairs"].value.tolist() == [pairs, pairs]


def test_across_machines_no_rare_code_leaves_and_no_column_is_gathered_past_the_policy(tmp_path):
    table = diagnoses(1200).assign(e1=np.arange(1200) % 7, e2=np.arange(1200) % 5, esecret="Ann")
    table.loc[:2, "x"] += ";RAREMARK"
    columns = ["x", "t", "y", "v", "e1", "e2"]
    sites = Consortium(
        tmp_path, {"north": table[:600], "south": table[600:]}, secure=True, answers=True, columns=columns
    )
    transcript = sites.record()
    sites.launch(
        f"{GRAPH}\nv -> y",
        "dataset.types={x:codes,v:{type:vector,columns:'e*'}}",
        "federation.rounds=10",
        "federation.tuning_rounds=0",
    )
    assert_right(sites.finished().effect("t", "y"), 0.45)
    sent = b"".join(message.to_bytes() for own in transcript.values() for pair in own for message in pair)
    assert b"D13" in sent and b"RAREMARK" not in sent


def test_no_exact_sum_of_a_wide_column_depends_on_the_outcome(asked):
    table = diagnoses(600)
    fit(table, "codes", GRAPH, "federation.rounds=1")
    wide = {each.name: (own.local, each) for own, each in asked if isinstance(each, Neighbours)}
    assert len(wide) == 5
    for sites, statistic in wide.values():
        if hasattr(statistic, "weights"):  # as a changed coordinator could choose them
            size = (Dictionary(codes=statistic.dictionary.codes).size + 2) * 2 * statistic.learners * FOLDS
            statistic = statistic.model_copy(update=dict.fromkeys(("weights", "directions"), as_text(np.ones(size))))
        other = Sites({site: own.assign(y=-own.y) for site, own in sites.tables.items()}, sites.settings)
        before, after = statistic(sites), statistic(other)
        assert all(isinstance(each, Blurred) or each.value.equal(after[name].value) for name, each in before.items())


def test_the_blur_survives_subtracting_two_replies_and_averaging_many(asked):
    table = diagnoses(600)
    fit(table, "codes", GRAPH, "federation.rounds=1")
    own, statistic = next(each for each in asked if each[1].name == "wide_gradients")
    scores = []
    for number in range(20):  # the same sums, beside a code that nobody has
        other = statistic.model_copy(update={"dictionary": Dictionary(codes=f"{statistic.dictionary.codes};Z{number}")})
        reply = own.total(other)
        scores.append((reply["by_fold"] - other(own.local)["by_fold"].value) / reply["by_fold" + NOISE].sqrt())
    assert scores[0].std() == pytest.approx(1, abs=0.1)
    assert (scores[0] - scores[1]).std() > 0.9 and torch.stack(scores).mean(0).std() > 0.6


def test_a_site_loads_only_the_encoders_that_its_policy_names(tmp_path):
    table = diagnoses(100)
    sites = Consortium(tmp_path, {"north": table[:50], "south": table[50:]})
    with pytest.raises(fedcm.FedcmError, match="encoders"):
        sites.launch(GRAPH, "dataset.types={x:text}")
