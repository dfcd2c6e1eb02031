"""Column types as the networks see them.

Each type turns an encoded *value*, `(..., rows)`, into the *code* that its head describes and back, and a code into
the *features* that its children read.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self, cast

import numpy as np
import torch
from torch import Tensor

from fedcm_lightning.config.settings import Model, Settings
from fedcm_lightning.errors import ConfigError, closest
from fedcm_lightning.graph import ADMG
from fedcm_lightning.models.heads import LOGIT_GAIN, Categorical, Head, Mixture, constant
from fedcm_lightning.models.mechanism import MECHANISMS, Mechanism
from fedcm_lightning.models.mechanisms.custom import Custom
from fedcm_lightning.tables import ColumnType, Discrete, Numeric
from fedcm_lightning.tables.agreement import Agreement

Codes = dict[str, Tensor]

FOLD = 0.2  # a draw that passes a limit comes back inside by this share of its excess


class Constant:
    """Copies of a model share its variables."""

    def __deepcopy__(self, memo: object) -> Self:
        return self


class Variable(Constant, ABC):
    """One column, with the mechanism that generates it."""

    column: ColumnType
    mechanism: Mechanism

    @classmethod
    @abstractmethod
    def of(cls, column: Any, mechanism: Mechanism, shares: Sequence[float], settings: Model) -> "Variable":
        """`shares` are those of its levels, if it has any."""

    @cached_property
    def levels(self) -> int:
        """Zero unless it is discrete."""
        return len(self.column.levels)

    @property
    @abstractmethod
    def head(self) -> Head: ...

    @property
    @abstractmethod
    def width(self) -> int:
        """Of its features."""

    @property
    def dense_width(self) -> int:
        """Of the features that come before any one-hot code."""
        return self.width

    @property
    def rarity(self) -> float:
        """What a row tells about it, as a share of what its head expects. A rare event tells little."""
        return 1.0

    @property
    def bends(self) -> bool:
        """Whether it has a `normal_score`, along which its children's curves are laid out."""
        return False

    @property
    def first_bias(self) -> Sequence[float]:
        """Where its head's outputs start."""
        return [0.0] * self.head.outputs

    def normal_score(self, features: Tensor) -> Tensor:
        raise NotImplementedError

    @abstractmethod
    def code(self, value: Tensor) -> Tensor: ...

    @abstractmethod
    def value(self, code: Tensor) -> Tensor: ...

    @abstractmethod
    def features(self, code: Tensor) -> Tensor: ...

    def mean(self, params: Tensor) -> Tensor:
        """The expected value of a number, `(..., rows)`."""
        raise NotImplementedError

    def possible_value(self, code: Tensor) -> Tensor:
        """The value, as a sample may have it."""
        return self.value(code)


