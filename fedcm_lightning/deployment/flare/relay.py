"""The two halves of a job. They run inside FLARE's processes and pass bytes on without reading them."""

import os
import time
from contextlib import suppress
from multiprocessing.connection import Client, Connection
from queue import Empty, SimpleQueue

from nvflare.apis.controller_spec import Task
from nvflare.apis.event_type import EventType
from nvflare.apis.executor import Executor
from nvflare.apis.fl_constant import ReturnCode
from nvflare.apis.fl_context import FLContext
from nvflare.apis.impl.controller import Controller
from nvflare.apis.shareable import Shareable, make_reply
from nvflare.apis.signal import Signal

from fedcm_lightning.deployment.flare.jobs import POLL_SECONDS, TASK
from fedcm_lightning.deployment.flare.processes import SOCKET_VARIABLE

PING = "fedcm.ping"
_PING_SECONDS = 2.0
_SILENCE_SECONDS = 15.0  # after which a site's half is taken for dead, and the launcher submits another job


class Relay(Controller):
    """At the coordinator. It ends when the launcher hangs up or the site falls silent."""

    def __init__(self, socket: str, site: str) -> None:
        super().__init__(task_check_period=POLL_SECONDS)
        self.socket, self.site = socket, site

    def start_controller(self, fl_ctx: FLContext) -> None:
        pass

    def stop_controller(self, fl_ctx: FLContext) -> None:
        pass

    def control_flow(self, abort_signal: Signal, fl_ctx: FLContext) -> None:
        with suppress(EOFError, OSError), Client(self.socket) as launcher:
            while not abort_signal.triggered:
                if launcher.poll(_PING_SECONDS):
                    launcher.send_bytes(self._exchange(launcher, abort_signal, fl_ctx))

    def _exchange(self, launcher: Connection, abort_signal: Signal, fl_ctx: FLContext) -> bytes:
        results: SimpleQueue[Shareable] = SimpleQueue()
        task = Task(
            TASK,
            Shareable({TASK: launcher.recv_bytes()}),
            result_received_cb=lambda client_task, fl_ctx: results.put(client_task.result),
        )
        self.broadcast(task, fl_ctx, [self.site])
        heard = time.monotonic()
        while time.monotonic() - heard < _SILENCE_SECONDS and not (abort_signal.triggered or launcher.poll()):
            with suppress(Empty):
                if isinstance(reply := results.get(timeout=_PING_SECONDS).get(TASK), bytes):
                    return reply
                break
            if self._answers_ping(fl_ctx):
                heard = time.monotonic()
        raise EOFError

    def _answers_ping(self, fl_ctx: FLContext) -> bool:
        replies = fl_ctx.get_engine().send_aux_request(
            [self.site], PING, Shareable(), _PING_SECONDS, fl_ctx, optional=True
        )
        return any(each.get_return_code() == ReturnCode.OK for each in (replies or {}).values())


class SiteRelay(Executor):
    """At the site. It takes no arguments, so the coordinator has no say in where the bytes go."""

    def handle_event(self, event_type: str, fl_ctx: FLContext) -> None:
        if event_type == EventType.START_RUN:
            fl_ctx.get_engine().register_aux_message_handler(
                PING, lambda topic, request, fl_ctx: make_reply(ReturnCode.OK)
            )

    def execute(self, task_name: str, shareable: Shareable, fl_ctx: FLContext, abort_signal: Signal) -> Shareable:
        with suppress(EOFError, OSError), Client(os.environ[SOCKET_VARIABLE]) as site:
            site.send_bytes(shareable[TASK])
            while not abort_signal.triggered:
                if site.poll(_PING_SECONDS):
                    return Shareable({TASK: site.recv_bytes()})
        return make_reply(ReturnCode.TASK_ABORTED)
