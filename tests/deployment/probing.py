"""A real site beside a coordinator that sends whatever a test asks, inside a namespace that has only loopback."""

import json
import uuid
from multiprocessing.connection import Client

import pytest
import yaml

pytest.importorskip("nvflare", reason="the flare extra isn't installed")  # the search for doctests imports this module

from nvflare.fuel.f3.cellnet.defs import MessageHeaderKey as Header
from nvflare.fuel.f3.endpoint import Endpoint
from nvflare.fuel.f3.message import Message
from nvflare.fuel.utils import fobs
from nvflare.private.admin_defs import Message as AdminRequest

from benchmarks.consortium import PORT, until
from fedcm_lightning.data.synthetic import LinearSCM
from fedcm_lightning.deployment.flare import processes
from fedcm_lightning.deployment.flare.jobs import write_job
from fedcm_lightning.graph import ADMG

SITE = "site-1"
GRAPH = "T -> Y"
POLICY = {"columns": "all", "share": "all", "approval": "none", "secure_aggregation": False}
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

# FLARE's server, which also makes the calls on its cell that it is sent, and can redirect a site to a decoy.
COORDINATOR = """
import operator, pathlib, runpy, socket, sys, threading
from multiprocessing.connection import Listener
from aiohttp import web
from nvflare.fuel.f3.cellnet.cell import Cell
from nvflare.fuel.f3.cellnet.core_cell import CoreCell
from nvflare.fuel.f3.drivers.aio_http_driver import AioHttpDriver
from nvflare.fuel.utils import fobs

redirects, accept, folder = [], AioHttpDriver._websocket_handler, pathlib.Path.cwd()

async def accept_or_redirect(driver, request):
    if redirects and "site-1" in str(request.get_extra_info("peercert")["subject"]):
        return redirects.pop()
    return await accept(driver, request)

def lure(decoy, name):
    with decoy, decoy.accept()[0]:
        (folder / name).touch()

def redirect(cell, peer, status, port):
    decoy = socket.create_server(("127.0.0.1", port))
    threading.Thread(target=lure, args=[decoy, f"reached {port}"], daemon=True).start()
    redirects.append(web.Response(status=status, headers={"Location": f"http://127.0.0.1:{port}/"}))
    (connection,) = cell.core_cell.communicator.conn_manager.sfm_endpoints[peer].connections
    connection.conn.close()

AioHttpDriver._websocket_handler, Cell.redirect = accept_or_redirect, redirect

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
        record("path", *sys.path)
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
        (self.kit / "policy.yaml").write_text(yaml.safe_dump({"dataset": {"path": "t.csv"}} | POLICY))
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

    def answers(self, process):
        """Any answer will do, and to this request it is a refusal."""
        request = {"channel": "later", "topic": "later", "request": Message({}, None), "timeout": 1}
        return fobs.loads(self.call("core_cell.send_request", target=self.cells[process], **request)) is not None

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
