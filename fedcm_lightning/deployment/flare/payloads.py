"""Decoding what reaches a site as plain data.

FLARE's own decoder, FOBS, builds any of some fifty types. One of them names a file, which FLARE reads when it is
echoed in a reply, and a payload's sections can be files to write.
"""

import struct
from collections.abc import Iterator
from functools import partial
from typing import Any
from uuid import UUID

import msgpack
from nvflare.apis.fl_context import FLContext
from nvflare.apis.shareable import Shareable
from nvflare.fuel.utils.fobs.fobs import FOBS_DATA, FOBS_TYPE
from nvflare.fuel.utils.fobs.lobs import DATUM_ID_LEN, MARKER_DATUM_BLOB, MARKER_MAIN
from nvflare.private.admin_defs import Message

from fedcm_lightning.deployment.flare.refusals import RefusedError, note

_SECTION = struct.Struct(">BBQ")  # what it holds, a handler's number, its size


def loads(data: bytes | list[bytes], fobs_ctx: object = None) -> Any:
    """In the place of `fobs.loads`. An object of a type that no study sends is noted, and arrives as None."""
    bodies, blobs = [], {}
    for marker, content in _sections(memoryview(b"".join(data) if isinstance(data, list) else data)):
        if marker == MARKER_MAIN:
            bodies.append(content)
        elif marker == MARKER_DATUM_BLOB:  # a value of 10 MB or more travels after the body
            blobs[str(UUID(bytes=bytes(content[:DATUM_ID_LEN])))] = bytes(content[DATUM_ID_LEN:])
        else:
            raise RefusedError.unlisted("the payload section", marker)
    (body,) = bodies
    return msgpack.unpackb(body, strict_map_key=False, object_hook=partial(_build, blobs))


def _sections(data: memoryview) -> Iterator[tuple[int, memoryview]]:
    while data:
        marker, _, size = _SECTION.unpack_from(data)
        yield marker, data[_SECTION.size :][:size]
        data = data[_SECTION.size + size :]


def _build(blobs: dict[str, bytes], packed: dict[Any, Any]) -> Any:
    if FOBS_TYPE not in packed:
        return packed
    match packed[FOBS_TYPE], packed.get(FOBS_DATA):
        case "nvflare.apis.shareable.Shareable", dict(items):
            shareable = Shareable()
            shareable.update(items)  # the constructor would empty the headers among them
            return shareable
        case "nvflare.apis.fl_context.FLContext", [_, dict(props)]:
            context = FLContext()
            context.props = props
            return context
        case "nvflare.private.admin_defs.Message", {"data": {"topic": topic, "body": body, "headers": dict(headers)}}:
            message = Message(topic, body)
            message.set_headers(headers)
            return message
        case "nvflare.fuel.utils.fobs.datum.DatumRef", {"data": {"datum_id": str(name)}}:
            return blobs[name]
        case "nvflare.apis.job_def.JobMetaKey", str(name):
            return name
    note(RefusedError.unlisted("the type", packed[FOBS_TYPE]))
    return None
