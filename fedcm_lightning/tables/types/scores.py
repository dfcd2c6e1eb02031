"""The continuous columns through which the proxies read a wide one. `federation.representation` learns them."""

import base64
import zlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from fedcm_lightning.errors import DataError, QueryError
from fedcm_lightning.tables.columns import MARK, UNIT
from fedcm_lightning.tables.types.codes import exploded, in_groups
from fedcm_lightning.tables.types.numeric import Numeric
from fedcm_lightning.tables.types.text import encoded_pictures
from fedcm_lightning.tables.types.vector import unpacked

FOLDS, AXES, WAVES, CLIP = 6, 24, 512, 8.0
FOUND = 6.0  # the squared z-score of a score that found something


def as_text(array: np.ndarray) -> str:
    """Large arrays travel in JSON as their bytes."""
    return base64.b64encode(zlib.compress(np.asarray(array, "<f4").tobytes(), 1)).decode()


def as_array(text: str, *shape: int) -> np.ndarray:
    size = 4 * int(np.prod(shape))
    return np.frombuffer(zlib.decompressobj().decompress(base64.b64decode(text), size + 1), "<f4").reshape(shape)


def folds_of(table: pd.DataFrame) -> np.ndarray:
    """By cluster, or else by the row's mark."""
    return (pd.util.hash_array(table[UNIT if UNIT in table else MARK].to_numpy(np.int64)) % FOLDS).astype(int)


@dataclass(frozen=True)
class Dictionary:
    """The features of a wide column's cells.

    A vector has its standardised numbers. For what is curved, it also has the products of its main axes, and random
    waves of them (Rahimi and Recht, 2007). A set has an indicator for each code that enough people have, and the number
    of its other codes: in all, and in each group that enough people have one of.
    """

    width: int = 0  # of a vector
    moments: str = ""  # its means and standard deviations
    axes: str = ""  # (width, AXES): its principal axes, of which the weak ones are damped; or mixtures of those
    strengths: list[float] = field(default_factory=list, hash=False)  # the standard deviation along each
    codes: str = ""  # between semicolons
    loadings: str = ""  # (width, AXES) of a vector that can be drawn: those of its factor model

    @property
    def lines(self) -> int:
        return self.width or self.codes.count(";") + bool(self.codes) + 1

    @property
    def size(self) -> int:
        return self.lines + (AXES * (AXES + 1) // 2 + WAVES) * bool(self.axes)

    def __call__(self, cells: pd.Series) -> Any:
        """`(cells, size)`, dense or sparse. No cell may be missing."""
        if not self.width:
            rows, codes = exploded(cells)
            named = pd.Index(self.codes.split(";") if self.codes else [], dtype=object)
            places = named.get_indexer(codes)
            owners, groups = in_groups(rows[places < 0], codes[places < 0])
            known = (groups := named.get_indexer(groups)) >= 0
            rows, places = np.r_[rows, owners[known]], np.r_[places % self.lines, groups[known]]
            values = np.where(places == self.lines - 1, 0.25, 1).astype(np.float32)
            return sparse.csr_array((values, (rows, places)), shape=(len(cells), self.lines))
        if len(cells) and (found := len(cells.iloc[0]) // 4) != self.width:
            raise DataError(
                f'The vectors of "{cells.name}" have {found:,} numbers, and the study\'s have {self.width:,}.'
            )
        means, spreads = as_array(self.moments, 2, self.width)
        lines = ((unpacked([*cells], self.width) - means) / spreads).clip(-CLIP, CLIP)
        if not self.axes:
            return lines
        return np.hstack([lines, self.curves(lines @ as_array(self.axes, self.width, AXES))])

    def curves(self, main: np.ndarray) -> np.ndarray:
        """The features of these places along the axes."""
        random, (first, second) = np.random.RandomState(0), np.triu_indices(AXES)  # its stream never changes
        unit = main / max([1, *self.strengths])  # or the products of a long axis would drown the waves
        waves = (random.standard_normal((AXES, WAVES)) * random.choice([0.2, 0.4], WAVES)).astype(np.float32)
        angles = main @ waves + random.uniform(0, 2 * np.pi, WAVES).astype(np.float32)
        return np.hstack([(unit[:, first] * unit[:, second]).clip(-3 * CLIP, 3 * CLIP), np.cos(angles) / 2])


@dataclass(frozen=True)
class Score(Numeric):
    """What the wide column `of` tells about the column `target`: a sum of its features, standardised.

    Each of the study's rows is scored by weights that were learned without its fold. Other rows get the folds' mean.
    """

    declared_as = {"score": ()}  # noqa: RUF012

    kind: str = "score"
    mean: float = 0.0
    std: float = 1.0
    low: float | None = None
    high: float | None = None
    integer: bool = False
    zero_spike: bool = False
    of: str = ""
    target: str = ""
    by: str = ""  # the column whose effect on the target it changes, if it is of such a change
    precedes: bool = False  # whether the target comes before the wide column
    declared: dict[str, Any] = field(default_factory=dict, hash=False)  # its entry of `dataset.types`
    described: str = ""
    encoder: str = ""  # of a column whose cells stay pictures
    dictionary: dict[str, Any] = field(default_factory=dict, hash=False, repr=False)
    weights: str = field(default="", repr=False)  # (features, folds)
    offsets: tuple[float, ...] = ()  # each fold's weights give another mean
    explained: float = 0.0  # the share of what is left of the target's variance that it predicts in other folds
    curved: float = 0.0  # the share of that which it would lose without its curves
    noise: float = 0.0  # the share of the column's whole signal that is lost in the noise of its weights
    rare: float = 0.0  # the share that lies in codes too rare to have a weight
    correlations: dict[str, float] = field(default_factory=dict, hash=False)  # with the targets of these scores

    @classmethod
    def declare(cls, kind: str, options: Any, where: str) -> Any:
        raise DataError(f"{where}: a score is learned from a vector, codes or a text. Declare one of those.")

    @property
    def source(self) -> str:
        return self.of

    def encode_table(self, table: pd.DataFrame) -> np.ndarray:
        present = table[self.of].notna().to_numpy()
        cells = table[self.of][present]
        by_fold = self.by_fold(encoded_pictures(cells, self.encoder) if self.encoder else cells)
        own = by_fold[np.arange(len(by_fold)), folds_of(table)[present]] if MARK in table else by_fold.mean(1)
        encoded = np.full(len(table), np.nan, np.float32)
        encoded[present] = own
        return encoded

    def by_fold(self, cells: pd.Series) -> np.ndarray:
        dictionary = Dictionary(**self.dictionary)
        return (dictionary(cells) @ as_array(self.weights, dictionary.size, FOLDS) - self.offsets) / self.std

    def encode_value(self, value: Any) -> float:
        raise QueryError(f'"{self.of}" is {self.described}, which can be neither set nor be a condition.')

    def spell(self, code: float) -> str:
        return f"{code:.2g} standard deviations"

    spell_limit = spell

    def describe(self) -> str:
        return f"what {self.of}, {self.described}, tells about {self.target}" + f" together with {self.by}" * bool(
            self.by
        )
