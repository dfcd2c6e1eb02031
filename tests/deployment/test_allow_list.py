"""What a real site does with the requests of a modified coordinator."""

import io
import json
import struct
import uuid
import zipfile
from collections import Counter
from contextlib import closing

import pytest

pytest.importorskip("nvflare", reason="the flare extra isn't installed")

import msgpack
from nvflare.apis.shareable import Shareable
from nvflare.fuel.f3.cellnet.defs import MessageHeaderKey as Header
from nvflare.fuel.f3.message import Message
from nvflare.fuel.utils import fobs
from nvflare.fuel.utils.fobs.datum import Datum
from nvflare.private.fed.utils.fed_utils import fobs_initialize

from benchmarks.consortium import PORT, Network, NoNamespaceError, until
from fedcm_lightning.deployment.flare import payloads, processes
from fedcm_lightning.deployment.flare.jobs import CLIENT_CONFIG, CLIENT_CONFIG_FILE
from fedcm_lightning.deployment.flare.refusals import RefusedError
from fedcm_lightning.errors import DeploymentError
from tests.deployment.probing import FROM_THE_JOB, GRAPH, OURS, SITE, Deployment

AUTHORISATION = {"require_authz": "true", "admin_command": "submit_job", "_userRole": "project_admin"}


def app(files):
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as zipped:
        for name, content in files.items():
            zipped.writestr(name, content if isinstance(content, str) else processes.as_json(content))
    return archive.getvalue()


def with_executor(**changes):
    (executor,) = CLIENT_CONFIG["executors"]
    return CLIENT_CONFIG | {"executors": [executor | {"executor": executor["executor"] | changes}]}


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    try:
        network = Network(tmp_path_factory.mktemp("allow_list"))
    except NoNamespaceError as error:
        pytest.skip(f"no network namespace can be made here: {error}")
    fobs_initialize()
    with closing(processes.LocalSocket()) as listener, network:
        yield Deployment(network, listener)


def test_an_honest_job_meets_no_refusal(deployment):
    assert deployment.refusals_at_start == []


def test_every_request_that_flare_registers_is_refused_but_ours(deployment):
    registered = deployment.events("registered")
    assert ("client", ("admin", "admin", "sys.shell")) in registered
    assert ("job", ("request", "_net_manager", "process_info")) in registered
    assert ("job", ("stream", "aux_communication", "__do_task__")) in registered
    probes = {each for each in registered if each[1] not in OURS and each[1][0] != "admin"}
    probes |= {("client", request) for _, request in registered if request not in OURS and request[0] == "admin"}
    probes |= {("client", request) for request in FROM_THE_JOB}

    wording = {"admin": "the admin request {2!r}", "request": "the request {3}", "stream": "the stream {3}"}
    lines = [wording[each[0]].format(*each, each[1:]) + " is not in allow_list" for _, each in probes]
    before = len(deployment.refusals())
    for process, request in sorted(probes):
        for headers in ({}, AUTHORISATION):
            deployment.probe(process, request, headers)
    until(lambda: deployment.served_beyond_ours() or len(deployment.refusals()) >= before + 2 * len(probes), 30)
    assert deployment.served_beyond_ours() == set()
    assert Counter(deployment.refusals()[before:]) == Counter(lines * 2)
    assert not deployment.marker.exists()


@pytest.mark.parametrize(
    ("process", "request_"),
    [("client", ("admin", "admin", "later"))]
    + [(process, (way, "later", "later")) for process in ("client", "job") for way in ("request", "stream")]
    + [("job", ("stream", "aux_communication", "later")), ("job", ("request", "client_command", "later"))],
)
def test_a_handler_that_a_later_flare_adds_is_refused(deployment, process, request_):
    assert (process, request_) in deployment.events("registered")
    before = len(deployment.refusals())
    deployment.probe(process, request_, {})
    until(lambda: deployment.served_beyond_ours() or deployment.refusals()[before:], 30)
    assert deployment.served_beyond_ours() == set()
    assert "'later'" in deployment.refusals()[before]


