"""Real processes over mutual TLS. FLARE only ever starts inside `Network`, a namespace that has only loopback."""

import json
import shutil
from importlib.util import find_spec

import numpy as np
import pytest
import torch

import fedcm_lightning as fedcm
from benchmarks.consortium import PORT, Consortium, Network, NoNamespaceError, until
from fedcm_lightning.data.synthetic import LinearSCM
from fedcm_lightning.deployment.flare.jobs import write_job
from fedcm_lightning.deployment.flare.processes import SITE_RELAY
from fedcm_lightning.graph import ADMG

pytestmark = [
    pytest.mark.skipif(find_spec("nvflare") is None, reason="the flare extra isn't installed"),
    pytest.mark.filterwarnings("ignore::fedcm_lightning.FedcmWarning"),
]

GRAPH = "W -> T\nW -> Y\nT -> Y"
MODEL = LinearSCM.random(ADMG.parse(GRAPH), seed=0, binary=["T"])
QUICK = ["objective=likelihood", "federation.tuning_rounds=0", "intervals.replicas=2"]
WANDB = [
    "logger=wandb",
    "logger.offline=true",
    "logger.settings={x_disable_stats:true,x_disable_meta:true,x_disable_machine_info:true}",
]
MARKER = 3.14159265
TLS_CLIENT = f"""
import http.client, ssl, sys
context = ssl.create_default_context(cafile="kits/north/flare/startup/rootCA.pem")
context.verify_flags &= ~ssl.VERIFY_X509_STRICT
context.load_cert_chain(sys.argv[1] + "/client.crt", sys.argv[1] + "/client.key")
connection = http.client.HTTPSConnection("localhost", {PORT}, context=context)
connection.request("GET", "/")
connection.getresponse()
"""


def tables():
    made = {site: MODEL.sample(400, seed) for seed, site in enumerate(("north", "south"))}
    made["south"].loc[5, "Y"] = MARKER
    return made


def isolated(folder):
    try:
        return Network(folder)
    except NoNamespaceError as error:
        pytest.skip(f"no network namespace can be made here: {error}")


@pytest.fixture(scope="module")
def consortium(tmp_path_factory):
    with isolated(tmp_path_factory.mktemp("consortium")) as network:
        yield Consortium(network, tables(), share=["T", "Y"], keep_payloads=True)


def test_a_study_beyond_the_policy_is_refused(consortium):
    consortium.launch(GRAPH, "greedy")
    code, output = consortium.network.wait("launch")
    assert code == 1
    assert 'refuses the study: it doesn\'t share the mechanism of "W"' in output
    assert "Traceback" not in output


def test_a_job_that_carries_code_is_refused_by_the_site(consortium):
    job, evidence = consortium.network.folder / "job", consortium.network.folder / "ran"
    write_job(job, "site-1", job / "socket")
    (job / "site_relay" / "custom").mkdir()
    (job / "site_relay" / "custom" / "sitecustomize.py").write_text(f"open({str(evidence)!r}, 'w')")
    arguments = [str(consortium.kits / "coordinator" / "admin"), str(job), "site-1"]
    code, output = consortium.network.run("fedcm_lightning.deployment.flare.jobs", *arguments)
    assert code == 1
    assert "site-1: " in output
    assert "BYOC not permitted" in output
    assert not evidence.exists()


def test_a_job_that_names_another_installed_class_is_refused_by_the_site(consortium):
    write_job(job := consortium.network.folder / "borrowed", "site-1", job / "socket")
    config = job / "site_relay" / "config" / "config_fed_client.json"
    config.write_text(config.read_text().replace(SITE_RELAY, "nvflare.app_common.np.np_trainer.NPTrainer"))
    arguments = [str(consortium.kits / "coordinator" / "admin"), str(job), "site-1"]
    consortium.network.run("fedcm_lightning.deployment.flare.jobs", *arguments)
    until(lambda: "is not in allow_list" in (consortium.kits / "north" / "flare" / "console.txt").read_text(), 60)


