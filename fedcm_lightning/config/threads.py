"""How many CPU threads torch uses."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def one_thread() -> Iterator[None]:
    """Unless `OMP_NUM_THREADS` is set.

    The tensors are small, so more threads gain little. On a busy machine they spin while they wait for each other,
    which makes a run many times slower.
    """
    before = torch.get_num_threads()
    torch.set_num_threads(before if "OMP_NUM_THREADS" in os.environ else 1)
    try:
        yield
    finally:
        torch.set_num_threads(before)