@pytest.mark.parametrize("headers", [{}, AUTHORISATION])
@pytest.mark.parametrize(
    ("files", "reason"),
    [
        ({"custom/sitecustomize.py": ""}, "BYOC not permitted"),
        ({"config/comm_config.json": {}}, "BYOC not permitted"),
        ({"../../local/job_resources.json": {}}, "BYOC not permitted"),
        ({CLIENT_CONFIG_FILE: with_executor(path="nvflare.app_common.np.np_trainer.NPTrainer")}, "the configuration"),
        ({CLIENT_CONFIG_FILE: with_executor(args={"socket": "elsewhere"})}, "the configuration"),
        ({CLIENT_CONFIG_FILE: CLIENT_CONFIG | {"components": []}}, "the configuration"),
        ({CLIENT_CONFIG_FILE: processes.as_json(CLIENT_CONFIG) + "{}"}, "the configuration"),
    ],
)
def test_an_app_other_than_the_relay_is_refused(deployment, files, reason, headers):
    job, sent = str(uuid.uuid4()), app({CLIENT_CONFIG_FILE: CLIENT_CONFIG} | files)
    assert reason in deployment.ask("train.deploy", sent, job_id=job, job_meta={"job_id": job}, **headers)
    assert reason in deployment.refusals()[-1]
    assert not (deployment.workspace / job).exists()


@pytest.mark.parametrize("job", ["local", "startup", "../outside", "a --set b", None])
@pytest.mark.parametrize("topic", ["train.deploy", "train.start_job"])
def test_a_job_id_names_no_other_folder(deployment, topic, job):
    headers = {"job_id": job, "job_meta": {"job_id": job}, "_resource_reserve_token": str(uuid.uuid4())}
    answer = deployment.ask(topic, app({CLIENT_CONFIG_FILE: CLIENT_CONFIG}), **headers)
    assert answer == f"the job_id {job!r} is not in allow_list"
    assert (deployment.workspace / "local" / "resources.json").exists()


def test_nothing_in_a_jobs_meta_reaches_the_site(deployment):
    job = str(uuid.uuid4())
    meta = {"job_id": job, "byoc": True, "launcher_spec": {"default": {"process": {"python_path": "other"}}}}
    sent = app({CLIENT_CONFIG_FILE: CLIENT_CONFIG, ".__nvfl_sig.json": "anything"})
    assert deployment.ask("train.deploy", sent, job_id=job, job_meta=meta, app_name="other").startswith("deployed")
    written = {each.name: each.read_text() for each in (deployment.workspace / job).rglob("*") if each.is_file()}
    assert written.keys() == {"meta.json", "fl_app.txt", "config_fed_client.json"}
    assert written["fl_app.txt"] == "site_relay"
    # Starting a job writes the meta again, and the running one was started with all of FLARE's usual meta.
    for each in (job, deployment.job):
        stored = json.loads((deployment.workspace / each / "meta.json").read_text())
        assert stored == {"job_id": each, "job_clients": [{"name": SITE}]}


def test_a_header_cannot_make_the_site_connect_elsewhere(deployment):
    deployment.forge({Header.ORIGIN: "server.other", Header.CONN_URL: f"tcp://localhost:{PORT}"})
    until(lambda: ("client", ("admin", "admin", "train.abort")) in deployment.events("served"), 30)
    assert deployment.events("dialled") == set()


@pytest.mark.parametrize(("process", "status", "port"), [("client", 302, PORT + 10), ("job", 307, PORT + 11)])
def test_a_redirect_cannot_make_the_site_connect_elsewhere(deployment, process, status, port):
    before, reached = len(deployment.refusals()), deployment.folder / f"reached {port}"
    deployment.call("redirect", peer=deployment.cells[process], status=status, port=port)
    until(lambda: reached.exists() or deployment.refusals()[before:], 30)
    until(lambda: deployment.answers(process), 30)  # it dials the coordinator again
    assert not reached.exists()
    assert deployment.refusals()[before] == f"the redirect to 'http://127.0.0.1:{port}/' is not in allow_list"


def test_another_sites_request_is_refused(deployment):
    deployment.forge({Header.ORIGIN: "site-2"})
    until(lambda: "the sender 'site-2' is not in allow_list" in deployment.refusals(), 30)


