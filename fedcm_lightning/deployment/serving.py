"""The two services of a consortium. Each runs until it is stopped."""

import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from multiprocessing.connection import Connection
from typing import NoReturn

from fedcm_lightning.deployment.flare import processes
from fedcm_lightning.deployment.kits import Kit
from fedcm_lightning.errors import DeploymentError

_CHECK_SECONDS = 0.5
_DAY = 86_400


def _daily_reminder(kit: Kit, say: Callable[[str], None]) -> None:
    """Of the certificates' end. A service may run for longer than they last."""
    for warning in kit.expiry_warnings():
        say(warning)
    (timer := threading.Timer(_DAY, _daily_reminder, (kit, say))).daemon = True
    timer.start()


def serve_coordinator(kit: Kit, say: Callable[[str], None]) -> NoReturn:
    with kit.used_by("fedcm-coordinator"):
        _daily_reminder(kit, say)
        processes.configure_server(kit.workspace, len(kit.sites))
        with processes.server(kit.workspace) as server:
            say(f"Coordinating {', '.join(kit.sites)} at {kit.host}:{kit.port}. Start a study with fedcm-launch.")
            server.wait()
    raise DeploymentError(f"FLARE's server stopped. Is port {kit.port} free? Its log is in {kit.workspace}.")


def serve_site(kit: Kit, answer: Callable[[bytes], bytes], say: Callable[[str], None]) -> NoReturn:
    """The site only dials out. FLARE's client is started again whenever it ends."""
    (name,) = kit.sites.values()
    with kit.used_by("fedcm-site"), closing(processes.LocalSocket()) as listener:
        _daily_reminder(kit, say)
        processes.configure_client(kit.workspace)
        while True:
            if not kit.reaches_coordinator():
                say(f"Waiting for the coordinator at {kit.host}:{kit.port}.")
                while not kit.reaches_coordinator():
                    time.sleep(_CHECK_SECONDS)
            say(f"Reached the coordinator at {kit.host}:{kit.port}. Waiting for a study.")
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
