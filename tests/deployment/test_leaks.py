"""Ways in which a coordinator could learn about one person. Most use plain studies, in which it reads the most."""

import json
import shutil
import sys
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
import torch

from fedcm_lightning.config.composing import compose_config
from fedcm_lightning.deployment.messages import AGREE, DECRYPT, REFUSED, ROUND, Message
from fedcm_lightning.errors import ConfigError, FedcmError, PolicyError
from fedcm_lightning.privacy.encryption import add, load_ciphertexts
from fedcm_lightning.report.review import Review
from tests.deployment.conftest import QUICK, Consortium

pytestmark = pytest.mark.filterwarnings("ignore::fedcm_lightning.FedcmWarning")

GRAPH = "age -> T -> Y\nage -> Y"
BRIEF = ["federation.tuning_rounds=0", "federation.rounds=1"]
ASKED = ["query.treatment=T", "query.outcome=Y"]
BUDGET = {"epsilon": 1, "delta": 1e-5}
PRIVATE = ["privacy.epsilon=1", "dataset.types={T:binary}", "check_only=true"]
SURVIVAL = "dataset.types={D:{type:survival,time:days,event:%s}}"


def table(rows=200, seed=0):
    """One person is 65."""
    random = np.random.default_rng(seed)
    age, t = random.choice([*range(40, 65), *range(66, 90)], rows), random.integers(2, size=rows)
    age[7] = 65
    columns = {"name": [f"Patient{each:03}" for each in range(rows)], "age": age, "T": t}
    columns |= {"Y": (t + age / 50 + random.normal(size=rows)).round(6), "days": random.integers(1, 300, rows)}
    return pd.DataFrame(columns | {"cause": random.choice(["censored", "heart"], rows)})


@pytest.fixture
def fresh(tmp_path_factory):
    return lambda tables, **policy: Consortium(tmp_path_factory.mktemp("sites"), tables, **policy).select_as_simulated()


def replies(sites, graph, *overrides, site="north"):
    """To one launch, whether or not it succeeds."""
    transcript = sites.record()
    with suppress(FedcmError):
        sites.launch(graph, *overrides, "overwrite=true")
    return [reply for _, reply in transcript[site]]


def left(sites):
    """All that the sites sent, with what lies inside their encrypted messages, and all that the coordinator wrote."""
    with sites.one_at_a_time:  # after one site's refusal, another may still be writing its reply
        files = [
            each for pattern in ("*/sent.jsonl", "*/sent/*", "study/**/*.*") for each in sites.folder.glob(pattern)
        ]
        assert files
        return b"".join(each.read_bytes() for each in files) + " ".join(sites.said).encode()


@pytest.mark.parametrize("secure", [False, True])
@pytest.mark.parametrize("cluster", ["dataset.cluster=name", "dataset.cluster=null"])
def test_names_dont_leave_as_causes_of_death(consortium, cluster, secure):
    sites = consortium({"north": table(), "south": table(seed=1)}, secure=secure)
    replies(sites, "T -> D", SURVIVAL % "cause", "check_only=true")
    replies(sites, "T -> D", SURVIVAL % "name", cluster, *BRIEF)
    assert b"Patient" not in left(sites)


def test_a_cause_of_death_that_one_person_has_stays_at_its_site(consortium):
    rows = table()
    rows.loc[7, "cause"] = "Kuru"
    sites = consortium({"north": rows}, answers=True)
    sites.launch("T -> D", SURVIVAL % "cause", *BRIEF, "report=true")
    assert b"heart" in left(sites) and b"Kuru" not in left(sites)


