"""Starting FLARE's server and clients, with the settings that keep shipped code out and logs in."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from socket import AF_UNIX, socket

from fedcm_lightning.config.classes import in_kit
from fedcm_lightning.errors import DeploymentError

ADMIN = "launcher@fedcm.invalid"
ORGANISATION = "consortium"
PROJECT = "fedcm"
SERVER = "coordinator"
RESTRICTED = "fedcm_lightning.deployment.flare.restricted"
RELAY = "fedcm_lightning.deployment.flare.relay.Relay"
SITE_RELAY = "fedcm_lightning.deployment.flare.relay.SiteRelay"
SOCKET_VARIABLE = "FEDCM_SITE_SOCKET"

_ROOT = Path(__file__).parents[3]
_OWN_WORKSPACE = "client"
_CREDENTIALS = {"ssl_private_key": "client.key", "ssl_cert": "client.crt", "ssl_root_cert": "rootCA.pem"}
_NO_RIGHTS = {"format_version": "1.0", "permissions": {"project_admin": "none"}}
_RESOURCE_MANAGER = "nvflare.app_common.resource_managers.list_resource_manager.ListResourceManager"
_CLIENT_RESOURCES = {
    "format_version": 2,
    "class_allow_list": [SITE_RELAY],
    "class_list_enforcement_mode": "enforce",
    "allow_log_streaming": False,
    "components": [
        {"id": "resource_manager", "path": _RESOURCE_MANAGER, "args": {"resources": {}, "expiration_period": 300}},
        {"id": "process_launcher", "path": f"{RESTRICTED}.JobLauncher", "args": {}},
    ],
}
_CLIENT_LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"dated": {"format": "%(asctime)s - %(name)s - %(levelname)s - %(message)s"}},
    "handlers": {"console": {"class": "logging.StreamHandler", "formatter": "dated"}},
    "loggers": {"root": {"level": "INFO", "handlers": ["console"]}},
}


@contextmanager
def running(
    module: str,
    arguments: Sequence[str],
    log: Path,
    environment: Mapping[str, str] | None = None,
    folder: Path | None = None,
) -> Iterator[subprocess.Popen[bytes]]:
    """A Python module in a process that lasts no longer than the block, or than this process.

    It runs in `folder`, by default the log's. That is in a kit, so it is kept off the path, as is every other kit.
    """
    variables = {**os.environ, **(environment or {})}
    stated = [Path(each).absolute() for each in variables.get("PYTHONPATH", "").split(os.pathsep) if each]
    path = os.pathsep.join(map(str, [*(each for each in stated if not in_kit(each)), _ROOT]))
    with log.open("ab") as output:
        process = subprocess.Popen(
            [sys.executable, "-u", "-m", "fedcm_lightning.deployment.flare.supervisor", module, *arguments],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            cwd=folder or log.parent,
            env=variables | {"PYTHONPATH": path, "PYTHONSAFEPATH": "1"},  # unlike -P, it reaches FLARE's jobs
            start_new_session=True,
        )
    with process:  # leaving closes the pipe, and waits
        yield process


def server(workspace: Path) -> AbstractContextManager[subprocess.Popen[bytes]]:
    return running("nvflare.private.fed.app.server.server_train", _arguments(workspace, "server"), _log(workspace))


def client(workspace: Path, name: str, site_socket: Path) -> AbstractContextManager[subprocess.Popen[bytes]]:
    """Behind the allow-list, in the workspace that `configure_client` made."""
    own, uid = workspace / _OWN_WORKSPACE, _from_kit("the site's name", name, r"(?!server$)\w[\w-]*")
    arguments = ["nvflare.private.fed.app.client.client_train", *_arguments(own, "client"), f"uid={uid}"]
    return running(RESTRICTED, arguments, _log(workspace), {SOCKET_VARIABLE: str(site_socket)}, own)


def configure_server(workspace: Path, sites: int) -> None:
    """FLARE's defaults keep jobs in a shared temporary folder, run four at most, and retry one that can't start."""
    resources = json.loads((workspace / "local" / "resources.json.default").read_bytes())
    resources |= {"class_allow_list": [RELAY], "class_list_enforcement_mode": "enforce"}
    resources["servers"][0] |= {"heart_beat_timeout": 30, "max_num_clients": 2 * sites}
    resources["snapshot_persistor"]["args"]["storage"]["args"]["root_dir"] = str(workspace / "snapshots")
    arguments = {each["id"]: each.setdefault("args", {}) for each in resources["components"]}
    arguments["job_manager"]["uri_root"] = str(workspace / "jobs")
    arguments["job_scheduler"] |= {"max_jobs": 10 * sites, "max_schedule_count": 1, "min_schedule_interval": 1}
    write_json(workspace / "local" / "resources.json", resources)


def configure_client(workspace: Path) -> None:
    """Make the client a workspace of the site's own, taking from the kit only the credentials and the address.

    The coordinator made the kit, and FLARE would import the modules, and build the classes, that a workspace names.
    """
    issued, own = workspace / "startup", workspace / _OWN_WORKSPACE
    if links := [each for each in (workspace, *workspace.iterdir(), *issued.iterdir()) if each.is_symlink()]:
        raise DeploymentError(f"{links[0]} is a link, which could lead out of the kit. Put the real thing there.")
    target = json.loads((issued / "fed_client.json").read_bytes())["servers"][0]["service"]["target"]
    service = {"target": _from_kit("the coordinator's address", target, r"\w[\w.-]*:\d+"), "scheme": "http"}
    startup = {
        "format_version": 2,
        "servers": [{"name": PROJECT, "service": service, "identity": SERVER}],
        "client": _CREDENTIALS | {"connection_security": "mtls"},
        "require_signed_jobs": False,  # the only app that FLARE is handed is the site's own
    }
    if own.exists():
        shutil.rmtree(own)
    write_json(own / "startup" / "fed_client.json", startup)
    for name in _CREDENTIALS.values():
        (own / "startup" / name).symlink_to((issued / name).resolve())
    write_json(own / "local" / "resources.json", _CLIENT_RESOURCES)
    write_json(own / "local" / "authorization.json", _NO_RIGHTS)
    write_json(own / "local" / "log_config.json", _CLIENT_LOGGING)


class LocalSocket:
    """A Unix socket in a folder that only this user can enter."""

    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="fedcm-")
        self.path = Path(self._folder.name) / "socket"
        self._socket = socket(AF_UNIX)
        self._socket.bind(str(self.path))
        self._socket.listen()

    def accept(self, seconds: float) -> Connection | None:
        self._socket.settimeout(seconds)
        try:
            return Connection(self._socket.accept()[0].detach())
        except TimeoutError:
            return None

    def close(self) -> None:
        self._socket.close()
        self._folder.cleanup()


def _arguments(workspace: Path, role: str) -> list[str]:
    settings = ["secure_train=true", f"org={ORGANISATION}", "config_folder=config"]
    return ["-m", str(workspace), "-s", f"fed_{role}.json", "--set", *settings]


def _log(workspace: Path) -> Path:
    return workspace / "console.txt"


def _from_kit(what: str, value: str, pattern: str) -> str:
    """FLARE splits such a value into a job's command line, and fills braces in it from the environment."""
    if not re.fullmatch(pattern, value):
        raise DeploymentError(f"The kit gives {value!r} as {what}, which fedcm-provision never does. Get a new kit.")
    return value


def as_json(content: object) -> str:
    return json.dumps(content, indent=1)


def write_json(path: Path, content: object) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(as_json(content), encoding="utf-8")
