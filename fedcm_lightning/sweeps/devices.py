"""Sharing out the GPUs among the running jobs of sweeps."""

import getpass
import logging
import random
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import torch
from filelock import FileLock, Timeout

from fedcm_lightning.config.trainer import MOST_JOBS_PER_GPU

log = logging.getLogger(__name__)

POLL_SECONDS = 0.5


@contextmanager
def free_gpu(wanted: int | None, jobs_per_gpu: int = 1) -> Iterator[int]:
    """Wait for one of the `jobs_per_gpu` places on any GPU, or on the `wanted` one, and hold it.

    Every GPU gets a first job before any gets a second. A place is a share of the GPU's locks, so sweeps that differ in
    `jobs_per_gpu` don't crowd each other either.
    A lock ends with its process. It goes by the GPU's identity, since under a scheduler each job's is number 0.
    """
    folder = Path(tempfile.gettempdir()) / f"fedcm-gpus-{getpass.getuser()}"
    parts = MOST_JOBS_PER_GPU // jobs_per_gpu
    locks = {
        (device, place): [
            FileLock(folder / f"{torch.cuda.get_device_properties(device).uuid}-{part}.lock")
            for part in range(place * parts, (place + 1) * parts)
        ]
        for place in range(jobs_per_gpu)
        for device in range(torch.cuda.device_count())
        if wanted in (None, device)
    }
    if not locks:  # training says what is wrong
        yield wanted or 0
        return
    if (found := _first_free(locks)) is None:
        log.info("Waiting for a free GPU.")
    while found is None:
        time.sleep(POLL_SECONDS * random.SystemRandom().uniform(0.5, 1.5))  # out of step with the other waiting jobs
        found = _first_free(locks)
    device, held = found
    with held:
        try:
            yield device
        finally:
            torch.cuda.empty_cache()  # this process may go on to another GPU


def _first_free(locks: dict[tuple[int, int], list[FileLock]]) -> tuple[int, ExitStack] | None:
    for (device, _), parts in locks.items():
        with suppress(Timeout), ExitStack() as held:
            for lock in parts:
                held.enter_context(lock.acquire(timeout=0))
            return device, held.pop_all()
    return None
