"""Pictures."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from fedcm_lightning.errors import ConfigError
from fedcm_lightning.tables.columns import Declared, Parts
from fedcm_lightning.tables.labels import listing
from fedcm_lightning.tables.pictures import outline
from fedcm_lightning.tables.pretrained import BUILT_IN
from fedcm_lightning.tables.summary import ColumnSummary
from fedcm_lightning.tables.types.discrete import Discrete
from fedcm_lightning.tables.types.text import Text


@dataclass(frozen=True)
class Image(Discrete):
    """A column of pictures. Its levels are the kinds that the encoder sorts them into, in order."""

    declared_as = {"image": ("encoder", "draw")}  # noqa: RUF012

    channels: int
    side: int  # the longest of any picture, in pixels

    @classmethod
    def declare(cls, kind: str, options: Mapping[str, Any], where: str) -> Declared:
        if not isinstance(draw := options.get("draw", True), bool):
            raise ConfigError(f"{where}: draw must be true or false.")
        read = Text.declare(kind, {"encoder": BUILT_IN, **options}, where)
        return Declared(kind, options=options) if draw else read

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

    @property
    def kinds_column(self) -> str:
        """Of a site's table, once the pictures are sorted. They stay beside it, since their scores read them."""
        return f"\0kind of {self.name}"

    def encode_table(self, table: pd.DataFrame) -> np.ndarray:
        return self.encode(table.reindex(columns=[self.kinds_column])[self.kinds_column])

    def flags(self, parts: Parts, alpha: float) -> Iterator[str]:
        if self.channels > 1 and (grey := [site for site, part in parts.items() if not part.colour]):
            yield f"is grey at {listing(grey)} and in colour elsewhere. Save the pictures alike at every site."

    def describe(self) -> str:
        return f"image ({'colour' if self.channels == 3 else 'grey'})"