def test_a_certificate_of_another_consortium_is_refused(consortium):
    network = consortium.network
    network.run("fedcm_lightning.cli.provision", "sites=[north]", "host=localhost", f"port={PORT}", "out=other")
    foreign = network.folder / "other"
    for name in ("policy.yaml", "table.csv"):
        shutil.copy(consortium.kits / "north" / name, foreign / "north")
    code, output = network.run("fedcm_lightning.cli.site", "kit=other/north")
    assert code == 1
    assert "aren't of one consortium" in output

    # The other way round: a client that trusts our coordinator gets an answer only with one of our certificates.
    (network.folder / "tls_client.py").write_text(TLS_CLIENT)
    assert network.run("tls_client", "kits/north/flare/startup")[0] == 0
    assert network.run("tls_client", "other/north/flare/startup")[0] == 1


def test_a_study_outlives_a_site_and_the_coordinator_and_leaks_no_marker(consortium):
    network, overrides = consortium.network, [*QUICK, "federation.share=[T,Y]", "federation.rounds=60"]
    consortium.launch(GRAPH, "study", *overrides, *WANDB)
    assert all(f"the coordinator at localhost:{PORT}" in each for each in consortium.approve())
    consortium.after_rounds("south", 3)
    network.kill("south", "coordinator")
    consortium.start("coordinator", "south")
    result = consortium.result("study")
    assert [each["sites"] for each in result["rounds"]] == [["north", "south"]] * 60
    assert len(consortium.rounds_sent("north")) <= 61  # only the round in flight may be asked for twice
    (tracked,) = (network.folder / "study" / "wandb").glob("offline-run-*/*.wandb")
    assert b"proxies/generator_loss" in tracked.read_bytes()

    run = f"run=kits/south/runs/{result['study']}"
    code, output = network.run("evaluate", run, "treatment=T", "outcome=Y", "out=effect.json")
    assert code == 0, output
    fedcm.fit(tables(), GRAPH, overrides=overrides).save(folder := network.folder / "simulated")
    shutil.rmtree(folder / "sites" / "north")
    simulated = fedcm.load(folder).effect("T", "Y", site="south")
    assert json.loads((network.folder / "effect.json").read_text())["estimate"] == pytest.approx(
        simulated.estimate, abs=0.02
    )
    markers = [str(MARKER).encode(), np.float64(MARKER).tobytes()]
    assert consortium.files_that_hold(markers, "south", "study") == []
    assert consortium.files_that_hold([b'"rows": 400'], "south", "study")  # the search does see what was sent


def test_a_rehearsed_round_is_the_simulations(tmp_path):
    (tmp_path / "sites").mkdir()
    for site, table in tables().items():
        table = table.assign(days=(9 * table.W.abs()).round() + 1, died=table.Y > 0, weight=1 + table.index % 3)
        table.to_csv(tmp_path / "sites" / f"St. {site}.csv", index=False)
    (tmp_path / "graph.txt").write_text(graph := f"{GRAPH}\nT -> D")
    overrides = [*QUICK, "federation.rounds=1", "report=false", "dataset.weights=weight"]
    overrides += ["dataset.types={D:{type:survival,time:days,event:died}}"]
    with isolated(tmp_path) as network:
        inputs = ["dataset=csv", "dataset.path=sites", "graph=file", "graph.path=graph.txt", "output_dir=run"]
        code, output = network.run("train", *inputs, *overrides, "federation.engine=flare")
    assert code == 0, output
    rehearsed, simulated = fedcm.load(tmp_path / "run"), fedcm.fit(tmp_path / "sites", graph, overrides=overrides)
    assert rehearsed.sites == simulated.sites
    torch.testing.assert_close(
        rehearsed._trained.dcm.state_dict(), simulated._trained.dcm.state_dict(), atol=1e-4, rtol=0
    )
    assert len(list((tmp_path / "run" / "sites").glob("*/sent.jsonl"))) == 2
