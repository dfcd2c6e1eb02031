"""What a report is made of, wherever it goes. All strings are plain text."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress

from matplotlib.figure import Figure

MOST_TABLE_ROWS = 200


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]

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
    """`kind` is "plain", "headline", "formula" or "warning"."""

    text: str
    kind: str = "plain"


Block = Table | Picture | Text


@dataclass(frozen=True)
class Section:
    """`key` names the section in links and in W&B."""

    key: str
    title: str
    blocks: Sequence[Block]
