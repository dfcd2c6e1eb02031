"""The launcher's end of the transport to one site."""

import time
from contextlib import closing, suppress
from multiprocessing.connection import Connection
from pathlib import Path

from fedcm_lightning.deployment.flare.jobs import write_job
from fedcm_lightning.deployment.flare.processes import LocalSocket, running

_CHECK_SECONDS = 0.2
_START_SECONDS = 30.0  # for a job that FLARE says is running to call back
_RECONNECT_SECONDS = 1.0


class FlareTransport:
    """Sends a request until it is answered, with a new job whenever the site or the coordinator has restarted."""

    def __init__(self, admin: Path, site: str) -> None:
        self.admin, self.site = admin, site
        self._connection: Connection | None = None
        self._closed = False

    def __call__(self, request: bytes) -> bytes:
        while not self._closed:
            with suppress(EOFError, OSError):
                if connection := self._connection or self._connect():
                    self._connection = connection
                    connection.send_bytes(request)
                    while not self._closed:
                        if connection.poll(_CHECK_SECONDS):
                            return connection.recv_bytes()
            self._connection = None
            time.sleep(_RECONNECT_SECONDS)
        raise EOFError(f"The transport to {self.site} was closed.")

    def close(self) -> None:
        """Dropping the connection ends the job."""
        self._closed, self._connection = True, None

    def _connect(self) -> Connection | None:
        """FLARE's admin session runs in a process of its own, because it doesn't survive the server's restart."""
        with closing(LocalSocket()) as listener:
            write_job(job := listener.path.with_name("job"), self.site, listener.path)
            arguments = [str(self.admin), str(job), self.site]
            with running("fedcm_lightning.deployment.flare.jobs", arguments, self.admin / "console.txt") as submitter:
                submitted = time.monotonic()
                while not (self._closed or submitter.poll() or time.monotonic() - submitted > _START_SECONDS):
                    if connection := listener.accept(_CHECK_SECONDS):
                        return connection
                    if submitter.returncode is None:
                        submitted = time.monotonic()
        return None
