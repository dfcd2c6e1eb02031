"""The job that carries messages to one site. As a script, `... ADMIN_FOLDER JOB_FOLDER SITE` submits one."""

import sys
import time
from pathlib import Path

from fedcm_lightning.deployment.flare.processes import ADMIN, RELAY, SITE_RELAY, write_json

TASK = "message"
POLL_SECONDS = 0.05
CLIENT_CONFIG_FILE = "config/config_fed_client.json"
CLIENT_CONFIG = {"format_version": 2, "executors": [{"tasks": [TASK], "executor": {"path": SITE_RELAY, "args": {}}}]}
_STATUS_SECONDS = 0.5


def write_job(folder: Path, site: str, socket: Path) -> None:
    """Configuration alone: the classes are those of the installed package."""
    relay = {"id": "relay", "path": RELAY, "args": {"socket": str(socket), "site": site}}
    server = {"server": {"task_request_interval": POLL_SECONDS}, "workflows": [relay]}
    meta = {"name": site, "min_clients": 1, "deploy_map": {"relay": ["server"], "site_relay": [site]}}
    write_json(folder / "meta.json", meta)
    write_json(folder / "relay" / "config" / "config_fed_server.json", {"format_version": 2} | server)
    write_json(folder / "site_relay" / CLIENT_CONFIG_FILE, CLIENT_CONFIG)


def submit(admin: str, job: str, site: str) -> str | None:
    """Wait for the site, and then for the job to run. Gives the reason if it doesn't."""
    from nvflare.fuel.flare_api.flare_api import new_secure_session

    session = new_secure_session(ADMIN, admin)
    try:
        while site not in (each.name for each in session.get_connected_client_list()):
            time.sleep(_STATUS_SECONDS)
        job_id = session.submit_job(job)
        while (meta := session.get_job_meta(job_id))["status"] in ("SUBMITTED", "DISPATCHED"):
            time.sleep(_STATUS_SECONDS)
    finally:
        session.close()
    return None if meta["status"] == "RUNNING" else f"{meta['status']}: {meta.get('job_deploy_detail')}"


if __name__ == "__main__":
    sys.exit(submit(*sys.argv[1:]))
