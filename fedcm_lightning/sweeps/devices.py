"""One running job for each GPU."""

import getpass
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from filelock import FileLock, Timeout

POLL_SECONDS = 0.5


@contextmanager
def free_gpu(wanted: int | None, say: Callable[[str], None]) -> Iterator[int]:
    """Wait for a GPU that none of this user's jobs holds, or for the `wanted` one, and hold it.

    A lock ends with its process. It goes by the GPU's identity, since under a scheduler each job's is number 0.
    """
    folder = Path(tempfile.gettempdir()) / f"fedcm-gpus-{getpass.getuser()}"
    locks = {
        device: FileLock(folder / f"{torch.cuda.get_device_properties(device).uuid}.lock")
        for device in range(torch.cuda.device_count())
        if wanted in (None, device)
    }
    if not locks:  # training says what is wrong
        yield wanted or 0
        return
    if (device := _first_free(locks)) is None:
        say("Waiting for a free GPU.")
    while device is None:
        time.sleep(POLL_SECONDS)
        device = _first_free(locks)
    try:
        yield device
    finally:
        torch.cuda.empty_cache()  # this process may go on to another GPU
        locks[device].release()


def _first_free(locks: dict[int, FileLock]) -> int | None:
    for device, lock in locks.items():
        with suppress(Timeout):
            lock.acquire(timeout=0)
            return device
    return None