def test_a_payload_cannot_name_a_file_to_send_back(deployment):
    """FLARE returns a request's cookies with the reply, and its encoder reads the file of a `Datum`."""
    (secret := deployment.folder / "secret").write_text("a row of the table")
    kind = {"__fobs_type__": "nvflare.fuel.utils.fobs.datum.DatumType", "__fobs_data__": "FILE"}
    fields = vars(Datum.file_datum(str(secret))) | {"datum_type": kind}
    ping = Shareable()
    ping.set_peer_props({"sender": "test"})
    ping.add_cookie("echo", "a plain cookie")
    ping.add_cookie("file", {"__fobs_type__": "nvflare.fuel.utils.fobs.datum.Datum", "__fobs_data__": {"data": fields}})
    request = {"channel": "aux_communication", "topic": "fedcm.ping", "request": Message({}, ping)}
    reply = deployment.call("send_request", target=deployment.cells["job"], **request)
    assert fobs.loads(reply).get_cookie_jar() == {"echo": "a plain cookie", "file": None}
    assert "the type 'nvflare.fuel.utils.fobs.datum.Datum' is not in allow_list" in deployment.refusals()


def test_a_study_finishes_on_a_kit_whose_planted_code_never_runs(deployment):
    (deployment.folder / "graph.txt").write_text(GRAPH)
    before = deployment.refusals()
    study = ["deployment.kit=kits/coordinator", "graph.path=graph.txt", "output_dir=study", "objective=likelihood"]
    brief = ["federation.tuning_rounds=0", "federation.rounds=2", "intervals.replicas=0", "latents.steps=10"]
    brief += ["privacy.secure_aggregation=false"]  # it has one site
    code, output = deployment.network.run("fedcm_lightning.cli.launch", *study, *brief)
    assert code == 0, output
    assert json.loads((deployment.folder / "study" / "result.json").read_text())["finished"] == ["north"]
    assert deployment.refusals() == before
    assert deployment.served_beyond_ours() == set()
    assert not (deployment.folder / "marker of the kit").exists()


def test_neither_client_nor_job_has_its_workspace_on_the_path(deployment):
    paths = deployment.events("path")
    assert {process for process, _ in paths} == {"client", "job"}
    assert not [path for _, path in paths if {"", str(deployment.workspace)} & set(path)]


@pytest.mark.parametrize("entry", [None, ".", "", "{}/north", "{}/north/flare"])
def test_a_process_that_runs_in_a_kit_imports_nothing_from_it(tmp_path, monkeypatch, entry):
    (workspace := tmp_path / "north" / "flare").mkdir(parents=True)
    (workspace.parent / "kit.json").touch()
    for folder in (workspace, workspace.parent):
        for module in ("sitecustomize", "psutil", "optional"):
            (folder / f"{module}.py").write_text(f"print('planted {module}')")
    (tmp_path / "own").mkdir()
    (tmp_path / "own" / "harmless.py").write_text(
        "import importlib.util, os, sys\nsys.path.append(os.getcwd())\nprint(importlib.util.find_spec('optional'))"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "own") + ("" if entry is None else ":" + entry.format(tmp_path)))
    with processes.running("harmless", [], workspace / "console.txt") as process:
        process.wait(30)
    assert (workspace / "console.txt").read_text() == "None\n"


def test_a_large_value_is_decoded():
    fobs_initialize()
    sent = Shareable({"message": bytes(range(256)) * 50_000})
    assert payloads.loads(fobs.dumps(sent, buffer_list=True)) == sent


def test_a_payload_cannot_hold_a_file_to_write():
    body, file = msgpack.packb({}), uuid.uuid4().bytes + b"content"
    with pytest.raises(RefusedError, match="the payload section 103"):
        payloads.loads(struct.pack(">BBQ", 100, 0, len(body)) + body + struct.pack(">BBQ", 103, 0, len(file)) + file)


def test_a_kit_cannot_add_arguments_or_point_outside_itself(tmp_path):
    processes.write_json(
        tmp_path / "startup" / "fed_client.json", {"servers": [{"service": {"target": "{HOME}.invalid:1"}}]}
    )
    with pytest.raises(DeploymentError, match="as the coordinator's address"):
        processes.configure_client(tmp_path)
    for name in ("site-1 config_folder=elsewhere", "server"):
        with pytest.raises(DeploymentError, match="as the site's name"):
            processes.client(tmp_path, name, tmp_path / "socket")
    (tmp_path / "console.txt").symlink_to(tmp_path.with_name("elsewhere"))
    with pytest.raises(DeploymentError, match=r"console\.txt is a link"):
        processes.configure_client(tmp_path)
