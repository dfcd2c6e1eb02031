"""The two services of a consortium. Each runs until it is stopped."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from multiprocessing.connection import Connection
from typing import NoReturn

from fedcm_lightning.deployment.flare import processes
from fedcm_lightning.deployment.kits import Kit
from fedcm_lightning.errors import DeploymentError

log = logging.getLogger(__name__)

_CHECK_SECONDS = 0.5
_DAY = 86_400


def _daily_reminder(kit: Kit) -> None:
    """Of the certificates' end. A service may run for longer than they last."""
    kit.warn_of_expiry()
    (timer := threading.Timer(_DAY, _daily_reminder, (kit,))).daemon = True
    timer.start()


def serve_coordinator(kit: Kit) -> NoReturn:
    with kit.used_by("fedcm-coordinator"):
        _daily_reminder(kit)
        processes.configure_server(kit.workspace, len(kit.sites))
        with processes.server(kit.workspace) as server:
            log.info("Coordinating %s at %s. Start a study with fedcm-launch.", ", ".join(kit.sites), kit.address)
            server.wait()
    raise DeploymentError(f"FLARE's server stopped. Is port {kit.port} free? Its log is in {kit.workspace}.")


def serve_site(kit: Kit, answer: Callable[[bytes], bytes]) -> NoReturn:
    """The site only dials out. FLARE's client is started again whenever it ends."""
    (name,) = kit.sites.values()
    with kit.used_by("fedcm-site"), closing(processes.LocalSocket()) as listener:
        _daily_reminder(kit)
        processes.configure_client(kit.workspace)
        while True:
            if not kit.reaches_coordinator():
                log.info("Waiting for the coordinator at %s.", kit.address)
                while not kit.reaches_coordinator():
                    time.sleep(_CHECK_SECONDS)
            log.info("Reached the coordinator at %s. Waiting for a study.", kit.address)
            with processes.client(kit.workspace, name, listener.path) as client:
                while client.poll() is None:
                    if connection := listener.accept(_CHECK_SECONDS):
                        _serve_one(connection, answer)


def _serve_one(connection: Connection, answer: Callable[[bytes], bytes]) -> None:
    """A job may end at any moment. The coordinator then asks again."""
    with connection:
        try:
            request = connection.recv_bytes()
        except (EOFError, OSError):
            return
        reply = answer(request)
        with suppress(OSError):
            connection.send_bytes(reply)
