"""A kit: the folder that holds one party's certificate and key, and later its logs and runs."""

import json
import logging
import shutil
import ssl
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from socket import create_connection

from filelock import FileLock, Timeout

from fedcm_lightning.config.classes import KIT_MANIFEST
from fedcm_lightning.deployment import require_flare
from fedcm_lightning.errors import ConfigError, DeploymentError
from fedcm_lightning.storage.folder import subfolders

log = logging.getLogger(__name__)

COORDINATOR = "coordinator"
POLICY = "policy.yaml"
TEMPLATE = Path(__file__).with_name(POLICY)
_CONNECT_SECONDS = 5
_NOTICE = timedelta(days=30)  # of a certificate's end
_WRITTEN = ("runs", "sent", "sent.jsonl")  # in a site's kit


@dataclass(frozen=True)
class Kit:
    """`sites` has each site's name in FLARE, which takes few characters. A site's kit lists only that site."""

    folder: Path
    coordinates: bool
    host: str
    port: int
    sites: dict[str, str]

    @classmethod
    def open(cls, folder: str | Path, coordinates: bool) -> "Kit":
        folder = Path(folder).expanduser().resolve()
        if not (folder / KIT_MANIFEST).is_file():
            raise DeploymentError(f"{folder} is no kit: it has no {KIT_MANIFEST}. Name one that fedcm-provision made.")
        kit = cls(folder, **json.loads((folder / KIT_MANIFEST).read_bytes()))
        if kit.coordinates != coordinates:
            owner, other = ("the coordinator's", "a site's")[:: 1 if kit.coordinates else -1]
            raise DeploymentError(f"{folder} is {owner} kit, and this command needs {other}.")
        if links := [folder / name for name in _WRITTEN if (folder / name).is_symlink()]:
            raise DeploymentError(f"{links[0]} is a link, which could lead out of the kit. Put the real thing there.")
        return kit

    def warn_of_expiry(self) -> None:
        from cryptography.x509 import load_pem_x509_certificate

        files = (*self.folder.glob("*/startup/*.crt"), *self.folder.glob("*/startup/rootCA.pem"))
        ends = [load_pem_x509_certificate(each.read_bytes()).not_valid_after_utc for each in files]
        if ends and min(ends) - datetime.now(UTC) <= _NOTICE:
            log.warning(
                f"Warning: the certificates of the kit {self.folder} expire on {min(ends):%Y-%m-%d}. Have the "
                "coordinator make new kits for everyone, with fedcm-provision. A site's budget, approvals and memory "
                "carry over."
            )

    @property
    def address(self) -> str:
        """The coordinator's."""
        return f"{self.host}:{self.port}"

    @property
    def workspace(self) -> Path:
        return self.folder / "flare"

    @property
    def admin(self) -> Path:
        """In the coordinator's kit: the identity that submits jobs."""
        return self.folder / "admin"

    @contextmanager
    def used_by(self, command: str) -> Iterator[None]:
        try:
            lock = FileLock(self.folder / f".{command}.lock").acquire(timeout=0)
        except Timeout as error:
            raise DeploymentError(f"Another {command} is already running on the kit {self.folder}.") from error
        with lock:
            yield

    def reaches_coordinator(self) -> bool:
        """By a TLS handshake of our own: FLARE would retry for ever, and not say that the certificate is at fault."""
        keys = (self.admin if self.coordinates else self.workspace) / "startup"
        context = ssl.create_default_context(cafile=keys / "rootCA.pem")
        context.load_cert_chain(keys / "client.crt", keys / "client.key")
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        try:
            with create_connection((self.host, self.port), _CONNECT_SECONDS) as plain:
                context.wrap_socket(plain, server_hostname=self.host).close()
        except ssl.SSLCertVerificationError as error:
            raise DeploymentError(
                f"The coordinator at {self.address} is refused ({error.verify_message}): it and the kit "
                f"{self.folder} aren't of one consortium, or their certificates ran out. Get this party's current kit."
            ) from error
        except OSError:
            return False
        return True


def provision(sites: Sequence[str], host: str, port: int, out: Path) -> dict[str, Path]:
    """Write a kit for the coordinator and one for each site, and give their folders. The authority's key isn't kept."""
    require_flare()
    from fedcm_lightning.deployment.flare.provisioning import build_workspaces

    if not sites or len(set(sites)) < len(sites) or COORDINATOR in sites:
        raise ConfigError(f'List each site once, as in sites=[north,south], and call none of them "{COORDINATOR}".')
    if not isinstance(port, int) or not 0 < port < 2**16:
        raise ConfigError(f"port must be a whole number from 1 to 65535, not {port!r}.")
    if out.exists() and any(out.iterdir()):
        raise ConfigError(f"{out} isn't empty. Choose another folder: kits are never overwritten.")
    names = {site: f"site-{number}" for number, site in enumerate(sites, start=1)}
    folders = {party: out / name for party, name in subfolders([COORDINATOR, *sites]).items()}
    with tempfile.TemporaryDirectory() as scratch:
        server, admin, clients = build_workspaces(list(names.values()), host, port, Path(scratch))
        shutil.move(admin, _write(Kit(folders[COORDINATOR], True, host, port, names), server).admin)
        for (site, name), workspace in zip(names.items(), clients, strict=True):
            _write(Kit(folders[site], False, host, port, {site: name}), workspace)
            shutil.copyfile(TEMPLATE, folders[site] / POLICY)
    return folders


def _write(kit: Kit, workspace: Path) -> Kit:
    kit.folder.mkdir(0o700, parents=True)
    shutil.move(workspace, kit.workspace)
    manifest = {key: value for key, value in vars(kit).items() if key != "folder"}
    (kit.folder / KIT_MANIFEST).write_text(json.dumps(manifest, indent=1), encoding="utf-8")
    return kit