@pytest.mark.parametrize("secure", [False, True])
def test_raising_the_holdout_gives_no_row_by_subtracting_means(consortium, secure):
    tables, totals = {"north": table(200), "south": table(70, 1)}, []
    sites = consortium(tables, secure=secure)
    for held in range(40, 47):
        for reply in replies(sites, "Y", "check_only=true", f"holdout={(held + 0.5) / 200}"):
            if "summary" in reply.body:
                totals.append((each := reply.body["summary"])["rows"] * each["columns"]["Y"]["mean"])
            elif reply.kind == AGREE and "agreed" in reply.body:
                agreed = reply.body["agreed"]["agreed"]
                totals.append(sum(each["rows"] for each in agreed["sites"].values()) * agreed["columns"][0]["mean"])
    gaps = np.array([abs(first - second) for first, second in combinations(totals, 2)])
    assert gaps.any() and np.abs(gaps[:, None] - tables["north"]["Y"].abs().to_numpy()).min() > 1e-7


def test_an_update_never_rests_on_one_row(fresh):
    sites = fresh({"north": (rows := table(120))})
    transcript = sites.record()
    sites.launch("T -> Y", *BRIEF, "federation.batch_size=1", "federation.local_steps=1")
    last = next(index for index, (request, _) in enumerate(transcript["north"]) if request.kind == ROUND)

    def update(changed):
        again = fresh({"north": rows.assign(Y=rows["Y"] - 3 * changed * (rows["Y"] - rows["Y"].mean()))})
        return [again.call("north", request.to_bytes()) for request, _ in transcript["north"][: last + 1]][-1]

    assert (honest := update(0)) == transcript["north"][last][1].to_bytes()
    assert all(update(rows.index % 5 == fifth) != honest for fifth in range(5))


def test_no_two_batches_differ_by_a_few_rows(fresh):
    """Nor do they where a batch is one row short of the table, or a row larger than another study's."""
    sites, seen = fresh({"north": table(121)}), []
    for size in (60, 61, 119, 120):
        sites.launch("T -> Y", *BRIEF, f"federation.batch_size={size}", "overwrite=true")
        proxies = sites.sites["north"]._current.sites.proxies
        values, loader = proxies.rows.parts[0]["Y"].flatten(), proxies._loaders[0]
        for batches in loader.batches(0, 6):
            (batch,) = (each for stack, each in zip(loader.stacks, batches, strict=True) if not stack.signature.cells)
            seen.append({*batch.codes[0, 0, 0][batch.weights[0, 0] > 0].tolist()})
        assert set().union(*seen[-6:]) == {*values.tolist()}
    assert min(map(len, seen)) >= 30 and all(len(a ^ b) >= 30 or a == b for a, b in combinations(seen, 2))


@pytest.mark.parametrize("secure", [False, True])
@pytest.mark.parametrize(
    "overrides",
    [
        ["intervals.folds=100"],
        ["dataset.cluster=hiv"],
        ["dataset.cluster=hiv", "intervals.folds=0"],
        ["intervals.replicas=400"],
    ],
    ids=["folds", "a rare cluster", "its replicas", "replicas"],
)
def test_no_copy_of_a_proxy_differs_from_another_by_a_few_people(consortium, overrides, secure):
    tables = {"north": table(100).assign(hiv=np.arange(100) == 7), "south": table(40, 1).assign(hiv=False)}
    sites = consortium(tables, secure=secure, dataset={"path": "table.csv", "person": "name"})
    transcript = sites.record()
    with pytest.raises(PolicyError, match="would set fewer than 5 people apart"):
        sites.launch("T -> Y", *BRIEF, *overrides)
    assert not any(each.tensors for _, each in transcript["north"] if each.kind == (DECRYPT if secure else ROUND))


def test_weights_cannot_make_a_sum_one_persons(consortium):
    sites = consortium({"north": table().assign(load=np.where(np.arange(200) == 7, 1e7, 40))})
    with pytest.raises(PolicyError, match="carry most of the weights"):
        sites.launch(GRAPH, "dataset.weights=load", "check_only=true")


def test_the_memory_knows_a_column_however_it_is_spelt(consortium):
    sites = consortium({"north": table().assign(bmi=[4321.5, *np.linspace(18, 40, 199)])})
    sites.launch("bmi", "check_only=true")  # the wild value is left out, unless the type is declared
    with pytest.raises(PolicyError, match="differ from those of earlier ones"):
        sites.launch("BMI", "check_only=true", "dataset.types={BMI:continuous}", "overwrite=true")