@dataclass(frozen=True)
class DiscreteVariable(Variable):
    """Its features are its number, if its levels have one, and then its centred one-hot code."""

    column: Discrete
    mechanism: Mechanism
    shares: tuple[float, ...]  # of each level, over all sites

    @classmethod
    def of(cls, column: Discrete, mechanism: Mechanism, shares: Sequence[float], settings: Model) -> Variable:
        return cls(column, mechanism, tuple(shares))

    @cached_property
    def scores(self) -> tuple[float, ...] | None:
        """The standardised number of each level. A rare binary level is not blown up without limit."""
        raw = (0.0, 1.0) if self.levels == 2 else self.column.scores
        if raw is None:
            return None
        centred = np.array(raw) - np.dot(raw, self.shares)
        spread = max(math.sqrt(np.dot(centred**2, self.shares)), float(np.abs(centred).max()) / 4)
        return tuple((centred / (spread or 1.0)).tolist())

    @cached_property
    def head(self) -> Categorical:
        return cast(Categorical, self.mechanism.head(Categorical(self.levels, self.levels > 2 and bool(self.scores))))

    @property
    def dense_width(self) -> int:
        return int(self.scores is not None)

    @cached_property
    def width(self) -> int:
        return 1 if self.levels == 2 else self.dense_width + self.levels

    @property
    def rarity(self) -> float:
        return min(1.0, 5 * math.prod(self.shares)) if self.levels == 2 else 1.0

    @property
    def first_bias(self) -> Sequence[float]:
        """At the levels' shares, which a rare level would take many steps to reach."""
        if type(self.head) is not Categorical:
            return super().first_bias
        logits = np.log(np.maximum(self.shares, 1e-3 / self.levels)) / LOGIT_GAIN
        return [logits[1] - logits[0]] if self.levels == 2 else [0.0] * self.head.leads + [*logits - logits.mean()]

    def code(self, value: Tensor) -> Tensor:
        code = value.new_empty(*value.shape[:-1], self.levels, value.shape[-1], dtype=torch.float32)
        return torch.eq(value.unsqueeze(-2), constant(tuple(range(self.levels)), value.device), out=code)

    def value(self, code: Tensor) -> Tensor:
        return (code * torch.arange(self.levels, device=code.device)[:, None]).sum(-2)

    def features(self, code: Tensor) -> Tensor:
        parts = [] if self.scores is None else [(code * constant(self.scores, code.device)).sum(-2, keepdim=True)]
        if self.levels != 2:
            parts.append(code - constant(self.shares, code.device))
        return torch.cat(parts, -2) if parts[1:] else parts[0]

    def first_features(self, value: Tensor) -> Tensor:
        """Of more than two levels: those up to the indicator of level 0."""
        scores = [] if self.scores is None else [constant(self.scores, value.device)[:, 0][value.long()]]
        return torch.stack([*scores, (value == 0).float() - self.shares[0]], -2)


@dataclass(frozen=True)
class NumericVariable(Variable):
    """Its head knows nothing of the column's limits, which would bend its mean away from that of the data.

    The few draws that pass a limit are folded back only when they are handed out as samples.
    """

    column: Numeric
    mechanism: Mechanism
    components: int

    @classmethod
    def of(cls, column: Numeric, mechanism: Mechanism, shares: Sequence[float], settings: Model) -> Variable:
        return cls(column, mechanism, settings.components)

    @cached_property
    def head(self) -> Mixture:
        return cast(Mixture, self.mechanism.head(Mixture(self.components, self.column.zero_spike)))

    @cached_property
    def width(self) -> int:
        return self.head.width + bool(self.column.knots)

    @property
    def bends(self) -> bool:
        return True

    def normal_score(self, features: Tensor) -> Tensor:
        return features[..., -1:, :] if self.column.knots else features[..., :1, :]

    def code(self, value: Tensor) -> Tensor:
        value = value.unsqueeze(-2)
        if not self.column.zero_spike:
            return value
        off = ((value - self._zero).abs() > 1e-6).float()
        return torch.cat([value * off, off], -2)

    def value(self, code: Tensor) -> Tensor:
        value = code[..., 0, :]
        return value + (1 - code[..., 1, :]) * self._zero if self.column.zero_spike else value

    def features(self, code: Tensor) -> Tensor:
        """The value, a flag for lying off the spike, and the normal score of a long-tailed column."""
        parts = [value := self.value(code).unsqueeze(-2)]
        if self.column.zero_spike:
            parts.append(2 * code[..., 1:, :] - 1)
        if self.column.knots:
            parts.append(self._score(self._folded(value)))  # or a draw just past a limit would score as an outlier
        return torch.cat(parts, -2) if parts[1:] else value

    def _score(self, value: Tensor) -> Tensor:
        """Linear between the knots, and logarithmic beyond them."""
        knots, scores = (constant(each, value.device) for each in (self._knots, self.column.knot_scores))
        gaps, rises = knots.diff(dim=0), scores.diff(dim=0)
        inside = (((value - knots[:-1]) / gaps).clamp(0, 1) * rises).sum(-2, keepdim=True)
        above, below = ((value - knots[-1]) / gaps[-1]).relu(), ((knots[0] - value) / gaps[0]).relu()
        return scores[0] + inside + rises[-1] * above.log1p() - rises[0] * below.log1p()

    @cached_property
    def _knots(self) -> tuple[float, ...]:
        return tuple((each - self.column.mean) / self.column.std for each in self.column.knots)

    def mean(self, params: Tensor) -> Tensor:
        mean = params[..., 0, :]
        if self.column.zero_spike:
            return self._zero + self.head.off_spike(params)[..., 0, :] * (mean - self._zero)
        return mean

    def possible_value(self, code: Tensor) -> Tensor:
        """The value, kept within the column's limits without piling up on them."""
        value = self._folded(self.value(code), self.column.zero_spike and self.column.integer)
        return torch.where(code[..., 1, :] > 0, value, self._zero) if self.column.zero_spike else value

    def _folded(self, value: Tensor, rounds_onto_spike: bool = False) -> Tensor:
        column = self.column
        for side, limit in ((1, column.low), (-1, column.high)):
            if limit is not None:
                edge = (limit + side * 0.5 * (rounds_onto_spike and limit == 0) - column.mean) / column.std
                value = torch.where(side * (value - edge) < 0, edge + FOLD * (edge - value), value)
        return value

    @property
    def _zero(self) -> float:
        return -self.column.mean / self.column.std


