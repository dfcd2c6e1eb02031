"""Pictures."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from fedcm_lightning.tables.columns import Declared, Parts
from fedcm_lightning.tables.labels import listing
from fedcm_lightning.tables.pictures import outline
from fedcm_lightning.tables.summary import ColumnSummary
from fedcm_lightning.tables.types.discrete import Discrete
from fedcm_lightning.tables.types.text import Text


@dataclass(frozen=True)
class Image(Discrete):
    """A column of pictures. Its levels are the kinds that the encoder sorts them into, in order."""

    declared_as = {"image": ("encoder",)}  # noqa: RUF012

    channels: int
    side: int  # the longest of any picture, in pixels

    @classmethod
    def declare(cls, kind: str, options: Mapping[str, Any], where: str) -> Declared:
        return Text.declare(kind, options, where) if "encoder" in options else Declared(kind)

    @classmethod
    def summarise(cls, cells: pd.Series, declared: Declared) -> ColumnSummary:
        colours, sides = zip(*map(outline, cells), strict=True)
        return ColumnSummary(len(cells), colour=any(colours), side=max(sides), type="image")

    @classmethod
    def agree(cls, name: str, parts: Parts, declared: Declared) -> "Image":
        """It has no levels until `with_kinds`."""
        channels = 3 if any(part.colour for part in parts.values()) else 1
        return cls(name, "image", (), (), channels, max(part.side for part in parts.values()))

    def with_kinds(self, kinds: int) -> "Image":
        levels = tuple(f"kind {number}" for number in range(1, kinds + 1))
        return replace(self, levels=levels, scores=tuple(map(float, range(kinds))))

    def flags(self, parts: Parts, alpha: float) -> Iterator[str]:
        if self.channels > 1 and (grey := [site for site, part in parts.items() if not part.colour]):
            yield f"is grey at {listing(grey)} and in colour elsewhere. Save the pictures alike at every site."

    def describe(self) -> str:
        return f"image ({'colour' if self.channels == 3 else 'grey'})"
