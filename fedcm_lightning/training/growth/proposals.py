"""Reading a survey: the products, and the curves, that the residuals ask for."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy.special import chdtrc

from fedcm_lightning.gate.statistic import Sums, blur_in
from fedcm_lightning.models.terms import Factor, Term
from fedcm_lightning.training.growth.candidates import times

PROPOSALS = 80  # pairs of a parent and a column, in each pass
CURVED = 0.01  # the p-value below which a curve is tried


class Gains:
    """The squared z-score of each parent times each factor, for the output where it is largest."""

    def __init__(
        self, parents: Sequence[Term], factors: Sequence[Factor], sums: Sequence[Sums], dispersions: Sequence[float]
    ) -> None:
        self.parents, self.factors = parents, factors
        self.beside, self.gains = np.zeros((2, len(parents), len(factors)))  # beside the parent, or also without it
        for own, dispersion in zip(sums, dispersions, strict=True):
            (score, across, size), (of_parent, parent) = own["products"].numpy(), own["parents"].numpy()[..., None]
            slope, floor = across / parent.clip(min=1e-9), blur_in(own, "products") + 3 * dispersion
            beside = (score - slope * of_parent) ** 2 / (dispersion * (size - slope * across).clip(min=0) + floor)
            self.beside = np.maximum(self.beside, beside)
            self.gains = np.maximum.reduce([self.gains, beside, score**2 / (dispersion * size.clip(min=0) + floor)])
        self.is_wave = np.array([each.shape == "wave" for each in factors], bool)
        self.gains[:, self.is_wave] = 0  # they come only as whole curves
        names = np.array([each.column for each in factors])
        self.columns = {name: np.flatnonzero(names == name) for name in dict.fromkeys(each.column for each in factors)}
        self.best = np.array([self.gains[:, own].max(1) for own in self.columns.values()]).reshape(-1, len(parents))

    def ranked_columns(self) -> list[str]:
        names = [*self.columns]
        return [names[at] for at in np.argsort(-self.best.max(1), kind="stable")]

    def products(self) -> Iterator[Term]:
        """For the best pairs of a parent and a column: the parent, and that times the column's two best factors."""
        places = [*self.columns.values()]
        for column, row in (divmod(at, len(self.parents)) for at in np.argsort(-self.best, None, "stable")[:PROPOSALS]):
            yield (parent := self.parents[row])
            for at in places[column][np.argsort(-self.gains[row, places[column]], kind="stable")[:2]]:
                yield times(parent, factor := self.factors[at])
                if factor.shape == "above":
                    yield times(parent, factor._replace(shape="below"))

    def curves(self, parents: int) -> Iterator[tuple[Term, tuple[str, ...]]]:
        """For the first `parents`, the columns whose first two, four or eight waves stand out together."""
        for row, parent in enumerate(self.parents[:parents]):
            for name, own in self.columns.items():
                squares = self.beside[row, own[self.is_wave[own]]]
                is_new = len(squares) and all(each.column != name for each in parent)
                if is_new and min(chdtrc(each, squares[:each].sum()) for each in (2, 4, 8)) < CURVED:
                    yield parent, (name,)
