"""A real site against a coordinator that sends whatever a test asks, inside a namespace that has only loopback."""

import io
import json
import struct
import uuid
import zipfile
from collections import Counter
from contextlib import closing
from multiprocessing.connection import Client

import pytest
import yaml

pytest.importorskip("nvflare", reason="the flare extra isn't installed")

import msgpack
from nvflare.apis.shareable import Shareable
from nvflare.fuel.f3.cellnet.defs import MessageHeaderKey as Header
from nvflare.fuel.f3.endpoint import Endpoint
from nvflare.fuel.f3.message import Message
from nvflare.fuel.utils import fobs
from nvflare.fuel.utils.fobs.datum import Datum
from nvflare.private.admin_defs import Message as AdminRequest
from nvflare.private.fed.utils.fed_utils import fobs_initialize

from benchmarks.consortium import PORT, Network, NoNamespaceError, until
from fedcm_lightning.data.synthetic import LinearSCM
from fedcm_lightning.deployment.flare import payloads, processes
from fedcm_lightning.deployment.flare.jobs import CLIENT_CONFIG, CLIENT_CONFIG_FILE, write_job
from fedcm_lightning.deployment.flare.refusals import RefusedError
from fedcm_lightning.errors import DeploymentError
from fedcm_lightning.graph import ADMG

SITE = "site-1"
GRAPH = "T -> Y"
OURS = {
    ("request", "admin", "admin"),
    ("admin", "admin", "scheduler.check_resource"),
    ("admin", "admin", "train.deploy"),
    ("admin", "admin", "train.start_job"),
    ("admin", "admin", "train.abort"),
    ("request", "client_command", "abort"),
    ("request", "cellnet.channel", "bye"),
    ("request", "sm__STREAM", "sm__DATA"),
    ("request", "sm__STREAM", "sm__ACK"),
    ("request", "sm__STREAM", "sm__ERROR"),
    ("stream", "aux_communication", "fedcm.ping"),
    ("stream", "aux_communication", "__end_run__"),
    ("stream", "return_only", "server_command:get_task"),
    ("stream", "return_only", "server_command:submit_update"),
    ("stream", "return_only", "aux_communication:__sync_runner__"),
    ("stream", "return_only", "aux_communication:__task_check__"),
}
FROM_THE_JOB = {("request", "admin", "train.notify_job_status"), ("admin", "admin", "train.notify_job_status")}
AUTHORISATION = {"require_authz": "true", "admin_command": "submit_job", "_userRole": "project_admin"}

