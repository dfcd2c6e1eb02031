"""The sites' pictures of one column, resized once into a temporary file and read back a batch at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import IO

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fedcm_lightning.tables.pictures import read_picture

PIXELS_AT_ONCE = 2**18


class ImageDataset:
    """`file` holds a blank picture, which stands in for empty cells and padding, and then each real one."""

    def __init__(self, file: IO[bytes], sites: Sequence[pd.Series], channels: int, size: int) -> None:
        self.file, self.shape = file, (channels, size, size)
        self.records = torch.zeros(len(sites), max(map(len, sites)), dtype=torch.long)
        self._bytes = file.write(np.zeros(self.shape, np.float16).tobytes())
        for records, cells in zip(self.records.numpy(), sites, strict=True):
            for row in np.flatnonzero(cells.notna()):
                records[row] = file.tell() // self._bytes
                file.write(read_picture(cells.iloc[row], size, channels).astype(np.float16).tobytes())

    @property
    def present(self) -> Tensor:
        """`(sites, rows)`."""
        return self.records > 0

    def read(self, rows: Tensor) -> Tensor:
        """Each site's pictures at its `rows`, `(sites, n, channels, size, size)`."""
        found = bytearray()
        for record in self.records.gather(1, rows).flatten().tolist():
            self.file.seek(record * self._bytes)
            found += self.file.read(self._bytes)
        return torch.frombuffer(found, dtype=torch.float16).view(*rows.shape, *self.shape).float()

    @torch.no_grad()
    def apply(self, network: Callable[[Tensor], Tensor], device: torch.device, rows: Tensor | None = None) -> Tensor:
        """`network` of the pictures at `rows`, by default all, as `(sites, 1, outputs, rows)`."""
        rows = torch.arange(self.records.shape[1]).expand_as(self.records) if rows is None else rows
        chunks = rows.split(max(1, PIXELS_AT_ONCE // (len(rows) * math.prod(self.shape[1:]))), 1)
        return torch.cat([network(self.read(chunk).to(device)) for chunk in chunks], 1).mT[:, None]


def draw_rows(eligible: Tensor, steps: int, size: int) -> Iterator[Tensor]:
    """For each step, `(sites, size)` of the `eligible` rows at random. A site without any gets others."""
    return iter(torch.multinomial(eligible + 1e-30, steps * size, replacement=True).split(size, 1))
