"""Seeds. Each part of a run draws from its own stream, so that it doesn't depend on what ran before it."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch


def derive(seed: int, *names: object) -> int:
    return int.from_bytes(hashlib.sha256(repr((seed, *names)).encode()).digest()[:7], "big")


@contextmanager
def seeded(seed: int, *names: object) -> Iterator[None]:
    """Seed torch for the block, and leave the caller's random state as it was."""
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with torch.random.fork_rng(devices=gpus):
        # `torch.manual_seed` would also queue a seed, with a costly stack trace, for devices that aren't in use.
        for generator in (torch.default_generator, *(torch.cuda.default_generators[gpu] for gpu in gpus)):
            generator.manual_seed(derive(seed, *names))
        yield
