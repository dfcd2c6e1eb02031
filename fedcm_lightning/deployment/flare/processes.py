"""Starting FLARE's server and clients, with the settings that keep shipped code out and logs in."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from socket import AF_UNIX, socket
from typing import Any

ADMIN = "launcher@fedcm.invalid"
ORGANISATION = "consortium"
RELAY = "fedcm_lightning.deployment.flare.relay.Relay"
DOORWAY = "fedcm_lightning.deployment.flare.relay.Doorway"
SOCKET_VARIABLE = "FEDCM_SITE_SOCKET"

_ROOT = Path(__file__).parents[3]
_SITE_RIGHTS = {"submit_job": "any", "manage_job": "any", "view": "any"}
_NO_RIGHTS = dict.fromkeys(("byoc", "shell_commands", "operate"), "none")


@contextmanager
def running(
    module: str, arguments: Sequence[str], log: Path, environment: Mapping[str, str] | None = None
) -> Iterator[subprocess.Popen[bytes]]:
    """A Python module in a process that lasts no longer than the block, or than this process."""
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(_ROOT)]))
    with log.open("ab") as output:
        process = subprocess.Popen(
            [sys.executable, "-u", "-m", "fedcm_lightning.deployment.flare.tether", module, *arguments],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            cwd=log.parent,
            env={**os.environ, "PYTHONPATH": path, **(environment or {})},
            start_new_session=True,
        )
    with process:  # leaving closes the pipe, and waits
        yield process


def server(workspace: Path) -> AbstractContextManager[subprocess.Popen[bytes]]:
    return running("nvflare.private.fed.app.server.server_train", _arguments(workspace, "server"), _log(workspace))


def client(workspace: Path, name: str, site_socket: Path) -> AbstractContextManager[subprocess.Popen[bytes]]:
    arguments = [*_arguments(workspace, "client"), f"uid={name}"]
    module = "nvflare.private.fed.app.client.client_train"
    return running(module, arguments, _log(workspace), {SOCKET_VARIABLE: str(site_socket)})


def configure_server(workspace: Path, sites: int) -> None:
    """FLARE's defaults keep jobs in a shared temporary folder, run four at most, and retry one that can't start."""
    resources = _default_resources(workspace, RELAY)
    resources["servers"][0] |= {"heart_beat_timeout": 30, "max_num_clients": 2 * sites}
    resources["snapshot_persistor"]["args"]["storage"]["args"]["root_dir"] = str(workspace / "snapshots")
    arguments = {each["id"]: each.setdefault("args", {}) for each in resources["components"]}
    arguments["job_manager"]["uri_root"] = str(workspace / "jobs")
    arguments["job_scheduler"] |= {"max_jobs": 10 * sites, "max_schedule_count": 1, "min_schedule_interval": 1}
    write_json(workspace / "local" / "resources.json", resources)


def configure_client(workspace: Path) -> None:
    """Done by the site at each start, so it doesn't rest on the word of whoever made the kit."""
    resources = _default_resources(workspace, DOORWAY)
    resources["allow_log_streaming"] = False
    resources["components"] = [each for each in resources["components"] if each["id"] != "site_log_streamer"]
    write_json(workspace / "local" / "resources.json", resources)
    rights = {"format_version": "1.0", "permissions": {"project_admin": _SITE_RIGHTS | _NO_RIGHTS}}
    write_json(workspace / "local" / "authorization.json", rights)


class Door:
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


def _default_resources(workspace: Path, allowed: str) -> dict[str, Any]:
    default = json.loads((workspace / "local" / "resources.json.default").read_bytes())
    return default | {"class_allow_list": [allowed], "class_list_enforcement_mode": "enforce"}


def write_json(path: Path, content: object) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, indent=1), encoding="utf-8")