def test_a_later_sum_doesnt_give_the_value_that_a_summary_left_out(fresh):
    rows = pd.DataFrame({"dose": [-1.37, *np.linspace(1, 9, 199) ** 1.1]})
    sent = replies(fresh({"north": rows}), "dose", "check_only=true")
    (dose,) = (each.body["summary"]["columns"]["dose"] for each in sent if each.kind == "summary")
    assert dose["mean"] == pytest.approx(rows["dose"].mean(), abs=rows["dose"].std() / 4)
    for kept in (199 * dose["mean"], np.dot(dose["means"], dose["sizes"])):
        assert abs(rows["dose"].sum() - kept + 1.37) > 1


def test_quantile_groups_hold_no_single_case_and_no_value_that_was_left_out(fresh):
    def summary(hiv, odd):
        rows = pd.DataFrame({"hiv": [hiv] + [0] * 199, "dose": [odd, *np.linspace(1, 9, 199)]})
        sent = replies(fresh({"north": rows}), "hiv -> dose", "check_only=true", "dataset.types={hiv:continuous}")
        (found,) = (each.body["summary"]["columns"] for each in sent if each.kind == "summary")
        return found

    first, second = summary(1, -7.0), summary(2, -3.0)
    assert first == second and not any(first["hiv"]["means"]) and first["dose"]["means"]


def test_two_survival_types_dont_tell_whether_a_record_is_there(fresh):
    def kinds(number):
        sites = fresh({"north": table().assign(record=np.arange(200) + 1000)}, budget=BUDGET)
        each = "{type:survival,time:days,event:record,causes:[%d],until:300}"
        types = f"dataset.types={{A:{each % 5},B:{each % number}}}"
        config = sites.config("A\nB", "privacy.epsilon=1", types)

        def declaring(request):
            """The launcher may see the fault itself, so the types are put into a request that it accepted."""
            message = Message.from_bytes(request)
            message.body["task"] |= {"columns": ["A", "B"], "shared": ["A", "B"]}
            message.body["task"]["dataset"]["types"] = config["dataset"]["types"]
            answers.append(sites.call("north", message.to_bytes()))
            return answers[-1]

        sites.transports["north"], answers = declaring, []
        with suppress(FedcmError):
            sites.launch("T", *PRIVATE)
        return [Message.from_bytes(each).kind for each in answers]

    assert kinds(1100) == kinds(3100) != []


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    sites = Consortium(tmp_path_factory.mktemp("finished"), {"north": table()}, answers=True)
    sites.launch(GRAPH)
    return sites


def test_a_question_that_differs_from_an_earlier_one_by_one_person_is_refused(finished):
    assert finished.finished().effect("T", "Y", given={"age": {"min": 65}}).estimate
    finished.restart("north")
    with pytest.raises(PolicyError, match="differ from those of earlier ones by fewer than 5"):
        finished.finished().effect("T", "Y", given={"age": {"min": 66}})
    with pytest.raises(PolicyError, match="differ from those of earlier ones"):  # all, less these, less the first
        finished.finished().effect("T", "Y", given={"age": {"max": 65}})
    assert finished.finished().effect("T", "Y", given={"age": {"min": 65}}).estimate


def test_so_are_two_rules_of_one_question_that_do(finished):
    rules = [{"if": {"age": {"min": age}}, "then": 1, "else": 0} for age in (52, 53)]
    assert 0 < (table()["age"] == 52).sum() < 5
    with pytest.raises(PolicyError, match="differ from those of earlier ones"):
        finished.finished().effect("T", "Y", values=rules)