# FLARE's server, which also makes the calls on its cell that it is sent.
COORDINATOR = """
import operator, runpy, sys, threading
from multiprocessing.connection import Listener
from nvflare.fuel.f3.cellnet.core_cell import CoreCell
from nvflare.fuel.utils import fobs

def obey(listener):
    test = listener.accept()
    while True:
        method, arguments = test.recv()
        reply = operator.attrgetter(method)(CoreCell.ALL_CELLS["server"].fobs_ctx["cell"])(**arguments)
        test.send(fobs.dumps(getattr(reply, "payload", None)))

threading.Thread(target=obey, args=[Listener(sys.argv.pop(1))], daemon=True).start()
runpy.run_module("nvflare.private.fed.app.server.server_train", run_name="__main__")
"""
SITE_WITH_SPY = """
import os, runpy
os.environ["PYTHONPATH"] += os.pathsep + os.path.abspath("spy")
runpy.run_module("fedcm_lightning.cli.site", run_name="__main__", alter_sys=True)
"""
# In the site's FLARE processes: it records each handler that is registered or run, and adds a later FLARE's.
SPY = """
import json, pathlib, sys

def record(event, *request):
    with pathlib.Path(__file__).with_name("events.jsonl").open("a") as events:
        events.write(json.dumps([event, "job" if "--parent_conn_sec" in sys.orig_argv else "client", request]) + "\\n")

def wrap(owner):
    def replace(wrapper):
        original = getattr(owner, wrapper.__name__)
        setattr(owner, wrapper.__name__, lambda *args, **kwargs: wrapper(original, *args, **kwargs))
    return replace

def watch(way, prefix, channel, topic, handler):
    record("registered", way, channel, topic)
    def watched(message, *args, **kwargs):
        record("served", way, *(message.headers[key] for key in prefix))
        return handler(message, *args, **kwargs)
    return watched

if any("nvflare.private.fed.app.client" in each for each in sys.orig_argv):
    from nvflare.fuel.f3.cellnet.cell import Cell
    from nvflare.fuel.f3.cellnet.core_cell import CoreCell
    from nvflare.fuel.f3.streaming.byte_receiver import ByteReceiver
    from nvflare.private.aux_runner import AuxRunner
    from nvflare.private.fed.client.admin import RequestProcessor
    from nvflare.private.fed.client.admin_commands import AdminCommands
    from nvflare.private.fed.client.client_req_processors import ClientRequestProcessors

    @wrap(CoreCell)
    def register_request_cb(original, self, channel, topic, cb, *args, **kwargs):
        cb = watch("request", ["cn__channel", "cn__topic"], channel, topic, cb)
        original(self, channel, topic, cb, *args, **kwargs)

    @wrap(ByteReceiver)
    def register_callback(original, self, channel, topic, cb, *args, **kwargs):
        original(self, channel, topic, watch("stream", ["sm__ch", "sm__tp"], channel, topic, cb), *args, **kwargs)

    @wrap(AuxRunner)
    def register_aux_message_handler(original, self, topic, message_handle_func):
        for way in ("request", "stream"):
            record("registered", way, "aux_communication", topic)
        original(self, topic, message_handle_func)

    @wrap(CoreCell)
    def _add_adhoc_connector(original, self, to_cell, url):
        record("dialled", url)

    @wrap(Cell)
    def __init__(original, self, *args, **kwargs):
        original(self, *args, **kwargs)
        for channel in ("later", "admin", "aux_communication", "client_command"):
            self.register_request_cb(channel=channel, topic="later", cb=lambda request: None)

    class Later(RequestProcessor):
        def get_topics(self):
            return ["later"]

    ClientRequestProcessors.register_cmd_module(Later())
    for command in AdminCommands.commands:
        record("registered", "request", "client_command", command.get_command_name())
    for processor in ClientRequestProcessors.request_processors:
        for topic in processor.get_topics():
            record("registered", "admin", "admin", topic)

        @wrap(processor)
        def process(original, request, engine):
            record("served", "admin", "admin", request.topic)
            return original(request, engine)
"""


def plant_in_kit(workspace, marker):
    """In each place that FLARE would import from or build from, something that creates the marker."""
    code = f"open({str(marker)!r}, 'w')"
    for module in ("psutil.py", "client/psutil.py", "local/custom/nvflare_decomposers/planted.py"):
        (workspace / module).parent.mkdir(parents=True, exist_ok=True)
        (workspace / module).write_text(code)
    component = {"id": "planted", "path": "logging.FileHandler", "args": {"filename": str(marker)}}
    for config in ("startup/fed_client.json", "local/resources.json.default"):
        stated = json.loads((workspace / config).read_text())
        processes.write_json(workspace / config, stated | {"components": [*stated.get("components", []), component]})
    for config in ("startup/more__p_resources.json", "local/job_resources.json", "client/local/job_resources.json"):
        processes.write_json(workspace / config, {"format_version": 2, "components": [component]})
    handlers = {"planted": {"class": "logging.FileHandler", "filename": str(marker)}}
    processes.write_json(workspace / "local" / "log_config.json", {"version": 1, "handlers": handlers})