VARIABLES: dict[str, type[Variable]] = {"levels": DiscreteVariable, "number": NumericVariable}  # by encoding
Variables = Mapping[str, Variable]


def variables_of(
    schema: Mapping[str, ColumnType],
    shares: Mapping[str, Sequence[float]],
    settings: Model,
    linear: Collection[str] = (),
) -> Variables:
    """The columns in `linear` have that mechanism, unless the user has chosen one."""
    named, own = settings.mechanisms or {}, settings.networks or {}
    for key, entries in (("mechanisms", named), ("networks", own)):
        for name in entries.keys() - schema.keys():
            raise ConfigError(f'model.{key} names "{name}", which is no column of the graph{closest(name, schema)}.')
    for name in named.keys() & own.keys():
        raise ConfigError(f'"{name}" is in both model.mechanisms and model.networks. Keep one of the two.')
    for name in {*named.values()} - MECHANISMS.keys():
        raise ConfigError(f'There is no mechanism "{name}". model.mechanisms takes {", ".join(MECHANISMS)}.')

    def mechanism(name: str) -> Mechanism:
        usual = "linear" if name in linear else "default"
        return (Custom if name in own else MECHANISMS[named.get(name, usual)]).of(name, settings)

    return {
        name: VARIABLES[column.encoding].of(column, mechanism(name), shares.get(name, ()), settings)
        for name, column in schema.items()
    }


class LazyCodes(dict[str, Tensor]):
    """The codes of the columns in `values`, each computed when it is first read."""

    def __init__(self, variables: Variables, values: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.variables, self.source = variables, values

    def __missing__(self, name: str) -> Tensor:
        self[name] = self.variables[name].code(self.source[name])
        return self[name]


class Features(dict[str, Tensor]):
    """The features of the columns in `codes`, each computed when it is first read."""

    def __init__(self, variables: Variables, codes: Codes) -> None:
        super().__init__()
        self.variables, self.codes = variables, codes
        self.cosines: dict[tuple, Tensor] = {}  # the last that were made: a treatment and its outcome read the same
        self.outputs: dict[object, Tensor] = {}  # by generator, where a caller has them ready

    def __missing__(self, name: str) -> Tensor:
        self[name] = self.variables[name].features(self.codes[name])
        return self[name]

    def only(self, names: Collection[str]) -> "Features":
        """Those of some columns, for a sample to go on from. Any `outputs` must rest on these alone."""
        part = Features(self.variables, {name: self.codes[name] for name in names})
        part.update({name: self[name] for name in names})
        part.outputs = self.outputs
        return part


def variables_for(agreement: Agreement, settings: Settings) -> Variables:
    graph, deep = agreement.graph, settings.model.deep_covariates
    late = () if deep is None else {name for node in covariate_blocks(graph) for name in graph.columns(node)[deep:]}
    return variables_of(agreement.schema, agreement.shares, settings.model, late)


def covariate_blocks(graph: ADMG) -> list[str]:
    """The root nodes that have several columns and no latent. Effects average over their real rows."""
    roots = (node for node in graph.nodes if len(graph.columns(node)) > 1 and not graph.parents(node))
    return [node for node in roots if len(graph.c_component(node)) == 1]
