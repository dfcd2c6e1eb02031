"""What a report is made of, wherever it goes. All strings are plain text."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress

import pandas as pd
from matplotlib.figure import Figure

from fedcm_lightning.estimands.results import Range

MOST_TABLE_ROWS = 200


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]

    @classmethod
    def of(cls, title: str, frame: pd.DataFrame) -> "Table":
        def cell(name: str, value: object) -> str:
            if isinstance(value, float):
                return p_value(value) if name.startswith("p_") else number(value)
            return f"{value:,}" if isinstance(value, int) else str(value)

        names = [*map(str, frame.columns)]
        rows = [[*map(cell, names, row)] for row in frame.itertuples(index=False)]
        return cls(title, [each.replace("p_value", "p-value").replace("_error", " error") for each in names], rows)

    def shown(self) -> tuple[list[str], list[list[str]]]:
        """The header and the first rows, without the columns that are empty."""
        rows = self.rows[:MOST_TABLE_ROWS]
        filled = [any(row[index] for row in rows) for index in range(len(self.header))]
        return list(compress(self.header, filled)), [list(compress(row, filled)) for row in rows]


@dataclass(frozen=True)
class Picture:
    title: str
    figure: Figure
    caption: str


@dataclass(frozen=True)
class Text:
    """`kind` is "plain", "question", "headline", "note" or "warning"."""

    text: str
    kind: str = "plain"


@dataclass(frozen=True)
class Bullets:
    lines: Sequence[str]


@dataclass(frozen=True)
class Equation:
    """The `text` of an identification, which a page typesets."""

    text: str


Block = Table | Picture | Text | Bullets | Equation


@dataclass(frozen=True)
class PageSection:
    """`key` names the section in links and in W&B."""

    key: str
    title: str
    blocks: Sequence[Block]


def number(value: float | None, digits: int = 4) -> str:
    """Without an exponent for sums of money."""
    return "" if value is None or value != value else f"{float(f'{value:.{digits}g}') + 0.0:,.12g}"


def span(ends: Range | None, between: str = " to ", digits: int = 4) -> str:
    return between.join(number(each, digits) for each in ends or ())


def p_value(value: float | None) -> str:
    return "below 0.001" if value is not None and value < 0.001 else number(value, 2)
