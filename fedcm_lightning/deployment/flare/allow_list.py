"""The messages that a site's FLARE processes take in. Every other is refused before FLARE looks for its handler."""

from collections.abc import Callable
from typing import Any, NoReturn

import aiohttp
from nvflare.apis.fl_constant import AdminCommandNames, ReservedTopic, ServerCommandNames
from nvflare.fuel.f3.cellnet.core_cell import CoreCell
from nvflare.fuel.f3.cellnet.defs import CELLNET_PREFIX, CellChannel, CellChannelTopic, Encoding, MessageType
from nvflare.fuel.f3.cellnet.defs import MessageHeaderKey as Header
from nvflare.fuel.f3.cellnet.fqcn import FQCN
from nvflare.fuel.f3.connection import Connection
from nvflare.fuel.f3.drivers.connector_info import Mode
from nvflare.fuel.f3.message import Message
from nvflare.fuel.f3.streaming import stream_const as stream
from nvflare.fuel.utils import fobs
from nvflare.private.admin_defs import error_reply
from nvflare.private.defs import TrainingTopic

from fedcm_lightning.deployment.flare import admin_requests, payloads
from fedcm_lightning.deployment.flare.refusals import RefusedError, note
from fedcm_lightning.deployment.flare.relay import PING

_ADMIN = (CellChannel.CLIENT_MAIN, "admin")  # the request proper is in the payload
_JOB_STATUS = (CellChannel.CLIENT_MAIN, TrainingTopic.NOTIFY_JOB_STATUS)
_STREAM = (stream.STREAM_CHANNEL, stream.STREAM_DATA_TOPIC)  # it has a channel and a topic of its own
_REQUESTS = (
    (CellChannel.CLIENT_COMMAND, AdminCommandNames.ABORT),
    (CellChannel.CELLNET, CellChannelTopic.Bye),
    (stream.STREAM_CHANNEL, stream.STREAM_ACK_TOPIC),
    (stream.STREAM_CHANNEL, stream.STREAM_ERROR_TOPIC),
)
_STREAMS = (
    (CellChannel.AUX_COMMUNICATION, PING),
    (CellChannel.AUX_COMMUNICATION, ReservedTopic.END_RUN),
    # Answers to what the job asked.
    (CellChannel.RETURN_ONLY, f"{CellChannel.SERVER_COMMAND}:{ServerCommandNames.GET_TASK}"),
    (CellChannel.RETURN_ONLY, f"{CellChannel.SERVER_COMMAND}:{ServerCommandNames.SUBMIT_UPDATE}"),
    (CellChannel.RETURN_ONLY, f"{CellChannel.AUX_COMMUNICATION}:{ReservedTopic.SYNC_RUNNER}"),
    (CellChannel.RETURN_ONLY, f"{CellChannel.AUX_COMMUNICATION}:{ReservedTopic.TASK_CHECK}"),
)
# The transport's other headers are dropped. One of them is an address that FLARE would connect to.
_HEADERS = {
    *(Header.MSG_TYPE, Header.CHANNEL, Header.TOPIC, Header.PAYLOAD_ENCODING),
    *(Header.ORIGIN, Header.DESTINATION, Header.FROM_CELL, Header.TO_CELL, Header.ROUTE),
    *(Header.REQ_ID, Header.REPLY_EXPECTED, Header.OPTIONAL),
    *(Header.RETURN_CODE, Header.ERROR, Header.RETURN_REASON, Header.ORIGINAL_HEADERS),
}


def enforce() -> None:
    """For the rest of this process. Whatever any connection delivers goes through `CoreCell.process_message`."""
    deliver: Callable[..., None] = CoreCell.process_message

    def screen(cell: CoreCell, endpoint: Any, connection: Connection | None, app_id: int, message: Message) -> None:
        try:
            _admit(message, cell.get_fqcn(), connection is not None and connection.connector.mode == Mode.PASSIVE)
        except RefusedError as refusal:
            _refuse(cell, message, refusal)
        except Exception as error:
            _refuse(cell, message, RefusedError(f"a malformed message ({type(error).__name__})"))
        else:
            deliver(cell, endpoint, connection, app_id, message)

    CoreCell.process_message = screen
    fobs.loads = payloads.loads
    _refuse_redirects()


def _refuse_redirects() -> None:
    """FLARE opens its WebSocket with aiohttp, which follows a redirect to any address, with TLS or without."""
    create: Callable[..., None] = aiohttp.ClientSession.__init__

    async def refuse(session: object, context: object, redirect: aiohttp.TraceRequestRedirectParams) -> NoReturn:
        redirect.response.close()
        note(refusal := RefusedError.unlisted("the redirect to", redirect.response.headers.get("Location")))
        raise refusal

    def guarded(session: aiohttp.ClientSession, *arguments: Any, trace_configs: Any = None, **options: Any) -> None:
        guard = aiohttp.TraceConfig()
        guard.on_request_redirect.append(refuse)
        create(session, *arguments, trace_configs=[guard, *(trace_configs or ())], **options)

    aiohttp.ClientSession.__init__ = guarded  # type: ignore[method-assign, assignment, unused-ignore]


def _admit(message: Message, me: str, from_job: bool) -> None:
    """`from_job` rests on no header: a site listens only on loopback, for its own jobs."""
    headers = message.headers = {
        key: value for key, value in message.headers.items() if key in _HEADERS or not key.startswith(CELLNET_PREFIX)
    }
    site, request = FQCN.get_root(me), (headers.get(Header.CHANNEL), headers.get(Header.TOPIC))
    if FQCN.get_root(headers[Header.ORIGIN]) not in (FQCN.ROOT_SERVER, site):  # the server forwards between sites
        raise RefusedError.unlisted("the sender", headers[Header.ORIGIN])
    if headers[Header.MSG_TYPE] in (MessageType.REPLY, MessageType.RETURN):  # it reaches only a call that awaits it
        return
    if from_job and (request == _JOB_STATUS or headers[Header.DESTINATION] != me):
        return
    if request == _ADMIN:
        message.payload = fobs.dumps(admin_requests.rebuild(payloads.loads(message.payload), site))
        headers[Header.PAYLOAD_ENCODING] = Encoding.FOBS
    elif request == _STREAM:
        inner = (headers.get(stream.StreamHeaderKey.CHANNEL), headers.get(stream.StreamHeaderKey.TOPIC))
        if inner not in _STREAMS:
            raise RefusedError.unlisted("the stream", inner)
    elif request not in _REQUESTS:
        raise RefusedError.unlisted("the request", request)


def _refuse(cell: CoreCell, message: Message, refusal: RefusedError) -> None:
    note(refusal)
    if message.get_header(Header.REPLY_EXPECTED):
        reply = Message({}, error_reply(str(refusal)))
        cell.send_reply(reply, message.get_header(Header.ORIGIN), [message.get_header(Header.REQ_ID)])