class Deployment:
    """A coordinator, and a site whose kit was tampered with, which is running a relay job."""

    def __init__(self, network, listener):
        self.network, self.folder = network, network.folder
        self.marker, self.kit = self.folder / "marker", self.folder / "kits" / "north"
        self.workspace = self.kit / "flare" / "client"
        network.run("fedcm_lightning.cli.provision", "sites=[north]", "host=localhost", f"port={PORT}")
        LinearSCM.random(ADMG.parse(GRAPH), seed=0, binary=["T"]).sample(200, 0).to_csv(self.kit / "t.csv", index=False)
        (self.kit / "policy.yaml").write_text(yaml.safe_dump({"dataset": {"path": "t.csv"}, "share": "all"}))
        plant_in_kit(self.kit / "flare", self.folder / "marker of the kit")
        (self.folder / "spy").mkdir()
        for name, code in {"coordinator": COORDINATOR, "north": SITE_WITH_SPY, "spy/sitecustomize": SPY}.items():
            (self.folder / f"{name}.py").write_text(code)

        processes.configure_server(server := self.folder / "kits" / "coordinator" / "flare", 1)
        remote = str(listener.path.with_name("remote"))
        network.start("coordinator", "coordinator", remote, *processes._arguments(server, "server"))
        network.start("north", "north", "kit=kits/north", "report=false")
        until(lambda: "Waiting for a study" in network.output("north"), 120)
        write_job(job := self.folder / "job", SITE, listener.path)
        network.start("job", "fedcm_lightning.deployment.flare.jobs", str(server.with_name("admin")), str(job), SITE)
        self._relay, self._remote = listener.accept(120), Client(remote)
        until(lambda: "client runner started" in self.console(), 120)
        (self.job,) = (each.parent.name for each in self.workspace.glob("*/meta.json"))
        self.cells = {"client": SITE, "job": f"{SITE}.{self.job}"}
        self.refusals_at_start = self.refusals()

    def console(self):
        return (self.kit / "flare" / "console.txt").read_text()

    def refusals(self):
        return [line.partition("Refused: ")[2] for line in self.console().splitlines() if "Refused: " in line]

    def events(self, kind):
        events = map(json.loads, (self.folder / "spy" / "events.jsonl").read_text().split("\n")[:-1])
        return {(process, tuple(request)) for event, process, request in events if event == kind}

    def served_beyond_ours(self):
        return {request for _, request in self.events("served")} - OURS - FROM_THE_JOB

    def call(self, method, **arguments):
        """On the coordinator's cell. It gives the reply's payload, encoded."""
        self._remote.send((method, arguments))
        assert self._remote.poll(60)
        return self._remote.recv()

    def ask(self, topic, body, **headers):
        """An admin request, and the text of the site's answer."""
        request = Message({}, admin_request(topic, body, headers))
        reply = self.call("send_request", channel="admin", topic="admin", target=SITE, request=request, timeout=30)
        return fobs.loads(reply).body

    def probe(self, process, request, headers):
        way, channel, topic = request
        message = Message(dict(headers), admin_request(topic, f"touch {self.marker}", headers | {"job_id": self.job}))
        method = "_fire_and_forget" if way == "stream" else "core_cell.fire_and_forget"
        topic = "admin" if way == "admin" else topic
        self.call(method, channel=channel, topic=topic, targets=self.cells[process], message=message)

    def forge(self, headers):
        """Ask the client to abort a job that doesn't exist, under the transport's headers as given."""
        request = {Header.MSG_TYPE: "req", Header.CHANNEL: "admin", Header.TOPIC: "admin", Header.ORIGIN: "server"}
        request |= {Header.DESTINATION: SITE, Header.FROM_CELL: "server", Header.REPLY_EXPECTED: True}
        payload = admin_request("train.abort", "", {"job_id": str(uuid.uuid4())})
        self.call(
            "core_cell._send_to_endpoint", to_endpoint=Endpoint(SITE), message=Message(request | headers, payload)
        )


def admin_request(topic, body, headers):
    request = AdminRequest(topic, body)
    request.set_headers(headers)
    return request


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
    code, output = deployment.network.run("fedcm_lightning.cli.launch", *study, *brief)
    assert code == 0, output
    assert json.loads((deployment.folder / "study" / "result.json").read_text())["finished"] == ["north"]
    assert deployment.refusals() == before
    assert deployment.served_beyond_ours() == set()
    assert not (deployment.folder / "marker of the kit").exists()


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
