"""FLARE's certificates and workspaces."""

import logging
from collections.abc import Sequence
from pathlib import Path

from nvflare.lighter.constants import CtxKey
from nvflare.lighter.entity import Participant, Project
from nvflare.lighter.impl.cert import CertBuilder
from nvflare.lighter.impl.signature import SignatureBuilder
from nvflare.lighter.impl.static_file import StaticFileBuilder
from nvflare.lighter.impl.workspace import WorkspaceBuilder
from nvflare.lighter.provisioner import Provisioner

from fedcm_lightning.deployment.flare.processes import ADMIN, ORGANISATION, PROJECT, SERVER
from fedcm_lightning.errors import ConfigError, DeploymentError


def build_workspaces(clients: Sequence[str], host: str, port: int, scratch: Path) -> tuple[Path, Path, list[Path]]:
    """The workspaces of the server, of the admin and of each client, all under `scratch`."""
    try:
        server = Participant("server", SERVER, ORGANISATION, {"default_host": host, "fed_learn_port": port})
    except ValueError as error:
        raise ConfigError(f"host={host} is no host name or IP address. Give it without a scheme or a port.") from error
    admin = Participant("admin", ADMIN, ORGANISATION, {"role": "project_admin"})
    parties = [server, admin, *(Participant("client", name, ORGANISATION) for name in clients)]
    builders = [WorkspaceBuilder(), StaticFileBuilder(config_folder="config"), CertBuilder(), SignatureBuilder()]
    log = logging.getLogger("nvflare")  # not ours, on which a command would show FLARE's progress
    outcome = Provisioner(str(scratch), builders).provision(Project(PROJECT, "", parties), logger=log)
    if outcome.get(CtxKey.BUILD_ERROR):
        raise DeploymentError("FLARE couldn't make the kits, for the reason above.")
    made = Path(outcome[CtxKey.CURRENT_PROD_DIR])
    return made / SERVER, made / ADMIN, [made / name for name in clients]
