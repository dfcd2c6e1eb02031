"""The seam for column types. Each member is one file in `types`."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd

from fedcm_lightning.tables.labels import BLANKS, Level, as_level, is_placeholder
from fedcm_lightning.tables.people import People

if TYPE_CHECKING:
    from fedcm_lightning.tables.summary import ColumnSummary, Remainder

Parts = Mapping[str, "ColumnSummary"]  # one column, at each site that has values for it


class Extent(NamedTuple):
    """Of one column at one site."""

    rows: int
    blank: float  # as a share of those. A few blanks count as none, since their number is rounded up.


Extents = Mapping[str, Extent]  # at each site that has values for the column

# No user's column has these names. A mark tells a row from all others, in this study and in later ones.
UNIT, WEIGHT, PERSON, MARK, TIME, SIZE = DESIGN = "\0unit", "\0weight", "\0person", "\0mark", "\0time", "\0size"

COLUMN_TYPES: dict[str, type["ColumnType"]] = {}  # by each name that `dataset.types` takes


def span(low: float | None, high: float | None) -> tuple[float, float]:
    """Bounds as numbers: one that is lacking is infinite."""
    return -math.inf if low is None else low, math.inf if high is None else high


@dataclass(frozen=True)
class Declared:
    """What the user says about one column; `type` is None where it is left to inference."""

    type: str | None = None
    levels: tuple[Level, ...] | None = None
    low: float | None = None
    high: float | None = None
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)  # those of one type alone
    sources: tuple[str, ...] = field(default=(), repr=False)  # the files' columns, if it is made of several
    wide: bool = field(default=False, repr=False)  # whether its type cleans its cells, and the study reads its scores

    @property
    def discrete(self) -> bool:
        return self.type in ("binary", "categorical", "ordinal")

    @property
    def numeric(self) -> bool:
        return self.type in ("continuous", "positive", "count", "bounded", "zero_inflated", "rate")

    @property
    def image(self) -> bool:
        return self.type == "image"


@dataclass(frozen=True)
class Reading:
    """Where a column's cells come from, and the user's markers of a missing one."""

    where: str
    folder: Path
    markers: frozenset[str]

    def is_marked(self, cell: Any) -> bool:
        return (
            isinstance(cell, str | int | float)
            and str(as_level(cell) if cell == cell else "").strip().casefold() in self.markers
        )

    def is_present(self, cell: Any) -> bool:
        if isinstance(cell, str):
            return not (cell.strip().casefold() in BLANKS or is_placeholder(cell.strip()) or self.is_marked(cell))
        return pd.isna(cell) is not True and not self.is_marked(cell)


class ColumnType(ABC):
    """A type of column. The class reads and summarises cells, and an instance is a column that the sites agreed on.

    Instances are frozen dataclasses of plain values, which go into `schema.json`. A cell is encoded as one float32.
    """

    __dataclass_fields__: ClassVar[dict[str, Any]]
    declared_as: ClassVar[Mapping[str, tuple[str, ...]]] = {}  # its names in `dataset.types`, with their options
    encoding: ClassVar[str]  # picks the features and the distribution head, among `models.variables.VARIABLES`

    name: str
    kind: str
    levels: tuple[Level, ...]  # empty unless the column is discrete

    def __init_subclass__(cls) -> None:
        COLUMN_TYPES.update(dict.fromkeys(vars(cls).get("declared_as", ()), cls))

    @property
    def source(self) -> str:
        """The column of a site's table that it encodes."""
        return self.name

    @classmethod
    def declare(cls, kind: str, options: Mapping[str, Any], where: str) -> Declared:
        """Check an entry of `dataset.types`. Its keys are known to be among those of `declared_as`."""
        return Declared(kind, options=options)

    @classmethod
    def recognise(cls, cells: pd.Series) -> str | None:
        """The name of this type, if undeclared `cells` are plainly of it. Labels and numbers are what is left."""
        return None

    @classmethod
    def clean(cls, cells: pd.Series, declared: Declared, reading: Reading) -> pd.Series:
        """Of a type that is `wide`: cells that can be hashed, or None where one is missing."""
        raise NotImplementedError

    @classmethod
    def assemble(cls, parts: Mapping[str, pd.Series], declared: Declared, site: str) -> pd.Series:
        """A site's cells, from the `sources` that the declaration names."""
        raise NotImplementedError

    @classmethod
    def labels(cls, cells: pd.Series) -> pd.Series | None:
        """The label in each cell that has one, for a type whose cells are more than a label."""
        return None

    @classmethod
    def groups(cls, cells: pd.Series, people: People) -> dict[str, Any]:
        """Further fields of the summary, none of which rests on too few of the `people` who have these cells."""
        return {}

    @classmethod
    @abstractmethod
    def summarise(cls, cells: pd.Series, declared: Declared) -> "ColumnSummary":
        """What a site says about the cells that hold a value."""

    @classmethod
    @abstractmethod
    def agree(cls, name: str, parts: Parts, declared: Declared) -> "ColumnType":
        """The column, from the sites' summaries."""

    def flags(self, parts: Parts, alpha: float) -> Iterator[str]:
        """Where the sites' summaries disagree at the level `alpha`, each as a sentence without its subject."""
        yield from ()

    def ambiguities(self, parts: Parts, sites: Extents, alpha: float) -> Iterator[str]:
        """The same, where the cells have two readings and the study must stop. Each names the setting for the other.

        Among the `parts` is what the `sites` tell only together.
        """
        yield from ()

    @property
    def spellings(self) -> tuple[str, ...]:
        """The names by which a setting may refer to it."""
        return (self.name,)

    @abstractmethod
    def encode(self, series: pd.Series) -> np.ndarray:
        """The cells as float32, NaN where one is missing."""

    def encode_table(self, table: pd.DataFrame) -> np.ndarray:
        """The same from a table that has its `source`."""
        return self.encode(table[self.source])

    @abstractmethod
    def decode(self, encoded: np.ndarray) -> pd.Series:
        """The way back, to possible values in the user's own labels and units."""

    def decode_columns(self, encoded: np.ndarray) -> dict[str, pd.Series]:
        """Its columns in a table of samples."""
        return {self.name: self.decode(encoded)}

    @abstractmethod
    def encode_value(self, value: Any) -> float:
        """One value that a question names."""

    @abstractmethod
    def describe(self) -> str:
        """The type in a few words."""

    def spell(self, code: float) -> str:
        """An encoded value as the user would type it."""
        value = self.decode(np.array([code], dtype=np.float32)).iloc[0]
        return f"{value:.6g}" if isinstance(value, float) else str(value)

    def spell_limit(self, code: float) -> str:
        """The same of a range's end, which needn't be a possible value."""
        return self.spell(code)

    def withholding(self, parts: Parts, rest: "Remainder") -> "ColumnType":
        """The column, given that some of its labels are too rare to be named."""
        return self

    @property
    def loses_cells(self) -> bool:
        """Whether `admitted` blanks some of the study's cells."""
        return False

    def admitted(self, series: pd.Series) -> pd.Series:
        """The cells as the study may read them: without the labels that too few people have."""
        return series