def test_so_is_one_that_differs_by_one_person_within_an_arm(consortium):
    rows = table().assign(group=np.minimum(np.arange(200) // 10, 5))
    rows.loc[:9, "T"] = [1, *[0] * 9]
    sites = consortium({"north": rows}, answers=True)
    sites.launch("group -> T -> Y\ngroup -> Y", *BRIEF, *ASKED)
    with pytest.raises(PolicyError, match="differ from those of earlier ones"):
        sites.finished().effect("T", "Y", given={"group": {"min": 1}})
    assert sites.finished().effect("T", "Y", given={"group": {"min": 3}}).estimate


def test_an_approved_question_covers_no_other_column_as_its_arms(finished):
    transcript = finished.record()
    Review.of(run := finished.finished(), run.effect("T", "Y"))
    request = next(each for each, _ in transcript["north"] if each.kind == "cohort")
    body = deepcopy(request.body)
    body["inquiry"]["do"], body["arguments"]["settings"] = {"age": 0.0}, [{"age": 0.0}, {"age": 0.1}]
    assert Message.from_bytes(finished.call("north", replace(request, body=body).to_bytes())).kind == REFUSED


def test_a_mechanism_that_a_site_doesnt_share_is_not_read_at_the_askers_rows(consortium):
    sites, rows = consortium({"north": table()}, answers=True, share=["T"]), table()[:5][["age", "T", "Y"]]
    sites.launch(GRAPH, *BRIEF, "federation.share=[T]", *ASKED)
    run = sites.finished()
    for ask in (lambda: run.individual_effects("T", "Y", rows), lambda: run.counterfactual(rows, {"T": 1})):
        with pytest.raises(PolicyError, match=r'doesn.t share the mechanism of "Y"'):
            ask()
    sites.set_policy("north", answers=True, share=["T", "Y"])
    assert len(run.individual_effects("T", "Y", rows)) == 5


def test_a_count_of_rows_cannot_probe_one_persons_outcome(finished):
    transcript = finished.record()
    finished.finished().effect("T", "Y", given={"age": {"min": 75}})
    request = next(each for each, _ in transcript["north"] if each.kind == "rows_meeting")
    (condition,), schema = request.body["arguments"]["given"], finished.run("north")._agreement.schema

    def among_those_of(low, high, above):
        ranges = {"age": (low, high), "Y": (above, 99)}
        given = [
            condition | {"column": name, "low": schema[name].encode_value(low), "high": schema[name].encode_value(high)}
            for name, (low, high) in ranges.items()
        ]
        forged = replace(request, body=request.body | {"arguments": request.body["arguments"] | {"given": given}})
        return finished.call("north", forged.to_bytes())

    own = table()["Y"][7]
    for low, high in ((65, 65), (65, 100)):
        assert among_those_of(low, high, own - 1e-3) == among_those_of(low, high, own + 1e-3)


def test_a_patient_with_five_visits_is_one_person(consortium):
    def visits(seed):
        rows = table(500, seed).assign(name=np.arange(500) // 5 + 100 * seed, ward=np.arange(500) // 5 % 2)
        return rows.replace({"ward": {0: "east", 1: "west"}})

    tables = {"north": visits(0), "south": visits(1)}
    tables["north"].loc[:4, "ward"] = "Isolation"
    sites = consortium(tables, answers=True).select_as_simulated()
    transcript = sites.record()
    sites.launch(f"{GRAPH}\nward -> Y", "dataset.cluster=name", *ASKED, "report=true")
    assert b"west" in left(sites) and b"Isolation" not in left(sites)

    # With as many numbers about the outcome as it has patients, a reply could hold each one's sum.
    about = [reply for request, reply in transcript["north"] if "weights" in request.body.get("arguments", ())]
    assert (
        about
        and max(
            int(torch.atleast_1d(each).count_nonzero(-1).max()) for reply in about for each in reply.tensors.values()
        )
        < 100 / 2
    )


def test_a_declared_limit_doesnt_find_the_largest_value(fresh):
    def kinds(high):
        types = f"dataset.types={{age:{{type:bounded,low:0,high:{high}}}}}"
        return [each.kind for each in replies(fresh({"north": rows}), "age", types, "check_only=true")]

    (rows := table()).loc[7, "age"] = 97
    assert kinds(96) == kinds(97) and "summary" in kinds(97)


@pytest.mark.parametrize("key", ["rows", "population"])
def test_a_site_opens_no_file_that_a_launch_names(consortium, tmp_path, key):
    table().to_csv(path := tmp_path / "elsewhere.csv", index=False)
    sites, at_site, opened = consortium({"north": table()}, answers=True), [], []

    def watched(request):
        at_site.append(True)
        try:
            return sites.call("north", request)
        finally:
            at_site.clear()

    sys.addaudithook(lambda event, given: at_site and event == "open" and opened.append(str(given[0])))
    sites.transports["north"] = watched
    with suppress(FedcmError):
        sites.launch(GRAPH, *BRIEF, *ASKED, f"query.{key}={path}")
    assert "close" in {each["kind"] for each in sites.sent("north")}
    assert opened and str(path) not in opened


def test_only_one_sum_of_a_round_is_ever_decrypted(consortium):
    sites = consortium({site: table(60, seed) for seed, site in enumerate(("north", "south", "west"))}, secure=True)
    transcript = sites.record()
    sites.launch("T -> Y", *BRIEF)
    updates = [next(reply for _, reply in each if reply.kind == ROUND) for each in transcript.values()]
    for site in sites.tables:
        sites.restart(site)
        for pair in combinations(updates, 2):
            total = add([load_ciphertexts([*each.tensors.values()]) for each in pair])
            body = {"task": sites.result["task"], "receipts": [each.body["receipt"] for each in pair]}
            reply = sites.call(site, Message(DECRYPT, body, dict(enumerate(total))).to_bytes())
            assert "this round" in Message.from_bytes(reply).body.get("reason", "")


def test_a_kit_cannot_plant_a_negative_charge(consortium):
    sites = consortium({"north": table()}, budget=BUDGET)
    (planted := sites.folder / "north" / "releases" / "planted").mkdir(parents=True)
    (planted / "spent.json").write_text(json.dumps({"epsilon": -99, "delta": 0}))
    with pytest.raises(PolicyError, match="has epsilon 1 left"):
        sites.launch("T", *PRIVATE, "privacy.epsilon=100")
    with pytest.raises(ConfigError, match="no charge that a site made"):
        sites.restart("north")


def test_a_renewed_kit_doesnt_renew_the_budget(consortium):
    sites = consortium({"north": table()}, budget=BUDGET)
    sites.launch("T", *PRIVATE)
    shutil.rmtree(sites.folder / "north")
    (sites.folder / "north").mkdir()
    sites.set_table("north", table())
    sites.set_policy("north", budget=BUDGET)
    sites.restart("north")
    with pytest.raises(PolicyError, match="has epsilon 0 left"):
        sites.launch("T", *PRIVATE, folder="second")
    assert sites.sent("north")[-1]["kind"] == REFUSED


def test_a_sites_own_tracker_gets_no_cell_and_stands_in_its_log(consortium):
    rows = table().assign(ward=["eAsT", *np.repeat(["east", "west"], [100, 99])])
    sites = consortium({"north": rows})
    quiet = "logger.settings={x_disable_stats:true,x_disable_meta:true,x_disable_machine_info:true}"
    sites.sites["north"].config = deepcopy(
        compose_config([*QUICK, "report=true", "logger=wandb", "logger.offline=true", quiet])
    )
    sites.launch(f"{GRAPH}\nward -> Y", *BRIEF)
    files = [each for each in (sites.folder / "north" / "runs").glob("*/wandb/**/*") if each.is_file()]
    tracked = b"".join(each.read_bytes() for each in files)
    assert b"generator_loss" in tracked and b"eAsT" not in tracked
    assert "eAsT" in " ".join(sites.run("north").warnings)
    assert "loggers" in {each["kind"] for each in sites.sent("north")}
