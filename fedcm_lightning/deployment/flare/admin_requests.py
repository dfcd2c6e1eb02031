"""The requests that run the relay job at a site.

FLARE never sees the sender's request. The site writes its own in that place, taking over only a job's or a
reservation's UUID, so no header, meta or archive from outside decides anything.
"""

from io import BytesIO
from uuid import UUID
from zipfile import ZipFile

from nvflare.lighter.tool_consts import NVFLARE_SIG_FILE, NVFLARE_SUBMITTER_CRT_FILE
from nvflare.private.admin_defs import Message
from nvflare.private.defs import RequestHeader, TrainingTopic
from nvflare.private.scheduler_constants import ShareableHeader

from fedcm_lightning.deployment.flare.jobs import CLIENT_CONFIG, CLIENT_CONFIG_FILE
from fedcm_lightning.deployment.flare.processes import as_json
from fedcm_lightning.deployment.flare.refusals import RefusedError

_SIGNATURES = {NVFLARE_SIG_FILE, NVFLARE_SUBMITTER_CRT_FILE}  # added to each folder when a job is submitted
_APP = {CLIENT_CONFIG_FILE, "config/", *(folder + name for folder in ("", "config/") for name in _SIGNATURES)}


def rebuild(request: Message, site: str) -> Message:
    """The site's own version of the coordinator's request, or a `RefusedError`."""
    own = Message(request.topic, {})
    match request.topic:
        case TrainingTopic.CHECK_RESOURCE | TrainingTopic.ABORT:
            pass
        case TrainingTopic.DEPLOY:
            own.body = _relay_app(request.body)
            own.set_header(RequestHeader.APP_NAME, "site_relay")
        case TrainingTopic.START_JOB:
            own.set_header(token := ShareableHeader.RESOURCE_RESERVE_TOKEN, _uuid(request, token))
        case other:
            raise RefusedError.unlisted("the admin request", other)
    job = _uuid(request, RequestHeader.JOB_ID)
    meta = {"job_id": job, "job_clients": [{"name": site}]}
    own.set_headers({RequestHeader.JOB_ID: job, RequestHeader.JOB_META: meta})
    return own


def _uuid(request: Message, header: str) -> str:
    """A job's id names a folder that deploying empties, and is a word in a command line."""
    value = request.get_header(header)
    try:
        return str(UUID(str(value)))
    except ValueError:
        raise RefusedError.unlisted(f"the {header}", value) from None


def _relay_app(sent: bytes) -> bytes:
    """The sender's archive is compared, and never unpacked."""
    expected = as_json(CLIENT_CONFIG).encode()
    with ZipFile(BytesIO(sent)) as app:
        if others := sorted(set(app.namelist()) - _APP):
            raise RefusedError(f"BYOC not permitted, and the app holds {others!r:.200}")
        with app.open(CLIENT_CONFIG_FILE) as file:
            if (config := file.read(len(expected) + 1)) != expected:
                raise RefusedError.unlisted("the configuration", config)
    with ZipFile(own := BytesIO(), "w") as app:
        app.writestr(CLIENT_CONFIG_FILE, expected)
    return own.getvalue()
